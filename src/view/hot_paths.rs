//! A call tree in a few lines, for a terminal.
//!
//! Functions that follow each other share a line. Only the heaviest forks get lines of their own.

use crate::query::CallTreeNode;
use crate::util::{text, units};
use unicode_width::UnicodeWidthStr;

/// A line goes on through the next function if that has this share of the line's weight.
const MIN_CHAIN_SHARE: f64 = 0.9;
/// A fork needs this share of the whole tree to get a line.
const MIN_FORK_SHARE: f64 = 0.05;
/// The room that is kept for the count of the functions that do not fit.
const MORE_WIDTH: usize = " ← 100 more".len();

/// Which way a tree leads from its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Callers,
    Callees,
}

/// How a tree is to be drawn.
#[derive(Clone, Copy)]
pub struct HotPaths {
    pub direction: Direction,
    /// What shares are of.
    pub event_period: u64,
    pub max_lines: usize,
    pub width: usize,
}

/// The functions of one line.
struct Chain<'a> {
    /// The positions among their siblings of the line's ancestors and of itself.
    place: Vec<usize>,
    nodes: Vec<&'a CallTreeNode>,
}

impl<'a> Chain<'a> {
    fn new(place: Vec<usize>, first: &'a CallTreeNode) -> Self {
        let min_period = MIN_CHAIN_SHARE * first.weight.period as f64;
        let next = |node: &&'a CallTreeNode| {
            node.children.first().filter(|child| child.weight.period as f64 >= min_period)
        };
        Self { place, nodes: std::iter::successors(Some(first), next).collect() }
    }

    fn period(&self) -> u64 {
        self.nodes[0].weight.period
    }
}

impl HotPaths {
    /// Returns the lines for the tree below `roots`, each after `indent`.
    pub fn lines(self, roots: &[CallTreeNode], indent: &str) -> Vec<String> {
        let total: f64 = roots.iter().map(|root| root.weight.period as f64).sum();
        let forks = |place: &[usize], nodes| {
            let large = <[CallTreeNode]>::iter(nodes)
                .take_while(|node| node.weight.period as f64 >= MIN_FORK_SHARE * total);
            let chain = |(index, node)| Chain::new([place, &[index]].concat(), node);
            large.enumerate().map(chain).collect::<Vec<_>>()
        };
        let mut candidates = forks(&[], roots);
        let mut chosen = Vec::new();
        while chosen.len() < self.max_lines
            && let Some(heaviest) = (0..candidates.len()).max_by_key(|&it| candidates[it].period())
        {
            let chain = candidates.swap_remove(heaviest);
            candidates.extend(forks(&chain.place, &chain.nodes[chain.nodes.len() - 1].children));
            chosen.push(chain);
        }
        chosen.sort_by(|a, b| a.place.cmp(&b.place));
        chosen.iter().map(|chain| self.line(chain, indent)).collect()
    }

    /// Returns the line of a chain. Of callers it keeps the nearest, and of callees the innermost.
    fn line(self, chain: &Chain<'_>, indent: &str) -> String {
        let depth = "  ".repeat(chain.place.len() - 1);
        let percent = units::percent(chain.period(), self.event_period);
        let start = format!("{indent}{depth}{percent:.1}%");
        let mut names: Vec<String> =
            chain.nodes.iter().map(|node| text::printable(&node.name).into_owned()).collect();
        if self.direction == Direction::Callees {
            names.reverse();
        }
        let mut width = start.width();
        let mut fitting = 0;
        for (index, name) in names.iter().enumerate() {
            width += " ← ".width() + name.width();
            let reserve = if index + 1 < names.len() { MORE_WIDTH } else { 0 };
            fitting += usize::from(index == 0 || width + reserve <= self.width && fitting == index);
        }
        let left_out = names.len() - fitting;
        names.truncate(fitting);
        names.extend((left_out > 0).then(|| format!("{left_out} more")));
        match self.direction {
            Direction::Callers => format!("{start} ← {}", names.join(" ← ")),
            Direction::Callees => {
                names.reverse();
                format!("{start} → {}", names.join(" → "))
            }
        }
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
    fn a_chain_is_one_line_and_light_forks_are_left_out() {
        let forks = vec![node("get", 40, vec![]), node("put", 19, vec![]), node("rare", 1, vec![])];
        let roots =
            [node("parse", 60, vec![node("handle_request", 60, forks)]), node("gc", 9, vec![])];
        let paths =
            HotPaths { direction: Direction::Callers, event_period: 100, max_lines: 9, width: 80 };
        assert_eq!(
            paths.lines(&roots, ""),
            ["60.0% ← parse ← handle_request", "  40.0% ← get", "  19.0% ← put", "9.0% ← gc"]
        );
        let narrow = HotPaths { max_lines: 2, width: 28, ..paths };
        assert_eq!(narrow.lines(&roots, ""), ["60.0% ← parse ← 1 more", "  40.0% ← get"]);
        let callees = HotPaths { direction: Direction::Callees, max_lines: 1, ..narrow };
        assert_eq!(callees.lines(&roots, ""), ["60.0% → 1 more → handle_request"]);
    }
}
