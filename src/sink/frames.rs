//! Turns a call chain's addresses into the id of a stack of (binary, offset).

use super::questions::{Binding, Questions};
use crate::format::{Encoder, Location, Step, TaskEntry, root};
use crate::records::{Sample, context, words};
use crate::symbols::{Held, Image, ImageRef, Unwinder, Unwound};
use crate::track::{Mapping, Maps};
use foldhash::HashSet;
use std::sync::Arc;

/// The kernel's default limit for a chain. One that reaches it has been cut.
const KERNEL_CHAIN_LIMIT: usize = 127;

/// Where a sample's addresses are looked up.
#[derive(Clone, Copy)]
pub struct Spaces<'a> {
    pub kernel: &'a Maps<ImageRef>,
    /// The process's serial and mappings.
    pub user: Option<(u64, &'a Maps<ImageRef>)>,
}

pub struct StackBuilder {
    pub questions: Questions,
    kernel: ImageRef,
    /// The process serials, starts and binaries of the mappings that the segment's journal has.
    announced: HashSet<(u64, u64, u32)>,
    /// Location ids, innermost first.
    locations: Vec<u32>,
    /// The last stack from its root on: each location with the stack that it ends.
    previous: Vec<(u32, u32)>,
    previous_root: u32,
    unwinder: Unwinder,
    sites: Vec<u64>,
}

impl Default for StackBuilder {
    fn default() -> Self {
        let (questions, announced, locations, previous, previous_root, unwinder, sites) =
            Default::default();
        Self {
            questions,
            kernel: Image::kernel(),
            announced,
            locations,
            previous,
            previous_root,
            unwinder,
            sites,
        }
    }
}

/// Why a copy of a stack was not unwound.
pub enum Stalled {
    Needs(Arc<Held>),
    Waiting,
}

/// The kernel's part of a chain and the user's, without markers. Each starts with an exact address.
fn split_chain(chain: &[u8]) -> (&[u8], &[u8]) {
    let part = |marker: u64| {
        let rest = words(chain)
            .position(|word| word == marker)
            .map_or(&[][..], |at| &chain[(at + 1) * 8..]);
        &rest[..words(rest)
            .position(|word| word >= context::FIRST)
            .map_or(rest.len(), |end| end * 8)]
    };
    (part(context::KERNEL), part(context::USER))
}

/// A return address can be the first byte of the next function, so a caller is looked up one byte earlier.
fn call_sites(addresses: &[u8]) -> impl Iterator<Item = u64> {
    words(addresses).enumerate().map(|(depth, address)| address.wrapping_sub(u64::from(depth > 0)))
}

impl StackBuilder {
    pub fn begin_segment(&mut self) {
        self.announced.clear();
        self.previous.clear();
        self.questions.begin_segment();
    }

    /// The stack of a chain as the kernel gave it.
    pub fn chain(
        &mut self,
        encoder: &mut Encoder,
        spaces: Spaces<'_>,
        sample: &Sample,
        chain: &[u8],
    ) -> u32 {
        let (kernel, user) = split_chain(chain);
        let end = match (kernel.len() + user.len()) / 8 {
            0 => return root::CUT,
            KERNEL_CHAIN_LIMIT => root::CUT,
            _ if user.is_empty() => root::COMPLETE,
            _ => root::OPEN,
        };
        self.stack(encoder, spaces, sample, kernel, call_sites(user), end)
    }

    /// The stack of a sample that has a copy of the user's.
    pub fn unwound(
        &mut self,
        encoder: &mut Encoder,
        spaces: Spaces<'_>,
        sample: &Sample,
        bytes: &[u8],
    ) -> Result<u32, Stalled> {
        let chain = sample.chain.of(bytes);
        let Some((_, maps)) = spaces.user else {
            return Ok(self.chain(encoder, spaces, sample, chain));
        };
        let (kernel, user) = split_chain(chain);
        let end = match self.unwinder.unwind(maps, sample.user_state.of(bytes), &mut self.sites) {
            Unwound::Needs(held) => return Err(Stalled::Needs(held)),
            Unwound::Waiting => return Err(Stalled::Waiting),
            // Go switches stacks, and deep ones do not fit in the copy.
            Unwound::LeftTheCopy
                if call_sites(user).take(self.sites.len()).eq(self.sites.iter().copied()) =>
            {
                return Ok(self.chain(encoder, spaces, sample, chain));
            }
            Unwound::LeftTheCopy => root::CUT,
            Unwound::Ended(end) => end,
        };
        let sites = std::mem::take(&mut self.sites);
        let stack = self.stack(encoder, spaces, sample, kernel, sites.iter().copied(), end);
        self.sites = sites;
        Ok(stack)
    }

    /// `end` is the root that the stack gets if all its user addresses are mapped.
    fn stack(
        &mut self,
        encoder: &mut Encoder,
        spaces: Spaces<'_>,
        sample: &Sample,
        kernel: &[u8],
        user: impl Iterator<Item = u64>,
        mut end: u32,
    ) -> u32 {
        let Self { questions, locations, announced, .. } = self;
        locations.clear();
        let mut core = None;
        for address in call_sites(kernel) {
            let other = spaces
                .kernel
                .find(address)
                .map(|mapping| questions.bind(encoder, &mapping.image, (0, 0)));
            let binding = other.as_ref().unwrap_or_else(|| {
                core.get_or_insert_with(|| questions.bind(encoder, &self.kernel, (0, 0)))
            });
            locations.push(questions.location(encoder, binding, !address));
        }
        let mut last: Option<(&Mapping<ImageRef>, Binding<'_>)> = None;
        for (depth, address) in user.enumerate() {
            if !last
                .as_ref()
                .is_some_and(|(mapping, _)| (mapping.start..mapping.end).contains(&address))
            {
                last = spaces.user.and_then(|(serial, maps)| {
                    let mapping @ &Mapping { start, end, offset, .. } = maps.find(address)?;
                    let binding = questions.bind(encoder, &mapping.image, (sample.pid, serial));
                    if announced.insert((serial, start, binding.binary)) {
                        let step =
                            Step::Map { binary: binding.binary, start, size: end - start, offset };
                        encoder.task(TaskEntry {
                            time: sample.time,
                            pid: sample.pid,
                            tid: sample.pid,
                            step,
                        });
                    }
                    Some((mapping, binding))
                });
            }
            let Some((mapping, binding)) = &last else {
                // Code without frame pointers leaves junk from here on. The sampled address itself is real.
                if depth == 0 {
                    locations
                        .push(encoder.stacks.location(Location { binary: 0, offset: address }).0);
                }
                end = root::CUT;
                break;
            };
            locations.push(questions.location(
                encoder,
                binding,
                (address - mapping.start).wrapping_add(mapping.offset),
            ));
        }
        // A stack mostly has the outer frames of the one before, and those need no lookup.
        let shared = self
            .previous
            .iter()
            .zip(locations.iter().rev())
            .take_while(|(known, location)| known.0 == **location)
            .count();
        self.previous.truncate(if std::mem::replace(&mut self.previous_root, end) == end {
            shared
        } else {
            0
        });
        for &location in locations.iter().rev().skip(self.previous.len()) {
            let caller = self.previous.last().map_or(end, |known| known.1);
            self.previous.push((location, encoder.stacks.stack(caller, location)));
        }
        self.previous.last().map_or(end, |known| known.1)
    }

    pub fn announced(&self) -> usize {
        self.announced.len()
    }
}
