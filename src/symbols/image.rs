//! What a mapping maps.

use crate::format::BinaryKey;
use crate::format::entries::binary_kind;
use crate::host::MapsLine;
use crate::track::Mapping;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

#[derive(Debug)]
pub struct Image {
    pub path: Box<[u8]>,
    pub kind: u8,
    key: BinaryKey,
}

impl Image {
    fn new(path: &[u8], kind: u8, inode: u64) -> Arc<Self> {
        let mut hasher = DefaultHasher::new();
        path.hash(&mut hasher);
        Arc::new(Self { path: path.into(), kind, key: (hasher.finish(), inode) })
    }

    pub fn kernel(name: &[u8]) -> Arc<Self> {
        Self::new(name, binary_kind::KERNEL, 0)
    }

    pub fn mapping(line: MapsLine<'_>) -> Mapping<Arc<Self>> {
        let MapsLine { start, end, offset, file, path } = line;
        if file.inode == 0 && path != b"[vdso]" {
            return Mapping { start, end, offset: start, image: Self::new(b"[jit]", binary_kind::JIT, 0) };
        }
        Mapping { start, end, offset, image: Self::new(path, binary_kind::FILE, file.inode) }
    }

    #[inline]
    pub fn key(&self) -> BinaryKey {
        self.key
    }
}
