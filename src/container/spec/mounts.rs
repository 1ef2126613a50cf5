//! A container's mounts.
//!
//! belay prepares id-mapped and recursively read-only mounts itself, in the bundle, and hands the runtime a plain bind.
//! Older runtimes ignore those options without a word.

use std::path::{Component, Path, PathBuf};

use oci_spec::runtime::{Mount, MountBuilder};

use super::pod_user_namespace;
use crate::base::api::{self, MountPropagation};
use crate::base::error::{Context, Kind, Result};
use crate::container::bundle::{Plan, ROOTFS};
use crate::ensure;
use crate::host::fs;
use crate::host::mount::{self, Detached};
use crate::host::namespace::Namespace;

pub fn prepare(plan: &Plan, bundle: &Path) -> Result<Vec<Mount>> {
    let mut asked = Vec::new();
    for (position, mount) in plan.config.mounts.iter().enumerate() {
        let staged = bundle.join(format!("mount-{position}"));
        asked.push(match plan.image_volumes.get(&position) {
            Some(layers) => image_volume(plan, mount, layers, &staged).context("ImageVolumeMountFailed")?,
            None => host_volume(plan, mount, &staged).with_context(|| format!("mount {:?}", mount.container_path))?,
        });
    }
    for volume in &plan.image.config.volumes {
        if !asked.iter().any(|mount| Path::new("/").join(volume).starts_with(mount.destination())) {
            asked.extend(
                declared_volume(plan, volume, &bundle.join(ROOTFS))
                    .with_context(|| format!("the image's volume {volume:?}"))?,
            );
        }
    }
    // A mount would hide one below it that came earlier.
    asked.sort_by_key(|mount| mount.destination().components().count());
    let mut mounts = standard(plan)?;
    mounts.retain(|ours| !asked.iter().any(|mount| replaces(mount.destination(), ours.destination())));
    let (shallow, deep): (Vec<_>, Vec<_>) =
        asked.into_iter().partition(|mount| mount.destination().components().count() <= 2);
    // Ours in /etc must survive a volume on /etc itself.
    let (kernel, files): (Vec<_>, Vec<_>) =
        mounts.into_iter().partition(|mount| !mount.destination().starts_with("/etc"));
    Ok([kernel, shallow, files, deep].concat())
}

/// The host's `/dev` comes with its own `pts`, `shm` and the like.
fn replaces(asked: &Path, ours: &Path) -> bool {
    asked == ours || asked == "/dev" && ours.starts_with("/dev")
}

pub fn root_propagation(mounts: &[api::Mount]) -> Option<&'static str> {
    let strongest = mounts.iter().map(api::Mount::propagation).max();
    strongest.filter(|strongest| *strongest != MountPropagation::PropagationPrivate).map(propagation_option)
}

fn propagation_option(propagation: MountPropagation) -> &'static str {
    match propagation {
        MountPropagation::PropagationPrivate => "rprivate",
        MountPropagation::PropagationHostToContainer => "rslave",
        MountPropagation::PropagationBidirectional => "rshared",
    }
}

fn entry(destination: impl AsRef<Path>, kind: &str, source: impl AsRef<Path>, options: &str) -> Result<Mount> {
    let options: Vec<_> = options.split(',').map(String::from).collect();
    let destination: PathBuf = Path::new("/").join(destination).components().collect();
    Ok(MountBuilder::default().destination(destination).typ(kind).source(source.as_ref()).options(options).build()?)
}

fn access(read_only: bool) -> &'static str {
    if read_only { "ro" } else { "rw" }
}

fn standard(plan: &Plan) -> Result<Vec<Mount>> {
    let (sys, etc) = (access(!plan.security().privileged), access(plan.security().readonly_rootfs));
    let own_ipc = plan.pod.namespaces.contains(&Namespace::Ipc);
    let shm = if own_ipc { plan.pod.dir.join("shm") } else { "/dev/shm".into() };
    let shared_file =
        |name| entry(Path::new("/etc").join(name), "bind", plan.pod.dir.join(name), &format!("rbind,rprivate,{etc}"));
    [
        entry("/proc", "proc", "proc", "nosuid,noexec,nodev"),
        entry("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
        entry("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        entry("/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"),
        entry("/dev/shm", "bind", shm, "rbind,rprivate,rw"),
        entry("/sys", "sysfs", "sysfs", &format!("nosuid,noexec,nodev,{sys}")),
        entry("/sys/fs/cgroup", "cgroup", "cgroup", &format!("nosuid,noexec,nodev,relatime,{sys}")),
        shared_file("hostname"),
        shared_file("hosts"),
        shared_file("resolv.conf"),
    ]
    .into_iter()
    .collect()
}

fn host_volume(plan: &Plan, mount: &api::Mount, staged: &Path) -> Result<Mount> {
    let (propagation, is_mapped) =
        (mount.propagation(), !(mount.uid_mappings.is_empty() && mount.gid_mappings.is_empty()));
    let is_private = propagation == MountPropagation::PropagationPrivate;
    ensure!(!mount.container_path.is_empty(), Invalid, "container_path is empty");
    ensure!(mount.host_path.starts_with('/'), Invalid, "host_path {:?} is not absolute", mount.host_path);
    ensure!(
        !mount.recursive_read_only || mount.readonly && is_private,
        Invalid,
        "recursive_read_only needs readonly and private propagation"
    );
    if !Path::new(&mount.host_path).exists() {
        // As hostPath volumes without a type have always had it.
        fs::make_dir(mount.host_path.as_ref(), 0o755)?;
    }
    let mut source = std::fs::canonicalize(&mount.host_path).context(&mount.host_path)?;
    if !is_private {
        let host = mount::propagation_of(&source)?;
        let suffices = host.shared || host.slave && propagation == MountPropagation::PropagationHostToContainer;
        ensure!(suffices, Precondition, "{} is not on a shared mount, so nothing can propagate", source.display());
    }
    if is_mapped || mount.recursive_read_only {
        let mut copy = Detached::copy_of(&source, true)?;
        if is_mapped {
            let is_pods = pod_user_namespace(plan)
                .is_some_and(|pod| pod.uids == mount.uid_mappings && pod.gids == mount.gid_mappings);
            ensure!(is_pods, Unsupported, "its id mappings must be those of the pod's user namespace");
            ensure!(
                propagation != MountPropagation::PropagationBidirectional,
                Unsupported,
                "an id-mapped mount cannot be bidirectional"
            );
            copy = copy.id_mapped(&Namespace::User.pin_in(&plan.pod.dir))?;
        }
        if mount.recursive_read_only { copy.read_only()? } else { copy }.attach(staged)?;
        source = staged.to_owned();
    }
    entry(
        &mount.container_path,
        "bind",
        source,
        &format!("rbind,{},{}", propagation_option(propagation), access(mount.readonly)),
    )
}

fn image_volume(plan: &Plan, mount: &api::Mount, layers: &[PathBuf], staged: &Path) -> Result<Mount> {
    ensure!(mount.host_path.is_empty(), Invalid, "a mount has both host_path and image");
    let sub_path = Path::new(&mount.image_sub_path);
    ensure!(
        !sub_path.components().any(|part| part == Component::ParentDir),
        Invalid,
        "image_sub_path {sub_path:?} has \"..\""
    );
    plan.mount_layers(layers, None, staged)?;
    let source = inside(staged, sub_path)
        .with_context(|| format!("image_sub_path {sub_path:?}"))
        .map_err(|e| e.with_kind(Kind::Invalid))?;
    entry(&mount.container_path, "bind", source, "rbind,rprivate,ro,nosuid,nodev")
}

/// A `VOLUME` of the image stays writable under a read-only root. It is bound onto itself, so it has the image's files.
fn declared_volume(plan: &Plan, volume: &str, rootfs: &Path) -> Result<Option<Mount>> {
    if !plan.security().readonly_rootfs {
        return Ok(None);
    }
    match fs::if_exists(inside(rootfs, volume.as_ref()))? {
        Some(source) if source == rootfs => Ok(None),
        Some(source) => entry(volume, "bind", source, "rbind,rprivate,rw").map(Some),
        None => entry(volume, "tmpfs", "tmpfs", "nosuid,nodev,mode=1777").map(Some),
    }
}

/// The host's path, free of symlinks, for `path` within `root`. No process can change the tree yet.
fn inside(root: &Path, path: &Path) -> std::io::Result<PathBuf> {
    std::fs::read_link(fs::path_of(&fs::resolve_in(root, &Path::new("/").join(path))?))
}
