//! Naming the JIT code of one process, from a perf map that may come or grow after the samples.

use super::perf_map::{PerfMap, Refresh};
use super::{ResolvedSymbols, SegmentBinary};
use crate::binaries::{BinaryRegistry, OpenFile, PerfMapLocation, SymbolResult};
use crate::format::records::SymbolError;
use crate::model::Pid;
use crate::sys::FileStat;
use crate::util::lock;
use std::sync::{Arc, Mutex, OnceLock};

const MAX_UNRESOLVED_ADDRESSES: usize = 1 << 16;

/// What earlier requests about one process have left.
#[derive(Debug, Default)]
struct PerfMapState {
    map: PerfMap,
    /// The file as it was at the last refresh.
    file_stat: Option<FileStat>,
    /// Set once the map has turned out to be unusable, after which it is not read again.
    error: Option<SymbolError>,
    /// Addresses that have had no entry so far. The JVM writes its map only at the end.
    unresolved: Vec<u64>,
    /// The binary that they were requested for.
    unresolved_in: SegmentBinary,
}

/// The JIT code of one process.
#[derive(Debug)]
pub struct JitCode {
    pid: Pid,
    location: OnceLock<Arc<PerfMapLocation>>,
    state: Mutex<PerfMapState>,
}

impl JitCode {
    /// Creates it. Without a `location`, as for code that was inherited, the map is found by `pid`.
    pub fn new(pid: Pid, location: Option<Arc<PerfMapLocation>>) -> Self {
        Self {
            pid,
            location: location.map_or_else(OnceLock::new, OnceLock::from),
            state: Mutex::default(),
        }
    }

    /// Returns its process.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Refreshes the map, and returns the functions at `addresses` and at earlier unresolved ones.
    pub(super) fn symbolize(
        &self,
        registry: &BinaryRegistry,
        target: SegmentBinary,
        addresses: &[u64],
    ) -> ResolvedSymbols {
        let mut state = lock(&self.state);
        let earlier_count = state.add_unresolved(target, addresses);
        let file = match state.error {
            Some(error) => Err(error),
            None => self.open_map(registry),
        };
        match file {
            Ok(file) => state.resolve(&file, earlier_count),
            Err(error) => ResolvedSymbols::empty(error),
        }
    }

    fn open_map(&self, registry: &BinaryRegistry) -> SymbolResult<OpenFile> {
        if self.location.get().is_none()
            && let Some(location) = registry.perf_map_of(self.pid)
        {
            self.location.get_or_init(|| location);
        }
        let pinned = self.location.get().and_then(|location| location.find_map());
        OpenFile::new(pinned.ok_or(SymbolError::NO_PERF_MAP)?)
    }
}

impl PerfMapState {
    /// Adds `addresses` to the unresolved ones, and returns how many of those there were before.
    fn add_unresolved(&mut self, target: SegmentBinary, addresses: &[u64]) -> usize {
        if self.unresolved_in != target {
            self.unresolved_in = target;
            self.unresolved = Vec::new();
        }
        let earlier_count = self.unresolved.len();
        self.unresolved.extend(addresses.iter().take(MAX_UNRESOLVED_ADDRESSES - earlier_count));
        earlier_count
    }

    /// Looks up the unresolved addresses, of which the first `earlier_count` have been tried
    /// before.
    fn resolve(&mut self, file: &OpenFile, earlier_count: usize) -> ResolvedSymbols {
        let has_file_changed = self.file_stat != Some(*file.stat());
        self.file_stat = Some(*file.stat());
        let refresh = match self.map.refresh(file) {
            Ok(refresh) => refresh,
            Err(error) => {
                // A file that is cut while it is read is being rewritten, and may be fine next
                // time.
                if error == SymbolError::TOO_LARGE || file.is_unchanged_since(file.stat()) {
                    self.error = Some(error);
                    self.map = PerfMap::default();
                }
                return ResolvedSymbols::empty(error).with_code_changed(true);
            }
        };
        let mut symbols = ResolvedSymbols::empty(SymbolError::NO_FUNCTION);
        let first_to_try = if has_file_changed { 0 } else { earlier_count };
        for (index, address) in (first_to_try..).zip(self.unresolved.split_off(first_to_try)) {
            let Some(function) = self.map.function_at(address, file) else {
                self.unresolved.push(address);
                continue;
            };
            // A runtime that appends is a moment behind at most. One that writes a whole map at
            // once can be minutes behind.
            if index < earlier_count && refresh == Refresh::FromStart {
                symbols.mark_late_names();
            }
            symbols.add(function);
        }
        for range in self.map.take_invalidated() {
            symbols.withdraw(range);
        }
        let has_code_changed = symbols.functions.iter().any(|function| function.name.is_empty());
        symbols.with_code_changed(has_code_changed)
    }
}
