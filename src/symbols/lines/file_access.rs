//! [`FileAccess`], through which parsers read a file, and by which they are stopped.
//!
//! `addr2line` has no limits of its own: a forged file can make it allocate, loop or recurse
//! without end. But it does none of these without reading, so every read is counted here, and
//! fails once a limit is passed.

use super::LineResult;
use crate::binaries::read_exact;
use crate::format::records::LineError;
use crate::util::{ReadAt, lock};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const PAGE_BYTES: usize = 8 << 10;
const MAX_CACHED_PAGES: usize = 256;
/// The limits are checked each time that this many bytes have been read.
const CHECK_INTERVAL_BYTES: usize = 256;
/// How much of its thread's stack a lookup may take. Each level of inlining takes a frame.
const MAX_STACK_BYTES: usize = 512 << 10;

/// A file that parsers may refer to while a lookup lasts.
pub type SharedFile = Arc<dyn ReadAt + Send + Sync>;

/// A function that returns an error when a lookup must stop, such as for its time or its memory.
pub type StopCheck = Box<dyn FnMut() -> Result<(), LineError> + Send>;

/// Some consecutive bytes of a section.
#[derive(Debug)]
pub struct Page {
    /// The position of the first in its section.
    pub start: usize,
    pub bytes: Vec<u8>,
}

/// The state of the lookup that is going on.
struct Lookup {
    file: SharedFile,
    check: StopCheck,
    /// By the range of the file that each holds.
    pages: HashMap<Range<u64>, Arc<Page>>,
    stack_start: usize,
    failure: Option<LineError>,
}

/// A file that is open only during a lookup, so that parsed tables can outlive its descriptor.
#[derive(Default)]
pub struct FileAccess {
    lookup: Mutex<Option<Lookup>>,
    bytes_read: AtomicUsize,
}

/// A guard that closes the file of a [`FileAccess`] when it is dropped.
pub struct Opened<'a>(&'a FileAccess);

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        lock(&self.0.lookup).take();
    }
}

/// Returns an address in the calling function's frame.
fn stack_position() -> usize {
    let marker = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}

impl FileAccess {
    /// Begins a lookup on the calling thread.
    pub fn open(&self, file: SharedFile, check: StopCheck) -> Opened<'_> {
        let stack_start = stack_position();
        let pages = HashMap::default();
        *lock(&self.lookup) = Some(Lookup { file, check, pages, stack_start, failure: None });
        Opened(self)
    }

    /// Returns why the lookup must stop, if it must. Parsers ignore some errors, so what they have
    /// returned since then may be wrong.
    pub fn failure(&self) -> Option<LineError> {
        lock(&self.lookup).as_ref()?.failure
    }

    /// Returns how many bytes have been parsed in all lookups.
    pub fn bytes_read(&self) -> usize {
        self.bytes_read.load(Relaxed)
    }

    /// Counts `bytes` as parsed, and checks the limits if that is due.
    #[inline]
    pub fn count(&self, bytes: usize) -> LineResult<()> {
        // Only one thread reads at a time, so this need not be one atomic operation.
        let before = self.bytes_read.load(Relaxed);
        let after = before + bytes;
        self.bytes_read.store(after, Relaxed);
        if before / CHECK_INTERVAL_BYTES == after / CHECK_INTERVAL_BYTES {
            return Ok(());
        }
        self.check()
    }

    /// Fails if the lookup must stop.
    #[cold]
    pub fn check(&self) -> LineResult<()> {
        self.try_in_lookup(|lookup| {
            if lookup.stack_start.abs_diff(stack_position()) > MAX_STACK_BYTES {
                return Err(LineError::MALFORMED);
            }
            (lookup.check)()
        })
    }

    /// Returns the page around `position` of the section that takes this range of the file.
    pub fn page(&self, section: &Range<u64>, position: usize) -> LineResult<Arc<Page>> {
        let start = position / PAGE_BYTES * PAGE_BYTES;
        let offset = section.start + start as u64;
        let range = offset..section.end.min(offset + PAGE_BYTES as u64);
        self.try_in_lookup(|lookup| {
            if let Some(page) = lookup.pages.get(&range).filter(|page| page.start == start) {
                return Ok(page.clone());
            }
            (lookup.check)()?;
            let bytes = read_exact(&*lookup.file, offset, range.end - offset, PAGE_BYTES as u64)
                .or(Err(LineError::MALFORMED))?;
            if lookup.pages.len() >= MAX_CACHED_PAGES {
                lookup.pages.clear();
            }
            let page = Arc::new(Page { start, bytes });
            lookup.pages.insert(range, page.clone());
            Ok(page)
        })
    }

    /// Runs `step` unless the lookup has failed. If `step` fails, so has the lookup.
    fn try_in_lookup<T>(&self, step: impl FnOnce(&mut Lookup) -> LineResult<T>) -> LineResult<T> {
        let mut lookup = lock(&self.lookup);
        let lookup = lookup.as_mut().ok_or(LineError::NOT_IN_TIME)?;
        if let Some(failure) = lookup.failure {
            return Err(failure);
        }
        step(lookup).inspect_err(|&error| lookup.failure = Some(error))
    }
}
