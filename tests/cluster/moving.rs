//! A worker moves from containerd and back, with the commands of docs/moving.md.

use belay_lab::kubeadm::{Cluster, WORKER};
use belay_lab::prelude::*;

const GUIDE: &str = include_str!("../../docs/moving.md");
const CONFIG: &str = r#"version = 3
[plugins.'io.containerd.cri.v1.images']
pinned_images.sandbox = "registry.k8s.io/pause:3.10.1"
# Its transfer service does not read a list of directories.
use_local_image_pull = true
registry.config_path = "/etc/containerd/absent.d:/etc/containerd/certs.d"
[plugins.'io.containerd.cri.v1.runtime']
restrict_oom_score_adj = true
enable_unprivileged_ports = false
enable_unprivileged_icmp = false
max_container_log_line_size = 64
cni.bin_dirs = ["/opt/cni/bin", "/usr/lib/cni"]
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/base.json"
privileged_without_host_devices = true
"#;

#[test]
#[ignore = "needs containerd on PATH"]
fn no_image_is_pulled_again_and_a_pod_sees_the_same() {
    on_node_alone(async |node| {
        let cluster = Cluster::boot(node).await?;
        let worker = &cluster.worker;
        worker.write("/etc/containerd/config.toml", CONFIG).await?;
        worker.install_service("containerd", "exec containerd").await?;
        let rlimits = json!([{"type": "RLIMIT_NOFILE", "soft": 512, "hard": 4096}]);
        worker.sh("mv /etc/belay/certs.d /etc/containerd; echo {} >/etc/containerd/base.json; systemctl enable --now containerd").await?;
        let base_spec = format!("ctr oci spec | jq '.process.rlimits = {rlimits}' >/etc/containerd/base.json");
        eventually(async || {
            worker.sh(format!("set -o pipefail; {base_spec}.new; mv /etc/containerd/base.json{{.new,}}")).await
        })
        .await?;
        worker.sh("systemctl restart containerd").await?;
        cluster.init().await?;
        // belay runs beside it, and kubeadm must find containerd alone.
        cluster.join("").await?;
        let on_containerd = probe(&cluster, "containerd").await?;
        ensure!(on_containerd.contains("512 4096") && on_containerd.contains(" P "), "{on_containerd}");
        let downloads = cluster.registry.requests("/blobs/").len();

        for (heading, runtime) in [("## Moving a node", "belay"), ("## Moving back", "containerd")] {
            cluster.kubectl(&format!("drain {WORKER} --ignore-daemonsets")).await?;
            for commands in commands_under(heading) {
                worker.sh(format!("set -o pipefail\n{commands}")).await?;
            }
            cluster.kubectl(&format!("uncordon {WORKER}")).await?;
            assert_eq!(probe(&cluster, runtime).await?, on_containerd, "on {runtime}");
        }
        assert_eq!(cluster.registry.requests("/blobs/").len(), downloads);
        Ok(())
    });
}

/// The shell blocks of one section of the guide.
fn commands_under(heading: &str) -> impl Iterator<Item = &str> {
    let section = GUIDE.split_once(heading).and_then(|(_, rest)| rest.split("\n## ").next()).expect("the guide has it");
    section.split("```sh\n").skip(1).filter_map(|block| block.split("```").next())
}

/// What a privileged pod on the worker sees, as its log has it.
async fn probe(cluster: &Cluster, runtime: &str) -> Result<String> {
    eventually(async || {
        let version = cluster
            .kubectl(&format!("get node {WORKER} -o jsonpath={{.status.nodeInfo.containerRuntimeVersion}}"))
            .await?;
        version.starts_with(runtime).then_some(()).context(version)
    })
    .await?;
    cluster.wait_until_ready(WORKER).await?;
    let script = "echo $(ulimit -Sn) $(ulimit -Hn); find /dev -type c -o -type b | sort; printf '%0100d\\n' 0
        cd /proc/sys/net/ipv4; cat ip_unprivileged_port_start ping_group_range";
    let container = json!({"name": "probe", "image": "busybox", "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", script], "securityContext": {"privileged": true}});
    let spec = json!({"nodeName": WORKER, "restartPolicy": "Never", "containers": [container]});
    eventually(async || {
        cluster.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec})).await
    })
    .await?;
    cluster.kubectl("wait --for 'jsonpath={.status.phase}=Succeeded' --timeout 55s pod/probe").await?;
    let uid = cluster.kubectl("get pod probe -o jsonpath={.metadata.uid}").await?;
    let log = cluster.worker.sh(format!("cut -d ' ' -f 2- /var/log/pods/default_probe_{uid}/probe/0.log")).await?;
    cluster.kubectl("delete pod probe").await.map(|_| log)
}
