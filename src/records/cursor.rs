//! Bounds-checked reading of native-endian fields.

use crate::model::{MonotonicNs, Pid, TaskId, Tid};
use crate::util::text;

/// A reader of fields, front to back. Every method returns `None` instead of passing the end.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    /// Creates a cursor at the start of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Returns the bytes that have not been read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    /// Reads `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk::<N>()?;
        self.0 = rest;
        Some(*head)
    }

    /// Reads a 16-bit number.
    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_ne_bytes)
    }

    /// Reads a 32-bit number.
    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_ne_bytes)
    }

    /// Reads a 64-bit number.
    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_ne_bytes)
    }

    /// Reads a timestamp.
    #[inline]
    pub fn time(&mut self) -> Option<MonotonicNs> {
        self.u64().map(MonotonicNs)
    }

    /// Reads a pid and then a tid.
    #[inline]
    pub fn task(&mut self) -> Option<TaskId> {
        Some(TaskId { pid: Pid(self.u32()?), tid: Tid(self.u32()?) })
    }

    /// Reads `length` bytes.
    #[inline]
    pub fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        let (head, rest) = self.0.split_at_checked(usize::try_from(length).ok()?)?;
        self.0 = rest;
        Some(head)
    }

    /// Reads the bytes of `count` 64-bit words.
    #[inline]
    pub fn take_words(&mut self, count: u64) -> Option<&'a [u8]> {
        self.take(count.checked_mul(8)?)
    }

    /// Returns the bytes up to the next NUL or the end, without moving.
    pub fn peek_c_string(&self) -> &'a [u8] {
        text::until_nul(self.0)
    }
}

/// Returns the native-endian 64-bit words of `bytes`.
#[inline]
pub fn words(bytes: &[u8]) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + '_ {
    let (words, _rest) = bytes.as_chunks::<8>();
    words.iter().map(|word| u64::from_ne_bytes(*word))
}

/// Returns the bytes of native-endian 64-bit words. This is the reverse of [`words`].
#[cfg(any(feature = "export", feature = "testing"))]
pub fn bytes_of(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_ne_bytes).collect()
}

/// Returns the word that two consecutive 32-bit fields fill on a little-endian host.
#[cfg(any(feature = "export", feature = "testing"))]
pub fn pack_u32s(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}
