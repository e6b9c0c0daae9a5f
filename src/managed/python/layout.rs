//! Where one version of CPython has the fields that are read: its [`Layout`].
//!
//! Each number is the offset of a field in bytes, unless its comment says otherwise.

/// The offsets of one minor version.
pub struct Layout {
    /// The 13 of 3.13.
    pub minor: u8,
    pub threads: ThreadsSource,
    pub chain: Chain,
    pub frame: FrameLayout,
    pub code: CodeLayout,
    pub objects: ObjectLayout,
}

/// The way from `_PyRuntime` to each thread.
#[derive(Clone, Copy)]
pub struct ThreadsLayout {
    pub first_interpreter: usize,
    pub next_interpreter: usize,
    pub first_thread: usize,
    pub next_thread: usize,
    /// A thread's `cframe`, or from 3.13 on its innermost frame.
    pub current: usize,
}

/// Where a [`ThreadsLayout`] comes from.
pub enum ThreadsSource {
    Fixed(ThreadsLayout),
    /// These are the places in `_Py_DebugOffsets` at which the process says what its own offsets
    /// are. They change between patch releases.
    DebugOffsets(ThreadsLayout),
}

/// How a thread's frames are divided among the native calls of the interpreter's loop.
#[derive(Clone, Copy)]
pub enum Chain {
    /// 3.10: each frame is an object, and has its own call with a `cframe` on the native stack.
    FrameObjects { thread_frame: usize, cframe_previous: usize },
    /// 3.11: each call has a `cframe`, and its outermost frame has a flag.
    EntryFlags { is_entry: usize, cframe_frame: usize, cframe_previous: usize },
    /// From 3.12 on: each call has a frame of its own on the native stack, whose `owner` has at
    /// least the value `first_entry_owner`.
    EntryFrames { owner: usize, first_entry_owner: u8, cframe_frame: Option<usize> },
}

/// The fields of a frame.
pub struct FrameLayout {
    pub code: usize,
    /// The address of its instruction, or in 3.10 the number of that.
    pub instruction: usize,
    pub previous: usize,
    /// How many bytes hold all fields that are read.
    pub size: usize,
}

/// The fields of a code object.
pub struct CodeLayout {
    pub file: usize,
    pub line_table: usize,
    pub first_line: usize,
    /// A number that each new code object gets, from 3.12 on.
    pub version: Option<usize>,
    /// The qualified name, which 3.10 lacks.
    pub name: usize,
    /// How many bytes hold all fields.
    pub size: usize,
    pub bytecode: Bytecode,
}

/// Where a code object has its instructions.
#[derive(Clone, Copy)]
pub enum Bytecode {
    /// In a `bytes` object.
    Separate { object: usize },
    /// Right after its fields.
    Inline { first_traceable: usize },
}

/// The fields of strings and of `bytes`.
pub struct ObjectLayout {
    /// `ob_type`.
    pub kind: usize,
    /// `ob_size`, and a string's `length`.
    pub length: usize,
    pub bytes_data: usize,
    pub string_state: usize,
    pub ascii_data: usize,
    pub wide_data: usize,
}
