//! Every step, ended in every way.
//!
//! Each test first watches one undisturbed run of its scenario to learn the failpoints, so a new step is covered as
//! soon as it has one. Then it runs the scenario once for each, holds the daemon there, and ends the work.

use belay_lab::census::Kind;
use belay_lab::gate::Gate;
use belay_lab::prelude::*;
use futures_util::future::{MaybeDone, maybe_done};

use crate::scenario::{Scenario, Setup, Stage, Start, running_containers};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Stop,
    Remove,
    Cancel,
    Error,
    Sigkill,
}

/// A failpoint, and how many arrivals at it come first.
#[derive(Clone, Debug)]
struct Point {
    name: String,
    earlier: usize,
}

macro_rules! sweeps {
    ($($module:ident: $setup:ident $scenario:ident, $($test:ident = $ending:ident),+;)+) => {$(
        mod $module {
            use super::*;
            $(
                #[test]
                fn $test() {
                    on_node(async |node| sweep(node, Scenario::$scenario, Setup::$setup, Ending::$ending).await)
                }
            )+
        }
    )+};
}

// Recovery has no caller that could cancel it.
sweeps! {
    create: Plain Create, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    launch: Plain Launch, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    pull: Plain Pull, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    repull: Plain Repull, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    exec: Plain Exec, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    resize: Plain Resize, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    retire: Plain Retire, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    teardown: Plain Teardown, stop = Stop, remove = Remove, cancel = Cancel, error = Error, sigkill = Sigkill;
    defer: Plain Defer, stop = Stop, error = Error, sigkill = Sigkill;
    recovery: Plain Recovery, stop = Stop, remove = Remove, error = Error, sigkill = Sigkill;
    reboot: Plain Reboot, stop = Stop, remove = Remove, error = Error, sigkill = Sigkill;
    gvisor_create: Gvisor Create, stop = Stop, error = Error, sigkill = Sigkill;
    gvisor_launch: Gvisor Launch, stop = Stop, sigkill = Sigkill;
    gvisor_teardown: Gvisor Teardown, error = Error, sigkill = Sigkill;
    nri_create: Nri Create, stop = Stop, cancel = Cancel, error = Error, sigkill = Sigkill;
    nri_launch: Nri Launch, stop = Stop, error = Error, sigkill = Sigkill;
    nri_teardown: Nri Teardown, error = Error, sigkill = Sigkill;
}

async fn sweep(node: &Node, scenario: Scenario, setup: Setup, ending: Ending) -> Result<()> {
    let (stage, mut belay) = Stage::set(node, scenario, setup).await?;
    let points = discover(node, &stage, &mut belay).await?;
    ensure!(!points.is_empty(), "{scenario:?} reached no failpoint: is this a release build?");
    let has_nri_step = points.iter().any(|point| point.name.contains("nri"));
    ensure!(has_nri_step == (setup == Setup::Nri), "{setup:?} {scenario:?} reached {points:?}");
    for point in &points {
        trial(node, &stage, &mut belay, point, ending).await.with_context(|| format!("{ending:?} at {point:?}"))?;
    }
    let names: Vec<_> = points.iter().map(|point| point.name.as_str()).collect();
    println!("{scenario:?} held against {ending:?} at {} points: {}", points.len(), names.join(" "));
    Ok(())
}

async fn discover(node: &Node, stage: &Stage, belay: &mut Daemon) -> Result<Vec<Point>> {
    let start = stage.prepare(node, belay).await?;
    let before = node.failpoints.events().len();
    if stage.restarts() {
        belay.spawn()?;
    }
    stage.act(node, belay, &start).await?;
    if stage.scenario == Scenario::Reboot {
        // Nothing that a client can see marks the end of the undo, but Stop waits for it.
        belay.stop(&start.sandbox).await?;
    }
    let mut points: Vec<Point> = Vec::new();
    for event in node.failpoints.events().split_off(before) {
        points.push(Point {
            earlier: points.iter().filter(|point| point.name == event.point).count(),
            name: event.point,
        });
    }
    clear(stage, belay).await?;
    Ok(points)
}

async fn trial(node: &Node, stage: &Stage, belay: &mut Daemon, point: &Point, ending: Ending) -> Result<()> {
    let mut start = stage.prepare(node, belay).await?;
    let name = point.name.clone();
    let earlier = point.earlier;
    let mut seen = 0;
    let mut gate = node.failpoints.hold_if(&point.name, move |event| {
        seen += usize::from(event.point == name);
        event.point == name && seen == earlier + 1
    });
    if stage.restarts() {
        belay.spawn()?;
    }
    let cri = belay.cri.clone();
    let known = start.clone();
    let mut act = Box::pin(maybe_done(stage.act(node, &cri, &known)));
    let arrival = tokio::select! {
        arrival = gate.reached() => arrival?,
        () = &mut act => gate.reached().await?,
    };
    let is_starting_up = arrival.subject == "-";
    if stage.scenario == Scenario::Create {
        start.sandbox = arrival.subject;
    }

    match ending {
        Ending::Stop | Ending::Remove => {
            if is_starting_up {
                // No call can come sooner than the socket.
                gate.answer("");
            }
            belay.ready().await?;
            let (ended, ()) = tokio::join!(end(node, stage, belay, &start.sandbox, ending, gate), &mut act);
            ended?;
            if let (Scenario::Create, MaybeDone::Done(outcome)) = (stage.scenario, &*act) {
                let error = outcome.as_ref().err().and_then(|error| error.downcast_ref::<tonic::Status>());
                ensure!(error.is_some_and(|error| error.code() == Code::Aborted), "the create answered {outcome:?}");
            }
            is_ended(node, stage, belay, &start.sandbox, ending).await.context("once the work had answered")?;
        }
        Ending::Error if is_starting_up => {
            gate.fail();
            ensure!(!belay.ended().await?.success(), "a daemon that could not start reported success");
            belay.start().await?;
        }
        Ending::Cancel => {
            drop(act);
            if stage.scenario == Scenario::Create {
                hears(belay, &start.sandbox, "the caller cancelled").await?;
            }
            belay.version().await?;
            gate.open();
        }
        Ending::Error => {
            gate.fail();
            (&mut act).await;
            let is_told =
                matches!(&*act, MaybeDone::Done(Err(error)) if format!("{error:#}").contains("fault injected"));
            let has_no_caller = stage.restarts() || stage.scenario == Scenario::Defer;
            ensure!(is_told || has_no_caller, "the caller was not told the cause");
        }
        Ending::Sigkill => {
            belay.kill().await?;
            drop((act, gate));
            restart(stage, belay).await?;
        }
    }
    settles(node, stage, belay, &start, ending).await?;
    clear(stage, belay).await
}

/// A plugin's new Synchronize is its only word of what has happened meanwhile.
async fn restart(stage: &Stage, belay: &mut Daemon) -> Result<()> {
    let synchronize = stage.plugin.as_ref().map(|plugin| plugin.script("Synchronize", ""));
    belay.start().await?;
    let Some(mut synchronize) = synchronize else { return Ok(()) };
    synchronize.reached().await.map(drop)
}

/// Stops or removes the sandbox while the daemon is held, and lets the daemon go on once it has heard.
async fn end(node: &Node, stage: &Stage, belay: &Daemon, sandbox: &str, ending: Ending, gate: Gate) -> Result<()> {
    let (call, logged) = match ending {
        Ending::Stop => (belay.stop(sandbox), "by StopPodSandbox"),
        _ => (belay.remove(sandbox), "by RemovePodSandbox"),
    };
    if matches!(stage.scenario, Scenario::Teardown | Scenario::Defer | Scenario::Reboot) {
        // Only the first reason to end is logged, so all that can be done is to queue behind the call.
        belay.version().await?;
    } else {
        hears(belay, sandbox, logged).await?;
    }
    gate.open();
    call.await?;
    is_ended(node, stage, belay, sandbox, ending).await.context("as OK was answered")
}

async fn hears(belay: &Daemon, sandbox: &str, reason: &str) -> Result<()> {
    let is_logged = || belay.log().lines().rev().any(|line| line.contains(sandbox) && line.contains(reason));
    eventually(async || is_logged().then_some(()).context("a held step keeps the owner from hearing")).await
}

/// What an OK from Stop or Remove claims.
async fn is_ended(node: &Node, stage: &Stage, belay: &Daemon, sandbox: &str, ending: Ending) -> Result<()> {
    match belay.status(sandbox).await {
        Ok(status) => {
            ensure!(ending == Ending::Stop && status.state() == api::PodSandboxState::SandboxNotready, "{status:?}")
        }
        gone => drop(gone.refused(Code::NotFound, &[])?),
    }
    let is_leased = || node.cni.leases().iter().any(|(_, owner)| owner == sandbox);
    let may_defer = stage.scenario == Scenario::Defer;
    let is_deferred = may_defer && belay.deferred_dels().await?.iter().any(|id| id == sandbox);
    ensure!(is_deferred || !is_leased(), "its address is still leased");
    ensure!(running_containers(belay, sandbox).await?.is_empty(), "a container is running");
    let believed = stage.plugin.as_ref().map(|plugin| plugin.beliefs().running).unwrap_or_default();
    ensure!(believed.is_empty(), "the plugin has not heard that {believed:?} stopped");
    let left = belay.census().await?.beyond(&belay.baseline);
    ensure!(!left.names(Kind::Process).any(|name| name.ends_with(" sleep")), "a container's process lives:\n{left}");
    Ok(())
}

/// What must come about with no further call.
async fn settles(node: &Node, stage: &Stage, belay: &Daemon, start: &Start, ending: Ending) -> Result<()> {
    if stage.restarts() {
        stage.recovered(node, belay, start).await?;
    }
    if matches!(ending, Ending::Stop | Ending::Remove) {
        return Ok(());
    }
    match stage.scenario {
        // Gone, or else whole: SIGKILL came after the create was committed, or before the removal was.
        Scenario::Create | Scenario::Teardown | Scenario::Defer => {
            eventually(async || match belay.status(&start.sandbox).await {
                Ok(status) if ending == Ending::Sigkill && status.state() == api::PodSandboxState::SandboxReady => {
                    is_whole(node, belay, start).await
                }
                other => other.refused(Code::NotFound, &[]).map(drop),
            })
            .await
        }
        Scenario::Launch | Scenario::Pull | Scenario::Repull | Scenario::Retire => is_whole(node, belay, start).await,
        Scenario::Exec | Scenario::Resize | Scenario::Recovery => {
            ensure!(running_containers(belay, &start.sandbox).await? == [&*start.container], "the container is lost");
            is_whole(node, belay, start).await
        }
        Scenario::Reboot => {
            ensure!(belay.exited(&start.container).await?.exit_code != 0, "an unknown exit code is shown as 0");
            Ok(())
        }
    }
}

async fn is_whole(node: &Node, belay: &Daemon, start: &Start) -> Result<()> {
    ensure!(belay.is_ready(&start.sandbox).await?, "the sandbox was disturbed");
    let ip = belay.ip(&start.sandbox).await?;
    let leases: Vec<_> = node.cni.leases().into_iter().filter(|(_, owner)| *owner == start.sandbox).collect();
    ensure!(leases.first().map(|lease| lease.0.to_string()).unwrap_or_default() == ip, "{ip:?} is not its lease");
    Ok(())
}

/// Removes what is listed. Anything else that the trial acquired shows in the census.
async fn clear(stage: &Stage, belay: &Daemon) -> Result<()> {
    if stage.scenario.pulls() {
        stage.check_and_remove_image(belay).await?;
    }
    belay.sweep_clean().await?;
    let Some(plugin) = &stage.plugin else { return Ok(()) };
    plugin.knows_of_nothing().await
}
