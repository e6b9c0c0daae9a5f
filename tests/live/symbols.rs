//! Names of functions, from every source and after their containers have gone.

use crate::runtimes::Lab;
use crate::support::*;
use std::collections::BTreeMap;

crate::tests![Kernel;
    ten_brief_containers_with_different_binaries_at_one_path,
    binaries_on_overlayfs_resolve_and_need_nothing_from_the_host_afterwards: "runc" "setpriv",
    a_binary_that_is_rewritten_in_place_gets_its_new_names,
    stripped_binaries_resolve_through_each_source: "objcopy" "xz",
    a_stripped_function_stays_unknown_until_its_debug_file_is_given: "objcopy",
    stubs_the_vdso_and_the_kernel_have_names,
    stripped_go_resolves_through_its_own_table: "go",
    two_containers_with_pid_1_keep_their_own_perf_maps,
    replaced_jit_code_never_takes_another_name,
    node_keeps_its_jit_names_after_its_namespaces_have_gone: "node",
    a_map_that_comes_after_its_samples_is_noted,
    nothing_of_a_container_is_held_after_it_ends,
];

/// Each comm's samples in functions that start with `own_` must all be in `own_COMM`, and be at least `least` of its samples.
#[track_caller]
pub fn assert_own_names(rows: &BTreeMap<String, u64>, comms: &[&str], least: f64) {
    for comm in comms {
        let own: BTreeMap<_, _> = rows
            .iter()
            .filter_map(|(row, count)| Some((row.strip_prefix(&format!("{comm}|"))?, *count)))
            .collect();
        let name = format!("own_{comm}");
        assert!(own.keys().all(|sym| !sym.starts_with("own_") || *sym == name), "{comm}: {own:?}");
        assert!(share(&own, |sym| *sym == name) >= least, "{comm}: {own:?}");
    }
}

fn ten_brief_containers_with_different_binaries_at_one_path() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let comms: Vec<String> = (0..10).map(|index| format!("c{index}")).collect();
    comms.iter().for_each(|comm| scene.compile(comm, &format!("own_{comm}"), "-static"));
    // The recorder shares the mount namespace, so a mount that it kept busy would fail the `umount`.
    let run = |comm: &String| {
        let folder = top.child(comm);
        format!(
            "mount -t tmpfs none root; mkdir root/app; cp {comm} root/app/x; workload join {folder} chroot root run /app/x name {comm} burn 50; umount root; rm {comm}\n"
        )
    };
    scene.write("containers", comms.iter().map(run).collect::<String>());
    scene
        .sh(&format!(
            "mkdir root; unshare -m nsrecord -G {} -F 999 -- bash -e containers",
            top.path
        ))
        .ok();
    assert_own_names(
        &scene.rows("comm,sym", ""),
        &comms.iter().map(String::as_str).collect::<Vec<_>>(),
        0.8,
    );
    for comm in comms {
        let rows = scene.rows("sym", &format!("--cgroup {}/{comm}", top.path));
        assert!(share(&rows, |sym| sym != "-") >= 0.9, "{comm}: {rows:?}");
    }
}

fn binaries_on_overlayfs_resolve_and_need_nothing_from_the_host_afterwards() {
    let lab = Lab::new();
    let mut script = String::new();
    for comm in ["a", "b"] {
        lab.scene.compile(&format!("lower-{comm}/app/x"), &format!("own_{comm}"), "-static");
        // With its layers on two filesystems, `maps` and `stat` disagree on the device.
        script += &format!(
            "mkdir top-{comm} root-{comm}; mount -t tmpfs none top-{comm}; mkdir top-{comm}/{{upper,work}}
             mount -t overlay -o lowerdir=lower-{comm},upperdir=top-{comm}/upper,workdir=top-{comm}/work none root-{comm}
             {}; umount root-{comm} top-{comm}; rm -r lower-{comm}\n",
            lab.runc(comm, &format!("root-{comm}"), &format!("/app/x name {comm} burn 200"))
        );
    }
    let recorder = lab.scene.record(&format!("-G {} -F 999", lab.top.path));
    lab.sh(&script).ok();
    recorder.stop();
    assert_own_names(&lab.scene.rows("comm,sym", ""), &["a", "b"], 0.9);
    let report = "nsrecord report -g --format json";
    lab.scene.write("alone", format!("cp $(which nsrecord) .; chmod a+rx . *; mount -t tmpfs none /proc; mount -t tmpfs none /sys; setpriv --reuid=65534 ./{report}"));
    assert_eq!(lab.scene.sh("unshare -m bash -e alone").json(), lab.scene.sh(report).json());
}

fn a_binary_that_is_rewritten_in_place_gets_its_new_names() {
    let scene = Scene::new();
    ["a", "b"].iter().for_each(|comm| scene.compile(comm, &format!("own_{comm}"), "-static"));
    scene.sh("nsrecord -F 999 -- sh -c 'cp a x; ./x name a burn 100 sleep 1500; cat b >x; ./x name b burn 100; cat a >x; ./x name a'").ok();
    let rows = scene.rows("comm,sym", "");
    assert_own_names(&rows, &["a"], 0.9);
    // It was overwritten before it was read, so it may have no name, but never the other's.
    assert_own_names(&rows, &["b"], 0.0);
    scene
        .sh("touch -d @1700000000 a b; cp -p a x; nsrecord -F 999 -- sh -c './x name a burn 100; cp -p b x; sleep 1.2'")
        .ok();
    assert_own_names(&scene.rows("comm,sym", ""), &["a"], 0.0);
}

fn stripped_binaries_resolve_through_each_source() {
    let scene = Scene::new();
    let sources = [
        ("exported", "-rdynamic", "strip x"),
        (
            "mini",
            "-static",
            "objcopy --only-keep-debug x mini; xz mini; strip x; objcopy --add-section .gnu_debugdata=mini.xz x",
        ),
        (
            "by_id",
            "-static",
            "id=$(readelf -n x | sed -n 's/.*Build ID: //p'); folder=usr/lib/debug/.build-id/${id:0:2}; mkdir -p $folder; objcopy --only-keep-debug x $folder/${id:2}.debug; strip x",
        ),
        (
            "linked",
            "-static -Wl,--build-id=none",
            "mkdir .debug; objcopy --only-keep-debug x .debug/x.dbg; strip x; objcopy --add-gnu-debuglink=.debug/x.dbg x",
        ),
        ("moved", "-static-pie", "true"),
    ];
    let mut script = String::new();
    for (comm, flags, prepare) in sources {
        scene.compile(&format!("{comm}/x"), &format!("own_{comm}"), flags);
        scene.sh(&format!("cd {comm}; {prepare}")).ok();
        let start = if flags.contains("-static") {
            format!("unshare m chroot {comm} run /x")
        } else {
            format!("run {comm}/x")
        };
        script += &format!("workload {start} name {comm} burn 100\n");
    }
    scene.write("all", script);
    scene.sh("nsrecord -F 999 -- sh -e all").ok();
    assert_own_names(&scene.rows("comm,sym", ""), &sources.map(|source| source.0), 0.9);
}

fn a_stripped_function_stays_unknown_until_its_debug_file_is_given() {
    let scene = Scene::new();
    scene.compile("x", "own_x", "");
    scene.compile("debug/other", "own_other", "");
    scene.sh("mkdir debug/deep; objcopy --only-keep-debug x debug/deep/anything; objcopy --strip-symbol own_x x; nsrecord -F 999 -- ./x burn 200").ok();
    let rows = scene.rows("sym,address", "");
    assert!(share(&rows, |row| row.starts_with("-|x+0x")) > 0.9, "{rows:?}");
    assert_has(
        &scene.sh("nsrecord report; nsrecord info").out,
        &["x+0x", "no symbol covers the address (stripped?): x"],
    );
    let symbols = &scene.sh("nsrecord info --format json").json()["symbols"];
    assert_eq!(
        symbols["resolved"],
        rows.iter().filter(|(row, _)| !row.starts_with('-')).map(|row| row.1).sum::<u64>()
    );
    assert_own_names(&scene.rows("comm,sym", "--debug-dir debug"), &["x"], 0.9);
}

fn stubs_the_vdso_and_the_kernel_have_names() {
    let scene = Scene::new();
    for flags in ["", "-fcf-protection -Wl,-z,ibtplt,-z,now"]
        .into_iter()
        .take(if cfg!(target_arch = "x86_64") { 2 } else { 1 })
    {
        scene.compile("x", "own_x", flags);
        scene.sh("nsrecord -F 4999 -- ./x library 400 storm 500000").ok();
        let rows = scene.rows("dso,sym", "");
        let stubs: Vec<&str> =
            rows.keys().filter_map(|row| row.strip_prefix("x|")?.strip_suffix("@plt")).collect();
        let called = ["time", "sched_getcpu", "pthread_testcancel", "syscall", "clock_gettime"];
        assert!(!stubs.is_empty() && stubs.iter().all(|stub| called.contains(stub)), "{rows:?}");
        assert!(
            rows.keys().any(|row| row.starts_with("[vdso]|") && row.contains("time")),
            "{rows:?}"
        );
        let kernel = rows.iter().filter(|(row, _)| row.starts_with("[kernel.kallsyms]"));
        assert!(share(kernel, |row| !row.ends_with("|-")) > 0.99, "{rows:?}");
        assert!(
            scene
                .stacks("")
                .keys()
                .flatten()
                .any(|name| name.ends_with("sys_sched_rr_get_interval"))
        );
    }
}

fn stripped_go_resolves_through_its_own_table() {
    let scene = Scene::new();
    for mode in ["", "-buildmode=pie", "-buildmode=pie -ldflags='-s -w -linkmode=external'"] {
        scene
            .sh(&format!(
                "GOCACHE={}/go go build -ldflags='-s -w' {mode} -o x $PROJECT/tests/workloads/spin.go",
                env!("CARGO_TARGET_TMPDIR")
            ))
            .ok();
        scene.sh("nsrecord -F 999 --call-graph dwarf -- ./x 300ms").ok();
        let stacks = scene.stacks("");
        let expected = ["runtime.goexit", "runtime.main", "main.main", "main.spin"];
        let is_expected = |stack: &Vec<String>| {
            stack.get(2..6).is_some_and(|frames| {
                frames.iter().zip(expected).all(|(frame, name)| frame.starts_with(name))
            })
        };
        assert!(share(&stacks, is_expected) > 0.7, "{mode}: {stacks:?}");
    }
}

/// Runs the workload as pid 1, with a /tmp of its own that goes with it.
pub fn in_own_tmp(steps: &str) -> String {
    format!("unshare -mpf sh -c 'mount -t tmpfs none /tmp; exec {} {steps}'", workload())
}

fn two_containers_with_pid_1_keep_their_own_perf_maps() {
    let scene = Scene::new();
    scene.write(
        "both",
        format!(
            "{} & {}; wait",
            in_own_tmp("name a jit own_a 200"),
            in_own_tmp("name b jit own_b 200 fork \\( name c jit own_c 1200 \\)")
        ),
    );
    scene.sh("nsrecord -F 999 -- sh -e both").ok();
    assert_own_names(&scene.rows("comm,sym", ""), &["a", "b", "c"], 0.9);
}

fn replaced_jit_code_never_takes_another_name() {
    let scene = Scene::new();
    scene
        .sh(&format!(
            "nsrecord -F 199 -- {}",
            in_own_tmp("name a jit own_a 1200 name b jit own_b 1200")
        ))
        .ok();
    let rows = scene.rows("comm,sym", "");
    assert_own_names(&rows, &["a", "b"], 0.0);
    assert_has(&scene.sh("nsrecord info").out, &["the code changed while it was sampled"]);
}

fn node_keeps_its_jit_names_after_its_namespaces_have_gone() {
    let scene = Scene::new();
    let node = "mount -t tmpfs none /tmp; cd /tmp; exec node --perf-basic-prof $PROJECT/tests/workloads/spin.js 1500";
    scene
        .sh(&format!(
            "nsrecord -F 999 --call-graph dwarf -- unshare -mpf --mount-proc sh -c '{node}'"
        ))
        .ok();
    let stacks = scene.stacks("");
    let spins =
        stacks.iter().filter(|(stack, _)| stack.iter().any(|name| name.contains("*churn ")));
    assert!(
        share(&stacks, |stack| stack.iter().any(|name| name.contains("*churn "))) > 0.3,
        "{:?}",
        scene.rows("sym", "")
    );
    assert!(share(spins, |stack| stack.iter().any(|name| name == "node::Start")) > 0.9);
}

fn a_map_that_comes_after_its_samples_is_noted() {
    let scene = Scene::new();
    // The map is hidden until long after the code has run.
    let steps = format!(
        "mount -t tmpfs none /tmp; (sleep 0.1; mv /tmp/perf-1.map /tmp/kept; : >/tmp/perf-1.map; sleep 2.4; cat /tmp/kept >/tmp/perf-1.map) & exec {} name a jit own_a 300 sleep 3500",
        workload()
    );
    scene.sh(&format!("nsrecord -F 999 -- unshare -mpf sh -c '{steps}'")).ok();
    assert_own_names(&scene.rows("comm,sym", ""), &["a"], 0.8);
    assert_has(&scene.sh("nsrecord report").out, &["written after its samples"]);
}

fn nothing_of_a_container_is_held_after_it_ends() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    scene.sh("mkdir -p image/tmp; cp $(which workload) image/only-here").ok();
    let recorder = scene.record(&format!("-G {} --call-graph dwarf", top.path));
    let holds = || {
        recorder
            .open_files()
            .iter()
            .any(|file| file.contains("only-here") || file.contains("/image"))
    };
    let container = scene.work_until_pause(&format!(
        "join {} chroot image run /only-here jit own 100 burn 100 pause",
        top.folder
    ));
    wait_until("the binary is held", holds);
    container.wait().ok();
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(!holds(), "{:?}", recorder.open_files());
    recorder.stop();
}
