//! A CreateContainer request, with all that it refers to looked up. Nothing here changes the host.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use tracing::Span;

use super::handle::Container;
use super::record::Record;
use super::signal;
use crate::base::api::{
    ContainerConfig, LinuxContainerSecurityContext, NamespaceMode, NamespaceOption, PodSandboxConfig,
};
use crate::base::error::{Context, Result};
use crate::base::id::Id;
use crate::ensure;
use crate::host::cgroup::Parent;
use crate::host::fs::Owner;
use crate::host::mount::{self, Detached};
use crate::host::namespace::Namespace;
use crate::host::now;
use crate::host::process::Identity;
use crate::host::selinux::Labels;
use crate::image::{Image, Lease};
use crate::monitor::protocol::{Runtime, Stdio};
use crate::node::{Node, SpecSettings};

/// What a container needs to know of its sandbox.
pub struct Pod {
    pub id: Id,
    pub span: Span,
    pub config: Arc<PodSandboxConfig>,
    /// Holds the pins of `namespaces`, and the shared files.
    pub dir: PathBuf,
    pub namespaces: Vec<Namespace>,
    /// The host's ids for the pod's root, if it has a user namespace.
    pub root: Option<Owner>,
    pub cgroup: Arc<Parent>,
    pub runtime: Runtime,
    pub settings: SpecSettings,
    pub labels: Option<Labels>,
    pub is_privileged: bool,
}

/// A container that the pod's owner has yet to admit.
pub struct NewContainer {
    pub id: Id,
    pub record: Record,
    pub(super) plan: Plan,
    pub(super) layers: Vec<Lease>,
}

/// A request, with all that it refers to.
pub struct Plan {
    pub pod: Pod,
    pub config: ContainerConfig,
    pub image: Arc<Image>,
    /// The directory that all layers are in.
    pub store: PathBuf,
    pub layers: Vec<PathBuf>,
    /// The layers of each mount that is an image, by its position in the config.
    pub image_volumes: BTreeMap<usize, Vec<PathBuf>>,
    /// The container whose PID namespace this one joins, and its first process.
    pub pid_target: Option<(Id, Identity)>,
    pub labels: Option<Labels>,
}

impl Plan {
    pub fn security(&self) -> &LinuxContainerSecurityContext {
        static NONE: std::sync::LazyLock<LinuxContainerSecurityContext> = std::sync::LazyLock::new(Default::default);
        self.config.security().unwrap_or(&NONE)
    }

    pub fn namespace_options(&self) -> Option<&NamespaceOption> {
        self.security().namespace_options.as_ref()
    }

    /// Mounts an overlay in which the files have the owners that the image gave them, also in a user namespace.
    pub fn mount_layers(&self, layers: &[PathBuf], writable: Option<&Path>, target: &Path) -> Result<()> {
        if self.pod.root.is_none() {
            return mount::overlay(layers, writable, self.labels.as_ref(), target);
        }
        // One id-mapped view of the store serves for all layers, and the overlay keeps a copy of its own.
        let view = target.with_added_extension("layers");
        Detached::copy_of(&self.store, false)?.id_mapped(&Namespace::User.pin_in(&self.pod.dir))?.attach(&view)?;
        let in_view = |layer: &PathBuf| Ok(view.join(layer.strip_prefix(&self.store)?));
        mount::overlay(
            &layers.iter().map(in_view).collect::<Result<Vec<_>>>()?,
            writable,
            self.labels.as_ref(),
            target,
        )?;
        mount::unmount(&view)
    }
}

impl NewContainer {
    /// `find` looks up another container by the start of its id.
    pub fn new(
        node: &Node,
        pod: Pod,
        config: ContainerConfig,
        find: impl Fn(&str) -> Result<Arc<Container>>,
    ) -> Result<Self> {
        let id = Id::random(node.daemon_id)?;
        let (plan, layers) = Self::plan(node, pod, config, find)?;
        let record = Self::describe(node, &id, &plan, &layers)?;
        Ok(Self { id, record, plan, layers })
    }

    /// Looks up what the config refers to, and holds its images.
    fn plan(
        node: &Node,
        pod: Pod,
        config: ContainerConfig,
        find: impl Fn(&str) -> Result<Arc<Container>>,
    ) -> Result<(Plan, Vec<Lease>)> {
        let (image, lease) = node.images.lease(config.image.as_ref().map_or("", |spec| &spec.image))?;
        let of_pod = pod.config.security().and_then(|security| security.selinux_options.as_ref());
        let own = config.security().and_then(|security| security.selinux_options.as_ref());
        let labels = node.selinux.labels_for_container(pod.labels.as_ref(), of_pod, own)?;
        let mut plan = Plan {
            store: node.images.dir().to_owned(),
            layers: lease.dirs(),
            image,
            image_volumes: Default::default(),
            pid_target: None,
            labels,
            pod,
            config,
        };
        let mut leases = vec![lease];
        for (position, mount) in plan.config.mounts.iter().enumerate() {
            if let Some(spec) = mount.image.as_ref().filter(|spec| !spec.image.is_empty()) {
                // kubelet knows the failure by this prefix.
                let (_, lease) = node.images.lease(&spec.image).context("ImageVolumeMountFailed")?;
                plan.image_volumes.insert(position, lease.dirs());
                leases.push(lease);
            }
        }
        if let Some(options) = plan.namespace_options().filter(|options| options.pid() == NamespaceMode::Target) {
            let target = find(&options.target_id).context("namespace_options.target_id")?;
            ensure!(
                target.record.sandbox == plan.pod.id,
                Invalid,
                "namespace_options.target_id is a container of another pod"
            );
            plan.pid_target = Some((target.id.clone(), target.run().context("namespace_options.target_id")?.process));
        }
        Ok((plan, leases))
    }

    fn describe(node: &Node, id: &Id, plan: &Plan, leases: &[Lease]) -> Result<Record> {
        let Plan { config, image, pod, .. } = plan;
        let spec = config.image.clone().unwrap_or_default();
        // An image may have come from several repositories, and kubelet names it by its id.
        let asked = if spec.user_specified_image.is_empty() { &spec.image } else { &spec.user_specified_image };
        let tag = image.repo_tags.iter().find(|tag| tag.contains(asked)).or(image.repo_tags.first());
        let repository = tag.and_then(|tag| tag.rsplit_once(':')).map_or("", |(repository, _)| repository);
        let named = |digest: &&String| digest.ends_with(asked) || digest.split('@').next() == Some(repository);
        let image_ref = image.repo_digests.iter().find(named).or(image.repo_digests.first()).unwrap_or(&image.id);
        Ok(Record {
            sandbox: pod.id.clone(),
            boot_id: node.boot_id.clone(),
            created_at: now(),
            metadata: config.metadata.clone().unwrap_or_default(),
            fingerprint: hex::encode(ring::digest::digest(&ring::digest::SHA256, &config.encode_to_vec()).as_ref()),
            image_id: image.id.clone(),
            image_name: tag.unwrap_or(image_ref).clone(),
            image_ref: image_ref.clone(),
            image: spec,
            layers: leases.iter().flat_map(Lease::layers).cloned().collect(),
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
            mounts: config.mounts.clone(),
            resources: config.resources().cloned().map(Box::new),
            log_path: log_path(&pod.config.log_directory, &config.log_path)?,
            stdio: Stdio { tty: config.tty, stdin: config.stdin, stdin_once: config.stdin_once },
            stop_signal: signal::choose(config.stop_signal(), &image.config.stop_signal),
            runtime: pod.runtime.clone(),
            cgroup: pod.cgroup.container_cgroup(id),
        })
    }
}

fn log_path(directory: &str, path: &str) -> Result<Option<PathBuf>> {
    let path = Path::new(path.trim_start_matches('/'));
    ensure!(
        path.components().all(|part| part != Component::ParentDir),
        Invalid,
        "log_path {path:?} leaves the log directory"
    );
    Ok((!directory.is_empty() && path != Path::new("")).then(|| Path::new(directory).join(path)))
}
