//! Asks the host about records as they arrive, before they are put in order: a container may be gone in 50 ms.

use super::Scout;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::host::{Job, MapsLine, Pool, WATCH_BUNDLES, Watch};
use crate::records::{Event, Sideband, SidebandBatch, links};
use crate::symbols::{Image, ImageRef, Mapped, Source};
use crate::track::{Change, Inquiry, Mapping, Timed};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How far up a process that has already gone is followed, for a root to find its binaries under.
const MOST_ANCESTORS: usize = 4;

/// The change that a record stands for, if it is one for the tracker. `mapping` makes the mapping of a MMAP2.
pub fn change_of(
    record: Sideband<&[u8]>,
    cpu: Option<u32>,
    mapping: impl FnOnce(u32, u32, MapsLine<'_>) -> Mapping<ImageRef>,
) -> Option<Change<ImageRef>> {
    Some(match record.event {
        Event::Fork { pid, tid, parent_pid, parent_tid } => {
            Change::Fork { pid, tid, parent_pid, parent_tid }
        }
        Event::Exit { pid, tid, .. } => Change::Exit { pid, tid, cpu },
        Event::Comm { pid, tid, exec } => {
            Change::Comm { pid, tid, name: record.bytes.into(), exec }
        }
        Event::Namespaces { pid, tid, forked } => {
            Change::Namespaces { pid, tid, links: links(record.bytes).collect(), forked }
        }
        Event::Map { pid, tid, start, length, offset, file } => Change::Map {
            pid,
            mapping: mapping(
                pid,
                tid,
                MapsLine {
                    start,
                    end: start.saturating_add(length),
                    offset,
                    file,
                    path: record.bytes,
                },
            ),
        },
        Event::KernelSymbol { start, length, removed: true } => {
            Change::KernelUnmap { start, end: start.saturating_add(length) }
        }
        Event::KernelSymbol { start, length, removed: false } => {
            Change::KernelMap(Image::generated(record.bytes, start, length))
        }
        Event::Cgroup { .. }
        | Event::Lost { .. }
        | Event::LostSamples { .. }
        | Event::Throttle { .. } => return None,
    })
}

pub struct Intake {
    pub scout: Arc<Scout>,
    urgent: Pool,
    /// When a cgroup or a namespace was last made.
    last_container_sign: u64,
    host_inodes: Vec<u64>,
    recent_sets: HashSet<u32>,
    /// Of the processes that started or ended in this second.
    parents: HashMap<u32, u32>,
}

impl Intake {
    pub fn new(scout: Arc<Scout>) -> Self {
        Self {
            host_inodes: scout
                .proc
                .host_namespaces()
                .iter()
                .map(|namespace| namespace.inode)
                .chain([0])
                .collect(),
            scout,
            last_container_sign: 0,
            recent_sets: HashSet::default(),
            parents: HashMap::default(),
            urgent: Pool::new("nsr-capture", true, 20 * MILLISECOND, 2 * SECOND),
        }
    }

    /// Starts the workers on a batch, and gives its changes to `add`. Cgroup records are left to the caller.
    pub fn receive(
        &mut self,
        cpu: u32,
        batch: &SidebandBatch,
        mut add: impl FnMut(Timed<ImageRef>),
    ) {
        let proc = &self.scout.proc;
        let mut inquiries: HashMap<u32, (Inquiry, bool)> = HashMap::default();
        // By process and filesystem, each with a thread that mapped them.
        let mut captures: HashMap<(u32, u64), (u32, Vec<Mapped>)> = HashMap::default();
        let mut requests = Vec::new();
        for record in batch.iter() {
            let mut inquire = |tid: u32, moved: bool| {
                let (inquiry, any_move) = inquiries.entry(tid).or_default();
                *any_move |= moved;
                inquiry.clone()
            };
            let inquiry = match record.event {
                Event::Namespaces { tid, forked: false, .. } => Some(inquire(tid, true)),
                // A `clone` that makes namespaces may make a time namespace too. It shows as a list not seen lately.
                Event::Namespaces { pid, tid, .. }
                    if pid == tid
                        && !links(record.bytes)
                            .all(|link| self.host_inodes.contains(&link.inode))
                        && self.recent_sets.insert(crc32fast::hash(record.bytes)) =>
                {
                    Some(inquire(tid, false))
                }
                Event::Comm { tid, exec: true, .. } if proc.reads_cgroups() => {
                    Some(inquire(tid, false))
                }
                Event::Cgroup { id } => {
                    requests.push(Watch::Created {
                        id,
                        path: record.bytes.into(),
                        time: record.time,
                    });
                    None
                }
                Event::Fork { pid, tid, parent_pid, .. } | Event::Exit { pid, tid, parent_pid }
                    if pid == tid =>
                {
                    self.parents.insert(pid, parent_pid);
                    None
                }
                _ => None,
            };
            let mapping = |pid: u32, tid: u32, line: MapsLine<'_>| {
                let mapping = Image::mapping(pid, line);
                if let Source::File(capture) = &mapping.image.source
                    && let Some(held) = self.scout.library.holdings.recall(line.file)
                {
                    let _ = capture.set(Ok(held));
                } else if matches!(mapping.image.source, Source::File(_) | Source::Jit { .. }) {
                    let MapsLine { start, end, file, .. } = line;
                    let mapped = Mapped {
                        image: mapping.image.clone(),
                        start,
                        end,
                        file,
                        time: record.time,
                    };
                    captures
                        .entry((pid, file.lane()))
                        .or_insert_with(|| (tid, Vec::new()))
                        .1
                        .push(mapped);
                }
                mapping
            };
            if let Some(change) = change_of(record, Some(cpu), mapping) {
                add(Timed { time: record.time, change, inquiry });
            }
        }
        if !requests.is_empty() || inquiries.values().any(|(_, moved)| *moved) {
            self.last_container_sign = clock::now();
            requests.push(Watch::Moved);
        } else if clock::now() < self.last_container_sign + WATCH_BUNDLES
            && batch.iter().any(|record| matches!(record.event, Event::Comm { exec: true, .. }))
        {
            // runc has written its state by the time that the container's program starts, however slow it was.
            requests.push(Watch::Executed);
        }
        self.scout.watch(requests);
        let inquiries = inquiries.into_iter().map(|(tid, (inquiry, moved))| -> Job {
            let proc = proc.clone();
            let job = move || {
                if let Some(facts) =
                    proc.folder(tid).ok().and_then(|thread| proc.facts(thread, moved))
                {
                    let _ = inquiry.set(facts);
                }
            };
            (None, Box::new(job))
        });
        let captures = captures.into_iter().map(|((pid, lane), (tid, mappings))| -> Job {
            let line = std::iter::successors(Some(pid), |pid| self.parents.get(pid).copied());
            let (ancestors, library): (Vec<u32>, _) =
                (line.skip(1).take(MOST_ANCESTORS).collect(), self.scout.library.clone());
            (
                Some(lane),
                Box::new(move || library.holdings.capture([pid, tid], &ancestors, &mappings)),
            )
        });
        self.urgent.submit(inquiries.chain(captures));
    }

    /// Waits at most `patience` for the workers to finish.
    pub fn settle(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.urgent.backlog() > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The work of each second, which replaces workers that are stuck.
    pub fn tend(&mut self) {
        self.recent_sets.clear();
        self.parents.clear();
        self.urgent.submit([]);
    }
}
