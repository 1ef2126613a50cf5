//! What the connections to registries and to the API server have in common.

use std::fmt::{Debug, Display};
use std::net::IpAddr;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use hyper::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use openssl::error::ErrorStack;
use openssl::ssl::SslRef;
use openssl::x509::verify::X509CheckFlags;
use tower::{BoxError, Service, ServiceExt};

/// As in Go, the proxy looks the name up under either scheme.
pub fn is_socks5(proxy: &Uri) -> bool {
    matches!(proxy.scheme_str(), Some("socks5" | "socks5h"))
}

/// Reaches `server` through a SOCKS5 or HTTP proxy, to which `connector` opens the connection.
pub fn tunnel<C>(connector: C, proxy: &Intercept, server: Uri) -> BoxFuture<'static, Result<C::Response, BoxError>>
where
    C: Service<Uri, Future: Send, Response: Read + Write + Send + Unpin> + Send + 'static,
    C::Error: Into<BoxError> + Display + Debug + Send + Sync,
{
    if is_socks5(proxy.uri()) {
        let mut tunnel = SocksV5::new(proxy.uri().clone(), connector);
        if let Some((user, password)) = proxy.raw_auth() {
            tunnel = tunnel.with_auth(user.into(), password.into());
        }
        tunnel.oneshot(server).err_into().boxed()
    } else {
        let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        tunnel.oneshot(server).err_into().boxed()
    }
}

/// Makes a handshake ask for `host`, and accept only a certificate for it. Returns the name as a certificate has it.
pub fn set_server_name<'a>(ssl: &mut SslRef, host: &'a str) -> Result<&'a str, ErrorStack> {
    let name = host.trim_matches(['[', ']', '.']);
    ssl.param_mut().set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
    if let Ok(address) = name.parse::<IpAddr>() {
        ssl.param_mut().set_ip(address)?;
    } else {
        ssl.set_hostname(name)?;
        ssl.param_mut().set_host(name)?;
    }
    Ok(name)
}
