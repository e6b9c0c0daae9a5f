//! Matching what users type against tasks and cgroups.
//!
//! [`matches_pattern`] is for the filters by name, such as `--container`, and a
//! [`NamespacePattern`] is the value of `--ns`.

use super::Key;
use crate::format::CgroupId;
use crate::model::NamespaceKind;
use crate::reader::{Segment, TaskOrCgroup};
use crate::util::{text, units};
use std::fmt;
use std::str::FromStr;

/// A shorter prefix of an id would too often be some other container's name, such as `db`.
const MIN_ID_PREFIX_BYTES: usize = 4;
/// A shorter id is a name that someone chose, which a prefix does not stand for.
const MIN_GENERATED_ID_BYTES: usize = 32;
/// How many of a task's cgroups, from the innermost on, are compared with a kernel id.
const MAX_SEARCHED_ANCESTORS: usize = 64;

/// Returns whether `name` is `pattern`, or matches it as a glob.
pub fn matches_name(pattern: &str, name: &str) -> bool {
    pattern == name || (pattern.contains(['*', '?', '[']) && text::glob_matches(pattern, name))
}

/// Returns whether `pattern` names the value that `key` has for a task or a cgroup.
///
/// Beside the value itself, it takes the other ways in which people write each kind of name.
pub fn matches_pattern(
    pattern: &str,
    key: Key,
    segment: &Segment,
    subject: TaskOrCgroup<'_>,
) -> bool {
    let value_of = |key: Key| key.task_value(segment, subject);
    let is_prefix_of = |id_key: Key| {
        pattern.len() >= MIN_ID_PREFIX_BYTES
            && value_of(id_key)
                .is_some_and(|id| id.len() >= MIN_GENERATED_ID_BYTES && id.starts_with(pattern))
    };
    let name = value_of(key).unwrap_or_default();
    if !name.is_empty() && matches_name(pattern, &name) {
        return true;
    }
    match key {
        Key::Container => {
            is_prefix_of(Key::ContainerId)
                || (value_of(Key::Pod).is_some() && matches_path_suffix(pattern, &name))
        }
        Key::Pod => {
            is_prefix_of(Key::PodUid)
                || value_of(Key::PodNamespace)
                    .is_some_and(|namespace| matches_name(pattern, &format!("{namespace}/{name}")))
        }
        Key::Unit => name.strip_suffix(".service") == Some(pattern),
        Key::Image => name.rsplit_once(':').is_some_and(|(repository, _)| repository == pattern),
        Key::Cgroup => {
            matches_path_or_ancestor(pattern, &name)
                || matches_kernel_id(pattern, segment, subject.cgroup())
        }
        _ => false,
    }
}

/// Returns whether `pattern` matches the `POD/CONTAINER` or the `CONTAINER` at the end of `name`.
fn matches_path_suffix(pattern: &str, name: &str) -> bool {
    name.match_indices('/').any(|(slash, _)| matches_name(pattern, &name[slash + 1..]))
}

/// Returns whether `pattern` matches a cgroup's `path` or the path of one of its ancestors.
fn matches_path_or_ancestor(pattern: &str, path: &str) -> bool {
    let pattern = format!("/{}", pattern.trim_matches('/'));
    // The root's path is the first slash itself.
    let ancestors = path.match_indices('/').map(|(slash, _)| &path[..slash.max(1)]);
    ancestors.chain([path]).any(|path| !path.is_empty() && matches_name(&pattern, path))
}

/// Returns whether `pattern` is the kernel's id of a cgroup or of one of its ancestors.
fn matches_kernel_id(pattern: &str, segment: &Segment, cgroup: CgroupId) -> bool {
    let Ok(id) = pattern.parse::<u64>() else { return false };
    segment
        .cgroup_and_ancestors(cgroup)
        .take(MAX_SEARCHED_ANCESTORS)
        .any(|cgroup| cgroup.kernel_id == Some(id))
}

/// A namespace as `KIND:INODE`, with `#N` to mean only the Nth namespace that had the inode.
///
/// It displays with `*` for a part that was left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespacePattern {
    kind: Option<NamespaceKind>,
    inode: u64,
    ordinal: Option<u32>,
}

impl NamespacePattern {
    /// Returns whether it names one of a task's namespaces.
    pub fn matches(&self, segment: &Segment, subject: TaskOrCgroup<'_>) -> bool {
        segment.namespaces_of(subject).iter().any(|namespace| {
            namespace.inode == self.inode
                && self.kind.is_none_or(|kind| kind == namespace.kind)
                && self.ordinal.is_none_or(|wanted| wanted == segment.namespace_ordinal(namespace))
        })
    }

    /// Also takes `net:[4026531840]` as in /proc, `7/0xf00000d0` as in perf, and a bare inode.
    fn parse(pattern: &str) -> Option<Self> {
        let (namespace, ordinal) = match pattern.split_once('#') {
            Some((namespace, ordinal)) => (namespace, Some(ordinal.parse().ok()?)),
            None => (pattern, None),
        };
        let mut kind = None;
        let mut inode = namespace;
        if let Some((name, number)) = namespace.split_once(':') {
            kind = Some(match name {
                "mount" => NamespaceKind::MOUNT,
                _ => NamespaceKind::from_name(name.strip_suffix("ns").unwrap_or(name))?,
            });
            inode = number.trim_matches(['[', ']']);
        } else if let Some((device, number)) = namespace.split_once('/')
            && device.parse::<u64>().is_ok()
        {
            kind = Some(NamespaceKind::CGROUP);
            inode = number;
        }
        Some(Self { kind, inode: units::parse_number(inode)?, ordinal })
    }
}

impl FromStr for NamespacePattern {
    type Err = String;

    fn from_str(pattern: &str) -> Result<Self, String> {
        Self::parse(pattern).ok_or_else(|| {
            let kinds = NamespaceKind::KERNEL_NAMES.join(", ");
            format!("write it like net:4026531840; the kinds are {kinds} and time")
        })
    }
}

impl fmt::Display for NamespacePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind.map_or("*".into(), |kind| kind.to_string());
        let ordinal = self.ordinal.map_or("*".into(), |ordinal| ordinal.to_string());
        write!(formatter, "{kind}:{}#{ordinal}", self.inode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_taken_as_proc_perf_and_reports_spell_it() {
        let parsed = |text: &str| text.parse::<NamespacePattern>().map(|found| found.to_string());
        assert_eq!(parsed("net:[4026531840]").unwrap(), "net:4026531840#*");
        assert_eq!(parsed("pidns:7#2").unwrap(), "pid:7#2");
        assert_eq!(parsed("mount:7").unwrap(), "mnt:7#*");
        assert_eq!(parsed("7/0x10").unwrap(), "cgroup:16#*");
        assert_eq!(parsed("42").unwrap(), "*:42#*");
        for text in ["", "disk:7", "net:", "net:7#x", "a/7"] {
            assert!(parsed(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_cgroup_pattern_takes_descendants_but_not_longer_names() {
        let path = "/system.slice/web.service/worker";
        for pattern in ["/", "system.slice", "/system.slice/web.service/", "*/web.*", path] {
            assert!(matches_path_or_ancestor(pattern, path), "{pattern}");
        }
        for pattern in ["system", "web.service", "/system.slice/web"] {
            assert!(!matches_path_or_ancestor(pattern, path), "{pattern}");
        }
        assert!(!matches_path_or_ancestor("/", ""));
    }
}
