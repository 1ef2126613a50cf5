//! Kubernetes' HTTP API, as JSON values.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

use crate::wait::bounded;

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub(super) fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    pub async fn text(&self, path: &str) -> Result<String> {
        read(self.open(Method::GET, path, None).await?).await
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.ask(Method::GET, path, None).await
    }

    pub async fn post(&self, path: &str, object: &Value) -> Result<Value> {
        self.ask(Method::POST, path, Some(object)).await
    }

    /// A strategic merge patch.
    pub async fn patch(&self, path: &str, change: &Value) -> Result<Value> {
        self.ask(Method::PATCH, path, Some(change)).await
    }

    pub async fn delete(&self, path: &str) -> Result<Value> {
        self.ask(Method::DELETE, path, None).await
    }

    async fn ask(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        Ok(serde_json::from_str(&read(self.open(method, path, body).await?).await?)?)
    }

    pub(super) async fn open(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Incoming> {
        let stream = UnixStream::connect(&self.socket).await.context("connecting to kubectl proxy")?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let kind = if method == Method::PATCH { "application/strategic-merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(&method).uri(path).header("host", "localhost");
        let body = Full::new(Bytes::from(body.map(Value::to_string).unwrap_or_default()));
        let response = bounded(path, sender.send_request(request.header("content-type", kind).body(body)?)).await??;
        let status = response.status();
        if !status.is_success() {
            bail!("{method} {path}: {status}: {}", read(response.into_body()).await?);
        }
        Ok(response.into_body())
    }
}

async fn read(body: Incoming) -> Result<String> {
    Ok(String::from_utf8_lossy(&bounded("an answer", body.collect()).await??.to_bytes()).into_owned())
}
