//! Reads the boxes of a flame graph back from its SVG.

use std::ops::Range;

/// One box, which is a function under one list of callers.
struct Node {
    name: String,
    /// Its horizontal extent, in samples.
    extent: Range<u64>,
    y: u64,
}

/// Returns the text in `text` between the first `before` and the next `after`.
pub fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    text.split_once(before).unwrap().1.split_once(after).unwrap().0
}

fn parse_node(group: &str) -> Node {
    let attribute = |name: &str| between(group, &format!(" {name}=\""), "\"").parse().unwrap();
    let (title, _) = group.split_once("</title>").unwrap();
    let (escaped_name, _) = title.rsplit_once(" (").unwrap();
    assert!(!escaped_name.contains(['<', '>']), "{escaped_name} is not escaped");
    let name = escaped_name.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&");
    let start = attribute("fg:x");
    Node { name, extent: start..start + attribute("fg:w"), y: attribute("y") }
}

/// Returns a sorted line for each box: the boxes from the top down to it, and its width in samples.
pub fn boxes(svg: &str) -> Vec<String> {
    let mut nodes: Vec<Node> = svg.split("<title>").skip(1).map(parse_node).collect();
    nodes.sort_by_key(|node| node.y);
    let mut lines = Vec::new();
    for node in &nodes {
        let is_above =
            |other: &&Node| other.y <= node.y && other.extent.contains(&node.extent.start);
        let path: Vec<&str> = nodes.iter().filter(is_above).map(|other| &*other.name).collect();
        lines.push(format!("{} {}", path.join(";"), node.extent.end - node.extent.start));
    }
    lines.sort();
    lines
}
