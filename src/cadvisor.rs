//! What kubelet's cadvisor asks of CRI-O, so that its series have the names of pods and containers.
//!
//! cadvisor never uses the CRI socket. It knows containerd and CRI-O, each at a fixed path. CRI-O's protocol is the smaller.
//!
//! A kubelet whose CRI endpoint is CRI-O's path also takes disk usage from cadvisor, and no longer from CRI. Only such a
//! kubelet is told where the files are, since any other would walk them for nothing.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use crate::base::error::Result;
use crate::container::Container;
use crate::host::{fs, quota};
use crate::pod::{Pods, Sandbox};

pub const NAME_LABEL: &str = "io.kubernetes.container.name";

/// A container or a sandbox, as cadvisor reads it.
#[derive(Serialize)]
pub struct Description {
    pub name: String,
    /// cadvisor asks again for as long as this is 0.
    pub pid: i32,
    pub image: String,
    pub created_time: i64,
    pub labels: BTreeMap<String, String>,
}

impl Description {
    pub fn of_container(container: &Container) -> Self {
        let record = &container.record;
        Self {
            name: container.id.to_string(),
            pid: container.pid().unwrap_or(0),
            image: record.image_name.clone(),
            created_time: record.created_at,
            labels: record.labels.clone(),
        }
    }

    /// Blocks.
    pub fn of_sandbox(sandbox: &Sandbox) -> Self {
        let mut labels = sandbox.record.config.labels.clone();
        // cadvisor reads network counters only for a container of this name.
        labels.insert(NAME_LABEL.into(), "POD".into());
        Self {
            name: sandbox.id.to_string(),
            pid: sandbox.pid().unwrap_or(0),
            // Dashboards often select with `image!=""`.
            image: "none".into(),
            created_time: sandbox.record.created_at,
            labels,
        }
    }
}

/// Answers one request: cadvisor asks once for each container, so an idle connection would only hold a descriptor.
pub async fn serve(connection: UnixStream, pods: Arc<Pods>, measures_files: bool) {
    // The socket's mode says the same, but a mode can be changed by mistake.
    let is_root = connection.peer_cred().is_ok_and(|peer| peer.uid() == 0);
    let service = service_fn(move |request: Request<Incoming>| {
        let pods = pods.clone();
        async move {
            let path = request.uri().path().to_owned();
            let look_up = quota::STATS.run(move || look_up(&path, &pods, measures_files));
            let (status, body) = match is_root && request.method() == Method::GET {
                true if let Ok(Some(found)) = look_up.await => (StatusCode::OK, found.to_string()),
                _ if !is_root => (StatusCode::FORBIDDEN, "only root may use this socket\n".into()),
                _ => (StatusCode::NOT_FOUND, NOT_FOUND.into()),
            };
            Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap_or_default())
        }
    });
    let _ = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(connection), service).await;
}

const NOT_FOUND: &str = "not found; this is belay, which answers CRI and cadvisor's GET /info and GET /containers/ID\n";

/// Blocks.
fn look_up(path: &str, pods: &Pods, measures_files: bool) -> Result<Option<Value>> {
    let root = &pods.node.layout.root;
    let Some(id) = path.strip_prefix("/containers/") else {
        // cadvisor measures no files for a storage driver that it does not know.
        let (driver, root) = if measures_files { ("overlay", &**root) } else { ("belay", Path::new("")) };
        return Ok((path == "/info").then(|| json!({"storage_driver": driver, "storage_root": root})));
    };
    let (mut described, files): (_, PathBuf) = match pods.container(id) {
        Ok(container) => (json!(Description::of_container(&container)), container.files_dir()),
        Err(_) => (json!(Description::of_sandbox(&*pods.sandbox(id)?)), root.join("no-files/diff")),
    };
    if measures_files {
        // A sandbox has no files, and cadvisor complains of a directory that is missing.
        fs::make_dir(&root.join("no-files/diff"), 0o700)?;
        described["root"] = json!(files.parent().filter(|_| files.ends_with("diff")));
    }
    Ok(Some(described))
}
