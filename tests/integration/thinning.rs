//! A full store is thinned, and then reads as the whole samples did wherever that is promised.

use crate::common::*;
use crate::readers::parquet;
use nsrecord::testing::busy_host::{BusyHost, BusyStore, Incidents};
use serde_json::{Value, json};
use std::sync::LazyLock;

const HOUR: u64 = 3600;
/// 2026-11-01 00:00:00 UTC.
const START: u64 = 1_793_491_200;
const END: u64 = 30 * HOUR;
const BUDGET: u64 = 9 << 20;
const INCIDENTS: Incidents = Incidents { slow_hour: HOUR, spike: 2 * HOUR + 427 };

fn open_store(dir: &TestDir, name: &str, max_bytes: u64) -> BusyStore {
    BusyStore::open(&dir.path(name), BusyHost::new(2, 6, START, INCIDENTS), max_bytes, true)
}

/// The same 30 hours in the stores `whole` and `thin`.
static STORES: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| {
    let dir = TestDir::new();
    for (name, max_bytes) in [("whole", 1 << 30), ("thin", BUDGET)] {
        let mut store = open_store(&dir, name, max_bytes);
        store.record_until(3 * HOUR, 5, 10);
        store.record_until(END, 60, 60);
        assert!(store.peak_bytes <= max_bytes);
        store.finish();
    }
    let names = dir.run("ls */*.bin").stdout;
    names.lines().map(|name| (name.into(), dir.read(name))).collect()
});

fn stores() -> TestDir {
    let dir = TestDir::new();
    for (name, bytes) in STORES.iter() {
        dir.write(name, bytes);
    }
    dir
}

/// Returns one field of what a command prints as JSON for the whole store and for the thinned one.
fn of_both(dir: &TestDir, command: &str, field: &str) -> [Value; 2] {
    ["whole", "thin"]
        .map(|store| dir.run(&format!("nsrecord {command} -i {store} --json")).json()[field].take())
}

#[test]
fn a_full_store_keeps_all_its_time_at_three_resolutions() {
    let dir = stores();
    let info = dir.info("--verify -i thin");
    assert_eq!(
        (&info["seconds"], &info["resolution_seconds"]),
        (&json!(END as f64), &json!(900.0))
    );
    let tiers = info["reach"]["tiers"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(tiers.iter().map(|tier| number(&tier["resolution_seconds"]))),
        [0, 60, 900]
    );
    assert!(tiers[0]["start"].as_str() <= Some("2026-11-02T05:00:00"), "{tiers:?}");
    assert!(number(&info["reach"]["expected_seconds"]) > END);
    assert_contains(
        &dir.run("nsrecord info thin").stdout,
        &["steps of 15 min back to 2026-11-01 00:00:00"],
    );

    let report = dir.run("nsrecord report thin --time 2026-11-01T01:02,+1m").stdout;
    assert_contains(&report, &["01:00:00 to 01:15:00", "thinned to steps of 15 min"]);
    assert!(!dir.run("nsrecord report thin --since 2026-11-02T05:30").stdout.contains("thinned"));
}

#[test]
fn totals_names_lifetimes_kills_gaps_and_losses_stay_exact() {
    let dir = stores();
    for window in ["", "--time 2026-11-01T02:00,+15m"] {
        for keys in ["workload", "cgroup"] {
            let [whole, thin] = of_both(&dir, &format!("report -s {keys} {window}"), "events");
            assert_eq!(whole, thin, "{keys} {window}");
        }
        let [whole, thin] = ["whole", "thin"]
            .map(|it| dir.rows("workload,state", &format!("--waits {it} {window}")));
        assert_eq!(whole, thin);
    }
    for (command, field) in
        [("containers", "containers"), ("info", "gaps"), ("stats --container app-3", "rows")]
    {
        let [whole, thin] = of_both(&dir, command, field);
        assert!(whole == thin && whole[0].is_object(), "{command}: {}\n{}", whole[0], thin[0]);
    }
    let [whole, thin] = of_both(&dir, "why app-3 --time 2026-11-01T02:00,+15m", "findings");
    assert_eq!((&thin[0]["kind"], &thin[0]["start"]), (&json!("oom_kill"), &whole[0]["start"]));
}

#[test]
fn a_spike_of_one_second_and_a_slow_function_are_found() {
    let dir = stores();
    let peaks =
        dir.report("thin -s workload --timeline --container app-2 --until 2026-11-01T03:00");
    let row = &peaks["events"][0]["rows"][0];
    assert_eq!((&row["peak_cores"], &row["peak_seconds"]), (&json!(2.0), &json!(1.0)));
    let peaks =
        dir.report("thin -s workload --timeline --container app-2 --time 2026-11-01T02:00,+15m");
    assert_eq!(peaks["events"][0]["rows"][0]["peak_time"], "2026-11-01T02:07:07.000000000Z");

    let report = dir.report("thin --children -s sym --time 2026-11-01T01:00,+1h");
    let rows = report["events"][0]["rows"].as_array().unwrap();
    let planted = rows.iter().find(|row| row["sym"] == "rebuild_index").unwrap();
    let cores = planted["total_period"].as_f64().unwrap() / 1e9 / 3600.0;
    assert!((0.45..0.55).contains(&cores), "{cores}");
}

#[test]
fn a_sample_counts_once_whatever_copies_the_inputs_have() {
    let dir = stores();
    let filters = "--container app-1 --time 2026-11-01T01:00,+1h";
    dir.run(&format!(
        "nsrecord export thin {filters} -o thin.bin; nsrecord export whole {filters} -o whole.bin"
    ));
    let expected = dir.rows("workload", "whole");
    for inputs in ["whole thin/*s.bin", "thin whole.bin thin.bin", "whole thin.bin"] {
        assert_eq!(dir.rows("workload", inputs), expected, "{inputs}");
    }
    for command in ["-g", "-s workload --timeline", "--waits"] {
        let [store, cut] =
            ["thin", "thin.bin"].map(|it| dir.report(&format!("{it} {command} {filters}")));
        assert_eq!(store["events"], cut["events"], "{command}");
    }
    assert_eq!(
        dir.dump("-i thin.bin")
            .iter()
            .filter(|it| it["type"] == "sample")
            .map(|it| number(&it["samples"]))
            .sum::<u64>(),
        dir.rows("workload", "whole.bin")["app-1"]
    );
}

#[test]
fn parquet_has_each_sample_once_in_whichever_order_it_gets_them() {
    let dir = stores();
    let export = |store: &str, minutes: u64, to: &str| {
        let flags = format!("--container app-4 --until @{} --format parquet", START + 60 * minutes);
        dir.run(&format!("nsrecord export {store} {flags} -o {to}")).stderr
    };
    let samples = |to: &str| -> u64 {
        let files = dir.run(&format!("ls {to}/date=*/*/*.parquet")).stdout;
        files
            .lines()
            .flat_map(|file| parquet::rows(&dir.path(file)))
            .map(|row| number(&row["samples"]))
            .sum()
    };
    let truth = |from: u64, to: u64| {
        dir.rows("workload", &format!("whole --time @{},@{}", START + 60 * from, START + 60 * to))["app-4"]
    };
    for (to, order) in
        [("a", ["whole", "thin", "whole", "thin"]), ("b", ["thin", "whole", "thin", "thin"])]
    {
        for (store, minutes) in order.into_iter().zip([15, 30, 45, 45]) {
            assert!(!export(store, minutes, to).contains("left out"));
            assert_eq!(samples(to), truth(0, minutes), "{to}: {store} {minutes}");
        }
    }
    let mut minutes = open_store(&dir, "minutes", 2 << 20);
    for end in (1..)
        .map(|files| files * 300)
        .take_while(|_| !dir.run("ls minutes").stdout.contains("s.bin"))
    {
        minutes.record_until(end, 5, 10);
    }
    minutes.finish();
    assert_contains(&export("minutes", 5, "d"), &["steps of 1 min"]);
    assert_contains(&export("thin", 15, "d"), &["15 min of thinned data are left out"]);
    assert_eq!(samples("d"), truth(0, 5));

    export("whole", 20, "c");
    assert_contains(&export("thin", 45, "c"), &["15 min of thinned data are left out"]);
    assert_eq!(samples("c"), truth(0, 20) + truth(30, 45));
}

#[test]
fn a_damaged_file_stays_as_it_is_and_the_others_are_thinned() {
    let dir = TestDir::new();
    let mut store = open_store(&dir, "store", 2 << 20);
    store.record_until(900, 60, 60);
    dir.run("printf damage | dd of=$(ls store/*2.bin) bs=1 seek=3000 conv=notrunc");
    store.record_until(4 * HOUR, 60, 60);
    store.finish();
    let files = dir.run("ls store/*.bin | head -3").stdout;
    let is_thinned = Vec::from_iter(files.lines().map(|name| name.ends_with("s.bin")));
    assert_eq!(is_thinned, [true, false, true], "{files}");
    assert_eq!(dir.info("-i store")["damage"].as_array().unwrap().len(), 1);
}

#[test]
fn a_reader_has_the_store_as_it_was_when_it_opened_it() {
    let dir = TestDir::new();
    let mut store = open_store(&dir, "store", 2 << 20);
    store.record_until(900, 60, 60);
    let recording = nsrecord::Recording::open(dir.path("store")).unwrap();
    store.record_until(4 * HOUR, 60, 60);
    store.finish();
    dir.run("ls store/*-00000001-*s.bin");
    let mut samples = 0;
    recording.for_each_sample(|sample| samples += sample.count()).unwrap();
    assert_eq!(samples, 2 * 900);
}
