//! Starts, connects and stops the threads of a recording.

mod options;
mod recorder;
mod setup;
mod supervisor;

pub use options::RecordOptions;
pub use recorder::{Recorder, Summary};
