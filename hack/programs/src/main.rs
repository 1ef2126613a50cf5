//! The commands behind the scripts in hack/.

use clap::Parser;

/// belay's demo, race suite and benchmarks. Run them through the scripts in hack/.
#[derive(Parser)]
enum Command {
    /// Stop a pod in the middle of a hung CNI ADD, and show what the node held
    Demo,
    /// Check what a power cut left, and work until the next
    PowerCut(belay_programs::power::Options),
    /// Run critest with stand-in images
    Critest(belay_programs::critest::Options),
    /// Run Kubernetes' node tests on a one-node cluster
    E2e(belay_programs::e2e::Options),
    /// Set up a cluster with kubeadm, and run a command or a shell beside it
    Cluster { command: Vec<std::ffi::OsString> },
    /// Time the deletion of pods that are stuck while they start
    BenchDelete(belay_programs::bench_delete::Options),
    /// Race a runtime, and show what held and what leaked
    Race(belay_programs::race::Options),
    /// Measure belay, the bare work under it, and other runtimes
    Bench(belay_programs::bench::Options),
    /// One part of `race`, on the node that was made for it
    #[command(hide = true)]
    RaceJob { job: String },
    /// One part of `bench`, likewise
    #[command(hide = true)]
    BenchJob { job: String },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Critest(options) => belay_programs::critest::run(&options).await,
        Command::E2e(options) => belay_programs::e2e::run(&options).await,
        Command::Demo => belay_programs::demo::run().await,
        Command::RaceJob { job } => belay_programs::job::serve(&job, belay_programs::race::play).await,
        Command::Bench(options) => belay_programs::bench::run(options).await,
        Command::BenchJob { job } => belay_programs::job::serve(&job, belay_programs::bench::measure).await,
        Command::Race(options) => belay_programs::race::run(options).await,
        Command::PowerCut(options) => belay_programs::power::run(&options).await,
        Command::Cluster { command } => belay_programs::shell::run(command).await,
        Command::BenchDelete(options) => belay_programs::bench_delete::run(options).await,
    }
}
