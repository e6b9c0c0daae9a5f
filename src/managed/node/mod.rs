//! The JavaScript frames of Node's V8: the [`NodeReader`].
//!
//! - `layout` reads where V8 has its fields, from the constants that it exports for debuggers.
//! - `chain` follows the frame pointers through the thread's stack.
//! - `heap` reads objects and strings, `functions` names them, and `scripts` finds their lines.
//! - `code` finds the optimized code at an address, which tells what is inlined there.
//!
//! The collector moves objects, so a function is found only right after its sample.

mod chain;
mod code;
mod functions;
mod heap;
mod layout;
mod scripts;
#[cfg(test)]
mod tests;

use super::memory::{Prefetched, Region};
use super::{FrameReader, MAX_FRAMES, Memory, RuntimeBinary, SampledThread};
use crate::model::{
    AnchoredFrame, Language, ManagedStack, MissingCause, MissingFrames, StackWord, Witness,
};
use chain::{Chain, RawFrame};
use code::{Codes, Found};
use functions::{Function, Functions};
use heap::{Heap, InstanceTypes};
use layout::Layout;
use std::ops::Range;
use std::sync::Arc;

/// The reader of one Node process.
struct NodeReader {
    layout: Arc<Layout>,
    /// The addresses of Node's own code, with V8's builtins.
    machine_code: Range<u64>,
    types: InstanceTypes,
    functions: Functions,
    codes: Codes,
}

/// The naming of one thread's frames.
struct Naming<'a> {
    heap: Heap<'a>,
    functions: &'a mut Functions,
    codes: &'a mut Codes,
    machine_code: &'a Range<u64>,
    thread: SampledThread,
    frames: Vec<AnchoredFrame>,
}

/// Returns a reader if `binary` holds V8. A launcher that only links to it does not.
pub fn attach(
    binary: &RuntimeBinary<'_>,
    memory: &dyn Memory,
) -> Option<Result<Box<dyn FrameReader>, MissingFrames>> {
    let layout = Layout::read(binary, memory)?;
    Some(layout.map(|layout| NodeReader::boxed(Arc::new(layout), binary.code())))
}

impl NodeReader {
    fn boxed(layout: Arc<Layout>, machine_code: Range<u64>) -> Box<dyn FrameReader> {
        Box::new(Self {
            layout,
            machine_code,
            types: InstanceTypes::default(),
            functions: Functions::default(),
            codes: Codes::default(),
        })
    }
}

impl FrameReader for NodeReader {
    fn read(
        &mut self,
        memory: &dyn Memory,
        thread: SampledThread,
        on_copied: &mut dyn FnMut(),
    ) -> Result<ManagedStack, MissingCause> {
        let layout = &*self.layout;
        let chain = Chain::copy(layout, memory, thread);
        let closures = chain.frames.iter().filter_map(|frame| frame.closure);
        let objects = Prefetched::new(memory, closures.map(|it| layout.closure_region(it)));
        on_copied();

        let mut heap = Heap::new(layout, &objects, &mut self.types);
        let shared_infos: Vec<Option<u64>> =
            chain.frames.iter().map(|frame| heap.shared_info_of(frame.closure?)).collect();
        let mut regions: Vec<Region> = Vec::new();
        for (frame, &shared_info) in chain.frames.iter().zip(&shared_infos) {
            let Some(shared_info) = shared_info else { continue };
            regions.push(layout.shared_info_region(shared_info));
            match self.codes.regions_to_check(frame.pc) {
                Some(checked) => regions.extend(checked),
                None => regions.extend(frame.bytecode.map(|it| Region::at(it - 1, 0, 8))),
            }
        }
        let objects = Prefetched::new(memory, regions.into_iter());
        self.functions.begin_reading();
        let mut naming = Naming {
            heap: Heap::new(layout, &objects, &mut self.types),
            functions: &mut self.functions,
            codes: &mut self.codes,
            machine_code: &self.machine_code,
            thread,
            frames: Vec::new(),
        };
        let mut words = Vec::new();
        for (index, (frame, &shared_info)) in chain.frames.iter().zip(&shared_infos).enumerate() {
            let earlier_count = naming.frames.len();
            let is_leaf = index == 0 && chain.exit_sp.is_none();
            naming.add(&chain, frame, shared_info, is_leaf).ok_or(MissingCause::INCONSISTENT)?;
            if naming.frames.len() > MAX_FRAMES {
                break;
            }
            if naming.frames.len() > earlier_count {
                let address = frame.frame_pointer - chain::CLOSURE_SLOT;
                words.extend(frame.closure.map(|value| StackWord { address, value }));
            }
        }
        let mut frames = naming.frames;
        let is_cut = chain.is_cut || frames.len() > MAX_FRAMES;
        frames.truncate(MAX_FRAMES);
        Ok(ManagedStack {
            language: Language::JavaScript,
            frames,
            is_cut,
            witness: Witness::Words { words, frame_sp: chain.exit_sp },
            interpreter: self.machine_code.clone(),
        })
    }

    fn fresh_copy(&self) -> Box<dyn FrameReader> {
        Self::boxed(self.layout.clone(), self.machine_code.clone())
    }

    fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.functions.heap_bytes() + self.codes.heap_bytes()
    }
}

impl Naming<'_> {
    /// Adds the functions that run in one frame. Returns `None` if its parts contradict each other.
    fn add(
        &mut self,
        chain: &Chain,
        frame: &RawFrame,
        shared_info: Option<u64>,
        is_leaf: bool,
    ) -> Option<()> {
        let function = match shared_info {
            Some(address) => self.functions.get(&mut self.heap, address)?,
            None => None,
        };
        let found = match (&function, is_leaf) {
            (None, false) => return Some(()),
            _ => self.find_code(frame.pc),
        };
        let is_own_code = match found {
            Found::Optimized(code) => {
                let host = self.codes.host(code)?;
                let is_own = function.as_ref().is_some_and(|function| function.id == host);
                if !is_own && !is_leaf {
                    return None;
                }
                // In its first and last instructions, the frame pointer is still the caller's.
                let anchor = if is_own { frame.frame_pointer } else { self.thread.stack_pointer };
                self.add_optimized(code, frame.pc, anchor)?;
                if is_own {
                    return Some(());
                }
                false
            }
            Found::Baseline { bytecode } if frame.bytecode != Some(bytecode) => return None,
            Found::Baseline { .. } => true,
            Found::Other => false,
        };
        let Some(function) = function else { return Some(()) };
        if is_leaf && !is_own_code {
            // What runs has no frame, so it may have its return address on top of the stack.
            for pc in chain.top_words.into_iter().map(|address| address.wrapping_sub(1)) {
                if let Found::Optimized(code) = self.codes.find_known(&mut self.heap, pc)
                    && self.codes.host(code) == Some(function.id)
                {
                    return self.add_optimized(code, pc, frame.frame_pointer);
                }
            }
        }
        let is_function_frame = is_own_code
            || is_leaf
            || frame.bytecode.map_or(Some(false), |object| self.heap.is_bytecode(object))?;
        if is_function_frame {
            self.push(function, frame.frame_pointer);
        } else if !self.machine_code.contains(&frame.pc) {
            return None;
        }
        Some(())
    }

    fn find_code(&mut self, pc: u64) -> Found {
        if self.machine_code.contains(&pc) {
            return Found::Other;
        }
        self.codes.find(&mut self.heap, self.functions, pc, self.thread.time)
    }

    fn add_optimized(&mut self, code: u64, pc: u64, anchor: u64) -> Option<()> {
        for function in self.codes.functions_at(&mut self.heap, self.functions, code, pc)? {
            self.push(function, anchor);
        }
        Some(())
    }

    fn push(&mut self, function: Function, anchor: u64) {
        self.frames.push(AnchoredFrame { frame: function.frame, anchor });
    }
}
