//! Running a [`ThinJob`] beside the recorder, and putting its result in place of its sources.
//!
//! A job only reads. Its result is written under a temporary name, synced and renamed, and only then
//! are the sources removed. Readers leave out a source whose thinned copy is there, so the store has
//! each sample exactly once at every moment.

use super::layout::{self, StoredFile};
use crate::error::{Error, Result, ResultExt};
use crate::{sys, util};
use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// The name of a thinned file until it is complete. Readers do not take it.
const TEMPORARY_NAME: &str = "nsrecord-thinning.tmp";

/// Files that are to become one.
#[derive(Clone, Debug)]
pub struct ThinJob {
    /// Oldest first.
    pub paths: Vec<PathBuf>,
    pub step: Duration,
    /// About how many stacks of samples are kept for each step.
    pub draws_per_step: usize,
}

/// The result of a [`ThinJob`].
#[derive(Clone)]
pub struct Thinned {
    pub bytes: Arc<Vec<u8>>,
    /// It stands for this many of the job's first files.
    pub file_count: usize,
    /// Whether its source was written by the first release, which kept files whole to the end.
    pub is_of_first_release: bool,
}

/// What a store needs of the code that reads recordings.
pub trait Thinner: Sync {
    /// Returns a thinned copy of a job's files. It changes nothing.
    fn thin(&self, job: &ThinJob) -> Result<Thinned>;

    /// Returns whether the file `thinned` stands for all that the file `source` has.
    fn stands_for(&self, thinned: &Path, source: &Path) -> bool;
}

/// A job that has been started, and whose result is not in the store yet.
pub struct RunningJob {
    pub sources: Vec<StoredFile>,
    pub step: Duration,
    receiver: Receiver<Result<Thinned>>,
    result: Option<Result<Thinned>>,
    has_been_awaited: bool,
}

impl RunningJob {
    /// Starts a thread that gives way to all others.
    pub fn start(
        thinner: &'static dyn Thinner,
        sources: Vec<StoredFile>,
        step: Duration,
        draws_per_step: usize,
    ) -> Self {
        let paths = sources.iter().map(|file| file.path.clone()).collect();
        let job = ThinJob { paths, step, draws_per_step };
        let (sender, receiver) = bounded(1);
        let started = util::spawn("nsr-thin", move || {
            sys::set_lowest_thread_priority();

            // A store that has been closed needs no result.
            let _ = sender.send(thinner.thin(&job));
        });
        Self { sources, step, receiver, result: started.err().map(Err), has_been_awaited: false }
    }

    /// Waits up to `timeout` for it, unless that has been done before.
    pub fn await_once(&mut self, timeout: Duration) {
        if !std::mem::replace(&mut self.has_been_awaited, true) {
            self.result(timeout);
        }
    }

    /// Returns its result, if that is there within `timeout`.
    pub fn result(&mut self, timeout: Duration) -> Option<&Result<Thinned>> {
        if self.result.is_none() {
            self.result = match self.receiver.recv_timeout(timeout) {
                Ok(result) => Some(result),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => {
                    Some(Err(Error::new("its thread has crashed")))
                }
            };
        }
        self.result.as_ref()
    }
}

/// Makes `bytes` the file `stored` of the directory `dir`, durably. After an error it is not there.
pub fn publish(dir: &File, stored: &StoredFile, bytes: &[u8]) -> io::Result<()> {
    let temporary = stored.path.with_file_name(TEMPORARY_NAME);
    let write = || {
        let mut file = sys::create_private(&temporary)?;
        file.write_all(bytes)?;
        // It expires when the last of its sources would have.
        file.set_modified(stored.modified)?;
        file.sync_all()?;
        fs::rename(&temporary, &stored.path)?;
        dir.sync_all()
    };
    write().inspect_err(|_| {
        for path in [&temporary, &stored.path] {
            fs::remove_file(path).ok_or_debug("cannot remove an unfinished thinned file");
        }
    })
}

/// Finishes or undoes a job that was killed, and returns the files in `dir` that are left.
pub fn recover(dir: &Path, thinner: &dyn Thinner) -> io::Result<Vec<StoredFile>> {
    fs::remove_file(dir.join(TEMPORARY_NAME)).ok_or_debug("no unfinished thinned file is removed");
    let mut files = layout::list_own_files(dir)?;
    let thinned: Vec<StoredFile> = files.iter().filter(|it| !it.step.is_zero()).cloned().collect();
    let is_replaced = |file: &StoredFile| {
        let mut coarser = thinned.iter().filter(|copy| copy.step > file.step);
        // The numbers alone could be those of a file that was copied here from another store.
        coarser.any(|copy| {
            (copy.number..=copy.last_number).contains(&file.number)
                && thinner.stands_for(&copy.path, &file.path)
        })
    };
    // The rename may not have reached the disk yet.
    let remove =
        |file: &StoredFile| File::open(dir)?.sync_all().and_then(|()| fs::remove_file(&file.path));
    files.retain_mut(|file| {
        if !is_replaced(file) {
            return true;
        }
        // If it stays, a second copy of it would count beside the first.
        file.failed_thinnings = StoredFile::MAX_FAILED_THINNINGS;
        remove(file).is_err()
    });
    Ok(files)
}
