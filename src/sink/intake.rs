//! Asks the host about records as they arrive, before they are put in order: a container may be gone in 50 ms.

use super::ImageRef;
use super::transcriber::Want;
use crate::clock::{self, MILLISECOND};
use crate::error::{Context, Result};
use crate::host::{CgroupNews, CgroupWatcher, Hierarchy, MapsLine, Pool, Proc, Runtimes, WATCH_BUNDLES, Watch};
use crate::records::{Event, Sideband, SidebandBatch, links};
use crate::symbols::Image;
use crate::track::{Change, Inquiry, Mapping, Timed};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The workers' answers. They wait for the writer's next round instead of waking it.
#[derive(Debug)]
pub enum Mail {
    Change(Timed<ImageRef>),
    Cgroup(CgroupNews),
}

/// The change that a record stands for, if it is one for the tracker. `mapping` makes the mapping of a MMAP2.
pub fn change_of(
    record: Sideband<&[u8]>,
    cpu: Option<u32>,
    mapping: impl FnOnce(u32, u32, MapsLine<'_>) -> Mapping<ImageRef>,
) -> Option<Change<ImageRef>> {
    Some(match record.event {
        Event::Fork { pid, tid, parent_pid, parent_tid } => Change::Fork { pid, tid, parent_pid, parent_tid },
        Event::Exit { pid, tid } => Change::Exit { pid, tid, cpu },
        Event::Comm { pid, tid, exec } => Change::Comm { pid, tid, name: record.bytes.into(), exec },
        Event::Namespaces { pid, tid, forked } => {
            Change::Namespaces { pid, tid, links: links(record.bytes).collect(), forked }
        }
        Event::Map { pid, tid, start, length, offset, file } => Change::Map {
            pid,
            mapping: mapping(
                pid,
                tid,
                MapsLine { start, end: start.saturating_add(length), offset, file, path: record.bytes },
            ),
        },
        Event::KernelSymbol { start, length, removed: true } => {
            Change::KernelUnmap { start, end: start.saturating_add(length) }
        }
        Event::KernelSymbol { start, length, removed: false } => Change::KernelMap(Mapping {
            start,
            end: start.saturating_add(length),
            offset: start,
            image: Image::kernel(record.bytes),
        }),
        Event::Cgroup { .. } | Event::Lost { .. } | Event::LostSamples { .. } | Event::Throttle { .. } => return None,
    })
}

/// Reads the state that no record told of: what was there before the start, or was missed.
pub struct Scout {
    pub proc: Arc<Proc>,
    pool: Pool,
    watcher: Sender<Vec<Watch>>,
    mail: Sender<Mail>,
}

impl Scout {
    pub fn start(
        proc: Arc<Proc>,
        hierarchy: Arc<Hierarchy>,
        runtimes: Runtimes,
    ) -> Result<(Arc<Self>, Receiver<Mail>)> {
        let ((mail, mailbox), (watcher, requests)) = (unbounded(), bounded(1024));
        let news = mail.clone();
        let watch =
            move || CgroupWatcher::new(hierarchy, runtimes, |item| _ = news.send(Mail::Cgroup(item))).run(&requests);
        std::thread::Builder::new().name("nsr-cgroups".into()).spawn(watch).context("cannot start a thread")?;
        Ok((Arc::new(Self { proc, pool: Pool::new("nsr-scan", false, 200 * MILLISECOND), watcher, mail }), mailbox))
    }

    /// Starts to read every cgroup and process. The receiver disconnects when the cgroups are done.
    pub fn rescan(self: &Arc<Self>) -> Receiver<()> {
        let ((done, cgroups_done), scout) = (bounded(0), self.clone());
        self.watch(vec![Watch::Rescan(done)]);
        self.pool.run(move || scout.snapshot(scout.proc.pids()));
        cgroups_done
    }

    /// Reads every cgroup and process, but does not wait for one that hangs.
    pub fn scan(self: &Arc<Self>) {
        let _ = self.rescan().recv_timeout(Duration::from_secs(10));
        while self.is_scanning() {
            std::thread::sleep(Duration::from_millis(4));
        }
    }

    /// Has the watcher finish what it was asked, and check the cgroups that it expects to go.
    pub fn last_look(&self) {
        let (done, finished) = bounded(0);
        self.watch(vec![Watch::LastLook(done)]);
        let _ = finished.recv_timeout(Duration::from_millis(500));
    }

    pub fn is_scanning(&self) -> bool {
        self.pool.submit([]);
        self.pool.backlog() > 0
    }

    fn watch(&self, requests: Vec<Watch>) {
        // If the watcher is stuck, cgroups keep the paths from their records.
        if !requests.is_empty() {
            let _ = self.watcher.try_send(requests);
        }
    }

    fn snapshot(&self, pids: Vec<u32>) {
        self.pool.submit(pids.into_iter().map(|pid| {
            let (proc, mail) = (self.proc.clone(), self.mail.clone());
            let job = move || {
                let began = clock::now();
                if let Some(snapshot) = proc.snapshot(pid, |_, line| Image::mapping(line)) {
                    let _ = mail.send(Mail::Change(Timed::new(began, Change::Snapshot(Box::new(snapshot)))));
                }
            };
            (Some(pid.into()), Box::new(job) as Box<_>)
        }));
    }

    pub fn find_out(&self, wants: impl Iterator<Item = Want>) {
        let (mut pids, mut tids, mut requests) = (Vec::new(), Vec::new(), Vec::new());
        for want in wants {
            match want {
                Want::Process(pid) => pids.push(pid),
                Want::Placement(tid) => tids.push(tid),
                Want::CgroupPath(id) => requests.push(Watch::Resolve(id)),
                Want::CgroupName(key, path) => requests.push(Watch::Name { key, path }),
                Want::CgroupCheck(id) => requests.push(Watch::Check(id)),
            }
        }
        self.watch(requests);
        if !tids.is_empty() {
            let (proc, mail) = (self.proc.clone(), self.mail.clone());
            self.pool.run(move || {
                for (tid, cgroup) in
                    tids.into_iter().filter_map(|tid| Some((tid, proc.cgroup(proc.folder(tid).ok()?)?)))
                {
                    let _ = mail.send(Mail::Change(Timed::new(clock::now(), Change::Placed { tid, cgroup })));
                }
            });
        }
        self.snapshot(pids);
    }
}

pub struct Intake {
    pub scout: Arc<Scout>,
    urgent: Pool,
    /// When a cgroup or a namespace was last made.
    last_container_sign: u64,
    recent_sets: HashSet<u32>,
}

impl Intake {
    pub fn new(scout: Arc<Scout>) -> Self {
        Self {
            scout,
            last_container_sign: 0,
            recent_sets: HashSet::default(),
            urgent: Pool::new("nsr-capture", true, 20 * MILLISECOND),
        }
    }

    /// Starts the workers on a batch, and gives its changes to `add`. Cgroup records are left to the caller.
    pub fn receive(&mut self, cpu: u32, batch: &SidebandBatch, mut add: impl FnMut(Timed<ImageRef>)) {
        let proc = &self.scout.proc;
        let mut inquiries: HashMap<u32, (Inquiry, bool)> = HashMap::default();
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
                    if pid == tid && self.recent_sets.insert(crc32fast::hash(record.bytes)) =>
                {
                    Some(inquire(tid, false))
                }
                Event::Comm { tid, exec: true, .. } if proc.reads_cgroups() => Some(inquire(tid, false)),
                Event::Cgroup { id } => {
                    requests.push(Watch::Created { id, path: record.bytes.into(), time: record.time });
                    None
                }
                _ => None,
            };
            if let Some(change) = change_of(record, Some(cpu), |_, _, line| Image::mapping(line)) {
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
        self.urgent.submit(inquiries.into_iter().map(|(tid, (inquiry, moved))| {
            let proc = proc.clone();
            let job = move || {
                if let Some(facts) = proc.folder(tid).ok().and_then(|thread| proc.facts(thread, moved)) {
                    let _ = inquiry.set(facts);
                }
            };
            (None, Box::new(job) as Box<_>)
        }));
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
        self.urgent.submit([]);
    }
}
