//! Decides which build id a mapping has, and answers the transcriber's questions about binaries.
//!
//! perf lists build ids by path, and reads them when it ends. For a container that has gone by then, it takes
//! those of the host's files at the same paths. So an id counts only where nothing speaks against it.

use crate::format::entries::{KERNEL_NAME, Unnamed, binary_kind};
use crate::host::MapsLine;
use crate::records::FileId;
use crate::symbols::{
    Answer, Image, ImageRef, KernelNames, Library, Source, Subject, inode_and_build_id,
};
use crate::track::Mapping;
use foldhash::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const MOST_PATHS: usize = 100_000;

#[derive(Default)]
pub struct Binaries {
    pub listed: HashMap<Vec<u8>, Vec<Vec<u8>>>,
    /// Whether the recording is from the reader's own host.
    pub is_local: bool,
    /// The processes that had gone when perf ended.
    pub exited: HashSet<u32>,
    /// The file at each path, or `None` if there were several.
    files: HashMap<Vec<u8>, Option<FileId>>,
    decided: HashMap<(Vec<u8>, FileId, bool), Vec<u8>>,
    /// What turns the recording's kernel addresses into those of the running kernel, if that is the same build.
    kernel_shift: Option<u64>,
    kernel: KernelNames,
}

impl Binaries {
    /// Must be told of all mappings before it is asked about one.
    pub fn note(&mut self, path: &[u8], file: FileId) {
        if let Some(known) = self.files.get_mut(path) {
            *known = known.filter(|&known| known == file);
        } else if self.files.len() < MOST_PATHS {
            self.files.insert(path.into(), Some(file));
        }
    }

    fn decide(&self, path: &[u8], file: FileId, was_out_of_reach: bool) -> Option<Vec<u8>> {
        let listed = self.listed.get(path)?;
        match (
            inode_and_build_id(OsStr::from_bytes(path).as_ref())
                .filter(|(_, id)| listed.contains(id)),
            &listed[..],
        ) {
            (Some((inode, id)), _) if inode == file.inode => Some(id),
            _ if was_out_of_reach => None,
            (Some(_), _) if self.is_local && file.inode != 0 => None,
            (_, [only]) if self.files.get(path) == Some(&Some(file)) => Some(only.clone()),
            _ => None,
        }
    }

    /// `own_id` is one that the record itself carries.
    pub fn mapping(
        &mut self,
        (pid, is_contained): (u32, bool),
        line: MapsLine<'_>,
        own_id: Option<&[u8]>,
    ) -> Mapping<ImageRef> {
        let mapping = Image::mapping(pid, line);
        if mapping.image.kind() == binary_kind::JIT {
            return mapping;
        }
        let key = (line.path.to_vec(), line.file, is_contained && self.exited.contains(&pid));
        let id = own_id.map(Vec::from).or_else(|| self.decided.get(&key).cloned()).unwrap_or_else(
            || {
                let id = self.decide(line.path, line.file, key.2).unwrap_or_default();
                self.decided.extend((self.decided.len() < MOST_PATHS).then(|| (key, id.clone())));
                id
            },
        );
        Mapping {
            image: Image::new(line.path, Source::Recorded(id.clone()), (line.file, id)),
            ..mapping
        }
    }

    /// Gives the mapping of a module. The kernel's own has the name and the address of a symbol instead.
    pub fn kernel_mapping(
        &mut self,
        line: MapsLine<'_>,
        own_id: Option<&[u8]>,
    ) -> Option<Mapping<ImageRef>> {
        let MapsLine { start, end, offset, path, .. } = line;
        let Some(symbol) = path.strip_prefix(KERNEL_NAME) else {
            let name = path.rsplit(|&byte| byte == b'/').next()?;
            let module = name
                .windows(3)
                .position(|part| part == b".ko")
                .map(|end| [b"[", &name[..end], b"]"].concat());
            let image = Image::new(
                module.as_deref().unwrap_or(name),
                Source::Kernel { module: Some(start) },
                start,
            );
            return Some(Mapping { start, end, offset: start, image });
        };
        let id = own_id.or_else(|| Some(self.listed.get(KERNEL_NAME)?.first()?))?;
        if !id.is_empty() && id == KernelNames::build_id() && offset != 0 {
            self.kernel_shift =
                KernelNames::address_of(symbol).map(|address| address.wrapping_sub(offset));
        }
        None
    }

    fn kernel_answer(&mut self, offsets: &[u64]) -> Result<Answer, Unnamed> {
        let (shift, text) = (self.kernel_shift.ok_or(Unnamed::NO_BINARY)?, self.kernel.text()?);
        // Offsets are inverted addresses, so they move the other way.
        let mut here: Vec<u64> = offsets
            .iter()
            .map(|offset| offset.wrapping_sub(shift))
            .filter(|offset| text.contains(&!offset))
            .collect();
        here.sort_unstable();
        let mut answer = Library::of_kernel(&mut self.kernel, None, &here)?;
        answer
            .functions
            .iter_mut()
            .for_each(|function| function.start = function.start.wrapping_add(shift));
        answer
            .details
            .loads
            .iter_mut()
            .for_each(|load| load.address = load.address.wrapping_sub(shift));
        Ok(answer)
    }

    /// Files get only their build ids here. Their names are looked up when the result is read.
    pub fn answer(&mut self, subject: &Subject, offsets: &[u64]) -> Answer {
        let Subject::Image(image, _) = subject else { return Answer::failed(Unnamed::NO_PERF_MAP) };
        match &image.source {
            Source::Recorded(id) => Answer::recorded(id),
            Source::Kernel { module: None } => {
                self.kernel_answer(offsets).unwrap_or_else(Answer::failed)
            }
            &Source::Generated { start, size } => {
                Answer::generated(&image.path, start, size, offsets)
            }
            _ => Answer::failed(Unnamed::NO_BINARY),
        }
    }
}
