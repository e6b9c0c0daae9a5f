//! Finding the containers that run now, for `record --container`.

use super::resolver::{ContainerResolver, Resolved};
use super::{RuntimeDirs, Runtimes};
use crate::error::{Result, ResultExt};
use crate::host::{Hierarchy, Procfs};
use crate::model::{CgroupKey, ContainerMetadata, MonotonicNs};
use crate::sys::clock;
use crate::util::text;
use std::collections::BTreeMap;

/// A container whose cgroup exists.
pub struct RunningContainer {
    pub cgroup_path: String,
    pub metadata: ContainerMetadata,
}

/// Returns the containers whose cgroups exist, with the names that their runtimes' files have.
pub fn running_containers(dirs: &RuntimeDirs) -> Result<Vec<RunningContainer>> {
    let runtimes = Runtimes::new(dirs)
        .context(format_args!("cannot open the host's root {}", dirs.host_root().display()))?;
    let hierarchy = Hierarchy::find(&Procfs::new(dirs.host_root()));
    let now = clock::now();
    let mut resolver = ContainerResolver::new(runtimes);
    let mut paths: BTreeMap<CgroupKey, String> = BTreeMap::new();
    hierarchy.walk(|key, path| {
        resolver.add(key, path, now);
        paths.insert(key, text::from_bytes(path).into());
    });
    resolver.rescan_bundles();
    let resolved = resolver
        .poll(now, MonotonicNs::MAX, |bundle| hierarchy.key_at(bundle.cgroup_path.as_bytes()));
    // Where two runtimes describe one cgroup, the later counts.
    let by_cgroup: BTreeMap<CgroupKey, ContainerMetadata> =
        resolved.into_iter().map(|Resolved { key, metadata }| (key, metadata)).collect();
    let to_container =
        |(key, metadata)| Some(RunningContainer { cgroup_path: paths.remove(&key)?, metadata });
    Ok(by_cgroup.into_iter().filter_map(to_container).collect())
}
