//! The functions of the running kernel and of its modules.

use super::kallsyms::{KallsymsBuilder, for_each_line};
use super::table::SymbolTable;
use super::{ResolvedSymbols, bpf};
use crate::binaries::elf::build_id_in;
use crate::binaries::{Image, ImageRef, SymbolResult};
use crate::error::ResultExt;
use crate::format::Function;
use crate::format::records::{LoadSegment, SymbolError};
use crate::track::Mapping;
use crate::util::units;
use std::fs::File;
use std::io::Read;
use std::ops::{ControlFlow, Range};
use std::sync::LazyLock;

const MIN_PAGE_BYTES: u64 = 4096;

/// A loaded kernel module.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Module {
    /// In brackets, as kallsyms has it.
    name: String,
    range: Range<u64>,
}

impl Module {
    /// Parses a line of `/proc/modules`, unless its address is hidden.
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<&str> = line.split(' ').collect();
        let [name, size, _users, _dependents, _state, address, ..] = fields[..] else {
            return None;
        };
        let start = units::parse_number(address).filter(|&start| start != 0)?;
        Some(Self {
            name: format!("[{name}]"),
            range: start..start.checked_add(size.parse().ok()?)?,
        })
    }
}

/// Returns the loaded modules, sorted by address.
fn read_modules() -> Vec<Module> {
    // A kernel without modules has no such file.
    let lines = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    let mut modules: Vec<Module> = lines.lines().filter_map(Module::parse).collect();
    modules.sort_unstable_by_key(|module| module.range.start);
    // Since Linux 6.4 a size includes data that lies elsewhere, so each range is cut at the next.
    for next in 1..modules.len() {
        modules[next - 1].range.end = modules[next - 1].range.end.min(modules[next].range.start);
    }
    modules
}

/// Returns a mapping for each module and each BPF function that is loaded now.
pub fn list_kernel_code() -> Vec<Mapping<ImageRef>> {
    let to_mapping = |Module { name, range }: Module| {
        Image::module_mapping(name.as_bytes(), range.start, range.end)
    };
    read_modules().into_iter().map(to_mapping).chain(bpf::list_programs()).collect()
}

fn open_kallsyms() -> SymbolResult<File> {
    Ok(File::open("/proc/kallsyms")?)
}

/// The parts of the kernel that tell whether a sample is inside `execve`. Hidden ones are empty.
#[derive(Clone, Debug, Default)]
pub struct ExecCode {
    /// The addresses of `load_elf_binary`.
    pub elf_loader: Vec<Range<u64>>,
    /// The code through which user space enters the kernel, where a whole callchain ends.
    pub entry: Range<u64>,
}

/// The functions of the kernel's own image.
struct CoreSymbols {
    table: SymbolTable,
    /// From `_stext` to `_etext`.
    text: Range<u64>,
    /// The starts of `load_elf_binary`, of its twin for 32-bit programs, and of their cold parts.
    elf_loader_starts: Vec<u64>,
    entry_text: Range<u64>,
}

impl CoreSymbols {
    fn parse(kallsyms: impl Read) -> SymbolResult<Self> {
        let mut builder = KallsymsBuilder::default();
        let mut text = 0..0;
        let mut entry_text = 0..0;
        let mut elf_loader_starts = Vec::new();
        for_each_line(kallsyms, |line| {
            builder.add(line);
            match line.name {
                b"_stext" => text.start = line.address,
                b"__entry_text_start" => entry_text.start = line.address,
                b"__entry_text_end" => entry_text.end = line.address,
                b"_etext" => {
                    text.end = line.address;
                    return ControlFlow::Break(());
                }
                name if name.starts_with(b"load_elf_binary") => {
                    elf_loader_starts.push(line.address)
                }
                _ => {}
            }
            ControlFlow::Continue(())
        });
        // Without CAP_SYSLOG, or at kptr_restrict=2, every address is zero.
        if text.is_empty() {
            return Err(SymbolError::DENIED);
        }
        Ok(Self {
            table: builder.finish(|start, next| next.unwrap_or(start)),
            text,
            elf_loader_starts,
            entry_text,
        })
    }
}

/// Returns the table of the functions of all `modules`.
fn parse_module_symbols(kallsyms: impl Read, modules: &[Module]) -> SymbolTable {
    let module_at = |address: u64| {
        let index = modules.partition_point(|module| module.range.end <= address);
        modules.get(index).filter(|module| module.range.contains(&address))
    };
    let mut builder = KallsymsBuilder::default();
    for_each_line(kallsyms, |line| {
        if !line.module.is_empty()
            && module_at(line.address).is_some_and(|module| module.name.as_bytes() == line.module)
        {
            builder.add(line);
        }
        ControlFlow::Continue(())
    });
    builder.finish(|start, next| match next {
        Some(next) if module_at(next) == module_at(start) => next,
        // After a module's last symbol, only the rest of its page is sure to be that module's.
        _ => (start | (MIN_PAGE_BYTES - 1)).saturating_add(1),
    })
}

/// The symbols of the running kernel. Each table is read when a sample first needs it, and kept.
#[derive(Default)]
pub struct KernelSymbols {
    core: Option<SymbolResult<CoreSymbols>>,
    modules: Vec<Module>,
    module_table: Option<SymbolTable>,
}

impl KernelSymbols {
    /// Creates the symbols of a kernel with the given `/proc/kallsyms` and `/proc/modules`.
    #[cfg(feature = "testing")]
    pub fn parse(kallsyms: &[u8], modules: &str) -> Self {
        let modules: Vec<Module> = modules.lines().filter_map(Module::parse).collect();
        let module_table = Some(parse_module_symbols(kallsyms, &modules));
        Self { core: Some(CoreSymbols::parse(kallsyms)), modules, module_table }
    }

    /// Returns the running kernel's build id, which is empty if it cannot be read.
    pub fn build_id() -> &'static [u8] {
        static BUILD_ID: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let notes =
                std::fs::read("/sys/kernel/notes").ok_or_debug("cannot read /sys/kernel/notes");
            notes.and_then(|notes| build_id_in(&notes, 4)).unwrap_or_default()
        });
        &BUILD_ID
    }

    /// Returns the address of a symbol near the start of the running kernel's code, such as
    /// `_text`.
    pub fn address_of(name: &[u8]) -> Option<u64> {
        const MAX_FUNCTIONS_TO_PASS: usize = 100;
        let mut address = None;
        let mut passed_functions = 0;
        for_each_line(open_kallsyms().ok()?, |line| {
            if line.name == name {
                address = Some(line.address);
            }
            passed_functions += usize::from(line.kind == b'T');
            if address.is_some() || passed_functions >= MAX_FUNCTIONS_TO_PASS {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        address.filter(|&address| address != 0)
    }

    /// Returns the addresses of the kernel's own code, or the reason why they are unknown.
    pub fn text_range(&mut self) -> SymbolResult<Range<u64>> {
        Ok(self.core()?.text.clone())
    }

    /// Returns the addresses that tell whether a sample is inside `execve`.
    pub fn exec_code(&mut self) -> ExecCode {
        let Ok(core) = self.core() else { return ExecCode::default() };
        let entry = core.entry_text.clone();
        let starts = core.elf_loader_starts.clone();
        let functions = starts.into_iter().filter_map(|start| self.function_at(start));
        let elf_loader = functions.map(|function| function.start..function.start + function.size);
        ExecCode { elf_loader: elf_loader.collect(), entry }
    }

    /// Returns the functions at the sorted `offsets` of the kernel's own binary.
    ///
    /// That binary also gets the addresses in a module that was not known when they were sampled.
    pub fn symbolize_core(&mut self, offsets: &[u64]) -> SymbolResult<ResolvedSymbols> {
        let text = self.text_range()?;
        let has_new_modules = self.refresh_modules_for(offsets)?;
        let load = LoadSegment { offset: 0, address: text.start, size: text.end - text.start };
        let symbols =
            ResolvedSymbols::of_binary(Self::build_id(), &[load], SymbolError::NO_FUNCTION);
        Ok(self.add_functions(symbols, offsets).with_code_changed(has_new_modules))
    }

    /// Returns the functions at the sorted `offsets` of the module `name`, if it is still at
    /// `start`.
    pub fn symbolize_module(
        &mut self,
        name: &[u8],
        start: u64,
        offsets: &[u64],
    ) -> SymbolResult<ResolvedSymbols> {
        let has_new_modules = self.refresh_modules_for(offsets)?;
        let is_loaded = self
            .modules
            .iter()
            .any(|module| module.name.as_bytes() == name && module.range.start == start);
        let symbols = if is_loaded {
            self.add_functions(ResolvedSymbols::empty(SymbolError::NO_FUNCTION), offsets)
        } else {
            ResolvedSymbols::empty(SymbolError::CHANGED)
        };
        Ok(symbols.with_code_changed(has_new_modules))
    }

    /// Returns the function at `address`, in the kernel's own code or in a module.
    pub fn function_at(&mut self, address: u64) -> Option<Function> {
        let no_file = Vec::new();
        let core = self.core().ok()?;
        if core.text.contains(&address) {
            return core.table.function_at(address, &no_file);
        }
        if !self.modules.iter().any(|module| module.range.contains(&address)) {
            return None;
        }
        if self.module_table.is_none() {
            self.module_table = Some(parse_module_symbols(open_kallsyms().ok()?, &self.modules));
        }
        self.module_table.as_ref()?.function_at(address, &no_file)
    }

    fn core(&mut self) -> SymbolResult<&CoreSymbols> {
        // A failure to open it is not kept, because a lack of descriptors passes.
        let core = match &mut self.core {
            Some(core) => core,
            unread => unread.insert(CoreSymbols::parse(open_kallsyms()?)),
        };
        core.as_ref().map_err(|error| *error)
    }

    fn add_functions(&mut self, symbols: ResolvedSymbols, offsets: &[u64]) -> ResolvedSymbols {
        symbols.with_functions(offsets, |offset| self.function_at(!offset).map(Function::inverted))
    }

    /// Reads the list of modules again if one of `offsets` is outside the kernel's own code, and
    /// returns whether the list has changed.
    fn refresh_modules_for(&mut self, offsets: &[u64]) -> SymbolResult<bool> {
        let text = self.text_range()?;
        if offsets.iter().all(|offset| text.contains(&!offset)) {
            return Ok(false);
        }
        let modules = read_modules();
        if modules == self.modules {
            return Ok(false);
        }
        self.modules = modules;
        self.module_table = None;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::elf::describe;

    #[test]
    fn kernel_functions_end_with_their_text() {
        let kallsyms = b"1000 T _stext\n1000 T first\n1040 t __pfx_last\n1050 t last\n\
            1100 T _etext\n1800 D data\n5000 t mount\t[fs]\n5100 t unmount\t[fs]\n\
            9000 t bpf_prog_1\t[bpf]\n";
        let mut symbols = KernelSymbols::parse(kallsyms, "fs 12288 0 - Live 0x5000\n");
        let in_core =
            [0x103f, 0x1040, 0x10ff, 0x1100].map(|address| describe(symbols.function_at(address)));
        assert_eq!(in_core, ["1000..1040 first", "-", "1050..1100 last", "-"]);
        let outside =
            [0x50ff, 0x5fff, 0x6000, 0x9000].map(|address| describe(symbols.function_at(address)));
        assert_eq!(outside, ["5000..5100 mount", "5100..6000 unmount", "-", "-"]);
    }

    #[test]
    fn hidden_addresses_are_a_denial() {
        let mut symbols = KernelSymbols::parse(b"0 T _stext\n0 T hidden\n0 T _etext\n", "");
        assert_eq!(symbols.text_range(), Err(SymbolError::DENIED));
    }
}
