//! What the functions in a wait's stack say about it: where it is, and whether it is idle.
//!
//! Most of a host's waiting is that of threads which have nothing to do. The kernel cannot tell
//! those from one that waits for a lock, as both may be in a futex or a poll. Their stacks mostly
//! can.

use super::Segment;
use super::symbols::is_libc;
use crate::format::records::BinaryKind;
use crate::format::{LocationId, StackId, WaitContext};
use crate::model::WaitState;
use foldhash::HashSet;
use std::sync::{Arc, LazyLock};

/// The beginnings of the names of a static C library's inner functions, and of the functions through
/// which Go and Rust make system calls.
const WRAPPER_PREFIXES: [&str; 11] = [
    "__",
    "_IO_",
    "pthread_",
    "syscall.",
    "internal/",
    "runtime/internal/",
    "golang.org/x/sys/",
    "std::sys::",
    "<std::sys::",
    "std::thread::sleep",
    "std::thread::functions::sleep",
];
/// The other functions of a static C library in which threads wait.
const WRAPPERS: &str = "syscall sccp futex_wait lll_mutex_lock_optimized read write readv writev pread \
    pwrite pread64 pwrite64 fsync fdatasync recv recvfrom recvmsg send sendto sendmsg accept accept4 \
    connect poll ppoll select pselect epoll_wait epoll_pwait epoll_pwait2 sleep usleep nanosleep \
    clock_nanosleep pause sigsuspend sigtimedwait wait wait4 waitpid waitid flock fcntl sem_wait \
    sem_timedwait semop";
/// Only this many of the innermost user frames say what a thread waits for.
const TELLING_FRAMES: usize = 8;
/// The words of which one is in the name of a function that takes a lock.
const LOCK_WORDS: [&str; 7] = ["lock", "mutex", "rwlock", "rdlock", "wrlock", "flock", "lockf"];
/// Functions with such a word in which idle threads wait too.
const NOT_LOCKS: [&str; 4] = ["LockSupport", "PyThread_acquire_lock", "PyMutex", "Condvar"];
/// Parts of the names of functions in which a thread waits for work.
const WORK_WAITS: [&str; 13] = [
    "cond_wait",
    "cond_timedwait",
    "cond_clockwait",
    "condition_variable",
    "Condvar",
    "epoll",
    "ep_poll",
    "accept",
    "park",
    "Park",
    "runtime.futex",
    "pthread_join",
    "pthread_clockjoin",
];

/// What a stack says that a blocked thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitPlace {
    /// A lock, by the name of one of its functions.
    Lock,
    /// Work: a connection, an event, or a signal of another thread.
    Work,
    Other,
}

/// How likely a wait is to have held anything up. They are ordered from most to least likely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Idleness {
    Busy,
    /// A short sleep, which may be a loop's pace or a request's delay.
    Sleep,
    /// The thread waits for work, or has not run for seconds and waits for no lock.
    Idle,
}

impl WaitPlace {
    /// Returns the place of a wait with `stack`.
    pub fn of(segment: &Segment, stack: StackId) -> Self {
        let is_kernel = |location: &LocationId| is_in_kernel(segment, *location);
        let name_of = |location: LocationId| segment.function_name(location);
        let kernel = segment.frames(stack).filter(is_kernel).filter_map(name_of);
        let user: Vec<Arc<str>> = telling_frames(segment, stack).filter_map(name_of).collect();
        if user.iter().any(|name| is_lock_function(name)) {
            Self::Lock
        } else if kernel.chain(user).any(|name| is_work_wait(&name)) {
            Self::Work
        } else {
            Self::Other
        }
    }

    /// Returns as much of the place of `wait` as its idleness depends on, which is quicker to find.
    pub fn of_wait(segment: &Segment, wait: &WaitContext, stack: StackId) -> Self {
        let may_be_lock = |location| segment.symbol(location).is_some_and(may_be_lock_function);
        let is_blocked = [WaitState::LOCK, WaitState::IO].contains(&wait.state);
        if Self::Other.idleness(wait) == Self::Work.idleness(wait)
            && !(is_blocked && telling_frames(segment, stack).any(may_be_lock))
        {
            return Self::Other;
        }
        Self::of(segment, stack)
    }

    /// Returns how idle a wait in this place is.
    pub fn idleness(self, wait: &WaitContext) -> Idleness {
        match (wait.state, self) {
            (WaitState::RUNNABLE | WaitState::THROTTLED | WaitState::DISK, _) => Idleness::Busy,
            (WaitState::LOCK | WaitState::IO, Self::Lock) => Idleness::Busy,
            _ if wait.is_long || self == Self::Work => Idleness::Idle,
            (WaitState::LOCK | WaitState::IO, _) => Idleness::Busy,
            _ => Idleness::Sleep,
        }
    }
}

fn is_in_kernel(segment: &Segment, location: LocationId) -> bool {
    segment.binary_at(location).is_some_and(|binary| binary.kind == BinaryKind::KERNEL)
}

fn telling_frames(segment: &Segment, stack: StackId) -> impl Iterator<Item = LocationId> {
    let is_user = |location: &LocationId| !is_in_kernel(segment, *location);
    segment.frames(stack).filter(is_user).take(TELLING_FRAMES)
}

/// Returns whether a location is in the kernel or the C library, through which every wait passes.
pub fn is_system_code(segment: &Segment, location: LocationId) -> bool {
    let is_system_file = |dso: &str| is_libc(dso) || dso.starts_with("ld-linux") || dso == "[vdso]";
    is_in_kernel(segment, location)
        || segment.dso(location).is_some_and(|dso| is_system_file(&dso))
        || segment.function_name(location).is_some_and(|name| is_wrapper(&name))
}

/// Returns whether a function only passes a wait on to the kernel, by its name.
fn is_wrapper(name: &str) -> bool {
    static SET: LazyLock<HashSet<&str>> = LazyLock::new(|| WRAPPERS.split(' ').collect());
    WRAPPER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || SET.contains(name)
}

/// Returns the frame that a stack is known by: the innermost one of the program's own.
pub fn own_frame(segment: &Segment, stack: StackId) -> LocationId {
    let own = segment.frames(stack).find(|&location| !is_system_code(segment, location));
    own.unwrap_or(LocationId::UNKNOWN)
}

/// Returns the name of the [`own_frame`], or else of the innermost frame outside the kernel, or else
/// of the innermost one.
pub fn own_function(segment: &Segment, stack: StackId) -> Arc<str> {
    let own = Some(own_frame(segment, stack)).filter(|&location| location != LocationId::UNKNOWN);
    segment.frame_name(
        own.or_else(|| telling_frames(segment, stack).next()).unwrap_or(segment.leaf(stack)),
    )
}

/// Returns the name of the function that waits in `stack`. If the program's own functions for a
/// lock are in it, that is the outermost of them, with its caller.
pub fn describe_place(segment: &Segment, stack: StackId) -> Option<Arc<str>> {
    segment.stack_node(stack)?;
    let own: Vec<Arc<str>> = telling_frames(segment, stack)
        .filter(|&location| !is_system_code(segment, location))
        .map(|location| segment.frame_name(location))
        .collect();
    Some(match own.iter().rposition(|name| is_lock_function(name)).map(|index| &own[index..]) {
        Some([lock, caller, ..]) => format!("{lock} (called by {caller})").into(),
        Some([lock]) => lock.clone(),
        _ => match managed_caller(segment, stack) {
            Some(caller) => format!("{} (called by {caller})", own_function(segment, stack)).into(),
            None => own_function(segment, stack),
        },
    })
}

/// Returns the name of the innermost managed function, if the [`own_frame`] is an extension's.
fn managed_caller(segment: &Segment, stack: StackId) -> Option<Arc<str>> {
    let is_managed = |location: &LocationId| {
        segment.binary_at(*location).is_some_and(|binary| binary.kind == BinaryKind::MANAGED)
    };
    let caller = segment.frames(stack).find(is_managed)?;
    (caller != own_frame(segment, stack)).then(|| segment.frame_name(caller))
}

fn is_work_wait(name: &str) -> bool {
    WORK_WAITS.iter().any(|part| name.contains(part))
}

/// Returns whether a name or its symbol has the letters of one of the [`LOCK_WORDS`].
fn may_be_lock_function(name: &[u8]) -> bool {
    let ends_in = |end: usize, word: &[u8]| {
        name[..=end]
            .get((end + 1).wrapping_sub(word.len())..)
            .is_some_and(|it| it.eq_ignore_ascii_case(word))
    };
    memchr::memchr2_iter(b'k', b'K', name).any(|end| ends_in(end, b"lock"))
        || memchr::memchr2_iter(b'x', b'X', name).any(|end| ends_in(end, b"mutex"))
}

/// Returns whether one of the words in a function's name is that for a lock, in any spelling.
fn is_lock_function(name: &str) -> bool {
    if !may_be_lock_function(name.as_bytes()) || NOT_LOCKS.iter().any(|part| name.contains(part)) {
        return false;
    }
    // The types of C++'s parameters, such as `unique_lock`, say nothing about the function.
    let is_cpp = name.contains("::") && !name.starts_with('<');
    let name = if is_cpp { name.split(['<', '(']).next().unwrap_or(name) } else { name };
    let bytes = name.as_bytes();
    let starts_word = |index: usize| {
        !bytes[index - 1].is_ascii_alphabetic()
            || !bytes[index].is_ascii_alphabetic()
            || (bytes[index].is_ascii_uppercase()
                && (bytes[index - 1].is_ascii_lowercase()
                    || bytes.get(index + 1).is_some_and(u8::is_ascii_lowercase)))
    };
    let mut start = 0;
    (1..=bytes.len()).filter(|&end| end == bytes.len() || starts_word(end)).any(|end| {
        let word = &bytes[std::mem::replace(&mut start, end)..end];
        LOCK_WORDS.iter().any(|lock| word.eq_ignore_ascii_case(lock.as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_a_whole_word_in_any_languages_spelling() {
        for name in [
            "pthread_mutex_lock",
            "XactLockTableWait",
            "LWLockAcquire",
            "sync.(*Mutex).lockSlow",
            "<std::sys::sync::mutex::futex::Mutex>::lock_contended",
            "pthread_rwlock_wrlock",
        ] {
            assert!(is_lock_function(name), "{name}");
        }
        for name in [
            "",
            "clock_nanosleep",
            "read_block",
            "BlockingQueue.take",
            "PyThread_acquire_lock_timed",
            "std::condition_variable::wait(std::unique_lock<std::mutex>&)",
        ] {
            assert!(!is_lock_function(name), "{name}");
        }
    }
}
