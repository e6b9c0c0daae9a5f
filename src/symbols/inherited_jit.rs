//! Naming JIT code that a forked child has from its parent, by the lines that the parent's perf map
//! had at the fork.
//!
//! Such a line counts only where the child has neither mapped other memory nor written a line of
//! its own. The same goes for each process between the two, if the code is an earlier ancestor's.

use super::ResolvedSymbols;
use super::jit::apply_peeks;
use super::perf_map::PerfMap;
use crate::binaries::{MapAtFork, OpenFile, PerfMapLocation};
use crate::format::Function;
use crate::model::MonotonicNs;
use crate::sys::clock;
use crate::util::ReadAt;
use foldhash::HashMap;
use std::io;
use std::ops::Range;

const MAX_REMEMBERED_FUNCTIONS: usize = 1 << 16;

/// The first `size` bytes of a file.
struct Prefix<'a> {
    file: &'a OpenFile,
    size: u64,
}

impl ReadAt for Prefix<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let size = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        self.file.read_at(&mut buffer[..size], offset)
    }
}

/// A name that an ancestor's line has given.
#[derive(Debug)]
struct GivenName {
    addresses: Range<u64>,
    checksum: u32,
}

/// The lines that one process has inherited, and the names that they have given.
#[derive(Debug, Default)]
pub struct InheritedLines {
    /// The parent's map first, up to the first whose state at the fork is unknown.
    maps: Option<Vec<PerfMap>>,
    /// Those of the current binary, by start.
    given: HashMap<u64, GivenName>,
    /// When the process had replaced inherited code with a function of its own, by start.
    replaced_by: HashMap<u64, MonotonicNs>,
    /// Whether a sample in memory that the process has mapped itself may be from before that.
    distrusts_own_mappings: bool,
}

/// One round of lookups in [`InheritedLines`], with the ancestors' files open.
pub struct Lookup<'a> {
    lines: &'a mut InheritedLines,
    location: &'a PerfMapLocation,
    files: Vec<Option<OpenFile>>,
}

/// Returns the process of `location`, its parent and so on, as far as their forks are known.
fn lineage(location: &PerfMapLocation) -> impl Iterator<Item = &PerfMapLocation> {
    std::iter::successors(Some(location), |child| Some(&*child.fork()?.parent))
}

/// Reads the lines that the parent of `child` had written by the fork.
fn read_parents_map(child: &PerfMapLocation, file: Option<&OpenFile>) -> Option<PerfMap> {
    let fork = child.fork()?;
    let mut map = PerfMap::default();
    match &fork.parents_map {
        MapAtFork::Absent => {}
        MapAtFork::Unknown => return None,
        MapAtFork::Present(peek) => {
            let file = file.filter(|&file| peek.tail.is_intact_in(file))?;
            let written_by = clock::latest_time_of_file_stamp(peek.mtime);
            apply_peeks(&mut map, &fork.parent, None, file, written_by);
            map.refresh(&Prefix { file, size: peek.tail.end }, written_by).ok()?;
        }
    }
    Some(map)
}

impl InheritedLines {
    /// Forgets the names of the previous binary.
    pub fn begin_binary(&mut self) {
        self.given.clear();
    }

    /// Withdraws the names whose code the process may have replaced. `own_map` is `None` if its
    /// own map cannot be read.
    pub fn withdraw_replaced(
        &mut self,
        location: &PerfMapLocation,
        own_map: Option<&PerfMap>,
        symbols: &mut ResolvedSymbols,
    ) {
        let is_replaced = |_: &u64, given: &mut GivenName| {
            location.has_mapped_anew(given.addresses.start)
                || own_map
                    .is_none_or(|map| map.contradicts(given.addresses.clone(), given.checksum))
        };
        for (_, given) in self.given.extract_if(is_replaced) {
            symbols.has_code_changed = true;
            symbols.withdraw(given.addresses);
        }
    }

    /// Returns lines of which nothing is known, since no ancestor's map can be trusted.
    pub fn unknown() -> Self {
        Self { maps: Some(Vec::new()), ..Self::default() }
    }

    /// Notes that the process has run inherited code, where it may have mapped its own since.
    pub fn distrust_own_mappings(&mut self) {
        self.distrusts_own_mappings = true;
    }

    /// Opens the maps of the ancestors of the process of `location`.
    pub fn open<'a>(&'a mut self, location: &'a PerfMapLocation) -> Lookup<'a> {
        let open = |ancestor: &PerfMapLocation| OpenFile::new(ancestor.find_map()?).ok();
        let files: Vec<Option<OpenFile>> = lineage(location).skip(1).map(open).collect();
        self.maps.get_or_insert_with(|| {
            let children = lineage(location).zip(&files);
            children.map_while(|(child, file)| read_parents_map(child, file.as_ref())).collect()
        });
        Lookup { lines: self, location, files }
    }
}

impl Lookup<'_> {
    /// Returns the inherited function at `address`.
    fn function_at(&mut self, address: u64) -> Option<Function> {
        let maps = self.lines.maps.iter_mut().flatten().zip(&self.files);
        for (child, (map, file)) in lineage(self.location).zip(maps) {
            if child.has_mapped_anew(address) {
                return None;
            }
            if map.has_line_at(address) {
                let file = file.as_ref()?;
                let function = map.function_at(address, child.started(), file)?;
                let is_ambiguous = child.fork()?.parent.is_ambiguous(address, file.stat());
                return (!function.name.is_empty() && !is_ambiguous).then_some(function);
            }
        }
        None
    }

    /// Returns whether `address` is known to hold no function of an ancestor's.
    fn lacks_inherited_code(&mut self, address: u64) -> bool {
        let mut maps = self.lines.maps.iter_mut().flatten();
        for (generation, child) in lineage(self.location).enumerate() {
            let is_first_ancestor = generation > 0 && child.fork().is_none();
            let is_trusted = generation > 0 || !self.lines.distrusts_own_mappings;
            if is_first_ancestor || (is_trusted && child.has_mapped_anew(address)) {
                break;
            }
            if maps.next().is_none_or(|map| map.has_line_at(address)) {
                return false;
            }
        }
        true
    }

    /// Adds the inherited function at `address` to `symbols`, and returns whether there is one.
    pub fn name(&mut self, address: u64, own_map: &PerfMap, symbols: &mut ResolvedSymbols) -> bool {
        let Some(function) = self.function_at(address) else { return false };
        let addresses = function.start..function.start + function.size;
        let checksum = crc32fast::hash(&function.name);
        let given = &mut self.lines.given;
        if own_map.contradicts(addresses.clone(), checksum)
            || given.len() >= MAX_REMEMBERED_FUNCTIONS
        {
            return false;
        }
        given.insert(function.start, GivenName { addresses, checksum });
        symbols.add(function);
        true
    }

    /// Returns whether samples at `address` from `since` on may have run inherited code, and not
    /// the process's `own` function, whose line was written by `written_at`.
    pub fn may_precede(
        &mut self,
        address: u64,
        own: &Function,
        since: MonotonicNs,
        written_at: MonotonicNs,
    ) -> bool {
        let may_differ = match self.function_at(address) {
            Some(inherited) => inherited.name != own.name,
            None => !self.lacks_inherited_code(address),
        };
        if !may_differ {
            return false;
        }
        let replaced_by = &mut self.lines.replaced_by;
        replaced_by.len() >= MAX_REMEMBERED_FUNCTIONS
            || since < *replaced_by.entry(own.start).or_insert(written_at)
    }
}
