//! A record's [`Fields`] as text: its time, its type, and `name=value` for each field.
//!
//! Each value is one [`Word`], so that a line can be split at its spaces.

use super::fields::{CgroupFields, Fields, FrameFields, SampleFields, SourceFields, ThreadFields};
use crate::model::{CpuId, Pid, Tid};
use crate::reader::FieldValue;
use crate::util::text;
use crate::view::ABSENT;
use indexmap::IndexMap;
use std::borrow::Cow;
use std::io::{self, Write};
use std::sync::Arc;

/// Writes the line of one record, which ends in `host` if that is given, and for a sample, the
/// lines of its stack.
pub fn write(
    out: &mut dyn Write,
    time: &str,
    fields: &Fields<'_>,
    host: Option<Option<&str>>,
) -> io::Result<()> {
    let mut assignments = assignments_of(fields);
    if let Some(host) = host {
        assignments = assignments.with("host", &host);
    }
    let assignments = assignments.into_line();
    writeln!(out, "{time} {} {}", fields.type_name(), text::printable(&assignments))?;
    match fields {
        Fields::Sample(sample) => {
            write_stack(out, &sample.stack, sample.stack_complete != Some(false))
        }
        Fields::OomKill { stack, .. } | Fields::Wait { stack, .. } => {
            write_stack(out, &stack.stack, stack.stack_complete)
        }
        _ => Ok(()),
    }
}

fn write_stack(out: &mut dyn Write, frames: &[FrameFields], is_complete: bool) -> io::Result<()> {
    for frame in frames {
        for inlined in &frame.inlined {
            let line = format!("{} (inlined){}", inlined.sym, source_suffix(&inlined.source));
            writeln!(out, "    {}", text::printable(&line))?;
        }
        let line = frame_line(frame) + &source_suffix(&frame.source);
        writeln!(out, "    {}", text::printable(&line))?;
    }
    if !is_complete {
        writeln!(out, "    [incomplete]")?;
    }
    Ok(())
}

fn frame_line(frame: &FrameFields) -> String {
    let address = format!("{}+{}", frame.dso.to_word(), frame.offset.to_word());
    match &frame.sym {
        Some(function) => format!("{function} ({address})"),
        None => address,
    }
}

/// Returns ` at FILE:LINE`, or as much of that as is known.
fn source_suffix(source: &SourceFields) -> String {
    match source {
        SourceFields { file: Some(file), line: Some(line) } => format!(" at {file}:{line}"),
        SourceFields { file: Some(file), line: None } => format!(" at {file}"),
        SourceFields { file: None, .. } => String::new(),
    }
}

/// The `name=value` words of one line so far.
#[derive(Default)]
struct Assignments(Vec<String>);

impl Assignments {
    fn with(mut self, name: &str, value: &impl Word) -> Self {
        self.0.push(format!("{name}={}", value.to_word()));
        self
    }

    fn into_line(self) -> String {
        self.0.join(" ")
    }
}

fn assignments_of(fields: &Fields<'_>) -> Assignments {
    let line = Assignments::default();
    match fields {
        Fields::Segment { id, host, kernel, boot_id } => {
            line.with("id", id).with("host", host).with("kernel", kernel).with("boot_id", boot_id)
        }
        Fields::Cgroup { cgroup, created } => cgroup_assignments(cgroup).with("created", created),
        Fields::CgroupRemoved { cgroup, exit_status: None } => cgroup_assignments(cgroup),
        Fields::CgroupRemoved { cgroup, exit_status } => {
            cgroup_assignments(cgroup).with("exit_status", exit_status)
        }
        Fields::Counters { cgroup, from, to, counters } => {
            let line = cgroup_assignments(cgroup).with("from", from).with("to", to);
            counters.iter().fold(line, |line, (name, value)| line.with(name, value))
        }
        Fields::OomKill { victim, allocator, .. } => {
            thread_assignments(victim).with("allocator", allocator)
        }
        Fields::Wait { thread, state, seconds, long, blocker, waker, .. } => {
            thread_assignments(thread)
                .with("state", state)
                .with("seconds", seconds)
                .with("long", long)
                .with("blocker", blocker)
                .with("waker", waker)
        }
        Fields::Fork { pid, tid, parent_pid, parent_tid } => line
            .with("pid", pid)
            .with("tid", tid)
            .with("parent_pid", parent_pid)
            .with("parent_tid", parent_tid),
        Fields::Exit { pid, tid } => line.with("pid", pid).with("tid", tid),
        Fields::Comm { pid, tid, comm, exec } => {
            line.with("pid", pid).with("tid", tid).with("comm", comm).with("exec", exec)
        }
        Fields::Namespaces { pid, tid, namespaces } => {
            line.with("pid", pid).with("tid", tid).with("namespaces", namespaces)
        }
        Fields::Task { pid, tid, comm, namespaces } => {
            line.with("pid", pid).with("tid", tid).with("comm", comm).with("namespaces", namespaces)
        }
        Fields::Mmap { pid, start, size, offset, path } => line
            .with("pid", pid)
            .with("start", start)
            .with("size", size)
            .with("offset", offset)
            .with("path", path),
        Fields::Lost { count, event, cause, cpu, from } => line
            .with("count", count)
            .with("event", event)
            .with("cause", cause)
            .with("cpu", cpu)
            .with("from", from),
        Fields::Gap { cause, cpu, from } => {
            line.with("cause", cause).with("cpu", cpu).with("from", from)
        }
        Fields::Sample(sample) => sample_assignments(sample),
    }
}

fn cgroup_assignments(cgroup: &CgroupFields) -> Assignments {
    Assignments::default()
        .with("id", &cgroup.id)
        .with("cgroup", &cgroup.cgroup)
        .with("container", &cgroup.container)
        .with("image", &cgroup.image)
}

fn thread_assignments(thread: &ThreadFields) -> Assignments {
    Assignments::default()
        .with("pid", &thread.pid)
        .with("tid", &thread.tid)
        .with("comm", &thread.comm)
        .with("cgroup", &thread.cgroup)
        .with("container", &thread.container)
}

fn sample_assignments(sample: &SampleFields<'_>) -> Assignments {
    let line = Assignments::default()
        .with("event", &sample.event)
        .with("cpu", &sample.cpu)
        .with("pid", &sample.pid)
        .with("tid", &sample.tid)
        .with("comm", &sample.comm)
        .with("period", &sample.period)
        .with("cgroup", &sample.cgroup)
        .with("container", &sample.container);
    let line = match sample.samples {
        Some(count) => line.with("samples", &count),
        None => line,
    };
    match &sample.fields {
        Some(fields) => line.with("fields", fields),
        None => line,
    }
}

/// A value that can stand after the `=` of a field.
trait Word {
    fn to_word(&self) -> String;
}

/// Returns `text` as it is, or quoted as in JSON where that would make the line ambiguous.
fn quote_if_needed(text: &str) -> String {
    if text.is_empty() || text.contains([' ', '"', '=']) {
        serde_json::Value::from(text).to_string()
    } else {
        text.into()
    }
}

macro_rules! impl_word {
    ($to_word:path: $($type:ty),*) => {$(
        impl Word for $type {
            fn to_word(&self) -> String {
                $to_word(self)
            }
        }
    )*};
}

impl_word!(ToString::to_string: bool, u8, u64, f64, serde_json::Number, Pid, Tid, CpuId);
impl_word!(quote_if_needed: &str, String, Arc<str>, Cow<'_, str>);

impl<T: Word> Word for Option<T> {
    fn to_word(&self) -> String {
        self.as_ref().map_or(ABSENT.into(), T::to_word)
    }
}

/// A map is its own assignments in braces.
impl<K: AsRef<str>, V: Word> Word for IndexMap<K, V> {
    fn to_word(&self) -> String {
        let mut assignments = Assignments::default();
        for (name, value) in self {
            assignments = assignments.with(name.as_ref(), value);
        }
        format!("{{{}}}", assignments.into_line())
    }
}

impl Word for ThreadFields {
    fn to_word(&self) -> String {
        format!("{{{}}}", thread_assignments(self).into_line())
    }
}

impl Word for FieldValue {
    fn to_word(&self) -> String {
        match self {
            Self::Missing => ABSENT.into(),
            Self::Integer(number) => number.to_string(),
            Self::Array(numbers) => {
                let numbers: Vec<String> = numbers.iter().map(i128::to_string).collect();
                format!("[{}]", numbers.join(","))
            }
            Self::Text(text) => text.to_word(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_quoted_only_where_it_could_be_taken_for_more_fields() {
        let fields = IndexMap::from([
            ("path", FieldValue::Text("/usr/bin/sh".into())),
            ("comm", FieldValue::Text("a pid=1".into())),
            ("empty", FieldValue::Text(String::new())),
            ("args", FieldValue::Array(vec![-1, 2])),
            ("cut", FieldValue::Missing),
        ]);
        let expected = r#"{path=/usr/bin/sh comm="a pid=1" empty="" args=[-1,2] cut=-}"#;
        assert_eq!(fields.to_word(), expected);
    }
}
