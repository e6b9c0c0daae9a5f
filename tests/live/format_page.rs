//! `docs/format.md` is enough to read what the recorder writes of the running kernel.

use crate::common::*;
use crate::decoder::{ALL_RECORD_KINDS, assert_matches_dump, decode};
use crate::live::*;
use nix::sys::signal::{SIGCONT, SIGSTOP};
use serde_json::json;

live_tests! {
    the_second_decoder_reads_every_kind_of_record: [Root],
}

fn the_second_decoder_reads_every_kind_of_record() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let id = container_id(0);
    write_docker_config(&dir, &id, "web");
    let target = cgroup.child("target");
    let recorder = dir.start_marker_recorder(&format!(
        "-G {target} -e cpu-clock -F 999 -m 16 --host-root host --hostname here"
    ));
    let container = cgroup.child(&format!("target/docker/{id}"));
    dir.run_workload(&format!(
        "join {container} name web emit 22 burn 100
         unshare nu thread (name worker emit 1) fork (exec burn 50) sleep 1200"
    ));
    // A full ring leaves a loss, and a target that is made anew leaves a gap.
    recorder.signal(SIGSTOP);
    dir.run_workload(&format!("join {target} name flood emit 5000"));
    recorder.signal(SIGCONT);
    dir.run(&format!("rmdir {container} {target}/docker {target}; mkdir {target}"));
    wait_until("the removal and the gap are written", || {
        let types = count_by(&dir.dump(""), "type");
        types.contains_key("cgroup_removed") && types.contains_key("gap")
    });
    recorder.stop();

    let contents = decode(&dir.read("out.bin"));
    assert!(contents.record_kinds.is_superset(&ALL_RECORD_KINDS.into()));
    assert_matches_dump(&contents, &dir.dump(""));
    assert!(!contents.of_type("task").is_empty());
    assert_eq!(contents.of_type("segment")[0]["host"], "here");
    let expected = json!({
        "type": "container",
        "runtime": "docker",
        "id": id,
        "name": "web",
        "image": "shop/web:1.4",
        "pod": "",
        "pod_namespace": "",
        "pod_uid": "",
        "labels": [["tier", "front"]],
    });
    assert_eq!(contents.of_type("container"), [&expected]);
    let mut hits = contents.of_type("sample");
    hits.retain(|sample| sample["event"] == MARKER_TRACEPOINT && sample["container"] == "web");
    assert_eq!(count_by(hits, "comm"), counts([("web", 22), ("worker", 1)]));
}
