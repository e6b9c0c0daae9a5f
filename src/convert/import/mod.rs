//! Turns a perf.data into a recording, which every reading command then takes like any other.
//!
//! It is read twice. perf's records are not in time order, and the first pass learns how far each can be out of it.

mod binaries;
mod events;
mod replay;
mod session;
mod stream;

use super::perf_data::{MAGIC, user_kind};
use crate::error::{Error, Result};
use crate::format::entries::Namespace;
use crate::format::{self, ReadAt};
use crate::query::Backlog;
use crate::records::{Event, Header, field, kind, links};
use crate::sink::Transcriber;
use binaries::Binaries;
use replay::{Replay, State};
use session::Session;
use std::io::Write;
use std::ops::Range;
use stream::Stream;

/// The records of a file are taken this many at a time.
const CHUNK: usize = 4096;
const MOST_PIDS: u32 = 1 << 22;
const LARGEST_BACKLOG: usize = 512 << 20;

/// What the first pass finds, beside the [`Session`].
#[derive(Default)]
struct Survey {
    binaries: Binaries,
    /// For each file, last first: the earliest time in each chunk and those after it.
    horizons: Vec<Vec<u64>>,
    span: Option<(u64, u64)>,
    has_loss_totals: bool,
    own_mounts: Option<u64>,
    is_broken: bool,
    checksum: crc32fast::Hasher,
}

impl Survey {
    fn sideband(&mut self, session: &mut Session, header: Header, body: &[u8]) -> Option<()> {
        let record = session.events.of_record(header, body)?.layout.sideband(header, body)?;
        // The first task that perf lists is pid 1, or else the command that it started.
        if let (Event::Namespaces { .. }, 0, None) = (record.event, record.time, self.own_mounts) {
            self.own_mounts =
                links(record.bytes).nth(Namespace::MOUNT as usize).map(|link| link.inode);
        }
        match record.event {
            Event::Exit { pid, tid, .. } if pid == tid && pid <= MOST_PIDS => _ = self.binaries.exited.insert(pid),
            Event::Map { file, .. } => self.binaries.note(record.bytes, file),
            Event::LostSamples { .. } => self.has_loss_totals |= record.time == 0,
            Event::Lost { .. } => session.notice(
                "perf lost records, which may have been of tasks, so some commands and namespaces may be out of date",
            ),
            Event::Namespaces { tid: 1 | 2, .. } if record.time == 0 && session.origin.host_namespaces.is_empty() => {
                let known = (0..).zip(links(record.bytes)).take(64).filter(|(_, link)| link.inode != 0);
                session.origin.host_namespaces = known
                    .map(|(kind, link)| Namespace { kind, dev: link.dev, inode: link.inode, ..Namespace::default() })
                    .collect();
            }
            _ => {}
        }
        Some(())
    }

    fn file(&mut self, session: &mut Session, mut stream: Stream<'_>) -> Result<()> {
        let (mut earliest, mut count, mut last) = (Vec::new(), 0, 0);
        while let Some((header, body)) = stream.next()? {
            if count % CHUNK == 0 {
                earliest.push(u64::MAX);
                self.checksum.update(body);
            }
            count += 1;
            if header.kind >= user_kind::ATTR {
                session.user_record(header, body);
            } else if let Some(time) = session.events.time_of(header, body, last) {
                earliest
                    .last_mut()
                    .into_iter()
                    .for_each(|earliest| *earliest = time.min(*earliest));
                if time != 0 {
                    (last, self.span) = (
                        time,
                        Some(
                            self.span
                                .map_or((time, time), |span| (span.0.min(time), span.1.max(time))),
                        ),
                    );
                }
                (header.kind != kind::SAMPLE).then(|| self.sideband(session, header, body));
            } else if header.kind == kind::SAMPLE {
                self.is_broken = true;
                session.notice("some samples are malformed or of no known event, and are left out");
            }
        }
        earliest.reverse();
        (1..earliest.len())
            .for_each(|index| earliest[index] = earliest[index].min(earliest[index - 1]));
        self.horizons.push(earliest);
        self.is_broken |= stream.is_broken;
        Ok(())
    }
}

fn note_limits(session: &mut Session) {
    let any = |fields: u64| {
        session.events.list.iter().any(|event| !event.is_dummy() && event.layout.has(fields))
    };
    let notices = [
        (
            session.is_unfinished,
            "perf did not finish this file, so it has no build ids and no names of tracepoints",
        ),
        (
            session.is_unfinished,
            "the unfinished file has no wall clock, so its times count from 1970 at the boot",
        ),
        (
            !session.is_unfinished
                && session.build_ids.is_empty()
                && !session.events.list.iter().any(|event| event.maps_build_ids),
            "this perf.data has no build ids, so functions stay unknown; with -z or a pipe, add --buildid-mmap",
        ),
        (
            !any(field::CGROUP),
            "this perf.data has no cgroups; record with --all-cgroups --namespaces",
        ),
        (!any(field::TIME), "its samples have no times, so some may have the wrong command"),
        (
            session.events.list.iter().any(|event| event.overwrites),
            "perf ran with --overwrite, so an unknown number of samples are missing",
        ),
        (
            !session.is_unfinished && !session.origin.has_wall_clock,
            "this perf.data has no wall clock, so its times count from 1970 at the boot; `perf record -k mono` stores one",
        ),
        (
            any(field::STACK_USER),
            "the stack copies of perf's --call-graph dwarf are not unwound; nsrecord's own option does that while it records",
        ),
        (any(field::BRANCH_STACK), "branch stacks (-b, --call-graph lbr) are left out"),
        (
            any(field::READ),
            "the counts that samples carry for other members of their group (:S) are left out",
        ),
    ];
    notices
        .into_iter()
        .filter(|(applies, _)| *applies)
        .for_each(|(_, notice)| session.notice(notice));
}

/// Takes chunks from whichever file is furthest behind, and plays what no later chunk can come before.
fn play(replay: &mut Replay<'_>, streams: Vec<Stream<'_>>, horizons: Vec<Vec<u64>>) -> Result<()> {
    let mut files: Vec<(Stream<'_>, Vec<u64>, u64)> =
        streams.into_iter().zip(horizons).map(|(stream, horizons)| (stream, horizons, 0)).collect();
    let (mut backlog, mut size) = (Backlog::<(Header, Box<[u8]>)>::default(), 0);
    let weight = |body: &[u8]| body.len() + 64;
    while let Some((stream, horizons, last)) =
        files.iter_mut().filter(|file| !file.1.is_empty()).min_by_key(|file| file.1.last().copied())
    {
        horizons.pop();
        for _ in 0..CHUNK {
            let Some((header, body)) = stream.next()? else { break };
            if let Some(time) =
                replay.events.time_of(header, body, *last).filter(|_| header.kind < user_kind::ATTR)
            {
                (*last, size) = (if time == 0 { *last } else { time }, size + weight(body));
                backlog.push(time, (header, body.into()));
            }
        }
        let mut horizon =
            files.iter().filter_map(|file| file.1.last().copied()).min().unwrap_or(u64::MAX);
        if size > LARGEST_BACKLOG {
            log::warn!(
                "perf's records are too far out of order to be sorted, so some may have another's command"
            );
            horizon = u64::MAX;
        }
        while let Some((time, (header, body))) = backlog.pop_before(horizon.saturating_add(1)) {
            size -= weight(&body);
            replay.record(time, header, &body)?;
        }
    }
    Ok(())
}

/// Writes the recording that `parts` stand for: a perf.data, and then the other files of its folder if it has any.
/// Gives false if the first is no file of perf's.
pub fn convert(name: &str, parts: &[&dyn ReadAt], out: &mut dyn Write) -> Result<bool> {
    let refused = |cause: &str, remedy: &str| {
        Err(Error::new(format!("cannot read {name}: {cause}")).remedy(remedy))
    };
    match &stream::section(parts[0], 0, 8)?[..] {
        b"2ELIFREP" => {
            return refused(
                "it is a perf.data of a big-endian host, which nsrecord does not support",
                "Read it with perf.",
            );
        }
        b"PERFFILE" | b"ELIFFREP" => {
            return refused(
                "it has version 1 of the perf.data format, which nsrecord does not support",
                "Read it with perf.",
            );
        }
        magic if magic != MAGIC => return Ok(false),
        _ => {}
    }
    let (mut session, mut survey) = (Session::default(), Survey::default());
    (session.origin.writer, session.origin.target) = ("perf".into(), "what perf sampled".into());
    let data: Range<u64> = session.read_header(parts[0])?.unwrap_or(0..0);
    let streams = || {
        parts.iter().enumerate().map(|(index, &part)| {
            Stream::new(part, if index == 0 { data.clone() } else { 0..part.size() })
        })
    };
    streams().try_for_each(|stream| survey.file(&mut session, stream))?;
    if session.events.list.is_empty() {
        return refused(
            "this perf.data is cut or damaged before its list of events",
            "Copy it again, or record again.",
        );
    }
    note_limits(&mut session);
    session.events.make_names_unique();

    let Session { events, mut origin, wall_offset, build_ids, is_unfinished } = session;
    let Survey { mut binaries, horizons, span, has_loss_totals, own_mounts, is_broken, checksum } =
        survey;
    let (start, end) = span.unwrap_or_default();
    binaries.is_local =
        nix::sys::utsname::uname().is_ok_and(|names| *names.nodename() == *origin.host);
    binaries.listed = build_ids;
    // The same file always gives the same segments, so that a second export to Parquet adds nothing.
    origin.run = u64::from(checksum.finalize()) << 32 ^ start;
    let (first_segment, infos) = (
        origin.run,
        events.list.iter().filter(|event| !event.is_dummy()).map(|event| event.info.clone()),
    );
    let mut transcriber = Transcriber::new(origin, infos.collect(), None, Vec::new(), true);
    (transcriber.next_segment, transcriber.tracker.finds_reaped) = (first_segment, false);
    transcriber.encoder.set_wall_offset(wall_offset);
    transcriber.begin_segment(start);
    let mut replay = Replay {
        events: &events,
        binaries,
        transcriber,
        out,
        has_loss_totals,
        own_mounts,
        start,
        state: State::default(),
    };
    play(&mut replay, streams().collect(), horizons)?;
    // An unfinished or a cut file gives an unfinished or a cut recording, of which readers warn.
    replay.seal(end, !is_unfinished && !is_broken)?;
    out.write_all(&format::MAGIC[..usize::from(is_broken)])?;
    Ok(true)
}
