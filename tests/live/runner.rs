//! Collects the live tests, and reports those that cannot run here as ignored, with the reason.
//!
//! With `NSRECORD_TEST_ALL=1`, which `tests/run` sets, a test is not ignored for lack of root, of a
//! program or of a download. It runs, and fails if they are missing.

use crate::common::PROJECT_DIR;
use crate::live::{perf_event_hierarchy, workload_path};
use libtest_mimic::{Arguments, Trial};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

/// Something without which a test is ignored.
#[derive(Clone, Copy, PartialEq)]
pub enum Requires {
    /// Root, a cgroup hierarchy, and a C compiler for the workload.
    Root,
    /// A program on the `PATH`.
    Program(&'static str),
    /// A program that Debian 12 lacks, so that `tests/run` installs it only if there is micromamba.
    OptionalProgram(&'static str),
    /// `NSRECORD_TEST_ALL=1`, because the first run downloads or builds a lot.
    Downloads,
    /// `--include-ignored`, because the test takes minutes.
    Slow,
    /// The directory [`public_perf_data_dir`], which is not part of the project.
    PublicPerfData,
    /// A host with hardware counters.
    Pmu,
    /// A host without hardware counters.
    NoPmu,
}

impl Requires {
    /// Returns why this requirement is not met, or `None` if it is.
    fn unmet_reason(self) -> Option<String> {
        let reason = match self {
            Self::Root if !nix::unistd::geteuid().is_root() => "needs root",
            Self::Root if perf_event_hierarchy().is_none() => "needs a cgroup hierarchy",
            Self::Root => return Self::Program("cc").unmet_reason(),
            Self::Program(name) | Self::OptionalProgram(name) if !is_installed(name) => {
                return Some(format!("needs {name}"));
            }
            Self::Downloads => "downloads or builds a lot; tests/run includes it",
            Self::Slow => "takes minutes; tests/run -- --include-ignored includes it",
            Self::PublicPerfData if !public_perf_data_dir().exists() => "needs NSRECORD_PERF_DATA",
            Self::Pmu if !has_pmu() => "needs hardware counters",
            Self::NoPmu if has_pmu() => "needs a host without hardware counters",
            Self::Program(_)
            | Self::OptionalProgram(_)
            | Self::PublicPerfData
            | Self::Pmu
            | Self::NoPmu => return None,
        };
        Some(reason.into())
    }

    /// Returns whether `tests/run` meets this requirement, which is then no reason to ignore.
    fn is_provided_by_tests_run(self) -> bool {
        matches!(self, Self::Root | Self::Program(_) | Self::Downloads)
    }
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var("PATH").unwrap_or_default();
    path.split(':').chain(["/usr/sbin"]).any(|dir| Path::new(dir).join(program).exists())
}

fn has_pmu() -> bool {
    let devices = std::fs::read_dir("/sys/bus/event_source/devices").into_iter().flatten();
    devices.flatten().any(|device| {
        let name = device.file_name().to_string_lossy().into_owned();
        name.starts_with("cpu") || name.starts_with("armv")
    })
}

/// Returns the directory of perf.data files from other hosts and older versions of perf.
///
/// Its `expected.tsv` has a line of titles, and then each file's name and number of samples.
pub fn public_perf_data_dir() -> PathBuf {
    match std::env::var_os("NSRECORD_PERF_DATA") {
        Some(dir) => dir.into(),
        None => Path::new(PROJECT_DIR).join("../shared/perf-data"),
    }
}

/// One test, as [`live_tests!`] registers it.
pub struct LiveTest {
    /// The function's full path, which starts with the name of this binary.
    pub path: &'static str,
    pub requires: &'static [Requires],
    pub function: fn(),
}

/// Every test of this binary. The linker gathers them, so no list of modules has to be kept.
#[linkme::distributed_slice]
pub static LIVE_TESTS: [LiveTest];

/// Registers functions of the calling module as tests, each with its [`Requires`].
///
/// ```text
/// live_tests! {
///     first_test: [Root],
///     second_test: [Root, Program("perf")],
/// }
/// ```
///
/// A test that is left out is never called, so the compiler reports it as dead code.
macro_rules! live_tests {
    ($($name:ident: [$($requirement:expr),*],)*) => {$(
        const _: () = {
            use $crate::runner::{LIVE_TESTS, LiveTest, Requires::*};

            #[linkme::distributed_slice(LIVE_TESTS)]
            static TEST: LiveTest = LiveTest {
                path: concat!(module_path!(), "::", stringify!($name)),
                requires: &[$($requirement),*],
                function: $name,
            };
        };
    )*};
}

impl LiveTest {
    fn trial(&'static self, provided_by_tests_run: bool) -> Trial {
        let reason = self
            .requires
            .iter()
            .filter(|requires| !(provided_by_tests_run && requires.is_provided_by_tests_run()))
            .find_map(|requires| requires.unmet_reason());
        let name = self.path.trim_start_matches("live::");
        let trial = Trial::test(name, move || {
            if self.requires.contains(&Requires::Root) {
                // Scripts call the workload by name, so it must exist before they start.
                workload_path();
            }
            let start = Instant::now();
            (self.function)();
            // The suite has a limit on its time, so the long tests must be known.
            print!("{:.0} s ", start.elapsed().as_secs_f64());
            Ok(())
        });
        trial.with_ignored_flag(reason.is_some()).with_kind(reason.unwrap_or_default())
    }
}

/// Runs the tests that the command line selects, in the order of their names.
pub fn run() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let runs_all = std::env::var_os("NSRECORD_TEST_ALL").is_some();
    let mut tests: Vec<&LiveTest> = LIVE_TESTS.iter().collect();
    tests.sort_by_key(|test| test.path);
    let trials = tests.into_iter().map(|test| test.trial(runs_all)).collect();
    libtest_mimic::run(&arguments, trials).exit_code()
}
