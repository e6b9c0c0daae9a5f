use super::protocol::RingMemory;
use super::*;
use crate::records::Header;
use crate::testing::seeded;
use loom::cell::UnsafeCell;
use loom::sync::{Arc, atomic::AtomicU64};
use proptest::collection::vec;
use proptest::prelude::*;
use std::sync::atomic::Ordering;

/// Drains a ring that must hold only records, and returns them as they were written.
fn drain_records(ring: &mut Ring<MappedRing>) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    assert!(ring.drain(|record| records.push(Header::wrap(record.header.kind, 0, record.body))));
    records
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn records_survive_wraparound(steps in vec((0..120_usize, any::<bool>()), 1..300)) {
        let (mut producer, memory) = Producer::with_ring(4096).unwrap();
        let mut ring = Ring::new(memory);
        let mut written = Vec::new();
        let mut read = Vec::new();
        for (serial, (words, drains)) in steps.into_iter().enumerate() {
            let body: Vec<u8> = (0..words * 8).map(|index| (index + serial) as u8).collect();
            let record = Header::wrap(serial as u32, 0, &body);
            if producer.push(&record) {
                written.push(record);
            }
            if drains {
                read.extend(drain_records(&mut ring));
            }
        }
        read.extend(drain_records(&mut ring));
        prop_assert_eq!(read, written);
    }
}

#[test]
fn bytes_that_are_no_record_are_skipped_and_reported() {
    let (mut producer, memory) = Producer::with_ring(4096).unwrap();
    let mut ring = Ring::new(memory);
    producer.push(&[0; 16]);
    assert!(!ring.drain(|_| panic!("there is no record")));
    let record = Header::wrap(7, 0, &[]);
    producer.push(&record);
    assert_eq!(drain_records(&mut ring), [record]);
}

/// A ring for two records of 16 bytes. Each word is a cell, whose accesses loom checks for races.
struct ModelRing {
    head: AtomicU64,
    tail: AtomicU64,
    cells: [UnsafeCell<()>; 4],
    /// An ordering of the reader's that is replaced by `Relaxed`, to show that loom would notice.
    weakened: Option<Ordering>,
}

impl ModelRing {
    fn ordering(&self, order: Ordering) -> Ordering {
        if self.weakened == Some(order) { Ordering::Relaxed } else { order }
    }

    /// Tries four times to write a record as the kernel does, and returns how many fitted.
    fn produce(&self) -> u64 {
        let mut head = 0;
        for _ in 0..4 {
            if head - self.tail.load(Ordering::Acquire) < 32 {
                for cell in &self.cells[head as usize % 32 / 8..][..2] {
                    cell.with_mut(|_| ());
                }
                head += 16;
                self.head.store(head, Ordering::Release);
            }
        }
        head / 16
    }
}

impl RingMemory for Arc<ModelRing> {
    fn size(&self) -> usize {
        32
    }

    fn load_head(&self, order: Ordering) -> u64 {
        self.head.load(self.ordering(order))
    }

    fn store_tail(&self, tail: u64, order: Ordering) {
        self.tail.store(tail, self.ordering(order));
    }

    fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        const RECORD: [u8; 16] = [9, 0, 0, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        for cell in &self.cells[offset / 8..(offset + length) / 8] {
            cell.with(|_| ());
        }
        &RECORD[..length]
    }
}

fn check_protocol(weakened: Option<Ordering>) {
    loom::model(move || {
        let memory = Arc::new(ModelRing {
            head: AtomicU64::new(0),
            tail: AtomicU64::new(0),
            cells: Default::default(),
            weakened,
        });
        let kernel_memory = memory.clone();
        let kernel = loom::thread::spawn(move || kernel_memory.produce());
        let mut ring = Ring::new(memory);
        let mut read = 0;
        for _ in 0..2 {
            assert!(ring.drain(|_| read += 1));
        }
        let written = kernel.join().unwrap();
        assert!(ring.drain(|_| read += 1));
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
