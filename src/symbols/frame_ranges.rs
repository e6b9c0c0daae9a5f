//! Where a binary's functions start and end, according to its call frame information.
//!
//! Stripping leaves `.eh_frame`, which has an FDE (frame description entry) for each function.

use crate::binaries::{Elf, HeapSize};
use crate::util::ReadAt;
use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, DebugFrame, EhFrame, EndianSlice,
    LittleEndian, UnwindSection,
};
use std::ops::Range;

const MAX_SECTION_BYTES: u64 = 64 << 20;
const MAX_RANGES: usize = 1 << 20;
/// A real CIE (common information entry) has a few dozen bytes, and may be parsed for each FDE.
const MAX_CIE_BYTES: usize = 1024;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// The addresses that each FDE of a binary covers, sorted by start.
#[derive(Debug, Default)]
pub struct FrameRanges(Vec<Range<u64>>);

impl FrameRanges {
    /// Reads `.eh_frame` and `.debug_frame`. What is missing or malformed has no ranges.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let mut ranges = Self::default();
        let address_bytes = if elf.is_64_bit { 8 } else { 4 };
        if let Some(section) = elf.section(".eh_frame")
            && let Ok(bytes) = section.read(file, MAX_SECTION_BYTES)
        {
            let mut frames = EhFrame::new(&bytes, LittleEndian);
            frames.set_address_size(address_bytes);
            ranges.add(&frames, &BaseAddresses::default().set_eh_frame(section.address));
        }
        if let Some(section) = elf.section(".debug_frame")
            && let Ok(bytes) = section.read(file, MAX_SECTION_BYTES)
        {
            let mut frames = DebugFrame::new(&bytes, LittleEndian);
            frames.set_address_size(address_bytes);
            ranges.add(&frames, &BaseAddresses::default());
        }
        ranges.0.sort_unstable_by_key(|range| [range.start, range.end]);
        ranges.0.shrink_to_fit();
        ranges
    }

    fn add<'a, S: UnwindSection<Bytes<'a>>>(&mut self, section: &S, bases: &BaseAddresses) {
        let mut entries = section.entries(bases);
        let mut last_cie: Option<CommonInformationEntry<Bytes<'a>>> = None;
        while self.0.len() < MAX_RANGES
            && let Ok(Some(entry)) = entries.next()
        {
            let CieOrFde::Fde(partial) = entry else { continue };
            let parsed = partial.parse(|section, bases, offset| match &last_cie {
                Some(cie) if S::Offset::from(cie.offset()) == offset => Ok(cie.clone()),
                _ => Ok(last_cie.insert(section.cie_from_offset(bases, offset)?).clone()),
            });
            let Ok(fde) = parsed else { return };
            if fde.cie().entry_len() > MAX_CIE_BYTES {
                return;
            }
            // In `.debug_frame`, a function that the linker has dropped is left at address 0.
            if fde.initial_address() != 0 && fde.initial_address() < fde.end_address() {
                self.0.push(fde.initial_address()..fde.end_address());
            }
        }
    }

    /// Returns the range that holds `address`.
    pub fn range_at(&self, address: u64) -> Option<Range<u64>> {
        let after = self.0.partition_point(|range| range.start <= address);
        self.0[..after].last().filter(|range| range.contains(&address)).cloned()
    }

    /// Returns the start of the first range above `address`.
    pub fn next_start(&self, address: u64) -> Option<u64> {
        Some(self.0.get(self.0.partition_point(|range| range.start <= address))?.start)
    }
}

impl HeapSize for FrameRanges {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.0)
    }
}
