//! Writing to a store: its lock, its open file, and the thinning and removal of its oldest files.

use super::Retention;
use super::layout::{self, StoredFile};
use super::lock::DirLock;
use super::schedule::{MINUTES, Schedule};
use super::thinning::{self, RunningJob, Thinned, Thinner};
use crate::error::{Error, Result, ResultExt};
use crate::format::EncodedChunks;
use crate::format::records::StoreLimits;
use crate::model::UnixNs;
use crate::sink::{DiskUsage, Output, Rotation};
use crate::sys;
use crate::util::units;
use nix::unistd::{AccessFlags, eaccess};
use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const BLOCK_BYTES: u64 = 4096;
/// How long one write waits for a job, once half of the room for thinning has been used.
const MAX_WAIT_FOR_THINNING: Duration = Duration::from_secs(1);
/// After an error of the host, such as a full disk, no job starts for this long.
const PAUSE_AFTER_ERROR: Duration = Duration::from_mins(1);

/// The wall clock, by which files age.
pub type Clock = Box<dyn Fn() -> SystemTime + Send>;

/// The file that is being written.
struct OpenFile {
    file: File,
    stored: StoredFile,
}

/// The one writer of a store.
pub struct StoreWriter {
    path: PathBuf,
    locked_dir: LockedDir,
    retention: Retention,
    /// Oldest first.
    closed_files: VecDeque<StoredFile>,
    /// What the closed files take of the disk.
    closed_bytes: u64,
    /// The numbers of the closed files that could not be removed, as after `chattr +i`.
    protected_numbers: BTreeSet<u64>,
    failed_syncs: u64,
    open_file: Option<OpenFile>,
    next_number: u64,
    thinner: &'static dyn Thinner,
    job: Option<RunningJob>,
    last_thinning_error: Option<SystemTime>,
    has_warned_of_lag: bool,
    /// The most files of the next job. It is lowered when a result has no room.
    max_job_files: usize,
    clock: Clock,
}

/// Returns what a file of `size` bytes takes of the disk.
fn disk_bytes(size: u64) -> u64 {
    size.next_multiple_of(BLOCK_BYTES)
}

/// A store's directory, open and locked.
struct LockedDir {
    file: File,
    _lock: DirLock,
}

/// Creates the directory if needed, and locks it. Fails with `WouldBlock` if it is in use.
fn lock_dir(path: &Path) -> io::Result<LockedDir> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    eaccess(path, AccessFlags::W_OK)?;
    Ok(LockedDir { _lock: DirLock::acquire(path)?, file: File::open(path)? })
}

fn describe_open_error(path: &Path, error: io::Error) -> Error {
    let path = path.display();
    let described = if error.kind() == io::ErrorKind::WouldBlock {
        Error::new(format!("another nsrecord is already recording into {path}")).with_remedy(
            "Stop that one, or give --dir another folder. Reading the store needs neither.",
        )
    } else {
        Error::new(format!("cannot use {path} as a store: {error}"))
            .with_remedy("Give --dir a folder that can be made and written.")
    };
    described.with_source(error)
}

impl StoreWriter {
    /// Creates or opens the store at `path`, and locks it.
    pub fn open(path: &Path, retention: Retention, thinner: &'static dyn Thinner) -> Result<Self> {
        let locked_dir = lock_dir(path).map_err(|error| describe_open_error(path, error))?;
        let files =
            thinning::recover(path, thinner).map_err(|error| describe_open_error(path, error))?;
        let mut store = Self {
            path: path.into(),
            locked_dir,
            retention,
            next_number: files.iter().map(|file| file.last_number + 1).max().unwrap_or(1),
            closed_files: files.into(),
            closed_bytes: 0,
            protected_numbers: BTreeSet::new(),
            failed_syncs: 0,
            open_file: None,
            thinner,
            job: None,
            last_thinning_error: None,
            has_warned_of_lag: false,
            max_job_files: usize::MAX,
            clock: Box::new(SystemTime::now),
        };
        store.recount_usage();
        store.warn_if_disk_is_too_small();
        Ok(store)
    }

    /// Makes its files age by another clock than the host's.
    #[cfg(feature = "testing")]
    pub fn set_clock(&mut self, clock: Clock) {
        self.clock = clock;
    }

    /// Waits until nothing is left to thin, as a recorder's own pace would allow.
    #[cfg(feature = "testing")]
    pub fn finish_thinning(&mut self) {
        let open_bytes = self.usage().bytes - self.closed_bytes;
        while self
            .job
            .as_mut()
            .and_then(|job| job.result(Duration::MAX))
            .is_some_and(|result| !result.as_ref().is_ok_and(|thinned| thinned.is_of_first_release))
        {
            self.thin(open_bytes);
        }
    }

    fn warn_if_disk_is_too_small(&self) {
        let space = nix::sys::statvfs::fstatvfs(&self.locked_dir.file);
        let Some(space) = space.ok_or_debug("cannot read the store's free space") else { return };
        let free_bytes = space.blocks_available().saturating_mul(space.fragment_size());
        let max_bytes = self.retention.max_bytes();
        if space.blocks() > 0 && free_bytes.saturating_add(self.closed_bytes) < max_bytes {
            log::warn!(
                "{} has only {} free, so the disk will be full before the store reaches its {}\n\
                 Make room, or lower --max-size.",
                self.path.display(),
                units::size(free_bytes),
                units::size(max_bytes)
            );
        }
    }

    /// Forgets the files that somebody else has removed, and sums the sizes of the rest.
    fn recount_usage(&mut self) {
        self.closed_files.retain(|file| !matches!(file.path.try_exists(), Ok(false)));
        self.closed_bytes = self.closed_files.iter().map(|file| disk_bytes(file.size)).sum();
    }

    /// Removes what is too old, and then the oldest files until the open one can grow to `size`.
    ///
    /// A file that cannot be removed keeps its share of the budget, and is tried again each time.
    fn make_room(&mut self, size: u64) -> io::Result<()> {
        let open_bytes = disk_bytes(size);
        if open_bytes > self.retention.max_bytes() {
            return Err(io::Error::other("one second of it is more than --max-size"));
        }
        let mut index = 0;
        while let Some(oldest) = self.closed_files.get(index) {
            let age = (self.clock)().duration_since(oldest.modified).unwrap_or_default();
            if !self.retention.should_remove(age, self.closed_bytes + open_bytes) {
                break;
            }
            match fs::remove_file(&oldest.path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    if self.protected_numbers.insert(oldest.number) {
                        let path = oldest.path.display();
                        log::warn!(
                            "cannot remove {path}, which keeps its share of the budget: {error}"
                        );
                    }
                    index += 1;
                }
                _ => {
                    let is_behind = self.job.is_some() && age <= self.retention.max_age();
                    if is_behind && !std::mem::replace(&mut self.has_warned_of_lag, true) {
                        log::warn!(
                            "thinning has not kept up, so {} was removed to make room\n\
                             If that goes on, raise --max-size or lower -F.",
                            oldest.path.display()
                        );
                    }
                    self.closed_bytes -= disk_bytes(oldest.size);
                    self.protected_numbers.remove(&oldest.number);
                    self.closed_files.remove(index);
                }
            }
        }
        if self.closed_bytes + open_bytes > self.retention.max_bytes() {
            return Err(io::Error::other("files that cannot be removed take all of --max-size"));
        }
        Ok(())
    }

    /// Takes the result of the running job, and starts the next. `open_bytes` is what the open file
    /// is about to take.
    fn thin(&mut self, open_bytes: u64) {
        let free_bytes = self.retention.max_bytes().saturating_sub(self.closed_bytes + open_bytes);
        if let Some(mut job) = self.job.take() {
            if free_bytes < self.retention.max_bytes() / 16 {
                job.await_once(MAX_WAIT_FOR_THINNING);
            }
            let is_due = |thinned: &Thinned| {
                // The first release kept a file until the store was full. This is the last moment
                // at which its copy fits beside it.
                !thinned.is_of_first_release || disk_bytes(thinned.bytes.len() as u64) > free_bytes
            };
            match job.result(Duration::ZERO).cloned() {
                Some(Ok(thinned)) if is_due(&thinned) => {
                    self.replace(&job.sources[..thinned.file_count], &thinned.bytes, job.step);
                }

                // A file that has expired needs no copy.
                Some(_) if !self.has_file(&job.sources[0]) => {}
                Some(Err(error)) => {
                    if std::error::Error::source(&error).is_some() {
                        self.last_thinning_error = Some((self.clock)());
                    }
                    self.give_up(&job.sources, error.message());
                }
                _ => return self.job = Some(job),
            }
            // The job's own thread could be preempted for long while it holds the allocator's locks.
            sys::release_free_memory();
        }
        let now = (self.clock)();
        let is_recent =
            |time: SystemTime| now.duration_since(time).is_ok_and(|it| it < PAUSE_AFTER_ERROR);
        let store_bytes = self.closed_bytes + open_bytes;
        let files = &*self.closed_files.make_contiguous();
        let schedule = Schedule { files, store_bytes, retention: self.retention, now };
        if !self.last_thinning_error.is_some_and(is_recent)
            && let Some(batch) = schedule.next_batch()
        {
            let sources = files[batch.files].iter().take(self.max_job_files).cloned().collect();
            let draws = self.retention.draws_per_step();
            self.job = Some(RunningJob::start(self.thinner, sources, batch.next_step, draws));
        }
    }

    fn has_file(&self, file: &StoredFile) -> bool {
        self.closed_files.iter().any(|other| other.path == file.path)
    }

    /// Notes that a job for `sources` has failed. Each is tried once more by itself.
    fn give_up(&mut self, sources: &[StoredFile], reason: &str) {
        let is_source = |file: &&mut StoredFile| sources.iter().any(|it| it.path == file.path);
        for file in self.closed_files.iter_mut().filter(is_source) {
            file.failed_thinnings += 1;
            if file.failed_thinnings == StoredFile::MAX_FAILED_THINNINGS {
                log::warn!(
                    "{} stays as it is, since it cannot be thinned: {reason}",
                    file.path.display()
                );
            }
        }
    }

    /// Puts a file with `bytes` in the place of `sources`, and stays within the budget meanwhile.
    fn replace(&mut self, sources: &[StoredFile], bytes: &[u8], step: Duration) {
        let (Some(first), Some(last)) = (sources.first(), sources.last()) else { return };
        let copy = first.thinned_with(last, step, bytes.len() as u64);
        let source_bytes: u64 = sources.iter().map(|file| disk_bytes(file.size)).sum();
        if disk_bytes(copy.size) > source_bytes {
            return self.give_up(sources, "it would grow");
        }
        let open_bytes = self.usage().bytes - self.closed_bytes;
        self.recount_usage();
        // A smaller job is better than the removal of data that could still be thinned.
        let lacks_room = self.usage().bytes + disk_bytes(copy.size) > self.retention.max_bytes();
        let is_oldest_thinnable =
            self.closed_files.front().is_some_and(|it| it.step < MINUTES.next_step);
        if lacks_room && is_oldest_thinnable && sources.len() > 1 {
            self.max_job_files = sources.len() / 2;
            return;
        }
        self.max_job_files = usize::MAX;
        // If a source has gone meanwhile, its data is not to come back.
        let has_all = |store: &Self| sources.iter().all(|file| store.has_file(file));
        if !has_all(self)
            || self.make_room(open_bytes + disk_bytes(copy.size)).is_err()
            || !has_all(self)
        {
            return;
        }
        if !bytes.is_empty()
            && let Err(error) = thinning::publish(&self.locked_dir.file, &copy, bytes)
        {
            let level = if self.last_thinning_error.is_some() {
                log::Level::Debug
            } else {
                log::Level::Warn
            };
            log::log!(level, "cannot write {}, so its sources stay: {error}", copy.path.display());
            self.last_thinning_error = Some((self.clock)());
            return;
        }
        self.last_thinning_error = None;
        for source in sources {
            if let Err(error) = fs::remove_file(&source.path) {
                // Readers leave it out, and it expires in its turn.
                for _ in 0..StoredFile::MAX_FAILED_THINNINGS {
                    self.give_up(std::slice::from_ref(source), &error.to_string());
                }
            }
        }
        let position = self.closed_files.partition_point(|file| file.number < copy.number);
        self.closed_files.insert(position, copy);
        self.recount_usage();
    }

    /// Syncs and closes the open file, if there is one. An empty one is removed.
    fn close_file(&mut self) -> io::Result<()> {
        let Some(OpenFile { file, stored }) = self.open_file.take() else { return Ok(()) };
        if stored.size == 0 {
            return fs::remove_file(stored.path);
        }
        let synced = file.sync_data().and_then(|()| self.locked_dir.file.sync_all());
        if let Err(error) = &synced {
            self.failed_syncs += 1;
            log::error!(
                "{} may not have reached the disk, and reports will show what is damaged: {error}",
                stored.path.display()
            );
        }
        self.closed_files.push_back(stored);
        self.recount_usage();
        synced
    }

    /// Creates the next file, and the directory too if somebody has removed or replaced that.
    fn create_file(&mut self, start: UnixNs) -> io::Result<OpenFile> {
        let locked = self.locked_dir.file.metadata()?;
        let is_same_dir =
            |dir: fs::Metadata| dir.dev() == locked.dev() && dir.ino() == locked.ino();
        if !self.path.metadata().is_ok_and(is_same_dir) {
            self.locked_dir = lock_dir(&self.path)?;
        }
        let number = self.next_number;
        self.next_number += 1;
        let path = self.path.join(layout::file_name(start, number));
        let file = sys::create_private(&path)?;
        Ok(OpenFile { file, stored: StoredFile::new(path, number, (self.clock)()) })
    }

    fn append(&mut self, chunks: &EncodedChunks, starts_file: bool) -> io::Result<()> {
        if starts_file {
            self.close_file()?;
        }
        let old_size = self.open_file.as_ref().map_or(0, |open| open.stored.size);
        let new_size = old_size + chunks.bytes.len() as u64;
        self.thin(disk_bytes(new_size));
        self.make_room(new_size)?;
        let open = match self.open_file.take() {
            Some(open) => open,
            None => self.create_file(chunks.wall_start())?,
        };
        let OpenFile { file, stored } = self.open_file.insert(open);
        // What is written to a file that has been removed would be lost unnoticed.
        if file.metadata()?.nlink() == 0 {
            return Err(io::Error::other("its open file was removed"));
        }
        if let Err(error) = file.write_all(&chunks.bytes) {
            file.set_len(old_size).ok_or_debug("cannot cut off a partly written chunk");
            return Err(error);
        }
        stored.size = new_size;
        stored.modified = (self.clock)();
        Ok(())
    }

    fn describe_write_error(&self, error: io::Error) -> Error {
        Error::new(format!("cannot write to the store {}: {error}", self.path.display()))
            .with_source(error)
    }
}

impl Output for StoreWriter {
    fn write(&mut self, chunks: &EncodedChunks, starts_file: bool) -> Result<()> {
        let Err(error) = self.append(chunks, starts_file) else { return Ok(()) };
        self.close_file().ok_or_debug("cannot close the store's file after an error");
        Err(self
            .describe_write_error(error)
            .with_remedy("Samples are dropped and counted until writing works again."))
    }

    fn finish(&mut self) -> Result<()> {
        self.close_file().map_err(|error| self.describe_write_error(error))
    }

    fn rotation(&self) -> Option<Rotation> {
        Some(self.retention.rotation())
    }

    fn store_limits(&self) -> Option<StoreLimits> {
        Some(self.retention.limits())
    }

    fn retries_on_error(&self) -> bool {
        true
    }

    fn failed_syncs(&self) -> u64 {
        self.failed_syncs
    }

    fn usage(&self) -> DiskUsage {
        let mut usage =
            DiskUsage { bytes: self.closed_bytes, files: self.closed_files.len() as u64 };
        if let Some(open) = &self.open_file {
            usage.bytes += disk_bytes(open.stored.size);
            usage.files += 1;
        }
        usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{ChunkStats, MAGIC, SegmentId};
    use std::time::Duration;

    const DAY: Duration = Duration::from_secs(86_400);

    fn open(dir: &Path) -> StoreWriter {
        let retention = Retention::new(DAY, 128 << 10, DAY).unwrap().with_thinning(false);
        StoreWriter::open(dir, retention, &crate::rewrite::FileThinner).unwrap()
    }

    fn write_file(store: &mut StoreWriter, size: usize) -> Result<()> {
        let mut bytes = MAGIC.to_vec();
        bytes.resize(size, 0);
        store.write(
            &EncodedChunks { bytes, segment: SegmentId(1), stats: ChunkStats::default() },
            true,
        )
    }

    fn numbers(dir: &Path) -> Vec<u64> {
        layout::list_own_files(dir).unwrap().iter().map(|file| file.number).collect()
    }

    #[test]
    fn the_oldest_files_go_to_keep_the_budget_also_after_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        for _ in 0..4 {
            write_file(&mut store, 40 << 10).unwrap();
        }
        assert_eq!(numbers(dir.path()), [2, 3, 4]);
        assert_eq!(store.usage(), DiskUsage { bytes: 120 << 10, files: 3 });
        drop(store);
        write_file(&mut open(dir.path()), 80 << 10).unwrap();
        assert_eq!(numbers(dir.path()), [4, 5]);
    }

    #[test]
    fn a_file_older_than_the_limit_goes_although_there_is_room() {
        let dir = tempfile::tempdir().unwrap();
        let old_path = dir.path().join(layout::file_name(UnixNs(0), 7));
        File::create(old_path).unwrap().set_modified(SystemTime::now() - 2 * DAY).unwrap();
        write_file(&mut open(dir.path()), 100).unwrap();
        assert_eq!(numbers(dir.path()), [8]);
    }

    /// It makes 8 KiB of a file of the first release.
    struct FirstReleaseThinner;

    impl Thinner for FirstReleaseThinner {
        fn thin(&self, _: &thinning::ThinJob) -> Result<Thinned> {
            let bytes = [&MAGIC[..], &[0; 8000]].concat().into();
            Ok(Thinned { bytes, file_count: 1, is_of_first_release: true })
        }

        fn stands_for(&self, _: &Path, _: &Path) -> bool {
            false
        }
    }

    #[test]
    fn a_file_of_the_first_release_stays_whole_until_its_copy_only_just_fits() {
        let dir = tempfile::tempdir().unwrap();
        let retention = Retention::new(DAY, 256 << 10, DAY).unwrap();
        let mut store = StoreWriter::open(dir.path(), retention, &FirstReleaseThinner).unwrap();
        let first = || layout::list_own_files(dir.path()).unwrap().remove(0);
        write_file(&mut store, 100 << 10).unwrap();
        for _ in 0..37 {
            write_file(&mut store, 4 << 10).unwrap();
            store.finish_thinning();
        }
        assert_eq!((store.usage().bytes, first().step), (248 << 10, Duration::ZERO));
        write_file(&mut store, 4 << 10).unwrap();
        assert_eq!((first().number, first().step), (1, Duration::from_mins(1)));
    }

    /// Makes the file `number` one that cannot be removed, without root, and returns its path.
    fn protect(dir: &Path, number: u64) -> PathBuf {
        let mut files = layout::list_own_files(dir).unwrap().into_iter();
        let path = files.find(|file| file.number == number).unwrap().path;
        fs::remove_file(&path).unwrap();
        fs::create_dir(&path).unwrap();
        path
    }

    #[test]
    fn a_protected_file_keeps_its_share_only_until_it_is_removed_or_released() {
        for is_released in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let mut store = open(dir.path());
            write_file(&mut store, 40 << 10).unwrap();
            write_file(&mut store, 40 << 10).unwrap();
            let path = protect(dir.path(), 1);
            for _ in 0..3 {
                write_file(&mut store, 40 << 10).unwrap();
            }
            assert_eq!(numbers(dir.path()), [4, 5]);
            assert_eq!(store.usage(), DiskUsage { bytes: 120 << 10, files: 3 });

            fs::remove_dir(&path).unwrap();
            if is_released {
                fs::write(&path, MAGIC).unwrap();
            }
            write_file(&mut store, 40 << 10).unwrap();
            assert_eq!(numbers(dir.path()), [4, 5, 6]);
        }
    }

    #[test]
    fn protected_files_never_make_the_store_pass_its_budget() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        write_file(&mut store, 100 << 10).unwrap();
        write_file(&mut store, 100).unwrap();
        protect(dir.path(), 1);
        let error = write_file(&mut store, 40 << 10).unwrap_err();
        assert!(error.message().ends_with("take all of --max-size"), "{error}");
    }

    #[test]
    fn a_failed_sync_is_counted_and_fails_the_next_write_only() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        write_file(&mut store, 100).unwrap();
        store.open_file.as_mut().unwrap().file = File::open("/dev/null").unwrap();
        assert!(write_file(&mut store, 100).is_err());
        write_file(&mut store, 100).unwrap();
        store.finish().unwrap();
        assert_eq!(store.failed_syncs(), 1);
    }

    #[test]
    fn a_write_that_can_never_fit_fails_and_removes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = open(dir.path());
        write_file(&mut store, 100).unwrap();
        let error = write_file(&mut store, 129 << 10).unwrap_err();
        assert!(error.message().ends_with("one second of it is more than --max-size"), "{error}");
        assert_eq!(numbers(dir.path()), [1]);
    }
}
