//! A flight recorder for Linux hosts that run containers.
//!
//! [`RecordOptions`] starts a [`Recorder`], which writes samples with their cgroups, namespaces and
//! stacks. [`Recording`] reads them back, on any machine. The program `nsrecord` does both, and
//! much more.
//!
//! What is documented here keeps working in later releases, and so do the files that it writes.

// The map of the crate. docs/architecture.md has a glossary, and follows one sample through it.
//
//   record:  events -> ring -> pipeline (track, unwind) -> sink -> store
//      managed -> observers ---^
//   read:    store -> reader -> query -> view | export | rewrite

#![deny(missing_docs, clippy::undocumented_unsafe_blocks)]

// Used by both halves.
mod error;
mod format;
mod model;
mod records;
mod store;
mod symbols;
mod sys;
mod util;

// Recording.
mod agent;
mod attributed;
mod binaries;
mod events;
mod host;
mod managed;
mod observers;
mod pipeline;
mod ring;
mod sink;
mod track;
mod unwind;
mod workers;

// Reading.
#[cfg(feature = "export")]
mod export;
mod perf_data;
mod query;
mod reader;
mod recording;
mod rewrite;
mod view;

pub use agent::{RecordOptions, Recorder, Summary};
pub use error::{Error, ErrorKind};
pub use events::CallGraph;
pub use query::Key;
pub use recording::{Missing, Recording, Sample};

// The program's `main`, which is no part of the API.
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
