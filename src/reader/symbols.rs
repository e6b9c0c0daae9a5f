//! The functions of a segment's locations, and whether its stacks are complete.
//!
//! [`SymbolCache`] works these out on first use, since most queries need few of them.
//! [`add_from_debug_files`] adds names before that, from the files of `--debug-dir`.

use super::ManagedStatus;
use crate::format::records::{Binary, BinaryKind, SymbolError};
use crate::format::{BinaryId, Dictionary, FunctionIndex, LocationId, StackId, StackNode};
use crate::model::{StackEnd, Truncation};
use crate::symbols::{DebugDirs, demangle};
use crate::util::text;
use foldhash::HashMap;
use std::cell::{Cell, OnceCell};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// The functions at which threads start.
///
/// A chain of frame pointers does not say whether it is complete, but it is if it has one of these.
const OUTERMOST_FUNCTIONS: &[&[u8]] = &[
    b"main",
    b"_start",
    b"_dl_start",
    b"__libc_start_main",
    b"__libc_start_call_main",
    b"start_thread",
    b"thread_start",
    b"clone",
    b"clone3",
    b"__clone",
    b"__clone3",
    b"runtime.goexit",
    b"runtime.goexit.abi0",
    b"runtime.mstart",
    b"runtime.mstart.abi0",
    b"runtime.mcall",
];

/// Returns whether a file is a C library or a part of one, by its name.
pub fn is_libc(file_name: &str) -> bool {
    ["libc.so", "libc-2", "libpthread", "ld-musl"].iter().any(|start| file_name.starts_with(start))
}

/// What holds for a stack as a whole.
#[derive(Clone, Copy, Debug)]
pub struct StackFacts {
    /// Why it does not reach the start of its thread, or `None` if it does.
    pub truncation: Option<Truncation>,
    /// Whether a frame has a name from a perf map that was written long after its samples.
    pub has_late_names: bool,
    /// `None` if it is in no runtime.
    pub managed: Option<ManagedStatus>,
    /// What `truncation` is on a main thread, where a stripped C library starts nothing but `main`.
    main_thread_truncation: Option<Truncation>,
}

impl StackFacts {
    /// Those of a stack that is not read.
    pub const NONE: Self = Self::ending_in(None);

    /// Those of a stack whose outer end is not known.
    const OPEN: Self = Self::ending_in(Some(Truncation::UNKNOWN));

    const fn ending_in(truncation: Option<Truncation>) -> Self {
        Self {
            truncation,
            main_thread_truncation: truncation,
            has_late_names: false,
            managed: None,
        }
    }

    /// Returns them as they hold for the task that `is_main_thread` tells of.
    #[inline]
    pub fn for_thread(self, is_main_thread: impl FnOnce() -> bool) -> Self {
        if self.truncation != self.main_thread_truncation && is_main_thread() {
            return Self { truncation: self.main_thread_truncation, ..self };
        }
        self
    }
}

/// What has been worked out from one [`Dictionary`], which must be passed to every method.
pub struct SymbolCache {
    /// Indexed like `Dictionary::locations`.
    functions: Vec<OnceCell<Result<FunctionIndex, SymbolError>>>,
    /// The demangled names, indexed like `Dictionary::functions`.
    names: Vec<OnceCell<Arc<str>>>,
    /// Indexed like `Dictionary::stacks`.
    stack_facts: Vec<Cell<Option<StackFacts>>>,
    has_late_names: bool,
    /// The same, or empty.
    managed_statuses: Vec<Option<ManagedStatus>>,
}

impl SymbolCache {
    /// Creates an empty cache for `dictionary`.
    pub fn new(dictionary: &Dictionary, managed_statuses: Vec<Option<ManagedStatus>>) -> Self {
        Self {
            managed_statuses,
            functions: vec![OnceCell::new(); dictionary.locations.entries().len()],
            names: vec![OnceCell::new(); dictionary.functions.index_limit()],
            stack_facts: vec![Cell::new(None); dictionary.stacks.entries().len()],
            has_late_names: dictionary
                .binary_details
                .values()
                .any(|details| details.has_late_names),
        }
    }

    /// Returns the function at a location, or the reason why it has none.
    #[inline]
    pub fn function_index(
        &self,
        dictionary: &Dictionary,
        location: LocationId,
    ) -> Result<FunctionIndex, SymbolError> {
        let index = dictionary.locations.index(location).ok_or(SymbolError::UNMAPPED)?;
        *self.functions[index]
            .get_or_init(|| dictionary.function_at(dictionary.locations.entries()[index]))
    }

    /// Returns the demangled name of the function at a location.
    pub fn function_name(&self, dictionary: &Dictionary, location: LocationId) -> Option<Arc<str>> {
        let index = self.function_index(dictionary, location).ok()?;
        let name = self.names[index.0 as usize].get_or_init(|| {
            let symbol = &dictionary.functions.get(index).name;
            match binary_at(dictionary, location) {
                Some(Binary { kind: BinaryKind::JIT | BinaryKind::MANAGED, .. }) => {
                    text::from_bytes(symbol).into()
                }
                _ => demangle(symbol).into(),
            }
        });
        Some(name.clone())
    }

    /// Returns what holds for a stack as a whole.
    #[inline]
    pub fn stack_facts(&self, dictionary: &Dictionary, stack: StackId) -> StackFacts {
        let Some(index) = dictionary.stacks.index(stack) else { return StackFacts::OPEN };
        self.stack_facts[index].get().unwrap_or_else(|| self.compute_stack_facts(dictionary, stack))
    }

    /// Works out the facts of a stack, from those of its nearest caller that has them.
    #[inline(never)]
    fn compute_stack_facts(&self, dictionary: &Dictionary, stack: StackId) -> StackFacts {
        let mut new = Vec::with_capacity(64);
        let mut outermost = stack;
        let mut current = stack;
        let mut facts = loop {
            let Some(index) = dictionary.stacks.index(current) else {
                let is_complete = current == StackId::empty(StackEnd::Complete);
                let cause = || dictionary.truncations.get(&outermost).copied().unwrap_or_default();
                break StackFacts::ending_in((!is_complete).then(cause));
            };
            if let Some(facts) = self.stack_facts[index].get() {
                break facts;
            }
            new.push(index);
            outermost = std::mem::replace(&mut current, dictionary.stacks.entries()[index].caller);
        };
        for index in new.into_iter().rev() {
            let node = &dictionary.stacks.entries()[index];
            let is_in_outermost_function = || {
                let function = self.function_index(dictionary, node.location);
                function.is_ok_and(|index| {
                    OUTERMOST_FUNCTIONS.contains(&&*dictionary.functions.get(index).name)
                })
            };
            if facts.main_thread_truncation.is_some_and(|cause| !cause.may_skip_frames())
                && is_in_outermost_function()
            {
                facts.truncation = None;
                facts.main_thread_truncation = None;
            } else if facts.truncation.is_some_and(is_end_of_frame_pointers)
                && self.is_started_by_stripped_libc(dictionary, node)
            {
                facts.truncation = None;
                // Without a name, the function may be `main`. With one, it is a callback.
                if self.function_index(dictionary, node.location).is_err() {
                    facts.main_thread_truncation = None;
                }
            }
            facts.has_late_names |=
                self.has_late_names && self.has_late_name(dictionary, node.location);
            facts.managed = self.managed_statuses.get(index).copied().flatten();
            self.stack_facts[index].set(Some(facts));
        }
        facts
    }

    fn has_late_name(&self, dictionary: &Dictionary, location: LocationId) -> bool {
        let details = dictionary
            .locations
            .get(location)
            .and_then(|location| dictionary.binary_details.get(&location.binary));
        details.is_some_and(|details| details.has_late_names)
            && self.function_index(dictionary, location).is_ok()
    }

    /// Returns whether a stack is an unnamed outermost frame of libc, and one of another binary.
    ///
    /// A stripped C library hides the names of its functions that start threads, and this is how
    /// a chain of frame pointers ends in one of them.
    fn is_started_by_stripped_libc(&self, dictionary: &Dictionary, node: &StackNode) -> bool {
        let Some(caller) = dictionary.stacks.get(node.caller) else { return false };
        let is_in_libc = |location| dso_at(dictionary, location).is_some_and(|dso| is_libc(&dso));
        let is_in_file =
            binary_at(dictionary, node.location).is_some_and(|it| it.kind == BinaryKind::FILE);
        // Its files read as they did, and it took a kernel frame for such a callee too.
        let is_from_first_release = dictionary.observing.is_none();
        caller.caller <= StackId::LAST_EMPTY
            && self.function_index(dictionary, caller.location).is_err()
            && is_in_libc(caller.location)
            && !is_in_libc(node.location)
            && (is_in_file || is_from_first_release)
    }
}

/// Returns whether a stack is the kernel's chain of frame pointers, which ends without a sign.
fn is_end_of_frame_pointers(cause: Truncation) -> bool {
    cause == Truncation::UNKNOWN || cause == Truncation::NO_FRAME_POINTER
}

/// Returns the binary that a location is in.
pub fn binary_at(dictionary: &Dictionary, location: LocationId) -> Option<&Binary> {
    dictionary.binaries.get(dictionary.locations.get(location)?.binary)
}

/// Returns the file name of the binary that a location is in, which perf calls its DSO.
pub fn dso_at(dictionary: &Dictionary, location: LocationId) -> Option<Arc<str>> {
    let path = text::strip_deleted(&binary_at(dictionary, location)?.path);
    // A file that is mounted by itself, as runc does with its own binary, has the path `/`.
    let file_name = path.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty()).unwrap_or(path);
    Some(text::from_bytes(file_name).into())
}

/// Adds the functions that `dictionary` lacks and that a file in `debug_dirs` has.
pub fn add_from_debug_files(dictionary: &mut Dictionary, debug_dirs: &DebugDirs) {
    let mut unnamed_offsets: HashMap<BinaryId, Vec<u64>> = HashMap::default();
    for &location in dictionary.locations.entries() {
        if dictionary.function_at(location).is_err() {
            unnamed_offsets.entry(location.binary).or_default().push(location.offset);
        }
    }
    for (id, offsets) in unnamed_offsets {
        let Some(binary) = dictionary.binaries.get(id) else { continue };
        let Some(details) = dictionary.binary_details.get(&id) else { continue };
        if binary.kind != BinaryKind::FILE {
            continue;
        }
        // Only an imported perf.data relies on the reader's own binaries.
        let local_path = (details.error == SymbolError::NO_BINARY)
            .then(|| Path::new(OsStr::from_bytes(&binary.path)));
        if let Some(functions) = debug_dirs.find_functions(details, local_path, offsets) {
            dictionary.add_debug_functions(id, functions.named);
            for range in functions.unnamed {
                dictionary.unnamed.add(id, range);
            }
        }
    }
    dictionary.index_functions();
}
