//! Turning a [`Stack`] of addresses into the id of a stack of locations.
//!
//! An address means nothing once its process has gone, so each becomes a binary and an offset.

use super::managed_locations::ManagedLocations;
use super::symbol_requests::{BinaryRef, PendingSymbols};
use crate::attributed::AttributedSample;
use crate::binaries::{Image, ImageRef};
use crate::format::{BinaryId, Encoder, Location, LocationId, StackId, TaskEntry, TaskEvent};
use crate::model::{AddressSpaceId, Language, Pid, StackEnd, TaskId, Truncation};
use crate::records::GUEST_ADDRESS;
use crate::symbols::SegmentBinary;
use crate::track::{MappedImage, Mapping};
use crate::unwind::{PlacedFrame, Prerequisite, Stack};
use foldhash::HashSet;
use std::ops::Range;

/// Readers take no more than 1,024 frames of a stack.
const MAX_FRAMES: usize = 1000;

/// A mapping for which the segment has a [`TaskEvent::Mmap`].
#[derive(PartialEq, Eq, Hash)]
struct EmittedMapping {
    address_space: AddressSpaceId,
    start: u64,
    binary: BinaryId,
}

/// A file's mapping that has just been sampled in a process with JIT code.
///
/// `mremap` may have moved such code there after the file was unmapped, with no record of either.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SampledMapping {
    pub pid: Pid,
    pub address_space: AddressSpaceId,
    pub range: Range<u64>,
    /// The offset in the file of the start of `range`.
    pub offset: u64,
    pub binary: SegmentBinary,
}

/// The result of [`StackInterner::intern`].
#[derive(Clone, Copy, Debug, Default)]
pub struct InternedStack {
    pub id: StackId,
    /// Whether it holds only for its own sample, because a later one with the same addresses may
    /// get names that this one has not.
    pub is_provisional: bool,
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
    /// The one function that stands for all code of KVM guests.
    guest: Mapping<ImageRef>,
    emitted_mappings: HashSet<EmittedMapping>,
    sampled_mappings: HashSet<SampledMapping>,
    managed: ManagedLocations,
    /// Whether the current stack has a frame in a file that changed too close to the sample.
    has_unproven_frame: bool,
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
            guest: Image::generated_mapping(b"[guest]", GUEST_ADDRESS, 1),
            emitted_mappings: HashSet::default(),
            sampled_mappings: HashSet::default(),
            managed: ManagedLocations::default(),
            has_unproven_frame: false,
            locations: Vec::new(),
            previous: Vec::new(),
            previous_end: StackEnd::default(),
        }
    }

    /// Forgets the previous segment's ids.
    pub fn begin_segment(&mut self) {
        self.emitted_mappings.clear();
        self.sampled_mappings.clear();
        self.managed = ManagedLocations::default();
        self.previous.clear();
    }

    /// Returns how many mappings have been written to the segment.
    pub fn mapping_count(&self) -> usize {
        self.emitted_mappings.len()
    }

    /// Returns the files' mappings that were sampled beside JIT code since the last call.
    pub fn take_sampled_mappings(&mut self) -> Vec<SampledMapping> {
        self.sampled_mappings.drain().collect()
    }

    /// Returns the id of `sample`'s `stack`, and defines whatever is new to the segment.
    ///
    /// It fails if a frame is in a file that nobody has tried to pin, and will not for that file
    /// again.
    pub fn intern(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        sample: &AttributedSample<'_>,
        stack: &Stack,
    ) -> Result<InternedStack, Prerequisite> {
        self.locations.clear();
        self.has_unproven_frame = false;
        self.push_kernel_frames(encoder, symbols, sample, &stack.kernel);
        let is_all_mapped = self.push_user_frames(encoder, symbols, sample, stack)?;
        // A walk of the copy stops by itself at an address that is not mapped, and knows why.
        let is_cut_here =
            !is_all_mapped && stack.user.len() > self.locations.len() - stack.kernel.len();
        let mut end = match stack.end {
            StackEnd::Truncated(_) if !is_cut_here => stack.end,
            _ if is_all_mapped => stack.end,
            _ => StackEnd::Truncated(Truncation::UNKNOWN),
        };
        if let Some(language) = stack.managed.language {
            self.insert_managed_frames(encoder, language, stack);
        }
        if self.locations.len() > MAX_FRAMES {
            self.locations.truncate(MAX_FRAMES);
            end = StackEnd::Truncated(Truncation::TOO_MANY_FRAMES);
        }
        if let Some(missing) = stack.managed.missing {
            self.locations.push(ManagedLocations::missing_location(encoder, missing));
        }
        let id = self.intern_locations(encoder, end);
        Ok(InternedStack { id, is_provisional: self.has_unproven_frame })
    }

    /// Puts the managed frames of `stack` among the locations of its native ones.
    fn insert_managed_frames(&mut self, encoder: &mut Encoder, language: Language, stack: &Stack) {
        let mut native = self.locations.split_off(stack.kernel.len()).into_iter();
        let mut native_count = 0;
        for PlacedFrame { native_index, frame } in &stack.managed.frames {
            self.locations.extend(native.by_ref().take(native_index.saturating_sub(native_count)));
            native_count = native_count.max(*native_index);
            self.locations.push(self.managed.location(encoder, language, frame));
        }
        self.locations.extend(native);
        self.managed.define_new(encoder, language);
    }

    fn push_kernel_frames(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        sample: &AttributedSample<'_>,
        pcs: &[u64],
    ) {
        let mut core = None;
        for &pc in pcs {
            let mapping = match pc {
                GUEST_ADDRESS => Some(&self.guest),
                _ => sample.attribution.kernel_maps.find(pc),
            };
            let binary = match mapping {
                Some(mapping) => &PendingSymbols::binary(encoder, &mapping.image, sample.time),
                None => &*core.get_or_insert_with(|| {
                    PendingSymbols::binary(encoder, &self.kernel_image, sample.time)
                }),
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
        stack: &Stack,
    ) -> Result<bool, Prerequisite> {
        let mut current: Option<MappedBinary<'_>> = None;
        for (depth, &pc) in stack.user.iter().enumerate() {
            if !current.as_ref().is_some_and(|current| current.mapping.contains(pc)) {
                current = self.find_binary(encoder, symbols, sample, pc)?;
                // Python makes no code, so anonymous code in it is an extension's.
                if let Some(language) = stack.managed.language
                    && let Some(MappedBinary { mapping, binary }) = &current
                    && (stack.managed.interpreter.contains(&pc)
                        || (language != Language::Python && mapping.image.is_anonymous()))
                {
                    self.managed.mark_runtime_code(encoder, binary.id);
                }
            }
            let Some(MappedBinary { mapping, binary }) = &current else {
                // Code without frame pointers leaves junk from here on. The sampled address is
                // real.
                if depth == 0 {
                    let unmapped = Location { binary: BinaryId::UNKNOWN, offset: pc };
                    self.locations.push(encoder.location(unmapped, || ()));
                }
                return Ok(false);
            };
            self.locations.push(symbols.location(encoder, binary, mapping.offset_of(pc)));
        }
        Ok(true)
    }

    /// Returns the mapping that holds `pc` with its binary, and writes the mapping if it is new.
    fn find_binary<'a>(
        &mut self,
        encoder: &mut Encoder,
        symbols: &mut PendingSymbols,
        sample: &AttributedSample<'a>,
        pc: u64,
    ) -> Result<Option<MappedBinary<'a>>, Prerequisite> {
        let Some(space) = &sample.attribution.address_space else { return Ok(None) };
        let Some(mapping) = space.maps.find(pc) else { return Ok(None) };
        let task = sample.attribution.task.id;
        if let Some(pin) = Prerequisite::claim_pin(task, mapping) {
            return Err(pin);
        }
        let pid = task.pid;
        let binary = symbols.user_binary(encoder, &mapping.image, pid, space, sample.time)?;
        self.has_unproven_frame |= binary.is_unproven;

        let Mapping { start, end, offset, .. } = *mapping;
        if self.emitted_mappings.insert(EmittedMapping {
            address_space: space.id,
            start,
            binary: binary.id,
        }) {
            let event = TaskEvent::Mmap { binary: binary.id, start, size: end - start, offset };
            encoder.add_task_event(TaskEntry {
                time: sample.time,
                task: TaskId::leader_of(pid),
                event,
            });
        }
        if space.has_anonymous_code && mapping.image.file_id().is_some() {
            let binary = SegmentBinary { segment: encoder.segment(), binary: binary.id };
            self.sampled_mappings.insert(SampledMapping {
                pid,
                address_space: space.id,
                range: start..end,
                offset,
                binary,
            });
        }
        Ok(Some(MappedBinary { mapping, binary }))
    }

    /// Returns the id of the stack of `self.locations`.
    ///
    /// A stack mostly has the outer frames of the previous one, and those need no lookup.
    fn intern_locations(&mut self, encoder: &mut Encoder, end: StackEnd) -> StackId {
        if self.locations.is_empty() {
            return StackId::empty(end);
        }
        if end != self.previous_end {
            self.previous.clear();
            self.previous_end = end;
        }
        let outermost_first = self.locations.iter().rev();
        let pairs = self.previous.iter().zip(outermost_first.clone());
        let shared_count =
            pairs.take_while(|(frame, location)| frame.location == **location).count();
        self.previous.truncate(shared_count);
        let mut stack = self.previous.last().map_or(StackId::outside(end), |frame| frame.stack);
        for &location in outermost_first.skip(shared_count) {
            stack = encoder.stack(stack, location);
            self.previous.push(InternedFrame { location, stack });
        }
        stack
    }
}
