//! Measures how well the functions of Python, Java and JavaScript are named, and what that costs.
//! It needs root, and the runtimes that `tests/run` installs on the `PATH`.
//!
//! `cargo bench --bench runtimes -- [truth] [real] [peers] [cost]`. Without a name it runs all, in
//! about a quarter of an hour. `BENCH_SECONDS` changes the length of a run from 8, and
//! `BENCH_RUNTIME` selects the runtimes by a part of their name.

#[path = "../tests/support/common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod common;
#[path = "../tests/support/live/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod live;

use common::{TestDir, array, number};
use live::Cgroup;
use live::truth::Score;
use std::collections::BTreeMap;

const PYTHONS: [&str; 5] =
    ["lab-python3.10", "/usr/bin/python3", "lab-python3.12", "lab-python3.13", "lab-python3.14"];
const JAVAS: [&str; 3] = ["java", "lab-java21", "lab-java25"];
const NODES: [&str; 3] = ["lab-node20", "lab-node22", "lab-node24"];
/// The peers do not know later versions.
const PEERS_PYTHON: &str = "/usr/bin/python3";

struct Bench {
    dir: TestDir,
    seconds: u32,
    only: String,
}

fn main() {
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    names.retain(|name| !name.starts_with('-'));
    let wants = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    let bench = Bench {
        dir: TestDir::new(),
        seconds: std::env::var("BENCH_SECONDS").map_or(8, |text| text.parse().unwrap()),
        only: std::env::var("BENCH_RUNTIME").unwrap_or_default(),
    };
    if wants("truth") {
        bench.print_truth();
    }
    if wants("real") {
        bench.print_real_programs();
    }
    if wants("peers") {
        bench.print_peers();
    }
    if wants("cost") {
        bench.print_cost();
    }
}

/// The median times in microseconds in which a loop that reads the clock did not run.
#[derive(Clone, Copy)]
struct Stalls {
    at_samples: f64,
    /// Most others are the scheduler's ticks, which pass the trigger's filter too.
    others: f64,
    others_a_second: f64,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Bench {
    fn selected<const N: usize>(&self, runtimes: [&'static str; N]) -> Vec<&'static str> {
        runtimes.into_iter().filter(|runtime| runtime.contains(&self.only)).collect()
    }

    fn print_truth(&self) {
        println!("\n| Runtime | Program | Samples | Named, % | Wrong | Worst share, points |");
        println!("|---|---|---|---|---|---|");
        for runtime in [self.selected(PYTHONS), self.selected(JAVAS), self.selected(NODES)].concat()
        {
            for mode in ["mix", "io"] {
                let args = format!("{mode} {}", self.seconds);
                let score = self.dir.record_truth("-F 997", runtime, &args);
                let Score { samples, wrong, worst_share_error, .. } = &score;
                let (named, error) = (100.0 * score.named(), 100.0 * worst_share_error);
                println!(
                    "| {runtime} | {mode} | {samples} | {named:.1} | {} | {error:.1} |",
                    wrong.len()
                );
                wrong.iter().take(3).for_each(|example| eprintln!("{example}"));
            }
        }
    }

    fn print_real_programs(&self) {
        println!("\n| Runtime | Program | Samples | With managed frames, % | Commonest cause |");
        println!("|---|---|---|---|---|");
        let seconds = self.seconds;
        let bin = self.dir.pip_install("pip");
        self.dir.run(&format!(
            "{bin}/pip -q install --target packages flask gunicorn
             rm -f packages/*/*.so
             npm install --silent --prefix . typescript@5 @types/node@20"
        ));
        for python in self.selected(PYTHONS) {
            let server = "$PROJECT/benches/workloads/shop.py";
            self.print_coverage(
                python,
                "Flask",
                &format!("env PYTHONPATH=packages {python} {server} {seconds}"),
            );
        }
        for java in self.selected(JAVAS) {
            self.dir.run("javac --release 17 -d . $PROJECT/benches/workloads/Compile.java");
            let source = "$PROJECT/tests/workloads/Truth.java";
            self.print_coverage(java, "javac", &format!("{java} Compile {source} {}", 2 * seconds));
        }
        self.dir.write(
            "all.ts",
            "import ts from 'typescript'; import fs from 'fs'; fs.statSync(ts.version);",
        );
        for node in self.selected(NODES) {
            let tsc = "node_modules/typescript/bin/tsc --noEmit --strict --esModuleInterop --target es2022 --module node16";
            self.print_coverage(node, "tsc", &format!("{node} {tsc} all.ts"));
        }
    }

    fn print_coverage(&self, runtime: &str, program: &str, command: &str) {
        self.dir.run(&format!("nsrecord -F 199 --call-graph dwarf -- {command}"));
        let coverage = &self.dir.info("")["events"][0]["runtimes"][0];
        let missing = array(&coverage["missing"]);
        let named = number(&coverage["named"]);
        let samples = named + missing.iter().map(|cause| number(&cause["samples"])).sum::<u64>();
        let percent = 100.0 * named as f64 / samples as f64;
        let cause = missing.first().map_or("", |cause| cause["reason"].as_str().unwrap());
        println!("| {runtime} | {program} | {samples} | {percent:.1} | {cause} |");
    }

    /// Returns the largest difference in points between the functions' shares of the CPU in
    /// `counts`, and their true ones.
    fn share_error(counts: &BTreeMap<String, f64>, truth: &BTreeMap<String, f64>) -> f64 {
        let share = |counts: &BTreeMap<String, f64>, name: &str| {
            let total: f64 = truth.keys().filter_map(|name| counts.get(name)).sum();
            100.0 * counts.get(name).unwrap_or(&0.0) / total
        };
        truth
            .keys()
            .map(|name| (share(counts, name) - share(truth, name)).abs())
            .fold(0.0, f64::max)
    }

    /// Returns the sums of folded stacks by their innermost frame that is one of `names`.
    fn by_function(folded: &str, names: &BTreeMap<String, f64>) -> BTreeMap<String, f64> {
        let mut counts = BTreeMap::new();
        for (stack, count) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
            let mut words = stack.rsplit([';', ':', ' ', '.']);
            if let Some((name, count)) =
                words.find(|it| names.contains_key(*it)).zip(count.parse::<f64>().ok())
            {
                *counts.entry(name.to_owned()).or_default() += count;
            }
        }
        counts
    }

    /// The truth is where the kernel's samples of the same run fell in the program's log.
    fn print_peers(&self) {
        println!("\n| Tool, at 499 Hz | Program | Worst share, points | Its CPU for a tick, µs |");
        println!("|---|---|---|---|");
        let bin = self.dir.pip_install("py-spy austin-dist==3.7.0");
        let tools = [
            ("nsrecord", "nsrecord -F 499 --call-graph dwarf -o own.bin -p $PID".to_owned()),
            (
                "py-spy",
                format!("{bin}/py-spy record -r 499 -f raw -o folded --nonblocking -p $PID"),
            ),
            ("austin", format!("{bin}/austin -s -i 2004 -o folded -p $PID")),
        ];
        let program = self.dir.truth_command(PEERS_PYTHON);
        for mode in ["mix", "io"] {
            for (name, tool) in &tools {
                self.dir.run(&format!(
                    "{program} {mode} {} >calls.txt & PID=$!
                     nsrecord -F 1999 --call-graph none --stats off -p $PID &
                     sleep 0.2
                     (TIMEFORMAT='%U %S'; time {{ {tool} >/dev/null 2>&1 || true; }}) 2>cpu.txt
                     wait",
                    self.seconds
                ));
                let times = self.dir.read_text("cpu.txt");
                let cpu: f64 = times.split_whitespace().map(|it| it.parse::<f64>().unwrap()).sum();
                let truth = self.dir.score("").samples_by_function;
                let to_plain = |(name, count): (String, u64)| (name, count as f64);
                let truth: BTreeMap<String, f64> = truth.into_iter().map(to_plain).collect();
                if *name == "nsrecord" {
                    self.dir.run("nsrecord export -i own.bin --format folded -o folded");
                }
                let counts = Self::by_function(&self.dir.read_text("folded"), &truth);
                let micros = 1e6 * cpu / (499.0 * f64::from(self.seconds));
                println!(
                    "| {name} | {mode} | {:.1} | {micros:.0} |",
                    Self::share_error(&counts, &truth)
                );
            }
        }
    }

    /// Runs a program that prints its stalls, beside an idle Python that keeps the triggers open.
    fn measure_stalls(&self, command: &str, flag: &str) -> Stalls {
        let cgroup = Cgroup::new();
        let join = format!("workload join {} run", cgroup.dir);
        let recorder =
            self.dir.start_recorder(&format!("-G {} -F 49 --call-graph dwarf {flag}", cgroup.path));
        let _idle = self.dir.spawn(&format!("{join} {PEERS_PYTHON} -c 'input()'"));
        let log = self.dir.run(&format!("{join} {command} {}", self.seconds)).stdout;
        recorder.stop();
        let samples = self.dir.dump_samples("");
        let times: Vec<f64> =
            samples.iter().map(|it| number(&it["monotonic_ns"]) as f64 / 1e9).collect();
        let [mut at_samples, mut others] = [const { Vec::new() }; 2];
        for (start, end) in log.lines().filter_map(|line| line.split_once(' ')) {
            let [start, end] = [start, end].map(|time| time.parse::<f64>().unwrap());
            let has_sample = times.iter().any(|time| (start..end).contains(time));
            if has_sample { &mut at_samples } else { &mut others }.push(1e6 * (end - start));
        }
        let others_a_second = others.len() as f64 / f64::from(self.seconds);
        Stalls { at_samples: median(at_samples), others: median(others), others_a_second }
    }

    /// Prints by how much a program's stalls grow, as the median of three pairs of runs.
    fn print_cost(&self) {
        println!(
            "\n| Program, at 49 Hz | A sample, µs | Without frames | Lost, % | Other stalls, µs | Without |"
        );
        println!("|---|---|---|---|---|---|");
        let workloads = "$PROJECT/benches/workloads";
        self.dir.run(&format!("cc -O2 -o stalls {workloads}/stalls.c"));
        for (name, command) in [
            ("Python", format!("{PEERS_PYTHON} {workloads}/stalls.py")),
            ("Node", format!("lab-node24 {workloads}/stalls.js")),
            ("C", "./stalls".to_owned()),
        ] {
            let run_pair =
                |_| ["", "--no-runtime-frames"].map(|flag| self.measure_stalls(&command, flag));
            let pairs: Vec<[Stalls; 2]> = (0..3).map(run_pair).collect();
            let medians = |field: fn(&Stalls) -> f64| {
                [0, 1].map(|side| median(pairs.iter().map(|pair| field(&pair[side])).collect()))
            };
            let ([with, without], [others, others_without]) =
                (medians(|it| it.at_samples), medians(|it| it.others));
            let lost = (with - without) * 49.0 / 1e4;
            let [rate, _] = medians(|it| it.others_a_second);
            println!(
                "| {name} | {with:.0} | {without:.0} | {lost:.2} | {others:.1} ({rate:.0} a second) | {others_without:.1} |"
            );
        }
    }
}
