//! A flame graph: an interactive SVG, which inferno draws from [folded stacks](super::folded).

use super::Query;
use super::folded::Folding;
use crate::error::Result;
use crate::model::{TimeSpan, UnixNs};
use crate::query::{Aggregated, Aggregator, Entry, Grouping, Key, Profile, StackDetail, Weight};
use crate::reader::{Notice, ScanSummary};
use crate::util::{text, units};
use crate::view::Zone;
use inferno::flamegraph::color::{MultiPalette, Palette};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};
use std::io::Write;

/// A frame with a smaller percentage of the width is not drawn.
pub const MIN_FRAME_PERCENT: f64 = 0.02;
/// The most bytes of folded lines that are drawn. With more, the narrowest frames are left out.
const MAX_FOLDED_BYTES: usize = 16 << 20;
/// How many units of width a sample has on average, in [`Width::ScaledPeriods`].
const UNITS_PER_SAMPLE: u64 = 10_000;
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
    let Aggregated { profile, mut summary } = aggregator.finish_scan(summary);
    let Some(span) = summary.span().filter(|_| summary.samples() > 0) else { return Ok(summary) };

    let width = Width::choose(&profile, &summary);
    let folding = Folding::new(&profile, summary.events.len() > 1, |entry| width.of(entry));
    let mut options = drawing_options(&summary, span, zone);
    width.set_unit(&mut options);
    // inferno would drop the narrow frames too, but only after it has held them all in memory.
    let lines = loop {
        let min_weight = (folding.total_weight() as f64 * options.min_width / 100.0) as u64;
        // Once only the roots are left, there is nothing more to leave out.
        let max_bytes = if options.min_width < 100.0 { MAX_FOLDED_BYTES } else { usize::MAX };
        match collect_up_to(folding.lines(min_weight), max_bytes) {
            Some(lines) => break lines,
            None => options.min_width *= 2.0,
        }
    };
    if options.min_width > MIN_FRAME_PERCENT {
        let hundredths_of_percent = (options.min_width * 100.0).round() as u64;
        summary.add_notice(Notice::NarrowFramesLeftOut { hundredths_of_percent });
        options.min_width = MIN_FRAME_PERCENT;
    }
    drop(folding);
    drop(profile);
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?;
    Ok(summary)
}

/// What the width of a frame stands for. Within an event, it is always its share of the period.
enum Width {
    /// Counts of samples, if all samples of each event have the same period.
    Samples,
    /// Sums of periods, if only one event has samples.
    Periods { is_time: bool },
    /// Periods, scaled so that each event is as wide as its count of samples. Otherwise the one
    /// with the largest periods would hide the others. It has the total of each event.
    ScaledPeriods(Vec<Weight>),
}

impl Width {
    fn choose(profile: &Profile, summary: &ScanSummary) -> Self {
        let sampled: Vec<_> = summary.events.iter().filter(|event| event.samples > 0).collect();
        if !sampled.iter().any(|event| event.has_unequal_samples()) {
            return Self::Samples;
        }
        if let [event] = sampled[..] {
            return Self::Periods { is_time: event.counts_time() };
        }
        let mut totals = vec![Weight::default(); summary.events.len()];
        for entry in profile.entries() {
            totals[entry.key.event.as_usize()] += entry.weight;
        }
        Self::ScaledPeriods(totals)
    }

    fn of(&self, entry: &Entry) -> u64 {
        match self {
            Self::Samples => entry.weight.samples,
            Self::Periods { .. } => entry.weight.period,
            Self::ScaledPeriods(totals) => {
                let total = totals[entry.key.event.as_usize()];
                let share = entry.weight.period as f64 / total.period.max(1) as f64;
                (share * (total.samples * UNITS_PER_SAMPLE) as f64).round() as u64
            }
        }
    }

    /// Sets what the tooltips call a width.
    fn set_unit(&self, options: &mut Options<'_>) {
        match self {
            Self::Samples => {}
            Self::Periods { is_time: true } => options.count_name = "ns".into(),
            Self::Periods { is_time: false } => options.count_name = "events".into(),
            Self::ScaledPeriods(_) => {
                options.count_name = "weighted samples".into();
                options.factor = 1.0 / UNITS_PER_SAMPLE as f64;
            }
        }
    }
}

/// Returns all `lines`, unless they have more than `max_bytes`.
fn collect_up_to(lines: impl Iterator<Item = String>, max_bytes: usize) -> Option<Vec<String>> {
    let mut bytes = 0;
    let if_within = |line: String| {
        bytes += line.len();
        (bytes <= max_bytes).then_some(line)
    };
    lines.map(if_within).collect()
}

fn drawing_options(summary: &ScanSummary, span: TimeSpan<UnixNs>, zone: &Zone) -> Options<'static> {
    let sampled_events = summary.events.iter().filter(|event| event.samples > 0);
    let names: Vec<&str> =
        sampled_events.take(MAX_EVENTS_IN_TITLE).map(|event| &*event.name).collect();
    let title = format!("{}, {}", names.join(", "), zone.format_span(span));

    let mut options = common_options(&title);
    options.subtitle = Some(format!(
        "{}, {} lost",
        units::counted(summary.samples(), "sample"),
        units::count(summary.lost_samples())
    ));
    options
}

/// Returns the options that all flame graphs have.
pub fn common_options(title: &str) -> Options<'static> {
    let mut options = Options::default();
    options.title = text::printable(title).into_owned();
    // This palette has colors of their own for names that end in `_[k]` and `_[j]`.
    options.colors = Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    options.min_width = MIN_FRAME_PERCENT;
    // With the roots at the bottom, one deep stack would push all else off the first screen.
    options.direction = Direction::Inverted;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}
