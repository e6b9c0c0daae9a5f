//! `-o FILE`: one file, a pipe or standard output.

use super::Output;
use crate::error::{Error, Result};
use crate::format::Sealed;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct FileOutput {
    file: File,
    name: String,
}

/// Recordings name every process and function on the host.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Whether `path` stands for an open file, as `/dev/stderr` and `/dev/fd/3` do.
fn is_descriptor(path: &Path) -> bool {
    [path, &fs::read_link(path).unwrap_or_default()]
        .iter()
        .any(|path| path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd"))
}

/// A plain open would wait for a reader for ever, and the signals that stop a recording are already blocked.
fn open_fifo(path: &Path) -> io::Result<File> {
    for _ in 0..500 {
        match File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {
                std::thread::sleep(Duration::from_millis(10))
            }
            opened => {
                return opened.and_then(|file| {
                    Ok(fcntl(&file, FcntlArg::F_SETFL(OFlag::empty())).map(|_| file)?)
                });
            }
        }
    }
    Err(io::Error::other("nothing has opened the FIFO for reading in 5 s"))
}

impl FileOutput {
    /// Moves an existing file to `FILE.old`, and back again if the new one cannot be made.
    pub fn create(path: &Path) -> Result<Self> {
        let name = if path == Path::new("-") {
            "standard output".into()
        } else {
            path.display().to_string()
        };
        let failed = |error: io::Error| {
            Error::new(format!("cannot write to {name}: {error}"))
                .remedy("Give -o a file in a folder that exists and can be written.")
        };
        let file = match fs::metadata(path).map(|status| status.file_type()) {
            _ if path == Path::new("-") || path == Path::new("/dev/stdout") => {
                io::stdout().as_fd().try_clone_to_owned().map(File::from)
            }
            Ok(kind) if kind.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Ok(kind) if kind.is_block_device() => Err(io::Error::other("it is a disk")),
            Ok(kind) if kind.is_fifo() => open_fifo(path),
            Ok(kind) if !kind.is_file() || is_descriptor(path) => {
                File::options().write(true).open(path)
            }
            // Moving the link would undo someone's setup, and following it as root could move any file.
            _ if path.is_symlink() => {
                Err(io::Error::other("it is a symbolic link; name its target"))
            }
            _ => Self::replace(path),
        };
        let file = file.map_err(failed)?;
        if file.is_terminal() {
            return Err(Error::usage("a recording is binary, and would garble the terminal")
                .remedy("Redirect standard output, or give -o a file."));
        }
        Ok(Self { file, name })
    }

    fn replace(path: &Path) -> io::Result<File> {
        let mut old = PathBuf::from(path);
        old.as_mut_os_string().push(".old");
        let moved = match fs::rename(path, &old) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            outcome => outcome.is_ok(),
        };
        create_private(path).inspect_err(|_| _ = moved.then(|| fs::rename(&old, path)))
    }

    fn explain(&self, error: &io::Error) -> Error {
        Error::new(format!("cannot write to {}: {error}", self.name)).remedy(match error.kind() {
            io::ErrorKind::BrokenPipe => "The program that read the recording has gone.",
            _ => "What was written before can be read. Make room, or record to a store with a budget: --dir DIR --max-size SIZE.",
        })
    }
}

impl Output for FileOutput {
    fn write(&mut self, sealed: &Sealed, _starts_file: bool) -> Result<()> {
        self.file.write_all(&sealed.bytes).map_err(|error| self.explain(&error))
    }

    fn finish(&mut self) -> Result<()> {
        match self.file.sync_data() {
            // Pipes and devices cannot be synced.
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(self.explain(&error)),
            _ => Ok(()),
        }
    }
}
