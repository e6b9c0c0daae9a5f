//! A flame graph: an interactive SVG, which inferno draws from [folded stacks](super::folded).

use super::{Query, folded};
use crate::error::Result;
use crate::model::{TimeSpan, UnixNs};
use crate::query::{Aggregator, Grouping, Key, StackDetail};
use crate::reader::ScanSummary;
use crate::util::{text, units};
use crate::view::Zone;
use inferno::flamegraph::color::{MultiPalette, Palette};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};
use std::io::Write;

/// A frame with a smaller percentage of the samples is not drawn.
const MIN_FRAME_PERCENT: f64 = 0.02;
const MAX_EVENTS_IN_TITLE: usize = 4;

/// Writes a flame graph whose first levels are the values of the keys `roots`.
///
/// If there are no samples, it writes nothing.
pub fn write_flame_graph(
    query: Query<'_>,
    roots: &[Key],
    zone: &Zone,
    out: &mut dyn Write,
) -> Result<ScanSummary> {
    let mut aggregator = Aggregator::new(Grouping::new(roots, StackDetail::ByBinary));
    let summary = query.scan(&mut aggregator)?;
    let profile = aggregator.finish(summary.event_names());
    profile.warn_of_overflow();
    if let Some(span) = summary.span()
        && summary.samples() > 0
    {
        // inferno would drop the narrow frames too, but only after it has held them all in memory.
        let min_samples = (summary.samples() as f64 * MIN_FRAME_PERCENT / 100.0) as u64;
        let lines: Vec<String> = folded::lines(&profile, min_samples).collect();
        let mut options = drawing_options(&summary, span, zone);
        flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?;
    }
    Ok(summary)
}

fn drawing_options(summary: &ScanSummary, span: TimeSpan<UnixNs>, zone: &Zone) -> Options<'static> {
    let sampled_events = summary.events.iter().filter(|event| event.samples > 0);
    let names: Vec<&str> =
        sampled_events.take(MAX_EVENTS_IN_TITLE).map(|event| &*event.name).collect();
    let title = format!("{}, {}", names.join(", "), zone.format_span(span));

    let mut options = Options::default();
    options.title = text::printable(&title).into_owned();
    options.subtitle = Some(format!(
        "{}, {} lost",
        units::counted(summary.samples(), "sample"),
        units::count(summary.lost_samples())
    ));
    // This palette has colors of their own for names that end in `_[k]` and `_[j]`.
    options.colors = Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    options.min_width = MIN_FRAME_PERCENT;
    // With the roots at the bottom, one deep stack would push all else off the first screen.
    options.direction = Direction::Inverted;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}
