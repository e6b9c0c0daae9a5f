//! Tests of the pipeline with made-up time and fake services. None needs root, a thread or a sleep.

mod attribution;
mod fake;
mod output;
mod workers;
