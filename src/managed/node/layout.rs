//! Where one version of V8 has the fields that are read: its [`Layout`].
//!
//! V8 exports most of that as constants whose names start with `v8dbg_`. The rest is in
//! [`VERSIONS`], from `src/objects/code.h` and `scope-info.tq` of each version.

use crate::managed::memory::{Blocks, Fields, Region};
use crate::managed::runtime_binary::Exports;
use crate::managed::{Memory, RuntimeBinary};
use crate::model::{Language, MissingFrames, RuntimeVersion};

const PREFIX: &str = "v8dbg_";
const MAJOR: &str = "_ZN2v88internal7Version6major_E";
const MINOR: &str = "_ZN2v88internal7Version6minor_E";
/// No field is further into its object.
const MAX_OFFSET: u64 = 256;
/// What a small integer is shifted by, less its tag. It is 0 with compressed pointers.
const SMI_SHIFT: u64 = 31;

/// What a version of V8 does not say about itself. Each number is an offset in bytes.
#[derive(Debug)]
pub struct Version {
    v8: RuntimeVersion,
    /// A `Code`'s data for deoptimization, or for baseline code its bytecode.
    pub code_data: usize,
    pub code_positions: usize,
    pub code_flags: usize,
    pub code_size: usize,
    /// Whether a `ScopeInfo`'s flags are a plain number, and its position comes before its variables.
    pub has_fixed_scope_header: bool,
    /// Whether a module's `ScopeInfo` has one more field before its variables.
    pub has_early_module_count: bool,
}

/// Those of Node 20, 22 and 24.
pub const VERSIONS: [Version; 3] = [
    Version {
        v8: RuntimeVersion { major: 11, minor: 3 },
        code_data: 16,
        code_positions: 24,
        code_flags: 48,
        code_size: 56,
        has_fixed_scope_header: false,
        has_early_module_count: false,
    },
    Version {
        v8: RuntimeVersion { major: 12, minor: 4 },
        code_data: 8,
        code_positions: 16,
        code_flags: 48,
        code_size: 52,
        has_fixed_scope_header: false,
        has_early_module_count: true,
    },
    Version {
        v8: RuntimeVersion { major: 13, minor: 6 },
        code_data: 8,
        code_positions: 16,
        code_flags: 52,
        code_size: 56,
        has_fixed_scope_header: true,
        has_early_module_count: true,
    },
];

/// The numbers by which a map tells the kind of its objects.
#[derive(Debug)]
pub struct Types {
    pub shared_info: u16,
    pub scope_info: u16,
    pub script: u16,
    pub code: u16,
    pub bytecode: u16,
}

/// The indices in the array of optimized code's data for deoptimization.
#[derive(Debug)]
pub struct DeoptimizationLayout {
    pub literals: usize,
    pub inlining_positions: usize,
    pub shared_info: usize,
    /// Whether that is a wrapper, whose first field is the `SharedFunctionInfo`.
    pub is_shared_info_wrapped: bool,
}

/// All that is constant for one build of V8.
#[derive(Debug)]
pub struct Layout {
    pub version: &'static Version,
    pub types: Types,
    /// The offset of the `SharedFunctionInfo` in a `JSFunction`, which is a closure.
    pub closure_shared_info: usize,
    /// The offsets in a `SharedFunctionInfo`. The name can be a `ScopeInfo` that has it.
    pub shared_name: usize,
    pub shared_script: usize,
    /// The index of the first variable in a `ScopeInfo`.
    pub scope_first_variable: usize,
    /// The kinds of code above this one are optimized.
    pub baseline_kind: u64,
    pub deoptimization: DeoptimizationLayout,
    /// The kinds of frame through which JavaScript calls C++.
    pub exit_frames: Vec<u64>,
}

/// The exported constants of one process.
struct Constants<'a> {
    exports: Exports,
    blocks: Blocks<'a>,
}

impl Constants<'_> {
    fn variable(&mut self, name: &str) -> Option<u64> {
        self.blocks.get(*self.exports.get(name)?, 4)?.uint(0, 4)
    }

    /// Returns a constant by the beginning of its name. A field's ends in its type, which varies.
    fn get(&mut self, name: &str) -> Option<u64> {
        let start = format!("{PREFIX}{name}");
        let name = self.exports.keys().filter(|name| name.starts_with(&start)).min()?.clone();
        self.variable(&name)
    }

    fn offset(&mut self, name: &str) -> Option<usize> {
        self.get(name).filter(|&offset| offset < MAX_OFFSET).map(|offset| offset as usize)
    }

    fn instance_type(&mut self, class: &str) -> Option<u16> {
        self.get(&format!("type_{class}__"))?.try_into().ok()
    }

    fn layout(&mut self, version: &'static Version) -> Option<Layout> {
        let wrapped = self.offset("DeoptimizationDataWrappedSharedFunctionInfoIndex");
        let exit_frames = ["ExitFrame", "BuiltinExitFrame", "ApiCallbackExit", "ApiAccessorExit"];
        (self.get("SmiShiftSize")? == SMI_SHIFT).then_some(Layout {
            version,
            types: Types {
                shared_info: self.instance_type("SharedFunctionInfo")?,
                scope_info: self.instance_type("ScopeInfo")?,
                script: self.instance_type("Script")?,
                code: self.instance_type("Code")?,
                bytecode: self.instance_type("BytecodeArray")?,
            },
            closure_shared_info: self.offset("class_JSFunction__shared__")?,
            shared_name: self.offset("class_SharedFunctionInfo__name_or_scope_info__")?,
            shared_script: self.offset("class_SharedFunctionInfo__script_")?,
            scope_first_variable: self.offset("scopeinfo_idx_first_vars")?,
            baseline_kind: self.get("CodeKindBaseline")?,
            deoptimization: DeoptimizationLayout {
                literals: self.offset("DeoptimizationDataLiteralArrayIndex")?,
                inlining_positions: self.offset("DeoptimizationDataInliningPositionsIndex")?,
                shared_info: wrapped.or(self.offset("DeoptimizationDataSharedFunctionInfoIndex"))?,
                is_shared_info_wrapped: wrapped.is_some(),
            },
            exit_frames: (exit_frames.iter())
                .filter_map(|name| self.get(&format!("frametype_{name}")))
                .collect(),
        })
    }
}

impl Layout {
    /// Reads it from a running process, or returns `None` if `binary` does not hold V8.
    pub fn read(
        binary: &RuntimeBinary<'_>,
        memory: &dyn Memory,
    ) -> Option<Result<Self, MissingFrames>> {
        let is_wanted = |name: &str| name.starts_with(PREFIX) || name == MAJOR || name == MINOR;
        let exports = binary.exports(is_wanted).filter(|exports| !exports.is_empty())?;
        let mut constants = Constants { exports, blocks: Blocks::new(memory) };
        let [major, minor] = [MAJOR, MINOR].map(|name| constants.variable(name).unwrap_or(0) as u8);
        let v8 = RuntimeVersion { major, minor };
        let version = VERSIONS.iter().find(|version| version.v8 == v8);
        let layout = version.and_then(|version| constants.layout(version));
        Some(layout.ok_or(MissingFrames::unsupported(Language::JavaScript, v8)))
    }

    /// Returns the part of a closure that is read.
    pub fn closure_region(&self, closure: u64) -> Region {
        Region::at(closure - 1, 0, self.closure_shared_info + 8)
    }

    /// Returns the part of a `SharedFunctionInfo` that is read.
    pub fn shared_info_region(&self, shared_info: u64) -> Region {
        Region::at(shared_info - 1, 0, self.shared_name.max(self.shared_script) + 8)
    }
}
