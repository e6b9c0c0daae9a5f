//! Messages on standard error, with syslog priorities where that is systemd's journal.
//!
//! The levels are error, warning and info, and with `-v` also debug. Debug messages are errors that
//! the program works around, such as a process that was gone before it could be read.

use super::status;
use crate::error::Result;
use crate::util::{self, Dropped, QueueSender, byte_queue, lock, text};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// While this is set, nothing is printed, because `top` has the terminal or the stream is blocked.
static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// While a [`LogThread`] exists, messages go here instead of straight to standard error.
static QUEUE: Mutex<Option<QueueSender<String>>> = Mutex::new(None);

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// How long the program's end waits for standard error to take the last messages.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

struct Logger;

fn print(text: &str) {
    // There is nowhere left to report a failure of this write.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// The thread that prints messages while a recording runs. Dropping it prints what is left.
///
/// Standard error may be a file on the very disk that has blocked, or a pipe that nobody reads. No
/// thread of the recorder may wait for that.
pub struct LogThread {
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl LogThread {
    /// Starts the thread, and sends all later messages through it.
    pub fn start() -> Result<Self> {
        let (sender, receiver) = byte_queue::<String>(MAX_QUEUED_BYTES, Dropped::LogMessage);
        let (alive, ended) = crossbeam_channel::bounded::<()>(0);
        util::spawn("nsr-log", move || {
            let _alive = alive;
            while let Some(text) = receiver.recv() {
                print(&text);
            }
        })?;
        *lock(&QUEUE) = Some(sender);
        Ok(Self { ended })
    }
}

impl Drop for LogThread {
    fn drop(&mut self) {
        *lock(&QUEUE) = None;
        if self.ended.recv_timeout(FLUSH_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            // Any later message would wait for ever too.
            IS_MUTED.store(true, Relaxed);
        }
    }
}

/// Returns whether standard error is the journal.
///
/// systemd names its stream by device and inode, since a redirection would leave the variable set.
fn is_journal() -> bool {
    let Ok(stat) = nix::sys::stat::fstat(io::stderr()) else { return false };
    std::env::var("JOURNAL_STREAM")
        .is_ok_and(|name| name == format!("{}:{}", stat.st_dev, stat.st_ino))
}

/// Returns the lines to print for a message. Control characters in it are escaped.
fn format_message(level: Level, message: &str, is_journal: bool) -> String {
    let (priority, label) = match level {
        Level::Error => ("<3>", "nsrecord: error: "),
        Level::Warn => ("<4>", "nsrecord: warning: "),
        Level::Info => ("<6>", "nsrecord: "),
        Level::Debug | Level::Trace => ("<7>", "nsrecord: debug: "),
    };
    let mut lines = String::new();
    for (index, line) in message.lines().enumerate() {
        let prefix = match index {
            _ if is_journal => priority,
            0 => label,
            _ => "  ",
        };
        lines.extend([prefix, &text::printable(line), "\n"]);
    }
    lines
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("nsrecord") && !IS_MUTED.load(Relaxed)
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let lines = format_message(record.level(), &record.args().to_string(), is_journal());
        let text = [status::erase_sequence(), &lines].concat();
        let queue = lock(&QUEUE).clone();
        match queue {
            Some(queue) => {
                let heap_bytes = text.len();
                queue.send(text, heap_bytes);
            }
            None => print(&text),
        }
    }

    fn flush(&self) {}
}

/// Makes the `log` macros print to standard error.
pub fn install(is_verbose: bool) {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(if is_verbose { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

/// Leaves only warnings and errors, for `-q`. It has no effect after `-v`.
pub fn set_quiet() {
    if log::max_level() == LevelFilter::Info {
        log::set_max_level(LevelFilter::Warn);
    }
}

/// Drops all messages until [`unmute`].
#[cfg(feature = "top")]
pub fn mute() {
    IS_MUTED.store(true, Relaxed);
}

/// Prints messages again after [`mute`].
#[cfg(feature = "top")]
pub fn unmute() {
    IS_MUTED.store(false, Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remedy_is_indented_in_a_terminal_and_keeps_its_priority_in_the_journal() {
        let message = "no room\nMake some.";
        assert_eq!(
            format_message(Level::Warn, message, false),
            "nsrecord: warning: no room\n  Make some.\n"
        );
        assert_eq!(format_message(Level::Warn, message, true), "<4>no room\n<4>Make some.\n");
        assert_eq!(format_message(Level::Debug, "gone", true), "<7>gone\n");
    }

    #[test]
    fn a_name_from_the_host_cannot_steer_the_terminal() {
        assert!(!format_message(Level::Debug, "cannot pin /\x1b[2J", false).contains('\x1b'));
    }
}
