//! The calls to the OCI runtime that the daemon makes itself. Monitors make the others.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::bundle::poststop_timeout;
use super::handle::Container;
use crate::base::error::{Context, Result};
use crate::host::cgroup::HelperCgroup;
use crate::host::mount;
use crate::host::program::Program;
use crate::host::subprocess::Subprocess;

const TIMEOUT: Duration = Duration::from_secs(60);
/// A stop waits for `delete`, which has little to do but run the hooks of CDI devices. Their timeouts are added.
const DELETE_TIMEOUT: Duration = Duration::from_secs(3);

impl Container {
    pub(super) fn runtime_call<'a>(&self, words: &[&str], helper_cgroup: &'a HelperCgroup) -> Subprocess<'a> {
        let runtime = &self.record.runtime;
        let args = runtime.global_args().into_iter().chain(words.iter().map(OsString::from));
        Subprocess::new(Program::new(&runtime.path, args), helper_cgroup, TIMEOUT)
    }

    /// Gives the runtime its chance to clean up. The teardown goes on to remove the same things, so a runtime that
    /// fails, hangs or has been uninstalled cannot keep a container from being freed.
    pub(super) async fn delete_in_runtime(self: &Arc<Self>) -> Result<()> {
        let runtime_state = self.record.runtime.root.join(&self.id);
        if !runtime_state.exists() {
            return Ok(());
        }
        let helper_cgroup = self.helper_cgroup();
        let hooks = self.blocking(|this| poststop_timeout(&this.bundle())).await.unwrap_or_default();
        let call = self.runtime_call(&["delete", "--force", &self.id], &helper_cgroup);
        let deleted = Subprocess { timeout: DELETE_TIMEOUT + hooks, ..call }.run().await.context("delete");
        if let Err(error) = deleted.and_then(|output| output.success()) {
            warn!("the OCI runtime did not delete the container: {error}");
        }
        helper_cgroup.kill().await?;
        self.blocking(move |_| mount::remove_dir(&runtime_state)).await
    }
}
