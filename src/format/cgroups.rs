//! The columns of [`Cgroup`]s.
//!
//! A container's 64-digit id is most of what a brief container costs. So the id is cut out of the
//! cgroup's path and stored as 32 bytes, and the container's own record only refers to it.

use super::records::{Cgroup, CgroupBlock};
use super::wire::{DeltaCodec, PayloadWriter, WireReader, put_varint, to_u32};
use super::{CgroupId, DecodeError};
use crate::model::MonotonicNs;
use crate::util::text;
use std::ops::Range;

const ID_DIGITS: usize = 64;
/// What stands for the id: in a stored path, and as the id of the container of that cgroup.
/// No real path has a zero byte.
pub const ID_PLACEHOLDER: &str = "\0";

/// Returns the first 64 digits of the last sequence of at least that many hexadecimal digits.
fn find_id(path: &[u8]) -> Option<Range<usize>> {
    let digits = path
        .rsplit(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        .find(|digits| digits.len() >= ID_DIGITS)?;
    let start = digits.as_ptr().addr() - path.as_ptr().addr();
    Some(start..start + ID_DIGITS)
}

/// Returns the id that is stored apart from the rest of `path`, if it has one.
pub fn id_in(path: &[u8]) -> Option<&[u8]> {
    find_id(path).map(|range| &path[range])
}

/// The state of the numbers that are stored as distances from the previous cgroup's.
#[derive(Default)]
struct Deltas {
    id: DeltaCodec,
    parent: DeltaCodec,
    kernel_id: DeltaCodec,
    created: DeltaCodec,
}

/// Appends one record with `cgroups`, unless there are none.
pub fn write(cgroups: &[Cgroup], payload: &mut PayloadWriter) {
    if cgroups.is_empty() {
        return;
    }
    let [mut paths, mut numbers, mut times, mut ids] = [const { Vec::new() }; 4];
    let mut deltas = Deltas::default();
    for cgroup in cgroups {
        put_varint(&mut numbers, deltas.id.encode(cgroup.id.0.into()));
        put_varint(&mut numbers, deltas.parent.encode(cgroup.parent.0.into()));
        put_varint(&mut numbers, deltas.kernel_id.encode(cgroup.kernel_id.unwrap_or(0)));
        let time_code = match cgroup.created {
            Some(time) => deltas.created.encode(time.0).saturating_add(1),
            None => 0,
        };
        put_varint(&mut times, time_code);
        let mut path = cgroup.path.clone().unwrap_or_default();
        if let Some(id) = find_id(&path) {
            for digits in path[id.clone()].chunks(2) {
                ids.push(text::hex_digit_value(digits[0]) << 4 | text::hex_digit_value(digits[1]));
            }
            path.splice(id, ID_PLACEHOLDER.bytes());
        }
        put_varint(&mut paths, path.len() as u64);
        paths.extend(path);
    }
    payload.block(&CgroupBlock { count: cgroups.len() as u32 }, &[paths, numbers, times, ids]);
}

/// Decodes the body of such a record, and passes each cgroup to `add`.
pub fn read(
    mut body: WireReader<'_>,
    mut add: impl FnMut(Cgroup) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    let head: CgroupBlock = body.fields()?;
    let [mut paths, mut numbers, mut times, mut ids] = body.columns()?;
    let mut deltas = Deltas::default();
    for _ in 0..head.count {
        let id = CgroupId(to_u32(deltas.id.decode(numbers.varint()?))?);
        let parent = CgroupId(to_u32(deltas.parent.decode(numbers.varint()?))?);
        let kernel_id = deltas.kernel_id.decode(numbers.varint()?);
        let time_code = times.varint()?.checked_sub(1);
        let mut path = paths.sized_bytes()?.to_vec();
        if let Some(index) = path.iter().position(|&byte| byte == 0) {
            path.splice(index..=index, text::hex(ids.take(ID_DIGITS as u64 / 2)?).bytes());
        }
        add(Cgroup {
            id,
            parent,
            kernel_id: (kernel_id != 0).then_some(kernel_id),
            path: (!path.is_empty()).then_some(path),
            created: time_code.map(|code| MonotonicNs(deltas.created.decode(code))),
        })?;
    }
    Ok(())
}
