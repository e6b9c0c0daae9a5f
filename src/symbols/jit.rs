//! Naming the JIT code of one program, from a perf map that may come or grow after the samples.
//!
//! A perf map has no times and no author. A line names an address only if nothing speaks against
//! it:
//!
//! - It was not written by an earlier process, or before the exec that started this program.
//! - It was not written after the exec that ended this program.
//! - No rival has code at that address. See [`PerfMapLocation`].
//! - It has not replaced another line since the sample. See [`PerfMap`].
//!
//! A file that was written in one piece after the sample, as the JVM's is, may name code that has
//! replaced the sampled code unseen. Those names are given, and marked as late.

use super::inherited_jit::InheritedLines;
use super::perf_map::{PerfMap, Refresh};
use super::{ResolvedSymbols, SegmentBinary};
use crate::binaries::{BinaryRegistry, OpenFile, PerfMapLocation, SymbolResult};
use crate::format::records::SymbolError;
use crate::model::{MonotonicNs, Pid, UnixNs};
use crate::sys::{FileStat, clock};
use crate::util::{ReadAt, lock};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

const MAX_UNRESOLVED_ADDRESSES: usize = 1 << 16;
/// How long after a sample the first peek may come, and still show that the map has only grown
/// since.
const MAX_PEEK_DELAY: Duration = Duration::from_millis(50);
/// How long after a sample a runtime that appends has written the line for it.
const MAX_APPEND_DELAY: Duration = Duration::from_secs(3);

/// An address that has had no line so far.
#[derive(Clone, Copy, Debug)]
struct Unresolved {
    address: u64,
    /// No sample at it is older than this.
    since: MonotonicNs,
}

/// What earlier requests about one program have left.
#[derive(Debug, Default)]
struct PerfMapState {
    map: PerfMap,
    /// The file as it was at the last refresh.
    file_stat: Option<FileStat>,
    /// Whether the file was found empty after a peek had seen lines.
    was_emptied: bool,
    /// Set once the map has turned out to be unusable, after which it is not read again. One that
    /// was too large is tried again for the next binary, as other maps may have gone.
    error: Option<SymbolError>,
    /// The JVM writes its map only at the end, so these are tried again.
    unresolved: Vec<Unresolved>,
    /// The binary that they were requested for.
    unresolved_in: SegmentBinary,
    /// No line that has been read is newer than this.
    written_by: MonotonicNs,
    /// The functions that were returned lately, oldest first.
    recent: VecDeque<RecentFunction>,
    inherited: InheritedLines,
}

/// A function whose name may have to be withdrawn, since an exec becomes known only after a delay.
#[derive(Debug)]
struct RecentFunction {
    addresses: Range<u64>,
    /// Its line is no newer than this.
    written_by: MonotonicNs,
}

/// What one refresh has shown about when the lines that it has read were written.
#[derive(Clone, Copy)]
struct NewLines {
    /// None of them is newer than this.
    written_by: MonotonicNs,
    /// From this time on the file is known to have only grown. `None` if it was written anew.
    grown_since: Option<MonotonicNs>,
}

impl NewLines {
    /// Returns whether such a line may describe later code than a sample at the time `since`.
    fn are_late_for(self, since: MonotonicNs) -> bool {
        match self.grown_since {
            Some(start) if start <= since + MAX_PEEK_DELAY => {
                self.written_by > since + MAX_APPEND_DELAY
            }
            _ => self.written_by > since,
        }
    }
}

/// What a program can have from the processes that it was forked from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inheritance {
    /// Nothing, since it has exec'd.
    None,
    /// Code that their perf maps name. Unless a record has shown the fork, /proc must tell of it.
    Named { is_fork_recorded: bool },
    /// Code that nothing names, since their maps also have lines of earlier programs.
    Unnamed,
}

/// The JIT code of one process, from its fork or exec to its next exec or its exit.
#[derive(Debug)]
pub struct JitCode {
    pid: Pid,
    /// The exec that started it, if an earlier program of the process may have written the map.
    not_before: Option<MonotonicNs>,
    inheritance: Inheritance,
    /// Whether it has been sampled in a mapping of an ancestor's, which it may have replaced since.
    has_run_inherited_code: AtomicBool,
    /// The exec that has ended it.
    not_after: OnceLock<MonotonicNs>,
    location: OnceLock<Arc<PerfMapLocation>>,
    state: Mutex<PerfMapState>,
}

impl JitCode {
    /// Creates it. Without a `location`, as for code that was inherited, the map is found by `pid`.
    ///
    /// Lines from before `not_before` are those of an earlier program of the process.
    pub fn new(
        pid: Pid,
        location: Option<Arc<PerfMapLocation>>,
        not_before: Option<MonotonicNs>,
        inheritance: Inheritance,
    ) -> Self {
        let mut state = PerfMapState::default();
        if inheritance == Inheritance::Unnamed {
            state.inherited = InheritedLines::unknown();
        }
        let location = location.map_or_else(OnceLock::new, OnceLock::from);
        Self {
            pid,
            not_before,
            inheritance,
            has_run_inherited_code: AtomicBool::new(false),
            not_after: OnceLock::new(),
            location,
            state: Mutex::new(state),
        }
    }

    /// Returns its process.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Notes a sample in a mapping that it has inherited.
    pub fn on_inherited_sample(&self) {
        self.has_run_inherited_code.store(true, Relaxed);
    }

    /// Notes that its process has exec'd at `time`, so that later lines are another program's.
    pub fn on_exec(&self, time: MonotonicNs) {
        self.not_after.get_or_init(|| time);
    }

    /// Refreshes the map, and returns the functions at `addresses` and at earlier unresolved ones.
    ///
    /// No sample at `addresses` is older than `since`.
    pub(super) fn symbolize(
        &self,
        registry: &BinaryRegistry,
        target: SegmentBinary,
        addresses: &[u64],
        since: MonotonicNs,
    ) -> ResolvedSymbols {
        let state = &mut *lock(&self.state);
        let has_inherited = |location: &PerfMapLocation| match self.inheritance {
            Inheritance::None => false,
            Inheritance::Named { is_fork_recorded } => {
                is_fork_recorded || location.fork().is_some()
            }
            Inheritance::Unnamed => true,
        };
        let may_have_inherited = self.location.get().is_none_or(|it| has_inherited(it));
        let mut sampled = Vec::new();
        if may_have_inherited && self.inheritance != Inheritance::None {
            sampled.extend(state.unresolved.iter().filter(|_| state.unresolved_in == target));
            sampled.extend(addresses.iter().map(|&address| Unresolved { address, since }));
        }
        let mut symbols = self.symbolize_own(state, registry, target, addresses, since);
        if let Some(location) = self.location.get().filter(|it| has_inherited(it)) {
            if self.has_run_inherited_code.load(Relaxed) {
                state.inherited.distrust_own_mappings();
            }
            state.add_inherited(location, addresses, sampled, &mut symbols);
        }
        symbols
    }

    /// Returns whether the program has a perf map of its own.
    pub(super) fn has_map(&self, registry: &BinaryRegistry) -> bool {
        self.find_location(registry).is_some_and(|location| self.open_map(location).is_ok())
    }

    /// Does what [`Self::symbolize`] does, by the program's own map alone.
    fn symbolize_own(
        &self,
        state: &mut PerfMapState,
        registry: &BinaryRegistry,
        target: SegmentBinary,
        addresses: &[u64],
        since: MonotonicNs,
    ) -> ResolvedSymbols {
        let earlier_count = state.add_unresolved(target, addresses, since);
        if let Some(error) = state.error {
            return ResolvedSymbols::empty(error);
        }
        let exec_time = self.not_after.get().copied();
        // An earlier reading may have taken the next program's lines for this one's.
        let overrun = exec_time.filter(|&time| state.written_by >= time);
        // The writer had seen no exec by the time of this request's samples.
        if overrun.is_none() && !addresses.is_empty() {
            while state.recent.pop_front_if(|function| function.written_by < since).is_some() {}
        }
        let Some(location) = self.find_location(registry) else {
            return ResolvedSymbols::empty(SymbolError::NO_PERF_MAP);
        };
        let file = match self.open_map(location) {
            Ok(file) => file,
            Err(error) => return ResolvedSymbols::empty(error),
        };
        let refreshed = self.refresh(state, location, &file);
        if let Some(time) = overrun {
            return state.withdraw_since(time);
        }
        match refreshed {
            // Addresses that have been tried on these very lines need not be tried again.
            Ok(None) => state.resolve(&file, location, earlier_count, None),
            Ok(new_lines) => state.resolve(&file, location, 0, new_lines),
            Err(error) => {
                // A file that is cut while it is read is being rewritten, and may be fine next
                // time.
                if error == SymbolError::TOO_LARGE || !file.has_changed_since_open() {
                    state.error = Some(error);
                    state.map = PerfMap::default();
                }
                state.file_stat = None;
                ResolvedSymbols::empty(error).with_code_changed(true)
            }
        }
    }

    /// Returns where its process writes its perf map.
    pub(super) fn find_location(&self, registry: &BinaryRegistry) -> Option<&PerfMapLocation> {
        if self.location.get().is_none()
            && let Some(location) = registry.perf_map_of(self.pid)
        {
            self.location.get_or_init(|| location);
        }
        self.location.get().map(Arc::as_ref)
    }

    fn open_map(&self, location: &PerfMapLocation) -> SymbolResult<OpenFile> {
        let file = OpenFile::new(location.find_map().ok_or(SymbolError::NO_PERF_MAP)?)?;
        if file.stat().mtime < earliest_mtime(location, self.not_before) {
            return Err(SymbolError::NO_PERF_MAP);
        }
        Ok(file)
    }

    /// Reads what is new in `file`. Returns `None` if nothing is.
    fn refresh(
        &self,
        state: &mut PerfMapState,
        location: &PerfMapLocation,
        file: &OpenFile,
    ) -> SymbolResult<Option<NewLines>> {
        let stat = file.stat();
        let written_by = clock::latest_time_of_file_stamp(stat.mtime);
        // The first reading waits for lines, since only they can be compared with the peeks.
        let is_still_empty = state.file_stat.is_none() && file.size() == 0;
        if is_still_empty || state.file_stat == Some(*stat) {
            state.was_emptied |= is_still_empty && !location.peeks().is_empty();
            return Ok(None);
        }
        if self.not_after.get().is_some_and(|&end| written_by >= end) {
            state.map.ignore_further_names();
        } else {
            state.written_by = written_by;
        }
        let mut grown_since = None;
        if state.file_stat.is_none() {
            grown_since = apply_peeks(&mut state.map, location, self.not_before, file, written_by);
            grown_since = grown_since.filter(|_| !state.was_emptied);
        }
        location.peek_once(earliest_mtime(location, self.not_before));
        let had_lines = state.file_stat.is_some();
        state.file_stat = Some(*stat);
        if state.map.refresh(file, written_by)? == Refresh::Appended && had_lines {
            grown_since = Some(MonotonicNs::ZERO);
        }
        Ok(Some(NewLines { written_by, grown_since }))
    }
}

/// Returns the time before which a file cannot have been written by a program that has started at
/// `not_before`, or with its process.
fn earliest_mtime(location: &PerfMapLocation, not_before: Option<MonotonicNs>) -> UnixNs {
    match not_before {
        Some(exec_time) => exec_time.to_unix(clock::wall_offset()),
        None => location.earliest_mtime(),
    }
}

/// Prepares the first reading by the peeks, and returns since when the file has only grown.
///
/// What was written before `not_before` is another program's.
pub(super) fn apply_peeks(
    map: &mut PerfMap,
    location: &PerfMapLocation,
    not_before: Option<MonotonicNs>,
    file: &OpenFile,
    written_by: MonotonicNs,
) -> Option<MonotonicNs> {
    let earliest_mtime = earliest_mtime(location, not_before);
    let peeks = location.peeks();
    let (predecessors, own) =
        peeks.split_at(peeks.partition_point(|peek| peek.mtime < earliest_mtime));
    if let Some(last) = predecessors.last().filter(|last| last.tail.is_intact_in(file)) {
        // Only a peek from after the exec has all of its predecessor's lines.
        let is_after_exec = not_before.is_none_or(|exec_time| last.confirmed >= exec_time);
        let boundary = if is_after_exec { Some(last) } else { own.first() };
        map.ignore_names_before(boundary.map_or(file.size(), |peek| peek.tail.end));
    }
    let first = own.first()?;
    if !first.tail.is_intact_in(file) {
        map.assume_all_replaced_by(written_by);
        return None;
    }
    Some(first.time.min(clock::latest_time_of_file_stamp(first.mtime)))
}

impl PerfMapState {
    /// Adds `addresses` to the unresolved ones, and returns how many of those there were before.
    fn add_unresolved(
        &mut self,
        target: SegmentBinary,
        addresses: &[u64],
        since: MonotonicNs,
    ) -> usize {
        if self.unresolved_in != target {
            self.error = self.error.filter(|&error| error != SymbolError::TOO_LARGE);
            self.unresolved_in = target;
            self.unresolved = Vec::new();
            self.recent = VecDeque::new();
            self.inherited.begin_binary();
        }
        // New addresses come before those that have had no line so far.
        let excess =
            (self.unresolved.len() + addresses.len()).saturating_sub(MAX_UNRESOLVED_ADDRESSES);
        self.unresolved.drain(..excess.min(self.unresolved.len()));
        let earlier_count = self.unresolved.len();
        let added = addresses.iter().take(MAX_UNRESOLVED_ADDRESSES - earlier_count);
        self.unresolved.extend(added.map(|&address| Unresolved { address, since }));
        earlier_count
    }

    /// Corrects the `symbols` that the process's own map has given for the sorted `addresses`, by
    /// the code that the process has inherited. `sampled` also has the earlier unresolved ones.
    fn add_inherited(
        &mut self,
        location: &PerfMapLocation,
        addresses: &[u64],
        mut sampled: Vec<Unresolved>,
        symbols: &mut ResolvedSymbols,
    ) {
        let is_own_map_known =
            [SymbolError::NO_FUNCTION, SymbolError::NO_PERF_MAP].contains(&symbols.details.error);
        let own_functions = symbols.functions.clone();
        self.inherited.withdraw_replaced(location, is_own_map_known.then_some(&self.map), symbols);
        if !is_own_map_known || (addresses.is_empty() && own_functions.is_empty()) {
            return;
        }
        let mut inherited = self.inherited.open(location);
        if let Some(stat) = self.file_stat {
            sampled.sort_unstable_by_key(|sample| sample.address);
            let written_at = clock::latest_time_of_file_stamp(stat.mtime);
            for own in own_functions.iter().filter(|function| !function.name.is_empty()) {
                let first = sampled.partition_point(|sample| sample.address < own.start);
                let inside = sampled[first..].iter().take_while(|it| own.contains(it.address));
                if let Some(&Unresolved { address, since }) = inside.min_by_key(|it| it.since)
                    && inherited.may_precede(address, own, since, written_at)
                {
                    symbols.has_code_changed = true;
                    symbols.withdraw(own.start..own.start + own.size);
                }
            }
        }
        self.unresolved.retain(|&Unresolved { address, .. }| {
            addresses.binary_search(&address).is_err()
                || !inherited.name(address, &self.map, symbols)
        });
    }

    /// Returns the withdrawal of the names whose lines may have been written at or after `time`.
    fn withdraw_since(&mut self, time: MonotonicNs) -> ResolvedSymbols {
        let mut symbols = ResolvedSymbols::empty(SymbolError::CHANGED);
        for function in self.recent.drain(..).filter(|function| function.written_by >= time) {
            symbols.withdraw(function.addresses);
        }
        for range in self.map.take_invalidated() {
            symbols.withdraw(range);
        }
        symbols
    }

    /// Looks up the unresolved addresses from the index `first` on.
    fn resolve(
        &mut self,
        file: &OpenFile,
        location: &PerfMapLocation,
        first: usize,
        new_lines: Option<NewLines>,
    ) -> ResolvedSymbols {
        let mut symbols = ResolvedSymbols::empty(SymbolError::NO_FUNCTION);
        for unresolved in self.unresolved.split_off(first) {
            let Unresolved { address, since } = unresolved;
            let Some(function) = self.map.function_at(address, since, file) else {
                self.unresolved.push(unresolved);
                continue;
            };
            if location.is_ambiguous(address, file.stat()) {
                symbols.withdraw(address..address + 1);
                continue;
            }
            let has_name = !function.name.is_empty();
            if has_name && new_lines.is_some_and(|lines| lines.are_late_for(since)) {
                symbols.mark_late_names();
            }
            symbols.has_code_changed |= !has_name;
            let addresses = function.start..function.start + function.size;
            self.recent.push_back(RecentFunction { addresses, written_by: self.written_by });
            symbols.add(function);
        }
        for range in self.map.take_invalidated() {
            symbols.has_code_changed = true;
            symbols.withdraw(range);
        }
        symbols
    }
}
