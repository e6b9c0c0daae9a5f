//! Deciding which build id a mapping of a perf.data has, and answering requests for symbols.
//!
//! perf lists build ids by path, and reads them when it ends. For a container that has gone by
//! then, it takes those of the host's files at the same paths. So a listed id counts only where
//! nothing speaks against it.

use super::header::BuildIdTable;
use super::local_files::LocalFiles;
use crate::binaries::{Image, ImageKind, ImageRef, SymbolResult};
use crate::format::records::{BinaryKind, KERNEL_PATH, SymbolError};
use crate::model::Pid;
use crate::records::{FileId, RawMapping};
use crate::symbols::{
    ElfFile, KernelSymbols, ResolvedSymbols, SymbolRequest, SymbolResponse, SymbolSource,
};
use crate::track::Mapping;
use foldhash::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const MAX_PATHS: usize = 100_000;
/// The kernel's `PID_MAX_LIMIT`.
const MAX_PID: Pid = Pid(1 << 22);

/// What all records of a perf.data say about the files that were mapped.
#[derive(Default)]
pub struct MappedFiles {
    /// The one file that was mapped at each path, or `None` if there were several.
    by_path: HashMap<Vec<u8>, Option<FileId>>,
    /// The processes that had gone when perf ended.
    exited: HashSet<Pid>,
}

impl MappedFiles {
    /// Notes that `file` was mapped at `path`.
    pub fn on_mapping(&mut self, path: &[u8], file: FileId) {
        if let Some(only_file) = self.by_path.get_mut(path) {
            if *only_file != Some(file) {
                *only_file = None;
            }
        } else if self.by_path.len() < MAX_PATHS {
            self.by_path.insert(path.into(), Some(file));
        }
    }

    /// Returns the paths at which only one file was mapped, each with that file.
    pub fn unambiguous(&self) -> impl Iterator<Item = (&[u8], FileId)> {
        self.by_path.iter().filter_map(|(path, file)| Some((&path[..], (*file)?)))
    }

    /// Notes that a process has exited.
    pub fn on_exit(&mut self, pid: Pid) {
        if pid <= MAX_PID {
            self.exited.insert(pid);
        }
    }
}

/// The process that made a mapping.
#[derive(Clone, Copy)]
pub struct MappingOwner {
    pub pid: Pid,
    /// Whether it had another mount namespace than perf.
    pub is_in_container: bool,
}

/// All that the build id of a mapping depends on, unless its record carries one.
#[derive(PartialEq, Eq, Hash)]
struct FileKey {
    path: Vec<u8>,
    file: FileId,
    /// Whether it was mapped in a container by a process that had gone when perf read the ids.
    has_container_exited: bool,
}

/// The binaries of one perf.data.
pub struct ImportedBinaries {
    listed_ids: BuildIdTable,
    mapped_files: MappedFiles,
    /// Whether the perf.data is from the host that reads it.
    is_local: bool,
    local_files: LocalFiles,
    /// The processes that have mapped JIT code in a container, whose `/tmp` is not this one.
    jit_in_containers: HashSet<Pid>,
    resolved_ids: HashMap<FileKey, Vec<u8>>,
    /// What turns the file's kernel addresses into the running kernel's, if that is the same build.
    kernel_shift: Option<u64>,
    running_kernel: KernelSymbols,
}

impl ImportedBinaries {
    /// Creates it from what the first pass has found.
    pub fn new(
        listed_ids: BuildIdTable,
        mapped_files: MappedFiles,
        is_local: bool,
        local_files: LocalFiles,
    ) -> Self {
        Self {
            listed_ids,
            mapped_files,
            is_local,
            local_files,
            jit_in_containers: HashSet::default(),
            resolved_ids: HashMap::default(),
            kernel_shift: None,
            running_kernel: KernelSymbols::default(),
        }
    }

    /// Returns a mapping of a process. `record_id` is the build id that its record carries.
    pub fn user_mapping(
        &mut self,
        owner: MappingOwner,
        raw: RawMapping<'_>,
        record_id: Option<&[u8]>,
    ) -> Mapping<ImageRef> {
        let mapping = Image::user_mapping(owner.pid, raw);
        if mapping.image.binary_kind() == BinaryKind::JIT {
            if owner.is_in_container && owner.pid <= MAX_PID {
                self.jit_in_containers.insert(owner.pid);
            }
            return mapping;
        }
        let has_container_exited =
            owner.is_in_container && self.mapped_files.exited.contains(&owner.pid);
        let build_id = match record_id {
            Some(id) => id.to_vec(),
            None => self.build_id(FileKey {
                path: raw.path.into(),
                file: raw.file,
                has_container_exited,
            }),
        };
        let kind = ImageKind::Recorded { build_id: build_id.clone() };
        Mapping { image: Image::new(raw.path, kind, (raw.file, build_id)), ..mapping }
    }

    /// Returns the mapping of a kernel module. For the kernel's own code it returns `None`, and
    /// notes how far that is from the running kernel's.
    pub fn kernel_mapping(
        &mut self,
        raw: RawMapping<'_>,
        record_id: Option<&[u8]>,
    ) -> Option<Mapping<ImageRef>> {
        let Some(symbol) = raw.path.strip_prefix(KERNEL_PATH) else {
            return Some(Image::module_mapping(&module_name(raw.path), raw.start, raw.end));
        };
        // The path ends in the name of a symbol, and the offset is that symbol's address.
        let build_id = record_id.or_else(|| Some(self.listed_ids.get(KERNEL_PATH)?.first()?))?;
        if !build_id.is_empty() && build_id == KernelSymbols::build_id() && raw.offset != 0 {
            self.kernel_shift =
                KernelSymbols::address_of(symbol).map(|address| address.wrapping_sub(raw.offset));
        }
        None
    }

    /// Answers a request. A file with a build id gets only that, by which a reader looks for its
    /// names.
    pub fn symbolize(&mut self, request: SymbolRequest) -> SymbolResponse {
        let SymbolRequest { target, source, mut offsets, .. } = request;
        offsets.sort_unstable();
        let symbols = match source {
            SymbolSource::Jit(code) if !self.jit_in_containers.contains(&code.pid()) => self
                .local_files
                .symbolize_jit(code.pid(), &offsets)
                .unwrap_or_else(|| ResolvedSymbols::empty(SymbolError::NO_PERF_MAP)),
            SymbolSource::Jit(_) | SymbolSource::Jitdump(_) => {
                ResolvedSymbols::empty(SymbolError::NO_PERF_MAP)
            }
            SymbolSource::Image { image, .. } => match &image.kind {
                ImageKind::Recorded { build_id } => {
                    let local = build_id
                        .is_empty()
                        .then(|| self.local_files.symbolize_binary(&image.path, &offsets));
                    local.flatten().unwrap_or_else(|| {
                        ResolvedSymbols::of_binary(build_id, &[], SymbolError::NO_BINARY)
                    })
                }
                ImageKind::Kernel => {
                    self.symbolize_kernel(&offsets).unwrap_or_else(ResolvedSymbols::empty)
                }
                &ImageKind::Generated { start, size } => {
                    ResolvedSymbols::of_generated(&image.path, start, size, &offsets)
                }
                _ => ResolvedSymbols::empty(SymbolError::NO_BINARY),
            },
        };
        SymbolResponse { target, symbols }
    }

    /// Returns the functions at `offsets` from the running kernel, if that is the same build.
    fn symbolize_kernel(&mut self, offsets: &[u64]) -> SymbolResult<ResolvedSymbols> {
        let shift = self.kernel_shift.ok_or(SymbolError::NO_BINARY)?;
        let text = self.running_kernel.text_range()?;
        // Offsets are inverted addresses, so they move the other way.
        let mut running_offsets: Vec<u64> =
            offsets.iter().map(|offset| offset.wrapping_sub(shift)).collect();
        running_offsets.retain(|offset| text.contains(&!offset));
        running_offsets.sort_unstable();
        Ok(self.running_kernel.symbolize_core(&running_offsets)?.shifted_down(shift))
    }

    /// Returns the build id of a mapped file, which is empty if it is unknown.
    fn build_id(&mut self, key: FileKey) -> Vec<u8> {
        if let Some(id) = self.resolved_ids.get(&key) {
            return id.clone();
        }
        let id = self.resolve_build_id(&key).unwrap_or_default();
        if self.resolved_ids.len() < MAX_PATHS {
            self.resolved_ids.insert(key, id.clone());
        }
        id
    }

    fn resolve_build_id(&self, key: &FileKey) -> Option<Vec<u8>> {
        if let Some(id) = self.local_files.build_id(&key.path) {
            return Some(id.into());
        }
        let listed = self.listed_ids.get(&key.path)?;
        let file_here = ElfFile::open(OsStr::from_bytes(&key.path))
            .filter(|here| listed.contains(&here.elf.build_id));
        if let Some(here) = file_here {
            if here.file.stat().inode == key.file.inode {
                return Some(here.elf.build_id);
            }
            // perf has listed this host's file, and another one was mapped.
            if self.is_local && key.file.inode != 0 {
                return None;
            }
        }
        let is_only_file = self.mapped_files.by_path.get(&key.path) == Some(&Some(key.file));
        match &listed[..] {
            [only_id] if is_only_file && !key.has_container_exited => Some(only_id.clone()),
            _ => None,
        }
    }
}

/// Returns `[name]` for the path of a `name.ko`, and else the path's last component.
fn module_name(path: &[u8]) -> Vec<u8> {
    let file_name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    match memchr::memmem::find(file_name, b".ko") {
        Some(end) => [b"[", &file_name[..end], b"]"].concat(),
        None => file_name.into(),
    }
}
