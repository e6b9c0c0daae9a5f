//! What a recording lacks. A [`Loss`] has a count, a [`Gap`] has none, and both have a [`Cause`].
//!
//! They are written to the file as they are, so their fields must keep their order.

use super::{CpuId, EventId, MonotonicNs, TimeSpan};
use serde::{Deserialize, Serialize};

/// Defines a one-byte code whose known values each have a label and a description.
///
/// It is not an enum, so that a file with a value from a later release can still be read.
macro_rules! code_type {
    (
        $(#[$doc:meta])*
        $name:ident { $($constant:ident = $value:literal, $label:literal, $meaning:literal;)* }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u8);

        impl $name {
            $(#[doc = $meaning] pub const $constant: Self = Self($value);)*

            /// Returns the word for it in JSON and metrics.
            pub fn label(self) -> &'static str {
                match self.0 {
                    $($value => $label,)*
                    _ => "other",
                }
            }

            /// Returns a clause that explains it to a user.
            pub fn describe(self) -> &'static str {
                match self.0 {
                    $($value => $meaning,)*
                    _ => "a reason that this release does not know",
                }
            }
        }
    };
}
pub(crate) use code_type;

code_type! {
    /// The reason for a [`Loss`] or a [`Gap`].
    Cause {
        RING = 0, "ring", "the kernel's ring was full";
        QUEUE = 1, "queue", "the writer could not keep up";
        DISK = 2, "disk", "the disk was full, failing or blocked";
        HARDWARE = 3, "hardware", "the sampling hardware dropped them";
        METADATA = 4, "metadata",
            "records of tasks were lost, so commands, namespaces and functions are unknown";
        UNWINDING = 5, "unwinding", "the unwinder could not keep up";
        THROTTLED = 6, "throttled", "the kernel throttled sampling";
        OFFLINE = 7, "offline", "the CPU was offline";
        NOT_RECORDING = 8, "not_recording", "nsrecord was not running";
        DETACHED = 9, "detached",
            "a followed process ran a setuid program, or the cgroup was made anew, and was not \
             sampled; use -a or a parent cgroup";
        MULTIPLEXED = 10, "multiplexed",
            "a hardware event had no counter, so its counts are too low; record fewer at once";
        SHORT_TASKS = 11, "short_tasks",
            "tasks ran for less than the period of their own clocks; use -a, -G or a higher -F";
        KERNEL = 12, "kernel", "the kernel dropped them, although its ring had room";
    }
}

impl Cause {
    /// Returns whether a [`Loss`] with this cause counts samples that are not in the recording.
    ///
    /// The other two count sideband records, and samples that were kept with a worse stack.
    pub fn loses_samples(self) -> bool {
        self != Self::METADATA && self != Self::UNWINDING
    }
}

/// A known number of samples or sideband records that are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub span: TimeSpan<MonotonicNs>,
    pub cause: Cause,
    /// `None` if they may be of any CPU.
    pub cpu: Option<CpuId>,
    /// `None` if they may be of any event.
    pub event: Option<EventId>,
    pub count: u64,
}

/// A time in which an unknown number of samples or sideband records are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub span: TimeSpan<MonotonicNs>,
    pub cause: Cause,
    /// `None` if it concerns all CPUs.
    pub cpu: Option<CpuId>,
}

impl Gap {
    /// Creates a gap that concerns all CPUs.
    pub fn on_all_cpus(cause: Cause, from: MonotonicNs, to: MonotonicNs) -> Self {
        Self { span: TimeSpan::new(from, to), cause, cpu: None }
    }
}
