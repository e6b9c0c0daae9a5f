//! A second decoder, written from `docs/format.md` alone, to prove that the page is enough to read a recording.
//! It must share no code with the library. Golden files are sound, so any damage is a failure here.

use serde_json::{Map, Value, json};
use std::{collections::HashMap, fs, iter::successors, ops::Range, path::Path};

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, size: u64) -> &'a [u8] {
        let (head, rest) = self.0.split_at(size as usize);
        self.0 = rest;
        head
    }
    fn le(&mut self, size: u64) -> u64 {
        self.take(size).iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }
    fn varint(&mut self) -> u64 {
        let byte = self.le(1);
        if byte < 128 { byte } else { (byte - 128) | self.varint() << 7 }
    }
    fn num(&mut self) -> u64 {
        match self.le(1) {
            small @ ..251 => small,
            tag => self.le([2, 4, 8][tag as usize - 251]),
        }
    }
    fn flag(&mut self) -> bool {
        [false, true][self.le(1) as usize]
    }
    fn text(&mut self) -> String {
        let size = self.num();
        String::from_utf8_lossy(self.take(size)).into()
    }
    fn opt<T>(&mut self, item: impl Fn(&mut Self) -> T) -> Option<T> {
        self.flag().then(|| item(self))
    }
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.num()).map(|_| item(self)).collect()
    }
    fn column(&mut self) -> Self {
        let size = self.varint();
        Input(self.take(size))
    }
    fn columns<const N: usize>(&mut self) -> [Self; N] {
        std::array::from_fn(|_| self.column())
    }
    fn namespace(&mut self) -> (String, Value) {
        let (kind, _device, inode, _generation) = (self.num(), self.num(), self.num(), self.num());
        let _found_since = self.opt(Self::num);
        Self::member(kind, inode)
    }

    fn member(kind: u64, inode: u64) -> (String, Value) {
        let name = match kind {
            0..7 => ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"][kind as usize].into(),
            250 => "time".into(),
            _ => kind.to_string(),
        };
        (name, inode.to_string().into())
    }
}

fn add_zigzag(base: u64, code: u64) -> u64 {
    base.wrapping_add((code >> 1) ^ (code & 1).wrapping_neg())
}

fn rising(code: u64, highest: &mut u64) -> u64 {
    if code & 1 == 0 {
        return code / 2;
    }
    *highest += code / 2 + 1;
    *highest
}

fn skip(kind: u64) {
    assert_eq!(kind & 1, 0, "the unknown kind {kind} must be understood");
}

struct Frame {
    kind: u64,
    start: u64,
    payload: Vec<u8>,
}

fn segments(file: &[u8]) -> Vec<Vec<Frame>> {
    let (mut input, mut segments) = (Input(file), Vec::new());
    let (mut previous, mut segment_start) = (None, 0);
    while !input.0.is_empty() {
        let position = (file.len() - input.0.len()) as u64;
        let mut header = Input(input.take(Input(&input.0[8..]).le(2) - 4));
        assert_eq!(u64::from(crc32fast::hash(header.0)), input.le(4), "header checksum");
        assert_eq!(header.take(8), b"\x89NSREC\r\n");
        let [
            _size,
            version,
            kind,
            codec,
            _zero,
            id,
            sequence,
            stored,
            unpacked,
            crc,
            start,
            _end,
            _wall,
        ] = [2, 1, 1, 1, 3, 8, 4, 4, 4, 4, 8, 8, 8].map(|size| header.le(size));
        assert!(version == 1 && codec <= 1);
        let stored = input.take(stored);
        assert_eq!(u64::from(crc32fast::hash(stored)), crc, "payload checksum");
        let payload = if codec == 1 { zstd::decode_all(stored).unwrap() } else { stored.to_vec() };
        assert_eq!(payload.len() as u64, unpacked);
        if previous.replace((id, sequence)).is_none_or(|last| last.0 != id || last.1 >= sequence) {
            segments.push(Vec::new());
            segment_start = position;
        }
        match kind {
            2 | 4 => segments.last_mut().unwrap().push(Frame { kind, start, payload }),
            6 => {
                let mut end = Input(stored);
                assert_eq!(end.le(8), position - segment_start, "bytes before the end frame");
                assert!(end.le(8) <= end.le(8), "the earliest time is after the latest");
            }
            _ => skip(kind),
        }
    }
    segments
}

#[derive(Default, Clone, Copy)]
struct Context {
    pid: Option<u32>,
    tid: Option<u32>,
    comm: u64,
    namespaces: u64,
    cgroup: u64,
}

#[derive(Default)]
struct Segment {
    events: HashMap<u64, String>,
    comms: HashMap<u64, String>,
    namespaces: HashMap<u64, Map<String, Value>>,
    cgroups: HashMap<u64, (u64, Option<String>)>,
    containers: HashMap<u64, String>,
    contexts: HashMap<u64, Context>,
    binaries: HashMap<u64, (u64, String)>,
    functions: Vec<(u64, Range<u64>, String)>,
    locations: HashMap<u64, (u64, u64)>,
    stacks: HashMap<u64, (u64, u64)>,
}

impl Segment {
    fn define(&mut self, kind: u64, mut r: Input) {
        match kind {
            2 => {
                let (_run, _texts, _cpus) =
                    (r.num(), [(); 6].map(|()| r.text()), r.list(Input::num));
                let (_namespaces, _has_wall, _notices) =
                    (r.list(Input::namespace), r.flag(), r.list(Input::text));
            }
            4 => {
                self.events.insert(r.num(), r.text());
                let (_numbers, _call_graph, _format) =
                    ([(); 4].map(|()| r.num()), r.le(1), r.text());
            }
            6 => _ = self.comms.insert(r.num(), r.text()),
            8 => {
                let (first, count, [mut shapes, _details, _generations, mut inodes]) =
                    (r.num(), r.num(), r.columns());
                let (mut last_of_kind, mut inode) = (std::collections::HashMap::new(), 0);
                for id in first..first + count {
                    let members = (0..shapes.varint()).map(|_| {
                        let shape = shapes.varint();
                        if shape % 2 == 1 {
                            inode = add_zigzag(inode, inodes.varint());
                            last_of_kind.insert(shape / 2, inode);
                        }
                        Input::member(shape / 2, last_of_kind[&(shape / 2)])
                    });
                    self.namespaces.insert(id, members.collect());
                }
            }
            10 => {
                let (count, [mut paths, mut numbers, _times, mut ids], mut last) =
                    (r.num(), r.columns(), [0; 3]);
                for _ in 0..count {
                    let mut path = String::from_utf8_lossy(paths.column().0).into_owned();
                    if path.contains('\0') {
                        path = path.replacen(
                            '\0',
                            &ids.take(32)
                                .iter()
                                .map(|byte| format!("{byte:02x}"))
                                .collect::<String>(),
                            1,
                        );
                    }
                    last = last.map(|before| add_zigzag(before, numbers.varint()));
                    self.cgroups
                        .insert(last[0], (last[1], Some(path).filter(|path| !path.is_empty())));
                }
            }
            12 => _ = (r.num(), r.num()),
            14 => {
                let (cgroup, [_runtime, _id, name, ..]) = (r.num(), [(); 7].map(|()| r.text()));
                let _labels = r.list(|r| (r.text(), r.text()));
                self.containers.insert(cgroup, name);
            }
            16 => {
                let (id, pid) = (r.num(), r.opt(|r| r.num() as u32));
                let tid = r.opt(|r| pid.unwrap_or(0).wrapping_add(r.num() as u32));
                self.contexts.insert(
                    id,
                    Context { pid, tid, comm: r.num(), namespaces: r.num(), cgroup: r.num() },
                );
                let _is_kernel_thread = r.flag();
            }
            18 => _ = self.binaries.insert(r.num(), (r.le(1), r.text())),
            20 => {
                _ = (r.num(), r.text(), r.list(|r| [r.num(), r.num(), r.num()]), r.le(1), r.flag())
            }
            22 => {
                let (binary, count, [mut ranges, names]) = (r.num(), r.num(), r.columns());
                let (mut names, mut end) = (names.0.split(|&byte| byte == 0), 0);
                for _ in 0..count {
                    let start = add_zigzag(end, ranges.varint());
                    end = start.wrapping_add(ranges.varint());
                    self.functions.push((
                        binary,
                        start..end,
                        String::from_utf8_lossy(names.next().unwrap()).into(),
                    ));
                }
            }
            24 => {
                let (first, count, [mut binaries, mut high, mut low]) =
                    (r.num(), r.num(), r.columns());
                for id in first..first + count {
                    self.locations.insert(id, (binaries.varint(), high.varint() << 8 | low.le(1)));
                }
            }
            26 => {
                let (first, count, mut highest) = (r.num(), r.num(), r.num());
                let [mut callers, mut locations] = r.columns();
                for id in first..first + count {
                    let caller = callers.varint().checked_sub(1).unwrap_or(id - 1);
                    self.stacks.insert(id, (caller, rising(locations.varint(), &mut highest)));
                }
            }
            _ => skip(kind),
        }
    }

    fn stack(&self, mut id: u64) -> Vec<Value> {
        let mut frames = Vec::new();
        while id > 2 && frames.len() < 1024 {
            let (caller, location) = self.stacks[&id];
            let (binary, offset) = self.locations[&location];
            let mut names = self
                .functions
                .iter()
                .filter(|f| f.0 == binary && f.1.contains(&offset))
                .map(|f| &f.2);
            let name = names
                .next()
                .filter(|&first| !first.is_empty() && names.all(|other| other == first));
            let is_kernel = self.binaries.get(&binary).is_some_and(|binary| binary.0 == 1);
            frames.push(json!({"offset": format!("{:#x}", if is_kernel { !offset } else { offset }), "sym": name}));
            id = caller;
        }
        frames
    }

    fn samples(&self, start: u64, mut r: Input, out: &mut Vec<Value>) {
        let known = r.num();
        let runs = r.list(|r| {
            (r.num(), r.opt(Input::num), r.num(), r.num(), r.num(), r.opt(Input::num), r.flag())
        });
        let [mut low, mut high, mut contexts, mut stacks, mut periods, mut sizes, mut payloads] =
            r.columns();
        for (event, cpu, count, first, step, period, has_payloads) in runs {
            let (mut time, mut context, mut stack, mut highest) =
                (start.wrapping_add(first), 0, 0, known);
            for index in 0..count {
                if index > 0 {
                    time = add_zigzag(time.wrapping_add(step), high.varint() << 8 | low.le(1));
                }
                context = contexts.varint().checked_sub(1).unwrap_or(context);
                stack =
                    stacks.varint().checked_sub(1).map_or(stack, |code| rising(code, &mut highest));
                if has_payloads {
                    payloads.take(sizes.varint().saturating_sub(1));
                }
                let task = self.contexts.get(&context).copied().unwrap_or_default();
                let mut ancestry =
                    successors(Some(task.cgroup), |id| Some(self.cgroups.get(id)?.0));
                out.push(json!({
                    "type": "sample", "monotonic_ns": time, "event": self.events[&event], "cpu": cpu,
                    "pid": task.pid, "tid": task.tid, "comm": self.comms.get(&task.comm),
                    "period": period.unwrap_or_else(|| periods.varint()),
                    "cgroup": self.cgroups.get(&task.cgroup).map(|cgroup| &cgroup.1),
                    "container": ancestry.find_map(|id| self.containers.get(&id)),
                    "namespaces": self.namespaces.get(&task.namespaces), "stack": self.stack(stack),
                }));
            }
        }
        assert!(
            [low, high, contexts, stacks, periods, sizes, payloads]
                .iter()
                .all(|column| column.0.is_empty())
        );
    }

    fn tasks(&self, mut time: u64, mut r: Input, out: &mut Vec<Value>) {
        let (count, [mut steps, mut tasks, mut arguments, mut high, mut low]) =
            (r.num(), r.columns());
        let (mut pid, mut mapping, mut set) = (0, 0, 0);
        let add_pid = |base: u32, code| add_zigzag(base.into(), code) as u32;
        for _ in 0..count {
            let byte = steps.le(1);
            let args: Vec<_> = (0..byte & 7).map(|_| arguments.varint()).collect();
            time = add_zigzag(time, high.varint() << 16 | low.le(2));
            pid = add_pid(pid, tasks.varint());
            let tid = add_pid(pid, tasks.varint());
            let mut entry = match byte >> 3 {
                0 => {
                    let parent = args[0]
                        .checked_sub(64)
                        .map_or_else(|| pid.wrapping_sub(args[0] as u32), |parent| parent as u32);
                    json!({"type": "fork", "tid": tid, "parent_pid": parent, "parent_tid": add_pid(parent, args[1])})
                }
                1 => json!({"type": "exit", "tid": tid}),
                step @ (2 | 3) => {
                    json!({"type": "comm", "tid": tid, "comm": self.comms.get(&args[0]), "exec": step == 3})
                }
                4 => {
                    set = add_zigzag(set, args[0]);
                    json!({"type": "namespaces", "tid": tid, "namespaces": self.namespaces.get(&set)})
                }
                5 => json!({
                    "type": "task", "tid": tid, "comm": self.comms.get(&args[0]),
                    "namespaces": self.namespaces.get(&args[1]),
                }),
                6 => {
                    mapping = add_zigzag(mapping, args[3]);
                    let [size, offset, start] =
                        [args[1], args[2], mapping].map(|value| value.rotate_left(12));
                    json!({
                        "type": "mmap", "path": self.binaries.get(&args[0]).map(|binary| &binary.1),
                        "start": format!("{start:#x}"), "size": size, "offset": format!("{offset:#x}"),
                    })
                }
                _ => continue,
            };
            (entry["monotonic_ns"], entry["pid"]) = (time.into(), pid.into());
            out.push(entry);
        }
        assert!([steps, tasks, arguments, high, low].iter().all(|column| column.0.is_empty()));
    }

    fn timeline(&self, kind: u64, start: u64, mut r: Input, out: &mut Vec<Value>) {
        match kind {
            32 => self.samples(start, r, out),
            34 => self.tasks(start, r, out),
            36 | 38 => {
                let (_from, to, cause, cpu) = (r.num(), r.num(), r.le(1), r.opt(Input::num));
                if kind == 36 {
                    let event = r.opt(Input::num).map(|id| &self.events[&id]);
                    out.push(json!({
                        "type": "lost", "monotonic_ns": to, "cpu": cpu, "event": event, "count": r.num(),
                        "ring": cause == 0,
                    }));
                }
            }
            _ => skip(kind),
        }
    }
}

fn decode(file: &[u8]) -> Vec<Value> {
    let mut out = Vec::new();
    for mut frames in segments(file) {
        // A name can come later than the samples that need it.
        frames.sort_by_key(|frame| frame.kind);
        let mut segment = Segment::default();
        for frame in frames {
            let mut records = Input(&frame.payload);
            while !records.0.is_empty() {
                let (kind, body) = (records.varint(), records.column());
                match frame.kind {
                    2 => segment.define(kind, body),
                    _ => segment.timeline(kind, frame.start, body, &mut out),
                }
            }
        }
    }
    out
}

fn frames(line: &Value) -> impl Iterator<Item = &Value> {
    line["stack"].as_array().into_iter().flatten()
}

/// Sorted by what is compared, because the page does not order entries that have the same time.
fn comparable<'a>(lines: &'a [Value], kind: &str, fields: &str) -> Vec<(String, &'a Value)> {
    let field = |line: &Value, name: &str| match name {
        "stack" => frames(line).map(|frame| frame["offset"].clone()).collect(),
        "namespaces" => (line[name].as_object().into_iter().flatten())
            .filter_map(|(kind, inode)| Some((kind.as_str(), inode.as_str()?.split('#').next())))
            .collect::<std::collections::BTreeMap<_, _>>()
            .into_iter()
            .collect(),
        "ring" => (line[name] == true || line["cause"] == "ring").into(),
        _ => line[name].clone(),
    };
    let key = |line| {
        Value::from_iter(
            ["monotonic_ns"].into_iter().chain(fields.split(' ')).map(|f| field(line, f)),
        )
    };
    let mut keyed: Vec<_> =
        lines.iter().filter(|l| l["type"] == kind).map(|l| (key(l).to_string(), l)).collect();
    keyed.sort_by(|a, b| a.0.cmp(&b.0));
    keyed
}

fn check(path: &Path) {
    let decoded = decode(&fs::read(path).unwrap());
    assert!(decoded.iter().any(|line| line["type"] == "sample"), "{path:?} has no samples");
    let dump = zstd::decode_all(fs::File::open(path.with_extension("jsonl.zst")).unwrap()).unwrap();
    let dump: Vec<Value> =
        serde_json::Deserializer::from_slice(&dump).into_iter().map(Result::unwrap).collect();
    // The dump demangles other names, and the file does not.
    let is_plain =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    for (kind, fields) in [
        ("sample", "event cpu pid tid comm period cgroup namespaces stack"),
        ("fork", "pid tid parent_pid parent_tid"),
        ("exit", "pid tid"),
        ("comm", "pid tid comm exec"),
        ("namespaces", "pid tid namespaces"),
        ("task", "pid tid comm namespaces"),
        ("mmap", "pid start size offset path"),
        ("lost", "cpu event count ring"),
    ] {
        let (ours, theirs) = (comparable(&decoded, kind, fields), comparable(&dump, kind, fields));
        assert_eq!(ours.len(), theirs.len(), "{path:?}: number of {kind} lines");
        for ((key, ours), (expected, theirs)) in ours.into_iter().zip(theirs) {
            assert_eq!(key, expected, "{path:?}: {kind}");
            if kind == "sample" && theirs["container"] == "web" {
                assert_eq!(ours["container"], "web", "{path:?}: {key}");
            }
            for (ours, theirs) in frames(ours).zip(frames(theirs)) {
                if let Some(name) = theirs
                    .get("sym")
                    .filter(|sym| sym.is_null() || sym.as_str().is_some_and(is_plain))
                {
                    assert_eq!(&ours["sym"], name, "{path:?}: {theirs}");
                }
            }
        }
    }
}

#[test]
fn the_format_page_is_enough_to_decode_the_golden_files() {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden")).unwrap();
    let is_golden = |name: &str| name.starts_with('v') && name.ends_with(".bin");
    let files: Vec<_> = folder
        .map(Result::unwrap)
        .filter(|f| f.file_name().to_str().is_some_and(is_golden))
        .collect();
    assert!(!files.is_empty());
    files.iter().for_each(|file| check(&file.path()));
}
