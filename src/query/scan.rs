//! The one pass that all reading commands share. It holds one segment's definitions and one frame at a time.

use super::findings::EventFindings;
use super::generations::Generations;
use super::inputs::Input;
use super::{Findings, Inputs, Segment};
use crate::clock::MILLISECOND;
use crate::error::{Context, Result};
use crate::format::entries::{Cause, Gap};
use crate::format::{
    Dictionary, Fault, FrameHeader, FrameKind, Item, ReadAt, Row, Scanner, SegmentIndex, TimelineDecoder, Unpacker,
};
use foldhash::HashMap;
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

    fn begin_segment(&mut self, _segment: &Segment) -> Result<()> {
        Ok(())
    }

    /// `horizon` is the earliest time in this frame and the segment's later ones. Giving false skips the frame.
    fn begin_frame(&mut self, _segment: &Segment, _header: &FrameHeader, _horizon: u64) -> Result<bool> {
        Ok(true)
    }

    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()>;

    fn item(&mut self, _segment: &Segment, _header: &FrameHeader, _item: &Item) {}

    fn end_segment(&mut self, _segment: &Segment) -> Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Pass {
    findings: Findings,
    event_indices: HashMap<Rc<str>, usize>,
    generations: Generations,
    unpacker: Unpacker,
    stored: Vec<u8>,
    timeline: TimelineDecoder,
}

pub fn scan<V: Visitor>(inputs: &Inputs, visitor: &mut V) -> Result<Findings> {
    let mut pass = Pass::default();
    for input in &inputs.files {
        match input.open()? {
            Some(source) => pass.file(input, &*source, visitor)?,
            None => pass.findings.notice(format!("{} expired from its store while it was being read", input.name)),
        }
    }
    pass.find_outages(inputs);
    pass.findings.gaps.sort_by_key(|gap| (gap.from, gap.cpu));
    Ok(pass.findings)
}

impl Pass {
    fn file<V: Visitor>(&mut self, input: &Input, source: &dyn ReadAt, visitor: &mut V) -> Result<()> {
        let (mut scanner, mut is_closed) = (Scanner::new(source), source.size() > 0);
        while let Some(index) = scanner.next_segment().context(format_args!("cannot read {}", input.name))? {
            is_closed &= index.is_closed();
            self.segment(source, &mut scanner, &index, visitor)?;
        }
        self.findings.files += 1;
        self.findings.bytes += source.size();
        self.findings.unfinished.extend((!is_closed || scanner.torn_tail > 0).then(|| input.name.clone()));
        self.findings.torn.extend((scanner.torn_tail > 0).then(|| input.name.clone()));
        self.findings.damage.extend(scanner.damage.into_iter().map(|damage| (input.name.clone(), damage)));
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
                if frame.header.kind == FrameKind::DEFINITIONS { dictionary.absorb(payload) } else { Ok(()) }
            }) {
                scanner.note(frame.damage(fault));
                match fault {
                    Fault::TooNew => return Ok(None),
                    Fault::TooLarge => break,
                    Fault::Checksum | Fault::Malformed => {}
                }
            }
        }
        Ok(Some(dictionary))
    }

    fn event_index(&mut self, segment: &Segment, id: u32) -> usize {
        let (name, events) = (segment.event_name(id), &mut self.findings.events);
        *self.event_indices.entry(name.clone()).or_insert_with(|| {
            let info = segment.event(id).cloned().unwrap_or_default();
            events.push(EventFindings {
                name,
                is_clock: info.is_clock(),
                frequency: info.frequency,
                period: info.period,
                call_graph: info.call_graph,
                ..EventFindings::default()
            });
            events.len() - 1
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
            .scan(u64::MAX, |earliest, frame| Some(*earliest = frame.header.start.min(*earliest)).map(|()| *earliest))
            .collect();
        let mut timeline = std::mem::take(&mut self.timeline);
        for frame in frames {
            let header = &frame.header;
            if !visitor.begin_frame(&segment, header, horizons.pop().unwrap_or(0))? {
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
        for event in segment.dictionary.events.items() {
            self.event_index(segment, event.id);
        }
        if self.findings.origins.iter().rev().take(64).all(|origin| origin.run != segment.origin.run)
            && !segment.origin.writer.is_empty()
        {
            segment.origin.notices.iter().for_each(|notice| self.findings.notice(notice.clone()));
            self.findings.origins.push(segment.origin.clone());
        }
        if segment.dictionary.cgroups.items().iter().any(|cgroup| cgroup.kernel_id == 0) {
            self.findings.notice(
                "the kernel gave no cgroup for some tasks, so theirs was read from /proc and can lag a move by 2 s"
                    .into(),
            );
        }
    }

    fn frame<V: Visitor>(
        &mut self,
        segment: &Segment,
        header: &FrameHeader,
        timeline: &TimelineDecoder,
        visitor: &mut V,
    ) -> Result<()> {
        self.findings.cover(header.wall(header.start), header.wall(header.end.max(header.start)));
        for item in &timeline.items {
            match item {
                Item::Loss(loss) => {
                    let event = loss.event.map(|id| self.event_index(segment, id));
                    let count = event
                        .map_or(&mut self.findings.other_losses, |index| &mut self.findings.events[index].lost)
                        .entry(loss.cause)
                        .or_default();
                    *count = count.saturating_add(loss.count);
                }
                Item::Gap(gap) => self.findings.add_gap(gap, header.wall(gap.from), header.wall(gap.to)),
                Item::Task(_) => {}
            }
            visitor.item(segment, header, item);
        }
        for run in timeline.runs() {
            let event_index = self.event_index(segment, run.event);
            for index in 0..run.times.len() {
                let row = run.row(index);
                visitor.sample(
                    segment,
                    &Hit { event: run.event, event_index, cpu: run.cpu, wall: header.wall(row.time), row },
                )?;
            }
            self.findings.events[event_index].samples += run.times.len() as u64;
        }
        Ok(())
    }

    /// A store's files follow one another without a break, unless the recorder was down.
    fn find_outages(&mut self, inputs: &Inputs) {
        let mut reached: HashMap<usize, i64> = HashMap::default();
        for (store, (to, end)) in inputs.files.iter().filter_map(|input| input.store.zip(input.span)) {
            let reached = reached.entry(store).or_insert(to);
            let from = std::mem::replace(reached, end.max(*reached));
            let is_explained =
                self.findings.gaps.iter().any(|gap| gap.cause == Cause::DISK && gap.from < to && from < gap.to);
            if from.saturating_add(MILLISECOND as i64) < to && !is_explained {
                self.findings.add_gap(&Gap { cause: Cause::NOT_RECORDING, ..Gap::default() }, from, to);
            }
        }
    }
}
