//! The writer thread, and the way from its frames to the disk.

mod disk;
mod file;
mod frames;
mod health;
mod intake;
mod lanes;
mod questions;
mod scout;
mod store;
mod symbolizer;
mod transcriber;
mod writer;

pub use disk::{Disk, Output, Rotation};
pub use file::{FileOutput, create_private};
pub use health::{Health, Totals};
pub use intake::{Intake, change_of};
pub use scout::Scout;
pub use store::{Retention, Store};
pub use symbolizer::Symbolizer;
pub use transcriber::Transcriber;
pub use writer::{LONGEST_SEGMENT, Message, Writer, WriterSetup};
