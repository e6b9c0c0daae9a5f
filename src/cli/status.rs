//! What `nsrecord record` says about its progress: a status line while it runs, and then a summary.

use crate::agent::RecorderStats;
use crate::util::{Dropped, text, units};
use crate::view;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

const ERASE_TO_END_OF_LINE: &str = "\x1b[K";

/// Whether a [`StatusLine`] exists. The logger must then erase it before each message.
static IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Returns what erases the status line, which is nothing if there is none.
pub fn erase_sequence() -> &'static str {
    if IS_SHOWN.load(Relaxed) { "\r\x1b[K" } else { "" }
}

/// The last line of the terminal on standard error, which is drawn again and again.
pub struct StatusLine(());

impl StatusLine {
    /// How often it should be drawn.
    pub const INTERVAL: Duration = Duration::from_secs(1);

    /// Returns the status line, if standard error is a terminal that can show one.
    pub fn open() -> Option<Self> {
        let is_dumb = std::env::var_os("TERM").is_some_and(|kind| kind == "dumb");
        if !io::stderr().is_terminal() || is_dumb {
            return None;
        }
        IS_SHOWN.store(true, Relaxed);
        Some(Self(()))
    }

    /// Draws it for a recording that has run for `elapsed`.
    pub fn draw(&self, stats: &RecorderStats, elapsed: Duration) {
        let line = format!(
            "Recording for {} s: {}. Ctrl-C stops.",
            elapsed.as_secs(),
            describe_counts(stats)
        );
        let size = terminal_size::terminal_size_of(io::stderr());
        // A line that fills the last column would wrap.
        let width = size.map_or(80, |(width, _height)| usize::from(width.0)).saturating_sub(1);
        // A terminal that has gone must not end the recording.
        let _ = write!(io::stderr(), "\r{line:.width$}{ERASE_TO_END_OF_LINE}");
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        IS_SHOWN.store(false, Relaxed);
    }
}

/// Returns the samples, the lost samples and the size so far, as a phrase.
pub fn describe_counts(stats: &RecorderStats) -> String {
    format!(
        "{}, {} lost, {}",
        units::counted(stats.output.samples, "sample"),
        units::count(stats.pipeline.missing.lost_samples()),
        units::size(stats.output.bytes)
    )
}

/// Logs the counts of a finished recording, its busiest cgroups, and what it lacks.
pub fn log_summary(stats: &RecorderStats, elapsed: Duration, destination: &str) {
    let busiest = &stats.pipeline.busiest;
    // The cgroups' counts include samples that never reached the output.
    let total = busiest.iter().map(|cgroup| cgroup.samples).sum::<u64>().max(stats.output.samples);
    let mut summary = format!(
        "recorded {} to {destination}: {}",
        units::duration(elapsed),
        describe_counts(stats)
    );
    for cgroup in busiest {
        let share = units::percent(cgroup.samples, total);
        summary += &format!("\n{share:5.1}%  {}", text::printable(&cgroup.name));
    }
    log::info!("{summary}");
    if stats.output.failed_syncs > 0 {
        let files = units::counted(stats.output.failed_syncs, "file");
        log::warn!("{files} failed to sync, and may lack samples that count as written");
    }
    for (&cause, &count) in &stats.pipeline.missing.lost {
        log::warn!("{}", view::losses::loss_line(None, cause, count));
    }
    for (cause, &duration) in &stats.pipeline.missing.gaps {
        log::warn!("Gaps of {} in all: {}", units::duration(duration), cause.describe());
    }
    for kind in Dropped::ALL.into_iter().filter(|kind| kind.total() > 0) {
        log::warn!("Dropped {} {}", units::count(kind.total()), kind.describe());
    }
}
