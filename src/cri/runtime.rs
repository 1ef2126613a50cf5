//! CRI's RuntimeService.

use std::collections::BTreeMap;
use std::time::Duration;

use tonic::Request;

use super::{
    Batches, Reply, Service, admin, changes, client_of, containers, info, metrics, reply, reply_in_batches, sandboxes,
    stats,
};
use crate::base::api::runtime_service_server::RuntimeService;
use crate::base::api::*;
use crate::container::Resize;
use crate::host::cgroup::Driver;
use crate::host::{USER_NAMESPACES_SINCE, kernel_version};
use crate::pod::PodSize;

fn seconds(timeout: i64) -> Duration {
    Duration::from_secs(timeout.try_into().unwrap_or(0))
}

#[tonic::async_trait]
impl RuntimeService for Service {
    async fn version(&self, _: Request<VersionRequest>) -> Reply<VersionResponse> {
        reply(VersionResponse {
            version: "0.1.0".into(),
            runtime_name: "belay".into(),
            runtime_version: env!("CARGO_PKG_VERSION").into(),
            runtime_api_version: "v1".into(),
        })
    }

    async fn status(&self, request: Request<StatusRequest>) -> Reply<StatusResponse> {
        let node = &self.pods.node;
        let network = self.pods.node.cni.health();
        let holds = |name: &str| RuntimeCondition { r#type: name.into(), status: true, ..Default::default() };
        let network_ready = match &network {
            Ok(_) => holds("NetworkReady"),
            Err(error) => RuntimeCondition {
                status: false,
                reason: "NetworkPluginNotReady".into(),
                message: error.to_string(),
                ..holds("NetworkReady")
            },
        };
        let has_user_namespaces = kernel_version() >= USER_NAMESPACES_SINCE;
        let handlers = [("", &node.runtime.call)].into_iter().chain(node.handlers.usable()).map(|(name, runtime)| {
            let user_namespaces = has_user_namespaces && runtime.kernel.features().user_namespaces;
            // belay prepares such mounts itself, for any runtime.
            let features = RuntimeHandlerFeatures { recursive_read_only_mounts: true, user_namespaces };
            RuntimeHandler { name: name.into(), features: Some(features) }
        });
        reply(StatusResponse {
            status: Some(RuntimeStatus { conditions: vec![holds("RuntimeReady"), network_ready] }),
            info: if request.get_ref().verbose { info::of_runtime(node) } else { BTreeMap::new() },
            runtime_handlers: handlers.collect(),
            features: Some(RuntimeFeatures {
                supplemental_groups_policy: true,
                user_namespaces_host_network: false,
                mount_options: true,
            }),
        })
    }

    async fn runtime_config(&self, _: Request<RuntimeConfigRequest>) -> Reply<RuntimeConfigResponse> {
        // kubelet asks this as it starts, and its cadvisor looks for the socket only once, a moment later.
        self.crio_socket.claim().await;
        let driver = match self.pods.node.cgroups.driver {
            Driver::Cgroupfs => CgroupDriver::Cgroupfs,
            Driver::Systemd => CgroupDriver::Systemd,
        };
        reply(RuntimeConfigResponse { linux: Some(LinuxRuntimeConfiguration { cgroup_driver: driver.into() }) })
    }

    async fn update_runtime_config(
        &self,
        request: Request<UpdateRuntimeConfigRequest>,
    ) -> Reply<UpdateRuntimeConfigResponse> {
        let network = request.into_inner().runtime_config.and_then(|config| config.network_config).unwrap_or_default();
        tracing::info!(pod_cidr = network.pod_cidr, "kubelet has set the pod CIDR");
        self.pods.node.cni.set_pod_cidr(network.pod_cidr).await?;
        reply(UpdateRuntimeConfigResponse {})
    }

    async fn run_pod_sandbox(&self, request: Request<RunPodSandboxRequest>) -> Reply<RunPodSandboxResponse> {
        let id = self.run_sandbox(request.into_inner()).await?;
        reply(RunPodSandboxResponse { pod_sandbox_id: id.to_string() })
    }

    async fn stop_pod_sandbox(&self, request: Request<StopPodSandboxRequest>) -> Reply<StopPodSandboxResponse> {
        self.stop_sandbox(&request.get_ref().pod_sandbox_id).await?;
        reply(StopPodSandboxResponse {})
    }

    async fn remove_pod_sandbox(&self, request: Request<RemovePodSandboxRequest>) -> Reply<RemovePodSandboxResponse> {
        self.remove_sandbox(&request.get_ref().pod_sandbox_id).await?;
        reply(RemovePodSandboxResponse {})
    }

    async fn pod_sandbox_status(&self, request: Request<PodSandboxStatusRequest>) -> Reply<PodSandboxStatusResponse> {
        let sandbox = self.pods.sandbox(&request.get_ref().pod_sandbox_id)?;
        let info = if request.get_ref().verbose { info::of_sandbox(sandbox.clone()).await? } else { BTreeMap::new() };
        reply(PodSandboxStatusResponse {
            status: Some(sandboxes::status(&sandbox)),
            info,
            containers_statuses: admin::container_statuses(&sandbox),
            // With EventedPLEG on, a timestamp makes kubelet use these statuses in place of listing the containers. It
            // then misses the pod's earlier sandboxes, and reports a running pod as Pending while a sidecar restarts.
            timestamp: 0,
        })
    }

    async fn list_pod_sandbox(&self, request: Request<ListPodSandboxRequest>) -> Reply<ListPodSandboxResponse> {
        reply(ListPodSandboxResponse { items: self.sandboxes(request.into_inner().filter) })
    }

    type StreamPodSandboxesStream = Batches<StreamPodSandboxesResponse>;

    async fn stream_pod_sandboxes(
        &self,
        request: Request<StreamPodSandboxesRequest>,
    ) -> Reply<Self::StreamPodSandboxesStream> {
        reply_in_batches(self.sandboxes(request.into_inner().filter), |pod_sandboxes| StreamPodSandboxesResponse {
            pod_sandboxes,
        })
    }

    async fn update_pod_sandbox_resources(
        &self,
        request: Request<UpdatePodSandboxResourcesRequest>,
    ) -> Reply<UpdatePodSandboxResourcesResponse> {
        let UpdatePodSandboxResourcesRequest { pod_sandbox_id, overhead, resources } = request.into_inner();
        self.pods.resize(&pod_sandbox_id, PodSize { overhead, resources }).await?;
        reply(UpdatePodSandboxResourcesResponse {})
    }

    async fn create_container(&self, request: Request<CreateContainerRequest>) -> Reply<CreateContainerResponse> {
        let id = self.create(request.into_inner()).await?;
        reply(CreateContainerResponse { container_id: id.to_string() })
    }

    async fn start_container(&self, request: Request<StartContainerRequest>) -> Reply<StartContainerResponse> {
        let container = self.pods.container(&request.get_ref().container_id)?;
        self.start(&container).await?;
        container.post_start.expect_from(client_of(&request));
        reply(StartContainerResponse {})
    }

    async fn stop_container(&self, request: Request<StopContainerRequest>) -> Reply<StopContainerResponse> {
        let request = request.get_ref();
        self.pods.stop_container(&request.container_id, seconds(request.timeout)).await?;
        reply(StopContainerResponse {})
    }

    async fn remove_container(&self, request: Request<RemoveContainerRequest>) -> Reply<RemoveContainerResponse> {
        self.pods.remove_container(&request.get_ref().container_id).await?;
        reply(RemoveContainerResponse {})
    }

    async fn container_status(&self, request: Request<ContainerStatusRequest>) -> Reply<ContainerStatusResponse> {
        let container = self.pods.container(&request.get_ref().container_id)?;
        let status = Some(containers::status(&container)?);
        let info = if request.get_ref().verbose { info::of_container(container).await? } else { BTreeMap::new() };
        reply(ContainerStatusResponse { status, info })
    }

    async fn list_containers(&self, request: Request<ListContainersRequest>) -> Reply<ListContainersResponse> {
        reply(ListContainersResponse { containers: self.containers(request.into_inner().filter) })
    }

    type StreamContainersStream = Batches<StreamContainersResponse>;

    async fn stream_containers(
        &self,
        request: Request<StreamContainersRequest>,
    ) -> Reply<Self::StreamContainersStream> {
        reply_in_batches(self.containers(request.into_inner().filter), |containers| StreamContainersResponse {
            containers,
        })
    }

    async fn update_container_resources(
        &self,
        request: Request<UpdateContainerResourcesRequest>,
    ) -> Reply<UpdateContainerResourcesResponse> {
        let request = request.into_inner();
        self.pods.resize_container(&request.container_id, Resize::Asked(request.linux.unwrap_or_default())).await?;
        reply(UpdateContainerResourcesResponse {})
    }

    async fn reopen_container_log(
        &self,
        request: Request<ReopenContainerLogRequest>,
    ) -> Reply<ReopenContainerLogResponse> {
        self.pods.container(&request.get_ref().container_id)?.reopen_log().await?;
        reply(ReopenContainerLogResponse {})
    }

    async fn exec_sync(&self, request: Request<ExecSyncRequest>) -> Reply<ExecSyncResponse> {
        let client = client_of(&request);
        let ExecSyncRequest { container_id, cmd, timeout } = request.into_inner();
        let container = self.pods.container(&container_id)?;
        let limit = Some(seconds(timeout)).filter(|limit| !limit.is_zero());
        if limit.is_none() && container.is_post_start(client, &cmd) {
            return reply(self.run_post_start(&container, cmd).await?);
        }
        reply(container.exec_sync(cmd, limit).await?)
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<ExecResponse> {
        reply(ExecResponse { url: self.exec_url(request.into_inner())? })
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Reply<AttachResponse> {
        reply(AttachResponse { url: self.attach_url(request.into_inner())? })
    }

    async fn port_forward(&self, request: Request<PortForwardRequest>) -> Reply<PortForwardResponse> {
        reply(PortForwardResponse { url: self.port_forward_url(request.into_inner())? })
    }

    async fn container_stats(&self, request: Request<ContainerStatsRequest>) -> Reply<ContainerStatsResponse> {
        reply(ContainerStatsResponse {
            stats: Some(self.pods.container(&request.get_ref().container_id)?.stats().await?),
        })
    }

    async fn list_container_stats(
        &self,
        request: Request<ListContainerStatsRequest>,
    ) -> Reply<ListContainerStatsResponse> {
        reply(ListContainerStatsResponse { stats: self.containers_stats(request.into_inner().filter).await? })
    }

    type StreamContainerStatsStream = Batches<StreamContainerStatsResponse>;

    async fn stream_container_stats(
        &self,
        request: Request<StreamContainerStatsRequest>,
    ) -> Reply<Self::StreamContainerStatsStream> {
        let stats = self.containers_stats(request.into_inner().filter).await?;
        reply_in_batches(stats, |container_stats| StreamContainerStatsResponse { container_stats })
    }

    async fn pod_sandbox_stats(&self, request: Request<PodSandboxStatsRequest>) -> Reply<PodSandboxStatsResponse> {
        let sandbox = self.pods.sandbox(&request.get_ref().pod_sandbox_id)?;
        sandbox.ensure_ready()?;
        reply(PodSandboxStatsResponse { stats: Some(stats::of_sandbox(&sandbox).await?) })
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: Request<ListPodSandboxStatsRequest>,
    ) -> Reply<ListPodSandboxStatsResponse> {
        reply(ListPodSandboxStatsResponse { stats: self.sandbox_stats(request.into_inner().filter).await? })
    }

    type StreamPodSandboxStatsStream = Batches<StreamPodSandboxStatsResponse>;

    async fn stream_pod_sandbox_stats(
        &self,
        request: Request<StreamPodSandboxStatsRequest>,
    ) -> Reply<Self::StreamPodSandboxStatsStream> {
        let stats = self.sandbox_stats(request.into_inner().filter).await?;
        reply_in_batches(stats, |pod_sandbox_stats| StreamPodSandboxStatsResponse { pod_sandbox_stats })
    }

    async fn list_metric_descriptors(
        &self,
        _: Request<ListMetricDescriptorsRequest>,
    ) -> Reply<ListMetricDescriptorsResponse> {
        reply(ListMetricDescriptorsResponse { descriptors: metrics::descriptors() })
    }

    async fn list_pod_sandbox_metrics(
        &self,
        _: Request<ListPodSandboxMetricsRequest>,
    ) -> Reply<ListPodSandboxMetricsResponse> {
        reply(ListPodSandboxMetricsResponse { pod_metrics: metrics::of_all(&self.pods).await? })
    }

    type StreamPodSandboxMetricsStream = Batches<StreamPodSandboxMetricsResponse>;

    async fn stream_pod_sandbox_metrics(
        &self,
        _: Request<StreamPodSandboxMetricsRequest>,
    ) -> Reply<Self::StreamPodSandboxMetricsStream> {
        let all = metrics::of_all(&self.pods).await?;
        reply_in_batches(all, |pod_sandbox_metrics| StreamPodSandboxMetricsResponse { pod_sandbox_metrics })
    }

    type GetContainerEventsStream = changes::Events;

    async fn get_container_events(&self, _: Request<GetEventsRequest>) -> Reply<Self::GetContainerEventsStream> {
        reply(changes::follow(self.pods.clone()))
    }
}
