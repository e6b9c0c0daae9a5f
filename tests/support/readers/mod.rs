//! Readers of the formats that nsrecord exports. They share no code with the library.

pub mod flame_graph;
pub mod parquet;
pub mod perf_data;
pub mod pprof;
