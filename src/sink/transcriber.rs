//! Applies changes to the tracker, and writes each sample as what its thread was at that instant. Does no I/O.

use super::frames::{Spaces, StackBuilder, Stalled};
use super::questions::Question;
use crate::clock::SECOND;
use crate::format::entries::{self, Cause, Context, EventInfo, Gap, Loss, Origin};
use crate::format::{Encoder, Row, Sealed, Step, Tally, TaskEntry};
use crate::records::{NO_TASK, Sample, SampleBatch, Stamp};
use crate::symbols::{Answer, Held, ImageRef};
use crate::track::{Cgroups, Change, Noted, ROOT_CGROUP, Task, Timed, Tracker};
use crate::{sys, text};
use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;
use std::sync::Arc;

/// Marks the context keys of tasks that the tracker does not know.
const UNTRACKED: u64 = 1 << 63;
/// Keeps the start of a segment well within its limits. What is left out is still defined when it is sampled.
const MOST_INTRODUCTIONS: usize = 20_000;
const MOST_WANTS: usize = 10_000;
const MOST_ANNOUNCED_MAPPINGS: usize = 100_000;

/// Something that the host could tell.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Want {
    Process(u32),
    /// The cgroup of a thread whose samples say "root".
    Placement(u32),
    CgroupPath(u64),
    CgroupCheck(u64),
    CgroupName(u64, Box<[u8]>),
}

pub struct Transcriber {
    pub encoder: Encoder,
    pub tracker: Tracker<ImageRef>,
    pub cgroups: Cgroups,
    pub wants: HashSet<Want>,
    /// Absent if the whole host is sampled. Otherwise the cgroups that are, which may be none.
    scope: Option<Vec<Vec<u8>>>,
    /// The processes that the recording was asked to follow.
    targets: Vec<u32>,
    /// Whether the kernel's ids leave out host services, so that /proc's cgroup stands in for "root".
    pub uses_placement: bool,
    /// While the disk is blocked nothing more is encoded, but tracking goes on.
    pub is_muted: bool,
    /// Since when each followed process has been out of the kernel's sight. Pid 0 stands for a cgroup.
    detached: HashMap<u32, u64>,
    gaps: Vec<Gap>,
    origin: Origin,
    events: Vec<EventInfo>,
    pub(super) stacks: StackBuilder,
    /// The samples that kept the kernel's chain because a table was late, until they are taken.
    pub not_unwound: Option<Loss>,
    /// What pid 0 is, where it can only be the idle task.
    idle: Option<Task>,
    samples_by_cgroup: HashMap<u64, u64>,
    /// Segments count up from a random id.
    pub next_segment: u64,
    /// The latest time that has been dealt with.
    pub time: u64,
}

fn namespaces_id(encoder: &mut Encoder, task: &Task) -> u32 {
    task.namespaces.as_ref().map_or(0, |set| encoder.namespace_set(set.serial, &set.members))
}

fn comm_id(encoder: &mut Encoder, task: &Task) -> u32 {
    task.comm.as_ref().map_or(0, |name| encoder.comm(name))
}

fn introduce_task(encoder: &mut Encoder, task: &Task, time: u64) {
    let step = Step::Existing { comm: comm_id(encoder, task), set: namespaces_id(encoder, task) };
    encoder.task(TaskEntry { time, pid: task.pid, tid: task.tid, step });
}

/// Defines a cgroup's ancestors and then the cgroup, unless the segment has it.
fn cgroup_id(encoder: &mut Encoder, cgroups: &Cgroups, key: u64) -> u32 {
    let undefined = |key: &u64| *key != 0 && encoder.known_cgroup(*key).is_none();
    let line: Vec<u64> = std::iter::successors(Some(key), |&key| Some(cgroups.get(key)?.parent))
        .take_while(undefined)
        .collect();
    line.into_iter().rev().for_each(|key| define_cgroup(encoder, cgroups, key));
    encoder.known_cgroup(key).unwrap_or(0)
}

fn define_cgroup(encoder: &mut Encoder, cgroups: &Cgroups, key: u64) {
    let Some(cgroup) = cgroups.get(key) else { return };
    let (parent, path) =
        (encoder.known_cgroup(cgroup.parent).unwrap_or(0), cgroup.path.as_deref().map(Vec::from));
    let id = encoder.cgroup(
        key,
        entries::Cgroup {
            id: 0,
            parent,
            kernel_id: Cgroups::kernel_id(key),
            path,
            created: cgroup.created,
        },
    );
    if let Some(container) = &cgroup.container {
        encoder.container(
            entries::Container { cgroup: id, ..(**container).clone() },
            cgroup.path.as_deref().unwrap_or_default(),
        );
    }
    if let Some(time) = cgroup.removed {
        encoder.cgroup_removed(id, time);
    }
}

impl Transcriber {
    /// `scope` is absent if the whole host is sampled. Otherwise only what is sampled or followed is written down.
    pub fn new(
        origin: Origin,
        events: Vec<EventInfo>,
        scope: Option<Vec<Vec<u8>>>,
        targets: Vec<u32>,
        sees_idle: bool,
    ) -> Self {
        let mut tracker = Tracker::default();
        let idle = sees_idle.then(|| tracker.idle_task(&origin.host_namespaces));
        let mut cgroups = Cgroups::default();
        cgroups.learn(ROOT_CGROUP, Some(b"/"), None);
        let (encoder, wants, stacks, samples_by_cgroup) = Default::default();
        Self {
            encoder,
            tracker,
            cgroups,
            wants,
            scope,
            targets,
            uses_placement: false,
            is_muted: false,
            gaps: Vec::new(),
            detached: HashMap::default(),
            origin,
            events,
            stacks,
            not_unwound: None,
            idle,
            samples_by_cgroup,
            next_segment: sys::random(),
            time: 0,
        }
    }

    /// Starts a segment, and gives what the last one held unsealed.
    pub fn begin_segment(&mut self, time: u64) -> Tally {
        self.next_segment = self.next_segment.wrapping_add(1);
        let abandoned = self.encoder.begin(self.next_segment, time, &self.origin, &self.events);
        self.stacks.begin_segment();
        self.time = self.time.max(time);
        abandoned
    }

    /// Writes down every cgroup and thread that is known, as the first segment's account of what was there before.
    pub fn introduce_host(&mut self) {
        let mut keys: Vec<u64> = self.cgroups.iter().map(|(key, _)| key).collect();
        keys.sort_unstable();
        keys.into_iter().take(MOST_INTRODUCTIONS).for_each(|key| self.restate_cgroup(key));
        self.introduce_containers();
        let mut tasks: Vec<&Task> = self
            .tracker
            .live_tasks()
            .filter(|task| self.scope.is_none() || task.followed)
            .collect();
        tasks.sort_unstable_by_key(|task| (task.pid, task.tid));
        for task in tasks.into_iter().take(MOST_INTRODUCTIONS) {
            introduce_task(&mut self.encoder, task, self.time);
        }
    }

    /// Writes down the running containers, so that each segment can list them whether or not they are sampled in it.
    pub fn introduce_containers(&mut self) {
        let running = self.cgroups.iter().filter(|(key, cgroup)| {
            cgroup.container.is_some() && cgroup.removed.is_none() && Cgroups::kernel_id(*key) != 0
        });
        let mut running: Vec<(u64, Option<u32>)> = running
            .map(|(key, cgroup)| (key, cgroup.resident))
            .take(MOST_INTRODUCTIONS / 8)
            .collect();
        running.sort_unstable();
        for (key, resident) in running {
            if self.encoder.known_cgroup(key).is_none() {
                self.restate_cgroup(key);
            }
            resident.into_iter().for_each(|pid| self.introduce_resident(key, pid));
        }
    }

    pub fn is_segment_full(&self) -> bool {
        self.encoder.is_segment_full() || self.stacks.announced() >= MOST_ANNOUNCED_MAPPINGS
    }

    fn want(&mut self, want: Want) {
        if self.wants.len() < MOST_WANTS {
            self.wants.insert(want);
        }
    }

    fn is_in_scope(&self, path: &[u8]) -> bool {
        self.scope
            .as_ref()
            .is_none_or(|tops| tops.iter().any(|top| text::is_at_or_below(path, top)))
    }

    /// Takes note of a cgroup. `created` is absent for one that was found.
    pub fn learn_cgroup(&mut self, id: u64, path: &[u8], created: Option<u64>) {
        if let Some(time) = created.filter(|_| self.scope.iter().flatten().any(|top| top == path)) {
            self.detached.entry(0).or_insert(time);
        }
        if self.cgroups.learn(id, Some(path), created) {
            self.restate_cgroup(id);
        }
    }

    /// Writes what is now known of a cgroup, if it is in the segment or belongs there.
    pub fn restate_cgroup(&mut self, key: u64) {
        let Some(cgroup) = self.cgroups.get(key).filter(|_| !self.is_muted) else { return };
        if self.encoder.known_cgroup(key).is_some()
            || cgroup.path.as_ref().is_some_and(|path| self.is_in_scope(path))
        {
            cgroup_id(&mut self.encoder, &self.cgroups, cgroup.parent);
            define_cgroup(&mut self.encoder, &self.cgroups, key);
        }
    }

    pub fn name_cgroup(&mut self, key: u64, container: Box<entries::Container>) {
        let Some(cgroup) = self.cgroups.get_mut(key) else { return };
        let container = cgroup.container.insert(container);
        match (self.encoder.known_cgroup(key).filter(|_| !self.is_muted), &cgroup.path) {
            (Some(id), Some(path)) => self
                .encoder
                .container(entries::Container { cgroup: id, ..(**container).clone() }, path),
            _ => self.restate_cgroup(key),
        }
    }

    pub fn remove_cgroup(&mut self, id: u64, time: u64) {
        self.cgroups.remove(id, time);
        if let Some(cgroup) = self.encoder.known_cgroup(id).filter(|_| !self.is_muted) {
            self.encoder.cgroup_removed(cgroup, time);
        }
    }

    pub fn change(&mut self, timed: Timed<ImageRef>, later: &VecDeque<Timed<ImageRef>>) {
        // One that arrives late is written with the time that the journal has reached.
        self.time = self.time.max(timed.time);
        let (time, mut emptied) = (self.time, 0);
        if let Change::Resident { pid, cgroup } = timed.change {
            return self.introduce_resident(cgroup, pid);
        }
        let Self { encoder, targets, scope, is_muted, detached, .. } = self;
        let mut unsampled = None;
        self.tracker.apply(timed, later, |task, noted| {
            task.followed |= targets.contains(&task.pid);
            if noted == Noted::Exited && task.pid == task.tid {
                emptied = task.last_cgroup;
                unsampled = detached.remove(&task.pid);
            }
            if noted == Noted::Detached && task.followed && !targets.is_empty() {
                detached.insert(task.pid, time);
            }
            if *is_muted || (scope.is_some() && !task.followed) {
                return;
            }
            let step = match noted {
                Noted::Forked { parent_pid, parent_tid } => Step::Fork { parent_pid, parent_tid },
                Noted::Exited => Step::Exit,
                Noted::Detached => return,
                Noted::Renamed { exec: true } => Step::Exec { comm: comm_id(encoder, task) },
                Noted::Renamed { exec: false } => Step::Comm { comm: comm_id(encoder, task) },
                Noted::Moved => Step::Namespaces { set: namespaces_id(encoder, task) },
                Noted::Found => return introduce_task(encoder, task, time),
            };
            encoder.task(TaskEntry { time, pid: task.pid, tid: task.tid, step });
        });
        self.gaps.extend(unsampled.map(|from| Gap {
            from,
            to: time,
            cause: Cause::DETACHED,
            cpu: None,
        }));
        if emptied > ROOT_CGROUP {
            self.want(Want::CgroupCheck(emptied));
        }
    }

    fn introduce_resident(&mut self, key: u64, pid: u32) {
        let Some(cgroup) = self.cgroups.get_mut(key) else { return };
        cgroup.resident = Some(pid);
        if let Some(task) = self.tracker.task(pid).filter(|task| {
            task.exited.is_none() && !self.is_muted && self.encoder.known_cgroup(key).is_some()
        }) {
            self.context_id(&task.clone(), key, false);
        }
    }

    /// Writes a run of one CPU's samples.
    ///
    /// Stops at a sample whose stack needs a binary's table, and gives that binary and how many samples are left.
    pub fn samples(
        &mut self,
        cpu: Option<u32>,
        stamps: &[Stamp],
        batch: &SampleBatch,
    ) -> Option<(Arc<Held>, usize)> {
        let (mut left, bytes) = (stamps.len(), &batch.bytes);
        let task =
            |stamp: &Stamp| (batch.at(*stamp).tid, batch.at(*stamp).pid, batch.at(*stamp).cgroup);
        for run in stamps.chunk_by(|a, b| a.sample == b.sample || task(a) == task(b)) {
            let newest = run[run.len() - 1];
            let (context, pid, cgroup) =
                self.attribute(&Sample { time: newest.time, ..*batch.at(newest) }, cpu);
            let user = self.tracker.process(pid).map(|process| (process.serial, &process.maps));
            let spaces = Spaces { kernel: &self.tracker.kernel, user };
            let (mut last, busy) = (None, self.samples_by_cgroup.entry(cgroup).or_default());
            for alike in run.chunk_by(|a, b| a.sample == b.sample) {
                let sample = &Sample { time: alike[0].time, pid, ..*batch.at(alike[0]) };
                let Sample { time, period, event, .. } = *sample;
                let unwound = (!sample.user_state.is_empty())
                    .then(|| self.stacks.unwound(&mut self.encoder, spaces, sample, bytes));
                let stack = match (unwound, last) {
                    (Some(Ok(stack)), _) => stack,
                    (Some(Err(Stalled::Needs(held))), _) => return Some((held, left)),
                    (None, Some((chain, stack))) if chain == sample.chain => stack,
                    (waiting, _) => {
                        if waiting.is_some() {
                            let first = Loss {
                                from: time,
                                to: time,
                                cause: Cause::UNWINDING,
                                cpu: None,
                                event: Some(event),
                                count: 0,
                            };
                            let loss = self.not_unwound.get_or_insert(first);
                            (loss.from, loss.to, loss.count) =
                                (loss.from.min(time), loss.to.max(time), loss.count + 1);
                            loss.event = loss.event.filter(|&other| other == event);
                        }
                        let stack = self.stacks.chain(
                            &mut self.encoder,
                            spaces,
                            sample,
                            sample.chain.of(bytes),
                        );
                        last.insert((sample.chain, stack)).1
                    }
                };
                self.encoder.sample(
                    event,
                    cpu,
                    &Row { time, context, stack, period, payload: sample.payload.of(bytes) },
                );
                let latest =
                    self.encoder.repeat_sample(alike[1..].iter().map(|stamp| stamp.time)).max(time);
                (*busy, left, self.time) =
                    (*busy + alike.len() as u64, left - alike.len(), self.time.max(latest));
            }
        }
        None
    }

    /// What there is to ask about the places in code that were hit since the last call.
    pub fn take_questions(&mut self, ends_segment: bool) -> Vec<Question> {
        self.stacks.questions.take(self.encoder.segment(), &self.tracker, ends_segment)
    }

    pub fn store_answer(&mut self, binary: u32, answer: Answer) {
        self.stacks.questions.absorb(&mut self.encoder, binary, answer, self.time);
    }

    /// Ends the segment, whatever is still unanswered.
    pub fn close_segment(&mut self, time: u64) -> Sealed {
        self.stacks.questions.give_up(&mut self.encoder);
        self.encoder.close(time)
    }

    /// Gives a sample's context, process and cgroup.
    fn attribute(&mut self, sample: &Sample, cpu: Option<u32>) -> (u32, u32, u64) {
        let Sample { pid, tid, time, mut cgroup, .. } = *sample;
        let (stale, mut first_sample, mut unconfirmed);
        (first_sample, unconfirmed) = (false, false);
        let task = match self.tracker.sampled(pid, tid, cpu, cgroup, time) {
            Some(task) => {
                stale = task.exited.is_none() && task.last_asked + SECOND < time;
                // Only those that run for a while are worth reading /proc for.
                unconfirmed = !task.is_confirmed && task.last_asked != 0;
                first_sample = !std::mem::replace(&mut task.followed, true);
                task.last_asked = if stale { time } else { task.last_asked };
                task.clone()
            }
            None if pid == 0 => {
                stale = false;
                self.idle.clone().unwrap_or(Task::unknown(NO_TASK, NO_TASK, UNTRACKED))
            }
            None => {
                stale = pid != NO_TASK;
                Task::unknown(pid, tid, UNTRACKED | u64::from(pid) << 32 | u64::from(tid))
            }
        };
        let process = self.tracker.process(task.pid);
        let (is_known, is_kernel_thread) = (
            process.is_some_and(|process| process.is_known),
            task.pid == 0 || process.is_some_and(|process| process.is_kernel_thread),
        );
        if stale && (unconfirmed || !is_known || !task.is_fully_known()) {
            self.want(Want::Process(pid));
        }
        if self.uses_placement && cgroup == ROOT_CGROUP && !is_kernel_thread {
            // No record tells of a move between cgroups, so a task that runs is asked about again and again.
            if stale {
                self.want(Want::Placement(tid));
            }
            if let Some(path) = task.placed.as_deref().filter(|&path| path != b"/") {
                cgroup = self.cgroups.place(path, time);
                if self.encoder.known_cgroup(cgroup).is_none() {
                    self.want(Want::CgroupName(cgroup, path.into()));
                }
            }
        } else if cgroup != 0 && self.cgroups.learn(cgroup, None, None) {
            self.want(Want::CgroupPath(cgroup));
        }
        if first_sample && self.scope.is_some() {
            introduce_task(&mut self.encoder, &task, time);
        }
        (self.context_id(&task, cgroup, is_kernel_thread), task.pid, cgroup)
    }

    fn context_id(&mut self, task: &Task, cgroup: u64, is_kernel_thread: bool) -> u32 {
        let encoder = &mut self.encoder;
        encoder.known_context((task.identity, cgroup)).unwrap_or_else(|| {
            let pid = (task.pid != NO_TASK).then_some(task.pid);
            let thread = pid.filter(|_| task.tid != NO_TASK).map(|pid| task.tid.wrapping_sub(pid));
            let (comm, namespaces) = (comm_id(encoder, task), namespaces_id(encoder, task));
            let context = Context {
                id: 0,
                pid,
                thread,
                comm,
                namespaces,
                cgroup: cgroup_id(encoder, &self.cgroups, cgroup),
                is_kernel_thread,
            };
            encoder.context((task.identity, cgroup), context)
        })
    }

    /// The times up to `time` in which something that should be sampled was not, since the last call.
    pub fn take_gaps(&mut self, time: u64) -> Vec<Gap> {
        let open = self.detached.values_mut().filter(|since| **since < time).map(|since| Gap {
            from: std::mem::replace(since, time),
            to: time,
            cause: Cause::DETACHED,
            cpu: None,
        });
        self.gaps.drain(..).chain(open).collect()
    }

    /// The samples of each cgroup since the last call, by a name for people.
    pub fn take_busy_cgroups(&mut self) -> impl Iterator<Item = (String, u64)> {
        self.samples_by_cgroup.drain().map(|(key, count)| {
            let cgroup = self.cgroups.get(key);
            let container = cgroup
                .and_then(|cgroup| cgroup.container.as_ref())
                .filter(|container| !container.name.is_empty());
            let path = || Some(text::from_bytes(cgroup?.path.as_ref()?).into_owned());
            let name =
                container.map(|container| container.full_name(&container.name)).or_else(path);
            (name.unwrap_or_else(|| format!("[cgroup {key}]")), count)
        })
    }

    /// Lets go of what has ended.
    pub fn evict(&mut self, time: u64) {
        self.cgroups.evict(time);
        self.tracker.evict(time);
    }
}
