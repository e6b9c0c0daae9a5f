//! Rendering the results of queries as text, JSON and CSV. Nothing here reads a recording.
//!
//! There is one module for each command: [`report`], [`dump`], [`info`], [`containers`],
//! [`stats`], [`why`] and `top`.
//! Each JSON document is a `Serialize` type in its command's module, and has its fields in the
//! order of that type. The other modules are what the commands share:
//!
//! - [`losses`] words what a recording lacks, which every view shows.
//! - `table` lays out text in a [`Style`]; `csv` and `json` write the other two formats.
//! - `times` shows times in the reader's [`Zone`].
//!
//! Names come from containers, so each format escapes what could control a terminal.

mod call_tree;
pub mod containers;
mod csv;
pub mod diff;
pub mod dump;
mod hot_paths;
pub mod info;
mod json;
mod key_columns;
pub mod losses;
pub mod report;
mod runtimes;
mod stack_advice;
pub mod stats;
mod table;
mod times;
#[cfg(feature = "top")]
pub mod top;
pub mod why;

pub use table::Style;
pub use times::Zone;

/// What text shows for a value that is unknown or does not apply.
const ABSENT: &str = "-";

pub use runtimes::runtime_hints;
pub use stack_advice::stacks_hint;
