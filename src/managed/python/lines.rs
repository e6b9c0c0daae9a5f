//! The line of an instruction, by a code object's `co_linetable`.
//!
//! CPython describes the two formats in `Objects/lnotab_notes.txt` and `Objects/locations.md`.

/// Returns the line of the instruction `offset` bytes into code of Python 3.10.
pub fn in_line_table(table: &[u8], first_line: i32, offset: u64) -> Option<i32> {
    const NO_LINE: i8 = -128;
    let mut line = first_line;
    let mut end = 0;
    for &[size, delta] in table.as_chunks().0 {
        let delta = Some(delta as i8).filter(|&delta| delta != NO_LINE);
        line = line.wrapping_add(delta.unwrap_or(0).into());
        end += u64::from(size);
        if offset < end {
            return delta.map(|_| line);
        }
    }
    None
}

/// Returns the line of the instruction `offset` bytes into code of Python 3.11 or later.
pub fn in_location_table(table: &[u8], first_line: i32, offset: u64) -> Option<i32> {
    let mut line = first_line;
    let mut end = 0;
    // Only the first byte of an entry has its top bit set.
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let delta = match entry[0] >> 3 & 0xf {
            0..=9 => Some(0),
            form @ 10..=12 => Some(i32::from(form) - 10),
            13 | 14 => Some(signed_varint(&entry[1..])),
            _ => None,
        };
        line = line.wrapping_add(delta.unwrap_or(0));
        end += 2 * (u64::from(entry[0] & 7) + 1);
        if offset < end {
            return delta.map(|_| line);
        }
    }
    None
}

/// Returns the number at the start of `bytes`, which has six bits in each and its sign lowest.
fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(5).enumerate() {
        value |= i32::from(byte & 0x3f) << (6 * index);
        if byte & 0x40 == 0 {
            break;
        }
    }
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}
