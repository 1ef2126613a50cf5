//! The socket at which kubelet's cadvisor asks. `tests/kubelet` has what comes of the answers.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use belay_lab::prelude::*;

const SOCKET: &str = "/var/run/crio/crio.sock";

/// The HTTP status.
async fn ask(through: &str, options: &str) -> Result<String> {
    sh(format!("{through} curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' --unix-socket {SOCKET} {options}"))
        .await
}

#[test]
fn it_is_read_only_and_for_root_alone() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let id = belay.run(&pod("web")).await?;
        let url = format!("localhost/containers/{id}");
        assert_eq!(ask("", &url).await?, "200");
        assert_eq!(ask("", &format!("-X DELETE {url}")).await?, "404");
        assert_eq!(ask("", "localhost/config").await?, "404");
        let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        assert!(ask(nobody, &url).await.is_err());
        sh(format!("chmod 666 {SOCKET}")).await?;
        assert_eq!(ask(nobody, &url).await?, "403");
        belay.sweep_clean().await
    });
}

#[test]
fn a_live_runtimes_socket_is_never_taken_or_removed() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        // As CRI-O would, if it started after belay.
        std::fs::remove_file(SOCKET)?;
        let other = UnixListener::bind(SOCKET)?;
        let inode = sh(format!("stat -c %i {SOCKET}")).await?;
        belay.terminate().await?;
        belay.start().await?;
        assert_eq!(sh(format!("stat -c %i {SOCKET}")).await?, inode);
        assert!(belay.log().contains("/metrics/cadvisor will not name belay's pods"), "{}", belay.log());

        drop(other);
        belay.crash().await?;
        assert_eq!(ask("", "localhost/info").await?, "200");
        belay.terminate().await?;
        assert!(!Path::new(SOCKET).exists());

        node.launcher().flag("--cadvisor-socket", "").start().await?;
        assert!(!Path::new(SOCKET).exists());
        Ok(())
    });
}

#[test]
fn it_serves_cri_and_is_absent_beside_another_runtime_until_a_kubelet_uses_belay() {
    on_node(async |node| {
        let is = async |wanted: bool| {
            eventually(async || (Path::new(SOCKET).exists() == wanted).then_some(()).context("the socket")).await
        };
        let containerd = || UnixListener::bind("/run/containerd/containerd.sock");
        let mut belay = node.belay().await?;
        let id = Cri::new(SOCKET.as_ref()).run(&pod("trial")).await?;
        assert!(belay.is_ready(&id).await?);

        std::fs::create_dir("/run/containerd")?;
        let other = containerd()?;
        is(false).await?;
        belay.crash().await?;
        assert!(UnixStream::connect(SOCKET).is_err());
        drop(other);
        eventually(async || ask("", "localhost/info").await).await?;

        std::fs::remove_file("/run/containerd/containerd.sock")?;
        let _other = containerd()?;
        is(false).await?;
        belay.runtime().runtime_config(api::RuntimeConfigRequest {}).await?;
        assert_eq!(ask("", "localhost/info").await?, "200");
        belay.run(&pod("web").annotation("kubernetes.io/config.source", "http")).await?;
        belay.crash().await?;
        assert_eq!(ask("", "localhost/info").await?, "200");
        belay.sweep().await
    });
}
