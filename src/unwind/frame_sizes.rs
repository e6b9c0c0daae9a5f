//! The sizes of frames that a table describes by the frame pointer.
//!
//! /proc gives only the stack pointer and the program counter of a blocked thread. Where a walk
//! then needs the frame pointer, and no callee has saved it, the function's machine code tells how
//! far above the stack pointer it is.

use super::inference::depth_at;
use super::{Blocked, Prerequisite, UnwindTable};
use crate::binaries::{OpenBinary, PinnedBinary};
use crate::model::MonotonicNs;
use crate::util::lock;
use foldhash::HashMap;
use std::sync::{Arc, Mutex};

/// With more than this, all are forgotten.
const MAX_ENTRIES: usize = 20_000;

/// The depths of the stack at some instructions, by their binaries' content hashes and offsets.
/// One that has been requested and not found is `None`.
#[derive(Default)]
pub struct FrameSizes(Mutex<HashMap<(u64, u64), Option<u32>>>);

impl FrameSizes {
    /// Returns how far the return address is above the stack pointer at an offset of a binary.
    pub fn get(
        &self,
        binary: &Arc<PinnedBinary>,
        offset: u64,
        now: MonotonicNs,
    ) -> Result<Option<u32>, Blocked> {
        let mut sizes = lock(&self.0);
        if let Some(&size) = sizes.get(&(binary.content_hash(), offset)) {
            return Ok(size);
        }
        if sizes.len() >= MAX_ENTRIES {
            sizes.clear();
        }
        sizes.insert((binary.content_hash(), offset), None);
        Err(Blocked::Needs(Prerequisite::FrameSize { binary: binary.clone(), offset, since: now }))
    }

    /// Works out what [`Self::get`] returns. This may hang, so it is for workers.
    pub fn load(&self, binary: &PinnedBinary, open: &OpenBinary, table: &UnwindTable, offset: u64) {
        let size = table.address_of(offset).and_then(|address| {
            depth_at(&open.elf, &open.file, &table.function_range(address)?, address)
        });
        lock(&self.0).insert((binary.content_hash(), offset), size);
    }
}
