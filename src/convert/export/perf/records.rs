//! The kernel's records, as perf expects them.

use super::header::padded;
use crate::convert::perf_data::MISC_MMAP_BUILD_ID;
use crate::format::entries::Namespace;
use crate::records::{Header, bytes_of, kind, misc, pair};
use crate::track::Mapping;

/// In a FORK, it keeps perf from copying the parent's mappings.
const MISC_FORK_EXEC: u16 = 1 << 13;
const OUT_OF_LINE_CODE: u32 = 2;

/// A pid and a tid.
pub type TaskId = (u32, u32);

#[derive(Default)]
pub struct Records {
    pub bytes: Vec<u8>,
    /// Of the records that are added.
    pub time: u64,
}

impl Records {
    fn add(&mut self, kind: u32, misc: u16, (pid, tid): TaskId, words: &[u64], rest: &[u8]) {
        let trailer = bytes_of([pair(pid, tid), self.time, 0, 1]);
        self.bytes.extend(Header::wrap(
            kind,
            misc,
            &[&bytes_of(words.iter().copied()), rest, &trailer].concat(),
        ));
    }

    pub fn fork(&mut self, task: TaskId, parent: TaskId) {
        self.add(
            kind::FORK,
            MISC_FORK_EXEC,
            task,
            &[pair(task.0, parent.0), pair(task.1, parent.1), self.time],
            &[],
        );
    }

    pub fn comm(&mut self, task: TaskId, name: &[u8], is_exec: bool) {
        self.add(
            kind::COMM,
            if is_exec { misc::COMM_EXEC } else { 0 },
            task,
            &[pair(task.0, task.1)],
            &padded(name),
        );
    }

    pub fn namespaces(&mut self, task: TaskId, members: &[Namespace]) {
        let count = Namespace::KINDS.len() as u32;
        let link = |kind: u32| {
            members
                .iter()
                .find(|member| member.kind == kind)
                .map_or([0, 0], |member| [member.dev, member.inode])
        };
        self.add(
            kind::NAMESPACES,
            0,
            task,
            &[pair(task.0, task.1), count.into()],
            &bytes_of((0..count).flat_map(link)),
        );
    }

    pub fn cgroup(&mut self, id: u64, path: &[u8]) {
        self.add(kind::CGROUP, 0, (0, 0), &[id], &padded(path));
    }

    pub fn map<I>(
        &mut self,
        task: TaskId,
        mode: u16,
        mapping: &Mapping<I>,
        path: &[u8],
        build_id: &[u8],
    ) {
        const READ_AND_EXECUTE: u32 = 5;
        const PRIVATE: u32 = 2;
        let mut rest = [&[build_id.len() as u8, 0, 0, 0], build_id].concat();
        rest.resize(24, 0);
        rest.extend(bytes_of([pair(READ_AND_EXECUTE, PRIVATE)]).into_iter().chain(padded(path)));
        let words =
            [pair(task.0, task.1), mapping.start, mapping.end - mapping.start, mapping.offset];
        self.add(
            kind::MMAP2,
            mode | if build_id.is_empty() { 0 } else { MISC_MMAP_BUILD_ID },
            task,
            &words,
            &rest,
        );
    }

    pub fn kernel_symbol(&mut self, start: u64, size: u32, name: &[u8]) {
        self.add(
            kind::KSYMBOL,
            misc::KERNEL,
            (0, 0),
            &[start, pair(size, OUT_OF_LINE_CODE)],
            &padded(&name[..name.len().min(255)]),
        );
    }

    pub fn lost(&mut self, event: u64, count: u64) {
        self.add(kind::LOST, 0, (0, 0), &[event, count], &[]);
    }

    /// `head` is the fields up to the period.
    pub fn sample(
        &mut self,
        mode: u16,
        head: [u64; 6],
        chain: Option<&[u64]>,
        payload: Option<&[u8]>,
        cgroup: u64,
    ) {
        const LARGEST_PAYLOAD: usize = 48 << 10;
        let chain = chain
            .into_iter()
            .flat_map(|chain| [chain.len() as u64].into_iter().chain(chain.iter().copied()));
        let mut body = bytes_of(head.into_iter().chain(chain));
        if let Some(payload) = payload.map(|payload| &payload[..payload.len().min(LARGEST_PAYLOAD)])
        {
            let size = (payload.len() + 4).next_multiple_of(8) - 4;
            body.extend((size as u32).to_ne_bytes().iter().chain(payload));
            body.resize(body.len().next_multiple_of(8), 0);
        }
        body.extend(cgroup.to_ne_bytes());
        self.bytes.extend(Header::wrap(kind::SAMPLE, mode, &body));
    }

    /// Lets perf process what it has queued.
    pub fn finish_round(&mut self) {
        const FINISHED_ROUND: u32 = 68;
        self.bytes.extend(Header::wrap(FINISHED_ROUND, 0, &[]));
    }
}
