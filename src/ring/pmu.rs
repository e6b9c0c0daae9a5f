//! Turns `pmu/terms/` into attribute bits, by the PMU's description in sysfs.

use crate::error::{Error, Result};
use crate::text;
use std::fs;
use std::path::Path;

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

fn list(mut names: Vec<String>) -> String {
    names.sort();
    names.join(", ")
}

/// The PMU's type, and `config`, `config1` and `config2`.
pub fn resolve(devices: &Path, pmu: &str, terms: &[&str]) -> Result<(u32, [u64; 3])> {
    let folder = devices.join(pmu);
    let Some(perf_type) =
        fs::read_to_string(folder.join("type")).ok().and_then(|text| text.trim().parse().ok())
    else {
        return Err(Error::new(format!("this host has no PMU named '{pmu}'"))
            .remedy(format!("It has: {}.", list(names_in(devices)))));
    };
    let mut config = [0; 3];
    for term in terms {
        // A term can name one of the PMU's events, which is itself a list of terms.
        let alias =
            fs::read_to_string(folder.join("events").join(term)).unwrap_or_else(|_| (*term).into());
        for term in alias.trim().split(',').filter(|term| !term.ends_with("=?")) {
            apply(&folder, term, &mut config).map_err(|error| {
                Error::new(format!("in the event {pmu}/{}/: {error}", terms.join(",")))
            })?;
        }
    }
    Ok((perf_type, config))
}

fn apply(folder: &Path, term: &str, config: &mut [u64; 3]) -> Result<()> {
    const WORDS: [&str; 3] = ["config", "config1", "config2"];
    let (name, value) = term.split_once('=').unwrap_or((term, "1"));
    let mut value = text::parse_number(value)
        .ok_or_else(|| Error::new(format!("'{value}' is not a number")))?;
    let format = if WORDS.contains(&name) {
        Ok(format!("{name}:0-63"))
    } else {
        fs::read_to_string(folder.join("format").join(name))
    };
    let format = format.map_err(|_| {
        let known = [
            names_in(&folder.join("format")),
            names_in(&folder.join("events")),
            vec!["config".into()],
        ]
        .concat();
        Error::new(format!("unknown term '{name}'"))
            .remedy(format!("This PMU knows: {}.", list(known)))
    })?;
    let place = format.trim().split_once(':').and_then(|(word, bits)| {
        Some((WORDS.iter().position(|&known| known == word)?, text::parse_cpu_list(bits).ok()?))
    });
    let (word, bits) = place.ok_or_else(|| {
        Error::new(format!(
            "the term '{name}' goes in {}, which nsrecord cannot set",
            format.trim()
        ))
    })?;
    for bit in bits.into_iter().filter(|&bit| bit < 64) {
        config[word] = config[word] & !(1 << bit) | (value & 1) << bit;
        value >>= 1;
    }
    if value == 0 {
        Ok(())
    } else {
        Err(Error::new(format!("the value of '{name}' does not fit in its bits")))
    }
}
