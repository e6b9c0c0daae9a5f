//! Each way to say what is sampled takes exactly that.

use crate::support::*;

crate::tests![Kernel;
    a_command_with_its_children_and_its_status,
    a_process_with_its_threads_and_children,
    a_cgroup_with_its_descendants,
    some_cpus,
    a_cgroup_that_is_made_anew_leaves_a_gap,
    an_exec_that_the_kernel_reports_as_an_exit_is_none: "setpriv",
    a_period_weighs_each_sample,
    idle_samples_are_left_out_unless_asked_for,
    a_recording_goes_through_a_pipe,
    the_library_records_and_reads,
];

fn a_command_with_its_children_and_its_status() {
    let scene = Scene::new();
    let _bystander =
        scene.work_until_pause("name bystander spawn (repeat 10000 (storm 1 sleep 1)) pause");
    let outcome = scene.sh(&format!(
        "nsrecord -e {RARE} -- sh -c 'workload name a storm 3; workload name b storm 4 sleep 50; exit 7'"
    ));
    assert_eq!((outcome.status, scene.rows("comm", "")), (7, counts([("a", 3), ("b", 4)])));
    assert!(!scene.sh("nsrecord dump").out.contains("bystander"));
}

fn a_process_with_its_threads_and_children() {
    let scene = Scene::new();
    let target = scene.work_until_pause("spawn (name child sleep 1500 storm 2) thread (name thread pause storm 3) fork (name later storm 4) name main storm 5");
    let recorder = scene.record(&format!("-p {} -e {RARE}", target.pid()));
    scene.work("name bystander storm 9");
    target.wait().ok();
    recorder.wait().ok();
    assert_eq!(
        scene.rows("comm", ""),
        counts([("child", 2), ("thread", 3), ("later", 4), ("main", 5)])
    );
}

fn a_cgroup_with_its_descendants() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let steps = format!(
        "storm 1 join {} storm 2 join {} storm 3 join {} storm 4",
        top.child("in"),
        top.child("in/deep"),
        top.child("inside")
    );
    for cgroups in [
        format!("-G {}/in", &top.path[1..]),
        format!("-a -G {0}/in/ -G {0}/in/deep", top.path),
        format!("-G {}/in", top.folder),
    ] {
        scene.sh(&format!("nsrecord {cgroups} -e {RARE} -- workload {steps}")).ok();
        assert_eq!(
            scene.rows("cgroup", ""),
            counts([(format!("{}/in", top.path), 2), (format!("{}/in/deep", top.path), 3)])
        );
    }
}

fn some_cpus() {
    let scene = Scene::new();
    scene
        .sh(&format!("nsrecord -C 1 -e {RARE} -- workload cpu 0 name moved storm 5 cpu 1 storm 6"))
        .ok();
    assert_eq!(scene.rows("cpu,comm", ""), counts([("1|moved", 6)]));
}

fn a_period_weighs_each_sample() {
    let scene = Scene::new();
    scene
        .sh(&format!("nsrecord -a -c 100 -e {RARE} --call-graph none -- workload cpu 0 storm 2000"))
        .ok();
    assert_eq!(
        scene.sh("nsrecord report -s dso --format csv").out,
        format!("event,dso,samples,period,percent,cores\n{RARE},workload,20,2000,100.0,\n")
    );
}

fn idle_samples_are_left_out_unless_asked_for() {
    let scene = Scene::new();
    scene.sh("nsrecord -a -F 999 --duration 0.3s").ok();
    assert!(!scene.rows("comm", "").contains_key("swapper"));
    wait_until("a CPU has been idle", || {
        scene.sh("nsrecord -a -F 999 --idle --duration 0.3s").status == 0
            && scene.rows("comm,pid", "").contains_key("swapper|0")
    });
}

fn a_recording_goes_through_a_pipe() {
    let report = Scene::new()
        .sh(&format!("nsrecord -e {RARE} -o - -- workload fire 8 | nsrecord report -i - -s comm --format json"))
        .json();
    assert_eq!(rows_of(&report["events"][0], "comm"), counts([("workload", 8)]));
}

fn the_library_records_and_reads() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = nsrecord::RecordOptions::new()
        .event(RARE)
        .cgroup(&top.path)
        .start(scene.path("out.bin"))
        .unwrap();
    scene.work(&format!("join {} storm 12", top.folder));
    assert_eq!(recorder.stop().map(|summary| (summary.samples, summary.lost)).unwrap(), (12, 0));
    let mut samples = Vec::new();
    let missing =
        nsrecord::Recording::open(scene.path("out.bin")).unwrap().for_each_sample(|sample| {
            samples.push((
                sample.event().to_owned(),
                sample.get(nsrecord::Key::Cgroup),
                sample.period(),
            ))
        });
    assert_eq!(
        (missing.unwrap(), samples),
        (nsrecord::Missing::default(), vec![(RARE.into(), Some(top.path.clone()), 1); 12])
    );
}

fn a_cgroup_that_is_made_anew_leaves_a_gap() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let outcome = scene.sh(&format!(
        "nsrecord -G {0} -e {RARE} -- sh -c 'rmdir {0}; mkdir {0}; sleep 0.1'",
        top.child("unit")
    ));
    assert_has(
        &(outcome.ok().err + &scene.sh("nsrecord report").out),
        &["warning: Gaps of", "# Gap of", "made anew"],
    );
}

/// A program that its user may run but not read takes the same path in the kernel as a setuid one.
fn an_exec_that_the_kernel_reports_as_an_exit_is_none() {
    let scene = Scene::new();
    let run = "setpriv --reuid=65534 env ./guarded sleep 2500 name renamed storm 5";
    scene
        .sh(&format!(
            "chmod 755 .; install -m 711 $(which workload) guarded; nsrecord -a -e {RARE} -- {run}"
        ))
        .ok();
    let net = std::fs::read_link("/proc/self/ns/net")
        .unwrap()
        .display()
        .to_string()
        .replace(|c: char| !c.is_numeric(), "");
    assert_eq!(scene.rows("comm,dso,netns", ""), counts([(format!("renamed|guarded|{net}"), 5)]));
    assert_has(
        &scene.sh(&format!("nsrecord -e {RARE} -- {}", run.replace("2500", "100"))).ok().err,
        &["setuid"],
    );
}
