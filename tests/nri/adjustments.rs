//! What plugins change in a container that is being created.

use belay_lab::nri::api::*;
use belay_lab::nri::plugin;
use belay_lab::prelude::*;
use belay_lab::request::owned;
use belay_lab::rig::{idle, script};

use crate::{adjusting, shares, shares_of, start, variable};

#[test]
fn every_kind_of_adjustment_reaches_the_container_and_is_explained() {
    on_node(async |node| {
        let device = json!({"name": "0", "containerEdits": {"env": ["GPU=0"]}});
        std::fs::create_dir_all("/etc/cdi")?;
        std::fs::write(
            "/etc/cdi/lab.json",
            json!({"cdiVersion": "0.6.0", "kind": "lab.test/gpu", "devices": [device]}).to_string(),
        )?;
        let mut rig = start(node).await?;
        let dir = rig.volume("echo given > file").await?.display().to_string();
        let (first, second) = (plugin("10-a").start().await?, plugin("20-b").start().await?);
        let hook = |name: &str| {
            let args = owned(&["sh", "-c", &format!("echo {name} >> {dir}/hooks")]);
            Some(Hooks {
                create_runtime: vec![Hook { path: "/bin/sh".into(), args, ..Default::default() }],
                ..Default::default()
            })
        };
        let text = "two\nlines, $(a) \"ü\"";
        first.answer(
            "CreateContainer",
            adjusting(|asked| {
                asked.env = vec![variable("TEXT", text), variable("-UNWANTED", "")];
                asked.args = owned(&["sleep", "777"]);
                asked.annotations.insert("tier".into(), "gold".into());
                let options = owned(&["rbind", "ro"]);
                asked.mounts.push(Mount {
                    destination: "/given".into(),
                    r#type: "bind".into(),
                    source: dir.clone(),
                    options,
                });
                asked.hooks = hook("a");
            }),
        );
        second.answer(
            "CreateContainer",
            adjusting(|asked| {
                asked.cdi_devices.push(CdiDevice { name: "lab.test/gpu=0".into() });
                asked.rlimits.push(Rlimit { r#type: "RLIMIT_NOFILE".into(), soft: 321, hard: 654 });
                asked.hooks = hook("b");
                let linux = asked.linux.get_or_insert_default();
                let zero = LinuxDevice {
                    path: "/dev/card".into(),
                    r#type: "c".into(),
                    major: 1,
                    minor: 5,
                    ..Default::default()
                };
                linux.devices.push(zero);
                linux.sysctl.insert("net.ipv4.ip_default_ttl".into(), "33".into());
                (linux.resources, linux.oom_score_adj) = (Some(shares(300)), Some(900));
            }),
        );
        let web = rig.pod_of(pod("web")).await?;
        let id = web.launch(&idle("app").env("UNWANTED", "1")).await?;
        let seen = second.latest::<EventRequest>("CreateContainer")?.container.context("no container")?;
        assert_eq!((seen.args, &*seen.annotations["tier"]), (owned(&["sleep", "777"]), "gold"));
        let facts = [
            ("printf %s \"$TEXT\"", text),
            ("echo ${UNWANTED-gone} $GPU", "gone 0"),
            ("tr '\\0' + </proc/1/cmdline", "sleep+777+"),
            ("cat /given/file /given/hooks; ! touch /given/new 2>/dev/null", "given\na\nb"),
            ("head -c 3 /dev/card | wc -c", "3"),
            ("echo $(grep 'open files' /proc/1/limits)", "Max open files 321 654 files"),
            ("cat /proc/sys/net/ipv4/ip_default_ttl /proc/1/oom_score_adj", "33\n900"),
        ];
        rig.belay.crash().await?;
        for (script, expected) in facts {
            assert_eq!(rig.shell_in(&id, script).await?, expected);
        }
        assert_eq!(shares_of(&rig, &id).await?, 300);
        let explained = rig.belay.tool(&format!("explain {}", web.id)).await?;
        for words in ["10-a", "variable TEXT", "variable UNWANTED (removed)", "20-b", "device /dev/card", "cpu-shares"]
        {
            assert!(explained.contains(words), "{words:?} is not in {explained}");
        }
        assert!(!explained.contains("lines"), "a value may be a secret");
        rig.belay.sweep_clean().await
    })
}

#[test]
fn a_second_claim_fails_the_create_unless_it_removes_the_first() {
    on_node(async |node| {
        let rig = start(node).await?;
        let (first, second) = (plugin("10-a").start().await?, plugin("20-b").start().await?);
        let web = rig.pod().await?;
        let claims: [(fn(&mut ContainerAdjustment), _); 3] = [
            (|asked| asked.args = owned(&["true"]), "arguments"),
            (|asked| asked.linux.get_or_insert_default().resources = Some(shares(8)), "cpu-shares"),
            (|asked| asked.env.push(variable("MODE", "a")), "variable MODE"),
        ];
        for (claim, what) in claims {
            [&first, &second].iter().for_each(|plugin| plugin.answer("CreateContainer", adjusting(claim)));
            web.create(&idle("app")).await.failed(&["20-b", what, "the plugin 10-a has set too"])?;
        }
        second.answer(
            "CreateContainer",
            adjusting(|asked| asked.env = vec![variable("MODE", "b"), variable("-MODE", "")]),
        );
        assert_eq!(web.output(&script("echo $MODE")).await?, "b");
        rig.sweep().await?;
        first.knows_of_nothing().await
    })
}

#[test]
fn what_belay_cannot_do_or_relies_on_is_refused_by_name() {
    on_node(async |node| {
        let (rig, plugin) = (start(node).await?, plugin("10-a").start().await?);
        let web = rig.pod().await?;
        let cases: [(fn(&mut LinuxContainerAdjustment), _); 6] = [
            (|asked| asked.cgroups_path = "/elsewhere".into(), "cgroup path"),
            (|asked| asked.namespaces.push(LinuxNamespace { r#type: "-pid".into(), path: "".into() }), "namespaces"),
            (|asked| asked.rdt = Some(Unsupported {}), "RDT"),
            (|asked| asked.scheduler = Some(Unsupported {}), "scheduler"),
            (|asked| asked.resources.get_or_insert_default().blockio_class = Some("slow".into()), "block I/O class"),
            (
                |asked| {
                    asked.devices.push(LinuxDevice { path: "/dev/a".into(), r#type: "?".into(), ..Default::default() })
                },
                "/dev/a",
            ),
        ];
        for (change, cause) in cases {
            plugin.answer("CreateContainer", adjusting(|asked| change(asked.linux.get_or_insert_default())));
            web.create(&idle("app")).await.failed(&["10-a", cause])?;
        }
        plugin.answer("CreateContainer", adjusting(|asked| asked.env.push(variable("A=B", ""))));
        web.create(&idle("app")).await.failed(&["10-a", "not the name of a variable"])?;
        assert_eq!(rig.list_containers().await?, []);
        rig.sweep().await?;
        plugin.knows_of_nothing().await?;
        drop(plugin);
        rig.belay.clean().await
    })
}
