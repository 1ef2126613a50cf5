//! Every version of every pod, from one watch: waits end on events, and no passing state is missed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::Method;
use serde_json::Value;
use tokio::sync::watch;

use super::{Client, Manifest};
use crate::api::PodSandboxConfig;
use crate::wait::time_limit;

const PODS: &str = "/api/v1/namespaces/default/pods";

#[derive(Default)]
struct Life {
    versions: Vec<Value>,
    ended: Option<Instant>,
}

type Lives = HashMap<String, Life>;

#[derive(Clone)]
pub struct Pods {
    client: Client,
    lives: watch::Receiver<Lives>,
}

impl Pods {
    pub(super) async fn follow(client: Client) -> Result<Self> {
        let mut since = text(&client.get(PODS).await?["metadata"]["resourceVersion"]);
        let (sender, lives) = watch::channel(Lives::new());
        let pods = Self { client: client.clone(), lives };
        tokio::spawn(async move { while record(&client, &mut since, &sender).await.is_ok() {} });
        Ok(pods)
    }

    pub async fn create(&self, manifest: &Manifest) -> Result<Pod> {
        Ok(self.handle(&self.client.post(PODS, &manifest.0).await?))
    }

    /// Creates a pod and waits until it is Ready.
    pub async fn run(&self, manifest: &Manifest) -> Result<Pod> {
        let pod = self.create(manifest).await?;
        pod.ready().await?;
        Ok(pod)
    }

    /// The pods that exist now, whoever made them.
    pub fn existing(&self) -> Vec<Pod> {
        let lives = self.lives.borrow();
        let living = lives.values().filter(|life| life.ended.is_none());
        living.filter_map(|life| life.versions.last()).map(|pod| self.handle(pod)).collect()
    }

    fn handle(&self, pod: &Value) -> Pod {
        let (name, uid) = (text(&pod["metadata"]["name"]), text(&pod["metadata"]["uid"]));
        Pod { name, uid, time_limit: time_limit() * 2, pods: self.clone() }
    }
}

async fn record(client: &Client, since: &mut String, lives: &watch::Sender<Lives>) -> Result<()> {
    let mut body = client.open(Method::GET, &format!("{PODS}?watch=true&resourceVersion={since}"), None).await?;
    let mut unread = Vec::new();
    while let Some(frame) = body.frame().await {
        unread.extend(frame?.into_data().unwrap_or_default());
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            let mut event: Value = serde_json::from_slice(unread.drain(..=end).as_slice())?;
            let pod = event["object"].take();
            let uid = pod["metadata"]["uid"].as_str().context("the watch failed")?.to_owned();
            *since = text(&pod["metadata"]["resourceVersion"]);
            lives.send_modify(|lives| {
                let life = lives.entry(uid).or_default();
                life.versions.push(pod);
                life.ended = (event["type"] == "DELETED").then(Instant::now);
            });
        }
    }
    Ok(())
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    /// The bound of each wait. kubelet's back-offs make it longer than the rig's usual one.
    pub time_limit: Duration,
    pods: Pods,
}

impl Pod {
    pub fn path(&self) -> String {
        format!("{PODS}/{}", self.name)
    }

    /// What kubelet would send for it.
    pub fn sandbox_config(&self) -> PodSandboxConfig {
        crate::request::pod(&self.name).annotation("kubernetes.io/config.source", "api").with(|config| {
            config.meta().namespace = "default".into();
            config.meta().uid = self.uid.clone();
        })
    }

    pub fn versions(&self) -> Vec<Value> {
        self.pods.lives.borrow().get(&self.uid).map(|life| life.versions.clone()).unwrap_or_default()
    }

    pub fn latest(&self) -> Value {
        let lives = self.pods.lives.borrow();
        lives.get(&self.uid).and_then(|life| life.versions.last().cloned()).unwrap_or_default()
    }

    /// The newest version of the pod that passes `test`, once there is one.
    pub async fn until(&self, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        self.wait(what, |life| life.versions.iter().rev().find(|pod| test(pod)).cloned()).await
    }

    pub async fn ready(&self) -> Result<Value> {
        self.until("Ready", Self::is_ready).await
    }

    pub fn is_ready(pod: &Value) -> bool {
        let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        conditions.filter(|condition| condition["type"] == "Ready").any(|condition| condition["status"] == "True")
    }

    /// Waits for the phase Succeeded or Failed.
    pub async fn finished(&self) -> Result<Value> {
        self.until("finished", |pod| matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))).await
    }

    /// When the pod left the API.
    pub async fn gone(&self) -> Result<Instant> {
        self.wait("gone", |life| life.ended).await
    }

    /// Deleted, and still in the API.
    pub fn is_terminating(&self) -> bool {
        let is_gone = self.pods.lives.borrow().get(&self.uid).is_some_and(|life| life.ended.is_some());
        !is_gone && self.latest()["metadata"]["deletionTimestamp"].is_string()
    }

    pub async fn delete(&self) -> Result<()> {
        self.pods.client.delete(&self.path()).await.map(drop)
    }

    /// Removes the object at once, without waiting for kubelet.
    pub async fn force_delete(&self) -> Result<()> {
        self.pods.client.delete(&format!("{}?gracePeriodSeconds=0", self.path())).await.map(drop)
    }

    /// The log of the container `main`.
    pub async fn log(&self) -> Result<String> {
        self.pods.client.text(&format!("{}/log?container=main", self.path())).await
    }

    async fn wait<T>(&self, what: &str, find: impl Fn(&Life) -> Option<T>) -> Result<T> {
        let mut lives = self.pods.lives.clone();
        let mut found = None;
        let arrival = lives.wait_for(|lives| {
            found = lives.get(&self.uid).and_then(&find);
            found.is_some()
        });
        drop(tokio::time::timeout(self.time_limit, arrival).await);
        found.with_context(|| format!("pod {} was never {what}: {}", self.name, self.latest()["status"]))
    }
}
