//! Streams cut at random moments. `BELAY_TEST_CUTS` sets how many, and `BELAY_TEST_SEED` which.

use std::time::Instant;

use belay_lab::prelude::*;
use futures_util::{StreamExt, TryStreamExt};
use tokio::net::TcpListener;

use crate::client::*;
use crate::fixture::*;

const METRICS: &str = "127.0.0.1:9090";
const ECHO_PORT: u16 = 7;
const AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
enum Kind {
    Exec(Transport, &'static str, &'static [u32]),
    Attach(Transport),
    Forward(Transport),
}

fn kinds() -> Vec<Kind> {
    let over = |(command, forward)| {
        [
            Kind::Exec(command, "(setsid sleep 9999 &); cat", PIPES),
            Kind::Exec(command, "echo x; sleep 9999", TERMINAL),
            Kind::Exec(command, "yes x", PIPES),
            Kind::Attach(command),
            Kind::Forward(forward),
        ]
    };
    [(SPDY, SPDY_FORWARD), (V5, TUNNEL)].into_iter().flat_map(over).collect()
}

impl Kind {
    async fn connect(self, pod: &Fixture, attached: &str) -> Result<Client> {
        match self {
            Self::Exec(transport, script, channels) => pod.exec(transport, script, channels).await,
            Self::Attach(transport) => pod.attach(transport, attached, PIPES).await,
            Self::Forward(transport) => pod.forward(transport).await,
        }
    }

    /// Returns the channel to write to, once something has come back.
    async fn get_going(self, client: &mut Client) -> Result<u32> {
        let (to, from) = match self {
            Self::Forward(_) => client.forward(0, ECHO_PORT).await.map(|data| (data, data))?,
            _ => (STDIN, STDOUT),
        };
        client.send(to, "x\n").await?;
        client.expect(from, "x").await.map(|_| to)
    }
}

fn setting(name: &str, default: u64) -> Result<u64> {
    Ok(std::env::var(name).map_or(Ok(default), |text| text.parse())?)
}

async fn tasks() -> Result<u32> {
    Ok(sh(format!("curl --silent --noproxy '*' {METRICS}/metrics | sed -n 's/^belay_tasks //p'")).await?.parse()?)
}

async fn echo(listener: TcpListener) {
    while let Ok((socket, _)) = listener.accept().await {
        let (mut from, mut to) = socket.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
    }
}

#[test]
fn streams_cut_at_random_moments_leave_no_process_descriptor_or_task() {
    on_node(async |node| {
        let belay = node.launcher().flag("--metrics-address", METRICS).start().await?;
        let pod = Fixture::on(belay, node, pod("web").host_network()).await?;
        let attached = pod.launch("dots", "exec awk '{ printf \"x\"; fflush() }'", |dots| dots.stdin = true).await?;
        tokio::spawn(echo(TcpListener::bind(("127.0.0.1", ECHO_PORT)).await?));
        let census = pod.belay.census().await?;
        let idle_tasks = tasks().await?;

        // Each kind is cut within a few times what it needs to get going, so some early and some in full flow.
        let mut lead_times = Vec::new();
        for kind in kinds() {
            let mut client = kind.connect(&pod, &attached).await?;
            let start = Instant::now();
            kind.get_going(&mut client).await?;
            lead_times.push((kind, start.elapsed()));
        }
        let mut random = fastrand::Rng::with_seed(setting("BELAY_TEST_SEED", 1)?);
        let cuts = lead_times.iter().cycle().take(setting("BELAY_TEST_CUTS", 100)? as usize).map(|&(kind, lead)| {
            let lifetime = lead.mul_f64(2.0 * AT_ONCE as f64 * random.f64().powi(2));
            let pod = &pod;
            let attached = &attached;
            async move {
                let mut client = kind.connect(pod, attached).await?;
                let mut going = false;
                let flow = async {
                    let channel = kind.get_going(&mut client).await?;
                    going = true;
                    loop {
                        client.send(channel, [&[b'x'; 8191][..], b"\n"].concat()).await?;
                    }
                };
                tokio::time::timeout(lifetime, flow).await.unwrap_or(Result::<()>::Ok(())).map(|()| going)
            }
        });
        let were_going: Vec<bool> = futures_util::stream::iter(cuts).buffer_unordered(AT_ONCE).try_collect().await?;
        let late = were_going.iter().filter(|&&going| going).count();
        println!("{} streams were cut while starting, and {late} in full flow", were_going.len() - late);
        ensure!(late > 0 && late < were_going.len(), "the cuts did not fall on both sides of the start");

        eventually(async || pod.belay.census().await?.matches(&census)).await?;
        eventually(async || {
            let left = tasks().await?;
            ensure!(left <= idle_tasks, "{left} tasks, against {idle_tasks} before");
            Ok(())
        })
        .await?;
        pod.belay.sweep_clean().await
    });
}
