//! Finding the [`UnwindRule`] for an address of a process.

use super::arch::vdso_signal_rule;
use super::recent_cache::RecentCache;
use super::rule::UnwindRule;
use super::{Blocked, Prerequisite, UnwindTable, UnwindTables};
use crate::attributed::AttributedSample;
use crate::binaries::{ImageKind, ImageRef, Vdso};
use crate::model::Truncation;
use crate::track::Mapping;
use gimli::UnwindContext;
use std::sync::Arc;

/// The size of a generation of cached rules, which is just below one at which its table doubles.
const RULES_PER_GENERATION: usize = 14_000;

/// An instruction in a binary.
#[derive(PartialEq, Eq, Hash)]
struct RuleKey {
    content_hash: u64,
    offset: u64,
}

/// The vDSO's code, with its table.
struct VdsoTable {
    code: &'static [u8],
    table: UnwindTable,
}

impl VdsoTable {
    fn rule_at(&self, offset: u64, context: &mut UnwindContext<usize>) -> Option<UnwindRule> {
        let signal_rule = vdso_signal_rule(self.code, offset).map(UnwindRule::Cfi);
        signal_rule.or_else(|| self.table.rule_at(self.table.address_of(offset)?, context))
    }
}

/// The source of rules, with a cache of those that were used lately.
pub struct Rules {
    tables: Arc<UnwindTables>,
    vdso: Option<VdsoTable>,
    cache: RecentCache<RuleKey, UnwindRule>,
    context: UnwindContext<usize>,
}

impl Rules {
    /// Creates it on `tables`. Without `vdso`, it has no rules for that.
    pub fn new(tables: Arc<UnwindTables>, vdso: Option<&'static Vdso>) -> Self {
        Self {
            tables,
            vdso: vdso.map(|Vdso { elf, bytes }| VdsoTable {
                code: bytes,
                table: UnwindTable::load(elf, bytes),
            }),
            cache: RecentCache::new(RULES_PER_GENERATION),
            context: UnwindContext::new(),
        }
    }

    /// Returns another source of the same rules, with an empty cache.
    pub fn fresh_copy(&self) -> Self {
        Self::new(self.tables.clone(), self.vdso.as_ref().and_then(|_| Vdso::get()))
    }

    /// Returns how far the return address is above the stack pointer at `pc`, by the machine code.
    pub fn frame_size(
        &self,
        sample: &AttributedSample<'_>,
        mapping: &Mapping<ImageRef>,
        pc: u64,
    ) -> Result<Option<u32>, Blocked> {
        match mapping.image.state_at(sample.time).pin_result {
            Some(Ok(binary)) => {
                self.tables.frame_sizes.get(binary, mapping.offset_of(pc), sample.time)
            }
            _ => Ok(None),
        }
    }

    /// Returns the rule for the address `pc` in one of the mappings of `sample`.
    #[inline]
    pub fn get(
        &mut self,
        sample: &AttributedSample<'_>,
        mapping: &Mapping<ImageRef>,
        pc: u64,
    ) -> Result<&UnwindRule, Blocked> {
        if let Some(pin) = Prerequisite::claim_pin(sample.attribution.task.id, mapping) {
            return Err(Blocked::Needs(pin));
        }
        let image = mapping.image.state_at(sample.time);
        let binary = match (image.pin_result, &mapping.image.kind) {
            (Some(Ok(binary)), _) => Some(binary),
            (_, ImageKind::Vdso) => None,
            (_, ImageKind::Jit { .. }) => return Ok(&UnwindRule::Jit),
            _ => return Ok(&UnwindRule::Missing(Truncation::UNREADABLE_BINARY)),
        };
        let offset = mapping.offset_of(pc);
        self.cache.get_or_try_insert(RuleKey { content_hash: image.content_hash, offset }, || {
            match binary {
                Some(binary) => self.tables.rule_at(binary, offset, sample.time, &mut self.context),
                None => {
                    let rule =
                        self.vdso.as_ref().and_then(|vdso| vdso.rule_at(offset, &mut self.context));
                    Ok(rule.unwrap_or(UnwindRule::Missing(Truncation::NO_UNWIND_RULE)))
                }
            }
        })
    }
}
