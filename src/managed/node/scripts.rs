//! Where the lines of a process's scripts end: the cache of [`Scripts`].
//!
//! V8 knows a function's place only as a position in its script's text. That text is read a part at
//! a time, and only its line ends are kept.

use super::heap::{Heap, small_integer};
use foldhash::HashMap;

const SOURCE: usize = 8;
const LINE_OFFSET: usize = 24;
const ID: usize = 64;
/// How many characters are read for one sample.
const CHARACTERS_PER_SAMPLE: usize = 128 << 10;
/// How many are read at once beyond the one that is asked for.
const READ_AHEAD: usize = 8 << 10;
/// Functions after this many lines of a script have none.
const MAX_LINES: usize = 400_000;

/// What tells a script from others. Each worker thread has its own numbers, so the size counts too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScriptId {
    number: i32,
    character_count: usize,
}

/// The part of a script that has been read.
#[derive(Default)]
struct Lines {
    ends: Vec<u32>,
    character_count: usize,
}

/// The scripts in which functions have been named.
#[derive(Default)]
pub struct Scripts {
    lines: HashMap<ScriptId, Lines>,
    characters_left: usize,
    heap_bytes: usize,
}

impl ScriptId {
    /// Reads it from the script at `script`.
    pub fn read(heap: &mut Heap<'_>, script: u64) -> Option<Self> {
        let source = heap.characters(heap.field(script, SOURCE)?);
        Some(Self {
            number: small_integer(heap.field(script, ID)?)?,
            character_count: source.map_or(0, |source| source.count),
        })
    }
}

impl Scripts {
    /// Renews the allowance for reading. It is called once for each sample.
    pub fn begin_reading(&mut self) {
        self.characters_left = CHARACTERS_PER_SAMPLE;
    }

    /// Returns about how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes + self.lines.len() * size_of::<(ScriptId, Lines)>()
    }

    /// Returns the line of a position in a script, which is 0 if it cannot be known, or `None` if
    /// this sample's allowance does not reach that far.
    pub fn line_of(
        &mut self,
        heap: &mut Heap<'_>,
        script: u64,
        id: ScriptId,
        position: u32,
    ) -> Option<u32> {
        let lines = self.lines.entry(id).or_default();
        let wanted = position as usize;
        if lines.character_count < wanted {
            if wanted > id.character_count || lines.ends.len() >= MAX_LINES {
                return Some(0);
            }
            let start = lines.character_count;
            let count =
                ((wanted + READ_AHEAD).min(id.character_count) - start).min(self.characters_left);
            self.characters_left -= count;
            let source = heap.characters(heap.field(script, SOURCE)?)?;
            let region = source.region(start, count);
            let data = heap.memory.bytes(region.address, 0, region.size)?;
            let earlier_count = lines.ends.len();
            let is_line_end = |&offset: &usize| {
                source.char_bytes == 1 || (offset.is_multiple_of(2) && data[offset + 1] == 0)
            };
            let ends = memchr::memchr_iter(b'\n', &data).filter(is_line_end);
            lines.ends.extend(ends.map(|offset| (start + offset / source.char_bytes) as u32));
            lines.character_count += count;
            self.heap_bytes += (lines.ends.len() - earlier_count) * size_of::<u32>();
        }
        let first_line = small_integer(heap.field(script, LINE_OFFSET)?)?.saturating_add(1);
        let line = lines.ends.partition_point(|&end| end < position) as u32;
        (wanted <= lines.character_count).then(|| line.saturating_add_signed(first_line))
    }
}
