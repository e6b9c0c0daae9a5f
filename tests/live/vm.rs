//! What needs another kernel, cgroup layout or sysctl runs in a virtual machine. Its files are read on this side.

use crate::support::*;

crate::tests![Kernel Consent;
    cgroup_v1_on_linux_6_1,
    cgroup_v2_on_linux_6_12,
    hybrid_ids_resolve_in_the_hierarchy_that_owns_perf_event,
    sixty_four_cpus,
    exactly_the_online_cpus_are_sampled,
    debians_paranoid_level_is_named: "setpriv",
    proc_stands_in_where_the_kernels_cgroup_ids_say_nothing,
    a_step_of_the_wall_clock_is_followed,
    a_filesystem_that_hangs_costs_only_its_own_names,
    modules_and_bpf_programs_have_names,
    exiting_tasks_keep_their_cgroup_beside_a_copy_of_the_stack,
    cpus_that_return_or_first_appear_are_sampled_within_two_seconds,
];

/// Runs `script` in the small machine, with `$RARE` set. Its `/out` arrives in the scene's folder.
pub fn in_vm(scene: &Scene, options: &str, script: &str) -> Outcome {
    scene.write("guest", format!("set -e; RARE={RARE}; cd /out\n{script}"));
    scene
        .sh(&format!(
            "$PROJECT/tests/lab/vm-run -t 150 {options} -f {NSRECORD} -f {} -o . guest",
            workload()
        ))
        .ok()
}

fn counts_exactly(options: &str, mount: &str) {
    let scene = Scene::new();
    let script = format!(
        "top={mount}; mkdir $top/old
         if [ $CGROUP = hybrid ]; then mkdir $top/../unified/decoy1 $top/../unified/decoy2; fi
         nsrecord -a -e $RARE -- sh -c \"mkdir -p $top/new/deep
             workload join $top/old name one fire 11 join $top/new/deep unshare un name two fire 22
             rmdir $top/old $top/new/deep\""
    );
    let fired = in_vm(&scene, options, &script).json_lines();
    let expected = fired.iter().zip(["/old", "/new/deep"]).map(|(hit, cgroup)| {
        (format!("{cgroup}|{}", label(hit, "comm,utsns,netns")), hit["samples"].as_u64().unwrap())
    });
    assert_eq!((fired.len(), scene.rows("cgroup,comm,utsns,netns", "")), (2, counts(expected)));
}

fn cgroup_v1_on_linux_6_1() {
    counts_exactly("-g v1", "/sys/fs/cgroup/perf_event");
}

fn cgroup_v2_on_linux_6_12() {
    counts_exactly("-k 6.12", "/sys/fs/cgroup");
}

fn hybrid_ids_resolve_in_the_hierarchy_that_owns_perf_event() {
    counts_exactly("-g hybrid", "/sys/fs/cgroup/perf_event");
}

fn sixty_four_cpus() {
    let scene = Scene::new();
    let steps: String =
        (0..64).map(|cpu| format!(" cpu {cpu} name on-{cpu} storm {}", cpu + 1)).collect();
    in_vm(
        &scene,
        "-c 64 -m 2048",
        &format!("ulimit -Sn 128; nsrecord -a -e $RARE -- workload {steps}"),
    );
    assert_eq!(
        scene.rows("cpu,comm", ""),
        counts((0..64).map(|cpu| (format!("{cpu}|on-{cpu}"), cpu + 1)))
    );
}

fn exactly_the_online_cpus_are_sampled() {
    let scene = Scene::new();
    let script = "for cpu in 3 4 6; do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done
        nsrecord -a -e $RARE -- workload cpu 0 storm 1 cpu 1 storm 2 cpu 2 storm 3 cpu 5 storm 4 cpu 7 storm 5";
    in_vm(&scene, "-c 8,maxcpus=128", script);
    assert_eq!(scene.rows("cpu", ""), counts([(0, 1), (1, 2), (2, 3), (5, 4), (7, 5)]));
    assert_has(&scene.sh("nsrecord info").out, &["CPUs 0-2,5,7,"]);
}

fn debians_paranoid_level_is_named() {
    let script = "only_perfmon() { /usr/bin/setpriv --bounding-set -all,+perfmon nsrecord -a --duration 0.1s; }
        if only_perfmon; then exit 1; fi; echo 2 >/proc/sys/kernel/perf_event_paranoid; only_perfmon";
    assert_has(
        &in_vm(&Scene::new(), "-f setpriv", script).out,
        &["kernel.perf_event_paranoid=3", "CAP_SYS_ADMIN", "recorded"],
    );
}

fn proc_stands_in_where_the_kernels_cgroup_ids_say_nothing() {
    let on_v1 =
        "top=/sys/fs/cgroup/systemd; mkdir $top; mount -t cgroup -o none,name=systemd none $top";
    for (options, mount) in [
        ("-g v1", on_v1),
        ("-g v2-bare", "top=/sys/fs/cgroup"),
        ("-g v2-bare -k 6.12", "top=/sys/fs/cgroup"),
    ] {
        let scene = Scene::new();
        let script = format!(
            "{mount}; mkdir -p $top/system.slice/old.service $top/system.slice/new.service; mkfifo /ready /go
             workload join $top/system.slice/old.service pause storm 11 <>/go >/ready & read -r line </ready
             nsrecord -a -e $RARE -- sh -c \"echo >/go; workload join $top/system.slice/new.service exec storm 22 sleep 1000\""
        );
        in_vm(&scene, options, &script);
        assert_eq!(
            scene.rows("workload", ""),
            counts([("old.service", 11), ("new.service", 22)]),
            "{options}"
        );
        assert_has(&scene.sh("nsrecord report").out, &["read from /proc"]);
    }
}

fn a_step_of_the_wall_clock_is_followed() {
    let scene = Scene::new();
    let script = "date -us '2026-12-25 14:02:00'
        nsrecord -a -e $RARE -- sh -c \"workload name before storm 3; date -us '2026-12-25 15:30:00'; sleep 0.2; workload name after storm 4\"";
    in_vm(&scene, "", script);
    assert_eq!(scene.rows("comm", "--time 14:02,14:03"), counts([("before", 3)]));
    assert_eq!(scene.rows("comm", "--time 15:30,15:31"), counts([("after", 4)]));
}

fn a_filesystem_that_hangs_costs_only_its_own_names() {
    let scene = Scene::new();
    ["stuck", "good"]
        .iter()
        .for_each(|comm| scene.compile(comm, &format!("own_{comm}"), "-static"));
    let script = "mkdir /slow; mount -t tmpfs none /slow; cp /lab/stuck /slow; mkfifo /ready /go
        nsrecord -a -F 199 --call-graph dwarf -- sh -c '/slow/stuck stall /slow/stuck burn 1000 pause <>/go >/ready &
            read -r line </ready; good burn 1000 sleep 1500; true'";
    in_vm(&scene, "-f ./stuck -f ./good", script);
    crate::symbols::assert_own_names(&scene.rows("comm,sym", ""), &["good"], 0.8);
    crate::hostile::assert_unnamed(&scene, &["stuck"]);
    assert_has(
        &scene.sh("nsrecord info").out,
        &["could not be read in time: stuck", "kept the kernel's stack"],
    );
}

fn exiting_tasks_keep_their_cgroup_beside_a_copy_of_the_stack() {
    let scene = Scene::new();
    let script = "mkdir /sys/fs/cgroup/a
        nsrecord -G a -e sched:sched_process_exit --call-graph dwarf -- workload join /sys/fs/cgroup/a repeat 9 \\( fork \\( \\) \\)";
    in_vm(&scene, "", script);
    assert_eq!(scene.rows("cgroup", "--event sched:*"), counts([("/a", 10)]));
}

fn modules_and_bpf_programs_have_names() {
    let scene = Scene::new();
    // The first program and `virtio_blk` are older than the recording, and the second program is not.
    let script = "mkfifo /ready /go; workload filter older pause send 400 <>/go >/ready & read -r line </ready
        nsrecord -a -F 499 -e cpu-clock,block:block_rq_complete -- sh -c 'echo >/go; workload filter newer send 400
            dd if=/dev/vda of=/dev/null count=20'";
    in_vm(&scene, "", script);
    let rows = scene.rows("sym", "");
    for name in ["_older", "_newer"] {
        assert!(
            rows.keys().any(|sym| sym.starts_with("bpf_prog_") && sym.ends_with(name)),
            "{rows:?}"
        );
    }
    assert_has(&scene.sh("nsrecord dump --event block:*").out, &["virtblk_done ([virtio_blk]+"]);
}

fn cpus_that_return_or_first_appear_are_sampled_within_two_seconds() {
    let scene = Scene::new();
    let script = "cat >steps <<'END'
online() { echo $2 >/sys/devices/system/cpu/cpu$1/online; }
workload cpu 1 name before storm 11
online 1 0; workload cpu 0 name meanwhile storm 22 sleep 1500; online 1 1; online 2 1; sleep 2
workload cpu 1 name returned storm 33; workload cpu 2 name appeared storm 44
online 1 0; online 1 1; sleep 2
workload cpu 1 name cycled storm 55
END
        nsrecord -a -e $RARE -- sh -e steps";
    in_vm(&scene, "-c 3 -A maxcpus=2", script);
    let expected = [
        ("1|before", 11),
        ("0|meanwhile", 22),
        ("1|returned", 33),
        ("2|appeared", 44),
        ("1|cycled", 55),
    ];
    assert_eq!(scene.rows("cpu,comm", ""), counts(expected));
    let info = scene.sh("nsrecord info --format json").json();
    let offline = info["gaps"].as_array().unwrap().iter().filter(|gap| gap["cause"] == "offline");
    let mut cpus: Vec<u64> = offline.map(|gap| gap["cpu"].as_u64().unwrap()).collect();
    cpus.sort_unstable();
    assert_eq!(cpus, [1, 1, 2], "{info}");
}

/// It builds everything a second time, with a toolchain from conda-forge.
pub mod arm {
    use crate::stacks::{OMITTED, UNWOUND_STEPS, assert_unwound};
    use crate::support::*;

    crate::tests![Kernel Patience; arm64_records_and_unwinds: "micromamba"];

    fn arm64_records_and_unwinds() {
        let (scene, target) = (Scene::new(), format!("{}/arm64", env!("CARGO_TARGET_TMPDIR")));
        let script = format!(
            "lab=$PROJECT/tests/lab
            $lab/cross-arm64 build -q --locked --no-default-features --manifest-path $PROJECT/Cargo.toml --target-dir {target}
            $lab/cross-arm64 cc -static -pthread {OMITTED} -o workload $PROJECT/tests/workloads/workload.c
            $lab/vm-run -a arm64 -f {target}/aarch64-unknown-linux-gnu/debug/nsrecord -f ./workload -o . -e '
                set -e; cd /out; nsrecord -a -e {RARE} -o counted.bin -- workload storm 77
                nsrecord -F 199 --call-graph dwarf -- workload {UNWOUND_STEPS}'"
        );
        scene.sh(&script).ok();
        assert_eq!(scene.rows("comm,sym", "-i counted.bin"), counts([("workload|syscall", 77)]));
        assert_unwound(&scene, 0.95);
        assert_has(&scene.sh("nsrecord info").out, &["on aarch64"]);
    }
}
