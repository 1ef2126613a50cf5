//! A container's mounts.
//!
//! belay prepares id-mapped and recursively read-only mounts itself, in the bundle, and hands the runtime a plain bind.
//! crun before 1.9 and runc before 1.2 ignore a mount's own id mappings without a word, and a crun that was built without
//! `mount_setattr` can do neither.

use std::path::{Component, Path, PathBuf};

use nix::libc;
use oci_spec::runtime::{Mount, MountBuilder};

use super::namespaces::{has_cgroup_namespace, pod_user_namespace};
use crate::base::api::{self, MountPropagation};
use crate::base::error::{Context, Kind, Result};
use crate::container::plan::Plan;
use crate::container::rootfs::Rootfs;
use crate::host::cgroup::Cgroups;
use crate::host::fs;
use crate::host::mount::{self, Detached};
use crate::host::namespace::Namespace;
use crate::{ensure, format_err};

/// The kernel's limit on a path, less the NUL at its end.
const LONGEST_PATH: usize = 4095;
/// The OCI runtime trusts what it finds at these paths and in these trees. It masks files with `/dev/null`, for one.
const TRUSTED_PATHS: [&str; 5] = ["/", "/dev", "/dev/console", "/dev/null", "/dev/ptmx"];
const TRUSTED_TREES: [&str; 2] = ["/dev/pts", "/proc"];
/// Any other could undo `readonly` or the propagation, or be dropped by the OCI runtime without a word.
const MOUNT_OPTIONS: [(&str, u64); 3] =
    [("nodev", libc::MOUNT_ATTR_NODEV), ("noexec", libc::MOUNT_ATTR_NOEXEC), ("nosuid", libc::MOUNT_ATTR_NOSUID)];

/// `sources` has the node's path for each of the config's mounts. Those of `devices` replace any at the same place.
pub fn prepare(
    plan: &Plan,
    sources: &[PathBuf],
    devices: Vec<Mount>,
    cgroups: &Cgroups,
    rootfs: &Rootfs,
    bundle: &Path,
) -> Result<Vec<Mount>> {
    let mut binds = Vec::new();
    for (position, (mount, source)) in plan.config.mounts.iter().zip(sources).enumerate() {
        check_container_path(&mount.container_path).context("mounts.container_path")?;
        let flags = option_flags(mount).with_context(|| format!("mount {:?}", mount.container_path))?;
        let staged = bundle.join(format!("mount-{position}"));
        let mut bind = match plan.image_volumes.get(&position) {
            Some(layers) => image_volume(plan, mount, layers, &staged).context("ImageVolumeMountFailed")?,
            None => host_volume(plan, mount, flags, source, &staged)
                .with_context(|| format!("mount {:?}", mount.container_path))?,
        };
        bind.options_mut().get_or_insert_default().extend(mount.mount_options.iter().cloned());
        binds.push(bind);
    }
    for mount in devices {
        binds.retain(|earlier| earlier.destination() != mount.destination());
        binds.push(mount);
    }
    let is_wanted = |ours: &Mount| !binds.iter().any(|asked| replaces(asked, ours.destination()));
    let mut mounts: Vec<_> = kernel_filesystems(plan, cgroups)?.into_iter().filter(is_wanted).collect();
    let shared: Vec<_> = shared_with_pod(plan)?.into_iter().filter(is_wanted).collect();
    binds.extend(shared);
    // A mount would hide one below it that came earlier.
    binds.sort_by_key(|mount| mount.destination().components().count());
    for mut mount in binds {
        let asked = mount.destination();
        let reached = resolve(rootfs, asked, &mounts).with_context(|| format!("mount {asked:?}"))?;
        mount.set_destination(reached);
        mounts.push(mount);
    }
    Ok(mounts)
}

/// The place that a further mount would have among `mounts`.
pub fn place_among(mounts: &[Mount], destination: &str, rootfs: &Rootfs) -> Result<PathBuf> {
    check_container_path(destination)?;
    resolve(rootfs, &Path::new("/").join(destination).components().collect::<PathBuf>(), mounts)
}

fn check_container_path(path: &str) -> Result<()> {
    ensure!(!path.is_empty(), Invalid, "is empty");
    ensure!(path.len() <= LONGEST_PATH, Invalid, "is longer than {LONGEST_PATH} bytes");
    ensure!(!path.contains('\0'), Invalid, "has a NUL character");
    Ok(())
}

fn option_flags(mount: &api::Mount) -> Result<u64> {
    mount.mount_options.iter().try_fold(0, |flags, option| {
        let unknown = || format_err!(Invalid, "mount_options takes nodev, noexec and nosuid, and has {option:?}");
        Ok(flags | MOUNT_OPTIONS.iter().find(|(name, _)| name == option).ok_or_else(unknown)?.1)
    })
}

fn replaces(asked: &Mount, ours: &Path) -> bool {
    let is_bidirectional = asked.options().iter().flatten().any(|option| option == "rshared");
    // The node's `/dev` comes with its own `pts` and `mqueue`. The pod's `shm` is mounted on top of it, unless that
    // would propagate and cover the node's.
    let covers_dev = asked.destination() == "/dev" && ours.starts_with("/dev");
    asked.destination() == ours || covers_dev && (ours != "/dev/shm" || is_bidirectional)
}

/// Follows the image's links, so that the OCI runtime has none to follow.
fn resolve(rootfs: &Rootfs, destination: &Path, earlier: &[Mount]) -> Result<PathBuf> {
    let reached = rootfs.follow_links(destination, earlier)?;
    let is_trusted =
        TRUSTED_PATHS.map(Path::new).contains(&&*reached) || TRUSTED_TREES.iter().any(|tree| reached.starts_with(tree));
    ensure!(reached == destination || !is_trusted, Invalid, "a link in the image leads it to {}", reached.display());
    Ok(reached)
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

pub fn entry(destination: impl AsRef<Path>, kind: &str, source: impl AsRef<Path>, options: &str) -> Result<Mount> {
    let options: Vec<_> = options.split(',').map(String::from).collect();
    let destination: PathBuf = Path::new("/").join(destination).components().collect();
    Ok(MountBuilder::default().destination(destination).typ(kind).source(source.as_ref()).options(options).build()?)
}

fn access(read_only: bool) -> &'static str {
    if read_only { "ro" } else { "rw" }
}

pub fn bind(destination: impl AsRef<Path>, source: impl AsRef<Path>, options: &str) -> Result<Mount> {
    entry(destination, "bind", source, &format!("rbind,{options}"))
}

fn kernel_filesystems(plan: &Plan, cgroups: &Cgroups) -> Result<[Mount; 6]> {
    let access = access(!plan.security().privileged);
    let cgroup_tree = if cgroups.is_unified() && !has_cgroup_namespace(plan, cgroups) {
        // Mounting cgroup2 anew in the node's cgroup namespace would reset the node's options, such as `nsdelegate`.
        bind("/sys/fs/cgroup", "/sys/fs/cgroup", &format!("rprivate,{access}"))
    } else {
        entry("/sys/fs/cgroup", "cgroup", "cgroup", &format!("nosuid,noexec,nodev,relatime,{access}"))
    };
    Ok([
        entry("/proc", "proc", "proc", "nosuid,noexec,nodev")?,
        entry("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k")?,
        entry("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5")?,
        entry("/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev")?,
        entry("/sys", "sysfs", "sysfs", &format!("nosuid,noexec,nodev,{access}"))?,
        cgroup_tree?,
    ])
}

fn shared_with_pod(plan: &Plan) -> Result<[Mount; 4]> {
    let own_ipc = plan.pod.namespaces.contains(&Namespace::Ipc);
    let shm = if own_ipc { plan.pod.dir.join("shm") } else { "/dev/shm".into() };
    // In a user namespace, making a mount read-only fails unless it repeats the flags that the source has.
    let options = format!("rprivate,nosuid,nodev,noexec,{}", access(plan.security().readonly_rootfs));
    let file = |name| bind(Path::new("/etc").join(name), plan.pod.dir.join(name), &options);
    Ok([bind("/dev/shm", shm, "rprivate,rw")?, file("hostname")?, file("hosts")?, file("resolv.conf")?])
}

fn host_volume<'a>(
    plan: &Plan,
    mount: &api::Mount,
    flags: u64,
    mut source: &'a Path,
    staged: &'a Path,
) -> Result<Mount> {
    let propagation = mount.propagation();
    let is_mapped = !(mount.uid_mappings.is_empty() && mount.gid_mappings.is_empty());
    let is_private = propagation == MountPropagation::PropagationPrivate;
    ensure!(
        !mount.recursive_read_only || mount.readonly && is_private,
        Invalid,
        "recursive_read_only needs readonly and private propagation"
    );
    if !is_private {
        let host = mount::propagation_of(source)?;
        let suffices = host.shared || host.slave && propagation == MountPropagation::PropagationHostToContainer;
        ensure!(suffices, Precondition, "{} is not on a shared mount, so nothing can propagate", source.display());
    }
    // In a user namespace crun 1.8 drops the options of a writable bind without a word.
    if is_mapped || mount.recursive_read_only || flags != 0 && pod_user_namespace(plan).is_some() {
        let mut copy = Detached::copy_of(source, true)?.restricted(flags)?;
        if is_mapped {
            let is_pods = pod_user_namespace(plan)
                .is_some_and(|pod| pod.uids == mount.uid_mappings && pod.gids == mount.gid_mappings);
            ensure!(is_pods, Unsupported, "its id mappings must be those of the pod's user namespace");
            copy = copy.id_mapped(&Namespace::User.pin_in(&plan.pod.dir))?;
        }
        if mount.recursive_read_only { copy.read_only()? } else { copy }.attach(staged)?;
        source = staged;
    }
    bind(&mount.container_path, source, &format!("{},{}", propagation_option(propagation), access(mount.readonly)))
}

fn image_volume(plan: &Plan, mount: &api::Mount, layers: &[PathBuf], staged: &Path) -> Result<Mount> {
    ensure!(mount.host_path.is_empty(), Invalid, "a mount has both host_path and image");
    let sub_path = Path::new(&mount.image_sub_path);
    ensure!(
        !sub_path.components().any(|part| part == Component::ParentDir),
        Invalid,
        "image_sub_path {sub_path:?} has \"..\""
    );
    let whole = staged.with_extension("image");
    plan.mount_layers(layers, None, &whole)?;
    let part = fs::resolve_in(&whole, &Path::new("/").join(sub_path))
        .with_context(|| format!("image_sub_path {sub_path:?}"))
        .map_err(|error| error.with_kind(Kind::Invalid))?;
    Detached::copy_of(&fs::path_of(&part), false)?.attach(staged)?;
    bind(&mount.container_path, staged, "rprivate,ro,nosuid,nodev")
}
