//! A perf.data for `perf report` and `perf script`: as a file, or in perf's pipe mode where the
//! output cannot be rewound.
//!
//! A first scan of the definitions gives the [`PerfHeader`]. In the second, the [`PerfWriter`] puts
//! each segment's samples and task events in time order, and passes them to the
//! [`RecordSynthesizer`]. That adds the records that perf needs to attribute each sample, and
//! `records` lays out their bytes.

mod first_pass;
mod header;
mod records;
mod synthesize;

use super::{AtomicFile, Query};
use crate::error::Result;
use crate::format::{ChunkHeader, RunId, TimelineEvent};
use crate::model::{EventId, MonotonicNs};
use crate::query::{Filter, OwnedSample, SampleRef, TaskEventFilter, Visitor};
use crate::reader::{Notice, ScanSummary, Segment, TaskOrCgroup};
use crate::util::{ReorderBuffer, units};
use first_pass::FirstPass;
use foldhash::HashMap;
use header::{BuildIds, PerfEvent, PerfEventId, PerfHeader};
use std::io::Write;
use std::time::Duration;
use synthesize::RecordSynthesizer;

/// The bytes of records from which on they are passed to the file.
const MAX_PENDING_BYTES: usize = 64 << 10;
/// A record whose time has to be moved by more than this counts as delayed.
const MAX_UNREPORTED_DELAY: Duration = Duration::from_secs(1);

/// Writes the samples of `query` as a perf.data. It fails if they are from more than one host.
pub fn write_perf(query: Query<'_>, out: &mut AtomicFile) -> Result<ScanSummary> {
    let FirstPass { header, kernel } = FirstPass::run(query)?;
    if out.is_stream() {
        out.write_all(&header.pipe_header())?;
    } else {
        // This only keeps the place, since the size of the records is not known yet.
        out.write_all(&header.header_and_footer(0, &BuildIds::new()).header)?;
    }

    let mut writer = PerfWriter {
        out,
        filter: query.filter,
        header: &header,
        synthesizer: RecordSynthesizer::new(kernel.as_ref()),
        clock: ExportClock::default(),
        written_bytes: 0,
        left_out_samples: 0,
        events: HashMap::default(),
        task_event_filter: TaskEventFilter::default(),
        waiting: ReorderBuffer::default(),
    };
    let mut summary = query.scan(&mut writer)?;
    if writer.left_out_samples > 0 {
        summary.add_notice(Notice::UndefinedEventsLeftOut { samples: writer.left_out_samples });
    }
    writer.finish()?;
    Ok(summary)
}

/// The one clock of a perf.data, which must never go back, not even at a reboot.
#[derive(Default)]
struct ExportClock {
    /// The run of the recorder that the current segment is from.
    run: RunId,
    /// The nanoseconds that move that run's times to the clock of the first boot.
    shift_ns: i64,
    now: MonotonicNs,
    /// The count of records that came well after later ones, and so got a time that is too late.
    delayed_records: u64,
}

impl ExportClock {
    fn begin_segment(&mut self, segment: &Segment, header: &PerfHeader) {
        let origin = segment.header();
        if origin.run == self.run {
            return;
        }
        self.run = origin.run;
        let is_first_boot = !origin.boot_id.is_empty() && origin.boot_id == header.origin.boot_id;
        self.shift_ns = if is_first_boot {
            0
        } else {
            segment.wall_offset().0.saturating_sub(header.wall_offset.0)
        };
    }

    /// Returns the time to give the next record, whose own time in its segment is `time`.
    fn advance(&mut self, time: MonotonicNs) -> MonotonicNs {
        // perf takes a time of zero for no time at all.
        let time = MonotonicNs(time.0.saturating_add_signed(self.shift_ns).max(1));
        if time + MAX_UNREPORTED_DELAY < self.now {
            self.delayed_records += 1;
        }
        self.now = self.now.max(time);
        self.now
    }
}

/// Something that waits for its turn in time order.
enum Waiting {
    Event(TimelineEvent),
    Sample(OwnedSample),
}

/// A [`Visitor`] that writes the records of a perf.data in time order.
struct PerfWriter<'a> {
    out: &'a mut AtomicFile,
    filter: &'a Filter,
    header: &'a PerfHeader,
    synthesizer: RecordSynthesizer,
    clock: ExportClock,
    /// The size of the records that have been passed to `out`.
    written_bytes: u64,
    /// The count of samples whose events are not in the header, since nothing is known of them.
    left_out_samples: u64,

    // The rest is valid for the current segment only.
    events: HashMap<EventId, PerfEvent>,
    task_event_filter: TaskEventFilter,
    waiting: ReorderBuffer<Waiting>,
}

impl PerfWriter<'_> {
    /// Writes the records for all that is older than `watermark`.
    fn release(&mut self, segment: &Segment, watermark: MonotonicNs) -> Result<()> {
        while let Some(oldest) = self.waiting.pop_before(watermark) {
            self.synthesizer.set_time(self.clock.advance(oldest.time));
            self.synthesize(segment, &oldest.item);
            if self.synthesizer.pending_bytes() > MAX_PENDING_BYTES {
                self.flush()?;
            }
        }
        self.synthesizer.finish_round();
        Ok(())
    }

    fn synthesize(&mut self, segment: &Segment, item: &Waiting) {
        match item {
            Waiting::Sample(sample) => match self.events.get(&sample.event) {
                Some(&event) => self.synthesizer.add_sample(segment, event, sample),
                None => self.left_out_samples += 1,
            },
            Waiting::Event(TimelineEvent::Task(entry)) => {
                self.synthesizer.add_task_event(segment, entry);
            }
            Waiting::Event(TimelineEvent::Loss(loss)) if loss.cause.loses_samples() => {
                let event = loss.event.and_then(|id| self.events.get(&id));
                let id = event.map_or(PerfEventId::FIRST, |event| event.id);
                self.synthesizer.add_loss(id, loss.count);
            }
            // perf has no record for a gap, or for a loss of anything but samples.
            Waiting::Event(_) => {}
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.written_bytes += self.synthesizer.write_pending(self.out)?;
        Ok(())
    }

    /// Writes the last records. A file then gets its footer and its real header.
    fn finish(mut self) -> Result<()> {
        self.flush()?;
        if self.clock.delayed_records > 0 {
            log::warn!(
                "the inputs overlap in time, so {} have a later time than their own\n\
                 Export them one by one.",
                units::counted(self.clock.delayed_records, "record")
            );
        }
        if !self.out.is_stream() {
            let ends =
                self.header.header_and_footer(self.written_bytes, self.synthesizer.build_ids());
            self.out.write_all(&ends.footer)?;
            self.out.rewind()?;
            self.out.write_all(&ends.header)?;
        }
        Ok(())
    }
}

impl Visitor for PerfWriter<'_> {
    const WANTS_TASK_EVENTS: bool = true;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.events = segment
            .events()
            .iter()
            .filter_map(|event| Some((event.id, self.header.find_event(&event.name)?)))
            .collect();
        self.task_event_filter = TaskEventFilter::new(self.filter, segment);
        self.clock.begin_segment(segment, self.header);
        self.synthesizer.begin_segment();
        for cgroup in segment.cgroups() {
            if self.filter.matches(segment, TaskOrCgroup::Cgroup(cgroup.id)) {
                self.synthesizer.emit_cgroup(segment, cgroup.id);
            }
        }
        Ok(())
    }

    fn begin_chunk(
        &mut self,
        segment: &Segment,
        _header: &ChunkHeader,
        watermark: MonotonicNs,
    ) -> Result<bool> {
        self.release(segment, watermark)?;
        Ok(true)
    }

    fn on_event(&mut self, event: &TimelineEvent) {
        if self.task_event_filter.matches(event) {
            self.waiting.push(event.time(), Waiting::Event(*event));
        }
    }

    fn on_sample(&mut self, _segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.waiting.push(sample.encoded.time, Waiting::Sample(sample.into()));
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.release(segment, MonotonicNs::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_never_goes_back_and_counts_only_long_delays() {
        let at = |millis: u64| MonotonicNs(millis * 1_000_000);
        let mut clock = ExportClock::default();
        assert_eq!(clock.advance(at(0)), MonotonicNs(1));
        assert_eq!(clock.advance(at(5000)), at(5000));
        assert_eq!(clock.advance(at(4500)), at(5000));
        assert_eq!(clock.delayed_records, 0);
        assert_eq!(clock.advance(at(1000)), at(5000));
        assert_eq!(clock.delayed_records, 1);
    }
}
