//! The store of `--dir DIR`: a directory of recordings that rotate, are thinned, and expire.
//!
//! - `layout` knows the names of its files, for the recorder and for readers.
//! - A [`Retention`] says when a file ends and when it is removed.
//! - `schedule` says which files are thinned next, and `thinning` has a [`Thinner`] do that.
//! - The [`StoreWriter`] is the recorder's [`Output`](crate::sink::Output), and holds the lock.
//! - A [`Reach`] tells a reader how far back it goes.

mod layout;
mod lock;
mod reach;
mod retention;
mod schedule;
mod thinning;
mod writer;

pub use layout::list_recordings;
pub use reach::Reach;
pub use retention::Retention;
pub use thinning::{ThinJob, Thinned, Thinner};
pub use writer::StoreWriter;
