//! The files on this host that a perf.data proves to be those of its processes.
//!
//! Without a build id, a binary is the one that ran if it has the recorded device and inode, and
//! has not changed since before the recording. A perf map is a process's own if it was last written
//! while that process had the pid.

use super::header::PerfHeader;
use crate::binaries::OpenFile;
use crate::format::records::SymbolError;
use crate::host::PidDir;
use crate::model::{MonotonicNs, Pid, TimeSpan, UnixNs};
use crate::records::FileId;
use crate::symbols::{ElfFile, ElfSymbols, PerfMap, ResolvedSymbols};
use crate::sys::{self, FileStat, clock};
use foldhash::HashMap;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

const MAX_PROCESSES: usize = 1 << 20;

/// What the records say about the programs that one pid has run.
#[derive(Default)]
struct PidHistory {
    first_jit_mapping: Option<MonotonicNs>,
    /// Its last fork or exec.
    last_start: Option<MonotonicNs>,
    has_exited: bool,
}

/// The processes of a perf.data, as far as they matter for their perf maps.
#[derive(Default)]
pub struct JitProcesses(HashMap<Pid, PidHistory>);

impl JitProcesses {
    fn history(&mut self, pid: Pid) -> Option<&mut PidHistory> {
        (self.0.len() < MAX_PROCESSES || self.0.contains_key(&pid))
            .then(|| self.0.entry(pid).or_default())
    }

    /// Notes that a process has mapped anonymous code.
    pub fn on_jit_mapping(&mut self, pid: Pid, time: MonotonicNs) {
        if let Some(history) = self.history(pid) {
            history.first_jit_mapping = Some(history.first_jit_mapping.unwrap_or(time).min(time));
        }
    }

    /// Notes that a process was forked or has exec'd.
    pub fn on_start(&mut self, pid: Pid, time: MonotonicNs) {
        if let Some(history) = self.history(pid) {
            history.last_start = history.last_start.max(Some(time));
        }
    }

    /// Notes that a process has exited.
    pub fn on_exit(&mut self, pid: Pid) {
        if let Some(history) = self.history(pid) {
            history.has_exited = true;
        }
    }
}

/// When and by whom a perf.data was recorded.
#[derive(Clone, Copy)]
pub struct Recorded {
    /// A time on the wall clock that encloses all of its records.
    during: TimeSpan<UnixNs>,
    owner: Option<u32>,
}

impl Recorded {
    /// Works it out for records that cover `span`, from their clock or else from their `file`.
    ///
    /// A file that perf has written was created before the first record, and last written after the
    /// last. A copy is told by its shorter life.
    pub fn find(
        header: &PerfHeader,
        span: TimeSpan<MonotonicNs>,
        file: Option<&Metadata>,
    ) -> Option<Self> {
        let to_unix = |time: SystemTime| Some(UnixNs::from_timestamp(time.try_into().ok()?));
        let life_of_file = || {
            let from = to_unix(file?.created().ok()?)?;
            let to = to_unix(file?.modified().ok()?)?;
            (from < to && to.since(from) >= span.duration()).then_some(TimeSpan { from, to })
        };
        let during = header.wall_offset.map(|offset| span.to_unix(offset)).or_else(life_of_file)?;
        Some(Self { during, owner: file.map(MetadataExt::uid) })
    }
}

/// A perf map that is proven to be that of a process.
struct LocalMap {
    stat: FileStat,
    /// Whether it was written after the recording had ended.
    is_late: bool,
}

/// The binaries and perf maps on this host that are proven to be those of a perf.data.
#[derive(Default)]
pub struct LocalFiles {
    /// By path, with the build id that each may have.
    binaries: HashMap<Vec<u8>, (FileStat, Vec<u8>)>,
    perf_maps: HashMap<Pid, LocalMap>,
}

fn open_perf_map(pid: Pid) -> Option<OpenFile> {
    OpenFile::new(sys::pin_beneath(sys::pin("/tmp").ok()?, format!("perf-{pid}.map")).ok()?).ok()
}

impl LocalFiles {
    /// Adds the binary at `path`, if it is the `file` that was mapped. One that has a build id is
    /// left out unless `lacks_build_ids`, since perf has then listed it if it was sampled.
    pub fn add_binary(
        &mut self,
        path: &[u8],
        file: FileId,
        recorded: Recorded,
        lacks_build_ids: bool,
    ) {
        let Some(ElfFile { elf, file: here }) = ElfFile::open(OsStr::from_bytes(path)) else {
            return;
        };
        let stat = *here.stat();
        let id = FileId { major: stat.device_major, minor: stat.device_minor, inode: stat.inode };
        if id == file
            && stat.ctime <= recorded.during.from
            && (lacks_build_ids || elf.build_id.is_empty())
        {
            self.binaries.insert(path.into(), (stat, elf.build_id));
        }
    }

    /// Adds the perf maps of those `processes` that ran one program with JIT code.
    pub fn add_perf_maps(&mut self, processes: &JitProcesses, recorded: Recorded) {
        for (&pid, history) in &processes.0 {
            if history.first_jit_mapping.is_some()
                && history.last_start <= history.first_jit_mapping
                && let Some(map) = prove_perf_map(pid, history, recorded)
            {
                self.perf_maps.insert(pid, map);
            }
        }
    }

    /// Returns the build id of the proven binary at `path`, which is empty if it has none.
    pub fn build_id(&self, path: &[u8]) -> Option<&[u8]> {
        Some(&self.binaries.get(path)?.1)
    }

    /// Returns whether any binary is proven.
    pub fn has_binaries(&self) -> bool {
        !self.binaries.is_empty()
    }

    /// Returns which names come from this host without a build id, in words.
    pub fn notices(&self) -> impl Iterator<Item = &'static str> {
        let binaries = self.has_binaries().then_some(
            "binaries without a recorded build id are named from this host's files that have the \
             recorded inode and are older than the recording",
        );
        let perf_maps = (!self.perf_maps.is_empty()).then_some(
            "JIT code is named from this host's perf maps that were last written while the \
             sampled process had their pid",
        );
        binaries.into_iter().chain(perf_maps)
    }

    /// Returns the functions at the sorted `offsets` of the binary at `path`, if that is proven.
    pub fn symbolize_binary(&self, path: &[u8], offsets: &[u64]) -> Option<ResolvedSymbols> {
        let (stat, _) = self.binaries.get(path)?;
        let ElfFile { elf, file } = ElfFile::open(OsStr::from_bytes(path))?;
        let symbols = ElfSymbols::load(&elf, &file).resolve(&elf, &file, offsets);
        (file.stat() == stat && !file.has_changed_since_open()).then_some(symbols)
    }

    /// Returns the functions at `addresses` of the JIT code of `pid`, if its map is proven.
    ///
    /// A map has no times, so an address with lines of different names has none.
    pub fn symbolize_jit(&self, pid: Pid, addresses: &[u64]) -> Option<ResolvedSymbols> {
        let local = self.perf_maps.get(&pid)?;
        let mut symbols = ResolvedSymbols::empty(SymbolError::NO_FUNCTION);
        if addresses.is_empty() {
            return Some(symbols);
        }
        let file = open_perf_map(pid).filter(|file| file.stat().inode == local.stat.inode)?;
        let mut map = PerfMap::default();
        if let Err(error) = map.refresh(&file, MonotonicNs::MAX) {
            return Some(ResolvedSymbols::empty(error));
        }
        for &address in addresses {
            if let Some(function) = map.function_at(address, MonotonicNs::ZERO, &file) {
                symbols.add(function);
            }
        }
        if local.is_late && symbols.named_offsets > 0 {
            symbols.mark_late_names();
        }
        Some(symbols)
    }
}

fn prove_perf_map(pid: Pid, history: &PidHistory, recorded: Recorded) -> Option<LocalMap> {
    let stat = *open_perf_map(pid)?.stat();
    let TimeSpan { from, to } = recorded.during;
    // The process itself, if it still runs, and is not one that has been given its pid since.
    let running = PidDir::open(&Path::new("/proc").join(pid.to_string())).ok().and_then(|dir| {
        let started = dir.stat()?.started().to_unix(clock::boot_wall_offset());
        (!history.has_exited && started <= to).then_some((started, dir.namespace_ids()?))
    });
    let mut owners = vec![0, nix::unistd::geteuid().as_raw()];
    owners.extend(recorded.owner);
    let mut is_its_own = (from..=to).contains(&stat.mtime);
    if let Some((started, ids)) = running {
        owners.push(ids.fsuid);
        // In another pid namespace, it writes to a file with another name.
        is_its_own = ids.inner_pid == pid.0 && started <= stat.mtime;
    }
    (is_its_own && owners.contains(&stat.uid))
        .then_some(LocalMap { stat, is_late: stat.mtime > to })
}
