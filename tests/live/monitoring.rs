//! What the recorder tells those who operate it: metrics, systemd's watchdog and `check`.

use crate::common::*;
use crate::live::*;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

live_tests! {
    metrics_match_the_recording: [Root, Program("promtool")],
    an_unwritable_metrics_file_is_refused: [Root],
    the_watchdog_is_fed_only_by_progress: [Root],
    check_names_what_is_missing: [Root, Program("setpriv")],
}

fn metrics_match_the_recording() {
    let dir = TestDir::new();
    dir.record_markers("--dir store --metrics-file n.prom -- workload emit 123");
    dir.run("promtool check metrics <n.prom");

    let file_bytes: u64 = dir.run("stat -c %s store/*").stdout.trim().parse().unwrap();
    assert_contains(
        &dir.read_text("n.prom"),
        &[
            "\nnsrecord_samples_total 123\n",
            "\nnsrecord_lost_samples_total{cause=\"disk\"} 0\n",
            "\nnsrecord_queue_bytes{queue=\"writer\"} ",
            "\nnsrecord_symbols_resolved_ratio ",
            &format!("\nnsrecord_written_bytes_total {file_bytes}\n"),
            &format!("\nnsrecord_store_bytes {}", file_bytes.next_multiple_of(4096)),
        ],
    );
    assert_eq!(dir.run("stat -c %a n.prom").stdout, "644\n");
}

fn an_unwritable_metrics_file_is_refused() {
    let dir = TestDir::new();
    dir.write("out.bin", "earlier");
    dir.try_run("nsrecord -a --metrics-file nowhere/n.prom")
        .assert_failure(1, &["nowhere/n.prom", "ReadWritePaths"]);
    assert_eq!(dir.read_text("out.bin"), "earlier");
}

/// The socket on which systemd would receive the recorder's notifications.
struct NotifySocket(UnixDatagram);

impl NotifySocket {
    /// Creates it at `notify` in `dir`.
    fn bind(dir: &TestDir) -> Self {
        let socket = UnixDatagram::bind(dir.path("notify")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        Self(socket)
    }

    fn receive(&self) -> String {
        let mut bytes = [0; 512];
        let size = self.0.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..size]).into_owned()
    }

    #[track_caller]
    fn wait_for_watchdog(&self) {
        wait_until("the watchdog is fed", || self.receive().contains("WATCHDOG=1"));
    }
}

fn the_watchdog_is_fed_only_by_progress() {
    let dir = TestDir::new();
    let socket = NotifySocket::bind(&dir);
    dir.write(
        "service",
        "export NOTIFY_SOCKET=$PWD/notify WATCHDOG_USEC=1000000 WATCHDOG_PID=$$
         exec nsrecord -a",
    );
    let recorder = dir.spawn("sh service");
    assert_contains(&socket.receive(), &["READY=1"]);
    wait_until("samples are written", || {
        socket.wait_for_watchdog();
        !dir.rows("comm", "").is_empty()
    });

    // A debugger's stop holds one thread, as a hang would. Four messages come each second, and the
    // first eight may still tell of earlier progress.
    let reader = recorder.find_thread("nsr-reader").unwrap();
    let debugger = dir.start_workload(&format!("freeze {reader} pause"));
    let messages: Vec<String> = (0..16).map(|_| socket.receive()).collect();
    for message in &messages[8..] {
        assert!(message.starts_with("STATUS=Recording"), "{messages:?}");
        assert!(!message.contains("WATCHDOG"), "{messages:?}");
    }

    drop(debugger);
    socket.wait_for_watchdog();
    recorder.stop();
}

fn check_names_what_is_missing() {
    let dir = TestDir::new();
    let check_without = |capability: &str, name: &str| {
        let command = format!("setpriv --bounding-set -{capability} nsrecord check --format json");
        let document = dir.run(&command).json();
        let check = array(&document["checks"]).iter().find(|check| check["check"] == name);
        row_label(check.unwrap(), "status,remedy")
    };
    for name in ["recording", "processes", "binaries", "tracepoints", "priority"] {
        assert_eq!(check_without("net_raw", name), "ok|-", "{name}");
    }
    assert_contains(&check_without("sys_nice", "priority"), &["limited", "CAP_SYS_NICE"]);

    let without_any = dir.try_run("setpriv --bounding-set -all nsrecord check");
    assert_eq!(without_any.status, 1);
    assert_contains(&without_any.stdout, &["failed   recording", "CAP_PERFMON"]);
}
