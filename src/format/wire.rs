//! Numbers, columns and record envelopes. The only file that knows bincode.

use super::Fault;
use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use serde::{Serialize, de::DeserializeOwned};

/// Without a limit, a forged length of ten bytes makes bincode abort the process.
const BINCODE: Configuration<LittleEndian, Varint, Limit<{ 1 << 20 }>> =
    bincode::config::standard().with_limit();

/// A record body that serde describes. It may grow by fields at its end, which older readers leave unread.
pub trait Entry: Serialize + DeserializeOwned {
    const KIND: u64;
}

/// The bit of a record's kind that forbids skipping it.
pub const ESSENTIAL: u64 = 1;

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

#[inline]
pub fn unzigzag(code: u64) -> u64 {
    (code >> 1) ^ (code & 1).wrapping_neg()
}

/// The payload of a frame under construction.
#[derive(Default)]
pub struct Payload {
    pub bytes: Vec<u8>,
    /// Where the kind of data changes, so that the compressor can fit its tables to each part.
    pub breaks: Vec<usize>,
    scratch: Vec<u8>,
}

impl Payload {
    pub fn entry<E: Entry>(&mut self, entry: &E) {
        self.block::<E, &[u8]>(entry, &[]);
    }

    /// Adds a record made of `head` and columns that each have their length in front.
    pub fn block<E: Entry, C: AsRef<[u8]>>(&mut self, head: &E, columns: &[C]) {
        self.scratch.clear();
        bincode::serde::encode_into_std_write(head, &mut self.scratch, BINCODE)
            .expect("entries are plain data, and a Vec takes any write");
        let framed = |column: &C| {
            column.as_ref().len() + column.as_ref().len().max(1).ilog2() as usize / 7 + 1
        };
        put_varint(&mut self.bytes, E::KIND);
        put_varint(
            &mut self.bytes,
            (self.scratch.len() + columns.iter().map(framed).sum::<usize>()) as u64,
        );
        self.bytes.extend(&self.scratch);
        for column in columns {
            put_varint(&mut self.bytes, column.as_ref().len() as u64);
            self.breaks.push(self.bytes.len());
            self.bytes.extend(column.as_ref());
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.breaks.clear();
    }
}

/// Reads a payload, a record's body or a column.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    pub fn byte(&mut self) -> Result<u8, Fault> {
        self.0.split_off_first().copied().ok_or(Fault::Malformed)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64, Fault> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Fault::Malformed)
    }

    #[inline]
    pub fn id(&mut self) -> Result<u32, Fault> {
        narrow(self.varint()?)
    }

    #[inline]
    pub fn take(&mut self, length: u64) -> Result<&'a [u8], Fault> {
        self.0.split_off(..length as usize).ok_or(Fault::Malformed)
    }

    pub fn column(&mut self) -> Result<Self, Fault> {
        let length = self.varint()?;
        self.take(length).map(Self)
    }

    pub fn columns<const N: usize>(&mut self) -> Result<[Self; N], Fault> {
        let mut columns = [Self(&[]); N];
        for column in &mut columns {
            *column = self.column()?;
        }
        Ok(columns)
    }

    /// The next record's kind and body.
    pub fn record(&mut self) -> Result<Option<(u64, Self)>, Fault> {
        if self.0.is_empty() { Ok(None) } else { Ok(Some((self.varint()?, self.column()?))) }
    }

    pub fn entry<E: Entry>(&mut self) -> Result<E, Fault> {
        let (entry, used) =
            bincode::serde::decode_from_slice(self.0, BINCODE).map_err(|_| Fault::Malformed)?;
        self.0 = &self.0[used..];
        Ok(entry)
    }
}

#[inline]
pub fn narrow(value: u64) -> Result<u32, Fault> {
    u32::try_from(value).map_err(|_| Fault::Malformed)
}

/// What to do about a record of a kind that this release does not know.
pub fn skip_unknown(kind: u64) -> Result<(), Fault> {
    if kind & ESSENTIAL == 0 { Ok(()) } else { Err(Fault::TooNew) }
}
