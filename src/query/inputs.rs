//! Finds the files to read, and the time that each covers.

use crate::error::{Context, Error, Result};
use crate::format::{self, ReadAt, Scanner};
use crate::symbols::DebugFolders;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A file as long as it was when it was opened, so that one that grows is read to a fixed end.
pub struct FileSource {
    file: File,
    size: u64,
}

impl FileSource {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl ReadAt for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let wanted =
            buffer.len().min(self.size.saturating_sub(offset).try_into().unwrap_or(usize::MAX));
        let mut done = 0;
        while done < wanted {
            match self.file.read_at(&mut buffer[done..wanted], offset + done as u64) {
                Ok(0) => break,
                Ok(size) => done += size,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // A bad sector is damage like any other, and must not hide what follows it.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                    buffer[done..wanted].fill(0);
                    done = wanted;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(done)
    }
}

pub type Source = Arc<dyn ReadAt + Send + Sync>;

enum Place {
    /// A store's file, which is opened when its turn comes. There can be more of them than may be open.
    Stored(PathBuf),
    Open(Source),
}

pub struct Input {
    pub name: String,
    /// The earliest and latest Unix time in it, if it has any frame.
    pub span: Option<(i64, i64)>,
    /// Which of the given paths it came from, if that is a store.
    pub store: Option<usize>,
    place: Place,
}

impl Input {
    /// `None` if the file has expired from its store meanwhile.
    pub fn open(&self) -> Result<Option<Source>> {
        match &self.place {
            Place::Open(source) => Ok(Some(source.clone())),
            Place::Stored(path) => match File::open(path).and_then(FileSource::new) {
                Ok(source) => Ok(Some(Arc::new(source))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(unreadable(&self.name, &error)),
            },
        }
    }

    fn new(name: String, place: Place, store: Option<usize>) -> Result<Self> {
        let mut input = Self { name, span: None, store, place };
        let Some(source) = input.open()? else { return Ok(input) };
        input.span = format::sealed_span(&*source);
        let mut scanner = Scanner::new(&*source);
        if input.span.is_none() {
            while let Some(segment) =
                scanner.next_segment().map_err(|error| unreadable(&input.name, &error))?
            {
                let (first, last) = segment.wall_span();
                input.span = Some(
                    input.span.map_or((first, last), |span| (span.0.min(first), span.1.max(last))),
                );
            }
        }
        // What is left of a recording that was cut or damaged in its first frame is still one, with nothing in it.
        let mut start = [0; 8];
        let size = source.read_at(&mut start, 0)?;
        if input.span.is_none() && store.is_none() && !format::MAGIC.starts_with(&start[..size]) {
            return Err(Error::new(format!(
                "{} is not a recording: it holds no frame of nsrecord's",
                input.name
            ))
            .remedy("Give -i a file that nsrecord or perf wrote, or a store's folder."));
        }
        Ok(input)
    }
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    let failure = Error::new(format!("cannot read {name}: {error}"));
    match error.kind() {
        io::ErrorKind::PermissionDenied => failure.remedy(
            "A recording belongs to the user who made it. Use sudo, or have it copied for you.",
        ),
        io::ErrorKind::NotFound => {
            failure.remedy("Give -i a recording or a store, or make one with `nsrecord -a`.")
        }
        _ => failure,
    }
}

/// A private file that has no name, and so cannot be left behind.
pub fn scratch_file() -> Result<File> {
    let folder = std::env::temp_dir();
    let file = File::options()
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_TMPFILE)
        .open(&folder);
    file.context(format_args!("cannot make a temporary file in {}", folder.display()))
        .map_err(|error| error.remedy("Set TMPDIR to a folder that can be written."))
}

/// Writes the recording that some files of another format stand for. Gives false if they are not of that format.
pub type Converter = fn(&str, &[&dyn ReadAt], &mut dyn Write) -> Result<bool>;

/// The files that `perf record --threads` writes beside the one at `path`.
fn perf_siblings(path: &Path) -> impl Iterator<Item = PathBuf> {
    let numbered = (0..).map(|number: u32| path.with_file_name(format!("data.{number}")));
    numbered.take_while(|sibling| path.ends_with("data") && sibling.is_file())
}

/// The files of one query, oldest first.
#[derive(Default)]
pub struct Inputs {
    pub files: Vec<Input>,
    /// Where names that the files lack may be found.
    pub debug_folders: Option<Arc<DebugFolders>>,
    pub has_converted: bool,
}

impl Inputs {
    /// Each path is a file, a store's folder or `-`.
    pub fn open(paths: &[PathBuf], convert: Converter) -> Result<Self> {
        let mut inputs = Self::default();
        for (index, path) in paths.iter().enumerate() {
            match path.join("data") {
                _ if path == Path::new("-") || !path.is_dir() => inputs.add_file(path, convert)?,
                header if perf_siblings(&header).next().is_some() => {
                    inputs.add_file(&header, convert)?
                }
                _ => inputs.add_store(path, index)?,
            }
        }
        inputs.files.sort_by_key(|input| input.span.map_or(i64::MAX, |span| span.0));
        Ok(inputs)
    }

    pub fn add_source(&mut self, name: String, source: Source) -> Result<()> {
        self.files.push(Input::new(name, Place::Open(source), None)?);
        Ok(())
    }

    fn add_file(&mut self, path: &Path, convert: Converter) -> Result<()> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let opened = if is_stdin {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let mut file = opened.map_err(|error| unreadable(&name, &error))?;
        if file.is_terminal() {
            return Err(Error::usage(format!("{name} is a terminal"))
                .remedy("Pipe a recording in, or give -i a file."));
        }
        // Names can come after the samples that need them, so a pipe is read twice, from a copy.
        if !file.metadata()?.is_file() {
            let mut copy = scratch_file()?;
            io::copy(&mut file, &mut copy)
                .context(format_args!("cannot copy {name} to a temporary file"))?;
            file = copy;
        }
        let mut parts = vec![FileSource::new(file)?];
        let mut start = [0; format::MAGIC.len()];
        if parts[0].read_at(&mut start, 0)? == start.len() && start != format::MAGIC {
            for sibling in perf_siblings(path) {
                parts.push(
                    File::open(sibling)
                        .and_then(FileSource::new)
                        .map_err(|error| unreadable(&name, &error))?,
                );
            }
            let mut converted = scratch_file()?;
            if convert(
                &name,
                &parts.iter().map(|part| part as &dyn ReadAt).collect::<Vec<_>>(),
                &mut converted,
            )? {
                (parts[0], self.has_converted) = (FileSource::new(converted)?, true);
                self.debug_folders = Some(DebugFolders::new(Vec::new())?.into());
            }
        }
        self.add_source(name, Arc::new(parts.swap_remove(0)))
    }

    fn add_store(&mut self, folder: &Path, index: usize) -> Result<()> {
        let name = folder.display().to_string();
        let entries = fs::read_dir(folder)
            .map_err(|error| unreadable(&name, &error))?
            .flatten()
            .map(|entry| entry.path());
        let mut paths: Vec<PathBuf> = entries
            .filter(|path| path.extension().is_some_and(|ending| ending == "bin") && path.is_file())
            .collect();
        if paths.is_empty() {
            return Err(Error::new(format!("{name} holds no recordings (*.bin)")).remedy(format!(
                "Record there with `nsrecord -a --dir {name}`, or give -i another path."
            )));
        }
        paths.sort();
        for path in paths {
            self.files.push(Input::new(
                path.display().to_string(),
                Place::Stored(path),
                Some(index),
            )?);
        }
        Ok(())
    }

    /// The earliest and latest Unix time in all of them.
    pub fn span(&self) -> Option<(i64, i64)> {
        self.files.iter().filter_map(|input| input.span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }
}
