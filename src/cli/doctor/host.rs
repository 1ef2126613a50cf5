//! The kernel, and the monitor. Where the daemon has code that decides, that code is asked.

use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::StatVfsMountFlags;

use super::finding::{Finding, failed, ok, warning};
use crate::base::error::{Context, Result};
use crate::cli::config::{Config, driver_name};
use crate::format_err;
use crate::host::cgroup::{Cgroups, Driver};
use crate::host::program::find_program;
use crate::host::{USER_NAMESPACES_SINCE, fs, mount};

/// The first with `cgroup.kill`.
const OLDEST_KERNEL: (u32, u32) = (5, 14);
/// kubelet keeps Secrets and tokens on a tmpfs.
const ID_MAPPED_TMPFS_SINCE: (u32, u32) = (6, 3);

pub fn kernel(version: (u32, u32)) -> Finding {
    let name = |(major, minor)| format!("Linux {major}.{minor}");
    let upgrade = |to| format!("upgrade to {} or later", name(to));
    if version < OLDEST_KERNEL {
        failed(format!("{} is too old", name(version)), upgrade(OLDEST_KERNEL))
    } else if version < USER_NAMESPACES_SINCE {
        warning(format!("{} cannot run pods with user namespaces", name(version)), upgrade(ID_MAPPED_TMPFS_SINCE))
    } else if version < ID_MAPPED_TMPFS_SINCE {
        let limit = "cannot give a Secret or a service account's token to a pod with a user namespace";
        warning(format!("{} {limit}", name(version)), upgrade(ID_MAPPED_TMPFS_SINCE))
    } else {
        ok(name(version))
    }
}

pub fn cgroups(config: &Config) -> Finding {
    let cgroups = match Cgroups::detect(config.cgroup_driver) {
        Ok(cgroups) => cgroups,
        Err(error) => return failed(error, "mount -t cgroup2 none /sys/fs/cgroup"),
    };
    let is_read_only =
        |mount: &&Path| rustix::fs::statvfs(*mount).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY));
    if let Some(mount) = cgroups.mounts().find(is_read_only) {
        let fix = "mount it read-write; in a container, run that privileged";
        return failed(format!("{} is read-only", mount.display()), fix);
    }
    let driver = driver_name(cgroups.driver);
    if cgroups.driver == Driver::Systemd && !sd_notify::booted().unwrap_or(false) {
        let fix = "set cgroup-driver to cgroupfs, and kubelet's cgroupDriver to match";
        return failed("the driver is systemd, but systemd is not running", fix);
    }
    let found = format!("{}, with the {driver} driver", cgroups.layout());
    let missing: Vec<_> =
        ["cpu", "cpuset", "memory", "pids"].into_iter().filter(|c| !cgroups.has_controller(c)).collect();
    if missing.is_empty() {
        return ok(found);
    }
    warning(
        format!("{found}, but no limits can be set on {}", missing.join(", ")),
        "enable those controllers on the kernel's command line (cgroup_enable=memory), or delegate them to this container",
    )
}

/// Mounts a real overlay beside the root, since whether that works depends on the filesystem too.
pub fn overlayfs(root: &Path) -> Finding {
    if !nix::unistd::geteuid().is_root() {
        return warning("not checked, since only root may mount", "run this again with sudo");
    }
    let dir = root.ancestors().find(|dir| dir.exists()).unwrap_or(root);
    let scratch = dir.join(format!(".belay-doctor-{}", std::process::id()));
    // In a mount namespace that ends with the thread, an interrupted check leaves nothing mounted.
    let tried = std::thread::scope(|scope| scope.spawn(|| try_overlay(&scratch)).join());
    let tried = tried.unwrap_or_else(|_| Err(format_err!(Other, "a thread panicked")));
    match tried.and(fs::remove_tree(&scratch)) {
        Ok(()) => ok(format!("works in {}", dir.display())),
        Err(error) => failed(
            error,
            "run `modprobe overlay`, and set root to a directory on a writable ext4, XFS or btrfs filesystem with free space",
        ),
    }
}

fn try_overlay(scratch: &Path) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
    mount::make_private(Path::new("/"))?;
    ["lower", "upper", "work"].iter().try_for_each(|dir| fs::make_dir(&scratch.join(dir), 0o700))?;
    let merged = scratch.join("merged");
    mount::overlay(&[scratch.join("lower")], Some(scratch), None, &merged)?;
    let written = fs::write_for(&merged.join("file"), "text", 0o600, None);
    mount::unmount(&merged).and(written)
}

/// A running daemon uses the monitor that was beside it when it started.
pub fn monitor(daemons: Option<PathBuf>) -> Finding {
    let still_there = |path: PathBuf| {
        find_program(&path, ["/"]).ok_or_else(|| format_err!(NotFound, "the daemon's {} is gone", path.display()))
    };
    match daemons.map_or_else(crate::monitor::client::locate, still_there) {
        Ok(path) => ok(path.display()),
        Err(error) => failed(error, "copy belay-monitor from the same build as belay"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Status;
    use super::*;

    #[test]
    fn an_old_kernel_fails_and_one_without_id_mapped_layers_or_tmpfs_warns() {
        let all_are = |status, versions: &[_]| versions.iter().all(|&version| kernel(version).status == status);
        assert!(all_are(Status::Failed, &[(4, 19), (5, 13)]));
        assert!(all_are(Status::Warning, &[(5, 14), (5, 18), (5, 19), (6, 2)]));
        assert!(all_are(Status::Ok, &[(6, 3), (7, 0)]));
    }
}
