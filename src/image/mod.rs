//! Images: pulling them from registries, importing them from archives, and keeping their layers ready for overlayfs.

mod archive;
mod digest;
mod download;
mod import;
mod layer;
mod manifest;
mod pin;
mod platform;
mod priority;
mod pull;
mod ranges;
mod rate;
mod reference;
mod registry;
mod room;
mod single_flight;
mod store;
mod workers;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use self::import::{ImportProgress, Imported};
pub use self::pin::Pin;
pub use self::reference::Reference;
pub use self::registry::check_config as check_registry_config;
pub use self::registry::hosts;
pub use self::store::{Lease, PullStatus, Retention, Settings, Store};
use crate::base::api;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// The digest of the image's config.
    pub id: String,
    pub repo_tags: Vec<String>,
    pub repo_digests: Vec<String>,
    /// Bytes on disk, shared layers included.
    pub size: u64,
    pub config: Config,
    /// Names in the store, bottom first. Never empty, and no name comes twice.
    layers: Vec<String>,
}

/// What an image says about running it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub user: String,
    pub working_dir: String,
    pub stop_signal: String,
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub volumes: Vec<String>,
    /// The config file as JSON, less its history. An image of format 1 may lack it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub file: String,
}

impl Config {
    pub fn without_file(&self) -> Self {
        Self { file: String::new(), ..self.clone() }
    }

    /// The config file, or as much of it as was kept.
    pub fn as_file(&self) -> Value {
        serde_json::from_str(&self.file).unwrap_or_else(|_| {
            let volumes = Map::from_iter(self.volumes.iter().map(|path| (path.clone(), json!({}))));
            json!({"config": {"User": self.user, "WorkingDir": self.working_dir, "StopSignal": self.stop_signal,
                "Env": self.env, "Entrypoint": self.entrypoint, "Cmd": self.cmd, "Volumes": volumes}})
        })
    }
}

impl Image {
    pub fn to_cri(&self, pinned: bool) -> api::Image {
        let user = self.config.user.split(':').next().unwrap_or_default();
        let uid = user.parse().ok().map(|value| api::Int64Value { value });
        api::Image {
            id: self.id.clone(),
            repo_tags: self.repo_tags.clone(),
            repo_digests: self.repo_digests.clone(),
            size: self.size,
            username: if uid.is_some() { String::new() } else { user.to_owned() },
            uid,
            spec: Some(api::ImageSpec { image: self.id.clone(), ..Default::default() }),
            pinned,
        }
    }
}

/// The parsers of this module, for fuzzers: whatever the input, each must return.
#[doc(hidden)]
pub mod parsers {
    use std::path::Path;

    use crate::base::error::Result;

    /// Returns the reference's full form.
    pub fn reference(text: &str) -> Result<String> {
        text.parse::<super::reference::Reference>().map(|reference| reference.to_string())
    }

    /// Returns the URLs in the order in which a pull tries them.
    pub fn hosts_toml(bytes: &[u8]) -> Result<Vec<String>> {
        let hosts = super::registry::hosts::parse(bytes, Path::new("/"), "registry.test")?;
        Ok(hosts.iter().map(|host| host.url.to_string()).collect())
    }

    pub fn manifest(bytes: &[u8]) -> Result<()> {
        super::manifest::Document::parse(bytes).map(drop)
    }

    pub fn unpack(mut tar: &[u8], into: &Path) -> Result<()> {
        super::layer::unpack::unpack(&mut tar, into, &Default::default()).map(drop)
    }
}
