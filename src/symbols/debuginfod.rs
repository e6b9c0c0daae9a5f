//! [`Debuginfod`], the client that downloads debug files by build id when a recording is read.
//!
//! It takes the environment variables of elfutils' client, and shares its cache. The recorder never
//! uses it.

use super::ElfFile;
use crate::util::{self, lock, text};
use foldhash::HashSet;
use std::fs::{self, DirBuilder};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use ureq::tls::{RootCerts, TlsConfig};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_MAX_TIME: Duration = Duration::from_secs(600);
const DEFAULT_MAX_BYTES: u64 = 4 << 30;
/// For how long an empty file in the cache says that no server has that build id.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

/// The reason why one server has not given a file.
enum Failure {
    NotFound,
    /// What it sent is of no use, or cannot be kept.
    BadFile(String),
    /// It is not asked again.
    BadServer(ureq::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::BadFile(error.to_string())
    }
}

/// The servers of `DEBUGINFOD_URLS`, and the directory in which their files are kept.
pub struct Debuginfod {
    agent: ureq::Agent,
    cache_dir: PathBuf,
    max_bytes: u64,
    /// The servers that have not failed.
    urls: Mutex<Vec<String>>,
    /// The build ids that have been asked for.
    asked: Mutex<HashSet<Vec<u8>>>,
}

impl Debuginfod {
    /// Creates the client that the environment asks for, if it names a server.
    pub fn from_environment() -> Option<Self> {
        let urls: Vec<String> = std::env::var("DEBUGINFOD_URLS")
            .ok()?
            .split_whitespace()
            .filter(|url| url.starts_with("http://") || url.starts_with("https://"))
            .map(|url| url.trim_end_matches('/').into())
            .collect();
        if urls.is_empty() {
            return None;
        }
        let seconds = |name: &str| positive_number(name).map(Duration::from_secs);
        let timeout = Some(seconds("DEBUGINFOD_TIMEOUT").unwrap_or(DEFAULT_TIMEOUT));
        #[allow(deprecated, reason = "the other provider takes minutes to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = ureq::Agent::config_builder()
            .user_agent(concat!("nsrecord/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_global(Some(seconds("DEBUGINFOD_MAXTIME").unwrap_or(DEFAULT_MAX_TIME)));
        Some(Self {
            agent: config.build().new_agent(),
            cache_dir: cache_dir()?,
            max_bytes: positive_number("DEBUGINFOD_MAXSIZE").unwrap_or(DEFAULT_MAX_BYTES),
            urls: Mutex::new(urls),
            asked: Mutex::default(),
        })
    }

    /// Returns the path of the debug file with this build id, and downloads it first if need be.
    pub fn fetch(&self, build_id: &[u8]) -> Option<PathBuf> {
        let id = text::hex(build_id);
        let path = self.cache_dir.join(&id).join("debuginfo");
        if has_build_id(&path, build_id) {
            return Some(path);
        }
        if is_recent_miss(&path) || !lock(&self.asked).insert(build_id.into()) {
            return None;
        }
        let urls = lock(&self.urls).clone();
        let mut misses = 0;
        for url in &urls {
            match self.download(url, build_id, &path) {
                Ok(()) => return Some(path),
                Err(Failure::NotFound) => misses += 1,
                Err(Failure::BadFile(reason)) => {
                    log::warn!("cannot use the debug file {id} from {url}: {reason}");
                }
                Err(Failure::BadServer(error)) => {
                    log::warn!("{url} is not asked for more debug files: {error}");
                    lock(&self.urls).retain(|other| other != url);
                }
            }
        }
        if misses > 0 && misses == urls.len() {
            // Without the note, the servers are only asked again sooner.
            _ = replace_file(&path, |_, _| Ok(()));
        }
        None
    }

    fn download(&self, url: &str, build_id: &[u8], path: &Path) -> Result<(), Failure> {
        let id = text::hex(build_id);
        let response = match self.agent.get(format!("{url}/buildid/{id}/debuginfo")).call() {
            Ok(response) => response,
            Err(ureq::Error::StatusCode(404)) => return Err(Failure::NotFound),
            Err(error @ ureq::Error::StatusCode(_)) => {
                return Err(Failure::BadFile(error.to_string()));
            }
            Err(error) => return Err(Failure::BadServer(error)),
        };
        let too_large = || Failure::BadFile(format!("it has more than {} bytes", self.max_bytes));
        let body = response.into_body();
        if body.content_length().is_some_and(|size| size > self.max_bytes) {
            return Err(too_large());
        }
        log::info!("downloading the debug file {id} from {url}");
        replace_file(path, |file, temporary_path| {
            let mut limited = body.into_reader().take(self.max_bytes + 1);
            let size =
                io::copy(&mut limited, file).map_err(|error| Failure::BadServer(error.into()))?;
            if size > self.max_bytes {
                return Err(too_large());
            }
            if !has_build_id(temporary_path, build_id) {
                return Err(Failure::BadFile("it is no ELF file with that build id".into()));
            }
            Ok(())
        })
    }
}

/// Has `fill` write a temporary file, and gives that the name `path` if it succeeds.
fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut fs::File, &Path) -> Result<(), Failure>,
) -> Result<(), Failure> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let temporary_path = path.with_extension(format!("{:016x}", util::random()));
    let mut file = crate::sys::create_private(&temporary_path)?;
    let result =
        fill(&mut file, &temporary_path).and_then(|()| Ok(fs::rename(&temporary_path, path)?));
    if result.is_err() {
        _ = fs::remove_file(&temporary_path);
    }
    result
}

fn has_build_id(path: &Path, build_id: &[u8]) -> bool {
    ElfFile::open(path).is_some_and(|found| found.elf.build_id == build_id)
}

fn is_recent_miss(path: &Path) -> bool {
    let Ok(metadata) = fs::metadata(path) else { return false };
    let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
    metadata.len() == 0 && age.is_some_and(|age| age < MISS_LIFETIME)
}

/// Returns the value of an environment variable, if it is a number from 1 to 2^40.
fn positive_number(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.parse().ok().filter(|number| (1..=1 << 40).contains(number))
}

/// Returns the directory of the cache, by the rules of elfutils.
fn cache_dir() -> Option<PathBuf> {
    let path_in = |name: &str| std::env::var_os(name).filter(|path| !path.is_empty());
    if let Some(dir) = path_in("DEBUGINFOD_CACHE_PATH") {
        return Some(dir.into());
    }
    let home = std::env::home_dir();
    let old_dir = home.as_ref().map(|home| home.join(".debuginfod_client_cache"));
    if let Some(dir) = old_dir.filter(|dir| dir.is_dir()) {
        return Some(dir);
    }
    let caches =
        path_in("XDG_CACHE_HOME").map(PathBuf::from).or(home.map(|home| home.join(".cache")));
    Some(caches?.join("debuginfod_client"))
}
