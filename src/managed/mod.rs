//! Reading the frames of Python, Java and JavaScript from the memory of a running process.
//!
//! Nothing here stops, signals or writes to a process, and all that is read is taken to be hostile.
//! Each runtime has a folder. There are two ways to read one:
//!
//! - Java's frames are on the native stack, so a [`Jvm`] finds them later, in the sample's copy.
//! - Other runtimes' frames change as the thread runs on. Their [`FrameReader`] is called right
//!   after the sample, by `observers::prompt`. [`Processes`] knows which process needs which.
//!
//! # Adding a runtime
//!
//! 1. Add its [`Language`], and the names of its files to [`language_of_file`].
//! 2. Implement [`FrameReader`] in a new folder, and create it in [`attach`].
//! 3. Add a program whose true function is known to `tests/workloads`, and test with that in
//!    `tests/live/managed_frames.rs`.

mod java;
mod memory;
mod node;
mod processes;
mod python;
mod readers;
mod runtime_binary;

pub use java::{JavaCaller, JavaStart, JavaWalk, Jvm, JvmRequest};
pub use memory::{Memory, ProcessMemory};
pub use processes::{AttachedProcess, ProcessState, Processes};
pub use readers::Readers;
pub use runtime_binary::RuntimeBinary;

use crate::model::{
    Language, ManagedStack, MissingCause, MissingFrames, MonotonicNs, RuntimeVersion,
};
use crate::util::text;

/// The most managed frames of one stack.
const MAX_FRAMES: usize = 400;
/// The most bytes of a function's name, and of a file's.
const MAX_NAME_BYTES: usize = 512;
/// Whether the runtimes' frames can be read on this architecture.
const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");

/// Where a thread was when it was sampled.
#[derive(Clone, Copy, Debug)]
pub struct SampledThread {
    pub time: MonotonicNs,
    pub pc: u64,
    pub stack_pointer: u64,
    /// `None` for a blocked thread, whose registers /proc does not have.
    pub frame_pointer: Option<u64>,
}

/// The reader of one process's frames, for one thread of the recorder. It keeps what it has learned.
pub trait FrameReader: Send + Sync {
    /// Reads the frames of a thread. It calls `on_copied` once it has copied all that changes as
    /// the thread runs, and only names are left to read.
    fn read(
        &mut self,
        memory: &dyn Memory,
        thread: SampledThread,
        on_copied: &mut dyn FnMut(),
    ) -> Result<ManagedStack, MissingCause>;

    /// Returns a reader of the same process that has learned nothing.
    fn fresh_copy(&self) -> Box<dyn FrameReader>;

    /// Returns about how many bytes it keeps.
    fn heap_bytes(&self) -> usize;
}

/// Returns the language whose runtime a mapped file may be, by its name.
pub fn language_of_file(path: &[u8]) -> Option<Language> {
    let name = text::strip_deleted(path).rsplit(|&byte| byte == b'/').next()?;
    let is_versioned = |stem: &[u8]| {
        name.strip_prefix(stem).is_some_and(|rest| rest.first().is_none_or(u8::is_ascii_digit))
    };
    match name {
        _ if !IS_SUPPORTED => None,
        b"libjvm.so" => Some(Language::Java),
        _ if is_versioned(b"python") || is_versioned(b"libpython") => Some(Language::Python),
        b"nodejs" => Some(Language::JavaScript),
        _ if is_versioned(b"node") || name.starts_with(b"libnode.so") => Some(Language::JavaScript),
        _ => None,
    }
}

/// Like [`language_of_file`], for the runtimes that have a [`FrameReader`].
pub fn prompt_language_of_file(path: &[u8]) -> Option<Language> {
    language_of_file(path).filter(|&language| language != Language::Java)
}

/// Returns a reader for the runtime in `binary`, or `None` if that file only has a runtime's name.
fn attach(
    language: Language,
    binary: &RuntimeBinary<'_>,
    memory: &dyn Memory,
) -> Option<Result<Box<dyn FrameReader>, MissingFrames>> {
    match language {
        Language::Python => python::attach(binary, memory),
        Language::JavaScript => node::attach(binary, memory),
        Language::Java => None,
    }
}

/// Returns the version in a file's name such as `libpython3.9.so`.
fn version_in_name(path: &[u8]) -> Option<RuntimeVersion> {
    let name = str::from_utf8(path.rsplit(|&byte| byte == b'/').next()?).ok()?;
    let mut numbers = name.split(|c: char| !c.is_ascii_digit()).filter(|part| !part.is_empty());
    Some(RuntimeVersion {
        major: numbers.next()?.parse().ok()?,
        minor: numbers.next()?.parse().ok()?,
    })
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_known_by_the_name_of_its_file() {
        for name in ["python", "python3.11 (deleted)", "libpython3.13.so.1.0"] {
            assert_eq!(language_of_file(format!("/a/{name}").as_bytes()), Some(Language::Python));
        }
        assert_eq!(language_of_file(b"/a/libjvm.so"), Some(Language::Java));
        assert_eq!(language_of_file(b"/a/libnode.so.115"), Some(Language::JavaScript));
        assert_eq!(language_of_file(b"/python3/pythonic"), None);
        assert_eq!(language_of_file(b"/bin/node_exporter"), None);
        let version = version_in_name(b"/2/libpython3.9.so.1.0");
        assert_eq!(version, Some(RuntimeVersion { major: 3, minor: 9 }));
    }
}
