//! [`RecordWriter`], which lays out records as the kernel would. `man perf_event_open` has the
//! fields of each.

use super::header::{PerfEvent, PerfEventId};
use crate::model::{CpuId, MonotonicNs, Namespace, NamespaceKind, TaskId};
use crate::perf_data::constants::{MISC_FORK_EXEC, MISC_MMAP_BUILD_ID, user_record};
use crate::records::{Header, SampleFields, bytes_of, callchain_marker, kind, misc, pack_u32s};
use crate::track::Mapping;
use perf_event_open_sys::bindings;
use std::io::{self, Write};

/// The room that perf's records have for a build id.
pub const MAX_BUILD_ID_BYTES: usize = 20;
/// `PATH_MAX` without the NUL.
const MAX_STRING_BYTES: usize = 4095;
const MAX_KERNEL_SYMBOL_BYTES: usize = 255;
/// A longer payload is cut, so that the sample fits the 16 bits of a record's size.
const MAX_PAYLOAD_BYTES: usize = 48 << 10;

/// Returns `text` with one or more NULs after it, up to a multiple of eight bytes.
pub fn padded_string(text: &[u8]) -> Vec<u8> {
    let mut bytes = text[..text.len().min(MAX_STRING_BYTES)].to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

/// The number by which the samples of a perf.data name a cgroup. Zero is for an unknown one.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerfCgroupId(pub u64);

/// A binary as perf gets to know it.
pub struct PerfBinary {
    pub path: Vec<u8>,
    /// It is empty if it is unknown.
    pub build_id: Vec<u8>,
}

/// The fields of one `PERF_RECORD_SAMPLE`, but for its time.
pub struct SampleRecord<'a> {
    pub event: PerfEvent,
    pub task: TaskId,
    pub cpu: Option<CpuId>,
    pub period: u64,
    /// Markers and addresses. The sample's own CPU mode and address are its first two words.
    pub callchain: &'a [u64],
    pub payload: &'a [u8],
    pub cgroup: PerfCgroupId,
}

/// A buffer of records. Each method that is named for a type of record appends one.
#[derive(Default)]
pub struct RecordWriter {
    bytes: Vec<u8>,
    time: MonotonicNs,
}

impl RecordWriter {
    /// Sets the time of the records that follow.
    pub fn set_time(&mut self, time: MonotonicNs) {
        self.time = time;
    }

    /// Returns the size of the records in the buffer.
    pub fn pending_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Moves the records in the buffer to `out`, and returns their size.
    pub fn write_pending(&mut self, out: &mut dyn Write) -> io::Result<u64> {
        let size = self.bytes.len() as u64;
        out.write_all(&self.bytes)?;
        self.bytes.clear();
        Ok(size)
    }

    /// Appends a FORK that does not make perf copy the parent's mappings.
    pub fn fork(&mut self, task: TaskId, parent: TaskId) {
        let pids = pack_u32s(task.pid.0, parent.pid.0);
        let tids = pack_u32s(task.tid.0, parent.tid.0);
        self.sideband(kind::FORK, MISC_FORK_EXEC, task, bytes_of([pids, tids, self.time.0]));
    }

    /// Appends a COMM.
    pub fn comm(&mut self, task: TaskId, name: &[u8], is_exec: bool) {
        let mut body = bytes_of([pack_task(task)]);
        body.extend(padded_string(name));
        self.sideband(kind::COMM, if is_exec { misc::COMM_EXEC } else { 0 }, task, body);
    }

    /// Appends a NAMESPACES. A kind that `namespaces` lacks gets zeroes.
    pub fn namespaces(&mut self, task: TaskId, namespaces: &[Namespace]) {
        let count = NamespaceKind::KERNEL_NAMES.len();
        let mut words = vec![pack_task(task), count as u64];
        for kind in NamespaceKind::in_record_order().take(count) {
            let namespace = namespaces.iter().find(|namespace| namespace.kind == kind);
            words.extend(namespace.map_or([0, 0], |namespace| [namespace.dev, namespace.inode]));
        }
        self.sideband(kind::NAMESPACES, 0, task, bytes_of(words));
    }

    /// Appends a CGROUP.
    pub fn cgroup(&mut self, id: PerfCgroupId, path: &[u8]) {
        let mut body = bytes_of([id.0]);
        body.extend(padded_string(path));
        self.sideband(kind::CGROUP, 0, TaskId::default(), body);
    }

    /// Appends an MMAP2 of private, executable memory.
    pub fn mmap<I>(
        &mut self,
        task: TaskId,
        cpu_mode: u16,
        mapping: &Mapping<I>,
        binary: &PerfBinary,
    ) {
        let size = mapping.end - mapping.start;
        let mut body = bytes_of([pack_task(task), mapping.start, size, mapping.offset]);
        // The build id takes the place of the device and the inode.
        body.extend([binary.build_id.len() as u8, 0, 0, 0]);
        let build_id_end = body.len() + MAX_BUILD_ID_BYTES;
        body.extend(&binary.build_id);
        body.resize(build_id_end, 0);
        body.extend((libc::PROT_READ | libc::PROT_EXEC).to_ne_bytes());
        body.extend(libc::MAP_PRIVATE.to_ne_bytes());
        body.extend(padded_string(&binary.path));
        let build_id_flag = if binary.build_id.is_empty() { 0 } else { MISC_MMAP_BUILD_ID };
        self.sideband(kind::MMAP2, cpu_mode | build_id_flag, task, body);
    }

    /// Appends a KSYMBOL, which names some code of the kernel that is in no file.
    pub fn ksymbol(&mut self, address: u64, size: u32, name: &[u8]) {
        let size_and_type = pack_u32s(size, bindings::PERF_RECORD_KSYMBOL_TYPE_OOL);
        let mut body = bytes_of([address, size_and_type]);
        body.extend(padded_string(&name[..name.len().min(MAX_KERNEL_SYMBOL_BYTES)]));
        self.sideband(kind::KSYMBOL, misc::KERNEL, TaskId::default(), body);
    }

    /// Appends a LOST.
    pub fn lost(&mut self, event: PerfEventId, count: u64) {
        self.sideband(kind::LOST, 0, TaskId::default(), bytes_of([event.0, count]));
    }

    /// Appends a SAMPLE with the fields that its event has.
    pub fn sample(&mut self, sample: &SampleRecord<'_>) {
        let is_in_kernel = sample.callchain.first() == Some(&callchain_marker::KERNEL);
        let cpu_mode = if is_in_kernel { misc::KERNEL } else { misc::USER };
        let ip = sample.callchain.get(1).copied().unwrap_or(0);
        let cpu = sample.cpu.map_or(u32::MAX, |cpu| cpu.0);
        let mut body = bytes_of([
            sample.event.id.0,
            ip,
            pack_task(sample.task),
            self.time.0,
            cpu.into(),
            sample.period,
        ]);
        if sample.event.fields.contains(SampleFields::CALLCHAIN) {
            body.extend((sample.callchain.len() as u64).to_ne_bytes());
            body.extend(sample.callchain.iter().flat_map(|word| word.to_ne_bytes()));
        }
        if sample.event.fields.contains(SampleFields::RAW) {
            // The size counts the padding, which fills up the size's own four bytes to eight.
            let payload = &sample.payload[..sample.payload.len().min(MAX_PAYLOAD_BYTES)];
            let padded_size = (4 + payload.len()).next_multiple_of(8) - 4;
            body.extend((padded_size as u32).to_ne_bytes());
            body.extend(payload);
            body.resize(body.len().next_multiple_of(8), 0);
        }
        body.extend(sample.cgroup.0.to_ne_bytes());
        self.bytes.extend(Header::wrap(kind::SAMPLE, cpu_mode, &body));
    }

    /// Appends a FINISHED_ROUND, which lets perf process the records that it has queued.
    pub fn finished_round(&mut self) {
        self.bytes.extend(Header::wrap(user_record::FINISHED_ROUND, 0, &[]));
    }

    /// Appends a record that is no sample, with the trailer that `sample_id_all` asks for.
    fn sideband(&mut self, kind: u32, misc: u16, task: TaskId, mut body: Vec<u8>) {
        let cpu = 0;
        body.extend(bytes_of([pack_task(task), self.time.0, cpu, PerfEventId::FIRST.0]));
        self.bytes.extend(Header::wrap(kind, misc, &body));
    }
}

fn pack_task(task: TaskId) -> u64 {
    pack_u32s(task.pid.0, task.tid.0)
}
