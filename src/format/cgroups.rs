//! Cgroups as columns. A container's 64-digit id is most of what a brief one costs, so it is stored once, as 32 bytes.

use super::Fault;
use super::entries::{Cgroup, CgroupBlock};
use super::wire::{Input, Payload, narrow, put_varint, unzigzag, zigzag};
use crate::text;
use std::mem::replace;
use std::ops::Range;

const DIGITS: usize = 64;
/// In a path it stands for a packed id, and as a container's id for the one in its cgroup's path.
pub const MARK: &str = "\0";

/// The start of the last long enough run of digits.
fn find(path: &[u8]) -> Option<Range<usize>> {
    let run = path
        .rsplit(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        .find(|run| run.len() >= DIGITS)?;
    let start = run.as_ptr() as usize - path.as_ptr() as usize;
    Some(start..start + DIGITS)
}

pub fn id_in(path: &[u8]) -> Option<&[u8]> {
    find(path).map(|id| &path[id])
}

/// No path has a zero byte.
pub fn write(cgroups: &[Cgroup], payload: &mut Payload) {
    if cgroups.is_empty() {
        return;
    }
    let ([mut numbers, mut paths, mut times, mut ids], mut last) =
        ([const { Vec::new() }; 4], [0_u64; 4]);
    for Cgroup { id, parent, kernel_id, path, created } in cgroups {
        for (value, last) in
            [u64::from(*id), u64::from(*parent), *kernel_id].into_iter().zip(&mut last)
        {
            put_varint(&mut numbers, zigzag(value.wrapping_sub(replace(last, value))));
        }
        put_varint(
            &mut times,
            created.map_or(0, |time| {
                zigzag(time.wrapping_sub(replace(&mut last[3], time))).saturating_add(1)
            }),
        );
        let mut stored = path.clone().unwrap_or_default();
        if let Some(id) = find(&stored) {
            let value = |digit: u8| (digit & 15) + 9 * (digit >> 6);
            ids.extend(
                stored[id.clone()].chunks(2).map(|pair| value(pair[0]) << 4 | value(pair[1])),
            );
            stored.splice(id, MARK.bytes());
        }
        put_varint(&mut paths, stored.len() as u64);
        paths.extend(stored);
    }
    payload.block(&CgroupBlock { count: cgroups.len() as u32 }, &[paths, numbers, times, ids]);
}

pub fn read(
    mut body: Input<'_>,
    mut add: impl FnMut(Cgroup) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let head: CgroupBlock = body.entry()?;
    let ([mut paths, mut numbers, mut times, mut ids], mut last) = (body.columns()?, [0_u64; 4]);
    for _ in 0..head.count {
        for last in &mut last[..3] {
            *last = last.wrapping_add(unzigzag(numbers.varint()?));
        }
        let created =
            times.varint()?.checked_sub(1).map(|code| last[3].wrapping_add(unzigzag(code)));
        last[3] = created.unwrap_or(last[3]);
        let mut path = paths.column()?.0.to_vec();
        if let Some(at) = path.iter().position(|&byte| byte == 0) {
            path.splice(at..=at, text::hex(ids.take(DIGITS as u64 / 2)?).bytes());
        }
        add(Cgroup {
            id: narrow(last[0])?,
            parent: narrow(last[1])?,
            kernel_id: last[2],
            path: (!path.is_empty()).then_some(path),
            created,
        })?;
    }
    Ok(())
}
