//! Making sure that a recording has the descriptors that it needs.
//!
//! Most readings of /proc and sysfs take any failure to mean that something is absent. A lack of
//! descriptors would so become a missing process, cgroup or PMU, or names that are never found. It
//! is therefore ruled out before those readings, in one place.

use crate::error::{Error, Result};
use crate::events::describe_file_limit;
use crate::sys::Waker;
use crate::util::units;
use nix::errno::Errno;
use std::error::Error as _;
use std::io;

/// What finding the host, the events and the target takes, and less than any recording does.
pub const FILES_FOR_SETUP: usize = 28;
/// What the threads and the output take after the events are open, beside one for each CPU.
pub const FILES_FOR_THREADS: usize = 16;
/// Each CPU's two rings, its sideband event and its reader's waker.
const FILES_PER_CPU: usize = 4;

/// Fails unless `count` more descriptors can be opened.
pub fn require_spare(count: usize) -> Result<()> {
    let spare: nix::Result<Vec<Waker>> = (0..count).map(|_| Waker::new()).collect();
    spare.map(drop).map_err(|errno| describe_file_limit(errno, "the files of a recording"))
}

/// What the number of a recording's perf events depends on.
pub struct EventFiles {
    pub cpu_count: usize,
    pub event_count: usize,
    /// The number of threads or cgroups, each of which has its own events, and 1 for the host.
    pub target_count: usize,
    pub follows_threads: bool,
}

impl EventFiles {
    /// Returns `error`, with a remedy that fits this recording if the limit on open files caused
    /// it.
    pub fn explain(&self, error: Error) -> Error {
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        if source.and_then(io::Error::raw_os_error) != Some(Errno::EMFILE as i32) {
            return error;
        }
        let per_cpu = FILES_PER_CPU + self.event_count * self.target_count;
        let total = FILES_FOR_SETUP + FILES_FOR_THREADS + self.cpu_count * per_cpu;
        let mut reason = "each event on each CPU".to_owned();
        let mut alternative = "record fewer events";
        if self.follows_threads {
            reason += &format!(" and {}", units::counted(self.target_count as u64, "thread"));
            alternative = "give -G with the process's cgroup, which needs none for a thread";
        }
        error.with_remedy(format!(
            "This needs at least {} files, for {reason}. Raise the limit with `ulimit -n` or \
             LimitNOFILE=, or {alternative}.",
            units::count(total as u64)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREADS: EventFiles =
        EventFiles { cpu_count: 256, event_count: 1, target_count: 2000, follows_threads: true };

    #[test]
    fn the_remedy_for_many_threads_has_their_files_and_points_to_a_cgroup() {
        let error = THREADS.explain(describe_file_limit(Errno::EMFILE, "cpu-clock"));
        let remedy = error.remedy().unwrap();
        assert!(remedy.starts_with("This needs at least 513,068 files"), "{remedy}");
        assert!(remedy.contains("2,000 threads") && remedy.contains("-G"), "{remedy}");
    }

    #[test]
    fn the_hosts_limit_keeps_its_own_remedy() {
        let error = THREADS.explain(describe_file_limit(Errno::ENFILE, "cpu-clock"));
        assert_eq!(error.remedy(), Some("Raise fs.file-max."));
    }
}
