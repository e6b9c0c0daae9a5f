//! The functions of Python, Java and JavaScript, against programs that log which of them ran when.
//!
//! These runs are short, so their bounds are wider than the rates of `benches/runtimes.rs`.

use crate::common::*;
use crate::live::truth::{Score, managed_frames};
use crate::live::*;
use serde_json::Value;

live_tests! {
    debians_python_is_named_in_each_kind_of_program: [Root, Program("python3")],
    each_python_is_named: [Root, OptionalProgram("lab-python3.14")],
    debians_java_is_named: [Root, Program("javac")],
    each_java_is_named: [Root, Program("javac"), OptionalProgram("lab-java25")],
    each_node_is_named: [Root, OptionalProgram("lab-node24")],
    java_code_that_is_replaced_never_has_its_successors_name: [Root, Program("javac")],
    closures_that_the_collector_moves_keep_their_names: [Root, OptionalProgram("lab-node24")],
    a_busy_host_causes_no_wrong_frame: [Root, Program("python3")],
    a_reader_without_real_time_causes_no_wrong_frame: [Root, Program("python3")],
    managed_frames_replace_the_interpreters_own: [Root, Program("python3")],
    a_python_handler_that_waits_is_named: [Root, Program("python3")],
    a_cyclic_or_huge_chain_costs_only_its_own_frames: [Root, Program("python3")],
    a_read_that_hangs_stops_its_cpu_only_for_a_moment: [Root, Program("python3")],
    an_orphan_of_a_command_is_named: [Root, Program("python3")],
    an_unknown_version_is_refused_by_name: [Root],
    other_programs_start_no_reader: [Root, Program("python3")],
    each_runtime_is_named_under_the_unit: [Root, Slow, OptionalProgram("lab-node24")],
}

const DEBIANS_PYTHON: &str = "/usr/bin/python3";
const FAST: &str = "-F 499";

/// Asserts that at most one of many samples is wrong, and that `min_named` of them are right.
#[track_caller]
fn assert_score(score: &Score, min_named: f64, context: &str) {
    assert!(score.samples > 100, "{context}: {score:?}");
    assert!(score.wrong.len() <= 1 && score.named() >= min_named, "{context}: {score:?}");
}

fn debians_python_is_named_in_each_kind_of_program() {
    let dir = TestDir::new();
    for mode in ["io", "threads", "fork", "asyncio"] {
        assert_score(&dir.record_truth("-F 999", DEBIANS_PYTHON, &format!("{mode} 1")), 0.9, mode);
    }
}

fn each_python_is_named() {
    let dir = TestDir::new();
    for python in ["lab-python3.10", "lab-python3.12", "lab-python3.13", "lab-python3.14"] {
        assert_score(&dir.record_truth(FAST, python, "threads 1"), 0.9, python);
    }
}

fn debians_java_is_named() {
    let dir = TestDir::new();
    assert_score(&dir.record_truth(FAST, "java -Xint", "io 2"), 0.8, "interpreted");
    assert_score(&dir.record_truth(FAST, "java", "mix 2"), 0.9, "compiled");
    let functions = ["shop.Truth.main", "shop.Truth$Compress.run", "deflate"];
    let mut stacks = dir.stacks("");
    stacks.retain(|stack, _| stack.iter().any(|frame| frame == "deflate"));
    assert!(share(&stacks, |stack| passes_through(stack, &functions)) > 0.9, "{stacks:?}");
    assert!(dir.rows("srcfile", "").contains_key("shop/Truth.java"));
}

fn each_java_is_named() {
    let dir = TestDir::new();
    for java in ["lab-java21", "lab-java25"] {
        assert_score(&dir.record_truth(FAST, java, "mix 2"), 0.9, java);
    }
}

fn each_node_is_named() {
    let dir = TestDir::new();
    for node in ["lab-node20", "lab-node22", "lab-node24"] {
        assert_score(&dir.record_truth(FAST, node, "mix 2"), 0.7, node);
        let rows = dir.rows("sym,srcline", "");
        let is_at_its_line =
            |row: &String| row.starts_with("tiny|") && row.ends_with("truth.js:15");
        assert!(rows.keys().any(is_at_its_line), "{rows:?}");
    }
}

fn java_code_that_is_replaced_never_has_its_successors_name() {
    let java = "java -XX:ReservedCodeCacheSize=3m -Xlog:disable -XX:-PrintWarnings";
    assert_score(&TestDir::new().record_truth(FAST, java, "churn 4"), 0.0, "a full code cache");
}

fn closures_that_the_collector_moves_keep_their_names() {
    let node = "lab-node24 --max-semi-space-size=1 --stress-compaction";
    assert_score(&TestDir::new().record_truth(FAST, node, "garbage 2"), 0.5, "a moving collector");
}

fn a_busy_host_causes_no_wrong_frame() {
    let dir = TestDir::new();
    let count = 2 * std::thread::available_parallelism().unwrap().get();
    let _others: Vec<Process> = (0..count).map(|_| dir.spawn("workload burn 60000")).collect();
    assert_score(&dir.record_truth("-F 999", DEBIANS_PYTHON, "threads 2"), 0.9, "busy");
}

fn a_reader_without_real_time_causes_no_wrong_frame() {
    let dir = TestDir::new();
    let program = dir.truth_command(DEBIANS_PYTHON);
    dir.run(&format!(
        "prlimit --rtprio=0 setpriv --bounding-set=-sys_nice \
             nsrecord --call-graph dwarf -F 999 -- {program} threads 2 | cat >calls.txt"
    ));
    assert_score(&dir.score(""), 0.2, "without real time");
}

fn managed_frames_replace_the_interpreters_own() {
    let dir = TestDir::new();
    dir.record_truth(FAST, DEBIANS_PYTHON, "mix 1.5");
    let is_in_loop = |frame: &String| frame == "_PyEval_EvalFrameDefault";
    let mut stacks = dir.stacks("");
    stacks.retain(|stack, _| stack.iter().any(|frame| frame == "compress"));
    let callers = ["_start", "<module>", "main", "run", "nest", "compress"];
    assert!(share(&stacks, |stack| passes_through(stack, &callers)) > 0.9, "{stacks:?}");
    assert!(stacks.keys().any(|stack| passes_through(stack, &["compress", "deflate"])));
    assert!(!stacks.keys().flatten().any(is_in_loop), "{stacks:?}");
    let both = dir.stacks("--native");
    let callers = ["_PyEval_EvalFrameDefault", "<module>", "Cart.dedupe"];
    assert!(both.keys().any(|stack| passes_through(stack, &callers)), "{both:?}");

    let rows = dir.rows("dso,sym,srcline", "");
    let is_at_its_line =
        |row: &String| row.starts_with("[python]|Cart.dedupe|") && row.ends_with("truth.py:43");
    assert!(rows.keys().any(is_at_its_line), "{rows:?}");
    assert_contains(&dir.run("nsrecord info").stdout, &["Runtimes Python: "]);
    crate::decoder::assert_matches_dump(
        &crate::decoder::decode(&dir.read("out.bin")),
        &dir.dump(""),
    );

    dir.run("nsrecord export --format perf -o perf.data");
    let native = dir.rows("dso", "-i perf.data");
    assert!(native.contains_key("python3.11") && !native.contains_key("[python]"), "{native:?}");
    assert_eq!(dir.record_truth("--no-runtime-frames", DEBIANS_PYTHON, "mix 0.5").right, 0);
}

fn a_python_handler_that_waits_is_named() {
    let dir = TestDir::new();
    dir.write(
        "handlers.py",
        "import os, socket, time
near, far = socket.socketpair()
if os.fork() == 0:
    near.close()
    while delay := far.recv(1):
        time.sleep(delay[0] / 1000)
        far.send(b'x')
    os._exit(0)
def query(delay):
    near.send(bytes([delay]))
    near.recv(1)
def checkout(): [query(3) for _ in range(30)]
def search(): query(100)
end = time.monotonic() + 10
while time.monotonic() < end:
    checkout()
    search()
",
    );
    dir.run(&format!("nsrecord --waits --call-graph dwarf -- {DEBIANS_PYTHON} handlers.py"));
    let mut stacks = dir.stacks("--waits");
    stacks.retain(|stack, _| stack[2] == "io" && stack.iter().any(|frame| frame.contains("recv")));
    for handler in ["checkout", "search"] {
        let handler_share = share(&stacks, |stack| passes_through(stack, &[handler, "query"]));
        assert!((0.15..0.8).contains(&handler_share), "{handler}: {stacks:?}");
    }
}

fn a_cyclic_or_huge_chain_costs_only_its_own_frames() {
    let dir = TestDir::new();
    // The offsets are those of `f_frame` and of `previous` in Python 3.11.
    dir.write(
        "chains.py",
        "import ctypes, sys, time
def spin(name):
    open('/proc/self/comm', 'w').write(name)
    end = time.monotonic() + 0.8
    while time.monotonic() < end: pass
def cyclic():
    frame = ctypes.c_uint64.from_address(id(sys._getframe()) + 24).value
    previous = ctypes.c_uint64.from_address(frame + 48)
    true_value, previous.value = previous.value, frame
    spin('cyclic')
    previous.value = true_value
def huge(depth): return huge(depth - 1) if depth else spin('huge')
sys.setrecursionlimit(10**6)
spin('first')
cyclic()
huge(200_000)
spin('plain')
",
    );
    dir.run(&format!("nsrecord {FAST} --call-graph dwarf -- {DEBIANS_PYTHON} chains.py"));
    let stacks_of = |comm: &str| dir.dump_samples(&format!("--comm {comm}"));
    let is_named = |sample: &Value| managed_frames(sample) == ["spin", "<module>"];
    let plain = stacks_of("plain");
    assert!(plain.iter().filter(|sample| is_named(sample)).count() > plain.len() / 2);
    for comm in ["cyclic", "huge"] {
        let samples = stacks_of(comm);
        assert!(samples.len() > 100, "{comm}");
        assert!(samples.iter().all(|sample| managed_frames(sample).len() <= 400), "{comm}");
    }
    assert_eq!(dir.info("")["events"][0]["lost"], 0);
}

/// The child's chain of frames leads into a page whose faults nobody answers.
fn a_read_that_hangs_stops_its_cpu_only_for_a_moment() {
    let dir = TestDir::new();
    dir.write(
        "hang.py",
        "import ctypes, fcntl, mmap, os, struct, sys, time
SYS_USERFAULTFD, UFFDIO_API, UFFDIO_REGISTER = 323, 0xc018aa3f, 0xc020aa00
def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end: pass
def hang():
    page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    faults = ctypes.CDLL(None).syscall(SYS_USERFAULTFD, os.O_CLOEXEC)
    fcntl.ioctl(faults, UFFDIO_API, struct.pack('3Q', 0xaa, 0, 0))
    fcntl.ioctl(faults, UFFDIO_REGISTER, struct.pack('4Q', address, 4096, 1, 0))
    frame = ctypes.c_uint64.from_address(id(sys._getframe()) + 24).value
    ctypes.c_uint64.from_address(frame + 48).value = address
    spin(0.8)
    time.sleep(5)
    os._exit(0)
def later(): spin(1)
os.sched_setaffinity(0, [0])
if os.fork() == 0: hang()
time.sleep(4.5)
later()
sys.exit(os.wait()[1] != 0)
",
    );
    dir.run(&format!("nsrecord {FAST} --call-graph dwarf -- {DEBIANS_PYTHON} hang.py"));
    let stacks = dir.stacks("");
    let samples_in = |name: &str| samples_where(&stacks, |stack| stack.iter().any(|it| it == name));
    assert!(samples_in("later") > 250 && samples_in("hang") < 10, "{stacks:?}");
}

fn an_orphan_of_a_command_is_named() {
    let dir = TestDir::new();
    let program = dir.truth_command(DEBIANS_PYTHON);
    dir.run(&format!(
        "nsrecord {FAST} --call-graph dwarf -- sh -c '({program} mix 3 &) | cat' >calls.txt"
    ));
    assert_score(&dir.score(""), 0.5, "an orphan");
}

fn an_unknown_version_is_refused_by_name() {
    let dir = TestDir::new();
    dir.write(
        "future.c",
        "#include <time.h>
         char PyCode_Type[64], PyUnicode_Type[64], _PyRuntime[4096];
         const unsigned long Py_Version = 0x036300f0;
         int main(void) { while (clock() < CLOCKS_PER_SEC) for (volatile int i = 0; i < 99999; i++); }",
    );
    dir.run(&format!(
        "cc -rdynamic -o python3 future.c; nsrecord {FAST} --call-graph dwarf -- ./python3"
    ));
    let missing = &dir.info("")["events"][0]["runtimes"][0]["missing"][0];
    assert_eq!(row_label(missing, "reason,runtime"), "unsupported|Python 3.99");
    let report = dir.run("nsrecord report").stdout;
    assert_contains(&report, &["Python samples lack their functions", "Python 3.99; use", "main"]);
}

fn other_programs_start_no_reader() {
    let (dir, cgroup) = (TestDir::new(), Cgroup::new());
    let recorder = dir.start_recorder(&format!("-G {} --call-graph dwarf", cgroup.path));
    let python = format!("{DEBIANS_PYTHON} -c 'sum(range(20_000_000))'");
    dir.run(&format!("workload join {} burn 300; {python}", cgroup.dir));
    assert_eq!(recorder.find_thread("nsr-frames"), None);
    dir.run(&format!("workload join {} run {python}", cgroup.dir));
    wait_until("there is a reader", || recorder.find_thread("nsr-frames").is_some());
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", recorder.pid())).unwrap();
    let run_time = limits.lines().find(|line| line.starts_with("Max realtime timeout")).unwrap();
    assert_contains(run_time, &["1000000"]);
    recorder.stop();
}

/// Under emulation the unwind tables take many seconds, and samples have no managed frames until
/// then.
fn each_runtime_is_named_under_the_unit() {
    let dir = TestDir::new();
    dir.run(
        "lab=$PROJECT/tests/lab
         mv $($PROJECT/packaging/build-deb $(which nsrecord) .) nsrecord.deb
         $lab/make-runtimes-root
         $lab/vm-run-full -t 1200 -m 3072 -f ./nsrecord.deb -f ./root.tar -o . $lab/runtimes-trial",
    );
    let threads = dir.read_text("threads.txt");
    let is_real_time = |line: &str| line.split_whitespace().eq(["nsr-frames-0", "FF", "1"]);
    assert!(threads.lines().any(is_real_time), "{threads}");
    for container in ["py", "js", "jvm"] {
        let score = dir.score(&format!("-i store --container {container}"));
        println!("{container}: {score:?}");
        assert_score(&score, 0.5, container);
    }
}
