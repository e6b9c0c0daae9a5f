//! What samples are attributed to, through the sorter and the attributor.

use super::fake::{PID, batch_of, sample};
use crate::attributed::{AttributedRun, SampleRun};
use crate::binaries::ImageRef;
use crate::host::CgroupSource;
use crate::model::{Cause, CgroupKey, CpuId, Gap, MonotonicNs, NamespaceKind, TaskId, Tid};
use crate::pipeline::attribute::{Attributor, AttributorConfig, Lookup};
use crate::pipeline::sorter::{EventSorter, SortedItem};
use crate::pipeline::target::TargetFilter;
use crate::records::{NamespaceInode, RawSample};
use crate::testing::seeded;
use crate::track::{TimedEvent, TrackerEvent};
use proptest::prelude::*;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

const SECOND: u64 = 1_000_000_000;

fn apply(attributor: &mut Attributor, time: u64, event: TrackerEvent<ImageRef>) {
    let time = MonotonicNs(time);
    attributor.apply(TimedEvent::new(time, event), &VecDeque::new(), time, |_, _| ());
}

fn exec(name: &str) -> TrackerEvent<ImageRef> {
    TrackerEvent::Comm { task: TaskId::leader_of(PID), name: name.as_bytes().into(), is_exec: true }
}

fn attribute_one(attributor: &mut Attributor, time: u64) -> AttributedRun {
    let mut samples = SampleRun::new(None, Arc::new(batch_of([sample(MonotonicNs(time))])), 0..1);
    attributor.attribute(&mut samples).unwrap().run
}

#[test]
fn a_run_keeps_its_attribution_on_another_thread_after_the_tracker_has_moved_on() {
    let mut attributor = Attributor::new(AttributorConfig::default(), &[]);
    apply(&mut attributor, 1, exec("before"));
    let run = attribute_one(&mut attributor, 2);
    apply(&mut attributor, 3, exec("after"));
    let comm = std::thread::spawn(move || run.attribution().task.comm.clone()).join().unwrap();
    assert_eq!(comm.as_deref(), Some(&b"before"[..]));
}

#[test]
fn proc_stands_in_for_the_root_cgroup_only_until_the_kernel_gives_ids() {
    let config = AttributorConfig {
        cgroup_source: CgroupSource::ProcfsUntilKernelId,
        ..AttributorConfig::default()
    };
    let mut attributor = Attributor::new(config, &[]);
    apply(&mut attributor, 1, exec("sshd"));
    assert_eq!(attribute_one(&mut attributor, 2 * SECOND).attribution().cgroup, CgroupKey::ROOT);
    assert!(attributor.take_lookups().contains(&Lookup::ThreadCgroup(PID.leader())));

    apply(
        &mut attributor,
        3 * SECOND,
        TrackerEvent::ProcCgroup { tid: PID.leader(), path: (*b"/sshd.service").into() },
    );
    let key = attribute_one(&mut attributor, 4 * SECOND).attribution().cgroup;
    assert_eq!(attributor.cgroups().get(key).unwrap().path.as_deref(), Some(&b"/sshd.service"[..]));

    attributor.on_kernel_cgroup_id();
    assert_eq!(attribute_one(&mut attributor, 5 * SECOND).attribution().cgroup, CgroupKey::ROOT);
}

#[test]
fn a_target_cgroup_that_is_made_again_is_a_gap_from_then_on() {
    let config = AttributorConfig {
        target: TargetFilter::Cgroups(vec![b"/web".into()]),
        ..AttributorConfig::default()
    };
    let mut attributor = Attributor::new(config, &[]);
    attributor.add_cgroup(CgroupKey(5), b"/web", None);
    attributor.add_cgroup(CgroupKey(6), b"/web/child", Some(MonotonicNs(10)));
    assert_eq!(attributor.take_gaps(MonotonicNs(20)), []);
    attributor.add_cgroup(CgroupKey(7), b"/web", Some(MonotonicNs(25)));
    let gap = |from, to| Gap::on_all_cpus(Cause::DETACHED, MonotonicNs(from), MonotonicNs(to));
    assert_eq!(attributor.take_gaps(MonotonicNs(30)), [gap(25, 30)]);
    assert_eq!(attributor.take_gaps(MonotonicNs(40)), [gap(30, 40)]);
}

/// A record of a thread in a ring: a move to the network namespace `new_net`, or else a sample.
struct ScriptedRecord {
    time: MonotonicNs,
    task: TaskId,
    new_net: Option<u64>,
}

/// Gives `sorter` the records of `ring` that are older than `watermark`.
fn deliver(
    sorter: &mut EventSorter<ImageRef>,
    cpu: CpuId,
    ring: &mut VecDeque<ScriptedRecord>,
    watermark: MonotonicNs,
) {
    let mut samples = Vec::new();
    while let Some(ScriptedRecord { time, task, new_net }) =
        ring.pop_front_if(|record| record.time < watermark)
    {
        match new_net {
            Some(inode) => {
                let inodes = [NamespaceInode { dev: 4, inode }].into();
                sorter.add_event(TimedEvent::new(
                    time,
                    TrackerEvent::Namespaces { task, inodes, is_fork: false },
                ));
            }
            None => samples.push(RawSample { task, ..sample(time) }),
        }
    }
    sorter.add_samples(cpu, batch_of(samples));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn samples_get_their_threads_namespaces_however_cpus_interleave(
        script in prop::collection::vec(
            (0..4_usize, 10..14_u32, prop::option::of(1..6_u64)),
            1..120,
        ),
        flushes in prop::collection::vec((0..4_usize, 0..20_u64), 0..60),
    ) {
        let mut current_net = HashMap::new();
        let mut expected = Vec::new();
        let mut rings: [VecDeque<ScriptedRecord>; 4] = Default::default();
        for (time, (cpu, tid, new_net)) in (1..).map(MonotonicNs).zip(script) {
            let task = TaskId { pid: PID, tid: Tid(tid) };
            rings[cpu].push_back(ScriptedRecord { time, task, new_net });
            if let Some(net) = new_net {
                current_net.insert(tid, net);
            } else {
                expected.push((time, current_net.get(&tid).copied()));
            }
        }

        let mut sorter = EventSorter::new();
        let mut attributor = Attributor::new(AttributorConfig::default(), &[]);
        let mut watermarks = [MonotonicNs::ZERO; 4];
        let mut found = Vec::new();
        for (cpu, step) in flushes.into_iter().chain((0..4).map(|cpu| (cpu, 1000))) {
            watermarks[cpu].0 += step;
            deliver(&mut sorter, CpuId(cpu as u32), &mut rings[cpu], watermarks[cpu]);
            while let Some(item) = sorter.pop_before(watermarks.into_iter().min().unwrap()) {
                match item {
                    SortedItem::Event(event) => apply(&mut attributor, event.time.0, event.event),
                    SortedItem::Samples(samples) => {
                        found.extend(network_namespaces(&mut attributor, samples));
                    }
                }
            }
        }
        found.sort_unstable();
        prop_assert_eq!(found, expected);
    }
}

/// Attributes `samples`, and returns the time and the network namespace of each.
fn network_namespaces(
    attributor: &mut Attributor,
    mut samples: SampleRun,
) -> Vec<(MonotonicNs, Option<u64>)> {
    let mut found = Vec::new();
    while let Some(attributed) = attributor.attribute(&mut samples) {
        let net =
            attributed.run.attribution().task.namespace(NamespaceKind::NET).map(|net| net.inode);
        for sample in attributed.run.samples() {
            found.push((sample.time, net));
            found.extend(sample.repeats.iter().map(|repeat| (repeat.time, net)));
        }
    }
    found
}
