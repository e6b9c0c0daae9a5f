//! Records the whole host for three seconds. Run it as root: `record [FILE]`.

use nsrecord::{Error, RecordOptions};
use std::time::Duration;

fn main() -> Result<(), Error> {
    let path = std::env::args().nth(1).unwrap_or_else(|| "out.bin".into());
    let recorder = RecordOptions::new().frequency(499).start(&path)?;
    std::thread::sleep(Duration::from_secs(3));
    let summary = recorder.stop()?;
    println!(
        "{path}: {} samples in {} bytes, {} lost",
        summary.samples, summary.bytes, summary.lost
    );
    Ok(())
}
