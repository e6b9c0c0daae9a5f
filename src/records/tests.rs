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
