//! Naming functions when a recording is read, from the reader's own files with the same build id.

use super::debug_link::{SYSTEM_DEBUG_DIR, build_id_path};
use super::elf_symbols::function_at_offset;
use super::{ElfFile, ElfSymbols};
use crate::binaries::{Cache, CacheKey};
use crate::error::{Error, Result, ResultExt};
use crate::format::Function;
use crate::format::records::BinaryDetails;
use crate::sys::clock;
use foldhash::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const MAX_SEARCHED_FILES: usize = 200_000;
const CACHE_BUDGET_BYTES: usize = 256 << 20;

/// The directories of `--debug-dir`, which hold binaries or debug files in any layout.
pub struct DebugDirs {
    dirs: Vec<PathBuf>,
    /// All their ELF files, by build id. It is made when one is first missing from the usual place.
    index: OnceLock<HashMap<Vec<u8>, Vec<PathBuf>>>,
    symbols: Cache<ElfSymbols>,
}

/// What the reader's files say about some offsets of a binary.
#[derive(Default)]
pub struct FoundFunctions {
    pub named: Vec<Function>,
    /// The offsets of functions without names. Only the binary of a perf.data has them here.
    pub unnamed: Vec<Range<u64>>,
}

impl DebugDirs {
    /// Creates it, and fails unless each of `dirs` is a directory. There may be none.
    pub fn new(dirs: Vec<PathBuf>) -> Result<Self> {
        if let Some(path) = dirs.iter().find(|path| !path.is_dir()) {
            return Err(Error::usage(format!("{} is not a folder", path.display())).with_remedy(
                "Give --debug-dir a folder that holds unstripped binaries or their debug files.",
            ));
        }
        Ok(Self { dirs, index: OnceLock::new(), symbols: Cache::new(CACHE_BUDGET_BYTES) })
    }

    /// Returns functions for those of a binary's `offsets` that it can name, or `None` if there is
    /// no file with the binary's build id.
    ///
    /// `local_path` is where the binary itself may be. With one, perf's cache and the system's
    /// debug files are tried too. Each function covers only its one offset, so that it cannot
    /// contradict a name in the recording.
    pub fn find_functions(
        &self,
        details: &BinaryDetails,
        local_path: Option<&Path>,
        mut offsets: Vec<u64>,
    ) -> Option<FoundFunctions> {
        let mut functions = None;
        let mut loads = details.loads.clone();
        let usual_paths = self.usual_paths(&details.build_id, local_path)?;
        // The index is built only if the loop gets that far.
        let indexed_paths =
            std::iter::once_with(|| self.indexed_paths(&details.build_id)).flatten();
        for path in usual_paths.iter().chain(indexed_paths) {
            let Some(ElfFile { elf, file }) =
                ElfFile::open(path).filter(|found| found.elf.build_id == details.build_id)
            else {
                continue;
            };
            // A debug file does not say where the binary has its code.
            if loads.is_empty() && elf.section(".text").is_some() {
                loads = elf.loads.clone();
            }
            let cached =
                self.symbols.get_or_load(CacheKey::new(&elf.build_id, file.stat(), 0), || {
                    ElfSymbols::load(&elf, &file)
                });
            let symbols = cached.get(clock::now());
            let functions: &mut FoundFunctions = functions.get_or_insert_default();
            offsets.retain(|&offset| {
                let found = function_at_offset(&loads, offset, |address| {
                    symbols.function_at(&elf, &file, address)
                });
                let Some(Function { name, .. }) = found else { return true };
                functions.named.push(Function { start: offset, size: 1, name });
                false
            });
            if local_path.is_some() {
                let range_at = |&offset| symbols.unwind_range_at(&elf, &file, &loads, offset);
                functions.unnamed.extend(offsets.iter().filter_map(range_at));
            }
            if offsets.is_empty() {
                break;
            }
        }
        functions
    }

    /// Returns the paths at which a file with this build id is usually kept, unless that is empty.
    fn usual_paths(&self, build_id: &[u8], local_path: Option<&Path>) -> Option<Vec<PathBuf>> {
        let name = build_id_path(build_id)?;
        let debug_name = format!("{name}.debug");
        let mut paths = Vec::new();
        if let Some(local_path) = local_path {
            let perf_cache = std::env::home_dir().unwrap_or_default().join(".debug").join(&name);
            paths.push(local_path.into());
            paths.extend(["elf", "vdso", "debug"].map(|file| perf_cache.join(file)));
            paths.push(Path::new(SYSTEM_DEBUG_DIR).join(&debug_name));
        }
        paths.extend(self.dirs.iter().map(|dir| dir.join(&debug_name)));
        Some(paths)
    }

    fn indexed_paths(&self, build_id: &[u8]) -> &[PathBuf] {
        self.index.get_or_init(|| self.build_index()).get(build_id).map_or(&[], Vec::as_slice)
    }

    fn build_index(&self) -> HashMap<Vec<u8>, Vec<PathBuf>> {
        let mut index: HashMap<Vec<u8>, Vec<PathBuf>> = HashMap::default();
        let mut unvisited = self.dirs.clone();
        let mut searched = 0;
        while let Some(dir) = unvisited.pop() {
            let Some(entries) =
                std::fs::read_dir(&dir).ok_or_debug(format_args!("cannot list {}", dir.display()))
            else {
                continue;
            };
            for entry in entries.flatten().take(MAX_SEARCHED_FILES - searched) {
                searched += 1;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    unvisited.push(entry.path());
                } else if let Some(found) = ElfFile::open(entry.path()) {
                    index.entry(found.elf.build_id).or_default().push(entry.path());
                }
            }
        }
        index
    }
}
