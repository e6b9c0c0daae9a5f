//! Getting hold of the files that processes map, and reading them safely.
//!
//! Each mapping refers to an [`Image`], which says where its code comes from. For a file, a worker
//! asks the [`BinaryRegistry`] to pin it at once, because its container may be gone in 50 ms. The
//! result is a [`PinnedBinary`], which is opened only when a sample hits it. [`Elf`] has its
//! headers, and the tables that `symbols` and `unwind` parse from it are kept in a [`Cache`].
//!
//! Any of these files may have been written by a container. So every size is bounded, and a fault
//! in one file costs only that file's names. Files are read with `pread`, because a mapped one that
//! is truncated raises SIGBUS.

mod budget;
mod cache;
pub mod elf;
mod image;
mod implied_sections;
mod mounts;
mod moved_text;
mod open_file;
mod origin;
mod perf_map_location;
mod pinned;
mod registry;
mod vdso;

pub use cache::{Cache, CacheKey, Cached, HeapSize};
pub use elf::Elf;
pub use image::{Image, ImageKind, ImageRef, is_anonymous_path};
pub use open_file::{OpenFile, read_exact};
pub use perf_map_location::{MapAtFork, PerfMapLocation, Tail};
pub use pinned::{OpenBinary, PinResult, PinnedBinary};
pub use registry::BinaryRegistry;
pub use vdso::Vdso;

use crate::format::records::SymbolError;
use std::io;

/// A result whose error is the reason why a binary's addresses have no names.
pub type SymbolResult<T> = Result<T, SymbolError>;

impl From<io::Error> for SymbolError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EACCES | libc::EPERM) => Self::DENIED,
            Some(libc::ENOENT | libc::ESRCH | libc::ESTALE | libc::ENOTCONN) => Self::GONE,
            Some(libc::EMFILE | libc::ENFILE) => Self::TOO_MANY,
            Some(_) => {
                // The reason that is stored says nothing about this errno.
                log::debug!("cannot read a binary: {error}");
                Self::STALLED
            }
            None if error.kind() == io::ErrorKind::PermissionDenied => Self::DENIED,
            None => Self::MALFORMED,
        }
    }
}
