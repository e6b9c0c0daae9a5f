//! The first of the two readings of a perf.data, which learns what the second must know in advance.

use super::binaries::MappedFiles;
use super::constants::user_record;
use super::deferred::DeferredCallchains;
use super::header::PerfHeader;
use super::local_files::JitProcesses;
use super::sort::{BLOCK_RECORDS, FileWatermarks};
use super::stream::{PerfRecord, RecordStream};
use crate::binaries::is_anonymous_path;
use crate::model::{MonotonicNs, Namespace, NamespaceKind, TimeSpan};
use crate::records::{RecordBody, Sideband, kind, namespace_inodes};
use std::io;

const MAX_NAMESPACE_KINDS: usize = 64;

/// What the records of all files of one perf.data have shown.
#[derive(Default)]
pub struct FirstPass {
    pub mapped_files: MappedFiles,
    pub jit_processes: JitProcesses,
    pub deferred_callchains: DeferredCallchains,
    /// The times of the first and the last record, if any has a time.
    pub span: Option<TimeSpan<MonotonicNs>>,
    /// Whether perf summed each event's losses at the end. Those sums include the LOST records.
    pub has_loss_totals: bool,
    /// The inode of the mount namespace that perf itself was in.
    pub perf_mount_namespace: Option<u64>,
    pub host_namespaces: Vec<Namespace>,
    pub is_damaged: bool,
    /// What the import leaves out, in words, each once.
    pub notices: Vec<&'static str>,
    /// A checksum of some records, which tells this perf.data from others.
    pub checksum: crc32fast::Hasher,
}

impl FirstPass {
    /// Reads one file, and returns its watermarks. perf's own records go to `header`.
    pub fn read_file(
        &mut self,
        mut stream: RecordStream<'_>,
        header: &mut PerfHeader,
    ) -> io::Result<FileWatermarks> {
        let mut earliest_in_block = Vec::new();
        let mut record_count = 0;
        let mut previous_time = MonotonicNs::ZERO;
        while let Some(record) = stream.next()? {
            let block = record_count / BLOCK_RECORDS;
            record_count += 1;
            if block == earliest_in_block.len() {
                earliest_in_block.push(MonotonicNs::MAX);
                self.checksum.update(record.body);
            }
            if record.header.kind >= user_record::ATTR {
                self.read_user_record(record, header);
                continue;
            }
            if record.header.kind == kind::CALLCHAIN_DEFERRED {
                self.read_deferred_callchain(record, header);
                continue;
            }
            let is_sample = record.header.kind == kind::SAMPLE;
            let Some(time) = header.events.time_of(record, previous_time) else {
                if is_sample {
                    self.is_damaged = true;
                    self.add_notice(
                        "some samples are malformed or of no known event, and are left out",
                    );
                }
                continue;
            };
            earliest_in_block[block] = time.min(earliest_in_block[block]);
            if time != MonotonicNs::ZERO {
                previous_time = time;
                let instant = TimeSpan::at(time);
                self.span = Some(self.span.map_or(instant, |span| span.union(instant)));
            }
            if !is_sample
                && let Some(event) = header.events.event_of(record)
                && let Some(sideband) = event.format.decode_sideband(record.header, record.body)
            {
                self.read_sideband(sideband);
            }
        }
        self.is_damaged |= stream.is_damaged();
        Ok(FileWatermarks::from_earliest_times(earliest_in_block))
    }

    fn read_user_record(&mut self, record: PerfRecord<'_>, header: &mut PerfHeader) {
        match record.header.kind {
            user_record::AUXTRACE => self.add_notice(
                "hardware traces (Intel PT, Arm SPE, CoreSight) are not decoded; `perf inject \
                 --itrace` turns them into samples",
            ),
            user_record::STAT => self
                .add_notice("the counts of `perf stat record` are not samples, and are left out"),
            kind => {
                if header.read_user_record(record).is_none() {
                    log::debug!("a record of perf's with the type {kind} is malformed");
                }
            }
        }
    }

    fn read_deferred_callchain(&mut self, record: PerfRecord<'_>, header: &PerfHeader) {
        let event = header.events.event_of(record);
        if event
            .and_then(|event| self.deferred_callchains.add(&event.format, record.body))
            .is_none()
        {
            self.add_notice(
                "some deferred callchains are malformed or too many to keep, so their samples lack \
                 the frames in user code",
            );
        }
    }

    fn read_sideband(&mut self, record: Sideband<'_>) {
        // What perf makes up itself, from /proc at the start or as sums at the end, has no time.
        let is_synthesized = record.time == MonotonicNs::ZERO;
        match record.body {
            RecordBody::Exit { task, .. } if task.is_leader() => {
                self.jit_processes.on_exit(task.pid);
                self.mapped_files.on_exit(task.pid)
            }
            RecordBody::Fork { task, .. } | RecordBody::Comm { task, is_exec: true }
                if task.is_leader() && !is_synthesized =>
            {
                self.jit_processes.on_start(task.pid, record.time)
            }
            RecordBody::Mmap { task, .. } if is_anonymous_path(record.bytes) => {
                self.jit_processes.on_jit_mapping(task.pid, record.time)
            }
            RecordBody::Mmap { file, .. } => self.mapped_files.on_mapping(record.bytes, file),
            RecordBody::LostSamples { .. } => self.has_loss_totals |= is_synthesized,
            RecordBody::Lost { .. } => self.add_notice(
                "perf lost records, which may have been of tasks, so some commands and namespaces \
                 may be out of date",
            ),
            RecordBody::Namespaces { task, .. } if is_synthesized => {
                // The first task that perf lists is pid 1, or else the command that it started.
                if self.perf_mount_namespace.is_none() {
                    let mount = namespace_inodes(record.bytes).nth(NamespaceKind::MOUNT.0 as usize);
                    self.perf_mount_namespace = mount.map(|namespace| namespace.inode);
                }
                let is_init_or_kthreadd = matches!(task.tid.0, 1 | 2);
                if is_init_or_kthreadd && self.host_namespaces.is_empty() {
                    self.host_namespaces = parse_namespaces(record.bytes);
                }
            }
            _ => {}
        }
    }

    fn add_notice(&mut self, notice: &'static str) {
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }
}

/// Returns the namespaces in the bytes of a NAMESPACES record.
fn parse_namespaces(bytes: &[u8]) -> Vec<Namespace> {
    NamespaceKind::in_record_order()
        .zip(namespace_inodes(bytes))
        .take(MAX_NAMESPACE_KINDS)
        .filter(|(_, namespace)| namespace.inode != 0)
        .map(|(kind, namespace)| Namespace {
            kind,
            dev: namespace.dev,
            inode: namespace.inode,
            ..Namespace::default()
        })
        .collect()
}
