//! Waking a thread that waits for descriptors and a deadline.

use super::clock;
use crate::model::MonotonicNs;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};

/// How many descriptors a thread can wait for beside its waker.
const MAX_OTHER_FDS: usize = 4;

/// An eventfd that one thread waits on and others signal. Several wakes count as one.
#[derive(Debug)]
pub struct Waker(EventFd);

/// What ended a [`Waker::wait`]. If nothing is set, the deadline has passed.
pub struct Wakeup<const N: usize> {
    pub was_woken: bool,
    /// For each of the other descriptors, whether it is readable.
    pub readable: [bool; N],
}

impl Waker {
    /// Creates a waker that has not been woken.
    pub fn new() -> nix::Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map(Self)
    }

    /// Ends the current or the next [`Self::wait`]. It never blocks.
    pub fn wake(&self) {
        // It fails only if the counter is full, and then the waiter is woken anyway.
        let _ = self.0.write(1);
    }

    /// Waits until it is woken, one of `others` is readable, or `deadline` has passed.
    pub fn wait<const N: usize>(
        &self,
        others: [Option<BorrowedFd<'_>>; N],
        deadline: MonotonicNs,
    ) -> Wakeup<N> {
        const { assert!(N <= MAX_OTHER_FDS) };
        // The others come first and the waker follows. An absent one is an entry without events.
        let mut entries: [PollFd<'_>; MAX_OTHER_FDS + 1] =
            std::array::from_fn(|index| match others.get(index) {
                Some(Some(fd)) => PollFd::new(*fd, PollFlags::POLLIN),
                Some(None) => PollFd::new(self.0.as_fd(), PollFlags::empty()),
                None => PollFd::new(self.0.as_fd(), PollFlags::POLLIN),
            });
        let timeout = deadline.since(clock::now());
        // An interrupted wait is like an early deadline, which every caller allows for.
        let _ = ppoll(&mut entries[..=N], Some(timeout.into()), None);
        let is_readable = |index: usize| entries[index].any().unwrap_or(false);
        Wakeup {
            was_woken: is_readable(N) && self.0.read().is_ok(),
            readable: std::array::from_fn(is_readable),
        }
    }
}
