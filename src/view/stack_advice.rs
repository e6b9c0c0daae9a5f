//! Advice on how to get complete stacks, by the commonest reason why they are not.

use crate::model::Truncation;
use crate::reader::EventSummary;

/// The percentage of incomplete stacks from which an event gets a [`stacks_hint`].
const MIN_HINTED_PERCENT: u64 = 20;

/// Returns what would help against `cause`, or the cause itself if nothing would.
fn advice(cause: Truncation) -> &'static str {
    match cause {
        Truncation::NO_FRAME_POINTER => {
            "for code without frame pointers, record with --call-graph dwarf"
        }
        Truncation::CALLCHAIN_LIMIT => "raise the sysctl kernel.perf_event_max_stack for deep ones",
        Truncation::COPY_TOO_SMALL => "deep ones need a larger copy, up to --call-graph dwarf,64K",
        Truncation::DEEPER_THAN_ANY_COPY => {
            "they are deeper than the kernel can copy, so build the program with frame pointers"
        }
        Truncation::UNTOUCHED_PAGE => {
            "the kernel stops copying at a page that was never touched, as in a large buffer, so build the binary of the frame after [incomplete] with frame pointers"
        }
        Truncation::NO_UNWIND_RULE | Truncation::GUESSED => {
            "some code has no unwind table, so build it with -fasynchronous-unwind-tables"
        }
        Truncation::UNREADABLE_BINARY => "a binary could not be read, and `nsrecord info` says why",
        Truncation::JIT_CODE => {
            "JIT code keeps no frame pointers; for the JVM, use -XX:+PreserveFramePointer"
        }
        Truncation::OTHER_STACK => {
            "their callers are on another stack, as below a handler on a signal stack or when Go calls C, and are found only if that code keeps frame pointers"
        }
        _ => cause.describe(),
    }
}

/// Returns advice on how to record, if many of an event's stacks are incomplete.
pub fn stacks_hint(event: &EventSummary) -> Option<String> {
    let percent = event.incomplete_stacks().saturating_mul(100).checked_div(event.samples)?;
    let (&cause, _) = event.truncations.iter().max_by_key(|&(_, count)| count)?;
    // A wait that began just before it was seen has no stack, which no option mends.
    (percent >= MIN_HINTED_PERCENT && !event.is_waits)
        .then(|| format!("{percent}% of the stacks are incomplete; {}", advice(cause)))
}
