use super::*;
use crate::ring::SIDEBAND_LAYOUT;
use crate::testing::seeded;
use crate::testing::{fuzz, synthetic};
use proptest::prelude::*;

fn decode(record: &[u8]) -> Sideband<&[u8]> {
    SIDEBAND_LAYOUT.sideband(Header::parse(record).unwrap(), &record[8..]).unwrap()
}

fn body(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

#[test]
fn the_cgroup_follows_the_fields_of_variable_length() {
    let fields = field::IDENTIFIER
        | field::IP
        | field::TID
        | field::TIME
        | field::ADDR
        | field::CPU
        | field::PERIOD
        | field::READ
        | field::CALLCHAIN
        | field::RAW
        | field::BRANCH_STACK
        | field::REGS_USER
        | field::STACK_USER
        | field::DATA_SRC
        | field::CGROUP;
    let layout = Layout { fields, read_format: 0b1101, user_registers: 0b101, ..Layout::default() };
    let parts: [&[u64]; 8] = [
        &[9, 0x1000, 6 << 32 | 5, 77, 0, 3, 100],
        &[2, 0, 0, 0, 0, 0],
        &[2, context::USER, 0x1000],
        &[0x0403_0201 << 32 | 4],
        &[1, 0, 0, 0],
        &[2, 11, 12],
        &[16, 21, 22, 8],
        &[0, 4242],
    ];
    let bytes = body(&parts.concat());
    let (chain, registers, stack) = (body(&[context::USER, 0x1000]), body(&[11, 12]), body(&[21]));
    let expected = RawSample {
        ip: 0x1000,
        pid: 5,
        tid: 6,
        time: 77,
        cpu: Some(3),
        period: 100,
        cgroup: 4242,
        chain: &chain,
        payload: &[1, 2, 3, 4],
        registers: &registers,
        stack: &stack,
    };
    assert_eq!(layout.sample(&bytes), Some(expected));
    assert!((0..bytes.len()).all(|cut| layout.sample(&bytes[..cut]).is_none()));
}

#[test]
fn a_fork_names_the_child_in_the_body_and_any_count_of_namespaces() {
    let record = synthetic::namespaces(9, 20, 10, &[1, 2, 3, 4, 5, 6, 7, 8, 9]);
    let decoded = decode(&record);
    assert_eq!(
        (decoded.time, decoded.event),
        (9, Event::Namespaces { pid: 20, tid: 20, forked: true })
    );
    assert_eq!(
        links(decoded.bytes).map(|link| link.inode).collect::<Vec<_>>(),
        [1, 2, 3, 4, 5, 6, 7, 8, 9]
    );
    assert_eq!(
        decode(&synthetic::namespaces(9, 20, 20, &[])).event,
        Event::Namespaces { pid: 20, tid: 20, forked: false }
    );
}

#[test]
fn losses_and_throttling_carry_their_own_counts_and_times() {
    let decode = |kind, values: &[u64]| {
        Layout::default()
            .sideband(Header { kind, misc: 0, size: 0 }, &body(values))
            .map(|record| (record.time, record.event))
    };
    assert_eq!(decode(kind::LOST, &[3, 415]), Some((0, Event::Lost { id: 3, count: 415 })));
    assert_eq!(
        decode(kind::THROTTLE, &[50, 3, 3]),
        Some((50, Event::Throttle { id: 3, throttled: true }))
    );
    assert_eq!(
        decode(kind::UNTHROTTLE, &[60, 3, 3]),
        Some((60, Event::Throttle { id: 3, throttled: false }))
    );
    assert_eq!(decode(22, &[1, 2, 3]), None);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_batch_gives_back_each_chain(stacks in prop::collection::vec(prop::collection::vec(1..4_u64, 1..4), 1..40)) {
        let mut batch = SampleBatch::default();
        for stack in &stacks {
            batch.push(0, misc::USER, &synthetic::LAYOUT.sample(&synthetic::sample(1, 2, 3, stack)[8..]).unwrap());
        }
        let read: Vec<Vec<u64>> = batch.stamps.iter().map(|&stamp| words(batch.at(stamp).chain.of(&batch.bytes)).skip(1).collect()).collect();
        prop_assert_eq!(read, stacks);
    }

    #[test]
    fn any_bytes_give_a_recording_that_reads_whole(data in prop::collection::vec(prop_oneof![Just(0), 0..24_u8, any::<u8>()], 0..1500)) {
        fuzz::records(&data);
    }
}
