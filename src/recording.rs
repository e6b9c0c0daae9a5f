//! The library's API for reading: a [`Recording`] passes each [`Sample`] to a function.

use crate::error::Result;
use crate::query::{self, Filter, Key, SampleRef, Visitor};
use crate::reader::{Inputs, Segment};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// A recording file or a store, opened for reading.
///
/// Reading needs no privilege, and nothing from the recorded host.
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

/// Counts of what a recording lacks. `nsrecord info` tells when and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Missing {
    /// Samples that were taken and not written.
    pub lost_samples: u64,
    /// Spans of time in which an unknown number of samples or names are missing.
    pub gaps: u64,
    /// Parts of the files that could not be read.
    pub damaged_parts: u64,
    /// Files that are still being written, were cut, or whose recorder was killed.
    pub unfinished_files: u64,
}

/// One sample, with its thread's command name, cgroup and namespaces as they were at that instant.
pub struct Sample<'a> {
    segment: &'a Segment,
    sample: &'a SampleRef<'a>,
}

impl Sample<'_> {
    /// Returns the event's name, as it was given to the recorder.
    pub fn event(&self) -> &str {
        self.segment.event(self.sample.event).map_or("[unknown event]", |event| &event.name)
    }

    /// Returns when it was taken, by the recorded host's wall clock.
    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.sample.wall_time.0.max(0) as u64)
    }

    /// Returns how many occurrences of the event it stands for. For `cpu-clock` these are
    /// nanoseconds.
    pub fn period(&self) -> u64 {
        self.sample.encoded.period
    }

    /// Returns how many samples it stands for. That is 1, unless a store has thinned it. Its period
    /// is then the sum of theirs, and its time is the middle of its step.
    pub fn count(&self) -> u64 {
        self.sample.count
    }

    /// Returns the value that `report -s` shows for `key`, or `None` where that is unknown or does
    /// not apply.
    pub fn get(&self, key: Key) -> Option<String> {
        key.sample_value(self.segment, self.sample).map(|value| value.to_string())
    }

    /// Returns its stack, innermost frame first: each function's name, or its binary and offset
    /// where the name is unknown.
    pub fn stack(&self) -> Vec<String> {
        self.segment
            .frames(self.sample.encoded.stack)
            .map(|location| self.segment.frame_name(location).to_string())
            .collect()
    }
}

impl Recording {
    /// Opens a recording file, a store's directory or a perf.data.
    ///
    /// A file that is still being written is read as far as it has come.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Inputs::open(&[path.as_ref().into()]).map(Self)
    }

    /// Calls `visit` with every intact sample, and returns what the recording lacks.
    ///
    /// Samples come about a second at a time, and within that second CPU by CPU.
    pub fn for_each_sample(&self, visit: impl FnMut(&Sample<'_>)) -> Result<Missing> {
        let summary = query::scan(&self.0, &Filter::default(), &mut CallbackVisitor(visit))?;
        Ok(Missing {
            lost_samples: summary.lost_samples(),
            gaps: summary.gaps.len() as u64,
            damaged_parts: summary.damage.len() as u64,
            unfinished_files: summary.unfinished_files.len() as u64,
        })
    }
}

/// A [`Visitor`] that passes each sample to the library's user.
struct CallbackVisitor<F>(F);

impl<F: FnMut(&Sample<'_>)> Visitor for CallbackVisitor<F> {
    fn on_sample(&mut self, segment: &Segment, sample: &SampleRef<'_>) -> Result<()> {
        self.0(&Sample { segment, sample });
        Ok(())
    }
}
