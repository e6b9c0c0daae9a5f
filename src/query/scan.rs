//! The one pass that all reading commands share. It holds one segment's definitions and one frame at a time.

use super::findings::EventFindings;
use super::functions::add_from_debug_files;
use super::generations::Generations;
use super::inputs::Input;
use super::{Filter, Findings, Inputs, Segment};
use crate::clock::MILLISECOND;
use crate::error::{Context, Result};
use crate::format::entries::{Cause, call_graph};
use crate::format::{
    Dictionary, Fault, FrameHeader, FrameKind, Item, ReadAt, Row, Scanner, SegmentIndex,
    TimelineDecoder, Unpacker,
};
use crate::symbols::DebugFolders;
use foldhash::{HashMap, HashSet};
use std::rc::Rc;

/// A sample, with ids of its segment.
#[derive(Clone, Copy, Debug)]
pub struct Hit<'a> {
    /// The event's id in the segment.
    pub event: u32,
    /// The event's place in [`Findings::events`].
    pub event_index: usize,
    pub cpu: Option<u32>,
    /// Unix time in nanoseconds.
    pub wall: i64,
    pub row: Row<'a>,
}

/// What a pass calls. Samples come frame by frame, and within a frame CPU by CPU.
pub trait Visitor {
    /// Whether [`Self::item`] gets the journal of tasks.
    const WANTS_TASKS: bool = false;

    /// Giving false skips a segment before its definitions are read.
    fn wants_segment(&mut self, _index: &SegmentIndex) -> bool {
        true
    }

    fn begin_segment(&mut self, _segment: &Segment) -> Result<()> {
        Ok(())
    }

    /// `horizon` is the earliest time in this frame and the segment's later ones. Giving false skips the frame.
    fn begin_frame(
        &mut self,
        _segment: &Segment,
        _header: &FrameHeader,
        _horizon: u64,
    ) -> Result<bool> {
        Ok(true)
    }

    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()>;

    fn item(&mut self, _segment: &Segment, _header: &FrameHeader, _item: &Item) {}

    /// Follows a frame that was intact.
    fn end_frame(&mut self, _header: &FrameHeader) {}

    fn end_segment(&mut self, _segment: &Segment) -> Result<()> {
        Ok(())
    }
}

struct Pass<'a> {
    filter: &'a Filter,
    debug_folders: Option<&'a DebugFolders>,
    /// Whether the filter wants each of the segment's contexts, and last an unknown one.
    wanted: Vec<Option<bool>>,
    /// The run and wall offset of the last frame.
    clock: Option<(u64, i64)>,
    findings: Findings,
    event_indices: HashMap<Rc<str>, Option<usize>>,
    generations: Generations,
    segments: HashSet<(u64, u64, i64)>,
    unpacker: Unpacker,
    stored: Vec<u8>,
    timeline: TimelineDecoder,
}

pub fn scan<V: Visitor>(inputs: &Inputs, filter: &Filter, visitor: &mut V) -> Result<Findings> {
    let (wanted, clock, findings, event_indices, generations, segments, unpacker, stored, timeline) =
        Default::default();
    let debug_folders = inputs.debug_folders.as_deref();
    let mut pass = Pass {
        filter,
        debug_folders,
        wanted,
        clock,
        findings,
        event_indices,
        generations,
        segments,
        unpacker,
        stored,
        timeline,
    };
    for input in inputs
        .files
        .iter()
        .filter(|input| input.span.is_none_or(|span| filter.window.clip(span).is_some()))
    {
        match input.open()? {
            Some(source) => pass.file(input, &*source, visitor)?,
            None => pass
                .findings
                .notice(format!("{} expired from its store while it was being read", input.name)),
        }
    }
    pass.find_outages(inputs);
    pass.findings.gaps.sort_by_key(|gap| (gap.from, gap.cpu));
    Ok(pass.findings)
}

impl Pass<'_> {
    fn file<V: Visitor>(
        &mut self,
        input: &Input,
        source: &dyn ReadAt,
        visitor: &mut V,
    ) -> Result<()> {
        let (mut scanner, mut is_closed) = (Scanner::new(source), source.size() > 0);
        while let Some(index) =
            scanner.next_segment().context(format_args!("cannot read {}", input.name))?
        {
            is_closed &= index.is_closed();
            if self.filter.window.clip(index.wall_span()).is_some() && visitor.wants_segment(&index)
            {
                self.segment(source, &mut scanner, &index, visitor)?;
            }
        }
        self.findings.files += 1;
        self.findings.bytes += source.size();
        self.findings
            .unfinished
            .extend((!is_closed || scanner.torn_tail > 0).then(|| input.name.clone()));
        self.findings.torn.extend((scanner.torn_tail > 0).then(|| input.name.clone()));
        self.findings
            .damage
            .extend(scanner.damage.into_iter().map(|damage| (input.name.clone(), damage)));
        Ok(())
    }

    /// `None` if the segment needs a newer reader, since what it cannot see might change the meaning of the rest.
    fn definitions(
        &mut self,
        source: &dyn ReadAt,
        scanner: &mut Scanner<'_>,
        index: &SegmentIndex,
    ) -> Result<Option<Dictionary>> {
        if let Some(frame) = index.frames.iter().find(|frame| !frame.header.is_understood()) {
            scanner.note(frame.damage(Fault::TooNew));
            return Ok(None);
        }
        let mut dictionary = Dictionary::default();
        for frame in index.frames.iter().filter(|frame| frame.header.kind != FrameKind::TIMELINE) {
            frame.read(source, &mut self.stored)?;
            let payload = self.unpacker.unpack(&frame.header, &self.stored);
            if let Err(fault) = payload.and_then(|payload| {
                if frame.header.kind == FrameKind::DEFINITIONS {
                    dictionary.absorb(payload)
                } else {
                    Ok(())
                }
            }) {
                scanner.note(frame.damage(fault));
                match fault {
                    Fault::TooNew => return Ok(None),
                    Fault::TooLarge => break,
                    Fault::Checksum | Fault::Malformed => {}
                }
            }
        }
        dictionary.index_functions();
        self.debug_folders
            .into_iter()
            .for_each(|folders| add_from_debug_files(&mut dictionary, folders));
        Ok(Some(dictionary))
    }

    /// `None` for an event that the filter does not want.
    fn event_index(&mut self, segment: &Segment, id: u32) -> Option<usize> {
        let (name, events) = (segment.event_name(id), &mut self.findings.events);
        *self.event_indices.entry(name.clone()).or_insert_with(|| {
            self.filter.wants_event(&name).then_some(())?;
            let info = segment.event(id).cloned().unwrap_or_default();
            events.push(EventFindings {
                name,
                is_clock: info.is_clock(),
                frequency: info.frequency,
                period: info.period,
                call_graph: info.call_graph,
                ..EventFindings::default()
            });
            Some(events.len() - 1)
        })
    }

    fn segment<V: Visitor>(
        &mut self,
        source: &dyn ReadAt,
        scanner: &mut Scanner<'_>,
        index: &SegmentIndex,
        visitor: &mut V,
    ) -> Result<()> {
        let Some(dictionary) = self.definitions(source, scanner, index)? else { return Ok(()) };
        let segment = Segment::new(index, dictionary, &mut self.generations);
        self.introduce(&segment);
        visitor.begin_segment(&segment)?;
        let frames: Vec<_> = index.of_kind(FrameKind::TIMELINE).collect();
        let mut horizons: Vec<u64> = frames
            .iter()
            .rev()
            .scan(u64::MAX, |earliest, frame| {
                *earliest = frame.header.start.min(*earliest);
                Some(*earliest)
            })
            .collect();
        let mut timeline = std::mem::take(&mut self.timeline);
        for frame in frames {
            let header = &frame.header;
            let horizon = horizons.pop().unwrap_or(0);
            self.follow_clock(&segment, header);
            if self
                .filter
                .window
                .clip((header.wall(header.start), header.wall(header.end)))
                .is_none()
                || !visitor.begin_frame(&segment, header, horizon)?
            {
                continue;
            }
            frame.read(source, &mut self.stored)?;
            match self
                .unpacker
                .unpack(header, &self.stored)
                .and_then(|payload| timeline.decode(payload, header.start, V::WANTS_TASKS))
            {
                Ok(()) => self.frame(&segment, header, &timeline, visitor)?,
                Err(fault) => scanner.note(frame.damage(fault)),
            }
        }
        self.timeline = timeline;
        visitor.end_segment(&segment)
    }

    fn introduce(&mut self, segment: &Segment) {
        self.findings.segments += 1;
        if self.segments.len() < 1 << 20
            && !self.segments.insert((segment.id, segment.start, segment.wall_offset))
        {
            self.findings
                .notice("the inputs hold a part of a recording more than once, and its samples count each time".into());
        }
        self.wanted.clear();
        self.wanted.resize(segment.dictionary.contexts.items().len() + 1, None);
        for event in segment.dictionary.events.items() {
            self.event_index(segment, event.id);
        }
        if self
            .findings
            .origins
            .iter()
            .rev()
            .take(64)
            .all(|origin| origin.run != segment.origin.run)
            && !segment.origin.writer.is_empty()
        {
            segment.origin.notices.iter().for_each(|notice| self.findings.notice(notice.clone()));
            self.findings.origins.push(segment.origin.clone());
        }
        if segment.dictionary.details.values().any(|details| details.has_late_names) {
            self.findings.notice("a perf map was written after its samples, as the JVM's is, so JIT code that was freed in between has its successor's name".into());
        }
        if segment.dictionary.cgroups.items().iter().any(|cgroup| cgroup.kernel_id == 0) {
            self.findings.notice(
                "the kernel gave no cgroup for some tasks, so theirs was read from /proc and can lag a move by 2 s"
                    .into(),
            );
        }
    }

    /// Notes a step of the wall clock, after which times are missing or come twice.
    fn follow_clock(&mut self, segment: &Segment, header: &FrameHeader) {
        let Some((_, before)) = self
            .clock
            .replace((segment.origin.run, header.wall_offset))
            .filter(|&(run, before)| run == segment.origin.run && before != header.wall_offset)
        else {
            return;
        };
        let (from, to) = ((header.start as i64).wrapping_add(before), header.wall(header.start));
        if self.filter.window.clip((from.min(to), from.max(to))).is_some() {
            let [from_text, to_text] = [from, to].map(|time| {
                jiff::Timestamp::from_nanosecond(time.into())
                    .map_or_else(|_| String::new(), |time| format!("{time:.0}"))
            });
            let effect = if to < from {
                "so the times between are ambiguous: they occur twice, and a window takes both"
            } else {
                "or the host was suspended, so nothing lies between"
            };
            self.findings.notice(format!(
                "the host's clock was set from {from_text} to {to_text}, {effect}"
            ));
        }
    }

    /// Counts a loss or a gap. Gives whether the filter wants the item, as far as its time, CPU and event tell.
    fn account_for(&mut self, segment: &Segment, header: &FrameHeader, item: &Item) -> bool {
        let filter = self.filter;
        let within = |from: u64, to: u64, cpu: Option<u32>| {
            filter
                .window
                .clip((header.wall(from), header.wall(to)))
                .filter(|_| cpu.is_none() || filter.wants_cpu(cpu))
        };
        match item {
            Item::Task(entry) => filter.window.contains(header.wall(entry.time)),
            Item::Gap(gap) => within(gap.from, gap.to, gap.cpu)
                .map(|span| self.findings.add_gap(gap.cause, gap.cpu, span))
                .is_some(),
            // Nobody knows whose the lost samples were, so a loss counts whatever tasks the filter wants.
            Item::Loss(loss) => {
                let losses = match loss.event.map(|id| self.event_index(segment, id)) {
                    _ if within(loss.from, loss.to, loss.cpu).is_none() => return false,
                    Some(None) => return false,
                    Some(Some(index)) => &mut self.findings.events[index].lost,
                    None => &mut self.findings.other_losses,
                };
                let count = losses.entry(loss.cause).or_default();
                *count = count.saturating_add(loss.count);
                true
            }
        }
    }

    #[inline]
    fn wants_context(&mut self, segment: &Segment, id: u32) -> bool {
        let index = segment.dictionary.contexts.index(id).unwrap_or(self.wanted.len() - 1);
        *self.wanted[index]
            .get_or_insert_with(|| self.filter.wants_context(segment, segment.context(id)))
    }

    fn frame<V: Visitor>(
        &mut self,
        segment: &Segment,
        header: &FrameHeader,
        timeline: &TimelineDecoder,
        visitor: &mut V,
    ) -> Result<()> {
        let (filter, tests_tasks) = (self.filter, self.filter.tests_tasks());
        filter
            .window
            .clip((header.wall(header.start), header.wall(header.end)))
            .into_iter()
            .for_each(|(from, to)| self.findings.cover(from, to));
        for item in &timeline.items {
            if self.account_for(segment, header, item) {
                visitor.item(segment, header, item);
            }
        }
        for run in timeline.runs().filter(|run| filter.wants_cpu(run.cpu)) {
            let Some(event_index) = self.event_index(segment, run.event) else { continue };
            let has_stacks =
                segment.event(run.event).is_some_and(|event| event.call_graph != call_graph::NONE);
            let (mut count, mut incomplete) = (0, 0);
            for index in 0..run.times.len() {
                let wall = header.wall(run.times[index]);
                if filter.window.contains(wall)
                    && (!tests_tasks || self.wants_context(segment, run.contexts[index]))
                {
                    count += 1;
                    incomplete += u64::from(has_stacks && !segment.is_whole(run.stacks[index]));
                    visitor.sample(
                        segment,
                        &Hit {
                            event: run.event,
                            event_index,
                            cpu: run.cpu,
                            wall,
                            row: run.row(index),
                        },
                    )?;
                }
            }
            let event = &mut self.findings.events[event_index];
            (event.samples, event.incomplete_stacks) =
                (event.samples + count, event.incomplete_stacks + incomplete);
        }
        visitor.end_frame(header);
        Ok(())
    }

    /// A store's files follow one another without a break, unless the recorder was down.
    fn find_outages(&mut self, inputs: &Inputs) {
        let mut reached: HashMap<usize, i64> = HashMap::default();
        for (store, (to, end)) in
            inputs.files.iter().filter_map(|input| input.store.zip(input.span))
        {
            let reached = reached.entry(store).or_insert(to);
            let from = std::mem::replace(reached, end.max(*reached));
            if let Some(span) = self
                .filter
                .window
                .clip((from, to))
                .filter(|_| from.saturating_add(MILLISECOND as i64) < to)
            {
                self.findings.add_gap(Cause::NOT_RECORDING, None, span);
            }
        }
    }
}
