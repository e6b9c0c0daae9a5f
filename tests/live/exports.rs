//! Exports of real recordings, read by pprof, DuckDB, ClickHouse and Spark.

use crate::common::*;
use crate::live::*;
use serde_json::json;

live_tests! {
    pprof_has_our_counts: [Root, Program("go")],
    duckdb_has_our_counts_for_several_hosts: [Root, Program("duckdb")],
    duckdb_has_our_stacks_and_times: [Root, Program("duckdb")],
    the_queries_of_the_fleet_page_work: [Root, Program("duckdb")],
    duckdb_reads_back_a_host_name_that_is_no_file_name: [Root, Program("duckdb")],
    clickhouse_and_spark_have_our_counts: [Root, Slow, Program("java")],
    exporting_again_adds_only_what_is_new: [Root, Program("duckdb")],
    an_intact_copy_fills_in_what_damage_took: [Root],
    a_failed_export_leaves_no_file: [Root],
}

/// The columns that match the rows which [`export_fleet`] returns.
const FLEET_COLUMNS: &str = "host, container, comm, coalesce(sym, '-'), count(*)";

/// Returns the counts in lines of values that are separated by `|` and end in a count.
fn parse_counts(lines: &str) -> Counts {
    let rows = lines.lines().filter_map(|line| line.rsplit_once('|'));
    counts(rows.map(|(label, count)| (label, count.parse().unwrap())))
}

/// Runs `query` in DuckDB, in which the view `samples` is the Parquet directory `fleet`.
fn duckdb(dir: &TestDir, query: &str) -> String {
    let view = "CREATE VIEW samples AS \
                FROM read_parquet('fleet/*/*/*.parquet', hive_partitioning = true);";
    dir.write("query.sql", format!("{view}\n{query}"));
    dir.run("duckdb -bail -list -noheader <query.sql").stdout
}

/// Records the container `web` and the pod `shop/cart-0` into the store `stores/HOST`.
fn record_host(dir: &TestDir, host: &str, web_millis: u32) {
    let cgroup = Cgroup::new();
    let create_container = |id: String, name: &str, labels| {
        let config = json!({"Name": name, "Config": {"Image": "shop/web:1.4", "Labels": labels}});
        dir.write(&format!("docker/containers/{id}/config.v2.json"), config.to_string());
        cgroup.child(&format!("docker-{id}.scope"))
    };
    let pod_labels = json!({
        "io.kubernetes.pod.name": "cart-0",
        "io.kubernetes.pod.namespace": "shop",
        "io.kubernetes.container.name": "app",
    });
    let web = create_container("a".repeat(64), "web", json!({}));
    let pod = create_container("b".repeat(64), "k8s_app_cart-0_shop_1_0", pod_labels);
    dir.run(&format!(
        "nsrecord -G {} -F 999 -e cpu-clock,{MARKER_TRACEPOINT} --docker-root $PWD/docker \
             --hostname {host} --dir stores/{host} --rotate 100ms -- \
             workload name front join {web} emit 7 burn {web_millis} \
             name back join {pod} nested 100",
        cgroup.path
    ));
}

/// Exports the stores of three hosts to `fleet`, and returns nsrecord's own rows for them.
fn export_fleet(dir: &TestDir) -> Counts {
    let mut inputs = String::new();
    for (host, web_millis) in [("node-1", 100), ("node-2.example", 150), ("node_3", 200)] {
        record_host(dir, host, web_millis);
        inputs += &format!(" -i stores/{host}");
    }
    dir.run(&format!("nsrecord export --format parquet -o fleet {inputs}"));
    dir.rows("host,container,comm,sym", &inputs)
}

/// Returns the samples by function in the output of `pprof -top`, without unnamed code.
fn parse_pprof_top(top: &str) -> Counts {
    let mut rows = Counts::new();
    for line in top.lines().skip_while(|line| !line.contains("flat%")).skip(1) {
        let cells: Vec<&str> = line.split_whitespace().collect();
        let flat = cells[0].parse().unwrap();
        let function = cells[5];
        if flat > 0 && !function.starts_with('[') {
            rows.insert(function.to_owned(), flat);
        }
    }
    rows
}

fn pprof_has_our_counts() {
    let dir = TestDir::new();
    record_host(&dir, "one", 150);
    dir.run("nsrecord export -i stores/one --format pprof -o profile.pb.gz");
    let pprof =
        |flags: &str| dir.run(&format!("HOME=$PWD go tool pprof {flags} profile.pb.gz")).stdout;

    for (pprof_filter, our_filter) in [
        ("", ""),
        ("-tagfocus container=web", "--container web"),
        ("-tagfocus pod=cart-0", "--pod cart-0"),
        ("-tagfocus namespace=shop", "--pod shop/*"),
        ("-tagfocus comm=front", "--comm front"),
        ("-tagfocus cgroup=docker-b", "--cgroup */docker-b*"),
    ] {
        let all_rows = "-top -nodefraction 0 -nodecount 9999 -sample_index samples";
        let top = pprof(&format!("{all_rows} {pprof_filter}"));
        let mut ours = dir.rows("sym", &format!("-i stores/one {our_filter}"));
        ours.remove("-");
        assert_eq!(parse_pprof_top(&top), ours, "{pprof_filter}: {top}");
        assert!(ours["burn_cycles"] > 50, "{pprof_filter}: {ours:?}");
    }

    let build_id = dir.run("readelf -n $(which workload) | sed -n 's/.*Build ID: //p'").stdout;
    let expected = ["samples/count cpu/nanoseconds", build_id.trim(), MARKER_TRACEPOINT];
    assert_contains(&pprof("-raw"), &expected);
}

fn duckdb_has_our_counts_for_several_hosts() {
    let dir = TestDir::new();
    let expected = export_fleet(&dir);
    let query =
        format!("SELECT {FLEET_COLUMNS} FROM samples WHERE event = 'cpu-clock' GROUP BY ALL;");
    assert_eq!(parse_counts(&duckdb(&dir, &query)), expected);
}

fn duckdb_has_our_stacks_and_times() {
    let dir = TestDir::new();
    export_fleet(&dir);

    let mut expected = Counts::new();
    for (stack, count) in dir.stacks("-i stores/node-1 --event cpu-clock -s ''") {
        if stack.last().unwrap() == "burn_cycles" {
            expected.insert(stack.join(";").replace("[incomplete];", ""), count);
        }
    }
    let stacks = duckdb(
        &dir,
        "SELECT list_reverse(stack).list_aggregate('string_agg', ';'), count(*)
         FROM samples
         WHERE event = 'cpu-clock' AND host = 'node-1' AND sym = 'burn_cycles'
         GROUP BY ALL;",
    );
    assert!(!expected.is_empty());
    assert_eq!(parse_counts(&stacks), expected);

    let rows_whose_times_disagree = duckdb(
        &dir,
        "SELECT count(*)
         FROM samples
         WHERE epoch_us(time) != time_ns // 1000
            OR date != (time_ns // 86400000000000)::INT + DATE '1970-01-01';",
    );
    assert_eq!(rows_whose_times_disagree, "0\n");
}

fn the_queries_of_the_fleet_page_work() {
    let dir = TestDir::new();
    export_fleet(&dir);
    let page = include_str!("../../docs/fleet.md");
    let blocks = page.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    // The first block creates the view.
    let queries: Vec<&str> = blocks.skip(1).collect();
    assert_contains(&duckdb(&dir, queries[0]), &["burn_cycles|"]);
    assert_contains(&duckdb(&dir, queries[1]), &["shop/cart-0/app"]);
}

fn duckdb_reads_back_a_host_name_that_is_no_file_name() {
    let dir = TestDir::new();
    export_fleet(&dir);
    dir.run(
        "nsrecord -a --hostname '../a b' --duration 0.1s --idle
         nsrecord export --format parquet -o fleet",
    );
    let hosts = duckdb(&dir, "SELECT DISTINCT host FROM samples WHERE host LIKE '.%';");
    assert_eq!(hosts, "../a b\n");
}

/// Each program prints the result of a query for the columns in its argument, with tabs.
const CLICKHOUSE_PROGRAM: &str = r#"
import sys
import chdb
query = f"""
    SELECT {sys.argv[1]} FROM file('fleet/*/*/*.parquet')
    WHERE event = 'cpu-clock'
    GROUP BY ALL SETTINGS use_hive_partitioning = 1"""
print(chdb.query(query, 'TSVRaw'))
"#;
const SPARK_PROGRAM: &str = r#"
import sys
from pyspark.sql import SparkSession
builder = SparkSession.builder.master('local[1]')
builder = builder.config('spark.ui.enabled', 'false').config('spark.driver.host', '127.0.0.1')
spark = builder.getOrCreate()
spark.read.parquet('fleet').createTempView('samples')
query = f"""
    SELECT {sys.argv[1]} FROM samples
    WHERE event = 'cpu-clock' AND year(time) > 2000 AND size(stack) > 0
    GROUP BY ALL"""
for row in spark.sql(query).collect():
    print(*row, sep='\t')
"#;

fn clickhouse_and_spark_have_our_counts() {
    let dir = TestDir::new();
    let bin = dir.pip_install("chdb pyspark");
    let expected = export_fleet(&dir);
    for program in [CLICKHOUSE_PROGRAM, SPARK_PROGRAM] {
        dir.write("query.py", program);
        let rows = dir.run(&format!(r#"{bin}/python query.py "{FLEET_COLUMNS}""#)).stdout;
        assert_eq!(parse_counts(&rows.replace('\t', "|")), expected);
    }
}

fn exporting_again_adds_only_what_is_new() {
    const EXPORT: &str = "nsrecord export -i store --format parquet -o fleet";
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let export = |args: &str| dir.run(&format!("{EXPORT} {args}")).stderr;
    let recorder =
        dir.start_marker_recorder(&format!("-G {} --dir store --rotate 2500ms", cgroup.path));
    for round in 1..=4 {
        let comm = format!("round-{round}");
        let steps = format!("join {} name {comm} emit_logged {round} sleep 20 emit 10", cgroup.dir);
        let emitted = dir.run_workload(&steps);
        wait_until("the hits are stored", || {
            dir.rows("comm", "-i store").get(&comm) == Some(&(round + 10))
        });
        let end = jiff::Timestamp::from_nanosecond(number(&emitted[0]["to"]).into()).unwrap();
        assert_contains(&export(&format!("--until {end}")), &[&format!("added {round} sample")]);
        assert_contains(&export(""), &["added 10 samples"]);
    }
    recorder.stop();

    // The recorder has read its counters once more as it stopped.
    assert_contains(&export(""), &["added 0 samples"]);
    let files = dir.run("find fleet").stdout;
    assert_contains(&export(""), &["added 0 samples"]);
    assert_eq!(dir.run("find fleet").stdout, files);
    let exported = duckdb(&dir, "SELECT comm, count(*) FROM samples GROUP BY ALL;");
    assert_eq!(parse_counts(&exported), dir.rows("comm", "-i store"));
    dir.try_run(&format!("{EXPORT} --comm round-1")).assert_failure(2, &["other filters"]);
}

fn an_intact_copy_fills_in_what_damage_took() {
    let dir = TestDir::new();
    dir.record_markers(r"-- workload repeat 3 \( emit 1000 sleep 1000 \)");
    let intact = dir.read("out.bin");
    // The first timeline chunk is written at the start, and has no samples.
    let mut timeline = chunks::split(&intact);
    timeline.retain(|chunk| chunk.kind == chunks::TIMELINE);
    let second_thousand = timeline[2].range.start;

    for (part, offset) in [("header", 20), ("payload", chunks::HEADER_BYTES + 2)] {
        let mut damaged = intact.clone();
        damaged[second_thousand + offset] ^= 1;
        dir.write("damaged.bin", damaged);
        let export = |input: &str| {
            dir.run(&format!("nsrecord export --format parquet -o fleet-{part} -i {input}")).stderr
        };
        assert_contains(&export("damaged.bin"), &["added 2,000 samples"]);
        assert_contains(&export("out.bin"), &["added 1,000 samples"]);
    }
    let twice = dir.run("nsrecord report -i out.bin -i out.bin").stdout;
    assert_contains(&twice, &["3,000 samples", "more than once"]);
}

fn a_failed_export_leaves_no_file() {
    let dir = TestDir::new();
    dir.record_markers("-- workload emit_random 50000");
    dir.write(
        "export-to-full-disk",
        "mkdir -p small
         mount -t tmpfs -o size=4k none small
         echo old >small/kept
         nsrecord export --format $1 -o small/$2 || echo failed
         find small -type f | xargs cat",
    );
    for format in ["folded", "flamegraph", "pprof", "perf", "parquet"] {
        let target = if format == "parquet" { "new" } else { "kept" };
        let output = dir.run(&format!("unshare -m sh -e export-to-full-disk {format} {target}"));
        assert_eq!(output.stdout, "failed\nold\n", "{format}");
        assert_contains(&output.stderr, &["No space left"]);
    }
}
