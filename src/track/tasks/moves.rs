//! Which namespaces a task is in after a record, of which the time namespace must be worked out.

use super::{Task, Tracker};
use crate::format::entries::Namespace;
use crate::records::Link;
use crate::track::lookahead::Since;
use crate::track::namespaces::Arrival;
use crate::track::{Facts, Sighting};

const MOST_KINDS: usize = 128;

impl<I: Clone> Tracker<I> {
    /// A new process and an exec both move to the time namespace for children, and no record says so.
    pub(super) fn adopt_children_time(&mut self, tid: u32, time: u64) {
        let Some(Task { namespaces: Some(set), children_time, .. }) = self.tasks.get(&tid) else {
            return;
        };
        if set.get(Namespace::TIME) != *children_time {
            let members: Vec<Namespace> = set
                .members
                .iter()
                .copied()
                .filter(|member| member.kind != Namespace::TIME)
                .chain(*children_time)
                .collect();
            self.move_to(tid, &members, time);
        }
    }

    /// Gives whether the task's namespaces were others before.
    pub(super) fn move_to(&mut self, tid: u32, members: &[Namespace], time: u64) -> bool {
        let identity = self.next_serial();
        let Some(task) = self
            .tasks
            .get_mut(&tid)
            .filter(|task| task.namespaces.as_ref().is_none_or(|set| *set.members != *members))
        else {
            return false;
        };
        let set = self.namespaces.set_of(members);
        self.namespaces.enter(&set);
        task.namespaces.replace(set).iter().for_each(|old| self.namespaces.leave(old, time));
        task.identity = identity;
        true
    }

    pub(super) fn namespaces_record(
        &mut self,
        pid: u32,
        tid: u32,
        links: &[Link],
        forked: bool,
        facts: Option<(&Facts, Since)>,
        time: u64,
    ) -> bool {
        let task = self.live_task(pid, tid, time);
        let (before, children_before) = (task.namespaces.clone(), task.children_time);
        let had = |kind: u32| before.as_ref().and_then(|set| set.get(kind));
        let sighting = |kind: u32| {
            facts.and_then(|(facts, _)| {
                facts.namespaces.iter().find(|seen| seen.kind == kind).copied()
            })
        };
        let moved_again = facts.is_some_and(|(_, since)| since.moved);
        let mut members = Vec::with_capacity(8);
        let mut others_changed = false;
        for (kind, &link) in
            (0..).zip(links.iter().take(MOST_KINDS)).filter(|(_, link)| link.inode != 0)
        {
            members.push(had(kind).filter(|old| old.inode == link.inode).unwrap_or_else(|| {
                others_changed = true;
                // A child's pid namespace may be one that its parent joined or made earlier.
                let arrival = if forked && had(kind).is_some() && kind != Namespace::PID {
                    Arrival::Created
                } else {
                    Arrival::Moved
                };
                let unique = sighting(kind)
                    .filter(|seen| seen.link == link && !moved_again)
                    .and_then(|seen| seen.unique);
                self.namespaces.identify(Sighting { kind, link, unique }, arrival)
            }));
        }
        let mut identify = |seen: Option<Sighting>, known: [Option<Namespace>; 2]| {
            seen.map(|seen| {
                known
                    .into_iter()
                    .flatten()
                    .find(|old| old.inode == seen.link.inode)
                    .unwrap_or_else(|| self.namespaces.identify(seen, Arrival::Moved))
            })
        };
        let unchanged = (had(Namespace::TIME), children_before);
        let is = |seen: Option<Sighting>, known: Option<Namespace>| {
            seen.map(|seen| seen.link.inode) == known.map(|known| known.inode)
        };
        // The record leaves out the time namespace, so /proc was asked. Its answer holds for this instant only if
        // nothing came between, or if it shows no change and the call is explained by another namespace.
        let (own_time, children_time) = match facts {
            _ if forked && !others_changed => unchanged,
            None => (None, None),
            Some((facts, since)) => {
                let (own, children) = (sighting(Namespace::TIME), facts.children_time);
                let looks_unchanged = is(own, unchanged.0) && is(children, unchanged.1);
                if since.moved {
                    if looks_unchanged && others_changed { unchanged } else { (None, None) }
                } else {
                    let own = identify(
                        own.filter(|_| !since.executed || is(own, unchanged.0)),
                        [unchanged.0, unchanged.1],
                    );
                    (own, identify(children, [own, unchanged.1]))
                }
            }
        };
        members.extend(own_time);
        self.tasks.entry(tid).or_default().children_time = children_time;
        self.move_to(tid, &members, time)
    }
}
