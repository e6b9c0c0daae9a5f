//! Tests on the running kernel and in virtual machines. They run one at a time, since they share the CPUs.
//!
//! A test whose needs are not met is ignored, with the reason. With `NSRECORD_TEST_ALL=1`, which `tests/run` sets,
//! nothing is ignored, so such a test fails instead.

#[path = "../support/mod.rs"]
mod support;

mod attribution;
mod exports;
mod hostile;
mod install;
mod losses;
mod names;
mod perf;
mod runtimes;
mod service;
mod stacks;
mod start;
mod store;
mod symbols;
mod targets;
mod vm;

use libtest_mimic::{Arguments, Trial};

#[derive(Clone, Copy)]
pub enum Need {
    /// Root, a C compiler and a cgroup hierarchy.
    Kernel,
    Program(&'static str),
    /// It downloads or builds a lot the first time.
    Consent,
    /// It takes so long that even `tests/run` leaves it out, unless it is given `--include-ignored`.
    Patience,
    /// Files that are not part of the project.
    PublicFiles,
}

pub struct Test {
    name: String,
    needs: Vec<Need>,
    run: fn(),
}

/// Lists a module's tests: `tests![first, second: "perf" "runc"]`, with the programs that each needs.
#[macro_export]
macro_rules! tests {
    ($($base:ident)*; $($name:ident $(: $($program:literal)*)?),* $(,)?) => {
        pub fn all() -> Vec<$crate::Test> {
            let base = [$($crate::Need::$base),*];
            vec![$($crate::Test {
                name: concat!(module_path!(), "::", stringify!($name)).replacen("live::", "", 1),
                needs: base.into_iter().chain([$($($crate::Need::Program($program)),*)?]).collect(),
                run: $name,
            }),*]
        }
    };
}

fn is_installed(program: &str) -> bool {
    std::env::var("PATH")
        .unwrap_or_default()
        .split(':')
        .chain(["/usr/sbin"])
        .any(|folder| std::path::Path::new(folder).join(program).exists())
}

fn unmet(need: Need) -> Option<String> {
    match need {
        Need::Kernel if !nix::unistd::geteuid().is_root() => Some("needs root".into()),
        Need::Kernel if support::hierarchy().is_none() => Some("needs a cgroup hierarchy".into()),
        Need::Kernel => unmet(Need::Program("cc")),
        Need::Program(program) => (!is_installed(program)).then(|| format!("needs {program}")),
        Need::Consent => Some("downloads or builds a lot; tests/run includes it".into()),
        Need::PublicFiles => {
            (!perf::public_folder().exists()).then(|| "needs NSRECORD_PERF_DATA".into())
        }
        Need::Patience => Some("takes minutes; tests/run -- --include-ignored includes it".into()),
    }
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let runs_all = std::env::var_os("NSRECORD_TEST_ALL").is_some();
    let tests = [
        attribution::all,
        losses::all,
        start::all,
        targets::all,
        names::all,
        runtimes::all,
        symbols::all,
        hostile::all,
        stacks::all,
        store::all,
        perf::all,
        exports::all,
        exports::more::all,
        install::all,
        service::all,
        service::more::all,
        vm::arm::all,
        vm::all,
    ]
    .into_iter()
    .flat_map(|all| all())
    .chain([perf::public_files()]);
    let trials = tests.map(|Test { name, needs, run }| {
        let reason = needs
            .into_iter()
            .filter(|need| !runs_all || matches!(need, Need::Patience | Need::PublicFiles))
            .find_map(unmet);
        let trial = Trial::test(name, move || {
            support::workload();
            run();
            Ok(())
        });
        trial.with_ignored_flag(reason.is_some()).with_kind(reason.unwrap_or_default())
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
