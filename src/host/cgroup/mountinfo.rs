//! Finding the mounts of a cgroup hierarchy in `/proc/PID/mountinfo`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// One mount of a cgroup hierarchy.
#[derive(Debug, PartialEq, Eq)]
pub struct CgroupMount {
    /// The path of the cgroup that is mounted, relative to the reader's cgroup namespace.
    pub cgroup_path: Vec<u8>,
    pub mount_point: PathBuf,
}

/// Returns the mounts of the v1 hierarchy that has `controller`, or for "" those of v2.
pub fn cgroup_mounts(mountinfo: &[u8], controller: &str) -> impl Iterator<Item = CgroupMount> {
    mountinfo.split(|&byte| byte == b'\n').filter_map(move |line| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let separator = fields.iter().position(|&field| field == b"-")?;
        let [filesystem, _source, options] = fields[separator + 1..] else { return None };
        let is_wanted = if !controller.is_empty() {
            filesystem == b"cgroup"
                && options.split(|&byte| byte == b',').any(|option| option == controller.as_bytes())
        } else {
            filesystem == b"cgroup2"
        };
        if !is_wanted {
            return None;
        }
        Some(CgroupMount {
            cgroup_path: unescape(fields.get(3)?),
            mount_point: OsStr::from_bytes(&unescape(fields.get(4)?)).into(),
        })
    })
}

/// Returns a field with its octal escapes, such as `\040`, undone.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let digits = part.get(..3).and_then(|digits| str::from_utf8(digits).ok());
        match digits.and_then(|digits| u8::from_str_radix(digits, 8).ok()) {
            Some(byte) => {
                bytes.push(byte);
                bytes.extend(&part[3..]);
            }
            None => {
                bytes.push(b'\\');
                bytes.extend(part);
            }
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hierarchy_that_owns_perf_event_counts() {
        let mountinfo = b"1 0 0:30 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
            2 0 0:31 /a\\040b /my\\040cgroups rw shared:7 - cgroup cgroup rw,net_cls,perf_event\n\
            3 0 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let mount = |cgroup: &str, point: &str| CgroupMount {
            cgroup_path: cgroup.into(),
            mount_point: point.into(),
        };
        assert!(cgroup_mounts(mountinfo, "perf_event").eq([mount("/a b", "/my cgroups")]));
        assert!(cgroup_mounts(mountinfo, "").eq([mount("/", "/sys/fs/cgroup/unified")]));
    }
}
