//! The formats of the kernel's files of counters. Each function adds what its file has.
//!
//! A value that is there already stays, so of two files with one counter, the first decides.

use crate::model::{Counter, Counters, IO_UNIT_BYTES, MEMORY_UNIT_BYTES};

/// On cgroup v1, a memory limit above this stands for none.
const MAX_V1_LIMIT_BYTES: u64 = 1 << 62;

/// The values that were read from one cgroup's files.
#[derive(Debug, Default)]
pub struct Parsed {
    pub counters: Counters,
    /// On cgroup v1, the quota is in another file than its period.
    quota_us: Option<u64>,
}

/// A function that adds the values in the text of a file.
pub type Parser = fn(&str, &mut Parsed);

/// Returns the number after `key` in a file with a key and a value on each line.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(key)?.strip_prefix(' ')?.split_ascii_whitespace().next()?.parse().ok()
    })
}

/// Returns the number in a file that has only that. `max` and `-1` are none.
fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

impl Parsed {
    fn add(&mut self, counter: Counter, value: Option<u64>, per_unit: u64) {
        self.counters.fill(counter, value.map(|value| value / per_unit));
    }

    fn add_cpu_limit(&mut self, quota_us: Option<u64>, period_us: Option<u64>) {
        let limit = || quota_us?.saturating_mul(1000).checked_div(period_us?);
        self.add(Counter::CpuLimit, limit(), 1);
    }

    /// Adds the faults in `memory.stat` or `/proc/vmstat`, whose keys start with `prefix`.
    pub fn add_faults(&mut self, text: &str, prefix: &str) {
        let mut refaults = None;
        for line in text.lines().filter_map(|line| line.strip_prefix(prefix)) {
            if let Some(count) = line.strip_prefix("pgmajfault ") {
                self.add(Counter::MajorFaults, number(count), 1);
            // Since Linux 5.9 it has two lines, which end in `_anon` and `_file`.
            } else if let Some(rest) = line.strip_prefix("workingset_refault")
                && let Some(count) = rest.split_once(' ').and_then(|(_, count)| number(count))
            {
                refaults = Some(count.saturating_add(refaults.unwrap_or(0)));
            }
        }
        self.add(Counter::Refaults, refaults, 1);
    }

    fn add_pressure(&mut self, counter: Counter, text: &str) {
        let some = text.lines().find(|line| line.starts_with("some "));
        self.add(counter, some.and_then(|line| number(line.rsplit_once("total=")?.1)), 1000);
    }
}

/// Parses `cpu.stat` of either version.
pub fn cpu_stat(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::CpuTime, keyed(text, "usage_usec"), 1000);
    parsed.add(Counter::Periods, keyed(text, "nr_periods"), 1);
    parsed.add(Counter::ThrottledPeriods, keyed(text, "nr_throttled"), 1);
    parsed.add(Counter::ThrottledTime, keyed(text, "throttled_usec"), 1000);
    parsed.add(Counter::ThrottledTime, keyed(text, "throttled_time"), 1_000_000);
}

/// Parses `cpu.max`.
pub fn cpu_max(text: &str, parsed: &mut Parsed) {
    if let Some((quota, period)) = text.split_once(' ') {
        parsed.add_cpu_limit(number(quota), number(period));
    }
}

/// Parses `cpuacct.usage`.
pub fn v1_cpu_usage(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::CpuTime, number(text), 1_000_000);
}

/// Parses `cpu.cfs_quota_us`.
pub fn v1_cpu_quota(text: &str, parsed: &mut Parsed) {
    parsed.quota_us = number(text);
}

/// Parses `cpu.cfs_period_us`, after [`v1_cpu_quota`].
pub fn v1_cpu_period(text: &str, parsed: &mut Parsed) {
    parsed.add_cpu_limit(parsed.quota_us, number(text));
}

/// Parses `cpu.pressure`.
pub fn cpu_pressure(text: &str, parsed: &mut Parsed) {
    parsed.add_pressure(Counter::CpuPressure, text);
}

/// Parses `memory.pressure`.
pub fn memory_pressure(text: &str, parsed: &mut Parsed) {
    parsed.add_pressure(Counter::MemoryPressure, text);
}

/// Parses `io.pressure`.
pub fn io_pressure(text: &str, parsed: &mut Parsed) {
    parsed.add_pressure(Counter::IoPressure, text);
}

/// Parses `memory.current` or `memory.usage_in_bytes`.
pub fn memory(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::Memory, number(text), MEMORY_UNIT_BYTES);
}

/// Parses `memory.peak` or `memory.max_usage_in_bytes`.
pub fn memory_peak(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::MemoryPeak, number(text), MEMORY_UNIT_BYTES);
}

/// Parses `memory.max` or `memory.high`.
pub fn memory_limit(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::MemoryLimit, number(text), MEMORY_UNIT_BYTES);
}

/// Parses `memory.events` or `memory.oom_control`.
pub fn oom_kills(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::OomKills, keyed(text, "oom_kill"), 1);
}

/// Parses `memory.stat` of cgroup v2.
pub fn memory_stat(text: &str, parsed: &mut Parsed) {
    parsed.add_faults(text, "");
}

/// Parses `memory.stat` of cgroup v1.
pub fn v1_memory_stat(text: &str, parsed: &mut Parsed) {
    parsed.add_faults(text, "total_");
    let limit = keyed(text, "hierarchical_memory_limit");
    let limit = limit.filter(|&bytes| bytes < MAX_V1_LIMIT_BYTES);
    parsed.add(Counter::MemoryLimit, limit, MEMORY_UNIT_BYTES);
}

fn sum<'a>(numbers: impl Iterator<Item = &'a str>) -> Option<u64> {
    Some(numbers.filter_map(number).fold(0, u64::saturating_add))
}

/// Parses `io.stat`, and adds up its devices.
pub fn io_stat(text: &str, parsed: &mut Parsed) {
    let total = |key: &str| sum(text.split_whitespace().filter_map(|word| word.strip_prefix(key)));
    parsed.add(Counter::IoRead, total("rbytes="), IO_UNIT_BYTES);
    parsed.add(Counter::IoWritten, total("wbytes="), IO_UNIT_BYTES);
}

/// Parses `blkio.throttle.io_service_bytes_recursive`, and adds up its devices.
pub fn v1_io_bytes(text: &str, parsed: &mut Parsed) {
    let total = |key: &str| sum(text.lines().filter_map(|line| Some(line.split_once(key)?.1)));
    // The kernel counts only for a disk that some cgroup has had a rule for, and lists no other.
    if text.contains(" Read ") {
        parsed.add(Counter::IoRead, total(" Read "), IO_UNIT_BYTES);
        parsed.add(Counter::IoWritten, total(" Write "), IO_UNIT_BYTES);
    }
}

/// Parses `pids.current`.
pub fn pids(text: &str, parsed: &mut Parsed) {
    parsed.add(Counter::Pids, number(text), 1);
}

#[cfg(test)]
mod tests {
    use super::*;
    use Counter::*;

    fn parse(files: &[(Parser, &str)]) -> Counters {
        let mut parsed = Parsed::default();
        for (parser, text) in files {
            parser(text, &mut parsed);
        }
        parsed.counters
    }

    #[test]
    fn both_versions_give_the_same_counters() {
        let v2 = parse(&[
            (
                cpu_stat,
                "usage_usec 2500999\nnr_periods 128\nnr_throttled 121\nthrottled_usec 9000\n",
            ),
            (cpu_max, "25000 50000\n"),
            (memory_limit, "8388608\n"),
            (memory_limit, "4096\n"),
            (oom_kills, "oom 3\noom_kill 1\noom_group_kill 0\n"),
            (memory_stat, "workingset_refault_anon 2\nworkingset_refault_file 5\npgmajfault 4\n"),
            (io_stat, "8:0 rbytes=1024 wbytes=512 dbytes=9\n8:16 rbytes=512 wbytes=0\n"),
        ]);
        let v1 = parse(&[
            (v1_cpu_usage, "2500999000\n"),
            (cpu_stat, "nr_periods 128\nnr_throttled 121\nthrottled_time 9000000\n"),
            (v1_cpu_quota, "25000\n"),
            (v1_cpu_period, "50000\n"),
            (oom_kills, "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n"),
            (
                v1_memory_stat,
                "pgmajfault 1\nhierarchical_memory_limit 8388608\ntotal_pgmajfault 4\n\
                 total_workingset_refault 7\n",
            ),
            (v1_io_bytes, "8:0 Read 1536\n8:0 Write 512\n8:0 Total 2048\nTotal 2048\n"),
        ]);
        let expected = Counters::from_iter([
            (CpuTime, 2500),
            (CpuLimit, 500),
            (Periods, 128),
            (ThrottledPeriods, 121),
            (ThrottledTime, 9),
            (MemoryLimit, 2048),
            (OomKills, 1),
            (MajorFaults, 4),
            (Refaults, 7),
            (IoRead, 3),
            (IoWritten, 1),
        ]);
        assert_eq!([v2, v1], [expected; 2]);
    }

    #[test]
    fn no_limit_and_no_accounting_are_unknown_and_not_zero() {
        let counters = parse(&[
            (cpu_max, "max 100000\n"),
            (v1_cpu_quota, "-1\n"),
            (v1_cpu_period, "100000\n"),
            (memory_limit, "max\n"),
            (v1_memory_stat, "hierarchical_memory_limit 9223372036854771712\n"),
            (v1_io_bytes, "Total 0\n"),
        ]);
        assert_eq!(counters, Counters::default());
    }

    #[test]
    fn pressure_is_the_total_of_some() {
        let text = "some avg10=7.65 avg60=1.04 avg300=6.24 total=27123355\nfull avg10=0 total=9\n";
        assert_eq!(parse(&[(io_pressure, text)]).get(IoPressure), Some(27_123));
    }
}
