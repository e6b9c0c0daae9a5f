//! [`SortKeys`], the list that `-s` gives.

use super::Key;
use crate::error::{Error, Result};
use std::sync::Arc;

/// The keys that rows are grouped by, each once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SortKeys {
    keys: Vec<Key>,
    /// The title of each key's column. That of a [`Key::Field`] is `field:NAME`.
    titles: Vec<Arc<str>>,
}

impl From<&[Key]> for SortKeys {
    fn from(keys: &[Key]) -> Self {
        Self { keys: keys.into(), titles: keys.iter().map(|key| key.name().into()).collect() }
    }
}

impl std::ops::Deref for SortKeys {
    type Target = [Key];

    fn deref(&self) -> &[Key] {
        &self.keys
    }
}

impl SortKeys {
    const FIELD_PREFIX: &str = "field:";

    /// Returns the names in the values of `-s`, which commas or spaces separate.
    pub fn split(lists: &[String]) -> impl Iterator<Item = &str> {
        lists.iter().flat_map(|list| list.split([',', ' '])).filter(|name| !name.is_empty())
    }

    /// Parses the values of `-s`.
    pub fn parse(lists: &[String]) -> Result<Self> {
        let mut keys = Self::default();
        Self::split(lists).try_for_each(|name| keys.push_named(name))?;
        Ok(keys)
    }

    /// Appends the key that a user has named, unless it is there already.
    pub fn push_named(&mut self, name: &str) -> Result<()> {
        let (kind, field) = name.split_once(':').unwrap_or((name, ""));
        if !kind.eq_ignore_ascii_case(Key::Field.name()) {
            self.push(name.parse()?);
        } else if field.is_empty() {
            return Err(Error::usage("the key 'field' needs the name of a tracepoint's field")
                .with_remedy("Write it like field:prev_comm. `nsrecord dump` shows the fields."));
        } else {
            self.push_titled(Key::Field, format!("{}{field}", Self::FIELD_PREFIX).into());
        }
        Ok(())
    }

    /// Appends a key, unless it is there already.
    pub fn push(&mut self, key: Key) {
        self.push_titled(key, key.name().into());
    }

    fn push_titled(&mut self, key: Key, title: Arc<str>) {
        if !self.titles.contains(&title) {
            self.keys.push(key);
            self.titles.push(title);
        }
    }

    /// Appends `address` if `sym` is there. Without it, all code that has no name is one row.
    pub fn add_address_to_sym(&mut self) {
        if self.contains(&Key::Sym) {
            self.push(Key::Address);
        }
    }

    /// Returns the title of each key's column.
    pub fn titles(&self) -> impl Iterator<Item = &str> {
        self.titles.iter().map(|title| &**title)
    }

    /// Returns the position and the name of each tracepoint's field among them.
    pub fn fields(&self) -> impl Iterator<Item = (usize, &str)> {
        let titles = self.titles().enumerate();
        titles.filter_map(|(index, title)| Some((index, title.strip_prefix(Self::FIELD_PREFIX)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_once_in_any_spelling_and_fields_keep_their_names() {
        let lists = ["Symbol, COMM,,sym".into(), "FIELD:prev_pid,field:ret container-id".into()];
        let keys = SortKeys::parse(&lists).unwrap();
        let titles = ["sym", "comm", "field:prev_pid", "field:ret", "container_id"];
        assert!(keys.titles().eq(titles), "{keys:?}");
        assert!(keys.fields().eq([(2, "prev_pid"), (3, "ret")]));
        assert!(SortKeys::parse(&["field".into()]).is_err());
    }
}
