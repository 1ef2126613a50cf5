//! The lease files of the host-local plugin: one for each address, holding its owner's id.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::config::Network;
use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;

pub const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Where host-local would keep this network's leases. A plugin that delegates, as flannel does, may use the default
/// without its config saying so.
pub fn dirs(network: &Network) -> Vec<PathBuf> {
    let data_dirs = network.plugins.iter().flat_map(|plugin| network.with_delegates(plugin)).map(|(name, plugin)| {
        let named =
            plugin.get("ipam").filter(|ipam| ipam["type"] == "host-local").and_then(|ipam| ipam["dataDir"].as_str());
        Path::new(named.unwrap_or(DEFAULT_DATA_DIR)).join(name)
    });
    data_dirs.collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn files_in(dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(fs::names_in(dir)?.iter().filter(|name| name.parse::<IpAddr>().is_ok()).map(|name| dir.join(name)).collect())
}

/// The id that a lease was given to, or `None` if it is gone.
pub fn owner_of(lease: &Path) -> Result<Option<String>> {
    let contents = fs::if_exists(std::fs::read(lease)).context(lease.display())?;
    Ok(contents.map(|bytes| String::from_utf8_lossy(&bytes).lines().next().unwrap_or_default().trim().to_owned()))
}

/// What is leased to `owner` in these networks, and in any that uses the default directory.
pub fn addresses_of<'a>(owner: &str, networks: impl Iterator<Item = &'a Network>) -> Result<Vec<IpAddr>> {
    let all = BTreeSet::from_iter(networks.flat_map(dirs).chain(default_dirs()?));
    let mut addresses = Vec::new();
    for dir in all.into_iter().filter(|dir| dir.is_dir()) {
        for lease in files_in(&dir)? {
            if owner_of(&lease)?.as_deref() == Some(owner) {
                addresses.extend(lease.file_name().and_then(|name| name.to_str()?.parse::<IpAddr>().ok()));
            }
        }
    }
    Ok(addresses)
}

/// Those of `addresses` that are leased to `owner` in a network that uses the default directory. It reads no other lease.
pub fn in_default_dir(owner: &str, mut addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>> {
    let dirs = default_dirs()?;
    let is_leased_in = |dir: &Path, ip: &IpAddr| owner_of(&dir.join(ip.to_string())) == Ok(Some(owner.into()));
    addresses.retain(|ip| dirs.iter().any(|dir| is_leased_in(dir, ip)));
    Ok(addresses)
}

fn default_dirs() -> Result<Vec<PathBuf>> {
    let default = Path::new(DEFAULT_DATA_DIR);
    Ok(fs::names_in(default)?.iter().map(|name| default.join(name)).collect())
}

/// Removes a lease, unless it has been given to another meanwhile. Blocks.
pub fn release(lease: &Path, owner: &str) -> Result<()> {
    let is_still_theirs = || owner_of(lease).map(|found| found.as_deref() == Some(owner));
    locked(lease.parent().unwrap_or(lease), || if is_still_theirs()? { fs::remove_file(lease) } else { Ok(()) })
}

/// Works under the lock that host-local holds while it changes leases. Blocks.
fn locked(dir: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let path = dir.join("lock");
    let lock = File::open(&path).context(path.display())?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while lock.try_lock().is_err() {
        ensure!(Instant::now() < deadline, TimedOut, "another process holds {}", path.display());
        std::thread::sleep(Duration::from_millis(2));
    }
    let done = work();
    // Closing would not do, while a child that is being forked has a copy of the descriptor.
    lock.unlock()?;
    done
}

/// host-local makes a lease and then writes its owner. Killed in between, it leaves one that no DEL can match.
pub fn sweep_empty(network: &Network) -> Result<()> {
    // A mistyped `dataDir` may be no directory at all, and then it has no leases.
    for dir in dirs(network).into_iter().filter(|dir| dir.is_dir()) {
        let is_empty = |lease: &PathBuf| lease.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
        if files_in(&dir)?.iter().any(is_empty) {
            // Under the lock, an empty lease is not one that is being written.
            locked(&dir, || files_in(&dir)?.iter().filter(|l| is_empty(l)).try_for_each(|l| fs::remove_file(l)))?;
        }
    }
    Ok(())
}
