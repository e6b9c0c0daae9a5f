//! The bodies of the fuzz targets. The tests run them too, on seeded input. None may panic or hang.

use super::stages::{Decoded, Encoding, MemoryRing};
use crate::format::{FrameHeader, FrameKind};
use crate::query::{self, Buckets, Filter, Frames, Inputs, Key, Profile, Tabulator};
use crate::records::{Cursor, Header, Layout};
use crate::symbols::{Cfi, Elf, ElfNames, KernelNames, PerfMap, demangle};
use crate::view::dump::{DumpFormat, Dumper};
use crate::view::{self, Zone};
use std::sync::Arc;

/// Kernel records under any layout, then through a ring, the tracker and the encoder.
pub fn records(data: &[u8]) {
    let mut cursor = Cursor::new(data);
    let Some([fields, read_format, branch_type, registers]) =
        cursor.u32().zip(cursor.u32()).map(|(a, b)| [a, b & 0xff, b, b >> 20].map(u64::from))
    else {
        return;
    };
    let layout = Layout {
        fields,
        read_format,
        branch_type,
        user_registers: registers,
        interrupt_registers: registers,
        trailer: fields >> 31 != 0,
        period: 1,
    };
    let mut ring = MemoryRing::new(4096);
    ring.push(&cursor.rest()[..cursor.rest().len().min(4096) & !7]);
    ring.drain(|body| _ = layout.sample(body));
    let mut encoding = Encoding::new("fuzz", 0);
    let (mut decoded, mut time) = (Decoded::default(), 0_u64);
    while let Some((kind, body)) = cursor
        .u16()
        .and_then(|head| Some((head & 0xe01f, cursor.take_words((head >> 5 & 31).into())?)))
    {
        let header = Header { kind: (kind & 31).into(), misc: kind, size: 0 };
        let _ = layout.sideband(header, body);
        // Times come from the kernel's clock, which is far from the end of its range.
        let mut body = body.to_vec();
        let at = if header.kind == crate::records::kind::SAMPLE {
            16
        } else {
            body.len().saturating_sub(8)
        };
        time += 1 << 26;
        body.iter_mut().skip(at).zip(time.to_ne_bytes()).for_each(|(byte, value)| *byte = value);
        let record = [Header::wrap(header.kind, header.misc, &body)];
        encoding.apply(&record);
        decoded.decode(&record);
        encoding.add(0, &decoded);
    }
    let bytes = [encoding.seal(time), encoding.close(time)].concat();
    assert_eq!(read_all(bytes), Some(0), "the writer's own frames are whole");
}

/// Runs the views over a stream, and gives the count of damaged parts.
fn read_all(bytes: Vec<u8>) -> Option<usize> {
    let mut inputs = Inputs::default();
    inputs.add_source("fuzz".into(), Arc::new(bytes)).ok()?;
    let (filter, zone) = (Filter::default(), Zone(jiff::tz::TimeZone::UTC));
    let mut tabulator = Tabulator::new(Key::ALL, inputs.span().map(|span| Buckets::over(span, 10)));
    let findings = query::scan(&inputs, &filter, &mut tabulator).ok()?;
    tabulator.finish(findings.events.len());
    view::missing_lines(&findings, &zone, 3);
    query::scan(
        &inputs,
        &filter,
        &mut Dumper::new(&mut std::io::sink(), DumpFormat::Jsonl, &filter, &zone),
    )
    .ok()?;
    query::scan(&inputs, &filter, &mut view::containers::Census::new(&filter, &[])).ok()?;
    let mut profile = Profile::new(&[Key::Comm, Key::Sym], Frames::ByAddress);
    query::scan(&inputs, &filter, &mut profile).ok()?;
    profile.finish(findings.events.len(), true, true);
    Some(findings.damage.len())
}

/// A stream as it is, and as payloads in frames whose checksums hold.
pub fn frames(data: &[u8]) {
    read_all(data.into());
    let Some((split, payloads)) = data.split_first_chunk() else { return };
    let (definitions, timeline) =
        payloads.split_at(usize::from(u16::from_le_bytes(*split)).min(payloads.len()));
    read_all(
        [
            frame(FrameKind::DEFINITIONS.0, 0, definitions),
            frame(FrameKind::TIMELINE.0, 1, timeline),
        ]
        .concat(),
    );
}

/// A perf.data, whose conversion must be a sound recording.
pub fn perf_data(data: &[u8]) {
    let mut converted = Vec::new();
    if matches!(
        crate::convert::import::convert("fuzz", &[&data.to_vec()], &mut converted),
        Ok(true)
    ) {
        assert_eq!(read_all(converted), Some(0), "the converter's own frames are whole");
    }
}

/// An ELF file with all that is parsed out of one: tables, stubs, Go's functions and rules for unwinding.
pub fn elf(data: &[u8]) {
    let file = data.to_vec();
    let Ok(elf) = Elf::parse(&file) else { return };
    let (names, cfi, mut context) =
        (ElfNames::load(&elf, &file), Cfi::load(&elf, &file), gimli::UnwindContext::new());
    for section in elf.sections.iter().take(40) {
        for distance in [0, 8, 16, 37, section.size / 2] {
            let address = section.address.wrapping_add(distance);
            if let Some(function) = names.function_at(&elf, &file, address) {
                assert!(
                    address.wrapping_sub(function.start) < function.size,
                    "a function covers its address"
                );
                demangle(&function.name);
            }
            cfi.rule_at(section.offset.wrapping_add(distance), &mut context);
        }
    }
}

/// A perf map that grows, `/proc/kallsyms` and a mangled name.
pub fn symbol_lists(data: &[u8]) {
    let (mut map, mut kernel) =
        (PerfMap::default(), KernelNames::parse(data, &[("[m]", 0x2000..0x4000)]));
    for file in [data[..data.len() / 2].to_vec(), data.to_vec()] {
        let _ = map.follow(&file);
        for address in [0, 1, 0x10, 0x1000, 0x2fff, u64::MAX] {
            for function in
                [map.function_at(address, &file), kernel.function_at(address)].into_iter().flatten()
            {
                assert!(
                    address.wrapping_sub(function.start) < function.size,
                    "a function covers its address"
                );
            }
        }
    }
    demangle(data);
}

/// A sound frame around any payload.
pub fn frame(kind: u8, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let (size, mut bytes) = (payload.len() as u32, Vec::new());
    FrameHeader {
        stored_size: size,
        payload_size: size,
        payload_checksum: crc32fast::hash(payload),
        ..FrameHeader::new(FrameKind(kind), 1, sequence, (0, 1 << 40), 0)
    }
    .write(&mut bytes);
    bytes.extend(payload);
    bytes
}
