//! The default profile, the host's own, and none.

use belay_lab::api::security_profile::ProfileType;
use belay_lab::api::{ContainerConfig, SecurityProfile};
use belay_lab::prelude::*;
use belay_lab::rig::idle;

in_the_vm!(belay_lab::harness::on_node: the_default_profile_confines_and_is_loaded_again, a_local_profile_is_applied_or_refused, a_stop_ends_a_parser_that_hangs);

const LABELS: &str = "echo $(cat /proc/1/attr/current) / $(cat /proc/self/attr/current)";

fn profile(kind: ProfileType, name: &str) -> impl FnOnce(&mut ContainerConfig) {
    move |config| {
        let security = config.security();
        security.apparmor = Some(SecurityProfile { profile_type: kind.into(), localhost_ref: name.into() });
        // So that only AppArmor can stand in the way of a mount.
        security.capabilities.get_or_insert_default().add_capabilities.push("SYS_ADMIN".into());
    }
}

async fn the_default_profile_confines_and_is_loaded_again(node: &Node) -> Result<()> {
    const MOUNT: &str = "mount -t tmpfs tmpfs /tmp 2>/dev/null && echo mounted || echo denied";
    const CONFINED: &str = "belay-default (enforce) / belay-default (enforce)";
    let rig = crate::start(node, "crun").await?;
    let web = rig.pod().await?;
    let unspecified = web.launch(&idle("unspecified")).await?;
    assert_eq!(rig.belay.shell_in(&unspecified, LABELS).await?, CONFINED);
    rig.belay.stop_container(&unspecified, 600).await?;
    assert_eq!(rig.belay.exited(&unspecified).await?.exit_code, 0, "the profile lets SIGTERM in");

    sh("printf belay-default >/sys/kernel/security/apparmor/.remove").await?;
    let default = web.launch(&idle("default").with(profile(ProfileType::RuntimeDefault, ""))).await?;
    assert_eq!(rig.belay.shell_in(&default, &format!("{LABELS}; {MOUNT}")).await?, format!("{CONFINED}\ndenied"));

    let free = web.launch(&idle("free").with(profile(ProfileType::Unconfined, ""))).await?;
    // From Debian 13 on, crun has a profile that only gives it a name, and such a container inherits that.
    let found =
        rig.belay.shell_in(&free, &format!("{LABELS}; {MOUNT}")).await?.replace("crun (unconfined)", "unconfined");
    assert_eq!(found, "unconfined / unconfined\nmounted");

    // There the default profile is stacked on crun's for a container that may gain no privileges.
    let modest = web.launch(&idle("modest").with(|config| config.security().no_new_privs = true)).await?;
    rig.belay
        .shell_in(&modest, "grep -q belay-default /proc/1/attr/current && kill -0 1 && readlink /proc/1/exe")
        .await?;
    crate::end(rig).await
}

async fn a_local_profile_is_applied_or_refused(node: &Node) -> Result<()> {
    let rig = crate::start(node, "runc").await?;
    let web = rig.pod().await?;
    let config = idle("app").with(profile(ProfileType::Localhost, "lab-absent"));
    let create = web.create(&config).await;
    create.refused(Code::FailedPrecondition, &["lab-absent", "not loaded"])?;

    let text = "profile lab-local flags=(attach_disconnected) { file, signal, deny /tmp/secret w, }";
    sh(format!("apparmor_parser --replace <<<'{text}'")).await?;
    let id = web.launch(&idle("app").with(profile(ProfileType::Localhost, "lab-local"))).await?;
    let said =
        rig.belay.shell_in(&id, &format!("{LABELS}; touch /tmp/open /tmp/secret 2>/dev/null || ls /tmp")).await?;
    assert_eq!(said, "lab-local (enforce) / lab-local (enforce)\nopen");
    crate::end(rig).await
}

async fn a_stop_ends_a_parser_that_hangs(node: &Node) -> Result<()> {
    let bin = node.dir.join("bin");
    let reached = node.dir.join("reached");
    belay_lab::process::write_executable(
        &bin.join("apparmor_parser"),
        &format!("#!/bin/sh\ntouch {reached:?}; sleep 9999"),
    )?;
    let mut belay =
        node.launcher().env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH")?)).start().await?;
    let image = belay.pull_busybox(node).await?;
    let config = pod("web").host_network();
    let id = belay.run(&config).await?;
    let create = belay.create_container(&id, &config, &container("app", &image));
    eventually(async || Ok(std::fs::metadata(&reached)?)).await?;
    belay.stop(&id).await?;
    // The parser's own timeout would be `DeadlineExceeded`.
    create.await.refused(Code::Aborted, &[])?;
    belay.sweep_clean().await
}
