//! The records that give a segment's ids their meaning.

use super::input::{Input, add_zigzag, assert_exhausted, hex, rising_id};
use super::observations::{WaitContext, decode_wait_contexts};
use super::source_lines::SourceLines;
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

const KERNEL_BINARY: u64 = 1;
const MANAGED_BINARY: u64 = 3;
const FIRST_STACK_ID: u64 = 3;
const MAX_STACK_DEPTH: usize = 1024;

#[derive(Clone, Copy, Default)]
struct Namespace {
    kind: u64,
    inode: u64,
    generation: u32,
}

impl Namespace {
    fn decode(body: &mut Input<'_>) -> Self {
        let kind = body.num();
        let _device = body.num();
        let inode = body.num();
        let generation = body.num() as u32;
        let _found_since = body.optional(Input::num);
        Self { kind, inode, generation }
    }
}

/// Returns namespaces as `dump` shows those of one run: the inode by kind, with `#N` if reused.
fn namespaces_json(members: &[Namespace]) -> Value {
    const KINDS: [&str; 7] = ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"];
    let mut object = Map::new();
    for member in members {
        let kind = match member.kind {
            0..7 => KINDS[member.kind as usize].to_owned(),
            250 => "time".to_owned(),
            other => other.to_string(),
        };
        let label = match member.generation {
            0 => member.inode.to_string(),
            later => format!("{}#{}", member.inode, later + 1),
        };
        object.insert(kind, label.into());
    }
    object.into()
}

struct Cgroup {
    parent: u64,
    kernel_id: u64,
    path: Option<String>,
    /// The container id that was stored apart from the path.
    packed_id: Option<String>,
    created: Option<u64>,
}

/// A thread as it was for some time.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub comm: u64,
    pub namespaces: u64,
    pub cgroup: u64,
}

struct Binary {
    kind: u64,
    path: String,
}

struct Function {
    binary: u64,
    offsets: Range<u64>,
    name: String,
}

struct Location {
    binary: u64,
    offset: u64,
}

struct StackNode {
    caller: u64,
    location: u64,
}

/// All definitions of one segment, by id.
#[derive(Default)]
pub struct Definitions {
    origin: Value,
    events: BTreeMap<u64, Value>,
    comms: HashMap<u64, String>,
    namespace_sets: HashMap<u64, Vec<Namespace>>,
    cgroups: BTreeMap<u64, Cgroup>,
    removal_times: BTreeMap<u64, u64>,
    containers: BTreeMap<u64, Value>,
    contexts: HashMap<u64, Context>,
    wait_contexts: HashMap<u64, WaitContext>,
    exit_statuses: HashMap<u64, u64>,
    binaries: HashMap<u64, Binary>,
    binary_details: BTreeMap<u64, Value>,
    runtime_code: Vec<u64>,
    functions: Vec<Function>,
    source_lines: SourceLines,
    locations: HashMap<u64, Location>,
    stacks: HashMap<u64, StackNode>,
}

/// Decoding.
impl Definitions {
    pub fn decode(&mut self, kind: u64, body: &mut Input<'_>) {
        match kind {
            2 => self.decode_origin(body),
            4 => self.decode_event(body),
            6 => {
                self.comms.insert(body.num(), body.text());
            }
            8 => self.decode_namespace_sets(body),
            10 => self.decode_cgroups(body),
            12 => {
                self.removal_times.insert(body.num(), body.num());
            }
            14 => self.decode_container(body),
            16 => self.decode_context(body),
            18 => {
                self.binaries.insert(body.num(), Binary { kind: body.byte(), path: body.text() });
            }
            20 => self.decode_binary_details(body),
            22 => self.decode_functions(body),
            24 => self.decode_locations(body),
            26 => self.decode_stacks(body),
            28 => self.decode_truncations(body),
            30 => self.decode_unnamed_functions(body),
            40 => self.source_lines.decode_names(body),
            42 => self.source_lines.decode_frames(body),
            44 => self.source_lines.decode_lines(body),
            46 => {
                let (_interval, _has_waits) = (body.num(), body.bool());
            }
            48 => self.wait_contexts.extend(decode_wait_contexts(body)),
            50 => {
                self.exit_statuses.insert(body.num(), body.byte());
            }
            58 => self.runtime_code.push(body.num()),
            // The segment that a cut is from.
            60 => _ = body.num(),
            62 => _ = (body.num(), body.sized()),
            // The step and the sources of a thinned segment, and the limits of a store.
            65 | 70 => _ = [body.num(), body.num(), body.num()],
            64 => _ = (Namespace::decode(body), body.num()),
            _ => panic!("the page has no definition of kind {kind}"),
        }
    }

    fn decode_origin(&mut self, body: &mut Input<'_>) {
        self.origin = json!({
            "type": "segment",
            "run": body.num(),
            "boot_id": body.text(),
            "host": body.text(),
            "kernel": body.text(),
            "machine": body.text(),
            "writer": body.text(),
            "target": body.text(),
            "cpus": body.list(Input::num),
            "namespaces": namespaces_json(&body.list(Namespace::decode)),
            "has_wall_clock": body.bool(),
            "notices": body.list(Input::text),
        });
    }

    fn decode_event(&mut self, body: &mut Input<'_>) {
        let id = body.num();
        let event = json!({
            "type": "event",
            "name": body.text(),
            "perf_type": body.num(),
            "perf_config": body.num(),
            "frequency": body.num(),
            "period": body.num(),
            "call_graph": body.byte(),
            "format": body.text(),
        });
        self.events.insert(id, event);
    }

    fn decode_namespace_sets(&mut self, body: &mut Input<'_>) {
        let first_id = body.num();
        let count = body.num();
        let [mut shapes, mut details, mut generations, mut inodes] = body.columns();
        let mut last_inode = 0;
        let mut last_of_kind: HashMap<u64, Namespace> = HashMap::new();
        let mut last_generation: HashMap<[u64; 2], u32> = HashMap::new();
        for id in first_id..first_id + count {
            let mut members = Vec::new();
            for _ in 0..shapes.varint() {
                let shape = shapes.varint();
                let kind = shape / 2;
                if shape % 2 == 1 {
                    let inode = inodes.zigzag_from(last_inode);
                    last_inode = inode;
                    let generation = last_generation.entry([kind, inode]).or_default();
                    *generation = generation.wrapping_add(generations.varint() as u32);
                    let _device = details.varint();
                    let _found_since = details.varint();
                    last_of_kind.insert(kind, Namespace { kind, inode, generation: *generation });
                }
                members.push(last_of_kind[&kind]);
            }
            self.namespace_sets.insert(id, members);
        }
        assert_exhausted([shapes, details, generations, inodes]);
    }

    fn decode_cgroups(&mut self, body: &mut Input<'_>) {
        let count = body.num();
        let [mut paths, mut numbers, mut times, mut ids] = body.columns();
        let mut id = 0;
        let mut parent = 0;
        let mut kernel_id = 0;
        let mut last_created = 0;
        for _ in 0..count {
            let mut path = String::from_utf8_lossy(paths.sized().rest()).into_owned();
            let packed_id = path.contains('\0').then(|| hex(ids.take(32)));
            if let Some(digits) = &packed_id {
                path = path.replacen('\0', digits, 1);
            }
            id = numbers.zigzag_from(id);
            parent = numbers.zigzag_from(parent);
            kernel_id = numbers.zigzag_from(kernel_id);
            let created = times.varint().checked_sub(1).map(|code| add_zigzag(last_created, code));
            last_created = created.unwrap_or(last_created);
            let path = Some(path).filter(|path| !path.is_empty());
            self.cgroups.insert(id, Cgroup { parent, kernel_id, path, packed_id, created });
        }
        assert_exhausted([paths, numbers, times, ids]);
    }

    fn decode_container(&mut self, body: &mut Input<'_>) {
        let cgroup = body.num();
        let container = json!({
            "type": "container",
            "runtime": body.text(),
            "id": body.text(),
            "name": body.text(),
            "image": body.text(),
            "pod": body.text(),
            "pod_namespace": body.text(),
            "pod_uid": body.text(),
            "labels": body.list(|label| [label.text(), label.text()]),
        });
        if container["id"] == "" {
            self.containers.remove(&cgroup);
        } else {
            self.containers.insert(cgroup, container);
        }
    }

    fn decode_context(&mut self, body: &mut Input<'_>) {
        let id = body.num();
        let pid = body.optional(|body| body.num() as u32);
        let tid = body.optional(|body| pid.unwrap().wrapping_add(body.num() as u32));
        let context =
            Context { pid, tid, comm: body.num(), namespaces: body.num(), cgroup: body.num() };
        let _is_kernel_thread = body.bool();
        let _parent = (!body.is_empty()).then(|| body.num());
        self.contexts.insert(id, context);
    }

    fn decode_binary_details(&mut self, body: &mut Input<'_>) {
        let binary = body.num();
        let details = json!({
            "type": "binary",
            "build_id": hex(body.bytes()),
            "loads": body.list(|load| [load.num(), load.num(), load.num()]),
            "unnamed_reason": body.byte(),
            "has_late_names": body.bool(),
        });
        self.binary_details.insert(binary, details);
    }

    fn decode_functions(&mut self, body: &mut Input<'_>) {
        let binary = body.num();
        let count = body.num();
        let [mut ranges, mut names] = body.columns();
        let mut end = 0;
        for _ in 0..count {
            let start = ranges.zigzag_from(end);
            end = start.wrapping_add(ranges.varint());
            let length = names.rest().iter().position(|&byte| byte == 0).unwrap();
            let name = String::from_utf8_lossy(names.take(length as u64)).into();
            names.byte();
            self.functions.push(Function { binary, offsets: start..end, name });
        }
        assert_exhausted([ranges, names]);
    }

    fn decode_unnamed_functions(&mut self, body: &mut Input<'_>) {
        let kind = self.binaries[&body.num()].kind;
        let process = body.optional(Input::num);
        assert_eq!(process.is_some(), kind == 2, "only JIT code has a process");
        let count = body.num();
        let [mut ranges] = body.columns();
        let mut end = 0;
        for _ in 0..count {
            let start = ranges.zigzag_from(end);
            end = start.wrapping_add(ranges.varint());
            assert!(start < end, "a function without a name is empty");
        }
        assert_exhausted([ranges]);
    }

    fn decode_locations(&mut self, body: &mut Input<'_>) {
        let first_id = body.num();
        let count = body.num();
        let [mut binaries, mut high, mut low] = body.columns();
        for id in first_id..first_id + count {
            let offset = high.varint() << 8 | low.byte();
            self.locations.insert(id, Location { binary: binaries.varint(), offset });
        }
        assert_exhausted([binaries, high, low]);
    }

    fn decode_stacks(&mut self, body: &mut Input<'_>) {
        let first_id = body.num();
        let count = body.num();
        let mut highest_location = body.num();
        let [mut callers, mut locations] = body.columns();
        for id in first_id..first_id + count {
            let caller = callers.varint().checked_sub(1).unwrap_or(id - 1);
            let location = rising_id(locations.varint(), &mut highest_location);
            self.stacks.insert(id, StackNode { caller, location });
        }
        assert_exhausted([callers, locations]);
    }

    fn decode_truncations(&mut self, body: &mut Input<'_>) {
        let count = body.num();
        let [mut stacks, mut causes] = body.columns();
        let mut id = 0;
        for _ in 0..count {
            id += stacks.varint();
            assert_eq!(self.stacks[&id].caller, 2);
            assert!(causes.varint() <= 14);
        }
        assert_exhausted([stacks, causes]);
    }
}

/// Lookups, which return null or the default for the id 0.
impl Definitions {
    pub fn event_name(&self, id: u64) -> &Value {
        &self.events[&id]["name"]
    }

    pub fn comm(&self, id: u64) -> Option<&String> {
        self.comms.get(&id)
    }

    pub fn namespaces(&self, id: u64) -> Value {
        namespaces_json(self.namespace_sets.get(&id).map_or(&[], Vec::as_slice))
    }

    pub fn wait_context(&self, id: u64) -> &WaitContext {
        &self.wait_contexts[&id]
    }

    pub fn context(&self, id: u64) -> Context {
        self.contexts.get(&id).copied().unwrap_or_default()
    }

    pub fn cgroup_path(&self, id: u64) -> Option<&String> {
        self.cgroups.get(&id)?.path.as_ref()
    }

    /// Returns the container that a cgroup or its nearest ancestor is.
    fn container(&self, cgroup: u64) -> Option<&Value> {
        let mut ancestors = std::iter::successors(Some(cgroup), |id| {
            self.cgroups.get(id).map(|cgroup| cgroup.parent)
        });
        ancestors.find_map(|id| self.containers.get(&id))
    }

    /// Returns the name of a cgroup's container, which in a pod is `NAMESPACE/POD/CONTAINER`.
    pub fn container_name(&self, cgroup: u64) -> Option<String> {
        let container = self.container(cgroup)?;
        let fields = ["pod_namespace", "pod", "name"].map(|name| container[name].as_str().unwrap());
        let parts: Vec<&str> = fields.into_iter().filter(|part| !part.is_empty()).collect();
        Some(parts.join("/")).filter(|name| !name.is_empty())
    }

    fn image(&self, cgroup: u64) -> Option<&Value> {
        Some(&self.container(cgroup)?["image"]).filter(|image| *image != "")
    }

    pub fn binary_path(&self, id: u64) -> Option<&String> {
        self.binaries.get(&id).map(|binary| &binary.path)
    }

    /// Returns the name that all functions which cover `location` have, unless it is empty.
    fn function_name(&self, location: &Location) -> Option<&String> {
        let covering = self.functions.iter().filter(|function| {
            function.binary == location.binary && function.offsets.contains(&location.offset)
        });
        let mut names = covering.map(|function| &function.name);
        let first = names.next()?;
        (!first.is_empty() && names.all(|name| name == first)).then_some(first)
    }

    /// Returns the locations of a stack that are shown, innermost first.
    fn shown_locations(&self, mut stack: u64) -> Vec<&Location> {
        let mut locations = Vec::new();
        while stack >= FIRST_STACK_ID {
            locations.push(&self.locations[&self.stacks[&stack].location]);
            stack = self.stacks[&stack].caller;
        }
        let is_managed = |location: &&Location| {
            self.binaries.get(&location.binary).is_some_and(|it| it.kind == MANAGED_BINARY)
        };
        let is_runtime = |location: &&Location| self.runtime_code.contains(&location.binary);
        locations.retain(|location| !is_managed(location) || location.offset >= 1 << 24);
        if let Some(outermost) = locations.iter().rposition(is_managed) {
            let outer = locations.split_off(outermost + 1);
            locations.retain(|location| !is_runtime(location));
            locations.extend(outer.into_iter().skip_while(is_runtime));
        }
        locations
    }

    /// Returns the frames of a stack, innermost first.
    pub fn frames(&self, stack: u64) -> Vec<Value> {
        let mut frames = Vec::new();
        for location in self.shown_locations(stack).into_iter().take(MAX_STACK_DEPTH) {
            let binary = self.binaries.get(&location.binary);
            let is_kernel = binary.is_some_and(|binary| binary.kind == KERNEL_BINARY);
            let offset = if is_kernel { !location.offset } else { location.offset };
            frames.push(json!({
                "sym": self.function_name(location),
                "dso": binary.and_then(|binary| binary.path.rsplit('/').next()),
                "offset": format!("{offset:#x}"),
            }));
            self.source_lines.describe(
                location.binary,
                location.offset,
                frames.last_mut().unwrap(),
            );
        }
        frames
    }

    /// Returns the definitions that stand by themselves, as records of the segment `segment_id`.
    pub fn records(&self, segment_id: u64) -> Vec<Value> {
        let mut segment = self.origin.clone();
        segment["id"] = format!("{segment_id:016x}").into();
        let mut records = vec![segment];
        records.extend(self.events.values().cloned());
        for (&id, cgroup) in &self.cgroups {
            let mut record = json!({
                "type": "cgroup",
                "id": Some(cgroup.kernel_id).filter(|&id| id != 0),
                "cgroup": cgroup.path,
                "container": self.container_name(id),
                "image": self.image(id),
                "created": cgroup.created,
            });
            records.push(record.clone());
            if let Some(&time) = self.removal_times.get(&id) {
                record["type"] = "cgroup_removed".into();
                record["monotonic_ns"] = time.into();
                record["exit_status"] = json!(self.exit_statuses.get(&id));
                records.push(record);
            }
        }
        for (cgroup, container) in &self.containers {
            let mut record = container.clone();
            if record["id"] == "\0" {
                record["id"] = json!(self.cgroups[cgroup].packed_id);
            }
            records.push(record);
        }
        for (&binary, details) in &self.binary_details {
            let mut record = details.clone();
            record["path"] = json!(self.binary_path(binary));
            records.push(record);
        }
        records
    }
}
