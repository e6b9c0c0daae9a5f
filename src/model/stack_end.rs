//! What is known about the outer end of a stack, and why frames are missing.

use super::code_type;

/// What is known about the outer end of a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum StackEnd {
    /// A chain of frame pointers ended, which does not tell whether frames are missing.
    #[default]
    Unknown,
    /// The outermost frame was reached.
    Complete,
    /// Frames are known to be missing.
    Truncated(Truncation),
}

code_type! {
    /// The reason why a stack is incomplete.
    Truncation {
        UNKNOWN = 0, "unknown", "the recording does not say why";
        NO_FRAME_POINTER = 1, "no_frame_pointer", "the code keeps no frame pointers";
        CALLCHAIN_LIMIT = 2, "callchain_limit", "the kernel's limit on frames was reached";
        COPY_TOO_SMALL = 3, "copy_too_small", "the stack is deeper than its copy";
        DEEPER_THAN_ANY_COPY = 4, "deeper_than_any_copy", "the stack is deeper than the largest copy";
        UNTOUCHED_PAGE = 5, "untouched_page", "the kernel stopped copying at a page that was never touched";
        TOO_MANY_FRAMES = 6, "too_many_frames", "the stack has more than 512 frames";
        NO_UNWIND_RULE = 7, "no_unwind_rule", "the code has no unwind table";
        GUESSED = 8, "guessed", "code without an unwind table may hide its caller";
        UNREADABLE_BINARY = 9, "unreadable_binary", "a binary could not be read";
        JIT_CODE = 10, "jit_code", "JIT code keeps no frame pointers";
        OTHER_STACK = 11, "other_stack", "the callers are on another stack, which was not copied";
        BAD_ADDRESS = 12, "bad_address", "a return address is in no known code";
        NO_REGISTERS = 13, "no_registers", "/proc lacks a register that a blocked thread's frame needs";
        MANAGED_FRAME = 14, "managed_frame", "a Java frame was half built, or failed a check";
    }
}

impl Truncation {
    /// Returns whether frames may be missing in the middle of the stack, and not only at its end.
    pub fn may_skip_frames(self) -> bool {
        self == Self::GUESSED
    }
}
