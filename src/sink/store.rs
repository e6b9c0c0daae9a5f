//! `--dir DIR`: a folder of files that rotate, and expire by size and age.

use super::file::create_private;
use super::{Health, Output, Rotation};
use crate::error::{Error, Result};
use crate::format::{MAGIC, Sealed};
use crate::text;
use nix::unistd::{AccessFlags, eaccess};
use std::collections::VecDeque;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

const SMALLEST_BUDGET: u64 = 128 << 10;
const SHORTEST_ROTATION: Duration = Duration::from_millis(10);
/// Whole files expire, so this is also how finely the budget is used.
const FILES_IN_BUDGET: u64 = 8;
const LARGEST_FILE: u64 = 64 << 20;
const BLOCK: u64 = 4096;
const STAMP: &str = "%Y%m%dT%H%M%SZ";

/// When a store's files end, and when they go.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub rotate: Duration,
    pub max_size: u64,
    pub max_age: Duration,
}

impl Retention {
    pub fn checked(self) -> Result<Self> {
        if self.max_size < SMALLEST_BUDGET {
            return Err(Error::usage(format!(
                "a store of {} is too small",
                text::size(self.max_size)
            ))
            .remedy("Give --max-size at least 128K."));
        }
        if self.rotate < SHORTEST_ROTATION || self.max_age.is_zero() {
            return Err(Error::usage(
                "--rotate must be at least 10ms, and --max-age more than zero",
            ));
        }
        // Data expires with its file, so a file must not stay open for longer than data may be kept.
        Ok(Self { rotate: self.rotate.min(self.max_age).max(SHORTEST_ROTATION), ..self })
    }
}

struct StoredFile {
    path: PathBuf,
    size: u64,
    written: SystemTime,
}

pub struct Store {
    path: PathBuf,
    /// Holds the lock, which the kernel releases however the agent ends.
    folder: File,
    retention: Retention,
    /// Oldest first, by their numbers, since the clock may have been set back.
    sealed: VecDeque<StoredFile>,
    sealed_room: u64,
    /// The part of that which somebody has protected from removal.
    protected_room: u64,
    open: Option<(File, StoredFile)>,
    next_number: u64,
    health: Arc<Health>,
}

/// The number in a name that a store gave.
fn number_of(name: &str) -> Option<u64> {
    let (stamp, number) = name.strip_prefix("nsrecord-")?.strip_suffix(".bin")?.split_once('-')?;
    jiff::civil::DateTime::strptime(STAMP, stamp).ok()?;
    number.parse().ok().filter(|&parsed| number == format!("{parsed:08}") && parsed < u64::MAX / 2)
}

/// A crash can leave a file with any part of its first frame, or with zeros in its place.
fn is_recording(path: &Path) -> bool {
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start)).is_ok()
        && (MAGIC.starts_with(&start) || start == [0; MAGIC.len()])
}

/// What a file takes of the disk.
fn room(size: u64) -> u64 {
    size.next_multiple_of(BLOCK)
}

fn own_files(folder: &Path) -> io::Result<Vec<(u64, StoredFile)>> {
    let own = |entry: fs::DirEntry| {
        let number = number_of(entry.file_name().to_str()?)?;
        let status = entry
            .metadata()
            .ok()
            .filter(|status| status.is_file() && is_recording(&entry.path()))?;
        Some((
            number,
            StoredFile { path: entry.path(), size: status.len(), written: status.modified().ok()? },
        ))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(own).collect();
    files.sort_by_key(|(number, _)| *number);
    Ok(files)
}

fn locked_folder(path: &Path) -> io::Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    eaccess(path, AccessFlags::W_OK)?;
    let folder = File::open(path)?;
    // An agent that was just killed holds its lock until the kernel has closed its events.
    for _ in 0..50 {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            locked => return Ok(locked.map(|()| folder)?),
        }
    }
    Err(io::ErrorKind::WouldBlock.into())
}

impl Store {
    pub fn open(path: &Path, retention: Retention, health: Arc<Health>) -> Result<Self> {
        let refused = |error: io::Error| match error.kind() {
            io::ErrorKind::WouldBlock => Error::new(format!(
                "another nsrecord is already recording into {}",
                path.display()
            ))
            .remedy(
                "Stop that one, or give --dir another folder. Reading the store needs neither.",
            ),
            _ => Error::new(format!("cannot use {} as a store: {error}", path.display()))
                .remedy("Give --dir a folder that can be made and written."),
        };
        let folder = locked_folder(path).map_err(refused)?;
        let files = own_files(path).map_err(refused)?;
        let next_number = files.last().map_or(1, |(number, _)| number + 1);
        let sealed = files.into_iter().map(|(_, file)| file).collect();
        let mut store = Self {
            path: path.into(),
            folder,
            retention,
            sealed,
            sealed_room: 0,
            protected_room: 0,
            open: None,
            next_number,
            health,
        };
        store.take_stock();
        if let Ok(space) = nix::sys::statvfs::fstatvfs(&store.folder) {
            let free = space.blocks_available().saturating_mul(space.fragment_size());
            if space.blocks() > 0 && free.saturating_add(store.sealed_room) < retention.max_size {
                log::warn!(
                    "{} has only {} free, so the disk will be full before the store reaches its {}\nMake room, or lower --max-size.",
                    path.display(),
                    text::size(free),
                    text::size(retention.max_size)
                );
            }
        }
        Ok(store)
    }

    /// Forgets the files that somebody else has removed.
    fn take_stock(&mut self) {
        self.sealed.retain(|file| !matches!(file.path.try_exists(), Ok(false)));
        self.sealed_room =
            self.protected_room + self.sealed.iter().map(|file| room(file.size)).sum::<u64>();
    }

    /// Removes what is too old, and then the oldest until the open file can grow to `size`.
    fn expire(&mut self, size: u64) -> io::Result<()> {
        let Retention { max_size, max_age, .. } = self.retention;
        if room(size) > max_size {
            return Err(io::Error::other("one second of it is more than --max-size"));
        }
        while let Some(oldest) = self.sealed.front() {
            if self.sealed_room + room(size) <= max_size
                && oldest.written.elapsed().unwrap_or_default() <= max_age
            {
                break;
            }
            match fs::remove_file(&oldest.path) {
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                    log::warn!(
                        "cannot remove {}, which keeps its share of the budget: {error}",
                        oldest.path.display()
                    );
                    self.protected_room += room(oldest.size);
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.sealed_room -= room(oldest.size),
            }
            self.sealed.pop_front();
        }
        Ok(())
    }

    fn seal(&mut self) -> io::Result<()> {
        let Some((file, stored)) = self.open.take() else { return Ok(()) };
        if stored.size == 0 {
            return fs::remove_file(stored.path);
        }
        let synced = file.sync_data().and_then(|()| self.folder.sync_all());
        if let Err(error) = &synced {
            log::error!(
                "{} may not have reached the disk, and reports will show what is damaged: {error}",
                stored.path.display()
            );
        }
        self.sealed.push_back(stored);
        self.take_stock();
        synced
    }

    fn create(&mut self, time: i64) -> io::Result<(File, StoredFile)> {
        let identity = |status: fs::Metadata| (status.dev(), status.ino());
        if self.path.metadata().map(identity).ok() != Some(identity(self.folder.metadata()?)) {
            self.folder = locked_folder(&self.path)?;
        }
        let stamp =
            jiff::Timestamp::from_nanosecond(time.into()).unwrap_or_default().strftime(STAMP);
        let path = self.path.join(format!("nsrecord-{stamp}-{:08}.bin", self.next_number));
        self.next_number += 1;
        Ok((create_private(&path)?, StoredFile { path, size: 0, written: SystemTime::now() }))
    }

    fn append(&mut self, sealed: &Sealed, starts_file: bool) -> io::Result<()> {
        if starts_file {
            self.seal()?;
        }
        self.expire(
            self.open.as_ref().map_or(0, |(_, stored)| stored.size) + sealed.bytes.len() as u64,
        )?;
        let open = match self.open.take() {
            Some(open) => open,
            None => self.create(sealed.wall_start())?,
        };
        let (file, stored) = self.open.insert(open);
        // What is written to a file that was removed would be lost without a word.
        if file.metadata()?.nlink() == 0 {
            return Err(io::Error::other("its open file was removed"));
        }
        file.write_all(&sealed.bytes).inspect_err(|_| _ = file.set_len(stored.size))?;
        (stored.size, stored.written) =
            (stored.size + sealed.bytes.len() as u64, SystemTime::now());
        Ok(())
    }

    fn explain(&self, error: &io::Error) -> Error {
        Error::new(format!("cannot write to the store {}: {error}", self.path.display()))
    }
}

impl Output for Store {
    fn write(&mut self, sealed: &Sealed, starts_file: bool) -> Result<()> {
        let outcome = self.append(sealed, starts_file).inspect_err(|_| _ = self.seal());
        let open = self.open.as_ref().map(|(_, stored)| room(stored.size));
        let mut totals = self.health.totals();
        totals.store_bytes = self.sealed_room + open.unwrap_or(0);
        totals.store_files = self.sealed.len() as u64 + u64::from(open.is_some());
        outcome.map_err(|error| {
            self.explain(&error)
                .remedy("Samples are dropped and counted until writing works again.")
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.seal().map_err(|error| self.explain(&error))
    }

    fn rotation(&self) -> Rotation {
        let Retention { rotate, max_size, .. } = self.retention;
        Rotation {
            nanos: rotate.as_nanos() as u64,
            bytes: (max_size / FILES_IN_BUDGET).min(LARGEST_FILE),
        }
    }

    fn outlives_errors(&self) -> bool {
        true
    }
}
