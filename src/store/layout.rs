//! The names of a store's files: `nsrecord-20261225T140200Z-00000001.bin`.
//!
//! A thinned file also has the number of its last source and its step: `…-00000001-00000048-60s.bin`.
//!
//! A reader takes every `*.bin` in the directory, so that it also reads files that were copied
//! there. The recorder removes files, so it takes only those that it can have written itself.

use crate::format::MAGIC;
use crate::model::UnixNs;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

/// A file that a recorder has written to its store.
#[derive(Clone, Debug)]
pub struct StoredFile {
    pub path: PathBuf,
    /// Its position among the store's files. Times do not tell, as the clock may have been set
    /// back.
    pub number: u64,
    /// That of the last whole file that it stands for.
    pub last_number: u64,
    /// Zero if its samples are whole.
    pub step: Duration,
    pub size: u64,
    pub modified: SystemTime,
    /// How many jobs that were to thin it have failed in this run.
    pub failed_thinnings: u8,
}

impl StoredFile {
    /// With this many failed jobs, it stays as it is.
    pub const MAX_FAILED_THINNINGS: u8 = 2;

    /// Describes an empty file of whole samples.
    pub fn new(path: PathBuf, number: u64, modified: SystemTime) -> Self {
        let step = Duration::ZERO;
        Self { path, number, last_number: number, step, size: 0, modified, failed_thinnings: 0 }
    }

    /// Describes the thinned copy of the files from this one to `last`.
    pub fn thinned_with(&self, last: &Self, step: Duration, size: u64) -> Self {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let time = name.split('-').nth(1).unwrap_or_default();
        let (number, last_number) = (self.number, last.last_number);
        let name = format!("nsrecord-{time}-{number:08}-{last_number:08}-{}s.bin", step.as_secs());
        Self {
            last_number,
            step,
            size,
            ..Self::new(self.path.with_file_name(name), number, last.modified)
        }
    }
}

/// Returns the name of the file with this number, whose data starts at `start`.
pub fn file_name(start: UnixNs, number: u64) -> String {
    format!("nsrecord-{}-{number:08}.bin", start.to_timestamp().strftime(TIME_FORMAT))
}

/// Returns what a path tells of its file, if a recorder can have made that name.
fn parse_name(path: &Path) -> Option<StoredFile> {
    let stem = path.file_name()?.to_str()?.strip_prefix("nsrecord-")?.strip_suffix(".bin")?;
    let fields: Vec<&str> = stem.split('-').collect();
    let [time, first, thinning @ ..] = &fields[..] else { return None };
    jiff::civil::DateTime::strptime(TIME_FORMAT, time).ok()?;
    let parse_number = |digits: &str| {
        let number: u64 = digits.parse().ok()?;
        (digits == format!("{number:08}") && number < u64::MAX / 2).then_some(number)
    };
    let file = StoredFile::new(path.into(), parse_number(first)?, SystemTime::UNIX_EPOCH);
    match thinning {
        [] => Some(file),
        [last, step] => {
            let step = Duration::from_secs(step.strip_suffix('s')?.parse().ok()?);
            Some(StoredFile { last_number: parse_number(last)?, step, ..file })
        }
        _ => None,
    }
}

/// Returns whether a file starts as a recording does. A crash can leave any part of its first
/// chunk, or zeros in its place.
fn starts_like_recording(path: &Path) -> bool {
    let mut start = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
    read.is_ok() && (MAGIC.starts_with(&start) || start == [0; MAGIC.len()])
}

fn to_stored_file(entry: &fs::DirEntry) -> Option<StoredFile> {
    let file = parse_name(&entry.path())?;
    let metadata = entry.metadata().ok()?;
    if !metadata.is_file() || !starts_like_recording(&file.path) {
        return None;
    }
    Some(StoredFile { size: metadata.len(), modified: metadata.modified().ok()?, ..file })
}

/// Returns the files in `dir` that a recorder has written, oldest first.
pub fn list_own_files(dir: &Path) -> io::Result<Vec<StoredFile>> {
    let mut files: Vec<StoredFile> =
        fs::read_dir(dir)?.flatten().filter_map(|entry| to_stored_file(&entry)).collect();
    files.sort_by_key(|file| file.number);
    Ok(files)
}

/// Returns the paths of the files in `dir` that a reader takes for recordings, sorted.
pub fn list_recordings(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths: Vec<PathBuf> = fs::read_dir(dir)?.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| {
        path.extension().is_some_and(|extension| extension == "bin") && path.is_file()
    });
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recorder_takes_only_its_own_files_and_a_reader_takes_every_bin() {
        let dir = tempfile::tempdir().unwrap();
        let later_name = file_name(UnixNs(1_798_207_320_000_000_000), 2);
        assert_eq!(later_name, "nsrecord-20261225T140200Z-00000002.bin");
        let after_clock_was_set_back = file_name(UnixNs(0), 3);
        for (name, contents) in [
            (&*later_name, &MAGIC[..]),
            (&*after_clock_was_set_back, &MAGIC[..3]),
            ("nsrecord-20261225T140200Z-00000004.bin", b"somebody's notes"),
            ("nsrecord-20261225T140200Z-5.bin", &MAGIC[..]),
            ("copied.bin", &MAGIC[..]),
            ("notes.txt", &MAGIC[..]),
        ] {
            fs::write(dir.path().join(name), contents).unwrap();
        }
        let own: Vec<u64> =
            list_own_files(dir.path()).unwrap().iter().map(|file| file.number).collect();
        assert_eq!(own, [2, 3]);
        assert_eq!(list_recordings(dir.path()).unwrap().len(), 5);
    }
}
