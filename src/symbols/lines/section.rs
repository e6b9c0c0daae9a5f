//! [`SectionReader`], the `gimli` reader of a DWARF section that stays in its file.
//!
//! A plain section is read a page at a time, so its size costs no memory. A compressed one cannot
//! be read from the middle, and is unpacked whole.

use super::LineResult;
use super::file_access::{FileAccess, Page};
use crate::binaries::elf::Section;
use crate::binaries::{Elf, read_exact};
use crate::format::records::LineError;
use crate::util::{ReadAt, uint_from_le};
use gimli::{LittleEndian, ReaderOffsetId};
use std::borrow::Cow;
use std::fmt;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

/// The longest string that is read.
const MAX_STRING_BYTES: usize = 1 << 20;
/// How much is unpacked between two checks of the limits.
const UNPACK_STEP_BYTES: u64 = 256 << 10;
/// The largest window of zstd's is 2 to this power, which is more than any linker uses.
const MAX_ZSTD_WINDOW_LOG: u32 = 25;

enum Codec {
    Zlib,
    Zstd,
}

/// The header of a compressed section.
struct Compression {
    codec: Codec,
    header_size: u64,
    unpacked_size: u64,
}

/// Where a file has one DWARF section, and in what form.
pub struct StoredSection {
    range: Range<u64>,
    compression: Option<Compression>,
}

impl StoredSection {
    /// Finds the section with a name such as `.debug_info`. One that is missing is empty.
    pub fn find(elf: &Elf, file: &dyn ReadAt, name: &str) -> LineResult<Self> {
        let plain = elf.section(name);
        let Some(section) = plain.or_else(|| elf.section(&name.replacen('.', ".z", 1))) else {
            return Ok(Self { range: 0..0, compression: None });
        };
        let end = section.offset.checked_add(section.size).filter(|&end| end <= file.size());
        let range = section.offset..end.ok_or(LineError::MALFORMED)?;
        let compression = if plain.is_none() {
            Some(read_gnu_header(file, section).ok_or(LineError::MALFORMED)?)
        } else if section.is_compressed {
            Some(read_elf_header(elf, file, section).ok_or(LineError::MALFORMED)?)
        } else {
            None
        };
        Ok(Self { range, compression })
    }

    /// Returns the memory that its reader will take.
    pub fn unpacked_size(&self) -> u64 {
        self.compression.as_ref().map_or(0, |compression| compression.unpacked_size)
    }

    /// Returns a reader of all of it. The caller must have checked [`Self::unpacked_size`].
    pub fn open(&self, file: &dyn ReadAt, access: &Arc<FileAccess>) -> LineResult<SectionReader> {
        let contents = match &self.compression {
            Some(compression) => {
                let bytes = self.unpack(compression, file, access)?;
                Contents::Unpacked(Arc::new(Page { start: 0, bytes }))
            }
            None => Contents::InFile(self.range.clone()),
        };
        let end = match &contents {
            Contents::Unpacked(page) => page.bytes.len(),
            Contents::InFile(range) => (range.end - range.start) as usize,
        };
        let source = Arc::new(Source { contents, access: access.clone() });
        Ok(SectionReader { source, start: 0, end, page: None, units: None })
    }

    fn unpack(
        &self,
        compression: &Compression,
        file: &dyn ReadAt,
        access: &FileAccess,
    ) -> LineResult<Vec<u8>> {
        let rest = self.range.start + compression.header_size..self.range.end;
        let packed = PackedBytes { file, access, rest };
        let mut decoder: Box<dyn Read> = match compression.codec {
            Codec::Zlib => Box::new(flate2::read::ZlibDecoder::new(packed)),
            Codec::Zstd => {
                let mut decoder = zstd::Decoder::new(packed).or(Err(LineError::MALFORMED))?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).or(Err(LineError::MALFORMED))?;
                Box::new(decoder)
            }
        };
        let mut bytes = Vec::new();
        let size = compression.unpacked_size as usize;
        bytes.try_reserve_exact(size).or(Err(LineError::TOO_LARGE))?;
        while bytes.len() < size {
            access.check()?;
            let done = bytes.len();
            bytes.resize(size.min(done + UNPACK_STEP_BYTES as usize), 0);
            decoder.read_exact(&mut bytes[done..]).or(Err(LineError::MALFORMED))?;
        }
        Ok(bytes)
    }
}

/// Reads the header of a `.zdebug` section: `ZLIB`, and the size as a big-endian number.
fn read_gnu_header(file: &dyn ReadAt, section: &Section) -> Option<Compression> {
    let header = read_exact(file, section.offset, 12, section.size).ok()?;
    let unpacked_size = u64::from_be_bytes(header.strip_prefix(b"ZLIB")?.try_into().ok()?);
    Some(Compression { codec: Codec::Zlib, header_size: 12, unpacked_size })
}

/// Reads the `Chdr` of a section that has `SHF_COMPRESSED`. It is three words: type, size and
/// alignment.
fn read_elf_header(elf: &Elf, file: &dyn ReadAt, section: &Section) -> Option<Compression> {
    let word = if elf.is_64_bit { 8 } else { 4 };
    let header_size = 3 * word as u64;
    let header = read_exact(file, section.offset, header_size, section.size).ok()?;
    let codec = match uint_from_le(&header[..4]) {
        1 => Codec::Zlib,
        2 => Codec::Zstd,
        _ => return None,
    };
    Some(Compression { codec, header_size, unpacked_size: uint_from_le(&header[word..2 * word]) })
}

/// The compressed bytes of a section, as a stream.
struct PackedBytes<'a> {
    file: &'a dyn ReadAt,
    access: &'a FileAccess,
    rest: Range<u64>,
}

impl Read for PackedBytes<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A stream can be long and still unpack to nothing.
        self.access.check().or(Err(io::ErrorKind::TimedOut))?;
        let size = buffer.len().min((self.rest.end - self.rest.start) as usize);
        let count = self.file.read_at(&mut buffer[..size], self.rest.start)?;
        self.rest.start += count as u64;
        Ok(count)
    }
}

enum Contents {
    InFile(Range<u64>),
    Unpacked(Arc<Page>),
}

/// What all readers of one section share.
struct Source {
    contents: Contents,
    access: Arc<FileAccess>,
}

impl Source {
    fn page_at(&self, position: usize) -> gimli::Result<Arc<Page>> {
        match &self.contents {
            Contents::Unpacked(page) => Ok(page.clone()),
            Contents::InFile(range) => self.access.page(range, position).or(Err(gimli::Error::Io)),
        }
    }
}

/// A range of a section, which is read from its front.
#[derive(Clone)]
pub struct SectionReader {
    source: Arc<Source>,
    start: usize,
    end: usize,
    /// The page that was last read from.
    page: Option<Arc<Page>>,
    /// See [`Self::with_only_units`].
    units: Option<Arc<[usize]>>,
}

impl SectionReader {
    /// Returns a reader of `.debug_info` that has only its first unit, and those at the sorted
    /// offsets `units`. All keep their offsets, so references between them stay valid.
    ///
    /// `addr2line` parses the header of every unit that it sees, which for a large program takes
    /// gigabytes. `gimli` splits each unit off this reader, which then skips to the next of these.
    pub fn with_only_units(&self, units: Arc<[usize]>) -> Self {
        Self { units: Some(units), ..self.clone() }
    }

    /// Returns a reader of the same section that has no bytes.
    pub fn emptied(&self) -> Self {
        Self { end: self.start, ..self.clone() }
    }

    /// Returns the position after the next `size` bytes, if it has as many.
    #[inline]
    fn position_after(&self, size: usize) -> gimli::Result<usize> {
        if size > self.end - self.start {
            return Err(gimli::Error::UnexpectedEof(ReaderOffsetId(self.start as u64)));
        }
        Ok(self.start + size)
    }

    /// Returns the bytes from its front to the end of their page. It must not be empty.
    fn front(&mut self) -> gimli::Result<&[u8]> {
        let has_front = |page: &Arc<Page>| self.start.wrapping_sub(page.start) < page.bytes.len();
        let page = match self.page.take().filter(has_front) {
            Some(page) => page,
            None => self.source.page_at(self.start)?,
        };
        let page = self.page.insert(page);
        let end = page.bytes.len().min(self.end - page.start);
        Ok(&page.bytes[self.start - page.start..end])
    }

    #[cold]
    fn read_across_pages(&mut self, mut buffer: &mut [u8]) -> gimli::Result<()> {
        while !buffer.is_empty() {
            let count = io::Write::write(&mut buffer, self.front()?).or(Err(gimli::Error::Io))?;
            self.start += count;
        }
        Ok(())
    }
}

impl fmt::Debug for SectionReader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SectionReader({}..{})", self.start, self.end)
    }
}

impl gimli::Reader for SectionReader {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, size: usize) -> gimli::Result<()> {
        self.end = self.position_after(size)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start - base.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    /// It serves only for the text of errors, which is never shown.
    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let mut rest = Self { end: self.end.min(self.start + MAX_STRING_BYTES), ..self.clone() };
        while rest.start < rest.end {
            let front = rest.front()?;
            let found = memchr::memchr(byte, front);
            let searched = found.unwrap_or(front.len());
            self.source.access.count(searched + 1).or(Err(gimli::Error::Io))?;
            rest.start += searched;
            if found.is_some() {
                return Ok(rest.start - self.start);
            }
        }
        Err(gimli::Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, size: usize) -> gimli::Result<()> {
        self.start = self.position_after(size)?;
        Ok(())
    }

    fn split(&mut self, size: usize) -> gimli::Result<Self> {
        let end = self.position_after(size)?;
        // Parsed tables keep such parts, which must not keep their pages in memory.
        let source = self.source.clone();
        let part = Self { source, start: self.start, end, page: None, units: None };
        self.start = match &self.units {
            Some(units) => {
                let next = units.get(units.partition_point(|&unit| unit < end));
                next.map_or(self.end, |&unit| unit.min(self.end))
            }
            None => end,
        };
        Ok(part)
    }

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len().min(MAX_STRING_BYTES)];
        self.clone().read_slice(&mut bytes)?;
        Ok(bytes.into())
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        let text = String::from_utf8(self.to_slice()?.into_owned());
        text.map(Cow::from).or(Err(gimli::Error::BadUtf8))
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Ok(crate::util::text::from_bytes(&self.to_slice()?).into_owned().into())
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> gimli::Result<()> {
        let end = self.position_after(buffer.len())?;
        self.source.access.count(buffer.len()).or(Err(gimli::Error::Io))?;
        if let Some(page) = &self.page
            && let Some(from) = self.start.checked_sub(page.start)
            && let Some(bytes) = page.bytes.get(from..from + buffer.len())
        {
            buffer.copy_from_slice(bytes);
            self.start = end;
            return Ok(());
        }
        self.read_across_pages(buffer)
    }
}
