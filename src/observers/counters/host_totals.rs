//! The counters of the whole host, which stand in for those of the root cgroup.

use super::parse::{self, Parsed, Parser, keyed};
use crate::host::Procfs;
use crate::model::{Counter, Counters, IO_UNIT_BYTES, MEMORY_UNIT_BYTES};
use nix::unistd::{SysconfVar, sysconf};

const FILES: [(&str, Parser); 7] = [
    ("stat", stat),
    ("pressure/cpu", parse::cpu_pressure),
    ("pressure/memory", parse::memory_pressure),
    ("pressure/io", parse::io_pressure),
    ("meminfo", meminfo),
    ("vmstat", vmstat),
    ("loadavg", loadavg),
];

/// Reads them from /proc.
pub fn read(procfs: &Procfs) -> Counters {
    let mut parsed = Parsed::default();
    for (name, parser) in FILES {
        // A kernel without pressure lacks its files, and those counters stay unknown.
        if let Ok(text) = std::fs::read_to_string(procfs.path(name)) {
            parser(&text, &mut parsed);
        }
    }
    parsed.counters
}

fn stat(text: &str, parsed: &mut Parsed) {
    /// The columns `user`, `nice`, `system`, `irq` and `softirq`. The first two include guests.
    const BUSY_COLUMNS: [usize; 5] = [0, 1, 2, 5, 6];
    let Some(all_cpus) = text.lines().next().and_then(|line| line.strip_prefix("cpu ")) else {
        return;
    };
    let ticks: Vec<u64> = all_cpus.split_whitespace().map_while(|word| word.parse().ok()).collect();
    let busy_ticks: u64 = BUSY_COLUMNS.iter().filter_map(|&column| ticks.get(column)).sum();
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as u64;
    let online_cpus = text.lines().skip(1).take_while(|line| line.starts_with("cpu")).count();
    parsed.counters.set(Counter::CpuTime, Some(busy_ticks * 1000 / ticks_per_second));
    parsed.counters.set(Counter::CpuLimit, Some(online_cpus as u64 * 1000));
}

fn meminfo(text: &str, parsed: &mut Parsed) {
    let units_of = |key: &str| Some(keyed(text, key)? * 1024 / MEMORY_UNIT_BYTES);
    let total = units_of("MemTotal:");
    let used = total.zip(units_of("MemAvailable:")).map(|(all, free)| all.saturating_sub(free));
    parsed.counters.set(Counter::MemoryLimit, total);
    parsed.counters.set(Counter::Memory, used);
}

fn vmstat(text: &str, parsed: &mut Parsed) {
    let units_of = |key: &str| Some(keyed(text, key)? * 1024 / IO_UNIT_BYTES);
    parsed.counters.set(Counter::IoRead, units_of("pgpgin"));
    parsed.counters.set(Counter::IoWritten, units_of("pgpgout"));
    parse::oom_kills(text, parsed);
    parsed.add_faults(text, "");
}

fn loadavg(text: &str, parsed: &mut Parsed) {
    let threads = || text.split_once('/')?.1.split_whitespace().next()?.parse().ok();
    parsed.counters.set(Counter::Pids, threads());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_time_leaves_out_idle_iowait_and_steal() {
        let mut parsed = Parsed::default();
        stat("cpu  100 20 3 5000 700 4 5 900 10 0\ncpu0 1\ncpu3 1\nintr 5\n", &mut parsed);
        meminfo("MemTotal:        4000 kB\nMemAvailable:    1000 kB\n", &mut parsed);
        loadavg("0.10 0.20 0.30 2/345 6789\n", &mut parsed);
        let expected = Counters::from_iter([
            (Counter::CpuTime, 1320),
            (Counter::CpuLimit, 2000),
            (Counter::MemoryLimit, 1000),
            (Counter::Memory, 750),
            (Counter::Pids, 345),
        ]);
        assert_eq!(parsed.counters, expected);
    }
}
