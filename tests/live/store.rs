//! Rotation, retention, crashes and bad disks.

use crate::common::*;
use crate::live::*;
use nix::sys::signal::SIGKILL;
use nsrecord::testing::synthetic::Rng;
use serde_json::json;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

live_tests! {
    a_count_survives_a_hundred_rotations: [Root],
    fifty_kills_leave_a_store_that_reads: [Root],
    only_its_own_files_expire: [Root],
    a_second_recorder_is_refused: [Root],
    contradictory_store_options_are_refused: [Root],
    a_store_stays_within_its_size: [Root],
    a_store_outlives_a_full_disk: [Root],
    a_removed_store_is_made_again: [Root],
    a_full_disk_ends_a_single_file_readably: [Root],
    a_blocked_output_loses_nothing_silently: [Root],
}

/// Returns the paths in `dir`, sorted. A store's files so come oldest first.
fn sorted_files(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Returns the sequence number of a store's file, which is the end of its name.
fn file_number(path: &Path) -> u32 {
    let stem = path.file_stem().unwrap().to_str().unwrap();
    stem.rsplit('-').next().unwrap().parse().unwrap()
}

/// A small tmpfs in a mount namespace of its own, which disappears when this is dropped.
struct SmallDisk {
    _anchor: Process,
    /// The path of its root, from outside that namespace.
    path: String,
}

impl SmallDisk {
    fn new(dir: &TestDir, size: &str) -> Self {
        dir.write(
            "mount-disk",
            format!(
                "mkdir disk
                 mount -t tmpfs -o size={size} none disk
                 exec workload pause"
            ),
        );
        let anchor = dir.spawn_until_pause("unshare -m sh -e mount-disk");
        Self { path: format!("/proc/{}/cwd/disk", anchor.pid()), _anchor: anchor }
    }
}

fn a_count_survives_a_hundred_rotations() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder =
        dir.start_marker_recorder(&format!("-G {} --dir store --rotate 30ms", cgroup.path));
    let half = "repeat 700 (emit 50 sleep 5)";
    dir.run_workload(&format!("join {} name steady spawn ({half}) {half}", cgroup.dir));
    recorder.stop();

    let expected = counts([(format!("{}|steady|syscall", cgroup.path), 70_000)]);
    assert_eq!(dir.rows("cgroup,comm,sym", "-i store"), expected);
    let info = dir.info("-i store --verify");
    assert_eq!(info["gaps"], json!([]));
    assert_eq!(info["unfinished"], json!([]));

    // Each file has its own names, so it reads without the others.
    let mut samples_by_file = Vec::new();
    let mut starts = Vec::new();
    for file in sorted_files(&dir.path("store")) {
        let report = dir.report(&format!("-s comm,sym -i {}", file.display()));
        samples_by_file
            .extend(event_rows(&report["events"][0], "comm,sym").remove("steady|syscall"));
        starts.push(unix_nanos(&report["start"]));
    }
    assert!(samples_by_file.len() > 100, "{samples_by_file:?}");
    assert!(starts.is_sorted(), "{starts:?}");
    assert_eq!(samples_by_file.iter().sum::<u64>(), 70_000);
}

fn fifty_kills_leave_a_store_that_reads() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let _workload = dir.start_workload(&format!(
        "join {} spawn (repeat 99999 (emit 200 sleep 5)) pause",
        cgroup.dir
    ));
    let record =
        format!("nsrecord -G {} -e {MARKER_TRACEPOINT} --dir store --rotate 50ms", cgroup.path);
    let mut rng = Rng(5);
    let mut stored = 0;
    for round in 1..=50 {
        let recorder = dir.spawn(&record);
        // Chunks are written just after each second, so every fifth kill aims at that moment.
        let whole_seconds = u64::from(round % 5 == 0);
        sleep(Duration::from_millis(1000 * whole_seconds + rng.below(200)));
        recorder.signal(SIGKILL);
        assert_eq!(recorder.wait().status, -1, "it was still running");
        if round % 10 == 0 {
            let stored_now = dir.rows("comm", "-i store").values().sum();
            assert!(stored_now >= stored);
            stored = stored_now;
        }
    }
    assert!(stored > 0);
    dir.run(&format!("{record} --duration 0.3s"));

    let report = dir.report("-i store -s cgroup,comm");
    let rows = event_rows(&report["events"][0], "cgroup,comm");
    assert_eq!(rows.len(), 1, "{rows:?}");
    assert!(rows[&format!("{}|workload", cgroup.path)] > stored, "{rows:?}");
    assert_eq!(report["damage"], json!([]));
    assert!(count_by(array(&report["gaps"]), "cause")["not_recording"] >= 10);
}

fn only_its_own_files_expire() {
    let dir = TestDir::new();
    let store = dir.path("store");
    let renamed_recording = store.join("keep.bin");
    let text = store.join("notes.txt");
    let text_with_store_name = store.join("nsrecord-20200101T000000Z-00000007.bin");
    let link_with_store_name = store.join("nsrecord-20200101T000000Z-00000008.bin");
    dir.run("nsrecord -a --dir store --duration 0.1s");
    fs::copy(&sorted_files(&store)[0], &renamed_recording).unwrap();
    fs::write(&text, "text\n").unwrap();
    fs::write(&text_with_store_name, "text\n").unwrap();
    std::os::unix::fs::symlink("keep.bin", &link_with_store_name).unwrap();
    dir.run("touch -hd '3 days ago' store/*");

    dir.run("cd store; nsrecord -a --dir . --duration 0.1s --max-age 4d");
    assert_eq!(sorted_files(&store).len(), 6);
    dir.run("cd store; nsrecord -a --dir . --duration 0.1s --max-age 2d");

    let files = sorted_files(&store);
    let (foreign, recorded) = files.split_at(4);
    assert_eq!(foreign, [renamed_recording, text, text_with_store_name, link_with_store_name]);
    assert_eq!(recorded.len(), 2);
    for (file, suffix) in recorded.iter().zip(["-00000002.bin", "-00000003.bin"]) {
        assert!(file.to_str().unwrap().ends_with(suffix), "{recorded:?}");
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    }
}

fn a_second_recorder_is_refused() {
    let dir = TestDir::new();
    let first = dir.start_recorder("-a --dir store");
    let second = dir.try_run("nsrecord -a --dir ./store/ --duration 1s");
    second.assert_failure(1, &["already recording"]);
    first.stop();
    assert_eq!(sorted_files(&dir.path("store")).len(), 1);
}

fn contradictory_store_options_are_refused() {
    let dir = TestDir::new();
    dir.try_run("nsrecord -a --dir store -o out.bin").assert_failure(2, &["--dir"]);
    dir.try_run("nsrecord -a --max-size 1M").assert_failure(2, &["--dir"]);
    dir.try_run("nsrecord -a --dir store --max-size 1K").assert_failure(2, &["at least 128K"]);
}

/// The recorder, with a store of at most 2 MiB on a disk of 4 MiB.
struct SmallStore {
    recorder: Process,
    disk: SmallDisk,
    /// The path of the store.
    path: String,
    cgroup: Cgroup,
    dir: TestDir,
}

impl SmallStore {
    /// Starts the recorder, and fills the store until four files have expired. Asserts all the
    /// while that it stays within its size.
    fn start_and_fill() -> Self {
        let dir = TestDir::new();
        let cgroup = Cgroup::new();
        let disk = SmallDisk::new(&dir, "4m");
        let path = format!("{}/store", disk.path);
        let recorder = dir.start_marker_recorder(&format!(
            "-G {} --dir {path} --max-size 2M --no-thinning",
            cgroup.path
        ));
        let mut flood =
            dir.spawn(&format!("workload join {} name flood emit 999999999", cgroup.dir));
        wait_until("four files have expired", || {
            let files = sorted_files(Path::new(&path));
            // A file can expire between the listing and this.
            let sizes = files.iter().filter_map(|file| Some(file.metadata().ok()?.blocks() * 512));
            let used_bytes: u64 = sizes.sum();
            assert!(used_bytes <= 2 << 20, "{used_bytes}");
            assert!(!flood.has_exited());
            files.first().is_some_and(|oldest| file_number(oldest) >= 5)
        });
        dir.run(&format!("nsrecord report -i {path}"));
        Self { recorder, disk, path, cgroup, dir }
    }
}

fn a_store_stays_within_its_size() {
    let store = SmallStore::start_and_fill();
    store.recorder.stop();
    store.dir.run(&format!("nsrecord info --verify -i {}", store.path));
}

fn a_store_outlives_a_full_disk() {
    let SmallStore { recorder, disk, path, cgroup, dir } = SmallStore::start_and_fill();
    sleep(Duration::from_secs(2));

    // The filler goes on writing, so that it also takes the space of files that expire.
    let filler_file = format!("{}/filler", disk.path);
    dir.write(
        "fill",
        format!(
            "while true; do
                 cat /dev/zero >>{filler_file} 2>/dev/null
                 sleep 0.02
             done"
        ),
    );
    let filler = dir.spawn("sh fill");
    sleep(Duration::from_millis(500));
    let full_since = jiff::Timestamp::now();
    dir.run_workload(&format!("join {} name during repeat 30 (emit 2000 sleep 100)", cgroup.dir));
    drop(filler);
    fs::remove_file(filler_file).unwrap();
    sleep(Duration::from_secs(3));
    dir.run_workload(&format!("join {} name after emit 777", cgroup.dir));
    let summary = recorder.stop().stderr;
    assert_contains(&summary, &["No space left", "writing works again"]);

    let report = dir.report(&format!("-i {path} -s comm --since {full_since}"));
    let event = &report["events"][0];
    let rows = event_rows(event, "comm");
    assert_eq!(rows["after"], 777);
    assert_eq!(rows.get("during").unwrap_or(&0) + number(&event["losses"]["disk"]), 60_000);

    let gaps = array(&report["gaps"]);
    assert!(gaps.iter().all(|gap| gap["cause"] == "disk"), "{gaps:?}");
    let gap_seconds = (unix_nanos(&gaps[0]["to"]) - unix_nanos(&gaps[0]["from"])) as f64 / 1e9;
    // A chunk can still fit into the last block of its file, or into the room of an expired one.
    let lost_rounds = number(&event["losses"]["disk"]) / 2000;
    assert!(lost_rounds >= 10, "{event}");
    assert!(gap_seconds > 0.1 * (lost_rounds - 1) as f64, "{lost_rounds} rounds lost: {gaps:?}");
    let (_, after_gaps_of) = summary.split_once("Gaps of ").unwrap();
    let summary_seconds: f64 = after_gaps_of.split(' ').next().unwrap().parse().unwrap();
    assert!((summary_seconds - gap_seconds).abs() < 2.5, "{summary}");
    dir.run(&format!("nsrecord info --verify -i {path}"));
}

fn a_removed_store_is_made_again() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let store = dir.path("store");
    let recorder = dir.start_marker_recorder(&format!("-G {} --dir store", cgroup.path));
    wait_until("the store has a file", || !sorted_files(&store).is_empty());
    fs::remove_dir_all(&store).unwrap();
    dir.run_workload(&format!("join {} emit 5", cgroup.dir));
    wait_until("the store is there again", || store.exists());
    dir.run_workload(&format!("join {} emit 7", cgroup.dir));
    assert_contains(&recorder.stop().stderr, &["was removed"]);

    let event = &dir.info("-i store")["events"][0];
    assert_eq!(event["samples"], 7);
    assert_eq!(event["lost"], 5);
}

fn a_full_disk_ends_a_single_file_readably() {
    for size in ["400k", "600k"] {
        let dir = TestDir::new();
        let disk = SmallDisk::new(&dir, size);
        let file = format!("{}/out.bin", disk.path);
        dir.try_run(&format!(
            "nsrecord -e {MARKER_TRACEPOINT} -o {file} -- workload emit 999999999"
        ))
        .assert_failure(1, &["No space left on device", "can be read"]);
        assert!(dir.rows("comm", &format!("-i {file}"))["workload"] > 10_000);
    }
}

fn a_blocked_output_loses_nothing_silently() {
    // These take more bytes than the queue for the disk holds.
    const HITS: u64 = 1_200_000;
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.write(
        "read-late",
        "mkfifo pipe
         echo made
         exec 3<pipe
         read -r line
         exec cat <&3 >out.bin",
    );
    let mut reader = dir.spawn("sh read-late");
    reader.wait_for_line("made");
    let recorder = dir.start_marker_recorder(&format!("-G {} -m 16M -o pipe", cgroup.path));
    dir.run_workload(&format!("join {} name blocked emit_random {HITS} sleep 1500", cgroup.dir));
    reader.resume();
    sleep(Duration::from_secs(2));
    dir.run_workload(&format!("join {} name after emit 9", cgroup.dir));
    recorder.stop();
    reader.finish();

    let report = dir.report("-s comm");
    let event = &report["events"][0];
    let rows = event_rows(event, "comm");
    assert_eq!(rows["blocked"] + number(&event["lost"]), HITS);
    assert_eq!(rows["after"], 9);
    assert!(number(&event["losses"]["disk"]) > 0);
    assert!(count_by(array(&report["gaps"]), "cause").contains_key("disk"));
}
