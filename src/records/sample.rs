//! `PERF_RECORD_SAMPLE`, whose fields depend on the event that wrote it.

use super::{Cursor, NO_TASK};

/// `PERF_SAMPLE_*`.
pub mod field {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const WEIGHT: u64 = 1 << 14;
    pub const DATA_SRC: u64 = 1 << 15;
    pub const IDENTIFIER: u64 = 1 << 16;
    pub const TRANSACTION: u64 = 1 << 17;
    pub const REGS_INTR: u64 = 1 << 18;
    pub const PHYS_ADDR: u64 = 1 << 19;
    pub const CGROUP: u64 = 1 << 21;
    pub const DATA_PAGE_SIZE: u64 = 1 << 22;
    pub const WEIGHT_STRUCT: u64 = 1 << 24;
}

/// The markers that divide a call chain.
pub mod context {
    /// This value and all above it are markers, not addresses.
    pub const FIRST: u64 = -4095_i64 as u64;
    pub const KERNEL: u64 = -128_i64 as u64;
    pub const USER: u64 = -512_i64 as u64;
    pub const GUEST: u64 = -2048_i64 as u64;
}

const REGS_ABI_64: u64 = 2;
const BRANCH_HARDWARE_INDEX: u64 = 1 << 17;
const BRANCH_COUNTERS: u64 = 1 << 19;

/// The parts of an event's attributes that decide where its records keep their fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub fields: u64,
    pub read_format: u64,
    pub branch_type: u64,
    pub user_registers: u64,
    pub interrupt_registers: u64,
    /// `sample_id_all`: records other than samples end in a trailer.
    pub trailer: bool,
    /// The weight of a sample that has no period field.
    pub period: u64,
}

/// One sample, borrowing the record's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RawSample<'a> {
    pub ip: u64,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: Option<u32>,
    pub period: u64,
    /// Zero if the event does not ask for it.
    pub cgroup: u64,
    pub chain: &'a [u8],
    pub payload: &'a [u8],
    /// Empty unless the task has 64-bit user registers.
    pub registers: &'a [u8],
    pub stack: &'a [u8],
}

impl Layout {
    #[inline]
    pub fn has(&self, field: u64) -> bool {
        self.fields & field != 0
    }

    /// The bytes taken by those of `fields` that are present, each being one word.
    #[inline]
    pub fn size_of(&self, fields: u64) -> u64 {
        u64::from((self.fields & fields).count_ones()) * 8
    }

    #[inline]
    fn word(&self, cursor: &mut Cursor<'_>, field: u64, absent: u64) -> Option<u64> {
        if self.has(field) { cursor.u64() } else { Some(absent) }
    }

    /// Decodes a sample's body. The order is that of the kernel's `perf_output_sample`, not of the bits.
    #[inline]
    pub fn sample<'a>(&self, body: &'a [u8]) -> Option<RawSample<'a>> {
        let mut cursor = Cursor::new(body);
        let mut sample = RawSample { pid: NO_TASK, tid: NO_TASK, ..RawSample::default() };
        self.word(&mut cursor, field::IDENTIFIER, 0)?;
        sample.ip = self.word(&mut cursor, field::IP, 0)?;
        if self.has(field::TID) {
            (sample.pid, sample.tid) = (cursor.u32()?, cursor.u32()?);
        }
        sample.time = self.word(&mut cursor, field::TIME, 0)?;
        if self.has(field::ADDR | field::ID | field::STREAM_ID) {
            cursor.take(self.size_of(field::ADDR | field::ID | field::STREAM_ID))?;
        }
        if self.has(field::CPU) {
            sample.cpu = Some(cursor.u32()?);
            cursor.u32()?;
        }
        sample.period = self.word(&mut cursor, field::PERIOD, self.period)?;
        if self.has(field::READ) {
            self.skip_counts(&mut cursor)?;
        }
        if self.has(field::CALLCHAIN) {
            let depth = cursor.u64()?;
            sample.chain = cursor.take_words(depth)?;
        }
        if self.has(field::RAW) {
            let length = cursor.u32()?;
            sample.payload = cursor.take(length.into())?;
        }
        if self.has(field::BRANCH_STACK) {
            self.skip_branches(&mut cursor)?;
        }
        if self.has(field::REGS_USER) {
            sample.registers = registers(&mut cursor, self.user_registers)?;
        }
        if self.has(field::STACK_USER) {
            let reserved = cursor.u64()?;
            if reserved != 0 {
                let stack = cursor.take(reserved)?;
                sample.stack = Cursor::new(stack).take(cursor.u64()?)?;
            }
        }
        const BEFORE_REGISTERS: u64 =
            field::WEIGHT | field::WEIGHT_STRUCT | field::DATA_SRC | field::TRANSACTION;
        if self.has(BEFORE_REGISTERS | field::REGS_INTR | field::PHYS_ADDR) {
            cursor.take(self.size_of(BEFORE_REGISTERS))?;
            if self.has(field::REGS_INTR) {
                registers(&mut cursor, self.interrupt_registers)?;
            }
            cursor.take(self.size_of(field::PHYS_ADDR))?;
        }
        sample.cgroup = self.word(&mut cursor, field::CGROUP, 0)?;
        // For an exiting task, stable kernels write a zero too many after the empty copy of its stack. That pushes
        // the record's last field out of it, so the recorder asks for a spare one.
        if sample.cgroup == 0
            && self.has(field::STACK_USER)
            && self.has(field::CGROUP)
            && self.has(field::DATA_PAGE_SIZE)
        {
            sample.cgroup = cursor.u64()?;
        }
        Some(sample)
    }

    fn skip_counts(&self, cursor: &mut Cursor<'_>) -> Option<()> {
        const TIMES: u64 = 0b11;
        const ID_AND_LOST: u64 = 0b1_0100;
        const GROUP: u64 = 0b1000;
        let members = if self.read_format & GROUP == 0 { 1 } else { cursor.u64()? };
        cursor.take_words((self.read_format & TIMES).count_ones().into())?;
        let each = 1 + u64::from((self.read_format & ID_AND_LOST).count_ones());
        cursor.take_words(members.checked_mul(each)?).map(drop)
    }

    fn skip_branches(&self, cursor: &mut Cursor<'_>) -> Option<()> {
        let count = cursor.u64()?;
        cursor.take_words(u64::from(self.branch_type & BRANCH_HARDWARE_INDEX != 0))?;
        let each = 3 + u64::from(self.branch_type & BRANCH_COUNTERS != 0);
        cursor.take_words(count.checked_mul(each)?).map(drop)
    }
}

fn registers<'a>(cursor: &mut Cursor<'a>, mask: u64) -> Option<&'a [u8]> {
    let abi = cursor.u64()?;
    let values = cursor.take_words(if abi == 0 { 0 } else { mask.count_ones().into() })?;
    Some(if abi == REGS_ABI_64 { values } else { &[] })
}
