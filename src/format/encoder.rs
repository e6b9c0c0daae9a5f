//! Builds segments: hands out ids, collects records and seals them into frames.

use super::entries::{
    Binary, Cgroup, CgroupRemoved, Comm, Container, Context, Entry, EventInfo, Function, Gap, Loss,
    Namespace, NamespaceSet, Origin,
};
use super::frame::Packer;
use super::samples::SampleColumns;
use super::stacks::{self, StackInterner};
use super::wire::Payload;
use super::{FrameHeader, FrameKind, Row, TaskEntry, cgroups, journal, namespace_sets, root};
use foldhash::{HashMap, HashSet};

/// A frame is sealed at about this many bytes before compression.
const FRAME_SIZE: usize = 1 << 20;
/// A segment ends at these sizes, which bounds the memory of the writer and of readers.
/// The counts sit just below the sizes at which a hash table doubles.
const SEGMENT_STACKS: u32 = 210_000;
const SEGMENT_LOCATIONS: usize = 105_000;
const SEGMENT_ENTRIES: usize = 50_000;
const SEGMENT_DEFINITIONS: usize = 8 << 20;
const SEGMENT_FRAMES: u32 = 20_000;

/// Tells binaries apart within a run.
pub type BinaryKey = (u64, u64);

/// What some frames hold, kept so that it can be counted as lost if they never reach the disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub from: u64,
    pub to: u64,
    /// Events and counts. An event can appear more than once.
    pub samples: Vec<(u32, u64)>,
    pub losses: Vec<Loss>,
    pub gaps: Vec<Gap>,
}

/// Whole frames, ready to be written.
#[derive(Debug, Default)]
pub struct Sealed {
    pub bytes: Vec<u8>,
    pub segment: u64,
    pub tally: Tally,
}

impl Sealed {
    /// The Unix time at which its frames start.
    pub fn wall_start(&self) -> i64 {
        FrameHeader::parse(&self.bytes).map_or(0, |header| header.wall(header.start))
    }
}

/// Ids by the caller's own keys. Id 0 always means unknown.
#[derive(Default)]
struct Ids {
    comms: HashMap<Box<[u8]>, u32>,
    namespace_sets: HashMap<u64, u32>,
    cgroups: HashMap<u64, u32>,
    contexts: HashMap<(u64, u64), u32>,
    binaries: HashMap<BinaryKey, u32>,
    functions: HashSet<(u32, u64, u32, u32)>,
}

/// Definitions that wait for others of their kind, beside which they compress better.
#[derive(Default)]
struct Pending {
    sets: Vec<NamespaceSet>,
    cgroups: Vec<Cgroup>,
    containers: Vec<Container>,
    removals: Vec<CgroupRemoved>,
    contexts: Vec<Context>,
    size: usize,
}

#[derive(Default)]
pub struct Encoder {
    pub stacks: StackInterner,
    ids: Ids,
    packer: Packer,
    definitions: Payload,
    timeline: Payload,
    samples: SampleColumns,
    tasks: Vec<TaskEntry>,
    pending: Pending,
    /// The unsealed losses and gaps, and the span of all that is unsealed.
    tally: Tally,
    out: Sealed,
    segment: u64,
    sequence: u32,
    segment_size: u64,
    definitions_size: usize,
    wall_span: (i64, i64),
    wall_offset: i64,
}

fn next_id<K>(table: &HashMap<K, u32>) -> u32 {
    table.len() as u32 + 1
}

impl Encoder {
    /// Starts a segment. Gives what the previous one still held, which is nothing if it was closed.
    pub fn begin(
        &mut self,
        segment: u64,
        time: u64,
        origin: &Origin,
        events: &[EventInfo],
    ) -> Tally {
        let abandoned = self.take_tally(time);
        self.samples.clear(root::CUT);
        self.tasks.clear();
        self.definitions.clear();
        self.pending = Pending::default();
        self.stacks.clear();
        let Ids { comms, namespace_sets, cgroups, contexts, binaries, functions } = &mut self.ids;
        comms.clear();
        namespace_sets.clear();
        cgroups.clear();
        contexts.clear();
        binaries.clear();
        functions.clear();
        (self.segment, self.sequence, self.segment_size, self.definitions_size) =
            (segment, 0, 0, 0);
        self.wall_span = (i64::MAX, i64::MIN);
        self.out = Sealed { segment, ..Sealed::default() };
        self.define(origin);
        events.iter().for_each(|event| self.define(event));
        abandoned
    }

    /// Applies to everything that is not sealed yet.
    pub fn set_wall_offset(&mut self, wall_offset: i64) {
        self.wall_offset = wall_offset;
    }

    pub fn segment(&self) -> u64 {
        self.segment
    }

    pub fn define<E: Entry>(&mut self, entry: &E) {
        self.definitions.entry(entry);
        self.limit_definitions();
    }

    pub fn comm(&mut self, name: &[u8]) -> u32 {
        self.ids.comms.get(name).copied().unwrap_or_else(|| {
            let id = next_id(&self.ids.comms);
            self.ids.comms.insert(name.into(), id);
            self.define(&Comm { id, name: name.into() });
            id
        })
    }

    pub fn namespace_set(&mut self, key: u64, members: &[Namespace]) -> u32 {
        self.ids.namespace_sets.get(&key).copied().unwrap_or_else(|| {
            let id = next_id(&self.ids.namespace_sets);
            self.ids.namespace_sets.insert(key, id);
            self.pending.sets.push(NamespaceSet { id, members: members.into() });
            self.grow_pending(16 * members.len());
            id
        })
    }

    fn grow_pending(&mut self, size: usize) {
        self.pending.size += size;
        if self.pending.size >= FRAME_SIZE / 2 {
            self.write_pending();
        }
    }

    fn write_pending(&mut self) {
        let Pending { sets, cgroups, containers, removals, contexts, .. } =
            std::mem::take(&mut self.pending);
        cgroups::write(&cgroups, &mut self.definitions);
        namespace_sets::write(&sets, &mut self.definitions);
        containers.iter().for_each(|container| self.definitions.entry(container));
        removals.iter().for_each(|removal| self.definitions.entry(removal));
        contexts.iter().for_each(|context| self.definitions.entry(context));
        // Readers count members against a limit, however few bytes they take.
        self.definitions_size += sets.iter().map(|set| 16 * set.members.len()).sum::<usize>();
        self.limit_definitions();
    }

    pub fn cgroup_removed(&mut self, cgroup: u32, time: u64) {
        self.pending.removals.push(CgroupRemoved { cgroup, time });
        self.grow_pending(16);
    }

    /// `path` is that of its cgroup.
    pub fn container(&mut self, mut container: Container, path: &[u8]) {
        if cgroups::id_in(path) == Some(container.id.as_bytes()) {
            container.id = cgroups::MARK.into();
        }
        let Container { runtime, id, name, image, pod, pod_namespace, pod_uid, labels, .. } =
            &container;
        let texts = labels.iter().flat_map(|(key, value)| [key, value]).chain([
            runtime,
            id,
            name,
            image,
            pod,
            pod_namespace,
            pod_uid,
        ]);
        let size = texts.map(|text| text.len() + 3).sum();
        self.pending.containers.push(container);
        self.grow_pending(size);
    }

    pub fn known_cgroup(&self, key: u64) -> Option<u32> {
        self.ids.cgroups.get(&key).copied()
    }

    /// Defines a cgroup, or defines it again under the id that it has.
    pub fn cgroup(&mut self, key: u64, cgroup: Cgroup) -> u32 {
        let next = next_id(&self.ids.cgroups);
        let id = *self.ids.cgroups.entry(key).or_insert(next);
        let size = 16 + cgroup.path.as_ref().map_or(0, Vec::len);
        self.pending.cgroups.push(Cgroup { id, ..cgroup });
        self.grow_pending(size);
        id
    }

    #[inline]
    pub fn known_context(&self, key: (u64, u64)) -> Option<u32> {
        self.ids.contexts.get(&key).copied()
    }

    /// Defines a context that [`Self::known_context`] does not know.
    pub fn context(&mut self, key: (u64, u64), context: Context) -> u32 {
        let id = next_id(&self.ids.contexts);
        self.ids.contexts.insert(key, id);
        self.pending.contexts.push(Context { id, ..context });
        self.grow_pending(24);
        id
    }

    #[inline]
    pub fn binary(&mut self, key: BinaryKey, kind: u8, path: &[u8]) -> u32 {
        self.ids.binaries.get(&key).copied().unwrap_or_else(|| {
            let id = next_id(&self.ids.binaries);
            self.ids.binaries.insert(key, id);
            self.define(&Binary { id, kind, path: path.into() });
            id
        })
    }

    /// Stores those of `functions` that the segment does not have yet.
    pub fn functions(&mut self, binary: u32, mut functions: Vec<Function>) {
        // Readers refuse a segment that is far beyond full, which only forged names can bring about.
        if self.definitions_size > 2 * SEGMENT_DEFINITIONS {
            return;
        }
        functions.truncate((2 * SEGMENT_LOCATIONS).saturating_sub(self.ids.functions.len()));
        functions.retain(|function| {
            self.ids.functions.insert((
                binary,
                function.start,
                function.size as u32,
                crc32fast::hash(&function.name),
            ))
        });
        functions.sort_unstable();
        for part in functions.chunks(256) {
            stacks::write_functions(binary, part, &mut self.definitions);
            self.limit_definitions();
        }
    }

    #[inline]
    fn cover(&mut self, from: u64, to: u64) {
        (self.tally.from, self.tally.to) = (self.tally.from.min(from), self.tally.to.max(to));
    }

    #[inline]
    pub fn sample(&mut self, event: u32, cpu: Option<u32>, row: &Row<'_>) {
        self.cover(row.time, row.time);
        self.samples.push(event, cpu, row);
    }

    /// Adds the last sample again at other times, and gives the latest of them or zero.
    #[inline]
    pub fn repeat_sample(&mut self, times: impl ExactSizeIterator<Item = u64> + Clone) -> u64 {
        if times.len() == 0 {
            return 0;
        }
        let (from, to) =
            times.clone().fold((u64::MAX, 0), |(from, to), time| (from.min(time), to.max(time)));
        self.cover(from, to);
        self.samples.repeat(times);
        to
    }

    pub fn task(&mut self, entry: TaskEntry) {
        self.cover(entry.time, entry.time);
        self.tasks.push(entry);
    }

    /// Joins it to an unsealed loss of the same kind, so that a long stall takes no more memory than a short one.
    pub fn loss(&mut self, loss: Loss) {
        self.cover(loss.from, loss.to);
        match self.tally.losses.iter_mut().rfind(|other| {
            (other.cause, other.cpu, other.event) == (loss.cause, loss.cpu, loss.event)
        }) {
            Some(other) => {
                (other.from, other.to) = (other.from.min(loss.from), other.to.max(loss.to));
                other.count = other.count.saturating_add(loss.count);
            }
            None => self.tally.losses.push(loss),
        }
    }

    /// Joins it to an unsealed gap of the same kind that it touches, or to any such gap once there are many.
    pub fn gap(&mut self, gap: Gap) {
        self.cover(gap.from, gap.to);
        let crowded = self.tally.gaps.len() > 1000;
        match self
            .tally
            .gaps
            .iter_mut()
            .rfind(|other| (other.cause, other.cpu) == (gap.cause, gap.cpu))
        {
            Some(other) if crowded || (gap.from <= other.to && other.from <= gap.to) => {
                (other.from, other.to) = (other.from.min(gap.from), other.to.max(gap.to))
            }
            _ => self.tally.gaps.push(gap),
        }
    }

    /// About how many bytes wait to be sealed. The caller seals before this passes [`Self::FRAME_SIZE`] by much.
    #[inline]
    pub fn unsealed_size(&self) -> usize {
        self.samples.size()
            + self.tasks.len() * 16
            + self.stacks.unwritten_size()
            + self.pending.size
            + self.definitions.bytes.len()
            + self.out.bytes.len()
    }

    pub const FRAME_SIZE: usize = FRAME_SIZE;

    pub fn is_empty(&self) -> bool {
        self.unsealed_size() == 0 && self.tally.losses.is_empty() && self.tally.gaps.is_empty()
    }

    pub fn is_segment_full(&self) -> bool {
        let Ids { comms, namespace_sets, cgroups, contexts, binaries, .. } = &self.ids;
        [comms.len(), namespace_sets.len(), cgroups.len(), contexts.len(), binaries.len()]
            .iter()
            .any(|&count| count >= SEGMENT_ENTRIES)
            || self.stacks.highest_stack() >= SEGMENT_STACKS
            || self.stacks.location_count() >= SEGMENT_LOCATIONS
            || self.definitions_size >= SEGMENT_DEFINITIONS
            || self.sequence >= SEGMENT_FRAMES
    }

    fn limit_definitions(&mut self) {
        if self.definitions.bytes.len() >= FRAME_SIZE {
            self.seal_definitions();
        }
    }

    fn seal_definitions(&mut self) {
        if !self.definitions.bytes.is_empty() {
            let header = self.next_header(FrameKind::DEFINITIONS);
            self.packer.pack(header, &self.definitions, &mut self.out.bytes);
            self.definitions_size += self.definitions.bytes.len();
            self.definitions.clear();
        }
    }

    fn next_header(&mut self, kind: FrameKind) -> FrameHeader {
        let header = FrameHeader::new(
            kind,
            self.segment,
            self.sequence,
            (self.tally.from, self.tally.to),
            self.wall_offset,
        );
        self.sequence += 1;
        self.wall_span = (
            self.wall_span.0.min(header.wall(header.start)),
            self.wall_span.1.max(header.wall(header.end)),
        );
        header
    }

    fn take_tally(&mut self, next_start: u64) -> Tally {
        self.tally.samples.extend(self.samples.counts());
        std::mem::replace(
            &mut self.tally,
            Tally { from: next_start, to: next_start, ..Tally::default() },
        )
    }

    /// Seals what was added. The frames cover the time from the last seal to `time`, and whatever lies outside it.
    pub fn seal(&mut self, time: u64) -> Sealed {
        self.cover(time, time);
        self.write_pending();
        self.stacks.write(&mut self.definitions);
        self.seal_definitions();
        self.timeline.clear();
        self.tally.losses.iter().for_each(|loss| self.timeline.entry(loss));
        self.tally.gaps.iter().for_each(|gap| self.timeline.entry(gap));
        journal::write(&self.tasks, self.tally.from, &mut self.timeline);
        self.samples.write(self.tally.from, &mut self.timeline);
        let header = self.next_header(FrameKind::TIMELINE);
        self.packer.pack(header, &self.timeline, &mut self.out.bytes);
        self.out.tally = self.take_tally(time);
        self.tasks.clear();
        self.samples.clear(self.stacks.highest_stack());
        self.segment_size += self.out.bytes.len() as u64;
        std::mem::replace(&mut self.out, Sealed { segment: self.segment, ..Sealed::default() })
    }

    /// Seals what was added and ends the segment.
    pub fn close(&mut self, time: u64) -> Sealed {
        let mut sealed = self.seal(time);
        let header = self.next_header(FrameKind::END);
        self.timeline.clear();
        self.timeline.bytes.extend(
            [self.segment_size as i64, self.wall_span.0, self.wall_span.1]
                .map(i64::to_le_bytes)
                .as_flattened(),
        );
        self.packer.pack(header, &self.timeline, &mut sealed.bytes);
        sealed
    }
}
