//! Turning a [`Stack`] of addresses into the id of a stack of locations.
//!
//! An address means nothing once its process has gone, so each becomes a binary and an offset.

use super::symbol_requests::{BinaryRef, PendingSymbols, ProcessRef};
use crate::attributed::AttributedSample;
use crate::binaries::{Image, ImageRef};
use crate::format::{BinaryId, Encoder, Location, LocationId, StackId, TaskEntry, TaskEvent};
use crate::model::{AddressSpaceId, StackEnd, TaskId};
use crate::track::{Mapping, Maps};
use crate::unwind::Stack;
use foldhash::HashSet;

/// A mapping for which the segment has a [`TaskEvent::Mmap`].
#[derive(PartialEq, Eq, Hash)]
struct EmittedMapping {
    address_space: AddressSpaceId,
    start: u64,
    binary: BinaryId,
}

/// A mapping with its binary in the segment.
struct MappedBinary<'a> {
    mapping: &'a Mapping<ImageRef>,
    binary: BinaryRef<'a>,
}

/// A frame of a stack that has been interned.
struct InternedFrame {
    location: LocationId,
    /// The stack from the outer end to this frame.
    stack: StackId,
}

/// The maker of a segment's stack ids, with buffers and a cache of the last stack.
pub struct StackInterner {
    kernel_image: ImageRef,
    emitted_mappings: HashSet<EmittedMapping>,
    /// The current stack, innermost first.
    locations: Vec<LocationId>,
    /// The previous stack, outermost first.
    previous: Vec<InternedFrame>,
    previous_end: StackEnd,
}

impl StackInterner {
    /// Creates an interner that has seen no stack.
    pub fn new() -> Self {
        Self {
            kernel_image: Image::kernel(),
            emitted_mappings: HashSet::default(),
            locations: Vec::new(),
            previous: Vec::new(),
            previous_end: StackEnd::default(),
        }
    }

    /// Forgets the previous segment's ids.
    pub fn begin_segment(&mut self) {
        self.emitted_mappings.clear();
        self.previous.clear();
    }

    /// Returns how many mappings have been written to the segment.
    pub fn mapping_count(&self) -> usize {
        self.emitted_mappings.len()
    }

    /// Returns the id of `sample`'s `stack`, and defines whatever is new to the segment.
    pub fn intern(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        sample: &AttributedSample<'_>,
        stack: &Stack,
    ) -> StackId {
        self.locations.clear();
        self.push_kernel_frames(encoder, symbols, &sample.attribution.kernel_maps, &stack.kernel);
        let is_all_mapped = self.push_user_frames(encoder, symbols, sample, &stack.user);
        self.intern_locations(encoder, if is_all_mapped { stack.end } else { StackEnd::Truncated })
    }

    fn push_kernel_frames(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        modules: &Maps<ImageRef>,
        pcs: &[u64],
    ) {
        let mut core = None;
        for &pc in pcs {
            let binary = match modules.find(pc) {
                Some(mapping) => &PendingSymbols::binary(encoder, &mapping.image),
                None => &*core
                    .get_or_insert_with(|| PendingSymbols::binary(encoder, &self.kernel_image)),
            };
            // The offset in a kernel binary is the inverted address.
            self.locations.push(symbols.location(encoder, binary, !pc));
        }
    }

    /// Adds the frames up to the first address that is in no mapping, and returns whether that is
    /// all.
    fn push_user_frames(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        sample: &AttributedSample<'_>,
        pcs: &[u64],
    ) -> bool {
        let mut current: Option<MappedBinary<'_>> = None;
        for (depth, &pc) in pcs.iter().enumerate() {
            if !current.as_ref().is_some_and(|current| current.mapping.contains(pc)) {
                current = self.find_binary(encoder, symbols, sample, pc);
            }
            let Some(MappedBinary { mapping, binary }) = &current else {
                // Code without frame pointers leaves junk from here on. The sampled address is
                // real.
                if depth == 0 {
                    let unmapped = Location { binary: BinaryId::UNKNOWN, offset: pc };
                    self.locations.push(encoder.location(unmapped, || ()));
                }
                return false;
            };
            self.locations.push(symbols.location(encoder, binary, mapping.offset_of(pc)));
        }
        true
    }

    /// Returns the mapping that holds `pc` with its binary, and writes the mapping if it is new.
    fn find_binary<'a>(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        sample: &AttributedSample<'a>,
        pc: u64,
    ) -> Option<MappedBinary<'a>> {
        let address_space = sample.attribution.address_space.as_ref()?;
        let mapping = address_space.maps.find(pc)?;
        let pid = sample.attribution.task.id.pid;
        let process = ProcessRef { pid, address_space: address_space.id };
        let binary = symbols.user_binary(encoder, &mapping.image, process);
        let Mapping { start, end, offset, .. } = *mapping;
        let key = EmittedMapping { address_space: address_space.id, start, binary: binary.id };
        if self.emitted_mappings.insert(key) {
            let event = TaskEvent::Mmap { binary: binary.id, start, size: end - start, offset };
            encoder.add_task_event(TaskEntry {
                time: sample.time,
                task: TaskId::leader_of(pid),
                event,
            });
        }
        Some(MappedBinary { mapping, binary })
    }

    /// Returns the id of the stack of `self.locations`.
    ///
    /// A stack mostly has the outer frames of the previous one, and those need no lookup.
    fn intern_locations(&mut self, encoder: &mut Encoder, end: StackEnd) -> StackId {
        if end != self.previous_end {
            self.previous.clear();
            self.previous_end = end;
        }
        let outermost_first = self.locations.iter().rev();
        let pairs = self.previous.iter().zip(outermost_first.clone());
        let shared_count =
            pairs.take_while(|(frame, location)| frame.location == **location).count();
        self.previous.truncate(shared_count);
        let mut stack = self.previous.last().map_or(StackId::empty(end), |frame| frame.stack);
        for &location in outermost_first.skip(shared_count) {
            stack = encoder.stack(stack, location);
            self.previous.push(InternedFrame { location, stack });
        }
        stack
    }
}
