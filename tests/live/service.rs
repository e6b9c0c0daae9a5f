//! The package and its unit, under real systemd with real runtimes, in a virtual machine.
//!
//! `tests/lab/service-trial` is what runs in the guest.

use crate::common::*;
use crate::live::*;

live_tests! {
    on_linux_6_1_with_cgroup_v2: [Root, Slow],
    on_linux_6_1_with_cgroup_v1: [Root, Slow],
    on_linux_6_12_with_cgroup_v2: [Root, Slow],
    on_linux_6_12_with_cgroup_v1: [Root, Slow],
}

fn on_linux_6_1_with_cgroup_v2() {
    check_service("");
}

fn on_linux_6_1_with_cgroup_v1() {
    check_service("-g v1");
}

fn on_linux_6_12_with_cgroup_v2() {
    check_service("-k 6.12");
}

fn on_linux_6_12_with_cgroup_v1() {
    check_service("-k 6.12 -g v1");
}

/// Builds the package, runs the trial with these options of `vm-run-full`, and checks its files.
fn check_service(vm_options: &str) {
    let dir = TestDir::new();
    dir.run("mv $($PROJECT/packaging/build-deb $(which nsrecord) .) nsrecord.deb");
    check_package_contents(&dir);

    let workload = workload_path();
    dir.try_run_lab(&format!(
        "lab=$PROJECT/tests/lab
         $lab/vm-run-full {vm_options} -f ./nsrecord.deb -f {workload} -o . $lab/service-trial ||
             {{ status=$?; tail -n40 journal.log || true; exit $status; }}"
    ))
    .assert_success();
    check_names(&dir);
    check_stacks(&dir);
    check_unit(&dir);
}

fn check_package_contents(dir: &TestDir) {
    assert_contains(
        &dir.run("dpkg-deb -c nsrecord.deb").stdout,
        &[
            "man1/nsrecord.1.gz",
            "man1/nsrecord-report.1.gz",
            "bash-completion/completions/nsrecord",
            "_nsrecord",
            "nsrecord.fish",
        ],
    );
}

fn check_names(dir: &TestDir) {
    let report = dir.read_text("report.txt");
    let mut workloads = vec!["brief.service".to_owned()];
    for runtime in ["docker", "podman", "containerd", "runc"] {
        workloads.extend([format!("{runtime}-older"), format!("{runtime}-newer")]);
    }
    for workload in workloads {
        let is_its_row = |line: &str| line.contains(&workload) && line.ends_with("burn_cycles");
        assert!(report.lines().any(is_its_row), "{workload}: {report}");
    }
    assert_contains(&report, &["nsrecord was not running", "sched:sched_process_exec"]);
    let containers = dir.run("nsrecord containers -i store").stdout;
    assert_contains(&containers, &["shop/web:1.4", "localhost/job:2"]);
    let functions = dir.rows("dso,sym", "-i store");
    assert!(functions.contains_key("[kernel.kallsyms]|do_user_addr_fault"), "{report}");
}

/// Under emulation an unwind table can be late. The samples that then keep the kernel's chain must
/// be counted.
fn check_stacks(dir: &TestDir) {
    let mut stacks = dir.stacks("-i store --event cpu-clock --comm workload");
    stacks.retain(|stack, _| stack.last().unwrap() == "burn_cycles");
    let is_unwound =
        |stack: &Vec<String>| passes_through(stack, &["_start", "main", "recurse", "burn"]);
    let unwound = samples_where(&stacks, is_unwound);
    let not_unwound = samples_where(&stacks, |stack| !is_unwound(stack));
    let counted = dir.info("-i store")["events"][0]["losses"]["unwinding"].as_u64().unwrap_or(0);
    assert!(unwound > 20, "{stacks:?}");
    assert!(not_unwound <= counted, "{not_unwound} were not unwound, and {counted} are counted");
}

fn check_unit(dir: &TestDir) {
    let properties = ["ActiveState=active", "StatusText=Recording", "NRestarts=0"];
    assert_contains(&dir.read_text("unit.txt"), &properties);
    assert_contains(&dir.read_text("info.log"), &["recording to /var/lib/nsrecord"]);
    assert_contains(&dir.read_text("store/n.prom"), &["nsrecord_store_files 2"]);
    assert_contains(&dir.read_text("security.txt"), &[" OK"]);
}
