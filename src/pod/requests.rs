//! What can be asked of the node's pods. Each request finds the pod's owner, sends it a call and waits.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, Shared, join_all};
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::admission::{Sibling, Verdict, admit};
use super::index::Index;
use super::mailbox::{Call, Mailbox, Outcome, PodSize};
use super::owner::Owner;
use super::refusals::Refusals;
use super::sandbox::{self, Isolation, Record, Sandbox};
use crate::base::api::{ContainerConfig, PodSandboxConfig, PodSandboxMetadata};
use crate::base::error::{Context, Error, Kind, Result, if_found};
use crate::base::id::{self, Id};
use crate::base::{lock, subject};
use crate::container::{Container, NewContainer, Resize};
use crate::host::namespace::Namespace;
use crate::host::selinux::Labels;
use crate::lifecycle::{Cause, Machine, Request};
use crate::network::attachment::Attachment;
use crate::network::config::Network;
use crate::node::{Handler, Node};
use crate::{bail, ensure, format_err};

/// Resolves on proof that a pod is no longer wanted, and otherwise never.
pub type Unwanted = Shared<BoxFuture<'static, Cause>>;

/// A RunPodSandbox request, with all that it refers to looked up.
#[derive(Clone)]
struct NewSandbox {
    config: Arc<PodSandboxConfig>,
    isolation: Isolation,
    handler: Option<Handler>,
    labels: Option<Labels>,
}

/// Every pod on the node.
pub struct Pods {
    pub node: Arc<Node>,
    /// Fires when the daemon is told to stop. No new sandbox is admitted after it.
    pub closing: CancellationToken,
    /// Fires when the daemon will wait no longer. Whoever still waits is told so.
    pub exiting: CancellationToken,
    pub refusals: Refusals,
    pub(super) index: Arc<Index>,
}

impl Pods {
    pub fn new(node: Node) -> Arc<Self> {
        Arc::new(Self {
            node: Arc::new(node),
            closing: CancellationToken::new(),
            exiting: CancellationToken::new(),
            refusals: Refusals::new(),
            index: Arc::new(Index::new()),
        })
    }

    pub fn sandbox(&self, prefix: &str) -> Result<Arc<Sandbox>> {
        id::find(&lock(&self.index.sandboxes), "sandbox", prefix).inspect(|sandbox| subject::note(&sandbox.span))
    }

    /// Those whose ids start with `prefix`.
    pub fn sandboxes(&self, prefix: &str) -> Vec<Arc<Sandbox>> {
        id::with_prefix(&lock(&self.index.sandboxes), prefix).cloned().collect()
    }

    /// With those that CRI does not know, such as one that only a deferred CNI DEL keeps.
    pub fn all_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        let mut all = lock(&self.index.sandboxes).clone();
        all.extend(lock(&self.index.hidden).clone());
        all.into_values().collect()
    }

    /// The latest to have been removed after a failed create or an abandoned DEL.
    pub fn failed_sandboxes(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.index.failed).iter().cloned().collect()
    }

    pub fn newest_sandbox_of(&self, pod: &PodSandboxMetadata) -> Option<Arc<Sandbox>> {
        let sandboxes = lock(&self.index.sandboxes);
        sandboxes.values().filter(|sandbox| sandbox.is_of(pod)).max_by_key(|sandbox| sandbox.record.created_at).cloned()
    }

    /// Each sandbox whose teardown keeps failing, once for each further failure, and each whose CNI DEL is deferred.
    pub fn failing_teardowns(&self) -> broadcast::Receiver<Id> {
        self.index.failing_teardowns.subscribe()
    }

    pub fn changes(&self) -> broadcast::Receiver<Arc<super::changes::Change>> {
        self.index.changes.subscribe()
    }

    pub fn container(&self, prefix: &str) -> Result<Arc<Container>> {
        id::find(&lock(&self.index.containers), "container", prefix).inspect(|container| subject::note(&container.span))
    }

    /// Those whose ids start with `prefix`.
    pub fn containers(&self, prefix: &str) -> Vec<Arc<Container>> {
        id::with_prefix(&lock(&self.index.containers), prefix).cloned().collect()
    }

    /// Creates the sandbox, or joins the same create.
    pub async fn run(&self, config: Arc<PodSandboxConfig>, handler: Option<Handler>, unwanted: Unwanted) -> Result<Id> {
        let pod = config.metadata.clone().unwrap_or_default();
        let refuse = |error: &Error| {
            // A pod that has a sandbox is listed already.
            if error.kind != Kind::AlreadyExists {
                self.refusals.note(&pod, error);
            }
        };
        let new = self.look_up(config, handler).inspect_err(refuse)?;
        loop {
            let network = if new.isolation.has_own(Namespace::Net) { Some(self.node.cni.load().await) } else { None };
            let (sandbox, create) = self.admit(new.clone(), network, &unwanted).inspect_err(refuse)?;
            self.refusals.forget(&pod);
            subject::note(&sandbox.span);
            if let Outcome::Done(id) = create.await? {
                return Ok(id);
            }
        }
    }

    fn look_up(&self, config: Arc<PodSandboxConfig>, handler: Option<Handler>) -> Result<NewSandbox> {
        let kernel = handler.as_ref().map_or(&self.node.runtime.call, |handler| &handler.runtime).kernel;
        let isolation = Isolation::of(&config, kernel, Some(&self.node.defaults))?;
        let options = config.security().and_then(|security| security.selinux_options.as_ref());
        let labels = if kernel.features().selinux_labels { self.node.selinux.labels_for_pod(options)? } else { None };
        self.node.cgroups.driver.parent_path(config.cgroup_parent()).context("linux.cgroup_parent")?;
        Ok(NewSandbox { config, isolation, handler, labels })
    }

    /// The call is queued before a new owner starts, so a create always has its first caller. One that joins and meets a
    /// rollback gets `TooLate`, and tries again.
    fn admit(
        &self,
        NewSandbox { config, isolation, handler, labels }: NewSandbox,
        network: Option<Result<Network>>,
        unwanted: &Unwanted,
    ) -> Result<(Arc<Sandbox>, BoxFuture<'static, Result<Outcome>>)> {
        let create = |sandbox: &Arc<Sandbox>| self.ask_until(sandbox, Request::Create, unwanted.clone()).boxed();
        let id = Id::random(self.node.daemon_id)?;
        let wanted = config.metadata.clone().unwrap_or_default();
        let name = format!("{}/{}", wanted.namespace, wanted.name);
        let mut index = lock(&self.index.sandboxes);
        ensure!(!self.closing.is_cancelled(), Unavailable, "sandbox {name} was not started: belay is shutting down");
        let siblings: Vec<_> = (index.values().filter(|other| other.is_of(&wanted)))
            .map(|key| Sibling {
                key,
                attempt: key.metadata().attempt,
                phase: key.phase(),
                has_same_config: key.record.config == config
                    && key.record.handler_name() == handler.as_ref().map_or("", |handler| &handler.name),
            })
            .collect();
        let outdated = match admit(wanted.attempt, &siblings) {
            Verdict::Join(sandbox) => return Ok((sandbox.clone(), create(sandbox))),
            Verdict::Conflict(other) => {
                let attempt = wanted.attempt;
                bail!(AlreadyExists, "sandbox {name}, attempt {attempt}, exists as {} with another config", other.id)
            }
            Verdict::Create { supersedes } => supersedes,
        };
        let network =
            network.transpose().with_context(|| format!("sandbox {name} was not started: the network is not ready"))?;
        let attachment = network.map(|network| Attachment::new(network, &id, &config)).transpose()?;
        outdated.iter().for_each(|sandbox| sandbox.mailbox.abort(Cause::Superseded));
        // kubelet takes the newest sandbox for the current one, also after the clock has stepped back.
        let created_at =
            siblings.iter().map(|other| other.key.record.created_at + 1).fold(crate::host::now(), i64::max);

        let others = index.values().filter_map(|other| other.record.labels.as_deref());
        let labels = labels.map(|labels| labels.with_level_apart_from(others)).transpose()?.map(Box::new);
        let boot_id = self.node.boot_id.clone();
        let record = Record { boot_id, created_at, config, attachment, handler: handler.map(Box::new), labels };
        let (mailbox, messages) = Mailbox::new();
        let hidden = lock(&self.index.hidden);
        let state = sandbox::SandboxResources::new(
            &self.node,
            id,
            record,
            isolation,
            mailbox,
            index.values().chain(hidden.values()),
        );
        drop(hidden);
        let sandbox = state.sandbox.clone();
        let create = create(&sandbox);
        index.insert(sandbox.id.clone(), sandbox.clone());
        Owner::new(&self.index, state, Machine::create()).spawn(messages);
        Ok((sandbox, create))
    }

    /// Returns once all is released, but for a deferred CNI DEL. This also aborts a create.
    pub async fn stop(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.ask(sandbox, Request::KILL).await.map(drop)
    }

    pub async fn remove(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.ask(sandbox, Request::Remove).await.map(drop)
    }

    pub async fn resize(&self, prefix: &str, resources: PodSize) -> Result<()> {
        let sandbox = self.sandbox(prefix)?;
        sandbox.ensure_ready()?;
        let outcome = sandbox.mailbox.call(Call::ResizeSandbox(Box::new(resources))).await?;
        if outcome == Outcome::TooLate { Err(sandbox.not_ready()) } else { Ok(()) }
    }

    /// Gives up a CNI DEL, and returns once the teardown is through.
    pub async fn abandon(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let is_due = sandbox.read(|snapshot| snapshot.cause.is_some() && snapshot.has_pending_del());
        ensure!(is_due, Precondition, "sandbox {} owes no CNI DEL", sandbox.name());
        sandbox.abandoned.cancel();
        warn!(parent: &sandbox.span, "asked to abandon its CNI DEL; each plugin gets one last try");
        self.ask(sandbox, Request::Retry).await?;
        // A deferred DEL ends beside the steps, and the record of a removed sandbox goes after that.
        sandbox.until(|snapshot| snapshot.cni.deferred.is_none()).await;
        self.ask(sandbox, Request::Retry).await.map(drop)
    }

    /// Sends the request at once.
    fn ask(&self, sandbox: &Arc<Sandbox>, request: Request) -> impl Future<Output = Result<Outcome>> + use<> {
        self.ask_until(sandbox, request, std::future::pending())
    }

    fn ask_until<F: Future<Output = Cause> + Send>(
        &self,
        sandbox: &Arc<Sandbox>,
        request: Request,
        unwanted: F,
    ) -> impl Future<Output = Result<Outcome>> + use<F> {
        let outcome = sandbox.mailbox.call_until(Call::Sandbox(request), unwanted);
        let sandbox = sandbox.clone();
        let exiting = self.exiting.clone();
        async move {
            tokio::select! {
                biased;
                outcome = outcome => outcome.inspect_err(|_| subject::note_logged()),
                () = exiting.cancelled() => Err(sandbox.unfinished_at_exit(request)),
            }
        }
    }

    /// `pod_now` is the sandbox's config as kubelet sees it today: `kubectl debug` can make a running pod privileged.
    pub async fn create_container(
        &self,
        sandbox: &Sandbox,
        pod_now: Option<&PodSandboxConfig>,
        config: ContainerConfig,
        unwanted: Unwanted,
    ) -> Result<Id> {
        let mut pod = sandbox.for_containers()?;
        pod.is_privileged |= pod_now.is_some_and(PodSandboxConfig::is_privileged);
        let new = NewContainer::new(&self.node, pod, config, |prefix| self.container(prefix))?;
        match sandbox.mailbox.call_until(Call::CreateContainer(Box::new(new)), unwanted).await? {
            Outcome::Done(id) => Ok(id),
            Outcome::TooLate => Err(sandbox.not_ready()),
        }
    }

    pub async fn start_container(&self, sandbox: &Sandbox, container: &Container, unwanted: Unwanted) -> Result<()> {
        sandbox.ensure_ready()?;
        // Starting would make the pod's cgroup again, after kubelet has removed it.
        let has_parent = !sandbox.parent_has_vanished();
        ensure!(has_parent, Precondition, "the parent cgroup of sandbox {} has vanished", sandbox.name());
        match sandbox.mailbox.call_until(Call::Container(container.id.clone(), Request::Start), unwanted).await? {
            Outcome::Done(_) => Ok(()),
            Outcome::TooLate => {
                Err(format_err!(Precondition, "container {} has been stopped, and cannot start", container.id.short()))
            }
        }
    }

    /// Sends the stop signal, kills what is left after `grace`, and frees all but the record and the writable layer.
    pub async fn stop_container(&self, prefix: &str, grace: Duration) -> Result<()> {
        let Some(container) = if_found(self.container(prefix))? else { return Ok(()) };
        self.call_owner_of(&container, Call::Container(container.id.clone(), Request::Stop { grace })).await.map(drop)
    }

    pub async fn remove_container(&self, prefix: &str) -> Result<()> {
        let Some(container) = if_found(self.container(prefix))? else { return Ok(()) };
        self.call_owner_of(&container, Call::Container(container.id.clone(), Request::Remove)).await.map(drop)
    }

    /// Sends the request at once, so resizes run in the order of these calls.
    pub fn resize_container(&self, prefix: &str, resize: Resize) -> impl Future<Output = Result<()>> + use<> {
        let send = |container: Arc<Container>| {
            (self.call_owner_of(&container, Call::ResizeContainer(container.id.clone(), resize.into())), container)
        };
        let sent = self.container(prefix).map(send);
        async move {
            let (outcome, container) = sent?;
            ensure!(outcome.await? != Outcome::TooLate, Precondition, "container {} has stopped", container.id.short());
            Ok(())
        }
    }

    fn call_owner_of(&self, container: &Container, call: Call) -> impl Future<Output = Result<Outcome>> + use<> {
        let find = |sandboxes| lock::<id::Index<Sandbox>>(sandboxes).get(&container.record.sandbox).cloned();
        let sandbox = find(&self.index.sandboxes).or_else(|| find(&self.index.hidden));
        // A sandbox is removed after its containers.
        OptionFuture::from(sandbox.map(|sandbox| sandbox.mailbox.call(call)))
            .map(|sent| sent.unwrap_or(Ok(Outcome::TooLate)))
    }

    /// Aborts every sandbox's create, and gives the teardowns under way `timeout` to finish. Running pods are not touched.
    pub async fn shut_down(&self, timeout: Duration) {
        self.closing.cancel();
        let sandboxes = self.sandboxes("");
        sandboxes.iter().for_each(|sandbox| sandbox.mailbox.abort(Cause::Shutdown));
        let settled = join_all(sandboxes.iter().map(|sandbox| sandbox.until_settled()));
        let _ = tokio::time::timeout(timeout, settled).await;
        self.exiting.cancel();
    }
}
