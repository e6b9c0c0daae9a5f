//! Filters, windows and views, on recordings whose contents are known.

mod support;

use nsrecord::testing::stages::{Decoded, Encoding};
use nsrecord::testing::synthetic;
use support::*;

const SECOND: u64 = 1_000_000_000;
/// 2026-12-25 14:00:00 UTC.
const START: i64 = 1_798_207_200 * SECOND as i64;
const GOLDEN: &str = "-i $PROJECT/tests/golden/v1.bin --event 'syscalls:*'";

/// Ten samples a second from `steady`, and in second 130 ninety more from `spike`. The clock can be set back once.
fn recording(seconds: std::ops::Range<u64>, set_back_at: u64) -> Vec<u8> {
    let (mut encoding, mut decoded, mut bytes) =
        (Encoding::new("test", START), Decoded::default(), Vec::new());
    encoding.close(seconds.start * SECOND);
    let time = seconds.start * SECOND;
    encoding.apply(&[
        synthetic::cgroup(time, 2, "/system.slice/steady.service"),
        synthetic::cgroup(time, 3, "/spike"),
        synthetic::exec(time, 10, "steady"),
        synthetic::exec(time, 20, "spike"),
    ]);
    for second in seconds.clone() {
        if second == set_back_at {
            encoding.set_wall_offset(START - 5 * SECOND as i64);
        }
        let sample = |index: u64| {
            synthetic::sample(
                second * SECOND + index * SECOND / 100,
                if index < 10 { 10 } else { 20 },
                if index < 10 { 2 } else { 3 },
                &[1],
            )
        };
        decoded.decode(&(0..if second == 130 { 100 } else { 10 }).map(sample).collect::<Vec<_>>());
        encoding.add(second as u32 % 2, &decoded);
        bytes.extend(encoding.seal((second + 1) * SECOND));
    }
    [bytes, encoding.close(seconds.end * SECOND)].concat()
}

fn store() -> Scene {
    let scene = Scene::new();
    for (name, seconds) in [("a", 0..125), ("b", 125..200), ("c", 260..300)] {
        scene.write(&format!("store/{name}.bin"), recording(seconds, u64::MAX));
    }
    scene
}

#[test]
fn a_spike_is_found_on_the_timeline_and_then_selected() {
    let scene = store();
    let timeline = scene.sh("nsrecord report -i store -s workload --timeline").ok().out;
    assert_has(
        &timeline,
        &[
            "Each mark is 5.0 s from 14:00:00",
            "·█·",
            "14:02:10  /spike",
            "Gap of 60.0 s, 2026-12-25 14:03:20 to 14:04:20 UTC: nsrecord was not running",
        ],
    );
    let report = scene
        .sh("nsrecord report -i store -s workload --since 14:02:10 --until 14:02:11 --format json")
        .json();
    assert_eq!(
        rows_of(&report["events"][0], "workload"),
        counts([("/spike", 90), ("steady.service", 10)])
    );
    assert!((report["events"][0]["rows"][0]["cores"].as_f64().unwrap() - 90.0 / 99.0).abs() < 1e-6);
    assert_eq!(
        scene.rows("comm", "-i store --time 14:02,14:03 --cpu 1"),
        counts([("steady", 300)])
    );
}

#[test]
fn a_window_reads_only_the_frames_in_it() {
    let scene = store();
    let mut bytes = std::fs::read(scene.path("store/a.bin")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..middle + 300].fill(0);
    scene.write("store/a.bin", bytes);
    assert_has(&scene.sh("nsrecord report -i store").ok().err, &["damaged"]);
    assert_eq!(scene.sh("nsrecord report -i store --since 14:02:30").ok().err, "");
}

#[test]
fn a_clock_that_was_set_back_gets_a_message() {
    let scene = Scene::new();
    scene.write("out.bin", recording(0..20, 10));
    assert_eq!(scene.rows("comm", "--time 14:00:02,14:00:03"), counts([("steady", 10)]));
    assert_eq!(scene.rows("comm", "--time 14:00:12,14:00:13"), counts([("steady", 10)]));
    assert!(
        !scene.sh("nsrecord report --time 14:00:12,14:00:13").ok().out.contains("clock was set")
    );
    assert_has(
        &scene.sh("nsrecord report --time 14:00:07,14:00:08").ok().out,
        &["20 samples", "set from 2026-12-25T14:00:10Z to 2026-12-25T14:00:05Z", "ambiguous"],
    );
}

#[test]
fn names_filter_by_exact_match_glob_or_id_prefix() {
    let scene = Scene::new();
    let web =
        &scene.sh(&format!("nsrecord containers {GOLDEN} --format json")).json()["containers"][0];
    let by_number = [
        format!("--cgroup {}", web["kernel_cgroup_id"]),
        format!("--ns net:{}", web["namespaces"]["net"].as_str().unwrap()),
    ];
    let by_name = [
        "--container web",
        "--container 'w?b'",
        "--container 4f3a9c",
        "--container x --container web",
        "--cgroup docker",
        "--cgroup '/dock*'",
        "--image shop/web",
        "--comm web",
        "--workload web --host golden",
    ];
    for filter in by_name.into_iter().chain(by_number.iter().map(String::as_str)) {
        assert_eq!(
            scene.rows("workload", &format!("{GOLDEN} {filter}")),
            counts([("web", 22)]),
            "{filter}"
        );
    }
    assert_eq!(
        scene.rows("workload,container", &format!("{GOLDEN} --unit cron")),
        counts([("cron.service|-", 11)])
    );
    for filter in
        ["--container we", "--container 4f", "--cgroup /dock", "--container web --comm cron"]
    {
        assert!(scene.rows("workload", &format!("{GOLDEN} {filter}")).is_empty(), "{filter}");
    }
    let perf_style =
        scene.rows("cgroup_id", &format!("{GOLDEN} --comm web")).pop_first().unwrap().0;
    for question in
        [perf_style, web["kernel_cgroup_id"].to_string(), web["namespaces"]["uts"].to_string()]
    {
        assert_has(
            &scene.sh(&format!("nsrecord containers {GOLDEN} {question}")).ok().out,
            &["web", "shop/web:1.4", "/docker/4f3a"],
        );
    }
}

#[test]
fn a_filter_that_matches_nothing_says_what_there_is() {
    let scene = store();
    assert_has(
        &scene.sh("nsrecord report -i store --unit nginx").ok().err,
        &["no sample matches", "spans 2026-12-25 14:00:00 to 14:05:00 UTC", "unit: steady.service"],
    );
    assert_has(
        &scene.sh("nsrecord dump -i store --since 15:00").ok().err,
        &[
            "spans 2026-12-25 14:00:00",
            "From 2026-12-25 15:00:00 UTC to its end it holds 0 samples",
        ],
    );
    assert_has(
        &scene.sh(&format!("nsrecord containers {GOLDEN} db")).ok().err,
        &["no container matches", "container: web"],
    );
    scene.sh("nsrecord report -i store --since teatime").fails(2, &["not a time", "14:02"]);
}
