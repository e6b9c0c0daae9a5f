//! The names of a segment's locations, and whether its stacks are whole.

use super::{Segment, Value};
use crate::format::entries::{Unnamed, binary_kind};
use crate::format::{Dictionary, root};
use crate::symbols::{DebugFolders, demangle};
use crate::text;
use foldhash::HashMap;
use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

/// A chain of frame pointers does not say whether it is whole, but one that gets to any of these is.
const OUTERMOST: &[&[u8]] = &[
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

/// Worked out on demand.
pub(super) struct Functions {
    /// Beside the dictionary's locations.
    of_location: Vec<OnceCell<Result<u32, Unnamed>>>,
    /// Beside its functions.
    names: Vec<OnceCell<Rc<str>>>,
    /// Beside its stacks.
    is_whole: OnceCell<Vec<bool>>,
}

impl Functions {
    pub fn new(dictionary: &Dictionary) -> Self {
        Self {
            of_location: vec![OnceCell::new(); dictionary.locations.items().len()],
            names: vec![OnceCell::new(); dictionary.functions.len()],
            is_whole: OnceCell::new(),
        }
    }
}

/// Adds the names that the recording lacks and `folders` have.
pub(super) fn add_from_debug_files(dictionary: &mut Dictionary, folders: &DebugFolders) {
    let mut unnamed: HashMap<u32, Vec<u64>> = HashMap::default();
    for &location in dictionary
        .locations
        .items()
        .iter()
        .filter(|&&location| dictionary.function_at(location).is_err())
    {
        unnamed.entry(location.binary).or_default().push(location.offset);
    }
    for (id, offsets) in unnamed {
        let binary = dictionary.binaries.get(id).filter(|binary| binary.kind == binary_kind::FILE);
        let Some((binary, details)) = binary.zip(dictionary.details.get_mut(&id)) else { continue };
        // Only a converted perf.data relies on the reader's own binaries.
        let own = (details.unnamed == Unnamed::NO_BINARY)
            .then(|| PathBuf::from(OsStr::from_bytes(&binary.path)));
        if let Some(functions) = folders.functions(details, own, offsets) {
            details.unnamed = Unnamed::NO_FUNCTION;
            dictionary.functions.extend(functions.into_iter().map(|function| (id, function)));
        }
    }
    dictionary.index_functions();
}

impl Segment {
    /// The index of a location's function, or why it has none.
    #[inline]
    pub fn function(&self, location: u32) -> Result<u32, Unnamed> {
        let Dictionary { locations, .. } = &self.dictionary;
        let index = locations.index(location).ok_or(Unnamed::UNMAPPED)?;
        *self.functions.of_location[index].get_or_init(|| {
            self.dictionary.function_at(locations.items()[index]).map(|function| function as u32)
        })
    }

    pub fn sym(&self, location: u32) -> Value {
        let index = self.function(location).ok()? as usize;
        let name = self.functions.names[index].get_or_init(|| {
            let name = &self.dictionary.functions[index].1.name;
            let is_jit =
                self.binary(location).is_some_and(|binary| binary.kind == binary_kind::JIT);
            if is_jit { text::from_bytes(name).into() } else { demangle(name).into() }
        });
        Some(name.clone())
    }

    /// Stands in for the name of a location that has none.
    pub fn address(&self, location: u32) -> Value {
        let offset = self.offset(location).filter(|_| self.function(location).is_err())?;
        Some(
            self.dso(location)
                .map_or_else(|| format!("{offset:#x}"), |dso| format!("{dso}+{offset:#x}"))
                .into(),
        )
    }

    /// The function's name, or else its binary and offset.
    pub fn frame_name(&self, location: u32) -> Rc<str> {
        self.sym(location).or_else(|| self.address(location)).unwrap_or_else(|| "[unknown]".into())
    }

    /// Whether a stack reaches the start of its thread.
    #[inline]
    pub fn is_whole(&self, stack: u32) -> bool {
        self.dictionary
            .stacks
            .index(stack)
            .is_some_and(|index| self.functions.is_whole.get_or_init(|| self.judge_stacks())[index])
    }

    fn judge_stacks(&self) -> Vec<bool> {
        let Dictionary { stacks, functions, .. } = &self.dictionary;
        let is_outermost: Vec<bool> =
            functions.iter().map(|(_, function)| OUTERMOST.contains(&&*function.name)).collect();
        let is_in = |location: u32, libraries: &[&str]| {
            self.dso(location)
                .is_some_and(|dso| libraries.iter().any(|start| dso.starts_with(start)))
        };
        let mut is_whole = Vec::with_capacity(stacks.items().len());
        for node in stacks.items() {
            let caller =
                stacks.index(node.caller).map(|index| (is_whole[index], stacks.items()[index]));
            // A stripped C library hides its names, but calls into other binaries from its outer end only to start a thread.
            let starts_thread = || match caller {
                Some((_, caller))
                    if caller.caller <= root::CUT && self.function(caller.location).is_err() =>
                {
                    let libraries = ["libc.so", "libc-", "libpthread", "ld-musl"];
                    is_in(caller.location, &libraries) && !is_in(node.location, &libraries)
                }
                _ => false,
            };
            is_whole.push(
                caller.map_or(node.caller == root::COMPLETE, |(is_whole, _)| is_whole)
                    || self
                        .function(node.location)
                        .is_ok_and(|function| is_outermost[function as usize])
                    || starts_thread(),
            );
        }
        is_whole
    }
}
