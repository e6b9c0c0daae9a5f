//! Answering a [`SymbolRequest`] for any kind of binary. This runs on workers, and may hang.

use super::debug_link::{DebugFile, find_debug_file};
use super::elf_symbols::function_at_offset;
use super::{
    ElfFile, ElfSymbols, KernelSymbols, ResolvedSymbols, SymbolRequest, SymbolResponse,
    SymbolSource,
};
use crate::binaries::{
    BinaryRegistry, Cache, CacheKey, Cached, Image, ImageKind, OpenBinary, PinResult, PinnedBinary,
    SymbolResult, Vdso,
};
use crate::format::SegmentId;
use crate::format::records::SymbolError;
use crate::model::MonotonicNs;
use crate::sys::clock;
use crate::util::{lock, text};
use std::cell::LazyCell;
use std::sync::{Arc, Mutex};

const CACHE_BUDGET_BYTES: usize = 64 << 20;

/// A binary's separate debug file, with its symbols.
struct DebugSymbols {
    file: ElfFile,
    symbols: Arc<Cached<ElfSymbols>>,
}

/// The symbol tables of all binaries that are in use. Workers share it.
pub struct Symbolizer {
    registry: Arc<BinaryRegistry>,
    elf_symbols: Cache<ElfSymbols>,
    kernel: Mutex<KernelSymbols>,
}

impl Symbolizer {
    /// Creates a symbolizer that has read nothing yet.
    pub fn new(registry: Arc<BinaryRegistry>) -> Self {
        Self { registry, elf_symbols: Cache::new(CACHE_BUDGET_BYTES), kernel: Mutex::default() }
    }

    /// Returns the functions at the requested offsets, or the reason why there are none.
    pub fn symbolize(&self, request: SymbolRequest) -> SymbolResponse {
        let SymbolRequest { target, source, mut offsets, since } = request;
        offsets.sort_unstable();
        let symbols = match source {
            SymbolSource::Jit(code) => code.symbolize(&self.registry, target, &offsets, since),
            SymbolSource::Jitdump(dump) => dump.symbolize(&self.registry, target),
            SymbolSource::Image { image, pin_result } => self
                .symbolize_image(&image, pin_result, target.segment, &offsets, since)
                .unwrap_or_else(|error| {
                    log::debug!(
                        "no names for {}: {}",
                        text::from_bytes(&image.path),
                        error.describe()
                    );
                    ResolvedSymbols::empty(error)
                }),
        };
        SymbolResponse { target, symbols }
    }

    /// See [`KernelSymbols::exec_code`].
    pub fn exec_code(&self) -> super::ExecCode {
        lock(&self.kernel).exec_code()
    }

    /// Evicts the tables that have been idle, and returns whether there were any.
    pub fn evict_idle(&self, now: MonotonicNs) -> bool {
        self.elf_symbols.evict_idle(now)
    }

    fn symbolize_image(
        &self,
        image: &Image,
        pin_result: Option<PinResult>,
        segment: SegmentId,
        offsets: &[u64],
        since: MonotonicNs,
    ) -> SymbolResult<ResolvedSymbols> {
        match image.kind {
            ImageKind::File(_) => {
                let binary = pin_result.unwrap_or(Err(SymbolError::STALLED))?;
                self.symbolize_file(&binary, &image.path, segment, offsets, since)
            }
            ImageKind::Vdso => symbolize_vdso(offsets),
            ImageKind::Kernel => lock(&self.kernel).symbolize_core(offsets),
            ImageKind::Module { start } => {
                lock(&self.kernel).symbolize_module(&image.path, start, offsets)
            }
            ImageKind::Generated { start, size } => {
                Ok(ResolvedSymbols::of_generated(&image.path, start, size, offsets))
            }
            ImageKind::Recorded { .. } | ImageKind::Jit { .. } => Err(SymbolError::NO_FUNCTION),
        }
    }

    fn symbolize_file(
        &self,
        binary: &PinnedBinary,
        path: &[u8],
        segment: SegmentId,
        offsets: &[u64],
        since: MonotonicNs,
    ) -> SymbolResult<ResolvedSymbols> {
        let open = binary.open(since)?;
        let OpenBinary { file, elf, cache_key } = &open;
        let now = clock::now();
        let cached =
            self.elf_symbols.get_or_load(cache_key.clone(), || ElfSymbols::load(elf, file));
        let own_symbols = cached.get(now);
        let debug = LazyCell::new(|| self.load_debug_symbols(binary, &open, path, segment));
        let find = |address: u64| {
            let in_debug_file = || {
                let DebugSymbols { file: ElfFile { elf, file }, symbols } = debug.as_ref()?;
                symbols.get(now).function_at(elf, file, address)
            };
            own_symbols
                .sized_function_at(elf, file, address)
                .or_else(in_debug_file)
                .or_else(|| own_symbols.sizeless_function_at(elf, file, address))
        };
        let symbols = ResolvedSymbols::of_elf(elf, own_symbols.error())
            .with_functions(offsets, |offset| function_at_offset(&elf.loads, offset, find))
            .with_unnamed(offsets, |offset| {
                own_symbols.unwind_range_at(elf, file, &elf.loads, offset)
            });
        binary.check_unchanged(file, since)?;
        Ok(symbols)
    }

    /// Looks for the debug file of a stripped binary in its own container.
    fn load_debug_symbols(
        &self,
        binary: &PinnedBinary,
        open: &OpenBinary,
        path: &[u8],
        segment: SegmentId,
    ) -> Option<DebugSymbols> {
        if open.elf.section(".symtab").is_some() {
            return None;
        }
        let path = binary.path_in_root(text::strip_deleted(path));
        let debug_file: DebugFile = binary
            .search_root(segment, |root| find_debug_file(root, path, &open.elf, &open.file))?;
        // It is only as trustworthy as its container. So its build id is left out of the key, and
        // no other container shares its table.
        let key = CacheKey::new(&[], debug_file.file.file.stat(), binary.content_hash());
        let symbols = self.elf_symbols.get_or_load(key, || {
            let ElfFile { elf, file } = &debug_file.file;
            if debug_file.has_right_checksum() {
                ElfSymbols::load(elf, file)
            } else {
                ElfSymbols::default()
            }
        });
        Some(DebugSymbols { file: debug_file.file, symbols })
    }
}

fn symbolize_vdso(offsets: &[u64]) -> SymbolResult<ResolvedSymbols> {
    let Vdso { elf, bytes } = Vdso::get().ok_or(SymbolError::DENIED)?;
    Ok(ElfSymbols::load(elf, bytes).resolve(elf, bytes, offsets))
}
