//! Names of functions, from every source and after their containers have gone.

use crate::common::*;
use crate::live::*;
use std::time::Duration;

live_tests! {
    ten_brief_containers_with_different_binaries_at_one_path: [Root],
    binaries_on_overlayfs_resolve_and_need_nothing_from_the_host_afterwards:
        [Root, Program("runc"), Program("setpriv")],
    a_binary_that_is_rewritten_in_place_gets_its_new_names: [Root],
    a_binary_that_is_overwritten_before_it_is_read_has_no_names: [Root],
    a_copy_with_the_same_size_and_mtime_does_not_lend_its_names: [Root],
    stripped_binaries_resolve_through_each_source: [Root, Program("objcopy"), Program("xz")],
    a_stripped_function_stays_unknown_until_its_debug_file_is_given: [Root, Program("objcopy")],
    stubs_the_vdso_and_the_kernel_have_names: [Root],
    stripped_go_resolves_through_its_own_table: [Root, Program("go")],
    two_containers_with_pid_1_keep_their_own_perf_maps: [Root],
    replaced_jit_code_never_takes_another_name: [Root],
    node_keeps_its_jit_names_after_its_namespaces_have_gone: [Root, Program("node")],
    a_map_that_comes_after_its_samples_is_noted: [Root],
    nothing_of_a_container_is_held_after_it_ends: [Root],
}

/// Returns the number of samples that `comm` has in the function `own_COMM` so far.
fn named_samples(dir: &TestDir, comm: &str) -> u64 {
    dir.rows("comm,sym", "").get(&format!("{comm}|own_{comm}")).copied().unwrap_or(0)
}

/// Returns the number of samples in the binary `dso` that have no name because its code changed.
fn samples_in_changed_code(dir: &TestDir, dso: &str, args: &str) -> u64 {
    let info = dir.info(args);
    let unknown = array(&info["symbols"]["unknown"]);
    let changed = unknown.iter().find(|entry| entry["reason"] == "changed");
    changed.and_then(|entry| entry["binaries"][dso].as_u64()).unwrap_or(0)
}

fn ten_brief_containers_with_different_binaries_at_one_path() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let comms = ["c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7", "c8", "c9"];
    let mut script = String::from("mkdir root\n");
    for comm in comms {
        dir.compile_workload(comm, &format!("own_{comm}"), "-static");
        // The recorder is in the same mount namespace, so `umount` fails if it keeps a mount busy.
        script += &format!(
            "mount -t tmpfs none root
             mkdir root/app
             cp {comm} root/app/x
             workload join {} chroot root run /app/x name {comm} burn 50
             umount root
             rm {comm}\n",
            cgroup.child(comm)
        );
    }
    dir.write("containers", script);
    dir.run(&format!("unshare -m nsrecord -G {} -F 999 -- bash -e containers", cgroup.path));

    assert_named(&dir, &comms, 0.8);
    for comm in comms {
        let rows = dir.rows("sym", &format!("--cgroup {}/{comm}", cgroup.path));
        assert!(share(&rows, |sym| sym != "-") >= 0.9, "{comm}: {rows:?}");
    }
}

fn binaries_on_overlayfs_resolve_and_need_nothing_from_the_host_afterwards() {
    let sandbox = RuntimeSandbox::new();
    let dir = &sandbox.dir;
    let mut script = String::new();
    for comm in ["a", "b"] {
        dir.compile_workload(&format!("lower-{comm}/app/x"), &format!("own_{comm}"), "-static");
        let root = format!("root-{comm}");
        let run = sandbox.runc_command(comm, &root, &format!("/app/x name {comm} burn 200"));
        // With its layers on two filesystems, `maps` and `stat` disagree on a file's device.
        script += &format!(
            "lower=lower-{comm} top=top-{comm}
             mkdir $top {root}
             mount -t tmpfs none $top
             mkdir $top/upper $top/work
             mount -t overlay -o lowerdir=$lower,upperdir=$top/upper,workdir=$top/work none {root}
             {run}
             umount {root} $top
             rm -r $lower\n"
        );
    }
    let recorder = dir.start_recorder(&format!("-G {} -F 999", sandbox.cgroup.path));
    sandbox.run(&script);
    recorder.stop();

    assert_named(dir, &["a", "b"], 0.9);
    assert_eq!(dir.read_isolated("report -g --format json").json(), dir.report("-g"));
}

/// Returns a directory with two builds of the workload, `a` and `b`, that differ only in one name.
fn two_builds() -> TestDir {
    let dir = TestDir::new();
    dir.compile_workload("a", "own_a", "-static");
    dir.compile_workload("b", "own_b", "-static");
    dir
}

fn a_binary_that_is_rewritten_in_place_gets_its_new_names() {
    let dir = two_builds();
    let cgroup = Cgroup::new();
    let recorder = dir.start_recorder(&format!("-G {} -F 999", cgroup.path));
    for comm in ["a", "b"] {
        // `cp` writes into the existing file, so the inode stays.
        dir.run(&format!("cp {comm} x"));
        let workload =
            dir.start_workload(&format!("join {} run ./x name {comm} burn 100 pause", cgroup.dir));
        wait_until("its samples are named", || named_samples(&dir, comm) >= 90);
        workload.finish();
    }
    recorder.stop();
    assert_named(&dir, &["a", "b"], 0.9);
}

/// Records `script`, which runs `x` as `comm` and overwrites it at once, and checks those samples.
///
/// The recorder reads binaries once a second, and now and then does so before the overwrite. Such a
/// run must have the right name, and is repeated until the overwrite comes first.
fn check_overwritten_binary(dir: &TestDir, comm: &str, prepare: &str, script: &str) {
    dir.write("script", script);
    wait_until("the binary is overwritten before it is read", || {
        dir.run(prepare);
        dir.run("nsrecord -F 999 -- sh -e script");
        let rows = assert_no_wrong_name(dir, comm, "");
        let changed = samples_in_changed_code(dir, "x", &format!("--comm {comm}"));
        let total: u64 = rows.values().sum();
        assert!(10 * (named_samples(dir, comm) + changed) >= 9 * total, "{changed}: {rows:?}");
        10 * changed >= 9 * total
    });
}

fn a_binary_that_is_overwritten_before_it_is_read_has_no_names() {
    let dir = two_builds();
    // The recorder has read `a` from this inode by the time that `b` runs.
    let script = "./x name a burn 100 sleep 1500
                  cat b >x
                  ./x name b burn 100
                  cat a >x
                  ./x name a";
    check_overwritten_binary(&dir, "b", "cp a x", script);
    assert_named(&dir, &["a"], 0.9);
}

fn a_copy_with_the_same_size_and_mtime_does_not_lend_its_names() {
    let dir = two_builds();
    assert_eq!(dir.read("a").len(), dir.read("b").len());
    let script = "./x name a burn 100
                  cp -p b x
                  sleep 1.2";
    check_overwritten_binary(&dir, "a", "touch -d @1700000000 a b; cp -p a x", script);
}

fn stripped_binaries_resolve_through_each_source() {
    /// One place in which a binary's names can be.
    struct Source {
        comm: &'static str,
        compiler_flags: &'static str,
        /// Moves the names of the binary `x` there.
        prepare: &'static str,
    }
    let sources = [
        Source { comm: "exported", compiler_flags: "-rdynamic", prepare: "strip x" },
        Source {
            comm: "mini",
            compiler_flags: "-static",
            prepare: "objcopy --only-keep-debug x mini
                      xz mini
                      strip x
                      objcopy --add-section .gnu_debugdata=mini.xz x",
        },
        Source {
            comm: "by_id",
            compiler_flags: "-static",
            prepare: "id=$(readelf -n x | sed -n 's/.*Build ID: //p')
                      by_id=usr/lib/debug/.build-id/${id:0:2}
                      mkdir -p $by_id
                      objcopy --only-keep-debug x $by_id/${id:2}.debug
                      strip x",
        },
        Source {
            comm: "linked",
            compiler_flags: "-static -Wl,--build-id=none",
            prepare: "mkdir .debug
                      objcopy --only-keep-debug x .debug/x.dbg
                      strip x
                      objcopy --add-gnu-debuglink=.debug/x.dbg x",
        },
        Source { comm: "moved", compiler_flags: "-static-pie", prepare: "true" },
    ];

    let dir = TestDir::new();
    let mut script = String::new();
    for Source { comm, compiler_flags, prepare } in &sources {
        dir.compile_workload(&format!("{comm}/x"), &format!("own_{comm}"), compiler_flags);
        dir.run(&format!("cd {comm}\n{prepare}"));
        let exec = if compiler_flags.contains("-static") {
            format!("unshare m chroot {comm} run /x")
        } else {
            format!("run {comm}/x")
        };
        script += &format!("workload {exec} name {comm} burn 100\n");
    }
    dir.write("script", script);
    dir.run("nsrecord -F 999 -- sh -e script");
    assert_named(&dir, &sources.map(|source| source.comm), 0.9);
}

fn a_stripped_function_stays_unknown_until_its_debug_file_is_given() {
    let dir = TestDir::new();
    dir.compile_workload("x", "own_x", "");
    dir.compile_workload("debug/other", "own_other", "");
    dir.run(
        "mkdir debug/deep
         objcopy --only-keep-debug x debug/deep/anything
         objcopy --strip-symbol own_x x
         nsrecord -F 999 -- ./x burn 200",
    );

    let rows = dir.rows("sym,address", "");
    assert!(share(&rows, |row| row.starts_with("-|x+0x")) > 0.9, "{rows:?}");
    assert_contains(&dir.run("nsrecord report").stdout, &["x+0x"]);
    let info = dir.run("nsrecord info").stdout;
    assert_contains(&info, &["no symbol covers the address (stripped?): x"]);
    let named = samples_where(&rows, |row| !row.starts_with('-'));
    assert_eq!(dir.info("")["symbols"]["resolved"], named);

    let rows = assert_no_wrong_name(&dir, "x", "--debug-dir debug");
    assert!(share(&rows, |sym| sym == "own_x") >= 0.9, "{rows:?}");
}

fn stubs_the_vdso_and_the_kernel_have_names() {
    const CALLED: [&str; 5] =
        ["time", "sched_getcpu", "pthread_testcancel", "syscall", "clock_gettime"];
    let mut plt_layouts = vec![""];
    if cfg!(target_arch = "x86_64") {
        plt_layouts.push("-fcf-protection -Wl,-z,ibtplt,-z,now");
    }
    let dir = TestDir::new();
    for compiler_flags in plt_layouts {
        dir.compile_workload("x", "own_x", compiler_flags);
        dir.run("nsrecord -F 4999 -- ./x library 400 emit 500000");
        let rows = dir.rows("dso,sym", "");

        let stubs: Vec<&str> =
            rows.keys().filter_map(|row| row.strip_prefix("x|")?.strip_suffix("@plt")).collect();
        assert!(!stubs.is_empty() && stubs.iter().all(|stub| CALLED.contains(stub)), "{rows:?}");

        let is_vdso_time = |row: &String| row.starts_with("[vdso]|") && row.contains("time");
        assert!(rows.keys().any(is_vdso_time), "{rows:?}");

        let mut kernel = rows.clone();
        kernel.retain(|row, _| row.starts_with("[kernel.kallsyms]"));
        assert!(share(&kernel, |row| !row.ends_with("|-")) > 0.99, "{rows:?}");
        let stacks = dir.stacks("");
        assert!(stacks.keys().flatten().any(|name| name.ends_with("sys_sched_rr_get_interval")));
    }
}

fn stripped_go_resolves_through_its_own_table() {
    const OUTERMOST: [&str; 4] = ["runtime.goexit", "runtime.main", "main.main", "main.spin"];
    let dir = TestDir::new();
    for mode in ["", "-buildmode=pie", "-buildmode=pie -ldflags='-s -w -linkmode=external'"] {
        dir.run(&format!(
            "{GO_BUILD} -ldflags='-s -w' {mode} -o x $PROJECT/tests/workloads/spin.go"
        ));
        dir.run("nsrecord -F 999 --call-graph dwarf -- ./x 300ms");
        let stacks = dir.stacks("");
        let is_expected = |stack: &Vec<String>| {
            let Some(frames) = stack.get(2..2 + OUTERMOST.len()) else { return false };
            frames.iter().zip(OUTERMOST).all(|(frame, name)| frame.starts_with(name))
        };
        assert!(share(&stacks, is_expected) > 0.7, "{mode}: {stacks:?}");
    }
}

/// Returns the command that runs `script` as pid 1, with a /tmp that disappears with it.
///
/// The script must have no single quotes. It finds the workload as `./workload`, since the new /tmp
/// hides a checkout that is under the old one, but not the working directory.
fn as_pid_1_with_private_tmp(dir: &TestDir, script: &str) -> String {
    std::fs::copy(workload_path(), dir.path("workload")).unwrap();
    format!("unshare -mpf sh -c 'mount -t tmpfs none /tmp\n{script}'")
}

fn two_containers_with_pid_1_keep_their_own_perf_maps() {
    let dir = TestDir::new();
    let first = as_pid_1_with_private_tmp(&dir, "exec ./workload name a jit own_a 200");
    let second = as_pid_1_with_private_tmp(
        &dir,
        r"exec ./workload name b jit own_b 200 fork \( name c jit own_c 1200 \)",
    );
    dir.write("both", format!("{first} &\n{second}\nwait"));
    dir.run("nsrecord -F 999 -- sh -e both");
    assert_named(&dir, &["a", "b", "c"], 0.9);
}

/// `a` and then `b` run at one address. Samples near the change cannot be told apart, and `a`'s
/// names are withdrawn, since a perf map has no times.
fn replaced_jit_code_never_takes_another_name() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_recorder(&format!("-G {} -F 199", cgroup.path));
    let steps = "name a jit own_a 300 pause jit own_a 600 name b jit own_b 100000";
    let mut workload = dir.spawn_until_pause(&as_pid_1_with_private_tmp(
        &dir,
        &format!("exec ./workload join {} {steps}", cgroup.dir),
    ));
    wait_until("the first code is named", || named_samples(&dir, "a") >= 50);
    workload.resume();
    wait_until("the second code is named", || named_samples(&dir, "b") >= 50);
    drop(workload);
    recorder.stop();

    assert_no_wrong_name(&dir, "a", "");
    assert_no_wrong_name(&dir, "b", "");
    assert!(named_samples(&dir, "b") >= 50);
    assert!(samples_in_changed_code(&dir, "[jit]", "--comm a") >= 50);
    assert_contains(&dir.run("nsrecord info").stdout, &["the code changed while it was sampled"]);
}

fn node_keeps_its_jit_names_after_its_namespaces_have_gone() {
    let dir = TestDir::new();
    dir.write(
        "container",
        "cp $PROJECT/tests/workloads/spin.js .
         mount -t tmpfs none /tmp
         cp spin.js /tmp
         cd /tmp
         exec node --perf-basic-prof spin.js 1500",
    );
    dir.run("nsrecord -F 999 --call-graph dwarf --no-runtime-frames -- unshare -mpf --mount-proc sh -e container");

    let mut stacks = dir.stacks("");
    let is_in_churn = |stack: &Vec<String>| stack.iter().any(|name| name.contains("*churn "));
    assert!(share(&stacks, is_in_churn) > 0.3, "{:?}", dir.rows("sym", ""));
    stacks.retain(|stack, _| is_in_churn(stack));
    assert!(share(&stacks, |stack| stack.iter().any(|name| name == "node::Start")) > 0.9);
}

fn a_map_that_comes_after_its_samples_is_noted() {
    let dir = TestDir::new();
    // The map is empty until long after the code has run.
    let container = as_pid_1_with_private_tmp(
        &dir,
        "(
             sleep 0.1
             mv /tmp/perf-1.map /tmp/kept
             : >/tmp/perf-1.map
             sleep 2.4
             cat /tmp/kept >/tmp/perf-1.map
         ) &
         exec ./workload name a jit own_a 300 sleep 3500",
    );
    dir.run(&format!("nsrecord -F 999 -- {container}"));
    assert_named(&dir, &["a"], 0.8);
    assert_contains(&dir.run("nsrecord report").stdout, &["written after its samples"]);
    let of_others = dir.run("nsrecord report --comm sh,sleep,mv,mount,unshare").stdout;
    assert!(!of_others.contains("written after its samples"), "{of_others}");
}

fn nothing_of_a_container_is_held_after_it_ends() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    dir.run("mkdir -p image/tmp; cp $(which workload) image/only-here");
    let recorder = dir.start_recorder(&format!("-G {} --call-graph dwarf", cgroup.path));
    let holds_a_file = || {
        let files = recorder.open_files();
        files.iter().any(|file| file.contains("only-here") || file.contains("/image"))
    };
    let container = dir.start_workload(&format!(
        "join {} chroot image run /only-here jit own 100 burn 100 pause",
        cgroup.dir
    ));
    wait_until("the binary is held", holds_a_file);
    container.finish();

    // docs/symbols.md promises three seconds.
    std::thread::sleep(Duration::from_secs(3));
    assert!(!holds_a_file(), "{:?}", recorder.open_files());
    recorder.stop();
}
