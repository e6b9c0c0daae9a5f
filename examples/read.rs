//! Counts a recording's samples by cgroup and command: `read [FILE]`.

use nsrecord::{Error, Key, Recording};
use std::collections::BTreeMap;

fn main() -> Result<(), Error> {
    let path = std::env::args().nth(1).unwrap_or_else(|| "out.bin".into());
    let mut counts: BTreeMap<[String; 2], u64> = BTreeMap::new();
    let missing = Recording::open(path)?.for_each_sample(|sample| {
        let cgroup = sample.get(Key::Cgroup).unwrap_or_else(|| "-".into());
        let comm = sample.get(Key::Comm).unwrap_or_else(|| "-".into());
        *counts.entry([cgroup, comm]).or_default() += 1;
    })?;
    for ([cgroup, comm], count) in counts {
        // Names come from the recorded host, and may hold anything.
        println!("{count:>8}  {}  {}", cgroup.escape_debug(), comm.escape_debug());
    }
    println!("{:>8}  lost", missing.lost_samples);
    Ok(())
}
