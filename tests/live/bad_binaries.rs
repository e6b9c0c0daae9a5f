//! A bad binary, debug file or perf map costs its own function names, and no others.

use crate::common::*;
use crate::live::*;
use std::collections::BTreeMap;

live_tests! {
    truncated_huge_and_malformed_binaries: [Root],
    fifos_links_and_forged_build_ids: [Root, Program("objcopy")],
    bad_perf_maps: [Root],
}

/// Records `script` and then a valid binary, and asserts that the valid one has its names.
///
/// Returns the binaries that have unnamed samples, by the reason that `info` states.
fn record_beside_a_valid_binary(dir: &TestDir, script: &str) -> BTreeMap<String, Vec<String>> {
    dir.compile_workload("good", "own_good", "-static");
    dir.write("script", format!("{script}\n./good burn 100"));
    dir.run("nsrecord -F 999 --call-graph dwarf -- sh -e script");
    assert_named(dir, &["good"], 0.9);

    let mut binaries_by_reason = BTreeMap::new();
    for entry in array(&dir.info("--verify")["symbols"]["unknown"]) {
        let binaries = entry["binaries"].as_object().unwrap().keys().cloned().collect();
        binaries_by_reason.insert(row_label(entry, "reason"), binaries);
    }
    binaries_by_reason
}

fn truncated_huge_and_malformed_binaries() {
    // The offsets of fields in ELF's file header and in its section headers.
    const E_SHOFF: usize = 0x28;
    const SH_TYPE: usize = 4;
    const SH_OFFSET: usize = 24;
    const SH_SIZE: usize = 32;
    const SH_LINK: usize = 40;
    const SECTION_HEADER_BYTES: usize = 64;
    const SHT_SYMTAB: u8 = 2;

    let dir = TestDir::new();
    dir.compile_workload("valid", "own_valid", "-static");
    let valid = dir.read("valid");
    let word = |at: usize| u64::from_le_bytes(valid[at..at + 8].try_into().unwrap()) as usize;
    let patched = |at: usize, new: &[u8]| [&valid[..at], new, &valid[at + new.len()..]].concat();
    let mut section_headers = (word(E_SHOFF)..).step_by(SECTION_HEADER_BYTES);
    let symtab = section_headers.find(|header| valid[header + SH_TYPE] == SHT_SYMTAB).unwrap();
    dir.write("cut", &valid[..word(symtab + SH_OFFSET) + 100]);
    dir.write("huge", patched(symtab + SH_SIZE, &(1_u64 << 30).to_le_bytes()));
    dir.write("wild", patched(symtab + SH_OFFSET, &(u64::MAX - 7).to_le_bytes()));
    dir.write("unlinked", patched(symtab + SH_LINK, &[0xff; 4]));

    let reasons = record_beside_a_valid_binary(
        &dir,
        "truncate -s 1100M huge
         for binary in cut huge unlinked wild; do
             chmod +x $binary
             ./$binary burn 100
         done",
    );
    assert_unnamed(&dir, &["cut", "huge", "unlinked", "wild"]);
    assert_eq!(reasons["malformed"], ["cut", "unlinked", "wild"]);
    assert_eq!(reasons["too_large"], ["huge"]);
}

fn fifos_links_and_forged_build_ids() {
    let dir = TestDir::new();
    let same_build_id = "-static -Wl,--build-id=0xabcd0123";
    dir.compile_workload("victim/x", "own_victim", same_build_id);
    dir.compile_workload("forger/x", "own_forger", same_build_id);
    dir.compile_workload("other", "own_other", "-static");
    // Each root has the victim's binary stripped, and something bad in place of its debug file.
    dir.run(
        "by_id=usr/lib/debug/.build-id/ab
         for root in fifo absolute relative device mismatch; do
             mkdir -p $root/$by_id
             strip -o $root/x victim/x
         done
         debug_file=$by_id/cd0123.debug
         mkfifo fifo/$debug_file
         ln -s $PWD/victim/x absolute/$debug_file
         ln -s ../../../../../../victim/x relative/$debug_file
         ln -s /proc/self/root/dev/zero device/$debug_file
         cp other mismatch/$debug_file",
    );

    record_beside_a_valid_binary(
        &dir,
        "for root in forger victim fifo absolute relative device mismatch; do
             workload chroot $root run /x name $root burn 100
         done",
    );
    assert_named(&dir, &["victim", "forger"], 0.9);
    assert_unnamed(&dir, &["fifo", "absolute", "relative", "device", "mismatch"]);
}

fn bad_perf_maps() {
    let dir = TestDir::new();
    dir.write("outside.map", "0 7fffffffffffffff own_outside\n");
    dir.run(
        "for root in fifo link huge endless foreign; do
             mkdir -p $root/tmp
             cp $(which workload) $root/x
         done
         map=tmp/perf-1.map
         mkfifo fifo/$map
         ln -s $PWD/outside.map link/$map
         truncate -s 1100M huge/$map
         truncate -s 1M endless/$map
         install -o 65534 outside.map foreign/$map",
    );

    let reasons = record_beside_a_valid_binary(
        &dir,
        "for root in fifo link huge endless foreign; do
             unshare -pf workload chroot $root run /x name $root jit own_$root 100
         done",
    );
    assert!(reasons.contains_key("no_perf_map"), "{reasons:?}");
    assert_unnamed(&dir, &["fifo", "link", "huge", "endless", "foreign"]);
}
