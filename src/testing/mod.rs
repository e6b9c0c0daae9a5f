//! Test rigs for this crate's own tests, benchmarks and fuzz targets.
//!
//! They are compiled only with the feature `testing`, are no part of the API, and change without
//! notice. Times are plain nanoseconds here, as they are in the kernel's records.
//!
//! - [`synthetic`] builds the records that the kernel would write.
//! - [`stages`] runs one stage of the recorder at a time, without threads.
//! - [`harness`] runs the recorder's real threads on rings in memory.
//! - [`busy_host`] writes days of a large host to a store.
//! - [`fuzz`] has the bodies of the fuzz targets.

#![allow(missing_docs)]

pub mod busy_host;
#[cfg(test)]
pub(crate) mod elf;
pub mod fuzz;
pub mod harness;
pub mod stages;
pub mod synthetic;

/// Returns a proptest configuration that tries the same `cases` inputs on every run.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1402),
        failure_persistence: None,
        ..Default::default()
    }
}
