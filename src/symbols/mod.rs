//! Finding the names of the functions at some offsets of a binary.
//!
//! While recording, workers give a [`SymbolRequest`] to the [`Symbolizer`], which answers with
//! [`ResolvedSymbols`] from one of four sources:
//!
//! - [`ElfSymbols`]: a file's symbol tables, MiniDebugInfo, Go's table and PLT stubs.
//! - [`KernelSymbols`]: the lines of `/proc/kallsyms`.
//! - [`JitCode`]: a process's perf map, and those of its ancestors.
//! - [`JitdumpCode`]: a process's jitdump.
//!
//! The [`LineResolver`] finds source lines and inlined functions, on workers of its own.
//!
//! When a recording is read, [`DebugDirs`] adds names from the reader's debug files, and
//! [`demangle`] makes them readable. Any read of a file here can hang, so none runs on the writer.

mod bpf;
mod debug_dirs;
mod debug_link;
#[cfg(feature = "debuginfod")]
mod debuginfod;
mod demangle;
mod elf_symbols;
mod extent;
mod frame_ranges;
mod go;
mod inherited_jit;
mod jit;
mod jitdump;
mod jitdump_code;
mod kallsyms;
mod kernel;
mod lines;
mod perf_map;
mod plt;
mod request;
mod sizeless;
mod symbolizer;
mod table;

pub use debug_dirs::{DebugDirs, DebugNeeds};
pub use debug_link::ElfFile;
pub use demangle::demangle;
pub use elf_symbols::ElfSymbols;
pub use go::{GoFunction, GoTable, go_value_runs};
pub use jit::{Inheritance, JitCode};
pub use jitdump::CodeChange;
#[cfg(feature = "testing")]
pub use jitdump::{DumpClock, DumpedCode, Jitdump};
pub use jitdump_code::{AddressSamples, JitdumpCode, JitdumpRequest};
pub use kallsyms::for_each_line as for_each_kallsyms_line;
pub use kernel::{ExecCode, KernelSymbols, list_kernel_code};
#[cfg(feature = "testing")]
pub use lines::{DwarfLimits, LineTables};
pub use lines::{LineAnswer, LineRequest, LineResolver, LineResponse};
pub use perf_map::PerfMap;
pub use request::{ResolvedSymbols, SegmentBinary, SymbolRequest, SymbolResponse, SymbolSource};
pub use symbolizer::Symbolizer;
