//! The bodies of the fuzz targets. None may panic or hang, whatever its input is.
//!
//! `tests/integration/fuzz_seeds.rs` runs each of them on its seeds, and on mutations of those.

use super::stages::{Decoded, Encoding, MemoryRing};
use crate::binaries::Elf;
use crate::error::Result;
use crate::format::records::LineError;
use crate::format::{ChunkHeader, ChunkKind, Function, MAX_SOURCE_DEPTH, SegmentId};
use crate::model::{MonotonicNs, TimeSpan, WallOffset};
use crate::perf_data;
use crate::query::{
    self, ContainerList, Filter, Grouping, Key, RowOptions, StackDetail, TimeBuckets, TimedRecord,
};
use crate::reader::{Inputs, ScanSummary, Segment};
use crate::records::{Cursor, Header, SampleFields, SampleFormat, kind};
use crate::symbols::{
    DumpClock, DumpedCode, DwarfLimits, ElfSymbols, Jitdump, KernelSymbols, LineTables, PerfMap,
    demangle,
};
use crate::unwind::{InferredRules, UnwindTable};
use crate::view::{Zone, dump, losses};
use std::sync::Arc;

/// Decodes the kernel's records in any format, and passes them through a ring, the tracker and the
/// encoder. The recording that results must be undamaged.
///
/// The input is eight bytes for a [`SampleFormat`], and then records with two-byte headers.
pub fn records(data: &[u8]) {
    const RING_BYTES: usize = 4096;
    const RECORD_INTERVAL_NS: u64 = 1 << 26;
    let mut cursor = Cursor::new(data);
    let Some(format) = take_format(&mut cursor) else { return };

    let mut ring = MemoryRing::new(RING_BYTES);
    let whole_words = cursor.rest().len().min(RING_BYTES) / 8;
    ring.push(&cursor.rest()[..8 * whole_words]);
    ring.drain(|body| _ = format.decode_sample(body));

    let mut encoding = Encoding::new("fuzz", 0);
    let mut samples = Decoded::default();
    let mut time = 0;
    while let Some((header, body)) = take_record(&mut cursor) {
        _ = format.decode_sideband(header, body);
        time += RECORD_INTERVAL_NS;
        let record = [with_time(header, body, time)];
        encoding.apply(&record);
        samples.decode(&record);
        encoding.add(0, &samples);
    }
    let recording = [encoding.seal(time), encoding.close(time)].concat();
    assert_undamaged(recording);
}

/// Makes a format of the next eight bytes: four for its fields, and four that the rest share.
fn take_format(cursor: &mut Cursor<'_>) -> Option<SampleFormat> {
    let fields = u64::from(cursor.u32()?);
    let other_bits = u64::from(cursor.u32()?);
    Some(SampleFormat {
        fields: SampleFields::from_bits_retain(fields),
        read_format: other_bits & 0xff,
        branch_sample_type: other_bits,
        regs_user: other_bits >> 20,
        regs_intr: other_bits >> 20,
        sample_id_all: fields >> 31 != 0,
        period: 1,
        max_stack: (other_bits & 7) as u32,
    })
}

/// Returns the next record's header and body.
///
/// Its first two bytes have five bits for its kind, five for its size in words, and at the top the
/// three flags of `misc` that matter. The kind's bits are also the CPU mode.
fn take_record<'a>(cursor: &mut Cursor<'a>) -> Option<(Header, &'a [u8])> {
    let bits = cursor.u16()?;
    let body = cursor.take_words((bits >> 5 & 0x1f).into())?;
    Some((Header { kind: (bits & 0x1f).into(), misc: bits & 0xe01f, size: 0 }, body))
}

/// Returns a record with `time` in place of its own. Real times come from the kernel's clock, which
/// is far from the end of its range.
fn with_time(header: Header, body: &[u8], time: u64) -> Vec<u8> {
    const SAMPLE_TIME_OFFSET: usize = 16;
    let offset = match header.kind {
        kind::SAMPLE => SAMPLE_TIME_OFFSET,
        _ => body.len().saturating_sub(size_of_val(&time)),
    };
    let mut body = body.to_vec();
    for (byte, time_byte) in body.iter_mut().skip(offset).zip(time.to_ne_bytes()) {
        *byte = time_byte;
    }
    Header::wrap(header.kind, header.misc, &body)
}

/// Runs each kind of query on a recording, and returns the summary of one of the scans.
fn read_all(recording: Vec<u8>) -> Result<ScanSummary> {
    let mut inputs = Inputs::default();
    inputs.add_reader("fuzz".into(), Arc::new(recording))?;
    let filter = Filter::default();

    let buckets =
        inputs.span().map(|span| TimeBuckets::covering(span, 10, std::time::Duration::ZERO));
    let grouping = Grouping { buckets, ..Grouping::new(Key::ALL, StackDetail::Leaf) };
    let flat = query::aggregate(&inputs, &filter, grouping)?;
    query::tabulate(&flat.profile, RowOptions::default());
    losses::lines(&flat.summary, &Zone(jiff::tz::TimeZone::UTC), losses::MAX_LISTED_GAPS);

    let grouping = Grouping::new(&[Key::Comm, Key::Sym], StackDetail::Functions);
    let with_stacks = query::aggregate(&inputs, &filter, grouping)?;
    query::tabulate(
        &with_stacks.profile,
        RowOptions { totals: true, call_trees: true, tree_base: None },
    );

    let render = |out: &mut dyn std::io::Write, segment: &Segment, record: &TimedRecord| {
        dump::write_json(out, segment, record, true)
    };
    query::write_in_time_order(&inputs, &filter, render, &mut std::io::sink())?;
    query::scan(&inputs, &filter, &mut ContainerList::new(&filter, &[]))?;
    Ok(flat.summary)
}

/// Panics unless a recording that this crate has written is read without damage.
fn assert_undamaged(recording: Vec<u8>) {
    let summary = read_all(recording).expect("what was written is a recording");
    assert!(summary.damage.is_empty(), "{:?}", summary.damage);
}

/// Reads the input as a recording. Then it reads it as the payloads of a definitions chunk and a
/// data chunk with valid checksums, split where its first two bytes say.
pub fn frames(data: &[u8]) {
    _ = read_all(data.into());
    let Some((split, payloads)) = data.split_first_chunk() else { return };
    let split = usize::from(u16::from_le_bytes(*split)).min(payloads.len());
    let definitions_chunk = frame(ChunkKind::DEFINITIONS.0, 0, &payloads[..split]);
    let data_chunk = frame(ChunkKind::DATA.0, 1, &payloads[split..]);
    _ = read_all([definitions_chunk, data_chunk].concat());
}

/// Imports the input as a perf.data. If that succeeds, the recording must be undamaged.
pub fn perf_data(data: &[u8]) {
    let mut recording = Vec::new();
    if let Ok(true) = perf_data::import("fuzz", &[&data.to_vec()], None, &mut recording) {
        assert_undamaged(recording);
    }
}

/// Parses the input as an ELF file, and looks up functions and unwind rules in its sections. That
/// covers the symbol tables, the PLT, Go's table, the call frame information and the analysis of
/// code.
pub fn elf(data: &[u8]) {
    const MAX_SECTIONS: usize = 40;
    let file = data.to_vec();
    let Ok(elf) = Elf::parse(&file) else { return };
    look_up_lines(&elf, &file);
    let symbols = ElfSymbols::load(&elf, &file);
    let table = UnwindTable::load(&elf, &file);
    let inferred = InferredRules::load(&elf, &file, &table);
    let mut unwind_context = gimli::UnwindContext::new();
    for section in elf.sections.iter().take(MAX_SECTIONS) {
        for distance in [0, 8, 16, 37, section.size / 2] {
            let address = section.address.wrapping_add(distance);
            if let Some(function) = symbols.function_at(&elf, &file, address) {
                assert_covers(&function, address);
                demangle(&function.name);
            }
            symbols.resolve(&elf, &file, &[section.offset.wrapping_add(distance)]);
            table.rule_at(address, &mut unwind_context);
            inferred.rule_at(address);
        }
    }
}

/// Looks up source lines in a file's code, from DWARF and from Go's table.
fn look_up_lines(elf: &Elf, file: &[u8]) {
    const MAX_CHECKS: u32 = 20_000;
    let limits = DwarfLimits { unpacked_bytes: 1 << 20, ..DwarfLimits::RECORDING };
    let offsets: Vec<u64> = (elf.loads.iter())
        .flat_map(|load| (0..32).map(|part| load.offset.wrapping_add(load.size / 32 * part)))
        .collect();
    let mut checks = 0;
    let check = Box::new(move || {
        checks += 1;
        if checks < MAX_CHECKS { Ok(()) } else { Err(LineError::NOT_IN_TIME) }
    });
    let found =
        LineTables::new(limits).find(elf, Arc::new(file.to_vec()), &elf.loads, &offsets, check);
    for source in found.sources {
        assert!((1..=MAX_SOURCE_DEPTH).contains(&source.frames.len()), "{source:?}");
    }
}

/// Parses the input as a growing perf map and jitdump, as `/proc/kallsyms` and as a mangled name.
pub fn symbol_lists(data: &[u8]) {
    const MODULES: &str = "m 8192 0 - Live 0x2000\n";
    let mut perf_map = PerfMap::default();
    let mut kernel = KernelSymbols::parse(data, MODULES);
    for file in [data[..data.len() / 2].to_vec(), data.to_vec()] {
        _ = perf_map.refresh(&file, MonotonicNs(1));
        for address in [0, 1, 0x10, 0x1000, 0x2fff, u64::MAX] {
            let found =
                [perf_map.function_at(address, MonotonicNs(1), &file), kernel.function_at(address)];
            for function in found.iter().flatten() {
                assert_covers(function, address);
            }
        }
    }
    demangle(data);
    jitdump(data);
}

/// Parses the input as the records of a jitdump, and as a whole one.
fn jitdump(data: &[u8]) {
    let header = [&b"DTiJ\x01\0\0\0\x28"[..], &[0; 31]].concat();
    let written = TimeSpan::new(MonotonicNs::ZERO, MonotonicNs(1 << 40));
    for whole in [[&header, data].concat(), data.to_vec()] {
        let mut dump = Jitdump::default();
        for file in [whole[..whole.len() / 2].to_vec(), whole] {
            _ = dump.refresh(&file, DumpClock { offset: 0, written });
            for change in dump.take_changes() {
                if let DumpedCode::Named(name) =
                    dump.code_at(change.addresses.start, TimeSpan::at(change.time))
                {
                    assert!(name.read(&file).is_some_and(|name| !name.is_empty()));
                }
            }
        }
    }
}

fn assert_covers(function: &Function, address: u64) {
    assert!(function.contains(address), "{function:?} was found for {address:#x}");
}

/// Returns a chunk with a valid header and checksum around any payload.
pub fn frame(kind: u8, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let span = TimeSpan::new(MonotonicNs::ZERO, MonotonicNs(1 << 40));
    let header = ChunkHeader::new(ChunkKind(kind), SegmentId(1), sequence, span, WallOffset(0));
    let mut bytes = Vec::new();
    header.write_uncompressed(payload, &mut bytes);
    bytes
}
