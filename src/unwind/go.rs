//! The size of the frame at each instruction of Go code, from the `pcsp` tables of Go 1.18 and
//! later. Go's own tracebacks use them, so they also cover assembly and survive stripping.

use super::rule::{GoFunctionKind, GoRule};
use crate::binaries::{Elf, HeapSize};
use crate::symbols::{GoFunction, GoTable, go_value_runs};
use crate::util::ReadAt;
use foldhash::HashMap;
use std::ops::Range;

const MAX_ROWS: usize = 1 << 22;
/// The bits of `_func.flag`.
const TOP_FRAME: u8 = 1;
const WRITES_STACK_POINTER: u8 = 2;

/// The instructions from `start` up to the next row.
#[derive(Clone, Copy, Debug)]
struct Row {
    /// The distance from the first function.
    start: u32,
    /// In words. A frame that is larger than any copy of the stack needs no exact size.
    frame_words: u16,
    /// `None` where the table says nothing, as for C code.
    kind: Option<GoFunctionKind>,
}

/// A function that has a neighbour. See [`GoRule::neighbour`].
#[derive(Debug)]
struct Neighbour {
    function_start: u64,
    address: u64,
}

/// The frame sizes of one Go binary. The default has none.
#[derive(Debug, Default)]
pub struct GoFrames {
    base: u64,
    rows: Vec<Row>,
    /// Sorted.
    neighbours: Vec<Neighbour>,
}

impl HeapSize for GoFrames {
    fn heap_size(&self) -> usize {
        size_of_val(&*self.rows) + size_of_val(&*self.neighbours)
    }
}

/// Returns the name of the function that the runtime's closure `name` is written in.
fn closure_parent(name: &str) -> Option<&str> {
    let (parent, number) = name.rsplit_once(".func")?;
    (name.starts_with("runtime.") && number.parse::<u32>().is_ok()).then_some(parent)
}

fn kind_of(name: &str, flags: u8) -> GoFunctionKind {
    match name {
        // These start a system stack, and the goroutine that called them may run on elsewhere.
        "runtime.mcall" | "runtime.morestack" => GoFunctionKind::Outermost,
        // Go's tracebacks stop there, but the kernel's signal frame follows.
        "runtime.sigtramp" => GoFunctionKind::Plain,
        "runtime.sigreturn" | "runtime.sigreturn__sigaction" => GoFunctionKind::SignalReturn,
        "runtime.asyncPreempt" | "runtime.sigpanic" | "runtime.sigpanic0" => {
            GoFunctionKind::Injected
        }
        _ if flags & TOP_FRAME != 0 => GoFunctionKind::Outermost,
        _ if flags & WRITES_STACK_POINTER != 0 => GoFunctionKind::SwitchesStack,
        _ if name.contains("._Cfunc_") || name.contains("._C2func_") => GoFunctionKind::CgoStub,
        _ if closure_parent(name).is_some() => GoFunctionKind::Closure,
        _ => GoFunctionKind::Plain,
    }
}

impl GoFrames {
    /// Reads the table of a Go binary. Returns `None` if it has none that is new enough.
    pub fn load(elf: &Elf, file: &dyn ReadAt) -> Option<Self> {
        let table = GoTable::read(elf, file)?.ok()?;
        let values = table.read_value_tables(file)?;
        let names = table.read_names(file)?;
        let name_of = |function: &GoFunction| {
            let rest = names.get(function.name_offset as usize..).unwrap_or_default();
            let name = &rest[..rest.len().min(256)];
            str::from_utf8(crate::util::text::until_nul(name)).unwrap_or_default()
        };
        let runtime_functions: HashMap<&str, u64> = table
            .functions
            .iter()
            .map(|function| (name_of(function), function.start))
            .filter(|(name, _)| name.starts_with("runtime."))
            .collect();

        let mut frames = Self { base: table.functions.first()?.start, ..Self::default() };
        for function in &table.functions {
            let name = name_of(function);
            let mut kind = kind_of(name, function.flags);
            let neighbour_name = match kind {
                GoFunctionKind::CgoStub => Some("runtime.cgocall"),
                _ => closure_parent(name),
            };
            if let Some(&address) = neighbour_name.and_then(|name| runtime_functions.get(name)) {
                frames.neighbours.push(Neighbour { function_start: function.start, address });
            } else if matches!(kind, GoFunctionKind::Closure | GoFunctionKind::CgoStub) {
                kind = GoFunctionKind::Plain;
            }
            frames.add_function(function, kind, &values, table.instruction_bytes())?;
        }
        frames.rows.shrink_to_fit();
        Some(frames)
    }

    fn add_function(
        &mut self,
        function: &GoFunction,
        kind: GoFunctionKind,
        values: &[u8],
        instruction_bytes: u64,
    ) -> Option<()> {
        let start = u32::try_from(function.start.checked_sub(self.base)?).ok()?;
        let mut covered = 0;
        for run in go_value_runs(values, function.frame_sizes, instruction_bytes) {
            if covered >= function.size || self.rows.len() > MAX_ROWS {
                break;
            }
            let is_valid = run.value >= 0 && run.value % 8 == 0;
            let frame_words = u16::try_from(run.value / 8).unwrap_or(u16::MAX);
            // A handler's return address is looked up one byte early.
            let is_early = kind == GoFunctionKind::SignalReturn && covered == 0;
            let row_start = start.checked_add(covered)?.saturating_sub(is_early.into());
            self.push(Row { start: row_start, frame_words, kind: is_valid.then_some(kind) });
            covered = run.end.min(function.size.into()) as u32;
        }
        if covered == 0 {
            self.push(Row { start, frame_words: 0, kind: None });
        }
        let end = start.checked_add(function.size)?;
        self.push(Row { start: end, frame_words: 0, kind: None });
        Some(())
    }

    /// Appends a row, in place of any that do not start before it.
    fn push(&mut self, row: Row) {
        while self.rows.pop_if(|last| last.start >= row.start).is_some() {}
        self.rows.push(row);
    }

    /// Returns the rule for the instruction at an address of the file.
    pub fn rule_at(&self, address: u64) -> Option<GoRule> {
        let distance = u32::try_from(address.checked_sub(self.base)?).ok()?;
        let row = self.rows[..self.rows.partition_point(|row| row.start <= distance)].last()?;
        let kind = row.kind?;
        let mut neighbour = None;
        if matches!(kind, GoFunctionKind::Closure | GoFunctionKind::CgoStub) {
            let count = self.neighbours.partition_point(|other| other.function_start <= address);
            neighbour = self.neighbours[..count]
                .last()
                .map(|found| found.address.wrapping_sub(address) as i64);
        }
        Some(GoRule { frame_bytes: u32::from(row.frame_words) * 8, kind, neighbour })
    }

    /// Returns the ranges of addresses that have rules.
    pub fn covered_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let address_of = |row: &Row| self.base.saturating_add(row.start.into());
        let covered = self.rows.windows(2).filter(|rows| rows[0].kind.is_some());
        covered.map(move |rows| address_of(&rows[0])..address_of(&rows[1]))
    }
}
