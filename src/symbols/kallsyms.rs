//! Parsing `/proc/kallsyms`, whose symbols have no sizes.

use super::table::{Binding, BoundSymbol, MAX_SYMBOLS, StringTable, Symbol, SymbolTable};
use crate::util::text;
use std::io::Read;
use std::ops::ControlFlow;

const READ_BYTES: u64 = 1 << 16;

/// One line: `ADDRESS TYPE NAME`, and for a module's symbol a tab and `[MODULE]`.
pub struct Line<'a> {
    pub address: u64,
    /// The letter that `nm` would print.
    pub kind: u8,
    pub name: &'a [u8],
    /// With its brackets, or empty for the kernel's own symbols.
    pub module: &'a [u8],
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let digit_count = if line.get(16) == Some(&b' ') {
            16
        } else {
            line.iter().position(|&byte| byte == b' ')?
        };
        let (digits, rest) = line.split_at(digit_count);
        let [b' ', kind, b' ', ref rest @ ..] = *rest.trim_ascii_end() else { return None };
        // There are 100,000 lines and more, and the kernel's digits need no check.
        let address = digits
            .iter()
            .fold(0, |address, &digit| address << 4 | u64::from(text::hex_digit_value(digit)));
        if rest.ends_with(b"]")
            && let Some(tab) = rest.iter().rposition(|&byte| byte == b'\t')
        {
            return Some(Self { address, kind, name: &rest[..tab], module: &rest[tab + 1..] });
        }
        Some(Self { address, kind, name: rest, module: &[] })
    }

    /// Returns its binding, if it names a function.
    fn function_binding(&self) -> Option<Binding> {
        // These mark padding, the edge of a section, or Arm's switches between code and data. They
        // would hide the names of real functions.
        const MARKER_PREFIXES: [&[u8]; 4] = [b"__pfx_", b"__cfi_", b"$", b".L"];
        const MARKER_SUFFIXES: [&[u8]; 4] = [b"text_start", b"text_end", b"_stext", b"_etext"];
        if MARKER_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
            || MARKER_SUFFIXES.iter().any(|suffix| self.name.ends_with(suffix))
        {
            return None;
        }
        match self.kind {
            b'T' => Some(Binding::Global),
            b't' => Some(Binding::Local),
            b'W' | b'w' => Some(Binding::Weak),
            _ => None,
        }
    }
}

/// Visits the lines of the file until `visit` breaks. The kernel makes each line as it is read,
/// which is slow, so stopping early pays.
pub fn for_each_line(mut file: impl Read, mut visit: impl FnMut(&Line<'_>) -> ControlFlow<()>) {
    let mut buffer = Vec::new();
    let mut line_count = 0;
    while matches!(file.by_ref().take(READ_BYTES).read_to_end(&mut buffer), Ok(1..)) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &buffer) {
            line_count += 1;
            if line_count == MAX_SYMBOLS {
                return;
            }
            if let Some(line) = Line::parse(&buffer[start..end])
                && visit(&line).is_break()
            {
                return;
            }
            start = end + 1;
        }
        buffer.drain(..start);
    }
}

/// A builder of a [`SymbolTable`] in which each function ends where the next symbol starts.
#[derive(Default)]
pub struct KallsymsBuilder {
    functions: Vec<BoundSymbol>,
    /// The addresses of all symbols, whether or not they are functions.
    addresses: Vec<u64>,
    names: Vec<u8>,
}

impl KallsymsBuilder {
    /// Adds the symbol of a line.
    pub fn add(&mut self, line: &Line<'_>) {
        self.addresses.push(line.address);
        let Some(binding) = line.function_binding() else { return };
        let symbol = Symbol { start: line.address, size: 0, name_offset: self.names.len() as u32 };
        self.functions.push(BoundSymbol { symbol, binding });
        self.names.extend(line.name);
        self.names.push(0);
    }

    /// Returns the table. `end_of` is given a function's start and the address of the next symbol,
    /// if there is one, and returns the function's end.
    pub fn finish(mut self, end_of: impl Fn(u64, Option<u64>) -> u64) -> SymbolTable {
        self.addresses.sort_unstable();
        self.functions.sort_unstable_by_key(|function| function.symbol.start);
        let mut later_addresses = self.addresses.iter().copied().peekable();
        for BoundSymbol { symbol, .. } in &mut self.functions {
            while later_addresses.next_if(|&address| address <= symbol.start).is_some() {}
            let end = end_of(symbol.start, later_addresses.peek().copied());
            symbol.size = end.saturating_sub(symbol.start).try_into().unwrap_or(0);
        }
        self.names.shrink_to_fit();
        SymbolTable::new(self.functions, StringTable::InMemory(self.names))
    }
}
