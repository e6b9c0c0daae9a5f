//! Samples as columns, in one run for each event and CPU.

use super::Fault;
use super::entries::{Run, SampleBlock};
use super::stacks::RisingIds;
use super::wire::{Input, Payload, narrow, put_varint, unzigzag, zigzag};
use foldhash::HashMap;

/// A sample whose task and stack are ids of the segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row<'a> {
    pub time: u64,
    pub context: u32,
    pub stack: u32,
    pub period: u64,
    pub payload: &'a [u8],
}

#[derive(Default)]
struct RunBuilder {
    event: u32,
    cpu: Option<u32>,
    times: Vec<u64>,
    contexts: Vec<u8>,
    stacks: Vec<u8>,
    /// Stays empty for as long as all periods equal `period`.
    periods: Vec<u8>,
    period: u64,
    last_period: u64,
    payload_sizes: Vec<u8>,
    payloads: Vec<u8>,
    last_payload: usize,
    context: u32,
    stack: u32,
    stack_ids: RisingIds,
}

impl RunBuilder {
    #[inline]
    fn push(&mut self, row: &Row<'_>) -> usize {
        if self.times.is_empty() {
            self.period = row.period;
        } else if row.period != self.period || !self.periods.is_empty() {
            if self.periods.is_empty() {
                (0..self.times.len()).for_each(|_| put_varint(&mut self.periods, self.period));
            }
            put_varint(&mut self.periods, row.period);
        }
        self.times.push(row.time);
        self.last_period = row.period;
        put_varint(
            &mut self.contexts,
            if row.context == self.context { 0 } else { u64::from(row.context) + 1 },
        );
        put_varint(
            &mut self.stacks,
            if row.stack == self.stack { 0 } else { self.stack_ids.encode(row.stack) + 1 },
        );
        (self.context, self.stack) = (row.context, row.stack);
        if crate::records::is_same(&self.payloads[self.last_payload..], row.payload) {
            self.payload_sizes.push(0);
            return 0;
        }
        put_varint(&mut self.payload_sizes, row.payload.len() as u64 + 1);
        self.last_payload = self.payloads.len();
        self.payloads.extend_from_slice(row.payload);
        row.payload.len()
    }

    /// The median of a few of the distances between samples.
    fn step(&self) -> u64 {
        let mut steps: Vec<u64> = self
            .times
            .windows(2)
            .step_by(self.times.len() / 31 + 1)
            .map(|pair| pair[1].saturating_sub(pair[0]))
            .collect();
        steps.sort_unstable();
        steps.get(steps.len() / 2).copied().unwrap_or(0)
    }

    fn restart(&mut self, event: u32, cpu: Option<u32>, known_stacks: u32) {
        self.times.clear();
        for column in [
            &mut self.contexts,
            &mut self.stacks,
            &mut self.periods,
            &mut self.payload_sizes,
            &mut self.payloads,
        ] {
            column.clear();
        }
        (self.event, self.cpu, self.last_payload, self.context, self.stack) = (event, cpu, 0, 0, 0);
        self.stack_ids.highest = known_stacks;
    }
}

/// Collects the samples of one frame.
#[derive(Default)]
pub struct SampleColumns {
    /// The first `index.len()` are in use; the others keep their memory for the next frame.
    runs: Vec<RunBuilder>,
    index: HashMap<(u32, Option<u32>), usize>,
    current: usize,
    known_stacks: u32,
    size: usize,
    columns: [Vec<u8>; 7],
}

impl SampleColumns {
    #[inline]
    pub fn push(&mut self, event: u32, cpu: Option<u32>, row: &Row<'_>) {
        if self.index.is_empty()
            || (self.runs[self.current].event, self.runs[self.current].cpu) != (event, cpu)
        {
            self.switch_run(event, cpu);
        }
        self.size += 8 + self.runs[self.current].push(row);
    }

    /// Adds the last row again at other times.
    pub fn repeat(&mut self, times: impl ExactSizeIterator<Item = u64>) {
        let (run, count) = (&mut self.runs[self.current], times.len());
        run.times.extend(times);
        for unchanged in [&mut run.contexts, &mut run.stacks, &mut run.payload_sizes] {
            unchanged.resize(unchanged.len() + count, 0);
        }
        if !run.periods.is_empty() {
            (0..count).for_each(|_| put_varint(&mut run.periods, run.last_period));
        }
        self.size += 8 * count;
    }

    fn switch_run(&mut self, event: u32, cpu: Option<u32>) {
        let next = self.index.len();
        self.current = *self.index.entry((event, cpu)).or_insert(next);
        if self.current == next {
            self.runs.resize_with(self.runs.len().max(next + 1), RunBuilder::default);
            self.runs[next].restart(event, cpu, self.known_stacks);
            // Counted far above its size, so that the list of runs stays below the decoder's limit for one body.
            self.size += 128;
        }
    }

    /// About how many bytes [`Self::write`] would add.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Each run's event and count.
    pub fn counts(&self) -> impl Iterator<Item = (u32, u64)> {
        self.runs[..self.index.len()].iter().map(|run| (run.event, run.times.len() as u64))
    }

    pub fn write(&mut self, frame_start: u64, payload: &mut Payload) {
        if self.index.is_empty() {
            return;
        }
        self.columns.iter_mut().for_each(Vec::clear);
        let [time_low, time_high, contexts, stacks, periods, payload_sizes, payloads] =
            &mut self.columns;
        let mut head = SampleBlock { known_stacks: self.known_stacks, runs: Vec::new() };
        for run in &self.runs[..self.index.len()] {
            let (step, has_payloads) = (run.step(), !run.payloads.is_empty());
            for pair in run.times.windows(2) {
                // The low byte is noise and the rest is not, so apart they compress better.
                let code = zigzag(pair[1].wrapping_sub(pair[0]).wrapping_sub(step));
                time_low.push(code as u8);
                put_varint(time_high, code >> 8);
            }
            contexts.extend(&run.contexts);
            stacks.extend(&run.stacks);
            periods.extend(&run.periods);
            if has_payloads {
                payload_sizes.extend(&run.payload_sizes);
                payloads.extend(&run.payloads);
            }
            let (count, first) = (run.times.len() as u32, run.times[0].wrapping_sub(frame_start));
            let period = run.periods.is_empty().then_some(run.period);
            head.runs.push(Run {
                event: run.event,
                cpu: run.cpu,
                count,
                first,
                step,
                period,
                has_payloads,
            });
        }
        payload.block(&head, &self.columns);
    }

    pub fn clear(&mut self, known_stacks: u32) {
        self.index.clear();
        (self.size, self.known_stacks) = (0, known_stacks);
    }
}

/// The decoded samples of a frame.
#[derive(Debug, Default)]
pub struct DecodedSamples {
    runs: Vec<(Run, usize)>,
    times: Vec<u64>,
    contexts: Vec<u32>,
    stacks: Vec<u32>,
    periods: Vec<u64>,
    payload_spans: Vec<(u32, u32)>,
    payloads: Vec<u8>,
}

/// The samples of one event on one CPU, mostly in time order.
#[derive(Clone, Copy, Debug)]
pub struct RunColumns<'a> {
    pub event: u32,
    pub cpu: Option<u32>,
    pub times: &'a [u64],
    pub contexts: &'a [u32],
    pub stacks: &'a [u32],
    pub periods: &'a [u64],
    payload_spans: &'a [(u32, u32)],
    payloads: &'a [u8],
}

impl<'a> RunColumns<'a> {
    #[inline]
    pub fn row(&self, index: usize) -> Row<'a> {
        let (start, end) = self.payload_spans[index];
        let payload = &self.payloads[start as usize..end as usize];
        Row {
            time: self.times[index],
            context: self.contexts[index],
            stack: self.stacks[index],
            period: self.periods[index],
            payload,
        }
    }
}

impl DecodedSamples {
    pub fn clear(&mut self) {
        self.runs.clear();
        self.times.clear();
        self.contexts.clear();
        self.stacks.clear();
        self.periods.clear();
        self.payload_spans.clear();
        self.payloads.clear();
    }

    pub fn read(&mut self, mut body: Input<'_>, frame_start: u64) -> Result<(), Fault> {
        let head: SampleBlock = body.entry()?;
        let [
            mut time_low,
            mut time_high,
            mut contexts,
            mut stacks,
            mut periods,
            mut payload_sizes,
            mut payloads,
        ] = body.columns()?;
        for run in head.runs {
            let count = run.count as usize;
            if count == 0 || count > contexts.0.len() {
                return Err(Fault::Malformed);
            }
            self.runs.push((run, self.times.len()));
            let mut time = frame_start.wrapping_add(run.first);
            self.times.push(time);
            for &low in time_low.take(count as u64 - 1)? {
                time = time
                    .wrapping_add(run.step)
                    .wrapping_add(unzigzag(time_high.varint()? << 8 | u64::from(low)));
                self.times.push(time);
            }
            let (mut context, mut stack, mut stack_ids) =
                (0, 0, RisingIds { highest: head.known_stacks });
            for _ in 0..count {
                context = contexts.varint()?.checked_sub(1).map_or(Ok(context), narrow)?;
                stack = stacks
                    .varint()?
                    .checked_sub(1)
                    .map_or(Ok(stack), |code| stack_ids.decode(code))?;
                self.contexts.push(context);
                self.stacks.push(stack);
            }
            match run.period {
                Some(period) => self.periods.resize(self.times.len(), period),
                None => (0..count)
                    .try_for_each(|_| periods.varint().map(|period| self.periods.push(period)))?,
            }
            let mut span = (0, 0);
            for _ in 0..if run.has_payloads { count } else { 0 } {
                if let Some(size) = payload_sizes.varint()?.checked_sub(1) {
                    let start = self.payloads.len() as u32;
                    self.payloads.extend_from_slice(payloads.take(size)?);
                    span = (start, self.payloads.len() as u32);
                }
                self.payload_spans.push(span);
            }
            self.payload_spans.resize(self.times.len(), (0, 0));
        }
        Ok(())
    }

    pub fn runs(&self) -> impl Iterator<Item = RunColumns<'_>> {
        self.runs.iter().map(|&(run, start)| {
            let rows = start..start + run.count as usize;
            RunColumns {
                event: run.event,
                cpu: run.cpu,
                times: &self.times[rows.clone()],
                contexts: &self.contexts[rows.clone()],
                stacks: &self.stacks[rows.clone()],
                periods: &self.periods[rows.clone()],
                payload_spans: &self.payload_spans[rows],
                payloads: &self.payloads,
            }
        })
    }
}
