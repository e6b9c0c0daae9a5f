//! What only the events after a record can tell about it.

use super::{TimedEvent, TrackerEvent};
use crate::model::{MonotonicNs, Pid, TaskId};
use std::collections::VecDeque;

const MAX_LOOKAHEAD_EVENTS: usize = 4096;

/// Returns whether the process maps something in `later` before its pid is reused.
pub fn has_upcoming_mmap<I>(pid: Pid, later: &VecDeque<TimedEvent<I>>) -> bool {
    for timed in later.iter().take(MAX_LOOKAHEAD_EVENTS) {
        match timed.event {
            TrackerEvent::Mmap { pid: other, .. } if other == pid => return true,
            TrackerEvent::Fork { task, .. } if task.tid == pid.leader() => return false,
            _ => {}
        }
    }
    false
}

/// What a thread did between a record and the reading of /proc that the record caused.
#[derive(Clone, Copy, Debug, Default)]
pub struct LaterEvents {
    /// Also set if there were too many events to tell.
    pub changed_namespaces: bool,
    pub executed: bool,
}

impl LaterEvents {
    /// Looks for `task` in those of `later` that are not after `until`.
    pub fn find<I>(task: TaskId, until: MonotonicNs, later: &VecDeque<TimedEvent<I>>) -> Self {
        let mut found = Self::default();
        for (index, timed) in later.iter().take_while(|timed| timed.time <= until).enumerate() {
            match timed.event {
                TrackerEvent::Namespaces { task: other, .. } if other.tid == task.tid => {
                    found.changed_namespaces = true;
                }
                TrackerEvent::Comm { task: other, is_exec: true, .. } if other.pid == task.pid => {
                    found.executed = true;
                }
                _ => found.changed_namespaces = index >= MAX_LOOKAHEAD_EVENTS,
            }
            if found.changed_namespaces {
                break;
            }
        }
        found
    }
}
