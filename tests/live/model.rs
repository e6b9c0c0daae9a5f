//! Random forks, execs, mappings, replaced files, rewritten JIT code, stalls and losses, played
//! against the real recorder. Every sample says which code made it, and none may have another name.
//!
//! The steps follow from a seed. `NSRECORD_MODEL_SEEDS=100` tries more seeds than usual.

use crate::common::*;
use crate::live::*;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use std::ops::RangeInclusive;

live_tests! {
    no_sequence_of_changes_leads_to_a_wrong_name: [Root],
}

const DEFAULT_SEED_COUNT: u64 = 4;
const STEP_COUNT: usize = 500;
const PATHS: [&str; 3] = ["x", "y", "z"];
const FIRST_JIT_ID: u64 = 100;
/// More records than a sideband ring holds.
const FLOOD_RECORDS: u32 = 60_000;

/// What one of a process's slots holds.
#[derive(Clone, Copy, Default, PartialEq)]
enum Slot {
    #[default]
    Empty,
    /// The file that had this path when it was mapped.
    Library(&'static str),
    Jit,
    /// JIT code of the parent, for which this process's perf map has no line.
    InheritedJit,
}

type Slots = [Slot; 4];

/// A list of steps for `code.c` that grows, with the state that they lead to.
struct Script {
    rng: Xoshiro256PlusPlus,
    steps: Vec<String>,
    /// The slots of the running process last, and before that those of its waiting ancestors.
    processes: Vec<Slots>,
    next_jit_id: u64,
}

impl Script {
    fn generate(seed: u64) -> String {
        let mut script = Self {
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            steps: PATHS.map(|path| format!("recreate lib1 {path}")).into(),
            processes: vec![Slots::default()],
            next_jit_id: FIRST_JIT_ID,
        };
        while script.steps.len() < STEP_COUNT {
            let step = script.random_step();
            script.steps.extend(step);
        }
        let exits = "exit ".repeat(script.processes.len() - 1);
        format!("{} {exits} continue sleep 100", script.steps.join(" "))
    }

    fn pick(&mut self, range: RangeInclusive<u64>) -> u64 {
        self.rng.random_range(range)
    }

    fn slots(&mut self) -> &mut Slots {
        self.processes.last_mut().unwrap()
    }

    /// Returns a step, or `None` if the one that was drawn is not possible now.
    fn random_step(&mut self) -> Option<String> {
        let index = self.rng.random_range(0..4);
        let slot = self.slots()[index];
        let path = PATHS[self.rng.random_range(0..PATHS.len())];
        match self.pick(0..=199) {
            0..90 => (slot != Slot::Empty).then(|| format!("call {index}")),
            90..100 => Some("self".into()),
            100..116 => self.set_slot(index, Slot::Library(path), format!("load {index} {path}")),
            116..122 => self.set_slot(index, Slot::Empty, format!("unload {index}")),
            122..132 => self.replace_file(path),
            132..140 => self.compile(index),
            140..144 => self.fork(),
            144..149 if self.processes.len() > 1 => self.processes.pop().map(|_| "exit".into()),
            149..152 => {
                *self.slots() = Slots::default();
                Some(format!("exec program{}", self.pick(PROGRAM_IDS)))
            }
            152..154 => Some("stop".into()),
            154..164 => Some("continue".into()),
            164 if self.rng.random_bool(0.4) => Some(format!("stop flood {FLOOD_RECORDS}")),
            165..198 => Some(format!("sleep {}", self.pick(1..=40))),
            198 => Some("sleep 1000".into()),
            _ => None,
        }
    }

    fn set_slot(&mut self, index: usize, slot: Slot, step: String) -> Option<String> {
        self.slots()[index] = slot;
        Some(step)
    }

    fn replace_file(&mut self, path: &'static str) -> Option<String> {
        // A process crashes if the file that it has mapped is cut.
        let is_mapped = self.processes.iter().flatten().any(|slot| *slot == Slot::Library(path));
        let ways = &["recreate", "rename", "overwrite"][..if is_mapped { 2 } else { 3 }];
        let way = ways[self.rng.random_range(0..ways.len())];
        Some(format!("{way} lib{} {path}", self.pick(LIBRARY_IDS)))
    }

    fn compile(&mut self, index: usize) -> Option<String> {
        self.next_jit_id += 1;
        let is_anonymous = matches!(self.slots()[index], Slot::Jit | Slot::InheritedJit);
        let allocate = if is_anonymous { String::new() } else { format!("allocate {index}") };
        self.set_slot(index, Slot::Jit, format!("{allocate} compile {index} {}", self.next_jit_id))
    }

    fn fork(&mut self) -> Option<String> {
        let inherit = |slot| if slot == Slot::Jit { Slot::InheritedJit } else { slot };
        let child = self.slots().map(inherit);
        self.processes.push(child);
        Some("fork".into())
    }
}

fn no_sequence_of_changes_leads_to_a_wrong_name() {
    let seed_count = std::env::var("NSRECORD_MODEL_SEEDS")
        .map_or(DEFAULT_SEED_COUNT, |count| count.parse().unwrap());
    let lab = CodeLab::new();
    // The samples of libraries, of programs and of JIT code.
    let mut totals = [Naming::default(); 3];
    let mut lost_records = 0;
    for seed in 0..seed_count {
        let script = Script::generate(seed);
        println!("seed {seed}: {script}");
        for (id, naming) in lab.record(&script) {
            let kind = usize::from(id >= *PROGRAM_IDS.start()) + usize::from(id >= FIRST_JIT_ID);
            totals[kind].right += naming.right;
            totals[kind].unknown += naming.unknown;
        }
        let records = lab.dir.dump("");
        lost_records += records.iter().filter(|record| record["cause"] == "metadata").count();
    }
    println!("{totals:?}");
    assert!(lost_records > 0, "no seed has lost sideband records");
    for Naming { right, unknown } in totals {
        assert!(right > 0 && 4 * right >= unknown, "{totals:?}");
    }
    assert_eq!(number(&lab.dir.info("")["events"][0]["lost"]), 0);
}
