//! Tables as text: aligned, fitted to the terminal, and safe whatever the names in them are.

use crate::text;
use std::io::{self, IsTerminal, Write};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const NARROWEST: usize = 8;
/// In a pipe nothing is cut, but one long name does not pad all other rows to its width.
const WIDEST_PADDING: usize = 100;

/// How text is laid out on standard output.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// Absent if lines may be of any length.
    pub width: Option<usize>,
    pub color: bool,
}

impl Style {
    pub fn of_stdout() -> Self {
        if !io::stdout().is_terminal() {
            return Self::default();
        }
        let variable = |name: &str| std::env::var(name).unwrap_or_default();
        let width = terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
        Self {
            width: width.or(variable("COLUMNS").parse().ok()),
            color: variable("NO_COLOR").is_empty() && variable("TERM") != "dumb",
        }
    }

    pub fn bold(self, text: &str) -> String {
        if self.color { format!("\x1b[1m{text}\x1b[0m") } else { text.into() }
    }

    pub fn warning(self, text: &str) -> String {
        if self.color { format!("\x1b[33m{text}\x1b[0m") } else { text.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Align {
    Right,
    /// Text that is never cut.
    Fixed,
    /// Text that gives way when the terminal is narrow.
    Left,
}

#[derive(Debug, Default)]
pub struct Grid {
    columns: Vec<(String, Align)>,
    rows: Vec<Vec<String>>,
}

/// Cuts out the middle, since both ends of a path or a function's name matter.
pub fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let take = |chars: &mut dyn Iterator<Item = char>, mut room: usize| -> Vec<char> {
        chars
            .take_while(|c| {
                room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_some()
            })
            .collect()
    };
    let room = width.saturating_sub(1);
    let (head, tail) =
        (take(&mut text.chars(), room.div_ceil(2)), take(&mut text.chars().rev(), room / 2));
    head.into_iter().chain(['…']).chain(tail.into_iter().rev()).collect()
}

/// One mark for each value, as high as its share of `highest`.
pub fn sparkline(values: &[u64], highest: u64) -> String {
    let mark = |&value: &u64| {
        ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█']
            [(u128::from(value) * 8).div_ceil(highest.max(value).max(1).into()) as usize]
    };
    values.iter().map(mark).collect()
}

impl Grid {
    pub fn column(&mut self, title: impl Into<String>, align: Align) {
        self.columns.push((title.into(), align));
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| text::printable(&cell).into_owned()).collect());
    }

    fn widths(&self, limit: Option<usize>) -> Vec<usize> {
        let widest = |(index, (title, _)): (usize, &(String, Align))| {
            self.rows.iter().map(|row| row[index].width()).fold(title.width(), usize::max)
        };
        let mut widths: Vec<usize> = self
            .columns
            .iter()
            .enumerate()
            .map(widest)
            .map(|width| width.min(limit.unwrap_or(WIDEST_PADDING)))
            .collect();
        while limit
            .is_some_and(|limit| widths.iter().map(|width| width + 2).sum::<usize>() > limit + 2)
        {
            let shrinkable = widths
                .iter_mut()
                .zip(&self.columns)
                .filter(|(width, (_, align))| *align == Align::Left && **width > NARROWEST);
            let Some((width, _)) = shrinkable.max_by_key(|(width, _)| **width) else { break };
            *width -= 1;
        }
        widths
    }

    /// The title line, then one line for each row. None is wider than `limit`.
    pub fn lines(&self, limit: Option<usize>) -> impl Iterator<Item = String> {
        let (widths, titles) = (
            self.widths(limit),
            self.columns.iter().map(|(title, _)| title.clone()).collect::<Vec<_>>(),
        );
        let line = move |cells: &[String]| {
            let mut line = String::new();
            for ((cell, &width), (_, align)) in cells.iter().zip(&widths).zip(&self.columns) {
                let cell = if limit.is_some() { shorten(cell, width) } else { cell.clone() };
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                line.extend(if *align == Align::Right {
                    [&*padding, &cell, "  "]
                } else {
                    [&*cell, &padding, "  "]
                });
            }
            shorten(line.trim_end(), limit.unwrap_or(usize::MAX))
        };
        std::iter::once(line(&titles)).chain(self.rows.iter().map(move |row| line(row)))
    }

    pub fn write(&self, out: &mut dyn Write, style: Style) -> io::Result<()> {
        self.lines(style.width).enumerate().try_for_each(|(index, line)| {
            writeln!(out, "{}", if index == 0 { style.bold(&line) } else { line })
        })
    }
}

/// Writes one line of CSV.
pub fn write_csv(
    out: &mut dyn Write,
    cells: impl IntoIterator<Item = impl AsRef<str>>,
) -> io::Result<()> {
    let quote = |cell: &str| {
        // A spreadsheet would run a name that starts like a formula.
        let guard = if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
        let cell = format!("{guard}{}", text::printable(cell));
        if cell.contains([',', '"', ';']) {
            format!("\"{}\"", cell.replace('"', "\"\""))
        } else {
            cell
        }
    };
    writeln!(
        out,
        "{}",
        cells.into_iter().map(|cell| quote(cell.as_ref())).collect::<Vec<_>>().join(",")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_fit_any_width_and_keep_both_ends_of_a_name() {
        let mut grid = Grid::default();
        grid.column("n", Align::Right);
        grid.column("name", Align::Left);
        grid.row(["100".into(), "/kubepods/日本語日本語日本語/leaf".into()]);
        assert_eq!(grid.lines(Some(20)).collect::<Vec<_>>(), ["  n  name", "100  /kubepo…語/leaf"]);
        assert!((1..60).all(|limit| grid.lines(Some(limit)).all(|line| line.width() <= limit)));
    }

    #[test]
    fn csv_cells_stay_text() {
        let mut out = Vec::new();
        write_csv(&mut out, ["=cmd()", "a,\"b\"", "x\ny", "plain"]).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "'=cmd(),\"a,\"\"b\"\"\",x\\x0ay,plain\n");
    }
}
