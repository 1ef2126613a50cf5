//! The OCI spec. oci-spec's defaults are another runtime's choices, so every field that has one is set here.
//!
//! A protection that is asked for and cannot be given is refused, or warned of where docs/containers.md says so.

pub mod apparmor;
mod capabilities;
mod cdi;
mod declared_volumes;
mod devices;
mod hooks;
mod mounts;
mod namespaces;
mod nested_mounts;
mod nri;
mod process;
pub mod profile;
pub mod resources;
pub mod scope;
mod seccomp;
mod seccomp_file;
mod syscalls;
mod user;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use oci_spec::runtime::{Linux, ProcessBuilder, RootBuilder, Spec, SpecBuilder};

use self::namespaces::{id_mappings, pod_user_namespace};
use super::plan::Plan;
use super::rootfs::{ROOTFS, Rootfs};
use super::volumes::VOLUMES;
use crate::base::api::{IdMapping, LinuxContainerUser, NamespaceMode, UserNamespace};
use crate::base::error::{Context, Result};
use crate::cdi::{Edits, Hook};
use crate::ensure;
use crate::host::propagation::SharedCopy;
use crate::node::Node;

/// Before 1.14.3 crun refuses a version that it does not know, and nothing later is needed.
const OCI_VERSION: &str = "1.0.2";

pub struct Built {
    pub draft: Draft,
    pub user: LinuxContainerUser,
    /// The image's volumes that the spec mounts. They have yet to be made.
    pub volumes: Vec<PathBuf>,
}

/// A spec that NRI plugins can still adjust.
#[derive(Clone)]
pub struct Draft {
    pub spec: Spec,
    hooks: Vec<Hook>,
}

impl Draft {
    /// Also returns the copies of shared mounts that the spec mounts. The monitor makes them. Blocks.
    pub fn finish(self, node: &Node, plan: &Plan, bundle: &Path) -> Result<(Spec, Vec<SharedCopy>)> {
        let Self { mut spec, hooks } = self;
        scope::annotate(&mut spec, &node.cgroups)?;
        spec.set_hooks(hooks::prepare(&hooks, &node.monitor, bundle).context("OCI hooks")?);
        // Nothing propagates out of a user namespace.
        let propagates = pod_user_namespace(plan).is_none() && plan.pod.runtime.kernel.features().mount_propagation;
        let rootfs = Rootfs(bundle.join(ROOTFS));
        let copies =
            if propagates { nested_mounts::redirect_to_copies(&mut spec, &rootfs, bundle)? } else { Vec::new() };
        Ok((spec, copies))
    }
}

/// Also prepares, in `bundle`, the mounts that the spec refers to. Blocks.
pub fn build(
    node: &Node,
    plan: &Plan,
    mount_sources: &[PathBuf],
    cdi: &Edits,
    bundle: &Path,
    cgroup: Option<PathBuf>,
) -> Result<Built> {
    let security = plan.security();
    let rootfs = Rootfs(bundle.join(ROOTFS));
    refuse_what_cannot_be_given(plan)?;
    let mut user = user::resolve(security, &plan.image.config.user, &rootfs)?;
    cdi::add_groups(cdi, &mut user);
    let capabilities = capabilities::choose(security)?;
    let requested = plan.config.resources().cloned().unwrap_or_default();
    let has_host_devices = security.privileged && plan.pod.settings.privileged_without_host_devices != Some(true);
    let owner = node.defaults.device_ownership_from_security_context.then_some(security);
    let (devices, device_rules) = devices::choose(&plan.config.devices, has_host_devices, owner)?;
    let mut limits = resources::limits(&requested, &node.cgroups)?;
    limits.set_devices(Some(device_rules));
    let protect = |paths: &Vec<String>| (!security.privileged).then(|| paths.clone());
    let mapped = |ids: fn(&UserNamespace) -> &Vec<IdMapping>| {
        pod_user_namespace(plan).map(ids).map(|ids| id_mappings(ids)).transpose()
    };

    let mut linux = Linux::default();
    linux
        .set_cgroups_path(cgroup)
        .set_resources(Some(limits))
        .set_namespaces(Some(namespaces::choose(node, plan, bundle)))
        .set_uid_mappings(mapped(|namespace| &namespace.uids)?)
        .set_gid_mappings(mapped(|namespace| &namespace.gids)?)
        .set_devices(Some(devices))
        .set_seccomp(seccomp::choose(
            security,
            &node.defaults.unset_seccomp_profile,
            &capabilities.bounding().clone().unwrap_or_default(),
        )?)
        .set_masked_paths(protect(&security.masked_paths))
        .set_readonly_paths(protect(&security.readonly_paths))
        .set_mount_label(plan.labels.as_ref().map(|labels| labels.file.to_string()))
        .set_rootfs_propagation(mounts::root_propagation(&plan.config.mounts).map(String::from));
    let mut process = ProcessBuilder::default()
        .terminal(plan.config.tty)
        .args(process::arguments(&plan.config, &plan.image.config)?)
        .env(process::environment(plan)?)
        .cwd(process::working_dir(&plan.config, &plan.image.config)?)
        .user(user::to_oci(&user)?)
        .capabilities(capabilities)
        .no_new_privileges(security.no_new_privs)
        .oom_score_adj(resources::oom_score_adj(requested.oom_score_adj)?)
        .build()?;
    process.set_rlimits(plan.pod.settings.rlimits()).set_apparmor_profile(apparmor::choose(security)?);
    // Without a label, the policy makes a container super-privileged.
    let confined = plan.labels.as_ref().filter(|_| !security.privileged);
    process.set_selinux_label(confined.map(|labels| labels.process.to_string()));
    let mut mounts = mounts::prepare(plan, mount_sources, cdi::mounts(cdi)?, &node.cgroups, &rootfs, bundle)?;
    let volumes = declared_volumes::add(&plan.image.config.volumes, &rootfs, &bundle.join(VOLUMES), &mut mounts)?;
    let mut spec = SpecBuilder::default()
        .version(OCI_VERSION)
        // Relative, as containerd has it. Tetragon's hook joins it to the bundle's path.
        .root(RootBuilder::default().path(ROOTFS).readonly(security.readonly_rootfs).build()?)
        .mounts(mounts)
        .annotations(annotations(plan))
        .process(process)
        .linux(linux)
        .build()?;
    // The sandbox has set it.
    spec.set_hostname(None);
    scope::keep_oom_group(&mut spec, &node.cgroups, &requested, security.privileged);
    cdi::apply(cdi, &mut spec).context("CDI")?;
    Ok(Built { draft: Draft { spec, hooks: cdi.hooks.clone() }, user, volumes })
}

/// Those that the settings pass on, and over them containerd's names for the container, which agents and OCI hooks read.
fn annotations(plan: &Plan) -> HashMap<String, String> {
    let pod = plan.pod.config.metadata.clone().unwrap_or_default();
    let image = plan.config.image.as_ref().map(|image| image.user_specified_image.clone());
    let names = [
        ("container-name", plan.config.metadata.as_ref().map(|metadata| metadata.name.clone()).unwrap_or_default()),
        ("container-type", "container".into()),
        ("image-name", image.unwrap_or_default()),
        ("sandbox-id", plan.pod.id.to_string()),
        ("sandbox-name", pod.name),
        ("sandbox-namespace", pod.namespace),
        ("sandbox-uid", pod.uid),
    ];
    let mut all = plan.pod.settings.pod_annotations_of(&plan.pod.config.annotations);
    all.extend(plan.pod.settings.container_annotations_of(&plan.config.annotations));
    all.extend(names.map(|(key, value)| (format!("io.kubernetes.cri.{key}"), value)));
    all
}

fn refuse_what_cannot_be_given(plan: &Plan) -> Result<()> {
    let security = plan.security();
    ensure!(
        plan.pod.is_privileged || !security.privileged,
        Invalid,
        "a privileged container needs a privileged sandbox"
    );
    let asked = plan.namespace_options().and_then(|options| options.userns_options.as_ref());
    let asked = asked.filter(|namespace| namespace.mode() != NamespaceMode::Node);
    ensure!(asked.is_none() || asked == pod_user_namespace(plan), Invalid, "userns_options differ from the sandbox's");
    Ok(())
}
