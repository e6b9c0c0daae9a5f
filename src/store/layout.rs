//! The names of a store's files: `nsrecord-20261225T140200Z-00000001.bin`.
//!
//! A reader takes every `*.bin` in the directory, so that it also reads files that were copied
//! there. The recorder removes files, so it takes only those that it can have written itself.

use crate::format::MAGIC;
use crate::model::UnixNs;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

/// A file that a recorder has written to its store.
#[derive(Clone, Debug)]
pub struct StoredFile {
    pub path: PathBuf,
    /// Its position among the store's files. Times do not tell, as the clock may have been set
    /// back.
    pub number: u64,
    pub size: u64,
    pub modified: SystemTime,
}

/// Returns the name of the file with this number, whose data starts at `start`.
pub fn file_name(start: UnixNs, number: u64) -> String {
    format!("nsrecord-{}-{number:08}.bin", start.to_timestamp().strftime(TIME_FORMAT))
}

/// Returns the number in a name, if [`file_name`] can have made that name.
fn parse_number(name: &str) -> Option<u64> {
    let (time, digits) = name.strip_prefix("nsrecord-")?.strip_suffix(".bin")?.split_once('-')?;
    jiff::civil::DateTime::strptime(TIME_FORMAT, time).ok()?;
    let number: u64 = digits.parse().ok()?;
    (digits == format!("{number:08}") && number < u64::MAX / 2).then_some(number)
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
    let number = parse_number(entry.file_name().to_str()?)?;
    let path = entry.path();
    let metadata = entry.metadata().ok()?;
    if !metadata.is_file() || !starts_like_recording(&path) {
        return None;
    }
    Some(StoredFile { path, number, size: metadata.len(), modified: metadata.modified().ok()? })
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
