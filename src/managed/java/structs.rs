//! Where a VM has its fields: the [`Layout`], from its tables `gHotSpotVMStructs` and
//! `gHotSpotVMTypes`. HotSpot exports those for its own debugger.

use crate::managed::memory::{Blocks, Fields};
use crate::managed::runtime_binary::Exports;
use crate::managed::{Memory, RuntimeBinary};
use crate::model::{Language, MissingFrames, RuntimeVersion};
use crate::util::text;
use foldhash::HashMap;
use std::ops::Range;

/// The versions against whose source the meaning of each field has been checked.
const SUPPORTED_VERSIONS: [u8; 3] = [17, 21, 25];
const MAX_ENTRIES: u64 = 4096;
const MAX_NAME_BYTES: usize = 64;
/// No field is further into its object, and no object that is read is larger.
const MAX_OBJECT_BYTES: u64 = 4096;
const MAX_HEAPS: i32 = 8;

/// A number in an object.
#[derive(Clone, Copy, Debug, Default)]
pub struct Field {
    pub offset: usize,
    pub size: usize,
}

impl Field {
    /// Returns its value in the bytes of an object.
    pub fn read(self, object: &[u8]) -> Option<u64> {
        object.uint(self.offset, self.size)
    }

    /// Like [`Self::read`], for a number with a sign.
    pub fn read_signed(self, object: &[u8]) -> Option<i64> {
        let unused_bits = 64 - 8 * self.size as u32;
        Some((self.read(object)? << unused_bits) as i64 >> unused_bits)
    }
}

/// One of the areas in which the VM keeps the code that it makes.
#[derive(Clone, Debug)]
pub struct CodeHeap {
    pub addresses: Range<u64>,
    /// It has a byte for each segment, which says how far back its block starts.
    pub segment_map: u64,
    pub segment_shift: u32,
}

/// Where a compiled method has its code and its tables.
#[derive(Clone, Copy, Debug)]
pub enum Parts {
    /// In 17 and 21, all are in the blob.
    InBlob {
        code_begin: Field,
        code_end: Field,
        metadata_offset: Field,
        scopes_begin: Field,
        pcs_offset: Field,
        pcs_end_offset: Field,
        deopt_handler: Field,
    },
    /// In 25, the tables are in two blocks of their own.
    Apart {
        code_offset: Field,
        code_end_offset: Field,
        mutable_data: Field,
        mutable_size: Field,
        relocation_size: Field,
        immutable_data: Field,
        immutable_size: Field,
        pcs_offset: Field,
        scopes_offset: Field,
        deopt_handler_offset: Field,
    },
}

/// The fields of a `CodeBlob`, and of the `nmethod` that it may be.
#[derive(Clone, Debug)]
pub struct BlobLayout {
    /// The size of the `HeapBlock` before it.
    pub block_size: usize,
    pub block_is_used: Field,
    /// The size of an `nmethod`.
    pub header_size: usize,
    pub name: Field,
    pub size: Field,
    pub frame_words: Field,
    pub frame_complete_offset: Field,
    pub method: Field,
    pub compile_id: Field,
    pub original_pc_offset: Field,
    pub parts: Parts,
    pub pc_desc_size: usize,
    pub pc_desc_offset: Field,
    pub pc_desc_scope: Field,
}

/// The fields on the way from a `Method` to its names and lines.
#[derive(Clone, Debug)]
pub struct MethodLayout {
    pub const_method: Field,
    pub const_method_size: usize,
    pub constants: Field,
    pub total_words: Field,
    pub flags: Field,
    pub code_size: Field,
    pub name_index: Field,
    pub pool_size: usize,
    pub pool_holder: Field,
    pub source_file_index: Field,
    pub class_name: Field,
    pub symbol_length: Field,
    pub symbol_body: usize,
}

/// All that is constant for one VM.
#[derive(Clone, Debug)]
pub struct Layout {
    pub major_version: u8,
    pub heaps: Vec<CodeHeap>,
    /// Where Java code returns to the stub through which native code has called it.
    pub call_stub_return: u64,
    pub blob: BlobLayout,
    pub method: MethodLayout,
}

/// One line of `gHotSpotVMStructs`.
struct Entry {
    type_name: String,
    offset: u64,
    /// For a static field, its address.
    address: u64,
}

/// The VM's two tables.
#[derive(Default)]
struct Tables {
    /// By `Class::_field`.
    fields: HashMap<String, Entry>,
    sizes: HashMap<String, u64>,
}

/// A reader of one of the tables, whose own layout is in further exported variables.
struct TableReader<'a> {
    exports: &'a Exports,
    blocks: Blocks<'a>,
    /// What the names of those variables start with.
    prefix: &'static str,
}

impl TableReader<'_> {
    fn variable(&mut self, name: &str) -> Option<u64> {
        self.blocks.word(*self.exports.get(name)?, 0)
    }

    /// Returns the given columns of each entry, up to the entry whose first is zero.
    fn rows<const N: usize>(&mut self, table: &str, columns: [&str; N]) -> Option<Vec<[u64; N]>> {
        let prefix = self.prefix;
        let start = self.variable(table)?;
        let stride = self.variable(&format!("{prefix}ArrayStride"))?;
        let offsets = columns.map(|column| self.variable(&format!("{prefix}{column}Offset")));
        let mut rows = Vec::new();
        for index in 0..MAX_ENTRIES {
            let entry = start.wrapping_add(index.wrapping_mul(stride));
            let mut row = [0; N];
            for (value, offset) in row.iter_mut().zip(offsets) {
                *value = self.blocks.word(entry, offset? as usize)?;
            }
            if row[0] == 0 {
                return Some(rows);
            }
            rows.push(row);
        }
        None
    }

    /// Returns the text at `address`, which is empty if there is none.
    fn text(&mut self, address: u64) -> String {
        let bytes = self.blocks.get(address, MAX_NAME_BYTES).unwrap_or_default();
        String::from_utf8_lossy(text::until_nul(bytes)).into()
    }
}

impl Tables {
    fn read(binary: &RuntimeBinary<'_>, memory: &dyn Memory) -> Option<Self> {
        let exports = &binary.exports(|name| name.starts_with("gHotSpotVM"))?;
        let mut tables = Self::default();
        let blocks = Blocks::new(memory);
        let mut reader = TableReader { exports, blocks, prefix: "gHotSpotVMStructEntry" };
        let columns = ["TypeName", "FieldName", "TypeString", "Offset", "Address"];
        for [class, field, type_name, offset, address] in
            reader.rows("gHotSpotVMStructs", columns)?
        {
            let key = format!("{}::{}", reader.text(class), reader.text(field));
            tables.fields.insert(key, Entry { type_name: reader.text(type_name), offset, address });
        }
        reader.prefix = "gHotSpotVMTypeEntry";
        for [name, size] in reader.rows("gHotSpotVMTypes", ["TypeName", "Size"])? {
            tables.sizes.insert(reader.text(name), size);
        }
        Some(tables)
    }

    fn size(&self, type_name: &str) -> Option<usize> {
        let size = *self.sizes.get(type_name)?;
        (1..=MAX_OBJECT_BYTES).contains(&size).then_some(size as usize)
    }

    fn offset(&self, name: &str) -> Option<usize> {
        let offset = self.fields.get(name)?.offset;
        (offset < MAX_OBJECT_BYTES).then_some(offset as usize)
    }

    fn field(&self, name: &str) -> Option<Field> {
        let size = match self.fields.get(name)?.type_name.as_str() {
            type_name if type_name.ends_with('*') || type_name == "address" => 8,
            type_name => self.size(type_name).filter(|&size| size <= 8)?,
        };
        Some(Field { offset: self.offset(name)?, size })
    }

    /// Reads a field of the object at `base`.
    fn value(&self, memory: &dyn Memory, base: u64, name: &str) -> Option<u64> {
        let Field { offset, size } = self.field(name)?;
        memory.bytes(base, offset, size)?.uint(0, size)
    }

    fn static_value(&self, memory: &dyn Memory, name: &str) -> Option<u64> {
        self.value(memory, self.fields.get(name)?.address, name)
    }

    fn heaps(&self, memory: &dyn Memory) -> Option<Vec<CodeHeap>> {
        let array = self.static_value(memory, "CodeCache::_heaps")?;
        let count = self.value(memory, array, "GrowableArrayBase::_len")? as i32;
        let elements = self.value(memory, array, "GrowableArray<int>::_data")?;
        let read_heap = |index: i32| {
            let heap = memory.word(elements, 8 * index as usize)?;
            let boundary = |space: &str, side: &str| {
                let space = heap.wrapping_add(self.offset(space)? as u64);
                self.value(memory, space, &format!("VirtualSpace::_{side}_boundary"))
            };
            let shift = self.value(memory, heap, "CodeHeap::_log2_segment_size")?;
            (shift < 16).then_some(CodeHeap {
                addresses: boundary("CodeHeap::_memory", "low")?
                    ..boundary("CodeHeap::_memory", "high")?,
                segment_map: boundary("CodeHeap::_segmap", "low")?,
                segment_shift: shift as u32,
            })
        };
        (0..count.min(MAX_HEAPS)).map(read_heap).collect()
    }

    fn parts(&self) -> Option<Parts> {
        if !self.fields.contains_key("nmethod::_immutable_data") {
            return Some(Parts::InBlob {
                code_begin: self.field("CodeBlob::_code_begin")?,
                code_end: self.field("CodeBlob::_code_end")?,
                metadata_offset: self.field("nmethod::_metadata_offset")?,
                scopes_begin: self.field("CompiledMethod::_scopes_data_begin")?,
                pcs_offset: self.field("nmethod::_scopes_pcs_offset")?,
                pcs_end_offset: self.field("nmethod::_dependencies_offset")?,
                deopt_handler: self.field("CompiledMethod::_deopt_handler_begin")?,
            });
        }
        Some(Parts::Apart {
            code_offset: self.field("CodeBlob::_code_offset")?,
            code_end_offset: self.field("CodeBlob::_data_offset")?,
            mutable_data: self.field("CodeBlob::_mutable_data")?,
            mutable_size: self.field("CodeBlob::_mutable_data_size")?,
            relocation_size: self.field("CodeBlob::_relocation_size")?,
            immutable_data: self.field("nmethod::_immutable_data")?,
            immutable_size: self.field("nmethod::_immutable_data_size")?,
            pcs_offset: self.field("nmethod::_scopes_pcs_offset")?,
            scopes_offset: self.field("nmethod::_scopes_data_offset")?,
            deopt_handler_offset: self.field("nmethod::_deopt_handler_offset")?,
        })
    }

    fn blob_layout(&self) -> Option<BlobLayout> {
        Some(BlobLayout {
            block_size: self.size("HeapBlock")?,
            block_is_used: self.field("HeapBlock::Header::_used")?,
            header_size: self.size("nmethod")?,
            name: self.field("CodeBlob::_name")?,
            size: self.field("CodeBlob::_size")?,
            frame_words: self.field("CodeBlob::_frame_size")?,
            frame_complete_offset: self.field("CodeBlob::_frame_complete_offset")?,
            method: self.field("nmethod::_method").or(self.field("CompiledMethod::_method"))?,
            compile_id: self.field("nmethod::_compile_id")?,
            original_pc_offset: self.field("nmethod::_orig_pc_offset")?,
            parts: self.parts()?,
            pc_desc_size: self.size("PcDesc")?,
            pc_desc_offset: self.field("PcDesc::_pc_offset")?,
            pc_desc_scope: self.field("PcDesc::_scope_decode_offset")?,
        })
    }

    fn method_layout(&self) -> Option<MethodLayout> {
        Some(MethodLayout {
            const_method: self.field("Method::_constMethod")?,
            const_method_size: self.size("ConstMethod")?,
            constants: self.field("ConstMethod::_constants")?,
            total_words: self.field("ConstMethod::_constMethod_size")?,
            flags: self.field("ConstMethod::_flags._flags").or(self.field("ConstMethod::_flags"))?,
            code_size: self.field("ConstMethod::_code_size")?,
            name_index: self.field("ConstMethod::_name_index")?,
            pool_size: self.size("ConstantPool")?,
            pool_holder: self.field("ConstantPool::_pool_holder")?,
            source_file_index: self.field("ConstantPool::_source_file_name_index")?,
            class_name: self.field("Klass::_name")?,
            symbol_length: self.field("Symbol::_length")?,
            symbol_body: self.offset("Symbol::_body[0]")?,
        })
    }
}

impl Layout {
    /// Reads it from a running VM. It fails for one of another version, or without the tables.
    pub fn read(
        binary: Option<&RuntimeBinary<'_>>,
        memory: &dyn Memory,
    ) -> Result<Self, MissingFrames> {
        let tables = binary.and_then(|binary| Tables::read(binary, memory)).unwrap_or_default();
        let version = tables.static_value(memory, "Abstract_VM_Version::_vm_major_version");
        let major = version.and_then(|version| version.try_into().ok()).unwrap_or(0);
        let layout = || {
            Some(Self {
                major_version: major,
                heaps: tables.heaps(memory)?,
                call_stub_return: tables
                    .static_value(memory, "StubRoutines::_call_stub_return_address")?,
                blob: tables.blob_layout()?,
                method: tables.method_layout()?,
            })
        };
        let layout = SUPPORTED_VERSIONS.contains(&major).then(layout).flatten();
        layout.ok_or(MissingFrames::unsupported(Language::Java, RuntimeVersion { major, minor: 0 }))
    }
}
