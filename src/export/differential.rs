//! A differential flame graph: that of one side of a `diff`, in the colors of its change.

use super::flamegraph::{MIN_FRAME_PERCENT, common_options};
use super::folded::Folding;
use crate::error::{Error, Result};
use crate::query::Entry;
use crate::query::diff::Side;
use crate::reader::EventSummary;
use std::collections::BTreeMap;
use std::io::Write;

/// The units of width that one core has. Widths are whole numbers.
const UNITS_PER_CORE: f64 = 1e6;
/// The same for one occurrence a second of an event that counts no time, which is 3,600 an hour.
const UNITS_PER_OCCURRENCE: f64 = 3600.0;

/// Draws `event`. A frame is as wide as its rate on the new side, which is the second of `sides`.
pub fn write_differential_flame_graph(
    sides: [&Side; 2],
    labels: [&str; 2],
    event: &EventSummary,
    out: &mut dyn Write,
) -> Result<()> {
    let scale = if event.counts_time() { UNITS_PER_CORE } else { 1e9 * UNITS_PER_OCCURRENCE };
    let mut widths: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    for (index, side) in sides.into_iter().enumerate() {
        let profile = &side.profile;
        let width_of = |Entry { key, weight }: &Entry| match profile.events()[key.event.as_usize()]
            == event.name
        {
            true => (side.rate(profile.host(key.host), key.event, weight.period) * scale) as u64,
            false => 0,
        };
        let folding = Folding::new(profile, false, width_of);
        let min_width = (folding.total_weight() as f64 * MIN_FRAME_PERCENT / 100.0) as u64;
        for (stack, width) in folding.stacks(min_width).filter(|&(_, width)| width > 0) {
            let stack = if stack.is_empty() { "[unknown]".into() } else { stack };
            widths.entry(stack).or_default()[index] += width;
        }
    }
    if widths.values().all(|[_, new]| *new == 0) {
        return Err(Error::new("the new side has no samples to draw")
            .with_remedy("Swap the sides to see what has gone."));
    }

    let mut options = common_options(&format!("{}: {} to {}", event.name, labels[0], labels[1]));
    options.subtitle = Some("Red grew and blue shrank. Swap the sides to see what has gone".into());
    // With a factor, inferno would give each change a wrong percentage.
    options.count_name = match event {
        EventSummary { is_clock: true, .. } => "µs of CPU a second".into(),
        EventSummary { is_waits: true, .. } => "µs a second".into(),
        _ => "an hour".into(),
    };
    let lines: Vec<String> =
        widths.into_iter().map(|(stack, [base, new])| format!("{stack} {base} {new}")).collect();
    Ok(inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?)
}
