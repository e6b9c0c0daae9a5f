use super::entries::{Comm, Entry, Function, Origin};
use super::wire::{Input, Payload};
use super::*;
use crate::testing::fuzz;
use crate::testing::seeded;
use proptest::prelude::*;

type Owned = (u32, Option<u32>, u64, u32, u32, u64, Vec<u8>);

fn encoder() -> Encoder {
    let mut encoder = Encoder::default();
    encoder.begin(7, 0, &Origin::default(), &[]);
    encoder
}

fn read(bytes: Vec<u8>) -> (Dictionary, Vec<Owned>, Vec<Item>) {
    let mut scanner = Scanner::new(&bytes);
    let (mut dictionary, mut samples, mut items) = (Dictionary::default(), Vec::new(), Vec::new());
    let (mut stored, mut unpacker, mut timeline) =
        (Vec::new(), Unpacker::default(), TimelineDecoder::default());
    for frame in scanner
        .next_segment()
        .unwrap()
        .unwrap()
        .frames
        .iter()
        .filter(|frame| frame.header.kind != FrameKind::END)
    {
        frame.read(&bytes, &mut stored).unwrap();
        let payload = unpacker.unpack(&frame.header, &stored).unwrap();
        if frame.header.kind == FrameKind::DEFINITIONS {
            dictionary.absorb(payload).unwrap();
            continue;
        }
        timeline.decode(payload, frame.header.start, true).unwrap();
        for run in timeline.runs() {
            samples.extend((0..run.times.len()).map(|index| run.row(index)).map(|row| {
                (
                    run.event,
                    run.cpu,
                    row.time,
                    row.context,
                    row.stack,
                    row.period,
                    row.payload.to_vec(),
                )
            }));
        }
        items.extend(timeline.items.clone());
    }
    assert_eq!(scanner.damage, []);
    dictionary.index_functions();
    (dictionary, samples, items)
}

fn small_or_any<T: Arbitrary + From<u8> + Clone + 'static>() -> impl Strategy<Value = T> {
    prop_oneof![(0..3_u8).prop_map(T::from), any::<T>()]
}

fn steps() -> impl Strategy<Value = Step> {
    (0..7, small_or_any::<u32>(), any::<u32>(), any::<[u64; 3]>()).prop_map(
        |(code, a, b, [start, size, offset])| match code {
            0 => Step::Fork { parent_pid: a, parent_tid: b },
            1 => Step::Exit,
            2 => Step::Comm { comm: a },
            3 => Step::Exec { comm: a },
            4 => Step::Namespaces { set: a },
            5 => Step::Existing { comm: a, set: b },
            _ => Step::Map { binary: a, start, size, offset },
        },
    )
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn samples_round_trip(mut samples in prop::collection::vec((0..3_u32, prop::option::of(0..3_u32), any::<u64>(), small_or_any::<u32>(), small_or_any::<u32>(), small_or_any::<u64>(), prop::collection::vec(0..2_u8, 0..3)), 0..200)) {
        let (mut encoder, mut bytes) = (encoder(), Vec::new());
        for frame in samples.chunks(70) {
            for (event, cpu, time, context, stack, period, payload) in frame {
                encoder.sample(*event, *cpu, &Row { time: *time, context: *context, stack: *stack, period: *period, payload });
            }
            bytes.extend(encoder.seal(0).bytes);
        }
        bytes.extend(encoder.close(0).bytes);
        let mut decoded = read(bytes).1;
        decoded.sort();
        samples.sort();
        prop_assert_eq!(decoded, samples);
    }

    #[test]
    fn tasks_round_trip(entries in prop::collection::vec((any::<u64>(), small_or_any::<u32>(), small_or_any::<u32>(), steps()), 0..60)) {
        let entries: Vec<_> = entries.into_iter().map(|(time, pid, tid, step)| TaskEntry { time, pid, tid, step }).collect();
        let mut encoder = encoder();
        entries.iter().for_each(|entry| encoder.task(*entry));
        prop_assert_eq!(read(encoder.close(0).bytes).2, entries.into_iter().map(Item::Task).collect::<Vec<_>>());
    }

    #[test]
    fn stacks_round_trip(stacks in prop::collection::vec(prop::collection::vec((0..3_u32, small_or_any::<u64>()), 1..8), 1..50)) {
        let (mut encoder, mut bytes, mut ids) = (encoder(), Vec::new(), Vec::new());
        for frame in stacks.chunks(9) {
            for stack in frame {
                ids.push(stack.iter().rfold(root::COMPLETE, |caller, &(binary, offset)| {
                    let location = encoder.stacks.location(Location { binary, offset }).0;
                    encoder.stacks.stack(caller, location)
                }));
            }
            bytes.extend(encoder.seal(0).bytes);
        }
        let dictionary = read(bytes).0;
        for (id, stack) in ids.into_iter().zip(stacks) {
            let nodes = std::iter::successors(dictionary.stacks.get(id), |node| dictionary.stacks.get(node.caller));
            prop_assert_eq!(nodes.map(|node| dictionary.locations.get(node.location).map(|at| (at.binary, at.offset)).unwrap()).collect::<Vec<_>>(), stack);
        }
    }

    #[test]
    fn any_payload_is_read_or_refused(data in prop::collection::vec(prop_oneof![0..4_u8, 0..40_u8, any::<u8>()], 0..200)) {
        fuzz::frames(&data);
    }
}

#[test]
fn unknown_records_and_appended_fields_are_skipped() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Grown<const KIND: u64>(Comm, String);
    impl<const KIND: u64> Entry for Grown<KIND> {
        const KIND: u64 = KIND;
    }
    let comm = Comm { id: 1, name: b"app".into() };
    let (mut payload, mut dictionary) = (Payload::default(), Dictionary::default());
    payload.entry(&Grown::<1000>(comm.clone(), "a record of the future".into()));
    payload.entry(&Grown::<{ Comm::KIND }>(comm.clone(), "a field of the future".into()));
    assert_eq!((dictionary.absorb(&payload.bytes), dictionary.comms.get(1)), (Ok(()), Some(&comm)));
    payload.entry(&Grown::<1001>(comm, "one that must be understood".into()));
    assert_eq!(dictionary.absorb(&payload.bytes), Err(Fault::TooNew));
}

#[test]
fn a_forged_length_is_refused_without_allocating_it() {
    assert_eq!(
        Input(&[1, 253, 255, 255, 255, 255, 255, 255, 255, 127]).entry::<Comm>(),
        Err(Fault::Malformed)
    );
}

#[test]
fn a_hole_in_the_ids_is_unknown() {
    let mut table = IdTable::new(4);
    for id in [1, 2, 4_000_000_000, 3] {
        table.define(id, id).unwrap();
    }
    assert_eq!(
        [0, 1, 2, 3, 4_000_000_000, 4_000_000_001].map(|id| table.get(id).copied()),
        [None, Some(1), Some(2), None, Some(4_000_000_000), None]
    );
}

#[test]
fn an_address_never_takes_a_neighbours_or_a_rivals_name() {
    let function = |start, size, name: &str| Function { start, size, name: name.as_bytes().into() };
    let mut encoder = encoder();
    encoder
        .functions(1, vec![function(10, 10, "a"), function(30, 30, "old"), function(40, 5, "new")]);
    encoder.functions(2, vec![function(0, 100, "other")]);
    let dictionary = read(encoder.close(0).bytes).0;
    let name = |offset| {
        dictionary
            .functions
            .get(dictionary.function_at(Location { binary: 1, offset }).ok()?)
            .map(|(_, function)| str::from_utf8(&function.name).unwrap())
    };
    assert_eq!(
        [9, 10, 19, 20, 39, 40, 45, 60].map(name),
        [None, Some("a"), Some("a"), None, Some("old"), None, Some("old"), None]
    );
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn namespace_sets_come_back_as_they_were(lists in prop::collection::vec(prop::collection::vec((0..3_u32, 0..3_u64, prop_oneof![0..3_u32, any::<u32>()], prop::option::of(0..2_u64)), 0..5), 1..30)) {
        use super::entries::{Namespace, NamespaceSet};
        let member = |(kind, inode, generation, found_since): (u32, u64, u32, Option<u64>)| Namespace { kind, dev: inode % 2, inode: inode << 62, generation, found_since };
        let sets: Vec<NamespaceSet> = (1..).zip(lists).map(|(id, list)| NamespaceSet { id, members: list.into_iter().map(member).collect() }).collect();
        let (mut payload, mut dictionary) = (super::wire::Payload::default(), super::Dictionary::default());
        super::namespace_sets::write(&sets, &mut payload);
        dictionary.absorb(&payload.bytes).unwrap();
        prop_assert_eq!(dictionary.namespace_sets.items(), sets);
    }

    #[test]
    fn cgroups_come_back_as_they_were(parts in prop::collection::vec((prop::option::of("(/[a-z-]{0,3}[0-9a-f]{60,70}(\\.scope)?){1,3}"), any::<u64>(), prop::option::of(0..1_u64 << 62)), 1..9)) {
        let cgroup = |(id, (path, kernel_id, created)): (u32, (Option<String>, _, _))| super::entries::Cgroup { id, parent: id / 2, kernel_id, path: path.map(String::into_bytes), created };
        let cgroups: Vec<_> = (1..).zip(parts).map(cgroup).collect();
        let (mut payload, mut dictionary) = (super::wire::Payload::default(), super::Dictionary::default());
        super::cgroups::write(&cgroups, &mut payload);
        dictionary.absorb(&payload.bytes).unwrap();
        prop_assert_eq!(dictionary.cgroups.items(), cgroups);
    }
}
