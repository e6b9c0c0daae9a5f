//! Tests of the reader on made-up memory.

use super::code::{Stretch, parse_stretches};
use super::layout::{DeoptimizationLayout, Types, VERSIONS};
use super::*;
use crate::managed::memory::FakeMemory;
use crate::model::MonotonicNs;
use proptest::prelude::*;

const START: u64 = FakeMemory::START;
const STACK: u64 = START + 0x4000;
const CLOSURE: u64 = START + 0x1001;
const BYTECODE: u64 = START + 0x1101;
const BUILTIN: u64 = 0x1000;

fn reader() -> Box<dyn FrameReader> {
    let layout = Layout {
        version: &VERSIONS[1],
        types: Types { shared_info: 274, scope_info: 272, script: 167, code: 206, bytecode: 205 },
        closure_shared_info: 32,
        shared_name: 16,
        shared_script: 32,
        scope_first_variable: 3,
        baseline_kind: 10,
        deoptimization: DeoptimizationLayout {
            literals: 2,
            inlining_positions: 7,
            shared_info: 6,
            is_shared_info_wrapped: false,
        },
        exit_frames: vec![3],
    };
    NodeReader::boxed(Arc::new(layout), BUILTIN..BUILTIN + 0x1000)
}

/// Returns a process in which `depth` interpreted frames of `feed`, on line 3 of a.js, are running.
fn process(depth: u64) -> FakeMemory {
    let mut memory = FakeMemory::new(0x4000 + 48 * depth as usize + 0x1000);
    let mut next_map = START + 0x100;
    let mut object = |memory: &mut FakeMemory, tagged: u64, kind: u16, fields: &[(usize, u64)]| {
        next_map += 16;
        memory.write(next_map, 12, &kind.to_le_bytes());
        memory.write_word(tagged - 1, 0, next_map + 1);
        for &(offset, value) in fields {
            memory.write_word(tagged - 1, offset, value);
        }
    };
    let [shared, scope, script, name, file, source] = [2, 3, 4, 5, 6, 7].map(|n| CLOSURE + n * 256);
    object(&mut memory, CLOSURE, 2066, &[(32, shared)]);
    object(&mut memory, BYTECODE, 205, &[]);
    object(&mut memory, shared, 274, &[(16, scope), (32, script)]);
    object(&mut memory, scope, 272, &[(8, 1 << 44), (32, name), (48, 16 << 32)]);
    object(&mut memory, script, 167, &[(8, source), (16, file)]);
    for (string, text) in [(name, "feed"), (file, "/a.js"), (source, "\n\nfunction feed() {}\n")] {
        object(&mut memory, string, 8, &[(8, (text.len() as u64) << 32)]);
        memory.write(string - 1, 16, text.as_bytes());
    }
    for frame in (0..depth).map(|index| STACK + 48 * index) {
        let words = [BYTECODE, 1, CLOSURE, CLOSURE, frame + 48 + 32, BUILTIN + 5];
        memory.write(frame, 0, &words.map(u64::to_le_bytes).concat());
    }
    memory
}

fn read(memory: &FakeMemory) -> Result<ManagedStack, MissingCause> {
    let frame_pointer = Some(STACK + 32);
    let thread =
        SampledThread { time: MonotonicNs::ZERO, pc: BUILTIN, stack_pointer: STACK, frame_pointer };
    reader().read(memory, thread, &mut || ())
}

#[test]
fn an_interpreted_frame_has_its_name_file_and_first_line() {
    let stack = read(&process(5)).unwrap();
    assert_eq!(stack.frames.len(), 5);
    let AnchoredFrame { frame, anchor } = &stack.frames[1];
    assert_eq!((&*frame.function.name, frame.line, *anchor), (&b"feed"[..], 3, STACK + 80));
    assert_eq!(frame.function.file.as_deref(), Some(&b"/a.js"[..]));
}

#[test]
fn a_huge_chain_is_cut_and_a_cyclic_one_ends() {
    let huge = read(&process(100_000)).unwrap();
    assert_eq!((huge.frames.len(), huge.is_cut), (MAX_FRAMES, true));
    let mut cyclic = process(10);
    cyclic.write_word(STACK + 4 * 48, 32, STACK + 32);
    assert_eq!(read(&cyclic).unwrap().frames.len(), 5);
}

#[test]
fn a_table_of_positions_says_where_the_inlined_call_changes() {
    // Offset 2 outside any call, offset 7 in the first call, and offset 10 outside again.
    let table = [4, 8, 11, 0x80, 0x80, 0x80, 0x80, 0x10, 6, 0xff, 0xff, 0xff, 0xff, 0x0f];
    let expected =
        [Stretch { offset: 7, inlining: Some(0) }, Stretch { offset: 10, inlining: None }];
    assert_eq!(parse_stretches(&table), expected);
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn no_damage_makes_more_frames_than_there_are(
        damage in prop::collection::vec((0..0x800_usize, any::<u64>(), 0..3_u8), 1..200),
    ) {
        let mut memory = process(8);
        for (index, value, kind) in damage {
            let value = [value, (START + value % 0x2000) & !7 | 1, value << 32][usize::from(kind)];
            memory.write_word(START + 0x1000, index % 0x100 * 8, value);
        }
        prop_assert!(read(&memory).map_or(0, |stack| stack.frames.len()) <= 8);
    }
}
