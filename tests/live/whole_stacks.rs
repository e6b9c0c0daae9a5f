//! Stacks through code that has no `.eh_frame`, of programs whose call graph is known.

use crate::common::*;
use crate::live::*;

live_tests! {
    go_is_unwound_by_its_own_table: [Root, Program("go")],
    go_is_unwound_through_c_whatever_has_linked_it: [Root, Program("go"), Program("ld.lld")],
    musl_is_unwound_static_and_dynamic: [Root, Program("musl-gcc")],
    a_program_with_only_debug_frame_or_no_table_at_all_is_unwound: [Root],
    the_stubs_of_each_linker_are_unwound: [Root, Program("ld.gold"), Program("ld.lld"), Program("mold")],
    pythons_trampolines_are_passed: [Root, OptionalProgram("lab-python3.12")],
    the_advice_follows_the_commonest_cause: [Root],
    a_stack_that_is_cut_in_a_stripped_libc_is_marked: [Root, Program("musl-gcc")],
}

/// Records `command` with copies of the stack, and returns its stacks without the labels of roots.
fn record(dir: &TestDir, command: &str) -> Stacks {
    dir.run(&format!("nsrecord -F 1999 --call-graph dwarf --no-runtime-frames -- {command}"));
    dir.stacks("-s ''")
}

fn has(stack: &[String], function: &str) -> bool {
    stack.iter().any(|frame| frame == function)
}

/// Asserts that `callers` follow each other directly in every complete stack that has the last of
/// them, that most stacks have it, and that nearly all are complete.
#[track_caller]
fn assert_callers(stacks: &Stacks, callers: &[&str], min_share: f64) {
    let last = callers[callers.len() - 1];
    let is_complete = |stack: &Vec<String>| !has(stack, "[incomplete]");
    for stack in stacks.keys().filter(|stack| is_complete(stack) && has(stack, last)) {
        let is_right = stack.windows(callers.len()).any(|frames| frames == callers);
        assert!(is_right, "{callers:?} is not in {stack:?}");
    }
    let right = share(stacks, |stack| is_complete(stack) && has(stack, last));
    assert!(right >= min_share, "{callers:?}: {stacks:?}");
    let incomplete: Vec<_> = stacks.iter().filter(|(stack, _)| !is_complete(stack)).collect();
    assert!(share(stacks, is_complete) >= 0.97, "{callers:?}: {incomplete:?}");
}

const GO_MAIN: [&str; 4] = ["runtime.goexit", "runtime.main", "main.main", "main.repeat"];

fn go_is_unwound_by_its_own_table() {
    let dir = TestDir::new();
    dir.run(&format!("{GO_BUILD} -ldflags='-s -w' -o x $PROJECT/tests/workloads/stacks.go"));
    let below_main = |functions: &[&'static str]| [&GO_MAIN, functions].concat();
    assert_callers(&record(&dir, "./x leaf 400ms"), &below_main(&["main.leaf"]), 0.8);

    let stacks = record(&dir, "./x hash 400ms");
    assert_callers(&stacks, &below_main(&["main.hash"]), 0.8);
    let is_in_assembly =
        |stack: &Vec<String>| stack.iter().any(|frame| frame.contains("sha256.block"));
    assert!(share(&stacks, |stack| is_in_assembly(stack) && has(stack, "main.hash")) > 0.7);

    let stacks = record(&dir, "./x clock 400ms");
    assert_callers(&stacks, &below_main(&["main.clock"]), 0.8);

    let stacks = record(&dir, "./x deep 400ms");
    let deep = [&["main.deep"][..], &["main.descend"; 61], &["main.leaf"]].concat();
    assert_callers(&stacks, &below_main(&deep), 0.8);

    let stacks = record(&dir, "./x allocate 1s");
    assert_callers(&stacks, &below_main(&["main.allocate"]), 0.2);
    let worker = ["runtime.gcBgMarkWorker", "runtime.systemstack", "runtime.gcBgMarkWorker.func2"];
    assert_callers(&stacks, &worker, 0.01);

    let stacks = record(&dir, "./x signal 400ms");
    let mut in_handler = stacks.keys().filter(|stack| has(stack, "runtime.sigtramp")).peekable();
    assert!(in_handler.peek().is_some());
    for stack in in_handler {
        assert!(has(stack, "[incomplete]") || has(stack, "main.signal"), "{stack:?}");
    }
}

fn go_is_unwound_through_c_whatever_has_linked_it() {
    let dir = TestDir::new();
    dir.run("cp $PROJECT/tests/workloads/stacks*.go .");
    for flags in ["", "-buildmode=pie -ldflags=-extldflags=-fuse-ld=lld"] {
        dir.run(&format!("CGO_ENABLED=1 {GO_BUILD} {flags} -o x stacks.go stacks_cgo.go"));
        let stacks = record(&dir, "./x native 400ms");
        assert_callers(&stacks, &["c_work", "c_leaf"], 0.8);
        let callers = ["main.repeat", "main.native", "runtime.cgocall", "c_work"];
        assert!(share(&stacks, |stack| passes_through(stack, &callers)) > 0.8, "{stacks:?}");
    }
}

/// Builds `callers.c` with `compiler`, and checks the stacks of each of its `jobs`.
#[track_caller]
fn check_jobs(compiler: &str, jobs: &[&str]) -> Stacks {
    let dir = TestDir::new();
    dir.run(&format!(
        "{compiler} -O2 -fno-builtin -pthread -o x $PROJECT/tests/workloads/callers.c"
    ));
    let mut stacks = Stacks::new();
    for job in jobs {
        println!("{compiler}: {job}");
        stacks = record(&dir, &format!("./x {job}"));
        match *job {
            "thread" => assert_callers(&stacks, &["thread", "repeat", "format"], 0.9),
            "signal" => {
                assert_callers(&stacks, &["handler", "repeat", "format"], 0.9);
                let callers = ["main", "raise", "handler"];
                assert!(
                    share(&stacks, |stack| passes_through(stack, &callers)) > 0.9,
                    "{stacks:?}"
                );
            }
            "sort" => assert_callers(&stacks, &["main", "repeat", "sort"], 0.9),
            _ => assert_callers(&stacks, &["main", "repeat", job], 0.9),
        }
    }
    stacks
}

fn musl_is_unwound_static_and_dynamic() {
    for compiler in ["musl-gcc", "musl-gcc -static"] {
        check_jobs(compiler, &["copy", "format", "sort", "signal", "thread"]);
    }
}

fn a_program_with_only_debug_frame_or_no_table_at_all_is_unwound() {
    let without_eh_frame = "cc -fno-asynchronous-unwind-tables -fno-unwind-tables";
    check_jobs(&format!("{without_eh_frame} -g"), &["sort", "signal"]);
    check_jobs(without_eh_frame, &["sort", "thread"]);
}

fn the_stubs_of_each_linker_are_unwound() {
    for linker in ["bfd", "gold", "lld", "mold"] {
        for flags in ["", "-fcf-protection -Wl,-z,now"] {
            let stacks = check_jobs(&format!("cc -fuse-ld={linker} {flags}"), &["stubs"]);
            let is_below_stubs = |stack: &Vec<String>| matches!(&stack[..], [.., caller, leaf] if caller == "stubs" && leaf.contains("plt"));
            assert!(samples_where(&stacks, is_below_stubs) > 0, "{linker}: {stacks:?}");
        }
    }
}

fn pythons_trampolines_are_passed() {
    let dir = TestDir::new();
    dir.write(
        "x.py",
        [
            "import os",
            "def inner():",
            "    for i in range(100000): i * i",
            "def outer():",
            "    for _ in range(100): inner()",
            "os.symlink(f'/tmp/perf-{os.getpid()}.map', 'map')",
            "outer()",
        ]
        .join("\n"),
    );
    let stacks = record(&dir, "lab-python3.12 -X perf x.py");
    dir.run("rm $(readlink map)");
    let position =
        |stack: &[String], name: &str| stack.iter().position(|frame| frame.starts_with(name));
    let mut in_inner = stacks.clone();
    in_inner.retain(|stack, _| position(stack, "py::inner").is_some());
    assert!(samples_where(&in_inner, |_| true) > 100, "{stacks:?}");
    let is_whole = |stack: &Vec<String>| {
        let outer = position(stack, "py::outer");
        outer.is_some() && outer < position(stack, "py::inner") && !has(stack, "[incomplete]")
    };
    assert!(share(&in_inner, is_whole) > 0.97, "{in_inner:?}");
}

fn the_advice_follows_the_commonest_cause() {
    let dir = TestDir::new();
    dir.write(
        "x.c",
        "int main(int count, char **arguments) {
             volatile char locals[BYTES];
             for (long turn = 0; turn < 300000000; turn++) locals[turn * STRIDE % BYTES] = 1;
         }",
    );
    for (defines, copy, cause, advice) in [
        ("-DBYTES=40000 -DSTRIDE=1", "32K", "copy_too_small", "dwarf,64K"),
        ("-DBYTES=80000 -DSTRIDE=1", "64K", "deeper_than_any_copy", "deeper than the kernel"),
        ("-DBYTES=80000 -DSTRIDE=1", "32K", "deeper_than_any_copy", "deeper than the kernel"),
        ("-DBYTES=50000 -DSTRIDE=0", "64K", "untouched_page", "never touched"),
    ] {
        dir.run(&format!("cc -O1 -static -fno-stack-clash-protection {defines} -o x x.c"));
        // A stack that has `main` counts as complete, so the function gets another name.
        dir.run("objcopy --redefine-sym main=work x");
        dir.run(&format!("nsrecord -F 999 --call-graph dwarf,{copy} -- ./x"));
        let event = &dir.info("")["events"][0];
        assert!(
            2 * number(&event["incomplete_causes"][cause]) > number(&event["samples"]),
            "{event}"
        );
        let report = dir.run("nsrecord report -g").stdout;
        assert_contains(&report, &[advice]);
        assert_eq!(report.contains("dwarf,64K"), cause == "copy_too_small", "{report}");
    }
}

fn a_stack_that_is_cut_in_a_stripped_libc_is_marked() {
    let dir = TestDir::new();
    dir.write(
        "x.c",
        "#include <stdlib.h>
         int values[10000];
         int compare(const void *a, const void *b) {
             volatile char locals[20000];
             for (int i = 0; i < 300; i++) locals[i * 64] = 1;
             return *(int *)a - *(int *)b;
         }
         int main() {
             for (int i = 0; i < 10000; i++) values[i] = rand();
             qsort(values, 10000, sizeof(int), compare);
         }",
    );
    dir.run("musl-gcc -O0 -o x x.c");
    for call_graph in ["fp", "dwarf,8K"] {
        dir.run(&format!("nsrecord -F 999 --call-graph {call_graph} -- ./x"));
        let mut stacks = dir.stacks("-s ''");
        stacks.retain(|stack, _| has(stack, "compare"));
        let is_honest = |stack: &Vec<String>| has(stack, "[incomplete]") || has(stack, "main");
        assert_eq!(share(&stacks, is_honest), 1.0, "{call_graph}: {stacks:?}");
    }
}
