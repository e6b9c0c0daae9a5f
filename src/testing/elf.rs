//! ELF files for unit tests: built by hand, or by the C compiler that links the tests themselves.

use crate::format::Function;
use crate::records::{bytes_of, pack_u32s};
use object::elf::{Machine, SHT_PROGBITS, SHT_STRTAB, SectionType};
use std::process::Command;
use tempfile::NamedTempFile;

const HEADER_BYTES: usize = 64;

struct SectionSpec {
    name: &'static str,
    kind: SectionType,
    address: u64,
    is_code: bool,
    link: u32,
    bytes: Vec<u8>,
}

/// A builder of a 64-bit ELF file that has only sections.
pub struct ElfBuilder {
    machine: Machine,
    entry: u64,
    sections: Vec<SectionSpec>,
}

impl ElfBuilder {
    pub fn new(machine: Machine) -> Self {
        Self { machine, entry: 0, sections: Vec::new() }.section("", SectionType(0), 0, &[])
    }

    pub fn entry(self, entry: u64) -> Self {
        Self { entry, ..self }
    }

    /// Adds a section of code at `address`.
    pub fn code(mut self, name: &'static str, address: u64, bytes: &[u8]) -> Self {
        let bytes = bytes.into();
        self.sections.push(SectionSpec {
            name,
            kind: SHT_PROGBITS,
            address,
            is_code: true,
            link: 0,
            bytes,
        });
        self
    }

    pub fn data(self, name: &'static str, bytes: &[u8]) -> Self {
        self.section(name, SHT_PROGBITS, 0, bytes)
    }

    /// Adds a section whose `sh_link` is the earlier section named `linked`.
    pub fn linked(self, name: &'static str, kind: SectionType, linked: &str, bytes: &[u8]) -> Self {
        let link = self.sections.iter().position(|section| section.name == linked).unwrap();
        self.section(name, kind, link as u32, bytes)
    }

    fn section(mut self, name: &'static str, kind: SectionType, link: u32, bytes: &[u8]) -> Self {
        self.sections.push(SectionSpec {
            name,
            kind,
            address: 0,
            is_code: false,
            link,
            bytes: bytes.into(),
        });
        self
    }

    pub fn build(self) -> Vec<u8> {
        const SHF_EXECINSTR: u64 = 4;
        let mut names: String =
            self.sections.iter().map(|section| format!("{}\0", section.name)).collect();
        names.push_str(".shstrtab\0");
        let Self { machine, entry, sections } =
            self.section(".shstrtab", SHT_STRTAB, 0, names.as_bytes());

        let mut file = vec![0; HEADER_BYTES];
        let mut section_headers = Vec::new();
        let mut name_offset = 0;
        for SectionSpec { name, kind, address, is_code, link, bytes } in &sections {
            let flags = if *is_code { SHF_EXECINSTR } else { 0 };
            let [offset, size] = [file.len() as u64, bytes.len() as u64];
            section_headers.extend([
                pack_u32s(name_offset, kind.0),
                flags,
                *address,
                offset,
                size,
                (*link).into(),
                8,
                0,
            ]);
            name_offset += name.len() as u32 + 1;
            file.extend(bytes);
            file.resize(file.len().next_multiple_of(8), 0);
        }

        let count = sections.len() as u16;
        let mut header = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
        header.extend([2, machine.0, 1, 0].map(u16::to_le_bytes).as_flattened());
        header.extend(bytes_of([entry, 0, file.len() as u64]));
        header.extend([0, 0, 64, 56, 0, 64, count, count - 1].map(u16::to_le_bytes).as_flattened());
        file[..HEADER_BYTES].copy_from_slice(&header);
        file.extend(bytes_of(section_headers));
        file
    }
}

/// Runs a program that must succeed, and returns its output.
pub fn run(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Compiles C `source` to a shared library.
pub fn compile_library(source: &str, flags: &[&str]) -> NamedTempFile {
    let source_file = NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&source_file, source).unwrap();
    let library = NamedTempFile::new().unwrap();
    let paths = [source_file.path().to_str().unwrap(), "-o", library.path().to_str().unwrap()];
    run("cc", &[&["-shared", "-fPIC"], flags, &paths].concat());
    library
}

/// Returns `START..END NAME` with the numbers in hexadecimal, or `-` for no function.
pub fn describe(function: Option<Function>) -> String {
    let Some(Function { start, size, name }) = function else { return "-".into() };
    format!("{start:x}..{:x} {}", start + size, String::from_utf8_lossy(&name))
}
