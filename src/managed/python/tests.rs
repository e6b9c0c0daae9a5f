//! The reader on the memory of a made-up interpreter.

use super::layout::{Bytecode, Chain};
use super::*;
use crate::managed::MAX_FRAMES;
use crate::managed::memory::FakeMemory;
use crate::model::MonotonicNs;
use proptest::prelude::*;

const RUNTIME_AT: u64 = FakeMemory::START;
const INTERPRETER_AT: u64 = RUNTIME_AT + 0x1000;
const THREAD_AT: u64 = RUNTIME_AT + 0x2000;
const CFRAME_AT: u64 = RUNTIME_AT + 0x3000;
const ENTRY_AT: u64 = CFRAME_AT + 0x100;
const CODES_AT: u64 = RUNTIME_AT + 0x4000;
const FRAMES_AT: u64 = RUNTIME_AT + 0x8000;
const FRAME_BYTES: u64 = 128;

/// A process of Python 3.12 with one thread.
struct FakePython {
    memory: FakeMemory,
    interpreter: Interpreter,
    reader: Box<dyn FrameReader>,
    time: MonotonicNs,
}

impl FakePython {
    /// Creates one in which `outer` has called `inner`, which has called itself up to `depth`.
    fn new(depth: u64) -> Self {
        let layout = LAYOUTS.iter().find(|layout| layout.minor == 12).unwrap();
        let ThreadsSource::Fixed(threads) = layout.threads else { panic!() };
        let Chain::EntryFrames { owner, cframe_frame: Some(current), .. } = layout.chain else {
            panic!()
        };
        let (runtime, machine_code) = (RUNTIME_AT, 1..2);
        let interpreter =
            Interpreter { layout, threads, runtime, code_type: 71, string_type: 72, machine_code };
        let mut python = Self {
            memory: FakeMemory::new(1 << 20),
            reader: PythonReader::boxed(interpreter.clone()),
            interpreter,
            time: MonotonicNs::ZERO,
        };
        let codes = [python.define(0, "Cart.inner", 1), python.define(1, "outer", 2)];
        let memory = &mut python.memory;
        memory.write_word(RUNTIME_AT, threads.first_interpreter, INTERPRETER_AT);
        memory.write_word(INTERPRETER_AT, threads.first_thread, THREAD_AT);
        memory.write_word(THREAD_AT, threads.current, CFRAME_AT);
        memory.write_word(CFRAME_AT, current, FRAMES_AT);
        memory.write(ENTRY_AT, owner, &[3]);
        for level in 0..depth {
            let frame = FRAMES_AT + level * FRAME_BYTES;
            let is_outermost = level == depth - 1;
            let code = codes[usize::from(is_outermost)];
            memory.write_word(frame, layout.frame.code, code);
            memory.write_word(frame, layout.frame.instruction, code + layout.code.size as u64 + 2);
            let previous = if is_outermost { ENTRY_AT } else { frame + FRAME_BYTES };
            memory.write_word(frame, layout.frame.previous, previous);
        }
        python
    }

    /// Writes a code object whose second instruction is in line 12, and returns its address.
    fn define(&mut self, slot: u64, name: &str, version: u32) -> u64 {
        let (layout, objects) = (&self.interpreter.layout.code, &self.interpreter.layout.objects);
        let code = CODES_AT + slot * 0x1000;
        let memory = &mut self.memory;
        memory.write_word(code, objects.kind, self.interpreter.code_type);
        memory.write_word(code, objects.length, 8);
        memory.write(code, layout.first_line, &10_i32.to_le_bytes());
        memory.write(code, layout.version.unwrap(), &version.to_le_bytes());
        assert!(matches!(layout.bytecode, Bytecode::Inline { .. }));
        for (field, string, text) in
            [(layout.name, code + 0x200, name), (layout.file, code + 0x400, "a.py")]
        {
            memory.write_word(code, field, string);
            memory.write_word(string, objects.kind, self.interpreter.string_type);
            memory.write_word(string, objects.length, text.len() as u64);
            memory.write(string, objects.string_state, &[0b110_0100]);
            memory.write(string, objects.ascii_data, text.as_bytes());
        }
        let table = code + 0x600;
        memory.write_word(code, layout.line_table, table);
        memory.write_word(table, objects.length, 5);
        memory.write(table, objects.bytes_data, &[0x80, 0, 0x80 | 12 << 3, 0, 0]);
        code
    }

    fn read_at(&mut self, stack_pointer: u64) -> Result<ManagedStack, MissingCause> {
        self.time = self.time + std::time::Duration::from_secs(60);
        let thread = SampledThread { time: self.time, pc: 0, stack_pointer, frame_pointer: None };
        self.reader.read(&self.memory, thread, &mut || {})
    }

    fn places(&mut self) -> Result<Vec<String>, MissingCause> {
        let place = |AnchoredFrame { frame, .. }: &AnchoredFrame| {
            format!("{}:{}", String::from_utf8_lossy(&frame.function.name), frame.line)
        };
        Ok(self.read_at(CFRAME_AT - 64)?.frames.iter().map(place).collect())
    }
}

#[test]
fn frames_have_their_names_lines_and_anchor() {
    let mut python = FakePython::new(2);
    assert_eq!(python.places().unwrap(), ["Cart.inner:12", "outer:12"]);
    let stack = python.read_at(CFRAME_AT).unwrap();
    assert!(stack.frames.iter().all(|frame| frame.anchor == ENTRY_AT));
    let bytecode = CODES_AT + python.interpreter.layout.code.size as u64;
    assert_eq!(stack.witness, Witness::PointsInto(bytecode..bytecode + 17));
}

#[test]
fn a_thread_with_another_stack_has_no_frames() {
    assert_eq!(FakePython::new(2).read_at(CFRAME_AT - (1 << 20)).unwrap().frames, []);
}

#[test]
fn a_code_object_at_a_reused_address_has_its_own_name() {
    for (first_version, second_version) in [(1, 3), (0, 0)] {
        let mut python = FakePython::new(2);
        python.define(0, "first", first_version);
        assert_eq!(python.places().unwrap()[0], "first:12");
        python.define(0, "other", second_version);
        assert_eq!(python.places().unwrap()[0], "other:12");
    }
}

#[test]
fn a_deep_chain_is_cut_and_a_huge_or_cyclic_one_is_refused() {
    let stack = FakePython::new(1000).read_at(CFRAME_AT).unwrap();
    assert_eq!((stack.frames.len(), stack.is_cut), (MAX_FRAMES, true));

    for (depth, last_leads_to) in [(7000, ENTRY_AT), (3, FRAMES_AT)] {
        let mut python = FakePython::new(2);
        python.places().unwrap();
        python.memory = FakePython::new(depth).memory;
        let last = FRAMES_AT + (depth - 1) * FRAME_BYTES;
        python.memory.write_word(last, python.interpreter.layout.frame.previous, last_leads_to);
        assert!(python.places().unwrap_or_default().is_empty());
    }
}

#[test]
fn a_cyclic_list_of_threads_ends() {
    let mut python = FakePython::new(2);
    let threads = python.interpreter.threads;
    python.memory.write_word(THREAD_AT, threads.next_thread, THREAD_AT);
    python.memory.write_word(INTERPRETER_AT, threads.next_interpreter, INTERPRETER_AT);
    assert_eq!(python.places().unwrap().len(), 2);
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn damaged_objects_give_bounded_frames_or_none(
        changes in prop::collection::vec(
            (0..9_u64, 0..220_usize, prop_oneof![any::<u64>(), RUNTIME_AT..FRAMES_AT + 512, Just(u64::MAX)]),
            1..60,
        )
    ) {
        let mut python = FakePython::new(3);
        for (page, word, value) in changes {
            python.memory.write_word(RUNTIME_AT + page * 0x1000, word * 8, value);
        }
        let places = python.places().unwrap_or_default();
        prop_assert!(places.len() <= MAX_FRAMES && places.iter().all(|place| place.len() < 4096));
    }
}
