//! Reading a [`Method`]: its name, its file and its lines.

use super::cache::Fingerprint;
use super::stream::{LineStart, Stream};
use super::structs::{Field, Layout, MethodLayout};
use crate::managed::memory::{Fields, Region};
use crate::managed::{MAX_NAME_BYTES, Memory};
use crate::model::{ManagedFrame, ManagedFunction};
use std::ops::Range;
use std::sync::Arc;

const HAS_LINE_TABLE: u64 = 1;
/// A longer table is cut, and some bytecodes then have no line.
const MAX_LINE_TABLE_BYTES: u64 = 8 << 10;
/// About what a [`Method`] takes beside its texts.
const ENTRY_BYTES: usize = 300;

/// A method of a loaded class.
pub struct Method {
    function: Arc<ManagedFunction>,
    /// The addresses of its bytecodes. A native method has none.
    pub bytecode: Range<u64>,
    lines: Box<[LineStart]>,
}

/// A reader that adds all that it reads to a fingerprint.
struct MethodReader<'a> {
    layout: &'a MethodLayout,
    memory: &'a dyn Memory,
    fingerprint: Fingerprint,
}

impl MethodReader<'_> {
    fn field(&self, base: u64, field: Field) -> Option<u64> {
        self.memory.bytes(base, field.offset, field.size)?.uint(0, field.size)
    }

    /// Like [`Self::field`], and adds it to the fingerprint.
    fn identifying_field(&mut self, base: u64, field: Field) -> Option<u64> {
        let region = Region::at(base, field.offset, field.size);
        self.fingerprint.read(self.memory, region)?.uint(0, field.size)
    }

    fn symbol_region(&self, symbol: u64) -> Option<Region> {
        let length = self.field(symbol, self.layout.symbol_length)? as usize;
        (length > 0)
            .then(|| Region::at(symbol, self.layout.symbol_body, length.min(MAX_NAME_BYTES)))
    }

    /// Returns the text of a symbol, and adds it to the fingerprint.
    fn identifying_symbol(&mut self, symbol: u64) -> Option<Vec<u8>> {
        self.fingerprint.read(self.memory, self.symbol_region(symbol)?).filter(|it| is_name(it))
    }

    fn pool_entry(&self, index: u64) -> Field {
        Field { offset: self.layout.pool_size + 8 * usize::from(index as u16), size: 8 }
    }

    fn source_file(&self, pool: u64) -> Option<Vec<u8>> {
        let index = self.field(pool, self.layout.source_file_index).filter(|&index| index != 0)?;
        let region = self.symbol_region(self.field(pool, self.pool_entry(index))?)?;
        self.memory.bytes(region.address, 0, region.size).filter(|it| is_name(it))
    }
}

/// Returns whether bytes can be a name, and not whatever a stale pointer leads to.
pub fn is_name(bytes: &[u8]) -> bool {
    !bytes.is_empty() && !bytes.iter().any(u8::is_ascii_control)
}

/// Returns a class's name as programmers write it, and without the address of a hidden class.
fn class_name(internal: &[u8]) -> Vec<u8> {
    let end = memchr::memmem::rfind(internal, b"+0x").unwrap_or(internal.len());
    internal[..end].iter().map(|&byte| if byte == b'/' { b'.' } else { byte }).collect()
}

impl Method {
    /// Reads the method at `address`, with what tells whether it is still there.
    pub fn read(layout: &Layout, memory: &dyn Memory, address: u64) -> Option<(Self, Fingerprint)> {
        let fields = &layout.method;
        let mut reader =
            MethodReader { layout: fields, memory, fingerprint: Fingerprint::default() };
        let const_method = reader.identifying_field(address, fields.const_method)?;
        let header = memory.bytes(const_method, 0, fields.const_method_size)?;
        let pool = reader.identifying_field(const_method, fields.constants)?;
        let name_index = reader.identifying_field(const_method, fields.name_index)?;
        let name_symbol = reader.identifying_field(pool, reader.pool_entry(name_index))?;
        let name = reader.identifying_symbol(name_symbol)?;
        let holder = reader.identifying_field(pool, fields.pool_holder)?;
        let class_symbol = reader.identifying_field(holder, fields.class_name)?;
        let class = reader.identifying_symbol(class_symbol)?;

        let package = &class[..memchr::memrchr(b'/', &class).map_or(0, |slash| slash + 1)];
        let function = ManagedFunction {
            name: [&class_name(&class), &b"."[..], &name].concat().into(),
            file: reader.source_file(pool).map(|file| [package, &file].concat().into()),
        };
        let code_start = const_method + fields.const_method_size as u64;
        let code_end = code_start.checked_add(fields.code_size.read(&header)?)?;
        let end = const_method.checked_add(fields.total_words.read(&header)?.checked_mul(8)?)?;
        let table_size = match fields.flags.read(&header)? & HAS_LINE_TABLE {
            0 => 0,
            _ => end.checked_sub(code_end)?.min(MAX_LINE_TABLE_BYTES),
        };
        let table = memory.bytes(code_end, 0, table_size as usize)?;
        let method = Self {
            function: Arc::new(function),
            bytecode: code_start..code_end,
            lines: Stream::new(&table, layout.major_version).line_starts().into(),
        };
        Some((method, reader.fingerprint))
    }

    /// Returns its frame at the bytecode with this index, if that is known.
    pub fn frame_at(&self, index: Option<i32>) -> ManagedFrame {
        let count =
            |index: i32| self.lines.partition_point(|it| i32::from(it.index) <= index.max(0));
        let start = index.and_then(|index| self.lines[..count(index)].last());
        let line = start.map_or(0, |start| start.line.into());
        ManagedFrame { function: self.function.clone(), line }
    }

    /// Returns about how many bytes it takes.
    pub fn heap_bytes(&self) -> usize {
        ENTRY_BYTES + 2 * self.function.name.len() + size_of_val(&*self.lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_dots_and_no_address() {
        assert_eq!(class_name(b"com/shop/Cart$Item"), b"com.shop.Cart$Item");
        assert_eq!(
            class_name(b"com/shop/Cart$$Lambda+0x00007f0c2c001000"),
            b"com.shop.Cart$$Lambda"
        );
    }
}
