//! The truth is the compiler's own `.eh_frame`, which the analysis does not get to see.

use super::*;
use crate::testing::elf::compile_library;
use crate::unwind::arch::{FRAME_POINTER, STACK_POINTER};
use crate::unwind::cfi::{FrameRule, RegisterRule};
use crate::unwind::rule::{CallersFramePointer, UnwindRule};

#[derive(Debug, Default)]
struct Agreement {
    right: usize,
    wrong: Vec<u64>,
    unknown: usize,
}

/// Returns whether an inferred frame leads to the caller that `truth` leads to.
fn agrees(frame: InferredFrame, truth: &FrameRule) -> bool {
    let saved =
        truth.saved.iter().find(|saved| saved.register == FRAME_POINTER).map(|saved| &saved.rule);
    let RegisterRule::Register { register, addend } = truth.cfa else { return true };
    match frame {
        // Where the compiler counts from the frame pointer, it says nothing about the depth.
        InferredFrame::Sized { .. } if register != STACK_POINTER => true,
        InferredFrame::Sized { bytes, frame_pointer } => {
            let is_slot_right = match (frame_pointer, saved) {
                (CallersFramePointer::Saved(slot), Some(rule)) => {
                    *rule == RegisterRule::Offset(-8 - i64::from(slot))
                }
                (CallersFramePointer::InRegister, Some(RegisterRule::Offset(offset))) => {
                    addend + offset < 0
                }
                _ => true,
            };
            i64::from(bytes) + 8 == addend && is_slot_right
        }
        InferredFrame::FramePointer => saved == Some(&RegisterRule::Offset(-16)),
        InferredFrame::Outermost => truth.is_outermost(),
        InferredFrame::SignalReturn => truth.is_signal_frame,
    }
}

fn compare_with_eh_frame(file: &Vec<u8>) -> Agreement {
    let elf = Elf::parse(file).unwrap();
    let ranges = code_ranges(&elf);
    let mut code = Code::new(ranges[0].start);
    for range in &ranges {
        code.add(range.start, &read_code(&elf, file, range, u64::MAX).unwrap());
    }
    let rules = InferredRules::of(&code, elf.entry);
    let table = UnwindTable::load(&elf, file);
    let mut context = gimli::UnwindContext::new();
    let mut agreement = Agreement::default();
    // Padding is inside some functions' entries, and never runs.
    let is_padding = |address: u64| {
        let bytes = read_code(&elf, file, &(address..address + 2), 2).unwrap_or_default();
        matches!(bytes[..], [0x90 | 0xcc, _] | [0x0f, 0x1f] | [0x66, 0x0f | 0x2e | 0x66 | 0x90])
    };
    for instruction in &code.instructions {
        let address = code.base + u64::from(instruction.start);
        let Some(UnwindRule::Cfi(truth)) = table.rule_at(address, &mut context) else { continue };
        match rules.rule_at(address) {
            _ if is_padding(address) => {}
            Some(rule) if agrees(rule.frame, &truth) => agreement.right += 1,
            Some(_) => agreement.wrong.push(address),
            None => agreement.unknown += 1,
        }
    }
    agreement
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the analysis is for x86-64")]
fn each_shape_of_function_has_the_compilers_frames() {
    const SOURCE: &str = r#"
        #include <stdlib.h>
        int use(void *, int);
        int leaf(int x) { return x * 3; }
        int saves(int a, int b, int c) { return use(0, a) + use(0, b) + use(0, c) + a * b * c; }
        int locals(int x) { char bytes[5000]; if (x < 0) abort(); return use(bytes, x) + 1; }
        static void forever(int x) { for (;;) x = use(0, x); }
        void *address_taken(void) { return forever; }
        int dynamic(int x) { char bytes[x]; return use(bytes, x) + use(bytes, 1); }
        int tail(int x) { return x ? use(0, x) : use(&x, 0) + 1; }
        int cases(int x, int y) {
            switch (use(0, x)) {
                case 0: return use(0, y) + y;
                case 1: return use(&y, 1) - x;
                case 2: exit(x);
                case 3: return y * x;
                case 4: return use(&x, 4) * 7;
                case 5: return 11;
            }
            return 0;
        }"#;
    for flags in [&["-O0"][..], &["-O2"], &["-Os"], &["-O2", "-fno-omit-frame-pointer"]] {
        let library = compile_library(SOURCE, flags);
        let agreement = compare_with_eh_frame(&std::fs::read(library.path()).unwrap());
        assert!(agreement.wrong.is_empty(), "{flags:?}: {agreement:x?}");
        assert!(
            agreement.right > 60 && agreement.unknown * 10 < agreement.right,
            "{flags:?}: {agreement:?}"
        );
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the analysis is for x86-64")]
fn the_c_library_has_the_compilers_frames() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let path = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let Agreement { right, wrong, unknown } = compare_with_eh_frame(&std::fs::read(path).unwrap());
    // The code that exceptions lead to and that of `swapcontext` cannot be told from the code
    // alone.
    assert!(wrong.len() * 200 < right && unknown * 50 < right, "{right} {unknown} {wrong:x?}");
}

fn frames_of(bytes: &[u8], distances: &[u64]) -> Vec<Option<InferredFrame>> {
    let mut code = Code::new(0x1000);
    code.add(0x1000, bytes);
    let rules = InferredRules::of(&code, 0);
    distances.iter().map(|distance| Some(rules.rule_at(0x1000 + distance)?.frame)).collect()
}

#[test]
fn paths_that_disagree_leave_no_rule() {
    // `je +1; push %rax; ret`.
    assert_eq!(frames_of(b"\x74\x01\x50\xc3", &[0, 2, 3]), [None; 3]);
}

#[test]
fn musls_clone_and_signal_return_are_recognized() {
    // `syscall; test %eax, %eax; jne 1f; xor %ebp, %ebp; pop %rdi; call *%r9; hlt; 1: ret`.
    let clone = b"\x0f\x05\x85\xc0\x75\x07\x31\xed\x5f\x41\xff\xd1\xf4\xc3";
    let in_parent =
        InferredFrame::Sized { bytes: 0, frame_pointer: CallersFramePointer::InRegister };
    assert_eq!(frames_of(clone, &[2, 11]), [Some(in_parent), Some(InferredFrame::Outermost)]);
    let restorer = b"\xc3\x90\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
    assert_eq!(frames_of(restorer, &[1, 2, 9]), [Some(InferredFrame::SignalReturn); 3]);
}
