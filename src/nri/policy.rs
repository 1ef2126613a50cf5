//! The node's own rules for plugins: which ones a container needs, and what none may change.

use std::collections::BTreeMap;

use super::Settings;
use super::adjustments::Adjustments;
use super::owners::Field;
use crate::base::error::Result;
use crate::{bail, format_err};

/// A YAML list of names.
const REQUIRED_PLUGINS: &str = "required-plugins.noderesource.dev";

/// A kind of change that the node can forbid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Restricted {
    Hooks,
    Sysctls,
    DefaultSeccomp,
    UnconfinedSeccomp,
    CustomSeccomp,
}

impl Settings {
    /// `annotations` are the pod's. With no `container`, only those for the whole pod count.
    pub(super) fn required_for(&self, annotations: &BTreeMap<String, String>, container: &str) -> Result<Vec<String>> {
        let find = |key: &str| {
            let keys = [format!("{key}/container.{container}"), format!("{key}/pod"), key.into()];
            keys.iter().find_map(|key| annotations.get_key_value(key))
        };
        if let Some((key, value)) = self.tolerate_missing_annotation.as_deref().and_then(find) {
            match &*value.to_lowercase() {
                "1" | "t" | "true" => return Ok(Vec::new()),
                "0" | "f" | "false" => {}
                _ => bail!(Invalid, "the annotation {key} must be true or false, and is {value:.100?}"),
            }
        }
        let mut required = self.required_plugins.clone();
        if let Some((key, list)) = find(REQUIRED_PLUGINS) {
            let malformed =
                |_| format_err!(Invalid, "the annotation {key} must be a list such as [a, b], and is {list:.100?}");
            required
                .extend(serde_saphyr::from_str::<Option<Vec<String>>>(list).map_err(malformed)?.unwrap_or_default());
        }
        Ok(required)
    }

    pub(super) fn ensure_allowed(&self, adjustments: &Adjustments) -> Result<()> {
        let profile = adjustments.container.linux.as_ref().and_then(|linux| linux.seccomp_profile.as_ref());
        for (field, key, plugin) in adjustments.owners.of(&adjustments.container.id) {
            let kind = match (field, profile.map(|profile| profile.profile_type)) {
                (Field::Hooks, _) => Restricted::Hooks,
                (Field::Sysctl, _) => Restricted::Sysctls,
                (Field::Seccomp, Some(0)) => Restricted::DefaultSeccomp,
                (Field::Seccomp, Some(2)) => Restricted::CustomSeccomp,
                (Field::Seccomp, _) => Restricted::UnconfinedSeccomp,
                _ => continue,
            };
            if self.reject.contains(&kind) {
                let (plugin, what) = (plugin.trim_start_matches('-'), field.describe(key));
                bail!(Denied, "the NRI plugin {plugin} changes {what}, and nri-reject has {kind}");
            }
        }
        Ok(())
    }
}
