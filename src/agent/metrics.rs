//! `--metrics-file`, for node_exporter's textfile collector.

use crate::clock;
use crate::error::{Error, Result};
use crate::format::entries::Cause;
use crate::sink::{Health, Totals, create_private};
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

const INTERVAL: Duration = Duration::from_secs(5);

/// Labels are fixed words. No name from the host is ever one.
type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

fn render(totals: &Totals) -> String {
    let (lost, gaps, queues) = (
        Labelled::<Counter>::default(),
        Labelled::<Counter<f64, AtomicU64>>::default(),
        Labelled::<Gauge>::default(),
    );
    let count = |cause: Cause| totals.lost.get(&cause).copied().unwrap_or(0);
    for cause in [Cause::RING, Cause::QUEUE, Cause::DISK, Cause::HARDWARE] {
        lost.get_or_create(&[("cause", cause.label())]).inc_by(count(cause));
    }
    for cause in [
        Cause::RING,
        Cause::DISK,
        Cause::METADATA,
        Cause::THROTTLED,
        Cause::OFFLINE,
        Cause::DETACHED,
    ] {
        gaps.get_or_create(&[("cause", cause.label())])
            .inc_by(totals.gaps.get(&cause).map_or(0.0, |&nanos| nanos as f64 / 1e9));
    }
    for (queue, bytes) in [("writer", totals.reader_queue_bytes), ("disk", totals.disk_queue_bytes)]
    {
        queues.get_or_create(&[("queue", queue)]).set(bytes as i64);
    }
    let mut registry = Registry::with_prefix("nsrecord");
    registry.register("lost_samples", "Samples that were taken and not written", lost);
    registry.register(
        "gap_seconds",
        "Time in which an unknown amount is missing, summed over CPUs",
        gaps,
    );
    registry.register("queue_bytes", "What waits for the writer or the disk", queues);
    for (name, help, value) in [
        ("samples", "Samples that were written", totals.samples),
        ("written_bytes", "Bytes that were written", totals.bytes),
        (
            "lost_task_records",
            "Records of tasks and cgroups that were lost",
            count(Cause::METADATA),
        ),
        (
            "unwind_fallbacks",
            "Samples that kept the kernel's stack because the unwinder was behind",
            count(Cause::UNWINDING),
        ),
        ("addresses", "Places in code that were looked up", totals.addresses),
        ("resolved_addresses", "Places in code that got a function's name", totals.named_addresses),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    let resolved = if totals.addresses == 0 {
        1.0
    } else {
        totals.named_addresses as f64 / totals.addresses as f64
    };
    for (name, help, value) in [
        (
            "symbols_resolved_ratio",
            "The share of the places in code that got a function's name",
            resolved,
        ),
        ("store_bytes", "What the store takes of its disk", totals.store_bytes as f64),
        ("store_files", "Files in the store", totals.store_files as f64),
        ("write_failing", "1 if the last write failed", f64::from(u8::from(totals.is_failing))),
        (
            "progress_timestamp_seconds",
            "The Unix time up to which all records are dealt with",
            (totals.progress as i64 + clock::wall_offset()) as f64 / 1e9,
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a String takes any write");
    text
}

/// The collector must never see half a file, and reads only names that end in `.prom`.
fn replace(path: &Path, contents: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|status| !status.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let draft = path.with_added_extension("nsrecord-draft");
    let _ = fs::remove_file(&draft);
    let write = || {
        let mut file = create_private(&draft)?;
        file.write_all(contents.as_bytes())?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        fs::rename(&draft, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::new(format!("cannot write metrics to {}: {error}", path.display()))
        .remedy("Give --metrics-file a path in a folder that can be written. Under systemd, add it to ReadWritePaths=.")
}

/// A thread of its own, since its disk may block. Dropping this writes the file a last time.
pub struct MetricsFile {
    stop: Sender<()>,
    ended: Receiver<()>,
}

impl MetricsFile {
    /// Fails only for a path that can never work. A full disk may pass.
    pub fn start(path: PathBuf, health: Arc<Health>) -> Result<Self> {
        match replace(&path, &render(&Totals { progress: clock::now(), ..Totals::default() })) {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => {
                return Err(unwritable(&path, &error));
            }
            _ => {}
        }
        let ((stop, stopped), (alive, ended)) = (bounded(1), bounded(0));
        let work = move || {
            let (_alive, mut is_failing, mut is_last): (Sender<()>, _, _) = (alive, false, false);
            while !is_last {
                is_last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                let totals = health.totals().clone();
                let failure = replace(&path, &render(&totals)).err();
                if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
                    log::warn!("{}", unwritable(&path, error));
                }
                is_failing = failure.is_some();
            }
        };
        std::thread::Builder::new().name("nsr-metrics".into()).spawn(work)?;
        Ok(Self { stop, ended })
    }
}

impl Drop for MetricsFile {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.ended.recv_timeout(INTERVAL);
    }
}
