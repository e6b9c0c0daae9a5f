//! A file that gets its name only once it is whole.

use crate::error::{Error, Result};
use crate::sink::create_private;
use crate::sys;
use nix::fcntl::{AT_FDCWD, AtFlags};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub struct Staged {
    pub out: BufWriter<File>,
    path: PathBuf,
    /// The hidden name that it has just before its own. Absent for a pipe or a device, which is written directly.
    draft: Option<PathBuf>,
    is_nameless: bool,
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::BrokenPipe {
        return error.into();
    }
    Error::new(format!("cannot write to {}: {error}", path.display()))
        .remedy("Give -o a path in a folder that exists, can be written and has room.")
}

impl Staged {
    /// `-` is standard output.
    pub fn create(path: &Path) -> Result<Self> {
        let staged = |file: File, path: &Path, draft: Option<PathBuf>, is_nameless: bool| Self {
            out: BufWriter::with_capacity(1 << 16, file),
            path: path.into(),
            draft,
            is_nameless,
        };
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            return Ok(staged(
                io::stdout().as_fd().try_clone_to_owned()?.into(),
                Path::new("standard output"),
                None,
                false,
            ));
        }
        if fs::metadata(path).is_ok_and(|status| !status.is_file()) {
            return File::options()
                .write(true)
                .open(path)
                .map(|file| staged(file, path, None, false))
                .map_err(|error| unwritable(path, error));
        }
        // A link stays one, and `/dev/fd/3` leads to its file.
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let draft = folder.join(format!(".nsrecord-{:016x}.part", sys::random()));
        // A file without a name cannot be left behind even by SIGKILL, but giving it one needs /proc.
        let nameless =
            File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder);
        match nameless.ok().filter(|file| sys::fd_path(file).exists()) {
            Some(file) => Ok(staged(file, path, Some(draft), true)),
            None => create_private(&draft)
                .map(|file| staged(file, path, Some(draft), false))
                .map_err(|error| unwritable(path, error)),
        }
    }

    pub fn is_stream(&self) -> bool {
        self.draft.is_none()
    }

    pub fn commit(self) -> Result<()> {
        let path = self.path.clone();
        self.commit_as(&path)
    }

    /// `path` must be in the folder that it was made for.
    pub fn commit_as(mut self, path: &Path) -> Result<()> {
        let mut finish = || -> io::Result<()> {
            self.out.flush()?;
            let (file, Some(draft)) = (self.out.get_ref(), &self.draft) else { return Ok(()) };
            file.sync_data()?;
            if self.is_nameless {
                nix::unistd::linkat(
                    AT_FDCWD,
                    &sys::fd_path(file),
                    AT_FDCWD,
                    draft,
                    AtFlags::AT_SYMLINK_FOLLOW,
                )?;
            }
            fs::rename(draft, path)
        };
        finish().map_err(|error| unwritable(path, error))
    }
}

impl Write for Staged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.out
            .write(bytes)
            .map_err(|error| io::Error::new(error.kind(), unwritable(&self.path, error)))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.draft.iter().for_each(|draft| _ = fs::remove_file(draft));
    }
}
