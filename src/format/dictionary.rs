//! A segment's definitions after decoding.
//!
//! If a definitions chunk is corrupt, its ids resolve to `None`, and never to a different entry.

use super::functions::FunctionTable;
use super::id_table::IdTable;
use super::records::{
    Binary, BinaryDetails, Cgroup, CgroupBlock, CgroupRemoved, Comm, Container, ContainerExit,
    ContextName, Cut, EventInfo, FunctionBlock, LineBlock, LocationBlock, NamespaceOrdinal,
    NamespaceSet, NamespaceSetBlock, Observing, Record, RuntimeCode, SegmentHeader,
    SourceFrameBlock, SourceNameBlock, StackBlock, StoreLimits, SymbolError, TaskContext,
    TruncationBlock, UnnamedBlock, WaitContextBlock,
};
use super::source_lines::SourceTable;
use super::unnamed::UnnamedTable;
use super::wire::{RawRecord, WireReader};
use super::{
    BinaryId, CgroupId, CommId, ContextId, DecodeError, Function, FunctionIndex, Location,
    LocationId, NamespaceSetId, StackId, StackNode, Thinning, WaitContext, WaitContextId, cgroups,
    namespace_sets, stacks, waits,
};
use crate::model::{ContainerMetadata, EventId, MonotonicNs, Namespace, Truncation};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

// The limits of `docs/format.md`. The encoder ends a segment far below them.
const MAX_DEFINITION_BYTES: usize = 32 << 20;
const MAX_STACKS: usize = 1 << 20;
const MAX_ENTRIES: usize = 1 << 17;
/// The most namespaces, labels and load segments in all lists together. Each is far larger in
/// memory than in the file.
const MAX_LIST_ITEMS: usize = 1 << 20;

/// What each id of one segment stands for. Only this module and the reader's `FrameView` change
/// the tables.
#[derive(Debug)]
pub struct Dictionary {
    pub header: Option<SegmentHeader>,
    pub events: IdTable<EventId, EventInfo>,
    pub comms: IdTable<CommId, Comm>,
    pub namespace_sets: IdTable<NamespaceSetId, NamespaceSet>,
    pub cgroups: IdTable<CgroupId, Cgroup>,
    pub containers: HashMap<CgroupId, ContainerMetadata>,
    pub removal_times: HashMap<CgroupId, MonotonicNs>,
    pub exit_statuses: HashMap<CgroupId, u8>,
    /// `None` for a segment of the first release.
    pub observing: Option<Observing>,
    pub contexts: IdTable<ContextId, TaskContext>,
    pub wait_contexts: IdTable<WaitContextId, WaitContext>,
    wait_context_ids: Vec<WaitContextId>,
    pub binaries: IdTable<BinaryId, Binary>,
    pub binary_details: HashMap<BinaryId, BinaryDetails>,
    pub runtime_code: HashSet<BinaryId>,
    pub functions: FunctionTable,
    pub unnamed: UnnamedTable,
    pub sources: SourceTable,
    pub locations: IdTable<LocationId, Location>,
    pub stacks: IdTable<StackId, StackNode>,
    /// Why frames are missing, by the stack that consists of the outermost frame that is there.
    pub truncations: HashMap<StackId, Truncation>,
    /// The entries of `stacks` as the file has them, if a reader has changed those and kept these.
    pub stored_stacks: Option<Vec<StackNode>>,
    pub cut: Option<Cut>,
    pub thinning: Option<Thinning>,
    pub store_limits: Option<StoreLimits>,
    pub context_names: HashMap<ContextId, Arc<str>>,
    pub namespace_ordinals: HashMap<Namespace, u32>,
    payload_bytes: usize,
    list_items: usize,
}

impl Default for Dictionary {
    fn default() -> Self {
        Self {
            header: None,
            events: IdTable::new(MAX_ENTRIES),
            comms: IdTable::new(MAX_ENTRIES),
            namespace_sets: IdTable::new(MAX_ENTRIES),
            cgroups: IdTable::new(MAX_ENTRIES),
            containers: HashMap::default(),
            removal_times: HashMap::default(),
            exit_statuses: HashMap::default(),
            observing: None,
            contexts: IdTable::new(MAX_ENTRIES),
            wait_contexts: IdTable::new(MAX_ENTRIES),
            wait_context_ids: Vec::new(),
            binaries: IdTable::new(MAX_ENTRIES),
            binary_details: HashMap::default(),
            runtime_code: HashSet::default(),
            functions: FunctionTable::default(),
            unnamed: UnnamedTable::default(),
            sources: SourceTable::default(),
            locations: IdTable::new(MAX_STACKS),
            stacks: IdTable::new(MAX_STACKS),
            truncations: HashMap::default(),
            stored_stacks: None,
            cut: None,
            thinning: None,
            store_limits: None,
            context_names: HashMap::default(),
            namespace_ordinals: HashMap::default(),
            payload_bytes: 0,
            list_items: 0,
        }
    }
}

impl Dictionary {
    /// Adds those records in the payload of a definitions chunk whose kinds are wanted.
    pub fn decode_some(
        &mut self,
        payload: &[u8],
        wants_kind: impl Fn(u64) -> bool,
    ) -> Result<(), DecodeError> {
        self.payload_bytes += payload.len();
        let mut payload = WireReader::new(payload);
        while let Some(record) = payload.next_record()? {
            self.check_limits()?;
            if wants_kind(record.kind) {
                self.define(record)?;
            }
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<(), DecodeError> {
        if self.payload_bytes > MAX_DEFINITION_BYTES || self.list_items > MAX_LIST_ITEMS {
            return Err(DecodeError::TooLarge);
        }
        Ok(())
    }

    fn define(&mut self, record: RawRecord<'_>) -> Result<(), DecodeError> {
        let mut body = record.body;
        match record.kind {
            SegmentHeader::KIND => self.header = Some(body.fields()?),
            EventInfo::KIND => {
                let event: EventInfo = body.fields()?;
                self.events.define(event.id, event)?;
            }
            Comm::KIND => {
                let comm: Comm = body.fields()?;
                self.comms.define(comm.id, comm)?;
            }
            NamespaceSetBlock::KIND => namespace_sets::read(body, |set| {
                self.list_items += set.members.len();
                self.check_limits()?;
                self.namespace_sets.define(set.id, set)
            })?,
            CgroupBlock::KIND => {
                cgroups::read(body, |cgroup| self.cgroups.define(cgroup.id, cgroup))?
            }
            CgroupRemoved::KIND => {
                let CgroupRemoved { cgroup, time } = body.fields()?;
                if self.cgroups.get(cgroup).is_some() {
                    self.removal_times.insert(cgroup, time);
                }
            }
            Container::KIND => self.define_container(body.fields()?),
            TaskContext::KIND => {
                let mut context: TaskContext = body.fields()?;
                if !body.rest().is_empty() {
                    context.parent = body.fields()?;
                }
                self.contexts.define(context.id, context)?;
            }
            Observing::KIND => self.observing = Some(body.fields()?),
            ContainerExit::KIND => {
                let ContainerExit { cgroup, status } = body.fields()?;
                // It can precede its cgroup's definition, which is held back with others.
                self.list_items += 1;
                self.exit_statuses.insert(cgroup, status);
            }
            WaitContextBlock::KIND => waits::read_contexts(body, |id, context| {
                self.list_items += 1;
                self.wait_context_ids.push(id);
                self.check_limits()?;
                self.wait_contexts.define(id, context)
            })?,
            Binary::KIND => {
                let binary: Binary = body.fields()?;
                self.binaries.define(binary.id, binary)?;
            }
            BinaryDetails::KIND => {
                let details: BinaryDetails = body.fields()?;
                self.list_items += details.loads.len();
                if self.binaries.get(details.binary).is_some() {
                    self.binary_details.insert(details.binary, details);
                }
            }
            RuntimeCode::KIND => {
                let RuntimeCode { binary } = body.fields()?;
                if self.binaries.get(binary).is_some() {
                    self.runtime_code.insert(binary);
                }
            }
            Cut::KIND => self.cut = Some(body.fields()?),
            Thinning::KIND => self.thinning = Some(body.fields()?),
            StoreLimits::KIND => self.store_limits = Some(body.fields()?),
            ContextName::KIND => {
                let ContextName { context, name } = body.fields()?;
                self.list_items += 1;
                self.context_names.insert(context, name.into());
            }
            NamespaceOrdinal::KIND => {
                let NamespaceOrdinal { namespace, ordinal } = body.fields()?;
                self.list_items += 1;
                self.namespace_ordinals.insert(namespace, ordinal);
            }
            FunctionBlock::KIND => self.functions.read(body)?,
            UnnamedBlock::KIND => self.unnamed.read(body)?,
            SourceNameBlock::KIND => self.sources.read_names(body)?,
            SourceFrameBlock::KIND => self.sources.read_frames(body)?,
            LineBlock::KIND => self.sources.read_lines(body)?,
            LocationBlock::KIND => stacks::read_locations(body, &mut self.locations)?,
            StackBlock::KIND => stacks::read_stacks(body, &mut self.stacks)?,
            TruncationBlock::KIND => {
                stacks::read_truncations(body, &self.stacks, &mut self.truncations)?
            }
            _ => record.skip()?,
        }
        Ok(())
    }

    fn define_container(&mut self, Container { cgroup: id, mut metadata }: Container) {
        self.list_items += metadata.labels.len();
        let Some(cgroup) = self.cgroups.get(id) else { return };
        if metadata.id == cgroups::ID_PLACEHOLDER {
            let digits = cgroup.path.as_deref().and_then(cgroups::id_in).unwrap_or_default();
            metadata.id = String::from_utf8_lossy(digits).into();
        }
        self.containers.insert(id, metadata);
    }

    /// Adds functions that were found in a debug file of `binary`, which is now known to exist.
    pub fn add_debug_functions(&mut self, binary: BinaryId, functions: Vec<Function>) {
        if let Some(details) = self.binary_details.get_mut(&binary) {
            details.error = SymbolError::NO_FUNCTION;
        }
        for function in functions {
            self.functions.add(binary, function);
        }
    }

    /// Gives each wait context a copy of its task's context. It must follow the last definition.
    pub fn add_contexts_of_waits(&mut self) {
        for wait_id in std::mem::take(&mut self.wait_context_ids) {
            let task =
                self.wait_contexts.get(wait_id).and_then(|wait| self.contexts.get(wait.task));
            let context =
                TaskContext { id: wait_id.as_context(), ..task.copied().unwrap_or_default() };
            // Only a forged file has too many. Those waits then have no task.
            let _ = self.contexts.define(context.id, context);
        }
    }

    /// Returns a stack's innermost frame and its caller, as the file has them.
    pub fn stored_stack(&self, id: StackId) -> Option<StackNode> {
        let stacks = self.stored_stacks.as_deref().unwrap_or(self.stacks.entries());
        Some(stacks[self.stacks.index(id)?])
    }

    /// Prepares for [`Self::function_at`]. It must follow the last function that is added.
    pub fn index_functions(&mut self) {
        self.functions.assign_indices();
    }

    /// Returns the function at `location`, or the reason why it has none.
    pub fn function_at(&self, location: Location) -> Result<FunctionIndex, SymbolError> {
        if let Some(index) = self.functions.find(location)? {
            return Ok(index);
        }
        if location.binary == BinaryId::UNKNOWN {
            return Err(SymbolError::UNMAPPED);
        }
        let details = self.binary_details.get(&location.binary);
        Err(details.map_or(SymbolError::PENDING, |details| details.error))
    }
}
