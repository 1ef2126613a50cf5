//! What NRI plugins change in a container's OCI spec.

use std::collections::{BTreeMap, HashMap};

use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType, LinuxResources, Mount, Spec};

use super::{Draft, cdi, mounts, resources};
use crate::base::error::{Context, Result};
use crate::cdi::{Edits, Hook, HookName};
use crate::container::plan::Plan;
use crate::container::rootfs::Rootfs;
use crate::ensure;
use crate::nri::api::{self, convert};
use crate::nri::{Adjustments, unmarked};

/// NRI's own option. No OCI runtime knows it.
const RELABEL: &str = "relabel";

impl Draft {
    /// `cdi` is what the plugins' CDI devices add, and `limits` replace all but the rules for devices. Blocks.
    pub fn adjust(
        &mut self,
        Adjustments { container, merged, .. }: &Adjustments,
        cdi: &Edits,
        mut limits: LinuxResources,
        plan: &Plan,
        rootfs: &Rootfs,
    ) -> Result<()> {
        let asked = merged.linux.clone().unwrap_or_default();
        let spec = &mut self.spec;
        edit_map(spec.annotations_mut(), &merged.annotations);
        let process = spec.process_mut().get_or_insert_default();
        process.set_args(Some(container.args.clone())).set_env(Some(container.env.clone()));
        if !merged.rlimits.is_empty() {
            process.set_rlimits(Some(convert(&container.rlimits).context("rlimits")?));
        }
        if let Some(score) = asked.oom_score_adj {
            process.set_oom_score_adj(Some(resources::oom_score_adj(score)?));
        }
        let mut user = process.user().clone();
        user.additional_gids_mut()
            .get_or_insert_default()
            .extend(cdi.additional_gids.iter().filter(|&&group| group != 0));
        process.set_user(user);

        let linux = spec.linux_mut().get_or_insert_default();
        edit_map(linux.sysctl_mut(), &asked.sysctl);
        if let Some(policy) = &asked.seccomp {
            linux.set_seccomp(Some(convert(policy).context("the seccomp policy")?));
        }
        let mut rules = linux.resources().as_ref().and_then(|old| old.devices().clone()).unwrap_or_default();
        for device in &asked.devices {
            edit_device(linux.devices_mut().get_or_insert_default(), &mut rules, device)
                .with_context(|| format!("device {:?}", device.path))?;
        }
        let more_rules = asked.resources.map(|resources| resources.devices).unwrap_or_default();
        rules.extend(convert::<Vec<LinuxDeviceCgroup>>(&more_rules).context("the rules for devices")?);
        limits.set_devices(Some(rules));
        linux.set_resources(Some(limits));

        cdi::apply(cdi, spec).context("CDI")?;
        for mount in convert::<Vec<api::Mount>>(&cdi::mounts(cdi)?)?.iter().chain(&merged.mounts) {
            edit_mount(spec, mount.clone(), plan, rootfs).with_context(|| format!("mount {:?}", mount.destination))?;
        }
        self.hooks.extend(cdi.hooks.iter().cloned().chain(hooks(merged.hooks.clone().unwrap_or_default())));
        let relative = self.hooks.iter().find(|hook| !hook.path.starts_with('/')).map(|hook| &hook.path);
        ensure!(
            relative.is_none(),
            Invalid,
            "the path of the hook {:?} is not absolute",
            relative.map_or("", |path| path)
        );
        Ok(())
    }
}

fn edit_map(map: &mut Option<HashMap<String, String>>, changes: &BTreeMap<String, String>) {
    for (key, value) in changes {
        match (map.get_or_insert_default(), unmarked(key)) {
            (map, (key, true)) => map.remove(key),
            (map, (key, false)) => map.insert(key.into(), value.clone()),
        };
    }
}

fn edit_device(all: &mut Vec<LinuxDevice>, rules: &mut Vec<LinuxDeviceCgroup>, asked: &api::LinuxDevice) -> Result<()> {
    let (path, is_removal) = unmarked(&asked.path);
    for earlier in Vec::from_iter(all.extract_if(.., |earlier| earlier.path() == path)) {
        // The same device may also be at another path, with a rule of its own.
        let numbers = (Some(earlier.major()), Some(earlier.minor()));
        let rule = rules.iter().position(|rule| rule.allow() && (rule.major(), rule.minor()) == numbers);
        rule.map(|position| rules.remove(position));
    }
    if !is_removal {
        // Go's file modes have the type in their upper bits.
        let device: LinuxDevice =
            convert(&api::LinuxDevice { file_mode: asked.file_mode.map(|mode| mode & 0o777), ..asked.clone() })?;
        if device.typ() != LinuxDeviceType::P {
            let kind = if device.typ() == LinuxDeviceType::B { "b" } else { "c" };
            let (major, minor) = (Some(asked.major), Some(asked.minor));
            rules.push(convert(&api::LinuxDeviceCgroup {
                allow: true,
                r#type: kind.into(),
                major,
                minor,
                access: "rwm".into(),
            })?);
        }
        all.push(device);
    }
    Ok(())
}

fn edit_mount(spec: &mut Spec, mut asked: api::Mount, plan: &Plan, rootfs: &Rootfs) -> Result<()> {
    let (destination, is_removal) = unmarked(&asked.destination);
    let all = spec.mounts_mut().get_or_insert_default();
    let place = mounts::place_among(all, destination, rootfs)?;
    all.retain(|earlier| *earlier.destination() != place);
    if is_removal {
        return Ok(());
    }
    let wants_label = asked.options.extract_if(.., |option| option == RELABEL).count() > 0;
    ensure!(!wants_label || plan.labels.is_none(), Unsupported, "belay does not relabel a plugin's mount");
    let mut mount: Mount = convert(&asked)?;
    mount.set_destination(place);
    all.push(mount);
    // A mount would hide one below it that came earlier.
    all.sort_by_key(|mount| mount.destination().components().count());
    let linux = spec.linux_mut().get_or_insert_default();
    let root = linux.rootfs_propagation().clone();
    let needed = ["rshared", "rslave"].into_iter().find(|mode| {
        root.as_deref() == Some(mode) || asked.options.iter().any(|option| option == mode || *option == mode[1..])
    });
    linux.set_rootfs_propagation(needed.map(String::from));
    Ok(())
}

fn hooks(all: api::Hooks) -> impl Iterator<Item = Hook> {
    let lists = [
        (HookName::Prestart, all.prestart),
        (HookName::CreateRuntime, all.create_runtime),
        (HookName::CreateContainer, all.create_container),
        (HookName::StartContainer, all.start_container),
        (HookName::Poststart, all.poststart),
        (HookName::Poststop, all.poststop),
    ];
    let set = |list: Vec<String>| Some(list).filter(|list| !list.is_empty());
    lists.into_iter().flat_map(move |(hook_name, list)| {
        list.into_iter().map(move |api::Hook { path, args, env, timeout }| Hook {
            hook_name,
            path,
            args: set(args),
            env: set(env),
            timeout,
        })
    })
}
