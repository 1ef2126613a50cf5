//! What a sandbox is made of.

use std::fs;
use std::os::unix::fs::MetadataExt;

use belay_lab::api::NamespaceMode;
use belay_lab::census::Kind;
use belay_lab::prelude::*;
use belay_lab::process::{Process, send};

use crate::{in_pod, part};

/// The processes that the node has gained.
async fn new_processes(belay: &Daemon) -> Result<Vec<u32>> {
    let census = belay.census().await?.beyond(&belay.baseline);
    census.names(Kind::Process).map(|name| Ok(name.split(' ').next().unwrap().parse()?)).collect()
}

#[test]
fn a_sandbox_has_its_own_namespaces_and_one_process() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let hostname = sh("uname -n").await?;
        let id = belay.run(&pod("web")).await?;
        for kind in ["net", "ipc", "uts"] {
            assert_ne!(part(&belay, &id, kind).metadata()?.ino(), fs::metadata(format!("/proc/self/ns/{kind}"))?.ino());
        }
        assert_eq!(in_pod(&belay, &id, "uname -n").await?, "web");
        assert_eq!(sh("uname -n").await?, hostname);
        assert!(in_pod(&belay, &id, "ip -o link show lo").await?.contains(",UP"));
        assert_eq!(sh(format!("stat -fc %T {:?}", part(&belay, &id, "shm"))).await?, "tmpfs");
        assert_eq!(part(&belay, &id, "shm").metadata()?.mode() & 0o7777, 0o1777);
        let has_only_init = async || (new_processes(&belay).await?.len() == 1).then_some(()).context("not one process");
        eventually(has_only_init).await?;
        belay.sweep_clean().await
    })
}

#[test]
fn a_pod_in_the_nodes_namespaces_pins_none_and_calls_no_plugin() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let mut config = pod("agent").host_network();
        config.namespaces().set_ipc(NamespaceMode::Node);
        config.namespaces().set_pid(NamespaceMode::Node);
        let id = belay.run(&config).await?;
        let options = belay.status(&id).await?.linux.unwrap().namespaces.unwrap().options.unwrap();
        assert_eq!(&options, config.namespaces());
        assert!(part(&belay, &id, "resolv.conf").exists());
        assert!(["net", "ipc", "pid"].iter().all(|kind| !part(&belay, &id, kind).exists()));
        belay.sweep_clean().await?;
        assert!(node.cni.events().is_empty());
        Ok(())
    })
}

#[test]
fn a_shared_pid_namespace_has_an_init_that_reaps_and_whose_death_is_noticed() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let id = belay.run(&pod("web").shared_pid()).await?;
        let pin = part(&belay, &id, "pid");
        let namespace = pin.metadata()?.ino();
        let is_member = |pid: &u32| fs::metadata(format!("/proc/{pid}/ns/pid")).is_ok_and(|its| its.ino() == namespace);
        let members: Vec<u32> = Process::all().into_iter().map(|process| process.pid).filter(is_member).collect();
        let [init] = members[..] else { bail!("the namespace holds {members:?}") };

        sh(format!("nsenter --pid={pin:?} sh -c 'sleep 3600 >/dev/null 2>&1 &'")).await?;
        let orphan = Process::all().into_iter().find(|process| process.parent == init).context("no orphan")?.pid;
        send(orphan, nix::sys::signal::SIGKILL)?;
        eventually(async || Process::read(orphan).is_none().then_some(()).context("a zombie stays")).await?;
        assert!(belay.is_ready(&id).await?);

        send(init, nix::sys::signal::SIGKILL)?;
        eventually(async || (!belay.is_ready(&id).await?).then_some(()).context("it is ready without its init"))
            .await?;
        belay.sweep_clean().await
    })
}

#[test]
fn sysctls_are_set_in_the_pod_and_any_user_may_bind_low_ports_and_ping() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let read = "cd /proc/sys; echo $(cat net/ipv4/{ip_unprivileged_port_start,ping_group_range} \
                    net/core/somaxconn kernel/shm_rmid_forced)";
        let on_the_node = sh(read).await?;
        let usual = belay.run(&pod("usual")).await?;
        assert!(in_pod(&belay, &usual, read).await?.starts_with("0 0 2147483647 "));

        let tuned = pod("tuned")
            .sysctl("net.ipv4.ip_unprivileged_port_start", "500")
            .sysctl("net.ipv4.ping_group_range", "7 9")
            .sysctl("net/core/somaxconn", "77")
            .sysctl("kernel.shm_rmid_forced", "1")
            .sysctl("net.ipv4.conf.eth0.arp_ignore", "2");
        let tuned = belay.run(&tuned).await?;
        assert_eq!(in_pod(&belay, &tuned, read).await?, "500 7 9 77 1");
        assert_eq!(in_pod(&belay, &tuned, "cat /proc/sys/net/ipv4/conf/eth0/arp_ignore").await?, "2");
        assert_eq!(sh(read).await?, on_the_node);

        belay.run(&pod("typo").sysctl("net.core.no_such_thing", "1")).await.failed(&["net.core.no_such_thing"])?;
        belay.run(&pod("word").sysctl("net.core.somaxconn", "many")).await.failed(&["net.core.somaxconn"])?;
        let absent = "net.ipv4.conf.eth7.arp_ignore";
        belay.run(&pod("absent").sysctl(absent, "2")).await.refused(Code::InvalidArgument, &[absent])?;
        assert_eq!(belay.list().await?.len(), 2);
        belay.sweep_clean().await
    })
}

#[test]
fn a_pods_sysctl_wins_over_a_cni_plugins() {
    on_node(async |node| {
        let tuning =
            json!({"type": "tuning", "sysctl": {"net.ipv4.ip_forward": "0", "net.ipv4.tcp_fin_timeout": "77"}});
        node.cni.install(&Network::bridge("lab", "10.88.0.0/24").then(tuning))?;
        let belay = node.belay().await?;
        let mut mapped = pod("mapped").sysctl("net.ipv4.ping_group_range", "7 9");
        let ids = vec![api::IdMapping { host_id: 100_000, container_id: 0, length: 65_536 }];
        mapped.namespaces().userns_options = Some(api::UserNamespace { mode: 0, uids: ids.clone(), gids: ids });
        // The node sees the pod's groups under its own numbers.
        for (config, groups) in [(pod("plain"), "0 2147483647"), (mapped, "100007 100009")] {
            let id = belay.run(&config.sysctl("net.ipv4.ip_forward", "1")).await?;
            let read = "cd /proc/sys/net; echo $(cat ipv4/ip_forward ipv4/tcp_fin_timeout ipv4/ping_group_range)";
            assert_eq!(in_pod(&belay, &id, read).await?, format!("1 77 {groups}"));
        }
        belay.sweep_clean().await
    })
}

#[test]
fn resolv_conf_is_what_was_asked_for_or_else_the_nodes() {
    on_node(async |node| {
        fs::write("/etc/resolv.conf", "nameserver 192.0.2.53\n")?;
        let belay = node.belay().await?;
        let dns = pod("web").dns(
            &["10.96.0.10", "fd00::a"],
            &["shop.svc.cluster.local", "cluster.local"],
            &["ndots:5", "edns0"],
        );
        let text = fs::read_to_string(part(&belay, &belay.run(&dns).await?, "resolv.conf"))?;
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort();
        let search = "search shop.svc.cluster.local cluster.local";
        assert_eq!(lines, ["nameserver 10.96.0.10", "nameserver fd00::a", "options ndots:5 edns0", search]);

        let plain = belay.run(&pod("plain")).await?;
        assert_eq!(fs::read_to_string(part(&belay, &plain, "resolv.conf"))?, "nameserver 192.0.2.53\n");
        belay.sweep_clean().await
    })
}
