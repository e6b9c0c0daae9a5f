//! Finding a sampled thread's state among the interpreter's, and copying its chain of frames.
//!
//! A thread is recognized by its stack: each native call of the interpreter's loop leaves an
//! address on that in the thread's state. So no thread id is needed, which would differ in a pid
//! namespace and is missing in 3.10.

use super::Interpreter;
use super::layout::Chain;
use crate::managed::memory::{Blocks, Fields};
use crate::managed::{MAX_FRAMES, Memory, SampledThread};
use crate::model::{MissingCause, MonotonicNs};
use std::time::Duration;

const MAX_INTERPRETERS: usize = 64;
const MAX_THREADS: usize = 1024;
/// How many frames a listing of the threads may read in all.
const MAX_LISTED_FRAMES: usize = 16_384;
/// How many frames are followed in search of the end of a run, though not all are kept.
const MAX_FOLLOWED_FRAMES: usize = 4096;
/// The loop is no further than this from the stack pointer of its own thread. No copy is larger.
const MAX_LOOP_DISTANCE: u64 = 64 << 10;
/// The least time between two listings of the threads, for each hundred frames of the last.
const LISTING_INTERVAL: Duration = Duration::from_millis(50);
const MAX_LISTING_INTERVAL: Duration = Duration::from_millis(500);
/// From 3.14 on, the low bits of a reference are flags.
const REFERENCE_FLAGS: u64 = 0b11;

/// Where a frame is in its code.
#[derive(Clone, Copy, Debug)]
pub enum Instruction {
    Address(u64),
    /// It is -1 before the first.
    Number(i32),
}

/// A frame as it was copied.
#[derive(Clone, Copy, Debug)]
pub struct RawFrame {
    pub code: u64,
    pub instruction: Instruction,
    /// An address in the native frame of the loop that runs it.
    pub anchor: u64,
}

/// The frames of one thread, innermost first.
#[derive(Default)]
pub struct RawChain {
    pub frames: Vec<RawFrame>,
    pub is_cut: bool,
}

/// A thread's state, with an address that was on its stack.
struct KnownThread {
    state: u64,
    stack_address: u64,
}

/// The threads that were running Python when they were last listed.
#[derive(Default)]
pub struct Threads {
    known: Vec<KnownThread>,
    next_listing: MonotonicNs,
    is_listing_cut: bool,
}

/// A walk along one thread's frames.
struct ChainWalk<'a, 'm> {
    interpreter: &'a Interpreter,
    blocks: &'a mut Blocks<'m>,
    /// It stops at the end of the first run after this many frames.
    wanted_frames: usize,
    /// It counts the frames that are read.
    step_count: &'a mut usize,
}

impl Threads {
    /// Copies the frames of `thread`. There are none if it is not running Python.
    pub fn copy_chain(
        &mut self,
        interpreter: &Interpreter,
        memory: &dyn Memory,
        thread: SampledThread,
    ) -> Result<RawChain, MissingCause> {
        let mut blocks = Blocks::new(memory);
        let found = self.copy_nearest(interpreter, &mut blocks, thread);
        if matches!(found, Ok(Some(_))) {
            return found.map(Option::unwrap_or_default);
        }
        if thread.time < self.next_listing {
            return found?.ok_or(MissingCause::NOT_READ);
        }
        self.list(interpreter, &mut blocks, thread.time);
        match self.copy_nearest(interpreter, &mut blocks, thread)? {
            None if self.is_listing_cut => Err(MissingCause::TOO_MANY),
            chain => Ok(chain.unwrap_or_default()),
        }
    }

    /// Copies the frames of the known thread whose stack is nearest, if they are those of `thread`.
    fn copy_nearest(
        &mut self,
        interpreter: &Interpreter,
        blocks: &mut Blocks<'_>,
        thread: SampledThread,
    ) -> Result<Option<RawChain>, MissingCause> {
        let sp = thread.stack_pointer;
        let Some(known) = self.known.iter_mut().min_by_key(|it| it.stack_address.abs_diff(sp))
        else {
            return Ok(None);
        };
        let walk = ChainWalk { interpreter, blocks, wanted_frames: MAX_FRAMES, step_count: &mut 0 };
        let chain = walk.run(known.state).ok_or(MissingCause::INCONSISTENT)?;
        let anchor = chain.frames.first().map(|frame| frame.anchor);
        let Some(anchor) = anchor.filter(|anchor| anchor.abs_diff(sp) < MAX_LOOP_DISTANCE) else {
            return Ok(None);
        };
        known.stack_address = anchor;
        Ok(Some(chain))
    }

    fn list(&mut self, interpreter: &Interpreter, blocks: &mut Blocks<'_>, now: MonotonicNs) {
        let layout = interpreter.threads;
        let earlier = std::mem::take(&mut self.known);
        let mut thread_count = 0;
        let mut frame_count = 0;
        let mut next_interpreter = blocks.word(interpreter.runtime, layout.first_interpreter);
        for _ in 0..MAX_INTERPRETERS {
            let Some(current @ 1..) = next_interpreter else { break };
            next_interpreter = blocks.word(current, layout.next_interpreter);
            let mut next_state = blocks.word(current, layout.first_thread);
            while let Some(state @ 1..) = next_state
                && thread_count < MAX_THREADS
                && frame_count < MAX_LISTED_FRAMES
            {
                thread_count += 1;
                next_state = blocks.word(state, layout.next_thread);
                let chain = ChainWalk {
                    interpreter,
                    blocks,
                    wanted_frames: 1,
                    step_count: &mut frame_count,
                }
                .run(state);
                let anchor = match chain {
                    Some(chain) => chain.frames.first().map(|frame| frame.anchor),
                    // Its frames may be whole again at its next sample.
                    None => earlier.iter().find(|it| it.state == state).map(|it| it.stack_address),
                };
                self.known.extend(anchor.map(|stack_address| KnownThread { state, stack_address }));
            }
        }
        self.is_listing_cut = thread_count >= MAX_THREADS || frame_count >= MAX_LISTED_FRAMES;
        let work = frame_count + 10 * thread_count;
        self.next_listing =
            now + LISTING_INTERVAL.mul_f64(work as f64 / 100.0).min(MAX_LISTING_INTERVAL);
    }

    /// Returns how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.known)
    }
}

impl ChainWalk<'_, '_> {
    /// Returns the frames of the thread with this state, or `None` if they make no sense.
    ///
    /// A *run* is the frames that one native call of the loop runs. They share their anchor.
    fn run(self, state: u64) -> Option<RawChain> {
        let Self { interpreter, blocks, wanted_frames, step_count } = self;
        let layout = interpreter.layout;
        let mut cframe = blocks.word(state, interpreter.threads.current)?;
        let mut address = match layout.chain {
            Chain::FrameObjects { thread_frame, .. } => blocks.word(state, thread_frame)?,
            Chain::EntryFlags { cframe_frame, .. }
            | Chain::EntryFrames { cframe_frame: Some(cframe_frame), .. } => {
                blocks.word(cframe, cframe_frame)?
            }
            Chain::EntryFrames { cframe_frame: None, .. } => cframe,
        };
        let mut frames: Vec<RawFrame> = Vec::new();
        let mut run_start = 0;
        let mut last_anchor = 0;
        for _ in 0..MAX_FOLLOWED_FRAMES {
            if address == 0 || run_start >= wanted_frames {
                break;
            }
            *step_count += 1;
            let fields = blocks.get(address, layout.frame.size)?;
            let code = fields.word(layout.frame.code)? & !REFERENCE_FLAGS;
            let previous = fields.word(layout.frame.previous)?;
            let at_address =
                Instruction::Address(fields.word(layout.frame.instruction).unwrap_or(0));
            let (instruction, anchor) = match layout.chain {
                Chain::FrameObjects { cframe_previous, .. } => {
                    let number = Instruction::Number(fields.int(layout.frame.instruction)?);
                    (Some(number), Some(pop_cframe(blocks, &mut cframe, cframe_previous)?))
                }
                Chain::EntryFlags { is_entry, cframe_previous, .. } => match fields
                    .uint(is_entry, 1)?
                {
                    0 => (Some(at_address), None),
                    _ => {
                        (Some(at_address), Some(pop_cframe(blocks, &mut cframe, cframe_previous)?))
                    }
                },
                Chain::EntryFrames { owner, first_entry_owner, .. } => {
                    match fields.uint(owner, 1)? >= first_entry_owner.into() {
                        true => (None, Some(address)),
                        false => (Some(at_address), None),
                    }
                }
            };
            frames.extend(instruction.map(|instruction| RawFrame { code, instruction, anchor: 0 }));
            if let Some(anchor) = anchor {
                // Outer calls are higher on the stack. This also ends any cycle through them.
                if std::mem::replace(&mut last_anchor, anchor) >= anchor {
                    return None;
                }
                for frame in &mut frames[run_start..] {
                    frame.anchor = anchor;
                }
                run_start = frames.len();
            }
            address = previous;
        }
        if run_start < frames.len() {
            return None;
        }
        let is_cut = address != 0 || frames.len() > MAX_FRAMES;
        frames.truncate(MAX_FRAMES);
        Some(RawChain { frames, is_cut })
    }
}

/// Returns the address in `cframe`, and replaces it with that of the next outer one.
fn pop_cframe(blocks: &mut Blocks<'_>, cframe: &mut u64, previous: usize) -> Option<u64> {
    let outer = blocks.word(*cframe, previous)?;
    // The last is in the thread's state, and belongs to no call.
    (outer != 0).then(|| std::mem::replace(cframe, outer))
}
