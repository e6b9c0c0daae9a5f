//! Text in columns: a [`Table`] is aligned, fits the terminal, and is safe whatever its cells hold.
//!
//! A [`Style`] says how wide the terminal is, and whether it has colors. Widths are in terminal
//! cells, of which some characters take two.

use crate::util::text;
use std::io::{self, IsTerminal, Write};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The width below which a column is not shrunk to fit the terminal.
const MIN_COLUMN_WIDTH: usize = 8;
/// Optional columns are left out before one of text shrinks below this width.
const READABLE_WIDTH: usize = 20;
/// In a pipe nothing is cut, but one long name does not pad the other rows beyond this width.
const MAX_PADDED_WIDTH: usize = 100;
const DEFAULT_HEIGHT: usize = 24;
const COLUMN_SEPARATOR: &str = "  ";

/// How text is laid out. The default is for a pipe or a file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// The width of the terminal, or `None` if lines may be of any length.
    pub width: Option<usize>,
    /// The lines of the terminal, or `None` if it is no terminal.
    pub height: Option<usize>,
    pub has_color: bool,
}

impl Style {
    /// Returns the style for standard output. It heeds `NO_COLOR`, `TERM` and `COLUMNS`.
    pub fn of_stdout() -> Self {
        if !io::stdout().is_terminal() {
            return Self::default();
        }
        let variable = |name: &str| std::env::var(name).unwrap_or_default();
        let size = terminal_size::terminal_size_of(io::stdout());
        let height = size.map(|(_, height)| height.0.into()).or(variable("LINES").parse().ok());
        Self {
            width: size.map(|(width, _)| width.0.into()).or(variable("COLUMNS").parse().ok()),
            height: height.or(Some(DEFAULT_HEIGHT)),
            has_color: variable("NO_COLOR").is_empty() && variable("TERM") != "dumb",
        }
    }

    /// Returns whether it is for a terminal, which is read by people only.
    pub fn is_terminal(self) -> bool {
        self.height.is_some()
    }

    /// Returns `text` in bold, if there are colors.
    pub fn bold(self, text: &str) -> String {
        if self.has_color { format!("\x1b[1m{text}\x1b[0m") } else { text.into() }
    }

    /// Returns `text` in yellow, if there are colors.
    pub fn warning(self, text: &str) -> String {
        if self.has_color { format!("\x1b[33m{text}\x1b[0m") } else { text.into() }
    }
}

/// How a column is aligned, and whether it shrinks when the terminal is narrow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnKind {
    /// It is aligned to the right, and does not shrink.
    Number,
    /// It is aligned to the left, and does not shrink.
    FixedText,
    /// It is aligned to the left, and shrinks.
    Text,
}

/// Rows of text under a line of titles.
#[derive(Debug, Default)]
pub struct Table {
    titles: Vec<String>,
    kinds: Vec<ColumnKind>,
    rows: Vec<Vec<String>>,
    /// For each of the last rows, the text that takes the place of its last cells.
    footer_labels: Vec<String>,
    /// The columns that a narrow terminal goes without, in the order in which they go.
    optional_columns: Vec<usize>,
}

impl Table {
    /// Appends a column. The title is shown as it is.
    pub fn add_column(&mut self, title: impl Into<String>, kind: ColumnKind) {
        self.titles.push(title.into());
        self.kinds.push(kind);
    }

    /// Lets a narrow terminal go without the columns that have these titles, the first one first.
    pub fn set_optional(&mut self, titles: &[&str]) {
        let position = |title: &&str| self.titles.iter().position(|it| it == title);
        self.optional_columns = titles.iter().filter_map(position).collect();
    }

    /// Appends a row with one cell for each column. Unsafe characters in them are escaped.
    pub fn add_row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let escaped = cells.into_iter().map(|cell| text::printable(cell.as_ref()).into_owned());
        self.rows.push(escaped.collect());
    }

    /// Appends a row below all others, with `cells` for the first columns and then `label`.
    pub fn add_footer(&mut self, cells: Vec<String>, label: String) {
        self.add_row(cells);
        self.footer_labels.push(label);
    }

    /// Returns the line of titles, and then one line for each row. None is wider than `max_width`.
    pub fn lines(&self, max_width: Option<usize>) -> impl Iterator<Item = String> {
        let widths = self.column_widths(max_width);
        let rows = std::iter::once(&self.titles).chain(&self.rows);
        let unlabelled = std::iter::repeat_n("", 1 + self.rows.len() - self.footer_labels.len());
        let labels = unlabelled.chain(self.footer_labels.iter().map(String::as_str));
        rows.zip(labels).map(move |(cells, label)| self.line(cells, label, &widths, max_width))
    }

    /// Writes all lines, with the titles in bold.
    pub fn write(&self, out: &mut dyn Write, style: Style) -> io::Result<()> {
        let mut lines = self.lines(style.width);
        writeln!(out, "{}", style.bold(&lines.next().unwrap_or_default()))?;
        for line in lines {
            writeln!(out, "{line}")?;
        }
        Ok(())
    }

    /// Returns the width of each column, which is 0 if it is left out. To fit `max_width`, the widest
    /// text shrinks first.
    fn column_widths(&self, max_width: Option<usize>) -> Vec<usize> {
        let mut widths = Vec::new();
        for (column, title) in self.titles.iter().enumerate() {
            let cell_widths = self.rows.iter().filter_map(|row| Some(row.get(column)?.width()));
            let widest = cell_widths.fold(title.width(), usize::max);
            widths.push(widest.min(max_width.unwrap_or(MAX_PADDED_WIDTH)));
        }
        let Some(max_width) = max_width else { return widths };
        let is_too_wide = |widths: &[usize], max_text_width: usize| {
            let columns = widths.iter().zip(&self.kinds).filter(|(width, _)| **width > 0);
            let with_separator = |(&width, &kind): (&usize, &ColumnKind)| match kind {
                ColumnKind::Text => width.min(max_text_width) + COLUMN_SEPARATOR.len(),
                _ => width + COLUMN_SEPARATOR.len(),
            };
            columns.map(with_separator).sum::<usize>() > max_width + COLUMN_SEPARATOR.len()
        };
        for &column in &self.optional_columns {
            if is_too_wide(&widths, READABLE_WIDTH) {
                widths[column] = 0;
            }
        }
        while is_too_wide(&widths, usize::MAX) {
            let can_shrink = |&column: &usize| {
                self.kinds[column] == ColumnKind::Text && widths[column] > MIN_COLUMN_WIDTH
            };
            let widest = (0..widths.len()).filter(can_shrink).max_by_key(|&column| widths[column]);
            let Some(widest) = widest else { break };
            widths[widest] -= 1;
        }
        widths
    }

    fn line(
        &self,
        cells: &[String],
        label: &str,
        widths: &[usize],
        max_width: Option<usize>,
    ) -> String {
        let mut line = String::new();
        for (column, cell) in cells.iter().enumerate() {
            let width = widths[column];
            if width == 0 && self.optional_columns.contains(&column) {
                continue;
            }
            let cell = if max_width.is_some() { shorten(cell, width) } else { cell.clone() };
            let padding = " ".repeat(width.saturating_sub(cell.width()));
            if self.kinds[column] == ColumnKind::Number {
                line.extend([&padding, &cell, COLUMN_SEPARATOR]);
            } else {
                line.extend([&cell, &padding, COLUMN_SEPARATOR]);
            }
        }
        // A label starts with what matters most.
        let room = max_width.unwrap_or(usize::MAX).saturating_sub(line.width());
        line += if label.width() <= room {
            label
        } else {
            label.split([',', ';']).next().unwrap_or(label)
        };
        shorten(line.trim_end(), max_width.unwrap_or(usize::MAX))
    }
}

/// Returns `text` with `…` in place of as much of its middle as it takes to fit `width`.
///
/// Both ends of a path or of a function's name matter.
pub fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let kept_width = width.saturating_sub(1);
    let head = take_width(text.chars(), kept_width.div_ceil(2));
    let reversed_tail = take_width(text.chars().rev(), kept_width / 2);
    head.into_iter().chain(['…']).chain(reversed_tail.into_iter().rev()).collect()
}

/// Returns as many of the first `chars` as fit into `max_width`.
fn take_width(chars: impl Iterator<Item = char>, max_width: usize) -> Vec<char> {
    let mut taken = Vec::new();
    let mut width = 0;
    for c in chars {
        width += c.width().unwrap_or(0);
        if width > max_width {
            break;
        }
        taken.push(c);
    }
    taken
}

/// Returns one bar for each value, as high as its share of `highest`. Only zero gets a dot.
pub fn sparkline(values: &[u64], highest: u64) -> String {
    const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let bar = |&value: &u64| {
        let full_scale = highest.max(value).max(1);
        BARS[(u128::from(value) * 8).div_ceil(full_scale.into()) as usize]
    };
    values.iter().map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_fit_any_width_and_keep_both_ends_of_a_name() {
        let mut table = Table::default();
        table.add_column("n", ColumnKind::Number);
        table.add_column("name", ColumnKind::Text);
        table.add_row(["100", "/kubepods/日本語日本語日本語/leaf"]);
        let lines: Vec<String> = table.lines(Some(20)).collect();
        assert_eq!(lines, ["  n  name", "100  /kubepo…語/leaf"]);
        for max_width in 1..60 {
            assert!(table.lines(Some(max_width)).all(|line| line.width() <= max_width));
        }
    }

    #[test]
    fn a_sparkline_tells_a_small_value_from_none() {
        assert_eq!(sparkline(&[0, 1, 500, 1000, u64::MAX], 1000), "·▁▄██");
    }
}
