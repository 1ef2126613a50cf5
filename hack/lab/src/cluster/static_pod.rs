//! A static pod, seen through its manifest and the CRI, since it needs no API server.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Manifest, NODE_NAME};
use crate::api::{Container, ContainerState};
use crate::cri::Cri;
use crate::node::STATIC_PODS;

pub struct StaticPod {
    /// As kubelet names it.
    pub name: String,
    pub file: PathBuf,
}

impl StaticPod {
    pub fn new(manifest_name: &str) -> Self {
        let file = Path::new(STATIC_PODS).join(format!("{manifest_name}.json"));
        Self { name: format!("{manifest_name}-{NODE_NAME}"), file }
    }

    /// Replaces the manifest in one step.
    pub fn write(&self, manifest: &Manifest) -> Result<()> {
        self.write_text(&format!("{:#}\n", manifest.0))
    }

    pub fn write_text(&self, text: &str) -> Result<()> {
        let staged = Path::new(STATIC_PODS).join(format!(".{}", self.name));
        fs::write(&staged, text)?;
        Ok(fs::rename(staged, &self.file)?)
    }

    pub fn remove(&self) -> Result<()> {
        Ok(fs::remove_file(&self.file)?)
    }

    /// Its container `main`, if that is running.
    pub async fn running(&self, cri: &Cri) -> Result<Container> {
        let is_main = |one: &Container| {
            one.labels["io.kubernetes.pod.name"] == self.name && one.labels["io.kubernetes.container.name"] == "main"
        };
        let mut containers = cri.list_containers().await?.into_iter().filter(is_main);
        containers
            .find(|one| one.state() == ContainerState::ContainerRunning)
            .with_context(|| format!("{} is not running", self.name))
    }
}
