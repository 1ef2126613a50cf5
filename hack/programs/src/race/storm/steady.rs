//! What a polling client sees of steady pods while others come and go.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::time::{MissedTickBehavior, interval};
use tonic::Code;

use super::churn::{Churn, Resident};
use super::{Faults, dice};
use crate::race::stage::Stage;
use belay_lab::api::{ContainerState, PodSandboxState};
use belay_lab::cri::Cri;

const CLIENTS: usize = 16;
/// Each poll lists everything, and asks for the status of every other ready pod and of this many steady ones.
const STATUSES: usize = 10;

pub async fn run(stage: &Stage<'_>, faults: &Faults, seed: u64, span: Duration, pods: usize) -> Result<String> {
    let churn = Churn::new(&stage.client);
    let residents = churn.settle(pods).await?;
    let end = Instant::now() + span;
    let churner = async |index| {
        let mut dice = dice(seed, index);
        while Instant::now() < end {
            faults.note(churn.cycle(&mut dice).await);
        }
    };
    let mut poller = Poller::new(Cri::new(&stage.daemon.socket), &residents);
    let polling = async {
        let mut ticks = interval(Duration::from_millis(100));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Burst);
        while Instant::now() < end || churn.lives.get() == 0 && faults.is_empty() {
            ticks.tick().await;
            faults.note(poller.poll().await);
        }
    };
    tokio::join!(polling, join_all((0..CLIENTS).map(churner)));
    for batch in residents.chunks(CLIENTS) {
        join_all(batch.iter().map(async |resident| faults.note(churn.see_off(resident).await))).await;
    }
    let polls = poller.polls;
    let lives = churn.lives.get();
    let seen = poller.sandboxes.0.len() - pods;
    ensure!(seen > 0, "no poll saw a pod come or go");
    Ok(format!("{polls} polls of {pods} steady pods in {span:?}, while {lives} others lived; {seen} of them were seen"))
}

/// The order in which a sandbox or a container may be seen.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Age {
    Starting,
    Live,
    Ended,
    Gone,
}

#[derive(Default)]
struct Ages(HashMap<String, Age>);

impl Ages {
    fn advance(&mut self, mut listed: HashMap<String, Age>) -> Result<()> {
        let mut backwards = Vec::new();
        for (id, age) in &mut self.0 {
            let now = listed.remove(id).unwrap_or(Age::Gone);
            if now < *age {
                backwards.push(format!("{id} went from {age:?} to {now:?}"));
            }
            *age = now;
        }
        self.0.extend(listed);
        ensure!(backwards.is_empty(), "{}", backwards.join(", "));
        Ok(())
    }
}

struct Poller<'a> {
    cri: Cri,
    residents: &'a [Resident],
    sandboxes: Ages,
    containers: Ages,
    polls: usize,
}

impl<'a> Poller<'a> {
    fn new(cri: Cri, residents: &'a [Resident]) -> Self {
        Self { cri, residents, sandboxes: Ages::default(), containers: Ages::default(), polls: 0 }
    }

    async fn poll(&mut self) -> Result<()> {
        self.polls += 1;
        let (sandboxes, containers) = tokio::try_join!(self.cri.list(), self.cri.list_containers())?;
        // NOTREADY is both the first state of a sandbox and the last.
        let sandboxes =
            sandboxes.into_iter().map(|sandbox| match (sandbox.state(), self.sandboxes.0.get(&sandbox.id)) {
                (PodSandboxState::SandboxReady, _) => (sandbox.id, Age::Live),
                (_, None | Some(Age::Starting)) => (sandbox.id, Age::Starting),
                _ => (sandbox.id, Age::Ended),
            });
        let sandboxes: HashMap<_, _> = sandboxes.collect();
        let mut live: Vec<String> = sandboxes.keys().filter(|id| sandboxes[*id] == Age::Live).cloned().collect();
        let containers = containers.into_iter().map(|container| match container.state() {
            ContainerState::ContainerCreated | ContainerState::ContainerUnknown => (container.id, Age::Starting),
            ContainerState::ContainerRunning => (container.id, Age::Live),
            ContainerState::ContainerExited => (container.id, Age::Ended),
        });
        self.sandboxes.advance(sandboxes).and(self.containers.advance(containers.collect()))?;
        let mut holders = HashMap::new();
        for Resident { id, main, address, .. } in self.residents {
            let ages = (self.sandboxes.0.get(id), self.containers.0.get(main));
            ensure!(ages == (Some(&Age::Live), Some(&Age::Live)), "the steady pod {id} and its container are {ages:?}");
            ensure!(holders.insert(address.clone(), id).is_none(), "two steady pods have {address}");
        }
        let first = self.polls * STATUSES;
        let turn = (first..first + STATUSES).map(|index| &self.residents[index % self.residents.len()]);
        try_join_all(turn.map(async |Resident { id, address, .. }| {
            ensure!(self.address(id).await?.as_ref() == Some(address), "the steady pod {id} has lost {address}");
            Ok(())
        }))
        .await?;
        live.retain(|id| self.residents.iter().all(|resident| resident.id != *id));
        for (id, address) in live.iter().zip(try_join_all(live.iter().map(|id| self.address(id))).await?) {
            // Two answers are not of one instant. Both were live at once if both still say so.
            if let Some(address) = address
                && let Some(other) = holders.insert(address.clone(), id)
            {
                let are_both = self.address(id).await?.is_some() && self.address(other).await?.is_some();
                ensure!(!are_both, "{id} and {other} are both ready with {address}");
            }
        }
        Ok(())
    }

    /// The address of a sandbox that is ready and has one.
    async fn address(&self, id: &str) -> Result<Option<String>> {
        let status = match self.cri.status(id).await {
            Err(refusal) if refusal.code() == Code::NotFound => return Ok(None),
            answer => answer?,
        };
        let is_ready = status.state() == PodSandboxState::SandboxReady;
        Ok(status.network.map(|network| network.ip).filter(|address| is_ready && !address.is_empty()))
    }
}

#[test]
fn a_step_backwards_or_a_return_is_a_fault() {
    let listed = |age| HashMap::from([("a".to_owned(), age)]);
    let mut ages = Ages::default();
    assert!(ages.advance(listed(Age::Live)).is_ok() && ages.advance(listed(Age::Ended)).is_ok());
    assert!(ages.advance(listed(Age::Live)).is_err());
    assert!(ages.advance(HashMap::new()).is_ok() && ages.advance(listed(Age::Ended)).is_err());
}
