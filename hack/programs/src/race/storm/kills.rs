//! SIGKILLs of the daemon at random instants of churn.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::churn::Churn;
use super::{Faults, Goal, dice};
use crate::race::stage::Stage;
use belay_lab::wait::{eventually, stretch, within};

const CLIENTS: usize = 4;

pub async fn run(stage: &mut Stage<'_>, faults: &Faults, seed: u64, goal: Goal) -> Result<String> {
    let Stage { daemon, client, .. } = stage;
    let churn = Churn::new(client);
    let residents = churn.settle(3).await?;
    let (kills, early, is_up) = (Cell::new(0), Cell::new(0), Cell::new(true));
    let killer = async {
        let mut dice = dice(seed, CLIENTS);
        let mut answers = churn.answers.subscribe();
        while goal.is_open(kills.get()) {
            // Counting calls and not time reaches the late steps of a life on a machine of any speed.
            let enough = *answers.borrow() + dice.u64(..12 * CLIENTS as u64);
            let _ = timeout(stretch(Duration::from_secs(10)), answers.wait_for(|answers| *answers >= enough)).await;
            sleep(Duration::from_millis(dice.u64(..20))).await;
            is_up.set(false);
            kills.set(kills.get() + 1);
            daemon.kill().await?;
            // One time in five it is killed again while it recovers, which is not counted as a kill of churn.
            while dice.u8(..5) == 0 {
                daemon.spawn()?;
                sleep(Duration::from_millis(dice.u64(..60))).await;
                daemon.kill().await?;
                early.set(early.get() + 1);
            }
            daemon.start().await?;
            is_up.set(true);
            goal.progress(kills.get(), "kills");
        }
        anyhow::Ok(())
    };
    let churner = async |index| {
        let mut dice = dice(seed, index);
        while goal.is_open(kills.get()) {
            let before = (kills.get(), is_up.get());
            let pod = churn.admit(&mut dice)?;
            if let Err(error) = churn.live(&pod, &mut dice).await
                && before == (kills.get(), true)
            {
                faults.add(error.context("with the daemon up all along"));
            }
            // What will not go now is left to the garbage collection at the end.
            let _ = within(stretch(Duration::from_secs(20)), async || client.evict(&pod).await).await;
            eventually(async || Ok(client.cri.version().await?)).await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(killer, try_join_all((0..CLIENTS).map(churner)))?;
    for resident in &residents {
        faults.note(churn.see_off(resident).await);
    }
    let count = kills.get();
    let early = early.get();
    let lives = churn.lives.get();
    let failures = &churn.failures;
    ensure!(failures.total() > 0, "no SIGKILL cut a call");
    Ok(format!("{count} SIGKILLs in churn and {early} in start-up, over {lives} pods; calls cut: {failures}"))
}
