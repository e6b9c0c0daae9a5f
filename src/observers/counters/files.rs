//! Reading one cgroup's files of counters: [`CgroupFiles`].
//!
//! A file that is kept open costs a quarter of one that is opened each time, so [`FileReader`]
//! keeps as many open as its budget allows.

use super::controllers::{Controller, Controllers};
use super::parse::Parsed;
use crate::host::{Hierarchy, Procfs};
use crate::model::{Counter, Counters};
use nix::sys::resource::{Resource, getrlimit};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// The most files that are kept open. Each takes about 5 KiB of the kernel's memory.
const MAX_OPEN_FILES: u64 = 12_000;
/// The descriptors that are left to the rest of the recorder before it gets a share.
const RESERVED_FILES: u64 = 256;
/// No file of counters is longer, except for `/proc/stat`, whose start is enough.
const MAX_FILE_BYTES: usize = 128 << 10;

/// An open file that counts against the budget of a [`FileReader`].
pub struct HeldFile {
    pub file: File,
    _permit: Arc<()>,
}

/// A buffer for the text of files, and the budget of open ones.
pub struct FileReader {
    buffer: Box<[u8]>,
    /// It has one more reference for each [`HeldFile`].
    permits: Arc<()>,
    max_held: usize,
}

impl FileReader {
    /// Creates it with a share of the limit on open files.
    pub fn new() -> Self {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _hard)| soft);
        let of_a_low_limit = limit.saturating_sub(RESERVED_FILES) / 5;
        let of_a_high_limit = limit.saturating_sub(16 * RESERVED_FILES) / 2;
        let max_held = of_a_low_limit.max(of_a_high_limit).min(MAX_OPEN_FILES) as usize;
        Self { buffer: vec![0; MAX_FILE_BYTES].into(), permits: Arc::default(), max_held }
    }

    /// Returns the text of a file, which the kernel gives in one piece.
    pub fn read(&mut self, file: &File) -> Option<&str> {
        let size = file.read_at(&mut self.buffer, 0).ok()?;
        str::from_utf8(&self.buffer[..size]).ok()
    }

    /// Keeps a file open, if the budget allows.
    pub fn hold(&self, file: File) -> Option<HeldFile> {
        self.has_room().then(|| HeldFile { file, _permit: self.permits.clone() })
    }

    /// Returns whether the budget allows another open file.
    pub fn has_room(&self) -> bool {
        Arc::strong_count(&self.permits) <= self.max_held
    }
}

/// The state of one file of one cgroup.
#[derive(Default)]
enum Slot {
    /// It has not been found so far.
    #[default]
    Missing,
    /// It exists, and is opened for each reading.
    Closed,
    Open(HeldFile),
}

/// A cgroup's files in one hierarchy.
#[derive(Default)]
struct Directory {
    /// Its path there, if that differs from the cgroup's own.
    other_path: Option<Box<[u8]>>,
    /// One for each of the controller's files.
    slots: Vec<Slot>,
}

impl Directory {
    fn is_missing(&self) -> bool {
        self.slots.iter().all(|slot| matches!(slot, Slot::Missing))
    }
}

/// The result of [`CgroupFiles::read`].
#[derive(Default)]
pub struct FileValues {
    pub counters: Counters,
    /// Whether a file was opened, which may be that of a newer cgroup with the same path.
    pub has_opened: bool,
    /// Whether a file that was there before has gone.
    pub has_failed: bool,
}

/// Which of a cgroup's files are read.
#[derive(Clone, Copy)]
struct Pass {
    /// Whether those that were missing are tried too.
    searches: bool,
    /// Whether it is those with quiet counters, or all others.
    is_quiet: bool,
}

/// The files of one cgroup, in all hierarchies.
#[derive(Default)]
pub struct CgroupFiles {
    /// One for each controller.
    directories: Vec<Directory>,
}

fn last_component(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

impl CgroupFiles {
    /// Reads the files of the cgroup at `path`. With `searches`, it also tries the missing ones.
    ///
    /// If `earlier` shows that there has been no pressure, the quiet counters are taken from that.
    pub fn read(
        &mut self,
        path: &[u8],
        controllers: &Controllers,
        reader: &mut FileReader,
        searches: bool,
        earlier: Option<&Counters>,
    ) -> FileValues {
        self.directories.resize_with(controllers.all().len(), Directory::default);
        let mut values = FileValues::default();
        self.read_some(path, controllers, reader, Pass { searches, is_quiet: false }, &mut values);
        let is_unchanged = |earlier: &&Counters| {
            [Counter::MemoryPressure, Counter::IoPressure].into_iter().all(|counter| {
                earlier.get(counter).is_some()
                    && earlier.get(counter) == values.counters.get(counter)
            })
        };
        match earlier.filter(is_unchanged).filter(|_| !searches) {
            Some(earlier) => {
                let files = controllers.all().iter().flat_map(|controller| &controller.files);
                for &counter in files.flat_map(|file| file.quiet_counters) {
                    values.counters.fill(counter, earlier.get(counter));
                }
            }
            None => {
                let pass = Pass { searches, is_quiet: true };
                self.read_some(path, controllers, reader, pass, &mut values);
            }
        }
        values
    }

    /// Adds the values of the files of one pass to `values`.
    fn read_some(
        &mut self,
        path: &[u8],
        controllers: &Controllers,
        reader: &mut FileReader,
        Pass { searches, is_quiet }: Pass,
        values: &mut FileValues,
    ) {
        let mut parsed = Parsed::default();
        parsed.counters = values.counters;
        for (controller, directory) in controllers.all().iter().zip(&mut self.directories) {
            let Controller { hierarchy, files, .. } = controller;
            directory.slots.resize_with(files.len(), Slot::default);
            let path = directory.other_path.as_deref().unwrap_or(path);
            for (counter_file, slot) in files.iter().zip(&mut directory.slots) {
                if counter_file.quiet_counters.is_empty() == is_quiet {
                    continue;
                }
                let text = match slot {
                    Slot::Missing if !searches => continue,
                    Slot::Open(held) => reader.read(&held.file),
                    Slot::Missing | Slot::Closed => {
                        let Ok(file) = hierarchy.open_file(path, counter_file.name) else {
                            values.has_failed |= matches!(slot, Slot::Closed);
                            *slot = Slot::Missing;
                            continue;
                        };
                        values.has_opened = true;
                        // Without `psi=1`, some kernels have the files of pressure and refuse them.
                        let Some(text) = reader.read(&file) else { continue };
                        (counter_file.parser)(text, &mut parsed);
                        *slot = reader.hold(file).map_or(Slot::Closed, Slot::Open);
                        continue;
                    }
                };
                match text {
                    Some(text) => (counter_file.parser)(text, &mut parsed),
                    None => {
                        values.has_failed = true;
                        *slot = Slot::Missing;
                    }
                }
            }
        }
        values.counters = parsed.counters;
    }

    /// Looks for the cgroup at `path` in the hierarchies that lack that path, by one of its
    /// processes. Returns whether it has found any.
    ///
    /// A runtime may put a container below its own cgroup, which differs between hierarchies. Only a
    /// directory of the same name counts. Any other is shared with other workloads.
    pub fn find_by_member(
        &mut self,
        path: &[u8],
        controllers: &Controllers,
        home: &Hierarchy,
        procfs: &Procfs,
    ) -> bool {
        if !self.directories.iter().any(Directory::is_missing) {
            return false;
        }
        let member = home.member_pid(path).and_then(|pid| procfs.try_pid_dir(pid.leader()));
        let Some(memberships) = member.and_then(|member| member.memberships()) else {
            return false;
        };
        let mut has_found = false;
        for (controller, directory) in controllers.all().iter().zip(&mut self.directories) {
            if directory.is_missing()
                && let Some(other) = memberships.path_in(controller.name)
                && other != path
                && last_component(other) == last_component(path)
            {
                directory.other_path = Some(other.into());
                has_found = true;
            }
        }
        has_found
    }
}
