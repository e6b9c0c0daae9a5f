//! Lookups in files that are large, forged, or read in several attempts.

use super::*;
use crate::testing::elf::{ElfBuilder, compile_library, run};
use object::elf::EM_X86_64;

/// With these, offsets are addresses.
const LOADS: [LoadSegment; 1] = [LoadSegment { offset: 0, address: 0, size: u64::MAX }];

/// The abbreviations 1 to 3: a unit, a function and an inlined function. Each has children, a start
/// and a size, and the last has a name.
const ABBREVIATIONS: &[u8] = b"\x01\x11\x01\x11\x01\x12\x0b\0\0\
                               \x02\x2e\x01\x11\x01\x12\x0b\0\0\
                               \x03\x1d\x01\x11\x01\x12\x0b\x03\x08\0\0\0";

/// Returns a unit of DWARF 4 for 16 bytes at `address`, with `depth` functions inlined in turn.
fn unit(address: u64, depth: usize) -> Vec<u8> {
    let entry = |abbreviation: u8| [&[abbreviation][..], &address.to_le_bytes(), &[16]].concat();
    let inlined = [entry(3), format!("at_{address}\0").into()].concat();
    let header = b"\x04\0\0\0\0\0\x08".to_vec();
    let body = [header, entry(1), entry(2), inlined.repeat(depth), vec![0; depth + 2]].concat();
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

fn file_with_units(units: impl IntoIterator<Item = Vec<u8>>) -> Arc<Vec<u8>> {
    let info: Vec<u8> = units.into_iter().flatten().collect();
    let builder = ElfBuilder::new(EM_X86_64).data(".debug_abbrev", ABBREVIATIONS);
    Arc::new(builder.data(".debug_info", &info).build())
}

/// Looks up `addresses`, and stops at the check after `max_checks`.
fn find(
    tables: &mut LineTables,
    file: &Arc<Vec<u8>>,
    addresses: &[u64],
    mut max_checks: u64,
) -> FoundLines {
    let check = Box::new(move || {
        max_checks = max_checks.checked_sub(1).ok_or(LineError::NOT_IN_TIME)?;
        Ok(())
    });
    tables.find(&Elf::parse(&**file).unwrap(), file.clone(), &LOADS, addresses, check)
}

fn new_tables() -> LineTables {
    LineTables::new(DwarfLimits::RECORDING)
}

fn innermost_names(found: &FoundLines) -> Vec<&str> {
    let names = found.sources.iter().flat_map(|source| &source.frames[0].function);
    names.map(|name| str::from_utf8(name).unwrap()).collect()
}

#[test]
fn only_the_units_that_are_hit_are_parsed_and_the_file_is_not_kept() {
    let file = file_with_units((1..=5000).map(|index| unit(index * 100, 20)));
    let mut tables = new_tables();
    assert_eq!(innermost_names(&find(&mut tables, &file, &[300, 350], u64::MAX)), ["at_300"]);
    let bytes_before = tables.access.bytes_read();
    let found = find(&mut tables, &file, &[400_000, 500_000], u64::MAX);
    assert_eq!(innermost_names(&found), ["at_400000", "at_500000"]);
    assert!(tables.access.bytes_read() - bytes_before < 10_000);
    assert_eq!(Arc::strong_count(&file), 1);
}

#[test]
fn inlining_without_end_does_not_overflow_the_stack_and_costs_only_that_lookup() {
    let file = file_with_units([unit(100, 1), unit(200, 500_000)]);
    let mut tables = new_tables();
    let found = find(&mut tables, &file, &[200], u64::MAX);
    assert_eq!((found.sources.len(), found.error), (0, LineError::MALFORMED));
    assert_eq!(innermost_names(&find(&mut tables, &file, &[100], u64::MAX)), ["at_100"]);
}

#[test]
fn a_unit_over_the_limit_is_left_out_with_that_reason() {
    let file = file_with_units([unit(100, 1), unit(200, 100), unit(300, 1)]);
    let mut tables = LineTables::new(DwarfLimits { unit_bytes: 1000, ..DwarfLimits::RECORDING });
    let found = find(&mut tables, &file, &[100, 200, 300], u64::MAX);
    assert_eq!(innermost_names(&found), ["at_100", "at_300"]);
    assert_eq!(found.error, LineError::TOO_LARGE);
}

#[test]
fn a_function_that_the_linker_discarded_lends_its_lines_to_no_address() {
    let file = file_with_units([unit(0, 1), unit(8, 1)]);
    let found = find(&mut new_tables(), &file, &[4, 12, 20], u64::MAX);
    assert_eq!(innermost_names(&found), ["at_8"]);
    assert_eq!(found.sources[0].offset, 20);
}

#[test]
fn a_lookup_that_is_stopped_anywhere_gives_nothing_wrong_and_the_next_gives_all() {
    let library = compile_library(include_str!("../../../tests/workloads/lines.c"), &["-O2", "-g"]);
    let path = library.path().to_str().unwrap();
    for compression in ["none", "zlib"] {
        run("objcopy", &[&format!("--compress-debug-sections={compression}"), path]);
        let file = Arc::new(std::fs::read(path).unwrap());
        let text = Elf::parse(&*file).unwrap().section(".text").unwrap().clone();
        let addresses: Vec<u64> = (text.address..text.address + text.size).step_by(7).collect();
        let all = find(&mut new_tables(), &file, &addresses, u64::MAX).sources;
        assert!(all.iter().any(|source| source.frames.len() == 3));
        for max_checks in 0..150 {
            let mut tables = new_tables();
            let stopped = find(&mut tables, &file, &addresses, max_checks);
            assert!(stopped.sources.iter().all(|source| all.contains(source)), "{max_checks}");
            assert!(stopped.sources == all || stopped.error == LineError::NOT_IN_TIME);
            assert_eq!(find(&mut tables, &file, &addresses, u64::MAX).sources, all);
        }
    }
}
