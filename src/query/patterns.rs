//! Matching what users type against tasks and cgroups.
//!
//! [`matches_pattern`] is for the filters by name, such as `--container`, and a
//! [`NamespacePattern`] is the value of `--ns`.

use super::Key;
use crate::format::CgroupId;
use crate::model::{ContainerMetadata, NamespaceKind};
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
    let is_prefix_of = |id_key: Key| value_of(id_key).is_some_and(|id| is_id_prefix(pattern, &id));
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
        Key::Image => !name.is_empty() && matches_image(pattern, &name),
        Key::Cgroup => {
            matches_path_or_ancestor(pattern, &name)
                || matches_kernel_id(pattern, segment, subject.cgroup())
        }
        _ => false,
    }
}

/// Returns whether `pattern` names a container of which no recording exists yet.
pub fn matches_container(pattern: &str, container: &ContainerMetadata) -> bool {
    let name = container.qualify(&container.name);
    let is_named = matches_name(pattern, &name) || matches_path_suffix(pattern, &name);
    (is_named && !container.name.is_empty()) || is_id_prefix(pattern, &container.id)
}

/// Returns whether `pattern` is the start of a generated id. Kubernetes writes `RUNTIME://ID`.
fn is_id_prefix(pattern: &str, id: &str) -> bool {
    let digits = pattern.rsplit("://").next().unwrap_or(pattern);
    digits.len() >= MIN_ID_PREFIX_BYTES
        && id.len() >= MIN_GENERATED_ID_BYTES
        && id.get(..digits.len()).is_some_and(|start| start.eq_ignore_ascii_case(digits))
}

/// Returns an image's name without its registry, which Docker tells by a dot or a port.
fn without_registry(image: &str) -> &str {
    match image.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => path,
        _ => image,
    }
}

/// Returns whether `pattern` is `image`, with or without its registry, its tag and its digest.
fn matches_image(pattern: &str, image: &str) -> bool {
    // One runtime spells Docker Hub out where another does not.
    let pattern = pattern.trim_start_matches("docker.io/").trim_start_matches("library/");
    let path = without_registry(image);
    [image, path, path.trim_start_matches("library/")].into_iter().any(|name| {
        let tagged = name.split('@').next().unwrap_or(name);
        let untagged = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let mut spellings = [name, tagged].into_iter().chain(untagged.map(|(name, _)| name));
        spellings.any(|spelling| matches_name(pattern, spelling))
    })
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

/// The value of `--label`: a key, and a glob for its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelPattern {
    key: String,
    value: String,
}

impl LabelPattern {
    /// Returns whether a task's or a cgroup's container matches one of `patterns` for each key.
    pub fn all_match(patterns: &[Self], segment: &Segment, subject: TaskOrCgroup<'_>) -> bool {
        if patterns.is_empty() {
            return true;
        }
        let root = segment.labels(subject).root_cgroup;
        let Some(container) = root.and_then(|root| segment.container(root)) else { return false };
        patterns.iter().all(|Self { key, .. }| {
            let label = container.labels.iter().find(|label| label.key == *key);
            let mut of_key = patterns.iter().filter(|pattern| pattern.key == *key);
            label.is_some_and(|label| of_key.any(|it| matches_name(&it.value, &label.value)))
        })
    }
}

impl FromStr for LabelPattern {
    type Err = String;

    fn from_str(pattern: &str) -> Result<Self, String> {
        let (key, value) = pattern.split_once('=').unwrap_or((pattern, "*"));
        if key.trim().is_empty() {
            return Err("write it like app=web".into());
        }
        Ok(Self { key: key.trim().into(), value: value.trim().into() })
    }
}

impl fmt::Display for LabelPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.key, self.value)
    }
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
        let pattern = &*pattern.trim().to_lowercase();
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
    fn an_image_is_named_with_or_without_its_registry_and_tag() {
        for image in ["docker.io/library/nginx:1.25", "nginx:1.25", "nginx:1.25@sha256:ab"] {
            for pattern in ["nginx", "nginx:1.25", "library/nginx", "docker.io/library/nginx:1.*"] {
                assert!(matches_image(pattern, image), "{pattern} {image}");
            }
            assert!(!matches_image("nginx:1.2", image) && !matches_image("quay.io/nginx", image));
        }
        let private = "registry.example:5000/shop/cart:1.1";
        assert!(matches_image("shop/cart", private));
        assert!(matches_image("registry.example:5000/shop/cart", private));
        assert!(!matches_image("registry.example", private) && !matches_image("cart", private));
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
