//! Builds and runs `tests/workloads/workload.c`, whose header lists the steps that it takes.

use super::{Process, unique_name};
use crate::common::{Output, PROJECT_DIR, TestDir};
use serde_json::Value;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

/// The command `go build`, with a cache that lasts between tests.
pub const GO_BUILD: &str = concat!("GOCACHE=", env!("CARGO_TARGET_TMPDIR"), "/go go build");

/// Returns the path of the workload, and builds it at the first call.
///
/// It is linked statically, so that it runs in any root.
pub fn workload_path() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
        fs::create_dir_all(dir).unwrap();
        // Another test process may be running the previous build, so this one replaces it whole.
        let temporary = dir.join(unique_name());
        let mut compiler = Command::new("cc");
        compiler
            .args(["-O1", "-static", "-pthread", "-fno-omit-frame-pointer", "-o"])
            .arg(&temporary)
            .arg(format!("{PROJECT_DIR}/tests/workloads/workload.c"));
        Output::from(compiler.output().unwrap()).assert_success();
        let path = dir.join("workload");
        fs::rename(temporary, &path).unwrap();
        path.display().to_string()
    })
}

/// Returns the shell command that runs `steps`, in which brackets and line breaks need no quoting.
fn workload_command(steps: &str) -> String {
    let quoted = steps.replace('(', " '(' ").replace(')', " ')' ").replace('\n', " ");
    format!("{} {quoted}", workload_path())
}

impl TestDir {
    /// Runs the workload to its end, and returns the JSON object that each `emit_logged` printed.
    #[track_caller]
    pub fn run_workload(&self, steps: &str) -> Vec<Value> {
        self.run(&workload_command(steps)).json_lines()
    }

    /// Starts the workload, and returns when it reaches its first `pause`.
    pub fn start_workload(&self, steps: &str) -> Process {
        self.spawn_until_pause(&workload_command(steps))
    }

    /// Builds the workload at `path`, with `function` as the name of the function that burns CPU.
    pub fn compile_workload(&self, path: &str, function: &str, flags: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        let source = "$PROJECT/tests/workloads/workload.c";
        self.run(&format!("cc -O1 -pthread -DBURNER={function} {flags} -o {path} {source}"));
    }
}
