//! Samples as PMUs, hypervisors and newer kernels give them, in a perf.data with known contents.

use crate::common::*;
use crate::fixtures::elf::{self, FUNCTION_BYTES, TEXT_OFFSET};
use crate::fixtures::perf_data::*;
use crate::fixtures::{MILLISECOND, SECOND};

const INPUT: &str = "-i perf.data --debug-dir debug";
const APP: Thread = process(40);
const BUILD_ID: [u8; 20] = [0xab; 20];
const CODE: u64 = 0x7000_0000;
/// An address in each function of the program, and of the kernel.
const MAIN: u64 = CODE + 8;
const EXACT: u64 = MAIN + FUNCTION_BYTES;
const SKID: u64 = EXACT + FUNCTION_BYTES;
const SYSCALL: u64 = 0xffff_ffff_c000_0008;
const READ: u64 = SYSCALL + 0x100;

/// Returns a perf.data of `event` in which all those functions are known.
fn with_code(event: Event) -> PerfData {
    let mut perf = PerfData::new(vec![event]);
    let path = "/nonexistent/app";
    perf.build_ids.insert(path.into(), BUILD_ID.into());
    perf.rename(0, APP, "app");
    let size = 3 * FUNCTION_BYTES;
    let code = Mapping { start: CODE, size, offset: TEXT_OFFSET, path, inode: 9, build_id: None };
    perf.mmap(START, APP.pid, code);
    perf.ksymbol(START, SYSCALL - 8, 0x100, "syscall");
    perf.ksymbol(START, READ - 8, 0x100, "read");
    perf
}

fn sample(millis: u64) -> Sample {
    Sample::new(START + millis * MILLISECOND, APP)
}

fn dir_with(perf: &PerfData) -> TestDir {
    let dir = TestDir::new();
    dir.write("perf.data", perf.file());
    dir.write("debug/app", elf::executable(&BUILD_ID, &["main", "exact", "skid"]));
    dir
}

/// Returns each sample's functions, innermost first.
fn stacks(dir: &TestDir) -> Vec<String> {
    let functions = |sample: &serde_json::Value| {
        let frames = array(&sample["stack"]).iter().map(|frame| row_label(frame, "sym"));
        frames.collect::<Vec<_>>().join(" ")
    };
    dir.dump_samples(INPUT).iter().map(functions).collect()
}

fn incomplete_stacks(dir: &TestDir) -> u64 {
    number(&dir.report(INPUT)["events"][0]["incomplete_stacks"])
}

#[test]
fn the_precise_address_is_the_leaf_wherever_the_interrupt_arrived() {
    let in_user = [CONTEXT_USER, SKID, MAIN];
    let in_kernel = [CONTEXT_KERNEL, SYSCALL, CONTEXT_USER, SKID, MAIN];
    let mut perf = with_code(Event::cpu_clock());
    perf.sample_at(misc::USER | misc::EXACT_IP, EXACT, &in_user, sample(1));
    perf.sample_at(misc::USER, EXACT, &in_user, sample(2));
    perf.sample_at(misc::USER | misc::EXACT_IP, EXACT, &in_kernel, sample(3));
    perf.sample_at(misc::KERNEL | misc::EXACT_IP, READ, &in_kernel, sample(4));
    perf.sample_at(misc::KERNEL | misc::EXACT_IP, READ, &in_user, sample(5));
    let dir = dir_with(&perf);
    assert_eq!(
        stacks(&dir),
        ["exact main", "exact main", "exact main", "read skid main", "read skid main"]
    );
    assert_eq!(dir.rows("sym", INPUT), counts([("exact", 3), ("read", 2)]));
}

#[test]
fn a_guests_time_is_named_so_whatever_the_host_has_at_its_address() {
    let mut perf = with_code(Event::cpu_clock());
    perf.sample_at(misc::GUEST_KERNEL, READ, &[CONTEXT_KERNEL, CONTEXT_USER], sample(1));
    perf.sample_at(misc::GUEST_USER, EXACT, &[], sample(2));
    perf.sample_at(misc::GUEST_USER, EXACT, &[CONTEXT_USER, SKID, MAIN], sample(3));
    let dir = dir_with(&perf);
    assert_eq!(dir.rows("comm,sym", INPUT), counts([("app|[guest]", 3)]));
    assert_eq!(stacks(&dir), ["[guest]"; 3]);
    assert_eq!(incomplete_stacks(&dir), 0);

    dir.run(&format!("nsrecord export --format perf {INPUT} -o again.data"));
    assert_eq!(dir.rows("sym", "-i again.data"), counts([("[guest]", 3)]));
}

#[test]
fn a_guests_mappings_do_not_cover_the_hosts() {
    let mut perf = with_code(Event::cpu_clock());
    let path = "[guest.kernel.kallsyms]";
    let kernel =
        Mapping { start: SYSCALL, size: 0x1000, offset: 0, path, inode: 0, build_id: None };
    perf.mmap(START + 1, u32::MAX, kernel);
    perf.records.last_mut().unwrap()[4..6].copy_from_slice(&misc::GUEST_KERNEL.to_le_bytes());
    perf.sample(Sample { kernel_stack: vec![READ], ..sample(1) });
    assert_eq!(dir_with(&perf).rows("sym", INPUT), counts([("read", 1)]));
}

#[test]
fn a_stack_is_cut_at_the_limit_in_its_events_attributes() {
    let incomplete = |max_stack: u16, depth: usize| {
        let mut perf = with_code(Event { max_stack, ..Event::cpu_clock() });
        perf.sample(Sample { kernel_stack: vec![READ; depth], user_stack: vec![], ..sample(1) });
        incomplete_stacks(&dir_with(&perf))
    };
    assert_eq!([incomplete(0, 126), incomplete(0, 127)], [0, 1]);
    assert_eq!([incomplete(8, 7), incomplete(8, 8)], [0, 1]);
    assert_eq!([incomplete(300, 127), incomplete(300, 300)], [0, 1]);
}

#[test]
fn a_deferred_callchain_joins_the_samples_of_its_thread_and_cookie() {
    let in_kernel = |cookie: u64| [CONTEXT_KERNEL, READ, SYSCALL, CONTEXT_USER_DEFERRED, cookie];
    let mut perf = with_code(Event::cpu_clock());
    perf.sample_at(misc::KERNEL, READ, &in_kernel(7), sample(1));
    perf.sample_at(misc::KERNEL, READ, &in_kernel(7), sample(2));
    perf.sample_at(misc::USER, SKID, &[CONTEXT_USER_DEFERRED, 8], sample(3));
    // No record follows these two, whose cookie looks like an address.
    perf.sample_at(misc::KERNEL, READ, &in_kernel(EXACT), sample(4));
    perf.sample_at(misc::USER, SKID, &[CONTEXT_USER_DEFERRED, EXACT], sample(5));
    perf.deferred_call_chain(START + SECOND, APP, 8, &[SKID, MAIN]);
    perf.deferred_call_chain(START + 400 * SECOND, APP, 7, &[EXACT, MAIN]);
    perf.deferred_call_chain(START + 401 * SECOND, process(41), 7, &[SKID, MAIN]);
    let dir = dir_with(&perf);
    let joined = "read syscall exact main";
    assert_eq!(stacks(&dir), [joined, joined, "skid main", "read syscall", "skid"]);
    assert_eq!(incomplete_stacks(&dir), 2);
}
