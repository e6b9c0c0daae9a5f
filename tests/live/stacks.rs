//! Unwinding, and the views of whole stacks.

use crate::common::*;
use crate::live::*;
use nix::sys::signal::SIGSTOP;
use serde_json::Value;

live_tests! {
    stacks_reach_main_without_frame_pointers: [Root],
    stack_bytes_never_reach_the_disk: [Root],
    an_overloaded_unwinder_keeps_the_kernels_chain_and_says_so: [Root],
    incomplete_stacks_are_marked_and_dwarf_is_suggested: [Root],
    totals_and_trees_agree_with_the_stacks: [Root],
    a_flame_graph_is_rooted_at_the_workload_and_keeps_names_as_text: [Root, Program("python3")],
}

/// The number of entries in front of a folded stack's frames: its workload and its comm.
const ROOTS: usize = 2;

fn stacks_reach_main_without_frame_pointers() {
    let dir = TestDir::new();
    for linking in ["", "-static"] {
        dir.compile_workload("x", "own_x", &format!("{NO_FRAME_POINTERS} {linking}"));
        let has_search_table = dir.run("readelf -S x").stdout.contains(".eh_frame_hdr");
        assert_eq!(has_search_table, linking.is_empty(), "both kinds of binary are tried");
        dir.run(&format!("nsrecord -F 999 --call-graph dwarf -- ./x {UNWOUND_STEPS}"));

        assert_unwound(&dir, 0.99);
        let info = dir.info("");
        assert!(number(&info["bytes"]) < 80 * number(&info["events"][0]["samples"]), "{info}");
    }
}

/// The kernel copies a stack in one piece, from the stack pointer up. Without frame pointers, a
/// sample reaches `main` only through that copy, which so includes the locals of `hold_secret`.
fn stack_bytes_never_reach_the_disk() {
    let dir = TestDir::new();
    dir.compile_workload("x", "burn_cycles", &format!("{NO_FRAME_POINTERS} -static"));
    let command = "env -i TOKEN=hunter2hunter2 ./x secret hunter2hunter2 200";
    dir.run(&format!("nsrecord -F 999 --call-graph dwarf -- {command}"));

    let stacks = dir.stacks("--comm x");
    let callers = ["_start", "main", "hold_secret", "burn"];
    assert!(share(&stacks, |stack| passes_through(stack, &callers)) > 0.5, "{stacks:?}");

    let file = dir.read("out.bin");
    let mut contents = file.clone();
    for chunk in chunks::split(&file) {
        let stored = &file[chunk.range][chunks::HEADER_BYTES..];
        contents.extend(zstd::decode_all(stored).unwrap_or_default());
    }
    let contents = String::from_utf8_lossy(&contents);
    assert!(contents.contains("burn_cycles"), "the search sees the payloads");
    assert!(!contents.contains("hunter2"));
}

/// While the recorder is stopped, one ring fills with 188 MiB of stack copies. Its reader drops the
/// copies once 128 MiB are queued, and the writer can take none of them before that pass ends.
fn an_overloaded_unwinder_keeps_the_kernels_chain_and_says_so() {
    const HITS: u64 = 6000;
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder =
        dir.start_marker_recorder(&format!("-G {} --call-graph dwarf -m 256M", cgroup.path));
    // The environment lies at the top of the stack, and makes each copy the full 32 KiB.
    let padding = "0".repeat(40_000);
    let workload = dir.start_workload(&format!(
        "join {} cpu 0 run env PADDING={padding} workload emit 1 name x pause emit {HITS}",
        cgroup.dir
    ));
    // The binary must be pinned before the stop, because the process ends during it.
    wait_until("the first sample is named", || dir.rows("sym", "").contains_key("syscall"));
    recorder.signal(SIGSTOP);
    workload.finish();
    recorder.stop();

    let event = &dir.report("--comm x")["events"][0];
    assert_eq!(event["samples"], HITS);
    assert_eq!(event["lost"], 0);
    let fallbacks = event["losses"]["unwinding"].as_u64().expect("the unwinder was overloaded");
    assert!(0 < fallbacks && fallbacks < HITS, "{event}");

    // Only the unwinder gets past the C library's start-up code, which has no frame pointers.
    let stacks = dir.stacks("--comm x");
    let is_unwound = |stack: &Vec<String>| stack.iter().any(|frame| frame == "_start");
    assert_eq!(samples_where(&stacks, is_unwound), HITS - fallbacks, "{stacks:?}");
    let has_kernels_chain = |stack: &Vec<String>| {
        !is_unwound(stack) && passes_through(stack, &["main", "run", "syscall"])
    };
    assert_eq!(samples_where(&stacks, has_kernels_chain), fallbacks, "{stacks:?}");
    let report = dir.run("nsrecord report").stdout;
    assert_contains(&report, &["kept the kernel's stack: the unwinder could not keep up"]);
}

fn incomplete_stacks_are_marked_and_dwarf_is_suggested() {
    let dir = TestDir::new();
    let record = |compiler_flags: &str| {
        dir.compile_workload("x", "own_x", compiler_flags);
        dir.run(r"nsrecord -F 999 -- ./x burn 150 thread \( burn 150 \)");
        dir.stacks("")
    };
    let is_marked = |stack: &Vec<String>| stack[ROOTS] == "[incomplete]";
    let suggests_dwarf = || dir.run("nsrecord report").stdout.contains("--call-graph dwarf");

    let stacks = record(NO_FRAME_POINTERS);
    assert!(share(&stacks, is_marked) > 0.9, "{stacks:?}");
    assert!(suggests_dwarf());

    let stacks = record("-O0 -fno-omit-frame-pointer");
    assert!(share(&stacks, is_marked) < 0.1, "{stacks:?}");
    assert!(!suggests_dwarf());
}

/// Returns the samples of the direct callers or callees in a tree of `report -g`.
fn first_level(tree: &Value) -> Counts {
    count_by(array(tree).iter().filter(|node| node["depth"] == 1), "name")
}

fn totals_and_trees_agree_with_the_stacks() {
    let dir = TestDir::new();
    dir.run("nsrecord -F 999 --call-graph dwarf -- workload nested 200 burn 100");
    let stacks = dir.stacks("");
    let report = dir.report("-s sym -g");
    let rows = array(&report["events"][0]["rows"]);

    for row in rows.iter().filter(|row| row["sym"].is_string()) {
        let name = row_label(row, "sym");
        let as_leaf = samples_where(&stacks, |stack| stack[ROOTS..].last() == Some(&name));
        let anywhere = samples_where(&stacks, |stack| stack[ROOTS..].contains(&name));
        assert_eq!(row["samples"], as_leaf, "{name}");
        assert_eq!(row["total_samples"], anywhere, "{name}");
    }

    let calls = |caller: &str, callee: &str| {
        samples_where(&stacks, |stack| {
            stack[ROOTS..].windows(2).any(|pair| pair == [caller, callee])
        })
    };
    let burn = rows.iter().find(|row| row["sym"] == "burn").unwrap();
    assert_eq!(
        first_level(&burn["callers"]),
        counts([("compare", calls("compare", "burn")), ("run", calls("run", "burn"))])
    );
    assert_eq!(first_level(&burn["callees"])["burn_cycles"], calls("burn", "burn_cycles"));
    let text = dir.run("nsrecord report -g").stdout;
    assert_contains(&text, &["total", "self", "called by", "calls", "% compare"]);
}

fn a_flame_graph_is_rooted_at_the_workload_and_keeps_names_as_text() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let steps = format!("join {} name '<b>&;\u{1b} 7' burn 200", cgroup.child("web.service"));
    dir.run(&format!("nsrecord -G {} -F 999 -- workload {steps}", cgroup.path));
    dir.run("nsrecord export --format flamegraph -o flame.svg");

    let titles = dir.run(
        "python3 <<'END'\n\
         from xml.etree import ElementTree\n\
         titles = ElementTree.parse('flame.svg').findall('.//{*}title')\n\
         print(*(title.text for title in titles), sep='\\n')\n\
         END",
    );
    let workload = dir.rows("workload", "").into_keys().next().unwrap();
    assert_contains(&titles.stdout, &[&format!("{workload} ("), r"<b>&:\x1b_7 (", "burn_cycles ("]);

    dir.try_run("nsrecord export --format flamegraph -o none.svg --comm nobody")
        .assert_failure(1, &["no sample matches"]);
    assert_eq!(dir.run("ls -A").stdout, "flame.svg\nout.bin\n");
}
