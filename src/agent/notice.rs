//! The limits of a recording that are known at its start.

use crate::util::units;
use std::fmt;

/// Something that the recorder cannot see or do on this host, although it can record.
///
/// It displays as the sentence that is printed at the start, and stored in each segment's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    InsidePidNamespace,
    ForeignProcfs,
    CgroupsPartlyHidden,
    /// The limit on locked memory has left sample rings of only this size.
    SmallRings {
        bytes: usize,
    },
    /// This many threads started while their parents' events were being opened.
    ThreadsMayBeMissed {
        count: usize,
    },
}

impl Notice {
    /// Returns what is limited, and why.
    pub fn cause(self) -> String {
        match self {
            Self::InsidePidNamespace => {
                "the recorder is inside a pid namespace, so tasks outside it have only their cgroup"
                    .into()
            }
            Self::ForeignProcfs => {
                "/proc is not that of the recorder's pid namespace, so tasks older than the \
                 recording have no command, namespaces or functions"
                    .into()
            }
            Self::CgroupsPartlyHidden => {
                "no mount shows the whole cgroup hierarchy, so cgroups older than the recording \
                 may have no path"
                    .into()
            }
            Self::SmallRings { bytes } => format!(
                "the limit on locked memory leaves {} for each CPU's samples, \
                 so bursts may be lost",
                units::size(bytes as u64)
            ),
            Self::ThreadsMayBeMissed { count } => format!(
                "{} started while the recorder attached, and may be missing",
                units::counted(count as u64, "thread")
            ),
        }
    }

    /// Returns what the user can do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::InsidePidNamespace => "run it in the host's (--pid=host)",
            Self::ForeignProcfs => "Mount the host's /proc.",
            Self::CgroupsPartlyHidden => "in a container, mount the host's /sys/fs/cgroup",
            Self::SmallRings { .. } => "CAP_IPC_LOCK lifts it",
            Self::ThreadsMayBeMissed { .. } => "-G misses none",
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // Its remedy is a sentence of its own, which only `nsrecord check` shows.
            Self::ForeignProcfs => formatter.write_str(&self.cause()),
            _ => write!(formatter, "{}; {}", self.cause(), self.remedy()),
        }
    }
}
