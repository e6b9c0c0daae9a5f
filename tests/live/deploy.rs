//! A regression after a deploy is found by `diff`, in containers that `record --container` names.

use crate::common::*;
use crate::live::*;

live_tests! {
    diff_finds_what_a_deploy_has_changed: [Root],
    a_running_container_is_recorded_by_its_name: [Root],
}

fn diff_finds_what_a_deploy_has_changed() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.compile_workload("old", "parse", "-O1");
    dir.compile_workload("new", "validate", "-O1");
    dir.run("mkdir host");
    let recorder = dir.start_recorder(&format!("-G {} -F 499 --host-root host", cgroup.path));
    // Both parse for a third of their time, and the second lives half as long.
    let versions = [
        ("cart-1", "./old repeat 20 '(' burn 30 sleep 60 ')'"),
        ("cart-2", "sh -c 'for i in 1 2 3; do ./old burn 100; ./new burn 200; done'"),
    ];
    for (seed, (name, command)) in (0..).zip(versions) {
        write_docker_config(&dir, &container_id(seed), name);
        let container = cgroup.child(&format!("docker/{}", container_id(seed)));
        dir.run(&format!("workload join {container} run {command}; rmdir {container}"));
    }
    wait_until("both have ended", || {
        dir.containers("").iter().filter(|run| run["ended"].is_string()).count() == 2
    });
    recorder.stop();

    let diff = dir.run("nsrecord diff container=cart-1 container=cart-2 --json").json();
    let first = &diff["events"][0]["rows"][0];
    assert_eq!(row_label(first, "sym"), "validate", "{diff}");
    assert_eq!(first["significant"], true);
    let cpu_seconds =
        first["new_cores"].as_f64().unwrap() * diff["new"]["existed_seconds"].as_f64().unwrap();
    assert!((0.45..0.75).contains(&cpu_seconds), "{diff}");
    assert!(
        diff["new"]["existed_seconds"].as_f64() < Some(0.7 * diff["seconds"].as_f64().unwrap()),
        "{diff}"
    );
    assert_eq!(Vec::from_iter(dir.rows("parent", "--sym validate").into_keys()), ["sh"]);
}

fn a_running_container_is_recorded_by_its_name() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let _workloads = [(0, "web"), (1, "db")].map(|(seed, name)| {
        write_docker_config(&dir, &container_id(seed), name);
        let container = cgroup.child(&format!("docker/{}", container_id(seed)));
        dir.start_workload(&format!(
            "join {container} name launcher spawn (name spinner burn 9000) pause"
        ))
    });
    dir.run("nsrecord record --container web --host-root host -F 499 --duration 500ms");
    assert_eq!(
        Vec::from_iter(dir.rows("container,parent", "--comm spinner").into_keys()),
        ["web|launcher"]
    );
    dir.try_run("nsrecord --container wep --host-root host")
        .assert_failure(1, &["no running container matches 'wep'", "web"]);
    assert_contains(&dir.run("nsrecord list SCHED_RR").stdout, &[MARKER_TRACEPOINT]);
}
