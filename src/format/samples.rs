//! The columns of samples, in one *series* for each event and CPU.
//!
//! [`SampleWriter`] collects the samples of a chunk. [`DecodedSamples`] holds them after reading,
//! and shows each series as [`SampleColumns`].

use super::records::{SampleBlock, SampleSeries};
use super::wire::{PayloadWriter, RisingIdCodec, WireReader, put_varint, to_u32, unzigzag, zigzag};
use super::{ContextId, DecodeError, SampleCount, StackId};
use crate::model::{CpuId, EventId, MonotonicNs};
use crate::records::bytes_equal;
use foldhash::HashMap;
use std::ops::Range;

/// About how many bytes a sample takes before compression, without its payload.
const SAMPLE_BYTES: usize = 8;
/// The bytes that each series adds to the chunk's estimated size. It is far above its size, so that
/// the list of series in a chunk stays below the decoder's limit for the fields of one record.
const SERIES_BYTES: usize = 128;

/// A sample as a file holds it: its task and its stack are ids of the segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EncodedSample<'a> {
    pub time: MonotonicNs,
    pub context: ContextId,
    pub stack: StackId,
    pub period: u64,
    /// A tracepoint's raw data.
    pub payload: &'a [u8],
}

/// What the samples of a series have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct SeriesKey {
    event: EventId,
    cpu: Option<CpuId>,
}

/// The columns of one series while it is written. In most, 0 means "as the previous sample".
#[derive(Default)]
struct SeriesWriter {
    key: SeriesKey,
    times: Vec<MonotonicNs>,
    contexts: Vec<u8>,
    stacks: Vec<u8>,
    /// Stays empty for as long as all periods are equal.
    periods: Vec<u8>,
    payload_sizes: Vec<u8>,
    payloads: Vec<u8>,
    /// Only a thinned chunk has these.
    counts: Vec<u8>,
    last_context: ContextId,
    last_stack: StackId,
    last_period: u64,
    /// Where the last payload starts in `payloads`.
    last_payload_start: usize,
    stack_ids: RisingIdCodec,
}

impl SeriesWriter {
    /// Adds a sample, and returns how many bytes its payload has added.
    #[inline]
    fn push(&mut self, sample: &EncodedSample<'_>) -> usize {
        self.push_period(sample.period);
        self.times.push(sample.time);

        let is_same_context = sample.context == self.last_context;
        put_varint(
            &mut self.contexts,
            if is_same_context { 0 } else { u64::from(sample.context.0) + 1 },
        );
        self.last_context = sample.context;

        let is_same_stack = sample.stack == self.last_stack;
        put_varint(
            &mut self.stacks,
            if is_same_stack { 0 } else { self.stack_ids.encode(sample.stack.0) + 1 },
        );
        self.last_stack = sample.stack;

        if bytes_equal(&self.payloads[self.last_payload_start..], sample.payload) {
            self.payload_sizes.push(0);
            return 0;
        }
        put_varint(&mut self.payload_sizes, sample.payload.len() as u64 + 1);
        self.last_payload_start = self.payloads.len();
        self.payloads.extend_from_slice(sample.payload);
        sample.payload.len()
    }

    #[inline]
    fn push_period(&mut self, period: u64) {
        if self.periods.is_empty() && period != self.last_period {
            for _ in 0..self.times.len() {
                put_varint(&mut self.periods, self.last_period);
            }
        }
        if !self.periods.is_empty() {
            put_varint(&mut self.periods, period);
        }
        self.last_period = period;
    }

    /// Returns the median of up to 31 of the distances between samples, in nanoseconds.
    fn usual_step(&self) -> u64 {
        let pairs = self.times.windows(2).step_by(self.times.len() / 31 + 1);
        let mut steps: Vec<u64> = pairs.map(|pair| pair[1].0.saturating_sub(pair[0].0)).collect();
        steps.sort_unstable();
        steps.get(steps.len() / 2).copied().unwrap_or(0)
    }

    /// Empties it for another series, and keeps the memory.
    fn restart(&mut self, key: SeriesKey, known_stacks: StackId) {
        self.key = key;
        self.times.clear();
        self.contexts.clear();
        self.stacks.clear();
        self.periods.clear();
        self.payload_sizes.clear();
        self.counts.clear();
        self.payloads.clear();
        self.last_context = ContextId::default();
        self.last_stack = StackId::default();
        self.last_payload_start = 0;
        self.stack_ids = RisingIdCodec::above(known_stacks.0);
    }
}

/// The samples of the chunk that is being written.
#[derive(Default)]
pub struct SampleWriter {
    /// The first `indices.len()` are in use. The others keep their memory for the next chunk.
    series: Vec<SeriesWriter>,
    indices: HashMap<SeriesKey, usize>,
    /// The index of the series of the last sample.
    current: usize,
    known_stacks: StackId,
    size: usize,
    /// The columns of the record, kept for their memory.
    columns: [Vec<u8>; 8],
}

impl SampleWriter {
    /// Adds a sample.
    #[inline]
    pub fn push(&mut self, event: EventId, cpu: Option<CpuId>, sample: &EncodedSample<'_>) {
        let key = SeriesKey { event, cpu };
        if self.indices.is_empty() || self.series[self.current].key != key {
            self.switch_series(key);
        }
        self.size += SAMPLE_BYTES + self.series[self.current].push(sample);
    }

    /// Sets how many samples the last one stands for.
    pub fn set_count(&mut self, count: u64) {
        put_varint(&mut self.series[self.current].counts, count);
    }

    /// Adds the last sample again at each of `times`.
    pub fn repeat(&mut self, times: impl ExactSizeIterator<Item = MonotonicNs>) {
        let series = &mut self.series[self.current];
        let count = times.len();
        series.times.extend(times);
        for column in [&mut series.contexts, &mut series.stacks, &mut series.payload_sizes] {
            column.resize(column.len() + count, 0);
        }
        if !series.periods.is_empty() {
            for _ in 0..count {
                put_varint(&mut series.periods, series.last_period);
            }
        }
        self.size += SAMPLE_BYTES * count;
    }

    fn switch_series(&mut self, key: SeriesKey) {
        let unused = self.indices.len();
        self.current = *self.indices.entry(key).or_insert(unused);
        if self.current == unused {
            if self.series.len() == unused {
                self.series.push(SeriesWriter::default());
            }
            self.series[unused].restart(key, self.known_stacks);
            self.size += SERIES_BYTES;
        }
    }

    /// Returns about how many bytes [`Self::write`] would append.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the count of samples in each series.
    pub fn counts(&self) -> impl Iterator<Item = SampleCount> {
        self.series[..self.indices.len()]
            .iter()
            .map(|series| SampleCount { event: series.key.event, count: series.times.len() as u64 })
    }

    /// Appends one record with all samples, unless there are none.
    pub fn write(&mut self, chunk_start: MonotonicNs, payload: &mut PayloadWriter) {
        if self.indices.is_empty() {
            return;
        }
        for column in &mut self.columns {
            column.clear();
        }
        let [low_times, high_times, contexts, stacks, periods, payload_sizes, payloads, counts] =
            &mut self.columns;
        let mut head = SampleBlock { known_stacks: self.known_stacks, series: Vec::new() };
        for series in &self.series[..self.indices.len()] {
            let step_ns = series.usual_step();
            for pair in series.times.windows(2) {
                // The low byte is noise and the rest is not, so they compress better apart.
                let code = zigzag(pair[1].0.wrapping_sub(pair[0].0).wrapping_sub(step_ns));
                low_times.push(code as u8);
                put_varint(high_times, code >> 8);
            }
            contexts.extend(&series.contexts);
            stacks.extend(&series.stacks);
            periods.extend(&series.periods);
            counts.extend(&series.counts);
            let has_payloads = !series.payloads.is_empty();
            if has_payloads {
                payload_sizes.extend(&series.payload_sizes);
                payloads.extend(&series.payloads);
            }
            head.series.push(SampleSeries {
                event: series.key.event,
                cpu: series.key.cpu,
                count: series.times.len() as u32,
                first_ns: series.times[0].0.wrapping_sub(chunk_start.0),
                step_ns,
                period: series.periods.is_empty().then_some(series.last_period),
                has_payloads,
            });
        }
        let column_count = if counts.is_empty() { 7 } else { 8 };
        payload.block(&head, &self.columns[..column_count]);
    }

    /// Starts the next chunk. `known_stacks` is the highest stack id so far.
    pub fn clear(&mut self, known_stacks: StackId) {
        self.indices.clear();
        self.size = 0;
        self.known_stacks = known_stacks;
    }
}

/// Where a decoded series is in the arrays of [`DecodedSamples`].
#[derive(Debug)]
struct DecodedSeries {
    key: SeriesKey,
    samples: Range<usize>,
}

/// The samples of one chunk after decoding, as one array for each field.
#[derive(Debug, Default)]
pub struct DecodedSamples {
    series: Vec<DecodedSeries>,
    times: Vec<MonotonicNs>,
    contexts: Vec<ContextId>,
    stacks: Vec<StackId>,
    periods: Vec<u64>,
    counts: Vec<u32>,
    /// For each sample, its range of `payloads`.
    payload_ranges: Vec<Range<u32>>,
    payloads: Vec<u8>,
}

/// The decoded samples of one event on one CPU, mostly in time order.
#[derive(Clone, Copy, Debug)]
pub struct SampleColumns<'a> {
    pub event: EventId,
    pub cpu: Option<CpuId>,
    pub times: &'a [MonotonicNs],
    pub contexts: &'a [ContextId],
    pub stacks: &'a [StackId],
    pub periods: &'a [u64],
    /// How many samples each stands for.
    pub counts: &'a [u32],
    payload_ranges: &'a [Range<u32>],
    payloads: &'a [u8],
}

impl<'a> SampleColumns<'a> {
    /// Returns the sample at `index`, which must be less than the length of the columns.
    #[inline(always)]
    pub fn sample(&self, index: usize) -> EncodedSample<'a> {
        let Range { start, end } = self.payload_ranges[index];
        EncodedSample {
            time: self.times[index],
            context: self.contexts[index],
            stack: self.stacks[index],
            period: self.periods[index],
            payload: &self.payloads[start as usize..end as usize],
        }
    }
}

impl DecodedSamples {
    /// Empties it, and keeps the memory.
    pub fn clear(&mut self) {
        self.series.clear();
        self.times.clear();
        self.contexts.clear();
        self.stacks.clear();
        self.counts.clear();
        self.periods.clear();
        self.payload_ranges.clear();
        self.payloads.clear();
    }

    /// Adds the samples in the body of a record.
    pub fn read(
        &mut self,
        mut body: WireReader<'_>,
        chunk_start: MonotonicNs,
    ) -> Result<(), DecodeError> {
        let head: SampleBlock = body.fields()?;
        let [mut low_times, mut high_times, mut contexts, mut stacks] = body.columns()?;
        let [mut periods, mut payload_sizes, mut payloads] = body.columns()?;
        let mut counts = body.optional_column()?;
        for series in head.series {
            // Each sample has a byte of contexts, so a forged count allocates nothing.
            let count = series.count as usize;
            if count == 0 || count > contexts.rest().len() {
                return Err(DecodeError::Malformed);
            }
            let samples = self.times.len()..self.times.len() + count;

            let mut time = chunk_start.0.wrapping_add(series.first_ns);
            self.times.push(MonotonicNs(time));
            for &low in low_times.take(count as u64 - 1)? {
                let deviation = unzigzag(high_times.varint()? << 8 | u64::from(low));
                time = time.wrapping_add(series.step_ns).wrapping_add(deviation);
                self.times.push(MonotonicNs(time));
            }

            let mut context = ContextId::default();
            let mut stack = StackId::default();
            let mut stack_ids = RisingIdCodec::above(head.known_stacks.0);
            for _ in 0..count {
                if let Some(id) = contexts.varint()?.checked_sub(1) {
                    context = ContextId(to_u32(id)?);
                }
                if let Some(code) = stacks.varint()?.checked_sub(1) {
                    stack = StackId(stack_ids.decode(code)?);
                }
                self.contexts.push(context);
                self.stacks.push(stack);
            }

            if let Some(period) = series.period {
                self.periods.resize(samples.end, period);
            } else {
                for _ in 0..count {
                    self.periods.push(periods.varint()?);
                }
            }

            if let Some(counts) = &mut counts {
                for _ in 0..count {
                    self.counts.push(counts.varint_u32()?.max(1));
                }
            }
            self.counts.resize(samples.end, 1);
            if series.has_payloads {
                self.read_payloads(count, &mut payload_sizes, &mut payloads)?;
            } else {
                self.payload_ranges.resize(samples.end, 0..0);
            }
            let key = SeriesKey { event: series.event, cpu: series.cpu };
            self.series.push(DecodedSeries { key, samples });
        }
        Ok(())
    }

    fn read_payloads(
        &mut self,
        count: usize,
        sizes: &mut WireReader<'_>,
        payloads: &mut WireReader<'_>,
    ) -> Result<(), DecodeError> {
        let mut range = 0..0;
        for _ in 0..count {
            if let Some(size) = sizes.varint()?.checked_sub(1) {
                let start = self.payloads.len() as u32;
                self.payloads.extend_from_slice(payloads.take(size)?);
                range = start..self.payloads.len() as u32;
            }
            self.payload_ranges.push(range.clone());
        }
        Ok(())
    }

    /// Returns the columns of each series.
    pub fn series(&self) -> impl Iterator<Item = SampleColumns<'_>> {
        self.series.iter().map(|DecodedSeries { key, samples }| SampleColumns {
            event: key.event,
            cpu: key.cpu,
            times: &self.times[samples.clone()],
            contexts: &self.contexts[samples.clone()],
            stacks: &self.stacks[samples.clone()],
            periods: &self.periods[samples.clone()],
            counts: &self.counts[samples.clone()],
            payload_ranges: &self.payload_ranges[samples.clone()],
            payloads: &self.payloads,
        })
    }
}
