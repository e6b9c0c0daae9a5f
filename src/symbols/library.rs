//! Answers "which functions are at these offsets?" for every kind of binary. Runs on workers, and may hang.

use super::cache::{Cache, Cached, Contents};
use super::elf::{Elf, OpenFile};
use super::elf_names::function_at_offset;
use super::{
    Capture, Cfi, ElfNames, Held, Holdings, ImageRef, JitCode, KernelNames, Named, Source,
    debug_files,
};
use crate::format::entries::{BinaryDetails, Function, Load, Unnamed};
use crate::host::Proc;
use crate::sys::lock;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};

/// Tables that have not been used for a while go sooner.
const NAMES_BUDGET: usize = 64 << 20;
const UNWIND_BUDGET: usize = 128 << 20;
const MOST_NAME_BYTES: usize = 4 << 20;

/// The vDSO that the kernel gives to every 64-bit process.
pub static VDSO: LazyLock<Option<(Elf, Vec<u8>)>> = LazyLock::new(|| {
    let (folder, mut range) = (crate::sys::pin("/proc/self").ok()?, None);
    Proc::each_mapping(folder, |line| {
        range = range.or((line.path == b"[vdso]").then_some((line.start, line.end)))
    })
    .ok()?;
    let mut bytes = vec![0; (range?.1 - range?.0) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, range?.0).ok()?;
    Some((Elf::parse(&bytes).ok()?, bytes))
});

/// What is asked about.
#[derive(Clone, Debug)]
pub enum Subject {
    /// With the capture that its key stood for.
    Image(ImageRef, Option<Capture>),
    Jit(Arc<JitCode>),
}

impl Subject {
    /// Subjects that can hang together share one.
    pub fn lane(&self) -> u64 {
        match self {
            Self::Image(_, Some(Ok(held))) => held.lane(),
            Self::Image(image, _) => u64::MAX - u64::from(image.kind()),
            Self::Jit(code) => 1 << 63 | u64::from(code.pid()),
        }
    }
}

#[derive(Debug, Default)]
pub struct Answer {
    /// Its `binary` is left for the asker to fill in.
    pub details: BinaryDetails,
    pub functions: Vec<Function>,
    /// How many of the offsets got a name.
    pub named: u64,
    /// Whether JIT code was replaced, or the kernel's modules are others than they were.
    pub has_changed: bool,
    /// Whether its functions stay where they are, so that nothing inside them need be asked about again.
    pub is_lasting: bool,
    pub(super) name_bytes: usize,
}

impl Answer {
    /// For a binary that a reader may find by its build id.
    pub fn recorded(build_id: &[u8]) -> Self {
        let mut answer = Self::failed(Unnamed::NO_BINARY);
        answer.details.build_id = build_id.into();
        answer
    }

    /// For code that is one function.
    pub fn generated(name: &[u8], start: u64, size: u64, offsets: &[u64]) -> Self {
        Self::failed(Unnamed::NO_FUNCTION)
            .fill(offsets, |_| Some(inverted(Function { start, size, name: name.into() })))
    }

    pub fn failed(unnamed: Unnamed) -> Self {
        Self { details: BinaryDetails { unnamed, ..BinaryDetails::default() }, ..Self::default() }
    }

    pub(super) fn add(&mut self, function: Function) {
        self.name_bytes += function.name.len();
        if self.name_bytes > MOST_NAME_BYTES {
            self.details.unnamed = Unnamed::TOO_LARGE;
            return;
        }
        self.named += u64::from(!function.name.is_empty());
        self.functions.push(function);
    }

    /// Looks up sorted offsets, each function only once.
    fn fill(mut self, offsets: &[u64], mut find: impl FnMut(u64) -> Option<Function>) -> Self {
        self.is_lasting = true;
        for &offset in offsets {
            if self.functions.last().is_some_and(|last| offset.wrapping_sub(last.start) < last.size)
            {
                self.named += 1;
            } else if self.name_bytes <= MOST_NAME_BYTES {
                find(offset).into_iter().for_each(|function| self.add(function));
            }
        }
        self
    }

    fn of_elf(elf: &Elf, fault: Option<Unnamed>) -> Self {
        let unnamed = fault.unwrap_or(Unnamed::NO_FUNCTION);
        let details = BinaryDetails {
            build_id: elf.build_id.clone(),
            loads: elf.loads.clone(),
            unnamed,
            ..BinaryDetails::default()
        };
        Self { details, ..Self::default() }
    }
}

/// The kernel's offsets are inverted addresses, so a function starts at its last byte.
fn inverted(function: Function) -> Function {
    Function { start: !function.start.wrapping_add(function.size).wrapping_sub(1), ..function }
}

pub struct Library {
    pub holdings: Holdings,
    names: Cache<ElfNames>,
    unwind_tables: Cache<Cfi>,
    kernel: Mutex<KernelNames>,
}

impl Library {
    pub fn new(proc: Arc<Proc>) -> Self {
        let (names, unwind_tables) = (Cache::new(NAMES_BUDGET), Cache::new(UNWIND_BUDGET));
        Self { holdings: Holdings::new(proc), names, unwind_tables, kernel: Mutex::default() }
    }

    /// `asker` is the segment and the binary that the answer is for.
    pub fn answer(&self, subject: &Subject, asker: (u64, u32), mut offsets: Vec<u64>) -> Answer {
        offsets.sort_unstable();
        let (image, capture) = match subject {
            Subject::Jit(code) => return code.answer(&self.holdings, asker, &offsets),
            Subject::Image(image, capture) => {
                (image, capture.clone().unwrap_or(Err(Unnamed::STALLED)))
            }
        };
        let answer = match &image.source {
            Source::File(_) => {
                capture.and_then(|held| self.of_file(&held, &image.path, asker.0, &offsets))
            }
            Source::Kernel { module } => Self::of_kernel(
                &mut lock(&self.kernel),
                module.map(|start| (&*image.path, start)),
                &offsets,
            ),
            Source::Vdso => VDSO.as_ref().ok_or(Unnamed::DENIED).map(|(elf, bytes)| {
                let names = ElfNames::load(elf, bytes);
                let find = |offset: u64| {
                    function_at_offset(&elf.loads, offset, |address| {
                        names.function_at(elf, bytes, address)
                    })
                };
                Answer::of_elf(elf, None).fill(&offsets, find)
            }),
            &Source::Generated { start, size } => {
                Ok(Answer::generated(&image.path, start, size, &offsets))
            }
            Source::Recorded(_) | Source::Jit { .. } => Err(Unnamed::NO_FUNCTION),
        };
        answer.unwrap_or_else(Answer::failed)
    }

    /// `module` is a name and a start.
    pub fn of_kernel(
        kernel: &mut KernelNames,
        module: Option<(&[u8], u64)>,
        offsets: &[u64],
    ) -> Named<Answer> {
        let text = kernel.text()?;
        let has_changed =
            offsets.iter().any(|offset| !text.contains(&!offset)) && kernel.refresh_modules();
        if module.is_some_and(|(name, start)| !kernel.has_module(name, start)) {
            return Ok(Answer { has_changed, ..Answer::failed(Unnamed::CHANGED) });
        }
        static BUILD_ID: LazyLock<Vec<u8>> = LazyLock::new(KernelNames::build_id);
        let mut answer = Answer { has_changed, ..Answer::failed(Unnamed::NO_FUNCTION) };
        if module.is_none() {
            answer.details.build_id = BUILD_ID.clone();
            answer.details.loads.push(Load {
                offset: 0,
                address: text.start,
                size: text.end - text.start,
            });
        }
        Ok(answer.fill(offsets, |offset| kernel.function_at(!offset).map(inverted)))
    }

    fn open(held: &Held) -> Named<(Arc<Elf>, OpenFile)> {
        let file = Some(OpenFile::new(&held.pinned)?)
            .filter(|file| file.is_still(&held.status))
            .ok_or(Unnamed::CHANGED)?;
        let elf =
            held.headers.get().cloned().map_or_else(|| Elf::parse(&file).map(Arc::new), Ok)?;
        // They are outside the caches' budgets, so only those of the usual size are kept.
        if elf.sections.len() <= 64 {
            held.headers.get_or_init(|| elf.clone());
        }
        Ok((elf, file))
    }

    fn of_file(&self, held: &Held, path: &[u8], segment: u64, offsets: &[u64]) -> Named<Answer> {
        let (elf, file) = Self::open(held)?;
        let names =
            self.names.get_or_load(Contents::new(&elf, &held.status, held.contents), || {
                ElfNames::load(&elf, &file)
            });
        let debug = std::cell::LazyCell::new(|| {
            let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
            let is_worth_a_search =
                elf.section(".symtab").is_none() && held.lacked_debug_file.load(Relaxed) != segment;
            let found = is_worth_a_search
                .then(|| debug_files::find_beneath(&held.root.pinned, path, &elf, &file))?;
            held.lacked_debug_file.store(if found.is_some() { 0 } else { segment }, Relaxed);
            let (debug, file, checksum) = found?;
            // It is only as trustworthy as its container, so no other container shares its table.
            let key = Contents::new(
                &Elf { build_id: Vec::new(), ..debug.clone() },
                &file.status,
                held.contents,
            );
            let names = self.names.get_or_load(key, || match checksum {
                Some(checksum) if !debug_files::has_checksum(&file, checksum) => {
                    ElfNames::default()
                }
                _ => ElfNames::load(&debug, &file),
            });
            Some((names, debug, file))
        });
        let names = names.get();
        let find = |address: u64| {
            names.function_at(&elf, &file, address).or_else(|| {
                debug
                    .as_ref()
                    .and_then(|(names, debug, file)| names.get().function_at(debug, file, address))
            })
        };
        let answer = Answer::of_elf(&elf, names.fault)
            .fill(offsets, |offset| function_at_offset(&elf.loads, offset, find));
        if file.is_still(&held.status) { Ok(answer) } else { Err(Unnamed::CHANGED) }
    }

    /// Gives `held` its table for unwinding, which is empty if it cannot be read.
    pub fn load_unwind_table(&self, held: &Held) {
        match Self::open(held) {
            Ok((elf, file)) => {
                let key = Contents::new(&elf, &held.status, held.contents);
                held.unwind_table
                    .lend(&self.unwind_tables.get_or_load(key, || Cfi::load(&elf, &file)));
            }
            Err(_) => held.unwind_table.keep(Cached::new(Cfi::default())),
        }
    }

    /// Drops the tables that have been idle. Gives whether any were.
    pub fn expire(&self, now: u64) -> bool {
        self.names.expire(now) | self.unwind_tables.expire(now)
    }
}
