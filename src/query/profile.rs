//! [`Profile`], the samples of a query after they have been added up.
//!
//! A profile is a list of [`Entry`]s. Each has the [`Weight`] of the samples that share a host, an
//! event, a task and a stack, where the [`Grouping`] says what counts as the same task and stack.
//! Entries refer by index to three tables:
//!
//! - A *task* is the values of the keys that describe a task, such as `workload` and `comm`.
//! - A [`Frame`] has a name and a *code*: the values of the frame keys, such as `sym` and `dso`.
//! - A stack is a [`Node`] of a tree, as in the file: a frame, and the node of its caller.
//!
//! It holds only strings and numbers, and no id of any segment. So it can be sent to another
//! thread, and merged with the profile of other files. Its size follows the number of distinct
//! entries, not the number of samples.

use super::{Key, KeyValue, SortKeys, TimeBuckets, rows::Peak};
use crate::model::{CpuId, id_types};
use crate::reader::{EventIndex, HostName, LocationSource, Notice};
use std::iter::Sum;
use std::ops::AddAssign;
use std::sync::Arc;

id_types! {
    /// The position of a host in a [`Profile`].
    HostIndex(u32);
    /// The position of a task in a [`Profile`]. Tasks are in the order of their first samples.
    TaskIndex(u32);
    /// The position of one combination of the frame keys' values in a [`Profile`].
    CodeIndex(u32);
    /// The position of a [`Frame`] in a [`Profile`].
    FrameIndex(u32);
    /// The position of a [`Node`] in a [`Profile`]. A caller comes before its callees.
    NodeIndex(u32);
}

impl CodeIndex {
    /// The code whose values are all `None`: that of an empty stack, or of a marker frame.
    pub const UNKNOWN: Self = Self(0);
}

impl NodeIndex {
    /// The empty stack, which is the caller of every outermost frame.
    pub const ROOT: Self = Self(0);
}

/// How much of each stack a profile keeps, and what it calls the frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackDetail {
    /// Only the innermost frame, and of that only the frame keys' values. This is the quickest.
    Leaf,
    /// All frames, by function. A frame without one is named by its binary and offset.
    Functions,
    /// All frames, by function, as flame graphs want them. Those of one binary that have no
    /// function are one frame, and kernel and JIT frames end in `_[k]` and `_[j]`.
    #[cfg(feature = "export")]
    ByBinary,
    /// All frames, each with its [`FrameLocation`], as pprof wants them. Only here, inlined
    /// functions are not frames of their own.
    #[cfg(feature = "export")]
    Locations,
}

/// What tells the entries of a profile apart, beside their events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grouping {
    pub keys: SortKeys,
    pub stack_detail: StackDetail,
    /// If there are buckets, each entry also has its period in each of them.
    pub buckets: Option<TimeBuckets>,
    /// Whether the JIT code without names of all processes is one, as it must be to compare runs.
    pub joins_jit_code: bool,
    /// Whether the scan must count incomplete stacks even if no stack tells entries apart.
    pub counts_incomplete: bool,
    /// Whether each entry also has its highest second. It needs [`Self::is_by_workload`].
    pub has_peaks: bool,
}

impl Grouping {
    /// Creates a grouping without time buckets.
    pub fn new(keys: &[Key], stack_detail: StackDetail) -> Self {
        Self {
            keys: keys.into(),
            stack_detail,
            buckets: None,
            joins_jit_code: false,
            counts_incomplete: true,
            has_peaks: false,
        }
    }

    /// Returns whether all samples of one event and workload are in one entry.
    pub fn is_by_workload(&self) -> bool {
        self.stack_detail == StackDetail::Leaf && self.keys.iter().all(|key| key.joins_workloads())
    }

    /// Returns whether one of the keys describes a frame.
    pub fn has_frame_key(&self) -> bool {
        self.keys.iter().any(|key| key.is_frame_key())
    }

    /// Returns whether one of the keys describes a place in the source.
    pub fn has_source_key(&self) -> bool {
        self.keys.iter().any(|key| key.is_source_key())
    }

    /// Returns the number of time buckets, which is zero without them.
    pub fn bucket_count(&self) -> usize {
        self.buckets.map_or(0, TimeBuckets::count)
    }
}

/// A count of samples, and the sum of their periods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    pub samples: u64,
    /// It saturates, because a file can hold any number.
    pub period: u64,
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.period = self.period.saturating_add(other.period);
    }
}

impl Sum for Weight {
    fn sum<I: Iterator<Item = Self>>(weights: I) -> Self {
        let mut sum = Self::default();
        for weight in weights {
            sum += weight;
        }
        sum
    }
}

/// A binary, as tools that have their own copy of it identify it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BinaryIdentity {
    pub path: Arc<str>,
    /// In hexadecimal digits. It is empty if it is unknown.
    pub build_id: Arc<str>,
}

#[cfg(feature = "export")]
impl BinaryIdentity {
    /// Returns the identity of one of a segment's binaries.
    pub fn new(segment: &crate::reader::Segment, binary: &crate::format::records::Binary) -> Self {
        use crate::util::text;
        let build_id = segment.binary_details(binary.id).map(|details| &details.build_id[..]);
        Self {
            path: text::from_bytes(&binary.path).into(),
            build_id: text::hex(build_id.unwrap_or_default()).into(),
        }
    }
}

/// The instruction that a frame was at.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FrameLocation {
    pub binary: Option<BinaryIdentity>,
    /// The offset in the binary's file, or the address if the binary is no file.
    pub offset: u64,
    pub source: LocationSource,
}

/// One frame of a stack, or a marker such as `[incomplete]` that stands for missing frames.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub code: CodeIndex,
    /// What the [`StackDetail`] calls it. `Leaf` names no frame, and `Locations` only those that
    /// have a function.
    pub name: Option<Arc<str>>,
    /// Only `StackDetail::Locations` keeps it.
    pub location: Option<Box<FrameLocation>>,
    /// Whether samples that end in it count for its caller's row. That is so for an inlined
    /// function, because `sym` is the function that holds it. For a wait, it is so for the kernel
    /// and the C library.
    pub counts_for_caller: bool,
}

/// A stack, as its innermost frame and the stack of that frame's caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub caller: NodeIndex,
    pub frame: FrameIndex,
}

/// What the samples of one [`Entry`] have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EntryKey {
    /// Hosts are kept apart whatever the keys are, since each has its own recorded time.
    pub host: HostIndex,
    pub event: EventIndex,
    pub task: TaskIndex,
    /// It is `None` unless [`Key::Cpu`] is one of the keys.
    pub cpu: Option<CpuId>,
    pub stack: NodeIndex,
}

/// A group of samples.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub key: EntryKey,
    pub weight: Weight,
}

/// The samples of a query, added up by event, task and stack. A `ProfileBuilder` makes one.
#[derive(Debug)]
pub struct Profile {
    pub(super) grouping: Grouping,
    pub(super) events: Vec<Arc<str>>,
    pub(super) hosts: Vec<HostName>,
    /// Each task and each code has one value for each key. The other kind's keys have `None`.
    pub(super) tasks: Vec<Arc<[KeyValue]>>,
    pub(super) codes: Vec<Arc<[KeyValue]>>,
    pub(super) frames: Vec<Frame>,
    /// The first stands for [`NodeIndex::ROOT`], and its fields mean nothing.
    pub(super) nodes: Vec<Node>,
    pub(super) entries: Vec<Entry>,
    /// The period in each time bucket, for one entry after the other.
    pub(super) timelines: Vec<u64>,
    /// The highest second of each entry, if the grouping has peaks.
    pub(super) peaks: Vec<Peak>,
    /// How many samples lack frames because it was full.
    pub(super) shortened_samples: u64,
}

impl Profile {
    /// Returns what tells its entries apart.
    pub fn grouping(&self) -> &Grouping {
        &self.grouping
    }

    /// Returns the names of its events, by [`EventIndex`].
    pub fn events(&self) -> &[Arc<str>] {
        &self.events
    }

    /// Returns its entries, in the order of their first samples.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Returns the period in each time bucket of the entry at `index`. Without buckets it is empty.
    pub fn timeline(&self, index: usize) -> &[u64] {
        let count = self.grouping.bucket_count();
        &self.timelines[index * count..][..count]
    }

    /// Returns a task's value for each key. The CPU and the frame keys have `None`.
    pub fn task_values(&self, task: TaskIndex) -> &[KeyValue] {
        &self.tasks[task.0 as usize]
    }

    /// Returns a code's value for each key. All but the frame keys have `None`.
    pub fn code_values(&self, code: CodeIndex) -> &[KeyValue] {
        &self.codes[code.0 as usize]
    }

    /// Returns all its frames, by [`FrameIndex`].
    #[cfg(feature = "export")]
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// Returns the frame at this index.
    pub fn frame(&self, frame: FrameIndex) -> &Frame {
        &self.frames[frame.0 as usize]
    }

    /// Returns the name of the host at this index.
    pub fn host(&self, host: HostIndex) -> &HostName {
        &self.hosts[host.0 as usize]
    }

    /// Returns the innermost frame of a stack, unless it is empty.
    pub fn leaf_of(&self, stack: NodeIndex) -> Option<FrameIndex> {
        (stack != NodeIndex::ROOT).then(|| self.nodes[stack.0 as usize].frame)
    }

    /// Returns the frames of a stack, innermost first.
    #[cfg(feature = "export")]
    pub fn frames_of(&self, stack: NodeIndex) -> impl Iterator<Item = FrameIndex> {
        std::iter::successors(Some(stack), |&node| Some(self.caller_of(node)))
            .map_while(|node| self.leaf_of(node))
    }

    /// Returns a stack without those of its innermost frames that count for their callers.
    pub fn without_inlined_leaves(&self, mut stack: NodeIndex) -> NodeIndex {
        while self.leaf_of(stack).is_some_and(|leaf| self.frame(leaf).counts_for_caller) {
            stack = self.caller_of(stack);
        }
        stack
    }

    /// Returns a stack without its innermost frame.
    pub fn caller_of(&self, stack: NodeIndex) -> NodeIndex {
        self.nodes[stack.0 as usize].caller
    }

    /// Returns for each node the sum of `weigh` for the entries whose stacks pass through it or end
    /// in it.
    #[cfg(feature = "export")]
    pub fn sums_below_nodes(&self, weigh: impl Fn(&Entry) -> u64) -> Vec<u64> {
        let mut sums = vec![0_u64; self.nodes.len()];
        for entry in &self.entries {
            let sum = &mut sums[entry.key.stack.0 as usize];
            *sum = sum.saturating_add(weigh(entry));
        }
        for (index, node) in self.nodes.iter().enumerate().skip(1).rev() {
            let caller = node.caller.0 as usize;
            sums[caller] = sums[caller].saturating_add(sums[index]);
        }
        sums
    }

    /// Returns what a user must be told if there were so many stacks that some lack frames.
    pub fn overflow_notice(&self) -> Option<Notice> {
        let samples = self.shortened_samples;
        (samples > 0).then_some(Notice::TooManyStacks { samples })
    }
}
