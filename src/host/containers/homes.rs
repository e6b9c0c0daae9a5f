//! Finding the user of a rootless container, and that user's home.
//!
//! NSS is not asked. It can wait for a server, and in a container it would not be the host's.

use super::files::{HostRoot, RuntimeDir};

/// Where the homes of users from LDAP, SSSD or systemd-homed are.
const HOME_PARENTS: [&str; 4] = ["/home", "/var/home", "/export/home", "/users"];
const MAX_HOMES: usize = 4;
/// The most directories of domains, as in SSSD's `/home/DOMAIN/USER`, that are listed.
const MAX_DOMAIN_DIRS: usize = 16;

/// A user who may run rootless containers.
pub struct User {
    pub uid: u32,
    pub name: String,
    /// The root for links in it, so that a user cannot point at anyone else's files.
    pub home: RuntimeDir,
}

/// Returns the uid of the user whose slice a cgroup is in.
pub fn slice_owner(cgroup_path: &str) -> Option<u32> {
    let uid_in = |dir: &str| dir.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok();
    cgroup_path.split('/').find_map(uid_in)
}

/// Returns the user `uid` as `/etc/passwd` has it, or else once for each home that it owns.
pub fn find_user(host: &HostRoot, uid: u32) -> Vec<User> {
    if let Some(user) = find_in_passwd(host, uid) {
        return vec![user];
    }
    let mut users = Vec::new();
    for parent in HOME_PARENTS.into_iter().filter_map(|path| host.root().subdir(path)) {
        users.extend(homes_owned_by(&parent, uid));
        if users.is_empty() {
            for domain in homes_owned_by(&parent, 0).take(MAX_DOMAIN_DIRS) {
                users.extend(homes_owned_by(&domain.home, uid));
            }
        }
        if !users.is_empty() {
            break;
        }
    }
    users.truncate(MAX_HOMES);
    users
}

fn find_in_passwd(host: &HostRoot, uid: u32) -> Option<User> {
    let passwd = host.root().read_text("etc/passwd")?;
    passwd.lines().find_map(|line| {
        let fields: Vec<&str> = line.split(':').collect();
        let [name, _password, line_uid, _gid, _comment, home, ..] = fields[..] else { return None };
        if line_uid.parse() != Ok(uid) {
            return None;
        }
        Some(User { uid, name: name.into(), home: host.root().subdir(home)? })
    })
}

/// Returns the directories in `parent` that `uid` owns. Looking at them starts no automount.
fn homes_owned_by(parent: &RuntimeDir, uid: u32) -> impl Iterator<Item = User> {
    let is_owned = move |name: &String| parent.stat(name).is_ok_and(|stat| stat.uid == uid);
    let owned = parent.names().into_iter().filter(is_owned);
    owned.filter_map(move |name| Some(User { uid, home: parent.subdir(&name)?, name }))
}
