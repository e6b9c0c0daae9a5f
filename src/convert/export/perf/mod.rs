//! A perf.data: as a file, or in perf's pipe mode where the output cannot be written twice.

mod header;
mod records;
mod teller;

use super::{Selection, Staged};
use crate::clock::SECOND;
use crate::error::{Error, Result};
use crate::format::entries::{BinaryDetails, Context, KERNEL_NAME};
use crate::format::{FrameHeader, Item};
use crate::query::{self, Backlog, Filter, Findings, Hit, KeptSample, Key, Segment, Visitor};
use crate::records::{context, field, misc, pair};
use foldhash::{HashMap, HashSet};
use header::{Description, sample_fields};
use std::collections::BTreeSet;
use std::io::{Seek, Write};
use teller::Teller;

enum Pending {
    Item(Item),
    Sample(KeptSample),
}

struct Exporter<'a> {
    out: &'a mut Staged,
    filter: &'a Filter,
    description: &'a Description,
    teller: Teller,
    waiting: Backlog<Pending>,
    /// The recorder's run, and what moves its clock to that of the first.
    run: (u64, i64),
    /// The records that came after later ones.
    delayed: u64,
    /// The places of the segment's events in the description.
    events: HashMap<u32, usize>,
    /// The processes that the filter wants.
    pids: HashSet<u32>,
    chain: Vec<u64>,
    written: u64,
}

impl Exporter<'_> {
    /// perf needs one clock that never goes back, through reboots too.
    fn reach(&mut self, time: u64) {
        let (time, reached) =
            (time.saturating_add_signed(self.run.1).max(1), &mut self.teller.records.time);
        self.delayed += u64::from(time.saturating_add(SECOND) < *reached);
        *reached = time.max(*reached);
    }

    fn write(&mut self, segment: &Segment, pending: Pending) {
        match pending {
            Pending::Item(Item::Task(entry)) => self.teller.journal(segment, entry),
            Pending::Item(Item::Loss(loss)) if loss.cause.loses_samples() => {
                let event = loss.event.and_then(|id| self.events.get(&id));
                self.teller.records.lost(event.map_or(1, |&place| place as u64 + 1), loss.count);
            }
            Pending::Item(_) => {}
            Pending::Sample(KeptSample { event, cpu, context, stack, period, payload }) => {
                let Some(&place) = self.events.get(&event) else { return };
                let (context, fields) =
                    (segment.context(context), sample_fields(&self.description.events[place]));
                let (task, cgroup) = (
                    self.teller.task(segment, context),
                    self.teller.cgroup(segment, context.cgroup),
                );
                self.teller.chain(segment, (task, context), stack, &mut self.chain);
                let mode = if self.chain.first() == Some(&context::KERNEL) {
                    misc::KERNEL
                } else {
                    misc::USER
                };
                let (address, records) =
                    (self.chain.get(1).copied().unwrap_or(0), &mut self.teller.records);
                let head = [
                    place as u64 + 1,
                    address,
                    pair(task.0, task.1),
                    records.time,
                    cpu.unwrap_or(u32::MAX).into(),
                    period,
                ];
                let (chain, payload) = (
                    (fields & field::CALLCHAIN != 0).then_some(&*self.chain),
                    (fields & field::RAW != 0).then_some(&*payload),
                );
                records.sample(mode, head, chain, payload, cgroup);
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        let bytes = &mut self.teller.records.bytes;
        self.out.write_all(bytes)?;
        self.written += bytes.len() as u64;
        bytes.clear();
        Ok(())
    }

    fn release(&mut self, segment: &Segment, horizon: u64) -> Result<()> {
        while let Some((time, pending)) = self.waiting.pop_before(horizon) {
            self.reach(time);
            self.write(segment, pending);
            if self.teller.records.bytes.len() > 1 << 16 {
                self.flush()?;
            }
        }
        self.teller.records.finish_round();
        Ok(())
    }
}

impl Visitor for Exporter<'_> {
    const WANTS_TASKS: bool = true;

    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        let (dictionary, filter) = (&segment.dictionary, self.filter);
        let place =
            |name: &str| self.description.events.iter().position(|event| event.name == name);
        self.events = dictionary
            .events
            .items()
            .iter()
            .filter_map(|event| Some((event.id, place(&event.name)?)))
            .collect();
        let wanted = dictionary
            .contexts
            .items()
            .iter()
            .filter(|context| filter.wants_context(segment, context));
        self.pids = wanted.filter_map(|context| context.pid).collect();
        if self.run.0 != segment.origin.run {
            let is_first_boot = segment.origin.boot_id == self.description.origin.boot_id
                && !segment.origin.boot_id.is_empty();
            self.run = (
                segment.origin.run,
                if is_first_boot {
                    0
                } else {
                    segment.wall_offset.saturating_sub(self.description.wall_offset)
                },
            );
        }
        self.teller.begin_segment();
        for cgroup in dictionary.cgroups.items() {
            if filter.wants_context(segment, &Context { cgroup: cgroup.id, ..Context::default() }) {
                self.teller.cgroup(segment, cgroup.id);
            }
        }
        Ok(())
    }

    fn begin_frame(&mut self, segment: &Segment, _: &FrameHeader, horizon: u64) -> Result<bool> {
        self.release(segment, horizon).map(|()| {
            segment.origin.host == self.description.origin.host || segment.origin.writer.is_empty()
        })
    }

    fn sample(&mut self, _: &Segment, hit: &Hit<'_>) -> Result<()> {
        self.waiting.push(hit.row.time, Pending::Sample(hit.into()));
        Ok(())
    }

    fn item(&mut self, _: &Segment, _: &FrameHeader, item: &Item) {
        if !matches!(item, Item::Task(entry) if self.filter.tests_tasks() && !self.pids.contains(&entry.pid))
        {
            self.waiting.push(item.time(), Pending::Item(item.clone()));
        }
    }

    fn end_segment(&mut self, segment: &Segment) -> Result<()> {
        self.release(segment, u64::MAX)
    }
}

/// A perf.data has room for one host and one kernel. Gives them, with the events.
fn describe(selection: Selection<'_>) -> Result<(Description, Option<BinaryDetails>)> {
    let (mut description, mut kernel, mut systems) =
        (Description::default(), None, BTreeSet::new());
    let hosts = selection.filter.names.iter().find(|(key, _)| *key == Key::Host);
    selection.outline(|segment| {
        let (dictionary, origin) = (&segment.dictionary, &segment.origin);
        let is_named =
            |pattern: &String| query::names(pattern, Key::Host, segment, segment.context(0));
        if origin.writer.is_empty()
            || hosts.is_some_and(|(_, patterns)| !patterns.iter().any(is_named))
        {
            return;
        }
        if systems.is_empty() {
            (description.origin, description.wall_offset) = (origin.clone(), segment.wall_offset);
        }
        systems.extend(
            (systems.len() < 4).then(|| format!("{} with Linux {}", origin.host, origin.kernel)),
        );
        for event in dictionary
            .events
            .items()
            .iter()
            .filter(|event| selection.filter.wants_event(&event.name))
        {
            match description.events.iter_mut().find(|known| known.name == event.name) {
                Some(known) => known.call_graph = known.call_graph.max(event.call_graph),
                None => description.events.push(event.clone()),
            }
        }
        let own = dictionary.binaries.items().iter().find(|binary| binary.path == KERNEL_NAME);
        kernel = kernel.take().or_else(|| {
            dictionary.details.get(&own?.id).filter(|details| !details.loads.is_empty()).cloned()
        });
    })?;
    if systems.len() > 1 {
        return Err(Error::usage(format!(
            "a perf.data holds one host and one kernel, and this has {}",
            Vec::from_iter(systems).join(", ")
        ))
        .remedy("Choose one with --host, or with --since and --until."));
    }
    if description.events.is_empty() {
        return Err(Error::new("no event of the recording matches, and a perf.data needs one")
            .remedy("`nsrecord info` lists its events and its time span."));
    }
    Ok((description, kernel))
}

pub fn write_perf(selection: Selection<'_>, out: &mut Staged) -> Result<Findings> {
    let ((description, kernel), mut teller, is_pipe) =
        (describe(selection)?, Teller::default(), out.is_stream());
    let [head, _] = if is_pipe {
        [description.pipe_head(), Vec::new()]
    } else {
        description.file_ends(0, &teller.binaries)
    };
    out.write_all(&head)?;
    teller.kernel(kernel.as_ref());
    let (waiting, run, events, pids, chain) = Default::default();
    let mut exporter = Exporter {
        out,
        filter: selection.filter,
        description: &description,
        teller,
        waiting,
        run,
        delayed: 0,
        events,
        pids,
        chain,
        written: 0,
    };
    let findings = selection.scan(&mut exporter)?;
    exporter.flush()?;
    if exporter.delayed > 0 {
        log::warn!(
            "the inputs overlap in time, so {} have a later time than their own\nExport them one by one.",
            crate::text::counted(exporter.delayed, "record")
        );
    }
    if !is_pipe {
        let [head, tail] = description.file_ends(exporter.written, &exporter.teller.binaries);
        out.write_all(&tail)?;
        out.out.rewind()?;
        out.write_all(&head)?;
    }
    Ok(findings)
}
