//! Reads a million distinct stacks of 120 frames with each command that keeps stacks.
//!
//! `cargo bench --bench stacks`. It fails if a command needs more than 256 MiB.

#[path = "../tests/support/common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod common;
#[path = "../tests/support/fixtures/deep_stacks.rs"]
mod deep_stacks;
#[path = "versus/measure.rs"]
#[allow(dead_code, reason = "the other benchmark uses the rest")]
mod measure;

use common::TestDir;
use deep_stacks::Shape;
use std::fs::File;

const STACKS: u64 = 1_000_000;
const MAX_PEAK_MIB: f64 = 256.0;
const COMMANDS: [&str; 5] = [
    "report -g",
    "report --children",
    "export --format folded -o -",
    "export --format flamegraph -o -",
    "export --format pprof -o -",
];

fn main() {
    let dir = TestDir::new();
    let shapes = [Shape::BinaryTree, Shape::Random];
    for shape in shapes {
        let mut file = File::create(dir.path(&format!("{shape:?}.bin"))).unwrap();
        deep_stacks::write(&mut file, shape, STACKS);
    }
    println!("| Command | Tree: s | Tree: peak MiB | Random: s | Random: peak MiB |");
    println!("|---|---|---|---|---|");
    let mut highest_peak_mib: f64 = 0.0;
    for command in COMMANDS {
        print!("| `{command}` |");
        for shape in shapes {
            let cost = measure::cost_of(&dir, &format!("nsrecord {command} -i {shape:?}.bin"));
            print!(" {:.1} | {:.0} |", cost.cpu_ms / 1e3, cost.peak_mib);
            highest_peak_mib = highest_peak_mib.max(cost.peak_mib);
        }
        println!();
    }
    assert!(highest_peak_mib <= MAX_PEAK_MIB, "a command needed {highest_peak_mib:.0} MiB");
}
