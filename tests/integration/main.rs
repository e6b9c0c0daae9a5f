//! Tests of the program and the library that need no root, no kernel support and no other tool.
//!
//! Their inputs are the golden files and what [`fixtures`] builds.

#[path = "../support/common/mod.rs"]
mod common;
#[path = "../support/decoder/mod.rs"]
mod decoder;
#[path = "../support/fixtures/mod.rs"]
mod fixtures;
#[path = "../support/readers/mod.rs"]
mod readers;

mod bounds;
mod coverage;
mod cuts;
mod exports;
mod files;
mod format_page;
mod fuzz_seeds;
mod hardware_samples;
mod library;
mod perf_import;
mod queries;
mod several_inputs;
mod thinning;
mod transcripts;
