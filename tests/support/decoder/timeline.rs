//! The records of timeline chunks: samples, task events, losses and gaps.

use super::chunks::Chunk;
use super::definitions::Definitions;
use super::input::{Input, add_zigzag, assert_exhausted, hex, rising_id};
use super::observations;
use serde_json::{Value, json};

/// The names that `dump` has for the page's causes, by code.
const CAUSES: [&str; 13] = [
    "ring",
    "queue",
    "disk",
    "hardware",
    "metadata",
    "unwinding",
    "throttled",
    "offline",
    "not_recording",
    "detached",
    "multiplexed",
    "short_tasks",
    "kernel",
];

/// Decodes one record of `chunk`, and returns its entries.
pub fn decode(
    kind: u64,
    body: &mut Input<'_>,
    chunk: &Chunk,
    definitions: &Definitions,
) -> Vec<Value> {
    let mut entries = match kind {
        32 => decode_samples(body, chunk, definitions),
        34 => decode_tasks(body, chunk, definitions),
        36 => {
            let mut loss = decode_interval("lost", body, chunk);
            let event = body.optional(Input::num);
            loss["event"] = json!(event.map(|id| definitions.event_name(id)));
            loss["count"] = body.num().into();
            vec![loss]
        }
        38 => vec![decode_interval("gap", body, chunk)],
        52 => observations::decode_counters(body, chunk, definitions),
        54 => vec![observations::decode_oom_kill(body, definitions)],
        56 => observations::decode_waits(body, chunk, definitions),
        66 => vec![
            json!({"type": "source", "id": body.num(), "first": body.num(), "last": body.num()}),
        ],
        68 => decode_totals(body),
        _ => panic!("the page has no timeline record of kind {kind}"),
    };
    for entry in &mut entries {
        let Some(time) = entry["monotonic_ns"].as_u64() else { continue };
        assert!((chunk.start..=chunk.end).contains(&time), "its chunk does not cover {entry}");
        entry["time"] = chunk.unix_time(time).into();
    }
    entries
}

/// Decodes the fields with which both a loss and a gap start.
fn decode_interval(record_type: &str, body: &mut Input<'_>, chunk: &Chunk) -> Value {
    json!({
        "type": record_type,
        "from": chunk.unix_time(body.num()),
        "monotonic_ns": body.num(),
        "cause": CAUSES[body.byte() as usize],
        "cpu": body.optional(Input::num),
    })
}

/// The samples of one event on one CPU.
struct Run {
    event: u64,
    cpu: Option<u64>,
    count: u64,
    first: u64,
    step: u64,
    period: Option<u64>,
    has_payloads: bool,
}

impl Run {
    fn decode(body: &mut Input<'_>) -> Self {
        Self {
            event: body.num(),
            cpu: body.optional(Input::num),
            count: body.num(),
            first: body.num(),
            step: body.num(),
            period: body.optional(Input::num),
            has_payloads: body.bool(),
        }
    }
}

fn decode_samples(body: &mut Input<'_>, chunk: &Chunk, definitions: &Definitions) -> Vec<Value> {
    let known_stacks = body.num();
    let runs = body.list(Run::decode);
    let [mut low, mut high, mut contexts, mut stacks, mut periods, mut sizes, mut payloads] =
        body.columns();
    let mut counts = (!body.is_empty()).then(|| body.sized());
    let mut samples = Vec::new();
    for run in runs {
        let mut time = chunk.start.wrapping_add(run.first);
        let mut context_id = 0;
        let mut stack = 0;
        let mut highest_stack = known_stacks;
        let mut payload: &[u8] = &[];
        for index in 0..run.count {
            if index > 0 {
                time = add_zigzag(time.wrapping_add(run.step), high.varint() << 8 | low.byte());
            }
            // In these three columns, 0 repeats the previous sample's value.
            if let Some(id) = contexts.varint().checked_sub(1) {
                context_id = id;
            }
            if let Some(code) = stacks.varint().checked_sub(1) {
                stack = rising_id(code, &mut highest_stack);
            }
            if run.has_payloads
                && let Some(size) = sizes.varint().checked_sub(1)
            {
                payload = payloads.take(size);
            }
            let context = definitions.context(context_id);
            samples.push(json!({
                "type": "sample",
                "monotonic_ns": time,
                "event": definitions.event_name(run.event),
                "cpu": run.cpu,
                "pid": context.pid,
                "tid": context.tid,
                "comm": definitions.comm(context.comm),
                "period": run.period.unwrap_or_else(|| periods.varint()),
            "samples": counts.as_mut().map(Input::varint),
                "cgroup": definitions.cgroup_path(context.cgroup),
                "container": definitions.container_name(context.cgroup),
                "namespaces": definitions.namespaces(context.namespaces),
                "stack": definitions.frames(stack),
                "payload": hex(payload),
            }));
        }
    }
    assert_exhausted([low, high, contexts, stacks, periods, sizes, payloads]);
    samples
}

/// Returns `base` plus the signed number whose zigzag code is `code`, wrapping at 32 bits.
fn add_to_pid(base: u32, code: u64) -> u32 {
    add_zigzag(base.into(), code) as u32
}

fn decode_tasks(body: &mut Input<'_>, chunk: &Chunk, definitions: &Definitions) -> Vec<Value> {
    let count = body.num();
    let [mut steps, mut tasks, mut arguments, mut high, mut low] = body.columns();
    let mut time = chunk.start;
    let mut pid = 0;
    let mut namespace_set = 0;
    let mut rotated_start = 0;
    let mut entries = Vec::new();
    for _ in 0..count {
        let step_and_count = steps.byte();
        let step = step_and_count >> 3;
        let values: Vec<u64> = (0..step_and_count & 7).map(|_| arguments.varint()).collect();
        time = add_zigzag(time, high.varint() << 16 | low.fixed(2));
        pid = add_to_pid(pid, tasks.varint());
        let tid = add_to_pid(pid, tasks.varint());
        let mut entry = match (step, &values[..]) {
            (0, &[parent, parent_thread]) => {
                let parent_pid = match parent.checked_sub(64) {
                    Some(absolute) => absolute as u32,
                    None => pid.wrapping_sub(parent as u32),
                };
                let parent_tid = add_to_pid(parent_pid, parent_thread);
                json!({"type": "fork", "parent_pid": parent_pid, "parent_tid": parent_tid})
            }
            (1, []) => json!({"type": "exit"}),
            (2 | 3, &[comm]) => {
                json!({"type": "comm", "comm": definitions.comm(comm), "exec": step == 3})
            }
            (4, &[code]) => {
                namespace_set = add_zigzag(namespace_set, code);
                json!({"type": "namespaces", "namespaces": definitions.namespaces(namespace_set)})
            }
            (5, &[comm, set]) => json!({
                "type": "task",
                "comm": definitions.comm(comm),
                "namespaces": definitions.namespaces(set),
            }),
            (6, &[binary, size, offset, code]) => {
                rotated_start = add_zigzag(rotated_start, code);
                json!({
                    "type": "mmap",
                    "path": definitions.binary_path(binary),
                    "start": format!("{:#x}", rotated_start.rotate_left(12)),
                    "size": size.rotate_left(12),
                    "offset": format!("{:#x}", offset.rotate_left(12)),
                })
            }
            _ => panic!("the page has no step {step} with the arguments {values:?}"),
        };
        entry["monotonic_ns"] = time.into();
        entry["pid"] = pid.into();
        entry["tid"] = tid.into();
        entries.push(entry);
    }
    assert_exhausted([steps, tasks, arguments, high, low]);
    entries
}

/// Decodes the totals of a thinned chunk.
fn decode_totals(body: &mut Input<'_>) -> Vec<Value> {
    let count = body.num();
    let [_, _, mut samples, mut periods, ..] = [(); 7].map(|()| body.sized());
    let total =
        |_| json!({"type": "total", "samples": samples.varint(), "period": periods.varint()});
    (0..count).map(total).collect()
}
