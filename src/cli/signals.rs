//! The signals that end a recording.

use crate::error::{Result, ResultExt};
use crate::sys;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// Returns a descriptor that is readable after SIGINT, SIGTERM, SIGHUP or one of `more`.
///
/// It blocks them for this thread and those that it starts, so it must come before any other
/// thread.
pub fn stop_signals(more: &[Signal]) -> Result<SignalFd> {
    let mut signals: SigSet =
        [Signal::SIGINT, Signal::SIGTERM].iter().chain(more).copied().collect();
    // Under nohup, a hangup must stay ignored.
    if !sys::is_signal_ignored(Signal::SIGHUP) {
        signals.add(Signal::SIGHUP);
    }
    // With SIGXFSZ blocked, a limit on file size is an error like any other.
    (signals | Signal::SIGXFSZ).thread_block().context("cannot catch signals")?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
        .context("cannot catch signals")
}
