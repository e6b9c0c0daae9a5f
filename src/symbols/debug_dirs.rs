//! Finding names and lines when a recording is read, in files with the same build id.

use super::debug_link::{SYSTEM_DEBUG_DIR, build_id_path};
#[cfg(feature = "debuginfod")]
use super::debuginfod::Debuginfod;
use super::elf_symbols::function_at_offset;
use super::lines::{DwarfLimits, LineTables, StopCheck, has_lines};
use super::{ElfFile, ElfSymbols};
use crate::binaries::{Cache, CacheKey, HeapSize};
use crate::error::{Error, Result, ResultExt};
use crate::format::records::{BinaryDetails, LineError};
use crate::format::{Function, OffsetSource};
use crate::sys::{self, clock};
use crate::util::{lock, text};
use foldhash::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

const MAX_SEARCHED_FILES: usize = 200_000;
const CACHE_BUDGET_BYTES: usize = 256 << 20;

/// Beyond this much memory, the line tables of the binaries that were read before are dropped.
const LINE_TABLES_BUDGET_BYTES: usize = 512 << 20;

/// What a command shows of the code that was sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DebugNeeds {
    Names,
    /// Names, source lines and inlined functions.
    Lines,
}

/// The directories of `--debug-dir`, which hold binaries or debug files in any layout, and the
/// debuginfod servers that are asked for what they lack.
pub struct DebugDirs {
    dirs: Vec<PathBuf>,
    /// All their ELF files, by build id. It is made when one is first missing from the usual place.
    index: OnceLock<HashMap<Vec<u8>, Vec<PathBuf>>>,
    symbols: Cache<ElfSymbols>,
    line_tables: Mutex<HashMap<CacheKey, LineTables>>,
    /// The build ids whose faulty debug information the user has been told of.
    faulty_files: Mutex<HashSet<Vec<u8>>>,
    #[cfg(feature = "debuginfod")]
    debuginfod: OnceLock<Debuginfod>,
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
        Ok(Self {
            dirs,
            index: OnceLock::new(),
            symbols: Cache::new(CACHE_BUDGET_BYTES),
            line_tables: Mutex::default(),
            faulty_files: Mutex::default(),
            #[cfg(feature = "debuginfod")]
            debuginfod: OnceLock::new(),
        })
    }

    /// Has it ask the servers of `DEBUGINFOD_URLS` too, and returns whether there are any.
    pub fn enable_downloads(&self) -> bool {
        #[cfg(feature = "debuginfod")]
        if let Some(client) = Debuginfod::from_environment() {
            self.debuginfod.get_or_init(|| client);
            return true;
        }
        false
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
        for ElfFile { elf, file } in self.files_of(&details.build_id, local_path) {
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

    /// Returns the source frames at a binary's `offsets`, from the first file that has any.
    ///
    /// `local_path` is as for [`Self::find_functions`].
    pub fn find_lines(
        &self,
        details: &BinaryDetails,
        local_path: Option<&Path>,
        offsets: &[u64],
    ) -> Vec<OffsetSource> {
        let mut loads = details.loads.clone();
        for ElfFile { elf, file } in self.files_of(&details.build_id, local_path) {
            if loads.is_empty() && elf.section(".text").is_some() {
                loads = elf.loads.clone();
            }
            if !has_lines(&elf) {
                continue;
            }
            let mut all_tables = lock(&self.line_tables);
            let key = CacheKey::new(&elf.build_id, file.stat(), 0);
            let others = all_tables.iter().filter(|(other, _)| **other != key);
            if others.map(|(_, tables)| tables.heap_size()).sum::<usize>()
                > LINE_TABLES_BUDGET_BYTES
            {
                all_tables.retain(|other, _| *other == key);
            }
            let tables =
                all_tables.entry(key).or_insert_with(|| LineTables::new(DwarfLimits::READING));
            let found = tables.find(&elf, Arc::new(file), &loads, offsets, reading_limits());
            if found.error != LineError::NONE
                && lock(&self.faulty_files).insert(elf.build_id.clone())
            {
                let fault =
                    if found.error == LineError::MALFORMED { "malformed" } else { "too large" };
                log::warn!(
                    "some source lines are missing, because the debug file {} is {fault}",
                    text::hex(&elf.build_id)
                );
            }
            if !found.sources.is_empty() {
                return found.sources;
            }
        }
        Vec::new()
    }

    /// Returns the files with a build id, the nearest first. The index is built, and a server is
    /// asked, only if the caller gets that far.
    fn files_of(
        &self,
        build_id: &[u8],
        local_path: Option<&Path>,
    ) -> impl Iterator<Item = ElfFile> {
        let usual_paths = self.usual_paths(build_id, local_path);
        let paths = usual_paths.into_iter().flat_map(|usual_paths| {
            let indexed_paths = std::iter::once_with(|| self.indexed_paths(build_id).to_vec());
            let downloaded_path = std::iter::once_with(|| self.download(build_id));
            usual_paths.into_iter().chain(indexed_paths.flatten()).chain(downloaded_path.flatten())
        });
        paths.filter_map(ElfFile::open).filter(move |found| found.elf.build_id == build_id)
    }

    #[cfg(feature = "debuginfod")]
    fn download(&self, build_id: &[u8]) -> Option<PathBuf> {
        self.debuginfod.get()?.fetch(build_id)
    }

    #[cfg(not(feature = "debuginfod"))]
    fn download(&self, _build_id: &[u8]) -> Option<PathBuf> {
        None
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

/// Returns the check that keeps a forged debug file from taking all memory, or time without end.
fn reading_limits() -> StopCheck {
    const MAX_GROWTH_BYTES: usize = 6 << 30;
    const MAX_CPU_TIME: Duration = Duration::from_secs(300);
    const MEASURE_INTERVAL: Duration = Duration::from_millis(20);
    let max_bytes = sys::resident_bytes() + MAX_GROWTH_BYTES;
    let max_cpu_time = clock::thread_cpu_time() + MAX_CPU_TIME;
    let mut measured_at = clock::now();
    Box::new(move || {
        let now = clock::now();
        if now < measured_at + MEASURE_INTERVAL {
            return Ok(());
        }
        measured_at = now;
        if sys::resident_bytes() > max_bytes || clock::thread_cpu_time() > max_cpu_time {
            return Err(LineError::TOO_LARGE);
        }
        Ok(())
    })
}
