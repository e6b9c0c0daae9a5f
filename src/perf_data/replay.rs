//! Giving perf's records, in time order, to the same stages that a live recording uses.

use super::binaries::{ImportedBinaries, MappingOwner};
use super::constants::MISC_MMAP_BUILD_ID;
use super::deferred::DeferredCallchains;
use super::events::RecordedEvent;
use super::header::MAX_BUILD_ID_BYTES;
use super::stream::PerfRecord;
use crate::attributed::SampleRun;
use crate::model::{
    Cause, CpuId, EventId, Gap, Loss, MonotonicNs, NamespaceKind, Pid, TaskId, TimeSpan,
};
use crate::pipeline::{Stages, to_tracker_event};
use crate::records::{
    RawMapping, RawSample, RecordBody, SampleBatch, Sideband, is_in_guest, kind, misc,
};
use crate::sink::{Boundary, SealPolicy};
use crate::track::{TimedEvent, TrackerEvent};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

/// `PERF_RECORD_MISC_LOST_SAMPLES_BPF`: a filter has dropped these samples on purpose.
const MISC_LOST_BY_FILTER: u16 = 1 << 15;
/// Where the body of an MMAP2 record has the size of its build id, and the id.
const MMAP2_BUILD_ID_SIZE_OFFSET: usize = 32;
const MMAP2_BUILD_ID_OFFSET: usize = 36;
const MAX_THROTTLED_CPUS: usize = 1 << 14;

/// What a [`Replay`] needs to know from the first pass.
#[derive(Clone, Copy)]
pub struct ReplayConfig {
    /// The time of the first record that has one.
    pub start: MonotonicNs,
    /// Whether perf summed each event's losses at the end. Those sums include the LOST records.
    pub has_loss_totals: bool,
    /// The inode of the mount namespace that perf itself was in.
    pub perf_mount_namespace: Option<u64>,
}

/// The writer of the recording that a perf.data stands for.
pub struct Replay<'a> {
    config: ReplayConfig,
    stages: Stages,
    policy: SealPolicy,
    binaries: ImportedBinaries,
    deferred_callchains: DeferredCallchains,
    output: &'a mut dyn Write,
    /// Holds one sample at a time.
    batch: Arc<SampleBatch>,
    throttled_since: HashMap<Option<CpuId>, MonotonicNs>,
}

/// Returns the build id in an MMAP2 record, if it has one in place of a device and an inode.
fn build_id_in<'a>(record: PerfRecord<'a>, event: &RecordedEvent) -> Option<&'a [u8]> {
    let PerfRecord { header, body } = record;
    if header.kind != kind::MMAP2
        || header.misc & MISC_MMAP_BUILD_ID == 0
        || !event.has_mmap_build_ids
    {
        return None;
    }
    let size = usize::from(*body.get(MMAP2_BUILD_ID_SIZE_OFFSET)?).min(MAX_BUILD_ID_BYTES);
    body.get(MMAP2_BUILD_ID_OFFSET..MMAP2_BUILD_ID_OFFSET + size)
}

impl<'a> Replay<'a> {
    /// Begins the first segment.
    pub fn new(
        config: ReplayConfig,
        mut stages: Stages,
        binaries: ImportedBinaries,
        deferred_callchains: DeferredCallchains,
        output: &'a mut dyn Write,
    ) -> Self {
        stages.begin_segment(config.start);
        Self {
            config,
            stages,
            policy: SealPolicy::new(None, config.start),
            binaries,
            deferred_callchains,
            output,
            batch: Arc::default(),
            throttled_since: HashMap::default(),
        }
    }

    /// Adds a record that `event` wrote. It must not be older than the previous one.
    pub fn add(
        &mut self,
        time: MonotonicNs,
        record: PerfRecord<'_>,
        event: &RecordedEvent,
    ) -> io::Result<()> {
        let time = time.max(self.config.start);
        let fill = self.stages.segments().fill();
        if self.policy.is_full(fill) || self.policy.is_due_by_age(time) {
            self.seal(time, self.policy.boundary(time, fill))?;
        }
        if record.header.kind == kind::SAMPLE {
            if let Some(sample) = event.format.decode_sample(record.body) {
                let joined = self.deferred_callchains.join(&event.format, &sample);
                let callchain = joined.as_deref().unwrap_or(sample.callchain);
                let sample = RawSample { time, callchain, ..sample };
                self.add_sample(event.info.id, record.header.misc, sample);
            }
        } else if let Some(sideband) = event.format.decode_sideband(record.header, record.body) {
            self.add_sideband(time, sideband, record, event);
        }
        Ok(())
    }

    /// Writes what has been added. After a [`Boundary::Segment`], more goes into a new segment.
    pub fn seal(&mut self, time: MonotonicNs, boundary: Boundary) -> io::Result<()> {
        let ends_segment = boundary != Boundary::Chunk;
        for request in self.stages.take_symbol_requests(ends_segment) {
            self.stages.add_symbols(self.binaries.symbolize(request));
        }
        let segments = self.stages.segments();
        let chunks = if ends_segment { segments.close_segment(time) } else { segments.seal(time) };
        self.policy.on_sealed(time, chunks.bytes.len());
        if ends_segment {
            self.stages.begin_segment(time);
            self.policy.on_new_segment(time);
        }
        self.stages.evict(time);
        // The host that could answer them is not this one, or not any more.
        self.stages.take_lookups();
        self.output.write_all(&chunks.bytes)
    }

    fn add_sample(&mut self, event: EventId, header_misc: u16, sample: RawSample<'_>) {
        let batch = Arc::make_mut(&mut self.batch);
        batch.clear();
        // Copies of stacks are left out, because their binaries are not at hand for unwinding.
        batch.push(event, header_misc, &RawSample { user_regs: &[], ..sample });
        let cpu = sample.cpu.filter(|cpu| cpu.0 != u32::MAX);
        self.stages.write_without_workers(SampleRun::new(cpu, self.batch.clone(), 0..1));
    }

    /// Adds `sideband`, which is the decoded form of `record`.
    fn add_sideband(
        &mut self,
        time: MonotonicNs,
        mut sideband: Sideband<'_>,
        record: PerfRecord<'_>,
        event: &RecordedEvent,
    ) {
        // What perf makes up itself, from /proc at the start or as sums at the end, has no time.
        let is_synthesized = sideband.time == MonotonicNs::ZERO;
        let cpu = sideband.cpu.filter(|_| !is_synthesized);
        let header_misc = record.header.misc;
        let span = TimeSpan::at(time);
        match &mut sideband.body {
            &mut RecordBody::Lost { count } if !self.config.has_loss_totals => {
                return self.stages.segments().add_loss(Loss {
                    span,
                    cause: Cause::RING,
                    cpu,
                    event: None,
                    count,
                });
            }
            &mut RecordBody::LostSamples { count }
                if count > 0 && header_misc & MISC_LOST_BY_FILTER == 0 =>
            {
                let event = (!event.is_dummy()).then_some(event.info.id);
                let loss = if is_synthesized {
                    Loss {
                        span: TimeSpan::new(self.config.start, time),
                        cause: Cause::RING,
                        cpu,
                        event,
                        count,
                    }
                } else {
                    Loss { span, cause: Cause::HARDWARE, cpu, event, count }
                };
                return self.stages.segments().add_loss(loss);
            }
            &mut RecordBody::Throttle { is_throttled } => {
                return self.add_throttle(time, cpu, is_throttled);
            }
            &mut RecordBody::Cgroup { key } => {
                return self.stages.add_cgroup(
                    key,
                    sideband.bytes,
                    (!is_synthesized).then_some(time),
                );
            }
            // Its addresses are the guest's, and would name the host's code.
            RecordBody::Mmap { .. } if is_in_guest(header_misc) => return,
            RecordBody::Fork { .. } if is_synthesized => return,
            RecordBody::Namespaces { is_fork, .. } if is_synthesized => *is_fork = false,
            _ => {}
        }

        let record_id = build_id_in(record, event);
        let is_of_kernel = |task: TaskId| {
            task.pid == Pid::NONE || header_misc & misc::CPUMODE_MASK == misc::KERNEL
        };
        let tracker_event = match (sideband.body, sideband.mapping()) {
            (RecordBody::Mmap { task, .. }, Some(raw)) if is_of_kernel(task) => {
                self.binaries.kernel_mapping(raw, record_id).map(TrackerEvent::KernelMap)
            }
            _ => to_tracker_event(sideband, |task, raw: RawMapping<'_>| {
                let owner =
                    MappingOwner { pid: task.pid, is_in_container: self.is_in_container(task) };
                self.binaries.user_mapping(owner, raw, record_id)
            }),
        };
        if let Some(tracker_event) = tracker_event {
            self.stages.apply_event(TimedEvent::new(time, tracker_event), &VecDeque::new());
        }
    }

    /// Returns whether a task is known to have another mount namespace than perf.
    fn is_in_container(&self, task: TaskId) -> bool {
        let task = self.stages.attributor().tracker().task(task.tid);
        let mounts = task.and_then(|task| task.state.namespace(NamespaceKind::MOUNT));
        mounts.is_some_and(|mounts| Some(mounts.inode) != self.config.perf_mount_namespace)
    }

    /// Adds the gap for a THROTTLE record, which is an instant, or the one that an UNTHROTTLE ends.
    fn add_throttle(&mut self, time: MonotonicNs, cpu: Option<CpuId>, is_throttled: bool) {
        let mut from = self.throttled_since.remove(&cpu).unwrap_or(time);
        if is_throttled {
            from = time;
            if self.throttled_since.len() < MAX_THROTTLED_CPUS {
                self.throttled_since.insert(cpu, time);
            }
        }
        self.stages.segments().add_gap(Gap {
            span: TimeSpan::new(from, time),
            cause: Cause::THROTTLED,
            cpu,
        });
    }
}
