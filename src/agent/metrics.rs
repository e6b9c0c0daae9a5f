//! `--metrics-file`: the recorder's counts in a file, for node_exporter's textfile collector.

use super::{RecorderStats, SharedStats};
use crate::error::{Error, Result, ResultExt};
use crate::model::{Cause, WallOffset};
use crate::sys::{self, clock};
use crate::util::{self, Dropped, units};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

const WRITE_INTERVAL: Duration = Duration::from_secs(5);
const LOSS_CAUSES: [Cause; 6] =
    [Cause::RING, Cause::QUEUE, Cause::DISK, Cause::HARDWARE, Cause::SHORT_TASKS, Cause::KERNEL];
const GAP_CAUSES: [Cause; 7] = [
    Cause::RING,
    Cause::DISK,
    Cause::METADATA,
    Cause::THROTTLED,
    Cause::OFFLINE,
    Cause::DETACHED,
    Cause::MULTIPLEXED,
];

/// A metric with one label. Its name and values are fixed words, and never names from the host.
type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

fn lost_count(stats: &RecorderStats, cause: Cause) -> u64 {
    stats.pipeline.missing.lost.get(&cause).copied().unwrap_or(0)
}

fn register_labelled(registry: &mut Registry, stats: &RecorderStats) {
    let lost = Labelled::<Counter>::default();
    for cause in LOSS_CAUSES {
        lost.get_or_create(&[("cause", cause.label())]).inc_by(lost_count(stats, cause));
    }
    registry.register("lost_samples", "Samples that were taken and not written", lost);

    let gaps = Labelled::<Counter<f64, AtomicU64>>::default();
    for cause in GAP_CAUSES {
        let duration = stats.pipeline.missing.gaps.get(&cause).copied().unwrap_or_default();
        gaps.get_or_create(&[("cause", cause.label())]).inc_by(units::seconds(duration));
    }
    registry.register(
        "gap_seconds",
        "Time in which an unknown amount is missing, summed over CPUs",
        gaps,
    );

    let dropped = Labelled::<Counter>::default();
    for kind in Dropped::ALL {
        dropped.get_or_create(&[("kind", kind.label())]).inc_by(kind.total());
    }
    registry.register("dropped", "What was dropped for lack of room, other than records", dropped);

    let queues = Labelled::<Gauge>::default();
    queues.get_or_create(&[("queue", "writer")]).set(stats.queues.writer as i64);
    queues.get_or_create(&[("queue", "disk")]).set(stats.queues.output as i64);
    registry.register("queue_bytes", "What waits for the writer or the disk", queues);
}

fn register_counters(registry: &mut Registry, stats: &RecorderStats) {
    let mut counter = |name: &str, help: &str, value: u64| {
        registry.register(name, help, ConstCounter::new(value))
    };
    let symbols = stats.pipeline.symbols;
    counter("samples", "Samples that were written", stats.output.samples);
    counter("written_bytes", "Bytes that were written", stats.output.bytes);
    counter("failed_syncs", "Files that may not have reached the disk", stats.output.failed_syncs);
    counter(
        "lost_task_records",
        "Records of tasks and cgroups that were lost",
        lost_count(stats, Cause::METADATA),
    );
    counter(
        "unwind_fallbacks",
        "Samples that kept the kernel's stack because the unwinder was behind",
        lost_count(stats, Cause::UNWINDING),
    );
    counter("addresses", "Places in code that were looked up", symbols.offsets);
    counter(
        "resolved_addresses",
        "Places in code that got a function's name",
        symbols.named_offsets,
    );
}

fn register_gauges(registry: &mut Registry, stats: &RecorderStats, wall_offset: WallOffset) {
    let mut gauge =
        |name: &str, help: &str, value: f64| registry.register(name, help, ConstGauge::new(value));
    let symbols = stats.pipeline.symbols;
    let named_share = match symbols.offsets {
        0 => 1.0,
        offsets => symbols.named_offsets as f64 / offsets as f64,
    };
    let processed_until = stats.pipeline.processed_until.to_unix(wall_offset);
    gauge(
        "symbols_resolved_ratio",
        "The share of the places in code that got a function's name",
        named_share,
    );
    gauge("store_bytes", "What the store takes of its disk", stats.output.usage.bytes as f64);
    gauge("store_files", "Files in the store", stats.output.usage.files as f64);
    gauge("write_failing", "1 if the last write failed", stats.output.is_failing.into());
    gauge(
        "progress_timestamp_seconds",
        "The Unix time up to which all records are dealt with",
        processed_until.0 as f64 / 1e9,
    );
}

/// Returns `stats` in Prometheus's text format.
fn render(stats: &RecorderStats, wall_offset: WallOffset) -> String {
    let mut registry = Registry::with_prefix("nsrecord");
    register_labelled(&mut registry, stats);
    register_counters(&mut registry, stats);
    register_gauges(&mut registry, stats, wall_offset);
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("writing to a String cannot fail");
    text
}

/// Replaces the file at `path` with the current counts, by a rename.
///
/// The collector must never see half a file. It reads only names that end in `.prom`.
fn write_metrics(path: &Path, stats: &SharedStats) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let contents = render(&stats.snapshot(), clock::wall_offset());
    let temp_path = path.with_added_extension("nsrecord-draft");
    // There is one only if a recorder was killed while it wrote.
    let _ = fs::remove_file(&temp_path);
    let mut file = sys::create_private(&temp_path)?;
    let replaced = file
        .write_all(contents.as_bytes())
        .and_then(|()| file.set_permissions(fs::Permissions::from_mode(0o644)))
        .and_then(|()| fs::rename(&temp_path, path));
    if replaced.is_err() {
        fs::remove_file(&temp_path).ok_or_debug("cannot remove a temporary file of metrics");
    }
    replaced
}

fn describe_error(path: &Path, error: io::Error) -> Error {
    Error::new(format!("cannot write metrics to {}: {error}", path.display()))
        .with_remedy(
            "Give --metrics-file a path in a folder that can be written. Under systemd, add it to \
             ReadWritePaths=.",
        )
        .with_source(error)
}

/// Writes the file every five seconds, and a last time when `stop` gets a message.
fn run(path: &Path, stats: &SharedStats, stop: &Receiver<()>) {
    let mut was_failing = false;
    loop {
        let is_last = stop.recv_timeout(WRITE_INTERVAL) != Err(RecvTimeoutError::Timeout);
        let result = write_metrics(path, stats);
        let is_failing = result.is_err();
        if let Err(error) = result
            && !was_failing
        {
            log::warn!("{}", describe_error(path, error));
        }
        if is_last {
            return;
        }
        was_failing = is_failing;
    }
}

/// The handle of the thread that keeps the metrics file current. Dropping it writes the file a last
/// time. It has a thread of its own because that file's disk may block.
pub struct MetricsFile {
    stop: Sender<()>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl MetricsFile {
    /// Writes the file and starts the thread. It fails for a path that can never work, and not for
    /// a full disk.
    pub fn start(path: PathBuf, stats: Arc<SharedStats>) -> Result<Self> {
        if let Err(error) = write_metrics(&path, &stats)
            && error.kind() != io::ErrorKind::StorageFull
        {
            return Err(describe_error(&path, error));
        }
        let (stop, stop_receiver) = bounded(1);
        let (alive, ended) = bounded::<()>(0);
        util::spawn("nsr-metrics", move || {
            let _alive = alive;
            run(&path, &stats, &stop_receiver);
        })?;
        Ok(Self { stop, ended })
    }
}

impl Drop for MetricsFile {
    fn drop(&mut self) {
        if self.stop.send(()).is_ok()
            && self.ended.recv_timeout(WRITE_INTERVAL) == Err(RecvTimeoutError::Timeout)
        {
            log::debug!("the last write of the metrics file is blocked");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Gap, MonotonicNs};

    #[test]
    fn every_cause_has_a_series_and_only_lost_samples_count_as_such() {
        let mut stats = RecorderStats::default();
        stats.pipeline.missing.add_lost(Cause::QUEUE, 7);
        stats.pipeline.missing.add_lost(Cause::METADATA, 3);
        stats.pipeline.missing.add_gap(&Gap::on_all_cpus(
            Cause::DISK,
            MonotonicNs(0),
            MonotonicNs(1_500_000_000),
        ));
        stats.output.failed_syncs = 2;
        stats.pipeline.processed_until = MonotonicNs(2_000_000_000);
        let text = render(&stats, WallOffset(40_000_000_000));
        for line in [
            r#"nsrecord_lost_samples_total{cause="queue"} 7"#,
            r#"nsrecord_lost_samples_total{cause="ring"} 0"#,
            r#"nsrecord_gap_seconds_total{cause="disk"} 1.5"#,
            "nsrecord_lost_task_records_total 3",
            "nsrecord_failed_syncs_total 2",
            "nsrecord_symbols_resolved_ratio 1.0",
            "nsrecord_progress_timestamp_seconds 42.0",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
        assert!(!text.contains(r#"lost_samples_total{cause="metadata"}"#));
    }
}
