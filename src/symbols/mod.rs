//! The binaries that addresses belong to: getting hold of them, naming their functions and unwinding through them.
//!
//! Every file here may have been written by a container. Sizes are bounded, files are read with `pread` because a
//! mapped one that is truncated raises SIGBUS, and whatever is wrong with one costs only its own names.

mod bpf;
mod cache;
mod capture;
mod cfi;
mod debug_files;
mod demangle;
mod elf;
mod elf_names;
mod go;
mod image;
mod kernel;
mod library;
mod perf_map;
mod plt;
mod table;
#[cfg(test)]
mod tests;
mod unwind;

pub use capture::{Held, Holdings, Mapped};
pub use cfi::Cfi;
pub use debug_files::{DebugFolders, inode_and_build_id};
pub use demangle::demangle;
pub use elf::Elf;
pub use elf_names::ElfNames;
pub use image::{Image, Source};
pub use kernel::{KernelNames, kernel_mappings};
pub use library::{Answer, Library, Subject};
pub use perf_map::{JitCode, PerfMap};
pub use unwind::{Unwinder, Unwound};

/// The tracker's handle for a mapped binary.
pub type ImageRef = std::sync::Arc<Image>;

/// The outcome of getting hold of a file.
pub type Capture = Named<std::sync::Arc<Held>>;

type Named<T> = Result<T, crate::format::entries::Unnamed>;
