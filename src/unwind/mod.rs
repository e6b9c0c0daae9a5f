//! From a sample's callchain, or its copy of the user stack, to a [`Stack`] of addresses.
//!
//! With frame pointers the kernel has done the work. With `--call-graph dwarf`, the [`Unwinder`]
//! walks the copy by the rules in each binary's [`UnwindTable`], or else by those that `inference`
//! finds in its machine code.
//! It does no I/O: where a table is not in the [`UnwindTables`] yet, it returns [`Blocked`], and
//! the caller has a worker load that [`Prerequisite`].
//!
//! `runtimes` adds the managed frames: Java's during the walk, and by `placing`, those that were
//! read right after the sample.
//!
//! On a large host, `ahead` does most of this work on several threads.
//!
//! framehop is not used because it cannot pass a signal frame, and falls back to frame pointers
//! without saying so.

mod ahead;
mod arch;
#[cfg(feature = "testing")]
pub mod capture;
mod cfi;
mod exec;
mod frame_sizes;
mod go;
mod inference;
mod placing;
mod recent_cache;
mod registers;
mod rule;
mod rules;
mod runtimes;
mod table;
mod tables;
#[cfg(test)]
mod tests;
mod unwinder;
mod walk;

pub use exec::ElfLoader;
#[cfg(feature = "testing")]
pub use inference::InferredRules;
pub use registers::registers_of_sp_and_pc;
pub use runtimes::PendingReadings;
pub use table::UnwindTable;
pub use tables::{TableKind, UnwindTables};
pub use unwinder::Unwinder;

use crate::binaries::{ImageRef, PinnedBinary};
use crate::managed::JvmRequest;
use crate::model::{
    Language, ManagedFrame, MissingFrames, MonotonicNs, StackEnd, TaskId, Truncation,
};
use crate::records::Callchain;
use crate::track::Mapping;
use std::ops::Range;
use std::sync::Arc;

/// Something that a worker must load before a sample's frames can be found or named.
#[derive(Debug)]
pub enum Prerequisite {
    /// The pin of a file that `task` has mapped.
    Pin { task: TaskId, mapping: Mapping<ImageRef> },
    /// A binary's table, for samples from the time `since` on.
    UnwindTable { binary: Arc<PinnedBinary>, kind: TableKind, since: MonotonicNs },
    /// The size of the frame at an offset of a binary.
    FrameSize { binary: Arc<PinnedBinary>, offset: u64, since: MonotonicNs },
    /// The records that a jitdump has got up to `time`.
    Jitdump { dump: Arc<crate::symbols::JitdumpCode>, time: MonotonicNs },
    /// The compiled code and the methods in a stack of a Java process.
    JavaFrames(Box<JvmRequest>),
    /// The addresses of the [`ElfLoader`].
    ElfLoader,
}

impl Prerequisite {
    /// Returns the pin that a sample of `task` in `mapping` needs, if nobody has tried to make it.
    #[inline]
    pub fn claim_pin(task: TaskId, mapping: &Mapping<ImageRef>) -> Option<Self> {
        mapping.image.claim_pinning().then(|| Self::Pin { task, mapping: mapping.clone() })
    }
}

/// What a [`Prerequisite`] is loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadPurpose {
    Sample,
    /// A wait or an OOM kill. Waits reach the binaries of every idle daemon, so they come second.
    Observation,
}

/// The reason why a sample cannot be unwound yet.
#[derive(Debug)]
pub enum Blocked {
    /// The caller must have this loaded. It is asked for only once.
    Needs(Prerequisite),
    /// A table was requested earlier, and is still being loaded.
    TableLoading,
}

/// A sample's frames as addresses, innermost first.
///
/// The first address of each part is exact. The others are the last byte of a call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    pub end: StackEnd,
    pub managed: ManagedFrames,
}

/// A managed frame, which is right inside the frame of [`Stack::user`] with this index. One beyond
/// the last is outside all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacedFrame {
    pub native_index: usize,
    pub frame: ManagedFrame,
}

/// The managed frames of a [`Stack`], or why it lacks them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ManagedFrames {
    /// It is set if there are frames.
    pub language: Option<Language>,
    /// Innermost first.
    pub frames: Vec<PlacedFrame>,
    /// The addresses of the interpreter that they stand for, if there is one.
    pub interpreter: Range<u64>,
    pub missing: Option<MissingFrames>,
}

impl ManagedFrames {
    #[inline]
    fn clear(&mut self) {
        self.frames.clear();
        self.language = None;
        self.interpreter = 0..0;
        self.missing = None;
    }
}

impl Stack {
    /// Replaces its frames with those that the kernel found.
    pub fn copy_callchain(&mut self, callchain: Callchain<'_>) {
        self.managed.clear();
        self.kernel.clear();
        self.kernel.extend(callchain.kernel_pcs());
        self.user.clear();
        self.user.extend(callchain.user_pcs());
        self.end = if callchain.is_cut() {
            StackEnd::Truncated(Truncation::CALLCHAIN_LIMIT)
        } else if self.kernel.is_empty() && self.user.is_empty() {
            StackEnd::Truncated(Truncation::UNKNOWN)
        } else if self.user.is_empty() {
            StackEnd::Complete
        } else {
            StackEnd::Unknown
        };
    }

    /// Replaces its user frames.
    fn set_user_frames(&mut self, user: &[u64], end: StackEnd) {
        self.user.clear();
        self.user.extend(user);
        self.end = end;
    }
}
