//! Runs `tests/workloads/waits.c`, and compares a recording of it with its own account.

use super::Cgroup;
use crate::common::*;
use std::collections::BTreeMap;

impl TestDir {
    /// Builds `./waits`, statically and without frame pointers.
    pub fn compile_waits(&self) {
        self.run("cc -O2 -static -pthread -o waits $PROJECT/tests/workloads/waits.c");
    }

    /// Returns the seconds of each row of `report --waits -s keys args`.
    #[track_caller]
    pub fn wait_seconds(&self, keys: &str, args: &str) -> BTreeMap<String, f64> {
        let report = self.report(&format!("--waits -s {keys} {args}"));
        let rows = report["events"][0]["rows"].as_array().into_iter().flatten();
        rows.map(|row| (row_label(row, keys), row["seconds"].as_f64().unwrap())).collect()
    }
}

/// One way of waiting.
#[derive(Clone, Copy)]
pub struct Trial {
    pub name: &'static str,
    /// The workload's phase, and its number.
    phase: (&'static str, u32),
    /// The states in which the workload is blocked.
    states: &'static [&'static str],
    /// The function in which it is blocked, where that is one.
    function: Option<&'static str>,
    cpu: Cpu,
}

/// How the workload gets its CPU.
#[derive(Clone, Copy, PartialEq)]
enum Cpu {
    Alone,
    BesideTwoSpinners,
    UnderATenthQuota,
}

/// Returns the trials for all kinds of wait.
pub fn trials() -> Vec<Trial> {
    let blocked =
        |name, phase, states, function| Trial { name, phase, states, function, cpu: Cpu::Alone };
    let spinning = |name, cpu| Trial { cpu, ..blocked(name, ("spin", 0), &[], None) };
    vec![
        blocked("100 µs sleeps", ("nap", 100), &["sleep"], None),
        blocked("2 ms sleeps", ("nap", 2000), &["sleep"], None),
        blocked("300 ms sleeps", ("nap", 300_000), &["sleep"], None),
        blocked("2 s stalls", ("nap", 2_000_000), &["sleep"], None),
        blocked("Futex lock", ("contend", 6), &["lock", "sleep"], None),
        blocked("Socket", ("receive", 1000), &["io"], Some("await_reply")),
        blocked("fsync", ("fsync", 64), &["disk"], Some("commit")),
        spinning("Run queue", Cpu::BesideTwoSpinners),
        spinning("10% quota", Cpu::UnderATenthQuota),
    ]
}

/// A part of the thread's time, from 0 to 1.
#[derive(Debug)]
pub struct Share {
    pub name: String,
    pub truth: f64,
    pub estimate: f64,
}

/// What a trial has found.
pub struct Shares {
    pub by_state: Vec<Share>,
    pub by_function: Vec<Share>,
}

impl Trial {
    /// Records the workload for `seconds`, beside about `idle_threads` in ten other cgroups.
    pub fn run(self, dir: &TestDir, seconds: u32, idle_threads: u32) -> Shares {
        let cgroup = Cgroup::new();
        let start = |name: &str, command: &str| {
            dir.spawn(&format!("workload join {} run {command}", cgroup.child(name)))
        };
        let mut others = Vec::new();
        for pool in (0..10).filter(|_| idle_threads > 0) {
            let command = format!("./waits idle 1000 {}", idle_threads / 10);
            others.push(start(&format!("pool{pool}"), &command));
        }
        let mut wrapper = String::new();
        match self.cpu {
            Cpu::Alone => {}
            Cpu::BesideTwoSpinners => {
                wrapper = "taskset -c 0".to_owned();
                let command = "taskset -c 0 ./waits spin 1000 0";
                others.extend([start("spinner", command), start("spinner", command)]);
            }
            Cpu::UnderATenthQuota => wrapper = limit_cpu(&cgroup, "subject", 10_000),
        }
        let subject = cgroup.child("subject");
        let flags = "-F 49 --call-graph dwarf --waits";
        let recorder = dir.start_recorder(&format!("-G {} {flags}", cgroup.path));
        let (phase, number) = self.phase;
        let command = format!("{wrapper} ./waits {phase} {seconds} {number}");
        let account = dir.run(&format!("workload join {subject} run {command}")).json();
        recorder.stop();
        drop(others);
        self.compare(dir, &account)
    }

    fn compare(self, dir: &TestDir, account: &serde_json::Value) -> Shares {
        let share_of =
            |field: &str| account[field].as_f64().unwrap() / account["seconds"].as_f64().unwrap();
        let waits = dir.wait_seconds("tid,state,sym", "");
        let estimate = |wants: &dyn Fn(&str, &str) -> bool| {
            let mut seconds = 0.0;
            for (label, row_seconds) in &waits {
                let [tid, state, function] = label.splitn(3, '|').collect::<Vec<_>>()[..] else {
                    panic!("{label}");
                };
                if account["tid"] == tid.parse::<u64>().unwrap() && wants(state, function) {
                    seconds += row_seconds;
                }
            }
            seconds / account["seconds"].as_f64().unwrap()
        };
        let share = |name: &str, truth, estimate| Share { name: name.to_owned(), truth, estimate };

        // The kernel's own figure for a runnable thread includes the time that it is throttled.
        let queued: &[&str] = match self.cpu {
            Cpu::UnderATenthQuota => &["throttled"],
            _ => &["runnable"],
        };
        let blocked = 1.0 - share_of("cpu") - share_of("runnable");
        let mut by_state = Vec::new();
        for (states, truth) in [(queued, share_of("runnable")), (self.states, blocked)] {
            if !states.is_empty() {
                let estimate = estimate(&|state, _| states.contains(&state));
                by_state.push(share(&states.join(" + "), truth, estimate));
            }
        }
        let mut by_function = Vec::new();
        if let Some(name) = self.function {
            let wants =
                |state: &str, function: &str| self.states.contains(&state) && function == name;
            by_function.push(share(name, blocked, estimate(&wants)));
        }
        // The workload's own figures for these include the wait for a CPU after each sleep.
        for name in ["nap_often", "nap_rarely"].into_iter().filter(|_| self.phase.0 == "nap") {
            by_function.push(share(
                name,
                share_of(name),
                estimate(&|_, function| function == name),
            ));
        }
        Shares { by_state, by_function }
    }
}

/// Gives the child `name` a quota for each 100 ms. Returns a command that runs another under it.
fn limit_cpu(cgroup: &Cgroup, name: &str, quota_us: u32) -> String {
    if std::path::Path::new("/sys/fs/cgroup/cpu").exists() {
        let dir = format!("/sys/fs/cgroup/cpu{}/{name}", cgroup.path);
        std::fs::create_dir_all(&dir).unwrap();
        std::fs::write(format!("{dir}/cpu.cfs_quota_us"), quota_us.to_string()).unwrap();
        return format!("workload join {dir} run");
    }
    let dir = cgroup.child(name);
    std::fs::write(format!("{}/cgroup.subtree_control", cgroup.dir), "+cpu").unwrap();
    std::fs::write(format!("{dir}/cpu.max"), quota_us.to_string()).unwrap();
    String::new()
}
