//! Finding the files of a query, and the time that each covers.
//!
//! [`Inputs::open`] turns the paths of `-i` into one [`Input`] for each file. A perf.data is
//! imported into a temporary recording here, so nothing after this module knows of that format.

use crate::error::{Error, ErrorKind, Result, ResultExt};
use crate::format::{self, Scanner};
use crate::model::{TimeSpan, UnixNs};
use crate::symbols::DebugDirs;
use crate::util::ReadAt;
use crate::{perf_data, store};
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The bytes of one recording, in a file or in memory.
pub type InputReader = Arc<dyn ReadAt + Send + Sync>;

/// A file with the size that it had when it was opened, so one that grows is read to a fixed end.
struct FixedSizeFile {
    file: File,
    size: u64,
}

impl FixedSizeFile {
    fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }

    fn open(path: &Path) -> io::Result<Self> {
        Self::new(File::open(path)?)
    }
}

impl ReadAt for FixedSizeFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let available = usize::try_from(self.size.saturating_sub(offset)).unwrap_or(usize::MAX);
        let wanted = buffer.len().min(available);
        let mut filled = 0;
        while filled < wanted {
            match self.file.read_at(&mut buffer[filled..wanted], offset + filled as u64) {
                Ok(0) => break,
                Ok(size) => filled += size,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // A bad sector is damage like any other, and must not hide what follows it.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                    log::debug!("cannot read {wanted} bytes at offset {offset}: {error}");
                    buffer[filled..wanted].fill(0);
                    filled = wanted;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }
}

/// A store among the inputs, as the position of its directory in the list of paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StoreIndex(usize);

/// Where the bytes of an [`Input`] are.
enum InputLocation {
    /// In a store's file, which is opened only while it is read. A store can have more files than
    /// a process may keep open.
    Stored {
        store: StoreIndex,
        path: PathBuf,
    },
    Open(InputReader),
}

/// One recording file.
pub struct Input {
    /// What messages call it: its path, or `standard input`.
    pub name: String,
    /// The time that it covers, or `None` if it has no chunk.
    pub span: Option<TimeSpan<UnixNs>>,
    location: InputLocation,
}

impl Input {
    /// Creates it, and fails if a file that the user named is not a recording.
    fn new(name: String, location: InputLocation) -> Result<Self> {
        let mut input = Self { name, span: None, location };
        let Some(file) = input.open()? else { return Ok(input) };
        input.span = find_span(&*file).map_err(|error| read_error(&input.name, error))?;

        // A recording that was cut or damaged in its first chunk is still one, with nothing in it.
        let mut start = [0; format::MAGIC.len()];
        let size = file.read_at(&mut start, 0)?;
        let starts_like_recording = format::MAGIC.starts_with(&start[..size]);
        if input.span.is_none() && input.store().is_none() && !starts_like_recording {
            let message =
                format!("{} is not a recording: it holds no frame of nsrecord's", input.name);
            return Err(Error::of_kind(ErrorKind::InvalidData, message)
                .with_remedy("Give -i a file that nsrecord or perf wrote, or a store's folder."));
        }
        Ok(input)
    }

    /// Returns its bytes, or `None` if the file has expired from its store since it was listed.
    pub fn open(&self) -> Result<Option<InputReader>> {
        match &self.location {
            InputLocation::Open(file) => Ok(Some(file.clone())),
            InputLocation::Stored { path, .. } => match FixedSizeFile::open(path) {
                Ok(file) => Ok(Some(Arc::new(file))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(read_error(&self.name, error)),
            },
        }
    }

    /// Returns the store that it was listed in, or `None` if the user named the file itself.
    pub fn store(&self) -> Option<StoreIndex> {
        match self.location {
            InputLocation::Stored { store, .. } => Some(store),
            InputLocation::Open(_) => None,
        }
    }
}

/// The files of one query, oldest first.
#[derive(Default)]
pub struct Inputs {
    files: Vec<Input>,
    debug_dirs: Option<Arc<DebugDirs>>,
    has_perf_data: bool,
}

impl Inputs {
    /// Opens `paths`. Each is a recording, a store's directory, a perf.data, or `-` for stdin.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut inputs = Self::default();
        for (index, path) in paths.iter().enumerate() {
            let perf_header = path.join("data");
            if is_stdin(path) || !path.is_dir() {
                inputs.add_file(path)?;
            } else if !perf_thread_files(&perf_header).is_empty() {
                inputs.add_file(&perf_header)?;
            } else {
                inputs.add_store(path, StoreIndex(index))?;
            }
        }
        inputs.files.sort_by_key(|input| input.span.map_or(UnixNs::MAX, |span| span.from));
        Ok(inputs)
    }

    /// Appends a recording that is open already, or is in memory.
    pub fn add_reader(&mut self, name: String, reader: InputReader) -> Result<()> {
        self.files.push(Input::new(name, InputLocation::Open(reader))?);
        Ok(())
    }

    /// Sets where to look for the function names that the files lack.
    pub fn set_debug_dirs(&mut self, debug_dirs: DebugDirs) {
        self.debug_dirs = Some(Arc::new(debug_dirs));
    }

    /// Takes the files of `newer` in place of its own. The debug directories and their cache stay.
    #[cfg(feature = "top")]
    pub fn replace_files(&mut self, newer: Self) {
        self.files = newer.files;
        self.has_perf_data = newer.has_perf_data;
    }

    /// Returns the files, oldest first.
    pub fn files(&self) -> &[Input] {
        &self.files
    }

    /// Returns where to look for the function names that the files lack, if anywhere.
    pub fn debug_dirs(&self) -> Option<&DebugDirs> {
        self.debug_dirs.as_deref()
    }

    /// Returns whether one of the files was imported from a perf.data.
    #[cfg(any(feature = "export", feature = "top"))]
    pub fn has_perf_data(&self) -> bool {
        self.has_perf_data
    }

    /// Returns the span from the earliest time in any file to the latest.
    pub fn span(&self) -> Option<TimeSpan<UnixNs>> {
        self.files.iter().filter_map(|input| input.span).reduce(TimeSpan::union)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let name =
            if is_stdin(path) { "standard input".into() } else { path.display().to_string() };
        let mut file = open_seekable(path, &name)?;
        if let Some(imported) = import_perf_data(&file, path, &name)? {
            file = imported;
            self.has_perf_data = true;
            // A perf.data holds no function names, so they come from the reader's own binaries.
            self.set_debug_dirs(DebugDirs::new(Vec::new())?);
        }
        self.add_reader(name, Arc::new(file))
    }

    fn add_store(&mut self, dir: &Path, store: StoreIndex) -> Result<()> {
        let name = dir.display().to_string();
        let paths = store::list_recordings(dir).map_err(|error| read_error(&name, error))?;
        if paths.is_empty() {
            let message = format!("{name} holds no recordings (*.bin)");
            return Err(Error::of_kind(ErrorKind::NotFound, message).with_remedy(format!(
                "Record there with `nsrecord -a --dir {name}`, or give -i another path."
            )));
        }
        for path in paths {
            let name = path.display().to_string();
            self.files.push(Input::new(name, InputLocation::Stored { store, path })?);
        }
        Ok(())
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Returns the time that a file covers, or `None` if it has no chunk.
fn find_span(file: &dyn ReadAt) -> io::Result<Option<TimeSpan<UnixNs>>> {
    if let Some(span) = format::span_of_closed_segments(file) {
        return Ok(Some(span));
    }
    let mut scanner = Scanner::new(file);
    let mut span = None;
    while let Some(segment) = scanner.next_segment()? {
        span = Some(segment.wall_span().union(span.unwrap_or(TimeSpan::EMPTY)));
    }
    Ok(span)
}

/// Opens `path` for reading at any offset.
///
/// A pipe is copied to a temporary file, because names can come after the samples that need them.
fn open_seekable(path: &Path, name: &str) -> Result<FixedSizeFile> {
    let opened = if is_stdin(path) {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    let mut file = opened.map_err(|error| read_error(name, error))?;
    if file.is_terminal() {
        return Err(Error::usage(format!("{name} is a terminal"))
            .with_remedy("Pipe a recording in, or give -i a file."));
    }
    if !file.metadata()?.is_file() {
        let mut copy = temporary_file()?;
        io::copy(&mut file, &mut copy)
            .context(format_args!("cannot copy {name} to a temporary file"))?;
        file = copy;
    }
    Ok(FixedSizeFile::new(file)?)
}

/// Returns a temporary recording with the contents of `file`, or `None` if that is no perf.data.
fn import_perf_data(
    file: &FixedSizeFile,
    path: &Path,
    name: &str,
) -> Result<Option<FixedSizeFile>> {
    let mut start = [0; format::MAGIC.len()];
    if file.read_at(&mut start, 0)? < start.len() || start == format::MAGIC {
        return Ok(None);
    }
    let mut thread_files = Vec::new();
    for path in perf_thread_files(path) {
        thread_files.push(FixedSizeFile::open(&path).map_err(|error| read_error(name, error))?);
    }
    let mut parts: Vec<&dyn ReadAt> = vec![file];
    parts.extend(thread_files.iter().map(|part| part as &dyn ReadAt));

    let mut recording = temporary_file()?;
    if !perf_data::import(name, &parts, &mut recording)? {
        return Ok(None);
    }
    Ok(Some(FixedSizeFile::new(recording)?))
}

/// Returns the files `data.0`, `data.1` and so on, which `perf record --threads` writes beside
/// the file `data` at `header`.
fn perf_thread_files(header: &Path) -> Vec<PathBuf> {
    if !header.ends_with("data") {
        return Vec::new();
    }
    (0_u32..)
        .map(|number| header.with_file_name(format!("data.{number}")))
        .take_while(|path| path.is_file())
        .collect()
}

/// Creates a private file that has no name, and so cannot be left behind.
fn temporary_file() -> Result<File> {
    let dir = std::env::temp_dir();
    File::options()
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_TMPFILE)
        .open(&dir)
        .context(format_args!("cannot make a temporary file in {}", dir.display()))
        .map_err(|error| error.with_remedy("Set TMPDIR to a folder that can be written."))
}

/// Returns the error for an input that cannot be read, with a remedy for the common causes.
fn read_error(name: &str, source: io::Error) -> Error {
    let kind = source.kind();
    let error = Error::new(format!("cannot read {name}: {source}")).with_source(source);
    match kind {
        io::ErrorKind::PermissionDenied => error.with_remedy(
            "A recording belongs to the user who made it. Use sudo, or have it copied for you.",
        ),
        io::ErrorKind::NotFound => {
            error.with_remedy("Give -i a recording or a store, or make one with `nsrecord -a`.")
        }
        _ => error,
    }
}
