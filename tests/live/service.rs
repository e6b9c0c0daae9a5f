//! The package and its unit, under real systemd with real runtimes.

use crate::stacks::passes_through;
use crate::support::*;

crate::tests![Kernel Consent; on_linux_6_1_with_cgroup_v2: "dpkg-deb"];

/// Each takes minutes under emulation.
pub mod more {
    use super::install_and_ask;

    crate::tests![Kernel Patience; on_linux_6_1_with_cgroup_v1, on_linux_6_12_with_cgroup_v2, on_linux_6_12_with_cgroup_v1];

    fn on_linux_6_1_with_cgroup_v1() {
        install_and_ask("-g v1");
    }

    fn on_linux_6_12_with_cgroup_v2() {
        install_and_ask("-k 6.12");
    }

    fn on_linux_6_12_with_cgroup_v1() {
        install_and_ask("-k 6.12 -g v1");
    }
}

fn on_linux_6_1_with_cgroup_v2() {
    install_and_ask("");
}

fn install_and_ask(options: &str) {
    let scene = Scene::new();
    let contents = scene
        .sh(&format!(
            "mv $($PROJECT/packaging/build-deb {NSRECORD} .) nsrecord.deb; dpkg-deb -c nsrecord.deb"
        ))
        .ok()
        .out;
    assert_has(
        &contents,
        &[
            "man1/nsrecord.1.gz",
            "man1/nsrecord-report.1.gz",
            "bash-completion/completions/nsrecord",
            "_nsrecord",
            "nsrecord.fish",
        ],
    );
    scene.sh(&format!("$PROJECT/tests/lab/vm-run-full {options} -f ./nsrecord.deb -f {} -o . $PROJECT/tests/lab/service-trial || (tail -n40 journal.log; false)", workload())).ok();
    let read = |name: &str| std::fs::read_to_string(scene.path(name)).unwrap();
    let report = read("report.txt");
    let containers = ["docker", "podman", "containerd", "runc"]
        .into_iter()
        .flat_map(|runtime| ["older", "newer"].map(|age| format!("{runtime}-{age}")));
    for name in containers.chain(["brief.service".into()]) {
        assert!(
            report.lines().any(|line| line.contains(&name) && line.ends_with("burn_cycles")),
            "{name}: {report}"
        );
    }
    // Under emulation a table can be late, and then the samples that kept the kernel's chain must be counted.
    let burning = scene
        .stacks("-i store --event cpu-clock --comm workload")
        .into_iter()
        .filter(|(stack, _)| stack.last().unwrap() == "burn_cycles");
    let (whole, cut): (Vec<_>, Vec<_>) = burning
        .partition(|(stack, _)| passes_through(stack, &["_start", "main", "recurse", "burn"]));
    let [whole, cut] = [whole, cut].map(|stacks| stacks.iter().map(|stack| stack.1).sum::<u64>());
    let counted =
        scene.sh("nsrecord info -i store --format json").json()["events"][0]["losses"]["unwinding"]
            .as_u64();
    assert!(
        whole > 20 && cut <= counted.unwrap_or(0),
        "{whole} whole, {cut} cut, {counted:?} counted"
    );
    assert_has(&scene.sh("nsrecord containers -i store").out, &["shop/web:1.4", "localhost/job:2"]);
    assert_has(&report, &["nsrecord was not running", "sched:sched_process_exec"]);
    assert!(
        scene.rows("dso,sym", "-i store").contains_key("[kernel.kallsyms]|do_user_addr_fault"),
        "{report}"
    );
    assert_has(&read("unit.txt"), &["ActiveState=active", "StatusText=Recording", "NRestarts=0"]);
    assert_has(&read("info.log"), &["recording to /var/lib/nsrecord"]);
    assert_has(&read("store/n.prom"), &["nsrecord_store_files 2"]);
    assert_has(&read("security.txt"), &[" OK"]);
    eprintln!("{}", read("security.txt"));
}
