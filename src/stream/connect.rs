//! Reaching a port of a pod from outside.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};

use crate::base::error::{Context, Result};
use crate::format_err;
use crate::host::quota;
use crate::pod::Sandbox;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn connect(sandbox: Arc<Sandbox>, port: u16) -> Result<TcpStream> {
    sandbox.ensure_ready()?;
    let connect = async {
        match sandbox.read(|snapshot| snapshot.cni.addresses.first().copied()) {
            Some(address) if !sandbox.record.kernel().features().reachable_loopback => {
                Ok(TcpStream::connect((address, port)).await?)
            }
            _ => connect_to_loopback(sandbox.clone(), port).await,
        }
    };
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
    let connected = connected.unwrap_or_else(|_| Err(format_err!(TimedOut, "no answer within {CONNECT_TIMEOUT:?}")));
    connected.with_context(|| format!("connecting to port {port} of pod {}", sandbox.name()))
}

/// IPv4, and failing that IPv6.
async fn connect_to_loopback(sandbox: Arc<Sandbox>, port: u16) -> Result<TcpStream> {
    let make_sockets = move || sandbox.in_network(|| Ok((TcpSocket::new_v4()?, TcpSocket::new_v6().ok())));
    let (v4, v6) = quota::PORT_FORWARDS.run(make_sockets).await?;
    match (v4.connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await, v6) {
        (Err(error), Some(v6)) => {
            Ok(v6.connect(SocketAddr::from((Ipv6Addr::LOCALHOST, port))).await.map_err(|_| error)?)
        }
        (connected, _) => Ok(connected?),
    }
}
