//! Recordings in memory for unit tests, made from a list of [`TestSample`]s.

use super::Inputs;
use crate::format::records::{
    BinaryKind, CallGraphKind, Cgroup, EventInfo, SegmentHeader, TaskContext,
};
use crate::format::{
    BinaryKey, ContextId, ContextKey, EncodedSample, Encoder, Function, Location, SegmentId,
    StackId,
};
use crate::model::{CgroupKey, CpuId, EventId, MonotonicNs, Pid, StackEnd, TaskVersion};
use indexmap::IndexSet;
use std::sync::Arc;
use std::time::Duration;

/// A sample, with names in place of ids.
#[derive(Clone, Debug)]
pub struct TestSample {
    pub event: &'static str,
    /// The time since the boot, which is also the Unix time.
    pub time: Duration,
    pub cpu: CpuId,
    pub cgroup: &'static str,
    pub pid: Pid,
    pub comm: &'static str,
    /// The functions, outermost first. The stack counts as complete if it has `main`.
    pub stack: Vec<&'static str>,
    pub period: u64,
}

impl Default for TestSample {
    fn default() -> Self {
        Self {
            event: "cycles",
            time: Duration::from_secs(1),
            cpu: CpuId(0),
            cgroup: "/",
            pid: Pid(1),
            comm: "app",
            stack: vec!["main"],
            period: 1,
        }
    }
}

/// Returns inputs with one file for each list of samples. A file ends a second after its last.
///
/// Ids are given in the order of first use, so the same name has different ids in different files.
pub fn inputs_of(files: &[Vec<TestSample>]) -> Inputs {
    let mut inputs = Inputs::default();
    for (index, samples) in files.iter().enumerate() {
        let bytes = encode(SegmentId(index as u64), samples);
        inputs.add_reader(format!("file {index}"), Arc::new(bytes)).unwrap();
    }
    inputs
}

/// Returns one closed segment that holds `samples`.
fn encode(segment: SegmentId, samples: &[TestSample]) -> Vec<u8> {
    let event_names: IndexSet<&str> = samples.iter().map(|sample| sample.event).collect();
    let events: Vec<EventInfo> = (0..)
        .zip(&event_names)
        .map(|(id, &name)| EventInfo {
            id: EventId(id),
            name: name.into(),
            call_graph: CallGraphKind::FRAME_POINTER,
            ..EventInfo::default()
        })
        .collect();
    let header = SegmentHeader { writer: "test".into(), ..SegmentHeader::default() };
    let mut encoder = Encoder::default();
    encoder.begin_segment(segment, MonotonicNs::ZERO, &header, &events);

    let mut end = MonotonicNs::ZERO;
    for sample in samples {
        let encoded = EncodedSample {
            time: MonotonicNs::ZERO + sample.time,
            context: define_task(&mut encoder, sample),
            stack: define_stack(&mut encoder, &sample.stack),
            period: sample.period,
            payload: &[],
        };
        let event = EventId(event_names.get_index_of(sample.event).unwrap() as u32);
        encoder.add_sample(event, Some(sample.cpu), &encoded);
        end = end.max(encoded.time + Duration::from_secs(1));
    }
    encoder.close_segment(end).bytes
}

/// Returns a number that stands for `name`, where the encoder wants a key or an offset.
fn number_for(name: &str) -> u64 {
    crc32fast::hash(name.as_bytes()).into()
}

fn define_task(encoder: &mut Encoder, sample: &TestSample) -> ContextId {
    let key = ContextKey {
        task: TaskVersion(number_for(sample.comm) << 32 | u64::from(sample.pid.0)),
        cgroup: CgroupKey(number_for(sample.cgroup)),
    };
    if let Some(id) = encoder.find_context(key) {
        return id;
    }
    let path = Some(sample.cgroup.into());
    let cgroup = Cgroup { kernel_id: Some(key.cgroup.0), path, ..Cgroup::default() };
    let context = TaskContext {
        pid: Some(sample.pid),
        comm: encoder.comm(sample.comm.as_bytes()),
        cgroup: encoder.define_cgroup(key.cgroup, cgroup),
        ..TaskContext::default()
    };
    encoder.define_context(key, context)
}

fn define_stack(encoder: &mut Encoder, functions: &[&str]) -> StackId {
    let binary_key = BinaryKey::Image { path_hash: 1, content_hash: 1 };
    let binary = encoder.binary(binary_key, BinaryKind::FILE, b"/bin/app");
    let mut stack = StackId::empty(StackEnd::Unknown);
    for name in functions {
        let offset = number_for(name);
        let function = Function { start: offset, size: 1, name: name.as_bytes().into() };
        encoder.define_functions(binary, vec![function]);
        let location = encoder.location(Location { binary, offset }, || {});
        stack = encoder.stack(stack, location);
    }
    stack
}
