//! Turns a call chain's addresses into the id of a stack of (binary, offset).

use super::ImageRef;
use crate::format::entries::binary_kind;
use crate::format::{Encoder, Location, Step, TaskEntry, root};
use crate::records::{Sample, context, words};
use crate::symbols::Image;
use crate::track::{Mapping, Maps};
use foldhash::HashSet;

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
    kernel: ImageRef,
    /// The process serials and starts of the mappings that the segment's journal has.
    announced: HashSet<(u64, u64, u32)>,
    /// Location ids, innermost first.
    locations: Vec<u32>,
}

impl Default for StackBuilder {
    fn default() -> Self {
        Self { kernel: Image::kernel(b"[kernel.kallsyms]"), announced: HashSet::default(), locations: Vec::new() }
    }
}

/// The kernel's part of a chain and the user's, without markers. Each starts with an exact address.
pub fn split_chain(chain: &[u8]) -> (&[u8], &[u8]) {
    let part = |marker: u64| {
        let rest = words(chain).position(|word| word == marker).map_or(&[][..], |at| &chain[(at + 1) * 8..]);
        &rest[..words(rest).position(|word| word >= context::FIRST).map_or(rest.len(), |end| end * 8)]
    };
    (part(context::KERNEL), part(context::USER))
}

/// A return address can be the first byte of the next function, so a caller is looked up one byte earlier.
pub fn call_sites(addresses: &[u8]) -> impl Iterator<Item = u64> {
    words(addresses).enumerate().map(|(depth, address)| address.wrapping_sub(u64::from(depth > 0)))
}

impl StackBuilder {
    pub fn begin_segment(&mut self) {
        self.announced.clear();
    }

    /// The stack of a chain as the kernel gave it.
    pub fn chain(&mut self, encoder: &mut Encoder, spaces: Spaces<'_>, sample: &Sample, chain: &[u8]) -> u32 {
        let (kernel, user) = split_chain(chain);
        let end = match (kernel.len() + user.len()) / 8 {
            0 => return root::CUT,
            KERNEL_CHAIN_LIMIT => root::CUT,
            _ if user.is_empty() => root::COMPLETE,
            _ => root::OPEN,
        };
        self.stack(encoder, spaces, sample, kernel, call_sites(user), end)
    }

    /// `end` is the root that the stack gets if all its user addresses are mapped.
    pub fn stack(
        &mut self,
        encoder: &mut Encoder,
        spaces: Spaces<'_>,
        sample: &Sample,
        kernel: &[u8],
        user: impl Iterator<Item = u64>,
        mut end: u32,
    ) -> u32 {
        self.locations.clear();
        let mut core = 0;
        for address in call_sites(kernel) {
            let (binary, image) = match spaces.kernel.find(address) {
                Some(Mapping { image, .. }) => (encoder.binary(image.key(), image.kind, &image.path), image),
                None => {
                    if core == 0 {
                        core = encoder.binary(self.kernel.key(), binary_kind::KERNEL, &self.kernel.path);
                    }
                    (core, &self.kernel)
                }
            };
            let _ = image;
            self.locations.push(encoder.stacks.location(Location { binary, offset: !address }).0);
        }
        let mut last: Option<(&Mapping<ImageRef>, u32)> = None;
        for (depth, address) in user.enumerate() {
            if !last.is_some_and(|(mapping, _)| (mapping.start..mapping.end).contains(&address)) {
                last = spaces.user.and_then(|(serial, maps)| {
                    maps.find(address).map(|mapping| (mapping, self.announce(encoder, sample, serial, mapping)))
                });
            }
            let Some((mapping, binary)) = last else {
                // Code without frame pointers leaves junk from here on. The sampled address itself is real.
                if depth == 0 {
                    self.locations.push(encoder.stacks.location(Location { binary: 0, offset: address }).0);
                }
                end = root::CUT;
                break;
            };
            let offset = (address - mapping.start).wrapping_add(mapping.offset);
            self.locations.push(encoder.stacks.location(Location { binary, offset }).0);
        }
        self.locations.iter().rfold(end, |caller, &location| encoder.stacks.stack(caller, location))
    }

    /// Gives the mapping's binary, and notes the mapping in the journal the first time.
    #[inline]
    fn announce(&mut self, encoder: &mut Encoder, sample: &Sample, serial: u64, mapping: &Mapping<ImageRef>) -> u32 {
        let Mapping { start, end, offset, ref image } = *mapping;
        let binary = encoder.binary(image.key(), image.kind, &image.path);
        if self.announced.insert((serial, start, binary)) {
            encoder.task(TaskEntry {
                time: sample.time,
                pid: sample.pid,
                tid: sample.pid,
                step: Step::Map { binary, start, size: end - start, offset },
            });
        }
        binary
    }

    pub fn announced(&self) -> usize {
        self.announced.len()
    }
}
