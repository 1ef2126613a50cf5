//! Short storms, and the named races of hack/race. docs/development/race.md has the long ones.

use belay_lab::cgroup;
use belay_lab::prelude::*;
use belay_lab::wait::time_limit;
use belay_programs::race::storm::{Deletions, FailingDels, Neighbours, Storm};
use belay_programs::race::{Job, Race, Scenario, play};
use belay_programs::runtimes::Runtime;

fn holds(race: Race) {
    let body = async |node: &Node| {
        let verdict = play(node, Job { runtime: Runtime::Belay, race, seed: 7, grace: time_limit() }).await?;
        ensure!(verdict.is_sound(), "{}\n{}\n{}", verdict.summary, verdict.cell(), verdict.details);
        Ok(())
    };
    if race.is_storm() { on_node_alone(body) } else { on_node(body) }
}

#[test]
fn creates_cut_at_random_leave_nothing() {
    holds(Race::Storm(Storm::Cuts { count: 150, limit: None }));
}

#[test]
fn kills_at_random_leave_nothing() {
    holds(Race::Storm(Storm::Kills { count: 15, limit: None }));
}

#[test]
fn pulls_that_meet_faults_at_random_end_with_right_images() {
    holds(Race::Storm(Storm::Pulls { count: 12 }));
}

#[test]
fn steady_pods_stay_steady_amid_churn() {
    holds(Race::Storm(Storm::Steady { seconds: 5, pods: 10 }));
}

#[test]
fn pods_stop_and_exits_are_heard_beside_busy_neighbours() {
    // The storm's own second for each probe would test the machine's speed. More than the storm lasts would test nothing.
    let size = Neighbours { seconds: 6, pulls: 150, probes: 30, probe_timeout: 5, processes: 200 };
    holds(Race::Storm(Storm::Neighbours(size)));
}

#[test]
fn pods_deleted_at_random_instants_of_their_start_go_and_slow_ones_start() {
    holds(Race::Storm(Storm::Deletions(Deletions { count: 30, slow: 5, evented: false })));
}

#[test]
fn pods_whose_dels_fail_hang_and_heal_all_go_and_leave_nothing() {
    holds(Race::Storm(Storm::FailingDels(FailingDels { count: 24, hold: 3 })));
}

#[test]
fn a_stampede_of_stops_and_removes_is_all_answered() {
    holds(Race::Scenario(Scenario::Stampede));
}

#[test]
fn a_stop_at_any_instant_of_a_start_ends_the_container() {
    holds(Race::Scenario(Scenario::StopInStart));
}

#[test]
fn nri_plugins_hear_the_end_of_a_create_that_was_cancelled() {
    holds(Race::Scenario(Scenario::CancelInNri));
}

#[test]
fn the_judge_sees_an_address_that_a_lying_plugin_kept() {
    on_node(async |node| {
        let stage = belay_programs::race::stage::Stage::set(node, Runtime::Belay, &Network::default()).await?;
        stage.client.launch(&pod("web")).await?;
        let mut lie = node.cni.script("DEL:before", "exit 0");
        let mut verdict = belay_programs::race::Verdict::default();
        verdict.weigh(&stage.collect(Duration::ZERO).await?);
        lie.reached().await?;
        ensure!(!verdict.is_sound() && verdict.cell().starts_with("**leak**: 1 address"), "{}", verdict.cell());
        Ok(())
    });
}

#[test]
fn the_judge_blames_the_runtime_only_for_what_is_inside_a_pods_cgroup() {
    on_node(async |node| {
        let stage = belay_programs::race::stage::Stage::set(node, Runtime::Belay, &Network::default()).await?;
        let pod = stage.client.admit("web")?;
        let parent = belay_programs::race::stage::parent(&pod);
        stage.client.cri.run(&pod).await?;
        stage.client.release(&pod);
        ensure!(!cgroup::directories(parent).is_empty(), "the pod's init did not keep its cgroup in use");
        let stray = format!("{parent}/stray");
        cgroup::create(&stray)?;
        ensure!(!stage.collect(Duration::ZERO).await?.is_clean());
        cgroup::remove(&stray)?;
        let aftermath = stage.collect(time_limit()).await?;
        ensure!(aftermath.is_clean(), "{}", aftermath.held);
        Ok(())
    });
}
