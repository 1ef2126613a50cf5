//! Merging the plugins' answers to CreateContainer.

use std::collections::{BTreeMap, BTreeSet};

use super::api::*;
use super::owners::{Field, Owners};
use crate::base::error::Result;
use crate::{bail, ensure};

/// For each plugin, in words, what it has changed of a container.
pub type Changes = BTreeMap<String, BTreeSet<String>>;

pub struct Adjustments {
    /// With every change so far, as the next plugin is to see it.
    pub container: Container,
    /// Each key is in it once, with a `-` in front if it is removed.
    pub merged: ContainerAdjustment,
    pub(super) owners: Owners,
}

/// One plugin's claims on one container.
struct Claims<'a> {
    owners: &'a mut Owners,
    container: String,
    plugin: &'a str,
}

impl Adjustments {
    /// Plugins in Go write to these parts without asking whether they exist.
    pub(super) fn new(mut container: Container) -> Self {
        container.hooks.get_or_insert_default();
        let resources = container.linux.get_or_insert_default().resources.get_or_insert_default();
        resources.memory.get_or_insert_default();
        resources.cpu.get_or_insert_default();
        Self { container, merged: ContainerAdjustment::default(), owners: Owners::default() }
    }

    pub fn is_empty(&self) -> bool {
        let has_rules = self.resources().is_some_and(|resources| !resources.devices.is_empty());
        !has_rules && self.owners.of(&self.container.id).next().is_none()
    }

    pub fn resources(&self) -> Option<&LinuxResources> {
        self.merged.linux.as_ref()?.resources.as_ref()
    }

    pub fn changes(&self) -> Changes {
        let mut changes = Changes::new();
        for (field, key, owners) in self.owners.of(&self.container.id) {
            for owner in owners.split(',') {
                let (plugin, what) = owner.strip_prefix('-').map_or((owner, ""), |plugin| (plugin, " (removed)"));
                changes.entry(plugin.into()).or_default().insert(field.describe(key) + what);
            }
        }
        changes
    }

    pub(super) fn add(&mut self, plugin: &str, asked: ContainerAdjustment) -> Result<()> {
        let ContainerAdjustment { annotations, mounts, env, hooks, linux, rlimits, cdi_devices, args } = asked;
        let Self { container, merged, owners } = self;
        let mut claims = Claims { owners, container: container.id.clone(), plugin };
        claims.map(Field::Annotation, annotations, &mut container.annotations, &mut merged.annotations)?;
        claims.list(Field::Mount, mounts, |one| &one.destination, &mut container.mounts, &mut merged.mounts)?;
        claims.list(Field::Rlimit, rlimits, |one| &one.r#type, &mut container.rlimits, &mut merged.rlimits)?;
        claims.list(
            Field::CdiDevice,
            cdi_devices,
            |one| &one.name,
            &mut container.cdi_devices,
            &mut merged.cdi_devices,
        )?;
        claims.variables(env, &mut container.env, &mut merged.env)?;
        if let Some((first, rest)) = args.split_first() {
            // An empty first argument overrides another plugin.
            if first.is_empty() {
                claims.release(Field::Arguments, "");
            }
            claims.claim(Field::Arguments, "")?;
            merged.args = if first.is_empty() { rest.into() } else { args };
            ensure!(!merged.args.is_empty(), Invalid, "it leaves the container no command");
            container.args.clone_from(&merged.args);
        }
        if let Some(hooks) = hooks.filter(|hooks| *hooks != Hooks::default()) {
            claims.claim(Field::Hooks, "")?;
            container.hooks.get_or_insert_default().append(hooks.clone());
            merged.hooks.get_or_insert_default().append(hooks);
        }
        let (view, merged) = (container.linux.get_or_insert_default(), merged.linux.get_or_insert_default());
        claims.linux(linux.unwrap_or_default(), view, merged)
    }
}

impl Claims<'_> {
    fn claim(&mut self, field: Field, key: &str) -> Result<()> {
        self.owners.claim(&self.container, field, key, self.plugin)
    }

    fn release(&mut self, field: Field, key: &str) {
        self.owners.release(&self.container, field, key, self.plugin);
    }

    fn linux(
        &mut self,
        asked: LinuxContainerAdjustment,
        view: &mut LinuxContainer,
        merged: &mut LinuxContainerAdjustment,
    ) -> Result<()> {
        refuse_unsupported(&asked)?;
        self.list(Field::Device, asked.devices, |one| &one.path, &mut view.devices, &mut merged.devices)?;
        self.map(Field::Sysctl, asked.sysctl, &mut view.sysctl, &mut merged.sysctl)?;
        if asked.oom_score_adj.is_some() {
            self.claim(Field::OomScoreAdj, "")?;
            (view.oom_score_adj, merged.oom_score_adj) = (asked.oom_score_adj, asked.oom_score_adj);
        }
        if asked.seccomp.is_some() {
            self.claim(Field::Seccomp, "")?;
            (view.seccomp, merged.seccomp) = (asked.seccomp.clone(), asked.seccomp);
        }
        let Some(resources) = asked.resources else { return Ok(()) };
        resources.ensure_supported()?;
        view.resources.get_or_insert_default().overlay(resources.clone());
        merged
            .resources
            .get_or_insert_default()
            .overlay_if(resources, |field, key| self.claim(field, key).map(|()| true))
    }

    /// Removals come first, so that removing and setting an entry together overrides another plugin.
    fn list<T: Clone>(
        &mut self,
        field: Field,
        mut asked: Vec<T>,
        key_of: fn(&T) -> &str,
        view: &mut Vec<T>,
        merged: &mut Vec<T>,
    ) -> Result<()> {
        asked.sort_by_key(|entry| !key_of(entry).starts_with('-'));
        for entry in asked {
            let (key, is_removal) = unmarked(key_of(&entry));
            ensure!(!key.is_empty(), Invalid, "it names a {field} by an empty key");
            match field {
                Field::CdiDevice | Field::Rlimit if is_removal => bail!(Unsupported, "a {field} cannot be removed"),
                _ if is_removal => self.release(field, key),
                _ => self.claim(field, key)?,
            }
            view.retain(|earlier| key_of(earlier) != key);
            merged.retain(|earlier| unmarked(key_of(earlier)).0 != key);
            view.extend((!is_removal).then(|| entry.clone()));
            merged.push(entry);
        }
        Ok(())
    }

    fn map(
        &mut self,
        field: Field,
        asked: BTreeMap<String, String>,
        view: &mut BTreeMap<String, String>,
        merged: &mut BTreeMap<String, String>,
    ) -> Result<()> {
        let [asked, mut seen, mut all] = [asked, std::mem::take(view), std::mem::take(merged)].map(Vec::from_iter);
        self.list(field, asked, |(key, _)| key, &mut seen, &mut all)?;
        [*view, *merged] = [seen, all].map(BTreeMap::from_iter);
        Ok(())
    }

    fn variables(&mut self, asked: Vec<KeyValue>, view: &mut Vec<String>, merged: &mut Vec<KeyValue>) -> Result<()> {
        for KeyValue { key, value } in &asked {
            ensure!(!key.contains(['=', '\0']), Invalid, "{key:.200?} is not the name of a variable");
            ensure!(!value.contains('\0'), Invalid, "the variable {key:.200?} has a NUL character");
        }
        let parse =
            |text: &String| text.split_once('=').map(|(key, value)| KeyValue { key: key.into(), value: value.into() });
        let mut seen = view.iter().filter_map(parse).collect();
        self.list(Field::Variable, asked, |one| &one.key, &mut seen, merged)?;
        *view = seen.into_iter().map(|KeyValue { key, value }| format!("{key}={value}")).collect();
        Ok(())
    }
}

/// The key, and whether it is marked for removal.
pub fn unmarked(key: &str) -> (&str, bool) {
    key.strip_prefix('-').map_or((key, false), |key| (key, true))
}

fn refuse_unsupported(asked: &LinuxContainerAdjustment) -> Result<()> {
    ensure!(asked.cgroups_path.is_empty(), Unsupported, "it sets the cgroup path, by which belay stops the container");
    ensure!(asked.namespaces.is_empty(), Unsupported, "it changes namespaces, which belay releases with the pod");
    // Some supported versions of crun and runc ignore each of these.
    let others = [
        ("network devices", !asked.net_devices.is_empty()),
        ("an I/O priority", asked.io_priority.is_some()),
        ("a scheduler", asked.scheduler.is_some()),
        ("a memory policy", asked.memory_policy.is_some()),
        ("RDT", asked.rdt.is_some()),
    ];
    others
        .into_iter()
        .find(|(_, is_set)| *is_set)
        .map_or(Ok(()), |(name, _)| bail!(Unsupported, "belay cannot set {name}"))
}

impl Hooks {
    fn append(&mut self, other: Self) {
        self.prestart.extend(other.prestart);
        self.create_runtime.extend(other.create_runtime);
        self.create_container.extend(other.create_container);
        self.start_container.extend(other.start_container);
        self.poststart.extend(other.poststart);
        self.poststop.extend(other.poststop);
    }
}
