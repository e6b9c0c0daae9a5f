//! Linux namespaces, as a recording identifies them.

use super::MonotonicNs;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of a namespace: its index in the kernel's NAMESPACES record, or [`Self::TIME`].
///
/// It displays as its name in `/proc/PID/ns`, or as `nsN` for an index of a later kernel.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct NamespaceKind(pub u32);

impl NamespaceKind {
    pub const NET: Self = Self(0);
    pub const UTS: Self = Self(1);
    pub const IPC: Self = Self(2);
    pub const PID: Self = Self(3);
    pub const USER: Self = Self(4);
    pub const MOUNT: Self = Self(5);
    pub const CGROUP: Self = Self(6);
    /// The kernel's record has no time namespace and may grow, so this is far from its indices.
    pub const TIME: Self = Self(250);

    /// The names of the kinds in the kernel's record, by index.
    pub const KERNEL_NAMES: [&str; 7] = ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"];

    /// Returns the kinds in the order of the kernel's record, without end.
    pub fn in_record_order() -> impl Iterator<Item = Self> {
        (0..).map(Self)
    }

    /// Returns the kind that displays as `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        (0..=Self::TIME.0).map(Self).find(|kind| kind.to_string() == name)
    }
}

impl fmt::Display for NamespaceKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::KERNEL_NAMES.get(self.0 as usize) {
            Some(name) => formatter.write_str(name),
            None if *self == Self::TIME => formatter.write_str("time"),
            None => write!(formatter, "ns{}", self.0),
        }
    }
}

/// One namespace, identified within a run of the recorder by its kind, inode and generation.
///
/// It is written to the file as it is, so its fields must keep their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Namespace {
    pub kind: NamespaceKind,
    pub dev: u64,
    pub inode: u64,
    /// How many namespaces of this kind had the inode earlier in the run. The kernel reuses inodes.
    pub generation: u32,
    /// If it was found in /proc, the start of the process that it was found in.
    pub found_since: Option<MonotonicNs>,
}
