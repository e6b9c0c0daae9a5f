use super::*;
use crate::model::{CgroupKey, MonotonicNs, NamespaceKind, Pid, TaskId, Tid};
use crate::records::NamespaceInode;
use crate::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use std::collections::VecDeque;
use std::sync::Arc;

type Event = TrackerEvent<&'static str>;

impl MappedImage for &'static str {
    fn is_anonymous(&self) -> bool {
        *self == "anonymous"
    }

    fn heap_bytes(&self) -> usize {
        if *self == "huge" { 1 << 20 } else { 0 }
    }
}

const SECOND: u64 = 1_000_000_000;

/// Threads 11 to 19 belong to process 10, and so on.
fn task(tid: u32) -> TaskId {
    TaskId { pid: Pid(tid / 10 * 10), tid: Tid(tid) }
}

/// A record with the network namespace `net`, and one of a kind that no kernel has yet.
fn namespaces(tid: u32, net: u64, is_fork: bool) -> Event {
    let inodes = [net, 0, 0, 0, 0, 0, 0, 77].map(|inode| NamespaceInode { dev: 4, inode });
    Event::Namespaces { task: task(tid), inodes: inodes.into(), is_fork }
}

fn fork(tid: u32, parent_tid: u32) -> Event {
    Event::Fork { task: task(tid), parent: task(parent_tid) }
}

fn exit(tid: u32) -> Event {
    Event::Exit { task: task(tid) }
}

fn exec(pid: u32, name: &str) -> Event {
    Event::Comm { task: task(pid), name: name.as_bytes().into(), is_exec: true }
}

fn sideband_lost(until: u64) -> Event {
    Event::SidebandLost { until: MonotonicNs(until) }
}

fn observed(kind: NamespaceKind, inode: u64) -> ObservedNamespace {
    ObservedNamespace { kind, inode: NamespaceInode { dev: 4, inode }, unique_id: None }
}

/// What /proc says at `read_at` of a thread's own time namespace and that for its children.
fn time_info(read_at: u64, [own, for_children]: [u64; 2]) -> ProcThreadInfo {
    ProcThreadInfo {
        read_at: MonotonicNs(read_at),
        namespaces: vec![observed(NamespaceKind::TIME, own)],
        time_ns_for_children: Some(observed(NamespaceKind::TIME, for_children)),
        cgroup: None,
    }
}

/// A process in the network namespace 1 and the time namespace 50.
fn snapshot_started_at(started: u64, pid: u32, comm: &str) -> Event {
    let mut info = time_info(0, [50, 50]);
    info.namespaces.push(observed(NamespaceKind::NET, 1));
    Event::Snapshot(Box::new(ProcessSnapshot {
        parent_comm: None,
        pid: Pid(pid),
        parent_pid: Pid(1),
        started: MonotonicNs(started),
        is_kernel_thread: false,
        threads: vec![ThreadSnapshot { tid: Tid(pid), comm: comm.as_bytes().into(), info }],
        mappings: Some(Vec::new()),
    }))
}

fn snapshot(pid: u32, comm: &str) -> Event {
    snapshot_started_at(0, pid, comm)
}

/// A tracker that knows process 10, and whose events are 10 ns apart.
struct TestHost {
    tracker: Tracker<&'static str>,
    time: u64,
}

impl TestHost {
    fn after(events: impl IntoIterator<Item = Event>) -> Self {
        let config = TrackerConfig { attributes_reaped_tasks: true, ..TrackerConfig::default() };
        let mut host = Self { tracker: Tracker::new(config), time: 0 };
        host.apply([snapshot(10, "init")]);
        host.apply(events);
        host
    }

    fn apply(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.time += 10;
            self.tracker.apply(
                TimedEvent::new(MonotonicNs(self.time), event),
                &VecDeque::new(),
                |_, _| (),
            );
        }
    }

    /// Applies `event`, for which /proc showed these time namespaces once `later` had happened.
    fn apply_with_proc(&mut self, event: Event, time_inodes: [u64; 2], later: Option<Event>) {
        self.time += 10;
        let proc_info = Some(Arc::new(time_info(self.time + 20, time_inodes).into()));
        let later = later.map(|event| TimedEvent::new(MonotonicNs(self.time + 10), event));
        let timed = TimedEvent { time: MonotonicNs(self.time), event, proc_info };
        self.tracker.apply(timed, &later.into_iter().collect(), |_, _| ());
    }

    /// Returns a thread's namespace as `INODE#GENERATION`, or `-` if it is unknown.
    fn namespace(&self, tid: u32, kind: NamespaceKind) -> String {
        let namespace = self.tracker.task(Tid(tid)).and_then(|task| task.state.namespace(kind));
        namespace
            .map_or("-".into(), |namespace| format!("{}#{}", namespace.inode, namespace.generation))
    }

    fn net(&self, tid: u32) -> String {
        self.namespace(tid, NamespaceKind::NET)
    }

    fn time_ns(&self, tid: u32) -> String {
        self.namespace(tid, NamespaceKind::TIME)
    }

    fn comm(&self, tid: u32) -> Option<&str> {
        str::from_utf8(self.tracker.task(Tid(tid))?.state.comm.as_ref()?).ok()
    }

    /// Returns the tid that a sample is attributed to.
    fn sample(&mut self, id: TaskId, cgroup: u64, time: u64) -> Option<Tid> {
        let sampled = self.tracker.on_sample(id, CgroupKey(cgroup), MonotonicNs(time))?;
        Some(sampled.task.state.id.tid)
    }
}

#[test]
fn one_thread_can_move_alone_and_an_unknown_kind_is_kept() {
    let host = TestHost::after([fork(11, 10), namespaces(11, 1, true), namespaces(11, 2, false)]);
    assert_eq!([host.net(10), host.net(11)], ["1#0", "2#0"]);
    assert_eq!(host.namespace(11, NamespaceKind(7)), "77#0");
}

#[test]
fn a_reused_inode_is_a_new_namespace_and_a_joined_one_is_not() {
    let mut host = TestHost::after([
        fork(20, 10),
        namespaces(20, 2, true),
        fork(30, 10),
        namespaces(30, 2, false),
    ]);
    assert_eq!([host.net(20), host.net(30)], ["2#0", "2#0"]);
    host.apply([exit(20), exit(30), fork(40, 10), namespaces(40, 2, false)]);
    assert_eq!([host.net(20), host.net(40)], ["2#0", "2#1"]);
}

#[test]
fn an_exec_by_another_thread_carries_that_threads_namespaces() {
    let mut host =
        TestHost::after([fork(11, 10), namespaces(11, 2, false), exit(10), exec(10, "new")]);
    assert_eq!(host.net(10), "2#0");
    assert_eq!(host.comm(10), Some("new"));
    host.tracker.evict(MonotonicNs(10 * SECOND));
    assert!(host.tracker.live_tasks().map(|task| task.state.id.tid).eq([Tid(10)]));
    assert!(host.tracker.task(Tid(11)).is_none());
    assert!(host.tracker.process(Pid(10)).is_some());
}

#[test]
fn the_time_namespace_changes_at_fork_and_exec() {
    let mut host = TestHost::after([]);
    host.apply_with_proc(namespaces(10, 1, false), [50, 51], None);
    host.apply([fork(20, 10), namespaces(20, 1, true)]);
    assert_eq!([host.time_ns(10), host.time_ns(20)], ["50#0", "51#0"]);
    host.apply([exec(10, "new")]);
    assert_eq!(host.time_ns(10), "51#0");
}

#[test]
fn a_reading_of_proc_is_not_believed_across_a_later_change() {
    let time_ns_after = |net, time_inodes, later| {
        let mut host = TestHost::after([]);
        host.apply_with_proc(namespaces(10, 1, false), [50, 50], None);
        host.apply_with_proc(namespaces(10, net, false), time_inodes, Some(later));
        host.time_ns(10)
    };
    assert_eq!(time_ns_after(1, [51, 51], exec(10, "new")), "-");
    assert_eq!(time_ns_after(1, [50, 50], namespaces(10, 1, false)), "-");
    assert_eq!(time_ns_after(2, [50, 50], namespaces(10, 3, false)), "50#0");
}

#[test]
fn nothing_stale_is_used_after_lost_records() {
    let mut host = TestHost::after([sideband_lost(45), exec(10, "seen in the gap")]);
    assert_eq!(host.comm(10), None);
    host.apply([exit(90), snapshot(10, "rescanned")]);
    assert_eq!(host.comm(10), Some("rescanned"));
    assert_eq!(host.net(10), "1#0");
}

#[test]
fn a_namespace_found_after_lost_records_is_new_if_its_process_is() {
    let host = TestHost::after([
        sideband_lost(45),
        exit(90),
        exit(90),
        snapshot_started_at(30, 20, "new"),
    ]);
    assert_eq!(host.net(20), "1#1");
}

#[test]
fn a_clone_that_makes_namespaces_does_not_inherit_the_time_namespace_unseen() {
    let mut host = TestHost::after([fork(20, 10), namespaces(20, 2, true), fork(30, 10)]);
    host.apply_with_proc(namespaces(30, 3, true), [51, 51], None);
    assert_eq!([host.time_ns(20), host.time_ns(30)], ["-", "51#0"]);
}

#[test]
fn a_late_snapshot_does_not_undo_an_exec() {
    let mut host = TestHost::after([exec(20, "new")]);
    let late = TimedEvent::new(MonotonicNs(5), snapshot(20, "old"));
    host.tracker.apply(late, &VecDeque::new(), |_, _| ());
    assert_eq!(host.comm(20), Some("new"));
    assert_eq!(host.net(20), "-");
}

#[test]
fn samples_after_an_exit_keep_their_task_until_they_stop() {
    let mut host = TestHost::after([fork(20, 10), exec(20, "short"), exit(20)]);
    assert_eq!(host.sample(TaskId::NONE, 9, 100), Some(Tid(20)));
    assert_eq!(host.sample(TaskId::NONE, 8, 100), None);
    assert_eq!(host.sample(task(20), 9, 2 * SECOND), Some(Tid(20)));
    host.tracker.evict(MonotonicNs(3 * SECOND));
    assert!(host.tracker.task(Tid(20)).is_some());
    assert!(host.tracker.process(Pid(20)).is_none());
    host.tracker.evict(MonotonicNs(5 * SECOND));
    assert!(host.tracker.task(Tid(20)).is_none());
}

#[test]
fn a_sample_without_a_tid_goes_to_no_task_if_two_have_just_exited() {
    let mut host = TestHost::after([fork(20, 10), fork(30, 10), exit(20), exit(30)]);
    assert_eq!(host.sample(TaskId::NONE, 9, 100), None);
    assert_eq!(host.sample(TaskId { pid: Pid(20), tid: Tid::NONE }, 9, 100), Some(Tid(20)));
}

#[test]
fn a_second_exit_record_does_not_take_the_comm_away() {
    let host = TestHost::after([fork(20, 10), exec(20, "brief"), exit(20), exit(20)]);
    assert_eq!(host.comm(20), Some("brief"));
}

#[test]
fn the_process_with_the_most_mappings_pays_for_the_lack_of_memory() {
    let mmap = |pid: u32, start: u64, image| Event::Mmap {
        pid: Pid(pid),
        mapping: Mapping { start, end: start + 1, offset: 0, image },
    };
    let mut host = TestHost::after([fork(20, 10), mmap(10, 0, "modest")]);
    host.apply((0..200).map(|start| mmap(20, start, "huge")));
    let count_of = |pid| host.tracker.process(Pid(pid)).unwrap().address_space.maps.len();
    assert_eq!(count_of(10), 1);
    assert!(count_of(20) < 128, "{}", count_of(20));
}

#[test]
fn a_cgroup_finds_its_parent_in_any_order_and_never_an_older_one_at_that_path() {
    let records: [(u64, &[u8]); 3] = [(5, b"/pod"), (8, b"/pod"), (9, b"/pod/container")];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut cgroups = Cgroups::default();
        for (id, path) in order.map(|index| records[index]) {
            cgroups.upsert(CgroupKey(id), Some(path), None);
            cgroups.adopt_children(CgroupKey(id));
        }
        assert_eq!(cgroups.get(CgroupKey(9)).unwrap().parent, Some(CgroupKey(8)), "{order:?}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn maps_agree_with_a_table_of_every_address(ranges in vec((0..40_u64, 0..12_u64), 0..30)) {
        let mut maps = Maps::default();
        let mut table = [None; 52];
        for (image, (start, length)) in ranges.into_iter().enumerate() {
            maps.insert(Mapping { start, end: start + length, offset: 100, image });
            for distance in 0..length {
                table[(start + distance) as usize] = Some((image, 100 + distance));
            }
        }
        for (address, expected) in (0..).zip(table) {
            let found = maps.find(address).map(|mapping| (mapping.image, mapping.offset_of(address)));
            prop_assert_eq!(found, expected);
        }
    }
}
