use super::open::{sample_attr, sample_layout};
use super::protocol::RingMemory;
use super::*;
use crate::records::{Header, field};
use crate::testing::seeded;
use loom::cell::UnsafeCell;
use loom::sync::{Arc, atomic::AtomicU64};
use perf_event_open_sys::bindings::perf_event_attr;
use proptest::prelude::*;
use std::fs;
use std::sync::atomic::Ordering;

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn records_survive_wraparound(steps in prop::collection::vec((0..120_usize, any::<bool>()), 1..300)) {
        let (memory, mut producer) = MappedRing::in_memory(4096).unwrap();
        let (mut ring, mut written, mut read) = (Ring::new(memory), Vec::new(), Vec::new());
        for (serial, (words, drains)) in steps.into_iter().enumerate() {
            let body: Vec<u8> = (0..words * 8).map(|at| (at + serial) as u8).collect();
            if producer.push(&Header::wrap(serial as u32, 0, &body)) {
                written.push((serial as u32, body));
            }
            prop_assert!(!drains || ring.drain(|header, body, _| read.push((header.kind, body.to_vec()))), "the ring holds only records");
        }
        ring.drain(|header, body, _| read.push((header.kind, body.to_vec())));
        prop_assert_eq!(read, written);
    }
}

#[test]
fn bytes_that_are_no_record_are_skipped_and_reported() {
    let (memory, mut producer) = MappedRing::in_memory(4096).unwrap();
    let (mut ring, mut kinds) = (Ring::new(memory), Vec::new());
    producer.push(&[0; 16]);
    assert!(!ring.drain(|header, _, _| kinds.push(header.kind)));
    producer.push(&Header::wrap(7, 0, &[]));
    assert!(ring.drain(|header, _, _| kinds.push(header.kind)));
    assert_eq!(kinds, [7]);
}

/// Two records of 16 bytes fit. Each word has a cell, on which loom checks that accesses are ordered.
struct ModelRing {
    head: AtomicU64,
    tail: AtomicU64,
    cells: [UnsafeCell<()>; 4],
    /// What the reader passes is replaced by this, to show that the model would catch a weaker order.
    weaken: Option<Ordering>,
}

impl RingMemory for Arc<ModelRing> {
    fn size(&self) -> usize {
        32
    }

    fn load_head(&self, order: Ordering) -> u64 {
        self.head.load(if self.weaken == Some(order) { Ordering::Relaxed } else { order })
    }

    fn store_tail(&self, tail: u64, order: Ordering) {
        self.tail.store(tail, if self.weaken == Some(order) { Ordering::Relaxed } else { order });
    }

    fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        const RECORD: [u8; 16] = [9, 0, 0, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        self.cells[offset / 8..(offset + length) / 8].iter().for_each(|cell| cell.with(|_| ()));
        &RECORD[..length]
    }
}

fn check_protocol(weaken: Option<Ordering>) {
    loom::model(move || {
        let memory = Arc::new(ModelRing {
            head: AtomicU64::new(0),
            tail: AtomicU64::new(0),
            cells: Default::default(),
            weaken,
        });
        let shared = memory.clone();
        let kernel = loom::thread::spawn(move || {
            let mut head = 0;
            for _ in 0..4 {
                if head - shared.tail.load(Ordering::Acquire) < 32 {
                    shared.cells[head as usize % 32 / 8..][..2]
                        .iter()
                        .for_each(|cell| cell.with_mut(|_| ()));
                    head += 16;
                    shared.head.store(head, Ordering::Release);
                }
            }
            head / 16
        });
        let (mut ring, mut read) = (Ring::new(memory), 0);
        for _ in 0..2 {
            assert!(ring.drain(|_, _, _| read += 1));
        }
        let written = kernel.join().unwrap();
        assert!(ring.drain(|_, _, _| read += 1));
        assert_eq!(read, written);
    });
}

#[test]
fn loom_finds_no_race_in_the_head_and_tail_protocol() {
    check_protocol(None);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_finds_the_race_without_acquire() {
    check_protocol(Some(Ordering::Acquire));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn loom_finds_the_race_without_release() {
    check_protocol(Some(Ordering::Release));
}

fn attrs(list: &str, sampling: Sampling) -> Result<Vec<perf_event_attr>, String> {
    let devices = tempfile::tempdir().unwrap();
    let files = [
        ("type", "4"),
        ("format/event", "config:0-7,32-35"),
        ("format/umask", "config:8-15"),
        ("format/inv", "config:23"),
        ("format/ldlat", "config1:0-15"),
        ("events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
    ];
    for (name, text) in files {
        let path = devices.path().join("cpu").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let events = parse_events(&[list.into()], &sampling, devices.path())
        .map_err(|error| error.to_string())?;
    Ok(events
        .iter()
        .map(|event| sample_attr(event, &sampling, &sample_layout(event, &sampling, false), true))
        .collect())
}

/// The period or frequency, and `config1`.
fn unions(attr: &perf_event_attr) -> (u64, u64) {
    // SAFETY: all members of both unions are u64.
    unsafe { (attr.__bindgen_anon_1.sample_period, attr.__bindgen_anon_3.config1) }
}

/// The numbers are those of `linux/perf_event.h`.
#[test]
fn hardware_events_give_the_kernels_numbers() {
    let all = attrs("cycles:u,branch-misses:kpp,LLC-load-misses,dTLB-stores,r01c2,cpu/event=0x1c0,umask=2,inv/k,cpu/mem-loads,period=500/", Sampling::default()).unwrap();
    let configs: Vec<_> = all.iter().map(|attr| (attr.type_, attr.config)).collect();
    assert_eq!(
        configs,
        [(0, 0), (0, 5), (3, 0x1_0002), (3, 0x103), (4, 0x1c2), (4, 0x1_0080_02c0), (4, 0x1cd)]
    );
    let levels: Vec<_> = all
        .iter()
        .map(|attr| (attr.exclude_user(), attr.exclude_kernel(), attr.precise_ip()))
        .collect();
    assert_eq!(levels[..3], [(0, 1, 0), (1, 0, 2), (0, 0, 0)]);
    assert_eq!(levels[5], (1, 0, 0));
    assert_eq!(
        (all[0].freq(), unions(&all[0]), all[0].sample_type & field::PERIOD),
        (1, (99, 0), field::PERIOD)
    );
    assert_eq!(
        (all[6].freq(), unions(&all[6]), all[6].sample_type & field::PERIOD),
        (0, (500, 3), 0)
    );
    assert!(all.iter().all(|attr| attr.use_clockid() == 1
        && attr.clockid == libc::CLOCK_MONOTONIC
        && attr.size as usize == size_of::<perf_event_attr>()
        && attr.exclude_idle() == 0));
}

#[test]
fn a_frequency_leaves_counted_events_at_every_hit() {
    let all =
        attrs("cpu-clock,page-faults", Sampling { frequency: Some(999), ..Sampling::default() })
            .unwrap();
    assert_eq!(
        all.iter()
            .map(|attr| (attr.freq(), unions(attr).0, attr.exclude_idle()))
            .collect::<Vec<_>>(),
        [(1, 999, 1), (0, 1, 0)]
    );
}

#[test]
fn wrong_events_say_what_would_be_right() {
    for (list, expected) in [
        ("cylces", "cycles"),
        ("cpu/evnt=1/", "event, inv"),
        ("gpu/event=1/", "It has: cpu"),
        ("cpu/umask=0x100/", "does not fit"),
        ("cpu/event=1", "is not an event"),
        ("cycles,", "is not an event"),
    ] {
        let message = attrs(list, Sampling::default()).err().unwrap();
        assert!(message.contains(expected), "{list}: {message}");
    }
}
