use super::id_table::IdTable;
use super::records::{Cgroup, Comm, NamespaceSet, Record, SegmentHeader};
use super::wire::{PayloadWriter, WireReader};
use super::*;
use crate::model::{
    CpuId, EventId, MonotonicNs, Namespace, NamespaceKind, Pid, StackEnd, TaskId, Tid,
};
use crate::testing::{fuzz, seeded};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TestSample {
    event: EventId,
    cpu: Option<CpuId>,
    time: MonotonicNs,
    context: ContextId,
    stack: StackId,
    period: u64,
    payload: Vec<u8>,
}

#[derive(Default)]
struct Decoded {
    dictionary: Dictionary,
    samples: Vec<TestSample>,
    events: Vec<TimelineEvent>,
}

fn encoder() -> Encoder {
    let mut encoder = Encoder::default();
    encoder.begin_segment(SegmentId(7), MonotonicNs::ZERO, &SegmentHeader::default(), &[]);
    encoder
}

fn decode(bytes: Vec<u8>) -> Decoded {
    let mut scanner = Scanner::new(&bytes);
    let mut decoded = Decoded::default();
    let mut decompressor = Decompressor::default();
    for chunk in scanner.next_segment().unwrap().unwrap().chunks() {
        let mut stored = Vec::new();
        chunk.read_payload(&bytes, &mut stored).unwrap();
        let payload = decompressor.payload(&chunk.header, &stored).unwrap();
        let mut data = DataChunk::default();
        match chunk.header.kind {
            ChunkKind::DEFINITIONS => decoded.dictionary.decode_some(payload, |_| true).unwrap(),
            ChunkKind::DATA => {
                data.decode(payload, chunk.header.span.from, ChunkParts::ALL).unwrap()
            }
            _ => {}
        }
        for series in data.series() {
            for index in 0..series.times.len() {
                let EncodedSample { time, context, stack, period, payload } = series.sample(index);
                let SampleColumns { event, cpu, .. } = series;
                let payload = payload.to_vec();
                decoded.samples.push(TestSample {
                    event,
                    cpu,
                    time,
                    context,
                    stack,
                    period,
                    payload,
                });
            }
        }
        decoded.events.extend(data.events());
    }
    assert_eq!(scanner.damage(), []);
    decoded.dictionary.index_functions();
    decoded
}

fn dictionary_of(payload: &PayloadWriter) -> Dictionary {
    let mut dictionary = Dictionary::default();
    dictionary.decode_some(payload.bytes(), |_| true).unwrap();
    dictionary
}

fn small_or_any<T: Arbitrary + From<u8> + Clone + 'static>() -> impl Strategy<Value = T> {
    prop_oneof![(0..3_u8).prop_map(T::from), any::<T>()]
}

prop_compose! {
    fn any_sample()(
        event in (0..3_u32).prop_map(EventId),
        cpu in option::of((0..3_u32).prop_map(CpuId)),
        time in any::<u64>().prop_map(MonotonicNs),
        context in small_or_any::<u32>().prop_map(ContextId),
        stack in small_or_any::<u32>().prop_map(StackId),
        period in small_or_any::<u64>(),
        payload in vec(0..2_u8, 0..3),
    ) -> TestSample {
        TestSample { event, cpu, time, context, stack, period, payload }
    }
}

prop_compose! {
    fn any_task_entry()(
        time in any::<u64>().prop_map(MonotonicNs),
        pid in small_or_any::<u32>().prop_map(Pid),
        tid in small_or_any::<u32>().prop_map(Tid),
        kind in 0..7,
        first in small_or_any::<u32>(),
        second in any::<u32>(),
        [start, size, offset] in any::<[u64; 3]>(),
    ) -> TaskEntry {
        let event = match kind {
            0 => TaskEvent::Fork { parent: TaskId { pid: Pid(first), tid: Tid(second) } },
            1 => TaskEvent::Exit,
            2 => TaskEvent::Comm { comm: CommId(first) },
            3 => TaskEvent::Exec { comm: CommId(first) },
            4 => TaskEvent::Namespaces { set: NamespaceSetId(first) },
            5 => TaskEvent::Existing { comm: CommId(first), set: NamespaceSetId(second) },
            _ => TaskEvent::Mmap { binary: BinaryId(first), start, size, offset },
        };
        TaskEntry { time, task: TaskId { pid, tid }, event }
    }
}

prop_compose! {
    fn any_location()(binary in 0..3_u32, offset in small_or_any::<u64>()) -> Location {
        Location { binary: BinaryId(binary), offset }
    }
}

prop_compose! {
    fn any_namespace()(
        kind in (0..3_u32).prop_map(NamespaceKind),
        inode in 0..3_u64,
        generation in small_or_any::<u32>(),
        found_since in option::of((0..2_u64).prop_map(MonotonicNs)),
    ) -> Namespace {
        Namespace { kind, dev: inode % 2, inode: inode << 62, generation, found_since }
    }
}

prop_compose! {
    fn any_cgroup()(
        path in option::of("(/[a-z-]{0,3}[0-9a-f]{60,70}(\\.scope)?){1,3}"),
        kernel_id in option::of(1..u64::MAX),
        created in option::of((0..1_u64 << 62).prop_map(MonotonicNs)),
    ) -> Cgroup {
        Cgroup { kernel_id, path: path.map(String::into_bytes), created, ..Cgroup::default() }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn samples_round_trip(mut samples in vec(any_sample(), 0..200)) {
        let mut encoder = encoder();
        let mut bytes = Vec::new();
        for chunk in samples.chunks(70) {
            for &TestSample { event, cpu, time, context, stack, period, ref payload } in chunk {
                let sample = EncodedSample { time, context, stack, period, payload };
                encoder.add_sample(event, cpu, &sample);
            }
            bytes.extend(encoder.seal(MonotonicNs::ZERO).bytes);
        }
        bytes.extend(encoder.close_segment(MonotonicNs::ZERO).bytes);
        let mut decoded = decode(bytes).samples;
        decoded.sort();
        samples.sort();
        prop_assert_eq!(decoded, samples);
    }

    #[test]
    fn task_events_round_trip(entries in vec(any_task_entry(), 0..60)) {
        let mut encoder = encoder();
        for &entry in &entries {
            encoder.add_task_event(entry);
        }
        let expected: Vec<_> = entries.into_iter().map(TimelineEvent::Task).collect();
        prop_assert_eq!(decode(encoder.close_segment(MonotonicNs::ZERO).bytes).events, expected);
    }

    #[test]
    fn stacks_round_trip(stacks in vec(vec(any_location(), 1..8), 1..50)) {
        let mut encoder = encoder();
        let mut bytes = Vec::new();
        let mut ids = Vec::new();
        for chunk in stacks.chunks(9) {
            for stack in chunk {
                let mut id = StackId::empty(StackEnd::Complete);
                for &location in stack.iter().rev() {
                    let location = encoder.location(location, || ());
                    id = encoder.stack(id, location);
                }
                ids.push(id);
            }
            bytes.extend(encoder.seal(MonotonicNs::ZERO).bytes);
        }
        let Dictionary { stacks: nodes, locations, .. } = decode(bytes).dictionary;
        for (id, stack) in ids.into_iter().zip(stacks) {
            let frames = std::iter::successors(nodes.get(id), |node| nodes.get(node.caller));
            let read: Vec<_> = frames.map(|node| *locations.get(node.location).unwrap()).collect();
            prop_assert_eq!(read, stack);
        }
    }

    #[test]
    fn namespace_sets_round_trip(lists in vec(vec(any_namespace(), 0..5), 1..30)) {
        let ids = (1..).map(NamespaceSetId);
        let sets: Vec<_> = ids.zip(lists).map(|(id, members)| NamespaceSet { id, members }).collect();
        let mut payload = PayloadWriter::default();
        namespace_sets::write(&sets, &mut payload);
        let dictionary = dictionary_of(&payload);
        prop_assert_eq!(dictionary.namespace_sets.entries(), sets);
    }

    #[test]
    fn cgroups_round_trip(mut cgroups in vec(any_cgroup(), 1..9)) {
        for (id, cgroup) in (1..).zip(&mut cgroups) {
            cgroup.id = CgroupId(id);
            cgroup.parent = CgroupId(id / 2);
        }
        let mut payload = PayloadWriter::default();
        cgroups::write(&cgroups, &mut payload);
        let dictionary = dictionary_of(&payload);
        prop_assert_eq!(dictionary.cgroups.entries(), cgroups);
    }

    #[test]
    fn any_payload_is_read_or_refused(
        data in vec(prop_oneof![0..4_u8, 0..40_u8, any::<u8>()], 0..200),
    ) {
        fuzz::frames(&data);
    }
}

#[test]
fn unknown_records_and_appended_fields_are_skipped() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Grown<const KIND: u64>(Comm, String);
    impl<const KIND: u64> Record for Grown<KIND> {
        const KIND: u64 = KIND;
    }
    let comm = Comm { id: CommId(1), name: b"app".into() };
    let mut payload = PayloadWriter::default();
    payload.record(&Grown::<1000>(comm.clone(), "a record of the future".into()));
    payload.record(&Grown::<{ Comm::KIND }>(comm.clone(), "a field of the future".into()));
    let mut dictionary = dictionary_of(&payload);
    assert_eq!(dictionary.comms.get(CommId(1)), Some(&comm));

    payload.record(&Grown::<1001>(comm, "one that must be understood".into()));
    assert_eq!(dictionary.decode_some(payload.bytes(), |_| true), Err(DecodeError::TooNew));
}

#[test]
fn a_forged_length_is_refused_without_allocating_it() {
    let mut body = WireReader::new(&[1, 253, 255, 255, 255, 255, 255, 255, 255, 127]);
    assert_eq!(body.fields::<Comm>(), Err(DecodeError::Malformed));
}

#[test]
fn a_hole_in_the_ids_is_unknown() {
    let mut table = IdTable::new(4);
    for id in [1, 2, 4_000_000_000, 3] {
        table.define(CommId(id), id).unwrap();
    }
    assert_eq!(
        [0, 1, 2, 3, 4_000_000_000, 4_000_000_001].map(|id| table.get(CommId(id)).copied()),
        [None, Some(1), Some(2), None, Some(4_000_000_000), None]
    );
}

#[test]
fn an_address_never_takes_the_name_of_a_neighbour_or_of_a_contradicted_function() {
    let function = |start, size, name: &str| Function { start, size, name: name.as_bytes().into() };
    let mut encoder = encoder();
    let functions = vec![function(10, 10, "a"), function(30, 30, "old"), function(40, 5, "new")];
    encoder.define_functions(BinaryId(1), functions);
    encoder.define_functions(BinaryId(2), vec![function(0, 100, "other")]);
    let dictionary = decode(encoder.close_segment(MonotonicNs::ZERO).bytes).dictionary;
    let name = |offset| {
        let index = dictionary.function_at(Location { binary: BinaryId(1), offset }).ok()?;
        str::from_utf8(&dictionary.functions.get(index).name).ok()
    };
    assert_eq!(
        [9, 10, 19, 20, 39, 40, 45, 60].map(name),
        [None, Some("a"), Some("a"), None, Some("old"), None, Some("old"), None]
    );
}
