//! Helpers that both test binaries and the benchmarks use. None of them needs root.
//!
//! A test makes a [`TestDir`] and runs shell scripts in it, each of which returns an [`Output`].
//! The reading commands have shortcuts that return JSON or [`Counts`], which are samples by row.
//! [`chunks`] finds the parts of a recording's bytes.

pub mod chunks;
mod dir;
mod output;
mod report;

pub use dir::{PROJECT_DIR, TestDir};
pub use output::{Output, assert_contains};
pub use report::{Counts, array, count_by, counts, event_rows, number, row_label};
