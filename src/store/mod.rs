//! The store of `--dir DIR`: a directory of recordings that rotate, and expire by size and age.
//!
//! - `layout` knows the names of its files, for the recorder and for readers.
//! - A [`Retention`] says when a file ends and when it is removed.
//! - The [`StoreWriter`] is the recorder's [`Output`](crate::sink::Output), and holds the lock.

mod layout;
mod lock;
mod retention;
mod writer;

pub use layout::list_recordings;
pub use retention::Retention;
pub use writer::StoreWriter;
