//! The steps through which a sandbox's teardown reaches its containers.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::resources::{Answers, SandboxResources};
use super::steps::Step;
use crate::base::error::{Context, Result};
use crate::container::Container;
use crate::ensure;
use crate::pod::mailbox::Call;

/// How long runsc may take to delete a dead container, before gVisor is killed beneath it.
const RUNSC_GRACE: Duration = Duration::from_secs(2);

impl SandboxResources {
    pub(super) fn has_containers(&self) -> bool {
        !self.teardown.containers.is_empty() || self.unread_container.is_some()
    }

    /// Sends the step's request to all containers at once. The future waits for each even if another fails.
    pub(super) fn ask_containers(&self, step: Step) -> Answers {
        let ask = |container: &Arc<Container>| {
            let outcome =
                self.sandbox.mailbox.call(Call::Container(container.id.clone(), step.request_to_containers()?));
            let name = format!("container {}", container.id.short());
            Some(async move { outcome.await.context(name) })
        };
        let outcomes = join_all(Vec::from_iter(self.teardown.containers.iter().filter_map(ask)));
        outcomes.map(|all| all.into_iter().try_for_each(|outcome| outcome.map(drop))).boxed().shared()
    }

    /// Stops the containers, and returns as soon as their processes are dead.
    pub(super) async fn kill_containers(&mut self) -> Result<()> {
        let answers = self.ask_containers(Step::ContainerProcesses);
        self.container_stops = Some(answers.clone());
        let dead = async {
            join_all(self.teardown.containers.iter().map(|container| container.processes_ended())).await;
            if self.sandbox.has_sentry() {
                sleep(RUNSC_GRACE).await;
            }
        };
        tokio::select! {
            _ = answers => {}
            () = dead => {}
        }
        self.ensure_no_process_is_left()
    }

    /// Waits for the stops that [`Self::kill_containers`] has begun. A later pass of the teardown asks anew.
    pub(super) async fn wait_for_container_stops(&mut self) -> Result<()> {
        self.container_stops.take().unwrap_or_else(|| self.ask_containers(Step::Containers)).await
    }

    fn ensure_no_process_is_left(&self) -> Result<()> {
        self.unread_container.clone().map_or(Ok(()), Err)?;
        for container in &self.teardown.containers {
            let id = container.id.short();
            let may_run = container.status().may_have_processes;
            ensure!(!may_run, Other, "the network and the namespaces are kept while container {id} may still run");
        }
        Ok(())
    }
}
