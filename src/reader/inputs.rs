//! Finding the files of a query, and the time that each covers.
//!
//! [`Inputs::open`] turns the paths of `-i` into one [`Input`] for each file. A perf.data is
//! imported into a temporary recording here, so nothing after this module knows of that format.

use super::namespace_ordinals::NamespaceOrdinals;
use super::outline::{HostName, SegmentOutline, read_outlines};
use super::{PlannedSegment, Progress, probe, supersede};
use crate::error::{Error, ErrorKind, Result, ResultExt};
use crate::format::{self, SegmentId};
use crate::model::{TimeSpan, UnixNs};
use crate::symbols::{DebugDirs, DebugNeeds};
use crate::util::ReadAt;
use crate::{perf_data, store, sys};
use foldhash::{HashMap, HashSet};
use nix::sys::resource::Resource;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// A store that changes during each of this many listings is read as the last one has it.
const MAX_LISTINGS: usize = 20;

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

/// Where the bytes of an [`Input`] are.
#[derive(Clone)]
enum InputLocation {
    /// In a store's file. It is read up to the size that it first had, so that all passes over it
    /// see the same.
    Stored {
        path: PathBuf,
        size: u64,
        /// An open file can be read after it has been thinned or has expired. But a store can have
        /// more files than a process may keep open, and the others are opened when they are read.
        open: Option<InputReader>,
    },
    Open(InputReader),
}

/// One recording file.
#[derive(Clone)]
pub struct Input {
    /// What messages call it: its path, or `standard input`.
    pub name: String,
    /// The time that it covers, or `None` if it has no data.
    pub span: Option<TimeSpan<UnixNs>>,
    pub segments: Arc<[SegmentOutline]>,
    location: InputLocation,
}

impl Input {
    fn new(name: String, location: InputLocation) -> Result<Self> {
        let mut input = Self { name, span: None, segments: Arc::default(), location };
        if let Some(file) = input.open()? {
            let segments = read_outlines(&*file).map_err(|error| read_error(&input.name, error))?;
            input.span = segments.iter().map(|segment| segment.span).reduce(TimeSpan::union);
            input.segments = segments.into();
        }
        Ok(input)
    }

    /// Returns its bytes, or `None` if the file has expired from its store since it was listed.
    pub fn open(&self) -> Result<Option<InputReader>> {
        match &self.location {
            InputLocation::Open(file) | InputLocation::Stored { open: Some(file), .. } => {
                Ok(Some(file.clone()))
            }
            InputLocation::Stored { path, size, .. } => match File::open(path) {
                Ok(file) => Ok(Some(Arc::new(FixedSizeFile { file, size: *size }))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(read_error(&self.name, error)),
            },
        }
    }

    /// Returns whether it was listed in a store, and not named by the user.
    pub fn is_in_store(&self) -> bool {
        matches!(self.location, InputLocation::Stored { .. })
    }
}

/// The files of one query, oldest first.
#[derive(Default)]
pub struct Inputs {
    files: Vec<Input>,
    debug_dirs: Option<Arc<DebugDirs>>,
    needs_lines: bool,
    shows_progress: bool,
    frame_view: super::FrameView,
    /// The recording that each distinct perf.data was converted to.
    imports: HashMap<Fingerprint, InputReader>,
    namespace_ordinals: OnceLock<Arc<NamespaceOrdinals>>,
}

impl Inputs {
    /// Opens `paths`. Each is a recording, a store's directory, a perf.data, or `-` for stdin.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut inputs = Self::default();
        for path in paths {
            let perf_header = path.join("data");
            if is_stdin(path) || !path.is_dir() {
                inputs.add_file(path)?;
            } else if !perf_thread_files(&perf_header).is_empty() {
                inputs.add_file(&perf_header)?;
            } else {
                inputs.add_store(path)?;
            }
        }
        inputs.files.sort_by_key(|input| input.span.map_or(UnixNs::MAX, |span| span.from));
        Ok(inputs)
    }

    /// Appends a recording that is open already, or is in memory.
    pub fn add_reader(&mut self, name: String, reader: InputReader) -> Result<()> {
        self.files.push(Input::new(name, InputLocation::Open(reader))?);
        self.namespace_ordinals.take();
        Ok(())
    }

    /// Sets where to look for the function names that the files lack.
    pub fn set_debug_dirs(&mut self, debug_dirs: DebugDirs) {
        self.debug_dirs = Some(Arc::new(debug_dirs));
    }

    /// Says what the command shows, and allows debug files to be downloaded for that.
    ///
    /// Without this call, only names are looked for, and only in the reader's own files.
    pub fn set_debug_needs(&mut self, needs: DebugNeeds) -> Result<()> {
        self.needs_lines = needs == DebugNeeds::Lines;
        let debug_dirs = match &self.debug_dirs {
            Some(debug_dirs) => debug_dirs.clone(),
            None => Arc::new(DebugDirs::new(Vec::new())?),
        };
        if debug_dirs.enable_downloads() {
            self.debug_dirs = Some(debug_dirs);
        }
        Ok(())
    }

    /// Sets whether a long scan shows its progress, if standard error is a terminal.
    pub fn set_shows_progress(&mut self, shows_progress: bool) {
        self.shows_progress = shows_progress && io::stderr().is_terminal();
    }

    /// Returns the progress of a scan of `plan`.
    pub fn start_progress(&self, plan: &[PlannedSegment]) -> Progress {
        Progress::new(plan.iter().map(PlannedSegment::size).sum(), self.shows_progress)
    }

    /// Sets which frames stacks are read with.
    pub fn set_frame_view(&mut self, view: super::FrameView) {
        self.frame_view = view;
    }

    /// Returns which frames stacks are read with.
    pub fn frame_view(&self) -> super::FrameView {
        self.frame_view
    }

    /// Has lines looked for in the reader's own files, without any download.
    pub fn use_local_lines(&mut self) {
        self.needs_lines = true;
    }

    /// Returns whether the lines that the files lack are to be looked for.
    pub fn needs_lines(&self) -> bool {
        self.needs_lines
    }

    /// Takes the files of `newer` in place of its own. The debug directories and their cache stay,
    /// and so do the namespaces' ordinals, which are slow to find, unless there is a new run.
    #[cfg(feature = "top")]
    pub fn replace_files(&mut self, newer: Self) {
        if !self.namespace_ordinals().has_runs_of(&newer.files) {
            self.namespace_ordinals.take();
        }
        self.files = newer.files;
        self.imports = newer.imports;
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
        !self.imports.is_empty()
    }

    /// Returns the span from the earliest time in any file to the latest.
    pub fn span(&self) -> Option<TimeSpan<UnixNs>> {
        self.files.iter().filter_map(|input| input.span).reduce(TimeSpan::union)
    }

    /// Returns the span from the earliest time of the hosts that are wanted to their latest.
    pub fn span_of_hosts(&self, is_wanted: impl Fn(&HostName) -> bool) -> Option<TimeSpan<UnixNs>> {
        let wanted = self.segments().filter(|segment| is_wanted(&segment.host));
        wanted.map(|segment| segment.span).reduce(TimeSpan::union)
    }

    /// Returns whether its segments are of more than one of the hosts that are wanted.
    pub fn has_several_hosts(&self, is_wanted: impl Fn(&HostName) -> bool) -> bool {
        let known = self.segments().map(|segment| &segment.host).filter(|host| host.is_some());
        let mut hosts = known.filter(|host| is_wanted(host));
        let first = hosts.next();
        hosts.any(|host| Some(host) != first)
    }

    /// Returns the numbering of the namespaces in all files.
    pub(super) fn namespace_ordinals(&self) -> Arc<NamespaceOrdinals> {
        self.namespace_ordinals.get_or_init(|| NamespaceOrdinals::new(&self.files).into()).clone()
    }

    /// Returns what the inputs have of each resolution, if they are the store of one host.
    pub fn reach(&self) -> Option<store::Reach> {
        if !self.files.iter().all(Input::is_in_store) || self.has_several_hosts(|_| true) {
            return None;
        }
        let superseded = self.superseded_segments();
        let mut reach = store::Reach::default();
        for segment in self.segments().filter(|segment| !superseded.contains(&segment.id)) {
            reach.add(segment.step(), segment.span, segment.bytes.end - segment.bytes.start);
            reach.limits = segment.store_limits.or(reach.limits);
        }
        Some(reach)
    }

    /// Returns the segments that are not to be read, because another one has their samples.
    pub fn superseded_segments(&self) -> HashSet<SegmentId> {
        supersede::superseded(self.segments())
    }

    /// Returns the outlines of all segments, by file.
    pub fn segments(&self) -> impl Iterator<Item = &SegmentOutline> + Clone {
        self.files.iter().flat_map(|input| input.segments.iter())
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let name =
            if is_stdin(path) { "standard input".into() } else { path.display().to_string() };
        let file = open_seekable(path, &name)?;
        let Some(Import { source, recording }) = import_perf_data(&file, path, &name)? else {
            return self.add_reader(name, Arc::new(file));
        };
        // A perf.data holds no function names, so they come from the reader's own binaries.
        self.set_debug_dirs(DebugDirs::new(Vec::new())?);
        // Two conversions of one file can differ in the order of their definitions. So the first
        // stands in for later ones, and a scan finds that their chunks are the same.
        let recording = self.imports.entry(source).or_insert(Arc::new(recording)).clone();
        self.add_reader(name, recording)
    }

    fn add_store(&mut self, dir: &Path) -> Result<()> {
        let name = dir.display().to_string();
        let files = self.open_store(dir).map_err(|error| read_error(&name, error))?;
        if files.is_empty() {
            let message = format!("{name} holds no recordings (*.bin)");
            return Err(Error::of_kind(ErrorKind::NotFound, message).with_remedy(format!(
                "Record there with `nsrecord -a --dir {name}`, or give -i another path."
            )));
        }
        for (path, open) in files {
            let name = path.display().to_string();
            // If the file has expired already, a scan says so.
            let size = open
                .as_ref()
                .map_or_else(|| path.metadata().map_or(0, |it| it.len()), |it| it.size());
            self.files.push(Input::new(name, InputLocation::Stored { path, size, open })?);
        }
        Ok(())
    }

    /// Returns the files that a store had at one moment, and opens as many as the process can spare.
    ///
    /// A listing can miss both a thinned file and its sources. So it counts once the next is the same.
    fn open_store(&self, dir: &Path) -> io::Result<Vec<(PathBuf, Option<InputReader>)>> {
        let file_limit = sys::raise_limit(Resource::RLIMIT_NOFILE) as usize;
        let spare_files = (file_limit / 3).saturating_sub(self.files.len());
        let mut paths = store::list_recordings(dir)?;
        let mut opened: HashMap<PathBuf, InputReader> = HashMap::default();
        for _ in 0..MAX_LISTINGS {
            for path in &paths {
                if opened.len() < spare_files
                    && !opened.contains_key(path)
                    && let Ok(file) = FixedSizeFile::open(path)
                {
                    opened.insert(path.clone(), Arc::new(file));
                }
            }
            let earlier = std::mem::replace(&mut paths, store::list_recordings(dir)?);
            if earlier == paths {
                break;
            }
        }
        Ok(paths.into_iter().map(|path| (path.clone(), opened.remove(&path))).collect())
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Opens `path` for reading at any offset, and fails if it is no recording and no perf.data.
///
/// A pipe is copied to a temporary file, because names can come after the samples that need them.
fn open_seekable(path: &Path, name: &str) -> Result<FixedSizeFile> {
    let opened = if is_stdin(path) {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    let file = opened.map_err(|error| read_error(name, error))?;
    if file.is_terminal() {
        return Err(Error::usage(format!("{name} is a terminal"))
            .with_remedy("Pipe a recording in, or give -i a file."));
    }
    if !file.metadata()?.is_file() {
        return Ok(FixedSizeFile::new(probe::copy_stream(name, file, temporary_file)?)?);
    }
    let file = FixedSizeFile::new(file)?;
    probe::check_file(name, &file)?;
    Ok(file)
}

/// A perf.data that has been converted to a temporary recording.
struct Import {
    source: Fingerprint,
    recording: FixedSizeFile,
}

/// The size and the CRC-32 of the files of a perf.data, which tell it from others.
#[derive(PartialEq, Eq, Hash)]
struct Fingerprint {
    size: u64,
    checksum: u32,
}

impl Fingerprint {
    fn of(parts: &[&dyn ReadAt]) -> io::Result<Self> {
        let mut hasher = crc32fast::Hasher::new();
        let mut block = vec![0; 64 << 10];
        for part in parts {
            for offset in (0..part.size()).step_by(block.len()) {
                let size = part.read_at(&mut block, offset)?;
                hasher.update(&block[..size]);
            }
        }
        Ok(Self { size: parts.iter().map(|part| part.size()).sum(), checksum: hasher.finalize() })
    }
}

/// Converts `file` to a temporary recording, or returns `None` if it is no perf.data.
fn import_perf_data(file: &FixedSizeFile, path: &Path, name: &str) -> Result<Option<Import>> {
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
    if !perf_data::import(name, &parts, file.file.metadata().ok().as_ref(), &mut recording)? {
        return Ok(None);
    }
    Ok(Some(Import { source: Fingerprint::of(&parts)?, recording: FixedSizeFile::new(recording)? }))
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
pub fn temporary_file() -> Result<File> {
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
pub(super) fn read_error(name: &str, source: io::Error) -> Error {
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
