//! [`Names`], which keeps one copy of each path and of each inlined function's name.

use crate::binaries::HeapSize;
use crate::format::SourceName;
use crate::symbols::table::MAX_NAME_BYTES;
use foldhash::HashSet;

/// About what a name takes in memory beside its bytes.
const OVERHEAD_BYTES: usize = 56;
/// Beyond this size the set starts anew, and a name can then have a second copy.
const MAX_BYTES: usize = 8 << 20;

/// The names that lookups in one file have returned.
#[derive(Default)]
pub struct Names {
    known: HashSet<SourceName>,
    bytes: usize,
}

impl Names {
    /// Returns the shared copy of `name`, unless that is empty. A very long one is cut.
    pub fn intern(&mut self, name: &[u8]) -> Option<SourceName> {
        let name = &name[..name.len().min(MAX_NAME_BYTES)];
        if name.is_empty() {
            return None;
        }
        if let Some(known) = self.known.get(name) {
            return Some(known.clone());
        }
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        let name = SourceName::from(name);
        self.bytes += name.len() + OVERHEAD_BYTES;
        self.known.insert(name.clone());
        Some(name)
    }

    /// Like [`Self::intern`], but without the hash that ends a Rust symbol. No report shows it, it
    /// does not compress, and it differs for each instance of a generic function.
    pub fn intern_function(&mut self, symbol: &[u8]) -> Option<SourceName> {
        if let Some((path, [b'1', b'7', b'h', digits @ .., b'E'])) = symbol.split_last_chunk::<20>()
            && path.starts_with(b"_ZN")
            && digits.iter().all(u8::is_ascii_hexdigit)
        {
            return self.intern(&[path, b"E"].concat());
        }
        self.intern(symbol)
    }
}

impl HeapSize for Names {
    fn heap_size(&self) -> usize {
        self.bytes
    }
}
