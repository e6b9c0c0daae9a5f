//! Burns CPU for MILLISECONDS in the generics of the standard library: lines MILLISECONDS.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

fn main() {
    let milliseconds: u128 = std::env::args().nth(1).unwrap().parse().unwrap();
    let began = Instant::now();
    let mut state = 1_u64;
    while began.elapsed().as_millis() < milliseconds {
        let mut numbers: Vec<u64> = std::iter::repeat_with(|| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            state >> 40
        })
        .take(2000)
        .collect();
        let mut by_text = BTreeMap::new();
        let mut by_number = HashMap::new();
        for number in &numbers {
            *by_text.entry(format!("{}", number % 500)).or_insert(0) += 1;
            *by_number.entry(number % 700).or_insert(0) += 1;
        }
        numbers.sort();
        std::hint::black_box((numbers, by_text, by_number));
    }
}
