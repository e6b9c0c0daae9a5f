//! What a mapping holds: a file, the vDSO, JIT code, or a part of the kernel.

use super::{PerfMapLocation, PinResult, PinnedBinary};
use crate::format::BinaryKey;
use crate::format::records::{BinaryKind, KERNEL_PATH, SymbolError};
use crate::model::{MonotonicNs, Pid};
use crate::records::{FileId, RawMapping};
use crate::track::{MappedImage, Mapping};
use crate::util::text;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

/// The paths of memory that belongs to no file. Shared anonymous memory has an inode all the same,
/// and .NET maps its code from a memfd.
const ANONYMOUS_PREFIXES: [&[u8]; 7] = [
    b"//anon",
    b"[anon",
    b"[heap]",
    b"[stack",
    b"/dev/zero",
    b"/anon_hugepage",
    b"/memfd:doublemapper",
];

/// Returns whether a mapping with this path belongs to no file.
pub fn is_anonymous_path(path: &[u8]) -> bool {
    path.is_empty() || ANONYMOUS_PREFIXES.iter().any(|prefix| path.starts_with(prefix))
}

/// Returns whether a mapping with this path is memory to which programs copy their code: anonymous,
/// shared, or in a file that only provides huge pages.
pub(super) fn may_hold_moved_text(path: &[u8]) -> bool {
    is_anonymous_path(path)
        || [&b"/memfd:"[..], b"/SYSV", b"/dev/hugepages"]
            .iter()
            .any(|start| path.starts_with(start))
        || file_name(path).starts_with(b"libhugetlbfs.tmp")
}

fn file_name(path: &[u8]) -> &[u8] {
    text::strip_deleted(path).rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// The handle by which the tracker's mappings refer to an image.
pub type ImageRef = Arc<Image>;

/// The kinds of [`Image`], each with what is needed to find its names.
#[derive(Debug)]
pub enum ImageKind {
    /// A file on this host.
    File(MappedFile),
    /// The vDSO of a 64-bit process, which is the same as the recorder's.
    Vdso,
    /// Anonymous code that the process `pid` mapped. A forked child shares the image, but has a
    /// perf map of its own.
    Jit { pid: Pid, perf_map: OnceLock<Arc<PerfMapLocation>> },
    /// The kernel's own code.
    Kernel,
    /// The kernel module that is loaded at `start`.
    Module { start: u64 },
    /// Code that the kernel has generated, such as a BPF program. It is one function, whose name is
    /// the image's path.
    Generated { start: u64, size: u64 },
    /// A file of another time or host, which is known only by its build id. That may be empty.
    Recorded { build_id: Vec<u8> },
}

/// A mapped file. A worker pins it soon after it is mapped, or else when it is first sampled.
#[derive(Debug, Default)]
pub struct MappedFile {
    id: FileId,
    /// Only ever `Ok`. It takes precedence, because two workers can try in different ways at once.
    pinned: OnceLock<PinResult>,
    /// Only ever `Err`.
    failed: OnceLock<PinResult>,
    is_pin_requested: AtomicBool,
    /// Whether the pin was made through the process's own link to the mapping.
    is_pinned_by_link: AtomicBool,
    /// Whether the process has mapped that inode again since, so that the link may be the new
    /// one's.
    is_mapped_again: AtomicBool,
}

impl MappedFile {
    /// Returns whether the pinned file is known to be the very one that was mapped.
    fn is_pin_certain(&self) -> bool {
        self.is_pinned_by_link.load(Relaxed) && !self.is_mapped_again.load(Relaxed)
    }
}

/// The code behind one or more mappings.
#[derive(Debug)]
pub struct Image {
    /// A file's path as its process sees it, or a name such as `[jit]`.
    pub path: Box<[u8]>,
    pub kind: ImageKind,
    path_hash: u64,
    /// What tells it from other images with this path, unless its file has been pinned.
    fallback_hash: u64,
    /// Set if a file's code belongs where this is mapped, to the parts that are copies of it.
    moved_text: OnceLock<Box<[Mapping<ImageRef>]>>,
}

/// An image's hashes and the result of pinning its file, all as they were at one moment.
#[derive(Clone, Copy)]
pub struct ImageState<'a> {
    path_hash: u64,
    /// A number that is equal only for images with the same code.
    pub content_hash: u64,
    /// `None` unless it is a file, and a worker has tried to pin it.
    pub pin_result: Option<&'a PinResult>,
    /// Whether its file was changed too close to that moment, so that later samples fare better.
    pub is_unproven: bool,
}

impl ImageState<'_> {
    /// Returns the key of the image's binary in the encoder.
    #[inline]
    pub fn binary_key(&self) -> BinaryKey {
        BinaryKey::Image { path_hash: self.path_hash, content_hash: self.content_hash }
    }
}

/// Returns a hash with a random key. Paths come from containers, which must not be able to make
/// two of them collide.
pub fn keyed_hash(value: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(value)
}

impl Image {
    /// Creates an image. Two with the same `path` and `distinction` are one binary in a recording.
    pub fn new(path: &[u8], kind: ImageKind, distinction: impl Hash) -> ImageRef {
        Arc::new(Self {
            path: path.into(),
            kind,
            path_hash: keyed_hash(path),
            fallback_hash: keyed_hash(distinction),
            moved_text: OnceLock::new(),
        })
    }

    /// Creates the image of the kernel's own code.
    pub fn kernel() -> ImageRef {
        Self::new(KERNEL_PATH, ImageKind::Kernel, ())
    }

    /// Creates an image of JIT code of the process `pid`.
    pub fn jit(pid: Pid) -> ImageRef {
        Self::new(b"[jit]", ImageKind::Jit { pid, perf_map: OnceLock::new() }, ())
    }

    /// Returns where the process `pid` writes its perf map, if this is its own JIT code.
    pub fn perf_map_of(&self, pid: Pid) -> Option<&Arc<PerfMapLocation>> {
        match &self.kind {
            ImageKind::Jit { pid: mapped_by, perf_map } if *mapped_by == pid => perf_map.get(),
            _ => None,
        }
    }

    /// Returns whether it is memory to which its process may have copied a file's code.
    pub fn may_hold_moved_text(&self) -> bool {
        matches!(self.kind, ImageKind::Jit { .. }) || may_hold_moved_text(&self.path)
    }

    /// Returns whether a file's code is known to belong where it is mapped.
    pub fn is_in_place_of_text(&self) -> bool {
        self.moved_text.get().is_some()
    }

    /// Sets the parts of its mapping that are copies of the code that belongs there.
    pub(super) fn set_moved_text(&self, parts: Vec<Mapping<ImageRef>>) {
        self.moved_text.get_or_init(|| parts.into());
    }

    /// Returns the mapping of a kernel module, whose `name` is in brackets.
    pub fn module_mapping(name: &[u8], start: u64, end: u64) -> Mapping<ImageRef> {
        Mapping {
            start,
            end,
            offset: start,
            image: Self::new(name, ImageKind::Module { start }, start),
        }
    }

    /// Returns the mapping of one function that the kernel has generated.
    pub fn generated_mapping(name: &[u8], start: u64, size: u64) -> Mapping<ImageRef> {
        let image = Self::new(name, ImageKind::Generated { start, size }, [start, size]);
        Mapping { start, end: start.saturating_add(size), offset: start, image }
    }

    /// Returns a mapping of the process `pid`. If it is of a file, that is not pinned yet.
    pub fn user_mapping(pid: Pid, raw: RawMapping<'_>) -> Mapping<ImageRef> {
        let RawMapping { start, end, offset, file, path } = raw;
        if is_anonymous_path(path) {
            return Mapping { start, end, offset: start, image: Self::jit(pid) };
        }
        // A 32-bit process has another vDSO than the recorder.
        let is_64_bit = start >> 32 != 0;
        let image = match path {
            b"[vdso]" if is_64_bit => Self::new(path, ImageKind::Vdso, "the recorder's"),
            [b'[', ..] => Self::new(path, ImageKind::Recorded { build_id: Vec::new() }, ()),
            _ => Self::new(
                path,
                ImageKind::File(MappedFile { id: file, ..MappedFile::default() }),
                file,
            ),
        };
        Mapping { start, end, offset, image }
    }

    /// Returns the kind of binary that it is in a recording.
    pub fn binary_kind(&self) -> BinaryKind {
        match self.kind {
            ImageKind::File(_) | ImageKind::Vdso | ImageKind::Recorded { .. } => BinaryKind::FILE,
            ImageKind::Jit { .. } => BinaryKind::JIT,
            ImageKind::Kernel | ImageKind::Module { .. } | ImageKind::Generated { .. } => {
                BinaryKind::KERNEL
            }
        }
    }

    /// Returns its file's device and inode as the kernel reported them, if it is a file.
    pub fn file_id(&self) -> Option<FileId> {
        Some(self.file()?.id)
    }

    /// Returns its file, if that is pinned.
    pub fn pinned_binary(&self) -> Option<&PinnedBinary> {
        self.file()?.pinned.get()?.as_deref().ok()
    }

    /// Returns its state for a sample at `time`. A worker may pin its file at any moment.
    ///
    /// A pinned file counts only for samples from between two changes, because others may have run
    /// other code.
    #[inline]
    pub fn state_at(&self, time: MonotonicNs) -> ImageState<'_> {
        static CHANGED: PinResult = Err(SymbolError::CHANGED);
        let pin_result = self.file().and_then(|file| file.pinned.get().or(file.failed.get()));
        let state = ImageState {
            path_hash: self.path_hash,
            content_hash: self.fallback_hash,
            pin_result,
            is_unproven: false,
        };
        match pin_result {
            Some(Ok(binary))
                if binary
                    .is_valid_at(time, || self.file().is_some_and(MappedFile::is_pin_certain)) =>
            {
                ImageState { content_hash: binary.content_hash(), ..state }
            }
            Some(Ok(_)) => ImageState { pin_result: Some(&CHANGED), is_unproven: true, ..state },
            _ => state,
        }
    }

    /// Returns whether it is a file that nobody has tried to pin. That is so for one call at most,
    /// whose caller must then have it pinned.
    #[inline]
    pub fn claim_pinning(&self) -> bool {
        self.file().is_some_and(|file| {
            file.pinned.get().is_none()
                && file.failed.get().is_none()
                && !file.is_pin_requested.swap(true, Relaxed)
        })
    }

    /// Notes that its file was pinned through the process's own link to the mapping.
    pub(super) fn set_pinned_by_link(&self) {
        if let Some(file) = self.file() {
            file.is_pinned_by_link.store(true, Relaxed);
        }
    }

    /// Notes that its process has mapped the same inode again.
    pub fn set_mapped_again(&self) {
        if let Some(file) = self.file() {
            file.is_mapped_again.store(true, Relaxed);
        }
    }

    /// Sets a result of pinning its file. The first success counts, or else the first failure.
    pub fn set_pin_result(&self, result: PinResult) {
        let Some(file) = self.file() else { return };
        if let Err(error) = &result {
            log::debug!("cannot pin {}: {}", text::from_bytes(&self.path), error.describe());
        }
        let slot = if result.is_ok() { &file.pinned } else { &file.failed };
        slot.get_or_init(|| result);
    }

    #[inline]
    fn file(&self) -> Option<&MappedFile> {
        match &self.kind {
            ImageKind::File(file) => Some(file),
            _ => None,
        }
    }
}

impl MappedImage for ImageRef {
    fn is_anonymous(&self) -> bool {
        matches!(self.kind, ImageKind::Jit { .. })
    }

    fn moved_text(&self) -> &[Mapping<Self>] {
        self.moved_text.get().map_or(&[], |parts| parts)
    }

    fn is_jitdump(&self) -> bool {
        let name = file_name(&self.path);
        self.file().is_some() && name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    fn heap_bytes(&self) -> usize {
        (size_of::<Image>() + self.path.len()) / Arc::strong_count(self)
    }
}
