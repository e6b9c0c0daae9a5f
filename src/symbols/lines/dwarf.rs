//! [`DwarfLines`], the lines and inlined functions in DWARF. `addr2line` parses them, and is shown
//! one compilation unit at a time.

use super::file_access::FileAccess;
use super::names::Names;
use super::section::{SectionReader, StoredSection};
use super::units::UnitIndex;
use super::{FoundLines, LineResult, Probe};
use crate::binaries::{Elf, HeapSize};
use crate::format::records::LineError;
use crate::format::{MAX_SOURCE_DEPTH, OffsetSource, SourceFrame};
use crate::util::ReadAt;
use foldhash::HashMap;
use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Reader, SectionId};
use indexmap::IndexMap;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The sections that lines and the names of functions are in.
const SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// About how much memory `addr2line` keeps for each byte that it parses.
const MEMORY_PER_BYTE: usize = 4;
/// How often a unit is parsed again for one address, because it refers to yet another unit.
const MAX_RELOADS: usize = 8;

/// The sizes beyond which DWARF is not read.
#[derive(Clone, Copy, Debug)]
pub struct DwarfLimits {
    /// The compressed sections of a file together, once they are unpacked.
    pub unpacked_bytes: u64,
    /// One compilation unit.
    pub unit_bytes: usize,
    /// The memory of the parsed units that are kept, beside the one that is in use.
    pub kept_bytes: usize,
}

impl DwarfLimits {
    /// The limits of the recorder.
    pub const RECORDING: Self =
        Self { unpacked_bytes: 64 << 20, unit_bytes: 64 << 20, kept_bytes: 8 << 20 };
    /// The limits of the commands that read.
    pub const READING: Self =
        Self { unpacked_bytes: 4 << 30, unit_bytes: 2 << 30, kept_bytes: 64 << 20 };
}

/// Returns whether a file has DWARF.
pub fn has_dwarf(elf: &Elf) -> bool {
    elf.section(".debug_info").or(elf.section(".zdebug_info")).is_some()
}

/// A compilation unit that `addr2line` parses as its addresses are looked up.
struct LoadedUnit {
    context: addr2line::Context<SectionReader>,
    /// The units that the context has: this one, and those that describe what it has inlined.
    units: BTreeSet<usize>,
    heap_bytes: usize,
}

/// The DWARF of one file.
pub struct DwarfLines {
    limits: DwarfLimits,
    access: Arc<FileAccess>,
    sections: HashMap<SectionId, SectionReader>,
    unpacked_bytes: usize,
    index: UnitIndex,
    /// By their offsets. The one that was used last is at the end.
    loaded: IndexMap<usize, LoadedUnit>,
}

impl DwarfLines {
    /// Finds the sections, and unpacks those that are compressed.
    pub fn load(
        elf: &Elf,
        file: &dyn ReadAt,
        access: &Arc<FileAccess>,
        limits: DwarfLimits,
    ) -> LineResult<Self> {
        let mut stored = Vec::new();
        for id in SECTIONS {
            stored.push(StoredSection::find(elf, file, id.name())?);
        }
        let sizes = stored.iter().map(StoredSection::unpacked_size);
        let unpacked_bytes = sizes.fold(0, u64::saturating_add);
        if unpacked_bytes > limits.unpacked_bytes {
            return Err(LineError::TOO_LARGE);
        }
        let mut sections = HashMap::default();
        for (id, section) in SECTIONS.into_iter().zip(stored) {
            sections.insert(id, section.open(file, access)?);
        }
        Ok(Self {
            limits,
            access: access.clone(),
            sections,
            unpacked_bytes: unpacked_bytes as usize,
            index: UnitIndex::default(),
            loaded: IndexMap::new(),
        })
    }

    /// Adds the frames at `probes` to `found`.
    pub fn find(&mut self, probes: &[Probe], names: &mut Names, found: &mut FoundLines) {
        let dwarf = self.dwarf(None);
        if let Err(error) = self.index.complete(&dwarf, &self.access) {
            found.error = error;
            return;
        }
        let mut probes_by_unit: BTreeMap<usize, Vec<Probe>> = BTreeMap::new();
        for &probe in probes {
            if let Some(unit) = self.index.unit_of_address(probe.address) {
                probes_by_unit.entry(unit).or_default().push(probe);
            }
        }
        for (unit, probes) in probes_by_unit {
            if self.index.size_of(unit) > self.limits.unit_bytes {
                found.error = LineError::TOO_LARGE;
            } else if self.find_in_unit(unit, &probes, names, found).is_err() {
                found.error = LineError::MALFORMED;
            }
            if self.access.failure().is_some() {
                return;
            }
        }
    }

    /// Looks up addresses of one unit. If that fails the unit is dropped, because `addr2line`
    /// remembers errors, even those of a lookup that was stopped.
    fn find_in_unit(
        &mut self,
        unit: usize,
        probes: &[Probe],
        names: &mut Names,
        found: &mut FoundLines,
    ) -> gimli::Result<()> {
        let kept = self.loaded.shift_remove(&unit);
        while self.loaded_bytes() > self.limits.kept_bytes {
            self.loaded.shift_remove_index(0);
        }
        let mut loaded = match kept {
            Some(loaded) => loaded,
            None => self.load_units(BTreeSet::from([unit]))?,
        };
        for probe in probes {
            let mut reloads = 0;
            let frames = loop {
                let bytes_before = self.access.bytes_read();
                let result = frames_at(&loaded.context, probe.address, names);
                loaded.heap_bytes += (self.access.bytes_read() - bytes_before) * MEMORY_PER_BYTE;
                self.access.check().or(Err(gimli::Error::Io))?;
                match result {
                    Err(gimli::Error::NoEntryAtGivenOffset(entry)) if reloads < MAX_RELOADS => {
                        reloads += 1;
                        loaded = self.reload_with_entry(loaded, unit, entry)?;
                    }
                    _ => break result?,
                }
            };
            if !frames.is_empty() {
                found.sources.push(OffsetSource { offset: probe.offset, frames: frames.into() });
            }
        }
        self.loaded.insert(unit, loaded);
        Ok(())
    }

    fn load_units(&self, units: BTreeSet<usize>) -> gimli::Result<LoadedUnit> {
        let bytes_before = self.access.bytes_read();
        let context = addr2line::Context::from_dwarf(self.dwarf(Some(&units)))?;
        let heap_bytes = (self.access.bytes_read() - bytes_before) * MEMORY_PER_BYTE;
        Ok(LoadedUnit { context, units, heap_bytes })
    }

    /// Loads a unit again, along with the unit of an `entry` that it refers to. Link-time
    /// optimization and `dwz` make such references.
    fn reload_with_entry(
        &self,
        loaded: LoadedUnit,
        unit: usize,
        entry: u64,
    ) -> gimli::Result<LoadedUnit> {
        let LoadedUnit { context, mut units, .. } = loaded;
        drop(context);
        let count_before = units.len();
        // Where there is one such reference there are many, and each would cost a reload.
        if count_before == 1 {
            self.add_referenced_units(unit, &mut units)?;
        }
        units.extend(self.index.unit_of_entry(entry as usize));
        if units.len() == count_before {
            return Err(gimli::Error::NoEntryAtGivenOffset(entry));
        }
        self.load_units(units)
    }

    /// Adds the units that hold the names of the functions in `unit`.
    fn add_referenced_units(&self, unit: usize, units: &mut BTreeSet<usize>) -> gimli::Result<()> {
        let dwarf = self.dwarf(None);
        let header = dwarf.debug_info.header_from_offset(DebugInfoOffset(unit))?;
        let abbreviations = dwarf.abbreviations(&header)?;
        let mut entries = header.entries_raw(&abbreviations, None)?;
        while !entries.is_empty() {
            let Some(entry) = entries.read_abbreviation()? else { continue };
            if !matches!(entry.tag(), gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine) {
                entries.skip_attributes(entry.attributes())?;
                continue;
            }
            for &specification in entry.attributes() {
                let attribute = entries.read_attribute(specification)?;
                if let gimli::DW_AT_abstract_origin | gimli::DW_AT_specification = attribute.name()
                    && let AttributeValue::DebugInfoRef(target) = attribute.value()
                {
                    units.extend(self.index.unit_of_entry(target.0));
                }
            }
        }
        Ok(())
    }

    /// Returns the sections for `gimli`, with all units or with only some.
    fn dwarf(&self, only_units: Option<&BTreeSet<usize>>) -> Dwarf<SectionReader> {
        let info = &self.sections[&SectionId::DebugInfo];
        let reader_of = |id: SectionId| match (id, only_units) {
            (SectionId::DebugInfo, Some(units)) => {
                info.with_only_units(units.iter().copied().collect())
            }
            // It has an entry for every unit, and each unit knows its own ranges.
            (SectionId::DebugAranges, Some(_)) => info.emptied(),
            _ => self.sections.get(&id).cloned().unwrap_or_else(|| info.emptied()),
        };
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, std::convert::Infallible>(reader_of(id)));
        dwarf
    }

    fn loaded_bytes(&self) -> usize {
        self.loaded.values().map(|unit| unit.heap_bytes).sum()
    }
}

impl HeapSize for DwarfLines {
    fn heap_size(&self) -> usize {
        self.unpacked_bytes + self.index.heap_size() + self.loaded_bytes()
    }
}

/// Returns the frames at `address`, innermost first, or none if nothing is known of it.
fn frames_at(
    context: &addr2line::Context<SectionReader>,
    address: u64,
    names: &mut Names,
) -> gimli::Result<Vec<SourceFrame>> {
    let mut found = context.find_frames(address).skip_all_loads()?;
    let mut frames = Vec::new();
    // The name of the last frame, which is read only if another follows.
    let mut last_name: Option<SectionReader> = None;
    while let Some(frame) = found.next()? {
        if frames.len() == MAX_SOURCE_DEPTH {
            return Ok(Vec::new());
        }
        if let Some(SourceFrame { function, .. }) = frames.last_mut()
            && let Some(name) = &last_name
        {
            *function = names.intern_function(&name.to_slice()?);
        }
        last_name = frame.function.map(|function| function.name);
        let location = frame.location.as_ref();
        frames.push(SourceFrame {
            function: None,
            file: location.and_then(|location| names.intern(location.file?.as_bytes())),
            line: location.and_then(|location| location.line).unwrap_or(0),
        });
    }
    if frames == [SourceFrame::default()] {
        frames.clear();
    }
    Ok(frames)
}
