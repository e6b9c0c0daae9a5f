//! A cut reads as its original does under the same filters, and has nothing else.

use crate::common::*;
use crate::fixtures::shop;
use serde_json::Value;

/// Returns what `command` prints as JSON, without what only says which file it has read.
fn results(dir: &TestDir, command: &str) -> Vec<Value> {
    let mut documents = dir.run(&format!("nsrecord {command} --json")).json_lines();
    // These come at a segment's start, which a cut moves into the window.
    documents.retain(|record| record["type"] != "segment" && record["type"] != "cgroup");
    documents
}

#[track_caller]
fn assert_cut_reads_the_same(dir: &TestDir, original: &str, filters: &str, commands: &[&str]) {
    dir.run(&format!(
        "nsrecord export {original} {filters} -o cut.bin; nsrecord info --verify cut.bin"
    ));
    for command in commands {
        let [whole, cut] =
            [original, "cut.bin"].map(|file| results(dir, &format!("{command} {file} {filters}")));
        assert!(whole == cut, "{command} {filters}:\n{whole:?}\n{cut:?}");
    }
    let keys = "workload,pid,comm,parent,namespaces,dso,sym,srcline";
    assert_eq!(dir.rows(keys, "cut.bin"), dir.rows(keys, &format!("{original} {filters}")));
}

/// Returns the unpacked payloads of a file as text.
fn payloads(file: &[u8]) -> String {
    let unpack = |chunk: chunks::Chunk| {
        let stored = &file[chunk.range][chunks::HEADER_BYTES..];
        zstd::decode_all(stored).unwrap_or(stored.into())
    };
    let bytes: Vec<u8> = chunks::split(file).into_iter().flat_map(unpack).collect();
    String::from_utf8_lossy(&bytes).into()
}

fn golden(name: &str) -> String {
    format!("{PROJECT_DIR}/tests/golden/{name}.bin")
}

#[test]
fn samples_names_losses_and_gaps_are_kept() {
    let dir = shop::dir_with_two_segments();
    let commands = ["report -g", "report --timeline -s cpu,field:item", "containers", "dump"];
    for filters in [
        "",
        "--container web --time 14:00:00.5,14:00:03.9",
        "--sym parse",
        "--cpu 1 --event shop:*",
    ] {
        assert_cut_reads_the_same(&dir, "out.bin", filters, &commands);
    }
}

#[test]
fn lines_and_managed_frames_are_kept() {
    let dir = TestDir::new();
    for (name, filters) in
        [("v1", "--comm web"), ("v1-lines", ""), ("v1-runtimes", "--dso '[python]'")]
    {
        assert_cut_reads_the_same(
            &dir,
            &golden(name),
            filters,
            &["report -g", "report -g --native", "dump"],
        );
    }
}

#[test]
fn counters_waits_and_kills_are_kept() {
    let dir = TestDir::new();
    let original = golden("v1-waits");
    let start: jiff::Timestamp = dir.info(&original)["start"].as_str().unwrap().parse().unwrap();
    let window = format!("--time {},+2s", start + jiff::SignedDuration::from_millis(1300));
    let commands = ["report --waits -g -s workload,state,blocker,waker,sym", "stats", "report"];
    for filters in ["--workload /hungry", "--container web", &window] {
        assert_cut_reads_the_same(&dir, &original, filters, &commands);
    }
}

#[test]
fn of_other_workloads_only_a_blockers_or_wakers_name_is_kept() {
    let dir = shop::dir();
    dir.run("nsrecord export --container web -o web.bin");
    let contents = payloads(&dir.read("web.bin"));
    assert_contains(&contents, &["nginx", "shop/web:1.4", "parse"]);
    for other in ["cart-0", "cart.js", "backup", "deflate", "kworker", "kubepods", "/bin/node"] {
        assert!(!contents.contains(other), "{other}");
    }

    let original = golden("v1-waits");
    dir.run(&format!("nsrecord export {original} --container web -o victim.bin"));
    assert_eq!(Vec::from_iter(dir.rows("blocker", "--waits victim.bin").into_keys()), ["/"]);
    let contents = payloads(&dir.read("victim.bin"));
    for other in ["hungry", "cron", "rcu_preempt", "nsr-symbols"] {
        assert!(!contents.contains(other), "{other}");
    }
}

#[test]
fn a_cut_counts_once_beside_its_original_and_cuts_add_up() {
    let dir = shop::dir();
    dir.run(
        "nsrecord export --container web -o web.bin; nsrecord export --unit backup -o backup.bin",
    );
    assert_eq!(dir.rows("workload", "out.bin web.bin"), dir.rows("workload", ""));
    assert_eq!(
        dir.rows("workload", "web.bin backup.bin web.bin"),
        counts([("web", 10), ("backup.service", 6)])
    );
}

#[test]
fn a_filter_that_matches_no_workload_replaces_no_file() {
    let dir = shop::dir();
    for name in ["cut.bin", "page.html"] {
        dir.write(name, "earlier");
        dir.try_run(&format!("nsrecord export --container wep -o {name}"))
            .assert_failure(1, &["no workload matches", "--workload"]);
        assert_eq!(dir.read(name), b"earlier");
    }
}
