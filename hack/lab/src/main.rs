//! The commands behind the scripts in hack/.

use clap::Parser;

/// belay's demo, race suite and benchmarks. Run them through the scripts in hack/.
#[derive(Parser)]
enum Command {
    /// Stop a pod in the middle of a hung CNI ADD, and show what the node held
    Demo,
    /// Run critest with stand-in images
    Critest(belay_lab::critest::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Critest(options) => belay_lab::critest::run(&options).await,
        Command::Demo => belay_lab::demo::run().await,
    }
}
