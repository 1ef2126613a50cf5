//! kubectl's streaming commands.

use belay_lab::cluster::Pod;
use belay_lab::prelude::*;
use belay_lab::terminal::Terminal;
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::stage::{Stage, same};

pub fn kubectl_on_terminal(stage: &Stage<'_>, words: &str) -> Result<Terminal> {
    let config = &stage.cluster.admin_kubeconfig;
    let cache = stage.node.dir.join("kubectl-cache");
    Terminal::start(&format!("kubectl --kubeconfig {config:?} --cache-dir {cache:?} {words}"))
}

pub async fn kubectl_exec(stage: &Stage<'_>) -> Result<()> {
    stage.run(stage.pod("exec")).await?;
    same(stage.cluster.kubectl("exec -i exec -- tr a-z A-Z <<<hello").await?, "HELLO")?;
    same(stage.cluster.kubectl("exec exec -- sh -c 'echo out; exit 42' || echo $?").await?, "out\n42")?;

    let mut terminal = kubectl_on_terminal(stage, "exec -it exec -- sh")?;
    terminal.shows("# ").await?;
    terminal.check_resizing().await?;
    terminal.enter("exit 7")?;
    same(terminal.exit_code().await?, Some(7))
}

pub async fn kubectl_attach(stage: &Stage<'_>) -> Result<()> {
    let manifest = stage.pod("attach").once("tr a-z A-Z; echo bye").main(json!({"stdin": true, "stdinOnce": true}));
    let pod = stage.run(manifest).await?;
    same(stage.cluster.kubectl("attach -i attach <<<hello").await?, "HELLO\nbye")?;
    same(&pod.finished().await?["status"]["phase"], "Succeeded")
}

pub async fn kubectl_port_forward(stage: &Stage<'_>) -> Result<()> {
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
    stage.run(stage.pod("echo").shell("exec nc -ll -p 80 -e cat").main(probe)).await?;
    let mut forward = kubectl_on_terminal(stage, "port-forward echo 8080:80")?;
    forward.shows("Forwarding from").await?;

    let echo = async |socket: &mut TcpStream, sent: &[u8]| {
        let ((mut from, mut to), mut received) = (socket.split(), vec![0; sent.len()]);
        bounded("the echo", async { tokio::try_join!(to.write_all(sent), from.read_exact(&mut received)) }).await??;
        ensure!(received == sent, "the echo differs");
        Ok(())
    };
    let mut sockets = Vec::new();
    for _ in 0..50 {
        let mut socket = TcpStream::connect("127.0.0.1:8080").await?;
        echo(&mut socket, b"?").await?;
        sockets.push(socket);
    }
    let noise = |seed| belay_lab::image::noise(seed, 100_000);
    try_join_all((0..).zip(&mut sockets).map(async |(seed, socket)| echo(socket, &noise(seed)).await)).await.map(drop)
}

pub async fn kubectl_debug_target(stage: &Stage<'_>) -> Result<()> {
    stage.run(stage.pod("target").shell("exec tail -f /dev/null")).await?;
    let words = format!("debug target -it --profile general --target main --image {} -- sh", stage.busybox);
    let mut terminal = kubectl_on_terminal(stage, &words)?;
    terminal.shows("try pressing enter").await?;
    terminal.enter("echo first-is-$(cat /proc/1/comm)")?;
    terminal.shows("first-is-tail").await?;
    terminal.enter("exit")?;
    same(terminal.exit_code().await?, Some(0))
}

pub async fn kubectl_cp(stage: &Stage<'_>) -> Result<()> {
    copy_both_ways(stage, &stage.run(stage.pod("copy")).await?, 16).await
}

async fn copy_both_ways(stage: &Stage<'_>, pod: &Pod, mib: u32) -> Result<()> {
    let (sent, returned) = (stage.node.dir.join("sent"), stage.node.dir.join("returned"));
    let sum = sh(format!("head -c {mib}M /dev/urandom | tee {sent:?} | sha256sum")).await?;
    stage.cluster.kubectl(&format!("cp {sent:?} {}:/file", pod.name)).await?;
    same(&stage.exec(pod, "sha256sum </file").await?, &sum)?;
    stage.cluster.kubectl(&format!("cp {}:/file {returned:?}", pod.name)).await?;
    same(sh(format!("sha256sum <{returned:?}")).await?, sum)
}

#[test]
#[ignore = "takes minutes and 3 GiB of disk; docs/development/testing.md has the command"]
fn copying_a_gibibyte_each_way_takes_no_memory() {
    on_node(async |node| {
        let stage = Stage::start(node, json!({})).await?;
        let pod = stage.run(stage.pod("copy")).await?;
        let daemon = format!("/proc/{}", stage.belay.pid());
        let peak_kib =
            async || Result::<u64>::Ok(sh(format!("awk '/^VmHWM/ {{ print $2 }}' {daemon}/status")).await?.parse()?);
        // This brings the peak down to what is resident now.
        std::fs::write(format!("{daemon}/clear_refs"), "5")?;
        let before = peak_kib().await?;
        copy_both_ways(&stage, &pod, 1024).await?;
        let growth = peak_kib().await?.saturating_sub(before);
        println!("the daemon's peak resident memory grew by {growth} KiB");
        ensure!(growth < 16 << 10);
        Ok(())
    });
}
