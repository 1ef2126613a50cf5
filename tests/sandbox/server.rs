//! The daemon itself: its socket, locks, settings and log.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use belay_lab::api::*;
use belay_lab::daemon::{Launcher, belay_binary};
use belay_lab::prelude::*;
use belay_lab::process::on_disposable_machine;

use crate::hang;

#[test]
fn what_kubelet_asks_at_its_start_is_answered() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let version = belay.version().await?;
        assert_eq!(
            (&*version.version, &*version.runtime_name, &*version.runtime_api_version),
            ("0.1.0", "belay", "v1")
        );
        assert_eq!(version.runtime_version, env!("CARGO_PKG_VERSION"));
        let conditions: Vec<_> = belay.conditions().await?.into_iter().map(|it| (it.r#type, it.status)).collect();
        assert!(["RuntimeReady", "NetworkReady"].iter().all(|&name| conditions.contains(&(name.into(), true))));

        let driver = if on_disposable_machine() { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs };
        let config = belay.runtime().runtime_config(RuntimeConfigRequest {}).await?.into_inner();
        assert_eq!(config.linux.context("no linux config")?.cgroup_driver(), driver);
        let network_config = Some(NetworkConfig { pod_cidr: "10.88.0.0/24".into() });
        let runtime_config = Some(RuntimeConfig { network_config });
        belay.runtime().update_runtime_config(UpdateRuntimeConfigRequest { runtime_config }).await?;

        let usage = belay.images().image_fs_info(ImageFsInfoRequest {}).await?.into_inner().image_filesystems.remove(0);
        assert!(usage.used_bytes.is_some() && usage.timestamp > 0);
        assert_eq!(fs::metadata(usage.fs_id.unwrap().mountpoint)?.dev(), belay.root.metadata()?.dev());
        assert!(belay.list_containers().await?.is_empty() && belay.list_images().await?.is_empty());
        Ok(())
    })
}

#[test]
fn only_root_can_use_the_socket_or_read_the_records_whatever_the_umask() {
    on_node(async |node| {
        let belay = node.launcher().through(&["sh", "-c", "umask 0; exec \"$@\"", "sh"]).start().await?;
        let socket = belay.socket.metadata()?;
        assert!(socket.file_type().is_socket());
        assert_eq!((socket.uid(), socket.mode() & 0o077), (0, 0));
        let id = belay.run(&pod("web").host_network()).await?;
        assert_eq!(belay.root.join(format!("pods/{id}.jsonl")).metadata()?.mode() & 0o077, 0);
        let writable = format!("find {:?} {:?} -xdev ! -type l -perm -o+w ! -perm -1000", belay.root, belay.state);
        assert_eq!(sh(writable).await?, "");
        belay.sweep_clean().await
    })
}

#[test]
fn a_second_daemon_on_the_same_root_socket_or_state_is_refused() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let id = belay.run(&pod("web")).await?;
        let flags = [("--root", &belay.root), ("--socket", &belay.socket), ("--state", &belay.state)];
        for (shared, path) in flags {
            let mut second = node.launcher();
            for (flag, _) in flags.iter().filter(|(flag, _)| *flag != shared) {
                second = second.flag(flag, node.dir.join(format!("second{flag}")));
            }
            let said = second.refusal().await.context(shared)?;
            assert!(said.contains("another belay") && said.contains(&*path.to_string_lossy()), "{shared}: {said}");
            assert!(Cri::new(&belay.socket).is_ready(&id).await?);
        }
        belay.sweep_clean().await
    })
}

#[test]
fn a_start_straight_after_sigkill_works_though_children_and_the_old_socket_remain() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/24").gated())?;
        let mut belay = node.belay().await?;
        belay.run(&pod("shared").shared_pid()).await?;
        for round in 0..5 {
            let _hung = hang(node, &belay, &pod(&format!("hung-{round}"))).await?;
            belay.kill().await?;
            assert!(belay.socket.exists());
            belay.start().await?;
        }
        belay.sweep_clean().await
    })
}

#[test]
fn a_file_in_the_sockets_place_is_not_deleted() {
    on_node(async |node| {
        let notes = node.dir.join("notes.txt");
        fs::write(&notes, "precious")?;
        let said = node.launcher().flag("--socket", &notes).refusal().await?;
        assert!(said.contains("notes.txt") && said.contains("socket"), "{said}");
        assert_eq!(fs::read_to_string(notes)?, "precious");
        Ok(())
    })
}

#[test]
fn the_config_file_sets_what_flags_do_and_a_flag_wins() {
    on_node(async |node| {
        let file = node.dir.join("belay.toml");
        let conf_dir = &node.cni.conf_dir;
        let bin_dir = &node.cni.bin_dir;
        let settings =
            format!("cni-conf-dir = {conf_dir:?}\r\ncni-bin-dir = [{bin_dir:?}]\r\nsocket = '/run/overruled.sock'");
        fs::write(&file, format!("\u{feff}# as Notepad saves it\r\n{settings}"))?;
        let bare = || Launcher::new(node, "belay", belay_binary()).arg("serve").flag("--config", &file);
        let mut launcher = bare().flag("--socket", "/run/belay/belay.sock");
        launcher.root = "/var/lib/belay".into();
        let mut belay = launcher.start().await?;
        let id = belay.run(&pod("web")).await?;
        assert!(fs::exists(format!("/var/lib/belay/pods/{id}.jsonl"))? && !fs::exists("/run/overruled.sock")?);
        belay.sweep_clean().await?;
        belay.terminate().await?;

        for (text, cause) in
            [("sockt = '/run/a'", "sockt"), ("\nroot = ", "line 2"), ("cgroup-driver = 'fs'", "cgroupfs")]
        {
            fs::write(&file, text)?;
            let said = bare().refusal().await?;
            assert!(said.contains("belay.toml") && said.contains(cause), "{text}: {said}");
        }
        Ok(())
    })
}

#[test]
fn every_log_line_about_a_pod_carries_its_namespace_name_and_id() {
    on_node(async |node| {
        let mut belay = node.launcher().del_hold("forever").flag("--log-format", "json").start().await?;
        let before = belay.log().len();
        let hung = hang(node, &belay, &pod("web-7")).await?;
        let del = node.cni.fail("DEL:before", "the agent is away");
        belay.stop(&hung.id).await.failed(&[])?;
        belay.crash().await?;
        belay.stop(&hung.id).await.failed(&[])?;
        del.open();
        belay.sweep_clean().await?;

        let log = belay.log();
        let id = &hung.id[..13];
        let about_it = |line: &&str| ["web-7", id, "the agent is away"].iter().any(|word| line.contains(word));
        let lines: Vec<_> = log[before..].lines().filter(about_it).collect();
        assert!(lines.iter().any(|line| line.contains("the agent is away")), "{log}");
        for line in lines {
            serde_json::from_str::<Value>(line)?;
            assert!(["shop", "web-7", id].iter().all(|word| line.contains(word)), "{line}");
        }
        Ok(())
    })
}

#[test]
fn the_demo_runs() {
    on_node(belay_programs::demo::show)
}
