//! [`RecordSynthesizer`], which makes up the sideband records that perf needs for each sample.
//!
//! A recording's sample has its task's names and its frames' file offsets. perf wants only a tid
//! and addresses, and looks the rest up in earlier FORK, COMM, NAMESPACES, CGROUP and MMAP2
//! records. The synthesizer remembers which of those it has emitted, and emits what is missing
//! just before a sample. So a filter or a time window never leaves a sample without them.

use super::header::{BuildIdEntry, BuildIds, PerfEvent, PerfEventId};
use super::records::{MAX_BUILD_ID_BYTES, PerfBinary, PerfCgroupId, RecordWriter, SampleRecord};
use crate::format::records::{
    Binary, BinaryDetails, BinaryKind, KERNEL_PATH, LoadSegment, TaskContext,
};
use crate::format::{
    BinaryId, CgroupId, CommId, FunctionIndex, LocationId, NamespaceSetId, StackId, TaskEntry,
    TaskEvent,
};
use crate::model::{MonotonicNs, Pid, TaskId, Tid};
use crate::query::OwnedSample;
use crate::reader::Segment;
use crate::records::{callchain_marker, misc};
use crate::track::{Mapping, Maps};
use crate::util::text;
use foldhash::{HashMap, HashSet};
use std::io::{self, Write};

/// A build id that no file has. With it, perf takes no names from whatever file the reader has at
/// the same path.
const NO_SUCH_BUILD_ID: [u8; MAX_BUILD_ID_BYTES] = [0xff; MAX_BUILD_ID_BYTES];
/// The kernel's code, if the recording does not say where that is.
const DEFAULT_KERNEL_TEXT: LoadSegment =
    LoadSegment { offset: 0, address: 0xffff_ffff_0000_0000, size: 1 << 31 };

// A file whose mapping the time window cut off is mapped into these slots of 256 MiB, which are far
// from where programs map files. There are more of them than a segment can have binaries.
const FIRST_SPARE_ADDRESS: u64 = 0x1000_0000_0000;
const SPARE_SLOT_BYTES: u64 = 1 << 28;
const SPARE_SLOT_COUNT: u64 = 1 << 18;

// These bound the memory and the time that a forged file can take.
const MAX_PROCESSES: usize = 1 << 17;
const MAX_CGROUPS: usize = 1 << 20;
const MAX_BINARIES: usize = 1 << 20;
const MAX_SEARCHED_MAPPINGS: usize = 4096;

/// What has been emitted for a thread in the current segment.
#[derive(Clone, Copy, Default)]
struct EmittedThread {
    comm: Option<CommId>,
    namespaces: Option<NamespaceSetId>,
}

/// A process that perf knows of.
#[derive(Default)]
struct Process {
    /// The threads that have had a FORK.
    threads: HashMap<Tid, EmittedThread>,
    /// The mappings that have had an MMAP2 in the current segment.
    emitted_maps: Maps<BinaryId>,
    /// The mappings in the current segment's task events, newest last.
    recorded_maps: Vec<Mapping<BinaryId>>,
    /// The spare slots that have been given out in the current segment.
    spare_slots: HashMap<FilePart, u64>,
}

/// The part of a file that fills one spare slot.
#[derive(PartialEq, Eq, Hash)]
struct FilePart {
    binary: BinaryId,
    offset: u64,
}

impl Process {
    /// Returns a mapping that holds `offset` of `binary`: the newest real one, or one made up.
    fn mapping_for(&mut self, binary: Option<&Binary>, offset: u64) -> Mapping<BinaryId> {
        let image = binary.map_or(BinaryId::UNKNOWN, |binary| binary.id);
        let holds_offset = |mapping: &&Mapping<BinaryId>| {
            mapping.image == image
                && offset.wrapping_sub(mapping.offset) < mapping.end - mapping.start
        };
        let mut newest_first = self.recorded_maps.iter().rev().take(MAX_SEARCHED_MAPPINGS);
        if let Some(mapping) = newest_first.find(holds_offset) {
            return mapping.clone();
        }
        if binary.is_some_and(|binary| binary.kind == BinaryKind::FILE) {
            let offset = offset - offset % SPARE_SLOT_BYTES;
            let next_slot = self.spare_slots.len() as u64 % SPARE_SLOT_COUNT;
            let slot =
                self.spare_slots.entry(FilePart { binary: image, offset }).or_insert(next_slot);
            let start = FIRST_SPARE_ADDRESS + *slot * SPARE_SLOT_BYTES;
            Mapping { start, end: start + SPARE_SLOT_BYTES, offset, image }
        } else {
            // The offset of code that is in no file is its address.
            Mapping { start: offset, end: offset.saturating_add(1), offset, image }
        }
    }
}

/// The records of a perf.data, with a model of what perf will know when it has read them.
pub struct RecordSynthesizer {
    records: RecordWriter,
    build_ids: BuildIds,
    /// The address of the first boot's kernel. The addresses of other boots are moved there.
    kernel_start: u64,
    /// The checksum of the path that each of the kernel's cgroup ids first had.
    cgroup_path_checksums: HashMap<u64, u32>,
    processes: HashMap<Pid, Process>,
    /// The cgroups of the current segment that have had a CGROUP.
    emitted_cgroups: HashMap<CgroupId, PerfCgroupId>,
    /// The functions of the current segment that have had a KSYMBOL.
    emitted_ksymbols: HashSet<FunctionIndex>,
}

impl RecordSynthesizer {
    /// Creates it, and emits the mapping of the kernel. `kernel` must have a load segment.
    pub fn new(kernel: Option<&BinaryDetails>) -> Self {
        let text = kernel.map_or(DEFAULT_KERNEL_TEXT, |details| details.loads[0]);
        let build_id = kernel.and_then(build_id_for_perf).unwrap_or(&NO_SUCH_BUILD_ID).to_vec();

        // By perf's convention, the path ends in the symbol whose address is in the offset.
        let binary =
            PerfBinary { path: [KERNEL_PATH, b"_stext"].concat(), build_id: build_id.clone() };
        let end = text.address.saturating_add(text.size);
        let mapping = Mapping { start: text.address, end, offset: text.address, image: () };
        let mut records = RecordWriter::default();
        records.mmap(TaskId { pid: Pid::NONE, tid: Tid::ZERO }, misc::KERNEL, &mapping, &binary);

        let kernel_entry = BuildIdEntry { cpu_mode: misc::KERNEL, build_id };
        Self {
            records,
            build_ids: BuildIds::from([(KERNEL_PATH.into(), kernel_entry)]),
            kernel_start: text.address,
            cgroup_path_checksums: HashMap::default(),
            processes: HashMap::default(),
            emitted_cgroups: HashMap::default(),
            emitted_ksymbols: HashSet::default(),
        }
    }

    /// Forgets all that it knows by the ids of the last segment.
    ///
    /// Threads stay known, because a second FORK would make perf drop their namespaces.
    pub fn begin_segment(&mut self) {
        if self.processes.len() > MAX_PROCESSES {
            self.processes.clear();
        }
        for process in self.processes.values_mut() {
            for thread in process.threads.values_mut() {
                *thread = EmittedThread::default();
            }
            process.emitted_maps = Maps::default();
            process.recorded_maps = Vec::new();
            process.spare_slots = HashMap::default();
        }
        self.emitted_cgroups.clear();
        self.emitted_ksymbols.clear();
    }

    /// Sets the time of the records that follow.
    pub fn set_time(&mut self, time: MonotonicNs) {
        self.records.set_time(time);
    }

    /// Emits a sample, and before it all that perf needs to know for it.
    pub fn add_sample(&mut self, segment: &Segment, event: PerfEvent, sample: &OwnedSample) {
        let context = segment.context(sample.context);
        let task = task_id(context);
        self.emit_comm(segment, task, context.comm, false);
        self.emit_namespaces(segment, task, context.namespaces);
        let cgroup = self.emit_cgroup(segment, context.cgroup);
        let callchain = self.callchain(segment, context, sample.stack);
        self.records.sample(&SampleRecord {
            event,
            task,
            cpu: sample.cpu,
            period: sample.period,
            callchain: &callchain,
            payload: &sample.payload,
            cgroup,
        });
    }

    /// Emits the records for one of the recording's task events.
    pub fn add_task_event(&mut self, segment: &Segment, entry: &TaskEntry) {
        let task = entry.task;
        match entry.event {
            TaskEvent::Fork { parent } => self.emit_fork(task, parent),
            // perf would forget the task, and its last samples come after its exit.
            TaskEvent::Exit => {}
            TaskEvent::Comm { comm } => self.emit_comm(segment, task, comm, false),
            TaskEvent::Exec { comm } => self.emit_comm(segment, task, comm, true),
            TaskEvent::Namespaces { set } => self.emit_namespaces(segment, task, set),
            TaskEvent::Existing { comm, set } => {
                self.emit_comm(segment, task, comm, false);
                self.emit_namespaces(segment, task, set);
            }
            // It is emitted when a sample needs it.
            TaskEvent::Mmap { binary, start, size, offset } => {
                let end = start.saturating_add(size);
                let process = self.processes.entry(task.pid).or_default();
                process.recorded_maps.push(Mapping { start, end, offset, image: binary });
            }
        }
    }

    /// Emits the count of an event's samples that were lost.
    pub fn add_loss(&mut self, event: PerfEventId, count: u64) {
        self.records.lost(event, count);
    }

    /// Tells perf that no later record is older than those so far.
    pub fn finish_round(&mut self) {
        self.records.finished_round();
    }

    /// Returns the size of the records that have been emitted and not written.
    pub fn pending_bytes(&self) -> usize {
        self.records.pending_bytes()
    }

    /// Writes those records to `out`, and returns their size.
    pub fn write_pending(&mut self, out: &mut dyn Write) -> io::Result<u64> {
        self.records.write_pending(out)
    }

    /// Returns the binaries that have been mapped so far.
    pub fn build_ids(&self) -> &BuildIds {
        &self.build_ids
    }

    /// Returns the id by which perf knows a cgroup, and emits its CGROUP first if that is missing.
    pub fn emit_cgroup(&mut self, segment: &Segment, id: CgroupId) -> PerfCgroupId {
        if let Some(&perf_id) = self.emitted_cgroups.get(&id) {
            return perf_id;
        }
        let Some(cgroup) = segment.cgroup(id) else { return PerfCgroupId::default() };
        let Some(path) = &cgroup.path else { return PerfCgroupId::default() };
        let perf_id = self.choose_cgroup_id(cgroup.kernel_id, path);
        self.records.cgroup(perf_id, path);
        self.emitted_cgroups.insert(id, perf_id);
        perf_id
    }

    /// Returns the kernel's id if there is one and no other path has had it, as can happen after a
    /// reboot. Otherwise it makes up an id, with the top bit set.
    fn choose_cgroup_id(&mut self, kernel_id: Option<u64>, path: &[u8]) -> PerfCgroupId {
        let checksum = crc32fast::hash(path);
        if let Some(kernel_id) = kernel_id
            && self.cgroup_path_checksums.len() < MAX_CGROUPS
        {
            let first_checksum = *self.cgroup_path_checksums.entry(kernel_id).or_insert(checksum);
            if first_checksum == checksum {
                return PerfCgroupId(kernel_id);
            }
        }
        PerfCgroupId(1 << 63 | kernel_id.unwrap_or(0) << 32 | u64::from(checksum))
    }

    /// Emits a real fork, after which nothing is known of the new thread.
    fn emit_fork(&mut self, task: TaskId, parent: TaskId) {
        if task.tid == parent.tid {
            return;
        }
        if task.is_leader() {
            self.processes.remove(&task.pid);
        } else {
            self.thread_mut(TaskId::leader_of(task.pid));
        }
        self.records.fork(task, parent);
        let process = self.processes.entry(task.pid).or_default();
        process.threads.insert(task.tid, EmittedThread::default());
    }

    /// Returns what has been emitted for a thread. A new one first gets a FORK, and so does its
    /// process, which makes perf forget whichever tasks had those ids before.
    fn thread_mut(&mut self, task: TaskId) -> &mut EmittedThread {
        let threads = &mut self.processes.entry(task.pid).or_default().threads;
        let mut add_if_new = |thread: TaskId, parent: TaskId| {
            threads.entry(thread.tid).or_insert_with(|| {
                if thread.tid != Tid::ZERO && thread.tid != Tid::NONE {
                    self.records.fork(thread, parent);
                }
                EmittedThread::default()
            });
        };
        let leader = TaskId::leader_of(task.pid);
        add_if_new(leader, TaskId::leader_of(Pid::ZERO));
        add_if_new(task, leader);
        threads.entry(task.tid).or_default()
    }

    /// Emits a COMM, if it is for an exec or the name is not the one that perf knows.
    fn emit_comm(&mut self, segment: &Segment, task: TaskId, comm: CommId, is_exec: bool) {
        let thread = self.thread_mut(task);
        if thread.comm == Some(comm) && !is_exec {
            return;
        }
        thread.comm = Some(comm);
        // This is perf's own name for a thread that it does not know.
        let placeholder = format!(":{}", task.tid.0 as i32);
        let name = segment.comm_bytes(comm).unwrap_or(placeholder.as_bytes());
        self.records.comm(task, name, is_exec);
    }

    /// Emits a NAMESPACES, if the set is not the one that perf knows.
    fn emit_namespaces(&mut self, segment: &Segment, task: TaskId, set: NamespaceSetId) {
        let thread = self.thread_mut(task);
        if thread.namespaces != Some(set) {
            thread.namespaces = Some(set);
            self.records.namespaces(task, segment.namespaces(set));
        }
    }

    /// Returns a stack as the kernel's callchain, and emits the mappings that its addresses are in.
    ///
    /// The kernel's part and the user's part each have a marker, an exact address, and then return
    /// addresses. Those are one byte after the locations that a recording has.
    fn callchain(&mut self, segment: &Segment, context: &TaskContext, stack: StackId) -> Vec<u64> {
        let mut callchain = Vec::new();
        let mut current_marker = None;
        for location in segment.frames(stack) {
            let kernel_binary =
                segment.binary_at(location).filter(|binary| binary.kind == BinaryKind::KERNEL);
            let address = match kernel_binary {
                Some(binary) => self.kernel_address(segment, binary, location),
                None => self.user_address(segment, context, location),
            };
            let marker = match kernel_binary {
                Some(_) => callchain_marker::KERNEL,
                None => callchain_marker::USER,
            };
            if current_marker == Some(marker) {
                callchain.push(address.wrapping_add(1));
            } else {
                current_marker = Some(marker);
                callchain.extend([marker, address]);
            }
        }
        callchain
    }

    /// Returns the address of a location in the kernel, a module or a BPF program.
    ///
    /// The functions of the last two get a KSYMBOL, since the reader's own are at other addresses.
    fn kernel_address(&mut self, segment: &Segment, binary: &Binary, location: LocationId) -> u64 {
        let address = segment.offset(location).unwrap_or(0);
        let details = segment.binary_details(binary.id);
        if let Some(kernel_text) = details.and_then(|details| details.loads.first()) {
            return address.wrapping_sub(kernel_text.address).wrapping_add(self.kernel_start);
        }
        if let Ok(index) = segment.function_index(location) {
            let is_new = self.emitted_ksymbols.insert(index);
            if is_new {
                let function = segment.function(index).clone().inverted();
                self.records.ksymbol(function.start, function.size as u32, &function.name);
            }
        }
        address
    }

    /// Returns the address of a location in a task, and emits its mapping first if that is missing.
    fn user_address(
        &mut self,
        segment: &Segment,
        context: &TaskContext,
        location: LocationId,
    ) -> u64 {
        let task = task_id(context);
        let binary = segment.binary_at(location);
        let offset = segment.offset(location).unwrap_or(0);
        let process = self.processes.entry(task.pid).or_default();
        let mapping = process.mapping_for(binary, offset);
        let address = mapping.start.wrapping_add(offset.wrapping_sub(mapping.offset));
        if process.emitted_maps.find(address) != Some(&mapping) {
            process.emitted_maps.insert(mapping.clone());
            let perf_binary = self.path_and_build_id(segment, context, binary);
            self.records.mmap(task, misc::USER, &mapping, &perf_binary);
        }
        address
    }

    /// Returns how perf gets to know a task's binary, and adds a file to the table of build ids.
    fn path_and_build_id(
        &mut self,
        segment: &Segment,
        context: &TaskContext,
        binary: Option<&Binary>,
    ) -> PerfBinary {
        let binary = match binary {
            Some(binary) if binary.kind == BinaryKind::FILE => binary,
            // For `//anon`, perf would take names from any perf map on the reader's host.
            Some(_) => return PerfBinary { path: "[jit]".into(), build_id: Vec::new() },
            None => return PerfBinary { path: "[unknown]".into(), build_id: Vec::new() },
        };
        // The path of a container's file is not that of the same file on the reader's host.
        let is_in_container = segment.own_namespaces(context.namespaces).next().is_some();
        let build_id = match segment.binary_details(binary.id).and_then(build_id_for_perf) {
            Some(build_id) => build_id.to_vec(),
            None if is_in_container => NO_SUCH_BUILD_ID.to_vec(),
            None => Vec::new(),
        };
        // perf tells binaries apart by their paths, so a second one at a path needs another.
        let mut path = text::strip_deleted(&binary.path).to_vec();
        if self.build_ids.get(&path).is_some_and(|other| other.build_id != build_id) {
            path.extend(format!("#{:.8}", text::hex(&build_id)).bytes());
        }
        if self.build_ids.len() < MAX_BINARIES {
            let entry = BuildIdEntry { cpu_mode: misc::USER, build_id: build_id.clone() };
            self.build_ids.entry(path.clone()).or_insert(entry);
        }
        PerfBinary { path, build_id }
    }
}

/// Returns the ids that perf gets for a task. An unknown thread is its process's main thread.
fn task_id(context: &TaskContext) -> TaskId {
    let pid = context.pid.unwrap_or(Pid::NONE);
    TaskId { pid, tid: context.tid().unwrap_or(pid.leader()) }
}

/// Returns as much of a binary's build id as perf has room for, or `None` if it has none.
fn build_id_for_perf(details: &BinaryDetails) -> Option<&[u8]> {
    let size = details.build_id.len().min(MAX_BUILD_ID_BYTES);
    (size > 0).then(|| &details.build_id[..size])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_up_mappings_of_different_files_never_overlap() {
        let mut process = Process::default();
        let mut start_for = |id: u32, offset: u64| {
            let binary = Binary { id: BinaryId(id), kind: BinaryKind::FILE, path: Vec::new() };
            process.mapping_for(Some(&binary), offset).start
        };
        let first = start_for(1, 0x10);
        assert_eq!(start_for(1 + 16_384, 0x10), first + SPARE_SLOT_BYTES);
        assert_eq!(start_for(1, 1 << 32), first + 2 * SPARE_SLOT_BYTES);
        assert_eq!(start_for(1, 0x20), first);
    }
}
