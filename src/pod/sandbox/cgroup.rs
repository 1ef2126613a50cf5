//! The steps of the parent cgroup, which kubelet normally has made already, and of the placeholder in it.

use std::path::PathBuf;
use std::sync::Arc;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use crate::base::error::Result;
use crate::base::id::Id;
use crate::host::cgroup::Parent;
use crate::host::fs;
use crate::node::Node;

impl SandboxResources {
    /// Only if it was missing at the start. One that has vanished since is never made again.
    pub(super) async fn make_parent_cgroup(&mut self) -> Result<()> {
        let Some(parent) = self.parent.as_ref().filter(|parent| parent.is_claimed()) else { return Ok(()) };
        let mut parent = Parent::clone(parent);
        let make = self.sandbox.blocking(move |sandbox| {
            fs::write_for(&claim_file(&sandbox.node, &sandbox.id), serde_json::to_vec(&parent)?, 0o600, None)?;
            if parent.was_missing() {
                sandbox.node.cgroups.make_parent(&mut parent)?;
            }
            Ok(parent)
        });
        self.parent = Some(Arc::new(make.await?));
        Ok(())
    }

    pub(super) async fn release_parent_cgroup(&mut self) -> Result<()> {
        let release = self.sandbox.blocking(|sandbox| {
            sandbox.node.parent_claims.release(&sandbox.node.cgroups, &sandbox.id)?;
            fs::remove_file(&claim_file(&sandbox.node, &sandbox.id))
        });
        release.await?;
        self.progress.holds_parent = false;
        self.sandbox.try_save(self.progress).await
    }

    pub(super) async fn make_placeholder(&mut self) -> Result<()> {
        let parent = self.parent.clone();
        self.sandbox.blocking(move |sandbox| sandbox.make_placeholder(parent.as_deref())).await
    }

    pub(super) async fn remove_placeholder(&mut self) -> Result<()> {
        let parent = self.parent.clone();
        self.sandbox
            .blocking(move |sandbox| sandbox.node.cgroups.remove_placeholder(parent.as_deref(), &sandbox.id))
            .await
    }
}

impl Sandbox {
    /// A pod that names no parent shares the default one with others, and gets none. Blocks.
    pub(super) fn make_placeholder(&self, parent: Option<&Parent>) -> Result<()> {
        let own = parent.filter(|_| !self.record.config.cgroup_parent().is_empty());
        own.map_or(Ok(()), |parent| self.node.cgroups.make_placeholder(parent, &self.id))
    }
}

/// The parent that belay has made for a sandbox whose record is damaged. Its path cannot be derived from the
/// sandbox's id, so it is saved apart from the record too. Blocks.
pub fn saved_claim(node: &Node, sandbox: &Id) -> Option<Parent> {
    serde_json::from_slice(&std::fs::read(claim_file(node, sandbox)).ok()?).ok()
}

fn claim_file(node: &Node, sandbox: &Id) -> PathBuf {
    node.layout.parent_claims().join(sandbox)
}
