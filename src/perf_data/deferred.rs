//! Joining samples to the user's parts of their callchains, where the kernel has deferred those.
//!
//! With `perf record --call-graph fp,defer`, a sample has a cookie in their place. They follow in a
//! record of their own when the task returns to user code, which can be minutes later and on
//! another CPU. So the first pass collects them all.

use crate::model::Tid;
use crate::records::{
    Callchain, Cursor, RawSample, SampleFields, SampleFormat, callchain_marker, words,
};
use foldhash::HashMap;
use indexmap::IndexSet;

/// Beyond this, further records are left out, and their samples have incomplete stacks.
const MAX_BYTES: usize = 64 << 20;
/// About what an entry takes in either table, beside the addresses.
const ENTRY_BYTES: usize = 48;

/// One entry of one thread into the kernel.
#[derive(PartialEq, Eq, Hash)]
struct KernelEntry {
    /// `None` if the file's records do not say.
    tid: Option<Tid>,
    cookie: u64,
}

/// The deferred callchains of one perf.data.
#[derive(Default)]
pub struct DeferredCallchains {
    /// The addresses of each callchain that differs from the others.
    callchains: IndexSet<Box<[u8]>>,
    indices: HashMap<KernelEntry, usize>,
    size: usize,
}

fn records_have_tids(format: &SampleFormat) -> bool {
    format.sample_id_all && format.has_any(SampleFields::TID)
}

impl DeferredCallchains {
    /// Adds the CALLCHAIN_DEFERRED record with this body. Returns `None` if it is left out.
    pub fn add(&mut self, format: &SampleFormat, body: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(body);
        let cookie = cursor.u64()?;
        let depth = cursor.u64()?;
        let addresses = cursor.take_words(depth)?;
        let tid = if records_have_tids(format) { Some(cursor.task()?.tid) } else { None };
        if self.size > MAX_BYTES {
            return None;
        }
        let (index, is_new) = self.callchains.insert_full(addresses.into());
        self.size += ENTRY_BYTES + if is_new { ENTRY_BYTES + addresses.len() } else { 0 };
        self.indices.insert(KernelEntry { tid, cookie }, index);
        Some(())
    }

    /// Returns the whole callchain of `sample`, if it has a cookie whose record was added.
    pub fn join(&self, format: &SampleFormat, sample: &RawSample<'_>) -> Option<Vec<u8>> {
        let cookie = Callchain(sample.callchain).deferred_cookie()?;
        let tid = records_have_tids(format).then_some(sample.task.tid);
        let addresses = &self.callchains[*self.indices.get(&KernelEntry { tid, cookie })?];
        let mut callchain = sample.callchain[..sample.callchain.len() - 16].to_vec();
        if words(addresses).next() != Some(callchain_marker::USER) {
            callchain.extend(callchain_marker::USER.to_ne_bytes());
        }
        callchain.extend(addresses);
        Some(callchain)
    }
}
