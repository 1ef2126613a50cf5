//! A device plugin that gives kubelet one device, by its CDI name.

use std::path::Path;

use anyhow::Result;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::net::UnixListener;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};

use self::api::device_plugin_server::{DevicePlugin, DevicePluginServer};
use self::api::registration_client::RegistrationClient;
use self::api::{Allocation, Allocations, CdiDevice, Device, Devices, Nothing, Plugin};

#[allow(clippy::all)]
mod api {
    tonic::include_proto!("v1beta1");
}

/// kubelet uses this directory whatever its root is.
const SOCKETS: &str = "/var/lib/kubelet/device-plugins";

struct OneDevice {
    cdi_name: String,
}

/// Registers with a running kubelet, and serves until the test ends.
pub async fn serve_device(resource: &str, cdi_name: &str) -> Result<()> {
    let endpoint = "lab.sock";
    let listener = UnixListener::bind(Path::new(SOCKETS).join(endpoint))?;
    let connections = stream::unfold(listener, async |listener| {
        Some((listener.accept().await.map(|(connection, _)| connection), listener))
    });
    let service = DevicePluginServer::new(OneDevice { cdi_name: cdi_name.into() });
    tokio::spawn(Server::builder().add_service(service).serve_with_incoming(connections));
    let kubelet = Endpoint::try_from(format!("unix://{SOCKETS}/kubelet.sock"))?.connect().await?;
    let plugin = Plugin { version: "v1beta1".into(), endpoint: endpoint.into(), resource_name: resource.into() };
    RegistrationClient::new(kubelet).register(plugin).await?;
    Ok(())
}

#[tonic::async_trait]
impl DevicePlugin for OneDevice {
    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Result<Response<Nothing>, Status> {
        Ok(Response::new(Nothing {}))
    }

    type ListAndWatchStream = BoxStream<'static, Result<Devices, Status>>;

    async fn list_and_watch(&self, _: Request<Nothing>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let devices = Devices { devices: vec![Device { id: "0".into(), health: "Healthy".into() }] };
        // kubelet takes the end of the stream for the end of the plugin.
        Ok(Response::new(stream::iter([Ok(devices)]).chain(stream::pending()).boxed()))
    }

    async fn allocate(&self, _: Request<Nothing>) -> Result<Response<Allocations>, Status> {
        let cdi_devices = vec![CdiDevice { name: self.cdi_name.clone() }];
        Ok(Response::new(Allocations { containers: vec![Allocation { cdi_devices }] }))
    }
}
