//! What the offsets in a binary of the kind [`MANAGED`](super::records::BinaryKind::MANAGED) mean.
//!
//! Each function has a number and a range of 2^24 offsets, one for each line. The range of the
//! number 0 is not for frames: a location in it says why a stack lacks them.

use super::Function;
use crate::model::{Language, MissingCause, MissingFrames, RuntimeVersion};

const LINE_BITS: u32 = 24;

/// Returns the function with this number.
pub fn function(number: u64, name: &[u8]) -> Function {
    Function { start: number << LINE_BITS, size: 1 << LINE_BITS, name: name.into() }
}

/// Returns the offset of a line of the function with this number.
pub fn frame_offset(number: u64, line: u32) -> u64 {
    number << LINE_BITS | u64::from(line).min((1 << LINE_BITS) - 1)
}

/// Returns the offset that stands for `missing` in the binary of its language.
pub fn missing_offset(missing: MissingFrames) -> u64 {
    let RuntimeVersion { major, minor } = missing.version;
    u32::from_le_bytes([missing.cause.0, major, minor, 0]).into()
}

/// Returns what an offset says is missing, unless it is that of a frame.
pub fn missing_at(language: Language, offset: u64) -> Option<MissingFrames> {
    let [cause, major, minor, ..] = offset.to_le_bytes();
    let version = RuntimeVersion { major, minor };
    (offset >> LINE_BITS == 0).then_some(MissingFrames {
        language,
        cause: MissingCause(cause),
        version,
    })
}
