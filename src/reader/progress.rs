//! [`Progress`], which shows on a terminal how far a long query has come.

use crate::error::ResultExt;
use crate::util;
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A query that ends within this time shows nothing.
const FIRST_UPDATE: Duration = Duration::from_millis(700);
const UPDATE_INTERVAL: Duration = Duration::from_millis(100);
const ERASE_TO_END_OF_LINE: &str = "\x1b[K";

/// One line on standard error, which any thread can update. Dropping it erases the line.
pub struct Progress {
    total_bytes: u64,
    /// `None` if nothing is to be shown.
    state: Option<Mutex<State>>,
}

struct State {
    done_bytes: u64,
    next_update: Instant,
    is_shown: bool,
}

impl Progress {
    /// Creates it for the reading of `total_bytes`.
    pub fn new(total_bytes: u64, is_enabled: bool) -> Self {
        let state =
            || State { done_bytes: 0, next_update: Instant::now() + FIRST_UPDATE, is_shown: false };
        Self { total_bytes, state: is_enabled.then(state).map(Mutex::new) }
    }

    /// Counts bytes that have been read.
    pub fn advance(&self, bytes: u64) {
        let Some(mut state) = self.state.as_ref().map(util::lock) else { return };
        state.done_bytes += bytes;
        if Instant::now() >= state.next_update {
            state.next_update = Instant::now() + UPDATE_INTERVAL;
            state.is_shown = true;
            let percent = util::units::percent(state.done_bytes, self.total_bytes).min(99.0);
            let total = util::units::size(self.total_bytes);
            write!(io::stderr(), "\rReading: {percent:.0}% of {total}{ERASE_TO_END_OF_LINE}\r")
                .ok_or_debug("cannot show the progress");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.state.as_ref().is_some_and(|state| util::lock(state).is_shown) {
            write!(io::stderr(), "\r{ERASE_TO_END_OF_LINE}")
                .ok_or_debug("cannot erase the progress");
        }
    }
}
