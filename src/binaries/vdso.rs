//! The vDSO, which has no file. The kernel gives every 64-bit process the same one.

use super::Elf;
use crate::error::ResultExt;
use crate::host::PidDir;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;

/// A copy of this process's own vDSO.
pub struct Vdso {
    pub elf: Elf,
    pub bytes: Vec<u8>,
}

impl Vdso {
    /// Returns the vDSO, which the first call reads from `/proc/self`.
    pub fn get() -> Option<&'static Self> {
        static VDSO: LazyLock<Option<Vdso>> = LazyLock::new(|| {
            let bytes = read_own_vdso().ok_or_debug("cannot read the vDSO")?;
            Some(Vdso { elf: Elf::parse(&bytes).ok()?, bytes })
        });
        VDSO.as_ref()
    }
}

fn read_own_vdso() -> io::Result<Vec<u8>> {
    let mut range = None;
    PidDir::open(Path::new("/proc/self"))?.for_each_mapping(|mapping| {
        if mapping.path == b"[vdso]" {
            range.get_or_insert(mapping.start..mapping.end);
        }
    })?;
    let range = range.ok_or(io::ErrorKind::NotFound)?;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}
