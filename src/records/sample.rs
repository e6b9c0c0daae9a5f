//! `PERF_RECORD_SAMPLE`, whose fields depend on the event that wrote it.

use super::{Cursor, callchain_marker, words};
use crate::model::{CgroupKey, CpuId, MonotonicNs, TaskId};
use perf_event_open_sys::bindings;

bitflags::bitflags! {
    /// The fields that an event's samples have: `sample_type`, a set of `PERF_SAMPLE_*`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SampleFields: u64 {
        const IP = bindings::PERF_SAMPLE_IP as u64;
        const TID = bindings::PERF_SAMPLE_TID as u64;
        const TIME = bindings::PERF_SAMPLE_TIME as u64;
        const ADDR = bindings::PERF_SAMPLE_ADDR as u64;
        const READ = bindings::PERF_SAMPLE_READ as u64;
        const CALLCHAIN = bindings::PERF_SAMPLE_CALLCHAIN as u64;
        const ID = bindings::PERF_SAMPLE_ID as u64;
        const CPU = bindings::PERF_SAMPLE_CPU as u64;
        const PERIOD = bindings::PERF_SAMPLE_PERIOD as u64;
        const STREAM_ID = bindings::PERF_SAMPLE_STREAM_ID as u64;
        const RAW = bindings::PERF_SAMPLE_RAW as u64;
        const BRANCH_STACK = bindings::PERF_SAMPLE_BRANCH_STACK as u64;
        const REGS_USER = bindings::PERF_SAMPLE_REGS_USER as u64;
        const STACK_USER = bindings::PERF_SAMPLE_STACK_USER as u64;
        const WEIGHT = bindings::PERF_SAMPLE_WEIGHT as u64;
        const DATA_SRC = bindings::PERF_SAMPLE_DATA_SRC as u64;
        const IDENTIFIER = bindings::PERF_SAMPLE_IDENTIFIER as u64;
        const TRANSACTION = bindings::PERF_SAMPLE_TRANSACTION as u64;
        const REGS_INTR = bindings::PERF_SAMPLE_REGS_INTR as u64;
        const PHYS_ADDR = bindings::PERF_SAMPLE_PHYS_ADDR as u64;
        const CGROUP = bindings::PERF_SAMPLE_CGROUP as u64;
        const DATA_PAGE_SIZE = bindings::PERF_SAMPLE_DATA_PAGE_SIZE as u64;
        const WEIGHT_STRUCT = bindings::PERF_SAMPLE_WEIGHT_STRUCT as u64;
    }
}

/// The parts of an event's `perf_event_attr` that decide where its records have their fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleFormat {
    pub fields: SampleFields,
    pub read_format: u64,
    pub branch_sample_type: u64,
    /// The mask of the registers in `REGS_USER`.
    pub regs_user: u64,
    /// The mask of the registers in `REGS_INTR`.
    pub regs_intr: u64,
    /// Whether sideband records end in a trailer with the task, the time and the CPU.
    pub sample_id_all: bool,
    /// The period of a sample that has no `PERIOD` field.
    pub period: u64,
    /// The most addresses that the kernel puts in a callchain, or zero if that is unknown.
    pub max_stack: u32,
}

/// One sample, which borrows its record's bytes. A field that the event lacks is zero or empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawSample<'a> {
    pub ip: u64,
    /// [`TaskId::NONE`] if the event lacks it.
    pub task: TaskId,
    pub time: MonotonicNs,
    pub cpu: Option<CpuId>,
    pub period: u64,
    pub cgroup: CgroupKey,
    /// The words of a [`Callchain`](super::Callchain).
    pub callchain: &'a [u8],
    /// Whether the callchain has reached the kernel's limit.
    pub is_callchain_cut: bool,
    /// A tracepoint's raw data.
    pub payload: &'a [u8],
    /// The user registers. Empty unless the task has 64-bit ones.
    pub user_regs: &'a [u8],
    /// The copy of the user stack, from the stack pointer up.
    pub user_stack: &'a [u8],
}

impl SampleFormat {
    /// Returns whether samples have at least one of `fields`.
    #[inline]
    pub fn has_any(&self, fields: SampleFields) -> bool {
        self.fields.intersects(fields)
    }

    /// Returns the bytes that a sample spends on `fields`, each of which must be one word long.
    #[inline]
    pub fn size_of(&self, fields: SampleFields) -> u64 {
        u64::from((self.fields & fields).bits().count_ones()) * 8
    }

    /// Decodes the body of a sample, or returns `None` if it is too short.
    ///
    /// The fields come in the order of the kernel's `perf_output_sample`, not in that of the bits.
    /// It is inlined into the loop over a ring, so that its result need not be stored.
    #[inline(always)]
    pub fn decode_sample<'a>(&self, body: &'a [u8]) -> Option<RawSample<'a>> {
        use SampleFields as F;
        let mut cursor = Cursor::new(body);
        let mut sample =
            RawSample { task: TaskId::NONE, period: self.period, ..RawSample::default() };
        self.skip(&mut cursor, F::IDENTIFIER)?;
        if self.has_any(F::IP) {
            sample.ip = cursor.u64()?;
        }
        if self.has_any(F::TID) {
            sample.task = cursor.task()?;
        }
        if self.has_any(F::TIME) {
            sample.time = cursor.time()?;
        }
        self.skip(&mut cursor, F::ADDR | F::ID | F::STREAM_ID)?;
        if self.has_any(F::CPU) {
            sample.cpu = Some(CpuId(cursor.u32()?));
            let _reserved = cursor.u32()?;
        }
        if self.has_any(F::PERIOD) {
            sample.period = cursor.u64()?;
        }
        if self.has_any(F::READ) {
            self.skip_counts(&mut cursor)?;
        }
        if self.has_any(F::CALLCHAIN) {
            let depth = cursor.u64()?;
            sample.callchain = cursor.take_words(depth)?;
            sample.is_callchain_cut = self.is_at_max_stack(sample.callchain);
        }
        if self.has_any(F::RAW) {
            let length = cursor.u32()?;
            sample.payload = cursor.take(length.into())?;
        }
        if self.has_any(F::BRANCH_STACK) {
            self.skip_branches(&mut cursor)?;
        }
        if self.has_any(F::REGS_USER) {
            sample.user_regs = read_registers(&mut cursor, self.regs_user)?;
        }
        if self.has_any(F::STACK_USER) {
            sample.user_stack = read_user_stack(&mut cursor)?;
        }
        self.skip(&mut cursor, F::WEIGHT | F::WEIGHT_STRUCT | F::DATA_SRC | F::TRANSACTION)?;
        if self.has_any(F::REGS_INTR) {
            read_registers(&mut cursor, self.regs_intr)?;
        }
        self.skip(&mut cursor, F::PHYS_ADDR)?;
        if self.has_any(F::CGROUP) {
            sample.cgroup = CgroupKey(cursor.u64()?);
            // For an exiting task, stable kernels write one zero too many after the empty copy of
            // its stack. That pushes the last field out of the record, so the recorder asks for
            // DATA_PAGE_SIZE as a spare one, and finds the cgroup in its place.
            if sample.cgroup == CgroupKey::NONE
                && self.fields.contains(F::STACK_USER | F::DATA_PAGE_SIZE)
            {
                sample.cgroup = CgroupKey(cursor.u64()?);
            }
        }
        Some(sample)
    }

    /// Returns whether a callchain has as many addresses as it may. Markers do not count.
    #[inline]
    fn is_at_max_stack(&self, callchain: &[u8]) -> bool {
        let max_stack = self.max_stack as usize;
        let is_address = |word: &u64| *word < callchain_marker::FIRST;
        max_stack != 0
            && callchain.len() / 8 >= max_stack
            && words(callchain).filter(is_address).count() == max_stack
    }

    /// Moves past those of the one-word `fields` that are present.
    #[inline]
    fn skip(&self, cursor: &mut Cursor<'_>, fields: SampleFields) -> Option<()> {
        if self.has_any(fields) {
            cursor.take(self.size_of(fields))?;
        }
        Some(())
    }

    /// Moves past a `struct read_format`.
    fn skip_counts(&self, cursor: &mut Cursor<'_>) -> Option<()> {
        let count_of = |bits: u32| u64::from((self.read_format & u64::from(bits)).count_ones());
        let is_group = count_of(bindings::PERF_FORMAT_GROUP) != 0;
        let members = if is_group { cursor.u64()? } else { 1 };
        cursor.take_words(count_of(
            bindings::PERF_FORMAT_TOTAL_TIME_ENABLED | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING,
        ))?;
        let words_each = 1 + count_of(bindings::PERF_FORMAT_ID | bindings::PERF_FORMAT_LOST);
        cursor.take_words(members.checked_mul(words_each)?)?;
        Some(())
    }

    /// Moves past a branch stack.
    fn skip_branches(&self, cursor: &mut Cursor<'_>) -> Option<()> {
        let one_if = |bit: u32| u64::from(self.branch_sample_type & u64::from(bit) != 0);
        let branches = cursor.u64()?;
        cursor.take_words(one_if(bindings::PERF_SAMPLE_BRANCH_HW_INDEX))?;
        let words_each = 3 + one_if(bindings::PERF_SAMPLE_BRANCH_COUNTERS);
        cursor.take_words(branches.checked_mul(words_each)?)?;
        Some(())
    }
}

/// Reads a set of registers, and returns their bytes if they are those of a 64-bit task.
fn read_registers<'a>(cursor: &mut Cursor<'a>, mask: u64) -> Option<&'a [u8]> {
    let abi = cursor.u64()?;
    if abi == u64::from(bindings::PERF_SAMPLE_REGS_ABI_NONE) {
        return Some(&[]);
    }
    let values = cursor.take_words(mask.count_ones().into())?;
    Some(if abi == u64::from(bindings::PERF_SAMPLE_REGS_ABI_64) { values } else { &[] })
}

/// Reads the copy of a stack, and returns the part that the kernel could fill.
fn read_user_stack<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let reserved_size = cursor.u64()?;
    if reserved_size == 0 {
        return Some(&[]);
    }
    let reserved = cursor.take(reserved_size)?;
    let filled_size = cursor.u64()?;
    Cursor::new(reserved).take(filled_size)
}
