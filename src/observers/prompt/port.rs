//! The writer's end of the prompt read: the [`PromptPort`].

use super::cpu_reader::MAX_QUEUED_READINGS;
use super::{Shared, Wanted};
use crate::binaries::ImageRef;
use crate::managed::{ProcessState, prompt_language_of_file};
use crate::model::{Pid, PromptReading, TaskId};
use crate::pipeline::Input;
use crate::track::{Mapping, TrackerEvent};
use crossbeam_channel::{Receiver, Sender};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// What keeps the table of processes up to date from the writer's inputs, and takes the readings.
pub struct PromptPort {
    shared: Arc<Shared>,
    wanted: Sender<Wanted>,
    new_queues: Receiver<rtrb::Consumer<PromptReading>>,
    queues: Vec<rtrb::Consumer<PromptReading>>,
    /// The changes to the table that the current inputs have made.
    changes: HashMap<Pid, Option<ProcessState>>,
    has_wanted: bool,
    has_no_trigger: bool,
}

fn is_runtime(mapping: &Mapping<ImageRef>) -> bool {
    prompt_language_of_file(&mapping.image.path).is_some()
}

impl PromptPort {
    pub(super) fn new(
        shared: Arc<Shared>,
        wanted: Sender<Wanted>,
        new_queues: Receiver<rtrb::Consumer<PromptReading>>,
    ) -> Self {
        Self {
            shared,
            wanted,
            new_queues,
            queues: Vec::new(),
            changes: HashMap::default(),
            has_wanted: false,
            has_no_trigger: false,
        }
    }

    /// Takes note of inputs that have just arrived.
    pub fn observe(&mut self, inputs: &[Input]) {
        for input in inputs {
            if let Input::Event(timed) = input {
                self.apply(&timed.event);
            }
        }
        self.shared.processes.update(&self.changes.drain().collect::<Vec<_>>());
        if std::mem::take(&mut self.has_wanted) {
            self.shared.waker.wake();
        }
    }

    /// Asks for threads to be read from now on, whose samples have had no reading.
    pub fn request(&mut self, threads: Vec<TaskId>) {
        for task in threads {
            self.want(Wanted::Sampled(task));
        }
        self.observe(&[]);
    }

    fn state(&self, pid: Pid) -> Option<ProcessState> {
        self.changes.get(&pid).cloned().unwrap_or_else(|| self.shared.processes.get(pid))
    }

    fn want(&mut self, wanted: Wanted) {
        // Without room, its samples will ask again.
        self.has_wanted |= self.wanted.try_send(wanted).is_ok();
    }

    fn apply(&mut self, event: &TrackerEvent<ImageRef>) {
        match event {
            TrackerEvent::Mmap { pid, mapping } if is_runtime(mapping) => {
                if !self.state(*pid).is_some_and(|state| state.is_hung()) {
                    self.changes.insert(*pid, Some(ProcessState::Candidate));
                }
                self.want(Wanted::Process(*pid));
            }
            TrackerEvent::Snapshot(process)
                if process.mappings.iter().flatten().any(is_runtime) =>
            {
                if self.state(process.pid).is_none() {
                    self.changes.insert(process.pid, Some(ProcessState::Candidate));
                }
                let mut names = HashSet::default();
                for thread in process.threads.iter().filter(|thread| names.insert(&thread.comm)) {
                    self.want(Wanted::Thread(TaskId { pid: process.pid, tid: thread.tid }));
                }
            }
            TrackerEvent::Fork { task, parent } if task.is_leader() => {
                let inherited = self.state(parent.pid).and_then(ProcessState::of_child);
                if inherited.is_some() && self.state(task.pid).is_none() {
                    self.changes.insert(task.pid, inherited);
                }
            }
            TrackerEvent::Comm { task, is_exec: false, .. }
                if self.state(task.pid).and_then(ProcessState::of_child).is_some() =>
            {
                self.want(Wanted::Thread(*task));
            }
            TrackerEvent::Comm { task, is_exec: true, .. } | TrackerEvent::Exit { task }
                if task.is_leader() && self.state(task.pid).is_some() =>
            {
                self.changes.insert(task.pid, None);
            }
            _ => {}
        }
    }

    /// Removes the readings that have arrived, and appends them to `inputs`.
    pub fn take_inputs(&mut self, inputs: &mut Vec<Input>) {
        self.queues.extend(self.new_queues.try_iter());
        let mut readings = Vec::new();
        self.queues.retain_mut(|queue| {
            let is_open = !queue.is_abandoned();
            readings.extend(std::iter::from_fn(|| queue.pop().ok()).take(MAX_QUEUED_READINGS));
            is_open
        });
        if !readings.is_empty() {
            let byte_count = readings.iter().map(PromptReading::heap_bytes).sum();
            self.shared.queued_bytes.fetch_sub(byte_count, Relaxed);
            inputs.push(Input::PromptReadings(readings));
        }
        if self.shared.has_no_trigger.load(Relaxed) != self.has_no_trigger {
            self.has_no_trigger = !self.has_no_trigger;
            inputs.push(Input::HasNoTrigger(self.has_no_trigger));
        }
    }
}
