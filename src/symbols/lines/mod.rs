//! Finding the source lines and inlined functions at some offsets of an ELF file.
//!
//! [`LineTables`] does that for one file, from Go's own table or else from DWARF. It reads only the
//! parts that the offsets need, and holds no descriptor between lookups. The recorder uses it
//! through the [`LineResolver`], which adds a cache and budgets.

mod budget;
mod dwarf;
mod file_access;
mod go;
mod names;
mod resolver;
mod section;
#[cfg(test)]
mod tests;
mod units;

pub use dwarf::{DwarfLimits, has_dwarf};
pub use file_access::{SharedFile, StopCheck};
pub use resolver::{LineAnswer, LineRequest, LineResolver, LineResponse};

use crate::binaries::{Elf, HeapSize};
use crate::format::OffsetSource;
use crate::format::records::{LineError, LoadSegment};
use crate::util::ReadAt;
use dwarf::DwarfLines;
use file_access::FileAccess;
use go::GoLines;
use names::Names;
use std::sync::Arc;

/// A result whose error is the reason why addresses have no lines.
type LineResult<T> = Result<T, LineError>;

/// An offset to look up, with the address that the debug information has for it.
#[derive(Clone, Copy)]
struct Probe {
    offset: u64,
    address: u64,
}

/// The result of [`LineTables::find`].
#[derive(Debug, Default)]
pub struct FoundLines {
    /// The offsets that have lines.
    pub sources: Vec<OffsetSource>,
    /// Why others may lack theirs. Without an error, the file has none for them.
    pub error: LineError,
}

/// Returns whether a file has a table that [`LineTables`] can read.
pub fn has_lines(elf: &Elf) -> bool {
    elf.is_go() || has_dwarf(elf)
}

/// What has been parsed of one file's debug information.
pub struct LineTables {
    limits: DwarfLimits,
    access: Arc<FileAccess>,
    names: Names,
    /// The outer `None` means that it has not been looked for.
    go: Option<Option<GoLines>>,
    dwarf: Option<LineResult<DwarfLines>>,
}

impl LineTables {
    /// Creates tables that have read nothing yet.
    pub fn new(limits: DwarfLimits) -> Self {
        Self { limits, access: Arc::default(), names: Names::default(), go: None, dwarf: None }
    }

    /// Returns the frames at `offsets` of a binary that has these `loads`.
    ///
    /// `file` is that binary or its debug file, with the same contents at every call. `check` is
    /// called often, and can end the lookup early.
    pub fn find(
        &mut self,
        elf: &Elf,
        file: SharedFile,
        loads: &[LoadSegment],
        offsets: &[u64],
        check: StopCheck,
    ) -> FoundLines {
        let to_probe = |&offset: &u64| {
            Some(Probe { offset, address: LoadSegment::address_of(loads, offset)? })
        };
        let mut probes: Vec<Probe> = offsets.iter().filter_map(to_probe).collect();
        probes.sort_unstable_by_key(|probe| probe.address);

        let access = self.access.clone();
        let _opened = access.open(file.clone(), check);
        let mut found = FoundLines::default();
        let go = self.go.get_or_insert_with(|| GoLines::load(elf, &*file));
        if let Some(go) = go {
            // What is left is C code that was linked with it.
            probes = go.find(&*file, &access, probes, &mut self.names, &mut found);
        }
        if !probes.is_empty() && has_dwarf(elf) && access.failure().is_none() {
            self.find_in_dwarf(elf, &*file, &probes, &mut found);
        }
        found.error = access.failure().unwrap_or(found.error);
        found.sources.sort_unstable_by_key(|source| source.offset);
        found
    }

    fn find_in_dwarf(
        &mut self,
        elf: &Elf,
        file: &dyn ReadAt,
        probes: &[Probe],
        found: &mut FoundLines,
    ) {
        let load = || DwarfLines::load(elf, file, &self.access, self.limits);
        match self.dwarf.get_or_insert_with(load) {
            Ok(dwarf) => dwarf.find(probes, &mut self.names, found),
            // The file is not at fault, so the next lookup tries again.
            Err(_) if self.access.failure().is_some() => self.dwarf = None,
            Err(error) => found.error = *error,
        }
    }
}

impl HeapSize for LineTables {
    fn heap_size(&self) -> usize {
        let go = self.go.iter().flatten().map(GoLines::heap_size);
        let dwarf = self.dwarf.iter().flatten().map(DwarfLines::heap_size);
        go.chain(dwarf).sum::<usize>() + self.names.heap_size()
    }
}
