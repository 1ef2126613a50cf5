//! Device nodes, and the cgroup rules that allow them. The OCI runtime adds the usual few by itself.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use nix::sys::stat::{major, minor};
use oci_spec::runtime::{
    LinuxDevice, LinuxDeviceBuilder, LinuxDeviceCgroup, LinuxDeviceCgroupBuilder, LinuxDeviceType,
};

use crate::base::api::{Device, Int64Value, LinuxContainerSecurityContext};
use crate::base::error::{Context, Kind, Result};
use crate::ensure;
use crate::host::fs;

/// In `/dev`, what belongs to a terminal or is mounted afresh.
const NOT_THE_HOSTS: [&str; 5] = ["console", "mqueue", "ptmx", "pts", "shm"];

/// The devices that are `asked` for belong to the user and the group that `owner` names, unless that is root.
pub fn choose(
    asked: &[Device],
    has_host_devices: bool,
    owner: Option<&LinuxContainerSecurityContext>,
) -> Result<(Vec<LinuxDevice>, Vec<LinuxDeviceCgroup>)> {
    let id = |id: Option<Int64Value>| u32::try_from(id?.value).ok().filter(|id| *id != 0);
    let (uid, gid) = owner.map_or((None, None), |owner| (id(owner.run_as_user), id(owner.run_as_group)));
    let mut devices = Vec::new();
    let mut rules = vec![LinuxDeviceCgroupBuilder::default().allow(has_host_devices).access("rwm").build()?];
    for Device { container_path, host_path, permissions } in asked {
        let access = if permissions.is_empty() { "rwm" } else { permissions };
        ensure!(
            access.chars().all(|c| "rwm".contains(c)),
            Invalid,
            "devices: permissions {access:?} are not of \"rwm\""
        );
        let source = std::fs::canonicalize(host_path).with_context(|| format!("devices: {host_path:?}"));
        let source = source.map_err(|error| error.with_kind(Kind::Invalid))?;
        let target = if container_path.is_empty() { source.clone() } else { Path::new("/").join(container_path) };
        let found = find(&source, &target)?;
        ensure!(!found.is_empty() || source.is_dir(), Invalid, "devices: {host_path:?} is not a device or a directory");
        for mut device in found {
            let (uid, gid) = (uid.or(device.uid()), gid.or(device.gid()));
            device.set_uid(uid).set_gid(gid);
            let rule = LinuxDeviceCgroupBuilder::default()
                .allow(true)
                .typ(device.typ())
                .major(device.major())
                .minor(device.minor());
            rules.push(rule.access(access).build()?);
            devices.push(device);
        }
    }
    if has_host_devices {
        let all = find(Path::new("/dev"), Path::new("/dev"))?;
        let others: Vec<_> =
            all.into_iter().filter(|host| devices.iter().all(|asked| asked.path() != host.path())).collect();
        devices.extend(others);
    }
    Ok((devices, rules))
}

/// The device at `source`, or those below it. Symlinks are not followed.
fn find(source: &Path, target: &Path) -> Result<Vec<LinuxDevice>> {
    let Some(file) = fs::if_exists(source.symlink_metadata()).context(source.display())? else { return Ok(Vec::new()) };
    let kind = match file.file_type() {
        kind if kind.is_char_device() => LinuxDeviceType::C,
        kind if kind.is_block_device() => LinuxDeviceType::B,
        kind if kind.is_dir() => {
            let names =
                fs::names_in(source)?.into_iter().filter(|name| source != "/dev" || !NOT_THE_HOSTS.contains(&&**name));
            return Ok(names
                .map(|name| find(&source.join(&name), &target.join(&name)))
                .collect::<Result<Vec<_>>>()?
                .concat());
        }
        _ => return Ok(Vec::new()),
    };
    let device = LinuxDeviceBuilder::default()
        .path(target)
        .typ(kind)
        .major(major(file.rdev()) as i64)
        .minor(minor(file.rdev()) as i64);
    Ok(vec![device.file_mode(file.mode() & 0o777).uid(file.uid()).gid(file.gid()).build()?])
}
