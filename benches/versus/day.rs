//! A day's store of a busy host with 64 CPUs. Five minutes are encoded, and then repeated with later times.

use crate::common::Scene;
use nsrecord::testing::stages::{Decoded, Encoding};
use nsrecord::testing::synthetic::{Rng, SyntheticHost};

const SECOND: u64 = 1_000_000_000;
const FILE_SECONDS: u64 = 300;
const HERTZ: u64 = 49;
/// 2026-12-25, in UTC.
const MIDNIGHT: i64 = 1_798_156_800 * SECOND as i64;

fn five_minutes() -> Vec<u8> {
    let (shape, mut rng) =
        (SyntheticHost { processes: 1000, cgroups: 200, stacks: 20_000 }, Rng(1));
    let (mut encoding, mut decoded, mut bytes) =
        (Encoding::new("big", MIDNIGHT), Decoded::default(), Vec::new());
    encoding.apply(&shape.setup(0));
    for second in 0..FILE_SECONDS {
        for cpu in 0..64 {
            let sample = |tick: u64| {
                shape.sample(second * SECOND + tick * SECOND / HERTZ + rng.below(4000), &mut rng)
            };
            decoded.decode(&(0..HERTZ).map(sample).collect::<Vec<_>>());
            encoding.add(cpu, &decoded);
        }
        bytes.extend(encoding.seal((second + 1) * SECOND));
    }
    [bytes, encoding.close(FILE_SECONDS * SECOND)].concat()
}

/// Moves a file later in Unix time, by the layout in `docs/format.md`.
fn delay(mut bytes: &mut [u8], nanos: u64) {
    let add = |field: &mut [u8]| {
        field.copy_from_slice(
            &(u64::from_le_bytes((*field).try_into().unwrap()) + nanos).to_le_bytes(),
        )
    };
    while let Some((header, rest)) = bytes.split_first_chunk_mut::<68>() {
        let (payload, rest) =
            rest.split_at_mut(u32::from_le_bytes(header[28..32].try_into().unwrap()) as usize);
        if header[11] == 6 {
            payload[8..].chunks_mut(8).for_each(add);
            header[36..40].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        }
        add(&mut header[56..64]);
        let checksum = crc32fast::hash(&header[..64]);
        header[64..].copy_from_slice(&checksum.to_le_bytes());
        bytes = rest;
    }
}

pub fn write_store(scene: &Scene) {
    let mut bytes = five_minutes();
    for file in 0..86_400 / FILE_SECONDS {
        scene.write(&format!("day/{file:03}.bin"), &bytes);
        delay(&mut bytes, FILE_SECONDS * SECOND);
    }
}
