//! Real plugins, and real traffic through what they set up.

use std::net::{IpAddr, SocketAddr};

use belay_lab::netns::{NODE, reaches};
use belay_lab::prelude::*;

use crate::part;

async fn addresses(belay: &Daemon, id: &str) -> Result<Vec<IpAddr>> {
    let network = belay.status(id).await?.network.context("no network status")?;
    let others = network.additional_ips.into_iter().map(|other| other.ip);
    [network.ip].into_iter().chain(others).map(|ip| Ok(ip.parse()?)).collect()
}

#[test]
fn two_pods_reach_each_other_over_both_families() {
    on_node(async |node| {
        node.cni
            .install(&Network::default().ranges(json!([[{"subnet": "10.88.0.0/24"}], [{"subnet": "fd88::/64"}]])))?;
        let mut belay = node.belay().await?;
        let (client, server) = (belay.run(&pod("client")), belay.run(&pod("server").port(8080, 80)));
        let client = client.await?;
        let server = server.await?;
        let ips = addresses(&belay, &server).await?;
        assert!(matches!(ips[..], [IpAddr::V4(_), IpAddr::V6(_)]), "{ips:?}");
        for &ip in &ips {
            reaches(part(&belay, &client, "net"), SocketAddr::new(ip, 80), part(&belay, &server, "net"), 80)?;
        }
        belay.crash().await?;
        assert_eq!(addresses(&belay, &server).await?, ips);
        belay.sweep_clean().await
    })
}

#[test]
fn a_published_port_leads_to_the_pod() {
    on_node(async |node| {
        node.cni.install(&Network::default().gated())?;
        let belay = node.belay().await?;
        let udp = api::Protocol::Udp.into();
        let dns = api::PortMapping { protocol: udp, container_port: 53, host_port: 5353, host_ip: "10.88.0.1".into() };
        let id = belay.run(&pod("web").port(8080, 80).port(0, 9090).with(|pod| pod.port_mappings.push(dns))).await?;
        reaches(NODE, "10.88.0.1:8080".parse()?, part(&belay, &id, "net"), 80)?;

        let mappings = node.cni.events_at("ADD:before")[1].config()["runtimeConfig"]["portMappings"].take();
        assert_eq!(mappings.as_array().map(Vec::len), Some(2), "{mappings}");
        assert_eq!(
            mappings[1],
            json!({"hostPort": 5353, "containerPort": 53, "protocol": "udp", "hostIP": "10.88.0.1"})
        );
        belay.sweep_clean().await
    })
}

#[test]
fn bandwidth_annotations_become_rate_limits() {
    on_node(async |node| {
        node.cni
            .install(&Network::default().then(json!({"type": "bandwidth", "capabilities": {"bandwidth": true}})))?;
        let belay = node.belay().await?;
        let limited = pod("web")
            .annotation("kubernetes.io/ingress-bandwidth", "10M")
            .annotation("kubernetes.io/egress-bandwidth", "2000k");
        belay.run(&limited).await?;
        let queues = sh("tc qdisc show").await?;
        assert!(queues.contains("rate 10Mbit") && queues.contains("rate 2Mbit"), "{queues}");
        belay.sweep_clean().await
    })
}

#[test]
fn each_plugin_gets_the_pods_name_the_result_so_far_and_only_what_it_declared() {
    on_node(async |node| {
        let capabilities = json!({"dns": true, "io.kubernetes.cri.pod-annotations": true, "portMappings": false});
        let tuning = json!({"type": "gated-tuning", "capabilities": capabilities, "unknown": {"kept": [1.5]}});
        node.cni.install(&Network::bridge("lab", "10.88.0.0/24").gated().then(tuning))?;
        let belay = node.belay().await?;
        let config =
            pod("web").port(8080, 80).annotation("team", "a;b=c").dns(&["10.96.0.10"], &["local"], &["ndots:5"]);
        let id = belay.run(&config).await?;

        let [bridge, tuning] = &node.cni.events_at("ADD:before")[..] else { bail!("not two ADDs") };
        let mut args: Vec<_> = bridge.cni_args().split(';').collect();
        args.sort();
        let infra = format!("K8S_POD_INFRA_CONTAINER_ID={id}");
        assert_eq!(
            args,
            ["IgnoreUnknown=1", &infra, "K8S_POD_NAME=web", "K8S_POD_NAMESPACE=shop", "K8S_POD_UID=uid-web"]
        );
        assert_eq!((&bridge.config()["runtimeConfig"], &bridge.config()["prevResult"]), (&Value::Null, &Value::Null));

        let input = tuning.config();
        assert_eq!((&input["name"], &input["cniVersion"]), (&json!("lab"), &json!("1.0.0")));
        assert_eq!(input["unknown"], json!({"kept": [1.5]}));
        assert_eq!(input["prevResult"]["ips"][0]["address"], format!("{}/24", belay.ip(&id).await?));
        let dns = json!({"servers": ["10.96.0.10"], "searches": ["local"], "options": ["ndots:5"]});
        assert_eq!(input["runtimeConfig"], json!({"dns": dns, "io.kubernetes.cri.pod-annotations": {"team": "a;b=c"}}));
        belay.sweep_clean().await
    })
}

#[test]
fn whatever_cni_version_can_be_added_can_be_deleted() {
    on_node(async |node| {
        let belay = node.belay().await?;
        // The installed plugins may predate 1.1.0.
        let _older = ["ADD:before", "DEL:before"].map(|point| node.cni.script(point, "config=${config/1.1.0/1.0.0}"));
        let _ready = node.cni.script("STATUS:before", "exit 0");
        for version in ["", "0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0", "9.9.9"] {
            let mut network = Network::bridge("lab", "10.88.0.0/24").gated();
            network.0["cniVersion"] = version.into();
            network.0.as_object_mut().unwrap().retain(|_, value| value != "");
            node.cni.install(&network)?;
            let run = belay.run(&pod("web")).await;
            if !("0.3.0"..="1.1.0").contains(&version) && run.is_err() {
                run.failed(&["cniVersion", version, "10-lab.conflist"])?;
                continue;
            }
            let id = run.context(version)?;
            assert_eq!(node.cni.leases(), [(belay.ip(&id).await?.parse()?, id.clone())], "{version}");
            belay.remove(&id).await?;
            let del = node.cni.events_at("DEL:before").pop().unwrap();
            assert_eq!(del.config()["prevResult"].is_object(), version >= "0.4.0", "{version}");
        }
        belay.clean().await
    })
}

/// Antrea, OVN-Kubernetes and others hand the ADD to an agent whose container has only this directory of the host's.
#[test]
fn an_agent_that_mounts_var_run_netns_can_enter_the_namespace_that_add_names() {
    on_node(async |node| {
        // As on a host without systemd.
        sh("mount --make-private /run").await?;
        let belay = node.belay().await?;
        sh("mkdir /run/agent; mount --rbind /var/run/netns /run/agent; mount --make-rslave /run/agent").await?;
        let id = belay.run(&pod("web")).await?;
        let add = &node.cni.events_at("ADD:before")[0];
        let name = add.netns().strip_prefix("/var/run/netns/").context("it is in another directory")?;
        let addresses = sh(format!("nsenter --net=/run/agent/{name} ip -o address")).await?;
        assert!(name.contains(&id) && addresses.contains(&belay.ip(&id).await?), "{name}: {addresses}");
        sh("umount --recursive /run/agent").await?;
        belay.sweep_clean().await
    })
}
