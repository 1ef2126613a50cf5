//! What the commands show of a deferred DEL.

use belay_lab::prelude::*;

use crate::{holds_lease, json_of, plain_network, says};

#[test]
fn every_command_shows_a_deferred_del_with_what_it_really_keeps() {
    on_node(async |node| {
        node.cni.install(&plain_network().gated().portmap().gated())?;
        let belay = node.launcher().del_hold("0").flag("--metrics-address", "127.0.0.1:9464").start().await?;
        let mut ids = Vec::new();
        // The plugin that gave the address fails, a later one fails, and the first fails after it has freed the address.
        for (name, point, plugin) in [("a", "before", "bridge"), ("b", "before", "portmap"), ("c", "after", "bridge")] {
            let id = belay.run(&pod(name).port(8080 + ids.len() as i32, 80)).await?;
            let fault = node.cni.hold_for(name, &format!("DEL:{point}"));
            fault.answer(&format!("[[ $0 != *{plugin} ]] || fail 'the agent is away'"));
            belay.remove(&id).await?;
            ids.push((id, fault));
        }
        let leaks =
            async |name| anyhow::Ok(json_of(format!("belay explain {name}"), 0).await?["mayHaveLeaked"].clone());
        let rest = |plugin| format!("any rules, routes or records of gated-{plugin}");
        assert_eq!(leaks("a").await?, json!(["address 10.88.0.2", rest("bridge")]));
        assert_eq!(leaks("b").await?, json!(["host port 8081/tcp", rest("portmap")]));
        assert_eq!(leaks("c").await?, json!([rest("bridge")]));

        for (line, code, words) in [
            ("belay pods", 0, &["del-deferred", "shop/c", "the agent is away"][..]),
            ("belay explain a", 0, &["DEL deferred", "has been removed", "the agent is away"]),
            ("belay doctor | grep teardowns || :", 0, &["warning", "deferred for shop/a", "shop/c"]),
            ("belay abandon --all", 1, &["shop/a", "shop/c", "the agent is away", "--yes"]),
        ] {
            let said = says(format!("{line} 2>&1"), code, words).await?;
            assert!(said.contains("10.88.0.2") && !said.contains("10.88.0.3") && !said.contains("10.88.0.4"), "{said}");
        }
        let series = ["belay_cni_dels_deferred 3", "belay_cni_debts 3", r#"belay_sandboxes{phase="del-deferred"} 3"#];
        says("curl -s http://127.0.0.1:9464/metrics", 0, &series).await?;
        belay.stop(&belay.run(&pod("stopped")).await?).await?;
        says("belay audit --fix", 0, &[]).await?;
        assert!(holds_lease(node, &ids[0].0), "the audit freed an address whose DEL is still retried");

        let after = json_of("belay abandon a --yes", 0).await?;
        assert_eq!((&after["pod"]["phase"], &after["abandoned"]["addresses"]), (&json!("gone"), &json!(["10.88.0.2"])));
        assert_eq!(json_of("belay abandon b --yes", 0).await?["abandoned"]["addresses"], json!([]));
        drop(ids);
        belay.no_deferred_del_is_left().await?;
        says("belay audit --fix", 0, &["10.88.0.2", "Freed 1 of 1"]).await?;
        says("belay doctor | grep teardowns || :", 0, &["none fails"]).await.map(drop)
    })
}

#[test]
fn abandon_sends_no_del_beside_a_namesake_and_all_spares_one_that_only_waits() {
    on_node(async |node| {
        node.cni.install(&plain_network().gated())?;
        let belay = node.belay().await?;
        let old = belay.run(&pod("db-0")).await?;
        let new = belay.run(&pod("db-0").with(|pod| pod.meta().uid = "second".into())).await?;
        belay.stop(&old).await?;
        says("belay pods", 0, &["del-deferred", &format!("until sandbox {new:.13}")]).await?;
        assert_eq!(json_of("belay explain db-0", 0).await?["pod"]["id"], new);
        says("belay audit --fix", 0, &[]).await?;
        says("belay abandon --all --yes", 0, &["No sandbox has"]).await?;
        says("belay abandon db-0 --yes", 0, &["no last try", "given up"]).await?;
        assert!(node.cni.events_at("DEL:before").is_empty() && holds_lease(node, &old) && belay.is_ready(&new).await?);
        Ok(())
    })
}

#[test]
fn doctor_warns_of_a_running_pod_whose_plugin_is_gone() {
    on_node(async |node| {
        node.cni.install(&node.cni.add_plugin(plain_network(), "mesh")?)?;
        let belay = node.belay().await?;
        belay.run(&pod("meshed")).await?;
        node.cni.install(&plain_network())?;
        belay.run(&pod("plain")).await?;
        let check = "belay doctor | grep teardowns || :";
        says(check, 0, &["none fails"]).await?;
        node.cni.remove_plugin("mesh")?;
        assert!(!says(check, 0, &["warning", "shop/meshed (mesh)"]).await?.contains("shop/plain"));
        Ok(())
    })
}

#[test]
fn an_address_is_not_named_that_a_hidden_delegate_has_freed() {
    on_node(async |node| {
        // The plugin's config does not show the network that it passes its calls on to.
        let delegate = json!({"cniVersion": "1.0.0", "name": "inner", "type": "bridge", "ipam": {"type": "host-local", "subnet": "10.66.0.0/24"}});
        node.cni.install(&Network(
            json!({"cniVersion": "1.0.0", "name": "outer", "plugins": [{"type": "gated-bridge"}]}),
        ))?;
        let _delegation =
            ["ADD:before", "DEL:before"].map(|point| node.cni.script(point, &format!("config='{delegate}'")));
        let belay = node.launcher().del_hold("0").start().await?;
        let id = belay.run(&pod("web")).await?;
        assert_eq!(belay.ip(&id).await?, "10.66.0.2");
        let _del = node.cni.fail("DEL:after", "the second network is away");
        belay.remove(&id).await?;
        assert!(!says("belay pods", 0, &["del-deferred"]).await?.contains("10.66.0.2"));
        Ok(())
    })
}
