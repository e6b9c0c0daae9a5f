//! The columns of [`TaskEntry`]s: forks, execs, exits and the like.
//!
//! They are for `dump` and the perf export. No sample depends on them.

use super::records::TaskEventBlock;
use super::wire::{DeltaCodec, PayloadWriter, WireReader, put_varint, unzigzag, zigzag};
use super::{BinaryId, CommId, DecodeError, NamespaceSetId};
use crate::model::{MonotonicNs, Pid, TaskId, Tid};

/// Something that happened to a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskEvent {
    Fork {
        parent: TaskId,
    },
    Exit,
    /// It changed its name without an exec.
    Comm {
        comm: CommId,
    },
    Exec {
        comm: CommId,
    },
    /// It left the namespaces that it had, or that its parent has.
    Namespaces {
        set: NamespaceSetId,
    },
    /// It was found in /proc.
    Existing {
        comm: CommId,
        set: NamespaceSetId,
    },
    /// A sample of its process hit this mapping for the first time in the segment.
    Mmap {
        binary: BinaryId,
        start: u64,
        size: u64,
        offset: u64,
    },
}

/// A [`TaskEvent`] with its time and its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskEntry {
    pub time: MonotonicNs,
    pub task: TaskId,
    pub event: TaskEvent,
}

/// The numbers of the kinds of [`TaskEvent`] in the file.
mod code {
    pub const FORK: u8 = 0;
    pub const EXIT: u8 = 1;
    pub const COMM: u8 = 2;
    pub const EXEC: u8 = 3;
    pub const NAMESPACES: u8 = 4;
    pub const EXISTING: u8 = 5;
    pub const MMAP: u8 = 6;
}

/// Numbers of mappings are rotated by this much, which makes page-aligned ones small.
const PAGE_BITS: u32 = 12;
/// A parent whose pid is less than this far below its child's is stored as that distance.
const NEAR_PARENT: u64 = 64;

/// Returns the zigzag code of `value - base`, wrapping at 32 bits.
fn difference(value: u32, base: u32) -> u64 {
    zigzag(i64::from(value.wrapping_sub(base) as i32) as u64)
}

/// Returns the value whose [`difference`] from `base` is `code`.
fn add_difference(base: u32, code: u64) -> u32 {
    base.wrapping_add(unzigzag(code) as u32)
}

/// A parent is mostly either just before its child, or the same one again and again.
fn encode_parent(parent: Pid, child: Pid) -> u64 {
    let distance = u64::from(child.0.wrapping_sub(parent.0));
    if distance < NEAR_PARENT { distance } else { u64::from(parent.0) + NEAR_PARENT }
}

fn decode_parent(code: u64, child: Pid) -> Pid {
    match code.checked_sub(NEAR_PARENT) {
        Some(parent) => Pid(parent as u32),
        None => Pid(child.0.wrapping_sub(code as u32)),
    }
}

/// Appends one record with `entries`, unless there are none.
pub fn write(entries: &[TaskEntry], chunk_start: MonotonicNs, payload: &mut PayloadWriter) {
    if entries.is_empty() {
        return;
    }
    let [mut kinds, mut tasks, mut arguments, mut high_times, mut low_times] =
        [const { Vec::new() }; 5];
    let mut times = DeltaCodec::starting_at(chunk_start.0);
    let mut mapping_starts = DeltaCodec::default();
    let mut previous_pid = Pid::ZERO;
    let mut previous_set = NamespaceSetId::default();
    for &TaskEntry { time, task, event } in entries {
        // The count of arguments lets a reader skip a kind that it does not know.
        let mut put = |code: u8, values: &[u64]| {
            kinds.push(code << 3 | values.len() as u8);
            for &value in values {
                put_varint(&mut arguments, value);
            }
        };
        match event {
            TaskEvent::Fork { parent } => {
                let parent_tid = difference(parent.tid.0, parent.pid.0);
                put(code::FORK, &[encode_parent(parent.pid, task.pid), parent_tid]);
            }
            TaskEvent::Exit => put(code::EXIT, &[]),
            TaskEvent::Comm { comm } => put(code::COMM, &[comm.0.into()]),
            TaskEvent::Exec { comm } => put(code::EXEC, &[comm.0.into()]),
            TaskEvent::Namespaces { set } => {
                put(code::NAMESPACES, &[difference(set.0, previous_set.0)]);
                previous_set = set;
            }
            TaskEvent::Existing { comm, set } => {
                put(code::EXISTING, &[comm.0.into(), set.0.into()])
            }
            TaskEvent::Mmap { binary, start, size, offset } => {
                let start = mapping_starts.encode(start.rotate_right(PAGE_BITS));
                let size = size.rotate_right(PAGE_BITS);
                put(code::MMAP, &[binary.0.into(), size, offset.rotate_right(PAGE_BITS), start]);
            }
        }
        let time_code = times.encode(time.0);
        low_times.extend((time_code as u16).to_le_bytes());
        put_varint(&mut high_times, time_code >> 16);
        put_varint(&mut tasks, difference(task.pid.0, previous_pid.0));
        put_varint(&mut tasks, difference(task.tid.0, task.pid.0));
        previous_pid = task.pid;
    }
    let head = TaskEventBlock { count: entries.len() as u32 };
    payload.block(&head, &[kinds, tasks, arguments, high_times, low_times]);
}

/// Decodes the body of such a record, and passes each entry of a known kind to `add`.
pub fn read(
    mut body: WireReader<'_>,
    chunk_start: MonotonicNs,
    mut add: impl FnMut(TaskEntry),
) -> Result<(), DecodeError> {
    let head: TaskEventBlock = body.fields()?;
    let [mut kinds, mut tasks, mut arguments, mut high_times, mut low_times] = body.columns()?;
    let mut times = DeltaCodec::starting_at(chunk_start.0);
    let mut mapping_starts = DeltaCodec::default();
    let mut pid = Pid::ZERO;
    let mut set = NamespaceSetId::default();
    for _ in 0..head.count {
        let kind_and_count = kinds.byte()?;
        let mut values = [0; 7];
        for value in &mut values[..usize::from(kind_and_count & 7)] {
            *value = arguments.varint()?;
        }
        let low_time = u16::from_le_bytes([low_times.byte()?, low_times.byte()?]);
        let time = MonotonicNs(times.decode(high_times.varint()? << 16 | u64::from(low_time)));
        pid = Pid(add_difference(pid.0, tasks.varint()?));
        let tid = Tid(add_difference(pid.0, tasks.varint()?));
        let event = match kind_and_count >> 3 {
            code::FORK => {
                let parent_pid = decode_parent(values[0], pid);
                let parent_tid = Tid(add_difference(parent_pid.0, values[1]));
                TaskEvent::Fork { parent: TaskId { pid: parent_pid, tid: parent_tid } }
            }
            code::EXIT => TaskEvent::Exit,
            code::COMM => TaskEvent::Comm { comm: CommId(values[0] as u32) },
            code::EXEC => TaskEvent::Exec { comm: CommId(values[0] as u32) },
            code::NAMESPACES => {
                set = NamespaceSetId(add_difference(set.0, values[0]));
                TaskEvent::Namespaces { set }
            }
            code::EXISTING => TaskEvent::Existing {
                comm: CommId(values[0] as u32),
                set: NamespaceSetId(values[1] as u32),
            },
            code::MMAP => TaskEvent::Mmap {
                binary: BinaryId(values[0] as u32),
                size: values[1].rotate_left(PAGE_BITS),
                offset: values[2].rotate_left(PAGE_BITS),
                start: mapping_starts.decode(values[3]).rotate_left(PAGE_BITS),
            },
            _ => continue,
        };
        add(TaskEntry { time, task: TaskId { pid, tid }, event });
    }
    Ok(())
}
