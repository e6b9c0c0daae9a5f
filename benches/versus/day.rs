//! Writes a day's store of a busy host with 64 CPUs.
//!
//! Five minutes are encoded once, and then repeated with later times.

use crate::common::{TestDir, chunks};
use nsrecord::testing::stages::{Decoded, Encoding};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};

pub const CPUS: u32 = 64;
pub const HERTZ: u64 = 49;
const SECOND: u64 = 1_000_000_000;
const SECONDS_PER_FILE: u64 = 300;
/// 2026-12-25 00:00:00 UTC, in nanoseconds of Unix time.
const MIDNIGHT: i64 = 1_798_156_800 * SECOND as i64;

fn first_file() -> Vec<u8> {
    let host = SyntheticHost { processes: 1000, cgroups: 200, stacks: 20_000 };
    let mut rng = Rng(1);
    let mut encoding = Encoding::new("big", MIDNIGHT);
    let mut decoded = Decoded::default();
    let mut file = Vec::new();
    encoding.apply(&host.setup(0));
    for second in 0..SECONDS_PER_FILE {
        for cpu in 0..CPUS {
            let mut records = Vec::new();
            for tick in 0..HERTZ {
                let time = second * SECOND + tick * SECOND / HERTZ + rng.below(4000);
                records.push(host.sample(time, &mut rng));
            }
            decoded.decode(&records);
            encoding.add(cpu, &decoded);
        }
        file.extend(encoding.seal((second + 1) * SECOND));
    }
    file.extend(encoding.close(SECONDS_PER_FILE * SECOND));
    file
}

/// Adds `nanos` to a little-endian field of eight bytes.
fn add_to_field(field: &mut [u8], nanos: u64) {
    let sum = u64::from_le_bytes((*field).try_into().unwrap()) + nanos;
    field.copy_from_slice(&sum.to_le_bytes());
}

/// Moves a recording `nanos` later in Unix time, by the layout in `docs/format.md`.
fn delay(file: &mut [u8], nanos: u64) {
    const END: u8 = 6;
    for chunk in chunks::split(file) {
        let (header, payload) = file[chunk.range].split_at_mut(chunks::HEADER_BYTES);
        if chunk.kind == END {
            // The segment's earliest and latest Unix time, and the payload's checksum.
            add_to_field(&mut payload[8..16], nanos);
            add_to_field(&mut payload[16..24], nanos);
            header[36..40].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        }
        // The wall offset, and the header's checksum.
        add_to_field(&mut header[56..64], nanos);
        let checksum = crc32fast::hash(&header[..64]);
        header[64..].copy_from_slice(&checksum.to_le_bytes());
    }
}

/// Writes the store `day` in `dir`.
pub fn write_store(dir: &TestDir) {
    let mut file = first_file();
    for index in 0..86_400 / SECONDS_PER_FILE {
        dir.write(&format!("day/{index:03}.bin"), &file);
        delay(&mut file, SECONDS_PER_FILE * SECOND);
    }
}
