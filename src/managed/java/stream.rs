//! HotSpot's compressed numbers, in which it keeps scopes and line tables.

/// A reader of a `CompressedStream`.
pub struct Stream<'a> {
    bytes: &'a [u8],
    /// How many of the lowest values a byte of a number never has. From 20 on, that is zero.
    excluded: u32,
}

impl<'a> Stream<'a> {
    /// Creates a reader of `bytes`, which a VM of this version has written.
    pub fn new(bytes: &'a [u8], major_version: u8) -> Self {
        Self { bytes, excluded: u32::from(major_version >= 20) }
    }

    fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    /// Reads a number of up to five bytes, each of which is worth 64 times the one before it.
    pub fn unsigned(&mut self) -> Option<u32> {
        const FIRST_CONTINUING_BYTE: u8 = 192;
        let mut sum = 0_u32;
        for index in 0..5 {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte).checked_sub(self.excluded)? << (6 * index));
            if byte < FIRST_CONTINUING_BYTE {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i32> {
        let value = self.unsigned()?;
        Some((value >> 1) as i32 ^ -((value & 1) as i32))
    }

    /// Takes the stream for a method's line table, and returns its entries by their first bytecodes.
    pub fn line_starts(mut self) -> Vec<LineStart> {
        const END: u8 = 0;
        const LONG_FORM: u8 = 0xff;
        let mut entries = Vec::new();
        let mut entry = LineStart { index: 0, line: 0 };
        while let Some(byte) = self.byte().filter(|&byte| byte != END) {
            let deltas = match byte {
                LONG_FORM => self.signed().zip(self.signed()),
                _ => Some((i32::from(byte >> 3), i32::from(byte & 7))),
            };
            let Some((index_delta, line_delta)) = deltas else { break };
            entry.index = entry.index.wrapping_add(index_delta as u16);
            entry.line = entry.line.wrapping_add(line_delta as u16);
            entries.push(entry);
        }
        entries.sort_by_key(|entry| entry.index);
        entries.dedup_by_key(|entry| entry.index);
        entries
    }
}

/// The index of the bytecode with which a line starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineStart {
    pub index: u16,
    pub line: u16,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_versions_never_write_a_zero() {
        assert_eq!(Stream::new(&[191], 17).unsigned(), Some(191));
        assert_eq!(Stream::new(&[200, 2], 17).unsigned(), Some(200 + 2 * 64));
        assert_eq!(Stream::new(&[191], 21).unsigned(), Some(190));
        assert_eq!(Stream::new(&[200, 2], 21).unsigned(), Some(199 + 64));
        assert_eq!(Stream::new(&[0], 21).unsigned(), None);
        assert_eq!(Stream::new(&[200], 17).unsigned(), None);
    }

    #[test]
    fn a_line_table_has_a_short_and_a_long_form() {
        let table = [0xff, 0, 60, 4 << 3 | 2, 0xff, 10, 1, 0];
        let expected = [(0, 30), (4, 32), (9, 31)].map(|(index, line)| LineStart { index, line });
        assert_eq!(Stream::new(&table, 17).line_starts(), expected);
    }
}
