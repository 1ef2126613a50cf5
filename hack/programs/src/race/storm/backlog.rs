//! Times a pod's life beside a backlog of deferred CNI DELs, and then how soon those are made once their plugin works.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::race::stage::{Client, Stage};

const SAMPLES: u32 = 40;
/// Spreads the samples over more than the longest pause between the retries of one DEL.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(stage: &mut Stage<'_>, count: usize) -> Result<String> {
    let Stage { node, daemon, client, .. } = stage;
    let client = &*client;
    let alone = time_lives(client).await?;
    let del = node.cni.hold_if("the backlog", |call| call.point == "DEL:before" && call.pod_name().starts_with("old-"));
    del.answer("fail");
    let defer_one = async |number| {
        let pod = client.admit(&format!("old-{number}"))?;
        client.cri.run(&pod).await?;
        client.evict(&pod).await
    };
    stream::iter(0..count).map(defer_one).buffer_unordered(4).try_collect::<()>().await?;
    let failing = time_lives(client).await?;
    let killed = Instant::now();
    daemon.crash().await?;
    let restart = killed.elapsed();
    del.answer("sleep 3600");
    let hanging = time_lives(client).await?;
    ensure!(daemon.deferred_dels().await?.len() == count, "the backlog is not whole");
    del.open();
    let healed = Instant::now();
    daemon.no_deferred_del_is_left().await?;
    Ok(format!(
        "a sandbox's create and removal took {alone} alone, {failing} beside {count} deferred DELs that fail, and \
         {hanging} from a restart ({restart:.1?}) on, beside as many that hang; all were made within {:.1?} of the healing",
        healed.elapsed()
    ))
}

async fn time_lives(client: &Client) -> Result<String> {
    let mut times = Vec::new();
    for number in 0..SAMPLES {
        let pod = client.admit(&format!("new-{number}"))?;
        let began = Instant::now();
        client.delete(&client.cri.run(&pod).await?).await?;
        times.push(began.elapsed());
        client.release(&pod);
        sleep(PAUSE).await;
    }
    times.sort();
    Ok(format!("a median of {:.0?} and {:.0?} at most", times[times.len() / 2], times[times.len() - 1]))
}
