//! `export --format flamegraph`.

use crate::common::*;
use crate::fixtures::recording::{Frame, Task};
use crate::fixtures::shop;
use crate::readers::flame_graph::{between, boxes};

fn export(dir: &TestDir, args: &str) -> String {
    dir.run(&format!("nsrecord export --format flamegraph -o flame.svg {args}"));
    dir.read_text("flame.svg")
}

#[test]
fn each_box_is_as_wide_as_its_samples_and_lies_under_its_caller() {
    assert_eq!(
        boxes(&export(&shop::dir(), "--event cpu-clock")),
        [
            "all 22",
            "all;/ 1",
            "all;/;kworker/0:1 1",
            "all;/;kworker/0:1;kthread 1",
            "all;/;kworker/0:1;kthread;flush 1",
            "all;backup.service 6",
            "all;backup.service;tar 6",
            "all;backup.service;tar;[incomplete] 2",
            "all;backup.service;tar;[incomplete];[tar] 2",
            "all;backup.service;tar;main 4",
            "all;backup.service;tar;main;walk 4",
            "all;backup.service;tar;main;walk;walk 4",
            "all;backup.service;tar;main;walk;walk;zip::deflate 4",
            "all;shop/cart-0/app 5",
            "all;shop/cart-0/app;node 5",
            "all;shop/cart-0/app;node;node::Start 5",
            "all;shop/cart-0/app;node;node::Start;JS:*total cart.js 5",
            "all;web 10",
            "all;web;nginx 7",
            "all;web;nginx;main 7",
            "all;web;nginx;main;serve 7",
            "all;web;nginx;main;serve;parse 7",
            "all;web;worker 3",
            "all;web;worker;main 3",
            "all;web;worker;main;serve 3",
            "all;web;worker;main;serve;write 3",
            "all;web;worker;main;serve;write;ksys_write 3",
        ]
    );
}

#[test]
fn roots_and_filters_apply() {
    assert_eq!(
        boxes(&export(
            &shop::dir_with_two_segments(),
            "--event cpu-clock --container web -s image"
        )),
        [
            "all 20",
            "all;shop/web:1.4 20",
            "all;shop/web:1.4;main 20",
            "all;shop/web:1.4;main;serve 20",
            "all;shop/web:1.4;main;serve;parse 14",
            "all;shop/web:1.4;main;serve;write 6",
            "all;shop/web:1.4;main;serve;write;ksys_write 6",
        ]
    );
}

#[test]
fn the_titles_state_the_event_the_time_and_the_losses() {
    let svg = export(&shop::dir(), "--event cpu-clock");
    let text_of = |id: &str| between(&svg, &format!("<text id=\"{id}\""), "</text>");
    assert!(text_of("title").ends_with(">cpu-clock, 2026-12-25 14:00:00 to 14:00:04 UTC"));
    assert!(text_of("subtitle").ends_with(">22 samples, 6 lost"));
}

#[test]
fn kernel_frames_are_orange_and_jit_frames_green() {
    let svg = export(&shop::dir(), "--event cpu-clock");
    let color_of = |function: &str| -> Vec<u8> {
        let rectangle = between(&svg, &format!("<title>{function} ("), "/>");
        between(rectangle, "rgb(", ")").split(',').map(|part| part.parse().unwrap()).collect()
    };
    let [red, green, blue] = color_of("ksys_write")[..] else { panic!("three parts") };
    assert!(red > green && green >= 90 && blue == 0, "{red} {green} {blue}");
    let [red, green, blue] = color_of("JS:*total cart.js")[..] else { panic!("three parts") };
    assert!(green > red && green > blue, "{red} {green} {blue}");
}

#[test]
fn a_name_stays_text() {
    static TASK: Task = Task { comm: "<b>&\u{1b}", ..shop::TAR };
    static FRAMES: [Frame; 1] = [shop::named(&shop::TAR_FILE, 0x10, "</title><script>")];
    let dir = TestDir::new();
    dir.write("out.bin", shop::recording_with(&[shop::clock_sample(1, 0, &TASK, &FRAMES)]));
    assert_eq!(
        boxes(&export(&dir, "-s comm")),
        ["all 1", r"all;<b>&\x1b 1", r"all;<b>&\x1b;</title><script> 1"]
    );
}
