//! The names of the kernel and its modules, from `/proc/kallsyms`.

use super::elf::{build_id_in, reason};
use super::table::{Binding, MOST_SYMBOLS, Names, Symbol, Table};
use super::{Image, ImageRef, Named, Source, bpf};
use crate::format::entries::{Function, Unnamed};
use crate::track::Mapping;
use std::fs::File;
use std::io::Read;
use std::ops::Range;

const PAGE: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Module {
    name: String,
    range: Range<u64>,
}

/// Sorted. Since Linux 6.4 a size includes data that lies elsewhere, so each range is cut at the next.
fn modules() -> Vec<Module> {
    let module = |line: &str| {
        let fields: Vec<&str> = line.split(' ').collect();
        let start = crate::text::parse_number(fields.get(5)?).filter(|&start| start != 0)?;
        Some(Module {
            name: format!("[{}]", fields[0]),
            range: start..start.checked_add(fields[1].parse().ok()?)?,
        })
    };
    let mut modules: Vec<Module> = std::fs::read_to_string("/proc/modules")
        .unwrap_or_default()
        .lines()
        .filter_map(module)
        .collect();
    modules.sort_unstable_by_key(|module| module.range.start);
    for next in 1..modules.len() {
        modules[next - 1].range.end = modules[next - 1].range.end.min(modules[next].range.start);
    }
    modules
}

/// The kernel's code outside its own image, as it is now.
pub fn kernel_mappings() -> Vec<Mapping<ImageRef>> {
    let mapping = |Module { name, range: Range { start, end } }: Module| {
        let image = Image::new(name.as_bytes(), Source::Kernel { module: Some(start) }, start);
        Mapping { start, end, offset: start, image }
    };
    modules().into_iter().map(mapping).chain(bpf::programs()).collect()
}

struct Line<'a> {
    address: u64,
    kind: u8,
    name: &'a [u8],
    /// In brackets, or empty for the kernel itself.
    module: &'a [u8],
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (digits, rest) = line.split_at(if line.get(16) == Some(&b' ') {
            16
        } else {
            line.iter().position(|&byte| byte == b' ')?
        });
        let [b' ', kind, b' ', ref rest @ ..] = *rest.trim_ascii_end() else { return None };
        // There are 100,000 lines and more, and the kernel's digits need no check.
        let address = digits
            .iter()
            .fold(0, |address, digit| address << 4 | u64::from((digit & 15) + 9 * (digit >> 6)));
        let tab =
            rest.ends_with(b"]").then(|| rest.iter().rposition(|&byte| byte == b'\t')).flatten();
        let (name, module) = tab.map_or((rest, &[][..]), |at| (&rest[..at], &rest[at + 1..]));
        Some(Self { address, kind, name, module })
    }
}

/// Symbols without sizes. Each function ends where the next symbol of any kind starts.
#[derive(Default)]
struct Collector {
    found: Vec<(Symbol, Binding)>,
    boundaries: Vec<u64>,
    names: Vec<u8>,
}

impl Collector {
    fn add(&mut self, line: &Line<'_>) {
        self.boundaries.push(line.address);
        // These mark padding, a section's start or Arm's mapping of code and data, and would hide real names.
        let is_marker = [&b"__pfx_"[..], b"__cfi_", b"$", b".L"]
            .iter()
            .any(|start| line.name.starts_with(start))
            || [&b"text_start"[..], b"text_end", b"_stext", b"_etext"]
                .iter()
                .any(|end| line.name.ends_with(end));
        let binding = match line.kind {
            _ if is_marker => return,
            b'T' => Binding::Global,
            b't' => Binding::Local,
            b'W' | b'w' => Binding::Weak,
            _ => return,
        };
        self.found.push((
            Symbol { start: line.address, size: 0, name: self.names.len() as u32 },
            binding,
        ));
        self.names.extend(line.name);
        self.names.push(0);
    }

    /// `limit` gives how far the function at an address can reach at most.
    fn finish(mut self, limit: impl Fn(u64, Option<u64>) -> u64) -> Table {
        self.boundaries.sort_unstable();
        let mut next = 0;
        self.found.sort_unstable_by_key(|(symbol, _)| symbol.start);
        for (symbol, _) in &mut self.found {
            next += self.boundaries[next..]
                .iter()
                .take_while(|&&address| address <= symbol.start)
                .count();
            let end = limit(symbol.start, self.boundaries.get(next).copied());
            symbol.size = end.saturating_sub(symbol.start).try_into().unwrap_or(0);
        }
        self.names.shrink_to_fit();
        Table::new(self.found, Names::InMemory(self.names))
    }
}

/// Visits lines for as long as `visit` gives true.
fn each_line(mut lines: impl Read, mut visit: impl FnMut(&Line<'_>) -> bool) {
    let (mut bytes, mut left) = (Vec::new(), MOST_SYMBOLS);
    while matches!(lines.by_ref().take(1 << 16).read_to_end(&mut bytes), Ok(1..)) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &bytes) {
            left -= 1;
            if left == 0 || Line::parse(&bytes[start..end]).is_some_and(|line| !visit(&line)) {
                return;
            }
            start = end + 1;
        }
        bytes.drain(..start);
    }
}

fn kallsyms() -> Named<impl Read> {
    File::open("/proc/kallsyms").map_err(reason)
}

struct Core {
    table: Table,
    text: Range<u64>,
}

impl Core {
    /// The kernel makes each line on demand, which is slow, so this stops where its code ends.
    fn parse(lines: impl Read) -> Named<Self> {
        let (mut collector, mut text) = (Collector::default(), 0..0);
        each_line(lines, |line| {
            match line.name {
                b"_stext" => text.start = line.address,
                b"_etext" => text.end = line.address,
                _ => {}
            }
            collector.add(line);
            line.name != b"_etext"
        });
        // Without CAP_SYSLOG, or at kptr_restrict=2, every address is zero.
        if text.is_empty() {
            return Err(Unnamed::DENIED);
        }
        Ok(Self { table: collector.finish(|start, next| next.unwrap_or(start)), text })
    }
}

fn module_table(lines: impl Read, modules: &[Module]) -> Table {
    let owner = |address: u64| {
        modules
            .get(modules.partition_point(|module| module.range.end <= address))
            .filter(|module| module.range.contains(&address))
    };
    let mut collector = Collector::default();
    each_line(lines, |line| {
        if !line.module.is_empty()
            && owner(line.address).is_some_and(|module| module.name.as_bytes() == line.module)
        {
            collector.add(line);
        }
        true
    });
    // Only its page is sure to be the module's after its last symbol.
    collector.finish(|start, next| {
        next.filter(|&next| owner(next) == owner(start))
            .unwrap_or((start | (PAGE - 1)).saturating_add(1))
    })
}

/// Read when a sample first needs it, and kept.
#[derive(Default)]
pub struct KernelNames {
    core: Option<Named<Core>>,
    modules: Vec<Module>,
    module_table: Option<Table>,
}

impl KernelNames {
    /// Both tables from one text, for the fuzzer and for tests.
    pub fn parse(kallsyms: &[u8], modules: &[(&str, Range<u64>)]) -> Self {
        let modules: Vec<Module> = modules
            .iter()
            .map(|(name, range)| Module { name: (*name).into(), range: range.clone() })
            .collect();
        Self {
            core: Some(Core::parse(kallsyms)),
            module_table: Some(module_table(kallsyms, &modules)),
            modules,
        }
    }

    pub fn build_id() -> Vec<u8> {
        std::fs::read("/sys/kernel/notes")
            .ok()
            .and_then(|notes| build_id_in(&notes, 4))
            .unwrap_or_default()
    }

    /// The address of a symbol at or before the start of the running kernel's code.
    pub fn address_of(name: &[u8]) -> Option<u64> {
        let (mut found, mut code_lines) = (None, 0);
        each_line(kallsyms().ok()?, |line| {
            found = (line.name == name).then_some(line.address);
            code_lines += usize::from(line.kind == b'T');
            found.is_none() && code_lines < 100
        });
        found.filter(|&address| address != 0)
    }

    /// Where the kernel's own code is, once it is known.
    pub fn text(&mut self) -> Named<Range<u64>> {
        let core = self.core.get_or_insert_with(|| Core::parse(kallsyms()?));
        core.as_ref().map(|core| core.text.clone()).map_err(|failure| *failure)
    }

    /// Reads the list of modules again. Gives whether it has changed.
    pub fn refresh_modules(&mut self) -> bool {
        let modules = modules();
        let has_changed = modules != self.modules;
        if has_changed {
            (self.modules, self.module_table) = (modules, None);
        }
        has_changed
    }

    pub fn has_module(&self, name: &[u8], start: u64) -> bool {
        self.modules
            .iter()
            .any(|module| module.name.as_bytes() == name && module.range.start == start)
    }

    pub fn function_at(&mut self, address: u64) -> Option<Function> {
        let table = if self.text().ok()?.contains(&address) {
            &self.core.as_ref()?.as_ref().ok()?.table
        } else {
            self.modules.iter().find(|module| module.range.contains(&address))?;
            if self.module_table.is_none() {
                self.module_table = Some(module_table(kallsyms().ok()?, &self.modules));
            }
            self.module_table.as_ref()?
        };
        table.function_at(address, &Vec::new())
    }
}
