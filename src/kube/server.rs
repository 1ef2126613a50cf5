//! The few questions that belay puts to the API server, and the few fields of the answers that it reads.

use std::time::Duration;

use futures_util::{AsyncBufReadExt, Stream, StreamExt};
use hyper::Request;
use hyper::header::{ACCEPT, CONTENT_TYPE};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::{self, bounded, classify};
use super::kubeconfig::Access;
use super::pod::{PodRef, is_name};
use crate::base::error::{Context, Error, Kind, Result};
use crate::ensure;

const NODE_USER_PREFIX: &str = "system:node:";
const JSON: &str = "application/json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub resource_version: String,
    pub deletion_timestamp: Option<String>,
}

#[derive(Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    image: String,
    image_pull_policy: String,
}

#[derive(Deserialize)]
struct Volume {
    image: Option<ImageVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ImageVolume {
    reference: String,
    pull_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
}

#[derive(Deserialize)]
pub struct PodList {
    pub metadata: Metadata,
    pub items: Option<Vec<Pod>>,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
pub enum Event {
    Added(Pod),
    Modified(Pod),
    Deleted(Pod),
    Error(Box<kube::core::Status>),
}

pub enum Lookup<T> {
    Found(T),
    NotFound,
    Forbidden,
}

impl Pod {
    /// Those that kubelet may pull, in the order in which it needs them.
    pub fn images(self) -> Vec<String> {
        let PodSpec { init_containers, containers, volumes, .. } = self.spec;
        let volumes = volumes.into_iter().filter_map(|volume| volume.image).map(|one| (one.reference, one.pull_policy));
        let containers = init_containers.into_iter().chain(containers).map(|one| (one.image, one.image_pull_policy));
        volumes.chain(containers).filter(|(_, policy)| policy != "Never").map(|(image, _)| image).collect()
    }

    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }
}

pub struct Server {
    client: kube::Client,
    url: String,
    node_name: String,
}

impl Server {
    /// Reads the kubeconfig anew. For questions that need no node's name.
    pub async fn open(access: &Access, idle_connections: usize) -> Result<Self> {
        let (client, url) = client::load(&access.kubeconfig, idle_connections).await?;
        Ok(Self { client, url, node_name: String::new() })
    }

    /// Also settles the node's name.
    pub async fn connect(access: &Access) -> Result<Self> {
        let mut server = Self::open(access, usize::MAX).await?;
        let name = match &access.node_name {
            Some(name) => name.clone(),
            None => server.node_of_credential().await?.map_or_else(crate::host::hostname, Ok)?,
        };
        // kubelet does the same to its host name and to --hostname-override.
        let name = name.trim().to_lowercase();
        ensure!(is_name(&name), Invalid, "--node-name {name:?} cannot be the name of a node");
        server.node_name = name;
        Ok(server)
    }

    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// The node's unfinished pods. With no resource version asked for, the list is consistent.
    pub async fn list(&self) -> Result<PodList> {
        let answer = self.ask(get(&self.pods_url(), METADATA_LIST)?).await;
        answer.map_err(|problem| self.explain(problem))
    }

    /// Changes to that list. A pod that finishes leaves it, and so arrives as deleted.
    pub async fn watch(&self, since: &str, limit: Duration) -> Result<impl Stream<Item = Result<Event>> + use<>> {
        let url = format!("{}&watch=true&resourceVersion={since}&timeoutSeconds={}", self.pods_url(), limit.as_secs());
        let request = get(&url, METADATA)?;
        let body = bounded(async { self.client.request_stream(request).await.map_err(classify) }).await;
        let lines = body.map_err(|problem| self.explain(problem))?.lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    pub async fn pod(&self, pod: &PodRef) -> Result<Lookup<Pod>> {
        self.look_up(&format!("/api/v1/namespaces/{}/pods/{}", pod.namespace, pod.name)).await
    }

    pub async fn credential_is_the_nodes(&self) -> Result<bool> {
        Ok(self.node_of_credential().await?.is_some_and(|name| name == self.node_name))
    }

    /// `None` if the credential is not a node's, or the server will not say.
    async fn node_of_credential(&self) -> Result<Option<String>> {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let request = Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews").header(CONTENT_TYPE, JSON);
        let review = match self.ask::<Value>(request.body(review.to_string().into_bytes())?).await {
            Err(Error { kind: Kind::NotFound | Kind::Denied, .. }) => return Ok(None),
            answer => answer.with_context(|| format!("ask {} whose credential this is", self.url))?,
        };
        let user = review["status"]["userInfo"]["username"].as_str();
        Ok(user.and_then(|user| user.strip_prefix(NODE_USER_PREFIX)).map(String::from))
    }

    /// Updates the Event of this name, or creates it if it is new or has expired. A deleted namespace takes no
    /// Events, which is no fault.
    pub async fn save_event(&self, namespace: &str, name: &str, event: &Value, is_new: bool) -> Result<()> {
        let events = format!("/api/v1/namespaces/{namespace}/events");
        let body = event.to_string().into_bytes();
        let save = async {
            if !is_new {
                let patch = Request::patch(format!("{events}/{name}")).header(CONTENT_TYPE, MERGE_PATCH);
                match self.ask::<Value>(patch.body(body.clone())?).await {
                    Err(Error { kind: Kind::NotFound, .. }) => {}
                    answer => return answer.map(drop),
                }
            }
            let post = Request::post(&events).header(CONTENT_TYPE, JSON).body(body)?;
            bounded(async {
                match self.client.request_text(post).await {
                    Err(kube::Error::Api(status)) if is_namespace_deleted(&status) => Ok(()),
                    answer => answer.map(drop).map_err(classify),
                }
            })
            .await
        };
        save.await.with_context(|| format!("post to {}", self.url))
    }

    /// Found if a live kubelet on this machine reports as the node. An error if the node is known to be another machine,
    /// which is what a kubeconfig and a name that were both copied from elsewhere look like.
    pub async fn own_node(&self) -> Result<Lookup<()>> {
        let name = &self.node_name;
        let status = match self.look_up::<Value>(&format!("/api/v1/nodes/{name}")).await? {
            Lookup::Found(mut node) => node["status"].take(),
            Lookup::NotFound => return Ok(Lookup::NotFound),
            Lookup::Forbidden => return Ok(Lookup::Forbidden),
        };
        let theirs = status["nodeInfo"]["bootID"].as_str().unwrap_or_default();
        ensure!(
            theirs.is_empty() || theirs == crate::host::boot_id()?,
            Precondition,
            "node {name:?} reports another boot id than this machine's; check --node-name, and that kubelet runs"
        );
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let is_silent = conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "Unknown");
        Ok(if theirs.is_empty() || is_silent { Lookup::NotFound } else { Lookup::Found(()) })
    }

    fn pods_url(&self) -> String {
        let unfinished = "status.phase!%3DSucceeded,status.phase!%3DFailed";
        format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{},{unfinished}", self.node_name)
    }

    async fn look_up<T: DeserializeOwned>(&self, url: &str) -> Result<Lookup<T>> {
        match self.ask(get(url, JSON)?).await {
            Ok(object) => Ok(Lookup::Found(object)),
            Err(Error { kind: Kind::NotFound, .. }) => Ok(Lookup::NotFound),
            Err(Error { kind: Kind::Denied, .. }) => Ok(Lookup::Forbidden),
            Err(problem) => Err(problem.within(format_args!("ask {}", self.url))),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request<Vec<u8>>) -> Result<T> {
        let text = bounded(async { self.client.request_text(request).await.map_err(classify) }).await?;
        serde_json::from_str(&text).context("read the answer")
    }

    fn explain(&self, mut problem: Error) -> Error {
        if problem.kind == Kind::Denied {
            problem.message += "; check --node-name, and that the credential may list and watch that node's pods";
        }
        problem.within(format_args!("ask {} for the pods of node {:?}", self.url, self.node_name))
    }
}

fn is_namespace_deleted(status: &kube::core::Status) -> bool {
    status.details.as_ref().is_some_and(|details| {
        let is_gone = status.reason == "NotFound" && details.kind == "namespaces";
        is_gone || details.causes.iter().any(|cause| cause.reason == "NamespaceTerminating")
    })
}

fn get(url: &str, accept: &str) -> Result<Request<Vec<u8>>> {
    Ok(Request::get(url).header(ACCEPT, accept).body(Vec::new())?)
}
