//! Validators, required plugins, and what the node forbids.

use belay_lab::nri::api::*;
use belay_lab::nri::plugin;
use belay_lab::prelude::*;
use belay_lab::rig::{Rig, idle};

use crate::{adjusting, patient, variable};

#[test]
fn a_validator_sees_who_changed_what_and_its_refusal_or_its_loss_fails_the_create() {
    on_node(async |node| {
        let rig = Rig::new(node, patient(node).flag("--nri-reject", "hooks").start().await?).await?;
        let (adjuster, validator) = (plugin("10-a").start().await?, plugin("90-check").validating().start().await?);
        adjuster.answer("CreateContainer", adjusting(|asked| asked.env.push(variable("MODE", "a"))));
        let web = rig.pod().await?;
        let id = web.create(&idle("first")).await?;
        let asked: ValidationRequest = validator.latest("ValidateContainerAdjustment")?;
        assert_eq!(asked.adjustment.unwrap_or_default().env, [variable("MODE", "a")]);
        assert_eq!(asked.owners.unwrap_or_default().by_container[&id].entries[&6].by_key["MODE"], "10-a");
        assert!(!asked.container.unwrap_or_default().env.contains(&"MODE=a".into()), "it gets the original");

        validator
            .answer("ValidateContainerAdjustment", ValidationResponse { reject: true, reason: "not signed".into() });
        web.create(&idle("app")).await.failed(&["90-check", "not signed"])?;
        let mut held = validator.hold("ValidateContainerAdjustment");
        let create = web.create(&idle("app"));
        held.reached().await?;
        drop(validator);
        create.await.failed(&["90-check", "dropped"])?;

        let hooks =
            Hooks { poststop: vec![Hook { path: "/bin/true".into(), ..Default::default() }], ..Default::default() };
        adjuster.answer("CreateContainer", adjusting(|asked| asked.hooks = Some(hooks)));
        web.create(&idle("app")).await.failed(&["10-a", "nri-reject has hooks"])?;
        rig.sweep().await?;
        adjuster.knows_of_nothing().await
    })
}

#[test]
fn no_container_is_created_without_the_answer_of_a_plugin_that_it_needs() {
    on_node(async |node| {
        let launcher = node.launcher().flag("--nri-required-plugin", "cpus");
        let rig =
            Rig::new(node, launcher.flag("--nri-tolerate-missing-annotation", "bootstrap").start().await?).await?;
        let web = rig.pod().await?;
        web.create(&idle("app")).await.refused(Code::Unavailable, &["required NRI plugin", "cpus", "not connected"])?;
        rig.pod_of(pod("plugin").host_network().annotation("bootstrap", "true")).await?.launch(&idle("app")).await?;

        let cpus = plugin("10-cpus").start().await?;
        let key = "required-plugins.noderesource.dev/container.trainer";
        let training = rig.pod_of(pod("training").host_network().annotation(key, "[gpus]")).await?;
        training.create(&idle("app")).await?;
        training.create(&idle("trainer")).await.failed(&["gpus", "not connected"])?;

        let mut hang = cpus.hold("CreateContainer");
        web.create(&idle("app")).await.failed(&["required NRI plugin 10-cpus did not answer"])?;
        hang.reached().await?;
        rig.belay.sweep_clean().await
    })
}
