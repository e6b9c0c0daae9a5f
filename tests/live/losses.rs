//! Nothing is lost silently.

use crate::support::*;
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use std::time::Duration;

crate::tests![Kernel;
    kept_plus_lost_equals_fired,
    kept_plus_lost_equals_fired_without_the_kernels_counters,
    each_event_accounts_for_its_own_losses,
    state_is_read_again_after_lost_metadata,
    a_file_reads_while_it_grows_and_sigkill_loses_at_most_two_seconds,
    a_full_disk_ends_the_run_and_leaves_a_readable_file,
];

fn overflow_tiny_rings(more: &str) {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-G {} -e {RARE} -m 1 {more}", top.path));
    recorder.signal(SIGSTOP);
    scene.work(&format!("join {} cpu 0 storm 60000 cpu 1 storm 40000", top.folder));
    assert_has(&recorder.stop().err, &["ring was full"]);
    let event = &scene.sh("nsrecord report --format json").json()["events"][0];
    let (kept, lost) = (event["samples"].as_u64().unwrap(), event["lost"].as_u64().unwrap());
    println!("{kept} kept, {lost} lost");
    assert!(kept > 0 && lost > 0 && kept + lost == 100_000, "{kept} + {lost}");
    for view in ["report", "info", "report --format csv 2>&1", "dump 2>&1"] {
        assert_has(&scene.sh(&format!("nsrecord {view}")).ok().out, &["Lost 99,", "ring was full"]);
    }
}

fn kept_plus_lost_equals_fired() {
    overflow_tiny_rings("");
}

fn kept_plus_lost_equals_fired_without_the_kernels_counters() {
    overflow_tiny_rings("--without-lost-counters");
}

fn each_event_accounts_for_its_own_losses() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!(
        "-G {} -e {RARE},{},cpu-clock -F 999 -m 2",
        top.path,
        RARE.replace("enter", "exit")
    ));
    recorder.signal(SIGSTOP);
    scene.work(&format!("join {} storm 5000 burn 1000", top.folder));
    recorder.signal(SIGCONT);
    scene.work(&format!("join {} storm 100000", top.folder));
    recorder.stop();
    let report = scene.sh("nsrecord report --format json").json();
    let totals: Vec<u64> = report["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["samples"].as_u64().unwrap() + event["lost"].as_u64().unwrap())
        .collect();
    assert_eq!(totals[..2], [105_000; 2]);
    assert!(totals[2] > 900 && report["events"][2]["lost"].as_u64() > Some(900), "{totals:?}");
}

fn state_is_read_again_after_lost_metadata() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let mut mover = scene.work_until_pause(&format!("cpu 0 name before pause repeat 15000 (thread (sleep 0)) unshare u name unseen storm 5 join {}/late pause name after fire 9", top.folder));
    let recorder = scene.record(&format!("-a -e {RARE}"));
    recorder.signal(SIGSTOP);
    mover.resume();
    std::thread::sleep(Duration::from_millis(10));
    top.child("late");
    mover.await_line("paused");
    recorder.signal(SIGCONT);
    wait_until("the task is found again", || {
        scene
            .sh("nsrecord dump")
            .out
            .lines()
            .any(|line| line.contains(" task ") && line.contains("comm=unseen"))
    });
    let fired = mover.wait().json_lines();
    recorder.stop();
    let expected = counts([("-|-".into(), 5), (label(&fired[0], "comm,utsns"), 9)]);
    assert_eq!(scene.rows("comm,utsns", ""), expected);
    assert_eq!(top.own(scene.rows("cgroup", "")), counts([("/late", 9)]));
    assert_has(&scene.sh("nsrecord report").ok().out, &["about tasks and cgroups", "Gap of"]);
}

fn a_file_reads_while_it_grows_and_sigkill_loses_at_most_two_seconds() {
    let scene = Scene::new();
    let recorder = scene.record(&format!("-a -e {RARE}"));
    for round in 1..=2 {
        scene.work("name early fire 10");
        wait_until("the hits can be read", || {
            scene.rows("comm", "") == counts([("early", 10 * round)])
        });
    }
    scene.work("name late fire 7 sleep 2000");
    recorder.signal(SIGKILL);
    recorder.wait();
    assert_eq!(scene.rows("comm", ""), counts([("early", 20), ("late", 7)]));
    assert_has(&scene.sh("nsrecord info").ok().out, &["unfinished"]);
}

fn a_full_disk_ends_the_run_and_leaves_a_readable_file() {
    let scene = Scene::new();
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=600k none disk; nsrecord -e {RARE} -o disk/out.bin -- workload storm 100000000 || status=$?; cp disk/out.bin .; exit $status"
    );
    scene.write("script", script);
    scene.sh("unshare -m bash -e script").fails(1, &["No space left on device", "can be read"]);
    assert!(scene.rows("comm", "")["workload"] > 10_000);
}
