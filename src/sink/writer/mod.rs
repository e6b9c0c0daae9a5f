//! The writer thread: puts what the readers deliver in order, and decides when frames and segments end.
//!
//! It does no I/O. It gives workers a moment for names and unwind tables, and goes on receiving meanwhile.

mod bad_disk;

use super::disk::Unwritten;
use super::health::BusyCgroups;
use super::lanes::Lanes;
use super::scout::Mail;
use super::symbolizer::{Reply, Round, is_over};
use super::transcriber::Want;
use super::{Disk, Health, Intake, Symbolizer, Transcriber};
use crate::clock::{self, MILLISECOND, SECOND};
use crate::error::Result;
use crate::format::entries::{Cause, Gap, Loss};
use crate::format::{Encoder, Tally};
use crate::host::CgroupNews;
use crate::records::Event;
use crate::ring::{Control, Delivery, Kick, Pools};
use crate::symbols::ImageRef;
use crate::track::{Change, Next, Sequencer, Timed};
use crossbeam_channel::{Receiver, RecvError};
use std::sync::Arc;
use std::time::Duration;

/// Records are dealt with this long after their time, by when the workers have answered about them.
const HOLD_BACK: u64 = 50 * MILLISECOND;
/// How long after their deadline the readers have usually all delivered.
const DELIVERY_TIME: u64 = 3 * MILLISECOND;
/// A seek reads a segment's definitions, so even one file's segments are kept short.
pub const LONGEST_SEGMENT: u64 = 300 * SECOND;
/// An idle host still gets a frame this often, which tells idleness from an outage.
const HEARTBEAT: u64 = 10 * SECOND;
/// How much of each second may go to waiting for workers, which keeps a frame within 2 s of its samples.
const PATIENCE: u64 = 500 * MILLISECOND;
/// Names that are later than this go into the next frame.
const PATIENCE_FOR_NAMES: u64 = 200 * MILLISECOND;
const PATIENCE_AT_THE_END: u64 = 5 * SECOND;
const MINUTE: u64 = 60 * SECOND;
const MOST_WAITING_CHANGES: usize = 8192;
/// About what a change takes in memory, with what it points to.
const CHANGE_SIZE: usize = 200;

pub enum Message {
    Delivery(Delivery),
    /// A source of watermarks, from now on.
    Lane {
        lane: u32,
        since: u64,
        kick: Arc<Kick>,
    },
    Change(Timed<ImageRef>),
    /// Sampling begins. The recording's time span starts here.
    Start {
        time: u64,
    },
    /// Sampling ended then, and the readers have delivered everything.
    Stop {
        time: u64,
    },
}

impl From<Delivery> for Message {
    fn from(delivery: Delivery) -> Self {
        Self::Delivery(delivery)
    }
}

/// What the writer is connected to.
pub struct WriterSetup {
    pub inbox: Receiver<Message>,
    pub mailbox: Receiver<Mail>,
    pub intake: Intake,
    pub symbolizer: Symbolizer,
    pub disk: Disk,
    pub pools: Arc<Pools>,
    pub control: Arc<Control>,
    pub health: Arc<Health>,
    /// Whether any cgroup id but the root's proves that /proc's cgroups are not needed after all.
    pub placement_is_provisional: bool,
}

pub struct Writer {
    io: WriterSetup,
    transcriber: Transcriber,
    sequencer: Sequencer<ImageRef>,
    lanes: Lanes,
    /// The time at which sampling began, until the writer has got there.
    starts_at: Option<u64>,
    stopped_at: Option<u64>,
    /// What is left of [`PATIENCE`].
    patience: u64,
    next_seal: u64,
    last_seal: u64,
    segment_began: u64,
    file_began: u64,
    file_size: u64,
    starts_file: bool,
    muted_since: Option<u64>,
    unwritten_until: u64,
    needs_rescan: bool,
    busy_cgroups: BusyCgroups,
}

impl Writer {
    pub fn new(io: WriterSetup, mut transcriber: Transcriber) -> Self {
        transcriber.encoder.set_wall_offset(clock::wall_offset());
        // Until sampling starts, the tracker only learns what the first scan finds.
        transcriber.is_muted = true;
        let (sequencer, lanes, busy_cgroups) = Default::default();
        Self {
            io,
            transcriber,
            sequencer,
            lanes,
            starts_at: None,
            stopped_at: None,
            patience: PATIENCE,
            next_seal: u64::MAX,
            last_seal: 0,
            segment_began: 0,
            file_began: 0,
            file_size: 0,
            starts_file: true,
            muted_since: None,
            unwritten_until: 0,
            needs_rescan: false,
            busy_cgroups,
        }
    }

    pub fn run(mut self) -> Result<()> {
        while self.stopped_at.is_none() {
            let Ok(first) = self.await_messages() else { break };
            // Everything that has arrived comes first, because workers may have to act on it quickly.
            for message in first.into_iter().chain(self.io.inbox.clone().try_iter().take(4096)) {
                self.receive(message);
            }
            if let Some(time) = self
                .starts_at
                .take_if(|time| *time <= self.lanes.watermark() || self.stopped_at.is_some())
            {
                self.start(time);
            }
            if self.stopped_at.is_none() {
                self.advance(self.lanes.watermark().min(clock::now()).saturating_sub(HOLD_BACK));
                self.hurry_lanes();
            }
        }
        let time = self.stopped_at.unwrap_or_else(clock::now);
        self.finish(time)
    }

    /// Sleeps through the readers' deliveries at the end of a second, so that they cost one wakeup together.
    /// If one of them is late, any message ends the wait, and is given.
    fn await_messages(&self) -> Result<Option<Message>, RecvError> {
        let (inbox, now) = (&self.io.inbox, clock::now());
        let due = self.io.control.next_tick(self.lanes.watermark().min(now)) + DELIVERY_TIME;
        if self.next_seal == u64::MAX || due <= now || self.lanes.watermark() > now {
            return inbox.recv().map(Some);
        }
        if inbox.is_empty() {
            self.io.pools.bell.wait([], due);
        }
        Ok(None)
    }

    /// Waits for the workers, but goes on receiving, since a new container's files cannot wait.
    fn wait_for(&mut self, round: &Round, at_most: u64) {
        let began = clock::now();
        let deadline = began + at_most.min(self.patience);
        while !is_over(round) && clock::now() < deadline {
            let inbox = if self.stopped_at.is_some() {
                crossbeam_channel::never()
            } else {
                self.io.inbox.clone()
            };
            crossbeam_channel::select! {
                recv(round) -> _ => break,
                recv(inbox) -> message => match message {
                    Ok(message) => self.receive(message),
                    Err(_) => break,
                },
                default(Duration::from_nanos(deadline.saturating_sub(clock::now()).min(HOLD_BACK))) => self.io.symbolizer.nudge(),
            }
        }
        self.patience = self.patience.saturating_sub(clock::now() - began);
    }

    /// Asks about new places in code, and stores the names. No name can be added to a segment that has ended.
    fn name_functions(&mut self, ends_segment: bool) {
        let round = self.io.symbolizer.ask(self.transcriber.take_questions(ends_segment));
        self.wait_for(&round, PATIENCE_FOR_NAMES);
        if ends_segment {
            self.io
                .symbolizer
                .open_rounds()
                .iter()
                .for_each(|round| self.wait_for(round, u64::MAX));
        }
        for Reply { segment, binary, answer } in self.io.symbolizer.replies() {
            if segment == self.transcriber.encoder.segment() {
                self.transcriber.store_answer(binary, answer);
            }
        }
        self.transcriber.not_unwound.take().into_iter().for_each(|loss| self.record_loss(loss));
    }

    fn close_segment(&mut self, time: u64) {
        self.name_functions(true);
        self.io.disk.send(self.transcriber.close_segment(time), self.starts_file);
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Delivery(Delivery::Samples { cpu, batch }) => {
                if self.io.placement_is_provisional
                    && batch.samples.iter().any(|sample| sample.cgroup > 1)
                {
                    self.trust_cgroup_ids();
                }
                self.sequencer.add_samples(Some(cpu), batch);
            }
            Message::Delivery(Delivery::Sideband { cpu, batch }) => {
                self.io.intake.receive(cpu, &batch, |change| self.sequencer.add_change(change));
                for record in batch.iter() {
                    if let Event::Cgroup { id } = record.event {
                        self.trust_cgroup_ids();
                        // A path that starts with two slashes is the kernel's word for an error.
                        if !record.bytes.starts_with(b"//") {
                            self.transcriber.learn_cgroup(id, record.bytes, Some(record.time));
                        }
                    }
                }
                self.io.pools.recycle_sideband(batch);
            }
            Message::Delivery(Delivery::Watermark { lane, time }) => self.lanes.raise(lane, time),
            Message::Delivery(Delivery::Loss(loss)) => self.record_loss(loss),
            Message::Delivery(Delivery::Gap(gap)) => self.record_gap(gap),
            Message::Delivery(Delivery::Blind { from, to }) => {
                self.sequencer.add_change(Timed::new(from, Change::Blind { until: to }));
                self.record_gap(Gap { from, to, cause: Cause::METADATA, cpu: None });
                self.needs_rescan = true;
            }
            Message::Lane { lane, since, kick } => self.lanes.add(lane, since, kick),
            Message::Change(change) => self.sequencer.add_change(change),
            Message::Start { time } => self.starts_at = Some(time),
            Message::Stop { time } => self.stopped_at = Some(time),
        }
    }

    fn trust_cgroup_ids(&mut self) {
        if std::mem::take(&mut self.io.placement_is_provisional) {
            self.transcriber.uses_placement = false;
            self.io.intake.scout.proc.set_reads_cgroups(false);
        }
    }

    /// When much is waiting, asks the lanes that hold it up for a watermark before their deadline.
    fn hurry_lanes(&mut self) {
        self.io.pools.set_held(self.sequencer.waiting_changes() * CHANGE_SIZE);
        if self.io.pools.queued() > self.io.pools.budget() / 8
            || self.sequencer.waiting_changes() > MOST_WAITING_CHANGES
        {
            self.lanes.hurry(clock::now().saturating_sub(HOLD_BACK / 2));
        }
    }

    fn record_loss(&mut self, loss: Loss) {
        *self.io.health.totals().lost.entry(loss.cause).or_default() += loss.count;
        self.transcriber.encoder.loss(loss);
    }

    fn record_gap(&mut self, gap: Gap) {
        *self.io.health.totals().gaps.entry(gap.cause).or_default() +=
            gap.to.saturating_sub(gap.from);
        self.transcriber.encoder.gap(gap);
    }

    fn read_mail(&mut self) {
        for mail in self.io.mailbox.try_iter() {
            match mail {
                Mail::Change(change) => self.sequencer.add_change(change),
                Mail::Cgroup(CgroupNews::Found { id, path }) => {
                    self.transcriber.learn_cgroup(id, &path, None)
                }
                Mail::Cgroup(CgroupNews::Named { key, container }) => {
                    self.transcriber.name_cgroup(key, container)
                }
                Mail::Cgroup(CgroupNews::Resident { id, pid, time }) => self
                    .sequencer
                    .add_change(Timed::new(time, Change::Resident { pid, cgroup: id })),
                Mail::Cgroup(CgroupNews::Removed { id, time }) => {
                    self.transcriber.remove_cgroup(id, time)
                }
            }
        }
    }

    fn start(&mut self, time: u64) {
        self.advance(time);
        self.transcriber.is_muted = false;
        let Tally { losses, gaps, .. } = self.transcriber.begin_segment(time);
        losses.into_iter().for_each(|loss| self.transcriber.encoder.loss(loss));
        gaps.into_iter().for_each(|gap| self.transcriber.encoder.gap(gap));
        (self.segment_began, self.file_began, self.last_seal) = (time, time, time);
        self.next_seal = self.io.control.next_tick(time) - HOLD_BACK;
        // The file is a recording from the first moment.
        self.seal(time);
        self.transcriber.introduce_host();
    }

    /// Deals with everything older than `limit`.
    fn advance(&mut self, limit: u64) {
        self.read_mail();
        self.recover_from_disk_errors();
        self.follow_disk_queue();
        // A file ends at its very deadline, except that a long stall does not leave a trail of empty ones.
        while let Some(end) =
            self.file_deadline().filter(|&end| end < limit.min(self.stopped_at.unwrap_or(u64::MAX)))
        {
            let end =
                end.max(limit.min(self.stopped_at.unwrap_or(u64::MAX)).saturating_sub(2 * SECOND));
            self.transcribe(end);
            if self.file_deadline().is_some_and(|deadline| deadline <= end) {
                self.end_frame(end);
            }
        }
        self.transcribe(limit);
        if limit >= self.next_seal {
            self.tick(limit);
        }
    }

    fn transcribe(&mut self, limit: u64) {
        let frame_size = (Encoder::FRAME_SIZE as u64).min(self.io.disk.rotation.bytes) as usize;
        while let Some(next) = self.sequencer.next(limit) {
            match next {
                Next::Change(Timed { time, change: Change::Clock { wall_offset }, .. }, _) => {
                    if !self.transcriber.is_muted {
                        self.seal(time);
                    }
                    self.transcriber.encoder.set_wall_offset(wall_offset);
                }
                Next::Change(change, later) => self.transcriber.change(change, later),
                Next::Samples { cpu, stamps, batch } if self.transcriber.is_muted => {
                    let lose = |(event, count, (from, to)): (u32, u64, (u64, u64))| Loss {
                        from,
                        to,
                        cause: Cause::DISK,
                        cpu,
                        event: Some(event),
                        count,
                    };
                    let losses: Vec<Loss> = batch.events(stamps).map(lose).collect();
                    losses.into_iter().for_each(|loss| self.record_loss(loss));
                }
                Next::Samples { cpu, stamps, batch } => {
                    if let Some((held, left)) = self.transcriber.samples(cpu, stamps, batch) {
                        self.sequencer.put_back(left);
                        self.wait_for(&self.io.symbolizer.load_unwind_table(held), u64::MAX);
                    }
                }
            }
            if !self.transcriber.is_muted
                && (self.transcriber.encoder.unsealed_size() >= frame_size
                    || self.transcriber.is_segment_full())
            {
                self.end_frame(self.transcriber.time);
                self.follow_disk_queue();
            }
        }
        self.sequencer.spent().for_each(|batch| self.io.pools.recycle_samples(batch));
    }

    /// The work of each second.
    fn tick(&mut self, time: u64) {
        self.next_seal = self.io.control.next_tick(time + HOLD_BACK) - HOLD_BACK;
        self.transcriber.take_gaps(time).into_iter().for_each(|gap| self.record_gap(gap));
        self.name_functions(false);
        let is_due = !self.transcriber.encoder.is_empty()
            || time >= self.last_seal + HEARTBEAT
            || self.wants_new_file(time);
        if is_due && !self.transcriber.is_muted {
            self.end_frame(time);
        }
        self.transcriber.evict(time);
        // Once a minute, what a burst has taken goes back to the host.
        let shrinks = time / MINUTE != self.io.health.totals().progress / MINUTE;
        if shrinks {
            self.io.pools.drop_spares();
            self.sequencer.shrink();
            self.transcriber.tracker.shrink();
        }
        self.io.symbolizer.tend(shrinks);
        if self.stopped_at.is_none() {
            self.patience = PATIENCE;
        }
        let scout = &self.io.intake.scout;
        if std::mem::take(&mut self.transcriber.stacks.questions.has_new_modules) {
            scout.map_kernel();
        }
        if self.needs_rescan && !scout.is_scanning() {
            self.needs_rescan = false;
            self.transcriber.wants.clear();
            scout.rescan();
        }
        scout.find_out(self.transcriber.wants.drain());
        self.io.intake.tend();
        self.report_health(time);
    }

    fn file_deadline(&self) -> Option<u64> {
        self.file_began
            .checked_add(self.io.disk.rotation.nanos)
            .filter(|_| !self.transcriber.is_muted)
    }

    fn wants_new_file(&self, time: u64) -> bool {
        time.saturating_sub(self.file_began) >= self.io.disk.rotation.nanos
            || self.file_size >= self.io.disk.rotation.bytes
    }

    /// Seals a frame, and with it the segment or the file if their time has come.
    fn end_frame(&mut self, time: u64) {
        let new_file = self.wants_new_file(time);
        if !new_file
            && !self.transcriber.is_segment_full()
            && time < self.segment_began + LONGEST_SEGMENT
        {
            return self.seal(time);
        }
        self.close_segment(time);
        self.begin_segment(time, new_file);
    }

    fn seal(&mut self, time: u64) {
        let sealed = self.transcriber.encoder.seal(time);
        (self.file_size, self.last_seal) = (self.file_size + sealed.bytes.len() as u64, time);
        self.io.disk.send(sealed, std::mem::take(&mut self.starts_file));
    }

    fn begin_segment(&mut self, time: u64, new_file: bool) -> Tally {
        (self.segment_began, self.last_seal, self.starts_file) = (time, time, new_file);
        if new_file {
            (self.file_began, self.file_size) = (time, 0);
        }
        let abandoned = self.transcriber.begin_segment(time);
        self.transcriber.introduce_containers();
        abandoned
    }

    fn report_health(&mut self, time: u64) {
        let busiest = self.busy_cgroups.add(self.transcriber.take_busy_cgroups());
        let mut totals = self.io.health.totals();
        (totals.progress, totals.busiest) = (time, busiest);
        (totals.reader_queue_bytes, totals.disk_queue_bytes) =
            (self.io.pools.queued(), self.io.disk.queued());
        (totals.addresses, totals.named_addresses) = self.transcriber.stacks.questions.counts;
    }

    fn finish(mut self, time: u64) -> Result<()> {
        // The workers get a moment for what was asked about the last records.
        self.io.intake.settle(Duration::from_nanos(HOLD_BACK));
        (self.next_seal, self.patience) = (u64::MAX, PATIENCE_AT_THE_END);
        self.advance(clock::now());
        self.io.intake.scout.find_out(
            self.transcriber
                .wants
                .drain()
                .filter(|want| !matches!(want, Want::Process(_) | Want::Placement(_))),
        );
        self.io.intake.scout.last_look();
        self.advance(clock::now());
        if let Some(from) = self.muted_since {
            self.record_gap(Gap { from, to: time, cause: Cause::DISK, cpu: None });
        }
        self.transcriber.take_gaps(time).into_iter().for_each(|gap| self.record_gap(gap));
        self.report_health(time);
        self.close_segment(time);
        for Unwritten { tally, .. } in self.io.disk.finish()? {
            *self.io.health.totals().lost.entry(Cause::DISK).or_default() +=
                tally.samples.iter().map(|(_, count)| count).sum::<u64>();
        }
        Ok(())
    }
}
