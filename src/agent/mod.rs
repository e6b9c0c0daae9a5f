//! Starts, connects and stops the threads of a recording.

mod check;
mod metrics;
mod options;
mod recorder;
mod setup;
mod supervisor;

pub use check::{Verdict, check_host};
pub use metrics::MetricsFile;
pub use options::RecordOptions;
pub use recorder::{Recorder, Summary};
