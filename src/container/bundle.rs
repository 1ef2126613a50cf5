//! A container's bundle: its root filesystem, the mounts that belay prepares for it, and its spec. All of this blocks.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::handle::Container;
use super::plan::Plan;
use super::rootfs::{ROOTFS, Rootfs};
use super::spec;
use super::volumes::{VOLUMES, VolumeCopy};
use crate::base::api::LinuxContainerUser;
use crate::base::error::{Context, Result};
use crate::cdi::Edits;
use crate::ensure;
use crate::host::fs;
use crate::host::mount::Detached;
use crate::host::namespace::Namespace;
use crate::host::process::Identity;
use crate::monitor::protocol::SHARED_COPIES_FILE;

pub const SPEC_FILE: &str = "config.json";
/// The request, for `crictl inspect`.
const CRI_CONFIG_FILE: &str = "cri-config.json";

impl Container {
    pub(super) fn make_writable_layer(&self, plan: &Plan) -> Result<()> {
        fs::make_dir(&self.files_dir().join("work"), 0o700)?;
        fs::make_dir_for(&self.files_dir().join("upper"), 0o755, plan.pod.root)
    }

    pub(super) fn mount_rootfs(&self, plan: &Plan) -> Result<()> {
        let bundle = self.bundle();
        // An image may hold setuid programs, so nobody else may enter.
        fs::make_dir(&bundle, 0o700)?;
        let rootfs = Rootfs(bundle.join(ROOTFS));
        plan.mount_layers(&plan.layers, Some(&self.files_dir()), &rootfs.0)?;
        rootfs.replace_links_at_kernel_directories(plan.pod.root)
    }

    /// Also returns the container's user, and the copy that has yet to fill its volumes.
    pub(super) fn write_spec(
        &self,
        plan: &Plan,
        mount_sources: &[PathBuf],
        cdi: &Edits,
    ) -> Result<(spec::Draft, LinuxContainerUser, Option<VolumeCopy>)> {
        let bundle = self.bundle();
        let features = self.record.runtime.kernel.features();
        if let Some((_, target)) = plan.pid_target
            && features.pinned_namespaces
        {
            // Pinned now and checked after, the namespace is the target's even if its pid is reused before the start.
            Namespace::Pid.pin(target.0, &bundle).context("namespace_options.target_id")?;
            ensure!(
                Identity::of(target.0)? == Some(target),
                Precondition,
                "the container of namespace_options.target_id has ended"
            );
        }
        let cgroup = features.container_cgroups.then(|| self.record.cgroup.oci_path(&self.id));
        let spec::Built { draft, user, volumes } = spec::build(&self.node, plan, mount_sources, cdi, &bundle, cgroup)?;
        self.save_draft(plan, draft.clone())?;
        fs::write_for(&bundle.join(CRI_CONFIG_FILE), serde_json::to_vec(&plan.config)?, 0o600, None)?;
        let copy = (!volumes.is_empty()).then(|| self.make_volumes(plan, &user, volumes)).transpose()?;
        Ok((draft, user, copy))
    }

    pub(super) fn save_draft(&self, plan: &Plan, draft: spec::Draft) -> Result<()> {
        let bundle = self.bundle();
        let (spec, shared_copies) = draft.finish(&self.node, plan, &bundle)?;
        save_spec(&bundle, &spec)?;
        let file = bundle.join(SHARED_COPIES_FILE);
        match shared_copies.is_empty() {
            true => fs::remove_file(&file),
            false => fs::write_for(&file, serde_json::to_vec(&shared_copies)?, 0o600, None),
        }
    }

    /// The request's config and the OCI spec, for as long as there is a bundle.
    pub fn config_and_spec(&self) -> (Option<Value>, Option<Value>) {
        let load = |file| serde_json::from_slice(&std::fs::read(self.bundle().join(file)).ok()?).ok();
        (load(CRI_CONFIG_FILE), load(SPEC_FILE))
    }

    /// Lets the root of the pod's user namespace pass through the bundle and read the spec, as hooks do, but change neither.
    /// That user owns the root filesystem and the volumes, so this comes after belay's last use of them.
    pub(super) fn open_bundle_to_userns_root(&self, plan: &Plan) -> Result<()> {
        let Some((_, group)) = plan.pod.root else { return Ok(()) };
        chown(self.bundle().join(SPEC_FILE), None, Some(group)).context(SPEC_FILE)?;
        fs::make_dir_for(&self.bundle(), 0o710, Some((0, group)))
    }

    fn make_volumes(&self, plan: &Plan, user: &LinuxContainerUser, volumes: Vec<PathBuf>) -> Result<VolumeCopy> {
        let (root_uid, root_gid) = plan.pod.root.unwrap_or_default();
        let owner = (root_uid.saturating_add(user.uid as u32), root_gid.saturating_add(user.gid as u32));
        let dir = self.files_dir().join(VOLUMES);
        let copy = VolumeCopy::begin(&Rootfs(self.bundle().join(ROOTFS)), volumes, dir.clone(), owner)?;
        // The root of a user namespace can reach the bundle, but not the writable layer's directory.
        Detached::copy_of(&dir, false)?.attach(&self.bundle().join(VOLUMES))?;
        Ok(copy)
    }
}

pub fn save_spec(bundle: &Path, spec: &oci_spec::runtime::Spec) -> Result<()> {
    let path = bundle.join(SPEC_FILE);
    let staged = bundle.join("config.tmp");
    // The environment may hold secrets, so only the group that may enter the bundle may read it.
    let group = bundle.metadata().context(bundle.display())?.gid();
    fs::write_for(&staged, serde_json::to_vec(spec)?, 0o640, Some((0, group)))?;
    std::fs::rename(&staged, &path).with_context(|| format!("writing {}", path.display()))
}

/// Reads the spec, or as much of it as `T` has.
pub fn load_spec<T: serde::de::DeserializeOwned>(bundle: &Path) -> Result<T> {
    let path = bundle.join(SPEC_FILE);
    serde_json::from_slice(&std::fs::read(&path).context(path.display())?).context(path.display())
}

pub fn load_process(bundle: &Path) -> Result<oci_spec::runtime::Process> {
    #[derive(serde::Deserialize)]
    struct Spec {
        process: oci_spec::runtime::Process,
    }
    load_spec(bundle).map(|Spec { process }| process)
}

/// How long the hooks that the OCI runtime's `delete` runs may take together.
pub fn poststop_timeout(bundle: &Path) -> Result<Duration> {
    #[derive(serde::Deserialize)]
    struct Spec {
        hooks: Option<oci_spec::runtime::Hooks>,
    }
    let Spec { hooks } = load_spec(bundle)?;
    let seconds = hooks.iter().flat_map(|hooks| hooks.poststop().iter().flatten()).filter_map(|hook| hook.timeout());
    Ok(Duration::from_secs(seconds.map(i64::unsigned_abs).sum()))
}
