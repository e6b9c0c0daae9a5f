//! The limits of a recording that are known at its start.

use crate::model::CpuId;
use crate::util::units;
use std::fmt;

/// Something that the recorder cannot see or do on this host, although it can record.
///
/// It displays as the sentence that is printed at the start, and stored in each segment's header.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// A clock samples the whole host without the idle task, whose time interrupts borrow.
    IdleInterruptsHidden,
    /// A clock with `:u` or `:k` follows tasks, so what it misses of short ones cannot be counted.
    ShortTasksUncounted,
    /// These of the sampled CPUs cannot count an event.
    CpusSkipped {
        event: String,
        cpus: Vec<CpuId>,
    },
    /// An event is counted by the PMUs of several kinds of core.
    CoreKindsSummed {
        event: String,
    },
    /// `--waits` was given, and cannot work for this reason.
    NoWaits {
        reason: String,
    },
    /// An event's PMU has demanded `exclude_guest`.
    GuestsExcluded {
        event: String,
    },
}

impl Notice {
    /// Returns whether it follows from the options alone, so that it is no fault of this host.
    pub fn is_usual(&self) -> bool {
        matches!(self, Self::IdleInterruptsHidden | Self::ShortTasksUncounted)
    }

    /// Returns what is limited, and why.
    pub fn cause(&self) -> String {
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
                units::size(*bytes as u64)
            ),
            Self::ThreadsMayBeMissed { count } => format!(
                "{} started while the recorder attached, and may be missing",
                units::counted(*count as u64, "thread")
            ),
            Self::IdleInterruptsHidden => {
                "interrupts and softirqs on otherwise idle CPUs are not sampled".into()
            }
            Self::ShortTasksUncounted => {
                "tasks that run for less than a period get no samples, and with :u or :k those \
                 cannot be counted"
                    .into()
            }
            Self::CpusSkipped { event, cpus } => {
                format!(
                    "{event} is not sampled on CPU {}, whose PMU lacks it",
                    units::cpu_list(cpus)
                )
            }
            Self::CoreKindsSummed { event } => {
                format!("{event} is the sum over cores of different kinds")
            }
            Self::NoWaits { reason } => format!("waits are not recorded: {reason}"),
            Self::GuestsExcluded { event } => {
                format!("{event} leaves out KVM guests, as its PMU demands")
            }
        }
    }

    /// Returns what the user can do about it.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::InsidePidNamespace => "run it in the host's (--pid=host)",
            Self::ForeignProcfs => "Mount the host's /proc.",
            Self::CgroupsPartlyHidden => "in a container, mount the host's /sys/fs/cgroup",
            Self::SmallRings { .. } => "CAP_IPC_LOCK lifts it",
            Self::ThreadsMayBeMissed { .. } => "-G misses none",
            Self::IdleInterruptsHidden => "--idle includes them",
            Self::ShortTasksUncounted => "-a and -G sample them",
            Self::CpusSkipped { .. } => "each kind of core has its own events",
            Self::CoreKindsSummed { .. } => "-s cpu or an event like cpu_core/cycles/ parts them",
            Self::NoWaits { .. } => "`nsrecord check` says what would help",
            Self::GuestsExcluded { .. } => "cpu-clock includes them",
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
