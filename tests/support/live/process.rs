//! Processes that run in the background of a test, and waiting for them.

use crate::common::{Output, TestDir};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

const WAIT_TIMEOUT: Duration = Duration::from_secs(40);

/// Calls `condition` until it returns true, and panics with `description` after 40 seconds.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Returns a name that no other call returns, in this process or in another that runs now.
pub fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("nsrecord-test-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

/// A child process in a process group of its own. Dropping it kills the whole group.
pub struct Process {
    /// `None` once it has been waited for.
    child: Option<Child>,
    stdout: BufReader<ChildStdout>,
}

impl TestDir {
    /// Starts `command` in the background, with pipes as its standard streams.
    pub fn spawn(&self, command: &str) -> Process {
        let mut child = self
            .command(&format!("exec {command}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Process { child: Some(child), stdout }
    }

    /// Starts `command`, which runs the workload, and returns when that reaches a `pause`.
    pub fn spawn_until_pause(&self, command: &str) -> Process {
        let mut process = self.spawn(command);
        process.wait_for_pause();
        process
    }
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    fn child(&mut self) -> &mut Child {
        self.child.as_mut().unwrap()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child().try_wait().unwrap().is_some()
    }

    /// Returns the id of a thread whose name starts with `prefix`.
    pub fn find_thread(&self, prefix: &str) -> Option<u32> {
        let mut tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).ok()?.flatten();
        let task = tasks.find(|task| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.starts_with(prefix))
        })?;
        task.file_name().to_str()?.parse().ok()
    }

    /// Returns the paths of its open files.
    pub fn open_files(&self) -> Vec<String> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        let targets = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
        targets.map(|target| target.display().to_string()).collect()
    }

    /// Sends a signal. SIGSTOP reaches one thread first, so this waits until all have stopped.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
        if signal == Signal::SIGSTOP {
            wait_until("every thread has stopped", || {
                let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
                threads.flatten().all(|thread| {
                    let status = std::fs::read_to_string(thread.path().join("status"));
                    !status.is_ok_and(|it| it.contains("State:\tR") || it.contains("State:\tS"))
                })
            });
        }
    }

    /// Reads standard output up to the next line that starts with `prefix`, and returns that line.
    pub fn wait_for_line(&mut self, prefix: &str) -> String {
        for line in (&mut self.stdout).lines() {
            let line = line.unwrap();
            if line.starts_with(prefix) {
                return line;
            }
        }
        let stderr = io::read_to_string(self.child().stderr.take().unwrap()).unwrap();
        panic!("the process ended without printing {prefix:?}: {stderr}")
    }

    /// Waits until the workload reaches its next `pause`.
    pub fn wait_for_pause(&mut self) {
        self.wait_for_line("paused");
    }

    /// Writes a line to standard input, which ends the workload's `pause`.
    pub fn resume(&mut self) {
        writeln!(self.child().stdin.as_mut().unwrap()).unwrap();
    }

    /// Closes standard input, which ends every `pause`, and waits for the process to exit.
    pub fn wait(mut self) -> Output {
        let output = Output::from(self.child.take().unwrap().wait_with_output().unwrap());
        Output { stdout: io::read_to_string(&mut self.stdout).unwrap(), ..output }
    }

    /// Does what [`Self::wait`] does, and asserts that the process succeeded.
    #[track_caller]
    pub fn finish(self) -> Output {
        self.wait().assert_success()
    }

    /// Interrupts the process as Ctrl-C does, even after SIGSTOP, and asserts that it succeeds.
    #[track_caller]
    pub fn stop(self) -> Output {
        self.signal(Signal::SIGINT);
        self.signal(Signal::SIGCONT);
        self.finish()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
            let _ = child.wait();
        }
    }
}
