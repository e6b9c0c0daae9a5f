//! What the writer does while the disk is blocked, and after it has failed.

use super::Writer;
use crate::format::Tally;
use crate::format::entries::{Cause, Gap, Loss};
use crate::sink::disk::Unwritten;

impl Writer {
    /// Stops encoding while the disk is behind. Encoded frames are never dropped, since later ones need their definitions.
    pub(super) fn follow_disk_queue(&mut self) {
        let time = self.transcriber.time;
        match (self.muted_since, self.io.disk.is_backed_up()) {
            (None, true) => {
                log::warn!(
                    "the disk is not keeping up, so samples are dropped and counted until it does"
                );
                self.close_segment(time);
                self.transcriber.is_muted = true;
                self.begin_segment(time, false);
                self.muted_since = Some(time);
            }
            (Some(from), false) => {
                (self.muted_since, self.transcriber.is_muted) = (None, false);
                self.transcriber.introduce_containers();
                self.record_gap(Gap { from, to: time, cause: Cause::DISK, cpu: None });
            }
            _ => {}
        }
    }

    /// After a write error the segment is abandoned, and the next one says what went with it.
    pub(super) fn recover_from_disk_errors(&mut self) {
        while let Ok(Unwritten { segment, tally }) = self.io.disk.unwritten.try_recv() {
            if segment == self.transcriber.encoder.segment() {
                let abandoned = self.begin_segment(self.transcriber.time.max(self.last_seal), true);
                self.count_as_lost(abandoned);
            }
            self.count_as_lost(tally);
        }
    }

    fn count_as_lost(&mut self, Tally { from, to, samples, losses, gaps }: Tally) {
        gaps.into_iter().for_each(|gap| self.transcriber.encoder.gap(gap));
        losses.into_iter().for_each(|loss| self.transcriber.encoder.loss(loss));
        // Frames that fail one after another each cover the gaps of those before.
        self.record_gap(Gap {
            from: from.max(self.unwritten_until).min(to),
            to,
            cause: Cause::DISK,
            cpu: None,
        });
        self.unwritten_until = self.unwritten_until.max(to);
        for (event, count) in samples {
            self.record_loss(Loss {
                from,
                to,
                cause: Cause::DISK,
                cpu: None,
                event: Some(event),
                count,
            });
        }
    }
}
