//! Plays perf's records, in time order, to the same tracker and encoder that a live recording uses.

use super::binaries::Binaries;
use super::events::Events;
use crate::clock::SECOND;
use crate::convert::perf_data::MISC_MMAP_BUILD_ID;
use crate::format::Encoder;
use crate::format::entries::{Cause, Gap, Loss, Namespace};
use crate::host::MapsLine;
use crate::records::{Event, Header, NO_TASK, RawSample, SampleBatch, Sideband, kind, misc};
use crate::sink::{LONGEST_SEGMENT, Transcriber, change_of};
use crate::track::{Change, Timed};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::io::{self, Write};

/// In a LOST_SAMPLES record, it means that a filter dropped them on purpose.
const MISC_FILTERED: u16 = 1 << 15;

pub struct Replay<'a> {
    pub events: &'a Events,
    pub binaries: Binaries,
    pub transcriber: Transcriber,
    pub out: &'a mut dyn Write,
    /// Whether perf summed each event's losses at the end, which then include those of the LOST records.
    pub has_loss_totals: bool,
    /// The mount namespace that perf itself was in.
    pub own_mounts: Option<u64>,
    pub start: u64,
    pub state: State,
}

#[derive(Default)]
pub struct State {
    batch: SampleBatch,
    throttled: HashMap<Option<u32>, u64>,
    last_seal: Option<u64>,
    segment_began: Option<u64>,
}

impl Replay<'_> {
    pub fn record(&mut self, time: u64, header: Header, body: &[u8]) -> io::Result<()> {
        let Some(event) = self.events.of_record(header, body) else { return Ok(()) };
        let (time, index) = (time.max(self.start), event.info.id);
        if time >= self.state.last_seal.unwrap_or(self.start) + SECOND
            || self.transcriber.encoder.unsealed_size() >= Encoder::FRAME_SIZE
            || self.transcriber.is_segment_full()
        {
            let is_over = self.transcriber.is_segment_full()
                || time >= self.state.segment_began.unwrap_or(self.start) + LONGEST_SEGMENT;
            self.seal(time, is_over)?;
        }
        if header.kind == kind::SAMPLE {
            if let Some(sample) = event.layout.sample(body) {
                let batch = &mut self.state.batch;
                batch.clear();
                batch.push(index, header.misc, &RawSample { time, registers: &[], ..sample });
                self.transcriber.samples(
                    sample.cpu.filter(|&cpu| cpu != u32::MAX),
                    &batch.stamps,
                    batch,
                );
            }
        } else if let Some(record) = event.layout.sideband(header, body) {
            let has_id = header.kind == kind::MMAP2
                && header.misc & MISC_MMAP_BUILD_ID != 0
                && event.maps_build_ids;
            let own_id =
                has_id.then(|| body.get(36..36 + usize::from(*body.get(32)?).min(20))).flatten();
            self.sideband(time, header, record, own_id, Some(index).filter(|_| !event.is_dummy()));
        }
        Ok(())
    }

    fn sideband(
        &mut self,
        time: u64,
        header: Header,
        mut record: Sideband<&[u8]>,
        own_id: Option<&[u8]>,
        event: Option<u32>,
    ) {
        // What perf read from /proc before it began has no time.
        let (is_found, cpu) = (record.time == 0, record.cpu.filter(|_| record.time != 0));
        let mut lose = |from: u64, cause: Cause, event: Option<u32>, count: u64| {
            self.transcriber.encoder.loss(Loss { from, to: time, cause, cpu, event, count });
        };
        let change = match &mut record.event {
            Event::Lost { count, .. } if !self.has_loss_totals => {
                return lose(time, Cause::RING, None, *count);
            }
            Event::LostSamples { count } if header.misc & MISC_FILTERED == 0 && *count > 0 => {
                return if is_found {
                    lose(self.start, Cause::RING, event, *count)
                } else {
                    lose(time, Cause::HARDWARE, event, *count)
                };
            }
            Event::Throttle { throttled, .. } => {
                let since = self.state.throttled.remove(&cpu).unwrap_or(time);
                self.state.throttled.extend(
                    (*throttled && self.state.throttled.len() < 1 << 14).then_some((cpu, time)),
                );
                let from = if *throttled { time } else { since };
                return self.transcriber.encoder.gap(Gap {
                    from,
                    to: time,
                    cause: Cause::THROTTLED,
                    cpu,
                });
            }
            Event::Cgroup { id } => {
                return self.transcriber.learn_cgroup(
                    *id,
                    record.bytes,
                    (!is_found).then_some(time),
                );
            }
            Event::Fork { .. } if is_found => return,
            &mut Event::Map { pid, start, length, offset, file, .. }
                if pid == NO_TASK || header.misc & misc::MODE_MASK == misc::KERNEL =>
            {
                let line = MapsLine {
                    start,
                    end: start.saturating_add(length),
                    offset,
                    file,
                    path: record.bytes,
                };
                self.binaries.kernel_mapping(line, own_id).map(Change::KernelMap)
            }
            other => {
                if let Event::Namespaces { forked, .. } = other {
                    *forked &= !is_found;
                }
                change_of(record, cpu, |pid, tid, line| {
                    let mounts = self
                        .transcriber
                        .tracker
                        .task(tid)
                        .and_then(|task| task.namespaces.as_ref()?.get(Namespace::MOUNT));
                    let is_contained =
                        mounts.is_some_and(|mounts| Some(mounts.inode) != self.own_mounts);
                    self.binaries.mapping((pid, is_contained), line, own_id)
                })
            }
        };
        change
            .into_iter()
            .for_each(|change| self.transcriber.change(Timed::new(time, change), &VecDeque::new()));
    }

    pub fn seal(&mut self, time: u64, ends_segment: bool) -> io::Result<()> {
        for question in self.transcriber.take_questions(ends_segment) {
            self.transcriber.store_answer(
                question.binary,
                self.binaries.answer(&question.subject, &question.offsets),
            );
        }
        let sealed = if ends_segment {
            self.transcriber.close_segment(time)
        } else {
            self.transcriber.encoder.seal(time)
        };
        self.state.last_seal = Some(time);
        if ends_segment {
            self.transcriber.begin_segment(time);
            self.state.segment_began = Some(time);
        }
        self.transcriber.evict(time);
        self.transcriber.wants.clear();
        self.out.write_all(&sealed.bytes)
    }
}
