//! SELinux: whether the host has it, and which labels a pod and its containers get.

mod relabel;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

pub use self::relabel::relabel;
use super::fs;
use crate::base::api::SeLinuxOption;
use crate::base::error::{Context, Error, Result};
use crate::base::id::random;
use crate::base::text;
use crate::{bail, ensure, format_err};

const FILESYSTEM: &str = "/sys/fs/selinux";
const CONFIG_DIR: &str = "/etc/selinux";
const CATEGORIES: u16 = 1024;

pub enum Selinux {
    /// The host has none, or the setting is off. Requests for labels are ignored.
    Off,
    /// The policy has no types for containers.
    Unusable(Error),
    /// With the policy's labels for containers.
    On(Box<Policy>),
}

pub struct Policy {
    of_pods: Labels,
    /// Every container may read these files, and none may change them.
    of_images: Label,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Labels {
    pub process: Label,
    pub file: Label,
}

/// A pod's has no level until it is given its MCS pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    user: String,
    role: String,
    r#type: String,
    level: String,
}

impl Selinux {
    /// Blocks.
    pub fn detect(is_wanted: bool) -> Self {
        if !is_wanted || mode().is_none() {
            return Self::Off;
        }
        match policy_labels().context("pods get no SELinux labels") {
            Ok(policy) => Self::On(Box::new(policy)),
            Err(error) => Self::Unusable(error),
        }
    }

    pub fn error(&self) -> Option<&Error> {
        if let Self::Unusable(error) = self { Some(error) } else { None }
    }

    /// A container's root has its pod's label, but to map a library the kernel also checks the file in the layer. Blocks.
    pub fn label_images(&self, dir: &Path) -> Result<()> {
        if let Self::On(policy) = self { relabel::relabel_once(dir, &policy.of_images) } else { Ok(()) }
    }

    pub fn labels_for_pod(&self, options: Option<&SeLinuxOption>) -> Result<Option<Labels>> {
        let Self::On(policy) = self else { return Ok(None) };
        policy.of_pods.changed_by(options).map(Some).context("linux.security_context.selinux_options")
    }

    /// The pod's labels, changed by the container's options.
    pub fn labels_for_container(
        &self,
        pod: Option<&Labels>,
        pod_options: Option<&SeLinuxOption>,
        options: Option<&SeLinuxOption>,
    ) -> Result<Option<Labels>> {
        if let Some(pod) = pod {
            return pod.changed_by(options).map(Some).context("selinux_options");
        }
        let is_asked = pod_options.into_iter().chain(options).any(|options| *options != SeLinuxOption::default());
        match self {
            Self::Unusable(error) if is_asked && is_enforcing() => bail!(Unsupported, "selinux_options: {error}"),
            Self::On(_) if is_asked && is_enforcing() => {
                bail!(Unsupported, "selinux_options: the pod runs in gVisor, or was made while belay gave no labels")
            }
            _ => Ok(None),
        }
    }
}

impl Labels {
    /// Gives a pod that has asked for no level an MCS pair that none of the `others` has.
    pub fn with_level_apart_from<'a>(mut self, others: impl Iterator<Item = &'a Self> + Clone) -> Result<Self> {
        while self.process.level.is_empty() {
            let pick = || Ok::<_, Error>(u16::from_ne_bytes(random()?) % CATEGORIES);
            let (low, high) = (pick()?, pick()?);
            let level = format!("s0:c{low},c{high}");
            if low < high && others.clone().all(|other| other.process.level != level) {
                self.file.level.clone_from(&level);
                self.process.level = level;
            }
        }
        Ok(self)
    }

    /// What to append to a mount's options so that all its files have the label.
    pub fn mount_option(labels: Option<&Self>) -> String {
        labels.map_or(String::new(), |labels| format!(",context=\"{}\"", labels.file))
    }

    /// The user and the level hold for files too.
    fn changed_by(&self, options: Option<&SeLinuxOption>) -> Result<Self> {
        let mut labels = self.clone();
        let Some(SeLinuxOption { user, role, r#type, level }) = options else { return Ok(labels) };
        let Self { process, file } = &mut labels;
        let changes = [
            (&mut process.user, user),
            (&mut process.role, role),
            (&mut process.r#type, r#type),
            (&mut process.level, level),
            (&mut file.user, user),
            (&mut file.level, level),
        ];
        for (part, wanted) in changes.into_iter().filter(|(_, wanted)| !wanted.is_empty()) {
            // The label goes into mount options, between quotes.
            let is_plain = wanted.chars().all(|c| c.is_ascii_alphanumeric() || "_.,:-".contains(c));
            ensure!(is_plain, Invalid, "{wanted:.300?} cannot be part of a label");
            part.clone_from(wanted);
        }
        labels.check().map(|()| labels)
    }

    fn check(&self) -> Result<()> {
        self.process.check().and(self.file.check())
    }
}

impl Label {
    /// With no exec. `proc` is the host's `/proc`.
    pub fn give_to_this_process(&self, proc: BorrowedFd) -> Result<()> {
        let current = rustix::fs::openat(proc, "self/attr/current", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(rustix::io::write(current, self.to_string().as_bytes()).map(drop)?)
    }

    /// Asks the kernel, which answers from memory.
    fn check(&self) -> Result<()> {
        let level = if self.level.is_empty() { "s0" } else { &self.level };
        let label = Self { level: level.into(), ..self.clone() }.to_string();
        let known = std::fs::write(format!("{FILESYSTEM}/context"), &label);
        known.map_err(|error| format_err!(Invalid, "the host's policy does not allow {label:.300}: {error}"))
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}:{}", self.user, self.role, self.r#type, self.level)
    }
}

pub fn is_enforcing() -> bool {
    mode().is_some_and(|mode| mode.starts_with(b"1"))
}

/// `None` unless a policy is loaded. Until then every process has the label `kernel`.
fn mode() -> Option<Vec<u8>> {
    let mode = std::fs::read(format!("{FILESYSTEM}/enforce")).ok()?;
    (!std::fs::read("/proc/self/attr/current").ok()?.starts_with(b"kernel")).then_some(mode)
}

fn policy_labels() -> Result<Policy> {
    let policy = value_in(&format!("{CONFIG_DIR}/config"), "SELINUXTYPE")?;
    let contexts = format!("{CONFIG_DIR}/{policy}/contexts/lxc_contexts");
    let label = |key| match value_in(&contexts, key)?.split(':').collect::<Vec<_>>()[..] {
        [user, role, kind, ..] => {
            Ok(Label { user: user.into(), role: role.into(), r#type: kind.into(), level: String::new() })
        }
        _ => bail!(Invalid, "{contexts}: {key} is not a label"),
    };
    let of_pods = Labels { process: label("process")?, file: label("file")? };
    let of_images = Label { level: "s0".into(), ..label("ro_file")? };
    of_pods.check().and(of_images.check()).map(|()| Policy { of_pods, of_images })
}

/// From a file of `KEY = VALUE` lines.
fn value_in(file: &str, key: &str) -> Result<String> {
    let text = text::decode(&fs::read_limited(file.as_ref(), 1 << 20)?).context(file)?;
    let found = text.lines().filter_map(|line| line.split_once('=')).find(|(name, _)| name.trim() == key);
    Ok(found.ok_or_else(|| format_err!(Invalid, "{file} has no {key}"))?.1.trim().trim_matches('"').into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_get_pairs_that_differ_and_keep_a_level_that_they_ask_for() {
        let label = |level: &str| Label { user: "u".into(), role: "r".into(), r#type: "t".into(), level: level.into() };
        let mut pods: Vec<Labels> = Vec::new();
        // Among so many, random pairs would repeat several times.
        for _ in 0..3000 {
            pods.push(Labels { process: label(""), file: label("") }.with_level_apart_from(pods.iter()).unwrap());
        }
        assert!(pods.iter().all(|pod| pod.file.level == pod.process.level));
        assert_eq!(std::collections::BTreeSet::from_iter(pods.iter().map(|pod| &pod.file.level)).len(), 3000);
        assert_eq!(pods[0].clone().with_level_apart_from(pods.iter()).unwrap().file.level, pods[0].file.level);
    }
}
