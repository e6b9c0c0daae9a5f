//! Resolving `pmu/terms/` by the PMU's description in sysfs.

use super::builtin;
use crate::error::{Error, ErrorKind, Result};
use crate::model::CpuId;
use crate::util::units;
use std::fs;
use std::path::Path;

/// The names that a PMU's `format` files use for the words of [`PmuEvent::config`].
const CONFIG_WORDS: [&str; 3] = ["config", "config1", "config2"];

/// The numbers that select an event of a PMU.
pub struct PmuEvent {
    pub perf_type: u32,
    pub config: [u64; 3],
    /// The CPUs that the PMU has, if it names them.
    pub cpus: Option<Vec<CpuId>>,
}

/// The PMU of one kind of core.
pub struct CorePmu {
    pub name: String,
    pub perf_type: u32,
    pub cpus: Vec<CpuId>,
}

/// Returns the PMUs in `pmu_dir` that name their CPUs, by name. A hybrid host has several.
pub fn core_pmus(pmu_dir: &Path) -> Vec<CorePmu> {
    let mut names = names_in(pmu_dir);
    names.sort();
    let to_core_pmu = |name: String| {
        let dir = pmu_dir.join(&name);
        Some(CorePmu { cpus: read_cpus(&dir)?, perf_type: read_type(&dir)?, name })
    };
    names.into_iter().filter_map(to_core_pmu).collect()
}

fn read_type(dir: &Path) -> Option<u32> {
    fs::read_to_string(dir.join("type")).ok()?.trim().parse().ok()
}

/// The list is empty while all CPUs of that kind are offline.
fn read_cpus(dir: &Path) -> Option<Vec<CpuId>> {
    let list = fs::read_to_string(dir.join("cpus")).ok()?;
    Some(units::parse_cpu_list(&list).unwrap_or_default())
}

/// Returns the event that `terms` select of the PMU named `pmu` in `pmu_dir`.
pub fn resolve(pmu_dir: &Path, pmu: &str, terms: &[&str]) -> Result<PmuEvent> {
    let dir = pmu_dir.join(pmu);
    let Some(perf_type) = read_type(&dir) else {
        return Err(Error::of_kind(
            ErrorKind::Unsupported,
            format!("this host has no PMU named '{pmu}'"),
        )
        .with_remedy(format!("It has: {}.", sorted_list(names_in(pmu_dir)))));
    };
    let mut config = [0; 3];
    for &term in terms {
        // As in perf, `r01c2` is a raw event.
        if let Some(Ok(raw)) = term.strip_prefix('r').map(|digits| u64::from_str_radix(digits, 16))
        {
            config[0] = raw;
            continue;
        }
        // A term can name one of the PMU's events, which is itself a list of terms.
        let expanded = event_terms(&dir, term).unwrap_or_else(|| term.into());
        for term in expanded.trim().split(',').filter(|term| !term.ends_with("=?")) {
            apply_term(&dir, term, &mut config).map_err(|error| {
                Error::new(format!("in the event {pmu}/{}/: {error}", terms.join(",")))
            })?;
        }
    }
    Ok(PmuEvent { perf_type, config, cpus: read_cpus(&dir) })
}

/// Returns the terms of the PMU's event `name`, under any spelling that perf has for it. Intel's
/// PMUs call `cycles` `cpu-cycles`, and Arm's `cpu_cycles`.
fn event_terms(dir: &Path, name: &str) -> Option<String> {
    let mut names = vec![name.to_owned()];
    for spelling in builtin::spellings_of(name) {
        names.push(spelling.replace('-', "_"));
        names.push(spelling);
    }
    names.iter().find_map(|name| fs::read_to_string(dir.join("events").join(name)).ok())
}

/// Sets the bits of `config` that `NAME=VALUE` or a bare `NAME` stands for.
fn apply_term(dir: &Path, term: &str, config: &mut [u64; 3]) -> Result<()> {
    let (name, value) = term.split_once('=').unwrap_or((term, "1"));
    let mut value = units::parse_number(value)
        .ok_or_else(|| Error::new(format!("'{value}' is not a number")))?;
    let format = term_format(dir, name)?;
    let format = format.trim();
    let unsupported =
        || Error::new(format!("the term '{name}' goes in {format}, which nsrecord cannot set"));
    let (word, bits) = format.split_once(':').ok_or_else(unsupported)?;
    let word = CONFIG_WORDS.iter().position(|&known| known == word).ok_or_else(unsupported)?;
    let bits = units::parse_number_list(bits).ok_or_else(unsupported)?;
    for bit in bits.into_iter().filter(|&bit| bit < 64) {
        config[word] = config[word] & !(1 << bit) | (value & 1) << bit;
        value >>= 1;
    }
    if value != 0 {
        return Err(Error::new(format!("the value of '{name}' does not fit in its bits")));
    }
    Ok(())
}

/// Returns where a term's value goes, such as `config:0-7,32-35`.
fn term_format(dir: &Path, name: &str) -> Result<String> {
    if CONFIG_WORDS.contains(&name) {
        return Ok(format!("{name}:0-63"));
    }
    fs::read_to_string(dir.join("format").join(name)).map_err(|_| {
        let mut known = vec!["config".to_owned()];
        known.extend(names_in(&dir.join("format")));
        known.extend(names_in(&dir.join("events")));
        Error::new(format!("unknown term '{name}'"))
            .with_remedy(format!("This PMU knows: {}.", sorted_list(known)))
    })
}

fn names_in(dir: &Path) -> Vec<String> {
    let Ok(entries) = fs::read_dir(dir) else { return Vec::new() };
    entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

fn sorted_list(mut names: Vec<String>) -> String {
    names.sort();
    names.join(", ")
}
