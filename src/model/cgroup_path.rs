//! What a cgroup's path alone proves about the workload in it.
//!
//! [`ParsedCgroupPath::parse`] tries each component of a path against the naming schemes of
//! container engines, machine managers and batch systems, and the innermost match wins.
//! `tests/cgroup-paths.tsv` has an example of each scheme.
//!
//! Recordings keep the raw path, so a scheme that is added here also applies to old files.

use crate::util::text;

/// The kind of workload that a cgroup belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkloadKind {
    /// The path follows no known scheme.
    #[default]
    None,
    /// A systemd unit.
    Unit,
    /// A Kubernetes pod's own cgroup, above its containers.
    Pod,
    Container,
    /// A process such as conmon, which watches a container, a VM or a job and carries its id.
    Monitor,
    Vm,
    /// A job of Slurm or Nomad.
    Job,
}

/// The workload, pod and systemd unit that a cgroup's path names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ParsedCgroupPath {
    pub kind: WorkloadKind,
    /// What runs the container, VM or job, if the path shows that.
    pub runtime: Option<&'static str>,
    /// The id or name of the container, VM or job.
    pub id: Option<String>,
    pub pod_uid: Option<String>,
    /// The pod's quality-of-service class.
    pub qos: Option<&'static str>,
    pub unit: Option<String>,
    /// The length in bytes of the prefix that is the root cgroup of the container, VM or job.
    pub root_path_len: usize,
}

/// One directory of a path, with those above and below it.
#[derive(Clone, Copy)]
struct Component<'a> {
    above: &'a [&'a str],
    name: &'a str,
    below: &'a [&'a str],
}

/// The workload that one component names.
struct RuntimeMatch {
    kind: WorkloadKind,
    runtime: Option<&'static str>,
    id: Option<String>,
}

impl RuntimeMatch {
    fn new(kind: WorkloadKind, runtime: &'static str, id: impl Into<String>) -> Self {
        Self { kind, runtime: Some(runtime), id: Some(id.into()) }
    }
}

/// What an engine puts in front of a 64-digit id in a cgroup's name.
struct EnginePrefix {
    prefix: &'static str,
    kind: WorkloadKind,
    runtime: &'static str,
}

/// The known prefixes. Where one starts with another, the longer comes first.
const ENGINE_PREFIXES: [EnginePrefix; 10] = [
    EnginePrefix { prefix: "libpod-conmon-", kind: WorkloadKind::Monitor, runtime: "podman" },
    EnginePrefix { prefix: "libpod-payload-", kind: WorkloadKind::Container, runtime: "podman" },
    EnginePrefix { prefix: "libpod-", kind: WorkloadKind::Container, runtime: "podman" },
    EnginePrefix { prefix: "crio-conmon-", kind: WorkloadKind::Monitor, runtime: "cri-o" },
    EnginePrefix { prefix: "crio-", kind: WorkloadKind::Container, runtime: "cri-o" },
    EnginePrefix {
        prefix: "cri-containerd-",
        kind: WorkloadKind::Container,
        runtime: "containerd",
    },
    EnginePrefix { prefix: "containerd-", kind: WorkloadKind::Container, runtime: "containerd" },
    EnginePrefix { prefix: "nerdctl-", kind: WorkloadKind::Container, runtime: "containerd" },
    EnginePrefix { prefix: "docker-", kind: WorkloadKind::Container, runtime: "docker" },
    EnginePrefix { prefix: "kata_", kind: WorkloadKind::Vm, runtime: "kata" },
];

impl ParsedCgroupPath {
    /// Parses a path from the root of the hierarchy. Any text is accepted.
    pub fn parse(path: &str) -> Self {
        let path = path.strip_suffix(" (deleted)").unwrap_or(path);
        let dirs: Vec<&str> =
            path.split('/').filter(|&dir| !dir.is_empty() && dir != "..").collect();
        let mut parsed = Self { unit: systemd_unit(&dirs).map(String::from), ..Self::default() };
        let mut in_kubepods = false;
        for (index, &name) in dirs.iter().enumerate() {
            let slice = name.split_once(".slice").map_or(name, |(slice, _)| slice);
            in_kubepods |= has_word(slice, "kubepods");
            if in_kubepods {
                parsed.read_pod(slice);
            }
            let component = Component { above: &dirs[..index], name, below: &dirs[index + 1..] };
            let found = match_engine(component)
                .or_else(|| match_machine(component))
                .or_else(|| match_job(component));
            if let Some(found) = found {
                parsed.kind = found.kind;
                parsed.runtime = found.runtime;
                parsed.id = found.id;
                let name_offset = name.as_ptr().addr() - path.as_ptr().addr();
                parsed.root_path_len = name_offset + name.len();
            }
        }
        if parsed.kind == WorkloadKind::None {
            if parsed.pod_uid.is_some() {
                parsed.kind = WorkloadKind::Pod;
            } else if parsed.unit.is_some() {
                parsed.kind = WorkloadKind::Unit;
            }
        }
        parsed
    }

    /// Takes the pod's class and uid from a component at or below `kubepods`.
    fn read_pod(&mut self, slice: &str) {
        if let Some(qos) = ["burstable", "besteffort"].into_iter().find(|qos| has_word(slice, qos))
        {
            self.qos = Some(qos);
        }
        let uid = slice.strip_prefix("pod").or(slice.rsplit_once("-pod").map(|(_, uid)| uid));
        let Some(uid) = uid.map(|uid| uid.replace('_', "-")) else { return };
        // A static pod's uid is a hash, which has no dashes.
        if is_uuid(&uid) || is_hex(&uid, 32) {
            self.qos.get_or_insert("guaranteed");
            self.pod_uid = Some(uid);
        }
    }
}

/// Returns whether the cgroup at `path` is `ancestor` or one of its descendants.
pub fn is_at_or_below(path: &[u8], ancestor: &[u8]) -> bool {
    ancestor == b"/"
        || path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest[0] == b'/')
}

/// Returns whether `text` is 64 hexadecimal digits, as the ids are that container engines make.
pub fn is_engine_id(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && is_hex(&text.replace('-', ""), 32)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_buildkit_id(text: &str) -> bool {
    text.len() == 25 && text.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_lowercase())
}

fn has_word(slice: &str, word: &str) -> bool {
    slice.split('-').any(|other| other == word)
}

/// Returns what lies between `prefix` and `suffix`, unless that is empty.
fn between<'a>(text: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    text.strip_prefix(prefix)?.strip_suffix(suffix).filter(|middle| !middle.is_empty())
}

/// Returns `name` with systemd's escapes, such as `\x2d`, undone.
fn unescape(name: &str) -> String {
    let mut parts = name.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => {
                bytes.push(byte);
                bytes.extend(part[2..].bytes());
            }
            None => bytes.extend("\\x".bytes().chain(part.bytes())),
        }
    }
    text::from_bytes(&bytes).into_owned()
}

/// Matches the cgroups of Docker, Podman, containerd, CRI-O, Kata, BuildKit and ECS.
fn match_engine(component: Component<'_>) -> Option<RuntimeMatch> {
    use WorkloadKind::{Container, Monitor};
    // Where the kubelet's and the runtime's cgroup drivers differ, systemd's `slice:prefix:id`
    // becomes the name of one directory.
    let joined = component.name.split_once(".slice:").map(|(_, rest)| rest.replace(':', "-"));
    let name = joined.as_deref().unwrap_or(component.name);
    let without_scope = name.strip_suffix(".scope").unwrap_or(name);
    for engine in &ENGINE_PREFIXES {
        if let Some(id) = without_scope.strip_prefix(engine.prefix).filter(|id| is_engine_id(id)) {
            return Some(RuntimeMatch::new(engine.kind, engine.runtime, id));
        }
    }
    let is_in_ecs_task = |task: &str| {
        name.strip_prefix(task).and_then(|rest| rest.strip_prefix('-')).is_some_and(is_number)
    };
    Some(match component.above {
        [.., "buildkit"] if is_buildkit_id(name) => RuntimeMatch::new(Container, "buildkit", name),
        _ if joined.is_some() => {
            let id = name.rsplit('-').next().filter(|id| is_buildkit_id(id))?;
            RuntimeMatch::new(Container, "buildkit", id)
        }
        [.., "libpod_parent"] if name == "conmon" => {
            RuntimeMatch { kind: Monitor, runtime: Some("podman"), id: None }
        }
        [.., "ecs", task] if is_in_ecs_task(task) => RuntimeMatch::new(Container, "ecs", name),
        _ if !is_engine_id(name) => return None,
        [.., "docker"] | [.., "ecs", _] => RuntimeMatch::new(Container, "docker", name),
        [.., "kata_overhead"] => RuntimeMatch::new(Monitor, "kata", name),
        _ => RuntimeMatch { kind: Container, runtime: None, id: Some(name.into()) },
    })
}

/// Matches libvirt's name for a machine, such as `qemu-7-web`.
fn match_libvirt(machine: &str) -> Option<RuntimeMatch> {
    let (driver, rest) = machine.split_once('-')?;
    let domain = rest.split_once('-').filter(|(number, _)| is_number(number)).map(|(_, name)| name);
    match driver {
        "qemu" => Some(RuntimeMatch::new(WorkloadKind::Vm, "libvirt", domain.unwrap_or(rest))),
        "lxc" => Some(RuntimeMatch::new(WorkloadKind::Container, "libvirt-lxc", domain?)),
        _ => None,
    }
}

/// Matches the cgroups of LXC, systemd-nspawn, libvirt and Proxmox.
fn match_machine(Component { above, name, below }: Component<'_>) -> Option<RuntimeMatch> {
    use WorkloadKind::{Container, Monitor, Vm};
    let parent = above.last().copied().unwrap_or_default();
    let nspawn = |machine: &str| {
        let kind = if below.first() == Some(&"supervisor") { Monitor } else { Container };
        RuntimeMatch::new(kind, "nspawn", unescape(machine))
    };
    if let Some(container) = between(name, "lxc.payload.", "") {
        Some(RuntimeMatch::new(Container, "lxc", container))
    } else if parent == "lxc.payload" || parent == "lxc" {
        Some(RuntimeMatch::new(Container, "lxc", name))
    } else if let Some(container) = between(name, "lxc.monitor.", "") {
        Some(RuntimeMatch::new(Monitor, "lxc", container))
    } else if parent == "lxc.monitor" {
        Some(RuntimeMatch::new(Monitor, "lxc", name))
    } else if let Some(machine) = between(name, "systemd-nspawn@", ".service") {
        Some(nspawn(machine))
    } else if let Some(machine) = between(name, "machine-", ".scope") {
        Some(match_libvirt(&unescape(machine)).unwrap_or_else(|| nspawn(machine)))
    } else if let Some(machine) =
        between(name, "", ".libvirt-qemu").or(between(name, "", ".libvirt-lxc"))
    {
        match_libvirt(machine)
    } else {
        let scope = between(name, "", ".scope")?;
        match (parent, below) {
            ("qemu.slice", _) if is_number(scope) => Some(RuntimeMatch::new(Vm, "proxmox", scope)),
            ("machine.slice", ["payload" | "supervisor", ..]) => Some(nspawn(scope)),
            _ => None,
        }
    }
}

/// Matches the cgroups of Nomad's tasks and Slurm's jobs.
fn match_job(Component { above, name, below }: Component<'_>) -> Option<RuntimeMatch> {
    const UUID_LEN: usize = 36;
    if above.iter().any(|&dir| dir == "nomad.slice" || dir == "nomad") {
        // The allocation's id, a separator and the task's name.
        let task = name.strip_suffix(".scope").unwrap_or(name);
        let is_task = task.len() > UUID_LEN + 1 && task.get(..UUID_LEN).is_some_and(is_uuid);
        return is_task.then(|| RuntimeMatch::new(WorkloadKind::Job, "nomad", task));
    }
    let is_slurm_dir = |dir: &&str| {
        *dir == "slurm" || dir.starts_with("slurm_") || dir.ends_with("slurmstepd.scope")
    };
    if !above.iter().any(is_slurm_dir) {
        return None;
    }
    // Newer releases of Slurm name a job by its "SLUID".
    let is_sluid = name.len() == 14
        && name.starts_with('s')
        && name.bytes().skip(1).all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
    let id = match name.strip_prefix("job_") {
        Some(number) if is_number(number) => number,
        _ if is_sluid => name,
        _ => return None,
    };
    let is_step_daemon = below.get(1) == Some(&"slurm");
    let kind = if is_step_daemon { WorkloadKind::Monitor } else { WorkloadKind::Job };
    Some(RuntimeMatch::new(kind, "slurm", id))
}

/// Returns the first unit below the leading slices, or a user's own unit under `user@N.service`.
fn systemd_unit<'a>(dirs: &[&'a str]) -> Option<&'a str> {
    const UNIT_SUFFIXES: [&str; 5] = [".service", ".scope", ".mount", ".socket", ".swap"];
    let index = dirs.iter().position(|dir| !dir.ends_with(".slice"))?;
    // systemd puts an underscore before a name that would clash with a controller's files.
    let name = dirs[index].strip_prefix('_').unwrap_or(dirs[index]);
    if !UNIT_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
        return None;
    }
    // Nomad makes its scopes with mkdir, and systemd does not know them.
    if match_job(Component { above: &dirs[..index], name, below: &[] }).is_some() {
        return None;
    }
    if between(name, "user@", ".service").is_some_and(is_number) {
        return systemd_unit(&dirs[index + 1..]).or(Some(name));
    }
    Some(name)
}

/// Returns the path of the container, VM or job that the cgroup at `path` is in, or else `path`.
pub fn container_root_of(path: &[u8]) -> &[u8] {
    let root_len =
        str::from_utf8(path).map_or(0, |text| ParsedCgroupPath::parse(text).root_path_len);
    path.get(..root_len).filter(|root| !root.is_empty()).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    const PATH_PARTS: &str = "(kubepods|pod|nomad|slurm|lxc|machine-|docker-|é|\\\\x|\\.slice\
        |\\.scope|:|-|/|[0-9a-f]{32}){1,5}";

    fn columns(path: &str) -> String {
        let ParsedCgroupPath { kind, runtime, id, pod_uid, qos, unit, .. } =
            ParsedCgroupPath::parse(path);
        let kind = format!("{kind:?}").to_lowercase();
        [Some(&*kind), runtime, id.as_deref(), pod_uid.as_deref(), qos, unit.as_deref()]
            .map(|value| value.unwrap_or("-"))
            .join("\t")
    }

    #[test]
    fn every_known_scheme_is_parsed() {
        let lines: Vec<&str> = include_str!("../../tests/cgroup-paths.tsv").lines().collect();
        assert!(lines.len() > 80);
        for line in &lines[1..] {
            let row: Vec<&str> = line.split('\t').collect();
            assert_eq!(columns(row[0]), row[1..7].join("\t"), "{}", row[0]);
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_path_is_parsed_without_a_panic(parts in prop::collection::vec(PATH_PARTS, 0..6)) {
            let path = format!("/{}", parts.join("/"));
            prop_assert!(path.is_char_boundary(ParsedCgroupPath::parse(&path).root_path_len));
        }
    }
}
