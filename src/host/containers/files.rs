//! Reading runtimes' files, with limits on their size and without following a link out of a root.

use crate::sys::{self, FileStat};
use nix::dir::Dir;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use serde::de::DeserializeOwned;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The parser keeps the whole document, at many times its size.
const MAX_TOML_BYTES: usize = 64 << 10;
const MAX_DIR_ENTRIES: usize = 20_000;

/// Returns the directories that the user gave, followed by the usual ones.
pub fn with_defaults(given: &[PathBuf], defaults: &[&str]) -> Vec<PathBuf> {
    given.iter().cloned().chain(defaults.iter().map(PathBuf::from)).collect()
}

/// A pinned directory on the host. No link or `..` in a path that is given to it leads out of it.
pub struct RuntimeDir {
    path: PathBuf,
    pinned: OwnedFd,
}

impl RuntimeDir {
    /// Returns its path on the host.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the directory at `path` in it, if there is one.
    pub fn subdir(&self, path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        let pinned = self.log_failure(path, sys::pin_beneath(&self.pinned, path))?;
        Some(Self { path: self.path.join(path), pinned })
    }

    /// Returns the names in it, without the hidden ones.
    pub fn names(&self) -> Vec<String> {
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let listing = Dir::openat(&self.pinned, ".", flags, Mode::empty()).map_err(io::Error::from);
        let Some(mut listing) = self.log_failure(Path::new("."), listing) else {
            return Vec::new();
        };
        listing
            .iter()
            .map_while(Result::ok)
            .filter_map(|entry| entry.file_name().to_str().ok().map(String::from))
            .filter(|name| !name.starts_with('.'))
            .take(MAX_DIR_ENTRIES)
            .collect()
    }

    /// Returns what the kernel has cached about the file at `path`.
    pub fn stat(&self, path: &str) -> io::Result<FileStat> {
        sys::cached_stat(sys::pin_beneath(&self.pinned, path)?, "")
    }

    /// Returns the target of the symbolic link `name`.
    pub fn link_target(&self, name: &str) -> Option<String> {
        Some(nix::fcntl::readlinkat(&self.pinned, name).ok()?.to_string_lossy().into())
    }

    /// Reads the fields that `T` has from the JSON file at `path`.
    pub fn read_json<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        match serde_json::from_slice(&self.read(path)?) {
            Ok(value) => Some(value),
            Err(error) => {
                // The parser's own message can quote the file, which may hold an environment.
                let path = self.path.join(path);
                log::debug!(
                    "cannot parse {} at byte {} of line {}",
                    path.display(),
                    error.column(),
                    error.line()
                );
                None
            }
        }
    }

    /// Reads the fields that `T` has from the TOML file at `path`.
    pub fn read_toml<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let text = self.read_text(path).filter(|text| text.len() <= MAX_TOML_BYTES)?;
        let parsed = toml::from_str(&text).ok();
        if parsed.is_none() {
            log::debug!("cannot parse {}", self.path.join(path).display());
        }
        parsed
    }

    /// Reads the text file at `path`.
    pub fn read_text(&self, path: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&self.read(path)?).into_owned())
    }

    fn read(&self, path: &str) -> Option<Vec<u8>> {
        let bytes = sys::pin_beneath(&self.pinned, path)
            .and_then(sys::open_regular)
            .and_then(|file| sys::read_bounded(file, MAX_FILE_BYTES));
        self.log_failure(Path::new(path), bytes)
    }

    /// A missing file is not logged, because most places that are tried are those of another
    /// runtime.
    fn log_failure<T>(&self, path: &Path, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && error.kind() != io::ErrorKind::NotFound
        {
            log::debug!("cannot read {}: {error}", self.path.join(path).display());
        }
        result.ok()
    }
}

/// The host's `/`, wherever the recorder sees it.
pub struct HostRoot(RuntimeDir);

impl HostRoot {
    /// Pins the directory at which the host's `/` is mounted.
    pub fn open(mount_point: &Path) -> io::Result<Self> {
        Ok(Self(RuntimeDir { path: "/".into(), pinned: sys::pin(mount_point)? }))
    }

    /// Returns the directory itself.
    pub fn root(&self) -> &RuntimeDir {
        &self.0
    }

    /// Returns the directory `name` in each of `roots` that has one.
    ///
    /// A root can start with `/proc/PID/root`, for a runtime that itself runs in a container.
    pub fn dirs<'a>(
        &'a self,
        roots: &'a [PathBuf],
        name: &'a str,
    ) -> impl Iterator<Item = RuntimeDir> + 'a {
        roots.iter().filter_map(move |root| match split_process_root(root) {
            Some((link, rest)) => {
                let pinned = sys::pin_at(&self.0.pinned, &link);
                let pinned = self.0.log_failure(Path::new(&link), pinned)?;
                RuntimeDir { path: self.0.path.join(link), pinned }.subdir(rest.join(name))
            }
            None => self.0.subdir(root.join(name)),
        })
    }
}

/// Splits `/proc/PID/root/REST` into `proc/PID/root` and `REST`.
fn split_process_root(path: &Path) -> Option<(String, &Path)> {
    let pid: u32 = path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse().ok()?;
    let link = format!("proc/{pid}/root");
    let rest = path.strip_prefix(format!("/{link}")).ok()?;
    Some((link, rest))
}
