#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| nsrecord::testing::fuzz::symbol_lists(data));
