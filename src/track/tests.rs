use super::*;
use crate::clock::SECOND;
use crate::format::entries::Namespace;
use crate::records::{Link, NO_TASK, RawSample, SampleBatch};
use crate::testing::seeded;
use proptest::prelude::*;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

type Step = Change<&'static str>;

fn namespaces(tid: u32, net: u64, forked: bool) -> Step {
    Change::Namespaces {
        pid: tid / 10 * 10,
        tid,
        links: [net, 0, 0, 0, 0, 0, 0, 77].map(|inode| Link { dev: 4, inode }).into(),
        forked,
    }
}

/// Threads 11 to 19 belong to process 10, and so on.
fn fork(tid: u32, parent_tid: u32) -> Step {
    Change::Fork { pid: tid / 10 * 10, tid, parent_pid: parent_tid / 10 * 10, parent_tid }
}

fn exit(tid: u32) -> Step {
    Change::Exit { pid: tid / 10 * 10, tid, cpu: Some(0) }
}

fn exec(pid: u32, name: &str) -> Step {
    Change::Comm { pid, tid: pid, name: name.as_bytes().into(), exec: true }
}

fn time_facts(at: u64, own: u64, children: u64) -> Facts {
    let seen =
        |inode| Sighting { kind: Namespace::TIME, link: Link { dev: 4, inode }, unique: None };
    Facts { at, namespaces: vec![seen(own)], children_time: Some(seen(children)), cgroup: None }
}

fn snapshot(pid: u32, comm: &str) -> Step {
    let mut facts = time_facts(0, 50, 50);
    facts.namespaces.push(Sighting { kind: 0, link: Link { dev: 4, inode: 1 }, unique: None });
    let threads = vec![ThreadSnapshot { tid: pid, comm: comm.as_bytes().into(), facts }];
    Change::Snapshot(Box::new(ProcessSnapshot {
        pid,
        parent_pid: 1,
        started: 0,
        is_kernel_thread: false,
        threads,
        mappings: Some(Vec::new()),
    }))
}

#[derive(Default)]
struct World {
    tracker: Tracker<&'static str>,
    time: u64,
}

impl World {
    fn after(steps: impl IntoIterator<Item = Step>) -> Self {
        let mut world = Self::default();
        world.apply([snapshot(10, "init")]);
        world.apply(steps);
        world
    }

    fn apply(&mut self, steps: impl IntoIterator<Item = Step>) {
        for step in steps {
            self.time += 10;
            self.tracker.apply(Timed::new(self.time, step), &VecDeque::new(), |_, _| ());
        }
    }

    /// A move for which /proc was read after `later` had happened.
    fn moved(&mut self, step: Step, (own, children): (u64, u64), later: Option<Step>) {
        let inquiry = Some(Arc::new(time_facts(self.time + 30, own, children).into()));
        let later = later.map(|step| Timed::new(self.time + 20, step)).into_iter().collect();
        self.tracker.apply(
            Timed { time: self.time + 10, change: step, inquiry },
            &later,
            |_, _| (),
        );
        self.time += 10;
    }

    fn of(&self, tid: u32, kind: u32) -> Option<(u64, u32)> {
        self.tracker
            .task(tid)?
            .namespaces
            .as_ref()?
            .get(kind)
            .map(|space| (space.inode, space.generation))
    }

    fn comm(&self, tid: u32) -> Option<&[u8]> {
        self.tracker.task(tid)?.comm.as_deref()
    }
}

#[test]
fn one_thread_can_move_alone_and_an_unknown_kind_is_kept() {
    let world = World::after([fork(11, 10), namespaces(11, 1, true), namespaces(11, 2, false)]);
    assert_eq!(
        [world.of(10, 0), world.of(11, 0), world.of(11, 7)],
        [Some((1, 0)), Some((2, 0)), Some((77, 0))]
    );
}

#[test]
fn a_reused_inode_is_a_new_namespace_and_a_joined_one_is_not() {
    let mut world = World::after([
        fork(20, 10),
        namespaces(20, 2, true),
        fork(30, 10),
        namespaces(30, 2, false),
    ]);
    assert_eq!([world.of(20, 0), world.of(30, 0)], [Some((2, 0)); 2]);
    world.apply([exit(20), exit(30), fork(40, 10), namespaces(40, 2, false)]);
    assert_eq!([world.of(20, 0), world.of(40, 0)], [Some((2, 0)), Some((2, 1))]);
}

#[test]
fn an_exec_by_another_thread_carries_that_threads_namespaces() {
    let mut world =
        World::after([fork(11, 10), namespaces(11, 2, false), exit(10), exec(10, "new")]);
    assert_eq!((world.of(10, 0), world.comm(10)), (Some((2, 0)), Some(&b"new"[..])));
    world.tracker.evict(10 * SECOND);
    assert_eq!(world.tracker.live_tasks().map(|task| task.tid).collect::<Vec<_>>(), [10]);
    assert!(world.tracker.task(11).is_none() && world.tracker.process(10).is_some());
}

#[test]
fn the_time_namespace_changes_at_fork_and_exec() {
    let mut world = World::after([]);
    world.moved(namespaces(10, 1, false), (50, 51), None);
    world.apply([fork(20, 10), namespaces(20, 1, true)]);
    assert_eq!(
        [world.of(10, Namespace::TIME), world.of(20, Namespace::TIME)],
        [Some((50, 0)), Some((51, 0))]
    );
    world.apply([exec(10, "new")]);
    assert_eq!(world.of(10, Namespace::TIME), Some((51, 0)));
}

#[test]
fn a_reading_of_proc_is_not_believed_across_a_later_change() {
    let time_after = |net, reading, later| {
        let mut world = World::after([]);
        world.moved(namespaces(10, 1, false), (50, 50), None);
        world.moved(namespaces(10, net, false), reading, Some(later));
        world.of(10, Namespace::TIME)
    };
    assert_eq!(time_after(1, (51, 51), exec(10, "new")), None);
    assert_eq!(time_after(1, (50, 50), namespaces(10, 1, false)), None);
    assert_eq!(time_after(2, (50, 50), namespaces(10, 3, false)), Some((50, 0)));
}

#[test]
fn nothing_stale_is_used_after_lost_records() {
    let mut world = World::after([Change::Blind { until: 45 }, exec(10, "seen in the gap")]);
    assert_eq!(world.comm(10), None);
    world.apply([exit(90), snapshot(10, "rescanned")]);
    assert_eq!((world.comm(10), world.of(10, 0)), (Some(&b"rescanned"[..]), Some((1, 0))));
}

#[test]
fn a_namespace_found_after_lost_records_is_new_if_its_process_is() {
    let mut world = World::after([Change::Blind { until: 45 }, exit(90), exit(90)]);
    let Change::Snapshot(found) = snapshot(20, "new") else { unreachable!() };
    world.apply([Change::Snapshot(Box::new(ProcessSnapshot { started: 30, ..*found }))]);
    assert_eq!(world.of(20, 0), Some((1, 1)));
}

#[test]
fn a_clone_that_makes_namespaces_does_not_inherit_the_time_namespace_unseen() {
    let mut world = World::after([fork(20, 10), namespaces(20, 2, true), fork(30, 10)]);
    world.moved(namespaces(30, 3, true), (51, 51), None);
    assert_eq!(
        [world.of(20, Namespace::TIME), world.of(30, Namespace::TIME)],
        [None, Some((51, 0))]
    );
}

#[test]
fn a_late_snapshot_does_not_undo_an_exec() {
    let mut world = World::after([exec(20, "new")]);
    world.tracker.apply(Timed::new(5, snapshot(20, "old")), &VecDeque::new(), |_, _| ());
    assert_eq!((world.comm(20), world.of(20, 0)), (Some(&b"new"[..]), None));
}

#[test]
fn samples_after_an_exit_keep_their_task_until_they_stop() {
    let mut world = World::after([fork(20, 10), exec(20, "short"), exit(20)]);
    assert_eq!(
        world.tracker.sampled(NO_TASK, NO_TASK, Some(0), 9, 100).map(|task| task.tid),
        Some(20)
    );
    assert!(world.tracker.sampled(NO_TASK, NO_TASK, Some(0), 8, 100).is_none());
    world.tracker.sampled(20, 20, Some(0), 9, 2 * SECOND).unwrap();
    world.tracker.evict(3 * SECOND);
    assert!(world.tracker.task(20).is_some() && world.tracker.process(20).is_none());
    world.tracker.evict(5 * SECOND);
    assert!(world.tracker.task(20).is_none());
}

proptest! {
    #![proptest_config(seeded(300))]

    /// Threads move and are sampled on random CPUs, whose records reach the writer in random order and pieces.
    #[test]
    fn samples_get_their_threads_namespaces_however_cpus_interleave(
        script in prop::collection::vec((0..4_usize, 10..14_u32, prop::option::of(1..6_u64)), 1..120),
        deliveries in prop::collection::vec((0..4_usize, 0..20_u64), 0..60),
    ) {
        let (mut truth, mut expected, mut found) = (HashMap::new(), Vec::new(), Vec::new());
        let mut rings: [VecDeque<(u64, u32, Option<u64>)>; 4] = Default::default();
        for (time, (cpu, tid, net)) in (1..).zip(script) {
            rings[cpu].push_back((time, tid, net));
            match net {
                Some(net) => _ = truth.insert(tid, net),
                None => expected.push((time, truth.get(&tid).copied())),
            }
        }
        let (mut sequencer, mut tracker, mut watermarks) = (Sequencer::default(), Tracker::default(), [0; 4]);
        for (cpu, step) in deliveries.into_iter().chain((0..4).map(|cpu| (cpu, 1000))) {
            watermarks[cpu] += step;
            let mut batch = SampleBatch::default();
            while let Some((time, tid, net)) = rings[cpu].pop_front_if(|record| record.0 < watermarks[cpu]) {
                match net {
                    Some(net) => sequencer.add_change(Timed::new(time, namespaces(tid, net, false))),
                    None => batch.push(0, 0, &RawSample { time, pid: 10, tid, ..RawSample::default() }),
                }
            }
            sequencer.add_samples(Some(cpu as u32), batch);
            while let Some(next) = sequencer.next(watermarks.into_iter().min().unwrap()) {
                match next {
                    Next::Change(change, later) => tracker.apply(change, later, |_, _| ()),
                    Next::Samples { stamps, batch, .. } => found.extend(stamps.iter().map(|&stamp| (stamp.time, tracker.task(batch.at(stamp).tid).and_then(|task| Some(task.namespaces.as_ref()?.get(0)?.inode))))),
                }
            }
        }
        found.sort_unstable();
        prop_assert_eq!(found, expected);
    }

    #[test]
    fn maps_agree_with_a_table_of_every_address(ranges in prop::collection::vec((0..40_u64, 0..12_u64), 0..30)) {
        let (mut maps, mut table) = (Maps::default(), [None; 52]);
        for (image, (start, length)) in ranges.into_iter().enumerate() {
            maps.insert(Mapping { start, end: start + length, offset: 100, image });
            (0..length).for_each(|at| table[(start + at) as usize] = Some((image, 100 + at)));
        }
        for (address, expected) in (0..).zip(table) {
            prop_assert_eq!(maps.find(address).map(|mapping| (mapping.image, mapping.offset + address - mapping.start)), expected);
        }
    }
}
