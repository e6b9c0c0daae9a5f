//! The writer thread, and the way from its frames to the disk.

mod disk;
mod file;
mod frames;
mod health;
mod intake;
mod transcriber;
mod writer;

pub use disk::{Disk, Output, Rotation};
pub use file::FileOutput;
pub use health::{Health, Totals};
pub use intake::{Intake, Scout, change_of};
pub use transcriber::Transcriber;
pub use writer::{Message, Writer, WriterSetup};

/// The tracker's handle for a mapped binary.
pub type ImageRef = std::sync::Arc<crate::symbols::Image>;
