//! These tests sample their own thread as the kernel would, and compare with libgcc's unwinder.

use super::arch::FRAME_POINTER;
use super::capture::{Capture, capture, capture_at_depth, sampled_regs};
use super::*;
use crate::attributed::{AttributedRun, AttributedSample, Attribution, SampleRun};
use crate::binaries::{Image, ImageRef, PinnedBinary, Vdso};
use crate::host::PidDir;
use crate::model::{AddressSpaceId, CgroupKey, EventId, MonotonicNs, Pid, TaskId};
use crate::records::{
    FileId, RawMapping, RawSample, SampleBatch, bytes_of, callchain_marker, misc,
};
use crate::track::{AddressSpace, Maps, TaskState};
use std::cell::RefCell;
use std::ffi::OsStr;

use std::os::unix::ffi::OsStrExt;

use std::path::Path;
use std::sync::Arc;

fn capture_in_signal_handler() -> Capture {
    thread_local!(static CAPTURED: RefCell<Option<Capture>> = const { RefCell::new(None) });
    extern "C" fn handler(_signal: i32) {
        CAPTURED.set(Some(capture()));
    }
    // SAFETY: `raise` runs the handler at once on this thread, which holds no lock then.
    unsafe {
        libc::signal(libc::SIGUSR2, handler as extern "C" fn(i32) as libc::sighandler_t);
        libc::raise(libc::SIGUSR2);
    }
    CAPTURED.take().unwrap()
}

fn own_maps() -> Maps<ImageRef> {
    let mut maps = Maps::default();
    let add = |raw: RawMapping<'_>| {
        let mapping = Image::user_mapping(Pid(1), raw);
        if raw.path.starts_with(b"/") {
            mapping.image.set_pin_result(Ok(PinnedBinary::pin_for_test(Path::new(
                OsStr::from_bytes(raw.path),
            ))));
        }
        maps.insert(mapping);
    };
    PidDir::open(Path::new("/proc/self")).unwrap().for_each_mapping(add).unwrap();
    maps
}

/// One mapping of JIT code, from 0x1000 to 0x2000.
fn jit_maps() -> Maps<ImageRef> {
    let raw = RawMapping {
        start: 0x1000,
        end: 0x2000,
        offset: 0,
        file: FileId::default(),
        path: b"//anon",
    };
    let mut maps = Maps::default();
    maps.insert(Image::user_mapping(Pid(1), raw));
    maps
}

fn run_of(
    maps: Maps<ImageRef>,
    user_regs: &[u8],
    user_stack: &[u8],
    callchain: &[u64],
) -> AttributedRun {
    let is_in_kernel = callchain.first() == Some(&callchain_marker::KERNEL);
    let ip = callchain.get(1).copied().unwrap_or(0);
    let callchain = &bytes_of(callchain.iter().copied());
    let mut batch = SampleBatch::default();
    batch.push(
        EventId(0),
        if is_in_kernel { misc::KERNEL } else { misc::USER },
        &RawSample { ip, user_regs, user_stack, callchain, ..RawSample::default() },
    );
    let attribution = Attribution {
        task: TaskState::untracked(TaskId::NONE),
        is_kernel_thread: false,
        cgroup: CgroupKey::ROOT,
        address_space: Some(AddressSpace { maps, ..AddressSpace::new(AddressSpaceId(1)) }),
        kernel_maps: Maps::default(),
    };
    AttributedRun::new(attribution, SampleRun::new(None, batch.into(), 0..1))
}

/// Unwinds the one sample of `run`, and loads each table that it needs.
fn unwind(run: &AttributedRun) -> Stack {
    with_tables(run, Unwinder::unwind)
}

/// Applies `step` to the one sample of `run`, again and again until it has all its tables.
fn with_tables(
    run: &AttributedRun,
    step: impl Fn(&mut Unwinder, &AttributedSample<'_>, &mut Stack) -> Result<(), Blocked>,
) -> Stack {
    let tables = Arc::new(UnwindTables::default());
    let mut unwinder = Unwinder::new(tables.clone(), Vdso::get());
    let mut stack = Stack::default();
    loop {
        match step(&mut unwinder, &run.samples().next().unwrap(), &mut stack) {
            Ok(()) => return stack,
            Err(Blocked::Needs(Prerequisite::UnwindTable { binary, kind, since })) => {
                tables.load(&binary, kind, since)
            }
            Err(other) => panic!("every file is pinned and every table loaded, but {other:?}"),
        }
    }
}

fn unwind_capture(capture: &Capture) -> Stack {
    unwind(&run_of(own_maps(), &capture.regs, &capture.stack, &[]))
}

/// Returns how far each of the callers in `stack` is below libgcc's address for that frame.
fn distances_from_libgcc(stack: &Stack, capture: &Capture) -> Vec<u64> {
    let callers = stack.user.iter().zip(&capture.libgcc_frames).skip(1);
    callers.map(|(ours, libgccs)| libgccs.wrapping_sub(*ours)).collect()
}

#[test]
fn a_copy_of_this_threads_stack_has_libgccs_frames() {
    let capture = capture_at_depth(20);
    let stack = unwind_capture(&capture);
    assert!(capture.libgcc_frames.len() > 22);
    assert_eq!(distances_from_libgcc(&stack, &capture), vec![1; capture.libgcc_frames.len() - 1]);
    assert_eq!(stack.user.len(), capture.libgcc_frames.len());
    assert_eq!(stack.end, StackEnd::Complete);
}

#[test]
fn a_signal_frame_is_passed_and_only_it_and_the_interrupted_address_are_exact() {
    let capture = capture_in_signal_handler();
    let stack = unwind_capture(&capture);
    let mut distances = distances_from_libgcc(&stack, &capture);
    distances.retain(|&distance| distance != 1);
    assert_eq!(distances, [0, 0]);
    assert_eq!(stack.user.len(), capture.libgcc_frames.len());
    assert_eq!(stack.end, StackEnd::Complete);
}

#[test]
fn a_short_copy_gives_the_inner_frames_and_says_that_it_is_truncated() {
    let mut capture = capture_at_depth(40);
    let all_frames = unwind_capture(&capture).user;
    let mut lengths = Vec::new();
    for size in [2048, 1536, 1] {
        capture.stack.truncate(size);
        let stack = unwind_capture(&capture);
        assert!(matches!(
            stack.end,
            StackEnd::Truncated(Truncation::COPY_TOO_SMALL | Truncation::UNTOUCHED_PAGE)
        ));
        assert!(all_frames.starts_with(&stack.user));
        lengths.push(stack.user.len());
    }
    assert!(
        all_frames.len() > lengths[0] && lengths[0] > lengths[1] && lengths[2] == 1,
        "{lengths:?}"
    );
}

#[test]
fn an_attributed_sample_can_be_unwound_on_another_thread() {
    let capture = capture_at_depth(3);
    let run = run_of(own_maps(), &capture.regs, &capture.stack, &[]);
    assert_eq!(std::thread::spawn(move || unwind(&run)).join().unwrap(), unwind_capture(&capture));
}

#[test]
fn a_missing_table_is_asked_for_once_and_again_after_a_long_time() {
    let binary = PinnedBinary::pin_for_test(&std::env::current_exe().unwrap());
    let tables = UnwindTables::default();
    let state_at = |seconds: u64| match tables.rule_at(
        &binary,
        0,
        MonotonicNs(seconds * 1_000_000_000),
        &mut gimli::UnwindContext::new(),
    ) {
        Ok(_) => "loaded",
        Err(Blocked::Needs(_)) => "asked",
        Err(Blocked::TableLoading) => "loading",
    };
    assert_eq!([1, 2, 90, 91].map(state_at), ["asked", "loading", "loading", "asked"]);
    tables.load(&binary, TableKind::Stored, MonotonicNs::MAX);
    assert_eq!(state_at(92), "loaded");
}

#[test]
fn jit_code_is_unwound_by_its_frame_pointers() {
    let regs = sampled_regs(0x1010, 0x7000, 0x7008);
    let frames = bytes_of([99, 0x7018, 0x1100, 0x7028, 0x1200, 0x7038, 0]);
    let callchain = [callchain_marker::KERNEL, 0xf000, callchain_marker::USER, 0x1010];
    let expected = Stack {
        kernel: vec![0xf000],
        user: vec![0x1010, 0x10ff, 0x11ff],
        end: StackEnd::Complete,
        ..Stack::default()
    };
    assert_eq!(unwind(&run_of(jit_maps(), &regs, &frames, &callchain)), expected);
}

#[test]
fn beyond_the_copy_the_kernels_callchain_is_taken_from_the_same_frame_on() {
    let regs = sampled_regs(0x1010, 0x7000, 0x7000);
    let frames = bytes_of([0x9000, 0x1100]);
    let callchain = [callchain_marker::USER, 0x1010, 0x1100, 0x1200, 0x1300, 0xdead_0000];
    let stack = unwind(&run_of(jit_maps(), &regs, &frames, &callchain));
    assert_eq!(stack.user, [0x1010, 0x10ff, 0x11ff, 0x12ff]);
    assert_eq!(stack.end, StackEnd::Truncated(Truncation::COPY_TOO_SMALL));
}

#[test]
fn a_loop_of_frame_pointers_ends() {
    let regs = sampled_regs(0x1010, 0x7000, 0x7000);
    let stack = unwind(&run_of(jit_maps(), &regs, &bytes_of([0x7000, 0x1100]), &[]));
    assert_eq!(
        stack,
        Stack {
            kernel: Vec::new(),
            user: vec![0x1010, 0x10ff],
            end: StackEnd::Truncated(Truncation::JIT_CODE),
            ..Stack::default()
        }
    );
}

#[test]
fn the_precise_address_replaces_that_of_the_interrupt() {
    let regs = sampled_regs(0x1010, 0x7000, 0x7000);
    let callchain = [callchain_marker::USER, 0x1800];
    let stack = unwind(&run_of(jit_maps(), &regs, &bytes_of([0x7010, 0x1100, 0, 0]), &callchain));
    assert_eq!(stack.user, [0x1800, 0x10ff]);
}

// Two instructions of a function, before and after it has saved its return address. Any register
// can stand for the link register here, and this one is sampled on both architectures.
std::arch::global_asm!(
    ".text",
    ".globl before_saving_link, after_saving_link",
    "before_saving_link:",
    ".cfi_startproc",
    ".cfi_return_column {link}",
    "nop",
    ".cfi_offset {link}, -16",
    "after_saving_link:",
    "nop",
    ".cfi_endproc",
    link = const FRAME_POINTER,
);

#[test]
fn the_link_register_gives_the_caller_only_until_it_is_saved() {
    unsafe extern "C" {
        safe fn before_saving_link();
        safe fn after_saving_link();
    }
    let callers_at = |code: extern "C" fn()| {
        let pc = code as usize as u64;
        let callchain = [callchain_marker::USER, pc, 0x2200];
        let run = run_of(own_maps(), &sampled_regs(pc, 0x7000, 0x1100), &[], &callchain);
        let stack = with_tables(&run, |unwinder, sample, stack| {
            stack.copy_callchain(sample.callchain);
            let maps = &sample.attribution.address_space.as_ref().unwrap().maps;
            unwinder.finder.add_leaf_caller(maps, sample, stack)
        });
        stack.user[1..].to_vec()
    };
    assert_eq!(callers_at(before_saving_link), [0x10ff, 0x21ff]);
    assert_eq!(callers_at(after_saving_link), [0x21ff]);
}

#[test]
fn a_stack_that_was_found_ahead_counts_only_with_the_same_mappings() {
    let capture = capture_at_depth(3);
    let run = run_of(own_maps(), &capture.regs, &capture.stack, &[]);
    let tables = Arc::new(UnwindTables::default());
    let mut unwinder = Unwinder::new(tables.clone(), Vdso::get()).with_threads(2);
    let runs = [run.clone()];
    while let Some(needs) = unwinder.unwind_ahead(&runs).pop() {
        let Prerequisite::UnwindTable { binary, kind, since } = needs else { panic!("{needs:?}") };
        tables.load(&binary, kind, since);
    }
    assert_eq!(unwinder.ahead.take(&run.samples().next().unwrap()), Some(unwind(&run)));

    assert!(unwinder.unwind_ahead(&runs).is_empty());
    let remapped = run_of(jit_maps(), &capture.regs, &capture.stack, &[]);
    assert_eq!(unwinder.ahead.take(&remapped.samples().next().unwrap()), None);
}
