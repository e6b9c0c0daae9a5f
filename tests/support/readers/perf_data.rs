//! Reads a perf.data as perf does: record by record, with what came before as each sample's state.

use crate::fixtures::perf_data::{
    CONTEXT_KERNEL, CONTEXT_USER, FILE_HEADER_BYTES, MAGIC, PIPE_HEADER_BYTES, feature, field,
    kind, misc,
};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// Little-endian fields that are read front to back.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, size: u64) -> &'a [u8] {
        self.0.split_off(..size as usize).expect("more bytes")
    }

    fn u16(&mut self) -> u16 {
        u16::from_le_bytes(self.take(2).try_into().unwrap())
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.take(4).try_into().unwrap())
    }

    fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.take(8).try_into().unwrap())
    }

    /// Returns the text up to the next zero byte.
    fn c_string(&self) -> String {
        std::ffi::CStr::from_bytes_until_nul(self.0).unwrap().to_str().unwrap().into()
    }

    /// Reads a string of a feature section.
    fn string(&mut self) -> String {
        let size = self.u32();
        Fields(self.take(size.into())).c_string()
    }

    /// Reads an offset and a size, and returns that part of `file`.
    fn section<'f>(&mut self, file: &'f [u8]) -> Fields<'f> {
        let offset = self.u64() as usize;
        Fields(&file[offset..][..self.u64() as usize])
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Event {
    pub name: String,
    pub perf_type: u32,
    pub config: u64,
    /// The frequency or the period.
    pub rate: u64,
    fields: u64,
    ids: Vec<u64>,
}

impl Event {
    fn parse(mut attr: Fields<'_>, mut ids: Fields<'_>) -> Self {
        let perf_type = attr.u32();
        let _size = attr.u32();
        let mut event = Self { perf_type, config: attr.u64(), rate: attr.u64(), ..Self::default() };
        event.fields = attr.u64();
        while !ids.0.is_empty() {
            event.ids.push(ids.u64());
        }
        event
    }
}

/// An address in a sample, with the mapping that perf would find for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// For a caller, this is the return address less one.
    pub address: u64,
    pub path: String,
    pub build_id: Vec<u8>,
    pub file_offset: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub event: String,
    pub time: u64,
    pub cpu: u64,
    pub pid: u64,
    pub tid: u64,
    pub period: u64,
    pub comm: String,
    pub cgroup_id: u64,
    pub cgroup: String,
    /// The inodes of the namespaces, in the kernel's order.
    pub namespaces: Vec<u64>,
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub payload: Vec<u8>,
}

struct Mapping {
    pid: u32,
    addresses: Range<u64>,
    file_offset: u64,
    path: String,
    build_id: Vec<u8>,
}

/// The contents of a perf.data.
#[derive(Default)]
pub struct Contents {
    pub is_pipe: bool,
    pub events: Vec<Event>,
    /// The feature sections that are one string, by number.
    pub strings: BTreeMap<u64, String>,
    /// What turns a sample's time into Unix time.
    pub wall_offset: Option<u64>,
    pub tracing_data: Vec<u8>,
    /// The build ids that the file lists, by path.
    pub build_ids: BTreeMap<String, Vec<u8>>,
    pub samples: Vec<Sample>,
    /// The sum of the LOST records, by event name.
    pub lost: BTreeMap<String, u64>,
    /// The pid and the parent's pid of each process that forked.
    pub parents: BTreeMap<u32, u32>,
    comms: HashMap<u32, String>,
    namespaces: HashMap<u32, Vec<u64>>,
    cgroups: HashMap<u64, String>,
    mappings: Vec<Mapping>,
}

/// Reads a perf.data in file or pipe mode.
pub fn read(file: &[u8]) -> Contents {
    let mut contents = Contents::default();
    let mut header = Fields(file);
    assert_eq!(header.take(8), MAGIC);
    match header.u64() {
        PIPE_HEADER_BYTES => {
            contents.is_pipe = true;
            contents.read_records(header);
        }
        FILE_HEADER_BYTES => contents.read_file(file, header),
        other => panic!("a header of {other} bytes"),
    }
    contents
}

impl Contents {
    fn read_file(&mut self, file: &[u8], mut header: Fields<'_>) {
        let entry_bytes = header.u64();
        let mut attrs = header.section(file);
        while !attrs.0.is_empty() {
            let attr = Fields(attrs.take(entry_bytes - 16));
            self.events.push(Event::parse(attr, attrs.section(file)));
        }
        let data_offset = Fields(header.0).u64() as usize;
        let data = header.section(file);
        let _event_types = header.section(file);
        let feature_bits = header.u64();
        let mut feature_table = Fields(&file[data_offset + data.0.len()..]);
        for number in (0..64).filter(|bit| feature_bits >> bit & 1 == 1) {
            self.read_feature(number, feature_table.section(file));
        }
        self.read_records(data);
    }

    fn read_feature(&mut self, number: u64, mut section: Fields<'_>) {
        match number {
            feature::HOSTNAME | feature::OSRELEASE | feature::VERSION | feature::ARCH => {
                self.strings.insert(number, section.string());
            }
            feature::TRACING_DATA => self.tracing_data = section.0.into(),
            feature::CLOCK_DATA => {
                let _version_and_clock = section.u64();
                self.wall_offset = Some(section.u64() - section.u64());
            }
            feature::BUILD_ID => {
                while !section.0.is_empty() {
                    let _kind_and_misc = section.take(6);
                    let size = section.u16();
                    let mut entry = Fields(section.take(u64::from(size) - 8));
                    let _pid = entry.u32();
                    let id_field = entry.take(24);
                    self.build_ids.insert(entry.c_string(), id_field[..id_field[20].into()].into());
                }
            }
            feature::EVENT_DESC => {
                assert_eq!(section.u32() as usize, self.events.len());
                let attr_bytes = section.u32();
                for event in &mut self.events {
                    section.take(attr_bytes.into());
                    let id_count = section.u32();
                    event.name = section.string();
                    section.take(8 * u64::from(id_count));
                }
            }
            _ => {}
        }
    }

    fn event_with_id(&mut self, id: u64) -> &mut Event {
        self.events.iter_mut().find(|event| event.ids.contains(&id)).unwrap()
    }

    fn read_records(&mut self, mut data: Fields<'_>) {
        while !data.0.is_empty() {
            let kind = data.u32();
            let misc = data.u16();
            let size = data.u16();
            assert_eq!(size % 8, 0, "the size of a record of kind {kind}");
            let mut body = Fields(data.take(u64::from(size) - 8));
            if kind == kind::HEADER_TRACING_DATA {
                self.tracing_data = data.take(body.u32().into()).into();
            } else {
                self.read_record(kind, misc, body);
            }
        }
    }

    fn read_record(&mut self, kind: u32, misc: u16, mut body: Fields<'_>) {
        match kind {
            kind::SAMPLE => self.read_sample(misc, body),
            kind::MMAP2 => self.read_mapping(misc, body),
            kind::COMM => {
                let _pid = body.u32();
                self.comms.insert(body.u32(), body.c_string());
            }
            kind::FORK => {
                let [pid, parent_pid, tid, _] = [(); 4].map(|()| body.u32());
                self.comms.remove(&tid);
                self.namespaces.remove(&tid);
                if pid == tid {
                    self.parents.insert(pid, parent_pid);
                    self.mappings.retain(|mapping| mapping.pid != pid);
                }
            }
            kind::NAMESPACES => {
                let _pid = body.u32();
                let tid = body.u32();
                let mut inodes = Vec::new();
                for _ in 0..body.u64() {
                    let _device = body.u64();
                    inodes.push(body.u64());
                }
                self.namespaces.insert(tid, inodes);
            }
            kind::CGROUP => {
                self.cgroups.insert(body.u64(), body.c_string());
            }
            kind::LOST => {
                let name = self.event_with_id(body.u64()).name.clone();
                *self.lost.entry(name).or_default() += body.u64();
            }
            kind::HEADER_ATTR => {
                let attr_bytes = Fields(&body.0[4..]).u32();
                self.events.push(Event::parse(Fields(body.take(attr_bytes.into())), body));
            }
            kind::EVENT_UPDATE => {
                let _what = body.u64();
                let id = body.u64();
                self.event_with_id(id).name = body.c_string();
            }
            kind::HEADER_FEATURE => self.read_feature(body.u64(), body),
            kind::FINISHED_ROUND => {}
            other => panic!("a record of kind {other}"),
        }
    }

    fn read_mapping(&mut self, flags: u16, mut body: Fields<'_>) {
        let pid = body.u32();
        let _tid = body.u32();
        let start = body.u64();
        let addresses = start..start + body.u64();
        let file_offset = body.u64();
        let identity = body.take(24);
        let id_size = if flags & misc::MMAP_BUILD_ID == 0 { 0 } else { identity[0].into() };
        let build_id = identity[4..][..id_size].into();
        let _protection_and_flags = body.u64();
        self.mappings.push(Mapping {
            pid,
            addresses,
            file_offset,
            path: body.c_string(),
            build_id,
        });
    }

    /// Returns the frames of a call chain of the process `pid`.
    fn frames(&self, pid: u32, chain: &[u64]) -> Vec<Frame> {
        let mut frames = Vec::new();
        let mut owner = pid;
        let mut is_return_address = false;
        for &entry in chain {
            if entry == CONTEXT_KERNEL || entry == CONTEXT_USER {
                owner = if entry == CONTEXT_KERNEL { u32::MAX } else { pid };
                is_return_address = false;
                continue;
            }
            let address = entry - u64::from(is_return_address);
            is_return_address = true;
            let covers =
                |mapping: &&Mapping| mapping.pid == owner && mapping.addresses.contains(&address);
            let mapping = self.mappings.iter().rfind(covers).expect("a mapping");
            frames.push(Frame {
                address,
                path: mapping.path.clone(),
                build_id: mapping.build_id.clone(),
                file_offset: address - mapping.addresses.start + mapping.file_offset,
            });
        }
        frames
    }

    fn read_sample(&mut self, mode: u16, mut body: Fields<'_>) {
        use field::*;
        let event = self.event_with_id(body.u64());
        let has_payload = event.fields & RAW != 0;
        let expected = IDENTIFIER | IP | TID | TIME | CPU | PERIOD | CALLCHAIN | CGROUP;
        assert_eq!(event.fields & !RAW, expected, "this reader knows no other fields");
        let event = event.name.clone();

        let ip = body.u64();
        let pid = body.u32();
        let tid = body.u32();
        let time = body.u64();
        let cpu = body.u64();
        let period = body.u64();
        let chain: Vec<u64> = (0..body.u64()).map(|_| body.u64()).collect();
        let payload_size = if has_payload { body.u32() } else { 0 };
        let payload = body.take(payload_size.into()).into();
        let cgroup_id = body.u64();
        assert!(body.0.is_empty());
        assert_eq!(ip, chain[1]);
        assert_eq!(mode, if chain[0] == CONTEXT_KERNEL { misc::KERNEL } else { misc::USER });

        self.samples.push(Sample {
            event,
            time,
            cpu,
            pid: pid.into(),
            tid: tid.into(),
            period,
            comm: self.comms[&tid].clone(),
            cgroup_id,
            cgroup: self.cgroups[&cgroup_id].clone(),
            namespaces: self.namespaces[&tid].clone(),
            frames: self.frames(pid, &chain),
            payload,
        });
    }
}
