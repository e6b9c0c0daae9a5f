//! The call trees of `report -g`, as lines of text and as JSON.

use crate::query::CallTreeNode;
use crate::util::{text, units};
use serde::Serialize;

/// Returns the lines of a tree, each after `indent`. Shares are of `event_period`.
pub fn lines(roots: &[CallTreeNode], event_period: u64, indent: &str) -> Vec<String> {
    let mut drawing = Drawing { event_period, lines: Vec::new() };
    drawing.add_nodes(roots, None, indent);
    drawing.lines
}

/// The lines of one tree so far.
struct Drawing {
    event_period: u64,
    lines: Vec<String>,
}

impl Drawing {
    fn add_nodes(&mut self, nodes: &[CallTreeNode], parent_period: Option<u64>, indent: &str) {
        for (index, node) in nodes.iter().enumerate() {
            let name = text::printable(&node.name);
            let period = node.weight.period;
            // A chain without forks stays at one depth, so that a deep stack fits the terminal.
            if Some(period) == parent_period {
                self.lines.push(format!("{indent}{name}"));
                self.add_nodes(&node.children, Some(period), indent);
                continue;
            }
            let is_last = index + 1 == nodes.len();
            let fork = if is_last { '└' } else { '├' };
            let trunk = if is_last { ' ' } else { '│' };
            let percent = units::percent(period, self.event_period);
            self.lines.push(format!("{indent}{fork} {percent:.2}% {name}"));
            self.add_nodes(&node.children, Some(period), &format!("{indent}{trunk} "));
        }
    }
}

/// One function of a call tree in JSON. Its parent is the last one before it of a smaller depth.
#[derive(Serialize)]
pub struct CallTreeNodeJson<'a> {
    /// The roots are at 1.
    depth: usize,
    name: &'a str,
    samples: u64,
    period: u64,
}

/// Returns a tree as a flat list, each function before its children.
///
/// Many JSON readers would refuse the nesting of a deep stack.
pub fn flatten(roots: &[CallTreeNode]) -> Vec<CallTreeNodeJson<'_>> {
    let mut list = Vec::new();
    append_nodes(roots, 1, &mut list);
    list
}

fn append_nodes<'a>(nodes: &'a [CallTreeNode], depth: usize, list: &mut Vec<CallTreeNodeJson<'a>>) {
    for CallTreeNode { name, weight, children } in nodes {
        list.push(CallTreeNodeJson { depth, name, samples: weight.samples, period: weight.period });
        append_nodes(children, depth + 1, list);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Weight;

    fn node(name: &str, period: u64, children: Vec<CallTreeNode>) -> CallTreeNode {
        CallTreeNode { name: name.into(), weight: Weight { samples: 1, period }, children }
    }

    #[test]
    fn only_a_fork_is_indented() {
        let leaves = vec![node("read", 30, vec![]), node("write", 20, vec![])];
        let roots = [node("main", 50, vec![node("serve", 50, leaves)]), node("gc", 10, vec![])];
        assert_eq!(
            lines(&roots, 100, ""),
            ["├ 50.00% main", "│ serve", "│ ├ 30.00% read", "│ └ 20.00% write", "└ 10.00% gc"]
        );
        let depths: Vec<usize> = flatten(&roots).iter().map(|node| node.depth).collect();
        assert_eq!(depths, [1, 2, 3, 3, 1]);
    }
}
