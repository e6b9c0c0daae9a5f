//! `export --format parquet`.

use crate::common::*;
use crate::fixtures::perf_data::{EVERY_KIND_SAMPLES, every_kind_of_record};
use crate::fixtures::recording::{NAMESPACE_DEVICE, Origin, Sample};
use crate::fixtures::{SECOND, TWO_PM, shop};
use crate::readers::parquet;
use serde_json::{Value, json};

/// Exports to the directory `fleet`, and returns the messages.
fn export(dir: &TestDir, args: &str) -> String {
    dir.run(&format!("nsrecord export --format parquet -o fleet {args}")).stderr
}

/// Returns the paths of the Parquet files in `fleet`, sorted.
fn files(dir: &TestDir) -> Vec<String> {
    dir.run("ls fleet/*/*/*.parquet").stdout.lines().map(String::from).collect()
}

/// Returns the rows of all files in `fleet`, by time.
fn rows(dir: &TestDir) -> Vec<Value> {
    let mut rows: Vec<Value> =
        files(dir).iter().flat_map(|file| parquet::rows(&dir.path(file))).collect();
    rows.sort_by_key(|row| number(&row["time_ns"]));
    rows
}

fn expected_row(sample: &Sample) -> Value {
    let task = sample.task;
    let workload = shop::workload_name(task);
    let container = task.cgroup.container.as_ref();
    let pod = container.and_then(|container| container.pod);
    let [net, uts, ipc, pid, user, mnt, cgroup, time] = task.namespaces;
    let leaf = &sample.frames[0];
    let stack = shop::frame_names(sample);
    json!({
        "time": shop::unix_time(sample.time) / 1000,
        "time_ns": shop::unix_time(sample.time),
        "event": sample.event.name,
        "period": sample.event.period,
        "stack": stack,
        "workload": workload,
        "container": container.map(|_| workload),
        "container_id": container.map(|container| container.id),
        "image": container.map(|container| container.image),
        "runtime": container.map(|container| container.runtime),
        "pod": pod.map(|pod| pod.name),
        "pod_uid": pod.map(|pod| pod.uid),
        "namespace": pod.map(|pod| pod.namespace),
        "unit": workload.ends_with(".service").then_some(workload),
        "cgroup": task.cgroup.path,
        "cgroup_id": format!("{NAMESPACE_DEVICE}/{cgroup:#x}"),
        "netns": net.to_string(),
        "utsns": uts.to_string(),
        "ipcns": ipc.to_string(),
        "pidns": pid.to_string(),
        "userns": user.to_string(),
        "mntns": mnt.to_string(),
        "cgroupns": cgroup.to_string(),
        "timens": time.to_string(),
        "namespaces": format!(
            "net:{net} uts:{uts} ipc:{ipc} pid:{pid} user:{user} mnt:{mnt} cgroup:{cgroup} \
             time:{time}"
        ),
        "cpu": sample.cpu,
        "pid": task.pid,
        "tid": task.tid,
        "comm": task.comm,
        "dso": leaf.binary.file_name(),
        "sym": shop::function_name(leaf),
        "address": leaf.symbol.is_none().then_some(&stack[0]),
        "srcfile": null,
        "srcline": null,
        "parent": null,
        "fields": sample.event.name.starts_with("shop:").then_some(r#"{"item":"tea","cart":"0xbeef","count":-2}"#),
        "samples": 1,
    })
}

fn expected_rows() -> Vec<Value> {
    shop::samples().iter().map(expected_row).collect()
}

#[test]
fn each_sample_is_one_row_with_all_its_values() {
    let dir = shop::dir();
    export(&dir, "");
    let [file] = &files(&dir)[..] else { panic!("one segment makes one file") };
    assert_eq!(parquet::rows(&dir.path(file)), expected_rows());
}

#[test]
fn the_schema_and_the_file_name_are_as_released() {
    let dir = shop::dir();
    export(&dir, "");
    // A later export reads these names to learn what the directory already has.
    let file = "fleet/date=2026-12-25/host=node-1/00000000000005e9-1-7.parquet";
    assert_eq!(files(&dir), [file]);
    assert_eq!(dir.run(&format!("stat -c %a {file}")).stdout, "600\n");
    let first_columns = include_str!("parquet-schema.txt").strip_suffix("}\n").unwrap();
    let added = parquet::schema(&dir.path(file)).strip_prefix(first_columns).map(String::from);
    assert_eq!(added.unwrap(), include_str!("parquet-schema-added.txt"));
}

#[test]
fn a_directory_of_the_first_release_keeps_its_columns() {
    let dir = shop::dir();
    export(&dir, "--until 14:00:01");
    dir.run("rm fleet/_nsrecord_schema_2");
    export(&dir, "");
    let schemas = files(&dir).into_iter().map(|file| parquet::schema(&dir.path(&file)));
    assert_eq!(schemas.filter(|it| it == include_str!("parquet-schema.txt")).count(), 1);
}

#[test]
fn files_are_partitioned_by_utc_date_and_host() {
    let dir = shop::dir();
    let two_seconds_to_midnight = TWO_PM + (10 * 3600 - 2) * SECOND;
    let other = Origin {
        host: "../a b",
        segment_id: 0x900,
        run: 2,
        unix_start: two_seconds_to_midnight,
        ..shop::ORIGIN
    };
    dir.write("other.bin", shop::recording_of(other));
    dir.run("TZ='<+0545>-5:45' nsrecord export --format parquet -o fleet -i out.bin -i other.bin");

    let mut rows_by_partition = Counts::new();
    for file in files(&dir) {
        let (partition, _) = file.rsplit_once('/').unwrap();
        rows_by_partition.insert(partition.into(), parquet::rows(&dir.path(&file)).len() as u64);
    }
    let expected = counts([
        ("fleet/date=2026-12-25/host=node-1", 24),
        ("fleet/date=2026-12-25/host=..%2Fa%20b", 13),
        ("fleet/date=2026-12-26/host=..%2Fa%20b", 11),
    ]);
    assert_eq!(rows_by_partition, expected);
}

#[test]
fn a_later_export_adds_only_what_a_window_left_out() {
    let dir = shop::dir();
    assert_contains(&export(&dir, "--time 14:00:00.125,14:00:01.315"), &["added 4 samples"]);
    assert_eq!(rows(&dir), expected_rows()[3..7]);
    assert_contains(&export(&dir, ""), &["added 20 samples"]);
    assert_eq!(rows(&dir), expected_rows());

    let files_before = files(&dir);
    assert_contains(&export(&dir, ""), &["added 0 samples"]);
    assert_eq!(files(&dir), files_before);
}

#[test]
fn a_later_export_adds_only_what_a_growing_file_has_gained() {
    let dir = TestDir::new();
    let file = shop::recording();
    for chunk in chunks::split(&file) {
        dir.write("out.bin", &file[..chunk.range.end]);
        export(&dir, "");
    }
    assert_eq!(files(&dir).len(), 4);
    assert_eq!(rows(&dir), expected_rows());
}

#[test]
fn a_directory_keeps_to_the_filters_of_its_first_export() {
    let dir = shop::dir();
    export(&dir, "--container web");
    let mut expected = expected_rows();
    expected.retain(|row| row["container"] == "web");
    assert_eq!(rows(&dir), expected);

    dir.try_run("nsrecord export --format parquet -o fleet").assert_failure(2, &["other filters"]);
    assert_eq!(rows(&dir), expected);
}

#[test]
fn a_perf_data_is_added_once_and_only_if_it_is_finished() {
    let dir = TestDir::new();
    dir.write("killed.data", every_kind_of_record().unfinished_file());
    dir.try_run("nsrecord export --format parquet -o fleet -i killed.data")
        .assert_failure(1, &["unfinished or cut"]);

    dir.write("perf.data", every_kind_of_record().file());
    export(&dir, "-i perf.data");
    assert_contains(&export(&dir, "-i perf.data"), &["added 0 samples"]);
    assert_eq!(rows(&dir).len() as u64, EVERY_KIND_SAMPLES);
}
