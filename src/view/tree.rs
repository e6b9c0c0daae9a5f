//! The call trees of `report -g`.

use super::report::percent;
use crate::query::Branch;
use crate::text;
use serde_json::{Value, json};

/// A chain without forks stays at one depth, so that a deep stack fits the terminal.
pub fn draw(
    branches: &[Branch],
    above: Option<u64>,
    whole: u64,
    indent: &str,
    lines: &mut Vec<String>,
) {
    for (index, branch) in branches.iter().enumerate() {
        let name = text::printable(&branch.name);
        if Some(branch.period) == above {
            lines.push(format!("{indent}{name}"));
            draw(&branch.next, above, whole, indent, lines);
            continue;
        }
        let (fork, below) = if index + 1 == branches.len() { ('└', ' ') } else { ('├', '│') };
        lines.push(format!("{indent}{fork} {:.2}% {name}", percent(branch.period, whole)));
        draw(&branch.next, Some(branch.period), whole, &format!("{indent}{below} "), lines);
    }
}

/// A flat list in the order of a walk, since many JSON readers refuse the nesting of a deep stack.
pub fn json(branches: &[Branch]) -> Value {
    let (mut list, mut waiting) =
        (Vec::new(), branches.iter().rev().map(|branch| (branch, 1)).collect::<Vec<_>>());
    while let Some((Branch { name, samples, period, next }, depth)) = waiting.pop() {
        list.push(json!({"depth": depth, "name": name, "samples": samples, "period": period}));
        waiting.extend(next.iter().rev().map(|branch| (branch, depth + 1)));
    }
    list.into()
}
