//! Frames of languages that run in an interpreter or a virtual machine: *managed* frames.

use super::{MonotonicNs, Tid, code_type};
use std::ops::Range;
use std::sync::Arc;

/// A language whose frames the recorder reads from its runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Language {
    Python,
    Java,
    JavaScript,
}

impl Language {
    /// All languages.
    pub const ALL: [Self; 3] = [Self::Python, Self::Java, Self::JavaScript];

    /// Returns the path of the binary that holds its functions in a recording.
    pub fn binary_path(self) -> &'static str {
        match self {
            Self::Python => "[python]",
            Self::Java => "[java]",
            Self::JavaScript => "[javascript]",
        }
    }

    /// Returns its word in JSON.
    pub fn label(self) -> &'static str {
        self.binary_path().trim_matches(['[', ']'])
    }

    /// Returns its name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "Python",
            Self::Java => "Java",
            Self::JavaScript => "JavaScript",
        }
    }
}

/// A function, as its programmer names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ManagedFunction {
    pub name: Arc<[u8]>,
    pub file: Option<Arc<[u8]>>,
}

/// A place in a managed function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManagedFrame {
    pub function: Arc<ManagedFunction>,
    /// Zero if it is unknown.
    pub line: u32,
}

/// A managed frame, with an address on the native stack that is in the native frame that runs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AnchoredFrame {
    pub frame: ManagedFrame,
    pub anchor: u64,
}

/// A word on a thread's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackWord {
    pub address: u64,
    pub value: u64,
}

/// What a sample must hold, or else its thread has moved on before its frames were read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Witness {
    /// Nothing, since it is known in another way that the thread has not run.
    None,
    /// One of these addresses, in a register or on its stack.
    PointsInto(Range<u64>),
    /// These words, as far as its copy reaches, and a native frame with the stack pointer `frame_sp`.
    Words { words: Vec<StackWord>, frame_sp: Option<u64> },
}

/// The managed frames that were read from one thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManagedStack {
    pub language: Language,
    /// Innermost first. There are none if the thread was not running managed code.
    pub frames: Vec<AnchoredFrame>,
    /// Whether outer frames were left out for their number.
    pub is_cut: bool,
    pub witness: Witness,
    /// The addresses of the runtime's own code, for which the managed frames stand.
    pub interpreter: Range<u64>,
}

code_type! {
    /// The reason why a stack lacks its managed frames.
    MissingCause {
        NOT_READ = 0, "not_read", "the process or thread had only just been found";
        UNSUPPORTED = 1, "unsupported", "this version or build of the runtime is not supported";
        DENIED = 2, "denied", "the recorder was not allowed to read the process";
        GONE = 3, "gone", "the process was gone before it could be read";
        LATE = 4, "late", "the thread may have moved on before it was read";
        NO_WITNESS = 5, "no_witness", "nothing in the sample confirms the innermost frame";
        INCONSISTENT = 6, "inconsistent", "a frame was half built, or failed a check";
        CHANGED = 7, "changed", "compiled code may have been replaced before it was read";
        STALLED = 8, "stalled", "the process could not be read in time";
        TOO_MANY = 9, "too_many", "there were more samples or processes than may be read";
        NO_TRIGGER = 10, "no_trigger", "the recorder cannot be woken for these samples";
    }
}

/// The version of a runtime. Both numbers are zero if it is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuntimeVersion {
    pub major: u8,
    pub minor: u8,
}

/// What a stack says in place of the managed frames that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MissingFrames {
    pub language: Language,
    pub cause: MissingCause,
    /// It is known only for [`MissingCause::UNSUPPORTED`].
    pub version: RuntimeVersion,
}

impl MissingFrames {
    /// Creates it for a cause that holds whatever the version.
    pub fn new(language: Language, cause: MissingCause) -> Self {
        Self { language, cause, version: RuntimeVersion::default() }
    }

    /// Creates it for a runtime that is not supported.
    pub fn unsupported(language: Language, version: RuntimeVersion) -> Self {
        Self { language, cause: MissingCause::UNSUPPORTED, version }
    }
}

/// The outcome of reading a thread's managed frames.
pub type ManagedReading = Result<ManagedStack, MissingFrames>;

/// What was read from a thread right after a sample of it.
#[derive(Clone, Debug)]
pub struct PromptReading {
    pub tid: Tid,
    /// It is a little before that of the sample.
    pub time: MonotonicNs,
    pub pc: u64,
    pub stack_pointer: u64,
    /// `None` if its process has no runtime.
    pub frames: Option<ManagedReading>,
    /// The size of the names that were read for it. It may be their last owner.
    pub new_name_bytes: usize,
}

impl PromptReading {
    /// Returns about how many bytes it takes.
    pub fn heap_bytes(&self) -> usize {
        const FRAME_BYTES: usize = size_of::<AnchoredFrame>() + size_of::<StackWord>();
        let frame_count: usize = self.frames.iter().flatten().map(|it| it.frames.capacity()).sum();
        size_of::<Self>() + frame_count * FRAME_BYTES + self.new_name_bytes
    }
}
