//! Reading a [`Blob`]: one piece of the code that the VM has made.

use super::cache::Fingerprint;
use super::methods::is_name;
use super::prologue::PartialFrames;
use super::stream::Stream;
use super::structs::{BlobLayout, CodeHeap, Layout, Parts};
use crate::managed::Memory;
use crate::managed::memory::{Blocks, Fields, Region};
use crate::model::ManagedFunction;
use std::ops::Range;
use std::sync::Arc;

const FREE_SEGMENT: u8 = 0xff;
const MAX_SEGMENT_STEPS: usize = 4096;
/// No table or code of a compiled method is larger.
const MAX_PART_BYTES: u64 = 2 << 20;
const MAX_INLINING_DEPTH: usize = 64;
const MAX_BLOB_NAME_BYTES: usize = 96;
/// About what a [`Blob`] takes beside its tables.
const ENTRY_BYTES: usize = 400;

/// A method and a bytecode in it, at which compiled code is.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    pub method: u64,
    pub bytecode_index: i32,
}

/// The end of a call or a safepoint in compiled code, for which the VM knows the scopes.
#[derive(Clone, Copy)]
struct PcDesc {
    offset: u32,
    scope: u32,
}

/// A compiled method, which HotSpot calls an `nmethod`.
pub struct Compiled {
    /// The method that was compiled. Others may be inlined in it.
    pub method: u64,
    /// What a call's return address is replaced with when the frame is deoptimized.
    pub deopt_handler: u64,
    /// Where the frame then has the original one.
    pub original_pc_offset: u64,
    pub partial_frames: PartialFrames,
    /// Sorted. The wrapper of a native method has none.
    pc_descs: Vec<PcDesc>,
    scopes: Vec<u8>,
    /// The addresses of the methods that the scopes refer to.
    metadata: Vec<u8>,
    major_version: u8,
}

/// What a [`Blob`] holds.
pub enum BlobKind {
    Interpreter,
    Compiled(Box<Compiled>),
    /// Any other code, such as an intrinsic or a table of virtual calls, under the blob's name.
    Stub(Arc<ManagedFunction>),
}

/// One block of a code heap.
pub struct Blob {
    /// Those of the whole block.
    pub addresses: Range<u64>,
    pub code_start: u64,
    /// The size of its frame with the return address, or zero if that varies.
    pub frame_bytes: u64,
    pub kind: BlobKind,
}

/// The addresses of the parts of a compiled method.
struct PartAddresses {
    metadata: Range<u64>,
    scopes: Range<u64>,
    pc_descs: Range<u64>,
    deopt_handler: u64,
}

/// Returns the address of the block that holds `pc`, unless that is free.
fn find_block(heap: &CodeHeap, memory: &dyn Memory, pc: u64) -> Option<u64> {
    let mut blocks = Blocks::new(memory);
    let mut segment = (pc - heap.addresses.start) >> heap.segment_shift;
    for _ in 0..MAX_SEGMENT_STEPS {
        match blocks.get(heap.segment_map.wrapping_add(segment), 1)?[0] {
            0 => return Some(heap.addresses.start + (segment << heap.segment_shift)),
            FREE_SEGMENT => return None,
            distance => segment = segment.checked_sub(distance.into())?,
        }
    }
    None
}

fn code_addresses(parts: Parts, start: u64, header: &[u8]) -> Option<Range<u64>> {
    Some(match parts {
        Parts::InBlob { code_begin, code_end, .. } => {
            code_begin.read(header)?..code_end.read(header)?
        }
        Parts::Apart { code_offset, code_end_offset, .. } => {
            start.wrapping_add(code_offset.read(header)?)
                ..start.wrapping_add(code_end_offset.read(header)?)
        }
    })
}

fn part_addresses(parts: Parts, start: u64, header: &[u8]) -> Option<PartAddresses> {
    let after =
        |base: u64, offset: super::structs::Field| Some(base.wrapping_add(offset.read(header)?));
    Some(match parts {
        Parts::InBlob {
            metadata_offset,
            scopes_begin,
            pcs_offset,
            pcs_end_offset,
            deopt_handler,
            ..
        } => PartAddresses {
            metadata: after(start, metadata_offset)?..scopes_begin.read(header)?,
            scopes: scopes_begin.read(header)?..after(start, pcs_offset)?,
            pc_descs: after(start, pcs_offset)?..after(start, pcs_end_offset)?,
            deopt_handler: deopt_handler.read(header)?,
        },
        Parts::Apart {
            mutable_data,
            mutable_size,
            relocation_size,
            immutable_data,
            immutable_size,
            pcs_offset,
            scopes_offset,
            deopt_handler_offset,
            ..
        } => {
            let mutable = mutable_data.read(header)?;
            let immutable = immutable_data.read(header)?;
            PartAddresses {
                metadata: after(mutable, relocation_size)?..after(mutable, mutable_size)?,
                scopes: after(immutable, scopes_offset)?..after(immutable, immutable_size)?,
                pc_descs: after(immutable, pcs_offset)?..after(immutable, scopes_offset)?,
                deopt_handler: after(start, deopt_handler_offset)?,
            }
        }
    })
}

fn read_part(memory: &dyn Memory, part: Range<u64>) -> Option<Vec<u8>> {
    let size = part.end.checked_sub(part.start).filter(|&size| size <= MAX_PART_BYTES)?;
    memory.bytes(part.start, 0, size as usize)
}

fn parse_pc_descs(layout: &BlobLayout, table: &[u8]) -> Vec<PcDesc> {
    let parse = |fields: &[u8]| {
        let offset = layout.pc_desc_offset.read_signed(fields)?.try_into().ok()?;
        let scope = layout.pc_desc_scope.read(fields)? as u32;
        // The first and the last only mark the ends, and have no scope.
        (scope != 0).then_some(PcDesc { offset, scope })
    };
    table.chunks_exact(layout.pc_desc_size).filter_map(parse).collect()
}

impl Blob {
    /// Reads the blob that holds `pc`, with what tells whether it is still there.
    pub fn read(layout: &Layout, memory: &dyn Memory, pc: u64) -> Option<(Self, Fingerprint)> {
        let fields = &layout.blob;
        let heap = layout.heaps.iter().find(|heap| heap.addresses.contains(&pc))?;
        let block = find_block(heap, memory, pc)?;
        let start = block.checked_add(fields.block_size as u64)?;
        let mut fingerprint = Fingerprint::default();
        // A stub can be shorter than a compiled method's header, and the last in its heap.
        let mut bytes = vec![0; fields.block_size + fields.header_size];
        memory.copy(&[Region::at(block, 0, bytes.len())], &mut bytes);
        let header = &bytes[fields.block_size..];
        let mut add_to_fingerprint = |base: u64, object: &[u8], field: super::structs::Field| {
            let value = object.get(field.offset..)?.get(..field.size)?;
            fingerprint.add(Region::at(base, field.offset, field.size), value);
            field.read(object)
        };
        let is_used = add_to_fingerprint(block, &bytes, fields.block_is_used)? != 0;
        let name = memory
            .c_string(add_to_fingerprint(start, header, fields.name)?, MAX_BLOB_NAME_BYTES)?;
        let addresses = block..start.checked_add(fields.size.read(header)?)?;
        let code = code_addresses(fields.parts, start, header)?;
        if !is_used || !addresses.contains(&pc) || !addresses.contains(&code.start) {
            return None;
        }
        let frame_bytes = fields.frame_words.read_signed(header)?.clamp(0, 1 << 20) as u64 * 8;
        let code_start = code.start;
        let kind = match &*name {
            b"Interpreter" => BlobKind::Interpreter,
            // These replace their caller's frame, so the stack has parts of the old one and the new.
            b"DeoptimizationBlob" | b"UncommonTrapBlob" => return None,
            name if !is_name(name) => return None,
            b"nmethod" | b"native nmethod" => {
                // It rises with each compilation.
                add_to_fingerprint(start, header, fields.compile_id)?;
                let parts = part_addresses(fields.parts, start, header)?;
                let complete_at = fields.frame_complete_offset.read_signed(header)?.max(0) as usize;
                BlobKind::Compiled(Box::new(Compiled {
                    method: fields.method.read(header)?,
                    deopt_handler: parts.deopt_handler,
                    original_pc_offset: fields.original_pc_offset.read(header)?,
                    partial_frames: PartialFrames::find(
                        &read_part(memory, code)?,
                        frame_bytes,
                        complete_at,
                    ),
                    pc_descs: parse_pc_descs(fields, &read_part(memory, parts.pc_descs)?),
                    scopes: read_part(memory, parts.scopes)?,
                    metadata: read_part(memory, parts.metadata)?,
                    major_version: layout.major_version,
                }))
            }
            _ => {
                let name = [b"[", &*name, b"]"].concat().into();
                BlobKind::Stub(Arc::new(ManagedFunction { name, file: None }))
            }
        };
        // It may have been replaced while its parts were read.
        let blob = Self { addresses, code_start, frame_bytes, kind };
        fingerprint.still_holds(memory).then_some((blob, fingerprint))
    }

    /// Returns whether `pc` is in a part of a code heap that holds no blob.
    pub fn is_free(layout: &Layout, memory: &dyn Memory, pc: u64) -> bool {
        let Some(heap) = layout.heaps.iter().find(|heap| heap.addresses.contains(&pc)) else {
            return false;
        };
        let field = layout.blob.block_is_used;
        let is_used = |block| memory.bytes(block, field.offset, field.size)?.uint(0, field.size);
        find_block(heap, memory, pc).and_then(is_used) == Some(0)
    }

    /// Returns about how many bytes it takes.
    pub fn heap_bytes(&self) -> usize {
        let BlobKind::Compiled(code) = &self.kind else { return ENTRY_BYTES };
        let tables = size_of_val(&*code.pc_descs) + code.scopes.len() + code.metadata.len();
        ENTRY_BYTES + tables + code.partial_frames.heap_bytes()
    }
}

impl Compiled {
    /// Returns whether it only calls a native method.
    pub fn is_native_wrapper(&self) -> bool {
        self.pc_descs.is_empty() && self.scopes.is_empty()
    }

    /// Returns the scopes of the call that returns to `offset`, innermost first, if there is one.
    pub fn scopes_at(&self, offset: u64) -> Option<Vec<Scope>> {
        let index = self.pc_descs.binary_search_by_key(&offset, |desc| desc.offset.into()).ok()?;
        let mut position = self.pc_descs[index].scope;
        let mut scopes = Vec::new();
        while position != 0 && scopes.len() < MAX_INLINING_DEPTH {
            let mut stream = Stream::new(self.scopes.get(position as usize..)?, self.major_version);
            position = stream.unsigned()?;
            let method = self.metadata.word(8 * (stream.unsigned()? as usize).checked_sub(1)?)?;
            // The entry of a method has the index -1, which is stored as 0.
            let bytecode_index = (stream.unsigned()? as i32).wrapping_sub(1);
            scopes.push(Scope { method, bytecode_index });
        }
        (position == 0).then_some(scopes)
    }
}
