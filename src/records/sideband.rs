//! Sideband records: every record of the kernel that is not a sample.

use super::{Cursor, Header, SampleFields, SampleFormat, kind, misc};
use crate::model::{CgroupKey, CpuId, MonotonicNs, Pid, TaskId, Tid};
use crate::util::QueueKey;
use perf_event_open_sys::bindings;

/// A namespace as the kernel names it. This is no identity, because inodes are reused at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NamespaceInode {
    pub dev: u64,
    /// Zero if that kind of namespace is compiled out, or the kernel could not look it up.
    pub inode: u64,
}

/// The device and inode of a mapped file, as an MMAP2 record or `/proc/PID/maps` gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub major: u32,
    pub minor: u32,
    pub inode: u64,
}

impl FileId {
    /// Returns the worker queue of its filesystem, so that one that hangs blocks only its own jobs.
    pub fn queue_key(self) -> QueueKey {
        QueueKey::Device { major: self.major, minor: self.minor }
    }
}

/// An executable mapping as the kernel describes it, in an MMAP2 record or in `/proc/PID/maps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawMapping<'a> {
    pub start: u64,
    pub end: u64,
    /// The offset in the file of the byte at `start`.
    pub offset: u64,
    pub file: FileId,
    /// The path under the root of the task that mapped it.
    pub path: &'a [u8],
}

/// The fixed-size fields of a sideband record. Its one other field is [`Sideband::bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordBody {
    /// A process or a thread was created.
    Fork { task: TaskId, parent: TaskId },
    /// A thread exited.
    Exit { task: TaskId, parent_pid: Pid },
    /// A thread got a new name, which is in the bytes.
    Comm { task: TaskId, is_exec: bool },
    /// A process mapped code, whose path is in the bytes.
    Mmap { task: TaskId, start: u64, end: u64, offset: u64, file: FileId },
    /// A thread is in the namespaces that [`namespace_inodes`] reads from the bytes.
    /// `is_fork` is set if its parent wrote the record, and clear after `setns` and `unshare`.
    Namespaces { task: TaskId, is_fork: bool },
    /// A cgroup was created, whose path is in the bytes.
    Cgroup { key: CgroupKey },
    /// The kernel generated or freed code, such as a BPF program, whose name is in the bytes.
    KernelSymbol { start: u64, size: u64, is_removed: bool },
    /// Records of any kind did not fit in the ring.
    Lost { count: u64 },
    /// A hardware driver dropped samples.
    LostSamples { count: u64 },
    /// The kernel stopped or resumed sampling because an event was too frequent.
    Throttle { is_throttled: bool },
}

/// A decoded sideband record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sideband<'a> {
    /// Zero if the record has none.
    pub time: MonotonicNs,
    pub cpu: Option<CpuId>,
    pub body: RecordBody,
    /// The field of variable length, as [`RecordBody`] describes it for each kind.
    pub bytes: &'a [u8],
}

impl<'a> Sideband<'a> {
    /// Returns the mapping that an MMAP or MMAP2 record describes.
    pub fn mapping(&self) -> Option<RawMapping<'a>> {
        let RecordBody::Mmap { start, end, offset, file, .. } = self.body else { return None };
        Some(RawMapping { start, end, offset, file, path: self.bytes })
    }
}

/// Returns the namespaces in the bytes of a NAMESPACES record, however many the kernel reports.
pub fn namespace_inodes(bytes: &[u8]) -> impl Iterator<Item = NamespaceInode> + '_ {
    let mut cursor = Cursor::new(bytes);
    std::iter::from_fn(move || Some(NamespaceInode { dev: cursor.u64()?, inode: cursor.u64()? }))
}

/// The fields that `sample_id_all` appends to a sideband record.
struct Trailer {
    /// The thread that wrote the record, which need not be the one that it is about.
    tid: Tid,
    time: MonotonicNs,
    cpu: Option<CpuId>,
}

impl SampleFormat {
    /// Decodes a sideband record. Returns `None` for an unknown kind, a mapping that is not
    /// executable, and a body that is too short.
    pub fn decode_sideband<'a>(&self, header: Header, body: &'a [u8]) -> Option<Sideband<'a>> {
        let (body, trailer) = self.split_trailer(body)?;
        let mut cursor = Cursor::new(body);
        let mut time = trailer.time;
        let mut bytes: &[u8] = &[];
        let body = match header.kind {
            kind::FORK | kind::EXIT => {
                let pid = Pid(cursor.u32()?);
                let parent_pid = Pid(cursor.u32()?);
                let task = TaskId { pid, tid: Tid(cursor.u32()?) };
                let parent = TaskId { pid: parent_pid, tid: Tid(cursor.u32()?) };
                if !self.sample_id_all {
                    time = cursor.time()?;
                }
                match header.kind {
                    kind::FORK => RecordBody::Fork { task, parent },
                    _ => RecordBody::Exit { task, parent_pid },
                }
            }
            kind::COMM => {
                let task = cursor.task()?;
                bytes = cursor.peek_c_string();
                RecordBody::Comm { task, is_exec: header.misc & misc::COMM_EXEC != 0 }
            }
            kind::MMAP | kind::MMAP2 if header.misc & misc::MMAP_DATA == 0 => {
                let body = decode_mmap(header, &mut cursor)?;
                bytes = cursor.peek_c_string();
                body
            }
            kind::NAMESPACES => {
                let task = cursor.task()?;
                let count = cursor.u64()?;
                bytes = cursor.take_words(count.checked_mul(2)?)?;
                let is_fork = trailer.tid != task.tid && trailer.tid != Tid::NONE;
                RecordBody::Namespaces { task, is_fork }
            }
            kind::CGROUP => {
                let key = CgroupKey(cursor.u64()?);
                bytes = cursor.peek_c_string();
                RecordBody::Cgroup { key }
            }
            kind::KSYMBOL => {
                let start = cursor.u64()?;
                let size = cursor.u32()?.into();
                let _symbol_type = cursor.u16()?;
                let flags = u32::from(cursor.u16()?);
                bytes = cursor.peek_c_string();
                let is_removed = flags & bindings::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0;
                RecordBody::KernelSymbol { start, size, is_removed }
            }
            kind::LOST => {
                // The id is that of whichever event wrote next, so it says nothing about the loss.
                let _id = cursor.u64()?;
                RecordBody::Lost { count: cursor.u64()? }
            }
            kind::LOST_SAMPLES => RecordBody::LostSamples { count: cursor.u64()? },
            kind::THROTTLE | kind::UNTHROTTLE => {
                time = cursor.time()?;
                let _id = cursor.u64()?;
                RecordBody::Throttle { is_throttled: header.kind == kind::THROTTLE }
            }
            _ => return None,
        };
        Some(Sideband { time, cpu: trailer.cpu, body, bytes })
    }

    /// Returns a record's body without its trailer, and the decoded trailer.
    fn split_trailer<'a>(&self, body: &'a [u8]) -> Option<(&'a [u8], Trailer)> {
        use SampleFields as F;
        let mut trailer = Trailer { tid: Tid::NONE, time: MonotonicNs::ZERO, cpu: None };
        if !self.sample_id_all {
            return Some((body, trailer));
        }
        let size = self.size_of(F::TID | F::TIME | F::ID | F::STREAM_ID | F::CPU | F::IDENTIFIER);
        let (body, trailer_bytes) = body.split_at(body.len().checked_sub(size as usize)?);
        let mut cursor = Cursor::new(trailer_bytes);
        if self.has_any(F::TID) {
            trailer.tid = cursor.task()?.tid;
        }
        if self.has_any(F::TIME) {
            trailer.time = cursor.time()?;
        }
        cursor.take(self.size_of(F::ID | F::STREAM_ID))?;
        if self.has_any(F::CPU) {
            trailer.cpu = cursor.u32().map(CpuId);
        }
        Some((body, trailer))
    }
}

/// Decodes an MMAP or MMAP2 record up to its path.
fn decode_mmap(header: Header, cursor: &mut Cursor<'_>) -> Option<RecordBody> {
    let task = cursor.task()?;
    let start = cursor.u64()?;
    let end = start.saturating_add(cursor.u64()?);
    let offset = cursor.u64()?;
    let mut file = FileId::default();
    // The build id bit is ignored. nsrecord never asks for build ids, and Linux 5.12 leaked the bit
    // from other programs' events into records that hold a device and an inode.
    if header.kind == kind::MMAP2 {
        file = FileId { major: cursor.u32()?, minor: cursor.u32()?, inode: cursor.u64()? };
        let _generation_protection_and_flags = cursor.take(16)?;
    }
    Some(RecordBody::Mmap { task, start, end, offset, file })
}
