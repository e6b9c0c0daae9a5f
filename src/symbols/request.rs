//! What the writer asks about a binary, and what it gets back.

use super::{JitCode, JitdumpRequest};
use crate::binaries::{Elf, ImageRef, PinResult};
use crate::format::records::{BinaryDetails, BinaryKind, LoadSegment, SymbolError};
use crate::format::{BinaryId, Function, SegmentId};
use crate::model::MonotonicNs;
use crate::util::QueueKey;
use std::sync::Arc;

/// The most bytes of names in one response.
const MAX_NAME_BYTES: usize = 4 << 20;

/// A binary of one segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SegmentBinary {
    pub segment: SegmentId,
    pub binary: BinaryId,
}

/// Where the names of a binary are to be found.
#[derive(Clone, Debug)]
pub enum SymbolSource {
    /// An image, with the result of pinning its file as it was when the binary got its id.
    Image {
        image: ImageRef,
        pin_result: Option<PinResult>,
    },
    Jit(Arc<JitCode>),
    Jitdump(JitdumpRequest),
}

impl SymbolSource {
    /// Returns the key of the worker queue. Binaries on one filesystem share a key, so a hung
    /// mount blocks only them.
    pub fn queue_key(&self) -> QueueKey {
        match self {
            Self::Image { pin_result: Some(Ok(binary)), .. } => binary.queue_key(),
            Self::Image { image, .. } if image.binary_kind() == BinaryKind::KERNEL => {
                QueueKey::Named("kernel")
            }
            Self::Image { .. } => QueueKey::Named("no file"),
            Self::Jitdump(request) => QueueKey::Process(request.dump.code().pid().0),
            Self::Jit(code) => QueueKey::Process(code.pid().0),
        }
    }
}

/// A request for the functions at some offsets of a binary.
#[derive(Debug)]
pub struct SymbolRequest {
    pub target: SegmentBinary,
    pub source: SymbolSource,
    pub offsets: Vec<u64>,
    /// No sample at those offsets is older than this.
    pub since: MonotonicNs,
}

/// The answer to a [`SymbolRequest`].
#[derive(Debug)]
pub struct SymbolResponse {
    pub target: SegmentBinary,
    pub symbols: ResolvedSymbols,
}

/// The functions that were found at the requested offsets, and what else was learned on the way.
#[derive(Debug, Default)]
pub struct ResolvedSymbols {
    /// Its `binary` is left for the receiver to fill in.
    pub details: BinaryDetails,
    pub functions: Vec<Function>,
    /// The offsets of the functions that were hit and have no name.
    pub unnamed: Vec<std::ops::Range<u64>>,
    /// How many of the offsets have got a name.
    pub named_offsets: u64,
    /// Whether JIT code has been replaced, or the kernel's list of modules has changed.
    pub has_code_changed: bool,
    /// Whether the functions cannot move, so that no offset inside them need be requested again.
    pub is_cacheable: bool,
    name_bytes: usize,
}

impl ResolvedSymbols {
    /// Creates a result without functions. `error` is why offsets that get none have no name.
    pub fn empty(error: SymbolError) -> Self {
        Self { details: BinaryDetails { error, ..BinaryDetails::default() }, ..Self::default() }
    }

    /// Creates a result without functions, for a binary with this build id and these segments.
    pub fn of_binary(build_id: &[u8], loads: &[LoadSegment], error: SymbolError) -> Self {
        let details = BinaryDetails {
            build_id: build_id.into(),
            loads: loads.into(),
            error,
            ..BinaryDetails::default()
        };
        Self { details, ..Self::default() }
    }

    /// Creates a result without functions, for an ELF file whose tables were read with `error`.
    pub(super) fn of_elf(elf: &Elf, error: Option<SymbolError>) -> Self {
        Self::of_binary(&elf.build_id, &elf.loads, error.unwrap_or(SymbolError::NO_FUNCTION))
    }

    /// Creates the result for `offsets` in one function that the kernel has generated.
    pub fn of_generated(name: &[u8], start: u64, size: u64, offsets: &[u64]) -> Self {
        let function = Function { start, size, name: name.into() }.inverted();
        Self::empty(SymbolError::NO_FUNCTION).with_functions(offsets, |_| Some(function.clone()))
    }

    /// Adds the functions that `find` returns for the sorted `offsets`. It is not called again for
    /// an offset in the function that it has just returned.
    pub(super) fn with_functions(
        mut self,
        offsets: &[u64],
        mut find: impl FnMut(u64) -> Option<Function>,
    ) -> Self {
        self.is_cacheable = true;
        for &offset in offsets {
            if self.functions.last().is_some_and(|last| last.contains(offset)) {
                self.named_offsets += 1;
            } else if self.name_bytes <= MAX_NAME_BYTES
                && let Some(function) = find(offset)
            {
                self.add(function);
            }
        }
        self
    }

    /// Adds the ranges that `find` returns for those of the sorted `offsets` that have no function.
    pub(super) fn with_unnamed(
        mut self,
        offsets: &[u64],
        find: impl Fn(u64) -> Option<std::ops::Range<u64>>,
    ) -> Self {
        let mut functions = self.functions.iter().peekable();
        for &offset in offsets {
            while functions.next_if(|next| next.start <= offset && !next.contains(offset)).is_some()
            {
            }
            let is_named = functions.peek().is_some_and(|function| function.contains(offset));
            if !is_named && !self.unnamed.last().is_some_and(|last| last.contains(&offset)) {
                self.unnamed.extend(find(offset));
            }
        }
        self
    }

    /// Adds the function of one offset, unless the names have become too large.
    pub fn add(&mut self, function: Function) {
        self.name_bytes += function.name.len();
        if self.name_bytes > MAX_NAME_BYTES {
            self.details.error = SymbolError::TOO_LARGE;
            return;
        }
        self.named_offsets += u64::from(!function.name.is_empty());
        self.functions.push(function);
    }

    /// Adds a function without a name, which withdraws the names that a range was given earlier.
    pub(super) fn withdraw(&mut self, range: std::ops::Range<u64>) {
        self.functions.push(Function {
            start: range.start,
            size: range.end - range.start,
            name: Box::default(),
        });
    }

    /// Returns about how many bytes it points to.
    pub fn heap_bytes(&self) -> usize {
        self.name_bytes + size_of_val(&*self.functions) + size_of_val(&*self.unnamed)
    }

    /// Sets [`Self::has_code_changed`].
    pub(super) fn with_code_changed(self, has_code_changed: bool) -> Self {
        Self { has_code_changed, ..self }
    }

    /// Notes that some names come from a perf map that was written long after their samples.
    pub fn mark_late_names(&mut self) {
        self.details.has_late_names = true;
    }

    /// Moves a result for the running kernel to one of the same build that was `shift` bytes lower.
    pub fn shifted_down(mut self, shift: u64) -> Self {
        // Offsets are inverted addresses, so they move the other way.
        for function in &mut self.functions {
            function.start = function.start.wrapping_add(shift);
        }
        for load in &mut self.details.loads {
            load.address = load.address.wrapping_sub(shift);
        }
        self
    }
}
