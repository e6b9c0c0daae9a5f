//! The library's way to read.

use crate::convert::import;
use crate::error::Result;
use crate::query::{Filter, Hit, Inputs, Key, Segment, Visitor, scan};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// A recording file or a store, opened for reading. This needs no privilege, and nothing from the recorded host.
///
/// ```no_run
/// use nsrecord::{Key, Recording};
///
/// let mut samples = std::collections::BTreeMap::new();
/// let missing = Recording::open("out.bin")?.for_each_sample(|sample| {
///     *samples.entry(sample.get(Key::Cgroup)).or_insert(0) += 1;
/// })?;
/// println!("{samples:?}, and {} lost", missing.lost_samples);
/// # Ok::<(), nsrecord::Error>(())
/// ```
pub struct Recording(Inputs);

/// What a recording lacks. `nsrecord info` tells when and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Missing {
    /// Samples that were taken and not written.
    pub lost_samples: u64,
    /// Times in which an unknown number of samples or names are missing.
    pub gaps: u64,
    /// Parts of the files that could not be read.
    pub damaged_parts: u64,
    /// Files that are still being written, were cut, or whose recorder was killed.
    pub unfinished_files: u64,
}

/// One sample, with what its thread was at that instant.
pub struct Sample<'a> {
    segment: &'a Segment,
    hit: &'a Hit<'a>,
}

impl Sample<'_> {
    /// The event's name, as it was given to the recorder.
    pub fn event(&self) -> &str {
        self.segment.event(self.hit.event).map_or("[unknown event]", |event| &event.name)
    }

    /// When it was taken, by the recorded host's wall clock.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.hit.wall.max(0) as u64)
    }

    /// How many occurrences it stands for. For `cpu-clock` these are nanoseconds.
    pub fn period(&self) -> u64 {
        self.hit.row.period
    }

    /// The value that `report -s` shows for `key`, or `None` where that is unknown or does not apply.
    pub fn get(&self, key: Key) -> Option<String> {
        let Self { segment, hit } = *self;
        key.of_sample(
            segment,
            segment.context(hit.row.context),
            hit.cpu,
            segment.leaf(hit.row.stack),
        )
        .map(|value| value.to_string())
    }

    /// Its stack, innermost first: each function's name, or its binary and offset where that is unknown.
    pub fn stack(&self) -> Vec<String> {
        self.segment
            .frames(self.hit.row.stack)
            .map(|location| self.segment.frame_name(location).to_string())
            .collect()
    }
}

struct Callback<F>(F);

impl<F: FnMut(&Sample<'_>)> Visitor for Callback<F> {
    fn sample(&mut self, segment: &Segment, hit: &Hit<'_>) -> Result<()> {
        self.0(&Sample { segment, hit });
        Ok(())
    }
}

impl Recording {
    /// Opens a file, a store's folder or a perf.data. One that is still being written is read as far as it has come.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Inputs::open(&[path.as_ref().into()], import::convert).map(Self)
    }

    /// Calls `visit` with every intact sample. They come about a second at a time, and within that CPU by CPU.
    pub fn for_each_sample(&self, visit: impl FnMut(&Sample<'_>)) -> Result<Missing> {
        let findings = scan(&self.0, &Filter::default(), &mut Callback(visit))?;
        Ok(Missing {
            lost_samples: findings.lost_samples(),
            gaps: findings.gaps.len() as u64,
            damaged_parts: findings.damage.len() as u64,
            unfinished_files: findings.unfinished.len() as u64,
        })
    }
}
