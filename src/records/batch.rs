//! Decoded records on their way to the writer. Batches are recycled, so filling one allocates nothing.

use super::{RawSample, Sideband, context, misc};

/// A place in a batch's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    start: u32,
    length: u32,
}

impl Span {
    #[inline]
    pub fn of(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.start as usize..][..self.length as usize]
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    #[inline]
    fn append(bytes: &mut Vec<u8>, data: &[u8]) -> Self {
        let span = Self { start: bytes.len() as u32, length: data.len() as u32 };
        bytes.extend_from_slice(data);
        span
    }

    /// Shares this span if it holds `data` already. The writer then knows a repeat by its span alone.
    #[inline]
    fn reuse_or_append(self, bytes: &mut Vec<u8>, data: &[u8]) -> Self {
        if is_same(self.of(bytes), data) { self } else { Self::append(bytes, data) }
    }
}

/// With AVX-512, `memcmp` takes hundreds of nanoseconds over the dangling pointer of an empty slice.
#[inline]
pub fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && (one.is_empty() || one == other)
}

/// When a sample was taken, and which of its batch's it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub time: u64,
    pub sample: u32,
}

/// A decoded sample. Those that follow it and differ only in time share it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub time: u64,
    pub cgroup: u64,
    pub period: u64,
    pub pid: u32,
    pub tid: u32,
    /// The index of the event, in the order given for the recording.
    pub event: u32,
    /// Markers and addresses, innermost first. Never empty.
    pub chain: Span,
    pub payload: Span,
    /// The user registers, followed by the copy of the stack.
    pub user_state: Span,
}

/// One CPU's samples, in the order of its ring.
#[derive(Clone, Debug, Default)]
pub struct SampleBatch {
    pub stamps: Vec<Stamp>,
    pub samples: Vec<Sample>,
    pub bytes: Vec<u8>,
}

impl SampleBatch {
    /// Adds a sample. `mode` is the record header's `misc`.
    #[inline]
    pub fn push(&mut self, event: u32, mode: u16, raw: &RawSample<'_>) {
        let (chain, payload) =
            self.samples.last().map_or_else(Default::default, |last| (last.chain, last.payload));
        let chain = if raw.chain.len() > 8 {
            chain.reuse_or_append(&mut self.bytes, raw.chain)
        } else {
            let marker = match mode & misc::MODE_MASK {
                misc::KERNEL => context::KERNEL,
                misc::USER => context::USER,
                _ => context::GUEST,
            };
            chain.reuse_or_append(
                &mut self.bytes,
                [marker.to_ne_bytes(), raw.ip.to_ne_bytes()].as_flattened(),
            )
        };
        let payload = payload.reuse_or_append(&mut self.bytes, raw.payload);
        let mut user_state = Span::default();
        if !raw.registers.is_empty() {
            user_state = Span::append(&mut self.bytes, raw.registers);
            user_state.length += Span::append(&mut self.bytes, raw.stack).length;
        }
        let RawSample { time, cgroup, period, pid, tid, .. } = *raw;
        let sample = Sample { time, cgroup, period, pid, tid, event, chain, payload, user_state };
        if self.samples.last().is_none_or(|last| Sample { time, ..*last } != sample) {
            self.samples.push(sample);
        }
        self.stamps.push(Stamp { time, sample: self.samples.len() as u32 - 1 });
    }

    #[inline]
    pub fn at(&self, stamp: Stamp) -> &Sample {
        &self.samples[stamp.sample as usize]
    }

    /// The runs of one event in `stamps`, each with its count and its first and last time.
    pub fn events<'a>(
        &'a self,
        stamps: &'a [Stamp],
    ) -> impl Iterator<Item = (u32, u64, (u64, u64))> + 'a {
        let runs = stamps.chunk_by(|a, b| self.at(*a).event == self.at(*b).event);
        runs.map(|run| {
            (self.at(run[0]).event, run.len() as u64, (run[0].time, run[run.len() - 1].time))
        })
    }

    /// The bytes in use.
    #[inline]
    pub fn size(&self) -> usize {
        size_of_val(&*self.stamps) + size_of_val(&*self.samples) + self.bytes.len()
    }

    pub fn clear(&mut self) {
        self.stamps.clear();
        self.samples.clear();
        self.bytes.clear();
    }
}

/// One CPU's other records.
#[derive(Debug, Default)]
pub struct SidebandBatch {
    records: Vec<Sideband<Span>>,
    bytes: Vec<u8>,
}

impl SidebandBatch {
    pub fn push(&mut self, record: Sideband<&[u8]>) {
        let bytes = Span::append(&mut self.bytes, record.bytes);
        self.records.push(Sideband {
            time: record.time,
            cpu: record.cpu,
            event: record.event,
            bytes,
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = Sideband<&[u8]>> {
        self.records.iter().map(|&Sideband { time, cpu, event, bytes }| Sideband {
            time,
            cpu,
            event,
            bytes: bytes.of(&self.bytes),
        })
    }

    /// The bytes in use.
    pub fn size(&self) -> usize {
        self.records.len() * size_of::<Sideband<Span>>() + self.bytes.len()
    }

    pub fn clear(&mut self) {
        self.records.clear();
        self.bytes.clear();
    }
}
