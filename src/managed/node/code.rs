//! The machine code that V8 has made, and what is inlined in it: the cache of [`Codes`].
//!
//! Instructions follow the header of an `InstructionStream`, which refers to the `Code` that
//! describes them. No table leads there from an address, so the header is searched for backwards.

use super::functions::{Function, FunctionId, Functions};
use super::heap::{Heap, is_object};
use super::layout::Layout;
use crate::managed::memory::{Blocks, Fields, Region};
use crate::model::MonotonicNs;
use foldhash::HashSet;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// The offsets in a `Code` that are the same in all versions, and the size that is read.
const CODE_STREAM: usize = 32;
const CODE_START: usize = 40;
const CODE_BYTES: usize = 64;
const KIND_BITS: u64 = 0xf;
const STREAM_CODE: usize = 8;

const PAGE_BYTES: u64 = 4096;
/// V8 does not optimize a function that would be much larger.
const MAX_SEARCHED_PAGES: u64 = 64;
/// How many pairs of words that look like a header are tried in one search.
const MAX_TRIED_HEADERS: usize = 16;
const FOREIGN_PAGES_LIFETIME: Duration = Duration::from_secs(20);
const MAX_FOREIGN_PAGES: usize = 8192;
const MAX_TABLE_BYTES: usize = 256 << 10;
const MAX_INLINING_DEPTH: usize = 64;
/// About what an entry takes beside its tables.
const ENTRY_BYTES: usize = 300;

/// What an address is in.
#[derive(Clone, Copy, Debug)]
pub enum Found {
    /// The optimized code whose instructions start at this address.
    Optimized(u64),
    /// Code that was made from this `BytecodeArray` without optimizing.
    Baseline { bytecode: u64 },
    /// A builtin, a regular expression, WebAssembly or native code.
    Other,
}

/// An inlined call.
struct Inlining {
    /// The inlined call that it is in, if any.
    caller: Option<usize>,
    /// Its function's index among the code's literals, or `None` for the code's own function.
    literal: Option<usize>,
    function: Option<Function>,
}

/// From this offset on, instructions belong to this inlined call, or to none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stretch {
    pub offset: u32,
    pub inlining: Option<usize>,
}

struct Optimized {
    host_id: FunctionId,
    host: Option<Function>,
    stretches: Vec<Stretch>,
    inlinings: Vec<Inlining>,
}

/// The fields of a `Code`. Other code at the same address differs in at least one.
#[derive(Clone, PartialEq, Eq)]
struct Header {
    code: u64,
    stream: u64,
    instructions: Range<u64>,
    kind: u64,
    data: u64,
    positions: u64,
}

struct Entry {
    header: Header,
    optimized: Option<Optimized>,
}

/// The code that has been in stacks, by the addresses of its first instructions.
#[derive(Default)]
pub struct Codes {
    entries: BTreeMap<u64, Entry>,
    /// The map with which every header starts, once one has been found.
    stream_map: Option<u64>,
    /// The numbers of pages that were lately found to hold no such code.
    foreign_pages: HashSet<u64>,
    foreign_pages_until: MonotonicNs,
    /// It counts those that were replaced too.
    heap_bytes: usize,
}

/// Returns the inlined call of a `SourcePosition`.
fn inlining_of(position: u64) -> Option<usize> {
    usize::from((position >> 31) as u16).checked_sub(1)
}

/// Returns where the inlined call changes in a table of source positions.
pub(super) fn parse_stretches(table: &[u8]) -> Vec<Stretch> {
    let mut bytes = table.iter();
    let mut next = || {
        let mut value = 0_u64;
        for shift in (0..64).step_by(7) {
            let byte = *bytes.next()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Some((value >> 1) as i64 ^ -((value & 1) as i64))
    };
    let mut stretches: Vec<Stretch> = Vec::new();
    let (mut offset, mut position) = (0_u32, 0_u64);
    while let Some((step, position_step)) = next().zip(next()) {
        // A negative step marks an expression, as opposed to a statement.
        offset = offset.wrapping_add(if step < 0 { !step } else { step } as u32);
        position = position.wrapping_add_signed(position_step);
        let inlining = inlining_of(position);
        if stretches.last().and_then(|last| last.inlining) != inlining {
            stretches.push(Stretch { offset, inlining });
        }
    }
    stretches
}

impl Header {
    /// Reads the `Code` of the stream at `stream`, if that is one.
    fn read(heap: &mut Heap<'_>, stream: u64) -> Option<Self> {
        let version = heap.layout.version;
        let code = heap.field(stream, STREAM_CODE)?;
        heap.type_of(code).filter(|&kind| kind == heap.layout.types.code)?;
        let fields = heap.memory.bytes(code - 1, 0, CODE_BYTES)?;
        let start = fields.word(CODE_START)?;
        (fields.word(CODE_STREAM)? == stream).then_some(Self {
            code,
            stream,
            instructions: start..start.checked_add(fields.uint(version.code_size, 4)?)?,
            kind: fields.uint(version.code_flags, 4)? & KIND_BITS,
            data: fields.word(version.code_data)?,
            positions: fields.word(version.code_positions)?,
        })
    }

    fn host(&self, heap: &mut Heap<'_>, functions: &mut Functions) -> Option<Function> {
        let layout = &heap.layout.deoptimization;
        let mut shared_info = heap.element(self.data, layout.shared_info)?;
        if layout.is_shared_info_wrapped {
            shared_info = heap.field(shared_info, 8)?;
        }
        functions.get(heap, shared_info)?
    }

    fn literal(
        &self,
        heap: &mut Heap<'_>,
        functions: &mut Functions,
        index: usize,
    ) -> Option<Function> {
        let literals = heap.element(self.data, heap.layout.deoptimization.literals)?;
        functions.get(heap, heap.element(literals, index)?)?
    }
}

impl Optimized {
    fn read(heap: &mut Heap<'_>, functions: &mut Functions, header: &Header) -> Option<Self> {
        /// An `InliningPosition` is the position of the call, and the index of its function.
        const INLINING_BYTES: usize = 16;
        let positions = heap.element(header.data, heap.layout.deoptimization.inlining_positions)?;
        let positions = heap.byte_array(positions, MAX_TABLE_BYTES)?;
        let to_inlining = |fields: &[u8]| {
            let literal = fields.int(8)?.try_into().ok();
            Some(Inlining { caller: inlining_of(fields.word(0)?), literal, function: None })
        };
        let table = heap.byte_array(header.positions, MAX_TABLE_BYTES)?;
        Some(Self {
            host_id: header.host(heap, functions)?.id,
            host: None,
            stretches: parse_stretches(&table),
            inlinings: positions.chunks_exact(INLINING_BYTES).filter_map(to_inlining).collect(),
        })
    }
}

/// Returns the function in `slot`, after putting what `read` returns there if it is not final.
fn cached(
    slot: &mut Option<Function>,
    read: impl FnOnce() -> Option<Function>,
) -> Option<Function> {
    if !slot.as_ref().is_some_and(|function| function.is_final) {
        *slot = read();
    }
    slot.clone()
}

impl Codes {
    /// Returns about how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes + self.foreign_pages.len() * size_of::<u64>()
    }

    fn entry_at(&self, pc: u64) -> Option<&Entry> {
        let (_, entry) = self.entries.range(..=pc).next_back()?;
        entry.header.instructions.contains(&pc).then_some(entry)
    }

    /// Returns what [`Self::find_known`] will read for `pc`, if it knows code there.
    pub fn regions_to_check(&self, pc: u64) -> Option<[Region; 2]> {
        let Header { stream, code, .. } = self.entry_at(pc)?.header;
        Some([Region::at(stream - 1, STREAM_CODE, 8), Region::at(code - 1, 0, CODE_BYTES)])
    }

    /// Like [`Self::find`], among the code that has been found before.
    pub fn find_known(&mut self, heap: &mut Heap<'_>, pc: u64) -> Found {
        self.check_known(heap, pc).unwrap_or(Found::Other)
    }

    fn check_known(&mut self, heap: &mut Heap<'_>, pc: u64) -> Option<Found> {
        let entry = self.entry_at(pc)?;
        if Header::read(heap, entry.header.stream).as_ref() == Some(&entry.header) {
            return Some(entry.found(heap.layout));
        }
        let start = entry.header.instructions.start;
        self.entries.remove(&start);
        None
    }

    /// Returns what `pc` is in.
    pub fn find(
        &mut self,
        heap: &mut Heap<'_>,
        functions: &mut Functions,
        pc: u64,
        now: MonotonicNs,
    ) -> Found {
        if let Some(found) = self.check_known(heap, pc) {
            return found;
        }
        if now > self.foreign_pages_until || self.foreign_pages.len() > MAX_FOREIGN_PAGES {
            self.foreign_pages.clear();
            self.foreign_pages_until = now + FOREIGN_PAGES_LIFETIME;
        }
        let Some(header) = self.search(heap, pc).filter(|it| it.instructions.contains(&pc)) else {
            return Found::Other;
        };
        let is_optimized = header.kind > heap.layout.baseline_kind;
        let optimized = is_optimized.then(|| Optimized::read(heap, functions, &header)).flatten();
        self.heap_bytes += ENTRY_BYTES
            + optimized
                .as_ref()
                .map_or(0, |code| size_of_val(&*code.stretches) + size_of_val(&*code.inlinings));
        let replaced = self.entries.extract_if(header.instructions.clone(), |_, _| true);
        replaced.for_each(drop);
        let entry = Entry { header, optimized };
        let found = entry.found(heap.layout);
        if entry.optimized.is_some() || !is_optimized {
            self.entries.insert(entry.header.instructions.start, entry);
        }
        found
    }

    /// Returns the nearest header below `pc`, and notes the pages between that hold no code.
    fn search(&mut self, heap: &mut Heap<'_>, pc: u64) -> Option<Header> {
        let mut blocks = Blocks::new(heap.memory);
        let pc_page = pc / PAGE_BYTES;
        let mut lowest_page = pc_page;
        let mut tried_count = 0;
        for page in (pc_page.saturating_sub(MAX_SEARCHED_PAGES)..=pc_page).rev() {
            let start = page * PAGE_BYTES;
            if self.foreign_pages.contains(&page) {
                break;
            }
            let Some(bytes) = blocks.get(start, PAGE_BYTES as usize) else { break };
            // A header starts at a multiple of 16, with the addresses of its map and of its `Code`.
            for (index, pair) in bytes.chunks_exact(16).enumerate().rev() {
                let address = start + 16 * index as u64;
                let (map, code) = (pair.word(0)?, pair.word(STREAM_CODE)?);
                let is_known_map = self.stream_map == Some(map);
                let may_be_map = self.stream_map.is_none() && is_object(map) && is_object(code);
                if address >= pc || !(is_known_map || may_be_map && tried_count < MAX_TRIED_HEADERS)
                {
                    continue;
                }
                tried_count += 1;
                match Header::read(heap, address + 1) {
                    Some(header) => {
                        self.stream_map = Some(map);
                        self.foreign_pages.extend(
                            header.instructions.end.div_ceil(PAGE_BYTES).max(page + 1)..=pc_page,
                        );
                        return Some(header);
                    }
                    // It is in the collector's hands.
                    None if is_known_map => return None,
                    None => {}
                }
            }
            lowest_page = page;
        }
        self.foreign_pages.extend(lowest_page..=pc_page);
        None
    }

    /// Returns the function that optimized code was made for.
    pub fn host(&self, start: u64) -> Option<FunctionId> {
        Some(self.entries.get(&start)?.optimized.as_ref()?.host_id)
    }

    /// Returns the functions that are active at `pc` in optimized code, innermost first.
    pub fn functions_at(
        &mut self,
        heap: &mut Heap<'_>,
        functions: &mut Functions,
        start: u64,
        pc: u64,
    ) -> Option<Vec<Function>> {
        let Entry { header, optimized } = self.entries.get_mut(&start)?;
        let code = optimized.as_mut()?;
        let host = cached(&mut code.host, || header.host(heap, functions))?;
        let count = code.stretches.partition_point(|it| u64::from(it.offset) <= pc - start);
        let mut next = code.stretches[..count].last().and_then(|stretch| stretch.inlining);
        let mut active = Vec::new();
        while let Some(index) = next {
            let inlining =
                code.inlinings.get_mut(index).filter(|_| active.len() < MAX_INLINING_DEPTH)?;
            active.push(match inlining.literal {
                Some(index) => {
                    cached(&mut inlining.function, || header.literal(heap, functions, index))?
                }
                None => host.clone(),
            });
            next = inlining.caller;
        }
        active.push(host);
        Some(active)
    }
}

impl Entry {
    fn found(&self, layout: &Layout) -> Found {
        match self.optimized {
            Some(_) => Found::Optimized(self.header.instructions.start),
            None if self.header.kind == layout.baseline_kind => {
                Found::Baseline { bytecode: self.header.data }
            }
            None => Found::Other,
        }
    }
}
