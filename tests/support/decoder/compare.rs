//! Compares what the second decoder read with what `nsrecord dump` printed.

use super::Contents;
use serde_json::Value;

/// Each type of record in a dump, with the fields that are compared.
const COMPARED_FIELDS: [(&str, &str); 15] = [
    ("segment", "id host kernel boot_id"),
    ("cgroup", "id cgroup container image"),
    ("cgroup_removed", "monotonic_ns id cgroup container image exit_status"),
    (
        "sample",
        "time monotonic_ns event cpu pid tid comm period samples cgroup container namespaces stack",
    ),
    ("fork", "time monotonic_ns pid tid parent_pid parent_tid"),
    ("exit", "time monotonic_ns pid tid"),
    ("comm", "time monotonic_ns pid tid comm exec"),
    ("namespaces", "time monotonic_ns pid tid namespaces"),
    ("task", "time monotonic_ns pid tid comm namespaces"),
    ("mmap", "time monotonic_ns pid start size offset path"),
    ("lost", "time monotonic_ns from cause cpu event count"),
    ("gap", "time monotonic_ns from cause cpu"),
    (
        "counters",
        "time cgroup from to cpu_seconds cpu_limit_cores periods throttled_periods throttled_seconds \
         cpu_pressure_seconds memory_pressure_seconds io_pressure_seconds memory_bytes \
         memory_peak_bytes memory_limit_bytes oom_kills major_faults io_read_bytes io_write_bytes \
         pids refaults",
    ),
    ("oom_kill", "time pid tid comm cgroup stack"),
    ("wait", "time pid tid comm cgroup state seconds long stack"),
];

fn frames(record: &Value) -> &[Value] {
    record["stack"].as_array().map_or(&[], Vec::as_slice)
}

/// Returns whether `dump` made up this name for a container of which the file has no record.
fn is_made_up_name(name: &str) -> bool {
    let is_short_id = name.len() == 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_short_id || name.starts_with("ns-")
}

/// Returns a field of a record in a form that is the same for both sides.
fn comparable_field(record: &Value, field: &str) -> Value {
    match (field, &record[field]) {
        ("time" | "from" | "to", Value::String(time)) => {
            (time.parse::<jiff::Timestamp>().unwrap().as_nanosecond() as u64).into()
        }
        ("host" | "kernel" | "boot_id", Value::String(name)) if name.is_empty() => Value::Null,
        ("container", Value::String(name)) if is_made_up_name(name) => Value::Null,
        ("namespaces", Value::Object(namespaces)) => {
            let mut sorted = namespaces.clone();
            sorted.sort_keys();
            sorted.into()
        }
        ("stack", _) => {
            let place = |frame: &Value| format!(" {}:{}", frame["file"], frame["line"]);
            let location = |frame: &Value| {
                let inlined = frame["inlined"].as_array().into_iter().flatten();
                let places: String = inlined.chain([frame]).map(place).collect();
                format!("{}+{}{places}", frame["dso"], frame["offset"])
            };
            frames(record).iter().map(location).collect()
        }
        (_, value) => value.clone(),
    }
}

/// A record, with the text of its compared fields.
struct Keyed<'a> {
    key: String,
    record: &'a Value,
}

/// Returns the records of one type, sorted by their compared fields, because the page does not
/// order records that have the same time.
fn sorted<'a>(records: &'a [Value], record_type: &str, fields: &str) -> Vec<Keyed<'a>> {
    let mut keyed = Vec::new();
    for record in records.iter().filter(|record| record["type"] == record_type) {
        let values: Value =
            fields.split(' ').map(|field| comparable_field(record, field)).collect();
        keyed.push(Keyed { key: values.to_string(), record });
    }
    keyed.sort_by(|a, b| a.key.cmp(&b.key));
    keyed
}

/// Asserts that two stacks have the same function names, unless `dump` may have demangled one.
fn assert_same_functions(decoded: &Value, dumped: &Value) {
    let is_identifier =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    for (decoded_frame, dumped_frame) in frames(decoded).iter().zip(frames(dumped)) {
        let is_mangled = decoded_frame["sym"].as_str().is_some_and(|name| name.starts_with("_Z"));
        if !is_mangled && dumped_frame["sym"].as_str().is_none_or(is_identifier) {
            assert_eq!(decoded_frame["sym"], dumped_frame["sym"], "{dumped_frame}");
        } else {
            assert!(decoded_frame["sym"].is_string(), "{dumped_frame}");
        }
    }
}

/// Asserts that `contents` has exactly the records of `dump`, which must be of one recorder's run.
pub fn assert_matches_dump(contents: &Contents, dump: &[Value]) {
    assert!(!contents.of_type("sample").is_empty(), "the recording has no samples");
    for (record_type, fields) in COMPARED_FIELDS {
        let decoded = sorted(&contents.records, record_type, fields);
        let dumped = sorted(dump, record_type, fields);
        assert_eq!(decoded.len(), dumped.len(), "the number of {record_type} records");
        for (decoded, dumped) in decoded.iter().zip(&dumped) {
            assert_eq!(decoded.key, dumped.key, "{record_type}: {fields}");
            assert_same_functions(decoded.record, dumped.record);
        }
    }
}
