//! For this crate's own program, benchmarks and fuzz targets. It is no part of the API, and changes without notice.

#![allow(missing_docs)]

pub mod fuzz;
pub mod rig;
pub mod stages;
pub mod synthetic;

pub use crate::cli::main;
