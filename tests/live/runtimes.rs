//! Containers of real runtimes, on daemons that the tests start.

use crate::common::*;
use crate::live::*;
use serde_json::Value;

live_tests! {
    runc_names_from_before_and_after_the_start: [Root, Program("runc")],
    containerd_names_from_before_and_after_the_start: [Root, Program("containerd"), Program("ctr")],
    docker_names_from_before_and_after_the_start: [Root, Program("dockerd"), Program("docker")],
    podman_names_from_before_and_after_the_start: [Root, Program("podman")],
    ten_brief_containers_are_named_in_a_file_read_elsewhere:
        [Root, Program("runc"), Program("setpriv")],
}

/// One container runtime, and what reports should say of its containers.
struct Runtime<'a> {
    /// The value of the key `runtime`.
    name: &'a str,
    /// The value of the key `image`.
    image: &'a str,
    /// The recorder's option that says where the runtime keeps its files.
    root_option: &'a str,
    /// Returns the command that runs a container, given its name and the workload's steps.
    run_command: &'a dyn Fn(&str, &str) -> String,
}

/// Asserts that a container from before the recording and one from during it both get their names.
fn check_older_and_newer_container(sandbox: &RuntimeSandbox, runtime: &Runtime<'_>) {
    let dir = &sandbox.dir;
    let mut older = sandbox.spawn(&(runtime.run_command)("older", "pause emit_logged 11"));
    older.wait_for_pause();
    let recorder = dir.start_marker_recorder(&format!("-a {}", runtime.root_option));
    let newer_log = sandbox.run(&(runtime.run_command)("newer", "emit_logged 22")).json_lines();
    older.resume();
    let older_log: Value = serde_json::from_str(&older.wait_for_line("{")).unwrap();
    recorder.stop();

    let label = |name: &str| format!("{name}|{}|{}", runtime.name, runtime.image);
    assert_eq!(
        dir.rows("container,runtime,image", ""),
        counts([(label("older"), 11), (label("newer"), 22)])
    );
    for (name, log) in [("older", &older_log), ("newer", &newer_log[0])] {
        let listed = dir.containers(&format!("pid:{}", row_label(log, "pidns")));
        assert_eq!(listed.len(), 1, "{listed:?}");
        assert_eq!(listed[0]["container"], name);
        assert_eq!(listed[0]["started"].is_string(), name == "newer");
    }
}

fn runc_names_from_before_and_after_the_start() {
    let sandbox = RuntimeSandbox::new();
    let runc = Runtime {
        name: "runc",
        image: "-",
        root_option: "--runc-root $PWD/runc",
        run_command: &|name, steps| {
            sandbox.runc_command(name, "root", &format!("/workload {steps}"))
        },
    };
    check_older_and_newer_container(&sandbox, &runc);
}

fn containerd_names_from_before_and_after_the_start() {
    let sandbox = RuntimeSandbox::new();
    let config = "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n";
    sandbox.dir.write("containerd.toml", config);
    let _daemon = sandbox.spawn(
        "exec containerd -c containerd.toml --root $PWD/data --state $PWD/state >daemon.log 2>&1",
    );
    wait_until("containerd is up", || {
        sandbox.try_run("ctr --connect-timeout 1s version").status == 0
    });
    let containerd = Runtime {
        name: "containerd",
        image: "-",
        root_option: "--containerd-root $PWD/state",
        run_command: &|name, steps| {
            let flags = format!("--rm --cgroup {}/{name} --rootfs", sandbox.cgroup.path);
            format!("ctr run {flags} $PWD/root {name} /workload {steps}")
        },
    };
    check_older_and_newer_container(&sandbox, &containerd);
}

fn docker_names_from_before_and_after_the_start() {
    // The sandbox has a /run of its own, so this is the socket of the test's daemon.
    const DOCKER: &str = "docker -H unix:///run/docker.sock";
    let sandbox = RuntimeSandbox::new();
    let _daemon = sandbox.spawn(&format!(
        "exec dockerd --data-root $PWD/data --cgroup-parent {}/docker \
             --bridge none --iptables=false --ip-forward=false --ip-masq=false \
             --exec-opt native.cgroupdriver=cgroupfs >daemon.log 2>&1",
        sandbox.cgroup.path
    ));
    wait_until("Docker is up", || {
        sandbox.try_run(&format!("{DOCKER} import image.tar shop/web:1.4")).status == 0
    });
    let docker = Runtime {
        name: "docker",
        image: "shop/web:1.4",
        root_option: "--docker-root $PWD/data",
        run_command: &|name, steps| {
            let flags = "-i --rm --network none";
            format!("{DOCKER} run {flags} --name {name} shop/web:1.4 /workload {steps}")
        },
    };
    check_older_and_newer_container(&sandbox, &docker);
}

fn podman_names_from_before_and_after_the_start() {
    let sandbox = RuntimeSandbox::new();
    sandbox.run(&format!("{PODMAN} import -q image.tar localhost/web:1.4"));
    let flags = format!(
        "-i --rm --network none --pull never --ulimit nofile=1024 --ulimit nproc=1024 \
         --cgroup-parent {}/libpod_parent",
        sandbox.cgroup.path
    );
    let podman = Runtime {
        name: "podman",
        image: "localhost/web:1.4",
        root_option: "--podman-root $PWD/data",
        run_command: &|name, steps| {
            format!("{PODMAN} run {flags} --name {name} localhost/web:1.4 /workload {steps}")
        },
    };
    check_older_and_newer_container(&sandbox, &podman);
}

fn ten_brief_containers_are_named_in_a_file_read_elsewhere() {
    let sandbox = RuntimeSandbox::new();
    let expected = counts((0..10).map(|index| (format!("job-{index}"), 100 + index)));
    let recorder = sandbox.dir.start_marker_recorder("-a --runc-root $PWD/runc");
    let mut script = String::new();
    for (name, hits) in &expected {
        script += &sandbox.runc_command(name, "root", &format!("/workload emit {hits} burn 50"));
        script += "\n";
    }
    sandbox.run(&script);
    recorder.stop();

    let elsewhere = TestDir::new();
    elsewhere.write("copy.bin", sandbox.dir.read("out.bin"));
    drop(sandbox);
    let report = elsewhere.read_isolated("report -i copy.bin -s container --format json").json();
    assert_eq!(event_rows(&report["events"][0], "container"), expected);
}
