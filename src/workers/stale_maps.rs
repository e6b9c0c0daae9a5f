//! Comparing what the tracker has of a process's mappings with what /proc shows.
//!
//! The kernel reports neither `munmap` nor `mremap`. The first leaves the tracker with a mapping
//! that no sample can hit. The second can move JIT code to where a library was, whose name its
//! samples would then get. It can also put a copy of the library's own code there, which keeps it.

use super::Host;
use crate::binaries::{Image, ImageRef};
use crate::host::PidDir;
use crate::model::Pid;
use crate::pipeline::{Input, MapsCheck};
use crate::sink::SampledMapping;
use crate::sys::{self, clock};
use crate::track::{MappedImage, Mapping, Maps, TimedEvent, TrackerEvent};

/// Returns what corrects the tracker's mappings and the names that they have given, if anything.
pub fn check_maps(host: &Host, check: &MapsCheck) -> Vec<Input> {
    let MapsCheck { pid, maps, sampled } = check;
    let began = clock::now();
    let Ok(dir) = host.procfs.open_pid_dir(pid.leader()) else { return Vec::new() };
    // Looking for a few links costs far less than reading the `maps` of a large process.
    let has_link = |sampled: &SampledMapping| {
        sys::cached_stat(&dir, &*PidDir::map_files_link(sampled.range.start, sampled.range.end))
            .is_ok()
    };
    if !sampled.is_empty() && sampled.iter().all(has_link) {
        return Vec::new();
    }
    let mut listed = Maps::default();
    let read = dir.for_each_mapping(|raw| listed.insert(Image::user_mapping(*pid, raw)));
    // A leader that has exited lists nothing, although its threads still have their mappings.
    if read.is_err() || listed.is_empty() {
        return Vec::new();
    }

    let moved_text = find_moved_text(host, *pid, &dir, maps, &listed);
    // The memory of a process that has ended meanwhile equals no file.
    if sys::cached_stat(&dir, "exe").is_err() {
        return Vec::new();
    }
    let mut inputs = Vec::new();
    for text in moved_text {
        let range = text.start..text.end;
        listed.insert(text.clone());
        if maps.overlapping(range.clone()).any(|tracked| tracked.image.may_hold_moved_text()) {
            let event = TrackerEvent::Unmapped { pid: *pid, range, moved_in: vec![text] };
            inputs.push(Input::Event(TimedEvent::new(began, event)));
        }
    }
    for mapping in sampled {
        inputs.extend(withdrawals(mapping, &listed, began));
    }
    for range in unmapped_files(maps, &listed) {
        let moved_in = listed.overlapping(range.clone()).cloned().collect();
        inputs.push(Input::Event(TimedEvent::new(
            began,
            TrackerEvent::Unmapped { pid: *pid, range, moved_in },
        )));
    }
    inputs
}

/// Returns the copies of files' code in `listed`, at the addresses where `tracked` has such code or
/// has had it.
fn find_moved_text(
    host: &Host,
    pid: Pid,
    dir: &PidDir,
    tracked: &Maps<ImageRef>,
    listed: &Maps<ImageRef>,
) -> Vec<Mapping<ImageRef>> {
    let is_text = |mapping: &Mapping<ImageRef>| {
        mapping.image.pinned_binary().is_some() || mapping.image.is_in_place_of_text()
    };
    let is_candidate = |mapping: &&Mapping<ImageRef>| {
        mapping.image.may_hold_moved_text()
            && tracked.overlapping(mapping.start..mapping.end).any(is_text)
    };
    let candidates: Vec<Mapping<ImageRef>> = listed.iter().filter(is_candidate).cloned().collect();
    host.registry.find_moved_text(pid, dir, &candidates);
    candidates.iter().flat_map(|mapping| mapping.image.moved_text()).cloned().collect()
}

/// Returns the ranges at which `tracked` has a file, and `listed` has none.
fn unmapped_files(tracked: &Maps<ImageRef>, listed: &Maps<ImageRef>) -> Vec<std::ops::Range<u64>> {
    let mut rest = tracked.clone();
    for mapping in listed.iter().filter(|mapping| !mapping.image.is_anonymous()) {
        rest.remove(mapping.start, mapping.end);
    }
    let files = rest.iter().filter(|mapping| mapping.image.file_id().is_some());
    files.map(|mapping| mapping.start..mapping.end).collect()
}

/// Returns a withdrawal of names for each part of `sampled` that now holds anonymous code.
fn withdrawals(
    sampled: &SampledMapping,
    listed: &Maps<ImageRef>,
    time: crate::model::MonotonicNs,
) -> Vec<Input> {
    let to_offset = |address: u64| {
        let clamped = address.clamp(sampled.range.start, sampled.range.end);
        (clamped - sampled.range.start).wrapping_add(sampled.offset)
    };
    let to_withdrawal = |code: &Mapping<ImageRef>| {
        Input::MovedCode(crate::pipeline::MovedCode {
            time,
            pid: sampled.pid,
            address: code.start.max(sampled.range.start),
            binary: sampled.binary,
            offsets: to_offset(code.start)..to_offset(code.end),
        })
    };
    listed
        .overlapping(sampled.range.clone())
        .filter(|code| code.image.is_anonymous())
        .map(to_withdrawal)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{FileId, RawMapping};

    fn maps_of(mappings: &[(u64, u64, &str)]) -> Maps<ImageRef> {
        let mut maps = Maps::default();
        for &(start, end, path) in mappings {
            let raw = RawMapping {
                start,
                end,
                offset: 0,
                file: FileId::default(),
                path: path.as_bytes(),
            };
            maps.insert(Image::user_mapping(Pid(1), raw));
        }
        maps
    }

    #[test]
    fn only_what_no_file_covers_any_more_is_unmapped() {
        let tracked = maps_of(&[
            (10, 20, "/kept"),
            (20, 40, "/trimmed"),
            (40, 50, "/gone"),
            (60, 70, "//anon"),
        ]);
        let listed = maps_of(&[(10, 20, "/kept"), (25, 35, "/trimmed"), (42, 44, "")]);
        assert_eq!(unmapped_files(&tracked, &listed), [20..25, 35..40, 40..50]);
    }
}
