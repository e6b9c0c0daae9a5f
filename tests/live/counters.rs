//! Counters and OOM kills, against the kernel's own files.
//!
//! `tests/lab/counters-trial` makes the cgroups, and keeps a copy of their files.

use crate::common::*;
use crate::live::*;
use serde_json::Value;

live_tests! {
    counters_equal_the_kernels_files: [Root],
    counters_on_linux_6_1_with_cgroup_v1: [Root, Downloads],
    counters_on_linux_6_12_with_cgroup_v2: [Root, Downloads],
    a_host_without_controllers_has_unknown_counters: [Root, Downloads],
    an_exit_status_is_taken_from_dockers_file: [Root],
}

/// The last contents of one cgroup's files.
struct KernelFiles<'a> {
    dir: &'a TestDir,
    cgroup: &'a str,
}

impl KernelFiles<'_> {
    /// Returns the sum of the numbers that follow `prefix` in `file`, if there are any.
    fn value(&self, file: &str, prefix: &str) -> Option<f64> {
        let path = self.dir.path(&format!("truth/{}/{file}", self.cgroup));
        let text = std::fs::read_to_string(path).ok()?;
        let number_in = |line: &str| -> Option<f64> {
            let line = format!(" {line}");
            line.split_once(&format!(" {prefix}"))?.1.split(' ').next()?.parse().ok()
        };
        text.lines().filter_map(number_in).reduce(|sum, value| sum + value)
    }

    fn seconds(&self, file: &str, in_us: &str, otherwise: (&str, &str)) -> f64 {
        let from_ns = || Some(self.value(otherwise.0, otherwise.1)? / 1e9);
        self.value(file, in_us).map(|us| us / 1e6).or_else(from_ns).unwrap()
    }

    fn cpu_seconds(&self) -> f64 {
        self.seconds("cpu.stat", "usage_usec ", ("cpuacct.usage", ""))
    }

    /// Returns the seconds in which some task was stalled, which is the file's first line.
    fn pressure_seconds(&self, file: &str) -> Option<f64> {
        let path = self.dir.path(&format!("truth/{}/{file}", self.cgroup));
        let text = std::fs::read_to_string(path).ok()?;
        Some(text.lines().next()?.rsplit_once('=')?.1.parse::<f64>().ok()? / 1e6)
    }
}

#[track_caller]
fn assert_equal(row: &Value, field: &str, expected: Option<f64>, unit: f64) {
    let is_equal = match (row[field].as_f64(), expected) {
        (Some(found), Some(expected)) => (found - expected).abs() <= unit,
        (found, expected) => found == expected,
    };
    assert!(is_equal, "{field} should be {expected:?}: {row}");
}

fn check_counters(dir: &TestDir, parent: &str) {
    const MS: f64 = 0.001;
    const MEMORY_UNIT: f64 = 65536.0;
    let stats = dir.run("nsrecord stats -s cgroup --format json").json();
    let row = |name: &str| {
        let rows = array(&stats["rows"]);
        let found = rows.iter().find(|row| row["cgroup"] == format!("{parent}/{name}"));
        found.unwrap_or_else(|| panic!("no row for {name}: {stats}"))
    };
    for cgroup in ["pod/app", "brief", "journal", "cache"] {
        let (files, row) = (KernelFiles { dir, cgroup }, row(cgroup));
        assert_equal(row, "cpu_seconds", Some(files.cpu_seconds()), MS);
        assert_equal(row, "cpu_pressure_seconds", files.pressure_seconds("cpu.pressure"), MS);
        assert_equal(row, "io_pressure_seconds", files.pressure_seconds("io.pressure"), MS);
        let peak = files.value("memory.peak", "").or(files.value("memory.max_usage_in_bytes", ""));
        assert_equal(row, "memory_peak_bytes", peak, MEMORY_UNIT);
        assert_equal(row, "major_faults", files.value("memory.stat", "pgmajfault "), 0.0);
        assert_equal(row, "oom_kills", Some(f64::from(cgroup == "cache")), 0.0);
    }

    let (pod, app) = (KernelFiles { dir, cgroup: "pod" }, row("pod/app"));
    let throttled = pod.seconds("cpu.stat", "throttled_usec ", ("cpu.stat", "throttled_time "));
    assert!(throttled > 1.0, "{throttled}");
    assert_equal(app, "cpu_limit_cores", Some(0.2), 0.0);
    // The pod's timer runs on for a moment after its last task has gone.
    assert_equal(app, "throttled_seconds", Some(throttled), 0.1);
    assert_equal(app, "throttled_periods", pod.value("cpu.stat", "nr_throttled "), 1.0);

    let journal = KernelFiles { dir, cgroup: "journal" };
    let in_v1 = || journal.value("blkio.throttle.io_service_bytes_recursive", "Write ");
    if let Some(bytes) = journal.value("io.stat", "wbytes=").or_else(in_v1) {
        assert_equal(row("journal"), "io_write_bytes", Some(bytes), MEMORY_UNIT);
    }

    assert_equal(row("cache"), "memory_limit_bytes", Some(f64::from(32 << 20)), 0.0);
    let mut kills = dir.dump("");
    kills.retain(|record| record["type"] == "oom_kill");
    assert_eq!(kills.len(), 1, "{kills:?}");
    assert_eq!(row_label(&kills[0], "cgroup,comm"), format!("{parent}/cache|waits"));
    assert_contains(&kills[0].to_string(), &["fill_cache", "out_of_memory"]);
    let report = dir.run("nsrecord report");
    assert_contains(&(report.stdout + &report.stderr), &["throttled", "OOM"]);
}

fn counters_equal_the_kernels_files() {
    let (dir, cgroup) = (TestDir::new(), Cgroup::new());
    dir.compile_waits();
    let recorder = dir.start_recorder(&format!("-G {} --call-graph dwarf", cgroup.path));
    dir.run(&format!("sh $PROJECT/tests/lab/counters-trial {} ./waits", cgroup.path));
    recorder.stop();
    check_counters(&dir, &cgroup.path);
}

fn check_in_vm(options: &str) {
    let dir = TestDir::new();
    dir.compile_waits();
    dir.run_in_vm(
        &format!("{options} -f ./waits -f $PROJECT/tests/lab/counters-trial"),
        r#"if [ $CGROUP = v1 ]; then
               for name in memory blkio; do
                   mkdir /sys/fs/cgroup/$name
                   mount -t cgroup -o $name none /sys/fs/cgroup/$name
               done
           fi
           nsrecord -a --call-graph dwarf -- sh /lab/counters-trial /shop /lab/waits"#,
    );
    check_counters(&dir, "/shop");
}

fn counters_on_linux_6_1_with_cgroup_v1() {
    check_in_vm("-g v1");
}

fn counters_on_linux_6_12_with_cgroup_v2() {
    check_in_vm("-k 6.12");
}

fn a_host_without_controllers_has_unknown_counters() {
    let dir = TestDir::new();
    dir.run_in_vm(
        "-g v2-bare -A psi=0",
        "mkdir /sys/fs/cgroup/job
         nsrecord -a -- workload join /sys/fs/cgroup/job burn 1500
         nsrecord check >check.txt || true",
    );
    let stats = dir.run("nsrecord stats --cgroup /job --format json").json();
    let row = &stats["rows"][0];
    assert!(row["cpu_seconds"].as_f64().unwrap() > 1.0, "{row}");
    for field in ["memory_bytes", "oom_kills", "cpu_pressure_seconds", "io_read_bytes", "pids"] {
        assert_eq!(row.get(field), Some(&Value::Null), "{field}: {row}");
    }
    assert_contains(&dir.read_text("check.txt"), &["psi=1", "subtree_control"]);
}

fn an_exit_status_is_taken_from_dockers_file() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let id = container_id(13);
    write_docker_config(&dir, &id, "job");
    let config_path = format!("host/var/lib/docker/containers/{id}/config.v2.json");
    let mut config: Value = serde_json::from_slice(&dir.read(&config_path)).unwrap();

    let recorder = dir.start_recorder(&format!("-G {} --host-root host", cgroup.path));
    let container = cgroup.child(&format!("docker/{id}"));
    dir.run_workload(&format!("join {container} burn 1500"));
    config["State"] = serde_json::json!({"Running": false, "ExitCode": 3});
    dir.write(&config_path, config.to_string());
    std::fs::remove_dir(container).unwrap();
    dir.run("sleep 3");
    recorder.stop();
    assert_eq!(dir.containers("job")[0]["exit_status"], 3);
}
