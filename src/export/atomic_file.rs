//! [`AtomicFile`], an output that gets its name only once it is complete.

use crate::error::{Error, Result, ResultExt};
use crate::{sys, util};
use nix::fcntl::{AT_FDCWD, AtFlags};
use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const BUFFER_BYTES: usize = 64 << 10;

/// Where an [`AtomicFile`] is until it is committed.
enum Staging {
    /// Nowhere: it is standard output, a pipe or a device, which is written directly.
    Stream,
    /// In a file without a name, which not even SIGKILL leaves behind. A link cannot replace a
    /// file, so it is linked to `temporary_path` and then renamed.
    Unnamed { temporary_path: PathBuf },
    /// In a hidden file, where the filesystem has no `O_TMPFILE` or /proc is missing.
    Hidden { temporary_path: PathBuf },
}

/// A buffered, private output file. Dropping it without [`Self::commit`] leaves nothing behind, and
/// leaves an earlier file of that name as it was.
pub struct AtomicFile {
    out: BufWriter<File>,
    /// The name that it will have, and that messages call it by.
    path: PathBuf,
    staging: Staging,
}

impl AtomicFile {
    /// Starts the file at `path`, where `-` means standard output.
    pub fn create(path: &Path) -> Result<Self> {
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            let stdout = io::stdout().as_fd().try_clone_to_owned()?;
            return Ok(Self::new(stdout.into(), "standard output".into(), Staging::Stream));
        }
        if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
            let file =
                File::options().write(true).open(path).map_err(|error| write_error(path, error))?;
            return Ok(Self::new(file, path.into(), Staging::Stream));
        }

        // A symbolic link stays one, and `/dev/fd/3` leads to its file.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let temporary_path = dir.join(format!(".nsrecord-{:016x}.part", util::random()));
        if let Some(file) = create_unnamed(dir) {
            return Ok(Self::new(file, path, Staging::Unnamed { temporary_path }));
        }
        let file =
            sys::create_private(&temporary_path).map_err(|error| write_error(&path, error))?;
        Ok(Self::new(file, path, Staging::Hidden { temporary_path }))
    }

    fn new(file: File, path: PathBuf, staging: Staging) -> Self {
        Self { out: BufWriter::with_capacity(BUFFER_BYTES, file), path, staging }
    }

    /// Returns whether it is written directly, and so can be neither rewound nor taken back.
    pub fn is_stream(&self) -> bool {
        matches!(self.staging, Staging::Stream)
    }

    /// Returns whether it is a terminal.
    pub fn is_terminal(&self) -> bool {
        self.out.get_ref().is_terminal()
    }

    /// Makes the next write go to the start of the file, which must not be a stream.
    pub fn rewind(&mut self) -> io::Result<()> {
        self.out.rewind()
    }

    /// Writes it to the disk, and gives it the name that it was created for.
    pub fn commit(self) -> Result<()> {
        let path = self.path.clone();
        self.commit_as(&path)
    }

    /// Commits it under another name, which must be in the same directory.
    pub fn commit_as(mut self, path: &Path) -> Result<()> {
        self.sync_and_rename(path).map_err(|error| write_error(path, error))
    }

    fn sync_and_rename(&mut self, path: &Path) -> io::Result<()> {
        self.out.flush()?;
        let Some(temporary_path) = self.temporary_path() else { return Ok(()) };
        let file = self.out.get_ref();
        file.sync_data()?;
        if let Staging::Unnamed { .. } = self.staging {
            let follow = AtFlags::AT_SYMLINK_FOLLOW;
            nix::unistd::linkat(AT_FDCWD, &sys::fd_path(file), AT_FDCWD, temporary_path, follow)?;
        }
        fs::rename(temporary_path, path)
    }

    fn temporary_path(&self) -> Option<&Path> {
        match &self.staging {
            Staging::Stream => None,
            Staging::Unnamed { temporary_path } | Staging::Hidden { temporary_path } => {
                Some(temporary_path)
            }
        }
    }
}

impl Write for AtomicFile {
    /// An error names the file and a remedy, which the library that calls this cannot do.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out
            .write(bytes)
            .map_err(|error| io::Error::new(error.kind(), write_error(&self.path, error)))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if let Some(path) = self.temporary_path()
            && let Err(error) = fs::remove_file(path)
            && error.kind() != io::ErrorKind::NotFound
        {
            log::debug!("cannot remove {}: {error}", path.display());
        }
    }
}

/// Creates a file without a name in `dir`, if it can be given one later. That needs /proc.
fn create_unnamed(dir: &Path) -> Option<File> {
    File::options()
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_TMPFILE)
        .open(dir)
        .ok_or_debug(format_args!("cannot make an unnamed file in {}", dir.display()))
        .filter(|file| sys::fd_path(file).exists())
}

/// Returns the error for an output that cannot be written. A closed pipe gets no message.
fn write_error(path: &Path, source: io::Error) -> Error {
    if source.kind() == io::ErrorKind::BrokenPipe {
        return source.into();
    }
    Error::new(format!("cannot write to {}: {source}", path.display()))
        .with_remedy("Give -o a path in a folder that exists, can be written and has room.")
        .with_source(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_file_is_replaced_only_by_a_commit_and_nothing_else_is_left() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("out");
        fs::write(&path, "old").unwrap();

        let mut abandoned = AtomicFile::create(&path).unwrap();
        abandoned.write_all(b"abandoned").unwrap();
        drop(abandoned);
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");

        let mut file = AtomicFile::create(&path).unwrap();
        file.write_all(b"new").unwrap();
        file.commit().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}
