//! From a sample's callchain, or its copy of the user stack, to a [`Stack`] of addresses.
//!
//! With frame pointers the kernel has done the work. With `--call-graph dwarf`, the [`Unwinder`]
//! walks the copy by the rules in each binary's `.eh_frame`, which is parsed into a [`Cfi`].
//! It does no I/O: where a table is not in the [`UnwindTables`] yet, it returns [`UnwindBlocked`],
//! and the caller has a worker load that table.
//!
//! framehop is not used because it cannot pass a signal frame, and falls back to frame pointers
//! without saying so.

mod arch;
mod cfi;
mod registers;
mod tables;
#[cfg(test)]
mod tests;
mod walker;

#[cfg(feature = "testing")]
pub use cfi::Cfi;
pub use tables::{UnwindBlocked, UnwindTables};
pub use walker::Unwinder;

use crate::model::StackEnd;
use crate::records::Callchain;

/// The kernel's default limit for a callchain. One that reaches it has been cut.
const KERNEL_MAX_CALLCHAIN: usize = 127;

/// A sample's frames as addresses, innermost first.
///
/// The first address of each part is exact. The others are the last byte of a call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    pub end: StackEnd,
}

impl Stack {
    /// Replaces its frames with those that the kernel found.
    pub fn copy_callchain(&mut self, callchain: Callchain<'_>) {
        self.kernel.clear();
        self.kernel.extend(callchain.kernel_pcs());
        self.user.clear();
        self.user.extend(callchain.user_pcs());
        self.end = match self.kernel.len() + self.user.len() {
            0 | KERNEL_MAX_CALLCHAIN => StackEnd::Truncated,
            _ if self.user.is_empty() => StackEnd::Complete,
            _ => StackEnd::Unknown,
        };
    }

    /// Replaces its frames with the kernel's part of `callchain`, followed by `user`.
    fn copy_unwound(&mut self, callchain: Callchain<'_>, user: &[u64], end: StackEnd) {
        self.kernel.clear();
        self.kernel.extend(callchain.kernel_pcs());
        self.user.clear();
        self.user.extend(user);
        self.end = end;
    }
}
