//! `export --format folded`.

use crate::common::*;
use crate::fixtures::recording::{Frame, Task};
use crate::fixtures::shop;

/// Returns the lines of the export, sorted. The format does not order them.
fn folded(dir: &TestDir, args: &str) -> Vec<String> {
    let text = dir.run(&format!("nsrecord export --format folded -o - {args}")).stdout;
    let mut lines: Vec<String> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn stacks_are_rooted_at_the_workload_and_the_comm() {
    assert_eq!(
        folded(&shop::dir(), "--event cpu-clock"),
        [
            "/;kworker/0:1;kthread;flush 1",
            "backup.service;tar;[incomplete];tar+0x1345 2",
            "backup.service;tar;main;walk;walk;zip::deflate 4",
            "shop/cart-0/app;node;node::Start;JS:*total cart.js 5",
            "web;nginx;main;serve;parse 7",
            "web;worker;main;serve;write;ksys_write 3",
        ]
    );
}

#[test]
fn sort_keys_choose_the_roots() {
    let dir = shop::dir();
    assert_eq!(
        folded(&dir, "--event cpu-clock --cpu 1 -s pod,pid"),
        [
            "[unknown];100;main;serve;write;ksys_write 3",
            "cart-0;200;node::Start;JS:*total cart.js 5",
        ]
    );
    assert_eq!(folded(&dir, "--event cpu-clock --comm nginx -s ''"), ["main;serve;parse 7"]);
}

#[test]
fn each_of_several_events_is_a_root() {
    assert_eq!(
        folded(&shop::dir(), "--comm node -s comm"),
        [
            "cpu-clock;node;node::Start;JS:*total cart.js 5",
            "shop:order;node;node::Start;JS:*total cart.js 2",
        ]
    );
}

#[test]
fn a_window_selects_its_samples_and_segments_add_up() {
    let dir = shop::dir_with_two_segments();
    let nginx = "--event cpu-clock --comm nginx";
    assert_eq!(folded(&dir, nginx), ["web;nginx;main;serve;parse 14"]);
    let window = "--time 14:00:02,14:01:01";
    assert_eq!(folded(&dir, &format!("{nginx} {window}")), ["web;nginx;main;serve;parse 7"]);
}

#[test]
fn no_name_reads_as_a_separator_a_count_or_a_comment() {
    static TASK: Task = Task { comm: "#a;b\n", ..shop::TAR };
    static FRAMES: [Frame; 2] = [
        shop::named(&shop::TAR_FILE, 0x10, "version 1.5"),
        shop::named(&shop::TAR_FILE, 0x20, "main"),
    ];
    let dir = TestDir::new();
    dir.write("out.bin", shop::recording_with(&[shop::clock_sample(1, 0, &TASK, &FRAMES)]));
    assert_eq!(folded(&dir, "-s comm"), [r"_#a:b\x0a;main;version_1.5 1"]);
}
