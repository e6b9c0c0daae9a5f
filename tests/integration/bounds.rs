//! Reading is bounded: very many stacks fit in little memory, and other input is refused early.

use crate::common::*;
use crate::fixtures::deep_stacks::{self, Shape};
use crate::fixtures::encoded::two_segments;
use crate::fixtures::shop;

#[test]
fn call_trees_of_many_deep_stacks_are_exact_under_a_memory_cap() {
    const STACKS: u64 = 1 << 16;
    let mut file = Vec::new();
    deep_stacks::write(&mut file, Shape::BinaryTree, STACKS);
    let dir = TestDir::new();
    dir.write("out.bin", file);
    let report = dir.run("ulimit -d 65536; nsrecord report -g -s dso --format json").json();
    assert_eq!(array(&report["notices"]).len(), 0, "{}", report["notices"]);

    let rows = array(&report["events"][0]["rows"]);
    let row = |name: &str| rows.iter().find(|row| row["dso"] == name).unwrap();
    assert_eq!(row("f1")["samples"], STACKS / 2);
    // It is in every stack but the one that has `f0` all the way.
    assert_eq!(row("f1")["total_samples"], STACKS - 1);
    assert_eq!(row("f1000")["total_samples"], STACKS);
    // All stacks share 103 frames below the outermost. Then they fork, seven times above 0.5%.
    let callees = array(&row("f1000")["callees"]);
    assert_eq!(callees.len(), 103 + 254);
    for node in callees {
        assert_eq!(node["samples"], STACKS >> number(&node["depth"]).saturating_sub(103), "{node}");
    }
}

#[test]
fn endless_input_is_refused_before_anything_is_copied() {
    let dir = TestDir::new();
    for input in
        ["/dev/zero", "/dev/urandom", "<(yes)", "- < <(yes)", "<(while echo; do sleep 0.1; done)"]
    {
        dir.try_run(&format!("TMPDIR=missing nsrecord report -i {input}"))
            .assert_failure(1, &["is not a recording", "in its first", "Give -i a file"]);
    }
}

#[test]
fn a_recording_that_turns_into_endless_input_is_refused() {
    shop::dir()
        .try_run("ulimit -f 65536; nsrecord report -i <(cat out.bin /dev/zero)")
        .assert_failure(1, &["starts as a recording, but then has no frame", "save it to a file"]);
}

#[test]
fn a_packed_recording_is_refused_with_the_command_that_unpacks_it() {
    let recording = shop::recording();
    // The recording's own bytes are visible in each of these, as they can be in real ones.
    let after = |start: &[u8]| [start, &recording].concat();
    let mut tar_header = [0; 512];
    tar_header[257..262].copy_from_slice(b"ustar");
    let dir = TestDir::new();
    for (file, cause, remedy) in [
        (after(b"\x1f\x8b\x08\0"), "compressed with gzip", "gzip -dc"),
        (zstd::encode_all(&*two_segments(), 1).unwrap(), "compressed with zstd", "zstd -dc"),
        (after(b"\xfd7zXZ\0"), "compressed with xz", "xz -dc"),
        (after(b"BZh91AY&SY"), "compressed with bzip2", "bzip2 -dc"),
        (after(b"PK\x03\x04"), "a zip archive", "unzip -p"),
        (after(&tar_header), "a tar archive", "tar -xOf"),
    ] {
        dir.write("packed", file);
        for input in ["packed", "- <packed", "<(cat packed)", "<(cat packed /dev/zero)"] {
            dir.try_run(&format!("TMPDIR=missing nsrecord report -i {input}"))
                .assert_failure(1, &[cause, remedy]);
        }
    }
}

#[test]
fn a_recording_whose_start_is_damaged_is_still_read() {
    let dir = shop::dir();
    dir.run("(echo Welcome; cat out.bin) >greeted; (head -c 9M /dev/zero; cat out.bin) >wiped");
    for input in ["greeted", "wiped", "<(cat greeted)", "<(cat wiped)"] {
        assert_eq!(dir.rows("host", &format!("-i {input}")), counts([("node-1", 22)]), "{input}");
    }

    // Without its first header, a recording starts as a file of zstd's does.
    let mut file = Vec::new();
    deep_stacks::write(&mut file, Shape::Random, 100);
    let payload = &file[chunks::split(&file)[1].range.start + chunks::HEADER_BYTES..];
    assert!(payload.starts_with(b"\x28\xb5\x2f\xfd"));
    dir.write("headless", payload);
    for input in ["headless", "<(cat headless)"] {
        assert_eq!(dir.rows("host", &format!("-i {input}")), counts([("-", 100)]), "{input}");
    }
}

#[test]
fn verify_fails_for_a_file_that_was_cut_to_nothing() {
    let dir = TestDir::new();
    dir.write("empty.bin", "");
    dir.try_run("nsrecord info --verify -i empty.bin").assert_failure(1, &["it was cut"]);
    // A running recorder's store can have such a file.
    dir.write("out.bin", shop::recording());
    dir.run("nsrecord info --verify -i .");
}

#[test]
fn a_window_that_ends_just_before_its_start_is_refused() {
    shop::dir()
        .try_run("nsrecord report --time 13:59:30,13:59:20")
        .assert_failure(2, &["not after", "'2026-12-26 13:59:20'"]);
}
