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

    /// Takes the stream for a method's line table, and returns the line of the bytecode at `index`.
    pub fn line_of(mut self, index: i32) -> Option<u32> {
        const END: u8 = 0;
        const LONG_FORM: u8 = 0xff;
        let mut start = 0_i32;
        let mut line = 0_i32;
        // The entries are in any order. The one that starts last before the bytecode counts.
        let mut best: Option<[i32; 2]> = None;
        while let Some(byte) = self.byte().filter(|&byte| byte != END) {
            let [start_delta, line_delta] = match byte {
                LONG_FORM => [self.signed()?, self.signed()?],
                _ => [i32::from(byte >> 3), i32::from(byte & 7)],
            };
            start = start.wrapping_add(start_delta);
            line = line.wrapping_add(line_delta);
            if start == index {
                return line.try_into().ok();
            }
            if start < index && best.is_none_or(|[best_start, _]| start >= best_start) {
                best = Some([start, line]);
            }
        }
        best?[1].try_into().ok()
    }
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
    fn a_bytecode_has_the_line_of_the_last_entry_before_it() {
        // The bytecodes 0, 4 and 9 start the lines 30, 32 and 31.
        let table = [0xff, 0, 60, 4 << 3 | 2, 0xff, 10, 1, 0];
        let lines = [0, 3, 4, 8, 9, 99].map(|index| Stream::new(&table, 17).line_of(index));
        assert_eq!(lines, [30, 30, 32, 32, 31, 31].map(Some));
    }
}
