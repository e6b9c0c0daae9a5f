//! The columns of sort keys in a text table.
//!
//! With both `sym` and `address` among the keys, the two share one column. A row has only one of
//! them, so its address stands in for the name that it lacks.

use super::ABSENT;
use super::table::{ColumnKind, Table};
use crate::query::{Key, KeyValue, SortKeys};
use crate::util::text;

/// The columns that a table has for some keys.
pub struct KeyColumns<'a> {
    keys: &'a SortKeys,
    /// The position of each column's key.
    shown: Vec<usize>,
}

impl<'a> KeyColumns<'a> {
    /// Creates the columns of `keys`.
    pub fn new(keys: &'a SortKeys) -> Self {
        let has_sym = keys.contains(&Key::Sym);
        let shown = (0..keys.len()).filter(|&index| !(has_sym && keys[index] == Key::Address));
        Self { keys, shown: shown.collect() }
    }

    /// Removes the columns that are the same in all `rows`, if there are several. Returns the
    /// comment line that has their values instead.
    pub fn remove_constant(&mut self, rows: &[&[KeyValue]]) -> Option<String> {
        let [first, others @ ..] = rows else { return None };
        let is_constant = |index: &usize| {
            others.iter().all(|other| self.cell(*index, other) == self.cell(*index, first))
        };
        let (constant, varying): (Vec<usize>, _) =
            self.shown.iter().copied().partition(is_constant);
        if constant.is_empty() || Vec::is_empty(&varying) {
            return None;
        }
        self.shown = varying;
        let describe = |index| format!("{} {}", self.title(index), self.cell(index, first));
        let values: Vec<String> = constant.into_iter().map(describe).collect();
        Some(format!("# In all rows shown: {}", text::printable(&values.join(", "))))
    }

    /// Appends the columns to `table`.
    pub fn add_to(&self, table: &mut Table) {
        for title in self.titles() {
            table.add_column(text::printable(title), ColumnKind::Text);
        }
    }

    /// Returns the title of each column.
    pub fn titles(&self) -> impl Iterator<Item = &'a str> {
        self.shown.iter().map(|&index| self.title(index))
    }

    /// Returns the cells for a row that has `values`, one for each key.
    pub fn cells(&self, values: &[KeyValue]) -> Vec<String> {
        self.shown.iter().map(|&index| self.cell(index, values).to_owned()).collect()
    }

    fn title(&self, index: usize) -> &'a str {
        self.keys.titles().nth(index).unwrap_or_default()
    }

    fn cell<'v>(&self, index: usize, values: &'v [KeyValue]) -> &'v str {
        let address = self.keys.iter().position(|&key| key == Key::Address);
        let address = address.filter(|_| self.keys[index] == Key::Sym);
        values[index].as_deref().or_else(|| values[address?].as_deref()).unwrap_or(ABSENT)
    }
}
