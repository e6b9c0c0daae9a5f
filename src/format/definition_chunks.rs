//! [`DefinitionWriter`], which keeps the definitions of code apart from those of tasks.
//!
//! Code is most of a recording's bytes. Where it has chunks of its own, a question about workloads
//! need not read them.

use super::records::is_code_kind;
use super::wire::{PayloadWriter, Record};

/// Less code than this shares a chunk with the tasks, since a chunk has a header and its own tables.
const MIN_SEPARATE_CODE_BYTES: usize = 4096;

/// The definitions that are not sealed yet.
#[derive(Default)]
pub struct DefinitionWriter {
    /// The segment's header, events, tasks and cgroups.
    pub tasks: PayloadWriter,
    /// Binaries, functions, lines, locations and stacks.
    pub code: PayloadWriter,
}

impl DefinitionWriter {
    /// Appends a record that has only fields.
    pub fn record<R: Record>(&mut self, record: &R) {
        if is_code_kind(R::KIND) { &mut self.code } else { &mut self.tasks }.record(record);
    }

    /// Returns their size before compression.
    #[inline]
    pub fn size(&self) -> usize {
        self.tasks.bytes().len() + self.code.bytes().len()
    }

    /// Moves the code behind the tasks if it is too little for a chunk of its own.
    pub fn join_if_small(&mut self) {
        if self.code.bytes().len() < MIN_SEPARATE_CODE_BYTES && !self.tasks.bytes().is_empty() {
            self.tasks.append(&self.code);
            self.code.clear();
        }
    }

    /// Empties it, and keeps the memory.
    pub fn clear(&mut self) {
        self.tasks.clear();
        self.code.clear();
    }
}
