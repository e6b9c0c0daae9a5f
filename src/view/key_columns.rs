//! The columns of sort keys in a text table, for `report` and `top`.
//!
//! With both `sym` and `address` among the keys, the two share one column. A row has only one of
//! them, so its address stands in for the name that it lacks.

use super::ABSENT;
use super::table::{ColumnKind, Table};
use crate::query::{Key, KeyValue};

/// Returns those of `keys` that have a column of their own.
fn shown_keys(keys: &[Key]) -> impl Iterator<Item = Key> {
    let has_sym = keys.contains(&Key::Sym);
    keys.iter().copied().filter(move |&key| !(has_sym && key == Key::Address))
}

/// Appends the columns for `keys` to `table`.
pub fn add_columns(table: &mut Table, keys: &[Key]) {
    for key in shown_keys(keys) {
        table.add_column(key.name(), ColumnKind::Text);
    }
}

/// Returns the cells in those columns for a row that has `values`, one for each of `keys`.
pub fn cells(keys: &[Key], values: &[KeyValue]) -> Vec<String> {
    let value_of = |key: Key| values[keys.iter().position(|&other| other == key)?].as_deref();
    let cell = |key: Key| match key {
        Key::Sym => value_of(Key::Sym).or(value_of(Key::Address)),
        _ => value_of(key),
    };
    shown_keys(keys).map(|key| cell(key).unwrap_or(ABSENT).to_owned()).collect()
}
