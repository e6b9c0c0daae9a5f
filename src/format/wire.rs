//! How numbers, columns and records become bytes. This is the only file that uses bincode.
//!
//! [`PayloadWriter`] appends records to a chunk's payload, and [`WireReader`] reads them back.

use super::DecodeError;
use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use serde::{Serialize, de::DeserializeOwned};

/// Without a limit, a forged length of ten bytes makes bincode abort the process.
const BINCODE: Configuration<LittleEndian, Varint, Limit<{ 1 << 20 }>> =
    bincode::config::standard().with_limit();

/// The bit of a record's kind that forbids a reader to skip it.
const CRITICAL_BIT: u64 = 1;

/// The fields of one kind of record. More may be appended, which older readers leave unread.
pub trait Record: Serialize + DeserializeOwned {
    /// The number that identifies the kind in a file.
    const KIND: u64;
}

/// Appends `value` as unsigned LEB128.
#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Returns how many bytes [`put_varint`] takes for `value`.
fn varint_size(value: usize) -> usize {
    value.max(1).ilog2() as usize / 7 + 1
}

/// Returns a code for a wrapping difference that is small if the difference is, in either
/// direction.
#[inline]
pub fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

/// Returns the difference whose [`zigzag`] code is `code`.
#[inline]
pub fn unzigzag(code: u64) -> u64 {
    (code >> 1) ^ (code & 1).wrapping_neg()
}

/// A codec for a column in which each number is stored as its distance from the one before.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeltaCodec {
    previous: u64,
}

impl DeltaCodec {
    /// Creates a codec whose first number is stored as its distance from `base`.
    pub fn starting_at(base: u64) -> Self {
        Self { previous: base }
    }

    /// Returns the code for the next number.
    #[inline]
    pub fn encode(&mut self, value: u64) -> u64 {
        let code = zigzag(value.wrapping_sub(self.previous));
        self.previous = value;
        code
    }

    /// Returns the number for the next code.
    #[inline]
    pub fn decode(&mut self, code: u64) -> u64 {
        self.previous = self.previous.wrapping_add(unzigzag(code));
        self.previous
    }
}

/// A codec for ids of which many are new, and so just above the highest so far.
///
/// `docs/format.md` calls its code a rising id.
#[derive(Clone, Copy, Debug, Default)]
pub struct RisingIdCodec {
    highest: u32,
}

impl RisingIdCodec {
    /// Creates a codec for which the ids up to `highest` are not new.
    pub fn above(highest: u32) -> Self {
        Self { highest }
    }

    /// Returns the code for the next id.
    #[inline]
    pub fn encode(&mut self, id: u32) -> u64 {
        if id <= self.highest {
            return u64::from(id) << 1;
        }
        let skipped = id - self.highest - 1;
        self.highest = id;
        u64::from(skipped) << 1 | 1
    }

    /// Returns the id for the next code.
    #[inline]
    pub fn decode(&mut self, code: u64) -> Result<u32, DecodeError> {
        if code & 1 == 0 {
            return to_u32(code >> 1);
        }
        self.highest = to_u32(u64::from(self.highest) + (code >> 1) + 1)?;
        Ok(self.highest)
    }
}

/// The uncompressed payload of a chunk that is being written.
#[derive(Default)]
pub struct PayloadWriter {
    bytes: Vec<u8>,
    column_starts: Vec<usize>,
    /// The fields of the current record, whose size must be written before them.
    fields: Vec<u8>,
}

impl PayloadWriter {
    /// Appends a record that has only fields.
    pub fn record<R: Record>(&mut self, record: &R) {
        self.block::<R, &[u8]>(record, &[]);
    }

    /// Appends a record made of the fields of `head`, and of `columns`, each after its size.
    pub fn block<R: Record, C: AsRef<[u8]>>(&mut self, head: &R, columns: &[C]) {
        self.fields.clear();
        bincode::serde::encode_into_std_write(head, &mut self.fields, BINCODE)
            .expect("records are plain data, and a Vec takes any write");
        let column_sizes = columns.iter().map(|column| column.as_ref().len());
        let columns_size: usize = column_sizes.map(|size| varint_size(size) + size).sum();
        put_varint(&mut self.bytes, R::KIND);
        put_varint(&mut self.bytes, (self.fields.len() + columns_size) as u64);
        self.bytes.extend(&self.fields);
        for column in columns {
            put_varint(&mut self.bytes, column.as_ref().len() as u64);
            self.column_starts.push(self.bytes.len());
            self.bytes.extend(column.as_ref());
        }
    }

    /// Appends the records of `other`.
    pub fn append(&mut self, other: &Self) {
        let offset = self.bytes.len();
        self.column_starts.extend(other.column_starts.iter().map(|start| offset + start));
        self.bytes.extend(&other.bytes);
    }

    /// Returns what has been appended.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the offsets at which columns start, so that the compressor can adapt to each.
    pub fn column_starts(&self) -> &[usize] {
        &self.column_starts
    }

    /// Empties it, and keeps the memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.column_starts.clear();
    }
}

/// A record whose body has not been decoded.
pub struct RawRecord<'a> {
    pub kind: u64,
    pub body: WireReader<'a>,
}

impl RawRecord<'_> {
    /// Skips a record of a kind that this release does not know, or fails if that is forbidden.
    pub fn skip(self) -> Result<(), DecodeError> {
        if self.kind & CRITICAL_BIT == 0 { Ok(()) } else { Err(DecodeError::TooNew) }
    }
}

/// A reader of a payload, a record's body or a column, front to back.
#[derive(Clone, Copy, Debug)]
pub struct WireReader<'a>(&'a [u8]);

impl<'a> WireReader<'a> {
    /// Creates a reader at the start of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Returns the bytes that have not been read.
    pub fn rest(self) -> &'a [u8] {
        self.0
    }

    /// Reads one byte.
    #[inline]
    pub fn byte(&mut self) -> Result<u8, DecodeError> {
        self.0.split_off_first().copied().ok_or(DecodeError::Malformed)
    }

    /// Reads an unsigned LEB128 number.
    #[inline]
    pub fn varint(&mut self) -> Result<u64, DecodeError> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(DecodeError::Malformed)
    }

    /// Reads an unsigned LEB128 number that must fit in 32 bits.
    #[inline]
    pub fn varint_u32(&mut self) -> Result<u32, DecodeError> {
        to_u32(self.varint()?)
    }

    /// Reads `length` bytes.
    #[inline]
    pub fn take(&mut self, length: u64) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..length as usize).ok_or(DecodeError::Malformed)
    }

    /// Reads a size and then that many bytes.
    pub fn sized_bytes(&mut self) -> Result<&'a [u8], DecodeError> {
        let length = self.varint()?;
        self.take(length)
    }

    /// Reads `N` columns, and returns a reader for each.
    pub fn columns<const N: usize>(&mut self) -> Result<[Self; N], DecodeError> {
        let mut columns = [Self(&[]); N];
        for column in &mut columns {
            *column = Self(self.sized_bytes()?);
        }
        Ok(columns)
    }

    /// Reads a column that a record need not have at its end.
    pub fn optional_column(&mut self) -> Result<Option<Self>, DecodeError> {
        Ok(if self.0.is_empty() { None } else { Some(Self(self.sized_bytes()?)) })
    }

    /// Reads the next record of a payload, or returns `None` at its end.
    pub fn next_record(&mut self) -> Result<Option<RawRecord<'a>>, DecodeError> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let kind = self.varint()?;
        Ok(Some(RawRecord { kind, body: Self(self.sized_bytes()?) }))
    }

    /// Reads the fields at the start of a record's body.
    pub fn fields<R: DeserializeOwned>(&mut self) -> Result<R, DecodeError> {
        let (record, size) = bincode::serde::decode_from_slice(self.0, BINCODE)
            .map_err(|_| DecodeError::Malformed)?;
        self.0 = &self.0[size..];
        Ok(record)
    }
}

/// Returns a number from a file that must fit in 32 bits.
#[inline]
pub fn to_u32(value: u64) -> Result<u32, DecodeError> {
    u32::try_from(value).map_err(|_| DecodeError::Malformed)
}

/// Returns the `count` consecutive ids from `first` on, unless they pass 32 bits.
pub fn id_range(first: u32, count: u32) -> Result<std::ops::Range<u32>, DecodeError> {
    Ok(first..first.checked_add(count).ok_or(DecodeError::Malformed)?)
}
