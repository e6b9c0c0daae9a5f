//! A flight recorder for Linux hosts that run containers.
//!
//! [`RecordOptions`] starts a [`Recorder`], which writes samples with their cgroups, namespaces and stacks.
//! [`Recording`] reads them back, on any machine. The program `nsrecord` does both, and much more.
//!
//! What is documented here keeps working in later releases, and so do the files that it writes.

#![deny(missing_docs, clippy::undocumented_unsafe_blocks)]

mod agent;
mod clock;
mod convert;
mod error;
mod format;
mod host;
mod query;
mod recording;
mod records;
mod ring;
mod sink;
mod symbols;
mod sys;
mod text;
mod track;
mod view;

pub use agent::{RecordOptions, Recorder, Summary};
pub use error::Error;
pub use query::Key;
pub use recording::{Missing, Recording, Sample};
pub use ring::CallGraph;

#[doc(hidden)]
pub mod cli;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
