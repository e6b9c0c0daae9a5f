//! Runs `tests/workloads/code.c`, and compares each sample's name with the code that made it.

use super::{Cgroup, Process};
use crate::common::{TestDir, number};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// The ids of the builds `lib1` and so on, which differ only in their function's name and id.
pub const LIBRARY_IDS: RangeInclusive<u64> = 1..=4;
/// The ids of the builds `program8` and so on. They are static, with their code at one address.
pub const PROGRAM_IDS: RangeInclusive<u64> = 8..=9;

/// What became of the samples of one piece of code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Naming {
    pub right: u64,
    pub unknown: u64,
}

/// A directory with the builds of the workload, and a cgroup to run them in.
pub struct CodeLab {
    pub cgroup: Cgroup,
    pub dir: TestDir,
}

impl CodeLab {
    pub fn new() -> Self {
        let dir = TestDir::new();
        dir.run("mkdir -p root/tmp");
        let compile = "cc -O1 $PROJECT/tests/workloads/code.c";
        for id in LIBRARY_IDS {
            dir.run(&format!(
                "{compile} -DID={id} -DLIBRARY -shared -nostdlib -o root/lib{id} \
                 -Wl,-e,own_{id}"
            ));
        }
        for id in PROGRAM_IDS {
            dir.run(&format!("{compile} -DID={id} -static -o root/program{id}"));
        }
        Self { cgroup: Cgroup::new(), dir }
    }

    /// Starts a recorder of the marker tracepoint in the cgroup.
    pub fn start_recorder(&self) -> Process {
        self.dir.start_marker_recorder(&format!("-G {}", self.cgroup.path))
    }

    /// Starts `program8` with `steps`, under the command `wrapper`. Its root has its own `/tmp`.
    pub fn start(&self, recorder: &Process, wrapper: &str, steps: &str) -> Process {
        self.dir.spawn(&format!(
            "env RECORDER={} ENTRY_OFFSET=$(od -An -tu8 -j24 -N8 root/lib1 | tr -d ' ') \
             workload join {} run {wrapper} chroot root /program8 {}",
            recorder.pid(),
            self.cgroup.dir,
            steps.replace('\n', " ")
        ))
    }

    /// Records `steps` from start to end, and returns [`Self::namings`].
    #[track_caller]
    pub fn record(&self, steps: &str) -> BTreeMap<u64, Naming> {
        let recorder = self.start_recorder();
        self.start(&recorder, "", steps).finish();
        recorder.stop();
        self.namings()
    }

    /// Asserts that no sample has a wrong name, and returns the counts for each id.
    #[track_caller]
    pub fn namings(&self) -> BTreeMap<u64, Naming> {
        let mut namings: BTreeMap<u64, Naming> = BTreeMap::new();
        for sample in self.dir.dump_samples("") {
            let id = number(&sample["fields"]["pid"]);
            let naming = namings.entry(id).or_default();
            match sample["stack"][0]["sym"].as_str() {
                Some(name) => {
                    assert_eq!(name, format!("own_{id}"), "{sample}");
                    naming.right += 1;
                }
                None => naming.unknown += 1,
            }
        }
        namings
    }
}
