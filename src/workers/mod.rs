//! The threads that read the host for the writer, which must never wait for a read that may hang.
//!
//! - The [`Prefetcher`] acts on each sideband record as it arrives, before its task can be gone.
//! - The [`HostScanner`] reads what no record has told: at the start, after a loss, and on request.
//! - The [`SymbolWorkers`] read symbols and unwind tables from the binaries that were sampled.
//! - The [`LineWorkers`] read source lines from them, at a low priority.
//!
//! Each owns a [`WorkerPool`](crate::util::WorkerPool), so one stuck job delays only its own kind.

mod descendants;
mod lines;
mod prefetch;
mod scanner;
mod stale_maps;
mod symbols;
mod target;

pub use lines::LineWorkers;
pub use prefetch::Prefetcher;
pub use scanner::{Host, HostScanner};
pub use symbols::{BatchHandle, SymbolWorkers};
pub use target::LiveTarget;
