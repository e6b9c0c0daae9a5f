//! A recorder that is killed, or whose disk fails, at each step of thinning loses and doubles nothing.

use crate::common::*;
use crate::live::*;
use nsrecord::testing::busy_host::{BusyHost, BusyStore, Incidents};

live_tests! {
    a_kill_or_a_full_disk_at_any_step_changes_no_count: [Root, Program("strace")],
}

/// Each system call by which a thinned file takes the place of its sources, with its occurrence.
const STEPS: [(&str, u32); 8] = [
    ("openat", 1),
    ("write", 1),
    ("utimensat", 1),
    ("fsync", 1),
    ("/^rename", 1),
    // That of the directory.
    ("fsync", 2),
    // Those of the first two sources.
    ("/^unlink", 1),
    ("/^unlink", 2),
];

/// Records into a copy of the store `full`, with `fault` at one step, and then once more without.
fn try_step(dir: &TestDir, cgroup: &Cgroup, (call, occurrence): (&str, u32), fault: &str) {
    let name = format!("store-{}-{occurrence}-{}", call.trim_start_matches("/^"), &fault[..5]);
    let store = dir.path(&name).display().to_string();
    dir.run(&format!("cp -r full {store}"));
    let mut paths = format!("-P {store}/nsrecord-thinning.tmp");
    if call == "fsync" {
        paths += &format!(" -P {store}");
    } else if call == "/^unlink" {
        paths = format!("$(printf ' -P %s' {store}/*.bin)");
    }
    let record = format!("nsrecord -G {} --stats off --dir {store} --max-size 2M", cgroup.path);
    let inject = format!("-e 'inject={call}:{fault}:when={occurrence}'");
    let mut faulty = dir.spawn(&format!("strace -f -o {name}.log {paths} {inject} {record}"));
    let log = || std::fs::read_to_string(dir.path(&format!("{name}.log"))).unwrap_or_default();
    wait_until(&name, || log().contains("SIGKILL") || log().contains("INJECTED"));
    if !faulty.has_exited() {
        dir.try_run(&format!("pkill -KILL -P {}", faulty.pid()));
    }
    wait_until("it has gone", || faulty.has_exited());

    let expected = dir.rows("workload", "full");
    let found = || dir.rows("workload", &format!("{store} --host big"));
    assert_eq!(found(), expected, "{name}");
    let recorder = dir.start_recorder(record.trim_start_matches("nsrecord "));
    let files = || dir.run(&format!("ls {store}")).stdout;
    wait_until("the first files are thinned", || !files().contains("-00000002.bin"));
    recorder.stop();
    assert_eq!(found(), expected, "{name}");
    assert!(!files().contains(".tmp") && files().contains("-00000001-"), "{}", files());
    dir.run(&format!("nsrecord info --verify {store} --host big"));
}

fn a_kill_or_a_full_disk_at_any_step_changes_no_count() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let host = BusyHost::new(2, 6, 1_793_491_200, Incidents { slow_hour: 0, spike: 70 });
    let mut store = BusyStore::open(&dir.path("full"), host, 1 << 30, false);
    // It must be nearly full, and yet have room for a thinned file.
    let kib = || dir.run("du -sk full | cut -f1").stdout.trim().parse::<u64>().unwrap();
    for minute in (1..).take_while(|_| kib() < 1810) {
        store.record_until(60 * minute, 2, 10);
    }
    store.finish();
    for fault in ["signal=KILL", "error=ENOSPC"] {
        std::thread::scope(|scope| {
            for step in STEPS {
                let (dir, cgroup) = (&dir, &cgroup);
                scope.spawn(move || try_step(dir, cgroup, step, fault));
            }
        });
    }
}
