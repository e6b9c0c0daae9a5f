//! perf's own file format, perf.data.
//!
//! [`import`] turns one into a recording, which every reading command then takes like any other.
//! The way back is in `export::perf`, and both use the [`constants`].
//!
//! A file is read twice, because perf's records are not in time order:
//!
//! 1. A `RecordStream` yields the records of one file. The `FirstPass` learns from them how far out
//!    of order they can be, and the `PerfHeader` collects what the file says about itself.
//! 2. `replay_sorted` reads them again, and gives them in time order to a `Replay`. That uses the
//!    recorder's own [`Stages`](crate::pipeline::Stages) and
//!    [`SealPolicy`](crate::sink::SealPolicy).

mod binaries;
pub mod constants;
mod deferred;
mod events;
mod first_pass;
mod header;
mod import;
mod local_files;
mod replay;
mod sort;
mod stream;
mod tracing_data;

pub use import::import;
