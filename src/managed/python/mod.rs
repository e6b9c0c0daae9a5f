//! CPython's frames: the [`PythonReader`].
//!
//! `chain` finds a thread's state and copies its list of frames. `code` gives each frame the name
//! of its code object, and `lines` its line.

mod chain;
mod code;
mod layout;
mod layouts;
mod lines;
#[cfg(test)]
mod tests;

use super::memory::Fields;
use super::{FrameReader, Memory, RuntimeBinary, SampledThread, version_in_name};
use crate::model::{
    AnchoredFrame, Language, ManagedStack, MissingCause, MissingFrames, RuntimeVersion, Witness,
};
use chain::Threads;
use code::Codes;
use layout::{Layout, ThreadsLayout, ThreadsSource};
use layouts::LAYOUTS;
use std::ops::Range;

const RUNTIME: &str = "_PyRuntime";
/// It exists from 3.11 on.
const VERSION: &str = "Py_Version";
/// It exists from 3.10 on.
const NEW_IN_3_10: &str = "Py_Is";
/// Every version has this.
const CODE_TYPE: &str = "PyCode_Type";
const STRING_TYPE: &str = "PyUnicode_Type";
/// Only free-threaded and debug builds have these, and their objects are different.
const OF_OTHER_BUILDS: [&str; 2] = ["_Py_DecRefShared", "_Py_NegativeRefcount"];
/// The release level from which on a version's layout is final: that of a release candidate.
const MIN_RELEASE_LEVEL: u8 = 0xc;
const DEBUG_OFFSETS_BYTES: usize = 512;

/// What is the same for all readers of one process.
#[derive(Clone)]
struct Interpreter {
    layout: &'static Layout,
    threads: ThreadsLayout,
    /// The addresses of `_PyRuntime`, `PyCode_Type` and `PyUnicode_Type`.
    runtime: u64,
    code_type: u64,
    string_type: u64,
    machine_code: Range<u64>,
}

/// The reader of one CPython process.
struct PythonReader {
    interpreter: Interpreter,
    threads: Threads,
    codes: Codes,
}

/// Returns a reader if `binary` holds the interpreter. A launcher that only links to it does not.
pub fn attach(
    binary: &RuntimeBinary<'_>,
    memory: &dyn Memory,
) -> Option<Result<Box<dyn FrameReader>, MissingFrames>> {
    let wanted = [RUNTIME, VERSION, NEW_IN_3_10, CODE_TYPE, STRING_TYPE];
    let exports =
        binary.exports(|name| wanted.contains(&name) || OF_OTHER_BUILDS.contains(&name))?;
    let code_type = *exports.get(CODE_TYPE)?;
    let (version, is_final) = match exports.get(VERSION) {
        Some(&address) => {
            let [level, _, minor, major, ..] = memory.word(address, 0).unwrap_or(0).to_le_bytes();
            (RuntimeVersion { major, minor }, level >> 4 >= MIN_RELEASE_LEVEL)
        }
        None if exports.contains_key(NEW_IN_3_10) => (RuntimeVersion { major: 3, minor: 10 }, true),
        None => (version_in_name(binary.path).unwrap_or_default(), false),
    };
    let is_usual = is_final && OF_OTHER_BUILDS.iter().all(|&name| !exports.contains_key(name));
    let interpreter = || {
        let mut layouts = LAYOUTS.iter().filter(|_| is_usual && version.major == 3);
        let layout = layouts.find(|layout| layout.minor == version.minor)?;
        let runtime = *exports.get(RUNTIME)?;
        Some(Interpreter {
            layout,
            threads: read_threads_layout(layout, memory, runtime)?,
            runtime,
            code_type,
            string_type: *exports.get(STRING_TYPE)?,
            machine_code: binary.code(),
        })
    };
    let reader = interpreter().map(PythonReader::boxed);
    Some(reader.ok_or(MissingFrames::unsupported(Language::Python, version)))
}

fn read_threads_layout(
    layout: &Layout,
    memory: &dyn Memory,
    runtime: u64,
) -> Option<ThreadsLayout> {
    let places = match layout.threads {
        ThreadsSource::Fixed(threads) => return Some(threads),
        ThreadsSource::DebugOffsets(places) => places,
    };
    let table = memory.bytes(runtime, 0, DEBUG_OFFSETS_BYTES)?;
    let offset_at = |place: usize| Some(usize::from(u16::try_from(table.word(place)?).ok()?));
    table.starts_with(b"xdebugpy").then_some(ThreadsLayout {
        first_interpreter: offset_at(places.first_interpreter)?,
        next_interpreter: offset_at(places.next_interpreter)?,
        first_thread: offset_at(places.first_thread)?,
        next_thread: offset_at(places.next_thread)?,
        current: offset_at(places.current)?,
    })
}

impl PythonReader {
    fn boxed(interpreter: Interpreter) -> Box<dyn FrameReader> {
        Box::new(Self { interpreter, threads: Threads::default(), codes: Codes::default() })
    }
}

impl FrameReader for PythonReader {
    fn read(
        &mut self,
        memory: &dyn Memory,
        thread: SampledThread,
        on_copied: &mut dyn FnMut(),
    ) -> Result<ManagedStack, MissingCause> {
        let chain = self.threads.copy_chain(&self.interpreter, memory, thread)?;
        on_copied();
        self.codes.update(&self.interpreter, memory, chain.frames.iter().map(|frame| frame.code));

        let mut frames = Vec::with_capacity(chain.frames.len());
        let mut witness = None;
        for raw in &chain.frames {
            let code = self.codes.get(raw.code).ok_or(MissingCause::INCONSISTENT)?;
            witness.get_or_insert_with(|| code.bytecode.clone());
            if !code.is_internal {
                let frame = code.frame_at(raw.instruction).ok_or(MissingCause::INCONSISTENT)?;
                frames.push(AnchoredFrame { frame, anchor: raw.anchor });
            }
        }
        let interpreter = self.interpreter.machine_code.clone();
        let language = Language::Python;
        let witness = witness.map_or(Witness::None, Witness::PointsInto);
        Ok(ManagedStack { language, frames, is_cut: chain.is_cut, witness, interpreter })
    }

    fn fresh_copy(&self) -> Box<dyn FrameReader> {
        Self::boxed(self.interpreter.clone())
    }

    fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.threads.heap_bytes() + self.codes.heap_bytes()
    }
}
