//! Rotation, retention, crashes and bad disks.

use crate::support::*;
use nix::sys::signal::Signal;
use nsrecord::testing::synthetic::Rng;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

crate::tests![Kernel;
    a_count_survives_a_hundred_rotations,
    fifty_kills_leave_a_store_that_reads,
    only_its_own_files_expire,
    a_second_agent_is_refused,
    keeps_its_budget_and_outlives_a_full_disk,
    a_removed_store_is_made_again,
    a_full_disk_ends_a_single_file_readably,
    a_blocked_output_loses_nothing_silently,
    metrics_match_the_recording: "promtool",
    the_watchdog_is_fed_only_by_progress,
    check_names_what_is_missing: "setpriv",
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn samples(scene: &Scene, more: &str) -> u64 {
    scene.rows("comm", more).values().sum()
}

fn a_count_survives_a_hundred_rotations() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-G {} -e {RARE} --dir store --rotate 30ms", top.path));
    let half = "repeat 700 ( storm 50 sleep 5 )";
    scene.work(&format!("join {} name steady spawn ( {half} ) {half}", top.folder));
    recorder.stop();
    assert_eq!(
        scene.rows("cgroup,comm,sym", "-i store"),
        counts([(format!("{}|steady|syscall", top.path), 70_000)])
    );
    let info = scene.sh("nsrecord info -i store --verify --format json").json();
    assert_eq!(
        (&info["gaps"], &info["unfinished"]),
        (&serde_json::json!([]), &serde_json::json!([]))
    );
    let (mut alone, mut starts) = (Vec::new(), Vec::new());
    for file in files(&scene.path("store")) {
        let report = scene
            .sh(&format!("nsrecord report --format json -s comm,sym -i {}", file.display()))
            .json();
        alone.extend(rows_of(&report["events"][0], "comm,sym").get("steady|syscall").copied());
        starts.push(report["start"].as_str().unwrap().to_owned());
    }
    assert!(alone.len() > 100 && starts.is_sorted(), "{} of {starts:?}", alone.len());
    assert_eq!(alone.iter().sum::<u64>(), 70_000);
}

fn fifty_kills_leave_a_store_that_reads() {
    let (scene, top, mut rng) = (Scene::new(), Cgroup::new(), Rng(5));
    let _work = scene.work_until_pause(&format!(
        "join {} spawn ( repeat 99999 ( storm 200 sleep 5 ) ) pause",
        top.folder
    ));
    let line = format!("nsrecord -G {} -e {RARE} --dir store --rotate 50ms", top.path);
    let mut before = 0;
    for round in 0..50 {
        let recorder = scene.spawn(&line);
        // Frames are written just after each second, so every fifth kill aims at that moment.
        std::thread::sleep(Duration::from_millis(if round % 5 == 4 {
            1000 + rng.below(200)
        } else {
            rng.below(200)
        }));
        recorder.signal(Signal::SIGKILL);
        assert_eq!(recorder.wait().status, -1);
        if round % 10 == 9 {
            let now = samples(&scene, "-i store");
            assert!(now >= before);
            before = now;
        }
    }
    scene.sh(&format!("{line} --duration 0.3s")).ok();
    let report = scene.sh("nsrecord report -i store -s cgroup,comm --format json").json();
    let rows = rows_of(&report["events"][0], "cgroup,comm");
    assert!(
        before > 0 && rows.len() == 1 && rows[&format!("{}|workload", top.path)] > before,
        "{rows:?}"
    );
    assert_eq!(report["damage"], serde_json::json!([]));
    assert!(tally(report["gaps"].as_array().unwrap(), "cause")["not_recording"] >= 10);
}

fn only_its_own_files_expire() {
    let scene = Scene::new();
    let others = [
        "keep.bin",
        "notes.txt",
        "nsrecord-20200101T000000Z-00000007.bin",
        "nsrecord-20200101T000000Z-00000008.bin",
    ];
    let script = format!(
        "nsrecord -a --dir store --duration 0.1s; cd store; cp nsrecord-* {}; echo text | tee {} >{}; ln -s keep.bin {}
        touch -hd '3 days ago' *; nsrecord -a --dir . --duration 0.1s --max-age 4d; ls | wc -l; nsrecord -a --dir . --duration 0.1s --max-age 2d",
        others[0], others[1], others[2], others[3]
    );
    assert_eq!(scene.sh(&script).ok().out, "6\n");
    let left = files(&scene.path("store"));
    assert_eq!(left[..4], others.map(|name| scene.path("store").join(name)));
    let own: Vec<_> = left[4..]
        .iter()
        .map(|path| {
            (
                path.to_str().unwrap().rsplit('-').next().unwrap(),
                path.metadata().unwrap().mode() & 0o777,
            )
        })
        .collect();
    assert_eq!(own, [("00000002.bin", 0o600), ("00000003.bin", 0o600)]);
}

fn a_second_agent_is_refused() {
    let scene = Scene::new();
    let first = scene.record("-a --dir store");
    scene.sh("nsrecord -a --dir ./store/ --duration 1s").fails(1, &["already recording"]);
    first.stop();
    assert_eq!(files(&scene.path("store")).len(), 1);
    scene.sh("nsrecord -a --dir store -o out.bin").fails(2, &["--dir"]);
    scene.sh("nsrecord -a --max-size 1M").fails(2, &["--dir"]);
    scene.sh("nsrecord -a --dir store --max-size 1K").fails(2, &["at least 128K"]);
}

/// A small tmpfs that goes with the process that is given, and the path to it.
fn small_disk(scene: &Scene, size: &str) -> (Running, String) {
    let mut holder = scene.spawn(&format!(
        "unshare -m sh -ec 'mkdir disk; mount -t tmpfs -o size={size} none disk; exec workload pause'"
    ));
    holder.await_line("paused");
    let path = format!("/proc/{}/cwd/disk", holder.pid());
    (holder, path)
}

fn keeps_its_budget_and_outlives_a_full_disk() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let (_holder, disk) = small_disk(&scene, "4m");
    let (store, input) = (PathBuf::from(format!("{disk}/store")), format!("-i {disk}/store"));
    let recorder =
        scene.record(&format!("-G {} -e {RARE} --dir {disk}/store --max-size 2M", top.path));
    let mut flood =
        scene.spawn(&format!("workload join {} name flood storm 999999999", top.folder));
    wait_until("four files have expired", || {
        let files = files(&store);
        let used: u64 =
            files.iter().filter_map(|file| Some(file.metadata().ok()?.blocks() * 512)).sum();
        assert!(used <= 2 << 20 && !flood.has_ended(), "{used}");
        files
            .first()
            .is_some_and(|oldest| oldest.to_str().unwrap().rsplit('-').next() > Some("00000005"))
    });
    scene.sh(&format!("nsrecord report {input}")).ok();
    drop(flood);
    std::thread::sleep(Duration::from_secs(2));

    // The filler keeps at it, so that it also takes the room of files that expire.
    let filler = scene.spawn(&format!(
        "sh -c 'while :; do cat /dev/zero >>{disk}/filler 2>/dev/null; sleep 0.02; done'"
    ));
    std::thread::sleep(Duration::from_millis(500));
    let since = jiff::Timestamp::now();
    scene.work(&format!("join {} name during repeat 30 ( storm 2000 sleep 100 )", top.folder));
    drop(filler);
    std::fs::remove_file(format!("{disk}/filler")).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    scene.work(&format!("join {} name after storm 777", top.folder));
    let summary = recorder.stop().err;
    assert_has(&summary, &["No space left", "writing works again"]);

    let report =
        scene.sh(&format!("nsrecord report {input} -s comm --since {since} --format json")).json();
    let (rows, lost) = (
        rows_of(&report["events"][0], "comm"),
        report["events"][0]["losses"]["disk"].as_u64().unwrap(),
    );
    assert_eq!((rows["after"], rows.get("during").unwrap_or(&0) + lost), (777, 60_000));
    assert_eq!(
        tally(report["gaps"].as_array().unwrap(), "cause").into_keys().collect::<Vec<_>>(),
        ["disk"]
    );
    let gap = |end: &str| {
        report["gaps"][0][end]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
            .as_millisecond()
    };
    let summed: f64 =
        summary.split("Gaps of ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!((summed - (gap("to") - gap("from")) as f64 / 1e3).abs() < 2.5, "{summary}");
    scene.sh(&format!("nsrecord info --verify {input}")).ok();
}

fn a_removed_store_is_made_again() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-G {} -e {RARE} --dir store", top.path));
    wait_until("there is a file", || !files(&scene.path("store")).is_empty());
    std::fs::remove_dir_all(scene.path("store")).unwrap();
    scene.work(&format!("join {} storm 5", top.folder));
    wait_until("it is there again", || scene.path("store").exists());
    scene.work(&format!("join {} storm 7", top.folder));
    assert_has(&recorder.stop().err, &["was removed"]);
    let event = &scene.sh("nsrecord info -i store --format json").json()["events"][0];
    assert_eq!((&event["samples"], &event["lost"]), (&7.into(), &5.into()));
}

fn a_full_disk_ends_a_single_file_readably() {
    let scene = Scene::new();
    let (_holder, disk) = small_disk(&scene, "400k");
    scene
        .sh(&format!("nsrecord -e {RARE} -o {disk}/out.bin -- workload storm 999999999"))
        .fails(1, &["No space left", "can be read"]);
    assert!(samples(&scene, &format!("-i {disk}/out.bin")) > 10_000);
}

fn a_blocked_output_loses_nothing_silently() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let mut reader = scene
        .spawn("sh -c 'mkfifo pipe; echo made; exec 3<pipe; read -r line; exec cat <&3 >out.bin'");
    reader.await_line("made");
    let recorder = scene.record(&format!("-G {} -e {RARE} -m 16M -o pipe", top.path));
    // These are more than the queue for the disk holds.
    scene.work(&format!("join {} name blocked noise 1200000 sleep 1500", top.folder));
    reader.resume();
    std::thread::sleep(Duration::from_secs(2));
    scene.work(&format!("join {} name after storm 9", top.folder));
    recorder.stop();
    reader.wait().ok();
    let report = scene.sh("nsrecord report -s comm --format json").json();
    let (event, rows) = (&report["events"][0], rows_of(&report["events"][0], "comm"));
    assert_eq!((rows["blocked"] + event["lost"].as_u64().unwrap(), rows["after"]), (1_200_000, 9));
    assert!(
        event["losses"]["disk"].as_u64() > Some(0)
            && tally(report["gaps"].as_array().unwrap(), "cause").contains_key("disk")
    );
}

fn metrics_match_the_recording() {
    let scene = Scene::new();
    scene
        .sh(&format!(
            "nsrecord -e {RARE} --dir store --metrics-file n.prom -- workload storm 123; promtool check metrics <n.prom"
        ))
        .ok();
    let size = files(&scene.path("store"))[0].metadata().unwrap().len();
    let lines = [
        "\nnsrecord_samples_total 123\n",
        "\nnsrecord_lost_samples_total{cause=\"disk\"} 0\n",
        "\nnsrecord_queue_bytes{queue=\"writer\"} ",
        "\nnsrecord_symbols_resolved_ratio ",
        &format!("\nnsrecord_written_bytes_total {size}\n"),
        &format!("\nnsrecord_store_bytes {}", size.next_multiple_of(4096)),
    ];
    assert_has(&scene.sh("cat n.prom").out, &lines);
    scene.write("out.bin", "earlier");
    scene
        .sh("nsrecord -a --metrics-file nowhere/n.prom")
        .fails(1, &["nowhere/n.prom", "ReadWritePaths"]);
    assert_eq!(scene.sh("cat out.bin; stat -c %a n.prom").out, "earlier644\n");
}

fn the_watchdog_is_fed_only_by_progress() {
    let scene = Scene::new();
    let socket = std::os::unix::net::UnixDatagram::bind(scene.path("notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let next = || {
        let mut bytes = [0; 512];
        let size = socket.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..size]).into_owned()
    };
    let recorder = scene.spawn(
        "sh -c 'NOTIFY_SOCKET=$PWD/notify WATCHDOG_USEC=1000000 WATCHDOG_PID=$$ exec nsrecord -a'",
    );
    assert_has(&next(), &["READY=1"]);
    while !next().contains("WATCHDOG=1") || scene.rows("comm", "").is_empty() {}

    // A debugger's stop holds one thread, as a hang would.
    let tasks = files(Path::new(&format!("/proc/{}/task", recorder.pid())));
    let reader = tasks
        .iter()
        .find(|task| std::fs::read_to_string(task.join("comm")).unwrap().starts_with("nsr-reader"))
        .unwrap();
    let holder =
        scene.work_until_pause(&format!("freeze {} pause", reader.file_name().unwrap().display()));
    let messages: Vec<String> = (0..16).map(|_| next()).collect();
    assert!(
        messages[8..].iter().all(|message| message.starts_with("STATUS=Recording") && !message.contains("WATCHDOG")),
        "{messages:?}"
    );
    drop(holder);
    while !next().contains("WATCHDOG=1") {}
    recorder.stop();
}

fn check_names_what_is_missing() {
    let scene = Scene::new();
    let status = |capabilities: &str, name: &str| {
        let checks = scene
            .sh(&format!("setpriv --bounding-set {capabilities} nsrecord check --format json"))
            .json();
        label(
            checks["checks"]
                .as_array()
                .unwrap()
                .iter()
                .find(|check| check["check"] == name)
                .unwrap(),
            "status,remedy",
        )
    };
    for name in ["recording", "processes", "binaries", "tracepoints", "priority"] {
        assert_eq!(status("-net_raw", name), "ok|-", "{name}");
    }
    assert_has(&status("-sys_nice", "priority"), &["limited", "CAP_SYS_NICE"]);
    let refused = scene.sh("setpriv --bounding-set -all nsrecord check");
    assert_eq!(refused.status, 1);
    assert_has(&refused.out, &["failed   recording", "CAP_PERFMON"]);
}
