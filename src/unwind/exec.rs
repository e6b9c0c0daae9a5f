//! Recognizing the samples that are taken inside `execve`.
//!
//! While the kernel loads a new program, the thread's user registers are still those of the old
//! one. Their addresses mean nothing in the new mappings, and no record says when they are
//! replaced.

use super::{Blocked, Prerequisite, Stack};
use crate::attributed::AttributedSample;
use crate::symbols::ExecCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// An exec maps the code of the program and of its interpreter, the vDSO, and perhaps the stack.
const MAX_EXEC_MAPPINGS: usize = 5;
/// How long an exec is taken to last while the loader's addresses are unknown.
const MAX_EXEC_DURATION: Duration = Duration::from_millis(500);

/// The addresses of the kernel's `load_elf_binary`, which a worker looks up when they are needed.
#[derive(Default)]
pub struct ElfLoader {
    code: OnceLock<ExecCode>,
    is_requested: AtomicBool,
}

impl ElfLoader {
    /// Sets the addresses.
    pub fn set_code(&self, code: ExecCode) {
        self.code.get_or_init(|| code);
    }

    /// Returns whether the user frames of `sample`, whose callchain is `stack`, may be those of the
    /// program before an exec.
    pub(super) fn is_in_exec(
        &self,
        sample: &AttributedSample<'_>,
        stack: &Stack,
    ) -> Result<bool, Blocked> {
        if stack.kernel.is_empty() || (stack.user.is_empty() && sample.regs_and_stack.is_empty()) {
            return Ok(false);
        }
        match self.code.get() {
            Some(ExecCode { elf_loader, entry }) if !elf_loader.is_empty() => {
                let is_in_loader = |pc: &u64| elf_loader.iter().any(|range| range.contains(pc));
                // The kernel's own unwinder can fail, and its chain then proves nothing.
                let is_cut =
                    !entry.is_empty() && !stack.kernel.last().is_some_and(|pc| entry.contains(pc));
                Ok(stack.kernel.iter().any(is_in_loader) || (is_cut && may_be_in_exec(sample)))
            }
            None if !self.is_requested.swap(true, Relaxed) => {
                Err(Blocked::Needs(Prerequisite::ElfLoader))
            }
            _ => Ok(may_be_in_exec(sample)),
        }
    }
}

/// Returns whether a sample's process has just exec'd, and has mapped no more than an exec does.
fn may_be_in_exec(sample: &AttributedSample<'_>) -> bool {
    sample.attribution.address_space.as_ref().is_some_and(|space| {
        space.maps.len() <= MAX_EXEC_MAPPINGS
            && space.exec_time.is_some_and(|exec_time| sample.time < exec_time + MAX_EXEC_DURATION)
    })
}
