//! The steps of the parent cgroup, which kubelet normally has made already.

use std::path::PathBuf;
use std::sync::Arc;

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
}

/// The parent that belay has made for a sandbox whose record is damaged. Its path cannot be derived from the
/// sandbox's id, so it is saved apart from the record too. Blocks.
pub fn saved_claim(node: &Node, sandbox: &Id) -> Option<Parent> {
    serde_json::from_slice(&std::fs::read(claim_file(node, sandbox)).ok()?).ok()
}

fn claim_file(node: &Node, sandbox: &Id) -> PathBuf {
    node.layout.parent_claims().join(sandbox)
}
