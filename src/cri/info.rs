//! The `info` of a verbose status, which crictl prints. Runbooks and agents read containerd's keys there, so those have
//! containerd's names and shapes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::admin;
use crate::base::error::Result;
use crate::container::Container;
use crate::host::cgroup::Driver;
use crate::host::namespace::Namespace;
use crate::host::quota;
use crate::image::Image;
use crate::lifecycle::Phase;
use crate::network::{INTERFACE, result};
use crate::node::Node;
use crate::pod::Sandbox;

/// Each value is JSON.
type Info = BTreeMap<String, String>;

const SNAPSHOTTER: &str = "overlayfs";

pub fn of_runtime(node: &Node) -> Info {
    let network = node.cni.latest();
    let info = json!({
        "root": node.layout.root,
        "state": node.layout.state,
        "cgroups": node.cgroups.layout(),
        "cgroupDriver": node.cgroups.driver,
        "ociRuntime": {"path": node.runtime.call.path, "version": node.runtime.version},
        "network": node.cni.health().ok(),
    });
    // Tools look for the default runtime's options under `runc`.
    let runtimes = node.handlers.usable().chain([("runc", &node.runtime.call)]).map(|(name, runtime)| {
        (name.to_owned(), json!({"options": runtime_options(&runtime.path, node.cgroups.driver)}))
    });
    let config = json!({
        "rootDir": node.layout.root,
        "stateDir": node.layout.state,
        "cni": {"confDir": node.cni.conf_dir, "binDirs": node.cni.bin_dirs},
        "containerd": {"defaultRuntimeName": "runc", "runtimes": Map::from_iter(runtimes)},
    });
    let networks = network.iter().map(|network| {
        let plugins =
            network.plugins.iter().map(|plugin| json!({"Network": plugin, "Source": json!(plugin).to_string()}));
        let config = json!({"Name": network.name, "CNIVersion": network.version, "Plugins": Value::from_iter(plugins)});
        json!({"Config": config, "IFName": INTERFACE})
    });
    let cni = json!({
        "PluginConfDir": node.cni.conf_dir,
        "PluginDirs": node.cni.bin_dirs,
        "Networks": Value::from_iter(networks),
    });
    let loaded = json!(network.map_or_else(|error| error.message, |_| "OK".into()));
    let keys = [("info", info), ("config", config), ("cniconfig", cni), ("lastCNILoadStatus", loaded)];
    keys.into_iter().map(|(key, value)| (key.into(), value.to_string())).collect()
}

pub async fn of_sandbox(sandbox: Arc<Sandbox>) -> Result<Info> {
    quota::STATS.run(move || Ok(describe_sandbox(&sandbox))).await
}

/// Blocks.
fn describe_sandbox(sandbox: &Sandbox) -> Info {
    let (phase, resized) = sandbox.read(|snapshot| (snapshot.phase, snapshot.resources.clone()));
    let config = &sandbox.record.config;
    let pins = sandbox.pins();
    let network_pin = pins.iter().find(|(namespace, _)| *namespace == Namespace::Net).map(|(_, pin)| pin);
    let namespaces = pins.iter().map(|(namespace, pin)| {
        json!({"type": if *namespace == Namespace::Net { "network" } else { namespace.name() }, "path": pin})
    });
    let cgroup = sandbox.parent().map(|parent| parent.container_cgroup(&sandbox.id).oci_path(&sandbox.id));
    let cni_result = sandbox.cni_result().map(|result| by_interface(&result::convert(&result, "1.0.0")));
    under_info(json!({
        "config": config,
        "resized": resized,
        "explanation": admin::explain(sandbox),
        "pid": sandbox.pid().unwrap_or(0),
        "processStatus": if phase == Phase::Ready { "running" } else { "deleted" },
        "netNamespaceClosed": network_pin.is_some() && phase == Phase::Stopped,
        "snapshotter": SNAPSHOTTER,
        "runtimeOptions": runtime_options(&sandbox.runtime().path, sandbox.node.cgroups.driver),
        // No container is run from it. It has what a pause container's spec would say of the pod.
        "runtimeSpec": {
            "hostname": config.hostname,
            "linux": {"namespaces": Value::from_iter(namespaces), "cgroupsPath": cgroup},
        },
        "cniResult": cni_result,
        "sandboxMetadata": {"Metadata": {
            "ID": sandbox.id,
            "NetNSPath": network_pin.map_or(Path::new(""), |pin| pin),
            "IP": sandbox.addresses_as_text().first().map_or("", |address| address),
        }},
    }))
}

pub async fn of_container(container: Arc<Container>) -> Result<Info> {
    quota::STATS
        .run(move || {
            let record = &container.record;
            let (config, spec) = container.config_and_spec();
            // The command and the environment go with the bundle, at the exit.
            let recorded = || {
                json!({
                    "metadata": record.metadata,
                    "image": record.image,
                    "labels": record.labels,
                    "annotations": record.annotations,
                    "mounts": record.mounts,
                    "linux": {"resources": record.resources},
                })
            };
            Ok(under_info(json!({
                "sandboxID": record.sandbox,
                "pid": container.pid().unwrap_or(0),
                "cgroup": Path::new("/").join(&record.cgroup.path),
                "ociRuntime": record.runtime.path,
                "snapshotKey": container.id,
                "snapshotter": SNAPSHOTTER,
                "writableLayer": container.files_dir().join("upper"),
                "runtimeOptions": runtime_options(&record.runtime.path, record.cgroup.driver),
                "config": config.unwrap_or_else(recorded),
                "runtimeSpec": spec,
            })))
        })
        .await
}

pub fn of_image(image: &Image) -> Info {
    under_info(json!({"config": image.config.without_file(), "imageSpec": image.config.as_file()}))
}

fn under_info(info: Value) -> Info {
    [("info".into(), info.to_string())].into()
}

fn runtime_options(program: &Path, driver: Driver) -> Value {
    let is_systemd = driver == Driver::Systemd;
    // containerd spells these one way in a container's info, and the other in its config.
    json!({"binary_name": program, "BinaryName": program, "systemd_cgroup": is_systemd, "SystemdCgroup": is_systemd})
}

/// A CNI result, as containerd rearranges it.
fn by_interface(result: &Value) -> Value {
    let list = |key: &str| result[key].as_array().into_iter().flatten();
    let mut interfaces = Map::new();
    for interface in list("interfaces") {
        let entry =
            json!({"IPConfigs": [], "Mac": interface["mac"], "Sandbox": interface["sandbox"].as_str().unwrap_or("")});
        interfaces.insert(interface["name"].as_str().unwrap_or_default().into(), entry);
    }
    for ip in list("ips") {
        let name = ip["interface"].as_u64().and_then(|index| result["interfaces"][index as usize]["name"].as_str());
        let interface = interfaces.entry(name.unwrap_or(INTERFACE)).or_insert_with(|| json!({"IPConfigs": []}));
        let address = ip["address"].as_str().and_then(|address| address.split('/').next());
        if let Some(configs) = interface["IPConfigs"].as_array_mut() {
            configs.push(json!({"IP": address, "Gateway": ip["gateway"].as_str().unwrap_or("")}));
        }
    }
    json!({"Interfaces": interfaces, "DNS": [result["dns"]], "Routes": result["routes"]})
}
