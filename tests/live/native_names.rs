//! Names of native code that is stripped, written in assembly, moved, or run under another root.

use crate::common::*;
use crate::live::*;

live_tests! {
    assembly_without_a_size_is_named_and_claims_no_neighbour: [Root, Program("strip")],
    the_assembly_of_musl_has_names: [Root, Program("musl-gcc")],
    a_binary_without_section_headers_has_names_and_stacks: [Root, Program("ld.lld")],
    go_without_section_headers_has_names: [Root, Program("go")],
    stripped_go_that_lld_has_linked_has_names: [Root, Program("go"), Program("ld.lld")],
    moved_text_keeps_its_names_and_unwind_table: [Root],
    other_code_in_the_place_of_text_gets_no_name: [Root],
    a_daemon_that_changes_its_root_keeps_its_debug_file: [Root, Program("objcopy")],
    a_stripped_function_is_one_row: [Root, Program("objcopy")],
}

/// A program that calls `work` for the milliseconds in its argument.
const CALLER: &str = r#"
    #include <stdio.h>
    #include <stdlib.h>
    #include <time.h>
    void work(void);
    int main(int count, char **arguments) {
        while (clock() < atol(arguments[1]) * 1000) work();
    }"#;

fn remove_section_headers(dir: &TestDir, path: &str) {
    let mut file = dir.read(path);
    // `e_shoff`, and then `e_shnum` and `e_shstrndx`.
    file[0x28..0x30].fill(0);
    file[0x3c..0x40].fill(0);
    dir.write(path, file);
}

/// `work` spins, and then makes a tail call of `hidden`, which follows it and spins as long.
fn assembly_without_a_size_is_named_and_claims_no_neighbour() {
    let (spin, jump) = match cfg!(target_arch = "x86_64") {
        true => ("mov $1000000, %ecx; 1: dec %ecx; jnz 1b", "jmp"),
        false => ("mov x0, #0x100000; 1: subs x0, x0, #1; b.ne 1b", "b"),
    };
    let dir = TestDir::new();
    dir.write("main.c", CALLER);
    dir.write(
        "work.s",
        format!(
            ".globl work; .type work, %function\n.p2align 6\nwork: {spin}; {jump} hidden\n\
             .p2align 6\nhidden: {spin}; ret\n.section .note.GNU-stack, \"\"\n"
        ),
    );
    dir.run("cc -shared -o libwork.so work.s; cc -o x main.c $PWD/libwork.so");
    for (prepare, neighbour) in [("true", "hidden"), ("strip libwork.so", "-")] {
        dir.run(&format!("{prepare}; nsrecord -F 999 -- ./x 400"));
        let rows = dir.rows("dso,sym", "");
        for name in ["work", neighbour] {
            let found = share(&rows, |row| *row == format!("libwork.so|{name}"));
            assert!((0.25..0.75).contains(&found), "{name}: {rows:?}");
        }
    }
}

fn the_assembly_of_musl_has_names() {
    let dir = TestDir::new();
    dir.write("main.c", CALLER);
    dir.write(
        "work.c",
        "#include <string.h>
         char from[1 << 20], to[1 << 20];
         void work(void) { memcpy(to, from, sizeof to); }",
    );
    for flags in ["", "-static"] {
        dir.run(&format!("musl-gcc -fno-builtin {flags} -o x main.c work.c"));
        dir.run("nsrecord -F 999 -- ./x 300");
        let rows = dir.rows("sym", "");
        assert!(share(&rows, |sym| sym == "memcpy") > 0.8, "{flags}: {rows:?}");
        assert!(share(&rows, |sym| sym == "memmove") == 0.0, "{flags}: {rows:?}");
    }
}

fn a_binary_without_section_headers_has_names_and_stacks() {
    let dir = TestDir::new();
    for linking in ["-Wl,--hash-style=gnu", "-no-pie -Wl,--hash-style=sysv", "-fuse-ld=lld"] {
        dir.compile_workload("x", "own_x", &format!("{NO_FRAME_POINTERS} -rdynamic {linking}"));
        remove_section_headers(&dir, "x");
        dir.run("nsrecord -F 999 --call-graph dwarf -- ./x burn 200");
        assert_named(&dir, &["x"], 0.9);
        let stacks = dir.stacks("");
        let whole = share(&stacks, |stack| passes_through(stack, &["_start", "main", "own_x"]));
        assert!(whole > 0.9, "{linking}: {stacks:?}");
    }

    // A static program has no symbols then, and nothing that points to its unwind table.
    dir.compile_workload("x", "own_x", &format!("{NO_FRAME_POINTERS} -static"));
    remove_section_headers(&dir, "x");
    dir.run("nsrecord -F 999 --call-graph dwarf -- ./x burn 200");
    assert_unnamed(&dir, &["x"]);
    assert!(largest_share(&dir.rows("address", "")) > 0.9);
}

fn largest_share<K>(counts: &std::collections::BTreeMap<K, u64>) -> f64 {
    *counts.values().max().unwrap() as f64 / counts.values().sum::<u64>() as f64
}

fn assert_go_is_named(dir: &TestDir) {
    dir.run("nsrecord -F 999 -- ./x 300ms");
    let stacks = dir.stacks("");
    let is_expected = |stack: &Vec<String>| stack.iter().any(|frame| frame == "main.main");
    assert!(share(&stacks, is_expected) > 0.7, "{stacks:?}");
}

fn go_without_section_headers_has_names() {
    let dir = TestDir::new();
    for mode in ["", "-buildmode=pie", "-ldflags=-linkmode=external"] {
        dir.run(&format!("rm -f x; {GO_BUILD} {mode} -o x $PROJECT/tests/workloads/spin.go"));
        remove_section_headers(&dir, "x");
        assert_go_is_named(&dir);
    }
}

fn stripped_go_that_lld_has_linked_has_names() {
    let dir = TestDir::new();
    let flags = "-buildmode=pie -ldflags='-s -w -linkmode=external -extldflags=-fuse-ld=lld'";
    dir.run(&format!("{GO_BUILD} {flags} -o x $PROJECT/tests/workloads/spin.go"));
    assert_go_is_named(&dir);
}

/// Records `moved_text.c` in one way from its start, and then while it runs. Calls `check` on each.
fn record_moved_text(dir: &TestDir, way: &str, check: impl Fn()) {
    // It outlasts the first comparison of its mappings with /proc.
    dir.run(&format!("nsrecord -F 499 --call-graph dwarf -- ./moved {way} 1500"));
    check();
    let process = dir.spawn_until_pause(&format!("./moved {way} 100000"));
    dir.run(&format!("nsrecord -F 499 --call-graph dwarf -p {} --duration 1500ms", process.pid()));
    check();
}

fn compile_moved_text() -> TestDir {
    let dir = TestDir::new();
    let source = "$PROJECT/tests/workloads/moved_text.c";
    dir.run(&format!("cc {NO_FRAME_POINTERS} -fno-toplevel-reorder -o moved {source}"));
    dir
}

fn moved_text_keeps_its_names_and_unwind_table() {
    let dir = compile_moved_text();
    for way in ["fixed", "writable", "mremap", "memfd"] {
        record_moved_text(&dir, way, || {
            let stacks = dir.stacks("");
            let whole = share(&stacks, |stack| passes_through(stack, &["main", "own_moved"]));
            assert!(whole > 0.9, "{way}: {stacks:?}");
        });
    }
}

fn other_code_in_the_place_of_text_gets_no_name() {
    let dir = compile_moved_text();
    record_moved_text(&dir, "other", || assert_unnamed(&dir, &["moved"]));
}

fn a_daemon_that_changes_its_root_keeps_its_debug_file() {
    let dir = TestDir::new();
    dir.compile_workload("jail/bin/x", "own_x", "-static");
    dir.run(
        "mkdir empty; cd jail/bin
         objcopy --only-keep-debug x x.dbg; strip x; objcopy --add-gnu-debuglink=x.dbg x",
    );
    // It leaves its binary behind, is started inside the new root, or both.
    for command in ["jail/bin/x chroot empty", "chroot jail /bin/x", "jail/bin/x chroot jail"] {
        dir.run(&format!("nsrecord -F 999 -- {command} burn 200"));
        assert_named(&dir, &["x"], 0.8);
        let mut daemon = dir.spawn_until_pause(&format!("{command} pause burn 100000"));
        daemon.resume();
        dir.run(&format!("nsrecord -F 999 -p {} --duration 300ms", daemon.pid()));
        assert_named(&dir, &["x"], 0.9);
    }
}

fn a_stripped_function_is_one_row() {
    let dir = TestDir::new();
    dir.compile_workload("x", "own_x", "-fno-omit-frame-pointer");
    dir.run("mkdir debug; objcopy --only-keep-debug x debug/x");
    // In a position-independent program of GNU ld, the offsets of code are its addresses.
    let start = dir.run("nm x | sed -n 's/^0*\\(.*\\) . own_x$/\\1/p'; strip x").stdout;
    let label = format!("x+0x{}", start.trim());
    for call_graph in ["fp", "dwarf"] {
        dir.run(&format!("nsrecord -F 999 --call-graph {call_graph} -- ./x burn 300"));
        let rows = dir.rows("sym,address", "");
        assert!(share(&rows, |row| *row == format!("-|{label}")) > 0.9, "{label}: {rows:?}");
        assert!(largest_share(&dir.stacks("")) > 0.9, "{:?}", dir.stacks(""));
        assert_contains(&dir.run("nsrecord report --children -g").stdout, &[&label]);

        let samples = dir.dump_samples("");
        let offsets = count_by(samples.iter().map(|sample| &sample["stack"][0]), "dso,offset");
        assert!(offsets.keys().filter(|row| row.starts_with("x|")).count() > 1, "{offsets:?}");
        let rows = assert_no_wrong_name(&dir, "x", "--debug-dir debug");
        assert!(share(&rows, |sym| sym == "own_x") > 0.9, "{rows:?}");
    }
}
