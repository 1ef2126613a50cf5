//! Runtime handlers.

use belay_lab::api::StatusRequest;
use belay_lab::prelude::*;
use belay_lab::process::{which, write_executable};

#[test]
fn a_pod_keeps_its_handler_and_arguments_when_the_settings_change() {
    on_node(async |node| {
        let (wrapper, calls, file) = (node.dir.join("vendor-runtime"), node.dir.join("calls"), node.dir.join("config"));
        let runc = which("runc").context("no runc")?;
        let script =
            format!("#!/bin/sh\n[ \"$1\" = --version ] || {{ echo \"$1\" >>{calls:?}; shift; }}\nexec {runc:?} \"$@\"");
        write_executable(&wrapper, &script)?;
        std::fs::write(&file, format!("[runtime-handler.vendor]\npath = {wrapper:?}\nargs = ['--mode=a b,$c']"))?;
        let mut belay = node.launcher().flag("--config", &file).start().await?;
        let image = belay.pull_busybox(node).await?;
        let config = pod("web").host_network();
        let id = belay.with_handler("vendor").run(&config).await?;
        belay.with_handler("runc").run(&config).await.refused(Code::AlreadyExists, &["another config"])?;

        std::fs::write(&file, "")?;
        belay.crash().await?;
        assert_eq!(belay.status(&id).await?.runtime_handler, "vendor");
        assert_eq!(belay.list().await?[0].runtime_handler, "vendor");
        let app = belay.launch(&id, &config, &container("app", &image)).await?;
        assert_eq!(belay.shell_in(&app, "echo works").await?, "works");
        // create, start and exec
        assert_eq!(std::fs::read_to_string(&calls)?, "--mode=a b,$c\n".repeat(3));
        let refused = belay.with_handler("vendor").run(&pod("next")).await;
        refused.refused(Code::InvalidArgument, &["\"vendor\" is unknown", "[\"crun\", \"runc\"]"])?;
        belay.sweep_clean().await
    })
}

#[test]
fn crun_and_runc_are_handlers_whichever_is_the_default() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        for name in ["crun", "runc"] {
            let config = pod(name).host_network();
            let id = belay.with_handler(name).run(&config).await?;
            let missing = container("app", &image).command(&["absent"]);
            let error = belay.launch(&id, &config, &missing).await.err().context("it started")?;
            ensure!(format!("{error:#}").contains(&format!("{name} create failed")), "{error:#}");
        }
        belay.sweep_clean().await
    })
}

#[test]
fn status_lists_the_usable_handlers_and_an_unusable_one_harms_only_its_own_pods() {
    on_node(async |node| {
        let belay = node.launcher().gvisor().arg("--runtime-handler=nvidia=/absent").start().await?;
        let listed = belay.runtime().status(StatusRequest::default()).await?.into_inner().runtime_handlers;
        let listed = listed.iter().map(|one| (&*one.name, one.features.is_some_and(|has| has.user_namespaces)));
        assert_eq!(Vec::from_iter(listed), [("", true), ("crun", true), ("gvisor", false), ("runc", true)]);
        let refused = belay.with_handler("nvidia").run(&pod("gpu")).await;
        refused.refused(Code::FailedPrecondition, &["\"nvidia\"", "/absent: not installed"])?;
        belay.clean().await
    })
}

#[test]
fn gvisor_cannot_be_the_default() {
    on_node(async |node| {
        let said = node.launcher().oci_runtime("runsc").refusal().await?;
        assert!(said.contains("gVisor can only be a runtime-handler"), "{said}");
        Ok(())
    })
}
