//! Checking the frames of a prompt read against their sample, and placing them in its native stack.

use super::{PlacedFrame, Stack};
use crate::model::{ManagedStack, MissingCause, StackEnd, Truncation, Witness};
use crate::records::words;

/// The sampled state of a thread, against which a reading is checked.
pub struct SampledState<'a> {
    /// The registers, followed by the copy of the stack.
    pub regs_and_stack: &'a [u8],
    /// The copy alone.
    pub copy: &'a [u8],
    /// The stack pointers of the native frames, innermost first, as far as they are known.
    pub stack_pointers: &'a [u64],
}

impl SampledState<'_> {
    fn word_at(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(*self.stack_pointers.first()?)?).ok()?;
        words(self.copy.get(offset..)?).next()
    }

    /// Returns whether the frames are this thread's at this time, or `Ok(false)` if it has none.
    fn confirms(&self, witness: &Witness) -> Result<bool, MissingCause> {
        match witness {
            Witness::None => Ok(true),
            Witness::PointsInto(range) => words(self.regs_and_stack)
                .any(|word| range.contains(&word))
                .then_some(true)
                .ok_or(MissingCause::NO_WITNESS),
            Witness::Words { frame_sp: Some(sp), .. } if !self.stack_pointers.contains(sp) => {
                let has_passed = self.stack_pointers.last().is_some_and(|last| last > sp);
                if has_passed { Ok(false) } else { Err(MissingCause::NO_WITNESS) }
            }
            Witness::Words { words, .. } => words
                .iter()
                .all(|word| self.word_at(word.address).is_none_or(|value| value == word.value))
                .then_some(true)
                .ok_or(MissingCause::LATE),
        }
    }
}

/// Adds the frames of `read` to `stack`, each in the native frame that holds its anchor.
///
/// Those beyond the end of an incomplete native stack go outside it.
pub fn place(
    read: &ManagedStack,
    sampled: &SampledState<'_>,
    stack: &mut Stack,
) -> Result<(), MissingCause> {
    let (Some(innermost), Some(outermost)) = (read.frames.first(), read.frames.last()) else {
        return Ok(());
    };
    if !sampled.confirms(&read.witness)? {
        return Ok(());
    }
    let pointers = sampled.stack_pointers;
    if pointers.first().is_none_or(|&sp| innermost.anchor < sp) {
        return Err(MissingCause::LATE);
    }
    // The last frame's end is unknown, so it holds nothing.
    let index_of = |anchor: u64| match pointers.partition_point(|&sp| sp <= anchor) {
        count if count == pointers.len() => count,
        count => count.saturating_sub(1),
    };
    let outermost_index = index_of(outermost.anchor);
    let is_beyond_end = outermost_index == pointers.len();
    if is_beyond_end && stack.end == StackEnd::Complete && pointers.len() == stack.user.len() {
        return Err(MissingCause::INCONSISTENT);
    }
    if read.is_cut {
        stack.user.truncate((outermost_index + 1).min(pointers.len()));
        stack.end = StackEnd::Truncated(Truncation::TOO_MANY_FRAMES);
    } else if is_beyond_end && pointers.len() < stack.user.len() {
        stack.user.truncate(pointers.len());
        stack.end = StackEnd::Truncated(Truncation::COPY_TOO_SMALL);
    }
    stack.managed.language = Some(read.language);
    stack.managed.interpreter = read.interpreter.clone();
    stack.managed.frames.extend(read.frames.iter().map(|anchored| PlacedFrame {
        native_index: index_of(anchored.anchor),
        frame: anchored.frame.clone(),
    }));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{AnchoredFrame, Language, ManagedFrame, ManagedFunction, StackWord};
    use std::sync::Arc;

    /// Places frames with `anchors` in four native frames of 0x100 bytes from 0x1000 on, whose
    /// first word is 77.
    fn indices(
        anchors: &[u64],
        witness: Witness,
        end: StackEnd,
    ) -> Result<Vec<usize>, MissingCause> {
        let function = Arc::new(ManagedFunction { name: b"f"[..].into(), file: None });
        let frame = ManagedFrame { function, line: 1 };
        let read = ManagedStack {
            language: Language::Python,
            frames: anchors
                .iter()
                .map(|&anchor| AnchoredFrame { frame: frame.clone(), anchor })
                .collect(),
            is_cut: false,
            witness,
            interpreter: 0..0,
        };
        let copy = &77_u64.to_ne_bytes();
        let stack_pointers = &[0x1000, 0x1100, 0x1200, 0x1300];
        let mut stack = Stack { user: vec![1, 2, 3, 4], end, ..Stack::default() };
        place(&read, &SampledState { regs_and_stack: copy, copy, stack_pointers }, &mut stack)?;
        Ok(stack.managed.frames.iter().map(|frame| frame.native_index).collect())
    }

    #[test]
    fn a_frame_is_in_the_native_one_with_its_anchor_or_outside_a_cut_stack() {
        let cut = StackEnd::Truncated(Truncation::COPY_TOO_SMALL);
        let anchors = [0x1100, 0x11f8, 0x1208, 0x9000];
        assert_eq!(indices(&anchors, Witness::None, cut), Ok(vec![1, 1, 2, 4]));
        let complete = StackEnd::Complete;
        assert_eq!(indices(&anchors, Witness::None, complete), Err(MissingCause::INCONSISTENT));
        assert_eq!(indices(&[0xff8], Witness::None, complete), Err(MissingCause::LATE));
    }

    #[test]
    fn the_sample_must_confirm_the_frames() {
        let check = |witness| indices(&[0x1100], witness, StackEnd::Complete);
        let words = |value, frame_sp| Witness::Words {
            words: vec![StackWord { address: 0x1000, value }],
            frame_sp,
        };
        assert_eq!(check(Witness::PointsInto(70..80)), Ok(vec![1]));
        assert_eq!(check(Witness::PointsInto(78..80)), Err(MissingCause::NO_WITNESS));
        assert_eq!(check(words(77, Some(0x1100))), Ok(vec![1]));
        assert_eq!(check(words(78, None)), Err(MissingCause::LATE));
        assert_eq!(check(words(77, Some(0x1108))), Ok(vec![]));
    }
}
