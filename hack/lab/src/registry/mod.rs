//! Registries on the node's loopback: a scripted one that runs in this process, and Debian's docker-registry.

mod distribution;
mod link;
mod scripted;
mod wire;

use anyhow::Result;

pub use self::distribution::{Distribution, Security};
pub use self::link::{Speed, Traffic};
pub use self::scripted::{Fault, IDENTITY_TOKEN, Registry, Rule, Scheme};
pub use self::wire::{Reply, Request};
use crate::api::AuthConfig;
use crate::daemon::Daemon;
use crate::image::Image;
use crate::node::Node;

pub const USER: &str = "ada";
pub const PASSWORD: &str = "pass: wörd";

/// The login that both registries accept.
pub fn login() -> AuthConfig {
    AuthConfig { username: USER.into(), password: PASSWORD.into(), ..Default::default() }
}

impl Node {
    /// Serves [`Image::busybox`] for as long as this process lives, and returns its name.
    pub async fn serve_busybox(&self) -> Result<String> {
        Ok(Registry::start(self).await?.push("busybox:latest", &Image::busybox()?.build()))
    }

    /// Writes `hosts.toml` for a registry, and returns the directory that it is in.
    pub fn configure_registry(&self, registry: &str, hosts_toml: impl AsRef<[u8]>) -> Result<std::path::PathBuf> {
        let dir = self.registry_config_dir().join(registry);
        std::fs::create_dir_all(&dir)?;
        std::fs::write(dir.join("hosts.toml"), hosts_toml)?;
        Ok(dir)
    }
}

impl Daemon {
    /// Serves and pulls [`Image::busybox`], takes the baseline afresh, and returns the image's name.
    pub async fn pull_busybox(&mut self, node: &Node) -> Result<String> {
        let name = node.serve_busybox().await?;
        self.pull(&name).await?;
        self.mark_baseline().await?;
        Ok(name)
    }
}

/// A name with no tag has the tag `latest`.
fn split_tag(name: &str) -> (&str, &str) {
    name.split_once(':').unwrap_or((name, "latest"))
}
