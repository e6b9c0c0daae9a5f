//! What a cgroup's path alone proves about who runs in it.
//!
//! Recordings keep the raw path, so a better classification in a later release applies to old files too.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    None,
    Unit,
    Pod,
    Container,
    /// Watches a container, a VM or a job, and carries its id without being it.
    Monitor,
    Vm,
    Job,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Class {
    pub kind: Kind,
    pub runtime: Option<&'static str>,
    pub id: Option<String>,
    pub pod_uid: Option<String>,
    pub qos: Option<&'static str>,
    pub unit: Option<String>,
    /// How much of the path is the top cgroup of the container, VM or job.
    pub top_length: usize,
}

type Claim = (Kind, Option<&'static str>, Option<String>);

/// What stands in front of a 64-digit id. Longer prefixes come first.
const PREFIXES: [(&str, Kind, &str); 10] = [
    ("libpod-conmon-", Kind::Monitor, "podman"),
    ("libpod-payload-", Kind::Container, "podman"),
    ("libpod-", Kind::Container, "podman"),
    ("crio-conmon-", Kind::Monitor, "cri-o"),
    ("crio-", Kind::Container, "cri-o"),
    ("cri-containerd-", Kind::Container, "containerd"),
    ("containerd-", Kind::Container, "containerd"),
    ("nerdctl-", Kind::Container, "containerd"),
    ("docker-", Kind::Container, "docker"),
    ("kata_", Kind::Vm, "kata"),
];

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `text` is an id as engines make them, of which people use the first 12 digits.
pub fn is_engine_id(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && is_hex(&text.replace('-', ""), 32)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn between<'a>(text: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    text.strip_prefix(prefix)?.strip_suffix(suffix).filter(|middle| !middle.is_empty())
}

/// Undoes systemd's `\x2d`.
fn unescape(name: &str) -> String {
    let mut parts = name.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part[2..].bytes())),
            None => bytes.extend("\\x".bytes().chain(part.bytes())),
        }
    }
    crate::text::from_bytes(&bytes).into_owned()
}

/// The domain's name in libvirt's `qemu-7-name`.
fn libvirt_domain(machine: &str) -> Option<Claim> {
    let (driver, rest) = machine.split_once('-')?;
    let name = rest.split_once('-').filter(|(number, _)| is_number(number)).map(|(_, name)| name);
    match driver {
        "qemu" => Some((Kind::Vm, Some("libvirt"), Some(name.unwrap_or(rest).into()))),
        "lxc" => Some((Kind::Container, Some("libvirt-lxc"), Some(name?.into()))),
        _ => None,
    }
}

fn engine_claim(above: &[&str], name: &str) -> Option<Claim> {
    // Where the kubelet's and the runtime's drivers differ, systemd's `slice:prefix:id` becomes one folder.
    let joined = name.split_once(".slice:").map(|(_, rest)| rest.replace(':', "-"));
    let name = joined.as_deref().unwrap_or(name);
    let bare = name.strip_suffix(".scope").unwrap_or(name);
    if let Some((id, kind, runtime)) = PREFIXES.iter().find_map(|&(prefix, kind, runtime)| {
        Some((bare.strip_prefix(prefix).filter(|id| is_engine_id(id))?, kind, runtime))
    }) {
        return Some((kind, Some(runtime), Some(id.into())));
    }
    let is_build_step = |id: &str| {
        id.len() == 25 && id.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_lowercase())
    };
    let (kind, runtime, id) = match above {
        [.., "buildkit"] if is_build_step(name) => (Kind::Container, Some("buildkit"), name),
        _ if joined.is_some() => (
            Kind::Container,
            Some("buildkit"),
            name.rsplit('-').next().filter(|id| is_build_step(id))?,
        ),
        [.., "libpod_parent"] if name == "conmon" => {
            return Some((Kind::Monitor, Some("podman"), None));
        }
        [.., "ecs", task]
            if name
                .strip_prefix(task)
                .and_then(|rest| rest.strip_prefix('-'))
                .is_some_and(is_number) =>
        {
            (Kind::Container, Some("ecs"), name)
        }
        _ if !is_engine_id(name) => return None,
        [.., "docker"] | [.., "ecs", _] => (Kind::Container, Some("docker"), name),
        [.., "kata_overhead"] => (Kind::Monitor, Some("kata"), name),
        _ => (Kind::Container, None, name),
    };
    Some((kind, runtime, Some(id.into())))
}

fn machine_claim(above: &[&str], name: &str, below: &[&str]) -> Option<Claim> {
    let parent = above.last().copied().unwrap_or_default();
    let lxc = |kind: Kind, name: &str| Some((kind, Some("lxc"), Some(name.into())));
    let nspawn = |name: &str| {
        Some((
            if below.first() == Some(&"supervisor") { Kind::Monitor } else { Kind::Container },
            Some("nspawn"),
            Some(unescape(name)),
        ))
    };
    if let Some(name) = between(name, "lxc.payload.", "")
        .or((parent == "lxc.payload" || parent == "lxc").then_some(name))
    {
        lxc(Kind::Container, name)
    } else if let Some(name) =
        between(name, "lxc.monitor.", "").or((parent == "lxc.monitor").then_some(name))
    {
        lxc(Kind::Monitor, name)
    } else if let Some(name) = between(name, "systemd-nspawn@", ".service") {
        nspawn(name)
    } else if let Some(machine) = between(name, "machine-", ".scope") {
        libvirt_domain(&unescape(machine)).or_else(|| nspawn(machine))
    } else if let Some(machine) =
        between(name, "", ".libvirt-qemu").or(between(name, "", ".libvirt-lxc"))
    {
        libvirt_domain(machine)
    } else {
        match (parent, between(name, "", ".scope")?, below) {
            ("qemu.slice", number, _) if is_number(number) => {
                Some((Kind::Vm, Some("proxmox"), Some(number.into())))
            }
            ("machine.slice", machine, ["payload" | "supervisor", ..]) => nspawn(machine),
            _ => None,
        }
    }
}

fn job_claim(above: &[&str], name: &str, below: &[&str]) -> Option<Claim> {
    if above.iter().any(|&folder| folder == "nomad.slice" || folder == "nomad") {
        let task = name.strip_suffix(".scope").unwrap_or(name);
        return task
            .get(..36)
            .filter(|&allocation| is_uuid(allocation) && task.len() > 37)
            .map(|_| (Kind::Job, Some("nomad"), Some(task.into())));
    }
    above.iter().find(|folder| {
        **folder == "slurm" || folder.starts_with("slurm_") || folder.ends_with("slurmstepd.scope")
    })?;
    let is_sluid = name.len() == 14
        && name.starts_with('s')
        && name.bytes().skip(1).all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
    let id =
        name.strip_prefix("job_").filter(|number| is_number(number)).or(is_sluid.then_some(name))?;
    Some((
        if below.get(1) == Some(&"slurm") { Kind::Monitor } else { Kind::Job },
        Some("slurm"),
        Some(id.into()),
    ))
}

/// The first unit below the leading slices, or the user's own under `user@N.service`.
fn unit_of<'a>(folders: &[&'a str]) -> Option<&'a str> {
    let at = folders.iter().position(|folder| !folder.ends_with(".slice"))?;
    // systemd puts an underscore before a name that would clash with a controller's files.
    let name = folders[at].strip_prefix('_').unwrap_or(folders[at]);
    [".service", ".scope", ".mount", ".socket", ".swap"]
        .iter()
        .find(|ending| name.ends_with(**ending))?;
    match name {
        // Nomad makes its scopes with mkdir, and systemd does not know them.
        _ if job_claim(&folders[..at], name, &[]).is_some() => None,
        _ if between(name, "user@", ".service").is_some_and(is_number) => {
            unit_of(&folders[at + 1..]).or(Some(name))
        }
        _ => Some(name),
    }
}

pub fn classify(path: &str) -> Class {
    let path = path.strip_suffix(" (deleted)").unwrap_or(path);
    let folders: Vec<&str> =
        path.split('/').filter(|&folder| !folder.is_empty() && folder != "..").collect();
    let mut class = Class { unit: unit_of(&folders).map(String::from), ..Class::default() };
    let mut in_kubepods = false;
    for (index, &name) in folders.iter().enumerate() {
        let slice = name.split_once(".slice").map_or(name, |(slice, _)| slice);
        in_kubepods |= slice.split('-').any(|word| word == "kubepods");
        if in_kubepods {
            let qos = ["burstable", "besteffort"]
                .into_iter()
                .find(|&qos| slice.split('-').any(|word| word == qos));
            let uid = slice
                .strip_prefix("pod")
                .or(slice.rsplit_once("-pod").map(|(_, uid)| uid))
                .map(|uid| uid.replace('_', "-"));
            // A static pod's uid is a hash, which has no dashes.
            let uid = uid.filter(|uid| is_uuid(uid) || is_hex(uid, 32));
            class.qos = qos.or(class.qos).or(uid.as_ref().map(|_| "guaranteed"));
            class.pod_uid = uid.or(class.pod_uid.take());
        }
        let (above, below) = (&folders[..index], &folders[index + 1..]);
        if let Some(claim) = engine_claim(above, name)
            .or_else(|| machine_claim(above, name, below))
            .or_else(|| job_claim(above, name, below))
        {
            (class.kind, class.runtime, class.id) = claim;
            class.top_length = name.as_ptr() as usize - path.as_ptr() as usize + name.len();
        }
    }
    if class.kind == Kind::None {
        class.kind = if class.pod_uid.is_some() {
            Kind::Pod
        } else {
            class.unit.as_ref().map_or(Kind::None, |_| Kind::Unit)
        };
    }
    class
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn columns(path: &str) -> String {
        let Class { kind, runtime, id, pod_uid, qos, unit, .. } = classify(path);
        let kind = format!("{kind:?}").to_lowercase();
        [Some(&*kind), runtime, id.as_deref(), pod_uid.as_deref(), qos, unit.as_deref()]
            .map(|value| value.unwrap_or("-"))
            .join("\t")
    }

    #[test]
    fn every_known_shape_is_classified() {
        let rows: Vec<Vec<&str>> = include_str!("../../tests/cgroup-paths.tsv")
            .lines()
            .skip(1)
            .map(|line| line.split('\t').collect())
            .collect();
        assert!(rows.len() > 80);
        for row in rows {
            assert_eq!(columns(row[0]), row[1..7].join("\t"), "{}", row[0]);
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_path_is_classified_without_a_panic(parts in prop::collection::vec("(kubepods|pod|nomad|slurm|lxc|machine-|docker-|é|\\\\x|\\.slice|\\.scope|:|-|/|[0-9a-f]{32}){1,5}", 0..6)) {
            let path = format!("/{}", parts.join("/"));
            prop_assert!(path.is_char_boundary(classify(&path).top_length));
        }
    }
}
