//! Each bad file costs its own names, and nothing else.

use crate::support::*;
use crate::symbols::assert_own_names;
use std::collections::BTreeMap;

crate::tests![Kernel;
    truncated_huge_and_malformed_binaries,
    fifos_links_and_forged_build_ids: "objcopy",
    bad_perf_maps,
];

/// Records `script` and then a sound binary, which must have its names. Gives the reasons for the others.
fn record_beside_a_good_one(scene: &Scene, script: &str) -> BTreeMap<String, Vec<String>> {
    scene.compile("good", "own_good", "-static");
    scene.write("script", format!("{script}\n./good burn 100"));
    scene.sh("nsrecord -F 999 --call-graph dwarf -- sh -e script").ok();
    assert_own_names(&scene.rows("comm,sym", ""), &["good"], 0.9);
    let info = scene.sh("nsrecord info --verify --format json").json();
    let entry = |entry: &serde_json::Value| {
        (
            entry["reason"].as_str().unwrap().into(),
            entry["binaries"].as_object().unwrap().keys().cloned().collect(),
        )
    };
    info["symbols"]["unknown"].as_array().unwrap().iter().map(entry).collect()
}

#[track_caller]
pub fn assert_unnamed(scene: &Scene, comms: &[&str]) {
    for comm in comms {
        let rows = scene.rows("sym", &format!("--comm {comm}"));
        assert!(
            share(&rows, |sym| sym == "-") > 0.8 && !rows.keys().any(|sym| sym.starts_with("own_")),
            "{comm}: {rows:?}"
        );
    }
}

fn truncated_huge_and_malformed_binaries() {
    let scene = Scene::new();
    scene.compile("whole", "own_whole", "-static");
    let whole = std::fs::read(scene.path("whole")).unwrap();
    let word = |at: usize| u64::from_le_bytes(whole[at..at + 8].try_into().unwrap()) as usize;
    let symtab = (word(0x28)..).step_by(64).find(|&header| whole[header + 4] == 2).unwrap();
    let patched =
        |at: usize, value: &[u8]| [&whole[..at], value, &whole[at + value.len()..]].concat();
    scene.write("cut", &whole[..word(symtab + 24) + 100]);
    scene.write("huge", patched(symtab + 32, &(1_u64 << 30).to_le_bytes()));
    scene.write("wild", patched(symtab + 24, &(u64::MAX - 7).to_le_bytes()));
    scene.write("unlinked", patched(symtab + 40, &[0xff; 4]));
    let comms = ["cut", "huge", "unlinked", "wild"];
    let reasons = record_beside_a_good_one(
        &scene,
        &format!(
            "truncate -s 1100M huge; for x in {}; do chmod +x $x; ./$x burn 100; done",
            comms.join(" ")
        ),
    );
    assert_unnamed(&scene, &comms);
    assert_eq!(
        (reasons["malformed"].join(" "), reasons["too_large"].join(" ")),
        ("cut unlinked wild".into(), "huge".into())
    );
}

fn fifos_links_and_forged_build_ids() {
    let scene = Scene::new();
    let (flags, place) = ("-static -Wl,--build-id=0xabcd0123", "usr/lib/debug/.build-id/ab");
    for comm in ["victim", "forger"] {
        scene.compile(&format!("{comm}/x"), &format!("own_{comm}"), flags);
    }
    scene.compile("other", "own_other", "-static");
    let outside = scene.path("victim/x");
    let traps = [
        ("fifo", "mkfifo".to_owned()),
        ("absolute", format!("ln -s {}", outside.display())),
        ("relative", "ln -s ../../../../../../victim/x".into()),
        ("device", "ln -s /proc/self/root/dev/zero".into()),
        ("mismatch", "cp other".into()),
    ];
    for (comm, make) in &traps {
        scene
            .sh(&format!("mkdir -p {comm}/{place}; strip -o {comm}/x victim/x; {make} {comm}/{place}/cd0123.debug"))
            .ok();
    }
    let unnamed = traps.map(|trap| trap.0);
    let script = format!(
        "for x in forger victim {}; do workload chroot $x run /x name $x burn 100; done",
        unnamed.join(" ")
    );
    record_beside_a_good_one(&scene, &script);
    assert_own_names(&scene.rows("comm,sym", ""), &["victim", "forger"], 0.9);
    assert_unnamed(&scene, &unnamed);
}

fn bad_perf_maps() {
    let scene = Scene::new();
    scene.write("outside.map", "0 7fffffffffffffff own_outside\n");
    let traps = [
        ("fifo", "mkfifo".to_owned()),
        ("link", format!("ln -s {}", scene.path("outside.map").display())),
        ("huge", "truncate -s 1100M".into()),
        ("endless", "truncate -s 1M".into()),
        ("foreign", "install -o 65534 outside.map".into()),
    ];
    for (comm, make) in &traps {
        scene
            .sh(&format!(
                "mkdir -p {comm}/tmp; cp $(which workload) {comm}/x; {make} {comm}/tmp/perf-1.map"
            ))
            .ok();
    }
    let comms = traps.map(|trap| trap.0);
    let script = format!(
        "for x in {}; do unshare -pf workload chroot $x run /x name $x jit own_$x 100; done",
        comms.join(" ")
    );
    assert!(record_beside_a_good_one(&scene, &script).contains_key("no_perf_map"));
    assert_unnamed(&scene, &comms);
}
