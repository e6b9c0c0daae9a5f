//! Messages on standard error, with syslog priorities where that is systemd's journal.
//!
//! The levels are error, warning and info, and with `-v` also debug. Debug messages are errors that
//! the program works around, such as a process that was gone before it could be read.

use super::status;
use crate::util::text;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// While this is set, nothing is printed, because another part of the program owns the terminal.
static IS_MUTED: AtomicBool = AtomicBool::new(false);

struct Logger;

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
        // There is nowhere left to report a failure of this write.
        let _ = io::stderr().write_all([status::erase_sequence(), &lines].concat().as_bytes());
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
