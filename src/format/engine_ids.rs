//! Stores a container's 64-digit id as its 32 bytes, and once. It is most of what a brief container costs.

use crate::text;
use std::ops::Range;

const DIGITS: usize = 64;
/// In a path it stands before a packed id, and as a container's id for the one in its cgroup's path.
pub const MARK: &str = "\0";

/// The start of the last long enough run of digits.
fn find(path: &[u8]) -> Option<Range<usize>> {
    let run = path.rsplit(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'f')).find(|run| run.len() >= DIGITS)?;
    let start = run.as_ptr() as usize - path.as_ptr() as usize;
    Some(start..start + DIGITS)
}

pub fn id_in(path: &[u8]) -> Option<&[u8]> {
    find(path).map(|id| &path[id])
}

/// `path` has no zero byte.
pub fn pack(path: &[u8]) -> Vec<u8> {
    let Some(id) = find(path) else { return path.into() };
    let value = |digit: u8| (digit & 15) + 9 * (digit >> 6);
    let bytes: Vec<u8> = path[id.clone()].chunks(2).map(|pair| value(pair[0]) << 4 | value(pair[1])).collect();
    [&path[..id.start], MARK.as_bytes(), &bytes, &path[id.end..]].concat()
}

pub fn unpack(path: Vec<u8>) -> Vec<u8> {
    let unpacked = || {
        let (head, rest) = path.split_at(path.iter().position(|&byte| byte == 0)?);
        let (id, tail) = rest[1..].split_at_checked(DIGITS / 2)?;
        Some([head, text::hex(id).as_bytes(), tail].concat())
    };
    unpacked().unwrap_or(path)
}
