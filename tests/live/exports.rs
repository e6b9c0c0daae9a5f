//! pprof and Parquet, each with its real reader, and the DaemonSet's container.

use crate::runtimes::Lab;
use crate::support::*;
use std::collections::BTreeMap;

crate::tests![Kernel;
    pprof_gives_our_counts: "go",
    duckdb_gives_our_counts_for_several_hosts: "duckdb",
    exporting_again_adds_only_what_is_new: "duckdb",
    an_intact_copy_fills_in_what_damage_took,
    a_failed_export_leaves_no_file,
    the_daemon_sets_container_names_its_neighbours: "podman" "runc",
];

/// Each needs a large download from PyPI.
pub mod more {
    use crate::support::*;

    crate::tests![Kernel Patience; clickhouse_and_spark_give_our_counts: "java", the_daemon_set_is_valid];

    fn python_with(scene: &Scene, packages: &str) -> String {
        let folder = format!("{}/python", env!("CARGO_TARGET_TMPDIR"));
        scene.sh(&format!("[ -d {folder} ] || python3 -m venv {folder}; {folder}/bin/pip -q install {packages}")).ok();
        format!("{folder}/bin")
    }

    fn clickhouse_and_spark_give_our_counts() {
        let scene = Scene::new();
        let (bin, expected) = (python_with(&scene, "chdb pyspark"), super::fleet(&scene));
        let columns = "host, container, comm, coalesce(sym, '-'), count(*)";
        let clickhouse = format!(
            "import chdb; print(chdb.query(\"SELECT {columns} FROM file('fleet/*/*/*.parquet') WHERE event = 'cpu-clock' GROUP BY ALL SETTINGS use_hive_partitioning = 1\", 'TSVRaw'))"
        );
        let spark = format!(
            "from pyspark.sql import SparkSession
spark = SparkSession.builder.master('local[1]').config('spark.ui.enabled', 'false').config('spark.driver.host', '127.0.0.1').getOrCreate()
spark.read.parquet('fleet').createTempView('samples')
for row in spark.sql(\"SELECT {columns} FROM samples WHERE event = 'cpu-clock' AND year(time) > 2000 AND size(stack) > 0 GROUP BY ALL\").collect(): print(*row, sep='\\t')"
        );
        for program in [clickhouse, spark] {
            scene.write("query.py", program);
            assert_eq!(
                super::parse(
                    &scene.sh(&format!("{bin}/python query.py")).ok().out.replace('\t', "|")
                ),
                expected
            );
        }
    }

    fn the_daemon_set_is_valid() {
        let scene = Scene::new();
        let bin = python_with(&scene, "kubernetes-validate");
        scene
            .sh(&format!("{bin}/kubernetes-validate --strict $PROJECT/packaging/daemonset.yaml"))
            .ok();
    }
}

/// Lines of values that end in a count.
fn parse(lines: &str) -> BTreeMap<String, u64> {
    lines
        .lines()
        .filter_map(|line| line.rsplit_once('|'))
        .map(|(row, count)| (row.into(), count.parse().unwrap()))
        .collect()
}

fn duckdb(scene: &Scene, query: &str) -> String {
    scene.write(
        "query.sql",
        format!("CREATE VIEW samples AS FROM read_parquet('fleet/*/*/*.parquet', hive_partitioning = true);\n{query}"),
    );
    scene.sh("duckdb -bail -list -noheader <query.sql").ok().out
}

/// Records the pod `shop/cart-0` and the container `web` into a store.
fn record_host(scene: &Scene, host: &str, burn: u32) {
    let top = Cgroup::new();
    let pod = serde_json::json!({"io.kubernetes.pod.name": "cart-0", "io.kubernetes.pod.namespace": "shop", "io.kubernetes.container.name": "app"});
    let folders = [("a", "web", serde_json::json!({})), ("b", "k8s", pod)].map(|(digit, name, labels)| {
        let config = serde_json::json!({"Name": name, "Config": {"Image": "shop/web:1.4", "Labels": labels}});
        scene.write(&format!("docker/containers/{}/config.v2.json", digit.repeat(64)), config.to_string());
        top.child(&format!("docker-{}.scope", digit.repeat(64)))
    });
    let work = format!(
        "workload name front join {} storm 7 burn {burn} name back join {} nested 100",
        folders[0], folders[1]
    );
    let flags = format!(
        "-G {} -F 999 -e cpu-clock,{RARE} --docker-root $PWD/docker --rotate 100ms",
        top.path
    );
    scene.sh(&format!("nsrecord {flags} --hostname '{host}' --dir 'stores/{host}' -- {work}")).ok();
}

/// Exports three hosts' stores at once, and gives our own counts.
fn fleet(scene: &Scene) -> BTreeMap<String, u64> {
    [("node-1", 100), ("node-2.example", 150), ("node_3", 200)]
        .iter()
        .for_each(|(host, burn)| record_host(scene, host, *burn));
    let inputs = "$(printf -- '-i %s ' stores/*)";
    scene.sh(&format!("nsrecord export --format parquet -o fleet {inputs}")).ok();
    scene.rows("host,container,comm,sym", inputs)
}

fn pprof_gives_our_counts() {
    let scene = Scene::new();
    record_host(&scene, "one", 150);
    scene.sh("nsrecord export -i stores/one --format pprof -o profile.pb.gz").ok();
    let pprof =
        |flags: &str| scene.sh(&format!("HOME=$PWD go tool pprof {flags} profile.pb.gz")).ok().out;
    let focuses = [
        ("", ""),
        ("-tagfocus container=web", "--container web"),
        ("-tagfocus pod=cart-0", "--pod cart-0"),
        ("-tagfocus namespace=shop", "--pod shop/*"),
        ("-tagfocus comm=front", "--comm front"),
        ("-tagfocus cgroup=docker-b", "--cgroup */docker-b*"),
    ];
    for (focus, filter) in focuses {
        let top =
            pprof(&format!("-top -nodefraction 0 -nodecount 9999 -sample_index samples {focus}"));
        let rows = top
            .lines()
            .skip_while(|line| !line.contains("flat%"))
            .skip(1)
            .map(|line| line.split_whitespace().collect::<Vec<_>>());
        let theirs = counts(
            rows.filter(|row| row[0] != "0" && !row[5].starts_with('['))
                .map(|row| (row[5], row[0].parse().unwrap())),
        );
        let mut ours = scene.rows("sym", &format!("-i stores/one {filter}"));
        ours.remove("-");
        assert!(theirs == ours && ours["burn_cycles"] > 50, "{focus}: {top}\n{ours:?}");
    }
    let build_id = scene.sh("readelf -n $(which workload) | sed -n 's/.*Build ID: //p'").out;
    assert_has(&pprof("-raw"), &["samples/count cpu/nanoseconds", build_id.trim(), RARE]);
}

fn duckdb_gives_our_counts_for_several_hosts() {
    let scene = Scene::new();
    let expected = fleet(&scene);
    assert_eq!(
        parse(&duckdb(
            &scene,
            "SELECT host, container, comm, coalesce(sym, '-'), count(*) FROM samples WHERE event = 'cpu-clock' GROUP BY ALL;"
        )),
        expected
    );
    let stacks = duckdb(
        &scene,
        "SELECT list_reverse(stack).list_aggregate('string_agg', ';'), count(*) FROM samples WHERE event = 'cpu-clock' AND host = 'node-1' AND sym = 'burn_cycles' GROUP BY ALL;",
    );
    let folded = scene
        .stacks("-i stores/node-1 --event cpu-clock -s ''")
        .into_iter()
        .filter(|(stack, _)| stack.last().unwrap() == "burn_cycles");
    assert_eq!(
        parse(&stacks),
        counts(folded.map(|(stack, count)| (stack.join(";").replace("[incomplete];", ""), count)))
    );
    assert_eq!(
        duckdb(
            &scene,
            "SELECT count(*) FROM samples WHERE epoch_us(time) != time_ns // 1000 OR date != (time_ns // 86400000000000)::INT + DATE '1970-01-01';"
        ),
        "0\n"
    );

    let page = include_str!("../../docs/fleet.md");
    let queries: Vec<&str> =
        page.split("```sql\n").skip(2).map(|block| block.split("```").next().unwrap()).collect();
    assert_has(&duckdb(&scene, queries[0]), &["burn_cycles|"]);
    assert_eq!(
        duckdb(&scene, queries[1])
            .lines()
            .filter(|line| line.contains("shop/cart-0/app"))
            .count()
            .min(1),
        1
    );

    scene.sh("nsrecord -a --hostname '../a b' --duration 0.1s --idle; nsrecord export --format parquet -o fleet").ok();
    assert_eq!(
        duckdb(&scene, "SELECT DISTINCT host FROM samples WHERE host LIKE '.%';"),
        "../a b\n"
    );
}

fn exporting_again_adds_only_what_is_new() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-G {} -e {RARE} --dir store --rotate 2500ms", top.path));
    let export = |more: &str| {
        scene.sh(&format!("nsrecord export -i store --format parquet -o fleet {more}")).ok().err
    };
    for round in 1..=4 {
        let fired = scene.work(&format!(
            "join {} name round-{round} fire {round} sleep 20 storm 10",
            top.folder
        ));
        wait_until("it is stored", || {
            scene.rows("comm", "-i store").get(&format!("round-{round}")) == Some(&(round + 10))
        });
        let end =
            jiff::Timestamp::from_nanosecond(fired[0]["to"].as_i64().unwrap().into()).unwrap();
        assert_has(&export(&format!("--until {end}")), &[&format!("added {round} sample")]);
        assert_has(&export(""), &["added 10 samples"]);
    }
    recorder.stop();
    let files = scene.sh("find fleet").out;
    assert_has(&export(""), &["added 0 samples"]);
    assert_eq!(scene.sh("find fleet").out, files);
    assert_eq!(
        parse(&duckdb(&scene, "SELECT comm, count(*) FROM samples GROUP BY ALL;")),
        scene.rows("comm", "-i store")
    );
    scene
        .sh("nsrecord export -i store --format parquet -o fleet --comm round-1")
        .fails(2, &["other filters"]);
}

fn an_intact_copy_fills_in_what_damage_took() {
    let scene = Scene::new();
    scene
        .sh(&format!("nsrecord -e {RARE} -- workload repeat 3 \\( storm 1000 sleep 1000 \\)"))
        .ok();
    let whole = std::fs::read(scene.path("out.bin")).unwrap();
    let mut timelines =
        (0..whole.len()).filter(|&at| whole[at..].starts_with(b"\x89NSREC") && whole[at + 11] == 4);
    let middle = timelines.nth(2).unwrap();
    for place in [20, 70] {
        let mut damaged = whole.clone();
        damaged[middle + place] ^= 1;
        scene.write("damaged.bin", damaged);
        let added = |input: &str| {
            scene
                .sh(&format!("nsrecord export --format parquet -o fleet-{place} -i {input}"))
                .ok()
                .err
        };
        assert_has(&added("damaged.bin"), &["added 2,000 samples"]);
        assert_has(&added("out.bin"), &["added 1,000 samples"]);
    }
    assert_has(
        &scene.sh("nsrecord report -i out.bin -i out.bin").out,
        &["6,000 samples", "more than once"],
    );
}

fn a_failed_export_leaves_no_file() {
    let scene = Scene::new();
    scene.sh(&format!("nsrecord -e {RARE} -- workload noise 50000; mkdir small")).ok();
    for format in ["folded", "flamegraph", "pprof", "perf", "parquet"] {
        let script = format!(
            "mount -t tmpfs -o size=4k none small; echo old >small/kept; nsrecord export --format {format} -o small/{} || echo failed; find small -type f | xargs cat",
            if format == "parquet" { "new" } else { "kept" }
        );
        let outcome = scene.sh(&format!("unshare -m sh -ec '{script}'"));
        assert_eq!(outcome.out, "failed\nold\n", "{format}");
        assert_has(&outcome.err, &["No space left"]);
    }
}

/// The flags, capabilities and mounts are read from the manifest, so that the two cannot drift apart.
fn the_daemon_sets_container_names_its_neighbours() {
    let (lab, manifest) = (Lab::new(), include_str!("../../packaging/daemonset.yaml"));
    let list = |key: &str| -> Vec<String> {
        let items = manifest.split_once(&format!("{key}: [")).unwrap().1.split_once(']').unwrap().0;
        items.split(',').map(|item| item.trim().trim_matches('"').to_owned()).collect()
    };
    assert_has(
        manifest,
        &[
            "hostPID: true",
            "readOnlyRootFilesystem: true",
            "mountPath: /host",
            "mountPropagation: HostToContainer",
            "mountPath: /var/lib/nsrecord",
        ],
    );
    let podman = "podman --root $PWD/data --runtime runc --cgroup-manager cgroupfs --events-backend none --storage-driver overlay";
    let pack = "mkdir -p agent store; install -Ds $(which nsrecord) agent/usr/bin/nsrecord; ldd $(which nsrecord) | grep -o '/[^ ]*' | xargs cp -L --parents -t agent";
    lab.sh(&format!("{pack}; tar -cC agent . | {podman} import -q - localhost/nsrecord")).ok();
    let flags = format!(
        "--rm --network none --pull never --ulimit nofile=4096 --ulimit nproc=1024 --cgroup-parent {}/libpod_parent --pid host --cgroupns private --read-only \
         --cap-drop all --cap-add {} --security-opt no-new-privileges --security-opt seccomp=unconfined --security-opt apparmor=unconfined -v /:/host:ro,rslave -v $PWD/store:/var/lib/nsrecord",
        lab.top.path,
        list("add").join(",")
    );
    // Stacks are copied only of the test's own workloads.
    let (arguments, own) = (
        list("args").join(" ").replace("$(NODE_NAME)", "node-7"),
        format!("-G {} -F 499 --runc-root $PWD/runc", lab.top.path),
    );
    let mut older = lab.spawn(&lab.runc("older", "root", "/workload pause nested 200"));
    older.await_line("paused");
    let _agent = lab.spawn(&format!(
        "exec {podman} run --name agent {flags} localhost/nsrecord /usr/bin/nsrecord {arguments} {own} 2>agent.log"
    ));
    wait_until("it records", || {
        assert!(
            !lab.scene.sh("cat agent.log").out.contains("rror"),
            "{}",
            lab.scene.sh("cat agent.log").out
        );
        lab.scene.sh("nsrecord info -i store").status == 0
    });
    older.wait().ok();
    lab.sh(&format!("{}; {podman} stop agent", lab.runc("newer", "root", "/workload nested 200")))
        .ok();
    let rows = lab.scene.rows("host,container,sym", "-i store");
    assert!(
        rows["node-7|older|burn_cycles"] > 50 && rows["node-7|newer|burn_cycles"] > 50,
        "{rows:?}"
    );
    assert!(
        lab.scene
            .stacks("-i store --container newer")
            .keys()
            .any(|stack| crate::stacks::passes_through(stack, &["_start", "recurse", "burn"]))
    );
    assert_eq!(
        lab.scene.sh("nsrecord info -i store --format json").json()["notices"],
        serde_json::json!([])
    );
}
