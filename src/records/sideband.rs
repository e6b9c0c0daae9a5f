//! Every record that is not a sample.

use super::{Cursor, Header, Layout, NO_TASK, field, kind, misc};

/// A namespace as the kernel names it. Inodes are reused at once, so this is no identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Link {
    pub dev: u64,
    /// Zero if that kind of namespace is compiled out, or the kernel could not look it up.
    pub inode: u64,
}

/// The device and inode of a mapped file, as the kernel reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub major: u32,
    pub minor: u32,
    pub inode: u64,
}

impl FileId {
    /// Stands for its filesystem.
    pub fn lane(self) -> u64 {
        u64::from(self.major) << 32 | u64::from(self.minor)
    }
}

/// What happened. A variant's one field of variable length travels beside it as [`Sideband::bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Fork {
        pid: u32,
        tid: u32,
        parent_pid: u32,
        parent_tid: u32,
    },
    Exit {
        pid: u32,
        tid: u32,
        parent_pid: u32,
    },
    /// With the new name.
    Comm {
        pid: u32,
        tid: u32,
        exec: bool,
    },
    /// An executable mapping, with its path.
    Map {
        pid: u32,
        tid: u32,
        start: u64,
        length: u64,
        offset: u64,
        file: FileId,
    },
    /// With the list that [`links`] reads. After a fork, the parent writes it for the child.
    Namespaces {
        pid: u32,
        tid: u32,
        forked: bool,
    },
    /// With the path.
    Cgroup {
        id: u64,
    },
    /// Generated kernel code, such as a BPF program, with its name.
    KernelSymbol {
        start: u64,
        length: u64,
        removed: bool,
    },
    /// Records of any kind that did not fit in the ring.
    Lost {
        id: u64,
        count: u64,
    },
    /// Samples that a hardware driver dropped.
    LostSamples {
        count: u64,
    },
    Throttle {
        id: u64,
        throttled: bool,
    },
}

/// A decoded record. `B` is a slice of the ring, or a place in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sideband<B> {
    pub time: u64,
    pub cpu: Option<u32>,
    pub event: Event,
    pub bytes: B,
}

/// The namespaces of an [`Event::Namespaces`], in the kernel's order and however many it reports.
pub fn links(bytes: &[u8]) -> impl Iterator<Item = Link> + '_ {
    let mut cursor = Cursor::new(bytes);
    std::iter::from_fn(move || Some(Link { dev: cursor.u64()?, inode: cursor.u64()? }))
}

impl Layout {
    /// Decodes a record other than a sample. Unknown kinds, data mappings and malformed bodies give `None`.
    pub fn sideband<'a>(&self, header: Header, body: &'a [u8]) -> Option<Sideband<&'a [u8]>> {
        let (body, actor, mut time, cpu) = self.split_trailer(body)?;
        let mut cursor = Cursor::new(body);
        let mut bytes: &[u8] = &[];
        let event = match header.kind {
            kind::FORK | kind::EXIT => {
                let [pid, parent_pid, tid, parent_tid] =
                    [cursor.u32()?, cursor.u32()?, cursor.u32()?, cursor.u32()?];
                if !self.trailer {
                    time = cursor.u64()?;
                }
                match header.kind {
                    kind::FORK => Event::Fork { pid, tid, parent_pid, parent_tid },
                    _ => Event::Exit { pid, tid, parent_pid },
                }
            }
            kind::COMM => {
                let (pid, tid) = (cursor.u32()?, cursor.u32()?);
                bytes = cursor.text();
                Event::Comm { pid, tid, exec: header.misc & misc::COMM_EXEC != 0 }
            }
            kind::MMAP | kind::MMAP2 if header.misc & misc::MMAP_DATA == 0 => {
                let (pid, tid) = (cursor.u32()?, cursor.u32()?);
                let [start, length, offset] = [cursor.u64()?, cursor.u64()?, cursor.u64()?];
                let mut file = FileId::default();
                // The build id bit is ignored: nsrecord never asks for ids, and Linux 5.12 leaked the bit
                // from other programs' events into records that hold a device and an inode.
                if header.kind == kind::MMAP2 {
                    file =
                        FileId { major: cursor.u32()?, minor: cursor.u32()?, inode: cursor.u64()? };
                    cursor.take(16)?;
                }
                bytes = cursor.text();
                Event::Map { pid, tid, start, length, offset, file }
            }
            kind::NAMESPACES => {
                let (pid, tid, count) = (cursor.u32()?, cursor.u32()?, cursor.u64()?);
                bytes = cursor.take_words(count.checked_mul(2)?)?;
                Event::Namespaces { pid, tid, forked: actor != tid && actor != NO_TASK }
            }
            kind::CGROUP => {
                let id = cursor.u64()?;
                bytes = cursor.text();
                Event::Cgroup { id }
            }
            kind::KSYMBOL => {
                let (start, length, _kind, flags) =
                    (cursor.u64()?, cursor.u32()?, cursor.u16()?, cursor.u16()?);
                bytes = cursor.text();
                Event::KernelSymbol { start, length: length.into(), removed: flags & 1 != 0 }
            }
            kind::LOST => Event::Lost { id: cursor.u64()?, count: cursor.u64()? },
            kind::LOST_SAMPLES => Event::LostSamples { count: cursor.u64()? },
            kind::THROTTLE | kind::UNTHROTTLE => {
                time = cursor.u64()?;
                Event::Throttle { id: cursor.u64()?, throttled: header.kind == kind::THROTTLE }
            }
            _ => return None,
        };
        Some(Sideband { time, cpu, event, bytes })
    }

    /// The body without its trailer, then the trailer's tid, time and CPU.
    fn split_trailer<'a>(&self, body: &'a [u8]) -> Option<(&'a [u8], u32, u64, Option<u32>)> {
        if !self.trailer {
            return Some((body, NO_TASK, 0, None));
        }
        let ids = field::ID | field::STREAM_ID;
        let size = self.size_of(field::TID | field::TIME | ids | field::CPU | field::IDENTIFIER);
        let (body, trailer) = body.split_at(body.len().checked_sub(size as usize)?);
        let mut cursor = Cursor::new(trailer);
        let tid = if self.has(field::TID) { cursor.u32().and(cursor.u32())? } else { NO_TASK };
        let time = if self.has(field::TIME) { cursor.u64()? } else { 0 };
        cursor.take(self.size_of(ids))?;
        let cpu = if self.has(field::CPU) { cursor.u32() } else { None };
        Some((body, tid, time, cpu))
    }
}
