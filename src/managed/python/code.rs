//! The names and line tables of a process's code objects: the cache of [`Codes`].
//!
//! A code object can be freed and its address reused, so each is checked whenever it is in a stack.

use super::chain::Instruction;
use super::layout::{Bytecode, ObjectLayout};
use super::{Interpreter, lines};
use crate::managed::memory::{Fields, Gathered, Region};
use crate::managed::{MAX_NAME_BYTES, Memory};
use crate::model::{ManagedFrame, ManagedFunction};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// A longer table is cut, and the instructions after that have no line.
const MAX_LINE_TABLE_BYTES: usize = 16 << 10;
const MAX_BYTECODE_BYTES: u64 = 64 << 20;
const INSTRUCTION_BYTES: u64 = 2;
/// About what a [`Code`] takes beside its texts.
const ENTRY_BYTES: usize = 300;

/// The fields of a code object that never change.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Header {
    name: u64,
    file: u64,
    line_table: u64,
    first_line: i32,
    version: Option<i32>,
    /// The number of instructions, or the address of the object that holds them.
    bytecode: u64,
    /// Whether none of its instructions can be traced, as in the interpreter's own helpers.
    is_internal: bool,
}

/// A string's characters, as they are in the process.
#[derive(Clone, Copy)]
struct StringData {
    region: Region,
    char_bytes: usize,
}

/// What is known about one code object.
pub struct Code {
    header: Header,
    function: Arc<ManagedFunction>,
    /// The characters of its name and of its file's, with their checksums. They are checked where
    /// code objects have no version.
    texts: [(Region, u32); 2],
    line_table: Box<[u8]>,
    /// The addresses of its instructions, and the one after the last.
    pub bytecode: Range<u64>,
    /// Whether Python's own tracebacks leave it out.
    pub is_internal: bool,
}

/// A code object whose texts are about to be read.
struct NewCode {
    address: u64,
    header: Header,
    name: StringData,
    file: StringData,
    line_table: Region,
    bytecode: Range<u64>,
}

/// The code objects that have been in stacks, by their addresses.
#[derive(Default)]
pub struct Codes {
    codes: HashMap<u64, Code>,
    /// It counts those that were replaced too.
    heap_bytes: usize,
}

impl Header {
    fn parse(interpreter: &Interpreter, fields: &[u8]) -> Option<Self> {
        let (layout, objects) = (&interpreter.layout.code, &interpreter.layout.objects);
        let (bytecode, is_internal) = match layout.bytecode {
            Bytecode::Separate { object } => (fields.word(object)?, false),
            Bytecode::Inline { first_traceable } => {
                let count = fields.word(objects.length)?;
                (count, fields.uint(first_traceable, 4)? >= count)
            }
        };
        (fields.word(objects.kind)? == interpreter.code_type).then_some(Self {
            name: fields.word(layout.name)?,
            file: fields.word(layout.file)?,
            line_table: fields.word(layout.line_table)?,
            first_line: fields.int(layout.first_line)?,
            version: layout.version.and_then(|offset| fields.int(offset)).filter(|&it| it != 0),
            bytecode,
            is_internal,
        })
    }
}

impl StringData {
    /// Finds the characters of the string at `address`, which begins with `fields`.
    fn locate(interpreter: &Interpreter, address: u64, fields: &[u8]) -> Option<Self> {
        const COMPACT: u64 = 1 << 5;
        const ASCII: u64 = 1 << 6;
        let ObjectLayout { kind, length, string_state, ascii_data, wide_data, .. } =
            interpreter.layout.objects;
        let state = fields.uint(string_state, 1)?;
        let char_bytes = (state >> 2 & 0b111) as usize;
        let is_string = fields.word(kind)? == interpreter.string_type
            && state & COMPACT != 0
            && [1, 2, 4].contains(&char_bytes);
        let size = fields.word(length)?.min(MAX_NAME_BYTES as u64) as usize * char_bytes;
        let offset = if state & ASCII != 0 { ascii_data } else { wide_data };
        is_string.then(|| Self { region: Region::at(address, offset, size), char_bytes })
    }

    /// Returns its characters, which are `data`, in UTF-8.
    fn decode(self, data: &[u8]) -> Arc<[u8]> {
        let to_char = |bytes: &[u8]| char::from_u32(bytes.uint(0, self.char_bytes)? as u32);
        let chars = data.chunks(self.char_bytes).map(to_char);
        let text: String = chars.map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
        text.into_bytes().into()
    }
}

impl NewCode {
    /// How many regions [`Self::object_regions`] returns.
    const OBJECTS: usize = 4;

    /// Returns the beginnings of the objects that a code object refers to.
    fn object_regions(interpreter: &Interpreter, header: &Header) -> [Region; Self::OBJECTS] {
        let objects = &interpreter.layout.objects;
        let bytecode_size = match interpreter.layout.code.bytecode {
            Bytecode::Separate { .. } => objects.bytes_data,
            Bytecode::Inline { .. } => 0,
        };
        [
            Region::at(header.name, 0, objects.ascii_data),
            Region::at(header.file, 0, objects.ascii_data),
            Region::at(header.line_table, 0, objects.bytes_data),
            Region::at(header.bytecode, 0, bytecode_size),
        ]
    }

    /// Creates it from the contents of its [`Self::object_regions`].
    fn new<'a>(
        interpreter: &Interpreter,
        address: u64,
        header: Header,
        object: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Option<Self> {
        let (code, objects) = (&interpreter.layout.code, &interpreter.layout.objects);
        let (start, size) = match code.bytecode {
            Bytecode::Separate { .. } => (
                header.bytecode.checked_add(objects.bytes_data as u64)?,
                object(3)?.word(objects.length)?,
            ),
            Bytecode::Inline { .. } => {
                (address + code.size as u64, header.bytecode.checked_mul(INSTRUCTION_BYTES)?)
            }
        };
        let table_size = object(2)?.word(objects.length)?.min(MAX_LINE_TABLE_BYTES as u64);
        (size <= MAX_BYTECODE_BYTES).then_some(Self {
            address,
            header,
            name: StringData::locate(interpreter, header.name, object(0)?)?,
            file: StringData::locate(interpreter, header.file, object(1)?)?,
            line_table: Region::at(header.line_table, objects.bytes_data, table_size as usize),
            bytecode: start..start.checked_add(size)?.checked_add(1)?,
        })
    }

    /// Completes it with the three regions of `data` from `index` on: its name, file and line table.
    fn finish(self, data: &Gathered, index: usize) -> Option<Code> {
        let (name, file) = (data.get(index)?, data.get(index + 1)?);
        let function =
            ManagedFunction { name: self.name.decode(name), file: Some(self.file.decode(file)) };
        (!name.is_empty()).then_some(Code {
            header: self.header,
            function: Arc::new(function),
            texts: [
                (self.name.region, crc32fast::hash(name)),
                (self.file.region, crc32fast::hash(file)),
            ],
            line_table: data.get(index + 2)?.into(),
            bytecode: self.bytecode,
            is_internal: self.header.is_internal,
        })
    }
}

impl Code {
    /// Returns its frame at `instruction`, or `None` if it has no such instruction.
    pub fn frame_at(&self, instruction: Instruction) -> Option<ManagedFrame> {
        let offset = match instruction {
            Instruction::Address(address) => address.wrapping_sub(self.bytecode.start) as i64,
            Instruction::Number(number) => i64::from(number) * INSTRUCTION_BYTES as i64,
        };
        let line = match (u64::try_from(offset), instruction) {
            // It has not begun to run.
            _ if offset == -(INSTRUCTION_BYTES as i64) => Some(self.header.first_line),
            (Ok(offset), _) if offset >= self.bytecode.end - self.bytecode.start => return None,
            (Ok(offset), Instruction::Number(_)) => {
                lines::in_line_table(&self.line_table, self.header.first_line, offset)
            }
            (Ok(offset), Instruction::Address(_)) => {
                lines::in_location_table(&self.line_table, self.header.first_line, offset)
            }
            (Err(_), _) => return None,
        };
        let line = line.and_then(|line| line.try_into().ok()).unwrap_or(0);
        Some(ManagedFrame { function: self.function.clone(), line })
    }

    /// Returns the regions that tell whether it is still the same, beside its header.
    fn checked_texts(&self) -> &[(Region, u32)] {
        if self.header.version.is_some() { &[] } else { &self.texts }
    }
}

impl Codes {
    /// Returns the code object at `address`, if the last [`Self::update`] has found one there.
    pub fn get(&self, address: u64) -> Option<&Code> {
        self.codes.get(&address)
    }

    /// Returns about how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }

    /// Checks the known code objects at `addresses`, and reads the others.
    pub fn update(
        &mut self,
        interpreter: &Interpreter,
        memory: &dyn Memory,
        addresses: impl Iterator<Item = u64>,
    ) {
        let mut addresses: Vec<u64> = addresses.collect();
        addresses.sort_unstable();
        addresses.dedup();
        let mut regions = Vec::new();
        for &address in &addresses {
            regions.push(Region::at(address, 0, interpreter.layout.code.size));
            let texts = self.get(address).map_or(&[][..], Code::checked_texts);
            regions.extend(texts.iter().map(|&(region, _)| region));
        }
        let gathered = memory.gather(&regions);
        let mut contents = (0..).map(|index| gathered.get(index));
        let mut new_headers = Vec::new();
        for address in addresses {
            let header = contents.next().flatten().and_then(|it| Header::parse(interpreter, it));
            let known = self.get(address);
            let mut is_same = known.is_some_and(|code| Some(code.header) == header);
            for &(_, checksum) in known.map_or(&[][..], Code::checked_texts) {
                is_same &= contents.next().flatten().map(crc32fast::hash) == Some(checksum);
            }
            if !is_same {
                self.codes.remove(&address);
                new_headers.extend(header.map(|header| (address, header)));
            }
        }
        self.read_new(interpreter, memory, &new_headers);
    }

    fn read_new(
        &mut self,
        interpreter: &Interpreter,
        memory: &dyn Memory,
        headers: &[(u64, Header)],
    ) {
        let regions = headers.iter().flat_map(|(_, it)| NewCode::object_regions(interpreter, it));
        let objects = memory.gather(&regions.collect::<Vec<_>>());
        let to_new_code = |(index, &(address, header)): (usize, &(u64, Header))| {
            let object = |number: usize| objects.get(index * NewCode::OBJECTS + number);
            NewCode::new(interpreter, address, header, object)
        };
        let new_codes: Vec<NewCode> = headers.iter().enumerate().filter_map(to_new_code).collect();

        let regions =
            new_codes.iter().flat_map(|it| [it.name.region, it.file.region, it.line_table]);
        let data = memory.gather(&regions.collect::<Vec<_>>());
        for (index, new) in new_codes.into_iter().enumerate() {
            let address = new.address;
            self.heap_bytes +=
                ENTRY_BYTES + new.name.region.size + new.file.region.size + new.line_table.size;
            self.codes.extend(new.finish(&data, 3 * index).map(|code| (address, code)));
        }
    }
}
