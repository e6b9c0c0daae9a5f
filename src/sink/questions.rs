//! Collects the places in code that samples hit for the first time, and stores the names that come back.

use crate::clock::SECOND;
use crate::format::entries::{BinaryDetails, Unnamed, binary_kind};
use crate::format::{Encoder, Location};
use crate::symbols::{Answer, ImageRef, JitCode, Source, Subject};
use crate::track::Tracker;
use foldhash::HashMap;
use std::sync::Arc;

/// A new binary makes all of a process's stacks new, so code that keeps changing does not get one each second.
const SHORTEST_EPOCH: u64 = 5 * SECOND;

/// Which functions are at these offsets of a binary of this segment?
#[derive(Debug)]
pub struct Question {
    pub segment: u64,
    pub binary: u32,
    pub subject: Subject,
    pub offsets: Vec<u64>,
}

#[derive(Default)]
struct Asked {
    /// The starts and ends of the functions that the segment has, sorted. JIT code has none, since it changes.
    named: Vec<(u64, u64)>,
    /// What was last written.
    details: Option<BinaryDetails>,
    unanswered: u32,
}

/// A process with JIT code. Once some of that is replaced, later samples go to a new binary: a new epoch.
struct Jit {
    code: Arc<JitCode>,
    epoch: u64,
    epoch_began: u64,
    has_changed: bool,
    /// Its binary in this segment and epoch, or zero.
    binary: u32,
}

#[derive(Default)]
pub struct Questions {
    /// By binary. They keep files open, so they go as soon as they are asked.
    unasked: HashMap<u32, (Subject, Vec<u64>)>,
    asked: HashMap<u32, Asked>,
    /// By process serial.
    jits: HashMap<u64, Jit>,
    /// How many offsets have been asked about, and how many of them have a name.
    pub counts: (u64, u64),
    /// Set when an answer says that the kernel's modules have changed.
    pub has_new_modules: bool,
}

/// A mapping's binary in the segment, with what is needed to ask about it.
pub struct Binding<'a> {
    pub binary: u32,
    image: &'a ImageRef,
    capture: Option<&'a crate::symbols::Capture>,
}

impl Questions {
    pub fn begin_segment(&mut self) {
        self.unasked.clear();
        self.asked.clear();
        self.jits.values_mut().for_each(|jit| jit.binary = 0);
    }

    /// `process` is the pid and serial of the one that was sampled.
    #[inline]
    pub fn bind<'a>(
        &mut self,
        encoder: &mut Encoder,
        image: &'a ImageRef,
        process: (u32, u64),
    ) -> Binding<'a> {
        let (key, capture) = image.identify();
        let Source::Jit { pid, home } = &image.source else {
            return Binding {
                binary: encoder.binary(key, image.kind(), &image.path),
                image,
                capture,
            };
        };
        let jit = self.jits.entry(process.1).or_insert_with(|| {
            let code = JitCode::new(process.0, home.get().filter(|_| *pid == process.0).cloned());
            Jit { code, epoch: 0, epoch_began: 0, has_changed: false, binary: 0 }
        });
        if jit.binary == 0 {
            jit.binary = encoder.binary((process.1, jit.epoch), binary_kind::JIT, &image.path);
        }
        // Even without new places, its map is read again, to learn whether known ones have changed.
        self.unasked
            .entry(jit.binary)
            .or_insert_with(|| (Subject::Jit(jit.code.clone()), Vec::new()));
        Binding { binary: jit.binary, image, capture }
    }

    /// The id of a location, which is asked about if it is new.
    #[inline]
    pub fn location(&mut self, encoder: &mut Encoder, binding: &Binding<'_>, offset: u64) -> u32 {
        let (id, is_new) = encoder.stacks.location(Location { binary: binding.binary, offset });
        if is_new {
            let subject =
                || (Subject::Image(binding.image.clone(), binding.capture.cloned()), Vec::new());
            self.unasked.entry(binding.binary).or_insert_with(subject).1.push(offset);
        }
        id
    }

    /// What there is to ask. A perf map gets a last reading when its process or the segment ends.
    pub fn take(
        &mut self,
        segment: u64,
        tracker: &Tracker<ImageRef>,
        ends_segment: bool,
    ) -> Vec<Question> {
        self.jits.retain(|&serial, jit| {
            let is_running = tracker.is_running(jit.code.pid(), serial);
            if jit.binary != 0 && (ends_segment || !is_running) {
                self.unasked
                    .entry(jit.binary)
                    .or_insert_with(|| (Subject::Jit(jit.code.clone()), Vec::new()));
            }
            is_running
        });
        let question = |(binary, (subject, mut offsets)): (u32, (Subject, Vec<u64>))| {
            let (asked, count) = (self.asked.entry(binary).or_default(), offsets.len() as u64);
            offsets.retain(|&offset| {
                asked.named[..asked.named.partition_point(|range| range.0 <= offset)]
                    .last()
                    .is_none_or(|range| range.1 <= offset)
            });
            self.counts = (self.counts.0 + count, self.counts.1 + count - offsets.len() as u64);
            (!offsets.is_empty() || matches!(subject, Subject::Jit(_))).then(|| {
                asked.unanswered += 1;
                Question { segment, binary, subject, offsets }
            })
        };
        self.unasked.drain().filter_map(question).collect()
    }

    /// Stores the answer to a question about this segment's `binary`.
    pub fn absorb(&mut self, encoder: &mut Encoder, binary: u32, answer: Answer, time: u64) {
        let Some(asked) = self.asked.get_mut(&binary) else { return };
        asked.unanswered = asked.unanswered.saturating_sub(1);
        self.counts.1 += answer.named;
        let mut details = BinaryDetails { binary, ..answer.details };
        if let Some(earlier) = asked.details.clone().filter(|_| details.build_id.is_empty()) {
            details = BinaryDetails {
                unnamed: details.unnamed,
                has_late_names: details.has_late_names || earlier.has_late_names,
                ..earlier
            };
        }
        if asked.details.as_ref() != Some(&details) {
            encoder.define(asked.details.insert(details));
        }
        if answer.is_lasting && !answer.functions.is_empty() {
            asked.named.extend(
                answer
                    .functions
                    .iter()
                    .map(|function| (function.start, function.start.saturating_add(function.size))),
            );
            asked.named.sort();
        }
        encoder.functions(binary, answer.functions);
        match self.jits.values_mut().find(|jit| jit.binary == binary) {
            Some(jit) => {
                jit.has_changed |= answer.has_changed;
                if jit.has_changed && jit.epoch_began + SHORTEST_EPOCH <= time {
                    (jit.epoch, jit.epoch_began, jit.has_changed, jit.binary) =
                        (jit.epoch + 1, time, false, 0);
                }
            }
            None => self.has_new_modules |= answer.has_changed,
        }
    }

    /// Says of each binary that is still unanswered that its names are missing for that reason.
    pub fn give_up(&mut self, encoder: &mut Encoder) {
        for (binary, asked) in self.asked.drain().filter(|(_, asked)| asked.unanswered > 0) {
            encoder.define(&BinaryDetails {
                binary,
                unnamed: Unnamed::STALLED,
                ..asked.details.unwrap_or_default()
            });
        }
    }
}
