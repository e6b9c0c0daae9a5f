//! Assertions about function names.
//!
//! They rely on one convention: a process whose comm is `X` burns CPU in a function `own_X`. Any
//! other name that starts with `own_` was therefore taken from the wrong binary.

use super::share;
use crate::common::{Counts, TestDir};

/// Asserts that `comm` has samples and none has another's name. Returns its rows by function.
#[track_caller]
pub fn assert_no_wrong_name(dir: &TestDir, comm: &str, args: &str) -> Counts {
    let rows = dir.rows("sym", &format!("--comm {comm} {args}"));
    let right_name = format!("own_{comm}");
    assert!(!rows.is_empty(), "{comm} has no samples");
    assert!(
        rows.keys().all(|sym| !sym.starts_with("own_") || *sym == right_name),
        "{comm}: {rows:?}"
    );
    rows
}

/// Asserts that at least `min_share` of each comm's samples have the right name, and none a wrong
/// one.
#[track_caller]
pub fn assert_named(dir: &TestDir, comms: &[&str], min_share: f64) {
    assert!(min_share > 0.0, "a share of zero would pass without any name");
    for comm in comms {
        let rows = assert_no_wrong_name(dir, comm, "");
        let named = share(&rows, |sym| *sym == format!("own_{comm}"));
        assert!(named >= min_share, "{comm}: {rows:?}");
    }
}

/// Asserts that the code in which each comm burns CPU was sampled, and has no name.
#[track_caller]
pub fn assert_unnamed(dir: &TestDir, comms: &[&str]) {
    for comm in comms {
        let rows = dir.rows("sym", &format!("--comm {comm}"));
        assert!(share(&rows, |sym| sym == "-") > 0.8, "{comm}: {rows:?}");
        assert!(!rows.keys().any(|sym| sym.starts_with("own_")), "{comm}: {rows:?}");
    }
}
