//! Starting, connecting and stopping the threads of a recording.
//!
//! [`RecordOptions`] say what to record, and [`Recorder::start`] does these in order:
//!
//! 1. `Setup` opens the events and rings, or refuses before any output is touched.
//! 2. The `Supervisor` starts a reader for each CPU, and later watches for new CPUs.
//! 3. The [`Writer`] thread drives the [pipeline](crate::pipeline), with its workers and the I/O
//!    thread.
//! 4. The [observers](crate::observers) start to read counters, and to trace waits.
//!
//! The writer and the I/O thread publish to the [`SharedStats`], which the [`MetricsFile`] and the
//! command line read. [`check_host`] tries the same steps without recording.

mod check;
mod metrics;
mod notice;
mod open_files;
mod options;
mod recorder;
mod ring_sizes;
mod setup;
mod stats;
mod supervisor;
mod writer;
mod writer_channel;
mod writer_services;

pub use check::{Check, Verdict, check_host};
pub use metrics::MetricsFile;
pub use options::RecordOptions;
pub use recorder::{Recorder, Summary};
pub use stats::{RecorderStats, SharedStats};
#[cfg(feature = "testing")]
pub use writer::{Writer, WriterConfig};
#[cfg(feature = "testing")]
pub use writer_channel::{WriterMessage, writer_channel};
