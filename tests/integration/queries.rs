//! Filters, time windows and totals, on recordings whose contents are known.

use crate::common::*;
use crate::fixtures::encoded::add_samples;
use crate::fixtures::{GOLDEN_V1, SECOND, TWO_PM, shop};
use nsrecord::testing::stages::Encoding;
use nsrecord::testing::synthetic;
use serde_json::{Value, json};
use std::ops::Range;

/// Returns a recording of these seconds after 14:00:00, on alternating CPUs.
///
/// Each second has ten samples of `steady`, and second 130 also ninety of `spike`. At the start of
/// the second `set_back_at`, the wall clock goes back five seconds.
fn steady_with_spike(seconds: Range<u64>, set_back_at: Option<u64>) -> Vec<u8> {
    const STEADY_PID: u32 = 10;
    const STEADY_CGROUP: u64 = 2;
    const SPIKE_PID: u32 = 20;
    const SPIKE_CGROUP: u64 = 3;
    let start = seconds.start * SECOND;
    let mut encoding = Encoding::new("test", TWO_PM as i64);
    // The encoder's first segment starts at 0, and this starts the next one at `start`.
    encoding.close(start);
    encoding.apply(&[
        synthetic::cgroup(start, STEADY_CGROUP, "/system.slice/steady.service"),
        synthetic::cgroup(start, SPIKE_CGROUP, "/spike"),
        synthetic::exec(start, STEADY_PID, "steady"),
        synthetic::exec(start, SPIKE_PID, "spike"),
    ]);
    let mut file = Vec::new();
    for second in seconds.clone() {
        if set_back_at == Some(second) {
            encoding.set_wall_offset((TWO_PM - 5 * SECOND) as i64);
        }
        let time = |hundredth: u64| second * SECOND + hundredth * SECOND / 100;
        let mut samples = Vec::new();
        for hundredth in 0..10 {
            samples.push(synthetic::sample(time(hundredth), STEADY_PID, STEADY_CGROUP, &[1]));
        }
        if second == 130 {
            for hundredth in 10..100 {
                samples.push(synthetic::sample(time(hundredth), SPIKE_PID, SPIKE_CGROUP, &[1]));
            }
        }
        add_samples(&mut encoding, second as u32 % 2, &samples);
        file.extend(encoding.seal((second + 1) * SECOND));
    }
    file.extend(encoding.close(seconds.end * SECOND));
    file
}

/// Returns a directory with a `store` of five minutes, in which the recorder was off for one.
fn dir_with_store() -> TestDir {
    let dir = TestDir::new();
    for (name, seconds) in [("a", 0..125), ("b", 125..200), ("c", 260..300)] {
        dir.write(&format!("store/{name}.bin"), steady_with_spike(seconds, None));
    }
    dir
}

/// Returns the arguments that select the golden file's tracepoint hits, whose counts are known.
fn golden_hits() -> String {
    format!("-i {GOLDEN_V1} --event 'syscalls:*'")
}

#[test]
fn a_spike_is_found_on_the_timeline() {
    let timeline = dir_with_store().run("nsrecord report -i store -s workload --timeline").stdout;
    assert_contains(
        &timeline,
        &[
            "Each mark is 5.0 s from 14:00:00",
            "·█·",
            "14:02:10  /spike",
            "Gap of 60.0 s, 2026-12-25 14:03:20 to 14:04:20 UTC: nsrecord was not running",
        ],
    );
}

#[test]
fn a_window_selects_its_samples_and_is_the_time_for_cores() {
    let dir = dir_with_store();
    let report = dir.report("-i store -s workload --since 14:02:10 --until 14:02:11");
    let event = &report["events"][0];
    assert_eq!(event_rows(event, "workload"), counts([("/spike", 90), ("steady.service", 10)]));
    assert!((event["rows"][0]["cores"].as_f64().unwrap() - 90.0 / 99.0).abs() < 1e-6);
    assert_eq!(dir.rows("comm", "-i store --time 14:02,14:03 --cpu 1"), counts([("steady", 300)]));
}

#[test]
fn a_window_reads_only_the_chunks_in_it() {
    let dir = dir_with_store();
    let mut file = dir.read("store/a.bin");
    let middle = file.len() / 2;
    file[middle..middle + 300].fill(0);
    dir.write("store/a.bin", file);
    assert_contains(&dir.run("nsrecord report -i store").stderr, &["damaged"]);
    assert_eq!(dir.run("nsrecord report -i store --since 14:02:30").stderr, "");
}

#[test]
fn a_clock_that_was_set_back_gets_a_message() {
    let dir = TestDir::new();
    dir.write("out.bin", steady_with_spike(0..20, Some(10)));
    assert_eq!(dir.rows("comm", "--time 14:00:02,14:00:03"), counts([("steady", 10)]));
    assert_eq!(dir.rows("comm", "--time 14:00:12,14:00:13"), counts([("steady", 10)]));
    assert!(!dir.run("nsrecord report --time 14:00:12,14:00:13").stdout.contains("clock was set"));
    assert_contains(
        &dir.run("nsrecord report --time 14:00:07,14:00:08").stdout,
        &["20 samples", "set from 2026-12-25T14:00:10Z to 2026-12-25T14:00:05Z", "ambiguous"],
    );
}

#[test]
fn names_filter_by_exact_match_glob_or_id_prefix() {
    let dir = TestDir::new();
    let input = golden_hits();
    let web = &dir.containers(&input)[0];
    for filter in [
        "--container web",
        "--container 'w?b'",
        "--container 4f3a9c",
        "--container x --container web",
        "--cgroup docker",
        "--cgroup '/dock*'",
        "--image shop/web",
        "--comm web",
        "--workload web --host golden",
        &format!("--cgroup {}", web["kernel_cgroup_id"]),
        &format!("--ns net:{}", row_label(&web["namespaces"], "net")),
    ] {
        let rows = dir.rows("workload", &format!("{input} {filter}"));
        assert_eq!(rows, counts([("web", 22)]), "{filter}");
    }
    let rows = dir.rows("workload,container", &format!("{input} --unit cron"));
    assert_eq!(rows, counts([("cron.service|-", 11)]));
}

#[test]
fn a_part_of_a_name_matches_nothing() {
    let dir = TestDir::new();
    for filter in
        ["--container we", "--container 4f", "--cgroup /dock", "--container web --comm cron"]
    {
        assert!(
            dir.rows("workload", &format!("{} {filter}", golden_hits())).is_empty(),
            "{filter}"
        );
    }
}

#[test]
fn a_container_is_found_by_any_of_its_numbers() {
    let dir = TestDir::new();
    let input = golden_hits();
    let web = &dir.containers(&input)[0];
    let perfs_cgroup_id =
        dir.rows("cgroup_id", &format!("{input} --comm web")).into_keys().next().unwrap();
    for number in
        [perfs_cgroup_id, web["kernel_cgroup_id"].to_string(), row_label(&web["namespaces"], "uts")]
    {
        let listed = dir.run(&format!("nsrecord containers {input} {number}")).stdout;
        assert_contains(&listed, &["web", "shop/web:1.4", "/docker/4f3a"]);
    }
}

#[test]
fn a_filter_that_matches_nothing_says_what_there_is() {
    let dir = dir_with_store();
    assert_contains(
        &dir.run("nsrecord report -i store --unit nginx").stderr,
        &["no sample matches", "spans 2026-12-25 14:00:00 to 14:05:00 UTC", "unit: steady.service"],
    );
    assert_contains(
        &dir.run("nsrecord dump -i store --since 15:00").stderr,
        &[
            "spans 2026-12-25 14:00:00",
            "From 2026-12-25 15:00:00 UTC to its end it holds 0 samples",
        ],
    );
    assert_contains(
        &dir.run(&format!("nsrecord containers {} db", golden_hits())).stderr,
        &["no container matches", "container: web"],
    );
    dir.try_run("nsrecord report -i store --since teatime")
        .assert_failure(2, &["not a time", "14:02"]);
}

#[test]
fn every_key_has_the_value_that_was_recorded() {
    let dir = shop::dir();
    let node = &shop::NODE;
    let container = node.cgroup.container.as_ref().unwrap();
    let expected = json!({
        "workload": "shop/cart-0/app",
        "container": "shop/cart-0/app",
        "container_id": container.id,
        "image": "shop/cart:7",
        "runtime": "containerd",
        "pod": "cart-0",
        "pod_uid": container.pod.unwrap().uid,
        "namespace": "shop",
        "unit": null,
        "cgroup": node.cgroup.path,
        "cgroup_id": "4/0xbbf",
        "netns": "3001",
        "utsns": "3002",
        "ipcns": "3003",
        "pidns": "3004",
        "userns": "1005",
        "mntns": "3006",
        "cgroupns": "3007",
        "timens": "1008",
        "host": "node-1",
        "cpu": "1",
        "pid": "200",
        "tid": "200",
        "comm": "node",
        "dso": "[jit]",
        "sym": "JS:*total cart.js",
        "address": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        let report = dir.report(&format!("-s {key} --pid 200"));
        let [row] = array(&report["events"][0]["rows"]) else { panic!("{report}") };
        assert_eq!(&row[key], value, "{key}");
        assert_eq!(row["samples"], 5, "{key}");
    }
}

#[test]
fn each_filter_selects_its_tasks() {
    let dir = shop::dir();
    let web = [("nginx", 7), ("worker", 3)];
    let cart = [("node", 5)];
    for (filter, expected) in [
        ("--container web", &web[..]),
        ("--container a1a1", &web),
        ("--image shop/web:1.4", &web),
        ("--pid 100", &web),
        ("--ns net:2001", &web),
        ("--pod cart-0", &cart),
        ("--pod shop/cart-0", &cart),
        ("--pod 7c1e", &cart),
        ("--container app", &cart),
        ("--cgroup /kubepods", &cart),
        ("--cgroup 52", &cart),
        ("--unit backup.service", &[("tar", 6)]),
        ("--comm 'n*'", &[("nginx", 7), ("node", 5)]),
        ("--pid 9,300", &[("kworker/0:1", 1), ("tar", 6)]),
        ("--cpu 1", &[("worker", 3), ("node", 5)]),
        ("--cpu 1 --container web", &[("worker", 3)]),
        ("--time 14:00:03,14:00:04", &[("nginx", 2), ("kworker/0:1", 1)]),
    ] {
        assert_eq!(dir.rows("comm", filter), counts(expected.iter().copied()), "{filter}");
    }
}

#[test]
fn a_total_counts_a_sample_once_however_often_the_function_recurs() {
    let report = shop::dir().report("-s sym --children");
    let mut totals = Counts::new();
    for row in array(&report["events"][0]["rows"]) {
        let name = row_label(row, "sym");
        totals.insert(format!("{name}, self {}", row["samples"]), number(&row["total_samples"]));
    }
    let expected = counts([
        ("main, self 0", 14),
        ("serve, self 0", 10),
        ("parse, self 7", 7),
        ("node::Start, self 0", 5),
        ("JS:*total cart.js, self 5", 5),
        ("walk, self 0", 4),
        ("zip::deflate, self 4", 4),
        ("write, self 0", 3),
        ("ksys_write, self 3", 3),
        ("-, self 2", 2),
        ("kthread, self 0", 1),
        ("flush, self 1", 1),
    ]);
    assert_eq!(totals, expected);
}

#[test]
fn a_call_tree_lists_callers_and_callees_in_the_order_of_a_walk() {
    let report = shop::dir().report("-s sym -g");
    let rows = array(&report["events"][0]["rows"]);
    let serve = rows.iter().find(|row| row["sym"] == "serve").unwrap();
    let node = |depth: u64, name: &str, samples: u64| {
        let period = samples * shop::CPU_CLOCK.period;
        json!({"depth": depth, "name": name, "samples": samples, "period": period})
    };
    assert_eq!(serve["callers"], json!([node(1, "main", 10)]));
    let callees = [node(1, "parse", 7), node(1, "write", 3), node(2, "ksys_write", 3)];
    assert_eq!(serve["callees"], json!(callees));
}

#[test]
fn a_timeline_has_the_period_of_each_step() {
    let report = shop::dir().report("-s comm --timeline");
    let step = (report["timeline"]["step_seconds"].as_f64().unwrap() * 1e9).round() as u64;
    assert_eq!(report["timeline"]["start"], "2026-12-25T14:00:00.000000000Z");
    let rows = array(&report["events"][0]["rows"]);
    assert_eq!(rows.len(), 5);
    for row in rows {
        let mut expected = vec![0; array(&row["timeline"]).len()];
        for sample in shop::samples() {
            if row["comm"] == sample.task.comm && sample.event.name == "cpu-clock" {
                expected[((sample.time - shop::START) / step) as usize] += sample.event.period;
            }
        }
        assert_eq!(row["timeline"], Value::from(expected), "{}", row["comm"]);
    }
}

#[test]
fn rows_of_several_segments_are_merged_by_name() {
    let dir = shop::dir_with_two_segments();
    for view in ["", "--children", "-g"] {
        let one = dir.report(&format!("-s comm,sym {view} --until 14:00:04"));
        let both = dir.report(&format!("-s comm,sym {view}"));
        let [one, both] = [&one, &both].map(|report| array(&report["events"][0]["rows"]));
        assert_eq!(one.len(), both.len(), "{view}");
        for (single, merged) in one.iter().zip(both) {
            assert_eq!(row_label(merged, "comm,sym"), row_label(single, "comm,sym"), "{view}");
            assert_eq!(merged["samples"], 2 * number(&single["samples"]), "{view}");
            assert_eq!(merged["percent"], single["percent"], "{view}");
            assert_eq!(merged["total_percent"], single["total_percent"], "{view}");
            assert_eq!(merged["cores"], single["cores"], "{view}");
        }
    }
}
