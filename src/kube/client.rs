//! An HTTP client for the API server, made from a kubeconfig.

use std::path::Path;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use hyper::Uri;
use hyper::header::{HeaderValue, USER_AGENT};
use hyper_openssl::client::legacy::{HttpsLayer, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioExecutor;
use kube::client::{AuthError, ConfigExt};
use openssl::ssl::{SslVerifyMode, SslVersion};
use openssl::x509::verify::X509VerifyFlags;
use tokio::sync::Mutex;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};

use super::kubeconfig::Kubeconfig;
use crate::base::connect::{set_server_name, tunnel};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::text::excerpt;
use crate::format_err;

const TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(3);

/// Reads the kubeconfig and the credential, and returns a client with its server's URL. The first request opens the
/// connection.
pub async fn load(kubeconfig: &Kubeconfig, idle_connections: usize) -> Result<(kube::Client, String)> {
    // Loading may run a credential plugin, which cannot be interrupted. Ones that hang must not pile up.
    static LOADING: Mutex<()> = Mutex::const_new(());

    let kubeconfig = kubeconfig.clone();
    let path = crate::host::blocking(move || kubeconfig.locate()).await?;
    let doing = format!("load kubeconfig {}", path.display());
    let loaded = bounded(async {
        let turn = LOADING.lock().await;
        tokio::task::spawn_blocking(move || {
            let _turn = turn;
            build(&path, idle_connections)
        })
        .await?
    });
    loaded.await.context(doing)
}

/// kube's stock client would log every failed try, retry by itself, and never notice a peer that has vanished.
fn build(path: &Path, idle_connections: usize) -> Result<(kube::Client, String)> {
    let kubeconfig = kube::config::Kubeconfig::read_from(path).map_err(|problem| match problem {
        kube::config::KubeconfigError::ReadConfig(cause, _) => Error::from(cause),
        // The parser quotes the lines around a mistake, and they may hold a key.
        other => format_err!(Invalid, "{}", other.to_string().lines().next().unwrap_or_default()),
    })?;
    let proxy_url = proxy_url(&kubeconfig);
    let mut config = kube::Config::try_from(kubeconfig)?;
    config.headers.push((USER_AGENT, HeaderValue::from_static(concat!("belay/", env!("CARGO_PKG_VERSION")))));
    let proxy = proxy_url.map(|url| parse_proxy(url, &config.cluster_url)).transpose()?;

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    let tls = tls(&config)?;
    // As in kubelet, an https proxy is checked against the cluster's authority.
    let to_proxy = tls.layer(tcp.clone());
    let open = service_fn(move |server: Uri| match &proxy {
        None => tcp.clone().oneshot(server).map_ok(MaybeHttpsStream::Http).err_into::<BoxError>().boxed(),
        Some(proxy) => tunnel(to_proxy.clone(), proxy, server),
    });
    let https = tls.layer(open);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer().map_err(classify)?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(
            hyper_util::client::legacy::Client::builder(TokioExecutor::new())
                .pool_max_idle_per_host(idle_connections)
                .build(https),
        );
    Ok((kube::Client::new(service, ""), config.cluster_url.to_string()))
}

/// kube's own connector refuses a server at an IPv6 address, and an authority that is not a root. kubelet takes both.
fn tls(config: &kube::Config) -> Result<HttpsLayer> {
    let mut context = config.openssl_ssl_connector_builder()?;
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    if config.accept_invalid_certs {
        context.set_verify(SslVerifyMode::NONE);
    }
    let name = config.tls_server_name.clone().filter(|name| !name.is_empty());
    let mut layer = HttpsLayer::with_connector(context)?;
    layer.set_callback(move |ssl, server| {
        ssl.set_use_server_name_indication(false);
        ssl.set_verify_hostname(false);
        set_server_name(ssl, name.as_deref().or(server.host()).unwrap_or_default()).map(drop)
    });
    Ok(layer)
}

/// kube's own choice falls back on `HTTPS_PROXY`, which in belay's environment is meant for registries.
fn proxy_url(kubeconfig: &kube::config::Kubeconfig) -> Option<String> {
    let current = kubeconfig.contexts.iter().find(|one| Some(&one.name) == kubeconfig.current_context.as_ref())?;
    let wanted = &current.context.as_ref()?.cluster;
    let cluster = kubeconfig.clusters.iter().find(|one| one.name == *wanted)?.cluster.as_ref()?;
    cluster.proxy_url.clone().filter(|url| !url.is_empty())
}

fn parse_proxy(url: String, server: &Uri) -> Result<Intercept> {
    let is_known =
        |proxy: &Intercept| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    // The URL is not shown, since it may hold a password.
    let refusal = || format_err!(Invalid, "proxy-url must be an http, https or socks5 URL");
    Matcher::builder().all(url).build().intercept(server).filter(is_known).ok_or_else(refusal)
}

pub async fn bounded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(format_err!(TimedOut, "no answer in {} s", TIMEOUT.as_secs()));
    tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(late)
}

pub fn classify(problem: kube::Error) -> Error {
    match problem {
        kube::Error::Api(status) => match (status.code, status.message) {
            (401, _) => {
                format_err!(Precondition, "401 Unauthorized: the credential has expired or is not this cluster's")
            }
            (403, message) => format_err!(Denied, "403 Forbidden: {message}"),
            // A proxy's bare 404 says nothing about the object.
            (404, message) if status.reason == "NotFound" => format_err!(NotFound, "404 Not Found: {message}"),
            (code, message) => format_err!(Unavailable, "status {code}: {message}"),
        },
        kube::Error::Auth(cause) => credential_error(&cause),
        kube::Error::Service(cause) => match cause.downcast_ref() {
            Some(cause) => credential_error(cause),
            None => Error::from(&*cause).with_kind(Kind::Unavailable),
        },
        other => other.into(),
    }
}

/// kube's own text for a failed credential plugin is a dump of its output, and stdout may hold a token.
fn credential_error(cause: &AuthError) -> Error {
    match cause {
        AuthError::AuthExecRun { cmd, out } => {
            format_err!(Other, "the credential plugin {cmd} ended with {}: {}", out.status, excerpt(&out.stderr))
        }
        other => Error::from(other),
    }
}
