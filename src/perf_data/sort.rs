//! Putting the records of a perf.data in time order, in bounded memory.
//!
//! The first pass notes the earliest time in each *block* of a file's records. That gives a
//! watermark for each block: a time before which neither it nor any later block has a record. The
//! second pass reads one block at a time, and releases what is older than all files' watermarks.

use super::constants::user_record;
use super::events::RecordedEvents;
use super::stream::{PerfRecord, RecordStream};
use crate::model::MonotonicNs;
use crate::records::Header;
use crate::util::ReorderBuffer;
use std::io;
use std::time::Duration;

/// The number of records in a block.
pub const BLOCK_RECORDS: usize = 4096;
/// With more than this waiting, all of it is released, in order or not.
const MAX_BUFFERED_BYTES: usize = 512 << 20;
/// About what a buffered record takes beside its body.
const RECORD_OVERHEAD_BYTES: usize = 64;

/// The watermarks of the blocks of one file that have not been read yet.
pub struct FileWatermarks {
    last_block_first: Vec<MonotonicNs>,
}

impl FileWatermarks {
    /// Computes them from the earliest time in each block, in the order of the file.
    pub fn from_earliest_times(earliest_in_block: Vec<MonotonicNs>) -> Self {
        let mut last_block_first = Vec::with_capacity(earliest_in_block.len());
        let mut watermark = MonotonicNs::MAX;
        for earliest in earliest_in_block.into_iter().rev() {
            watermark = watermark.min(earliest);
            last_block_first.push(watermark);
        }
        Self { last_block_first }
    }

    /// Returns the watermark of the next block, or `None` at the end of the file.
    fn current(&self) -> Option<MonotonicNs> {
        self.last_block_first.last().copied()
    }

    fn advance(&mut self) {
        self.last_block_first.pop();
    }
}

/// One file in the second pass.
pub struct UnsortedFile<'a> {
    stream: RecordStream<'a>,
    watermarks: FileWatermarks,
    /// The time of the last record that had one.
    previous_time: MonotonicNs,
}

struct BufferedRecord {
    header: Header,
    body: Box<[u8]>,
}

impl BufferedRecord {
    fn size(&self) -> usize {
        self.body.len() + RECORD_OVERHEAD_BYTES
    }
}

impl<'a> UnsortedFile<'a> {
    /// Creates it from a new stream of a file, and the watermarks that the first pass found for it.
    pub fn new(stream: RecordStream<'a>, watermarks: FileWatermarks) -> Self {
        Self { stream, watermarks, previous_time: MonotonicNs::ZERO }
    }

    /// Adds the kernel's records of the next block to `buffer`, and returns their size in bytes.
    fn read_block(
        &mut self,
        events: &RecordedEvents,
        buffer: &mut ReorderBuffer<BufferedRecord>,
    ) -> io::Result<usize> {
        self.watermarks.advance();
        let mut added_bytes = 0;
        for _ in 0..BLOCK_RECORDS {
            let Some(record) = self.stream.next()? else { break };
            if record.header.kind < user_record::ATTR
                && let Some(time) = events.time_of(record, self.previous_time)
            {
                if time != MonotonicNs::ZERO {
                    self.previous_time = time;
                }
                let buffered = BufferedRecord { header: record.header, body: record.body.into() };
                added_bytes += buffered.size();
                buffer.push(time, buffered);
            }
        }
        Ok(added_bytes)
    }
}

/// Calls `visit` for each of the kernel's records in `files`, in time order.
pub fn replay_sorted(
    mut files: Vec<UnsortedFile<'_>>,
    events: &RecordedEvents,
    mut visit: impl FnMut(MonotonicNs, PerfRecord<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = ReorderBuffer::default();
    let mut buffered_bytes = 0;
    loop {
        let unfinished = files.iter_mut().filter(|file| file.watermarks.current().is_some());
        let Some(furthest_behind) = unfinished.min_by_key(|file| file.watermarks.current()) else {
            return Ok(());
        };
        buffered_bytes += furthest_behind.read_block(events, &mut buffer)?;

        let watermarks = files.iter().filter_map(|file| file.watermarks.current());
        let mut watermark = watermarks.min().unwrap_or(MonotonicNs::MAX);
        if buffered_bytes > MAX_BUFFERED_BYTES {
            log::warn!(
                "perf's records are too far out of order to be sorted, so some may have another's \
                 command"
            );
            watermark = MonotonicNs::MAX;
        }
        // Records at the watermark go too, or a file without times would be buffered entirely.
        while let Some(timed) = buffer.pop_before(watermark + Duration::from_nanos(1)) {
            buffered_bytes -= timed.item.size();
            visit(timed.time, PerfRecord { header: timed.item.header, body: &timed.item.body })?;
        }
    }
}
