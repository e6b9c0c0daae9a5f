//! Finding a stripped binary's separate debug file in its own container, as GDB would.

use crate::binaries::{Elf, OpenFile};
use crate::sys;
use crate::util::{ReadAt, text};
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The directory under which distributions install debug files.
pub const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";
/// Without a build id, a debug file is checked by reading all of it, up to this size.
const MAX_CHECKSUMMED_BYTES: u64 = 256 << 20;
const MAX_DEBUG_LINK_BYTES: u64 = 4096;

/// An open ELF file with its headers.
pub struct ElfFile {
    pub elf: Elf,
    pub file: OpenFile,
}

impl ElfFile {
    /// Opens the file at `path`, if there is one and it is an ELF file.
    pub fn open(path: impl AsRef<Path>) -> Option<Self> {
        Self::from_pin(sys::pin(path).ok()?)
    }

    fn from_pin(pinned: impl AsFd) -> Option<Self> {
        let file = OpenFile::new(pinned).ok()?;
        Some(Self { elf: Elf::parse(&file).ok()?, file })
    }
}

/// A debug file whose build id, if it has one, is that of its binary.
pub struct DebugFile {
    pub file: ElfFile,
    /// The CRC-32 that it must have, if there is no build id to go by.
    expected_checksum: Option<u32>,
}

impl DebugFile {
    /// Returns whether it has the checksum that its binary names, if it needs one. This is slow.
    pub fn has_right_checksum(&self) -> bool {
        let Some(expected) = self.expected_checksum else { return true };
        let file = &self.file.file;
        if file.size() > MAX_CHECKSUMMED_BYTES {
            return false;
        }
        let mut hasher = crc32fast::Hasher::new();
        let mut buffer = vec![0; 1 << 16];
        for offset in (0..file.size()).step_by(buffer.len()) {
            let Ok(size) = file.read_at(&mut buffer, offset) else { return false };
            hasher.update(&buffer[..size]);
        }
        hasher.finalize() == expected
    }
}

/// Returns `.build-id/xx/yyyy`, the usual relative path for a build id, unless that is empty.
pub fn build_id_path(build_id: &[u8]) -> Option<String> {
    let (first, rest) = build_id.split_first()?;
    Some(format!(".build-id/{first:02x}/{}", text::hex(rest)))
}

/// Returns the debug file of the binary that is at `path` under `root`. It never leaves `root`.
pub fn find_debug_file(
    root: impl AsFd,
    path: &[u8],
    elf: &Elf,
    file: &dyn ReadAt,
) -> Option<DebugFile> {
    // The section has a file name, padding, and the file's checksum.
    let link = elf
        .section(".gnu_debuglink")
        .and_then(|section| section.read(file, MAX_DEBUG_LINK_BYTES).ok());
    let link = link.unwrap_or_default();
    let link_checksum = link.last_chunk().copied().map(u32::from_le_bytes);
    let link_name = OsStr::from_bytes(text::until_nul(&link));

    let system_dir = Path::new(SYSTEM_DEBUG_DIR);
    let dir = Path::new(OsStr::from_bytes(path)).parent()?;
    let mut candidates: Vec<PathBuf> = Vec::new();
    candidates.extend(build_id_path(&elf.build_id).map(|name| system_dir.join(name + ".debug")));
    if !link_name.is_empty() {
        candidates.push(dir.join(link_name));
        candidates.push(dir.join(".debug").join(link_name));
        candidates.push(system_dir.join(dir.strip_prefix("/").unwrap_or(dir)).join(link_name));
    }
    let found = candidates
        .into_iter()
        .filter_map(|candidate| ElfFile::from_pin(sys::pin_beneath(&root, candidate).ok()?))
        .find(|debug| {
            debug.elf.build_id == elf.build_id && debug.elf.section(".symtab").is_some()
        })?;
    Some(DebugFile {
        file: found,
        expected_checksum: link_checksum.filter(|_| elf.build_id.is_empty()),
    })
}
