//! [`ProfileBuilder`], which gives each distinct task, frame and stack of a [`Profile`] its index.
//!
//! It knows nothing of segments. The [`Aggregator`](super::Aggregator) feeds it samples, and
//! [`Profile::merge`] feeds it other profiles.

use super::profile::{
    CodeIndex, Entry, EntryKey, Frame, FrameIndex, Node, NodeIndex, Profile, TaskIndex,
};
use super::{Grouping, KeyValue, Weight};
use crate::model::UnixNs;
use crate::reader::EventIndex;
use foldhash::HashMap;
use indexmap::IndexSet;
use std::hash::Hash;
use std::sync::Arc;

/// A list of distinct values, in the order in which they were first added.
type Interner<T> = IndexSet<T, foldhash::fast::RandomState>;

/// Returns the position of `value` in `interner`, and appends it first if it is new.
fn intern<T: Hash + Eq>(interner: &mut Interner<T>, value: T) -> u32 {
    let (index, _) = interner.insert_full(value);
    index as u32
}

/// The position of an [`Entry`] in a [`ProfileBuilder`].
#[derive(Clone, Copy, Debug)]
pub struct EntryIndex(u32);

/// A [`Profile`] that is being added to, with the hash tables that find what it already has.
pub struct ProfileBuilder {
    grouping: Grouping,
    tasks: Interner<Arc<[KeyValue]>>,
    codes: Interner<Arc<[KeyValue]>>,
    frames: Interner<Frame>,
    nodes: Vec<Node>,
    node_indices: HashMap<Node, NodeIndex>,
    entries: Vec<Entry>,
    entry_indices: HashMap<EntryKey, EntryIndex>,
    timelines: Vec<u64>,
    has_overflowed: bool,
}

impl ProfileBuilder {
    /// Creates a builder that has only [`CodeIndex::UNKNOWN`] and [`NodeIndex::ROOT`].
    pub fn new(grouping: Grouping) -> Self {
        let unknown_code = grouping.keys.iter().map(|_| None).collect();
        Self {
            grouping,
            tasks: Interner::default(),
            codes: Interner::from_iter([unknown_code]),
            frames: Interner::default(),
            nodes: vec![Node { caller: NodeIndex::ROOT, frame: FrameIndex(0) }],
            node_indices: HashMap::default(),
            entries: Vec::new(),
            entry_indices: HashMap::default(),
            timelines: Vec::new(),
            has_overflowed: false,
        }
    }

    /// Returns what tells its entries apart.
    pub fn grouping(&self) -> &Grouping {
        &self.grouping
    }

    /// Returns the index of the task with these values, one for each key.
    pub fn task(&mut self, values: Arc<[KeyValue]>) -> TaskIndex {
        TaskIndex(intern(&mut self.tasks, values))
    }

    /// Returns the index of the code with these values, one for each key.
    pub fn code(&mut self, values: Arc<[KeyValue]>) -> CodeIndex {
        CodeIndex(intern(&mut self.codes, values))
    }

    /// Returns the index of `frame`.
    pub fn frame(&mut self, frame: Frame) -> FrameIndex {
        FrameIndex(intern(&mut self.frames, frame))
    }

    /// Returns the index of `node`.
    pub fn node(&mut self, node: Node) -> NodeIndex {
        *self.node_indices.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            NodeIndex(self.nodes.len() as u32 - 1)
        })
    }

    /// Returns whether `node` has an index already.
    pub fn has_node(&self, node: Node) -> bool {
        self.node_indices.contains_key(&node)
    }

    /// Returns how many nodes it has.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns how many entries it has.
    #[cfg(feature = "export")]
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// Returns the index of the entry with this key, which has no weight if it is new.
    #[inline]
    pub fn entry(&mut self, key: EntryKey) -> EntryIndex {
        if let Some(&index) = self.entry_indices.get(&key) {
            return index;
        }
        let index = self.append_entry(key);
        self.entry_indices.insert(key, index);
        index
    }

    /// Appends an entry without weight, even if another has the same key.
    pub fn append_entry(&mut self, key: EntryKey) -> EntryIndex {
        self.entries.push(Entry { key, weight: Weight::default() });
        self.timelines.resize(self.entries.len() * self.grouping.bucket_count(), 0);
        EntryIndex(self.entries.len() as u32 - 1)
    }

    /// Adds one sample to an entry, and to that entry's timeline if there are buckets.
    #[inline]
    pub fn add_sample(&mut self, entry: EntryIndex, time: UnixNs, period: u64) {
        self.add_weight(entry, Weight::of_sample(period));
        if let Some(buckets) = self.grouping.buckets {
            self.add_to_bucket(entry, buckets.index_of(time), period);
        }
    }

    /// Adds to the weight of an entry, but not to its timeline.
    #[inline]
    pub fn add_weight(&mut self, entry: EntryIndex, weight: Weight) {
        self.entries[entry.0 as usize].weight += weight;
    }

    #[inline]
    fn add_to_bucket(&mut self, entry: EntryIndex, bucket: usize, period: u64) {
        let sum = &mut self.timelines[entry.0 as usize * self.grouping.bucket_count() + bucket];
        *sum = sum.saturating_add(period);
    }

    /// Notes that a stack was added without its inner frames.
    pub fn set_overflowed(&mut self) {
        self.has_overflowed = true;
    }

    /// Adds all entries of `other`. `events` has the new index for each of its events.
    ///
    /// # Panics
    /// If `other` has another grouping.
    pub fn add_profile(&mut self, other: &Profile, events: &[EventIndex]) {
        assert_eq!(self.grouping, other.grouping, "only profiles of one grouping can be merged");
        self.has_overflowed |= other.has_overflowed;

        // Each of these lists is indexed like the table of `other`, and holds the indices here.
        let tasks: Vec<TaskIndex> =
            other.tasks.iter().map(|values| self.task(values.clone())).collect();
        let codes: Vec<CodeIndex> =
            other.codes.iter().map(|values| self.code(values.clone())).collect();
        let mut frames = Vec::new();
        for frame in &other.frames {
            frames.push(self.frame(Frame { code: codes[frame.code.0 as usize], ..frame.clone() }));
        }
        let mut nodes = vec![NodeIndex::ROOT];
        for node in &other.nodes[1..] {
            let caller = nodes[node.caller.0 as usize];
            nodes.push(self.node(Node { caller, frame: frames[node.frame.0 as usize] }));
        }

        for (index, &Entry { key, weight }) in other.entries.iter().enumerate() {
            let entry = self.entry(EntryKey {
                event: events[key.event.as_usize()],
                task: tasks[key.task.0 as usize],
                cpu: key.cpu,
                stack: nodes[key.stack.0 as usize],
            });
            self.add_weight(entry, weight);
            for (bucket, &period) in other.timeline(index).iter().enumerate() {
                self.add_to_bucket(entry, bucket, period);
            }
        }
    }

    /// Returns the profile. `events` has the name for each [`EventIndex`] in the entries.
    pub fn finish(self, events: Vec<Arc<str>>) -> Profile {
        Profile {
            grouping: self.grouping,
            events,
            tasks: self.tasks.into_iter().collect(),
            codes: self.codes.into_iter().collect(),
            frames: self.frames.into_iter().collect(),
            nodes: self.nodes,
            entries: self.entries,
            timelines: self.timelines,
            has_overflowed: self.has_overflowed,
        }
    }
}
