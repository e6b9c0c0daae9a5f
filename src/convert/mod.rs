//! Other tools' formats: perf.data in, and exports.

#[cfg(feature = "export")]
pub mod export;
pub mod import;
mod perf_data;
