//! Naming the JIT code of one program by its [`Jitdump`].
//!
//! An address has a name if one function was there from its first sample to its last. So that this
//! mostly holds, the writer has the file read before it writes newer samples, and starts another
//! binary at the time at which sampled code was replaced.
//!
//! V8 keeps up to 2 MiB of records in a buffer. Samples that are newer than the file's last record
//! therefore wait for more. If none comes, they get the last known name, which is marked as late.

use super::jitdump::{CodeChange, DumpClock, DumpedCode, Jitdump};
use super::{JitCode, ResolvedSymbols, SegmentBinary};
use crate::binaries::{BinaryRegistry, ImageRef, OpenFile, PerfMapLocation, SymbolResult};
use crate::format::Function;
use crate::format::records::SymbolError;
use crate::model::{MonotonicNs, TimeSpan};
use crate::sys::clock;
use crate::util::lock;
use foldhash::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long a sample waits for records that may be in the runtime's buffer.
const MAX_BUFFER_WAIT: Duration = Duration::from_secs(10);
/// /proc rounds the start of a process down by up to this.
const START_TIME_ERROR: Duration = Duration::from_millis(10);
const MAX_PENDING_CHANGES: usize = 1 << 16;

/// The samples of one binary at one address.
#[derive(Clone, Copy, Debug)]
pub struct AddressSamples {
    pub address: u64,
    /// The times of the first and the last.
    pub span: TimeSpan<MonotonicNs>,
}

/// What a request about a jitdump has besides its offsets.
#[derive(Clone, Debug)]
pub struct JitdumpRequest {
    pub dump: Arc<JitdumpCode>,
    /// All addresses of the binary so far.
    pub samples: Vec<AddressSamples>,
    /// Whether no other request about the binary will follow.
    pub is_last: bool,
}

/// What the segment has been told about one address.
#[derive(Clone, Copy, Debug, Default)]
struct Verdict {
    /// The checksum of the name that it was given.
    name: Option<u32>,
    is_withdrawn: bool,
    /// The samples for which no later record can change it.
    proven_for: Option<TimeSpan<MonotonicNs>>,
}

#[derive(Debug, Default)]
struct State {
    dump: Jitdump,
    /// Set once the file has turned out to be unusable, after which it is not read again.
    error: Option<SymbolError>,
    /// For a file that an ancestor writes, the fork after which its records are not about this
    /// process.
    forked_at: Option<MonotonicNs>,
    /// For the binaries of one segment, by address.
    verdicts: HashMap<SegmentBinary, HashMap<u64, Verdict>>,
}

/// The jitdump that one program has mapped. The writer and the workers share it.
#[derive(Debug)]
pub struct JitdumpCode {
    image: ImageRef,
    /// The same program's perf map, which is used if it has lines before the jitdump has records.
    code: Arc<JitCode>,
    uses_perf_map: AtomicBool,
    /// Whether the process is known to have mapped the file itself.
    is_own: bool,
    /// When the last reading began, or `u64::MAX` while one is open.
    read_at_ns: AtomicU64,
    /// What the writer has not taken yet. No I/O is done under this lock.
    changes: Mutex<Vec<CodeChange>>,
    state: Mutex<State>,
}

impl JitdumpCode {
    /// Creates it for the file of `image`, without reading anything.
    pub fn new(image: ImageRef, code: Arc<JitCode>, is_own: bool) -> Self {
        Self {
            image,
            code,
            uses_perf_map: AtomicBool::new(false),
            is_own,
            read_at_ns: AtomicU64::new(0),
            changes: Mutex::default(),
            state: Mutex::default(),
        }
    }

    /// Returns the image of its file.
    pub fn image(&self) -> &ImageRef {
        &self.image
    }

    /// Returns the program whose code it describes.
    pub fn code(&self) -> &JitCode {
        &self.code
    }

    /// Returns whether the program's names come from its perf map instead.
    pub fn uses_perf_map(&self) -> bool {
        self.uses_perf_map.load(Relaxed)
    }

    /// Returns whether the file must be read for a sample at `time`. If so, the caller must have
    /// [`Self::read_ahead`] called, and no other caller is told so until that has ended.
    pub fn claim_reading(&self, time: MonotonicNs) -> bool {
        let is_due = time.0 > self.read_at_ns.load(Relaxed);
        if is_due {
            self.read_at_ns.store(u64::MAX, Relaxed);
        }
        is_due
    }

    /// Reads the new records, for a sample at `time`.
    pub fn read_ahead(&self, registry: &BinaryRegistry, time: MonotonicNs) {
        let began = clock::now().max(time);
        // The next request reports a failure.
        let _ = self.refresh(&mut lock(&self.state), registry);
        self.read_at_ns.store(began.0, Relaxed);
    }

    /// Returns the changes that have been read since the last call.
    pub fn take_changes(&self) -> Vec<CodeChange> {
        std::mem::take(&mut lock(&self.changes))
    }

    fn refresh(&self, state: &mut State, registry: &BinaryRegistry) -> SymbolResult<OpenFile> {
        state.error.map_or(Ok(()), Err)?;
        let file = self.image.pinned_binary().ok_or(SymbolError::NO_PERF_MAP)?.open_log()?;
        if let Err(error) = self.read_records(state, &file, self.code.find_location(registry)) {
            if error == SymbolError::TOO_LARGE || !file.has_changed_since_open() {
                state.error = Some(error);
                state.dump = Jitdump::default();
            }
            return Err(error);
        }
        let new_changes = state.dump.take_changes();
        let mut changes = lock(&self.changes);
        if state.forked_at.is_none() && changes.len() < MAX_PENDING_CHANGES {
            changes.extend(new_changes);
        }
        Ok(file)
    }

    fn read_records(
        &self,
        state: &mut State,
        file: &OpenFile,
        mut writer: Option<&PerfMapLocation>,
    ) -> SymbolResult<()> {
        let Some(writer_pid) = state.dump.writer_pid(file)? else { return Ok(()) };
        if !self.is_own {
            let mut process = writer.ok_or(SymbolError::NO_PERF_MAP)?;
            while process.inner_pid() != writer_pid {
                state.forked_at = Some(process.started() + START_TIME_ERROR);
                process = &process.fork().ok_or(SymbolError::NO_PERF_MAP)?.parent;
            }
            writer = Some(process);
        }
        let earliest =
            writer.map(|writer| writer.earliest_mtime().to_monotonic(clock::wall_offset()));
        let latest = clock::latest_time_of_file_stamp(file.stat().mtime);
        let clock = DumpClock {
            offset: writer.map_or(0, PerfMapLocation::monotonic_offset),
            written: TimeSpan { from: earliest.unwrap_or_default(), to: latest },
        };
        state.dump.refresh(file, clock)
    }
}

impl JitdumpRequest {
    /// Returns the names that are new, and withdraws those that new records contradict.
    pub(super) fn symbolize(
        &self,
        registry: &BinaryRegistry,
        target: SegmentBinary,
    ) -> ResolvedSymbols {
        let dump = &self.dump;
        let state = &mut *lock(&dump.state);
        let file = dump.refresh(state, registry);
        let has_named = state.verdicts.values().flat_map(HashMap::values).any(|v| v.name.is_some());
        let lacks_own_records = state.dump.is_empty() || state.forked_at.is_some();
        if dump.uses_perf_map() || (lacks_own_records && !has_named && dump.code.has_map(registry))
        {
            dump.uses_perf_map.store(true, Relaxed);
            state.error = Some(SymbolError::NO_PERF_MAP);
            state.dump = Jitdump::default();
            let addresses: Vec<u64> = self.samples.iter().map(|samples| samples.address).collect();
            let since = self.samples.iter().map(|samples| samples.span.from).min();
            return dump.code.symbolize(registry, target, &addresses, since.unwrap_or_default());
        }
        state.verdicts.retain(|binary, _| binary.segment == target.segment);
        let verdicts = state.verdicts.entry(target).or_default();
        let mut symbols =
            ResolvedSymbols::empty(*file.as_ref().err().unwrap_or(&SymbolError::NO_FUNCTION));
        let now = clock::now();
        for &AddressSamples { address, span: sampled } in &self.samples {
            let verdict = verdicts.entry(address).or_default();
            if verdict.is_withdrawn || verdict.proven_for == Some(sampled) {
                continue;
            }
            let span = state.forked_at.map_or(sampled, TimeSpan::at);
            let is_proven = state.dump.is_complete_until(span.to);
            verdict.proven_for = is_proven.then_some(sampled);
            let has_own_mapping = || {
                let location = dump.code.find_location(registry);
                location.is_some_and(|location| location.has_mapped_anew(address))
            };
            let code = match state.forked_at.is_some() && has_own_mapping() {
                true => DumpedCode::Unknown,
                false => state.dump.code_at(address, span),
            };
            match (code, verdict.name) {
                (DumpedCode::Unknown, None) => continue,
                (DumpedCode::Named(name), Some(given)) if name.checksum == given => {}
                (DumpedCode::Named(name), None) => {
                    let may_wait = !self.is_last && now < sampled.from + MAX_BUFFER_WAIT;
                    if !is_proven && may_wait {
                        continue;
                    }
                    let Some(bytes) = file.as_ref().ok().and_then(|file| name.read(file)) else {
                        continue;
                    };
                    verdict.name = Some(name.checksum);
                    symbols.add(Function { start: address, size: 1, name: bytes });
                }
                _ => {
                    verdict.is_withdrawn = true;
                    symbols.withdraw(address..address + 1);
                    continue;
                }
            }
            if !is_proven && self.is_last {
                symbols.mark_late_names();
            }
        }
        symbols
    }
}
