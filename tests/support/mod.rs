//! What the end-to-end tests and the benchmarks share. Whatever is made here is removed when it is dropped.

#![allow(dead_code)]

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub const NSRECORD: &str = env!("CARGO_BIN_EXE_nsrecord");
pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
/// What the workload's `fire` hits, and nothing else on a host does.
pub const RARE: &str = "syscalls:sys_enter_sched_rr_get_interval";

pub struct Outcome {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code().unwrap_or(-1),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 0, "{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn fails(self, status: i32, words: &[&str]) {
        assert_eq!(self.status, status, "{}", self.err);
        assert_has(&self.err, words);
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().out).unwrap()
    }

    #[track_caller]
    pub fn json_lines(self) -> Vec<Value> {
        self.ok()
            .out
            .lines()
            .filter(|line| line.starts_with('{'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

#[track_caller]
pub fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("nsrecord-test-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

/// The workload, linked statically so that it runs in any root.
pub fn workload() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        let (folder, draft) = (Path::new(env!("CARGO_TARGET_TMPDIR")), unique_name());
        fs::create_dir_all(folder).unwrap();
        let flags = [
            "-O1",
            "-static",
            "-pthread",
            "-fno-omit-frame-pointer",
            "-o",
            &draft,
            &format!("{PROJECT}/tests/workloads/workload.c"),
        ];
        Outcome::from(Command::new("cc").args(flags).current_dir(folder).output().unwrap()).ok();
        fs::rename(folder.join(draft), folder.join("workload")).unwrap();
        folder.join("workload").display().to_string()
    })
}

/// A folder in which shell commands run, with `nsrecord` on the PATH and the project at `$PROJECT`.
pub struct Scene(tempfile::TempDir);

impl Scene {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("nsrecord-test-").tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn command(&self, script: &str) -> Command {
        let folders =
            [Path::new(NSRECORD).parent().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR"))]
                .map(Path::display);
        let mut command = Command::new("bash");
        command
            .args(["-eo", "pipefail", "-c", script])
            .current_dir(self.0.path())
            .stdin(Stdio::null());
        command
            .env(
                "PATH",
                format!(
                    "{}:{}:{}:/usr/sbin:/sbin",
                    folders[0],
                    folders[1],
                    std::env::var("PATH").unwrap()
                ),
            )
            .env("PROJECT", PROJECT)
            .env("TZ", "UTC");
        command
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.command(script).output().unwrap().into()
    }

    pub fn spawn(&self, program: &str) -> Running {
        let mut child = self
            .command(&format!("exec {program}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        Running { out: BufReader::new(child.stdout.take().unwrap()), child: Some(child) }
    }

    /// Builds the workload at `name`, with `burner` as the name of the function in which it burns.
    pub fn compile(&self, name: &str, burner: &str, flags: &str) {
        let source = "$PROJECT/tests/workloads/workload.c";
        self.sh(&format!("mkdir -p $(dirname {name}); cc -O1 -pthread -DBURNER={burner} {flags} -o {name} {source}"))
            .ok();
    }

    /// The stacks of a recording from the outermost frame on, with their samples.
    pub fn stacks(&self, more: &str) -> BTreeMap<Vec<String>, u64> {
        let folded = self.sh(&format!("nsrecord export --format folded -o - {more}")).ok().out;
        let parse = |line: &str| {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            (stack.split(';').map(String::from).collect(), count.parse().unwrap())
        };
        folded.lines().map(parse).collect()
    }

    fn workload_line(steps: &str) -> String {
        format!(
            "{} {}",
            workload(),
            steps.replace('(', " '(' ").replace(')', " ')' ").replace('\n', " ")
        )
    }

    /// Runs the workload to its end, and gives what each `fire` printed.
    pub fn work(&self, steps: &str) -> Vec<Value> {
        self.sh(&Self::workload_line(steps)).json_lines()
    }

    /// Runs the workload up to its first `pause`.
    pub fn work_until_pause(&self, steps: &str) -> Running {
        let mut running = self.spawn(&Self::workload_line(steps));
        running.await_line("paused");
        running
    }

    /// Starts to record into `out.bin`, and returns once sampling has begun.
    pub fn record(&self, arguments: &str) -> Running {
        let _ = fs::remove_file(self.path("out.bin"));
        self.start_recorder(&format!("nsrecord {arguments}"))
    }

    /// The recorder's last thread starts when sampling has begun.
    pub fn start_recorder(&self, program: &str) -> Running {
        let mut running = self.spawn(program);
        wait_until("the recorder has started", || {
            running.has_ended() || running.threads().contains(&"nsr-supervisor".into())
        });
        assert!(!running.has_ended(), "{}", running.wait().err);
        running
    }

    /// The rows of the first event in `nsrecord report`, as values joined by `|` with their samples.
    #[track_caller]
    pub fn rows(&self, keys: &str, more: &str) -> BTreeMap<String, u64> {
        rows_of(
            &self.sh(&format!("nsrecord report --format json -s {keys} {more}")).json()["events"]
                [0],
            keys,
        )
    }
}

pub fn label(row: &Value, keys: &str) -> String {
    keys.split(',').map(|key| row[key].as_str().unwrap_or("-")).collect::<Vec<_>>().join("|")
}

pub fn tally<'a>(rows: impl IntoIterator<Item = &'a Value>, keys: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(label(row, keys)).or_default() += row["samples"].as_u64().unwrap_or(1);
    }
    counts
}

pub fn rows_of(event: &Value, keys: &str) -> BTreeMap<String, u64> {
    tally(event["rows"].as_array().into_iter().flatten(), keys)
}

/// The share of the samples whose row or stack passes `test`.
pub fn share<'a, K: 'a>(
    rows: impl IntoIterator<Item = (&'a K, &'a u64)>,
    test: impl Fn(&K) -> bool,
) -> f64 {
    let (passed, all) = rows.into_iter().fold((0, 0), |(passed, all), (key, count)| {
        (passed + count * u64::from(test(key)), all + count)
    });
    passed as f64 / all as f64
}

pub fn counts<S: ToString>(rows: impl IntoIterator<Item = (S, u64)>) -> BTreeMap<String, u64> {
    rows.into_iter().map(|(name, count)| (name.to_string(), count)).collect()
}

/// A process in a group of its own, all of which is killed when this is dropped.
pub struct Running {
    child: Option<Child>,
    out: BufReader<ChildStdout>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.as_mut().unwrap().try_wait().unwrap().is_some()
    }

    pub fn threads(&self) -> Vec<String> {
        let tasks =
            fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten().flatten();
        tasks
            .filter_map(|task| {
                Some(fs::read_to_string(task.path().join("comm")).ok()?.trim().to_owned())
            })
            .collect()
    }

    /// A line of `/proc/PID/status`, such as `VmHWM` in KiB.
    pub fn status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok())
            .unwrap()
    }

    pub fn open_files(&self) -> Vec<String> {
        let files = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        files
            .filter_map(|file| Some(fs::read_link(file.path()).ok()?.display().to_string()))
            .collect()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn await_line(&mut self, start: &str) -> String {
        let line = (&mut self.out).lines().map(Result::unwrap).find(|line| line.starts_with(start));
        let complaint =
            |child: &mut Child| std::io::read_to_string(child.stderr.take().unwrap()).unwrap();
        line.unwrap_or_else(|| {
            panic!(
                "it ended without printing {start:?}: {}",
                complaint(self.child.as_mut().unwrap())
            )
        })
    }

    /// Ends a `pause`.
    pub fn resume(&mut self) {
        writeln!(self.child.as_mut().unwrap().stdin.as_mut().unwrap()).unwrap();
    }

    /// Closes its input, and waits for its end.
    pub fn wait(mut self) -> Outcome {
        let outcome = Outcome::from(self.child.take().unwrap().wait_with_output().unwrap());
        Outcome { out: std::io::read_to_string(&mut self.out).unwrap(), ..outcome }
    }

    /// Ctrl-C.
    #[track_caller]
    pub fn stop(self) -> Outcome {
        self.signal(Signal::SIGINT);
        self.signal(Signal::SIGCONT);
        self.wait().ok()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = kill(Pid::from_raw(-(child.id() as i32)), Signal::SIGKILL);
            let _ = child.wait();
        }
    }
}

/// The mount of the hierarchy that owns `perf_event`.
pub fn hierarchy() -> Option<PathBuf> {
    let mounts = fs::read_to_string("/proc/mounts").ok()?;
    let find = |wanted: fn(&[&str]) -> bool| {
        mounts
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>())
            .find(|fields| wanted(fields))
            .map(|fields| fields[1].into())
    };
    find(|fields| fields[2] == "cgroup" && fields[3].contains("perf_event"))
        .or_else(|| find(|fields| fields[2] == "cgroup2"))
}

/// A cgroup of the test's own, removed with its descendants and their processes.
pub struct Cgroup {
    /// From the hierarchy's root.
    pub path: String,
    pub folder: String,
}

impl Cgroup {
    pub fn new() -> Self {
        let path = format!("/{}", unique_name());
        let folder = format!("{}{path}", hierarchy().unwrap().display());
        fs::create_dir(&folder).unwrap();
        Self { path, folder }
    }

    /// Makes a descendant, and gives its folder.
    pub fn child(&self, name: &str) -> String {
        let folder = format!("{}/{name}", self.folder);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// The rows that start with its path, with that cut off.
    pub fn own(&self, rows: BTreeMap<String, u64>) -> BTreeMap<String, u64> {
        rows.into_iter()
            .filter_map(|(label, count)| {
                Some((
                    label
                        .strip_prefix(&self.path)
                        .filter(|rest| !rest.starts_with(char::is_numeric))?
                        .to_owned(),
                    count,
                ))
            })
            .collect()
    }
}

fn remove_cgroup(folder: &Path) {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.path().is_dir())
        .for_each(|entry| remove_cgroup(&entry.path()));
    for _ in 0..1000 {
        if !folder.exists() || fs::remove_dir(folder).is_ok() {
            return;
        }
        for pid in fs::read_to_string(folder.join("cgroup.procs"))
            .unwrap_or_default()
            .lines()
            .filter_map(|pid| pid.parse().ok())
            .filter(|&pid| pid > 0)
        {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Drop for Cgroup {
    /// A runtime that was given this path makes it in every hierarchy.
    fn drop(&mut self) {
        remove_cgroup(Path::new(&self.folder));
        for mount in fs::read_dir("/sys/fs/cgroup").into_iter().flatten().flatten() {
            remove_cgroup(&mount.path().join(&self.path[1..]));
        }
    }
}
