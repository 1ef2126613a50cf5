//! What a container's CDI devices add to its OCI spec.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::sys::stat::{major, minor};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroupBuilder, LinuxDeviceType, LinuxNetDevice, Mount, Spec, User};

use super::mounts::entry;
use crate::base::api::LinuxContainerUser;
use crate::base::error::{Context, Result};
use crate::cdi::{DeviceNode, Edits};
use crate::{bail, ensure};

pub fn add_groups(edits: &Edits, user: &mut LinuxContainerUser) {
    // CDI never grants root's group.
    for group in edits.additional_gids.iter().filter(|&&group| group != 0).map(|&group| i64::from(group)) {
        if !user.supplemental_groups.contains(&group) {
            user.supplemental_groups.push(group);
        }
    }
}

pub fn mounts(edits: &Edits) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    for mount in &edits.mounts {
        let mut options = mount.options.clone();
        if mount.is_bind() && !options.iter().any(|option| option == "bind" || option == "rbind") {
            options.push("rbind".into());
        }
        let kind = mount.r#type.as_deref().filter(|_| !mount.is_bind()).unwrap_or("bind");
        let mut entry = entry(&mount.container_path, kind, &mount.host_path, "")?;
        entry.set_options(Some(options));
        mounts.push(entry);
    }
    Ok(mounts)
}

/// All but the groups, the mounts and the hooks. A device's variable or node replaces the request's. Blocks.
pub fn apply(edits: &Edits, spec: &mut Spec) -> Result<()> {
    let process = spec.process_mut().get_or_insert_default();
    let environment = process.env_mut().get_or_insert_default();
    for variable in &edits.env {
        environment.retain(|earlier| earlier.split('=').next() != variable.split('=').next());
        environment.push(variable.clone());
    }
    let user = process.user().clone();
    let linux = spec.linux_mut().get_or_insert_default();
    for node in &edits.device_nodes {
        let device = describe(node, &user)?;
        let access = node.permissions.as_deref().filter(|access| !access.is_empty()).unwrap_or("rwm");
        if device.typ() != LinuxDeviceType::P && access != "none" {
            let kind = if device.typ() == LinuxDeviceType::B { LinuxDeviceType::B } else { LinuxDeviceType::C };
            let rule = LinuxDeviceCgroupBuilder::default().allow(true).typ(kind).access(access);
            let rules = linux.resources_mut().get_or_insert_default().devices_mut().get_or_insert_default();
            rules.push(rule.major(device.major()).minor(device.minor()).build()?);
        }
        let devices = linux.devices_mut().get_or_insert_default();
        devices.retain(|earlier| earlier.path() != device.path());
        devices.push(device);
    }
    for interface in &edits.net_devices {
        let mut renamed = LinuxNetDevice::default();
        renamed.set_name(Some(interface.name.clone()));
        linux.net_devices_mut().get_or_insert_default().insert(interface.host_interface_name.clone(), renamed);
    }
    if edits.intel_rdt.is_some() {
        linux.set_intel_rdt(edits.intel_rdt.clone());
    }
    Ok(())
}

/// A node with no owner in the spec belongs to the container's user, so that it can be opened.
fn describe(node: &DeviceNode, user: &User) -> Result<LinuxDevice> {
    let mut device = LinuxDevice::default();
    device.set_path(node.path.clone().into()).set_file_mode(node.file_mode.map(|mode| mode & 0o777));
    device.set_uid(node.uid.or(Some(user.uid()))).set_gid(node.gid.or(Some(user.gid())));
    device.set_typ(node.r#type.unwrap_or_default());
    device.set_major(node.major.unwrap_or(0)).set_minor(node.minor.unwrap_or(0));
    let path = node.host_path();
    let on_node = || {
        let file = std::fs::metadata(path).context(path)?;
        match file.file_type() {
            kind if kind.is_char_device() => Ok((LinuxDeviceType::C, file)),
            kind if kind.is_block_device() => Ok((LinuxDeviceType::B, file)),
            kind if kind.is_fifo() => Ok((LinuxDeviceType::P, file)),
            _ => bail!(Precondition, "{path:?} is not a device"),
        }
    };
    let (kind, file) = match on_node() {
        Err(_) if node.source().is_none() => return Ok(device),
        found => found?,
    };
    device.set_file_mode(device.file_mode().or(Some(file.mode() & 0o777)));
    if node.source().is_some() {
        ensure!(
            node.r#type.is_none_or(|said| said == kind),
            Precondition,
            "{path:?} is of another type than its spec says"
        );
        device.set_typ(kind);
        if device.major() == 0 {
            device.set_major(major(file.rdev()) as i64).set_minor(minor(file.rdev()) as i64);
        }
    }
    Ok(device)
}
