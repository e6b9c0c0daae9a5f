//! The [`Output`] of `nsrecord top`, which keeps the end of a recording in memory.

use super::{Output, Rotation};
use crate::error::Result;
use crate::format::EncodedChunks;
use crate::util::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const ROTATION: Rotation = Rotation { max_age: Duration::from_secs(20), max_bytes: 16 << 20 };

/// A store in memory that keeps only its last few files. Its clones share them.
#[derive(Clone)]
pub struct MemoryStore {
    /// Oldest first.
    files: Arc<Mutex<VecDeque<Arc<Vec<u8>>>>>,
    max_files: usize,
}

impl MemoryStore {
    /// Creates a store that keeps at least the last `history`, unless its files fill up early.
    pub fn new(history: Duration) -> Self {
        // The oldest and the newest file each lie only partly in that time.
        let max_files = (history.as_secs() / ROTATION.max_age.as_secs()) as usize + 2;
        Self { files: Arc::default(), max_files }
    }

    /// Returns its files as they are now, oldest first.
    pub fn files(&self) -> Vec<Arc<Vec<u8>>> {
        lock(&self.files).iter().cloned().collect()
    }
}

impl Output for MemoryStore {
    fn write(&mut self, chunks: &EncodedChunks, starts_file: bool) -> Result<()> {
        let mut files = lock(&self.files);
        match files.back_mut() {
            Some(file) if !starts_file => Arc::make_mut(file).extend(&chunks.bytes),
            _ => files.push_back(chunks.bytes.clone().into()),
        }
        if files.len() > self.max_files {
            files.pop_front();
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn rotation(&self) -> Option<Rotation> {
        Some(ROTATION)
    }
}
