//! The kernel's ring buffers, and the thread that reads each CPU's.
//!
//! Each CPU has two rings, so that a flood of samples cannot push out a sideband record.
//!
//! - [`CpuEvents`] opens a CPU's events and maps its rings. A [`Ring`] reads one without locks.
//! - A [`Drainer`] decodes both rings into batches, and sends [`ReaderMessage`]s over a
//!   [`WriterLink`]. The link's [`QueueBudget`] says when to drop a batch instead, and its
//!   [`BatchPool`] brings empty batches back.
//! - [`run_reader`] is the thread's loop: it decides when to drain, and notices losses and an
//!   offline CPU. [`ReaderControl`] starts and stops all readers together.

mod budget;
mod control;
mod cpu_events;
mod drain;
mod message;
mod mmap;
mod protocol;
mod reader;
mod sample_decoder;
mod sender;
#[cfg(test)]
mod tests;
mod unsampled;

pub use budget::{BatchPool, QueueBudget};
pub use control::{Phase, ReaderControl, TickGrid};
pub use cpu_events::{CpuEvents, CpuRings, OpenCpu, OpenError, RecordTarget, RingSizes};
pub use drain::Drainer;
pub use message::{ReaderMessage, WatermarkSource, WriterLink};
pub use mmap::MappedRing;
#[cfg(feature = "testing")]
pub use mmap::Producer;
pub use protocol::{Ring, RingRecord};
pub use reader::run_reader;
pub use sample_decoder::SampleDecoder;
