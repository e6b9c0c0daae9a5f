//! Filling one CPU's batches, and sending them to the writer or dropping them, as the budget
//! allows.

use super::budget::BATCH_BYTES;
use super::{ReaderMessage, WatermarkSource, WriterLink};
use crate::model::{Cause, CpuId, EventId, Gap, Loss, MonotonicNs, TimeSpan};
use crate::records::{EventCount, RawSample, SampleBatch, Sideband, SidebandBatch};
use crate::sys::clock;

/// The time in which the kernel has throttled a CPU since the last flush.
///
/// Throttling comes and goes with each tick of the kernel, so one gap covers all of it.
struct Throttling {
    span: TimeSpan<MonotonicNs>,
    is_ongoing: bool,
}

/// What one reader has decoded and not yet sent.
pub struct BatchSender<M> {
    cpu: CpuId,
    link: WriterLink<M>,
    samples: SampleBatch,
    sideband: SidebandBatch,
    /// Losses wait for the next flush, so that they do not fill the queue of a stalled writer.
    losses: Vec<Loss>,
    throttling: Option<Throttling>,
    drops_user_stacks: bool,
}

impl<M: From<ReaderMessage>> BatchSender<M> {
    /// Creates the sender for `cpu`.
    pub fn new(cpu: CpuId, link: WriterLink<M>) -> Self {
        Self {
            cpu,
            link,
            samples: SampleBatch::default(),
            sideband: SidebandBatch::default(),
            losses: Vec::new(),
            throttling: None,
            drops_user_stacks: false,
        }
    }

    /// Looks at the budget, to decide whether the next samples keep their copies of the stack.
    pub fn check_budget(&mut self) {
        self.drops_user_stacks = self.link.budget.should_drop_user_stacks();
    }

    /// Adds a sample, and sends the batch if that fills it.
    #[inline]
    pub fn add_sample(&mut self, event: EventId, header_misc: u16, sample: &mut RawSample<'_>) {
        if self.drops_user_stacks && !sample.user_regs.is_empty() && !sample.user_stack.is_empty() {
            sample.user_regs = &[];
            self.add_loss(Cause::UNWINDING, Some(event), 1, TimeSpan::at(sample.time));
        }
        self.samples.push(event, header_misc, sample);
        if self.samples.size() >= BATCH_BYTES {
            self.send_samples();
            self.wake_writer();
            self.check_budget();
        }
    }

    /// Adds a sideband record, and sends the batch if that fills it.
    pub fn add_sideband(&mut self, record: Sideband<'_>) {
        self.sideband.push(record);
        if self.sideband.size() >= BATCH_BYTES {
            self.send_sideband_now();
        }
    }

    /// Counts records that are missing on this CPU.
    pub fn add_loss(
        &mut self,
        cause: Cause,
        event: Option<EventId>,
        count: u64,
        span: TimeSpan<MonotonicNs>,
    ) {
        match self.losses.iter_mut().find(|loss| loss.cause == cause && loss.event == event) {
            Some(loss) => {
                loss.count += count;
                loss.span.to = loss.span.to.max(span.to);
            }
            None => self.losses.push(Loss { span, cause, cpu: Some(self.cpu), event, count }),
        }
    }

    /// Notes a THROTTLE or an UNTHROTTLE record.
    pub fn add_throttle(&mut self, time: MonotonicNs, is_throttled: bool) {
        let from = self.throttling.as_ref().map_or(time, |throttling| throttling.span.from);
        self.throttling =
            Some(Throttling { span: TimeSpan::new(from, time), is_ongoing: is_throttled });
    }

    /// Sends a loss that is of no one CPU.
    pub fn send_loss_on_all_cpus(
        &self,
        cause: Cause,
        event: EventId,
        count: u64,
        span: TimeSpan<MonotonicNs>,
    ) {
        self.link.send(ReaderMessage::Loss(Loss {
            span,
            cause,
            cpu: None,
            event: Some(event),
            count,
        }));
    }

    /// Sends a gap on this CPU.
    pub fn send_gap(&self, cause: Cause, span: TimeSpan<MonotonicNs>) {
        self.link.send(ReaderMessage::Gap(Gap { span, cause, cpu: Some(self.cpu) }));
    }

    /// Tells the writer that sideband records of `span` may be missing.
    pub fn send_sideband_lost(&self, span: TimeSpan<MonotonicNs>) {
        self.link.send(ReaderMessage::SidebandLost(span));
    }

    /// Sends the sideband records so far, and wakes the writer.
    pub fn send_sideband_now(&mut self) {
        self.send_sideband();
        self.wake_writer();
    }

    /// Makes the writer look at its messages before its next tick.
    pub fn wake_writer(&self) {
        self.link.waker.wake();
    }

    /// Sends everything, and then `watermark`. `drained_at` is when the rings were last emptied.
    pub fn flush(&mut self, watermark: MonotonicNs, drained_at: MonotonicNs) {
        self.send_sideband();
        self.send_samples();
        for loss in std::mem::take(&mut self.losses) {
            if loss.cause == Cause::METADATA {
                self.send_sideband_lost(loss.span);
            }
            self.link.send(ReaderMessage::Loss(loss));
        }
        if let Some(Throttling { mut span, is_ongoing }) = self.throttling.take() {
            if is_ongoing {
                span.to = span.to.max(drained_at);
            }
            self.send_gap(Cause::THROTTLED, span);
        }
        self.link.send(ReaderMessage::Watermark {
            source: WatermarkSource::Reader(self.cpu),
            time: watermark,
        });
    }

    fn send_samples(&mut self) {
        if self.samples.times().is_empty() {
            return;
        }
        if self.link.budget.should_drop_samples() {
            let dropped: Vec<EventCount> =
                self.samples.count_events(self.samples.times()).collect();
            self.samples.clear();
            for EventCount { event, count, span } in dropped {
                self.add_loss(Cause::QUEUE, Some(event), count, span);
            }
            return;
        }
        let batch = if self.samples.size() < BATCH_BYTES / 4 {
            // Most of its memory is unused, so a copy is sent. The budget then counts what is held.
            let copy = self.samples.clone();
            self.samples.clear();
            copy
        } else {
            std::mem::replace(&mut self.samples, self.link.pool.take_samples())
        };
        self.link.budget.add_batch(batch.size());
        self.link.send(ReaderMessage::Samples { cpu: self.cpu, batch });
    }

    fn send_sideband(&mut self) {
        let Some(first_time) = self.sideband.iter().next().map(|record| record.time) else {
            return;
        };
        if self.link.budget.should_drop_sideband() {
            let count = self.sideband.iter().len() as u64;
            self.sideband.clear();
            self.add_loss(Cause::METADATA, None, count, TimeSpan::new(first_time, clock::now()));
            return;
        }
        let batch = std::mem::replace(&mut self.sideband, self.link.pool.take_sideband());
        self.link.budget.add_batch(batch.size());
        self.link.send(ReaderMessage::Sideband(batch));
    }
}
