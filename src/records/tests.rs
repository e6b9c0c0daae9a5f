use super::*;
use crate::events::SIDEBAND_FORMAT;
use crate::model::{CgroupKey, CpuId, EventId, MonotonicNs, Pid, TaskId, Tid};
use crate::testing::{fuzz, seeded, synthetic};
use proptest::collection::vec;
use proptest::prelude::*;

fn decode(record: &[u8]) -> Sideband<'_> {
    SIDEBAND_FORMAT.decode_sideband(Header::parse(record).unwrap(), &record[8..]).unwrap()
}

#[test]
fn the_cgroup_follows_the_fields_of_variable_length() {
    use SampleFields as F;
    let fixed = F::IDENTIFIER | F::IP | F::TID | F::TIME | F::ADDR | F::CPU | F::PERIOD;
    let variable = F::READ | F::CALLCHAIN | F::RAW | F::BRANCH_STACK | F::REGS_USER | F::STACK_USER;
    let format = SampleFormat {
        fields: fixed | variable | F::DATA_SRC | F::CGROUP,
        read_format: 0b1101,
        regs_user: 0b101,
        ..SampleFormat::default()
    };
    let parts: [&[u64]; 8] = [
        &[9, 0x1000, 6 << 32 | 5, 77, 0, 3, 100],
        &[2, 0, 0, 0, 0, 0],
        &[2, callchain_marker::USER, 0x1000],
        &[0x0403_0201 << 32 | 4],
        &[1, 0, 0, 0],
        &[2, 11, 12],
        &[16, 21, 22, 8],
        &[0, 4242],
    ];
    let bytes = bytes_of(parts.concat());
    let expected = RawSample {
        ip: 0x1000,
        task: TaskId { pid: Pid(5), tid: Tid(6) },
        time: MonotonicNs(77),
        cpu: Some(CpuId(3)),
        period: 100,
        cgroup: CgroupKey(4242),
        callchain: &bytes_of([callchain_marker::USER, 0x1000]),
        is_callchain_cut: false,
        payload: &[1, 2, 3, 4],
        user_regs: &bytes_of([11, 12]),
        user_stack: &bytes_of([21]),
    };
    assert_eq!(format.decode_sample(&bytes), Some(expected));
    assert!((0..bytes.len()).all(|cut| format.decode_sample(&bytes[..cut]).is_none()));
}

#[test]
fn a_fork_names_the_child_in_the_body_and_any_count_of_namespaces() {
    let task = TaskId::leader_of(Pid(20));
    let inodes = [1, 2, 3, 4, 5, 6, 7, 8, 9];
    let record = synthetic::namespaces(9, 20, 10, &inodes);
    let decoded = decode(&record);
    assert_eq!(decoded.time, MonotonicNs(9));
    assert_eq!(decoded.body, RecordBody::Namespaces { task, is_fork: true });
    assert!(namespace_inodes(decoded.bytes).map(|namespace| namespace.inode).eq(inodes));

    let record = synthetic::namespaces(9, 20, 20, &[]);
    assert_eq!(decode(&record).body, RecordBody::Namespaces { task, is_fork: false });
}

#[test]
fn losses_and_throttling_carry_their_own_counts_and_times() {
    let decode = |kind, words: &[u64]| {
        let header = Header { kind, misc: 0, size: 0 };
        let body = bytes_of(words.iter().copied());
        let record = SampleFormat::default().decode_sideband(header, &body)?;
        Some((record.time.0, record.body))
    };
    let throttle = |is_throttled| RecordBody::Throttle { is_throttled };
    assert_eq!(decode(kind::LOST, &[3, 415]), Some((0, RecordBody::Lost { count: 415 })));
    assert_eq!(decode(kind::THROTTLE, &[50, 3, 3]), Some((50, throttle(true))));
    assert_eq!(decode(kind::UNTHROTTLE, &[60, 3, 3]), Some((60, throttle(false))));
    assert_eq!(decode(22, &[1, 2, 3]), None);
}

#[test]
fn each_part_of_a_callchain_starts_exact_and_goes_on_inside_the_calls() {
    use callchain_marker::{KERNEL, USER};
    let bytes = bytes_of([KERNEL, 900, 800, USER, 30, 20, 10]);
    assert!(Callchain(&bytes).kernel_pcs().eq([900, 799]));
    assert!(Callchain(&bytes).user_pcs().eq([30, 19, 9]));
    assert_eq!(Callchain(&bytes_of([KERNEL, 900, USER])).user_pcs().count(), 0);
}

/// Returns the callchain that a batch keeps of a sample, and whether it keeps its registers.
fn kept(mode: u16, ip: u64, callchain: &[u64]) -> (Vec<u64>, bool) {
    let callchain = &bytes_of(callchain.iter().copied());
    let raw = RawSample { ip, callchain, user_regs: &[1; 8], ..RawSample::default() };
    let mut batch = SampleBatch::default();
    batch.push(EventId(0), mode, &raw);
    let sample = batch.sample(batch.times()[0]);
    (words(batch.bytes(sample.callchain)).collect(), !sample.regs_and_stack.is_empty())
}

#[test]
fn a_callchain_starts_at_the_precise_address_on_either_side_of_the_kernels_boundary() {
    use callchain_marker::{KERNEL, USER};
    let in_kernel = [KERNEL, 900, 800, USER, 30, 20];
    let in_user = [USER, 30, 20];
    assert_eq!(kept(misc::USER, 29, &in_user).0, [USER, 29, 20]);
    assert_eq!(kept(misc::USER, 29, &in_kernel).0, [USER, 29, 20]);
    assert_eq!(kept(misc::KERNEL, 899, &in_kernel).0, [KERNEL, 899, 800, USER, 30, 20]);
    assert_eq!(kept(misc::KERNEL, 899, &in_user).0, [KERNEL, 899, USER, 30, 20]);
    assert_eq!(kept(misc::KERNEL, 899, &[KERNEL, USER]).0, [KERNEL, 899]);
    assert_eq!(kept(misc::USER, 0, &in_kernel).0, in_kernel);
}

#[test]
fn a_guests_sample_has_neither_the_frames_nor_the_registers_of_the_hosts_thread() {
    use callchain_marker::{KERNEL, USER};
    for mode in [misc::GUEST_KERNEL, misc::GUEST_USER] {
        for callchain in [&[][..], &[KERNEL, USER], &[KERNEL, 900, USER, 30]] {
            assert_eq!(kept(mode, 30, callchain), (vec![KERNEL, GUEST_ADDRESS], false));
        }
    }
}

#[test]
fn a_callchain_is_cut_at_its_events_own_limit() {
    let is_cut = |max_stack: u32, depth: usize| {
        let record = synthetic::sample(1, 2, 3, &vec![0x1000; depth]);
        let format = SampleFormat { max_stack, ..synthetic::FORMAT };
        let mut batch = SampleBatch::default();
        batch.push(EventId(0), misc::USER, &format.decode_sample(&record[8..]).unwrap());
        let callchain = Callchain(batch.bytes(batch.sample(batch.times()[0]).callchain));
        assert_eq!(callchain.user_pcs().count(), depth);
        callchain.is_cut()
    };
    assert_eq!([is_cut(16, 15), is_cut(16, 16)], [false, true]);
    assert_eq!([is_cut(512, 127), is_cut(512, 512)], [false, true]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_batch_returns_each_callchain(stacks in vec(vec(1..4_u64, 1..4), 1..40)) {
        let mut batch = SampleBatch::default();
        for stack in &stacks {
            let record = synthetic::sample(1, 2, 3, stack);
            let sample = synthetic::FORMAT.decode_sample(&record[8..]).unwrap();
            batch.push(EventId(0), misc::USER, &sample);
        }
        let addresses = |time: &SampleTime| -> Vec<u64> {
            words(batch.bytes(batch.sample(*time).callchain)).skip(1).collect()
        };
        prop_assert_eq!(batch.times().iter().map(addresses).collect::<Vec<_>>(), stacks);
    }

    #[test]
    fn any_bytes_give_an_undamaged_recording(
        data in vec(prop_oneof![Just(0), 0..24_u8, any::<u8>()], 0..1500),
    ) {
        fuzz::records(&data);
    }
}
