//! Groups samples by their whole stacks, for totals, call trees and flame graphs. Memory follows the distinct stacks.

use super::table::{Groups, code_values, joined};
use super::{EventTable, Hit, Key, Row, Segment, Value, Visitor};
use crate::error::Result;
use crate::format::entries::call_graph;
use foldhash::HashMap;
use std::rc::Rc;

/// Beyond this many, a new stack is counted under its longest known beginning.
const MOST_NODES: usize = 2 << 20;
/// Branches and rows below this share of their event get no tree.
const SMALLEST_SHARE: u64 = 200;
const ROOT: u32 = 0;
const UNSEEN: u32 = u32::MAX;
/// Stands where the outer frames of a stack are missing.
const INCOMPLETE: &str = "[incomplete]";
const OVERFLOW: &str = "[too many stacks]";

/// What tells frames apart, beside their functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frames {
    /// A frame without a name is its binary and offset.
    ByAddress,
    /// All such frames of one binary are one, and the kernel's are marked.
    #[cfg(feature = "export")]
    ByBinary,
}

/// A function in a call tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    pub name: Rc<str>,
    pub samples: u64,
    pub period: u64,
    /// Heaviest first.
    pub next: Vec<Branch>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Cell {
    event: u32,
    task: u32,
    cpu: Option<u32>,
    node: u32,
}

/// Samples and their period.
type Weight = (u64, u64);

/// The frames above some code and those below it.
type Paths = (Vec<u32>, Vec<u32>, Weight);

fn add(sum: &mut Weight, (samples, period): Weight) {
    *sum = (sum.0 + samples, sum.1.saturating_add(period));
}

pub struct Profile {
    keys: Vec<Key>,
    detail: Frames,
    tasks: Groups,
    /// The values of the keys that are of code, and after them the frame's name.
    frames: Groups,
    /// Each with its caller and its frame.
    nodes: Vec<(u32, u32)>,
    numbers: HashMap<(u32, u32), u32>,
    /// Beside the segment's stacks, once below the root and once below [`INCOMPLETE`].
    of_stack: Vec<[u32; 2]>,
    cells: HashMap<Cell, Weight>,
    has_overflowed: bool,
}

/// Sums paths of frames that share a beginning, leaving out what weighs less than `least`.
fn branches(profile: &Profile, paths: &mut [(&[u32], Weight)], least: u64) -> Vec<Branch> {
    let name = |path: &[u32]| path.first().map(|&frame| profile.name(frame));
    paths.sort_unstable_by_key(|(path, _)| name(path));
    let mut found = Vec::new();
    for group in paths.chunk_by_mut(|a, b| name(a.0) == name(b.0)) {
        let mut weight = (0, 0);
        group.iter().for_each(|(_, part)| add(&mut weight, *part));
        if let Some(name) = name(group[0].0).filter(|_| weight.1 >= least) {
            group.iter_mut().for_each(|(path, _)| *path = &path[1..]);
            found.push(Branch {
                name: name.clone(),
                samples: weight.0,
                period: weight.1,
                next: branches(profile, group, least),
            });
        }
    }
    found.sort_by_key(|branch| std::cmp::Reverse(branch.period));
    found
}

impl Profile {
    pub fn new(keys: &[Key], detail: Frames) -> Self {
        let (tasks, frames, numbers, of_stack, cells) = Default::default();
        Self {
            keys: keys.into(),
            detail,
            tasks,
            frames,
            nodes: vec![(ROOT, 0)],
            numbers,
            of_stack,
            cells,
            has_overflowed: false,
        }
    }

    fn name(&self, frame: u32) -> &Rc<str> {
        self.frames.values[frame as usize][self.keys.len()]
            .as_ref()
            .expect("every frame is given a name")
    }

    fn marker(&mut self, caller: u32, name: &str) -> u32 {
        let frame =
            self.frames.intern(self.keys.iter().map(|_| None).chain([Some(name.into())]).collect());
        self.node(caller, frame)
    }

    fn node(&mut self, caller: u32, frame: u32) -> u32 {
        *self.numbers.entry((caller, frame)).or_insert_with(|| {
            self.nodes.push((caller, frame));
            self.nodes.len() as u32 - 1
        })
    }

    fn frame(&mut self, segment: &Segment, location: u32) -> u32 {
        let name = || -> Value {
            match self.detail {
                Frames::ByAddress => Some(segment.frame_name(location)),
                #[cfg(feature = "export")]
                Frames::ByBinary => {
                    let binary = || {
                        Some(
                            format!("[{}]", segment.dso(location)?.trim_matches(['[', ']'])).into(),
                        )
                    };
                    let mark = match segment.binary(location)?.kind {
                        crate::format::entries::binary_kind::KERNEL => "_[k]",
                        crate::format::entries::binary_kind::JIT => "_[j]",
                        _ => "",
                    };
                    Some(format!("{}{mark}", segment.sym(location).or_else(binary)?).into())
                }
            }
        };
        self.frames.number(segment.dictionary.locations.index(location), || {
            code_values(&self.keys, segment, location)
                .iter()
                .cloned()
                .chain([name().or(Some("[unknown]".into()))])
                .collect()
        })
    }

    fn node_of(&mut self, segment: &Segment, stack: u32, is_marked: bool) -> u32 {
        let (stacks, variant) = (&segment.dictionary.stacks, usize::from(is_marked));
        let (mut unseen, mut id) = (Vec::new(), stack);
        let mut node = loop {
            match stacks.index(id).filter(|_| unseen.len() < super::segment::DEEPEST_STACK) {
                Some(index) if self.of_stack[index][variant] != UNSEEN => {
                    break self.of_stack[index][variant];
                }
                Some(index) => unseen.push(index),
                None if is_marked => break self.marker(ROOT, INCOMPLETE),
                None => break ROOT,
            }
            id = stacks.items()[unseen[unseen.len() - 1]].caller;
        };
        for index in unseen.into_iter().rev() {
            let frame = self.frame(segment, stacks.items()[index].location);
            if self.nodes.len() >= MOST_NODES && !self.numbers.contains_key(&(node, frame)) {
                self.has_overflowed = true;
                return self.marker(node, OVERFLOW);
            }
            node = self.node(node, frame);
            self.of_stack[index][variant] = node;
        }
        node
    }

    /// A node's frames, innermost first.
    fn path(&self, node: u32) -> impl Iterator<Item = u32> {
        let line = std::iter::successors(Some(node), |&node| Some(self.nodes[node as usize].0));
        line.take_while(|&node| node != ROOT)
            .take(super::segment::DEEPEST_STACK)
            .map(|node| self.nodes[node as usize].1)
    }

    #[cfg(feature = "export")]
    pub fn size(&self) -> usize {
        self.nodes.len() + self.cells.len()
    }

    /// Visits each stack's event, its values of the keys, its names from the outermost on, and its samples.
    /// Frames with fewer than `least` samples below them are counted with their callers.
    #[cfg(feature = "export")]
    pub fn each_stack(
        &self,
        least: u64,
        mut visit: impl FnMut(usize, &[Value], &[&str], u64) -> Result<()>,
    ) -> Result<()> {
        let mut below = vec![0; self.nodes.len()];
        self.cells.iter().for_each(|(cell, weight)| below[cell.node as usize] += weight.0);
        (1..below.len()).rev().for_each(|node| below[self.nodes[node].0 as usize] += below[node]);
        let mut stacks = std::collections::BTreeMap::<_, u64>::new();
        for (&Cell { event, task, mut node, .. }, weight) in &self.cells {
            while node != ROOT && below[node as usize] < least {
                node = self.nodes[node as usize].0;
            }
            *stacks.entry((event, task, node)).or_default() += weight.0;
        }
        stacks.into_iter().try_for_each(|((event, task, node), samples)| {
            let mut names: Vec<&str> = self.path(node).map(|frame| &**self.name(frame)).collect();
            names.reverse();
            visit(event as usize, &self.tasks.values[task as usize], &names, samples)
        })
    }

    pub fn warn_of_overflow(&self) {
        if self.has_overflowed {
            log::warn!(
                "there are too many distinct stacks, so the inner frames of some are left out\nChoose a shorter time or one container."
            );
        }
    }

    /// One table for each of the `events`. With `totals`, code that only called others has rows too.
    pub fn finish(self, events: usize, totals: bool, trees: bool) -> Vec<EventTable> {
        let (mut codes, count) = (Groups::default(), self.keys.len());
        let blank = codes.intern(vec![None; count].into());
        let code_of: Vec<u32> =
            self.frames.values.iter().map(|values| codes.intern(values[..count].into())).collect();
        // A cell's rows, each with the depth at which its code is outermost. A recursion counts once.
        let rows_of = |cell: &Cell, path: &[u32], all: bool| {
            let mut places: Vec<(u32, usize)> =
                path.iter().map(|&frame| code_of[frame as usize]).zip(0..).collect();
            let leaf = places.first().map_or(blank, |place| place.0);
            places.retain(|&(code, _)| code == leaf || (all && code != blank));
            places.sort_unstable_by_key(|&(code, depth)| (code, std::cmp::Reverse(depth)));
            places.dedup_by_key(|place| place.0);
            places.extend(path.is_empty().then_some((blank, 0)));
            let cell = *cell;
            places
                .into_iter()
                .map(move |(code, depth)| (Cell { node: code, ..cell }, code == leaf, depth))
        };
        let mut tables = vec![EventTable::default(); events];
        let mut weights: HashMap<Cell, [Weight; 2]> = HashMap::default();
        for (cell, &weight) in &self.cells {
            let period = &mut tables[cell.event as usize].period;
            *period = period.saturating_add(weight.1);
            for (row, is_leaf, _) in
                rows_of(cell, &self.path(cell.node).collect::<Vec<_>>(), totals)
            {
                let [own, total] = weights.entry(row).or_default();
                add(own, if is_leaf { weight } else { (0, 0) });
                add(total, weight);
            }
        }
        let least = |event: u32| (tables[event as usize].period / SMALLEST_SHARE).max(1);
        let by_code = self.keys.iter().any(|key| key.is_of_code());
        // For each row that gets trees, the paths up from its code and down from it.
        let mut paths: HashMap<Cell, Vec<Paths>> = HashMap::default();
        for (cell, &weight) in self.cells.iter().filter(|_| trees) {
            let path: Vec<u32> = self.path(cell.node).collect();
            for (row, _, depth) in rows_of(cell, &path, totals)
                .filter(|(row, ..)| weights[row][1].1 >= least(row.event))
            {
                let (below, above) = match (by_code, totals) {
                    (false, _) => (&path[..], &[][..]),
                    (true, false) => (&[][..], path.get(1..).unwrap_or_default()),
                    (true, true) => (&path[..depth], path.get(depth + 1..).unwrap_or_default()),
                };
                paths.entry(row).or_default().push((
                    above.into(),
                    below.iter().rev().copied().collect(),
                    weight,
                ));
            }
        }
        let rows = weights.into_iter().map(|(cell, [(samples, period), total])| {
            let paths = paths.remove(&cell).unwrap_or_default();
            let (mut up, mut down): (Vec<_>, Vec<_>) = paths
                .iter()
                .map(|(up, down, weight)| ((&up[..], *weight), (&down[..], *weight)))
                .unzip();
            let (task, code) =
                (&self.tasks.values[cell.task as usize], &codes.values[cell.node as usize]);
            let [callers, callees] =
                [&mut up, &mut down].map(|paths| branches(&self, paths, least(cell.event)));
            let values = joined(&self.keys, task, code, cell.cpu);
            (
                cell.event,
                Row { values, samples, period, total, callers, callees, timeline: Vec::new() },
            )
        });
        for (event, row) in rows.collect::<Vec<_>>() {
            tables[event as usize].rows.push(row);
        }
        tables.iter_mut().for_each(EventTable::sort);
        tables
    }
}

impl Visitor for Profile {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        self.tasks.begin_segment(segment.dictionary.contexts.items().len());
        self.frames.begin_segment(segment.dictionary.locations.items().len());
        self.of_stack.clear();
        self.of_stack.resize(segment.dictionary.stacks.items().len(), [UNSEEN; 2]);
        Ok(())
    }

    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        let has_stacks =
            segment.event(hit.event).is_some_and(|event| event.call_graph != call_graph::NONE);
        let cell = Cell {
            event: hit.event_index as u32,
            task: self.tasks.of_context(&self.keys, segment, hit.row.context),
            cpu: hit.cpu.filter(|_| self.keys.contains(&Key::Cpu)),
            node: self.node_of(
                segment,
                hit.row.stack,
                has_stacks && !segment.is_whole(hit.row.stack),
            ),
        };
        add(self.cells.entry(cell).or_default(), (1, hit.row.period));
        Ok(())
    }
}
