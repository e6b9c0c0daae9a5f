//! Unwinding, and the views of whole stacks.

use crate::support::*;
use serde_json::Value;

crate::tests![Kernel;
    stacks_reach_main_without_frame_pointers,
    stack_bytes_never_reach_the_disk,
    an_overloaded_unwinder_keeps_the_kernels_chain_and_says_so,
    incomplete_stacks_are_marked_and_dwarf_is_suggested,
    totals_and_trees_agree_with_the_stacks,
    a_flame_graph_is_rooted_at_the_workload_and_keeps_names_as_text: "python3",
];

pub const OMITTED: &str = "-O2 -fomit-frame-pointer -fno-optimize-sibling-calls";

/// Whether the stack has all of `names` in their order, and is not marked.
pub fn passes_through(stack: &[String], names: &[&str]) -> bool {
    let mut frames = stack.iter();
    !stack.iter().any(|frame| frame == "[incomplete]")
        && names.iter().all(|name| frames.any(|frame| frame == name))
}

/// The steps whose stacks [`assert_unwound`] checks.
pub const UNWOUND_STEPS: &str =
    "name nested nested 500 name signalled signalled 500 name library library 300";

#[track_caller]
pub fn assert_unwound(scene: &Scene, least: f64) {
    let paths = [
        (
            "nested",
            &[
                "_start",
                "main",
                "recurse",
                "recurse",
                "recurse",
                "recurse",
                "recurse",
                "recurse",
                "large_frame",
                "compare",
                "burn",
            ][..],
        ),
        ("signalled", &["_start", "main", "raise", "handler", "burn"]),
        ("library", &["_start", "main"]),
    ];
    for (comm, path) in paths {
        let stacks = scene.stacks(&format!("--comm {comm}"));
        assert!(share(&stacks, |stack| passes_through(stack, path)) >= least, "{comm}: {stacks:?}");
    }
}

fn stacks_reach_main_without_frame_pointers() {
    let scene = Scene::new();
    for linking in ["", "-static"] {
        scene.compile("x", "own_x", &format!("{OMITTED} {linking}"));
        assert_eq!(scene.sh("readelf -S x").out.contains(".eh_frame_hdr"), linking.is_empty());
        scene.sh(&format!("nsrecord -F 999 --call-graph dwarf -- ./x {UNWOUND_STEPS}")).ok();
        assert_unwound(&scene, 0.99);
        let info = scene.sh("nsrecord info --format json").json();
        assert!(
            info["bytes"].as_u64().unwrap() < 80 * info["events"][0]["samples"].as_u64().unwrap(),
            "{info}"
        );
    }
}

fn stack_bytes_never_reach_the_disk() {
    let scene = Scene::new();
    // The environment lies at the top of the stack, and so in every copy.
    scene.sh("nsrecord -F 999 --call-graph dwarf -- env -i TOKEN=hunter2hunter2 $(which workload) burn 200").ok();
    let bytes = std::fs::read(scene.path("out.bin")).unwrap();
    let starts = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"\x89NSREC"));
    let payloads: Vec<u8> = starts
        .flat_map(|at| {
            let stored = &bytes[at + 68..]
                [..u32::from_le_bytes(bytes[at + 28..at + 32].try_into().unwrap()) as usize];
            zstd::decode_all(stored).unwrap_or(stored.into())
        })
        .collect();
    let text = String::from_utf8_lossy(&payloads);
    assert!(text.contains("burn_cycles") && !text.contains("hunter2"));
}

fn an_overloaded_unwinder_keeps_the_kernels_chain_and_says_so() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-G {} -e {RARE} --call-graph dwarf -m 256M", top.path));
    let mut work = scene.work_until_pause(&format!(
        "join {} run env PAD={} workload pause run workload storm 6000",
        top.folder,
        "0".repeat(40_000)
    ));
    recorder.signal(nix::sys::signal::Signal::SIGSTOP);
    work.resume();
    work.wait().ok();
    recorder.stop();
    let event = &scene.sh("nsrecord report --format json").json()["events"][0];
    assert_eq!((&event["samples"], &event["lost"]), (&6000.into(), &0.into()));
    let stacks = scene.stacks("");
    let unwound: u64 = stacks
        .iter()
        .filter(|(stack, _)| stack.contains(&"_start".into()))
        .map(|stack| stack.1)
        .sum();
    assert_eq!(unwound + event["losses"]["unwinding"].as_u64().unwrap_or(0), 6000, "{stacks:?}");
}

fn incomplete_stacks_are_marked_and_dwarf_is_suggested() {
    let scene = Scene::new();
    for (flags, is_incomplete) in [(OMITTED, true), ("-O0 -fno-omit-frame-pointer", false)] {
        scene.compile("x", "own_x", flags);
        scene.sh("nsrecord -F 999 -- ./x burn 150 thread \\( burn 150 \\)").ok();
        let marked = share(&scene.stacks(""), |stack| stack[2] == "[incomplete]");
        assert!(if is_incomplete { marked > 0.9 } else { marked < 0.1 }, "{:?}", scene.stacks(""));
        assert_eq!(scene.sh("nsrecord report").out.contains("--call-graph dwarf"), is_incomplete);
    }
}

fn totals_and_trees_agree_with_the_stacks() {
    let scene = Scene::new();
    scene.sh("nsrecord -F 999 --call-graph dwarf -- workload nested 200 burn 100").ok();
    let stacks = scene.stacks("");
    let count = |test: &dyn Fn(&[String]) -> bool| {
        stacks.iter().filter(|(stack, _)| test(&stack[2..])).map(|stack| stack.1).sum::<u64>()
    };
    let report = scene.sh("nsrecord report -s sym -g --format json").json();
    let rows = report["events"][0]["rows"].as_array().unwrap();
    for row in rows.iter().filter(|row| row["sym"].is_string()) {
        let name = row["sym"].as_str().unwrap().to_owned();
        assert_eq!(row["samples"], count(&|stack| stack.last() == Some(&name)), "{name}");
        assert_eq!(row["total_samples"], count(&|stack| stack.contains(&name)), "{name}");
    }
    let burn = rows.iter().find(|row| row["sym"] == "burn").unwrap();
    let first = |tree: &Value| {
        tally(tree.as_array().unwrap().iter().filter(|branch| branch["depth"] == 1), "name")
    };
    let calls = |caller: &str, callee: &str| {
        count(&|stack| stack.windows(2).any(|pair| pair == [caller, callee]))
    };
    assert_eq!(
        first(&burn["callers"]),
        counts([("compare", calls("compare", "burn")), ("run", calls("run", "burn"))])
    );
    assert_eq!(first(&burn["callees"])["burn_cycles"], calls("burn", "burn_cycles"));
    assert_has(
        &scene.sh("nsrecord report -g").ok().out,
        &["total", "self", "called by", "calls", "% compare"],
    );
}

fn a_flame_graph_is_rooted_at_the_workload_and_keeps_names_as_text() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let unit = top.child("web.service");
    scene
        .sh(&format!(
            "nsrecord -G {} -F 999 -- workload join {unit} name '<b>&;\u{1b} 7' burn 200",
            top.path
        ))
        .ok();
    scene.sh("nsrecord export --format flamegraph -o flame.svg").ok();
    let list = "import xml.etree.ElementTree as tree; print(*(title.text for title in tree.parse('flame.svg').findall('.//{*}title')), sep='\\n')";
    let titles = scene.sh(&format!("python3 -c \"{list}\"")).ok().out;
    let workload = scene.rows("workload", "").into_keys().next().unwrap();
    assert_has(&titles, &[&format!("{workload} ("), "<b>&:\\x1b_7 (", "burn_cycles ("]);
    scene
        .sh("nsrecord export --format flamegraph -o none.svg --comm nobody")
        .fails(1, &["no sample matches"]);
    assert_eq!(scene.sh("ls -A").out, "flame.svg\nout.bin\n");
}
