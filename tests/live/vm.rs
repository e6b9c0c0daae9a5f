//! Tests that need another kernel, cgroup layout, sysctl or set of CPUs.
//!
//! Each records in a virtual machine, and reads the recording on the host.

use crate::common::*;
use crate::live::*;

live_tests! {
    cgroup_v1_on_linux_6_1: [Root, Downloads],
    cgroup_v2_on_linux_6_12: [Root, Downloads],
    hybrid_ids_resolve_in_the_hierarchy_that_owns_perf_event: [Root, Downloads],
    sixty_four_cpus: [Root, Slow],
    exactly_the_online_cpus_are_sampled: [Root, Downloads],
    debians_paranoid_level_is_named: [Root, Downloads, Program("setpriv")],
    proc_stands_in_where_the_kernels_cgroup_ids_say_nothing: [Root, Downloads],
    a_step_of_the_wall_clock_is_followed: [Root, Downloads],
    a_filesystem_that_hangs_costs_only_its_own_names: [Root, Downloads],
    exiting_tasks_keep_their_cgroup_beside_a_copy_of_the_stack: [Root, Downloads],
    modules_and_bpf_programs_have_names: [Root, Downloads],
    cpus_that_return_or_first_appear_are_sampled_within_two_seconds: [Root, Downloads],
    arm64_records_and_unwinds: [Root, Slow, Program("micromamba")],
}

/// Asserts exact counts for an old and a new cgroup in the hierarchy that is mounted at `mount`.
fn check_exact_counts(vm_options: &str, mount: &str) {
    let dir = TestDir::new();
    let script = format!(
        r#"top={mount}
           mkdir $top/old
           if [ $CGROUP = hybrid ]; then
               # These get the same ids in the other hierarchy.
               mkdir $top/../unified/decoy1 $top/../unified/decoy2
           fi
           nsrecord -a -e $MARKER -- sh -c "
               mkdir -p $top/new/deep
               workload join $top/old name one emit_logged 11 \
                   join $top/new/deep unshare un name two emit_logged 22
               rmdir $top/old $top/new/deep""#
    );
    let emitted = dir.run_in_vm(vm_options, &script).json_lines();

    assert_eq!(emitted.len(), 2);
    let expected = counts([
        (format!("/old|{}", row_label(&emitted[0], "comm,utsns,netns")), 11),
        (format!("/new/deep|{}", row_label(&emitted[1], "comm,utsns,netns")), 22),
    ]);
    assert_eq!(dir.rows("cgroup,comm,utsns,netns", ""), expected);
}

fn cgroup_v1_on_linux_6_1() {
    check_exact_counts("-g v1", "/sys/fs/cgroup/perf_event");
}

fn cgroup_v2_on_linux_6_12() {
    check_exact_counts("-k 6.12", "/sys/fs/cgroup");
}

fn hybrid_ids_resolve_in_the_hierarchy_that_owns_perf_event() {
    check_exact_counts("-g hybrid", "/sys/fs/cgroup/perf_event");
}

fn sixty_four_cpus() {
    let dir = TestDir::new();
    let mut steps = String::new();
    let mut expected = Counts::new();
    for cpu in 0..64 {
        let hits = cpu + 1;
        steps += &format!(" cpu {cpu} name on-{cpu} emit {hits}");
        expected.insert(format!("{cpu}|on-{cpu}"), hits);
    }
    let script = format!(
        "ulimit -Sn 128
         nsrecord -a -e $MARKER -- workload {steps}"
    );
    dir.run_in_vm("-c 64 -m 2048", &script);
    assert_eq!(dir.rows("cpu,comm", ""), expected);
}

fn exactly_the_online_cpus_are_sampled() {
    let dir = TestDir::new();
    dir.run_in_vm(
        "-c 8,maxcpus=128",
        "for cpu in 3 4 6; do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done
         nsrecord -a -e $MARKER -- \
             workload cpu 0 emit 1 cpu 1 emit 2 cpu 2 emit 3 cpu 5 emit 4 cpu 7 emit 5",
    );
    assert_eq!(dir.rows("cpu", ""), counts([(0, 1), (1, 2), (2, 3), (5, 4), (7, 5)]));
    assert_contains(&dir.run("nsrecord info").stdout, &["CPUs 0-2,5,7,"]);
}

fn debians_paranoid_level_is_named() {
    let output = TestDir::new().run_in_vm(
        "-f setpriv",
        "record_with_perfmon() {
             /usr/bin/setpriv --bounding-set -all,+perfmon nsrecord -a --duration 0.1s
         }
         if record_with_perfmon; then exit 1; fi
         echo 2 >/proc/sys/kernel/perf_event_paranoid
         record_with_perfmon",
    );
    assert_contains(&output.stdout, &["kernel.perf_event_paranoid=3", "CAP_SYS_ADMIN", "recorded"]);
}

fn proc_stands_in_where_the_kernels_cgroup_ids_say_nothing() {
    const SCRIPT: &str = r#"
        top=/sys/fs/cgroup
        if [ $CGROUP = v1 ]; then
            top=$top/systemd
            mkdir $top
            mount -t cgroup -o none,name=systemd none $top
        fi
        mkdir -p $top/system.slice/old.service $top/system.slice/new.service
        mkfifo /ready /go
        workload join $top/system.slice/old.service pause emit 11 <>/go >/ready &
        read -r line </ready
        nsrecord -a -e $MARKER -- sh -c "
            echo >/go
            workload join $top/system.slice/new.service exec emit 22 sleep 1000""#;
    for vm_options in ["-g v1", "-g v2-bare", "-g v2-bare -k 6.12"] {
        let dir = TestDir::new();
        dir.run_in_vm(vm_options, SCRIPT);
        let expected = counts([("old.service", 11), ("new.service", 22)]);
        assert_eq!(dir.rows("workload", ""), expected, "{vm_options}");
        assert_contains(&dir.run("nsrecord report").stdout, &["read from /proc"]);
    }
}

fn a_step_of_the_wall_clock_is_followed() {
    let dir = TestDir::new();
    dir.run_in_vm(
        "",
        r#"date -us '2026-12-25 14:02:00'
           nsrecord -a -e $MARKER -- sh -c "
               workload name before emit 3
               date -us '2026-12-25 15:30:00'
               sleep 0.2
               workload name after emit 4""#,
    );
    assert_eq!(dir.rows("comm", "--time 14:02,14:03"), counts([("before", 3)]));
    assert_eq!(dir.rows("comm", "--time 15:30,15:31"), counts([("after", 4)]));
}

fn a_filesystem_that_hangs_costs_only_its_own_names() {
    let dir = TestDir::new();
    dir.compile_workload("stuck", "own_stuck", "-static");
    dir.compile_workload("good", "own_good", "-static");
    dir.run_in_vm(
        "-f ./stuck -f ./good",
        "mkdir /slow
         mount -t tmpfs none /slow
         cp /lab/stuck /slow
         mkfifo /ready /go
         nsrecord -a -F 199 --call-graph dwarf -- sh -c '
             /slow/stuck stall /slow/stuck burn 1000 pause <>/go >/ready &
             read -r line </ready
             good burn 1000 sleep 1500
             true'",
    );
    assert_named(&dir, &["good"], 0.8);
    assert_unnamed(&dir, &["stuck"]);
    let info = dir.run("nsrecord info").stdout;
    assert_contains(&info, &["could not be read in time: stuck", "kept the kernel's stack"]);
}

fn exiting_tasks_keep_their_cgroup_beside_a_copy_of_the_stack() {
    let dir = TestDir::new();
    dir.run_in_vm(
        "",
        r"mkdir /sys/fs/cgroup/a
          nsrecord -G a -e sched:sched_process_exit --call-graph dwarf -- \
              workload join /sys/fs/cgroup/a repeat 9 \( fork \( \) \)",
    );
    assert_eq!(dir.rows("cgroup", "--event sched:*"), counts([("/a", 10)]));
}

fn modules_and_bpf_programs_have_names() {
    let dir = TestDir::new();
    // The first program and `virtio_blk` are loaded before the recording, and the second during it.
    dir.run_in_vm(
        "",
        "mkfifo /ready /go
         workload filter older pause send 400 <>/go >/ready &
         read -r line </ready
         nsrecord -a -F 499 -e cpu-clock,block:block_rq_complete -- sh -c '
             echo >/go
             workload filter newer send 400
             dd if=/dev/vda of=/dev/null count=20'",
    );
    let rows = dir.rows("sym", "");
    for suffix in ["_older", "_newer"] {
        let is_the_program = |sym: &String| sym.starts_with("bpf_prog_") && sym.ends_with(suffix);
        assert!(rows.keys().any(is_the_program), "{rows:?}");
    }
    let dump = dir.run("nsrecord dump --event block:*").stdout;
    assert_contains(&dump, &["virtblk_done ([virtio_blk]+"]);
}

fn cpus_that_return_or_first_appear_are_sampled_within_two_seconds() {
    let dir = TestDir::new();
    dir.write(
        "steps",
        "set_online() { echo $2 >/sys/devices/system/cpu/cpu$1/online; }
         workload cpu 1 name before emit 11
         set_online 1 0
         workload cpu 0 name meanwhile emit 22 sleep 1500
         set_online 1 1
         set_online 2 1
         sleep 2
         workload cpu 1 name returned emit 33
         workload cpu 2 name appeared emit 44
         set_online 1 0
         set_online 1 1
         sleep 2
         workload cpu 1 name cycled emit 55",
    );
    dir.run_in_vm("-c 3 -A maxcpus=2 -f ./steps", "nsrecord -a -e $MARKER -- sh -e /lab/steps");

    let expected = counts([
        ("1|before", 11),
        ("0|meanwhile", 22),
        ("1|returned", 33),
        ("2|appeared", 44),
        ("1|cycled", 55),
    ]);
    assert_eq!(dir.rows("cpu,comm", ""), expected);
    let info = dir.info("");
    let offline = array(&info["gaps"]).iter().filter(|gap| gap["cause"] == "offline");
    let mut cpus: Vec<u64> = offline.map(|gap| number(&gap["cpu"])).collect();
    cpus.sort_unstable();
    assert_eq!(cpus, [1, 1, 2], "{info}");
}

/// This builds everything a second time, with a toolchain from conda-forge.
fn arm64_records_and_unwinds() {
    let dir = TestDir::new();
    dir.write(
        "guest",
        format!(
            "set -e
             cd /out
             nsrecord -a -e {MARKER_TRACEPOINT} -o counted.bin -- workload emit 77
             nsrecord -F 199 --call-graph dwarf -- workload {UNWOUND_STEPS}"
        ),
    );
    let target_dir = concat!(env!("CARGO_TARGET_TMPDIR"), "/arm64");
    dir.run(&format!(
        "lab=$PROJECT/tests/lab
         $lab/cross-arm64 build -q --locked --no-default-features \
             --manifest-path $PROJECT/Cargo.toml --target-dir {target_dir}
         $lab/cross-arm64 cc -static -pthread {NO_FRAME_POINTERS} \
             -o workload $PROJECT/tests/workloads/workload.c
         $lab/vm-run -a arm64 -f {target_dir}/aarch64-unknown-linux-gnu/debug/nsrecord \
             -f ./workload -o . guest"
    ));
    assert_eq!(dir.rows("comm,sym", "-i counted.bin"), counts([("workload|syscall", 77)]));
    assert_unwound(&dir, 0.95);
    assert_contains(&dir.run("nsrecord info").stdout, &["on aarch64"]);
}
