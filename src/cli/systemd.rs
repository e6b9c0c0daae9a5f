//! Telling systemd that the recording has begun, how it is going, and that it makes progress.

use super::status::describe_counts;
use crate::agent::RecorderStats;
use crate::error::ResultExt;
use crate::model::MonotonicNs;
use sd_notify::NotifyState;
use std::time::Duration;

const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(100);
const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(5);

/// The connection to the service manager that has started this process.
pub struct ServiceManager {
    report_interval: Duration,
    /// The pipeline's progress at the last report.
    processed_until: MonotonicNs,
}

fn notify(states: &[NotifyState<'_>]) -> Option<()> {
    sd_notify::notify(states).ok_or_debug("cannot notify systemd")
}

impl ServiceManager {
    /// Says that the service is ready. Returns `None` if no service manager listens.
    pub fn notify_ready() -> Option<Self> {
        std::env::var_os("NOTIFY_SOCKET")?;
        notify(&[NotifyState::Ready])?;
        let for_watchdog =
            sd_notify::watchdog_enabled().map_or(Duration::MAX, |timeout| timeout / 4);
        Some(Self {
            report_interval: for_watchdog.clamp(MIN_REPORT_INTERVAL, MAX_REPORT_INTERVAL),
            processed_until: MonotonicNs::ZERO,
        })
    }

    /// Returns how often [`Self::report`] must be called.
    pub fn report_interval(&self) -> Duration {
        self.report_interval
    }

    /// Sends the status, and resets the watchdog if the pipeline has advanced since the last call.
    ///
    /// It advances only once every reader has, so any thread that hangs trips the watchdog. A disk
    /// that hangs does not, since a restart would not help.
    pub fn report(&mut self, stats: &RecorderStats) {
        let state = if stats.output.is_failing {
            "Cannot write, and dropping samples"
        } else {
            "Recording"
        };
        let status = format!("{state}: {}", describe_counts(stats));
        let mut states = vec![NotifyState::Status(&status)];
        if stats.pipeline.processed_until != self.processed_until {
            self.processed_until = stats.pipeline.processed_until;
            states.push(NotifyState::Watchdog);
        }
        notify(&states);
    }

    /// Says that the service is stopping.
    pub fn notify_stopping(self) {
        notify(&[NotifyState::Stopping]);
    }
}
