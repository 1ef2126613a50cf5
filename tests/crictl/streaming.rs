use belay_lab::prelude::*;
use belay_lab::terminal::Terminal;

use crate::{crictl, crictl_line};

const TRANSPORTS: [&str; 2] = ["--transport spdy", "--transport websocket"];

/// Runs a container in a pod of its own. Returns the ids of both.
async fn launch(belay: &Daemon, name: &str, config: api::ContainerConfig) -> Result<(String, String)> {
    let pod_id = belay.run(&pod(name)).await?;
    Ok((belay.launch(&pod_id, &pod(name), &config).await?, pod_id))
}

#[test]
#[ignore = "needs crictl on PATH"]
fn exec_carries_input_output_a_terminal_and_the_exit_code() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let (id, _) = launch(&belay, "web", container("main", &image)).await?;
        assert_eq!(crictl(&belay, format!("exec --sync {id:.13} echo synced")).await?.trim(), "synced");
        for transport in TRANSPORTS {
            assert_eq!(crictl(&belay, format!("exec {transport} -i {id:.13} tr a-z A-Z <<<hello")).await?, "HELLO");
            let failure = crictl(&belay, format!("exec {transport} {id} sh -c 'echo $((6 * 7)) >&2; exit 3'")).await;
            let failure = failure.unwrap_err().to_string();
            assert!(failure.contains("42\n") && failure.contains("exit code 3"), "{failure}");

            let mut terminal = Terminal::start(&crictl_line(&belay, format!("exec {transport} -it {id} sh")))?;
            terminal.shows("# ").await?;
            terminal.check_resizing().await?;
            terminal.enter("exit")?;
            assert_eq!(terminal.exit_code().await?, Some(0));
        }
        belay.sweep_clean().await
    })
}

#[test]
#[ignore = "needs crictl on PATH"]
fn attach_feeds_a_container_and_logs_has_its_output() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        for (name, transport) in ["first", "second"].into_iter().zip(TRANSPORTS) {
            let config = container("main", &image).shell("tr a-z A-Z; echo bye");
            let (id, _) =
                launch(&belay, name, config.with(|main| (main.stdin, main.stdin_once) = (true, true))).await?;
            assert_eq!(crictl(&belay, format!("attach {transport} -i {id} <<<hello")).await?, "HELLO\nbye");
            assert_eq!(belay.exited(&id).await?.exit_code, 0);
            assert_eq!(crictl(&belay, format!("logs {id}")).await?, "HELLO\nbye");
            assert_eq!(crictl(&belay, format!("logs --tail 1 {id}")).await?, "bye");
        }
        belay.sweep_clean().await
    })
}

#[test]
#[ignore = "needs crictl on PATH"]
fn port_forward_reaches_the_pods_loopback() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let script = "echo served >/tmp/index.html; exec httpd -f -h /tmp -p 127.0.0.1:80";
        let (id, pod_id) = launch(&belay, "web", container("main", &image).shell(script)).await?;
        eventually(async || crictl(&belay, format!("exec {id} wget -qO- 127.0.0.1")).await).await?;
        for (port, transport) in (8080..).zip(TRANSPORTS) {
            let mut forward =
                Terminal::start(&crictl_line(&belay, format!("port-forward {transport} {pod_id} {port}:80")))?;
            forward.shows("Forwarding from").await?;
            let page = format!("http://127.0.0.1:{port}");
            assert_eq!(sh(format!("curl --silent --noproxy '*' {page} {page}")).await?, "served\nserved");
        }
        belay.sweep_clean().await
    })
}
