//! The columns of [`WaitContext`]s, which are definitions, and of [`EncodedWait`]s, which are data.
//!
//! A reader gives each wait context an id among the task contexts. So a wait can pass through any
//! query as a sample of the event [`WAITS_EVENT`], whose period is the time that it stands for.

use super::records::{WaitBlock, WaitContextBlock};
use super::wire::{
    DeltaCodec, PayloadWriter, RisingIdCodec, WireReader, id_range, put_varint, to_u32,
};
use super::{ContextId, DecodeError, EncodedSample, StackId, WaitContextId};
use crate::model::{EventId, MonotonicNs, WaitState, nanos};
use std::time::Duration;

/// The event as whose samples waits are read. No file defines it.
pub const WAITS_EVENT: EventId = EventId(u32::MAX);
/// What a reader adds to the id of a wait context to get its id among the task contexts.
const CONTEXT_ID_BASE: u32 = 1 << 31;
const MILLISECOND_NS: u64 = 1_000_000;
/// The bit beside a state that stands for [`WaitContext::is_long`].
const LONG_BIT: u8 = 0x80;

/// A thread that waits, with what for and for whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WaitContext {
    pub task: ContextId,
    pub state: WaitState,
    /// Whether the thread seemed not to have run for seconds.
    pub is_long: bool,
    /// The workload that held the CPU, as a context without a pid. It is 0 if there is none.
    pub blocker: ContextId,
    /// The same for the workload that ended the wait.
    pub waker: ContextId,
}

impl WaitContextId {
    /// Returns the id that it has among the task contexts, once it has been read.
    pub fn as_context(self) -> ContextId {
        ContextId(self.0 | CONTEXT_ID_BASE)
    }

    /// Returns the wait context that a task context stands for, if it stands for one.
    pub fn of_context(context: ContextId) -> Option<Self> {
        context.0.checked_sub(CONTEXT_ID_BASE).map(Self)
    }
}

/// A wait that was drawn, with ids of its segment. Its time and weight are stored in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EncodedWait {
    pub time: MonotonicNs,
    pub context: WaitContextId,
    pub stack: StackId,
    /// The waiting time that it stands for.
    pub weight: Duration,
    /// How many drawn waits it stands for. Only a thinned segment has more than one.
    pub count: u32,
}

impl EncodedWait {
    /// Returns it as a sample of [`WAITS_EVENT`].
    pub fn as_sample(&self) -> EncodedSample<'static> {
        EncodedSample {
            time: self.time,
            context: self.context.as_context(),
            stack: self.stack,
            period: nanos(self.weight),
            payload: &[],
        }
    }
}

/// Appends one record with `contexts`, whose ids count up from `first_id`, unless there are none.
pub fn write_contexts(
    first_id: WaitContextId,
    contexts: &[WaitContext],
    payload: &mut PayloadWriter,
) {
    if contexts.is_empty() {
        return;
    }
    let [mut tasks, mut states, mut blockers, mut wakers] = [const { Vec::new() }; 4];
    let mut task_codec = DeltaCodec::default();
    for context in contexts {
        put_varint(&mut tasks, task_codec.encode(context.task.0.into()));
        states.push(context.state.0 | if context.is_long { LONG_BIT } else { 0 });
        put_varint(&mut blockers, context.blocker.0.into());
        put_varint(&mut wakers, context.waker.0.into());
    }
    let head = WaitContextBlock { first_id, count: contexts.len() as u32 };
    payload.block(&head, &[tasks, states, blockers, wakers]);
}

/// Decodes the body of such a record, and passes each context with its id to `define`.
pub fn read_contexts(
    mut body: WireReader<'_>,
    mut define: impl FnMut(WaitContextId, WaitContext) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    let head: WaitContextBlock = body.fields()?;
    let [mut tasks, mut states, mut blockers, mut wakers] = body.columns()?;
    let mut task_codec = DeltaCodec::default();
    for id in id_range(head.first_id.0, head.count)?.map(WaitContextId) {
        let state = states.byte()?;
        let context = WaitContext {
            task: ContextId(to_u32(task_codec.decode(tasks.varint()?))?),
            state: WaitState(state & !LONG_BIT),
            is_long: state & LONG_BIT != 0,
            blocker: ContextId(blockers.varint_u32()?),
            waker: ContextId(wakers.varint_u32()?),
        };
        define(id, context)?;
    }
    Ok(())
}

/// The waits of one chunk.
#[derive(Debug, Default)]
pub struct Waits {
    pub rows: Vec<EncodedWait>,
    /// The time in which none were looked for.
    pub missed: Duration,
}

impl Waits {
    /// Returns whether there is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.missed.is_zero()
    }

    /// Empties it, and keeps the memory.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.missed = Duration::ZERO;
    }

    /// Appends one record, unless it is empty.
    pub(super) fn write(&self, chunk_start: MonotonicNs, payload: &mut PayloadWriter) {
        if self.is_empty() {
            return;
        }
        let [mut times, mut contexts, mut stacks, mut weights, mut counts] =
            [const { Vec::new() }; 5];
        let mut time_codec = DeltaCodec::default();
        let mut context_codec = RisingIdCodec::default();
        let mut stack_codec = RisingIdCodec::default();
        for wait in &self.rows {
            let elapsed_ms = nanos(wait.time.since(chunk_start)) / MILLISECOND_NS;
            put_varint(&mut times, time_codec.encode(elapsed_ms));
            put_varint(&mut contexts, context_codec.encode(wait.context.0));
            put_varint(&mut stacks, stack_codec.encode(wait.stack.0));
            put_varint(&mut weights, nanos(wait.weight) / MILLISECOND_NS);
            put_varint(&mut counts, wait.count.into());
        }
        let missed_ms = nanos(self.missed) / MILLISECOND_NS;
        let head = WaitBlock { count: self.rows.len() as u32, missed_ms };
        let column_count = if self.rows.iter().all(|wait| wait.count == 1) { 4 } else { 5 };
        payload.block(&head, &[times, contexts, stacks, weights, counts][..column_count]);
    }

    /// Decodes the body of such a record, and adds what it holds.
    pub(super) fn read(
        &mut self,
        mut body: WireReader<'_>,
        chunk_start: MonotonicNs,
    ) -> Result<(), DecodeError> {
        let head: WaitBlock = body.fields()?;
        let [mut times, mut contexts, mut stacks, mut weights] = body.columns()?;
        let mut counts = body.optional_column()?;
        let mut time_codec = DeltaCodec::default();
        let mut context_codec = RisingIdCodec::default();
        let mut stack_codec = RisingIdCodec::default();
        self.missed = self.missed.saturating_add(Duration::from_millis(head.missed_ms));
        for _ in 0..head.count {
            self.rows.push(EncodedWait {
                time: chunk_start + Duration::from_millis(time_codec.decode(times.varint()?)),
                context: WaitContextId(context_codec.decode(contexts.varint()?)?),
                stack: StackId(stack_codec.decode(stacks.varint()?)?),
                weight: Duration::from_millis(weights.varint()?),
                count: counts.as_mut().map_or(Ok(1), WireReader::varint_u32)?.max(1),
            });
        }
        Ok(())
    }
}
