//! Reading objects, arrays and strings from V8's [`Heap`].
//!
//! An object is named by its *tagged* address, which is one more than that of its first byte.

use super::layout::Layout;
use crate::managed::memory::{Fields, Region};
use crate::managed::{MAX_NAME_BYTES, Memory};
use foldhash::HashMap;

const MAP_INSTANCE_TYPE: usize = 12;
const ARRAY_LENGTH: usize = 8;
const ARRAY_DATA: usize = 16;
const MAX_KNOWN_MAPS: usize = 4096;

const FIRST_NON_STRING_TYPE: u16 = 128;
const STRING_LENGTH: usize = 12;
const STRING_DATA: usize = 16;
/// How many strings may refer to another before one has the characters.
const MAX_STRING_INDIRECTIONS: usize = 4;

/// The kinds of object that maps stand for, by their addresses.
#[derive(Default)]
pub struct InstanceTypes(HashMap<u64, u16>);

/// The characters of a string, as they are in the process.
#[derive(Clone, Copy, Debug)]
pub struct Characters {
    pub address: u64,
    pub count: usize,
    /// 1 for Latin-1, and 2 for UTF-16.
    pub char_bytes: usize,
}

/// A process's objects.
pub struct Heap<'a> {
    pub layout: &'a Layout,
    pub memory: &'a dyn Memory,
    types: &'a mut InstanceTypes,
}

/// Returns whether a word can be the tagged address of an object.
pub fn is_object(word: u64) -> bool {
    word & 7 == 1 && word > 1 << 16 && word < 1 << 56
}

/// Returns the small integer that a field holds, if it holds one.
pub fn small_integer(word: u64) -> Option<i32> {
    (word as u32 == 0).then_some((word >> 32) as i32)
}

impl Characters {
    /// Returns the region of `count` characters from `start` on.
    pub fn region(self, start: usize, count: usize) -> Region {
        Region::at(self.address, start * self.char_bytes, count * self.char_bytes)
    }

    /// Returns the code units in the contents of a region.
    pub fn units(self, data: &[u8]) -> impl Iterator<Item = u16> {
        data.chunks_exact(self.char_bytes).map(|unit| crate::util::uint_from_le(unit) as u16)
    }
}

impl<'a> Heap<'a> {
    /// Creates it. This reads nothing.
    pub fn new(layout: &'a Layout, memory: &'a dyn Memory, types: &'a mut InstanceTypes) -> Self {
        Self { layout, memory, types }
    }

    /// Returns the word at `offset` in an object.
    pub fn field(&self, object: u64, offset: usize) -> Option<u64> {
        self.memory.word(object.wrapping_sub(1), offset)
    }

    /// Returns the kind of an object.
    pub fn type_of(&mut self, object: u64) -> Option<u16> {
        let mut map = self.field(Some(object).filter(|&it| is_object(it))?, 0)?;
        // While the collector moves an object, the old copy starts with the new one's address.
        if map.is_multiple_of(8) {
            map = self.memory.word(map, 0)?;
        }
        if let Some(&known) = self.types.0.get(&map) {
            return Some(known);
        }
        let map = Some(map).filter(|&it| is_object(it))?;
        let kind = self.memory.bytes(map - 1, MAP_INSTANCE_TYPE, 2)?.uint(0, 2)? as u16;
        if self.types.0.len() >= MAX_KNOWN_MAPS {
            self.types.0.clear();
        }
        self.types.0.insert(map, kind);
        Some(kind)
    }

    /// Returns whether an object is a `BytecodeArray`, if its kind can be read.
    pub fn is_bytecode(&mut self, object: u64) -> Option<bool> {
        Some(self.type_of(object)? == self.layout.types.bytecode)
    }

    /// Returns the object in the place where a closure has its `SharedFunctionInfo`.
    ///
    /// A closure that the collector has just moved still has that field at its old address.
    pub fn shared_info_of(&mut self, closure: u64) -> Option<u64> {
        self.field(closure, self.layout.closure_shared_info).filter(|&it| is_object(it))
    }

    /// Returns an element of an array of objects, also if the array refers to it weakly.
    pub fn element(&self, array: u64, index: usize) -> Option<u64> {
        const WEAK: u64 = 2;
        let length = small_integer(self.field(array, ARRAY_LENGTH)?)?;
        let index = Some(index).filter(|&index| (index as i64) < length.into())?;
        Some(self.field(array, ARRAY_DATA + 8 * index)? & !WEAK)
    }

    /// Returns the contents of an array of bytes, unless it has more than `max_size`.
    pub fn byte_array(&self, array: u64, max_size: usize) -> Option<Vec<u8>> {
        let size = small_integer(self.field(array, ARRAY_LENGTH)?)?.try_into().ok();
        self.memory.bytes(array - 1, ARRAY_DATA, size.filter(|&size| size <= max_size)?)
    }

    /// Finds the characters of a string. It fails for one that is still in several parts.
    pub fn characters(&mut self, mut string: u64) -> Option<Characters> {
        // The bits of a string's instance type, from `instance-type.h`.
        const REPRESENTATION: u16 = 0b111;
        const ONE_BYTE: u16 = 0b1000;
        const UNCACHED: u16 = 0b1_0000;
        const SEQUENTIAL: u16 = 0;
        const CONCATENATED: u16 = 1;
        const EXTERNAL: u16 = 2;
        const SLICED: u16 = 3;
        const THIN: u16 = 5;
        let mut count = None;
        let mut skipped = 0;
        for _ in 0..MAX_STRING_INDIRECTIONS {
            let kind = self.type_of(string).filter(|&kind| kind < FIRST_NON_STRING_TYPE)?;
            let length = self.memory.bytes(string - 1, STRING_LENGTH, 4)?.uint(0, 4)? as usize;
            let count = *count.get_or_insert(length);
            let start = match kind & REPRESENTATION {
                _ if skipped + count > length => return None,
                SEQUENTIAL => string - 1 + STRING_DATA as u64,
                EXTERNAL if kind & UNCACHED == 0 => self.field(string, STRING_DATA + 8)?,
                representation @ (CONCATENATED | SLICED | THIN) => {
                    if representation == SLICED {
                        let offset = small_integer(self.field(string, STRING_DATA + 8)?)?;
                        skipped += usize::try_from(offset).ok()?;
                    }
                    string = self.field(string, STRING_DATA)?;
                    continue;
                }
                _ => return None,
            };
            let char_bytes = if kind & ONE_BYTE != 0 { 1 } else { 2 };
            let address = start.wrapping_add((skipped * char_bytes) as u64);
            return Some(Characters { address, count, char_bytes });
        }
        None
    }

    /// Returns the text of a name, which may be in several parts, in UTF-8.
    pub fn text(&mut self, string: u64) -> Option<String> {
        const MAX_PARTS: usize = 32;
        let mut text = String::new();
        let mut parts = vec![string];
        for _ in 0..MAX_PARTS {
            let Some(part) = parts.pop().filter(|_| text.len() < MAX_NAME_BYTES) else {
                return Some(text);
            };
            if let Some(characters) = self.characters(part) {
                let region = characters.region(0, characters.count.min(MAX_NAME_BYTES));
                let data = self.memory.bytes(region.address, 0, region.size)?;
                text += &String::from_utf16_lossy(&characters.units(&data).collect::<Vec<_>>());
                text.truncate(text.floor_char_boundary(MAX_NAME_BYTES));
            } else {
                let is_concatenated = |kind: &u16| *kind < FIRST_NON_STRING_TYPE && kind & 7 == 1;
                self.type_of(part).filter(is_concatenated)?;
                parts.extend([self.field(part, STRING_DATA + 8)?, self.field(part, STRING_DATA)?]);
            }
        }
        None
    }
}
