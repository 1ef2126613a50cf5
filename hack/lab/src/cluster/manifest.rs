//! Pod manifests, with short ways to vary them.

use std::path::Path;

use serde_json::{Value, json};

use super::NODE_NAME;

#[derive(Clone, Debug)]
pub struct Manifest(pub Value);

impl Manifest {
    /// The pod `default/NAME` on `NODE_NAME`. Its one container, `main`, idles until SIGTERM.
    pub fn new(name: &str, image: &str) -> Self {
        let main = json!({"name": "main", "image": image, "imagePullPolicy": "IfNotPresent"});
        let spec = json!({"nodeName": NODE_NAME, "containers": [main], "dnsPolicy": "Default"});
        let metadata = json!({"name": name, "namespace": "default"});
        Self(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).serving(":")
    }

    /// `main` runs this script.
    pub fn shell(self, script: &str) -> Self {
        self.main(json!({"command": ["sh", "-c", script]}))
    }

    /// `main` runs this script, then idles until SIGTERM.
    pub fn serving(self, script: &str) -> Self {
        self.shell(&format!("trap 'exit 0' TERM\n{script}\nsleep 86400 & wait"))
    }

    /// `main` runs this script, and is not restarted.
    pub fn once(self, script: &str) -> Self {
        self.shell(script).spec(json!({"restartPolicy": "Never"}))
    }

    pub fn spec(mut self, change: Value) -> Self {
        merge(&mut self.0["spec"], change);
        self
    }

    pub fn main(mut self, change: Value) -> Self {
        merge(&mut self.0["spec"]["containers"][0], change);
        self
    }

    /// Adds a container of `main`'s image to `containers` or `initContainers`.
    pub fn add(mut self, list: &str, name: &str, script: &str, change: Value) -> Self {
        let main = &self.0["spec"]["containers"][0];
        let mut container = json!({"name": name, "image": main["image"], "command": ["sh", "-c", script]});
        container["imagePullPolicy"] = main["imagePullPolicy"].clone();
        merge(&mut container, change);
        push(&mut self.0["spec"][list], container);
        self
    }

    /// Mounts a directory of the node at `/NAME` in `main`.
    pub fn host_path(mut self, name: &str, directory: &Path) -> Self {
        push(&mut self.0["spec"]["volumes"], json!({"name": name, "hostPath": {"path": directory}}));
        push(
            &mut self.0["spec"]["containers"][0]["volumeMounts"],
            json!({"name": name, "mountPath": format!("/{name}")}),
        );
        self
    }

    /// Gives `main` a `postStart` or a `preStop` hook.
    pub fn hook(self, kind: &str, script: &str) -> Self {
        self.main(json!({"lifecycle": {kind: {"exec": {"command": ["sh", "-c", script]}}}}))
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        absent => *absent = json!([item]),
    }
}

/// Objects merge key by key; anything else is replaced.
pub fn merge(target: &mut Value, change: Value) {
    match change {
        Value::Object(fields) if target.is_object() => {
            fields.into_iter().for_each(|(key, value)| merge(&mut target[key], value));
        }
        other => *target = other,
    }
}
