//! [`ProfileBuilder`], which gives each distinct task, frame and stack of a [`Profile`] its index.
//!
//! It knows nothing of segments. The [`Aggregator`](super::Aggregator) feeds it samples, and
//! the profiles of other threads.

use super::profile::{
    CodeIndex, Entry, EntryKey, Frame, FrameIndex, HostIndex, Node, NodeIndex, Profile, TaskIndex,
};
use super::rows::Peak;
use super::{Grouping, KeyValue, Weight};
use crate::model::UnixNs;
use crate::reader::{EventIndex, HostName};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use indexmap::IndexSet;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// A list of distinct values, in the order in which they were first added.
type Interner<T> = IndexSet<T, RandomState>;

/// Returns the position of `value` in `interner`, and appends it first if it is new.
fn intern<T: Hash + Eq>(interner: &mut Interner<T>, value: T) -> u32 {
    let (index, _) = interner.insert_full(value);
    index as u32
}

/// The position of an [`Entry`] in a [`ProfileBuilder`].
#[derive(Clone, Copy, Debug)]
pub struct EntryIndex(pub u32);

/// A [`Profile`] that is being added to, with the hash tables that find what it already has.
pub struct ProfileBuilder {
    grouping: Grouping,
    hosts: Interner<HostName>,
    tasks: Interner<Arc<[KeyValue]>>,
    codes: Interner<Arc<[KeyValue]>>,
    frames: Interner<Frame>,
    nodes: Vec<Node>,
    entries: Vec<Entry>,
    /// These two hold only indices into the lists, since there can be millions of each.
    node_indices: HashTable<NodeIndex>,
    entry_indices: HashTable<EntryIndex>,
    hasher: RandomState,
    timelines: Vec<u64>,
    peaks: Vec<Peak>,
    shortened_samples: u64,
}

impl ProfileBuilder {
    /// Creates a builder that has only [`CodeIndex::UNKNOWN`] and [`NodeIndex::ROOT`].
    pub fn new(grouping: Grouping) -> Self {
        let unknown_code = grouping.keys.iter().map(|_| None).collect();
        Self {
            grouping,
            hosts: Interner::default(),
            tasks: Interner::default(),
            codes: Interner::from_iter([unknown_code]),
            frames: Interner::default(),
            nodes: vec![Node { caller: NodeIndex::ROOT, frame: FrameIndex(0) }],
            node_indices: HashTable::new(),
            entries: Vec::new(),
            entry_indices: HashTable::new(),
            hasher: RandomState::default(),
            timelines: Vec::new(),
            peaks: Vec::new(),
            shortened_samples: 0,
        }
    }

    /// Returns what tells its entries apart.
    pub fn grouping(&self) -> &Grouping {
        &self.grouping
    }

    /// Returns the index of a host.
    pub fn host(&mut self, host: &HostName) -> HostIndex {
        HostIndex(intern(&mut self.hosts, host.clone()))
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
        if let Some(index) = self.find_node(node) {
            return index;
        }
        let index = NodeIndex(self.nodes.len() as u32);
        self.nodes.push(node);
        let hash = |index: &NodeIndex| self.hasher.hash_one(self.nodes[index.0 as usize]);
        self.node_indices.insert_unique(hash(&index), index, hash);
        index
    }

    /// Returns the index of `node`, if it has one already.
    pub fn find_node(&self, node: Node) -> Option<NodeIndex> {
        let is_it = |index: &NodeIndex| self.nodes[index.0 as usize] == node;
        self.node_indices.find(self.hasher.hash_one(node), is_it).copied()
    }

    /// Returns how many nodes it has.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Returns how many entries it has.
    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// Returns the index of the entry with this key, which has no weight if it is new.
    #[inline]
    pub fn entry(&mut self, key: EntryKey) -> EntryIndex {
        if let Some(index) = self.find_entry(key) {
            return index;
        }
        let index = self.append_entry(key);
        let hash = |index: &EntryIndex| self.hasher.hash_one(self.entries[index.0 as usize].key);
        self.entry_indices.insert_unique(hash(&index), index, hash);
        index
    }

    /// Returns the index of the entry with this key, if there is one already.
    #[inline]
    pub fn find_entry(&self, key: EntryKey) -> Option<EntryIndex> {
        let is_it = |index: &EntryIndex| self.entries[index.0 as usize].key == key;
        self.entry_indices.find(self.hasher.hash_one(key), is_it).copied()
    }

    /// Appends an entry without weight, even if another has the same key.
    pub fn append_entry(&mut self, key: EntryKey) -> EntryIndex {
        self.entries.push(Entry { key, weight: Weight::default() });
        self.timelines.resize(self.entries.len() * self.grouping.bucket_count(), 0);
        self.peaks.extend(self.grouping.has_peaks.then(Peak::default));
        EntryIndex(self.entries.len() as u32 - 1)
    }

    /// Adds one sample to an entry, and to that entry's timeline if there are buckets.
    #[inline]
    pub fn add_sample(&mut self, entry: EntryIndex, time: UnixNs, weight: Weight) {
        self.add_weight(entry, weight);
        if let Some(buckets) = self.grouping.buckets {
            self.add_to_bucket(entry, buckets.index_of(time), weight.period);
        }
    }

    /// Makes `peak` the highest second of an entry, unless it has a higher one or can have none.
    pub fn raise_peak(&mut self, entry: EntryIndex, peak: Peak) {
        if let Some(known) = self.peaks.get_mut(entry.0 as usize)
            && peak.period > known.period
        {
            *known = peak;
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

    /// Counts samples that were added without some of their frames.
    pub fn add_shortened(&mut self, samples: u64) {
        self.shortened_samples += samples;
    }

    /// Adds all entries of `other`. `events` has the new index for each of its events.
    ///
    /// # Panics
    /// If `other` has another grouping.
    pub fn add_profile(&mut self, other: &Profile, events: &[EventIndex]) {
        assert_eq!(self.grouping, other.grouping, "only profiles of one grouping can be merged");
        self.add_shortened(other.shortened_samples);

        // Each of these lists is indexed like the table of `other`, and holds the indices here.
        let hosts: Vec<HostIndex> = other.hosts.iter().map(|host| self.host(host)).collect();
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
                host: hosts[key.host.0 as usize],
                event: events[key.event.as_usize()],
                task: tasks[key.task.0 as usize],
                cpu: key.cpu,
                stack: nodes[key.stack.0 as usize],
            });
            self.raise_peak(entry, other.peaks.get(index).copied().unwrap_or_default());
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
            hosts: self.hosts.into_iter().collect(),
            tasks: self.tasks.into_iter().collect(),
            codes: self.codes.into_iter().collect(),
            frames: self.frames.into_iter().collect(),
            nodes: self.nodes,
            entries: self.entries,
            timelines: self.timelines,
            peaks: self.peaks,
            shortened_samples: self.shortened_samples,
        }
    }
}
