//! All that one binary says about its frames.

use super::arch::{HAS_LINK_REGISTER, link_register_rule};
use super::cfi::{Cfi, CfiSection};
use super::go::GoFrames;
use super::rule::{InferredFrame, InferredRule, UnwindRule};
use crate::binaries::{Elf, HeapSize, read_exact};
use crate::format::records::LoadSegment;
use crate::util::ReadAt;
use gimli::UnwindContext;
use std::ops::Range;

/// The unwind tables of one binary, in memory. What is missing or malformed has no rules.
#[derive(Debug)]
pub struct UnwindTable {
    loads: Vec<LoadSegment>,
    go: GoFrames,
    /// Whether it has code of a Go whose table is not read, but which keeps frame pointers.
    has_old_go: bool,
    eh_frame: Cfi,
    debug_frame: Cfi,
    /// The address of the last byte of the call by which musl starts a thread.
    thread_start: Option<u64>,
    /// The addresses of the PLT, on an architecture whose stubs have no frame at all.
    frameless_stubs: Vec<Range<u64>>,
}

impl HeapSize for UnwindTable {
    fn heap_size(&self) -> usize {
        self.go.heap_size() + self.eh_frame.heap_size() + self.debug_frame.heap_size()
    }
}

/// Returns the address of the last byte of the call in musl's `__clone`, if the binary has that.
///
/// Where musl is built with tables, that of `__clone` gives a new thread a caller that it has not.
fn find_musl_thread_start(elf: &Elf, file: &dyn ReadAt) -> Option<u64> {
    /// `xor %ebp, %ebp; pop %rdi; call *%r9`.
    const CODE: &[u8] = b"\x31\xed\x5f\x41\xff\xd1";
    /// The C library is linked last, and is smaller than this.
    const MAX_SEARCH_BYTES: u64 = 1 << 20;
    let can_hold_musl = elf.machine == object::elf::EM_X86_64
        && elf.entry != 0
        && elf.section(".interp").is_none()
        && elf.section(".gnu.version_r").is_none();
    let text = elf.section(".text").filter(|_| can_hold_musl)?;
    let skipped = text.size.saturating_sub(MAX_SEARCH_BYTES);
    let bytes =
        read_exact(file, text.offset.checked_add(skipped)?, text.size - skipped, MAX_SEARCH_BYTES)
            .ok()?;
    let last_byte = memchr::memmem::find(&bytes, CODE)? + CODE.len() - 1;
    text.address.checked_add(skipped + last_byte as u64)
}

impl UnwindTable {
    /// Reads Go's table, `.eh_frame` and `.debug_frame`.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Self {
        let go = GoFrames::load(elf, file);
        let stubs = [".plt", ".plt.got", ".iplt"].into_iter().filter_map(|name| elf.section(name));
        Self {
            loads: elf.loads.clone(),
            thread_start: if elf.is_go() { None } else { find_musl_thread_start(elf, file) },
            has_old_go: go.is_none() && elf.is_go(),
            eh_frame: Cfi::load(elf, file, CfiSection::EhFrame),
            // That of a Go binary only repeats its table.
            debug_frame: match go {
                Some(_) => Cfi::default(),
                None => Cfi::load(elf, file, CfiSection::DebugFrame),
            },
            go: go.unwrap_or_default(),
            frameless_stubs: stubs
                .filter(|_| HAS_LINK_REGISTER)
                .map(|section| section.address..section.address.saturating_add(section.size))
                .collect(),
        }
    }

    /// Returns the address of the file that is at `offset`.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        LoadSegment::address_of(&self.loads, offset)
    }

    /// Returns the rule for the instruction at an address of the file.
    pub fn rule_at(&self, address: u64, context: &mut UnwindContext<usize>) -> Option<UnwindRule> {
        if let Some(rule) = self.go.rule_at(address) {
            return Some(UnwindRule::Go(rule));
        }
        if self.thread_start == Some(address) {
            return Some(UnwindRule::Inferred(InferredRule {
                frame: InferredFrame::Outermost,
                ends_call: true,
            }));
        }
        for cfi in [&self.eh_frame, &self.debug_frame] {
            if let Some(rule) = cfi.rule_at(address, context) {
                return Some(UnwindRule::Cfi(rule));
            }
        }
        if self.frameless_stubs.iter().any(|stubs| stubs.contains(&address)) {
            return Some(UnwindRule::Cfi(link_register_rule()));
        }
        self.has_old_go.then_some(UnwindRule::FramePointer)
    }

    /// Returns the addresses of the function that has `address`, by its entry in a DWARF table.
    pub fn function_range(&self, address: u64) -> Option<Range<u64>> {
        let mut ranges = self.eh_frame.covered_ranges().chain(self.debug_frame.covered_ranges());
        ranges.find(|range| range.contains(&address))
    }

    /// Returns the parts of `code` that have no rules, in order.
    pub fn uncovered_ranges(&self, mut code: Vec<Range<u64>>) -> Vec<Range<u64>> {
        let mut covered: Vec<Range<u64>> = self.go.covered_ranges().collect();
        covered.extend(self.eh_frame.covered_ranges().chain(self.debug_frame.covered_ranges()));
        covered.sort_unstable_by_key(|range| range.start);
        code.sort_unstable_by_key(|range| range.start);

        let mut covered = covered.into_iter().peekable();
        let mut uncovered = Vec::new();
        let mut position = 0;
        for Range { start, end } in code {
            position = position.max(start);
            while let Some(next) = covered.next_if(|next| next.start < end) {
                uncovered.push(position..next.start);
                position = position.max(next.end);
            }
            uncovered.push(position..end);
            position = position.max(end);
        }
        uncovered.retain(|range| !range.is_empty());
        uncovered
    }
}
