//! Questions about a record that only the records after it can answer.

use super::{Change, Timed};
use std::collections::VecDeque;

const MOST_LOOKAHEAD: usize = 4096;

/// Whether the process maps something before its pid is reused.
pub fn maps_soon<I>(pid: u32, later: &VecDeque<Timed<I>>) -> bool {
    let verdict = |timed: &Timed<I>| match timed.change {
        Change::Map { pid: other, .. } if other == pid => Some(true),
        Change::Fork { tid, .. } if tid == pid => Some(false),
        _ => None,
    };
    later.iter().take(MOST_LOOKAHEAD).find_map(verdict).unwrap_or(false)
}

/// What a thread did between a record and the moment that /proc was read for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Since {
    pub moved: bool,
    pub executed: bool,
}

impl Since {
    pub fn of<I>(pid: u32, tid: u32, until: u64, later: &VecDeque<Timed<I>>) -> Self {
        let mut since = Self::default();
        for (index, timed) in later.iter().take_while(|timed| timed.time <= until).enumerate() {
            match timed.change {
                Change::Namespaces { tid: other, .. } if other == tid => since.moved = true,
                Change::Comm { pid: other, exec: true, .. } if other == pid => {
                    since.executed = true
                }
                _ => since.moved = index >= MOST_LOOKAHEAD,
            }
            if since.moved {
                break;
            }
        }
        since
    }
}
