//! Folded stacks, and the flame graph that is drawn from them.

use super::Selection;
use crate::error::Result;
use crate::query::{Findings, Frames, Hit, Key, Profile, Segment, Visitor};
use crate::text;
use crate::view::Zone;
use inferno::flamegraph::color::{MultiPalette, Palette};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};
use std::io::Write;

/// With more stacks than this, folded output is written in parts, so one stack can have several lines.
const LARGEST_PART: usize = 1 << 20;
/// A frame narrower than this, in percent, is not drawn.
const NARROWEST: f64 = 0.02;

/// A name that no reader of the format can take for a separator, a count or a comment.
fn frame(name: &str) -> String {
    let mut name = text::printable(name).replace(';', ":");
    if let Some(at) = name
        .rfind(' ')
        .filter(|&at| name[at + 1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'))
    {
        name.replace_range(at..=at, "_");
    }
    if name.is_empty() || name.starts_with(['#', ' ']) { format!("_{name}") } else { name }
}

/// Visits the lines of `profile`. Counts of different events must not add up, so with several each is a root.
fn each_line(
    profile: &Profile,
    events: &Findings,
    least: u64,
    mut visit: impl FnMut(&str, u64) -> Result<()>,
) -> Result<()> {
    profile.each_stack(least, |event, values, names, count| {
        let event =
            events.events.get(event).filter(|_| events.events.len() > 1).map(|event| &*event.name);
        let roots = values.iter().map(|value| value.as_deref().unwrap_or("[unknown]"));
        visit(
            &event
                .into_iter()
                .chain(roots)
                .chain(names.iter().copied())
                .map(frame)
                .collect::<Vec<_>>()
                .join(";"),
            count,
        )
    })
}

struct Folder<'a> {
    roots: &'a [Key],
    events: Findings,
    profile: Profile,
    out: &'a mut dyn Write,
}

impl Folder<'_> {
    fn flush(&mut self) -> Result<()> {
        let profile =
            std::mem::replace(&mut self.profile, Profile::new(self.roots, Frames::ByAddress));
        each_line(&profile, &self.events, 0, |stack, count| {
            Ok(writeln!(self.out, "{stack} {count}")?)
        })
    }
}

impl Visitor for Folder<'_> {
    fn begin_segment(&mut self, segment: &Segment) -> Result<()> {
        if self.profile.size() > LARGEST_PART {
            self.flush()?;
        }
        self.profile.begin_segment(segment)
    }

    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        self.profile.sample(segment, hit)
    }
}

/// One line for each stack: the values of `roots`, the functions from the outermost on, and the count of samples.
pub fn write_folded(
    selection: Selection<'_>,
    roots: &[Key],
    out: &mut dyn Write,
) -> Result<Findings> {
    let mut folder = Folder {
        roots,
        events: selection.outline(|_| ())?,
        profile: Profile::new(roots, Frames::ByAddress),
        out,
    };
    let findings = selection.scan(&mut folder)?;
    folder.flush().map(|()| findings)
}

pub fn write_flame_graph(
    selection: Selection<'_>,
    roots: &[Key],
    zone: &Zone,
    out: &mut dyn Write,
) -> Result<Findings> {
    let mut profile = Profile::new(roots, Frames::ByBinary);
    let findings = selection.scan(&mut profile)?;
    profile.warn_of_overflow();
    let Some(span) = findings.span().filter(|_| findings.samples() > 0) else {
        return Ok(findings);
    };
    let (mut lines, least) = (Vec::new(), (findings.samples() as f64 * NARROWEST / 100.0) as u64);
    each_line(&profile, &findings, least, |stack, count| {
        lines.push(format!("{stack} {count}"));
        Ok(())
    })?;
    let names: Vec<&str> = findings
        .events
        .iter()
        .filter(|event| event.samples > 0)
        .map(|event| &*event.name)
        .take(4)
        .collect();
    let mut options = Options::default();
    options.title =
        text::printable(&format!("{}, {}", names.join(", "), zone.span(span))).into_owned();
    options.subtitle = Some(format!(
        "{}, {} lost",
        text::counted(findings.samples(), "sample"),
        text::count(findings.lost_samples())
    ));
    // This palette goes by the marks of kernel and JIT frames.
    (options.colors, options.deterministic, options.min_width) =
        (Palette::Multi(MultiPalette::Java), true, NARROWEST);
    // With the roots at the bottom, one deep stack would push all that matters off the first screen.
    options.direction = Direction::Inverted;
    options.text_truncate_direction = TextTruncateDirection::Right;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?;
    Ok(findings)
}
