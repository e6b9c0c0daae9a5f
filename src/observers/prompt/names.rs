//! The names of the threads that are read, as the filter of a tracepoint: [`ThreadNames`].
//!
//! A name is inherited by new threads and forked workers, so the filter seldom changes. One by
//! thread ids would have to for each of those.

use std::collections::VecDeque;

/// The kernel tests each name whenever a sample is taken.
const MAX_NAMES: usize = 64;
/// The kernel takes a filter of up to a page.
const MAX_FILTER_BYTES: usize = 3900;

/// Patterns of names, the oldest first.
#[derive(Default)]
pub struct ThreadNames(VecDeque<String>);

/// Returns a pattern that matches a name with any other numbers in it, as a pool's threads have.
fn pattern_of(name: &[u8]) -> String {
    let mut pattern = String::new();
    for run in name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()) {
        match run[0] {
            byte if byte.is_ascii_digit() => pattern += "[0-9]*",
            byte if byte.is_ascii_alphabetic() || b" _.:-/".contains(&byte) => {
                pattern.push(byte.into());
            }
            _ => pattern.push('?'),
        }
    }
    pattern
}

impl ThreadNames {
    /// Returns whether a name, or one that differs only in its numbers, has been added.
    pub fn contains(&self, name: &[u8]) -> bool {
        self.0.contains(&pattern_of(name))
    }

    /// Adds a name, and removes the oldest ones that leave no room for it.
    pub fn add(&mut self, name: &[u8]) {
        self.0.push_back(pattern_of(name));
        while self.0.len() > MAX_NAMES || self.filter().len() > MAX_FILTER_BYTES {
            self.0.pop_front();
        }
    }

    /// Returns the condition that a thread has one of the names.
    pub fn filter(&self) -> String {
        let tests: Vec<String> = self.0.iter().map(|it| format!("comm ~ \"{it}\"")).collect();
        tests.join(" || ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_change_the_meaning_of_the_filter() {
        let mut names = ThreadNames::default();
        names.add(b"worker-12");
        names.add(b"!\" || x*[\\\xff");
        assert!(names.contains(b"worker-7") && !names.contains(b"worker"));
        assert_eq!(names.filter(), r#"comm ~ "worker-[0-9]*" || comm ~ "?? ?? x????""#);
    }

    #[test]
    fn the_oldest_names_make_room() {
        let mut names = ThreadNames::default();
        let name_of = |index: u8| {
            format!(
                "1{}1{}1a1a1a1a1a1",
                ["a", "b", "c"][index as usize % 3],
                (b'a' + index / 3) as char
            )
        };
        for index in 0..78 {
            names.add(name_of(index).as_bytes());
        }
        assert!(names.filter().len() <= MAX_FILTER_BYTES);
        assert!(names.contains(name_of(77).as_bytes()) && !names.contains(name_of(0).as_bytes()));
    }
}
