//! A temporary directory in which a test runs shell scripts.

use super::Output;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The root of the checkout.
pub const PROJECT_DIR: &str = env!("CARGO_MANIFEST_DIR");

/// A temporary directory in which scripts run. It is removed when it is dropped.
///
/// Scripts run under `bash -eo pipefail`, in UTC. `nsrecord` and `workload` are on their `PATH`,
/// and `$PROJECT` is the root of the checkout.
pub struct TestDir(tempfile::TempDir);

impl TestDir {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("nsrecord-test-").tempdir().unwrap())
    }

    /// Returns the absolute path of `name` in this directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes the file `name`, and creates the directories above it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Returns the bytes of the file `name`.
    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Returns the text of the file `name`.
    #[track_caller]
    pub fn read_text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Returns the command that runs `script` here, with no standard input.
    pub fn command(&self, script: &str) -> Command {
        let program_dir = Path::new(env!("CARGO_BIN_EXE_nsrecord")).parent().unwrap().display();
        let workload_dir = env!("CARGO_TARGET_TMPDIR");
        let inherited = std::env::var("PATH").unwrap();
        let mut command = Command::new("bash");
        command
            .args(["-eo", "pipefail", "-c", script])
            .current_dir(self.0.path())
            .stdin(Stdio::null())
            .env("PATH", format!("{program_dir}:{workload_dir}:{inherited}:/usr/sbin:/sbin"))
            .env("PROJECT", PROJECT_DIR)
            .env_remove("DEBUGINFOD_URLS")
            .env("TZ", "UTC");
        command
    }

    /// Runs `script` and returns its output, whatever its exit status is.
    pub fn try_run(&self, script: &str) -> Output {
        self.command(script).output().unwrap().into()
    }

    /// Runs `script`, asserts that it succeeds, and returns its output.
    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        self.try_run(script).assert_success()
    }
}
