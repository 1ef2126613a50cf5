//! hack/e2e: Kubernetes' own node tests, on a whole one-node cluster. docs/development/e2e.md has its precautions.

mod images;
mod journal;
mod policy;
mod suite;

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use self::journal::{Journal, Outcome};
use belay_lab::cluster::Cluster;
use belay_lab::cni::Network;
use belay_lab::image::digest;
use belay_lab::node::Node;
use belay_lab::process::on_disposable_machine;
use belay_lab::registry::Registry;

#[derive(clap::Args)]
pub struct Options {
    /// The directory for the journal and the logs. A test with a result there is not run again
    #[arg(long)]
    out: PathBuf,
    /// Run containerd, from PATH, in belay's place
    #[arg(long)]
    containerd: bool,
    /// The OCI runtime for belay, a name or a path
    #[arg(long, default_value = "runc", conflicts_with = "containerd")]
    oci_runtime: PathBuf,
    /// Only the tests whose names hold one of these texts
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Run the tests that have failed once more
    #[arg(long)]
    retry: bool,
    /// Run each test this many times in a row, or until it does not pass
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,
    /// Print the results so far, and run nothing
    #[arg(long)]
    tally: bool,
    /// Tests at a time
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    jobs: u8,
}

pub async fn run(options: &Options) -> Result<()> {
    let node = Node::here().await?;
    fs::create_dir_all(&options.out)?;
    let journal = RefCell::new(Journal::open(&options.out.join("journal.jsonl"))?);
    let mut tests = suite::list(&node.dir).await?;
    tests.retain(|name| options.only.is_empty() || options.only.iter().any(|text| name.contains(text)));
    ensure!(!tests.is_empty(), "no test's name holds such a text");

    let in_vm = on_disposable_machine();
    for name in tests.iter().filter(|name| suite::is_only_for_the_vm(name)) {
        journal.borrow_mut().outcomes.entry(name.clone()).or_insert(Outcome::NeedsVm);
    }
    let is_due = |name: &&String| match journal.borrow().outcomes.get(*name) {
        _ if options.tally => false,
        None => true,
        Some(Outcome::NeedsVm) => in_vm,
        Some(Outcome::Started { in_vm: was_in_vm, .. }) => in_vm == *was_in_vm,
        Some(Outcome::Failed(_)) => options.retry,
        Some(Outcome::Passed | Outcome::Skipped(_)) => false,
    };
    let due: Vec<_> = tests.iter().filter(is_due).collect();
    if !due.is_empty() {
        let crashes = journal.borrow().crashed_boots.len();
        ensure!(
            in_vm || crashes < 2,
            "this machine has gone down {crashes} times during these tests: leave out --on-host"
        );
        let outcome = run_all(&node, options, &due, &journal).await;
        let logs = belay_lab::process::sh(format!("cp -r {:?}/logs {:?}", node.dir, options.out)).await;
        outcome.with_context(|| node.report()).and(logs)?;
    }
    tally(&tests, &journal.borrow(), &options.out)
}

async fn run_all(node: &Node, options: &Options, tests: &[&String], journal: &RefCell<Journal>) -> Result<()> {
    let in_vm = on_disposable_machine();
    node.cni.install(&Network::bridge("lab", "10.88.0.0/16").set("hairpinMode", true).portmap())?;
    let mut cluster = Cluster::start_whole(node).await?;
    let registry = Registry::start(node).await?;
    images::push_all(&registry, &cluster.pki).await?;
    ["registry.k8s.io", "gcr.io"].iter().try_for_each(|name| registry.stand_in_for(node, name))?;
    let runtime = match options.containerd {
        true => crate::runtimes::containerd(node).await?.start().await?,
        false => cluster.belay().oci_runtime(&options.oci_runtime).start().await?,
    };
    let _kubelet = cluster.kubelet(&runtime.socket).config(json!({"maxPods": 110})).start(&cluster).await?;
    if !in_vm {
        policy::enforce(&cluster).await?;
    }
    cluster.check()?;

    let run_one = async |name: &&String| {
        let boot_id = journal.borrow().boot_id.clone();
        journal.borrow_mut().note(name, Outcome::Started { boot_id, in_vm })?;
        let mut outcome = Outcome::Passed;
        for _ in 0..options.repeat {
            let start = Instant::now();
            outcome = suite::run(&cluster, name, &log_of(name, &options.out)).await?;
            println!("{:>4} s {}: {name}", start.elapsed().as_secs(), label(Some(&outcome)));
            if outcome != Outcome::Passed {
                break;
            }
        }
        journal.borrow_mut().note(name, outcome)
    };
    stream::iter(tests).map(run_one).buffer_unordered(options.jobs.into()).try_collect().await
}

fn log_of(test: &str, out: &Path) -> PathBuf {
    out.join(format!("{}.log", &digest(test.as_bytes())["sha256:".len()..][..12]))
}

fn label(outcome: Option<&Outcome>) -> &'static str {
    match outcome {
        Some(Outcome::Passed) => "passed",
        Some(Outcome::Failed(_)) => "failed",
        Some(Outcome::Skipped(_)) => "skipped itself",
        Some(Outcome::NeedsVm) => "not run, needs the virtual machine",
        Some(Outcome::Started { .. }) | None => "not run",
    }
}

/// Names every test that has not passed, and fails if one has failed.
fn tally(tests: &[String], journal: &Journal, out: &Path) -> Result<()> {
    let mut passed = 0;
    let mut failed = 0;
    println!();
    for name in tests {
        let outcome = journal.outcomes.get(name);
        match outcome {
            Some(Outcome::Passed) => passed += 1,
            Some(Outcome::Failed(_)) => {
                failed += 1;
                println!("failed: {name}\n    see {}", log_of(name, out).display());
            }
            Some(Outcome::Skipped(reason)) => println!("{}: {name}\n    {reason}", label(outcome)),
            _ => println!("{}: {name}", label(outcome)),
        }
    }
    println!("{passed} passed, {failed} failed, {} not run", tests.len() - passed - failed);
    ensure!(failed == 0, "{failed} tests failed");
    Ok(())
}
