//! A CRI client for any runtime.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::task::JoinHandle;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::api::image_service_client::ImageServiceClient;
use crate::api::runtime_service_client::RuntimeServiceClient;
use crate::api::*;
use crate::request::{image_spec, owned};
use crate::wait::{eventually, time_limit};

/// A call that is already under way. Await it for the answer; drop it to cancel it.
#[must_use = "a call is cancelled when it is dropped"]
pub struct Call<T>(JoinHandle<Result<T, Status>>);

impl<T> Call<T> {
    pub fn cancel(self) {}

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T, Status>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.expect("the call is answered"))
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub trait Refusal {
    /// Demands an error with this code whose message has all these parts.
    fn refused(self, code: Code, parts: &[&str]) -> Result<Status>;
    /// The same, with any code.
    fn failed(self, parts: &[&str]) -> Result<Status>;
}

impl<T: Debug> Refusal for Result<T, Status> {
    fn refused(self, code: Code, parts: &[&str]) -> Result<Status> {
        let status = self.failed(parts)?;
        ensure!(status.code() == code, "expected {code:?}, got {:?}: {}", status.code(), status.message());
        Ok(status)
    }

    fn failed(self, parts: &[&str]) -> Result<Status> {
        match self {
            Ok(value) => bail!("expected an error with {parts:?}, got {value:?}"),
            Err(status) if parts.iter().all(|part| status.message().contains(part)) => Ok(status),
            Err(status) => bail!("expected an error with {parts:?}, got {:?}: {}", status.code(), status.message()),
        }
    }
}

/// Clones share one connection, which is made on first use and again after the daemon restarts.
#[derive(Clone)]
pub struct Cri {
    pub socket: PathBuf,
    channel: Channel,
    deadline: Option<Duration>,
    handler: String,
}

/// `call!(self, runtime.version, request, |reply| reply.version)`
macro_rules! call {
    ($cri:ident, $service:ident.$method:ident, $request:expr, $pick:expr) => {{
        let mut client = $cri.$service();
        $cri.call(stringify!($method), $request, async move |request| client.$method(request).await, $pick)
    }};
}

impl Cri {
    pub fn new(socket: &Path) -> Self {
        let path = socket.to_owned();
        let connect = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        let channel = Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect);
        Self { socket: socket.to_owned(), channel, deadline: None, handler: String::new() }
    }

    /// A client whose calls carry a gRPC deadline. Without one, a call that hangs is a panic.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    /// A client whose pods name this runtime handler.
    pub fn with_handler(&self, handler: &str) -> Self {
        Self { handler: handler.into(), ..self.clone() }
    }

    /// The generated client, for calls that have no method here.
    pub fn runtime(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(16 << 20)
    }

    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel.clone()).max_decoding_message_size(16 << 20)
    }

    fn call<M, R: 'static, T: Send + 'static, F: Future<Output = Result<Response<R>, Status>> + Send + 'static>(
        &self,
        name: &'static str,
        message: M,
        send: impl FnOnce(Request<M>) -> F,
        pick: fn(R) -> T,
    ) -> Call<T> {
        let mut request = Request::new(message);
        if let Some(deadline) = self.deadline {
            request.set_timeout(deadline);
        }
        let reply = tokio::time::timeout(self.deadline.unwrap_or_default() + 2 * time_limit(), send(request));
        Call(tokio::spawn(async move {
            reply.await.unwrap_or_else(|_| panic!("{name} hangs")).map(|reply| pick(reply.into_inner()))
        }))
    }

    pub fn version(&self) -> Call<VersionResponse> {
        call!(self, runtime.version, VersionRequest::default(), |reply| reply)
    }

    /// The conditions that Status reports.
    pub fn conditions(&self) -> Call<Vec<RuntimeCondition>> {
        call!(self, runtime.status, StatusRequest::default(), |reply| reply.status.unwrap_or_default().conditions)
    }

    pub fn run(&self, pod: &PodSandboxConfig) -> Call<String> {
        let request = RunPodSandboxRequest { config: Some(pod.clone()), runtime_handler: self.handler.clone() };
        call!(self, runtime.run_pod_sandbox, request, |reply| reply.pod_sandbox_id)
    }

    pub fn stop(&self, id: &str) -> Call<()> {
        call!(self, runtime.stop_pod_sandbox, StopPodSandboxRequest { pod_sandbox_id: id.into() }, drop)
    }

    pub fn remove(&self, id: &str) -> Call<()> {
        call!(self, runtime.remove_pod_sandbox, RemovePodSandboxRequest { pod_sandbox_id: id.into() }, drop)
    }

    pub fn status(&self, id: &str) -> Call<PodSandboxStatus> {
        let request = PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose: false };
        call!(self, runtime.pod_sandbox_status, request, |reply| reply.status.unwrap_or_default())
    }

    pub fn list(&self) -> Call<Vec<PodSandbox>> {
        self.list_where(PodSandboxFilter::default())
    }

    pub fn list_where(&self, filter: PodSandboxFilter) -> Call<Vec<PodSandbox>> {
        call!(self, runtime.list_pod_sandbox, ListPodSandboxRequest { filter: Some(filter) }, |reply| reply.items)
    }

    pub fn pull(&self, image: &str) -> Call<String> {
        self.pull_as(image, None)
    }

    pub fn pull_as(&self, image: &str, auth: Option<AuthConfig>) -> Call<String> {
        let request = PullImageRequest { image: Some(image_spec(image)), auth, ..Default::default() };
        call!(self, images.pull_image, request, |reply| reply.image_ref)
    }

    pub fn pull_for(&self, image: &str, pod: &PodSandboxConfig) -> Call<String> {
        let request =
            PullImageRequest { image: Some(image_spec(image)), auth: None, sandbox_config: Some(pod.clone()) };
        call!(self, images.pull_image, request, |reply| reply.image_ref)
    }

    pub fn remove_image(&self, image: &str) -> Call<()> {
        call!(self, images.remove_image, RemoveImageRequest { image: Some(image_spec(image)) }, drop)
    }

    pub fn list_images(&self) -> Call<Vec<Image>> {
        call!(self, images.list_images, ListImagesRequest::default(), |reply| reply.images)
    }

    /// As kubelet does, this gives the container its pod's namespace options unless it has its own.
    pub fn create_container(&self, pod_id: &str, pod: &PodSandboxConfig, config: &ContainerConfig) -> Call<String> {
        let mut pod = pod.clone();
        let mut config = config.clone();
        config.security().namespace_options.get_or_insert_with(|| pod.namespaces().clone());
        let request =
            CreateContainerRequest { pod_sandbox_id: pod_id.into(), config: Some(config), sandbox_config: Some(pod) };
        call!(self, runtime.create_container, request, |reply| reply.container_id)
    }

    pub fn start_container(&self, id: &str) -> Call<()> {
        call!(self, runtime.start_container, StartContainerRequest { container_id: id.into() }, drop)
    }

    pub fn stop_container(&self, id: &str, grace_seconds: i64) -> Call<()> {
        let request = StopContainerRequest { container_id: id.into(), timeout: grace_seconds };
        call!(self, runtime.stop_container, request, drop)
    }

    pub fn remove_container(&self, id: &str) -> Call<()> {
        call!(self, runtime.remove_container, RemoveContainerRequest { container_id: id.into() }, drop)
    }

    pub fn container_status(&self, id: &str) -> Call<ContainerStatus> {
        let request = ContainerStatusRequest { container_id: id.into(), verbose: false };
        call!(self, runtime.container_status, request, |reply| reply.status.unwrap_or_default())
    }

    pub fn list_containers(&self) -> Call<Vec<Container>> {
        call!(self, runtime.list_containers, ListContainersRequest::default(), |reply| reply.containers)
    }

    pub fn resize(&self, id: &str, to: LinuxContainerResources) -> Call<()> {
        let request =
            UpdateContainerResourcesRequest { container_id: id.into(), linux: Some(to), ..Default::default() };
        call!(self, runtime.update_container_resources, request, drop)
    }

    /// A timeout of zero waits for ever.
    pub fn exec_sync(&self, id: &str, command: &[&str], timeout_seconds: i64) -> Call<ExecSyncResponse> {
        let request = ExecSyncRequest { container_id: id.into(), cmd: owned(command), timeout: timeout_seconds };
        call!(self, runtime.exec_sync, request, |reply| reply)
    }

    /// Creates and starts a container.
    pub async fn launch(&self, pod_id: &str, pod: &PodSandboxConfig, config: &ContainerConfig) -> Result<String> {
        let id = self.create_container(pod_id, pod, config).await?;
        self.start_container(&id).await?;
        Ok(id)
    }

    /// Waits for a container's end.
    pub async fn exited(&self, id: &str) -> Result<ContainerStatus> {
        eventually(async || {
            let status = self.container_status(id).await?;
            ensure!(status.state() == ContainerState::ContainerExited, "the container is {:?}", status.state());
            Ok(status)
        })
        .await
    }

    pub async fn is_ready(&self, id: &str) -> Result<bool> {
        Ok(self.status(id).await?.state() == PodSandboxState::SandboxReady)
    }

    /// A sandbox's first address.
    pub async fn ip(&self, id: &str) -> Result<String> {
        Ok(self.status(id).await?.network.unwrap_or_default().ip)
    }

    /// What kubelet's garbage collector does: stops and removes all that is listed, until nothing is.
    pub async fn sweep(&self) -> Result<()> {
        eventually(async || {
            for sandbox in self.list().await? {
                self.stop(&sandbox.id).await?;
                self.remove(&sandbox.id).await?;
            }
            let sandboxes = self.list().await?;
            let containers = self.list_containers().await?;
            ensure!(sandboxes.is_empty() && containers.is_empty(), "still listed: {sandboxes:?} {containers:?}");
            Ok(())
        })
        .await
    }
}
