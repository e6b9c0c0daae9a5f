//! Which samples a query wants.

use super::{Key, Segment, Value};
use crate::format::entries::{Context, Namespace};
use crate::text;
use std::str::FromStr;

/// A shorter prefix of an id would too often be some other container's name, such as `db`.
const SHORTEST_ID_PREFIX: usize = 4;

/// Unix times in nanoseconds. `until` is the first that is outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub since: i64,
    pub until: i64,
}

impl Default for Window {
    fn default() -> Self {
        Self { since: i64::MIN, until: i64::MAX }
    }
}

impl Window {
    #[inline]
    pub fn contains(self, time: i64) -> bool {
        self.since <= time && time < self.until
    }

    /// The part of a span, both of whose ends belong to it, that is inside.
    pub fn clip(self, (from, to): (i64, i64)) -> Option<(i64, i64)> {
        (from < self.until && to >= self.since)
            .then(|| (from.max(self.since), to.max(from).min(self.until)))
    }
}

/// `KIND:INODE`, with `#N` to mean one holder of the inode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespacePattern {
    kind: Option<String>,
    inode: u64,
    ordinal: Option<u32>,
}

impl FromStr for NamespacePattern {
    type Err = String;

    /// Also takes `net:[4026531840]` as /proc spells it, `7/0xf00000d0` as perf does, and a bare inode.
    fn from_str(pattern: &str) -> Result<Self, String> {
        let wrong = || {
            format!(
                "write it like net:4026531840; the kinds are {} and time",
                Namespace::KINDS.join(", ")
            )
        };
        let (rest, ordinal) = pattern
            .split_once('#')
            .map_or((pattern, None), |(rest, ordinal)| (rest, Some(ordinal)));
        let (kind, inode) = match (rest.split_once(':'), rest.split_once('/')) {
            (Some((kind, inode)), _) => (
                Some(if kind == "mount" { "mnt" } else { kind.strip_suffix("ns").unwrap_or(kind) }),
                inode.trim_matches(['[', ']']),
            ),
            (None, Some((device, inode))) if device.parse::<u64>().is_ok() => {
                (Some("cgroup"), inode)
            }
            _ => (None, rest),
        };
        if kind.is_some_and(|kind| {
            (0..=Namespace::TIME).all(|known| Namespace::kind_name(known) != kind)
        }) {
            return Err(wrong());
        }
        Ok(Self {
            kind: kind.map(String::from),
            inode: text::parse_number(inode).ok_or_else(wrong)?,
            ordinal: ordinal.map(str::parse).transpose().map_err(|_| wrong())?,
        })
    }
}

impl NamespacePattern {
    pub fn matches(&self, kind: u32, inode: u64, ordinal: u32) -> bool {
        inode == self.inode
            && self.ordinal.is_none_or(|wanted| wanted == ordinal)
            && self.kind.as_ref().is_none_or(|wanted| *wanted == Namespace::kind_name(kind))
    }
}

/// A sample must pass each kind of test that is given, by any one of its values.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub window: Window,
    pub events: Vec<String>,
    pub cpus: Option<Vec<u32>>,
    pub names: Vec<(Key, Vec<String>)>,
    pub namespaces: Vec<NamespacePattern>,
    /// Values that must be just so, as when `top` drills down.
    pub exact: Vec<(Key, Value)>,
}

fn is_named(pattern: &str, name: &str) -> bool {
    pattern == name || (pattern.contains(['*', '?', '[']) && text::glob_matches(pattern, name))
}

/// Whether `pattern` names the context's value of `key`, in any of the ways that people would write that.
pub fn names(pattern: &str, key: Key, segment: &Segment, context: &Context) -> bool {
    let value = |key: Key| key.of_sample(segment, context, None, 0);
    let starts_id = |key: Key| {
        pattern.len() >= SHORTEST_ID_PREFIX
            && value(key).is_some_and(|id| id.len() >= 32 && id.starts_with(pattern))
    };
    let name = value(key).unwrap_or_default();
    let cgroups = &segment.dictionary.cgroups;
    (!name.is_empty() && is_named(pattern, &name))
        || match key {
            Key::Container => {
                starts_id(Key::ContainerId)
                    || (value(Key::Pod).is_some()
                        && name
                            .match_indices('/')
                            .any(|(at, _)| is_named(pattern, &name[at + 1..])))
            }
            Key::Pod => {
                starts_id(Key::PodUid)
                    || value(Key::PodNamespace)
                        .is_some_and(|namespace| is_named(pattern, &format!("{namespace}/{name}")))
            }
            Key::Unit => name.strip_suffix(".service") == Some(pattern),
            Key::Image => {
                name.rsplit_once(':').is_some_and(|(repository, _)| repository == pattern)
            }
            Key::Cgroup => {
                let top = format!("/{}", pattern.trim_matches('/'));
                let mut ancestors = name
                    .match_indices('/')
                    .map(|(at, _)| &name[..at.max(1)])
                    .chain([&*name])
                    .filter(|path| !path.is_empty());
                let mut line = std::iter::successors(cgroups.get(context.cgroup), |cgroup| {
                    cgroups.get(cgroup.parent)
                })
                .take(64);
                ancestors.any(|path| is_named(&top, path))
                    || pattern
                        .parse::<u64>()
                        .is_ok_and(|id| id != 0 && line.any(|cgroup| cgroup.kernel_id == id))
            }
            _ => false,
        }
}

impl Filter {
    /// Whether anything but the time is tested.
    pub fn is_selective(&self) -> bool {
        self.tests_tasks() || self.cpus.is_some() || !self.events.is_empty()
    }

    /// All of it but the time, as text that is equal for equal filters.
    #[cfg(feature = "export")]
    pub fn spelled(&self) -> String {
        let names = self.names.iter().flat_map(|(key, patterns)| {
            patterns.iter().map(|pattern| format!("--{} {pattern}", key.name()))
        });
        let namespaces = self.namespaces.iter().map(|NamespacePattern { kind, inode, ordinal }| {
            format!(
                "--ns {}:{inode}#{}",
                kind.as_deref().unwrap_or("*"),
                ordinal.map_or("*".into(), |ordinal| ordinal.to_string())
            )
        });
        let events = self.events.iter().map(|event| format!("--event {event}"));
        let mut words: Vec<String> = names
            .chain(namespaces)
            .chain(events)
            .chain(self.cpus.iter().flatten().map(|cpu| format!("--cpu {cpu}")))
            .collect();
        words.sort();
        words.join(" ")
    }

    pub fn tests_tasks(&self) -> bool {
        !(self.names.is_empty() && self.namespaces.is_empty() && self.exact.is_empty())
    }

    pub fn wants_event(&self, name: &str) -> bool {
        self.events.is_empty() || self.events.iter().any(|pattern| is_named(pattern, name))
    }

    pub fn wants_cpu(&self, cpu: Option<u32>) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpu.is_some_and(|cpu| cpus.contains(&cpu)))
    }

    pub fn wants_context(&self, segment: &Segment, context: &Context) -> bool {
        let has = |pattern: &NamespacePattern| {
            segment
                .namespaces(context.namespaces)
                .iter()
                .any(|member| pattern.matches(member.kind, member.inode, segment.ordinal(member)))
        };
        self.names.iter().all(|(key, patterns)| {
            patterns.iter().any(|pattern| names(pattern, *key, segment, context))
        }) && (self.namespaces.is_empty() || self.namespaces.iter().any(has))
            && self
                .exact
                .iter()
                .all(|(key, value)| key.of_sample(segment, context, None, 0) == *value)
    }
}
