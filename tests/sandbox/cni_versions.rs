//! The CNI configs and results that libcni takes.

use belay_lab::prelude::*;
use belay_lab::process::write_executable;

use crate::network_is;

#[test]
fn a_config_of_an_early_version_or_of_none_runs() {
    on_node(async |node| {
        let belay = node.belay().await?;
        for version in [json!("0.2.0"), json!("0.1.0"), json!(""), Value::Null] {
            let mut network = Network::default();
            network.0["cniVersion"] = version.clone();
            network.0.as_object_mut().context("an object")?.retain(|_, value| !value.is_null());
            node.cni.install(&network)?;
            let id = belay.run(&pod("web")).await.context(version)?;
            assert_eq!(belay.ip(&id).await?, node.cni.leases()[0].0.to_string());
            belay.sweep_clean().await?;
        }
        Ok(())
    });
}

#[test]
fn a_result_in_another_version_than_the_configs_is_converted() {
    on_node(async |node| {
        let belay = node.belay().await?;
        for (of_config, of_result) in [("1.0.0", "0.3.1"), ("0.4.0", "1.0.0"), ("1.0.0", "0.2.0")] {
            // As Multus answers with its delegate's result.
            let plugin = format!(
                "#!/bin/sh\n[ $CNI_COMMAND = ADD ] || exec \"${{0%/*}}/bridge\"\n\
                 jq '.cniVersion = \"{of_result}\"' | \"${{0%/*}}/bridge\""
            );
            write_executable(&node.cni.bin_dir.join("delegating"), &plugin)?;
            let mut network = Network::bridge("lab", "10.88.0.0/16").set("type", "delegating").portmap().gated();
            network.0["cniVersion"] = of_config.into();
            node.cni.install(&network)?;
            let id = belay.run(&pod("web")).await.context(of_result)?;
            let address = format!("{}/16", belay.ip(&id).await?);
            belay.remove(&id).await.context(of_result)?;
            let previous = node.cni.events_at("DEL:before").pop().context("no DEL")?.config()["prevResult"].take();
            assert_eq!((&previous["cniVersion"], &previous["ips"][0]["address"]), (&json!(of_config), &json!(address)));
            belay.clean().await?;
        }
        Ok(())
    });
}

#[test]
fn a_plugin_that_runs_host_local_in_its_agent_needs_none_on_the_node() {
    on_node(async |node| {
        node.cni.remove_plugin("host-local")?;
        let belay = node.launcher().start().await?;
        write_executable(&node.cni.bin_dir.join("antrea"), "#!/bin/sh")?;
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16"))?;
        network_is(&belay, false, &["host-local"]).await?;
        node.cni.install(&Network::bridge("lab", "10.88.0.0/16").set("type", "antrea"))?;
        network_is(&belay, true, &[]).await
    });
}

#[test]
fn a_template_is_filled_in_with_the_pod_cidr_unless_there_is_another_config() {
    on_node(async |node| {
        let template = node.dir.join("cni.template");
        let text = r#"{"name": "gce", "cniVersion": "1.0.0", "first": "{{.PodCIDR}}", "plugins": [{"type": "ptp", "ipam": {
            "type": "host-local", "dataDir": "/run/leases",
            "ranges": [{{range $i, $range := .PodCIDRRanges}}{{if $i}}, {{end}}[{"subnet": "{{$range}}"}]{{end}}],
            "routes": [{{range $i, $route := .Routes}}{{if $i}}, {{end}}{"dst": "{{$route}}"}{{end}}]}}]}"#;
        std::fs::write(&template, text)?;
        let belay = node.launcher().flag("--cni-conf-template", &template).start().await?;
        let set = async |pod_cidr: &str| {
            let network_config = Some(api::NetworkConfig { pod_cidr: pod_cidr.into() });
            let request =
                api::UpdateRuntimeConfigRequest { runtime_config: Some(api::RuntimeConfig { network_config }) };
            belay.runtime().update_runtime_config(request).await.map(drop)
        };
        let written = node.cni.conf_dir.join("10-belay-net.conflist");
        set("10.4.0.0/24").await?;
        assert!(!written.exists());

        std::fs::remove_file(node.cni.conf_file())?;
        set("10.4.0.0/24, fd04::/64").await?;
        let config: Value = serde_json::from_slice(&std::fs::read(&written)?)?;
        assert_eq!(config["first"], "10.4.0.0/24");
        assert_eq!(
            config["plugins"][0]["ipam"]["ranges"],
            json!([[{"subnet": "10.4.0.0/24"}], [{"subnet": "fd04::/64"}]])
        );
        assert_eq!(config["plugins"][0]["ipam"]["routes"], json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]));
        set("10.5.0.0/24").await?;
        assert_eq!(belay.ip(&belay.run(&pod("web")).await?).await?, "10.5.0.2");

        set("10.6.0.0\"").await.refused(Code::InvalidArgument, &["not a pod CIDR"])?;
        std::fs::write(&template, "{{.PodCIDR")?;
        set("10.6.0.0/24").await.refused(Code::InvalidArgument, &["cni.template"])?;
        belay.sweep().await
    });
}
