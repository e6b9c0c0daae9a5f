//! Tells systemd that the recording has begun, how it is going and that it still makes progress.

use crate::clock::SECOND;
use crate::sink::Totals;
use sd_notify::NotifyState;

const STATUS_INTERVAL: u64 = 5 * SECOND;

pub struct ServiceManager {
    pub interval: u64,
    progress: u64,
}

impl ServiceManager {
    /// Says that the service is ready. `None` if nothing listens.
    pub fn ready() -> Option<Self> {
        std::env::var_os("NOTIFY_SOCKET")?;
        sd_notify::notify(&[NotifyState::Ready]).ok()?;
        let watchdog =
            sd_notify::watchdog_enabled().map_or(u64::MAX, |limit| limit.as_nanos() as u64 / 4);
        Some(Self { interval: watchdog.clamp(SECOND / 10, STATUS_INTERVAL), progress: 0 })
    }

    /// The writer gets on only once every reader has, so a thread that hangs starves the watchdog.
    /// A disk that hangs does not, since a restart would not mend that.
    pub fn report(&mut self, totals: &Totals, counts: &str) {
        let state =
            if totals.is_failing { "Cannot write, and dropping samples" } else { "Recording" };
        let has_progressed =
            std::mem::replace(&mut self.progress, totals.progress) != totals.progress;
        let states = [NotifyState::Status(&format!("{state}: {counts}")), NotifyState::Watchdog];
        let _ = sd_notify::notify(&states[..1 + usize::from(has_progressed)]);
    }

    pub fn stopping(self) {
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
    }
}
