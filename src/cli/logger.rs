//! Messages on standard error, with priorities where that is the journal.

use crate::text;
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::io::{self, IsTerminal, Write};

struct Logger;

/// systemd names its stream by device and inode, since a redirection would leave the variable set.
fn is_journal() -> bool {
    let stream = nix::sys::stat::fstat(io::stderr())
        .map(|status| format!("{}:{}", status.st_dev, status.st_ino));
    stream
        .is_ok_and(|stream| std::env::var("JOURNAL_STREAM").is_ok_and(|journal| journal == stream))
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("nsrecord")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (priority, label) = match record.level() {
            Level::Error => (3, "error: "),
            Level::Warn => (4, "warning: "),
            _ => (6, ""),
        };
        // This wipes the status line, which is drawn again below.
        let mut message =
            String::from(if io::stderr().is_terminal() && super::record::shows_status_line() {
                "\r\x1b[K"
            } else {
                ""
            });
        for (index, line) in record.args().to_string().lines().enumerate() {
            let head = match index {
                _ if is_journal() => format!("<{priority}>"),
                0 => format!("nsrecord: {label}"),
                _ => "  ".into(),
            };
            message.extend([&head, &*text::printable(line), "\n"]);
        }
        let _ = io::stderr().write_all(message.as_bytes());
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}
