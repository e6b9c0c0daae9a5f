//! The import of a perf.data from start to end: both passes, and the header of the result.

use super::binaries::ImportedBinaries;
use super::constants::MAGIC;
use super::first_pass::FirstPass;
use super::header::PerfHeader;
use super::local_files::{LocalFiles, Recorded};
use super::replay::{Replay, ReplayConfig};
use super::sort::{UnsortedFile, replay_sorted};
use super::stream::{RecordStream, read_section};
use crate::error::{Error, ErrorKind, Result};
use crate::format::records::SegmentHeader;
use crate::format::{self, RunId, SegmentId};
use crate::pipeline::{AttributorConfig, Stages};
use crate::records::SampleFields;
use crate::sink::{Boundary, RunHeader};
use crate::unwind::Unwinder;
use crate::util::ReadAt;
use std::fs::Metadata;
use std::io::Write;
use std::sync::Arc;

/// Writes the recording that a perf.data stands for, and returns false if it is no perf.data.
///
/// `parts` are the file, followed by those that `perf record --threads` wrote beside it. `name` is
/// for messages. `metadata` is that of the file, if it is on a disk.
pub fn import(
    name: &str,
    parts: &[&dyn ReadAt],
    metadata: Option<&Metadata>,
    output: &mut dyn Write,
) -> Result<bool> {
    if !has_perf_magic(name, parts[0])? {
        return Ok(false);
    }
    let mut header = PerfHeader::default();
    let data_range = header.read(parts[0])?;
    let mut first_pass = FirstPass::default();
    let mut files = Vec::new();
    for (index, &part) in parts.iter().enumerate() {
        let range = if index == 0 { data_range.clone() } else { 0..part.size() };
        let watermarks =
            first_pass.read_file(RecordStream::new(part, range.clone()), &mut header)?;
        files.push(UnsortedFile::new(RecordStream::new(part, range), watermarks));
    }
    if header.events.all().is_empty() {
        let cause = format!(
            "cannot read {name}: this perf.data is cut or damaged before its list of events"
        );
        return Err(Error::of_kind(ErrorKind::InvalidData, cause)
            .with_remedy("Copy it again, or record again."));
    }
    header.events.make_names_unique();

    let span = first_pass.span.unwrap_or_default();
    let is_local = nix::sys::utsname::uname().is_ok_and(|names| *names.nodename() == *header.host);
    let recorded = Recorded::find(&header, span, metadata).filter(|_| is_local);
    let local_files = recorded.map(|recorded| find_local_files(&header, &first_pass, recorded));
    let local_files = local_files.unwrap_or_default();
    let attribution = AttributorConfig { is_pid_zero_idle: true, ..AttributorConfig::default() };
    let stages = Stages::new(
        run_header(&header, &first_pass, &local_files),
        attribution,
        Unwinder::new(Arc::default(), None),
    );
    let binaries =
        ImportedBinaries::new(header.build_ids, first_pass.mapped_files, is_local, local_files);
    let config = ReplayConfig {
        start: span.from,
        has_loss_totals: first_pass.has_loss_totals,
        perf_mount_namespace: first_pass.perf_mount_namespace,
    };
    let mut replay = Replay::new(config, stages, binaries, first_pass.deferred_callchains, output);
    replay_sorted(files, &header.events, |time, record| match header.events.event_of(record) {
        Some(event) => replay.add(time, record, event),
        None => Ok(()),
    })?;

    // An unfinished or damaged file becomes an unfinished or cut recording, of which readers warn.
    let is_complete = !header.is_unfinished && !first_pass.is_damaged;
    replay.seal(span.to, if is_complete { Boundary::Segment } else { Boundary::Chunk })?;
    if first_pass.is_damaged {
        output.write_all(&format::MAGIC[..1])?;
    }
    Ok(true)
}

/// Returns whether `file` starts as a perf.data does. It fails for a kind that cannot be read.
fn has_perf_magic(name: &str, file: &dyn ReadAt) -> Result<bool> {
    let problem = match &read_section(file, 0, MAGIC.len() as u64)?[..] {
        b"2ELIFREP" => "it is a perf.data of a big-endian host",
        b"PERFFILE" | b"ELIFFREP" => "it has version 1 of the perf.data format",
        magic => return Ok(magic == MAGIC),
    };
    let cause = format!("cannot read {name}: {problem}, which nsrecord does not support");
    Err(Error::of_kind(ErrorKind::InvalidData, cause).with_remedy("Read it with perf."))
}

/// Returns the files on this host that the perf.data has no build ids of, but proves to be its own.
fn find_local_files(header: &PerfHeader, first_pass: &FirstPass, recorded: Recorded) -> LocalFiles {
    let mut local_files = LocalFiles::default();
    for (path, file) in first_pass.mapped_files.unambiguous() {
        if header.build_ids.get(path).is_none_or(Vec::is_empty) {
            local_files.add_binary(path, file, recorded, header.build_ids.is_empty());
        }
    }
    local_files.add_perf_maps(&first_pass.jit_processes, recorded);
    local_files
}

fn run_header(header: &PerfHeader, first_pass: &FirstPass, local_files: &LocalFiles) -> RunHeader {
    // One file always gets the same ids, so that a second export to Parquet adds nothing.
    let checksum = u64::from(first_pass.checksum.clone().finalize());
    let run = RunId(checksum << 32 ^ first_pass.span.unwrap_or_default().from.0);
    let notices = first_pass
        .notices
        .iter()
        .copied()
        .chain(header_notices(header, local_files))
        .chain(local_files.notices());
    let segment_header = SegmentHeader {
        run,
        boot_id: String::new(),
        host: header.host.clone(),
        kernel: header.kernel.clone(),
        machine: header.machine.clone(),
        writer: header
            .perf_version
            .as_ref()
            .map_or("perf".into(), |version| format!("perf {version}")),
        target: "what perf sampled".into(),
        cpus: header.cpus.clone(),
        host_namespaces: first_pass.host_namespaces.clone(),
        has_wall_clock: header.wall_offset.is_some(),
        notices: notices.map(String::from).collect(),
    };
    RunHeader {
        store_limits: None,
        observing: Default::default(),
        segment_header,
        events: header.events.sampling().map(|event| event.info.clone()).collect(),
        first_segment: SegmentId(run.0.wrapping_add(1)),
        wall_offset: header.wall_offset.unwrap_or_default(),
    }
}

/// Returns what the file lacks, and what the import leaves out of it, in words.
fn header_notices(header: &PerfHeader, local_files: &LocalFiles) -> Vec<&'static str> {
    let events = header.events.all();
    let is_sampled =
        |field: SampleFields| header.events.sampling().any(|event| event.format.has_any(field));
    let mut notices = Vec::new();
    if header.is_unfinished {
        notices.push(
            "perf did not finish this file, so it has no build ids and no names of tracepoints",
        );
        notices.push(
            "the unfinished file has no wall clock, so its times count from 1970 at the boot",
        );
    } else if header.build_ids.is_empty()
        && !local_files.has_binaries()
        && !events.iter().any(|event| event.has_mmap_build_ids)
    {
        notices.push(
            "this perf.data has no build ids, so functions stay unknown; with -z or a pipe, add \
             --buildid-mmap",
        );
    }
    if !is_sampled(SampleFields::CGROUP) {
        notices.push("this perf.data has no cgroups; record with --all-cgroups --namespaces");
    }
    if !is_sampled(SampleFields::TIME) {
        notices.push("its samples have no times, so some may have the wrong command");
    }
    if events.iter().any(|event| event.overwrites) {
        notices.push("perf ran with --overwrite, so an unknown number of samples are missing");
    }
    if !header.is_unfinished && header.wall_offset.is_none() {
        notices.push(
            "this perf.data has no wall clock, so its times count from 1970 at the boot; `perf \
             record -k mono` stores one",
        );
    }
    if is_sampled(SampleFields::STACK_USER) {
        notices.push(
            "the stack copies of perf's --call-graph dwarf are not unwound; nsrecord's own option \
             does that while it records",
        );
    }
    if header.machine == "aarch64" && is_sampled(SampleFields::CALLCHAIN) {
        notices.push(
            "on arm64 a stack from frame pointers lacks the caller of a leaf function; nsrecord \
             adds it only to its own recordings",
        );
    }
    if is_sampled(SampleFields::BRANCH_STACK) {
        notices.push("branch stacks (-b, --call-graph lbr) are left out");
    }
    if is_sampled(SampleFields::READ) {
        notices.push(
            "the counts that samples carry for other members of their group (:S) are left out",
        );
    }
    notices
}
