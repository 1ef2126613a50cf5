//! Named races. Each lifts its fault before it ends, and the garbage collection that follows is judged too.
//!
//! The CRI says nothing of an id that RunPodSandbox has not yet returned, of a cancelled call, of calls that overlap or
//! of a crash. So nothing that happens there is a breach.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::{join, join_all};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::stage::Stage;
use super::verdict::Grade::{Breach, Short};
use super::verdict::{Verdict, prompt};
use crate::runtimes::Runtime;
use belay_lab::api::{ContainerState, PodSandboxConfig, PodSandboxState};
use belay_lab::cri::Call;
use belay_lab::gate::Gate;
use belay_lab::request::container;
use belay_lab::wait::within;

/// A race that no gate can hold is run this often, with the second call a little later each time.
const ROUNDS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Scenario {
    /// Stop during a hung CNI ADD
    StopInAdd,
    /// Remove during a hung CNI ADD
    RemoveInAdd,
    /// The caller leaves during a hung CNI ADD
    CancelInAdd,
    /// The caller leaves, and asks again at once
    Retry,
    /// The same create twice at once
    Twins,
    /// ADD fails after taking an address
    FailedAdd,
    /// ADD fails, and so does DEL for a while
    FailedUndo,
    /// DEL fails for a while
    FailedDel,
    /// The caller leaves during a slow DEL
    CancelInDel,
    /// Eight Stops and Removes at once
    Stampede,
    /// Stop during StartContainer
    StopInStart,
    /// Remove during CreateContainer
    RemoveInCreate,
    /// SIGKILL during CNI ADD
    KillInAdd,
    /// SIGKILL during CNI DEL
    KillInDel,
    /// The caller leaves while the third NRI plugin hears RunPodSandbox
    CancelInNri,
    /// The first NRI plugin fails StopPodSandbox
    FailedNriStop,
    /// A pod from before a restart ends under an NRI plugin
    RestartWithNri,
    /// An NRI plugin registers during a long graceful stop
    RegisterInStop,
    /// A required NRI plugin hangs
    HungRequiredPlugin,
    /// 200 creates cut at random instants
    CutStorm,
    /// 25 SIGKILLs during churn
    KillStorm,
}

pub async fn play(scenario: Scenario, stage: &mut Stage<'_>) -> Result<Verdict> {
    let pod = stage.client.admit("web")?;
    let mut race = Race { stage, pod, verdict: Verdict::default() };
    match scenario {
        Scenario::StopInAdd => race.end_in_add(false).await,
        Scenario::RemoveInAdd => race.end_in_add(true).await,
        Scenario::CancelInAdd => race.cancel_in_add().await,
        Scenario::Retry => race.create_twice(true).await,
        Scenario::Twins => race.create_twice(false).await,
        Scenario::FailedAdd => race.fail_add(false).await,
        Scenario::FailedUndo => race.fail_add(true).await,
        Scenario::FailedDel => race.fail_del().await,
        Scenario::CancelInDel => race.cancel_in_del().await,
        Scenario::Stampede => race.stampede().await,
        Scenario::StopInStart => race.stop_in_start().await,
        Scenario::RemoveInCreate => race.remove_in_create().await,
        Scenario::KillInAdd => race.kill_in_add().await,
        Scenario::KillInDel => race.kill_in_del().await,
        Scenario::CancelInNri => race.cancel_in_nri().await,
        Scenario::FailedNriStop => race.fail_nri_stop().await,
        Scenario::RestartWithNri => race.restart_with_nri().await,
        Scenario::RegisterInStop => race.register_in_stop().await,
        Scenario::HungRequiredPlugin => race.hang_required_plugin().await,
        Scenario::CutStorm | Scenario::KillStorm => unreachable!("a storm sets its own stage"),
    }?;
    // What will not go now is left to the garbage collection.
    let _ = race.stage.client.evict(&race.pod).await;
    race.stage.client.release(&race.pod);
    Ok(race.verdict)
}

pub(super) struct Race<'a, 'n> {
    pub stage: &'a mut Stage<'n>,
    pub pod: PodSandboxConfig,
    pub verdict: Verdict,
}

impl Race<'_, '_> {
    /// A create whose plugin has taken an address and hangs, and the id that the plugin was given.
    async fn hang_in_add(&self) -> Result<(Call<String>, Gate, String)> {
        let mut gate = self.stage.node.cni.hold_first(1, "ADD:after");
        let run = self.stage.client.cri.run(&self.pod);
        let id = gate.reached().await?.subject;
        ensure!(self.is_leased(&id), "the plugin took no address");
        Ok((run, gate, id))
    }

    /// A Stop of a running pod, whose plugin hangs before it has freed anything.
    async fn hang_in_del(&self) -> Result<(Call<()>, Gate, String)> {
        let (id, _) = self.stage.client.launch(&self.pod).await?;
        let mut gate = self.stage.node.cni.hold_first(1, "DEL:before");
        let stop = self.stage.client.cri.stop(&id);
        gate.reached().await?;
        Ok((stop, gate, id))
    }

    fn is_leased(&self, id: &str) -> bool {
        self.stage.node.cni.leases().iter().any(|(_, owner)| owner == id)
    }

    async fn is_soon_freed(&self, id: &str) -> bool {
        within(prompt(), async || (!self.is_leased(id)).then_some(()).context("still leased")).await.is_ok()
    }

    async fn ready_sandboxes(&self) -> Result<usize> {
        let sandboxes = self.stage.client.sandboxes_of(&self.pod).await?;
        Ok(sandboxes.iter().filter(|sandbox| sandbox.state() == PodSandboxState::SandboxReady).count())
    }

    /// The CRI demands that a Stop which answers OK has reclaimed the address.
    async fn stop_for_good(&mut self, id: &str) {
        let stopped = within(prompt(), async || Ok(self.stage.client.cri.stop(id).await?)).await.is_ok();
        self.verdict.expect(stopped, Short, "Stop goes on failing");
        self.verdict.expect(!stopped || !self.is_leased(id), Breach, "Stop answers OK and keeps the address");
    }

    async fn end_in_add(&mut self, removes: bool) -> Result<()> {
        let (run, gate, id) = self.hang_in_add().await?;
        let cri = self.stage.client.cri.clone();
        let answer = timeout(prompt(), if removes { cri.remove(&id) } else { cri.stop(&id) }).await;
        let is_freed = !self.is_leased(&id);
        gate.open();
        let is_ready = run.await.is_ok() && self.ready_sandboxes().await? > 0;
        let answer = match answer {
            Ok(Ok(())) => "answers OK",
            Ok(Err(_)) => "is refused",
            Err(_) => "waits",
        };
        let sequel = if is_ready { "the pod becomes ready" } else { "the address stays" };
        self.verdict.expect(answer == "answers OK" && is_freed && !is_ready, Short, format!("{answer}, and {sequel}"));
        Ok(())
    }

    async fn cancel_in_add(&mut self) -> Result<()> {
        let (run, _gate, id) = self.hang_in_add().await?;
        run.cancel();
        let is_freed = self.is_soon_freed(&id).await;
        self.verdict.expect(is_freed, Short, "the address stays while the plugin hangs");
        Ok(())
    }

    async fn create_twice(&mut self, first_leaves: bool) -> Result<()> {
        let (first, gate, _) = self.hang_in_add().await?;
        let first = (!first_leaves).then_some(first);
        let second = self.stage.client.cri.run(&self.pod);
        sleep(Duration::from_secs(1)).await;
        gate.open();
        self.verdict.expect(second.await.is_ok(), Short, "the second call is refused");
        if let Some(first) = first {
            self.verdict.expect(first.await.is_ok(), Short, "the first call fails");
        }
        let ready = self.ready_sandboxes().await?;
        self.verdict.expect(ready <= 1, Short, format!("{ready} sandboxes are ready"));
        Ok(())
    }

    async fn fail_add(&mut self, del_fails_too: bool) -> Result<()> {
        let cni = &self.stage.node.cni;
        let mut add = cni.fail("ADD:after", "no route");
        let _del = del_fails_too.then(|| cni.fail("DEL:before", "agent is down"));
        let answer = self.stage.client.cri.run(&self.pod).await;
        let id = add.reached().await?.subject;
        self.verdict.expect(answer.is_err(), Breach, "the create answers OK");
        let is_listed = !self.stage.client.sandboxes_of(&self.pod).await?.is_empty();
        let is_deferred =
            self.stage.runtime == Runtime::Belay && self.stage.daemon.deferred_dels().await?.contains(&id);
        let is_known = is_listed || is_deferred || self.is_soon_freed(&id).await;
        self.verdict.expect(is_known, Short, "holds the address and lists nothing");
        Ok(())
    }

    async fn fail_del(&mut self) -> Result<()> {
        let (id, _) = self.stage.client.launch(&self.pod).await?;
        let mut del = self.stage.node.cni.fail("DEL:before", "agent is down");
        let answer = self.stage.client.cri.stop(&id).await;
        del.reached().await?;
        self.verdict.expect(answer.is_err(), Breach, "Stop answers OK and keeps the address");
        del.open();
        self.stop_for_good(&id).await;
        Ok(())
    }

    async fn cancel_in_del(&mut self) -> Result<()> {
        let (stop, gate, id) = self.hang_in_del().await?;
        stop.cancel();
        sleep(Duration::from_secs(1)).await;
        gate.open();
        let is_freed = self.is_soon_freed(&id).await;
        self.verdict.expect(is_freed, Short, "the address stays until the next Stop");
        self.stop_for_good(&id).await;
        Ok(())
    }

    async fn stampede(&mut self) -> Result<()> {
        let client = &self.stage.client;
        let verdict = &mut self.verdict;
        for attempt in 0..ROUNDS / 4 {
            let (id, _) = client.launch(&self.pod.clone().attempt(attempt)).await?;
            let answers = join_all((0..8).map(|_| client.delete(&id))).await;
            verdict.expect(answers.iter().all(Result::is_ok), Short, "some calls fail");
            if answers.iter().any(Result::is_ok) {
                verdict.expect(client.cri.stop(&id).await.is_ok(), Breach, "Stop fails once all is reclaimed");
                verdict.expect(client.cri.remove(&id).await.is_ok(), Breach, "Remove fails once all is removed");
            }
        }
        Ok(())
    }

    async fn stop_in_start(&mut self) -> Result<()> {
        let client = &self.stage.client;
        let mut span = Duration::ZERO;
        let cri = &client.cri;
        let config = container("main", &client.image);
        let mut has_raced = false;
        for round in 0..=ROUNDS {
            let pod = self.pod.clone().attempt(round);
            let id = cri.run(&pod).await?;
            let main = cri.create_container(&id, &pod, &config).await?;
            let begun = Instant::now();
            let start = cri.start_container(&main);
            // The first round only shows how long a start takes.
            if round == 0 {
                start.await?;
                span = begun.elapsed();
                client.delete(&id).await?;
                continue;
            }
            sleep(span * (round - 1) / ROUNDS).await;
            has_raced |= !start.is_finished();
            let (stopped, _) = tokio::join!(cri.stop(&id), start);
            let ends = within(prompt(), async || {
                ensure!(cri.container_status(&main).await?.state() != ContainerState::ContainerRunning);
                Ok(())
            });
            self.verdict.expect(stopped.is_ok(), Short, "Stop can fail");
            self.verdict.expect(
                stopped.is_err() || ends.await.is_ok(),
                Short,
                "a container can run on in a stopped pod",
            );
            let _ = client.delete(&id).await;
        }
        ensure!(has_raced, "every start was answered before its stop");
        Ok(())
    }

    async fn remove_in_create(&mut self) -> Result<()> {
        let client = &self.stage.client;
        let mut span = Duration::ZERO;
        let cri = &client.cri;
        let config = container("main", &client.image);
        for round in 0..=ROUNDS {
            let pod = self.pod.clone().attempt(round);
            let id = cri.run(&pod).await?;
            let begun = Instant::now();
            let create = cri.create_container(&id, &pod, &config);
            if round == 0 {
                create.await?;
                span = begun.elapsed();
                client.delete(&id).await?;
                continue;
            }
            sleep(span * (round - 1) / ROUNDS).await;
            let Ok((removed, _)) = timeout(prompt(), join(client.delete(&id), create)).await else {
                // Each further round could take as long.
                self.verdict.expect(false, Short, "a call can hang");
                break;
            };
            let is_orphaned = cri.list_containers().await?.iter().any(|container| container.pod_sandbox_id == id);
            self.verdict.expect(removed.is_ok(), Short, "Remove can fail");
            self.verdict.expect(removed.is_err() || !is_orphaned, Short, "a container can outlive its pod");
        }
        Ok(())
    }

    async fn kill_in_add(&mut self) -> Result<()> {
        let (_run, gate, _) = self.hang_in_add().await?;
        self.stage.daemon.kill().await?;
        gate.open();
        self.stage.daemon.start().await
    }

    /// The plugin fails once the daemon is dead, so the DEL has to be made again.
    async fn kill_in_del(&mut self) -> Result<()> {
        let (_stop, gate, id) = self.hang_in_del().await?;
        self.stage.daemon.kill().await?;
        gate.fail();
        self.stage.daemon.start().await?;
        self.stop_for_good(&id).await;
        Ok(())
    }
}
