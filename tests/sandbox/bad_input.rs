//! A bad request is refused by the name of its field, before anything is acquired.

use belay_lab::api::*;
use belay_lab::prelude::*;

fn bad_configs() -> Vec<(&'static str, PodSandboxConfig)> {
    let web = || pod("web");
    let mut bad = vec![("metadata", web().with(|pod| pod.metadata = None))];
    for text in ["", "a/../b", "a;K8S_POD_NAME=b", "a\nb", "a\0b"] {
        bad.push(("metadata.name", web().with(|pod| pod.meta().name = text.into())));
        bad.push(("metadata.namespace", web().with(|pod| pod.meta().namespace = text.into())));
        // crictl may leave the UID out.
        if !text.is_empty() {
            bad.push(("metadata.uid", web().with(|pod| pod.meta().uid = text.into())));
        }
    }
    for text in ["a\nb", "a\0b", &"a".repeat(65)] {
        bad.push(("hostname", web().with(|pod| pod.hostname = text.into())));
    }
    let host_ipc = web().with(|pod| pod.namespaces().set_ipc(NamespaceMode::Node));
    bad.extend([
        ("dns_config.servers", web().dns(&["10.0.0.1\nsearch evil"], &[], &[])),
        ("dns_config.searches", web().dns(&[], &["a\nnameserver 10.0.0.1"], &[])),
        ("dns_config.options", web().dns(&[], &[], &["ndots:5\rnameserver 10.0.0.1"])),
        ("cgroup_parent", web().cgroup_parent("/lab/../../elsewhere")),
        ("cgroup_parent", web().cgroup_parent("/lab/a\nb")),
        // Each of these is either private to the node or a name that no kernel has.
        ("sysctls", web().sysctl("vm.no_such_setting", "1")),
        ("sysctls", web().sysctl("net/../vm/no_such_setting", "1")),
        ("sysctls", web().host_network().sysctl("net.core.somaxconn", "77")),
        ("sysctls", host_ipc.sysctl("kernel.shm_rmid_forced", "1")),
        ("port_mappings", web().port(65536, 80)),
        ("port_mappings", web().port(-1, 80)),
        ("port_mappings", web().port(8080, 65536)),
        ("port_mappings", web().port(8080, 0)),
        ("port_mappings", web().port(8080, 80).with(|pod| pod.port_mappings[0].host_ip = "localhost".into())),
        ("port_mappings", web().port(8080, 80).with(|pod| pod.port_mappings[0].protocol = 9)),
        ("namespace_options", web().with(|pod| pod.namespaces().network = 9)),
        ("ingress-bandwidth", web().annotation("kubernetes.io/ingress-bandwidth", "fast")),
    ]);
    bad
}

#[test]
fn bad_fields_are_named_and_nothing_is_acquired() {
    on_node(async |node| {
        let belay = node.launcher().failpoints().start().await?;
        let effects = node.failpoints.events().len();
        let mut wrong = Vec::new();
        for (field, config) in bad_configs() {
            if let Err(error) = belay.run(&config).await.refused(Code::InvalidArgument, &[field]) {
                wrong.push(format!("{error} for {config:?}"));
            }
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));

        let run = async |request| belay.runtime().run_pod_sandbox(request).await;
        run(RunPodSandboxRequest::default()).await.refused(Code::InvalidArgument, &["config"])?;
        let request = RunPodSandboxRequest { config: Some(pod("web")), runtime_handler: "kata".into() };
        run(request).await.refused(Code::InvalidArgument, &["runtime_handler", "kata"])?;
        assert_eq!((node.failpoints.events().len(), node.cni.events().len()), (effects, 0));
        belay.clean().await
    })
}

#[test]
fn a_request_over_16_mib_is_refused_and_one_below_is_served() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let sized = |bytes: usize| pod("web").host_network().annotation("big", &"x".repeat(bytes));
        belay.run(&sized(16 << 20)).await.failed(&["too large", "16777216"])?;
        belay.remove(&belay.run(&sized(5 << 20)).await?).await?;
        belay.clean().await
    })
}
