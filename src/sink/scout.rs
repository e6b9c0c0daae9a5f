//! Reads the state that no record told of: what was there before the start, or was missed.

use super::transcriber::Want;
use crate::clock::{self, MILLISECOND, SECOND};
use crate::error::{Context, Result};
use crate::host::{CgroupNews, CgroupWatcher, Hierarchy, Pool, Proc, Runtimes, Watch};
use crate::symbols::{ImageRef, Library, kernel_mappings};
use crate::track::{Change, Timed};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use std::sync::Arc;
use std::time::Duration;

/// The workers' answers. They wait for the writer's next round instead of waking it.
#[derive(Debug)]
pub enum Mail {
    Change(Timed<ImageRef>),
    Cgroup(CgroupNews),
}

pub struct Scout {
    pub proc: Arc<Proc>,
    pub library: Arc<Library>,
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
        let watch = move || {
            CgroupWatcher::new(hierarchy, runtimes, |item| _ = news.send(Mail::Cgroup(item)))
                .run(&requests)
        };
        std::thread::Builder::new()
            .name("nsr-cgroups".into())
            .spawn(watch)
            .context("cannot start a thread")?;
        let library = Arc::new(Library::new(proc.clone()));
        Ok((
            Arc::new(Self {
                proc,
                library,
                pool: Pool::new("nsr-scan", false, 200 * MILLISECOND, 2 * SECOND),
                watcher,
                mail,
            }),
            mailbox,
        ))
    }

    /// Starts to read every cgroup and process. The receiver disconnects when the cgroups are done.
    pub fn rescan(self: &Arc<Self>) -> Receiver<()> {
        let ((done, cgroups_done), scout) = (bounded(0), self.clone());
        self.watch(vec![Watch::Rescan(done)]);
        self.pool.run(move || scout.snapshot(scout.proc.pids()));
        self.map_kernel();
        cgroups_done
    }

    /// Starts to list the kernel's modules and BPF programs.
    pub fn map_kernel(&self) {
        let mail = self.mail.clone();
        self.pool.run(move || {
            let began = clock::now();
            for mapping in kernel_mappings() {
                let _ = mail.send(Mail::Change(Timed::new(began, Change::KernelMap(mapping))));
            }
        });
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

    pub fn watch(&self, requests: Vec<Watch>) {
        // If the watcher is stuck, cgroups keep the paths from their records.
        if !requests.is_empty() {
            let _ = self.watcher.try_send(requests);
        }
    }

    fn snapshot(&self, pids: Vec<u32>) {
        self.pool.submit(pids.into_iter().map(|pid| {
            let (proc, library, mail) =
                (self.proc.clone(), self.library.clone(), self.mail.clone());
            let job = move || {
                let began = clock::now();
                if let Some(snapshot) = proc.snapshot(pid, library.holdings.capturer(pid)) {
                    let _ = mail.send(Mail::Change(Timed::new(
                        began,
                        Change::Snapshot(Box::new(snapshot)),
                    )));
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
                for (tid, cgroup) in tids
                    .into_iter()
                    .filter_map(|tid| Some((tid, proc.cgroup(proc.folder(tid).ok()?)?)))
                {
                    let _ = mail.send(Mail::Change(Timed::new(
                        clock::now(),
                        Change::Placed { tid, cgroup },
                    )));
                }
            });
        }
        self.snapshot(pids);
    }
}
