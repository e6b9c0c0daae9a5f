//! The [`Output`] of `-o FILE`: one file, a pipe or standard output.

use super::Output;
use crate::error::{Error, Result, ResultExt};
use crate::format::EncodedChunks;
use crate::sys;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

/// One open file, pipe or device that a recording is written to.
pub struct FileOutput {
    file: File,
    /// What messages call it.
    name: String,
}

/// Returns whether `path` stands for an open descriptor, as `/dev/stderr` and `/dev/fd/3` do.
fn is_descriptor(path: &Path) -> bool {
    let is_in_fd_dir =
        |path: &Path| path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd");
    is_in_fd_dir(path) || fs::read_link(path).is_ok_and(|target| is_in_fd_dir(&target))
}

/// Opens a FIFO once it has a reader, or fails after 5 s.
///
/// A plain open would wait for ever, and the signals that stop a recording are already blocked.
fn open_fifo(path: &Path) -> io::Result<File> {
    const ATTEMPTS: u32 = 500;
    const PAUSE: Duration = Duration::from_millis(10);
    for _ in 0..ATTEMPTS {
        match File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Ok(file) => {
                fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
                return Ok(file);
            }
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => std::thread::sleep(PAUSE),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("nothing has opened the FIFO for reading in 5 s"))
}

/// Creates the file `path`. An existing one becomes `path.old`, unless the new one cannot be made.
fn create_in_place_of_old(path: &Path) -> io::Result<File> {
    let mut old_path = path.to_path_buf();
    old_path.as_mut_os_string().push(".old");
    let was_moved = match fs::rename(path, &old_path) {
        Ok(()) => true,
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        Err(error) => return Err(error),
    };
    let created = sys::create_private(path);
    if created.is_err() && was_moved {
        fs::rename(&old_path, path).ok_or_debug("cannot move the old recording back");
    }
    created
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Opens whatever `path` names in the way that suits its type.
fn open_for_writing(path: &Path) -> io::Result<File> {
    // Opening it again would lose its offset and O_APPEND, and would fail for a socket.
    if path == Path::new("-") || FileOutput::is_shared_with(path, io::stdout()) {
        return duplicate(io::stdout());
    }
    match fs::metadata(path).map(|metadata| metadata.file_type()) {
        Ok(kind) if kind.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(kind) if kind.is_block_device() => Err(io::Error::other("it is a disk")),
        Ok(kind) if kind.is_fifo() => open_fifo(path),
        Ok(kind) if !kind.is_file() || is_descriptor(path) => {
            File::options().write(true).open(path)
        }
        // Moving the link would undo someone's setup, and following it as root could move any file.
        _ if path.is_symlink() => Err(io::Error::other("it is a symbolic link; name its target")),
        _ => create_in_place_of_old(path),
    }
}

impl FileOutput {
    /// Opens `path`, or standard output for `-`. An existing regular file becomes `path.old`.
    pub fn create(path: &Path) -> Result<Self> {
        let name = if path == Path::new("-") {
            "standard output".into()
        } else {
            path.display().to_string()
        };
        let file = open_for_writing(path).context(format_args!("cannot write to {name}")).map_err(
            |error| error.with_remedy("Give -o a file in a folder that exists and can be written."),
        )?;
        if file.is_terminal() {
            return Err(Error::usage("a recording is binary, and would garble the terminal")
                .with_remedy("Redirect standard output, or give -o a file."));
        }
        Ok(Self { file, name })
    }

    /// Returns whether a recording at `path` would be mixed with what is written to `stream`.
    ///
    /// Standard output has many names, such as `-`, `/dev/fd/1` and any link to one, so the files
    /// are compared.
    pub fn is_shared_with(path: &Path, stream: impl AsFd) -> bool {
        let output = match fs::symlink_metadata(path) {
            _ if path == Path::new("-") => duplicate(io::stdout()).and_then(|file| file.metadata()),
            // It is replaced by a new file.
            Ok(metadata) if metadata.is_file() => return false,
            _ => fs::metadata(path),
        };
        let stream = duplicate(stream).and_then(|file| file.metadata());
        let (Ok(output), Ok(stream)) = (output, stream) else { return false };
        // A terminal is refused, and /dev/null keeps nothing.
        !output.file_type().is_char_device()
            && output.dev() == stream.dev()
            && output.ino() == stream.ino()
    }

    fn describe_error(&self, error: io::Error) -> Error {
        let remedy = match error.kind() {
            io::ErrorKind::BrokenPipe => "The program that read the recording has gone.",
            _ => {
                "What was written before can be read. Make room, or record to a store with a \
                 budget: --dir DIR --max-size SIZE."
            }
        };
        Error::new(format!("cannot write to {}: {error}", self.name))
            .with_remedy(remedy)
            .with_source(error)
    }
}

impl Output for FileOutput {
    fn write(&mut self, chunks: &EncodedChunks, _starts_file: bool) -> Result<()> {
        self.file.write_all(&chunks.bytes).map_err(|error| self.describe_error(error))
    }

    fn finish(&mut self) -> Result<()> {
        match self.file.sync_data() {
            Ok(()) => Ok(()),
            // Pipes and devices cannot be synced.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            Err(error) => Err(self.describe_error(error)),
        }
    }
}
