//! The [`Tracker`]'s handling of NAMESPACES records.
//!
//! The record leaves out the time namespace, so a worker reads that from /proc a moment later.
//! Most of this file decides whether such a reading also holds for the time of the record.

use super::MappedImage;
use super::lookahead::LaterEvents;
use super::namespaces::{NamespaceOrigin, Namespaces};
use super::{ObservedNamespace, ProcThreadInfo, Tracker};
use crate::model::{MonotonicNs, Namespace, NamespaceKind, TaskId, Tid};
use crate::records::NamespaceInode;

const MAX_KINDS: usize = 128;

/// A NAMESPACES record.
pub(super) struct NamespacesRecord<'a> {
    pub task: TaskId,
    pub inodes: &'a [NamespaceInode],
    pub is_fork: bool,
    pub time: MonotonicNs,
}

/// What /proc said after a record, and what the thread had done in between.
#[derive(Clone, Copy)]
pub(super) struct ProcReading<'a> {
    pub info: &'a ProcThreadInfo,
    pub later: LaterEvents,
}

impl ProcReading<'_> {
    fn namespace(&self, kind: NamespaceKind) -> Option<ObservedNamespace> {
        self.info.namespaces.iter().find(|observed| observed.kind == kind).copied()
    }

    /// Returns the unique id of the namespace that the record has as `inode`.
    fn unique_id(&self, kind: NamespaceKind, inode: NamespaceInode) -> Option<u64> {
        let observed = self.namespace(kind)?;
        observed.unique_id.filter(|_| observed.inode == inode && !self.later.changed_namespaces)
    }
}

/// A thread's two time namespaces. Each is `None` if it is unknown.
#[derive(Clone, Copy, Default)]
struct TimeNamespaces {
    own: Option<Namespace>,
    for_children: Option<Namespace>,
}

fn has_same_inode(observed: Option<ObservedNamespace>, known: Option<Namespace>) -> bool {
    observed.map(|observed| observed.inode.inode) == known.map(|known| known.inode)
}

/// Returns a thread's time namespaces after a record, from those `before` it and from /proc.
///
/// `changed_others` says whether the record shows a change of another namespace.
fn time_namespaces_after(
    namespaces: &mut Namespaces,
    before: TimeNamespaces,
    reading: ProcReading<'_>,
    changed_others: bool,
) -> TimeNamespaces {
    let observed_own = reading.namespace(NamespaceKind::TIME);
    let observed_for_children = reading.info.time_ns_for_children;
    let is_own_unchanged = has_same_inode(observed_own, before.own);
    if reading.later.changed_namespaces {
        // The reading is about a later state. It holds for this one only if it shows no change,
        // and another namespace explains why the record was written.
        let is_unchanged =
            is_own_unchanged && has_same_inode(observed_for_children, before.for_children);
        return if is_unchanged && changed_others { before } else { TimeNamespaces::default() };
    }
    let mut identify = |observed: ObservedNamespace, candidates: [Option<Namespace>; 2]| {
        let known =
            candidates.into_iter().flatten().find(|known| known.inode == observed.inode.inode);
        known.unwrap_or_else(|| namespaces.identify(observed, NamespaceOrigin::JoinedOrCreated))
    };
    // An exec in between changes the thread's own time namespace without a record.
    let own = observed_own
        .filter(|_| is_own_unchanged || !reading.later.executed)
        .map(|observed| identify(observed, [before.own, before.for_children]));
    let for_children =
        observed_for_children.map(|observed| identify(observed, [own, before.for_children]));
    TimeNamespaces { own, for_children }
}

impl<I: MappedImage> Tracker<I> {
    /// Applies a NAMESPACES record, and returns whether the thread's namespaces have changed.
    pub(super) fn apply_namespaces(
        &mut self,
        record: NamespacesRecord<'_>,
        reading: Option<ProcReading<'_>>,
    ) -> bool {
        let task = self.get_or_insert_task(record.task, record.time);
        let before = task.state.clone();
        let time_before = TimeNamespaces {
            own: before.namespace(NamespaceKind::TIME),
            for_children: task.time_ns_for_children,
        };

        let mut members = Vec::with_capacity(8);
        let mut changed_others = false;
        for (kind, &inode) in NamespaceKind::in_record_order().zip(record.inodes).take(MAX_KINDS) {
            if inode.inode == 0 {
                continue;
            }
            let previous = before.namespace(kind);
            if let Some(unchanged) = previous.filter(|previous| previous.inode == inode.inode) {
                members.push(unchanged);
                continue;
            }
            changed_others = true;
            // A child's pid namespace may be one that its parent joined or made earlier.
            let is_created = record.is_fork && previous.is_some() && kind != NamespaceKind::PID;
            let origin = if is_created {
                NamespaceOrigin::Created
            } else {
                NamespaceOrigin::JoinedOrCreated
            };
            let unique_id = reading.and_then(|reading| reading.unique_id(kind, inode));
            members.push(
                self.namespaces.identify(ObservedNamespace { kind, inode, unique_id }, origin),
            );
        }

        let time_after = match reading {
            _ if record.is_fork && !changed_others => time_before,
            Some(reading) => {
                time_namespaces_after(&mut self.namespaces, time_before, reading, changed_others)
            }
            None => TimeNamespaces::default(),
        };
        members.extend(time_after.own);
        self.get_or_insert_task(record.task, record.time).time_ns_for_children =
            time_after.for_children;
        self.set_namespaces(record.task.tid, &members, record.time)
    }

    /// Moves a thread to its time namespace for children. A new process and an exec both do that,
    /// and no record says so.
    pub(super) fn enter_time_ns_for_children(&mut self, tid: Tid, time: MonotonicNs) {
        let Some(task) = self.task(tid) else { return };
        let Some(set) = &task.state.namespaces else { return };
        if set.get(NamespaceKind::TIME) == task.time_ns_for_children {
            return;
        }
        let mut members = set.members.to_vec();
        members.retain(|member| member.kind != NamespaceKind::TIME);
        members.extend(task.time_ns_for_children);
        self.set_namespaces(tid, &members, time);
    }

    /// Puts a thread in the namespaces `members`, and returns whether it was in others before.
    pub(super) fn set_namespaces(
        &mut self,
        tid: Tid,
        members: &[Namespace],
        time: MonotonicNs,
    ) -> bool {
        let version = self.next_version();
        let Some(task) = self.tasks.get_mut(&tid) else { return false };
        if task.state.namespaces.as_ref().is_some_and(|set| *set.members == *members) {
            return false;
        }
        let set = self.namespaces.set_of(members);
        self.namespaces.enter(&set);
        if let Some(previous) = task.state.namespaces.replace(set) {
            self.namespaces.leave(&previous, time);
        }
        task.state.version = version;
        true
    }
}
