//! What happened to tasks, as columns. Samples do not depend on it.

use super::Fault;
use super::entries::TaskBlock;
use super::wire::{Input, Payload, put_varint, unzigzag, zigzag};

/// Comms, namespace sets and binaries are ids of the segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Fork {
        parent_pid: u32,
        parent_tid: u32,
    },
    Exit,
    Comm {
        comm: u32,
    },
    Exec {
        comm: u32,
    },
    /// The task left the namespaces that it had, or that its parent has.
    Namespaces {
        set: u32,
    },
    /// The task was found in /proc.
    Existing {
        comm: u32,
        set: u32,
    },
    /// Written when a sample of the process first hits the mapping.
    Map {
        binary: u32,
        start: u64,
        size: u64,
        offset: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskEntry {
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub step: Step,
}

/// Page-aligned numbers become small, and others survive.
const PAGE_BITS: u32 = 12;
const NEAR: u64 = 64;

fn difference(value: u32, base: u32) -> u64 {
    zigzag(i64::from(value.wrapping_sub(base) as i32) as u64)
}

fn add_difference(base: u32, code: u64) -> u32 {
    base.wrapping_add(unzigzag(code) as u32)
}

/// A parent is either just before its child, or one that forks again and again.
fn parent_code(parent: u32, pid: u32) -> u64 {
    Some(pid.wrapping_sub(parent).into())
        .filter(|&distance| distance < NEAR)
        .unwrap_or(u64::from(parent) + NEAR)
}

pub fn write(entries: &[TaskEntry], frame_start: u64, payload: &mut Payload) {
    if entries.is_empty() {
        return;
    }
    let [mut steps, mut time_low, mut time_high, mut tasks, mut arguments] =
        [const { Vec::new() }; 5];
    let (mut last_time, mut last_pid, mut last_set, mut last_start) = (frame_start, 0, 0, 0_u64);
    for &TaskEntry { time, pid, tid, step } in entries {
        let (code, values): (u8, &[u64]) = match step {
            Step::Fork { parent_pid, parent_tid } => {
                (0, &[parent_code(parent_pid, pid), difference(parent_tid, parent_pid)])
            }
            Step::Exit => (1, &[]),
            Step::Comm { comm } => (2, &[comm.into()]),
            Step::Exec { comm } => (3, &[comm.into()]),
            Step::Namespaces { set } => {
                (4, &[difference(set, std::mem::replace(&mut last_set, set))])
            }
            Step::Existing { comm, set } => (5, &[comm.into(), set.into()]),
            Step::Map { binary, start, size, offset } => {
                let [start, size, offset] =
                    [start, size, offset].map(|number| number.rotate_right(PAGE_BITS));
                (
                    6,
                    &[
                        binary.into(),
                        size,
                        offset,
                        zigzag(start.wrapping_sub(std::mem::replace(&mut last_start, start))),
                    ],
                )
            }
        };
        // The count of arguments lets a reader skip steps that it does not know.
        steps.push(code << 3 | values.len() as u8);
        values.iter().for_each(|&value| put_varint(&mut arguments, value));
        let elapsed = zigzag(time.wrapping_sub(last_time));
        time_low.extend((elapsed as u16).to_le_bytes());
        put_varint(&mut time_high, elapsed >> 16);
        put_varint(&mut tasks, difference(pid, last_pid));
        put_varint(&mut tasks, difference(tid, pid));
        (last_time, last_pid) = (time, pid);
    }
    payload.block(
        &TaskBlock { count: entries.len() as u32 },
        &[steps, tasks, arguments, time_high, time_low],
    );
}

pub fn read(
    mut body: Input<'_>,
    frame_start: u64,
    mut add: impl FnMut(TaskEntry),
) -> Result<(), Fault> {
    let head: TaskBlock = body.entry()?;
    let [mut steps, mut tasks, mut arguments, mut time_high, mut time_low] = body.columns()?;
    let (mut time, mut pid, mut last_set, mut last_start) = (frame_start, 0, 0, 0_u64);
    for _ in 0..head.count {
        let code = steps.byte()?;
        let mut values = [0; 7];
        for value in &mut values[..usize::from(code & 7)] {
            *value = arguments.varint()?;
        }
        let low = u16::from_le_bytes([time_low.byte()?, time_low.byte()?]);
        time = time.wrapping_add(unzigzag(time_high.varint()? << 16 | u64::from(low)));
        pid = add_difference(pid, tasks.varint()?);
        let tid = add_difference(pid, tasks.varint()?);
        let id = values[0] as u32;
        let step = match code >> 3 {
            0 => {
                let parent_pid = values[0]
                    .checked_sub(NEAR)
                    .map_or_else(|| pid.wrapping_sub(id), |parent| parent as u32);
                Step::Fork { parent_pid, parent_tid: add_difference(parent_pid, values[1]) }
            }
            1 => Step::Exit,
            2 => Step::Comm { comm: id },
            3 => Step::Exec { comm: id },
            4 => {
                last_set = add_difference(last_set, values[0]);
                Step::Namespaces { set: last_set }
            }
            5 => Step::Existing { comm: id, set: values[1] as u32 },
            6 => {
                last_start = last_start.wrapping_add(unzigzag(values[3]));
                let [start, size, offset] =
                    [last_start, values[1], values[2]].map(|number| number.rotate_left(PAGE_BITS));
                Step::Map { binary: id, start, size, offset }
            }
            _ => continue,
        };
        add(TaskEntry { time, pid, tid, step });
    }
    Ok(())
}
