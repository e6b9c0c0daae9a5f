//! Names for a perf.data from this host's files, where no build id says that they are the same.

use crate::common::*;
use crate::live::*;

live_tests! {
    a_binary_without_a_build_id_is_named_while_it_is_unchanged: [Root, Program("perf")],
    a_perf_map_is_used_while_it_is_that_of_the_sampled_process: [Root, Program("perf")],
    a_stripped_function_of_a_perf_data_is_one_row: [Root, Program("perf"), Program("strip")],
}

const RECORD: &str = "perf record -q -N -e cpu-clock -F 999 -o out.bin";

fn a_binary_without_a_build_id_is_named_while_it_is_unchanged() {
    let dir = TestDir::new();
    dir.compile_workload("other", "own_o", "-Wl,--build-id=none");
    for clock in ["", "-k mono"] {
        dir.compile_workload("x", "own_x", "-Wl,--build-id=none");
        dir.run(&format!("{RECORD} {clock} ./x burn 200"));
        assert_named(&dir, &["x"], 0.9);
        assert_contains(&dir.run("nsrecord info").stdout, &["without a recorded build id"]);

        // It keeps its inode, its size and its mtime. A later copy of the recording proves no more.
        dir.run("touch -r x other; cp -p other x");
        assert_unnamed(&dir, &["x"]);
        dir.run("cp out.bin copy; mv copy out.bin");
        assert_unnamed(&dir, &["x"]);
    }
}

fn a_perf_map_is_used_while_it_is_that_of_the_sampled_process() {
    let dir = TestDir::new();
    std::fs::copy(workload_path(), dir.path("workload")).unwrap();
    // The new /tmp hides the old one, but not the working directory or an open program.
    dir.write(
        "script",
        format!(
            "exec 3<$(which nsrecord)
             mount -t tmpfs none /tmp
             {RECORD} ./workload name a jit own_a 200
             /proc/self/fd/3 report -s sym >first 2>&1
             sleep 0.1
             sed -i s/own_a/own_b/ /tmp/perf-*.map
             /proc/self/fd/3 report -s sym >second"
        ),
    );
    dir.run("unshare -m bash -e script");
    assert_contains(&dir.read_text("first"), &["own_a", "this host's perf maps"]);
    let second = dir.read_text("second");
    assert!(second.contains("[jit] pid ") && !second.contains("own_"), "{second}");
}

fn a_stripped_function_of_a_perf_data_is_one_row() {
    let dir = TestDir::new();
    for build_id in ["sha1", "none"] {
        dir.compile_workload("x", "own_x", &format!("-s -Wl,--build-id={build_id}"));
        dir.run(&format!("{RECORD} ./x burn 200"));
        let rows = dir.rows("address", "");
        let (label, count) = rows.iter().max_by_key(|(_, count)| **count).unwrap();
        assert!(
            label.starts_with("x+0x") && 10 * count > 9 * rows.values().sum::<u64>(),
            "{rows:?}"
        );
    }
}
