//! Keeps track of what perf has been told, and tells it what a sample needs just before that sample.
//!
//! So a filter or a time window never leaves a sample without its task, cgroup or mappings.

use super::records::{Records, TaskId};
use crate::format::entries::{Binary, BinaryDetails, Context, KERNEL_NAME, Load, binary_kind};
use crate::format::{Step, TaskEntry};
use crate::query::Segment;
use crate::records::{NO_TASK, context, misc};
use crate::track::{Mapping, Maps};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;

/// No file has this id, so perf names nothing from whatever the reader has at that path.
const NO_SUCH_BUILD: [u8; 20] = [0xff; 20];
/// A mapping whose record the time window cut off is put here, far from real ones.
const SPARE_ADDRESSES: u64 = 0x1000 << 32;
const MOST_REMEMBERED: usize = 1 << 20;

#[derive(Default)]
struct Process {
    /// Each thread's comm and namespace set.
    threads: HashMap<u32, [Option<u32>; 2]>,
    /// By binary.
    told: Maps<u32>,
    /// What the journal has, newest last.
    real: Vec<Mapping<u32>>,
}

#[derive(Default)]
pub struct Teller {
    pub records: Records,
    /// perf tells binaries apart by their paths. Each has its CPU mode and build id.
    pub binaries: BTreeMap<Vec<u8>, (u16, Vec<u8>)>,
    /// The start of the code of the first boot's kernel, to which those of other boots are moved.
    kernel_start: u64,
    /// The checksum of each id's path. Another boot reuses ids.
    cgroup_paths: HashMap<u64, u32>,
    // The rest is by the segment's ids.
    processes: HashMap<u32, Process>,
    cgroups: HashMap<u32, u64>,
    kernel_symbols: HashSet<u32>,
}

fn storable(build_id: &[u8]) -> &[u8] {
    &build_id[..build_id.len().min(20)]
}

impl Teller {
    pub fn begin_segment(&mut self) {
        // Threads stay known, since a second FORK would end their namespaces.
        if self.processes.len() > MOST_REMEMBERED / 8 {
            self.processes.clear();
        }
        for process in self.processes.values_mut() {
            process.threads.values_mut().for_each(|told| *told = [None; 2]);
            (process.told, process.real) = Default::default();
        }
        self.cgroups.clear();
        self.kernel_symbols.clear();
    }

    pub fn kernel(&mut self, details: Option<&BinaryDetails>) {
        let Load { address, size, .. } = details
            .map_or(Load { offset: 0, address: 0xffff_ffff << 32, size: 1 << 31 }, |details| {
                details.loads[0]
            });
        let build_id = details
            .map(|details| storable(&details.build_id))
            .filter(|id| !id.is_empty())
            .unwrap_or(&NO_SUCH_BUILD);
        let mapping = Mapping {
            start: address,
            end: address.saturating_add(size),
            offset: address,
            image: (),
        };
        self.records.map(
            (NO_TASK, 0),
            misc::KERNEL,
            &mapping,
            &[KERNEL_NAME, b"_stext"].concat(),
            build_id,
        );
        self.binaries.insert(KERNEL_NAME.into(), (misc::KERNEL, build_id.into()));
        self.kernel_start = address;
    }

    /// The id that perf knows a cgroup by, which is the kernel's wherever possible.
    pub fn cgroup(&mut self, segment: &Segment, id: u32) -> u64 {
        *self.cgroups.entry(id).or_insert_with(|| {
            let Some((kernel_id, path)) = segment
                .dictionary
                .cgroups
                .get(id)
                .and_then(|cgroup| Some((cgroup.kernel_id, cgroup.path.as_ref()?)))
            else {
                return 0;
            };
            let checksum = crc32fast::hash(path);
            let known = (self.cgroup_paths.len() < MOST_REMEMBERED)
                .then(|| *self.cgroup_paths.entry(kernel_id).or_insert(checksum));
            let id = if kernel_id != 0 && known == Some(checksum) {
                kernel_id
            } else {
                1 << 63 | kernel_id << 32 | u64::from(checksum)
            };
            self.records.cgroup(id, path);
            id
        })
    }

    /// A FORK makes perf forget whoever had the number before.
    fn introduce(&mut self, (pid, tid): TaskId) -> &mut [Option<u32>; 2] {
        let process = self.processes.entry(pid).or_default();
        for (thread, parent) in [(pid, 0), (tid, pid)] {
            process.threads.entry(thread).or_insert_with(|| {
                if thread != 0 && thread != NO_TASK {
                    self.records.fork((pid, thread), (parent, parent));
                }
                [None; 2]
            });
        }
        process.threads.entry(tid).or_default()
    }

    fn comm(&mut self, segment: &Segment, task: TaskId, comm: u32, is_exec: bool) {
        if self.introduce(task)[0].replace(comm) != Some(comm) || is_exec {
            let unknown = format!(":{}", task.1 as i32);
            self.records.comm(
                task,
                segment.dictionary.comms.get(comm).map_or(unknown.as_bytes(), |comm| &comm.name),
                is_exec,
            );
        }
    }

    fn namespaces(&mut self, segment: &Segment, task: TaskId, set: u32) {
        if self.introduce(task)[1].replace(set) != Some(set) {
            self.records.namespaces(task, segment.namespaces(set));
        }
    }

    /// Exits are left out, because perf would forget the task, and samples follow them.
    pub fn journal(&mut self, segment: &Segment, TaskEntry { pid, tid, step, .. }: TaskEntry) {
        match step {
            Step::Fork { parent_pid, parent_tid } if tid != parent_tid => {
                if pid == tid {
                    self.processes.remove(&pid);
                } else {
                    self.introduce((pid, pid));
                }
                self.records.fork((pid, tid), (parent_pid, parent_tid));
                self.processes.entry(pid).or_default().threads.insert(tid, [None; 2]);
            }
            Step::Comm { comm } | Step::Exec { comm } => {
                self.comm(segment, (pid, tid), comm, matches!(step, Step::Exec { .. }))
            }
            Step::Namespaces { set } => self.namespaces(segment, (pid, tid), set),
            Step::Existing { comm, set } => {
                self.comm(segment, (pid, tid), comm, false);
                self.namespaces(segment, (pid, tid), set);
            }
            Step::Map { binary, start, size, offset } => {
                self.processes.entry(pid).or_default().real.push(Mapping {
                    start,
                    end: start.saturating_add(size),
                    offset,
                    image: binary,
                });
            }
            Step::Fork { .. } | Step::Exit => {}
        }
    }

    pub fn task(&mut self, segment: &Segment, context: &Context) -> TaskId {
        let task =
            (context.pid.unwrap_or(NO_TASK), context.tid().or(context.pid).unwrap_or(NO_TASK));
        self.comm(segment, task, context.comm, false);
        self.namespaces(segment, task, context.namespaces);
        task
    }

    /// The path and the build id under which perf gets a binary.
    fn identity(
        &mut self,
        segment: &Segment,
        binary: Option<&Binary>,
        is_contained: bool,
    ) -> (Vec<u8>, Vec<u8>) {
        let Some(binary) = binary.filter(|binary| binary.kind == binary_kind::FILE) else {
            // For `//anon`, perf would take names from whatever map the reader has under that pid.
            return (if binary.is_some() { "[jit]" } else { "[unknown]" }.into(), Vec::new());
        };
        let known = segment
            .dictionary
            .details
            .get(&binary.id)
            .map(|details| storable(&details.build_id))
            .filter(|id| !id.is_empty());
        let build_id = known.unwrap_or(if is_contained { &NO_SUCH_BUILD } else { &[] });
        let mut path = binary.path.strip_suffix(b" (deleted)").unwrap_or(&binary.path).to_vec();
        if self.binaries.get(&path).is_some_and(|(_, other)| other != build_id) {
            path.extend(format!("#{:.8}", crate::text::hex(build_id)).bytes());
        }
        if self.binaries.len() < MOST_REMEMBERED {
            self.binaries.entry(path.clone()).or_insert((misc::USER, build_id.into()));
        }
        (path, build_id.into())
    }

    fn user_address(
        &mut self,
        segment: &Segment,
        (task, context): (TaskId, &Context),
        location: u32,
    ) -> u64 {
        let (binary, offset) = (segment.binary(location), segment.offset(location).unwrap_or(0));
        let (id, process) =
            (binary.map_or(0, |binary| binary.id), self.processes.entry(task.0).or_default());
        let covers = |mapping: &&Mapping<u32>| {
            mapping.image == id && offset.wrapping_sub(mapping.offset) < mapping.end - mapping.start
        };
        let mapping =
            process.real.iter().rev().take(4096).find(covers).cloned().unwrap_or_else(|| {
                if binary.is_some_and(|binary| binary.kind == binary_kind::FILE) {
                    let start = SPARE_ADDRESSES + (u64::from(id & 0x3fff) << 32);
                    Mapping { start, end: start + (1 << 32), offset: offset >> 32 << 32, image: id }
                } else {
                    Mapping { start: offset, end: offset.saturating_add(1), offset, image: id }
                }
            });
        let address = mapping.start.wrapping_add(offset.wrapping_sub(mapping.offset));
        if process.told.find(address) != Some(&mapping) {
            process.told.insert(mapping.clone());
            let (path, build_id) = self.identity(
                segment,
                binary,
                segment.own_namespaces(context.namespaces).next().is_some(),
            );
            self.records.map(task, misc::USER, &mapping, &path, &build_id);
        }
        address
    }

    /// The functions of modules and BPF programs are spelled out, since the reader's are elsewhere.
    fn kernel_address(&mut self, segment: &Segment, binary: &Binary, location: u32) -> u64 {
        let address = segment.offset(location).unwrap_or(0);
        if let Some(load) =
            segment.dictionary.details.get(&binary.id).and_then(|details| details.loads.first())
        {
            return address.wrapping_sub(load.address).wrapping_add(self.kernel_start);
        }
        if let Some(index) =
            segment.function(location).ok().filter(|&index| self.kernel_symbols.insert(index))
        {
            let function = &segment.dictionary.functions[index as usize].1;
            self.records.kernel_symbol(
                !function.start.wrapping_add(function.size).wrapping_sub(1),
                function.size as u32,
                &function.name,
            );
        }
        address
    }

    /// Fills `chain` as the kernel would: each part has a marker, an exact address and then return addresses.
    pub fn chain(
        &mut self,
        segment: &Segment,
        sampled: (TaskId, &Context),
        stack: u32,
        chain: &mut Vec<u64>,
    ) {
        chain.clear();
        let mut part = 0;
        for location in segment.frames(stack) {
            let (marker, address) = match segment
                .binary(location)
                .filter(|binary| binary.kind == binary_kind::KERNEL)
            {
                Some(binary) => (context::KERNEL, self.kernel_address(segment, binary, location)),
                None => (context::USER, self.user_address(segment, sampled, location)),
            };
            if std::mem::replace(&mut part, marker) == marker {
                chain.push(address.wrapping_add(1));
            } else {
                chain.extend([marker, address]);
            }
        }
    }
}
