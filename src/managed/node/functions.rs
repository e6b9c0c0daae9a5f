//! The names, files and first lines of a process's functions: the cache of [`Functions`].

use super::heap::{Heap, is_object, small_integer};
use super::scripts::{ScriptId, Scripts};
use crate::managed::memory::Fields;
use crate::model::{ManagedFrame, ManagedFunction};
use foldhash::HashMap;
use std::sync::Arc;

const SCRIPT_NAME: usize = 16;
/// About what an entry takes beside its texts.
const ENTRY_BYTES: usize = 200;

/// What tells a function from others, wherever the collector moves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FunctionId {
    script: ScriptId,
    /// The position of its first character.
    start: u32,
}

/// A function that was written in JavaScript.
#[derive(Clone, Debug)]
pub struct Function {
    pub id: FunctionId,
    /// Its line is the one at which it starts.
    pub frame: ManagedFrame,
    /// Whether its line has been looked for. Until then it is not kept.
    pub is_final: bool,
}

/// What a function's `ScopeInfo` says about it.
struct Scope {
    /// The strings for its own name, and for the name that V8 has inferred from an assignment.
    names: [Option<u64>; 2],
    start: u32,
}

struct Entry {
    /// The `ScopeInfo` and the script that it was read from.
    sources: [u64; 2],
    /// `None` for a builtin or a function of C++.
    function: Option<Function>,
}

/// The functions that have been in stacks, by the addresses of their `SharedFunctionInfo`.
#[derive(Default)]
pub struct Functions {
    entries: HashMap<u64, Entry>,
    scripts: Scripts,
    /// It counts those that were replaced too.
    heap_bytes: usize,
}

impl Scope {
    /// Reads the `ScopeInfo` at `address`. `scope-info.tq` describes which fields it has.
    fn read(heap: &Heap<'_>, address: u64) -> Option<Self> {
        const MODULE_SCOPE: [u64; 2] = [3, 5];
        const HAS_SAVED_CLASS_VARIABLE: u64 = 1 << 10;
        const HAS_FUNCTION_VARIABLE: u64 = 0b11 << 12;
        const HAS_INFERRED_NAME: u64 = 1 << 14;
        /// From this many variables on, their names are in one table.
        const MAX_INLINE_NAMES: usize = 75;
        let version = heap.layout.version;
        let slot = |index: usize| heap.field(address, 8 + 8 * index);
        let flags = if version.has_fixed_scope_header { slot(0)? } else { slot(0)? >> 32 };
        let variable_count = usize::try_from(small_integer(slot(2)?)?).ok()?;
        let is_module = flags & 0xf == MODULE_SCOPE[usize::from(version.has_fixed_scope_header)];

        let mut index = heap.layout.scope_first_variable
            + usize::from(is_module && version.has_early_module_count)
            + if variable_count < MAX_INLINE_NAMES { variable_count } else { 1 }
            + variable_count
            + usize::from(flags & HAS_SAVED_CLASS_VARIABLE != 0);
        let mut optional = |flag: u64, slot_count: usize| {
            let first = (flags & flag != 0).then_some(index)?;
            index += slot_count;
            slot(first)
        };
        let names = [optional(HAS_FUNCTION_VARIABLE, 2), optional(HAS_INFERRED_NAME, 1)];
        let start = slot(if version.has_fixed_scope_header { 3 } else { index })?;
        Some(Self { names, start: small_integer(start)?.try_into().ok()? })
    }
}

impl Functions {
    /// Renews the allowance for reading scripts. It is called once for each sample.
    pub fn begin_reading(&mut self) {
        self.scripts.begin_reading();
    }

    /// Returns about how many bytes it keeps.
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes + self.scripts.heap_bytes()
    }

    /// Returns the function with this `SharedFunctionInfo`.
    ///
    /// The inner option is `None` for a builtin, a function of C++, or another kind of object. The
    /// outer one is `None` if it cannot be read.
    pub fn get(&mut self, heap: &mut Heap<'_>, shared_info: u64) -> Option<Option<Function>> {
        let layout = heap.layout;
        if heap.type_of(shared_info)? != layout.types.shared_info {
            return Some(None);
        }
        let region = layout.shared_info_region(shared_info);
        let fields = heap.memory.bytes(region.address, 0, region.size)?;
        let sources = [fields.word(layout.shared_name)?, fields.word(layout.shared_script)?];
        if let Some(entry) = self.entries.get(&shared_info).filter(|it| it.sources == sources) {
            return Some(entry.function.clone());
        }
        let [scope, script] = sources;
        if !is_object(scope) || heap.type_of(scope)? != layout.types.scope_info {
            self.heap_bytes += ENTRY_BYTES;
            self.entries.insert(shared_info, Entry { sources, function: None });
            return Some(None);
        }
        let function = self.read(heap, scope, script)?;
        if function.is_final {
            let ManagedFunction { name, file } = &*function.frame.function;
            self.heap_bytes += ENTRY_BYTES + name.len() + file.as_ref().map_or(0, |it| it.len());
            self.entries.insert(shared_info, Entry { sources, function: Some(function.clone()) });
        }
        Some(Some(function))
    }

    fn read(&mut self, heap: &mut Heap<'_>, scope: u64, mut script: u64) -> Option<Function> {
        /// Under a debugger, V8 11 has a `DebugInfo` in place of the script, with that in it.
        const DEBUG_INFO_SCRIPT: usize = 24;
        if heap.type_of(script)? != heap.layout.types.script {
            script = heap.field(script, DEBUG_INFO_SCRIPT)?;
            heap.type_of(script).filter(|&kind| kind == heap.layout.types.script)?;
        }
        let Scope { names, start } = Scope::read(heap, scope)?;
        let file = heap.text(heap.field(script, SCRIPT_NAME)?).filter(|file| !file.is_empty());
        let file = file.as_deref().map(|file| file.strip_prefix("file://").unwrap_or(file));
        let mut names = names.into_iter().filter_map(|name| heap.text(name?));
        let name = names.find(|name| !name.is_empty()).unwrap_or_else(|| anonymous_name(file));

        let id = FunctionId { script: ScriptId::read(heap, script)?, start };
        let line = self.scripts.line_of(heap, script, id.script, start);
        let function = Arc::new(ManagedFunction {
            name: name.as_bytes().into(),
            file: file.map(|file| file.as_bytes().into()),
        });
        let frame = ManagedFrame { function, line: line.unwrap_or(0) };
        Some(Function { id, frame, is_final: line.is_some() })
    }
}

/// Returns the name of a function that has none, or of a script's own code.
fn anonymous_name(file: Option<&str>) -> String {
    match file {
        Some(file) if file.starts_with("node:") => format!("(anonymous in {file})"),
        Some(file) => format!("(anonymous in {})", file.rsplit('/').next().unwrap_or(file)),
        None => "(anonymous)".into(),
    }
}
