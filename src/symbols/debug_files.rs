//! Separate debug files: those beside a binary in its container, and those that a reader has afterwards.

use super::cache::{Cache, Contents};
use super::elf::{Elf, OpenFile};
use super::elf_names::{ElfNames, function_at_offset};
use crate::error::{Error, Result};
use crate::format::ReadAt;
use crate::format::entries::{BinaryDetails, Function};
use crate::{sys, text};
use foldhash::HashMap;
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Without build ids, a debug file is checked by reading all of it.
const LARGEST_CHECKSUMMED: u64 = 256 << 20;
const MOST_SEARCHED_FILES: usize = 200_000;

fn by_build_id(build_id: &[u8]) -> Option<String> {
    let (first, rest) = build_id.split_first()?;
    Some(format!(".build-id/{first:02x}/{}", text::hex(rest)))
}

fn open(pinned: impl AsFd) -> Option<(Elf, OpenFile)> {
    let file = OpenFile::new(pinned).ok()?;
    Some((Elf::parse(&file).ok()?, file))
}

pub fn inode_and_build_id(path: &Path) -> Option<(u64, Vec<u8>)> {
    sys::pin(path).ok().and_then(open).map(|(elf, file)| (file.status.inode, elf.build_id))
}

pub fn has_checksum(file: &dyn ReadAt, checksum: u32) -> bool {
    let mut hasher = crc32fast::Hasher::new();
    let mut part = vec![0; 1 << 16];
    file.size() <= LARGEST_CHECKSUMMED
        && (0..file.size()).step_by(part.len()).all(|offset| {
            file.read_at(&mut part, offset).map(|size| hasher.update(&part[..size])).is_ok()
        })
        && hasher.finalize() == checksum
}

/// The debug file of the binary at `path`, in the places that GDB tries, without leaving `root`.
/// If it has no build id to go by, the checksum that it must have comes with it.
pub fn find_beneath(
    root: impl AsFd,
    path: &[u8],
    elf: &Elf,
    file: &dyn ReadAt,
) -> Option<(Elf, OpenFile, Option<u32>)> {
    let link = elf
        .section(".gnu_debuglink")
        .and_then(|section| section.read(file, 4096).ok())
        .unwrap_or_default();
    let checksum = link
        .last_chunk()
        .map(|bytes| u32::from_le_bytes(*bytes))
        .filter(|_| elf.build_id.is_empty());
    let name =
        link.split(|&byte| byte == 0).next().filter(|name| !name.is_empty()).map(OsStr::from_bytes);
    let (folder, global) =
        (Path::new(OsStr::from_bytes(path)).parent()?, Path::new("/usr/lib/debug"));
    let folders = [
        folder.into(),
        folder.join(".debug"),
        global.join(folder.strip_prefix("/").unwrap_or(folder)),
    ];
    let linked = folders.into_iter().filter_map(|folder: PathBuf| Some(folder.join(name?)));
    let places = by_build_id(&elf.build_id)
        .map(|name| global.join(name + ".debug"))
        .into_iter()
        .chain(linked);
    places.filter_map(|place| open(sys::pin_beneath(&root, place).ok()?)).find_map(
        |(debug, file)| {
            (debug.build_id == elf.build_id && debug.section(".symtab").is_some())
                .then_some((debug, file, checksum))
        },
    )
}

/// `--debug-dir`: folders with binaries or debug files, in any layout.
pub struct DebugFolders {
    folders: Vec<PathBuf>,
    /// Made when a build id is first missing from the usual places.
    index: OnceLock<HashMap<Vec<u8>, Vec<PathBuf>>>,
    names: Cache<ElfNames>,
}

impl DebugFolders {
    pub fn new(folders: Vec<PathBuf>) -> Result<Self> {
        if let Some(folder) = folders.iter().find(|folder| !folder.is_dir()) {
            return Err(Error::usage(format!("{} is not a folder", folder.display())).remedy(
                "Give --debug-dir a folder that holds unstripped binaries or their debug files.",
            ));
        }
        Ok(Self { folders, index: OnceLock::new(), names: Cache::new(256 << 20) })
    }

    fn walk(&self) -> HashMap<Vec<u8>, Vec<PathBuf>> {
        let (mut index, mut waiting, mut seen) =
            (HashMap::<_, Vec<_>>::default(), self.folders.clone(), 0);
        while let Some(folder) = waiting.pop() {
            for entry in std::fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .take(MOST_SEARCHED_FILES - seen)
            {
                seen += 1;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    waiting.push(entry.path());
                } else if let Some((elf, _)) = sys::pin(entry.path()).ok().and_then(open) {
                    index.entry(elf.build_id).or_default().push(entry.path());
                }
            }
        }
        index
    }

    /// Names those of a binary's `offsets` that it can. `hint` is a file that may be the binary itself,
    /// and with one, perf's cache and the system's debug files are tried too.
    /// Each function covers only its one offset, so that it cannot contradict a name from the recording.
    pub fn functions(
        &self,
        details: &BinaryDetails,
        hint: Option<PathBuf>,
        mut offsets: Vec<u64>,
    ) -> Option<Vec<Function>> {
        let name = by_build_id(&details.build_id)?;
        let usual = self.folders.iter().map(|folder| folder.join(format!("{name}.debug")));
        let indexed = std::iter::once(())
            .flat_map(|()| self.index.get_or_init(|| self.walk()).get(&details.build_id));
        let system = hint.is_some().then(|| {
            let perf_cache = std::env::home_dir().unwrap_or_default().join(".debug").join(&name);
            ["elf", "vdso", "debug"]
                .map(|file| perf_cache.join(file))
                .into_iter()
                .chain([format!("/usr/lib/debug/{name}.debug").into()])
        });
        let mut places = hint
            .into_iter()
            .chain(system.into_iter().flatten())
            .chain(usual)
            .chain(indexed.flatten().cloned());
        let (mut functions, mut loads) = (None, details.loads.clone());
        while let Some(place) = (!offsets.is_empty()).then(|| places.next()).flatten() {
            let Some((elf, file)) = sys::pin(place)
                .ok()
                .and_then(open)
                .filter(|(elf, _)| elf.build_id == details.build_id)
            else {
                continue;
            };
            // A debug file does not say where the binary has its code.
            if loads.is_empty() && elf.section(".text").is_some() {
                loads = elf.loads.clone();
            }
            let names = self
                .names
                .get_or_load(Contents::new(&elf, &file.status, 0), || ElfNames::load(&elf, &file));
            let functions: &mut Vec<Function> = functions.get_or_insert_default();
            offsets.retain(|&offset| {
                let found = function_at_offset(&loads, offset, |address| {
                    names.get().function_at(&elf, &file, address)
                });
                found
                    .map(|function| functions.push(Function { start: offset, size: 1, ..function }))
                    .is_none()
            });
        }
        functions
    }
}
