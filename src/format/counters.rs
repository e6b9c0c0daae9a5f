//! The columns of [`CounterRow`]s.

use super::records::CounterBlock;
use super::wire::{DeltaCodec, PayloadWriter, WireReader, put_varint, to_u32};
use super::{CgroupId, DecodeError};
use crate::model::{Counter, Counters, MonotonicNs, TimeSpan};

/// The most rows in one chunk. The encoder seals long before.
const MAX_ROWS: usize = 1 << 17;

/// The counters of one cgroup for some time, which may begin before its chunk does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterRow {
    pub cgroup: CgroupId,
    pub span: TimeSpan<MonotonicNs>,
    pub counters: Counters,
}

/// Returns what a counter's stored value is relative to. The peak is mostly the memory itself.
fn base_of(counter: Counter, counters: &Counters) -> u64 {
    match counter {
        Counter::MemoryPeak => counters.get(Counter::Memory).unwrap_or(0),
        _ => 0,
    }
}

/// Appends one record with `rows`, unless there are none.
pub fn write(rows: &[CounterRow], chunk_start: MonotonicNs, payload: &mut PayloadWriter) {
    if rows.is_empty() {
        return;
    }
    let mut columns = [const { Vec::new() }; 4 + Counter::ALL.len()];
    let [cgroups, ends, lengths, masks, values @ ..] = &mut columns;
    let mut cgroup_codec = DeltaCodec::default();
    let mut end_codec = DeltaCodec::starting_at(chunk_start.0);
    let mut length_codec = DeltaCodec::default();
    let mut previous_mask = 0;
    for CounterRow { cgroup, span, counters } in rows {
        put_varint(cgroups, cgroup_codec.encode(cgroup.0.into()));
        put_varint(ends, end_codec.encode(span.to.0));
        put_varint(lengths, length_codec.encode(span.to.0.saturating_sub(span.from.0)));
        put_varint(masks, (counters.known_mask() ^ previous_mask).into());
        previous_mask = counters.known_mask();
        for (counter, column) in Counter::ALL.into_iter().zip(values.iter_mut()) {
            if let Some(value) = counters.get(counter) {
                put_varint(column, value.wrapping_sub(base_of(counter, counters)));
            }
        }
    }
    payload.block(&CounterBlock { count: rows.len() as u32 }, &columns);
}

/// Decodes the body of such a record, and appends its rows. Counters of later releases are skipped.
pub fn read(
    mut body: WireReader<'_>,
    chunk_start: MonotonicNs,
    rows: &mut Vec<CounterRow>,
) -> Result<(), DecodeError> {
    let head: CounterBlock = body.fields()?;
    if rows.len() + head.count as usize > MAX_ROWS {
        return Err(DecodeError::TooLarge);
    }
    let [mut cgroups, mut ends, mut lengths, mut masks] = body.columns()?;
    let mut values: [WireReader<'_>; Counter::ALL.len()] = body.columns()?;
    let mut cgroup_codec = DeltaCodec::default();
    let mut end_codec = DeltaCodec::starting_at(chunk_start.0);
    let mut length_codec = DeltaCodec::default();
    let mut mask = 0;
    for _ in 0..head.count {
        let cgroup = CgroupId(to_u32(cgroup_codec.decode(cgroups.varint()?))?);
        let to = end_codec.decode(ends.varint()?);
        let from = to.saturating_sub(length_codec.decode(lengths.varint()?));
        mask ^= masks.varint()?;
        let mut counters = Counters::default();
        for (counter, column) in Counter::ALL.into_iter().zip(&mut values) {
            if mask >> counter as u32 & 1 != 0 {
                let value = column.varint()?.wrapping_add(base_of(counter, &counters));
                counters.set(counter, Some(value));
            }
        }
        let span = TimeSpan::new(MonotonicNs(from), MonotonicNs(to));
        rows.push(CounterRow { cgroup, span, counters });
    }
    Ok(())
}
