//! Call trees: [`CallPath`]s that start with the same functions, added up to [`CallTreeNode`]s.

use super::profile::FrameIndex;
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

/// A part of one stack, in the order in which its frames go into a tree.
pub struct CallPath {
    pub frames: Vec<FrameIndex>,
    pub weight: Weight,
}

/// Returns the roots of the tree of `paths`, without the nodes that weigh less than `min_period`.
pub fn build(profile: &Profile, mut paths: Vec<CallPath>, min_period: u64) -> Vec<CallTreeNode> {
    build_level(profile, &mut paths, 0, min_period)
}

/// Returns the nodes at `depth` for `paths`, which all have the same names before that depth.
fn build_level(
    profile: &Profile,
    paths: &mut [CallPath],
    depth: usize,
    min_period: u64,
) -> Vec<CallTreeNode> {
    let name_of = |path: &CallPath| profile.frame(*path.frames.get(depth)?).name.as_ref();
    paths.sort_unstable_by_key(name_of);
    let mut nodes = Vec::new();
    for same_name in paths.chunk_by_mut(|a, b| name_of(a) == name_of(b)) {
        // The paths that end above this depth have no name here.
        let Some(name) = name_of(&same_name[0]) else { continue };
        let mut weight = Weight::default();
        for path in &*same_name {
            weight += path.weight;
        }
        if weight.period >= min_period {
            let children = build_level(profile, same_name, depth + 1, min_period);
            nodes.push(CallTreeNode { name: name.clone(), weight, children });
        }
    }
    nodes.sort_by_key(|node| Reverse(node.weight.period));
    nodes
}
