//! [`GoLines`], the lines and inlined functions in Go's own table, for 64-bit Go 1.18 and later.
//!
//! Each function has tables that map its instructions to a file, a line and an entry of its inline
//! tree. That entry names the inlined function, and an instruction that stands for its call.

use super::file_access::FileAccess;
use super::names::Names;
use super::{FoundLines, Probe};
use crate::binaries::elf::{ENDIAN, for_each_entry};
use crate::binaries::{Elf, HeapSize, read_exact};
use crate::format::records::LineError;
use crate::format::{MAX_SOURCE_DEPTH, OffsetSource, SourceFrame, SourceName};
use crate::symbols::go::{GoParts, GoValueRun, read_pointer};
use crate::symbols::table::MAX_NAME_BYTES;
use crate::symbols::{GoTable, go_value_runs};
use crate::util::{ReadAt, text, uint_from_le};
use foldhash::HashMap;
use object::Endianness;
use object::elf::{Rela64, SHT_NOBITS};

// The offsets of fields in `runtime._func`.
const FILES_FIELD: u64 = 20;
const LINES_FIELD: u64 = 24;
const VALUE_TABLE_COUNT_FIELD: u64 = 28;
const UNIT_FIELD: u64 = 32;
/// `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`: positions in the two lists that follow `_func`.
const INLINE_INDEX_TABLE: u64 = 2;
const INLINE_TREE_DATA: u64 = 3;
/// A table of values does not say how long it is. These sizes are tried until one reaches its end.
const VALUE_TABLE_BYTES: [u64; 3] = [1 << 10, 32 << 10, 1 << 20];
/// The most of `.noptrdata` that is searched for `runtime.moduledata`.
const MAX_SEARCH_BYTES: u64 = 64 << 20;
const MAX_MODULE_CANDIDATES: usize = 8;

/// The sizes and offsets that Go 1.20 has changed.
struct Layout {
    /// The size of `runtime._func`, whose last byte is the length of its second list.
    function_bytes: u64,
    /// The size of `runtime.inlinedCall`, and the offsets of two of its fields.
    call_bytes: u64,
    call_name_field: u64,
    call_site_field: u64,
    /// The index of the word `gofunc` in `runtime.moduledata`.
    data_base_word: u64,
}

const GO_1_18: Layout = Layout {
    function_bytes: 40,
    call_bytes: 20,
    call_name_field: 12,
    call_site_field: 16,
    data_base_word: 38,
};
const GO_1_20: Layout = Layout {
    function_bytes: 44,
    call_bytes: 16,
    call_name_field: 4,
    call_site_field: 8,
    data_base_word: 40,
};

/// The table of one Go binary. Only its list of functions is in memory.
pub struct GoLines {
    table: GoTable,
    parts: GoParts,
    layout: &'static Layout,
    /// The offset in the file from which those of inline trees count, if it was found.
    data_base: Option<u64>,
}

/// The tables of one function.
struct FunctionTables {
    size: u64,
    /// The index of its compilation unit's first file.
    unit: u64,
    files: Vec<GoValueRun>,
    lines: Vec<GoValueRun>,
    inline_indices: Vec<GoValueRun>,
    /// The offset of its inline tree in the file.
    inline_tree: Option<u64>,
}

/// An entry of an inline tree.
struct InlinedCall {
    function: SourceName,
    /// The distance from the function's start of an instruction that has the call's position.
    site: u64,
}

impl GoLines {
    /// Reads the list of functions, or returns `None` if the file has no table that is supported.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Option<Self> {
        let table = GoTable::read(elf, file)?.ok()?;
        let parts = table.parts(file)?;
        let layout = if parts.is_before_go_1_20 { &GO_1_18 } else { &GO_1_20 };
        let data_base = find_data_base(elf, file, &parts, layout);
        Some(Self { table, parts, layout, data_base })
    }

    /// Adds the frames at the sorted `probes` to `found`, and returns those outside Go code.
    pub fn find(
        &self,
        file: &dyn ReadAt,
        access: &FileAccess,
        probes: Vec<Probe>,
        names: &mut Names,
        found: &mut FoundLines,
    ) -> Vec<Probe> {
        let mut reader = TableReader { go: self, file, names, strings: HashMap::default() };
        let mut others = Vec::new();
        let index_of = |probe: &Probe| self.function_index(probe.address);
        for probes in probes.chunk_by(|a, b| index_of(a) == index_of(b)) {
            let Some(index) = index_of(&probes[0]) else {
                others.extend(probes);
                continue;
            };
            let Some(tables) = reader.function_tables(index) else {
                found.error = LineError::MALFORMED;
                continue;
            };
            for probe in probes {
                if access.check().is_err() {
                    return Vec::new();
                }
                let distance = probe.address - self.table.functions[index].start;
                if let Some(frames) = reader.frames_at(&tables, distance) {
                    let frames = frames.into();
                    found.sources.push(OffsetSource { offset: probe.offset, frames });
                }
            }
        }
        others
    }

    fn function_index(&self, address: u64) -> Option<usize> {
        let functions = &self.table.functions;
        let index =
            functions.partition_point(|function| function.start <= address).checked_sub(1)?;
        let distance = address.checked_sub(functions[index].start)?;
        (distance < u64::from(functions[index].size)).then_some(index)
    }
}

impl HeapSize for GoLines {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.table.functions)
    }
}

/// The state of one call of [`GoLines::find`].
struct TableReader<'a> {
    go: &'a GoLines,
    file: &'a dyn ReadAt,
    names: &'a mut Names,
    /// The strings that have been read, by their offsets in the file.
    strings: HashMap<u64, Option<SourceName>>,
}

impl TableReader<'_> {
    fn function_tables(&self, index: usize) -> Option<FunctionTables> {
        let GoLines { table, parts, layout, data_base } = self.go;
        let size = u64::from(table.functions[index].size);
        let details = parts.functions + self.word(parts.functions + index as u64 * 8 + 4)?;
        let fixed = read_exact(self.file, details, layout.function_bytes, u64::MAX).ok()?;
        let field = |offset: u64| uint_from_le(&fixed[offset as usize..][..4]);
        let value_table_count = field(VALUE_TABLE_COUNT_FIELD);
        let data_count = u64::from(*fixed.last()?);
        let list_item = |index: u64| self.word(details + layout.function_bytes + 4 * index);

        let mut inline_indices = Vec::new();
        let mut inline_tree = None;
        if value_table_count > INLINE_INDEX_TABLE && data_count > INLINE_TREE_DATA {
            let tree = list_item(value_table_count + INLINE_TREE_DATA)?;
            if tree != u64::from(u32::MAX) {
                inline_indices = self.value_runs(list_item(INLINE_INDEX_TABLE)?, size)?;
                inline_tree = data_base.map(|base| base + tree);
            }
        }
        Some(FunctionTables {
            size,
            unit: field(UNIT_FIELD),
            files: self.value_runs(field(FILES_FIELD), size)?,
            lines: self.value_runs(field(LINES_FIELD), size)?,
            inline_indices,
            inline_tree,
        })
    }

    /// Returns the frames at `distance` from a function's start, innermost first.
    fn frames_at(
        &mut self,
        tables: &FunctionTables,
        mut distance: u64,
    ) -> Option<Vec<SourceFrame>> {
        let mut frames = Vec::new();
        while frames.len() + 1 < MAX_SOURCE_DEPTH {
            let file_index = tables.unit + value_at(&tables.files, distance)?;
            let path = self.word(self.go.parts.units + 4 * file_index)?;
            let file = self.string(self.go.parts.files + path);
            let line = value_at(&tables.lines, distance)? as u32;
            let Some(index) = value_at(&tables.inline_indices, distance) else {
                frames.push(SourceFrame { function: None, file, line });
                return Some(frames);
            };
            let Some(call) = self.inlined_call(tables, index) else {
                // The line is known, and also that it is not one of the outermost function's.
                frames.extend([SourceFrame { function: None, file, line }, SourceFrame::default()]);
                return Some(frames);
            };
            frames.push(SourceFrame { function: Some(call.function), file, line });
            distance = call.site;
        }
        None
    }

    /// Returns an entry of the inline tree. It is checked, since no version number covers the
    /// layout of `runtime.moduledata`, through which the tree was found.
    fn inlined_call(&mut self, tables: &FunctionTables, index: u64) -> Option<InlinedCall> {
        let GoLines { parts, layout, .. } = self.go;
        let entry = tables.inline_tree? + index * layout.call_bytes;
        let name = parts.names + self.word(entry + layout.call_name_field)?;
        let site = self.word(entry + layout.call_site_field)?;
        let follows_a_name = || read_exact(self.file, name - 1, 1, 1).is_ok_and(|byte| byte == [0]);
        let is_valid = site < tables.size
            && value_at(&tables.inline_indices, site) < Some(index)
            && name < parts.units
            && (name == parts.names || self.strings.contains_key(&name) || follows_a_name());
        if !is_valid {
            return None;
        }
        Some(InlinedCall { function: self.string(name)?, site })
    }

    /// Returns the table of values at `offset` in `pctab`, of a function of `size` bytes.
    fn value_runs(&self, offset: u64, size: u64) -> Option<Vec<GoValueRun>> {
        /// A run takes at most two varints of five bytes.
        const MAX_RUN_BYTES: usize = 10;
        if offset == 0 {
            return Some(Vec::new());
        }
        // The offset 0 stands for no table, so the byte before this one is read too.
        let start = self.go.parts.values + offset - 1;
        let mut runs = Vec::new();
        for max_size in VALUE_TABLE_BYTES {
            let bytes = self.bytes_at(start, max_size)?;
            runs = go_value_runs(&bytes, 1, self.go.table.instruction_bytes()).collect();
            let has_ended = (runs.len() + 2) * MAX_RUN_BYTES < bytes.len();
            if has_ended || runs.last().is_some_and(|run: &GoValueRun| run.end >= size) {
                break;
            }
        }
        Some(runs)
    }

    fn string(&mut self, offset: u64) -> Option<SourceName> {
        if let Some(known) = self.strings.get(&offset) {
            return known.clone();
        }
        let bytes = self.bytes_at(offset, MAX_NAME_BYTES as u64).unwrap_or_default();
        let string = self.names.intern(text::until_nul(&bytes));
        self.strings.insert(offset, string.clone());
        string
    }

    /// Reads `max_size` bytes, or fewer at the end of the file.
    fn bytes_at(&self, offset: u64, max_size: u64) -> Option<Vec<u8>> {
        let size = self.file.size().checked_sub(offset)?.min(max_size);
        read_exact(self.file, offset, size, max_size).ok()
    }

    /// Reads a number of four bytes.
    fn word(&self, offset: u64) -> Option<u64> {
        Some(uint_from_le(&read_exact(self.file, offset, 4, 4).ok()?))
    }
}

/// Returns the value at `distance` from a function's start, unless it has none or a negative one.
fn value_at(runs: &[GoValueRun], distance: u64) -> Option<u64> {
    runs.get(runs.partition_point(|run| run.end <= distance))?.value.try_into().ok()
}

/// Returns the offset in the file of what `runtime.moduledata` calls `gofunc`.
fn find_data_base(elf: &Elf, file: &dyn ReadAt, parts: &GoParts, layout: &Layout) -> Option<u64> {
    let pointer_at = |offset: u64| read_pointer(elf, file, offset, 8);
    let table_address = address_of(elf, parts.table)?;
    let names_address = address_of(elf, parts.names)?;
    // It starts with a pointer to the table, and one to the table's names.
    let mut candidates = find_pointers_to(elf, file, table_address).into_iter();
    let module = candidates.find(|&offset| pointer_at(offset + 8) == Some(names_address))?;
    offset_of(elf, file, pointer_at(module + 8 * layout.data_base_word)?)
}

/// Returns offsets in the file at which `runtime.moduledata` may be, if it starts with `address`.
fn find_pointers_to(elf: &Elf, file: &dyn ReadAt, address: u64) -> Vec<u64> {
    // It has its own section since Go 1.26.
    if let Some(module) = elf.section(".go.module") {
        return offset_of(elf, file, module.address).into_iter().collect();
    }
    let mut offsets = Vec::new();
    if let Some(data) = elf.section(".noptrdata") {
        let mut offset = data.offset;
        let visit = |word: &[u8; 8]| {
            if u64::from_le_bytes(*word) == address && offsets.len() < MAX_MODULE_CANDIDATES {
                offsets.push(offset);
            }
            offset += 8;
        };
        let size = data.size.min(MAX_SEARCH_BYTES);
        _ = for_each_entry(file, data.offset, size, visit);
    }
    // In a position-independent file, lld leaves pointers to their relocations.
    if offsets.is_empty()
        && let Some(relocations) = elf.section(".rela.dyn")
    {
        _ = relocations.for_each_entry(file, |relocation: &Rela64<Endianness>| {
            if relocation.r_addend.get(ENDIAN) as u64 == address
                && offsets.len() < MAX_MODULE_CANDIDATES
            {
                offsets.extend(offset_of(elf, file, relocation.r_offset.get(ENDIAN)));
            }
        });
    }
    offsets
}

/// Returns the address at which the byte at `offset` in the file is loaded.
fn address_of(elf: &Elf, offset: u64) -> Option<u64> {
    elf.sections.iter().find_map(|section| {
        let distance = offset.checked_sub(section.offset).filter(|&bytes| bytes < section.size)?;
        let is_loaded = section.address != 0 && section.kind != SHT_NOBITS;
        is_loaded.then(|| section.address.wrapping_add(distance))
    })
}

/// Returns the offset in the file of the byte that is loaded at `address`.
fn offset_of(elf: &Elf, file: &dyn ReadAt, address: u64) -> Option<u64> {
    let mut loaded =
        elf.sections.iter().filter(|section| section.address != 0 && section.kind != SHT_NOBITS);
    let section = loaded.find(|section| section.contains(address))?;
    section.offset.checked_add(address - section.address).filter(|&offset| offset < file.size())
}
