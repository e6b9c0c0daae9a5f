//! `why`, on containers that were made slow in known ways and are gone when it runs.
//!
//! `tests/lab/why-trial` stages them.

use crate::common::*;
use crate::live::*;

live_tests! {
    the_true_cause_comes_first: [Root, Program("runc"), Program("pgbench"), Program("duckdb")],
    the_true_cause_comes_first_under_the_unit_on_linux_6_1: [Root, Slow],
    the_true_cause_comes_first_under_the_unit_on_linux_6_12: [Root, Slow],
}

/// A container of the trial, the kind and blocker of its first finding, and a phrase in its text.
const CAUSES: [(&str, &str, &str); 7] = [
    ("api", "throttled|-", "crunch"),
    ("orders", "neighbour|etl", "crunch"),
    ("cart", "lock|-", "checkout"),
    ("db", "lock|-", "ock"),
    ("journal", "disk|-", "commit"),
    ("search", "memory|-", "32"),
    ("cache", "oom_kill|-", "fill_cache"),
];
const UNHURT: [&str; 4] = ["bystander", "front", "web", "pool"];

fn check_findings(dir: &TestDir, input: &str) {
    let findings_of = |workload: &str| {
        let answer = dir.run(&format!("nsrecord why {workload} -i {input} --format json")).json();
        array(&answer["findings"]).to_vec()
    };
    for (workload, cause, phrase) in CAUSES {
        let findings = findings_of(workload);
        let first = findings.first().unwrap_or_else(|| panic!("{workload} has no finding"));
        assert_eq!(row_label(first, "kind,blocker"), cause, "{workload}: {findings:?}");
        assert_contains(first["text"].as_str().unwrap(), &[phrase]);
        // The command that shows more must work as it is printed.
        dir.run(first["command"].as_str().unwrap());
    }
    for workload in UNHURT {
        assert_eq!(findings_of(workload), [0; 0], "{workload}");
    }
    for finding in findings_of("") {
        let is_innocent = |name: &str| ["bystander", "batch", "orders"].contains(&name);
        assert!(!finding["blocker"].as_str().is_some_and(is_innocent), "{finding}");
    }
}

fn the_true_cause_comes_first() {
    let (dir, cgroup) = (TestDir::new(), Cgroup::new());
    dir.run("$PROJECT/tests/lab/make-why-root root && mkdir runc");
    let flags = "-F 49 --call-graph dwarf --waits";
    let recorder = dir.start_recorder(&format!("-G {} {flags} --runc-root $PWD/runc", cgroup.path));
    dir.run(&format!("RUNC_ROOT=$PWD/runc bash $PROJECT/tests/lab/why-trial {}", cgroup.path));
    recorder.stop();
    dir.run("rm -r root bundles");
    check_findings(&dir, "out.bin");
    check_other_commands(&dir);
}

fn check_other_commands(dir: &TestDir) {
    for (name, status, kills) in [("api", 0, 0), ("cache", 137, 1)] {
        let container = &dir.containers(name)[0];
        assert_eq!(number(&container["exit_status"]), status, "{container}");
        assert_eq!(number(&container["oom_kills"]), kills, "{container}");
    }

    dir.run("nsrecord export --format parquet -o fleet");
    let duckdb = |query: &str| {
        dir.write("query.sql", query);
        dir.run("duckdb -bail -list -noheader <query.sql").stdout
    };
    let page = include_str!("../../docs/fleet.md");
    let query = page.rsplit("```sql\n").next().unwrap().split("```").next().unwrap();
    let stats = dir.run("nsrecord stats --workload api --format json").json();
    let throttled = duckdb(query);
    let cells: Vec<&str> = throttled.lines().next().unwrap().split('|').collect();
    assert_eq!(cells[1..3], ["api", "0.2"]);
    let seconds = stats["rows"][0]["throttled_seconds"].as_f64().unwrap();
    assert!((cells[3].parse::<f64>().unwrap() - seconds).abs() < 1e-6, "{throttled}");

    let sum = "SELECT sum(seconds) FROM 'fleet/_waits/*/*/*.parquet' WHERE workload = 'cart'";
    let seconds = dir.wait_seconds("workload", "")["cart"];
    assert!((duckdb(sum).trim().parse::<f64>().unwrap() - seconds).abs() < 1e-6);
}

fn check_under_the_unit(vm_options: &str) {
    let dir = TestDir::new();
    dir.run(&format!(
        "lab=$PROJECT/tests/lab
         mv $($PROJECT/packaging/build-deb $(which nsrecord) .) nsrecord.deb
         $lab/make-why-root root
         tar -cf root.tar root
         $lab/vm-run-full {vm_options} -f ./nsrecord.deb -f ./root.tar -f $lab/why-trial -o . \
             $lab/why-service-trial"
    ));
    check_findings(&dir, "store");
}

fn the_true_cause_comes_first_under_the_unit_on_linux_6_1() {
    check_under_the_unit("");
}

fn the_true_cause_comes_first_under_the_unit_on_linux_6_12() {
    check_under_the_unit("-k 6.12");
}
