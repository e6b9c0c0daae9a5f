//! Empties one CPU's two rings into batches for the writer. Never waits, and allocates nothing for a record.

use super::{Kick, MappedRing, Ring, SIDEBAND_LAYOUT};
use crate::clock;
use crate::format::entries::{Cause, Gap, Loss};
use crate::records::{Cursor, Event, Header, Layout, RawSample, SampleBatch, SidebandBatch, kind};
use crossbeam_channel::{Receiver, Sender, bounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const BATCH_SIZE: usize = 192 << 10;
/// With less room than this, the next sideband record may not have fitted: a path takes up to 4 KiB.
const SIDEBAND_MARGIN: usize = 4400;

/// What a reader tells the writer.
#[derive(Debug)]
pub enum Delivery {
    Sideband {
        cpu: u32,
        batch: SidebandBatch,
    },
    Samples {
        cpu: u32,
        batch: SampleBatch,
    },
    /// Everything from this lane that is older than `time` has been delivered.
    Watermark {
        lane: u32,
        time: u64,
    },
    Loss(Loss),
    Gap(Gap),
    /// Records of tasks are missing in this time, so nothing known of tasks can be trusted after its start.
    Blind {
        from: u64,
        to: u64,
    },
}

/// The budget for batches on their way to the writer, and the way back for empty ones.
pub struct Pools {
    /// Wakes the writer for what cannot wait until the end of the second. A message alone does not.
    pub bell: Kick,
    budget: usize,
    queued: AtomicUsize,
    held: AtomicUsize,
    samples: (Sender<SampleBatch>, Receiver<SampleBatch>),
    sideband: (Sender<SidebandBatch>, Receiver<SidebandBatch>),
}

impl Pools {
    pub fn new(budget: usize) -> nix::Result<Self> {
        Ok(Self {
            bell: Kick::new()?,
            budget,
            queued: AtomicUsize::new(0),
            held: AtomicUsize::new(0),
            samples: bounded(budget / BATCH_SIZE / 4 + 1),
            sideband: bounded(16),
        })
    }

    /// With the budget for this many sample rings of `ring_size` bytes.
    pub fn for_rings(count: usize, ring_size: usize) -> nix::Result<Self> {
        Self::new((20 << 20) + (count * ring_size.max(1 << 20) * 2).min(236 << 20))
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    /// The bytes that readers have handed over and the writer has not given back.
    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed) + self.held.load(Relaxed)
    }

    /// What the writer has copied out of batches and not yet dealt with, which counts against the budget too.
    pub fn set_held(&self, bytes: usize) {
        self.held.store(bytes, Relaxed);
    }

    /// Frees the empty batches that a burst has left.
    pub fn drop_spares(&self) {
        self.samples.1.try_iter().for_each(drop);
        self.sideband.1.try_iter().for_each(drop);
    }

    pub fn recycle_samples(&self, mut batch: SampleBatch) {
        self.queued.fetch_sub(batch.size(), Relaxed);
        batch.clear();
        let _ = self.samples.0.try_send(batch);
    }

    pub fn recycle_sideband(&self, mut batch: SidebandBatch) {
        self.queued.fetch_sub(batch.size(), Relaxed);
        batch.clear();
        let _ = self.sideband.0.try_send(batch);
    }
}

/// Tells which event wrote a sample, and how.
#[derive(Clone, Debug)]
pub struct SampleFormats {
    layouts: Vec<Layout>,
    /// Sorted. The kernel's id, and the event's index.
    ids: Vec<(u64, u32)>,
}

impl SampleFormats {
    /// With more than one layout, each must begin with the identifier.
    pub fn new(layouts: Vec<Layout>, mut ids: Vec<(u64, u32)>) -> Self {
        ids.sort_unstable();
        Self { layouts, ids }
    }

    #[inline]
    fn event_of(&self, id: u64) -> Option<u32> {
        if self.layouts.len() == 1 {
            Some(0)
        } else {
            self.ids.binary_search_by_key(&id, |entry| entry.0).ok().map(|at| self.ids[at].1)
        }
    }

    #[inline]
    fn decode<'a>(&self, body: &'a [u8]) -> Option<(u32, RawSample<'a>)> {
        let event = self.event_of(Cursor::new(body).u64()?)?;
        Some((event, self.layouts[event as usize].sample(body)?))
    }
}

/// What a pass over the rings saw of possible losses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    /// The time from which the sample ring may have been too full for a record.
    pub samples_since: Option<u64>,
    pub sideband_since: Option<u64>,
    /// The sums of LOST records, which say nothing of whose records they were.
    pub samples_lost: u64,
    pub sideband_lost: u64,
}

struct Outbox<M> {
    cpu: u32,
    to_writer: Sender<M>,
    pools: Arc<Pools>,
    samples: SampleBatch,
    sideband: SidebandBatch,
    /// Losses wait here for the next watermark, so a stalled writer's queue does not fill with them.
    losses: Vec<Loss>,
    throttled: Option<Gap>,
    is_throttled: bool,
}

impl<M: From<Delivery>> Outbox<M> {
    fn send(&self, delivery: Delivery) {
        // If the writer has gone, the supervisor is about to stop this thread.
        let _ = self.to_writer.send(delivery.into());
    }

    fn lose(&mut self, cause: Cause, event: Option<u32>, count: u64, (from, to): (u64, u64)) {
        match self.losses.iter_mut().find(|loss| (loss.cause, loss.event) == (cause, event)) {
            Some(loss) => (loss.count, loss.to) = (loss.count + count, loss.to.max(to)),
            None => self.losses.push(Loss { from, to, cause, cpu: Some(self.cpu), event, count }),
        }
    }

    fn send_samples(&mut self) {
        if self.samples.samples.is_empty() {
            return;
        }
        if self.pools.queued() > self.pools.budget {
            let mut batch = std::mem::take(&mut self.samples);
            batch
                .events(&batch.stamps)
                .for_each(|(event, count, span)| self.lose(Cause::QUEUE, Some(event), count, span));
            batch.clear();
            self.samples = batch;
            return;
        }
        // A batch that is mostly spare room is copied, so that the budget counts the memory that is really held.
        let batch = if self.samples.size() < BATCH_SIZE / 4 {
            let copy = self.samples.clone();
            self.samples.clear();
            copy
        } else {
            std::mem::replace(
                &mut self.samples,
                self.pools.samples.1.try_recv().unwrap_or_default(),
            )
        };
        self.pools.queued.fetch_add(batch.size(), Relaxed);
        self.send(Delivery::Samples { cpu: self.cpu, batch });
    }

    fn send_sideband(&mut self) {
        let Some(from) = self.sideband.iter().next().map(|record| record.time) else { return };
        // Samples give way first, because without these records all later ones lose their names.
        if self.pools.queued() > self.pools.budget + self.pools.budget / 2 {
            let (count, to) = (self.sideband.iter().count() as u64, clock::now());
            self.sideband.clear();
            self.lose(Cause::METADATA, None, count, (from, to));
            return;
        }
        let batch = std::mem::replace(
            &mut self.sideband,
            self.pools.sideband.1.try_recv().unwrap_or_default(),
        );
        self.pools.queued.fetch_add(batch.size(), Relaxed);
        self.send(Delivery::Sideband { cpu: self.cpu, batch });
    }

    /// Throttling comes and goes with each tick of the kernel, so one gap covers all of it between two watermarks.
    fn throttle(&mut self, time: u64, throttled: bool) {
        self.throttled
            .get_or_insert(Gap {
                from: time,
                to: time,
                cause: Cause::THROTTLED,
                cpu: Some(self.cpu),
            })
            .to = time;
        self.is_throttled = throttled;
    }
}

pub struct Drainer<M> {
    sample_ring: Ring<MappedRing>,
    sideband_ring: Ring<MappedRing>,
    pub formats: SampleFormats,
    outbox: Outbox<M>,
    /// When the rings were last emptied.
    last_pass: u64,
}

impl<M: From<Delivery>> Drainer<M> {
    pub fn new(
        cpu: u32,
        [samples, sideband]: [MappedRing; 2],
        formats: SampleFormats,
        pools: Arc<Pools>,
        to_writer: Sender<M>,
    ) -> Self {
        let (batch, sideband_batch) = Default::default();
        let outbox = Outbox {
            cpu,
            to_writer,
            pools,
            samples: batch,
            sideband: sideband_batch,
            losses: Vec::new(),
            throttled: None,
            is_throttled: false,
        };
        Self {
            sample_ring: Ring::new(samples),
            sideband_ring: Ring::new(sideband),
            formats,
            outbox,
            last_pass: clock::now(),
        }
    }

    /// Empties both rings. Full batches leave at once, and so do records that workers must act on before their task is gone.
    pub fn drain(&mut self) -> Pressure {
        let mut pressure = Pressure::default();
        let began = clock::now();
        self.drain_sideband(&mut pressure);
        self.drain_samples(&mut pressure);
        self.last_pass = began;
        pressure
    }

    fn drain_sideband(&mut self, pressure: &mut Pressure) {
        let (outbox, mut urgent, mut last_time) = (&mut self.outbox, false, self.last_pass);
        let whole = self.sideband_ring.drain(|header, body, room| {
            let Some(record) = SIDEBAND_LAYOUT.sideband(header, body) else { return };
            if room < SIDEBAND_MARGIN || matches!(record.event, Event::Lost { .. }) {
                pressure.sideband_since.get_or_insert(last_time);
            }
            last_time = record.time;
            match record.event {
                Event::Lost { count, .. } => return pressure.sideband_lost += count,
                Event::Map { .. }
                | Event::Cgroup { .. }
                | Event::Comm { exec: true, .. }
                | Event::Namespaces { forked: false, .. } => urgent = true,
                _ => {}
            }
            outbox.sideband.push(record);
            if outbox.sideband.size() >= BATCH_SIZE {
                outbox.send_sideband();
                outbox.pools.bell.kick();
            }
        });
        if !whole {
            outbox.lose(Cause::METADATA, None, 1, (last_time, clock::now()));
        }
        if urgent {
            outbox.send_sideband();
            outbox.pools.bell.kick();
        }
    }

    fn drain_samples(&mut self, pressure: &mut Pressure) {
        let (outbox, formats, mut last_time) = (&mut self.outbox, &self.formats, self.last_pass);
        let mut sheds_stacks = outbox.pools.queued() > outbox.pools.budget / 2;
        let whole = self.sample_ring.drain(|header: Header, body, room| {
            if header.kind == kind::SAMPLE {
                let Some((event, mut sample)) = formats.decode(body) else {
                    return outbox.lose(Cause::RING, None, 1, (last_time, last_time));
                };
                last_time = sample.time;
                if sheds_stacks && !sample.registers.is_empty() {
                    sample.registers = &[];
                    outbox.lose(Cause::UNWINDING, Some(event), 1, (last_time, last_time));
                }
                outbox.samples.push(event, header.misc, &sample);
                if outbox.samples.size() >= BATCH_SIZE {
                    outbox.send_samples();
                    outbox.pools.bell.kick();
                    sheds_stacks = outbox.pools.queued() > outbox.pools.budget / 2;
                }
            } else if let Some(record) = Layout::default().sideband(header, body) {
                match record.event {
                    Event::Lost { count, .. } => {
                        pressure.samples_lost += count;
                        pressure.samples_since.get_or_insert(last_time);
                    }
                    Event::LostSamples { count } => outbox.lose(
                        Cause::HARDWARE,
                        formats.event_of(0),
                        count,
                        (last_time, last_time),
                    ),
                    Event::Throttle { throttled, .. } => outbox.throttle(record.time, throttled),
                    _ => {}
                }
            }
            if room < usize::from(u16::MAX) {
                pressure.samples_since.get_or_insert(last_time);
            }
        });
        if !whole {
            outbox.send(Delivery::Gap(Gap {
                from: last_time,
                to: clock::now(),
                cause: Cause::RING,
                cpu: Some(outbox.cpu),
            }));
        }
    }

    pub fn wake_writer(&self) {
        self.outbox.pools.bell.kick();
    }

    pub fn has_sideband(&self) -> bool {
        !self.sideband_ring.is_empty()
    }

    pub fn lose(&mut self, cause: Cause, event: Option<u32>, count: u64, span: (u64, u64)) {
        self.outbox.lose(cause, event, count, span);
    }

    pub fn send(&self, delivery: Delivery) {
        self.outbox.send(delivery);
    }

    /// Hands over all that was drained. `watermark` must have been read before the last [`Self::drain`] began.
    pub fn deliver(&mut self, watermark: u64) {
        let outbox = &mut self.outbox;
        outbox.send_sideband();
        outbox.send_samples();
        for loss in std::mem::take(&mut outbox.losses) {
            if loss.cause == Cause::METADATA {
                outbox.send(Delivery::Blind { from: loss.from, to: loss.to });
            }
            outbox.send(Delivery::Loss(loss));
        }
        if let Some(mut gap) = outbox.throttled.take() {
            if std::mem::take(&mut outbox.is_throttled) {
                gap.to = gap.to.max(self.last_pass);
            }
            outbox.send(Delivery::Gap(gap));
        }
        outbox.send(Delivery::Watermark { lane: outbox.cpu, time: watermark });
    }
}
