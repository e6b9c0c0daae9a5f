//! The lock that keeps a second recorder out of a store.
//!
//! The kernel releases a `flock` when its descriptor is closed, which for a killed process happens
//! only after its last thread has ended. A worker that waits for a FUSE server may never end. So
//! the lock is held by a thread with a table of descriptors of its own, which does nothing but
//! sleep.

use crate::error::ResultExt;
use crate::sys;
use crossbeam_channel::{Sender, bounded};
use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

/// How often, and at what interval, a directory that is locked is tried again. A recorder that was
/// just killed needs a moment to end.
const ATTEMPTS: u32 = 50;
const PAUSE: Duration = Duration::from_millis(10);

/// An exclusive lock on a directory. It ends when this is dropped, or the process is killed.
pub struct DirLock {
    release: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

fn lock_dir(path: &Path) -> io::Result<File> {
    let dir = File::open(path)?;
    for _ in 0..ATTEMPTS {
        match dir.try_lock() {
            Ok(()) => return Ok(dir),
            Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    Err(io::ErrorKind::WouldBlock.into())
}

impl DirLock {
    /// Locks the directory at `path`. It fails with `WouldBlock` if another process has the lock.
    pub fn acquire(path: &Path) -> io::Result<Self> {
        let path = path.to_owned();
        let (report, reported) = bounded(1);
        let (release, released) = bounded(1);
        let thread = std::thread::Builder::new().name("nsr-lock".into()).spawn(move || {
            // SAFETY: from here on this thread uses no descriptor but the one that it opens itself.
            let unshared = unsafe { sys::start_empty_fd_table() };
            unshared.ok_or_debug("cannot give the store's lock a table of its own");
            // The caller waits for the report, and the lock is held until a message or a
            // disconnect.
            match lock_dir(&path) {
                Ok(_locked_dir) => {
                    let _ = report.send(Ok(()));
                    let _ = released.recv();
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        reported.recv().map_err(io::Error::other)??;
        Ok(Self { release, thread: Some(thread) })
    }
}

impl Drop for DirLock {
    fn drop(&mut self) {
        if self.release.send(()).is_ok()
            && let Some(thread) = self.thread.take()
        {
            // The thread cannot panic once it has the lock.
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_excludes_a_plain_flock_until_it_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let lock = DirLock::acquire(dir.path()).unwrap();
        let other = File::open(dir.path()).unwrap();
        assert!(matches!(other.try_lock(), Err(TryLockError::WouldBlock)));
        drop(lock);
        other.try_lock().unwrap();
    }
}
