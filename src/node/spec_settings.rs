//! The settings that shape a container's OCI spec, and that a handler can have its own values for.

use std::collections::{BTreeMap, HashMap};

use oci_spec::runtime::{PosixRlimit, PosixRlimitBuilder, PosixRlimitType};
use serde::{Deserialize, Serialize};

/// What is absent for a handler is as for the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case", deny_unknown_fields)]
pub struct SpecSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rlimit: Option<Vec<Rlimit>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub privileged_without_host_devices: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_annotations: Option<Vec<KeyPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_annotations: Option<Vec<KeyPattern>>,
}

impl SpecSettings {
    pub fn with(&self, handlers: Option<&Self>) -> Self {
        let (node, own) = (self.clone(), handlers.cloned().unwrap_or_default());
        Self {
            rlimit: own.rlimit.or(node.rlimit),
            privileged_without_host_devices: own
                .privileged_without_host_devices
                .or(node.privileged_without_host_devices),
            pod_annotations: own.pod_annotations.or(node.pod_annotations),
            container_annotations: own.container_annotations.or(node.container_annotations),
        }
    }

    /// Of two for one resource, the later counts.
    pub fn rlimits(&self) -> Option<Vec<PosixRlimit>> {
        let by_name = BTreeMap::from_iter(self.rlimit.iter().flatten().map(|limit| (limit.name(), limit.0)));
        Some(Vec::from_iter(by_name.into_values())).filter(|limits| !limits.is_empty())
    }

    /// Those that go into the spec.
    pub fn pod_annotations_of(&self, all: &BTreeMap<String, String>) -> HashMap<String, String> {
        select(self.pod_annotations.as_deref(), all)
    }

    pub fn container_annotations_of(&self, all: &BTreeMap<String, String>) -> HashMap<String, String> {
        select(self.container_annotations.as_deref(), all)
    }
}

fn select(patterns: Option<&[KeyPattern]>, all: &BTreeMap<String, String>) -> HashMap<String, String> {
    // As in Go's path.Match, which containerd uses, `*` does not match a slash.
    let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    let is_wanted = |key: &str| patterns.unwrap_or_default().iter().any(|pattern| pattern.0.matches_with(key, options));
    all.iter().filter(|(key, _)| is_wanted(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// `NAME=SOFT:HARD`, or `NAME=BOTH`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rlimit(pub PosixRlimit);

impl Rlimit {
    fn name(&self) -> String {
        self.0.typ().to_string().trim_start_matches("RLIMIT_").to_lowercase()
    }
}

impl TryFrom<String> for Rlimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const FORM: &str = "it must be NAME=SOFT:HARD, such as nofile=65536:1048576 or core=unlimited";
        let (name, values) = text.split_once('=').ok_or(FORM)?;
        let (soft, hard) = values.split_once(':').unwrap_or((values, values));
        let number =
            |text: &str| if text.trim() == "unlimited" { Ok(u64::MAX) } else { text.trim().parse().map_err(|_| FORM) };
        let kind = format!("RLIMIT_{}", name.trim().to_uppercase().trim_start_matches("RLIMIT_"));
        let kind: PosixRlimitType = kind.parse().map_err(|_| format!("{name:?} is not a resource limit"))?;
        match (number(soft)?, number(hard)?) {
            (soft, hard) if soft > hard => Err("the soft limit is above the hard one".into()),
            _ if kind == PosixRlimitType::RlimitLocks => {
                Err("Linux does not enforce it, and belay marks execs with it".into())
            }
            (soft, hard) => {
                let limit = PosixRlimitBuilder::default().typ(kind).soft(soft).hard(hard).build();
                limit.map(Self).map_err(|error| error.to_string())
            }
        }
    }
}

impl From<Rlimit> for String {
    fn from(limit: Rlimit) -> Self {
        let text = |value| if value == u64::MAX { "unlimited".into() } else { u64::to_string(&value) };
        format!("{}={}:{}", limit.name(), text(limit.0.soft()), text(limit.0.hard()))
    }
}

/// An annotation's key, with `*`, `?` and `[a-z]` as in a shell.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KeyPattern(glob::Pattern);

impl TryFrom<String> for KeyPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self).map_err(|error| format!("{text:?} is no pattern: {}", error.msg))
    }
}

impl From<KeyPattern> for String {
    fn from(pattern: KeyPattern) -> Self {
        pattern.0.to_string()
    }
}
