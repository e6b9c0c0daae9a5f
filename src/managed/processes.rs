//! The processes whose frames must be read promptly: the table of [`Processes`].

use super::{FrameReader, ProcessMemory, RuntimeBinary, attach, prompt_language_of_file};
use crate::binaries::{Elf, OpenFile, SymbolResult};
use crate::format::records::SymbolError;
use crate::host::PidDir;
use crate::model::{Language, MissingCause, MissingFrames, MonotonicNs, Pid};
use crate::sys::{self, clock};
use arc_swap::ArcSwap;
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

const MAX_PROCESSES: usize = 8192;
/// How many of a process's files with a runtime's name are tried.
const MAX_CANDIDATE_FILES: usize = 16;
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// A probe can come while the runtime is still being loaded, so a refusal does not last.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(30);
/// A process can join the target later.
const OTHER_LIFETIME: Duration = Duration::from_secs(5);

/// A process whose runtime has been found.
pub struct AttachedProcess {
    pub language: Language,
    /// The reader of which each thread of the recorder makes its own copy.
    pub reader: Box<dyn FrameReader>,
}

/// What is known about one process. A state with a time is found out anew after that.
#[derive(Clone)]
pub enum ProcessState {
    /// It has mapped a file with a runtime's name, which has not been looked at.
    Candidate,
    Probing {
        until: MonotonicNs,
    },
    Attached(Arc<AttachedProcess>),
    Refused {
        missing: MissingFrames,
        until: MonotonicNs,
    },
    /// It has no such runtime, or is outside the target.
    Other {
        is_in_target: bool,
        until: MonotonicNs,
    },
}

/// The search for one process's runtime, which has begun.
pub struct Probe {
    processes: Arc<Processes>,
    pid: Pid,
    /// The time in its [`ProcessState::Probing`].
    until: MonotonicNs,
}

impl ProcessState {
    /// Returns whether the process must be probed before it can be read.
    pub fn needs_probe(&self, now: MonotonicNs) -> bool {
        match *self {
            Self::Candidate => true,
            Self::Attached(_) => false,
            Self::Probing { until } | Self::Refused { until, .. } | Self::Other { until, .. } => {
                now > until
            }
        }
    }

    /// Returns whether a thread of the recorder hangs on the process, or on its parent.
    pub fn is_hung(&self) -> bool {
        matches!(self, Self::Refused { missing, .. } if missing.cause == MissingCause::STALLED)
    }

    /// Returns the state of a process that is forked from this one, if that may have a runtime.
    pub fn of_child(self) -> Option<Self> {
        match self {
            Self::Other { .. } => None,
            Self::Probing { .. } => Some(Self::Candidate),
            state => Some(state),
        }
    }
}

/// The states of processes by their pids. Reading it takes no lock, so a real-time thread may.
#[derive(Default)]
pub struct Processes(ArcSwap<HashMap<Pid, ProcessState>>);

/// A mapping of a file with a runtime's name.
struct CandidateFile {
    language: Language,
    path: Vec<u8>,
    addresses: Range<u64>,
    offset: u64,
}

impl Processes {
    /// Returns the state of a process.
    pub fn get(&self, pid: Pid) -> Option<ProcessState> {
        self.0.load().get(&pid).cloned()
    }

    /// Returns all processes that have a state.
    pub fn all(&self) -> Vec<(Pid, ProcessState)> {
        self.0.load().iter().map(|(&pid, state)| (pid, state.clone())).collect()
    }

    /// Returns whether no process has a state.
    pub fn is_empty(&self) -> bool {
        self.0.load().is_empty()
    }

    /// Sets the states of processes, or with `None`, forgets them. New ones beyond the limit are
    /// left out.
    pub fn update(&self, changes: &[(Pid, Option<ProcessState>)]) {
        if changes.is_empty() {
            return;
        }
        self.0.rcu(|table| {
            let mut table = HashMap::clone(table);
            for (pid, state) in changes {
                table.remove(pid);
                if let Some(state) = state.as_ref().filter(|_| table.len() < MAX_PROCESSES) {
                    table.insert(*pid, state.clone());
                }
            }
            table
        });
    }

    /// Begins to probe a process, unless that is not needed.
    pub fn begin_probe(self: &Arc<Self>, pid: Pid, now: MonotonicNs) -> Option<Probe> {
        if self.get(pid).is_some_and(|state| !state.needs_probe(now)) {
            return None;
        }
        let until = now + PROBE_TIMEOUT;
        self.update(&[(pid, Some(ProcessState::Probing { until }))]);
        Some(Probe { processes: self.clone(), pid, until })
    }
}

impl Probe {
    /// Looks for the runtime in the process with `dir`, which is `None` if that is not to be read,
    /// and sets its state. This can hang.
    pub fn run(self, dir: Option<&PidDir>) {
        let found = dir.and_then(|dir| self.find_runtime(dir));
        let state = found.unwrap_or(ProcessState::Other {
            is_in_target: dir.is_some(),
            until: clock::now() + OTHER_LIFETIME,
        });
        // The process may have run another program meanwhile.
        if let Some(ProcessState::Probing { until }) = self.processes.get(self.pid)
            && until == self.until
        {
            self.processes.update(&[(self.pid, Some(state))]);
        }
    }

    fn find_runtime(&self, dir: &PidDir) -> Option<ProcessState> {
        let mut files = Vec::new();
        let listed = dir.for_each_mapping(|mapping| {
            let language = prompt_language_of_file(mapping.path);
            if let Some(language) = language.filter(|_| files.len() < MAX_CANDIDATE_FILES) {
                let addresses = mapping.start..mapping.end;
                let path = mapping.path.to_vec();
                files.push(CandidateFile { language, path, addresses, offset: mapping.offset });
            }
        });
        // V8 maps a part of its file a second time, where the file's other parts are not.
        files.sort_by_key(|file| file.offset);
        listed.ok().and_then(|()| files.iter().find_map(|file| file.probe(self.pid, dir)))
    }
}

impl CandidateFile {
    /// Returns the state of its process, unless the file holds no runtime.
    fn probe(&self, pid: Pid, dir: &PidDir) -> Option<ProcessState> {
        let language = self.language;
        let until = clock::now() + REFUSAL_LIFETIME;
        let refused =
            |cause| ProcessState::Refused { missing: MissingFrames::new(language, cause), until };
        let file = match self.open(dir) {
            Err(SymbolError::DENIED) => return Some(refused(MissingCause::DENIED)),
            Err(_) => return Some(refused(MissingCause::GONE)),
            Ok(file) => file,
        };
        let elf = Elf::parse(&file).ok()?;
        let binary =
            RuntimeBinary::new(&self.path, &file, &elf, self.addresses.clone(), self.offset)?;
        let memory = ProcessMemory::new(pid.leader());
        let attached = attach(language, &binary, &memory);
        Some(match (memory.failure(), attached?) {
            (Some(cause), _) => refused(cause),
            (None, Ok(reader)) => {
                ProcessState::Attached(AttachedProcess { language, reader }.into())
            }
            (None, Err(missing)) => ProcessState::Refused { missing, until },
        })
    }

    fn open(&self, dir: &PidDir) -> SymbolResult<OpenFile> {
        let link = PidDir::map_files_link(self.addresses.start, self.addresses.end);
        OpenFile::new(sys::pin_at(dir, &link)?)
    }
}
