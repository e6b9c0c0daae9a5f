//! Telling a recording from other input, before much of that input has been read.
//!
//! A recording whose start is damaged is still one. So input that does not start as a recording is
//! refused at once only if it starts as an archive does, and otherwise after a bounded search for
//! a chunk. [`check_file`] does that for a file, and [`copy_stream`] for a pipe or a device.

use crate::error::{Error, ErrorKind, Result, ResultExt};
use crate::format::{ChunkHeader, MAGIC, MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES};
use crate::util::{ReadAt, units};
use memchr::memmem;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// How much of a file is searched for its first chunk.
const MAX_SEARCHED_FILE_BYTES: u64 = 256 << 20;
/// How much of a stream is taken without a chunk, at its start or later. It may never end.
const MAX_STREAM_BYTES_WITHOUT_CHUNK: usize = 32 << 20;
/// How long a stream that starts with something else may take to bring its first chunk.
const FIRST_CHUNK_TIMEOUT: Duration = Duration::from_secs(3);
const BLOCK_BYTES: usize = 64 << 10;

/// What the versions and byte orders of perf.data start with.
const PERF_MAGICS: [&[u8]; 4] = [b"PERFILE2", b"2ELIFREP", b"PERFFILE", b"ELIFFREP"];
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const TAR_MAGIC_OFFSET: usize = 257;

/// A format that a recording may have been packed in.
struct Packing {
    /// What completes "FILE is".
    description: &'static str,
    magic: &'static [u8],
    magic_offset: usize,
    /// The command that writes the contents of a file to standard output.
    unpack: &'static str,
}

impl Packing {
    const fn new(description: &'static str, magic: &'static [u8], unpack: &'static str) -> Self {
        Self { description, magic, magic_offset: 0, unpack }
    }
}

const PACKINGS: [Packing; 8] = [
    Packing::new("compressed with gzip", b"\x1f\x8b\x08", "gzip -dc"),
    Packing::new("compressed with zstd", ZSTD_MAGIC, "zstd -dc"),
    // pzstd starts with a skippable frame.
    Packing::new("compressed with zstd", b"\x50\x2a\x4d\x18", "zstd -dc"),
    Packing::new("compressed with xz", b"\xfd7zXZ\0", "xz -dc"),
    Packing::new("compressed with bzip2", b"BZh", "bzip2 -dc"),
    Packing::new("compressed with lz4", b"\x04\x22\x4d\x18", "lz4 -dc"),
    Packing::new("a zip archive", b"PK\x03\x04", "unzip -p"),
    Packing {
        magic_offset: TAR_MAGIC_OFFSET,
        ..Packing::new("a tar archive", b"ustar", "tar -xOf")
    },
];

/// Fails unless `file` is a recording, which may be damaged or empty, or a perf.data.
pub fn check_file(name: &str, file: &dyn ReadAt) -> Result<()> {
    let mut block = vec![0; MAGIC.len()];
    let size = file.read_at(&mut block, 0)?;
    if has_known_magic(&block[..size]) {
        return Ok(());
    }
    block.resize(MAX_PAYLOAD_BYTES + MAX_HEADER_BYTES, 0);
    let searched_bytes = file.size().min(MAX_SEARCHED_FILE_BYTES);
    for offset in (0..searched_bytes).step_by(MAX_PAYLOAD_BYTES) {
        let size = file.read_at(&mut block, offset)?;
        if offset == 0 {
            refuse_packed(name, &block[..size])?;
        }
        if has_chunk_header(&block[..size]) {
            return Ok(());
        }
    }
    Err(no_chunk_error(name, (searched_bytes < file.size()).then_some(searched_bytes)))
}

/// Copies `stream` to the file that `create` returns, and returns that file.
///
/// It fails before it creates the file if the stream is no recording and no perf.data, and later if
/// a recording turns into something else.
pub fn copy_stream(
    name: &str,
    mut stream: File,
    create: impl FnOnce() -> Result<File>,
) -> Result<File> {
    let start = read_start(name, &mut stream)?;
    let is_perf_data = PERF_MAGICS.iter().any(|magic| start.starts_with(magic));
    let mut copy = create()?;
    let mut rest = start.as_slice().chain(stream);
    let mut block = vec![0; BLOCK_BYTES];
    let mut bytes_without_chunk = 0;
    loop {
        let size = read_block(name, &mut rest, &mut block)?;
        if size == 0 {
            return Ok(copy);
        }
        bytes_without_chunk += size;
        // A header that two blocks share is missed, but the limit is that of many chunks.
        if is_perf_data || has_chunk_header(&block[..size]) {
            bytes_without_chunk = 0;
        }
        if bytes_without_chunk > MAX_STREAM_BYTES_WITHOUT_CHUNK {
            let size = units::size(MAX_STREAM_BYTES_WITHOUT_CHUNK as u64);
            let message = format!("{name} starts as a recording, but then has no frame for {size}");
            return Err(Error::of_kind(ErrorKind::InvalidData, message).with_remedy(
                "If it is a damaged recording, save it to a file, and give -i that.",
            ));
        }
        copy.write_all(&block[..size])
            .context(format_args!("cannot copy {name} to a temporary file"))
            .map_err(|error| error.with_remedy("Set TMPDIR to a folder with more room."))?;
    }
}

/// Reads and returns as much of `stream` as shows that it is a recording or a perf.data, or fails.
fn read_start(name: &str, stream: &mut File) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    Read::by_ref(stream)
        .take(MAGIC.len() as u64)
        .read_to_end(&mut start)
        .context(format_args!("cannot read {name}"))?;
    if has_known_magic(&start) {
        return Ok(start);
    }
    let deadline = Instant::now() + FIRST_CHUNK_TIMEOUT;
    let mut block = vec![0; BLOCK_BYTES];
    let mut has_chunk = false;
    let mut has_ended = false;
    while start.len() < MAX_STREAM_BYTES_WITHOUT_CHUNK && wait_for_input(stream, deadline) {
        let searched_bytes = start.len().saturating_sub(MAX_HEADER_BYTES);
        let size = read_block(name, stream, &mut block)?;
        start.extend(&block[..size]);
        has_chunk |= has_chunk_header(&start[searched_bytes..]);
        has_ended = size == 0;
        let is_decided = if start.starts_with(ZSTD_MAGIC) {
            start.len() > MAX_PAYLOAD_BYTES + MAX_HEADER_BYTES
        } else {
            has_chunk || find_packing(&start).is_some()
        };
        if is_decided || has_ended {
            break;
        }
    }
    refuse_packed(name, &start)?;
    if !has_chunk {
        return Err(no_chunk_error(name, (!has_ended).then_some(start.len() as u64)));
    }
    Ok(start)
}

/// Returns whether `stream` can be read without waiting beyond `deadline`.
fn wait_for_input(stream: &File, deadline: Instant) -> bool {
    let Some(left) = deadline.checked_duration_since(Instant::now()) else { return false };
    let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
    // After an error, the read tells what is wrong.
    poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)], timeout) != Ok(0)
}

fn read_block(name: &str, stream: &mut impl Read, block: &mut [u8]) -> Result<usize> {
    loop {
        match stream.read(block) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.context(format_args!("cannot read {name}")),
        }
    }
}

/// Returns whether the first bytes of an input are those of a recording, which may be cut within
/// them, or of a perf.data.
fn has_known_magic(first_bytes: &[u8]) -> bool {
    MAGIC.starts_with(first_bytes) || PERF_MAGICS.contains(&first_bytes)
}

fn has_chunk_header(bytes: &[u8]) -> bool {
    memmem::find_iter(bytes, &MAGIC).any(|offset| ChunkHeader::parse(&bytes[offset..]).is_some())
}

/// Returns the format that an input with this `start` is packed in, if any.
fn find_packing(start: &[u8]) -> Option<&'static Packing> {
    // A recording that has lost its first header starts with a payload, which is a zstd frame.
    if start.starts_with(ZSTD_MAGIC)
        && let Ok(size) = zstd::zstd_safe::find_frame_compressed_size(start)
        && ChunkHeader::parse(&start[size..]).is_some()
    {
        return None;
    }
    PACKINGS.iter().find(|packing| {
        start.get(packing.magic_offset..).is_some_and(|bytes| bytes.starts_with(packing.magic))
    })
}

/// Fails if an input with this `start` is compressed or an archive.
fn refuse_packed(name: &str, start: &[u8]) -> Result<()> {
    let Some(Packing { description, unpack, .. }) = find_packing(start) else { return Ok(()) };
    let message = format!("{name} is not a recording: it is {description}");
    Err(Error::of_kind(ErrorKind::InvalidData, message).with_remedy(format!(
        "Unpack it first, or read it with `{unpack} FILE | nsrecord report -i -`."
    )))
}

/// Returns the error for an input without a chunk. `searched_bytes` is `None` if that was all of
/// it.
fn no_chunk_error(name: &str, searched_bytes: Option<u64>) -> Error {
    let mut message = format!("{name} is not a recording: it holds no frame of nsrecord's");
    let mut remedy =
        String::from("Give -i a file that nsrecord or perf wrote, or a store's folder.");
    if let Some(bytes) = searched_bytes {
        message += &format!(" in its first {}", units::size(bytes));
        remedy += " If only its start is damaged, cut that off with `tail -c`.";
    }
    Error::of_kind(ErrorKind::InvalidData, message).with_remedy(remedy)
}
