//! `nsrecord dump`: every record in time order.

use super::times::rfc3339;
use super::{ABSENT, Zone, write_json};
use crate::error::Result;
use crate::format::entries::{Cgroup, Context, Namespace, call_graph};
use crate::format::{FrameHeader, Item, Step, TaskEntry};
use crate::query::{Backlog, Filter, Hit, KeptSample, Key, Segment, TracepointFormat, Visitor};
use crate::text;
use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value, json};
use std::io::Write;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DumpFormat {
    Text,
    Jsonl,
}

enum Record {
    Segment,
    Cgroup(u32),
    CgroupRemoved(u32),
    Item(Item),
    Sample(KeptSample),
}

pub struct Dumper<'a> {
    out: &'a mut dyn Write,
    format: DumpFormat,
    filter: &'a Filter,
    zone: &'a Zone,
    /// The processes that the filter wants in this segment, whose journal is then shown.
    pids: HashSet<u32>,
    /// Each with its Unix time.
    waiting: Backlog<(i64, Record)>,
    formats: HashMap<u32, TracepointFormat>,
}

fn namespaces(segment: &Segment, set: u32) -> Value {
    let members = segment
        .namespaces(set)
        .iter()
        .map(|member| (Namespace::kind_name(member.kind), segment.namespace_label(member).into()));
    members.collect::<Map<_, _>>().into()
}

fn cgroup_fields(segment: &Segment, id: u32) -> Value {
    let kernel_id =
        segment.dictionary.cgroups.get(id).map(|cgroup| cgroup.kernel_id).filter(|&id| id != 0);
    let identity = segment.identity(&Context { cgroup: id, ..Context::default() });
    json!({"id": kernel_id, "cgroup": segment.cgroup_path(id), "container": identity.container, "image": identity.image})
}

fn task_fields(
    segment: &Segment,
    &TaskEntry { pid, tid, step, .. }: &TaskEntry,
) -> (&'static str, Value) {
    match step {
        Step::Fork { parent_pid, parent_tid } => (
            "fork",
            json!({"pid": pid, "tid": tid, "parent_pid": parent_pid, "parent_tid": parent_tid}),
        ),
        Step::Exit => ("exit", json!({"pid": pid, "tid": tid})),
        Step::Comm { comm } | Step::Exec { comm } => (
            "comm",
            json!({"pid": pid, "tid": tid, "comm": segment.comm(comm), "exec": matches!(step, Step::Exec { .. })}),
        ),
        Step::Namespaces { set } => {
            ("namespaces", json!({"pid": pid, "tid": tid, "namespaces": namespaces(segment, set)}))
        }
        Step::Existing { comm, set } => (
            "task",
            json!({"pid": pid, "tid": tid, "comm": segment.comm(comm), "namespaces": namespaces(segment, set)}),
        ),
        Step::Map { binary, start, size, offset } => {
            let path = segment
                .dictionary
                .binaries
                .get(binary)
                .map(|binary| text::from_bytes(&binary.path));
            (
                "mmap",
                json!({"pid": pid, "start": format!("{start:#x}"), "size": size, "offset": format!("{offset:#x}"), "path": path}),
            )
        }
    }
}

fn frame_fields(segment: &Segment, location: u32) -> Value {
    json!({"sym": segment.sym(location), "dso": segment.dso(location), "offset": segment.offset(location).map(|offset| format!("{offset:#x}"))})
}

/// A value as one word: quoted only where a space or a quote would make the line ambiguous.
fn word(value: &Value) -> String {
    match value {
        Value::Null => ABSENT.into(),
        Value::String(text) if !text.is_empty() && !text.contains([' ', '"', '=']) => text.clone(),
        Value::Object(fields) => format!("{{{}}}", words(fields)),
        other => other.to_string(),
    }
}

fn words(fields: &Map<String, Value>) -> String {
    fields
        .iter()
        .map(|(name, value)| format!("{name}={}", word(value)))
        .collect::<Vec<_>>()
        .join(" ")
}

impl<'a> Dumper<'a> {
    pub fn new(
        out: &'a mut dyn Write,
        format: DumpFormat,
        filter: &'a Filter,
        zone: &'a Zone,
    ) -> Self {
        Self {
            out,
            format,
            filter,
            zone,
            pids: HashSet::default(),
            waiting: Backlog::default(),
            formats: HashMap::default(),
        }
    }

    fn describe(
        &self,
        segment: &Segment,
        record: &Record,
        wall_offset: i64,
    ) -> (&'static str, Value) {
        let time = |time: u64| rfc3339((time as i64).wrapping_add(wall_offset));
        match record {
            Record::Segment => (
                "segment",
                json!({"id": format!("{:016x}", segment.id), "host": segment.origin.host, "kernel": segment.origin.kernel, "boot_id": segment.origin.boot_id}),
            ),
            Record::Cgroup(id) => {
                let mut fields = cgroup_fields(segment, *id);
                fields["created"] = json!(
                    segment.dictionary.cgroups.get(*id).and_then(|cgroup| cgroup.created).map(time)
                );
                ("cgroup", fields)
            }
            Record::CgroupRemoved(id) => ("cgroup_removed", cgroup_fields(segment, *id)),
            Record::Item(Item::Task(entry)) => task_fields(segment, entry),
            Record::Item(Item::Loss(loss)) => (
                "lost",
                json!({"count": loss.count, "event": loss.event.map(|id| segment.event_name(id)), "cause": loss.cause.label(), "cpu": loss.cpu, "from": time(loss.from)}),
            ),
            Record::Item(Item::Gap(gap)) => {
                ("gap", json!({"cause": gap.cause.label(), "cpu": gap.cpu, "from": time(gap.from)}))
            }
            Record::Sample(KeptSample { event, cpu, context, stack, period, payload }) => {
                let context = segment.context(*context);
                let value = |key: Key| key.of_sample(segment, context, *cpu, 0);
                let mut fields = json!({"event": segment.event_name(*event), "cpu": cpu, "pid": context.pid, "tid": context.tid(), "comm": value(Key::Comm), "period": period, "cgroup": value(Key::Cgroup), "container": value(Key::Container)});
                if self.format == DumpFormat::Jsonl {
                    fields["cgroup_id"] = json!(value(Key::CgroupId));
                    fields["namespaces"] = namespaces(segment, context.namespaces);
                }
                if let Some(format) = self.formats.get(event) {
                    fields["fields"] = format.fields(payload).into();
                }
                fields["stack"] = segment
                    .frames(*stack)
                    .map(|location| frame_fields(segment, location))
                    .collect();
                if segment.event(*event).is_some_and(|event| event.call_graph != call_graph::NONE) {
                    fields["stack_complete"] = segment.is_whole(*stack).into();
                }
                ("sample", fields)
            }
        }
    }

    /// Writes the waiting records that are older than `horizon`.
    fn release(&mut self, segment: &Segment, horizon: u64) -> Result<()> {
        while let Some((time, (wall, record))) = self.waiting.pop_before(horizon) {
            let (kind, Value::Object(mut fields)) =
                self.describe(segment, &record, wall.wrapping_sub(time as i64))
            else {
                continue;
            };
            if self.format == DumpFormat::Jsonl {
                let head = [
                    ("type", json!(kind)),
                    ("time", json!(rfc3339(wall))),
                    ("monotonic_ns", json!(time)),
                ];
                write_json(
                    self.out,
                    &head
                        .into_iter()
                        .map(|(name, value)| (name.to_owned(), value))
                        .chain(fields)
                        .collect::<Map<_, _>>(),
                )?;
                continue;
            }
            let (stack, is_whole) =
                (fields.shift_remove("stack"), fields.shift_remove("stack_complete"));
            writeln!(
                self.out,
                "{} {kind} {}",
                self.zone.format(wall, "%F %T.%9f"),
                text::printable(&words(&fields))
            )?;
            for frame in stack.iter().filter_map(Value::as_array).flatten() {
                let place = format!("{}+{}", word(&frame["dso"]), word(&frame["offset"]));
                let line =
                    frame["sym"].as_str().map_or(place.clone(), |sym| format!("{sym} ({place})"));
                writeln!(self.out, "    {}", text::printable(&line))?;
            }
            if is_whole == Some(false.into()) {
                writeln!(self.out, "    [incomplete]")?;
            }
        }
        Ok(())
    }
}

impl Visitor for Dumper<'_> {
    const WANTS_TASKS: bool = true;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.formats = segment
            .dictionary
            .events
            .items()
            .iter()
            .filter_map(|event| Some((event.id, TracepointFormat::of(event)?)))
            .collect();
        let filter = self.filter;
        let contexts = segment
            .dictionary
            .contexts
            .items()
            .iter()
            .filter(|context| filter.tests_tasks() && filter.wants_context(segment, context));
        self.pids = contexts.filter_map(|context| context.pid).collect();
        let mut add = |time: u64, record: Record| {
            let time = time.max(segment.start);
            if filter.window.contains(segment.wall(time)) {
                self.waiting.push(time, (segment.wall(time), record));
            }
        };
        add(segment.start, Record::Segment);
        for &Cgroup { id, created, .. } in segment.dictionary.cgroups.items() {
            if filter.wants_context(segment, &Context { cgroup: id, ..Context::default() }) {
                add(created.unwrap_or(0), Record::Cgroup(id));
                segment
                    .dictionary
                    .removals
                    .get(&id)
                    .into_iter()
                    .for_each(|&time| add(time, Record::CgroupRemoved(id)));
            }
        }
        Ok(())
    }

    fn begin_frame(&mut self, segment: &Segment, _: &FrameHeader, horizon: u64) -> Result<bool> {
        self.release(segment, horizon).map(|()| true)
    }

    fn sample(&mut self, _: &Segment, hit: &Hit<'_>) -> Result<()> {
        self.waiting.push(hit.row.time, (hit.wall, Record::Sample(hit.into())));
        Ok(())
    }

    fn item(&mut self, _: &Segment, header: &FrameHeader, item: &Item) {
        if !matches!(item, Item::Task(entry) if self.filter.tests_tasks() && !self.pids.contains(&entry.pid))
        {
            self.waiting.push(item.time(), (header.wall(item.time()), Record::Item(item.clone())));
        }
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.release(segment, u64::MAX)
    }
}
