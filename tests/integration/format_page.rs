//! `docs/format.md` is enough to read what nsrecord wrote at its release, and what it writes now.
//!
//! The second decoder's results are compared with what went into the encoder, and with `dump`.

use crate::common::*;
use crate::decoder::{ALL_RECORD_KINDS, Contents, assert_matches_dump, decode};
use crate::fixtures::encoded::add_samples;
use crate::fixtures::perf_data::every_kind_of_record;
use crate::fixtures::{GOLDEN_V1, MILLISECOND, SECOND, TWO_PM, golden_files, shop};
use nsrecord::testing::harness::{PipelineHarness, now};
use nsrecord::testing::stages::Encoding;
use nsrecord::testing::synthetic::{self, Rng};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::process::Stdio;

/// Decodes `file`, and asserts that `dump` finds the same records in it.
fn decode_and_compare_with_dump(file: &[u8]) -> Contents {
    let dir = TestDir::new();
    dir.write("out.bin", file);
    let contents = decode(file);
    assert_matches_dump(&contents, &dir.dump(""));
    contents
}

#[test]
fn the_golden_files_decode_to_their_dumps() {
    for golden in golden_files() {
        assert_matches_dump(&decode(&fs::read(&golden.path).unwrap()), &golden.dump);
    }
}

#[test]
fn the_library_reads_what_is_written_by_the_page() {
    let contents = decode_and_compare_with_dump(&shop::recording());
    assert_eq!(contents.record_kinds, ALL_RECORD_KINDS.into());
}

/// A process of [`RandomHost`], as its samples must show it.
struct Process {
    pid: u32,
    comm: String,
    cgroup_id: u64,
    cgroup: String,
    netns: u64,
    binary: String,
}

/// Feeds the encoder with random processes and samples, and keeps what a reader must find.
struct RandomHost {
    encoding: Encoding,
    rng: Rng,
    processes: Vec<Process>,
    started_count: u32,
    /// For each sample, the values of [`sample_values`].
    expected: Vec<Value>,
}

const CODE_START: u64 = 0x55aa_0000_0000;
const CODE_BYTES: u64 = 1 << 24;

impl RandomHost {
    fn start_process(&mut self, time: u64) {
        self.started_count += 1;
        let serial = u64::from(self.started_count);
        // Pids and inodes both rise and fall, and half of the paths end in a container's id.
        let process = Process {
            pid: 1000 + self.started_count * 7919 % 100_003,
            comm: format!("app-{}", self.rng.below(5)),
            cgroup_id: (1 << 33) + serial * 104_729 % 1009,
            cgroup: match serial % 2 {
                0 => format!("/docker/{:064x}", serial * 0x1234_5678_9abc),
                _ => format!("/system.slice/unit-{serial}.service"),
            },
            netns: 4_026_532_000 + serial * 37 % 1009,
            binary: format!("binary-{}", self.rng.below(4)),
        };
        let pid = process.pid;
        self.encoding.apply(&[
            synthetic::cgroup(time, process.cgroup_id, &process.cgroup),
            synthetic::fork(time, pid, 1),
            synthetic::namespaces(time, pid, 1, &[1, 2, 3, 4, 5, 6, 7]),
            synthetic::namespaces(time + 1, pid, pid, &[process.netns, 2, 3, 4, 5, 6, 7]),
            synthetic::exec(time + 2, pid, &process.comm),
            synthetic::map(time + 3, pid, CODE_START, CODE_BYTES, &format!("/{}", process.binary)),
        ]);
        self.processes.push(process);
    }

    fn end_oldest_process(&mut self, time: u64) {
        let process = self.processes.remove(0);
        self.encoding.apply(&[synthetic::exit(time, process.pid)]);
    }

    /// Adds samples of `cpu` at uneven times in the 0.9 s from `start`. Some repeat the one before.
    fn add_samples(&mut self, cpu: u32, start: u64) {
        let mut records = Vec::new();
        let mut time = start;
        while time < start + 800 * MILLISECOND {
            let process = &self.processes[self.rng.below(self.processes.len() as u64) as usize];
            let depth = 1 + self.rng.below(6);
            let offsets: Vec<u64> = (0..depth).map(|_| 1 + self.rng.below(12) * 0x1_2345).collect();
            let addresses: Vec<u64> = offsets.iter().map(|offset| CODE_START + offset).collect();
            // A caller is stored as its return address less one.
            let frames: Vec<String> = (0..)
                .zip(offsets)
                .map(|(depth, offset)| format!("{}|{:#x}", process.binary, offset - depth.min(1)))
                .collect();
            for _ in 0..=self.rng.below(3) {
                let longest_step = if self.rng.below(4) == 0 { 30 * MILLISECOND } else { 300 };
                time += 1 + self.rng.below(longest_step);
                records.push(synthetic::sample(time, process.pid, process.cgroup_id, &addresses));
                let Process { pid, comm, cgroup, netns, .. } = process;
                let netns = netns.to_string();
                self.expected.push(json!([TWO_PM + time, cpu, pid, comm, cgroup, netns, frames]));
            }
        }
        add_samples(&mut self.encoding, cpu, &records);
    }
}

/// Returns those values of a decoded sample that [`RandomHost`] knows.
fn sample_values(sample: &Value) -> Value {
    let frames: Vec<String> =
        array(&sample["stack"]).iter().map(|frame| row_label(frame, "dso,offset")).collect();
    let [time, cpu, pid, comm, cgroup] =
        ["time", "cpu", "pid", "comm", "cgroup"].map(|name| &sample[name]);
    json!([time, cpu, pid, comm, cgroup, sample["namespaces"]["net"], frames])
}

/// Returns the text of each value, sorted.
fn sorted_text(values: impl IntoIterator<Item = Value>) -> Vec<String> {
    let mut texts: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    texts.sort();
    texts
}

fn encode_and_check_random_host() -> Contents {
    let mut host = RandomHost {
        encoding: Encoding::new("random", TWO_PM as i64),
        rng: Rng(11),
        processes: Vec::new(),
        started_count: 0,
        expected: Vec::new(),
    };
    let mut file = Vec::new();
    for second in 0..6 {
        let start = second * SECOND;
        for index in 0..4 {
            host.start_process(start + index * MILLISECOND);
        }
        host.end_oldest_process(start + 5 * MILLISECOND);
        for cpu in [0, 1, 300] {
            host.add_samples(cpu, start + 10 * MILLISECOND);
        }
        let end = start + SECOND;
        file.extend(if second % 3 == 2 {
            host.encoding.close(end)
        } else {
            host.encoding.seal(end)
        });
    }

    let contents = decode_and_compare_with_dump(&file);
    assert!(host.expected.len() > 1000);
    let decoded = contents.of_type("sample").into_iter().map(sample_values);
    assert_eq!(sorted_text(decoded), sorted_text(host.expected));
    let types = count_by(&contents.records, "type");
    assert_eq!([types["segment"], types["fork"], types["comm"], types["exit"]], [2, 24, 24, 6]);
    contents
}

/// Returns the recording that nsrecord converts `perf_data` into.
///
/// That is a file without a name in `$TMPDIR`, which /proc shows for as long as the program runs.
fn converted(perf_data: &[u8]) -> Vec<u8> {
    let dir = TestDir::new();
    dir.write("perf.data", perf_data);
    fs::create_dir(dir.path("tmp")).unwrap();
    // The golden file's dump is more than a pipe holds, so the program waits until it is read.
    let mut command = dir.command(&format!("exec nsrecord dump -i perf.data -i {GOLDEN_V1}"));
    command.env("TMPDIR", dir.path("tmp")).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut dump = command.spawn().unwrap();
    dump.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

    let temporary_dir = dir.path("tmp").canonicalize().unwrap();
    let mut descriptors = fs::read_dir(format!("/proc/{}/fd", dump.id())).unwrap().flatten();
    let temporary = descriptors.find(|descriptor| {
        fs::read_link(descriptor.path()).is_ok_and(|target| target.starts_with(&temporary_dir))
    });
    let file = fs::read(temporary.expect("a temporary file").path()).unwrap();
    assert!(dump.wait_with_output().unwrap().status.success());
    file
}

fn convert_and_check_perf_data() -> Contents {
    let contents = decode_and_compare_with_dump(&converted(&every_kind_of_record().file()));

    let origin = contents.of_type("segment")[0];
    assert_eq!(row_label(origin, "host,kernel,machine,writer"), "perf-host|5.15.0|x86_64|perf 6.1");
    assert_eq!(origin["cpus"], json!([0, 1, 2, 3]));
    assert_eq!(origin["namespaces"]["mnt"], "6");
    let order = json!({
        "type": "event",
        "name": "shop:order",
        "perf_type": 2,
        "perf_config": 321,
        "frequency": 0,
        "period": 1,
        "call_graph": 1,
        "format": shop::ORDER_FORMAT,
    });
    assert_eq!(contents.of_type("event")[1], &order);
    let binaries = contents.of_type("binary");
    let app = binaries.iter().find(|binary| binary["path"] == "/srv/app").unwrap();
    assert_eq!(app["build_id"], "ab".repeat(20));

    let samples = contents.of_type("sample");
    let periods: BTreeSet<u64> = samples.iter().map(|sample| number(&sample["period"])).collect();
    assert_eq!(periods, (1_000_000..1_000_006).chain([1]).collect());
    let payload: String = shop::ORDER_PAYLOAD.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(count_by(samples.clone(), "payload"), counts([("", 7), (&payload, 2)]));
    let leaves = samples.iter().map(|sample| &sample["stack"][0]);
    assert_eq!(count_by(leaves, "sym"), counts([("-", 8), ("bpf_prog_1_filter", 1)]));
    assert_eq!(contents.of_type("lost")[0]["count"], 4);
    assert_eq!(contents.of_type("gap").last().unwrap()["from"], TWO_PM + 600 * MILLISECOND);
    contents
}

/// Runs the recorder's own threads on one sample in a cgroup that the host does not have, which
/// they therefore record as removed.
fn record_and_check_removed_cgroup() -> Contents {
    const ABSENT_CGROUP_ID: u64 = 1 << 50;
    /// Above the kernel's limit, so that no real process is looked at.
    const ABSENT_PID: u32 = 5_000_000;
    let dir = TestDir::new();
    let (harness, mut cpus) = PipelineHarness::start(1, &dir.path("out.bin")).unwrap();
    assert!(cpus[0].samples.push(&synthetic::sample(now(), ABSENT_PID, ABSENT_CGROUP_ID, &[1])));
    drop(cpus);
    assert_eq!(harness.stop().unwrap().written, 1);

    let contents = decode_and_compare_with_dump(&dir.read("out.bin"));
    assert!(
        contents.of_type("cgroup_removed").iter().any(|cgroup| cgroup["id"] == ABSENT_CGROUP_ID)
    );
    contents
}

/// Only a runtime's files lead to a Container record, so a live test has that one.
#[test]
fn every_other_kind_of_record_decodes_as_the_encoder_writes_it_now() {
    const CONTAINER: u64 = 14;
    let mut kinds = BTreeSet::from([CONTAINER]);
    kinds.extend(encode_and_check_random_host().record_kinds);
    kinds.extend(convert_and_check_perf_data().record_kinds);
    kinds.extend(record_and_check_removed_cgroup().record_kinds);
    assert!(kinds.is_superset(&ALL_RECORD_KINDS.into()), "{kinds:?}");
}
