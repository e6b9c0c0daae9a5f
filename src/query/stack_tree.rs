//! [`StackTree`], the stacks of some entries as a tree that knows the weight below each node.
//!
//! Totals and call trees are made of it. They then cost time for each node, where going by entries
//! would cost time and memory for each frame of each stack.

use super::profile::{Entry, NodeIndex};
use super::{Profile, Weight};
use crate::model::id_types;

id_types! {
    /// The position of a node in a [`StackTree`].
    TreePosition(u32);
}

impl TreePosition {
    /// The empty stack.
    pub const ROOT: Self = Self(0);
}

/// A stack that some entry has, or passes through.
struct TreeNode {
    stack: NodeIndex,
    /// The position after its last descendant.
    end: TreePosition,
    /// The position of the first entry at or below it.
    first_entry: u32,
}

/// A tree whose nodes are in depth-first order, as its entries are. So the descendants of a node
/// are a range of nodes, and the entries at or below it are a range of entries.
pub struct StackTree {
    nodes: Vec<TreeNode>,
    /// The sums of the entries before each entry, and then those of all entries.
    samples_before: Vec<u64>,
    period_before: Vec<u128>,
}

impl StackTree {
    /// Creates the tree of `entries`, which must be sorted by the [`depth_first_ranks`].
    pub fn new<'a>(profile: &Profile, entries: impl Iterator<Item = &'a Entry>) -> Self {
        let root = TreeNode { stack: NodeIndex::ROOT, end: TreePosition::ROOT, first_entry: 0 };
        let mut tree = Self { nodes: vec![root], samples_before: vec![0], period_before: vec![0] };
        // The positions from the root to the stack of the last entry.
        let mut path = vec![0];
        let mut new_stacks = Vec::new();
        for (index, entry) in entries.enumerate() {
            // Find the innermost caller that is on the path. A caller has the lower index.
            let mut stack = entry.key.stack;
            while let Some(&last) = path.last()
                && tree.nodes[last].stack != stack
            {
                if tree.nodes[last].stack > stack {
                    tree.end_node(last);
                    path.pop();
                } else {
                    new_stacks.push(stack);
                    stack = profile.caller_of(stack);
                }
            }
            while let Some(stack) = new_stacks.pop() {
                path.push(tree.nodes.len());
                let first_entry = index as u32;
                tree.nodes.push(TreeNode { stack, end: TreePosition::ROOT, first_entry });
            }
            tree.samples_before.push(tree.samples_before[index] + entry.weight.samples);
            tree.period_before.push(tree.period_before[index] + u128::from(entry.weight.period));
        }
        for position in path {
            tree.end_node(position);
        }
        tree
    }

    fn end_node(&mut self, position: usize) {
        self.nodes[position].end = TreePosition(self.nodes.len() as u32);
    }

    /// Returns all positions but the root's, each before its descendants.
    pub fn positions(&self) -> impl Iterator<Item = TreePosition> + use<> {
        (1..self.nodes.len() as u32).map(TreePosition)
    }

    /// Returns the profile's stack at a position.
    pub fn stack(&self, position: TreePosition) -> NodeIndex {
        self.node(position).stack
    }

    /// Returns whether the node at `position` is `ancestor` or one of its descendants.
    pub fn is_at_or_below(&self, position: TreePosition, ancestor: TreePosition) -> bool {
        (ancestor..self.node(ancestor).end).contains(&position)
    }

    /// Returns the nodes that a node has called.
    pub fn children(&self, position: TreePosition) -> impl Iterator<Item = TreePosition> {
        let end = self.node(position).end;
        let if_child = move |next: TreePosition| (next < end).then_some(next);
        let first = if_child(TreePosition(position.0 + 1));
        std::iter::successors(first, move |&child| if_child(self.node(child).end))
    }

    /// Returns the weight of the entries at or below a node.
    pub fn weight(&self, position: TreePosition) -> Weight {
        let node = self.node(position);
        let from = node.first_entry as usize;
        let to = match self.nodes.get(node.end.0 as usize) {
            Some(next) => next.first_entry as usize,
            None => self.samples_before.len() - 1,
        };
        let period = self.period_before[to] - self.period_before[from];
        Weight {
            samples: self.samples_before[to] - self.samples_before[from],
            period: u64::try_from(period).unwrap_or(u64::MAX),
        }
    }

    fn node(&self, position: TreePosition) -> &TreeNode {
        &self.nodes[position.0 as usize]
    }
}

/// Returns for each node of `profile` its position in a depth-first walk of all of them.
pub fn depth_first_ranks(profile: &Profile) -> Vec<u32> {
    let nodes = &profile.nodes;
    // First this is the size of each subtree. Once a node has its rank, it is its next child's.
    let mut scratch = vec![1_u32; nodes.len()];
    for (index, node) in nodes.iter().enumerate().skip(1).rev() {
        scratch[node.caller.0 as usize] += scratch[index];
    }
    let mut ranks = vec![0; nodes.len()];
    scratch[0] = 1;
    for (index, node) in nodes.iter().enumerate().skip(1) {
        let caller = node.caller.0 as usize;
        ranks[index] = scratch[caller];
        scratch[caller] += scratch[index];
        scratch[index] = ranks[index] + 1;
    }
    ranks
}
