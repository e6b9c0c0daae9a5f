//! Call trees: the paths out of a function, added up by their names to [`CallTreeNode`]s.
//!
//! A tree is built one level at a time, from where each path has got to. So no path is ever copied,
//! and none is followed beyond the point at which it is too light to be shown.

use super::profile::NodeIndex;
use super::stack_tree::{StackTree, TreePosition};
use super::{Profile, Weight};
use std::cmp::Reverse;
use std::sync::Arc;

/// A function in a tree of callers or of callees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallTreeNode {
    pub name: Arc<str>,
    /// The weight of all paths through it.
    pub weight: Weight,
    /// The functions that come next on those paths, heaviest first.
    pub children: Vec<CallTreeNode>,
}

/// The rest of a path from a function towards the start of its thread.
pub struct CallerPath {
    /// Its innermost frame is the next on the path.
    pub stack: NodeIndex,
    pub weight: Weight,
}

/// A builder of the call trees of one profile.
pub struct CallTreeBuilder<'a> {
    profile: &'a Profile,
    /// The distinct names of the frames, sorted.
    names: Vec<&'a Arc<str>>,
    /// For each frame, the position of its name. Numbers are much quicker to sort by.
    name_indices: Vec<Option<u32>>,
}

impl<'a> CallTreeBuilder<'a> {
    /// Creates it, and sorts the names in `profile`.
    pub fn new(profile: &'a Profile) -> Self {
        let frame_names = || profile.frames.iter().map(|frame| frame.name.as_ref());
        let mut names: Vec<&Arc<str>> = frame_names().flatten().collect();
        names.sort_unstable();
        names.dedup();
        let index_of = |name: Option<&Arc<str>>| Some(names.binary_search(&name?).ok()? as u32);
        let name_indices = frame_names().map(index_of).collect();
        Self { profile, names, name_indices }
    }

    /// Returns the tree of `paths`, without the nodes that weigh less than `min_period`.
    pub fn callers(&self, paths: &mut [CallerPath], min_period: u64) -> Vec<CallTreeNode> {
        let name_of = |path: &CallerPath| self.name_index(path.stack);
        paths.sort_unstable_by_key(name_of);
        let mut nodes = Vec::new();
        for same_name in paths.chunk_by_mut(|a, b| name_of(a) == name_of(b)) {
            let weight: Weight = same_name.iter().map(|path| path.weight).sum();
            if let Some(name) = name_of(&same_name[0])
                && weight.period >= min_period
            {
                for path in &mut *same_name {
                    path.stack = self.profile.caller_of(path.stack);
                }
                nodes.push(self.node(name, weight, self.callers(same_name, min_period)));
            }
        }
        heaviest_first(nodes)
    }

    /// Returns the tree of what the nodes at `parents` have called, without the nodes that weigh
    /// less than `min_period`.
    pub fn callees(
        &self,
        tree: &StackTree,
        parents: &[TreePosition],
        min_period: u64,
    ) -> Vec<CallTreeNode> {
        let name_of = |position: &TreePosition| self.name_index(tree.stack(*position));
        let mut children: Vec<TreePosition> =
            parents.iter().flat_map(|&parent| tree.children(parent)).collect();
        children.sort_unstable_by_key(name_of);
        let mut nodes = Vec::new();
        for same_name in children.chunk_by(|a, b| name_of(a) == name_of(b)) {
            let weight: Weight = same_name.iter().map(|&child| tree.weight(child)).sum();
            if let Some(name) = name_of(&same_name[0])
                && weight.period >= min_period
            {
                nodes.push(self.node(name, weight, self.callees(tree, same_name, min_period)));
            }
        }
        heaviest_first(nodes)
    }

    /// Returns the position of the name of a stack's innermost frame, if it has one.
    fn name_index(&self, stack: NodeIndex) -> Option<u32> {
        self.name_indices[self.profile.leaf_of(stack)?.0 as usize]
    }

    fn node(&self, name_index: u32, weight: Weight, children: Vec<CallTreeNode>) -> CallTreeNode {
        CallTreeNode { name: self.names[name_index as usize].clone(), weight, children }
    }
}

fn heaviest_first(mut nodes: Vec<CallTreeNode>) -> Vec<CallTreeNode> {
    nodes.sort_by_key(|node| Reverse(node.weight.period));
    // Most nodes have one child, and a `Vec` starts with room for four.
    nodes.shrink_to_fit();
    nodes
}
