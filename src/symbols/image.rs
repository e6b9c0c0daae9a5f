//! What a mapping maps.

use super::capture::JitHome;
use super::{Capture, ImageRef};
use crate::format::BinaryKey;
use crate::format::entries::{KERNEL_NAME, binary_kind};
use crate::host::MapsLine;
use crate::track::Mapping;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock, OnceLock};

/// Where an image's names come from.
#[derive(Debug)]
pub enum Source {
    /// Filled in by a worker as soon as the mapping is known.
    File(OnceLock<Capture>),
    /// The one that the recorder has too.
    Vdso,
    /// Anonymous code. A forked child shares the image, but not the perf map.
    Jit { pid: u32, home: OnceLock<Arc<JitHome>> },
    /// The kernel itself, or the module that starts at this address.
    Kernel { module: Option<u64> },
    /// Code that the kernel made, such as a BPF program. It is one function, named as the image is.
    Generated { start: u64, size: u64 },
    /// A file of another time or host, known only by its build id, which may be empty.
    Recorded(Vec<u8>),
}

#[derive(Debug)]
pub struct Image {
    pub path: Box<[u8]>,
    pub source: Source,
    /// Stands for it until it is held.
    key: BinaryKey,
}

/// Keyed, since paths come from containers.
pub fn digest(value: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(value)
}

/// Shared anonymous memory has an inode, and .NET maps its code from a memfd.
fn is_anonymous(path: &[u8]) -> bool {
    let starts: [&[u8]; 7] = [
        b"//anon",
        b"[anon",
        b"[heap]",
        b"[stack",
        b"/dev/zero",
        b"/anon_hugepage",
        b"/memfd:doublemapper",
    ];
    path.is_empty() || starts.iter().any(|start| path.starts_with(start))
}

impl Image {
    pub fn new(path: &[u8], source: Source, distinction: impl Hash) -> ImageRef {
        Arc::new(Self { path: path.into(), source, key: (digest(path), digest(distinction)) })
    }

    pub fn kernel() -> ImageRef {
        Self::new(KERNEL_NAME, Source::Kernel { module: None }, 0)
    }

    pub fn generated(name: &[u8], start: u64, size: u64) -> Mapping<ImageRef> {
        let image = Self::new(name, Source::Generated { start, size }, (start, size));
        Mapping { start, end: start.saturating_add(size), offset: start, image }
    }

    /// A mapping whose file is yet to be captured.
    pub fn mapping(pid: u32, line: MapsLine<'_>) -> Mapping<ImageRef> {
        let MapsLine { start, end, offset, file, path } = line;
        let (offset, image) = match path {
            _ if is_anonymous(path) => {
                (start, Self::new(b"[jit]", Source::Jit { pid, home: OnceLock::new() }, 0))
            }
            // A 32-bit process has another one.
            b"[vdso]" if start >> 32 != 0 => (offset, Self::new(path, Source::Vdso, "own")),
            [b'[', ..] => (offset, Self::new(path, Source::Recorded(Vec::new()), 0)),
            _ => (offset, Self::new(path, Source::File(OnceLock::new()), file)),
        };
        Mapping { start, end, offset, image }
    }

    pub fn kind(&self) -> u8 {
        match self.source {
            Source::File(_) | Source::Vdso | Source::Recorded(_) => binary_kind::FILE,
            Source::Jit { .. } => binary_kind::JIT,
            Source::Kernel { .. } | Source::Generated { .. } => binary_kind::KERNEL,
        }
    }

    /// Its key, with the outcome of the capture that the key stands for. A worker may change both at any moment.
    #[inline]
    pub fn identify(&self) -> (BinaryKey, Option<&Capture>) {
        let capture = if let Source::File(capture) = &self.source { capture.get() } else { None };
        let held = capture.and_then(|capture| capture.as_ref().ok());
        ((self.key.0, held.map_or(self.key.1, |held| held.contents)), capture)
    }
}
