//! The page's primitive types.

/// Bytes that are read front to back. Reading past their end panics.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the bytes that have not been read.
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    pub fn take(&mut self, size: u64) -> &'a [u8] {
        self.0.split_off(..size as usize).expect("more bytes")
    }

    /// Reads a little-endian number of `size` bytes.
    pub fn fixed(&mut self, size: u64) -> u64 {
        self.take(size).iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn byte(&mut self) -> u64 {
        self.fixed(1)
    }

    pub fn bool(&mut self) -> bool {
        match self.byte() {
            0 => false,
            1 => true,
            other => panic!("{other} is no bool"),
        }
    }

    pub fn varint(&mut self) -> u64 {
        let byte = self.byte();
        if byte < 128 { byte } else { (byte - 128) | self.varint() << 7 }
    }

    /// Reads a `zigzag`, and returns `base` plus that.
    pub fn zigzag_from(&mut self, base: u64) -> u64 {
        add_zigzag(base, self.varint())
    }

    pub fn num(&mut self) -> u64 {
        match self.byte() {
            small @ ..251 => small,
            251 => self.fixed(2),
            252 => self.fixed(4),
            253 => self.fixed(8),
            other => panic!("no num starts with {other}"),
        }
    }

    pub fn bytes(&mut self) -> &'a [u8] {
        let size = self.num();
        self.take(size)
    }

    /// Reads `text`, or `bytes` as text.
    pub fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes()).into()
    }

    pub fn optional<T>(&mut self, read: impl Fn(&mut Self) -> T) -> Option<T> {
        if self.bool() { Some(read(self)) } else { None }
    }

    pub fn list<T>(&mut self, read: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.num()).map(|_| read(self)).collect()
    }

    /// Reads a `varint` size and that many bytes, as a record's body and a column are stored.
    pub fn sized(&mut self) -> Self {
        let size = self.varint();
        Self(self.take(size))
    }

    pub fn columns<const N: usize>(&mut self) -> [Self; N] {
        std::array::from_fn(|_| self.sized())
    }
}

/// Asserts that every value of these columns has been read.
#[track_caller]
pub fn assert_exhausted<const N: usize>(columns: [Input<'_>; N]) {
    assert!(columns.iter().all(Input::is_empty), "a column has more than the page says");
}

/// Returns `base` plus the signed number whose zigzag code is `code`, wrapping at 64 bits.
pub fn add_zigzag(base: u64, code: u64) -> u64 {
    base.wrapping_add((code >> 1) ^ (code & 1).wrapping_neg())
}

/// Returns the rising id that `code` stands for, and updates `highest`.
pub fn rising_id(code: u64, highest: &mut u64) -> u64 {
    if code.is_multiple_of(2) {
        return code / 2;
    }
    *highest += code / 2 + 1;
    *highest
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
