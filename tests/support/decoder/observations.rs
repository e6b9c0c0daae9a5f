//! The records of counters, OOM kills and waits.

use super::chunks::Chunk;
use super::definitions::Definitions;
use super::input::{Input, assert_exhausted, rising_id};
use serde_json::{Value, json};

/// The page's counters by their numbers, with their units. Zero stands for a thousandth.
const COUNTERS: [(&str, u64); 18] = [
    ("cpu_seconds", 0),
    ("cpu_limit_cores", 0),
    ("periods", 1),
    ("throttled_periods", 1),
    ("throttled_seconds", 0),
    ("cpu_pressure_seconds", 0),
    ("memory_pressure_seconds", 0),
    ("io_pressure_seconds", 0),
    ("memory_bytes", 4096),
    ("memory_peak_bytes", 4096),
    ("memory_limit_bytes", 4096),
    ("oom_kills", 1),
    ("major_faults", 1),
    ("io_read_bytes", 512),
    ("io_write_bytes", 512),
    ("pids", 1),
    ("refaults", 1),
    ("cpu_limit_level", 1),
];
const STATES: [&str; 6] = ["runnable", "throttled", "disk", "lock", "io", "sleep"];

pub struct WaitContext {
    task: u64,
    state: u64,
    blocker: u64,
    waker: u64,
}

pub fn decode_wait_contexts(body: &mut Input<'_>) -> Vec<(u64, WaitContext)> {
    let first_id = body.num();
    let count = body.num();
    let [mut tasks, mut states, mut blockers, mut wakers] = body.columns();
    let mut task = 0;
    let mut contexts = Vec::new();
    for id in first_id..first_id + count {
        task = tasks.zigzag_from(task);
        let (state, blocker, waker) = (states.byte(), blockers.varint(), wakers.varint());
        contexts.push((id, WaitContext { task, state, blocker, waker }));
    }
    assert_exhausted([tasks, states, blockers, wakers]);
    contexts
}

pub fn decode_counters(
    body: &mut Input<'_>,
    chunk: &Chunk,
    definitions: &Definitions,
) -> Vec<Value> {
    let count = body.num();
    let [mut cgroups, mut ends, mut lengths, mut masks] = body.columns();
    let mut columns: [Input<'_>; COUNTERS.len()] = body.columns();
    let (mut cgroup, mut end, mut length, mut mask) = (0, chunk.start, 0, 0);
    let mut rows = Vec::new();
    for _ in 0..count {
        cgroup = cgroups.zigzag_from(cgroup);
        end = ends.zigzag_from(end);
        length = lengths.zigzag_from(length);
        mask ^= masks.varint();
        let mut row = json!({
            "type": "counters",
            "monotonic_ns": end.max(chunk.start),
            "cgroup": definitions.cgroup_path(cgroup),
            "from": chunk.unix_time(end - length),
            "to": chunk.unix_time(end),
        });
        let mut memory = 0;
        for (number, (name, unit)) in COUNTERS.into_iter().enumerate() {
            if mask >> number & 1 == 0 {
                continue;
            }
            let value = columns[number].varint().wrapping_add(if number == 9 { memory } else { 0 });
            memory = if number == 8 { value } else { memory };
            row[name] = if unit == 0 { json!(value as f64 / 1000.0) } else { json!(value * unit) };
        }
        rows.push(row);
    }
    assert_exhausted([cgroups, ends, lengths, masks]);
    assert_exhausted(columns);
    rows
}

fn thread(record_type: &str, context: u64, definitions: &Definitions) -> Value {
    let context = definitions.context(context);
    json!({
        "type": record_type,
        "pid": context.pid,
        "tid": context.tid,
        "comm": definitions.comm(context.comm),
        "cgroup": definitions.cgroup_path(context.cgroup),
    })
}

pub fn decode_oom_kill(body: &mut Input<'_>, definitions: &Definitions) -> Value {
    let time = body.num();
    let mut kill = thread("oom_kill", body.num(), definitions);
    kill["monotonic_ns"] = time.into();
    kill["allocator"] = thread("", body.num(), definitions);
    kill["stack"] = json!(definitions.frames(body.num()));
    kill
}

pub fn decode_waits(body: &mut Input<'_>, chunk: &Chunk, definitions: &Definitions) -> Vec<Value> {
    let count = body.num();
    let _missed_ms = body.num();
    let [mut times, mut contexts, mut stacks, mut weights] = body.columns();
    let mut counts = (!body.is_empty()).then(|| body.sized());
    let (mut elapsed_ms, mut highest_context, mut highest_stack) = (0, 0, 0);
    let mut waits = Vec::new();
    for _ in 0..count {
        elapsed_ms = times.zigzag_from(elapsed_ms);
        let context = definitions.wait_context(rising_id(contexts.varint(), &mut highest_context));
        let cgroup_of = |id: u64| definitions.cgroup_path(definitions.context(id).cgroup);
        let mut wait = thread("wait", context.task, definitions);
        wait["monotonic_ns"] = (chunk.start + elapsed_ms * 1_000_000).into();
        wait["state"] = json!((context.state % 128).checked_sub(1).map(|it| STATES[it as usize]));
        wait["long"] = (context.state >= 128).into();
        wait["blocker_cgroup"] = json!(cgroup_of(context.blocker));
        wait["waker_cgroup"] = json!(cgroup_of(context.waker));
        wait["stack"] = json!(definitions.frames(rising_id(stacks.varint(), &mut highest_stack)));
        wait["seconds"] = (weights.varint() as f64 / 1000.0).into();
        wait["count"] = counts.as_mut().map_or(1, Input::varint).into();
        waits.push(wait);
    }
    assert_exhausted([times, contexts, stacks, weights]);
    waits
}
