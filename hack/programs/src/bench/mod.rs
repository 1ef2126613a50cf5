//! hack/bench: belay against the floor and against other runtimes. docs/development/performance.md has the method.

mod chart;
mod cold_start;
mod first_instruction;
mod floor;
mod growth;
mod idle;
mod large_pulls;
mod pass;
mod pull;
mod report;
mod rows;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::rows::Samples;
use self::rows::{Column, Row};
use crate::job;
use crate::race::or_else;
use crate::runtimes::{Runtime, program, version_of};
use belay_lab::node::Node;

/// The bound on what takes many seconds at best.
const LONG: Duration = Duration::from_secs(900);
const PULLS: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// [default: belay and those on PATH]
    #[arg(long, value_delimiter = ',')]
    runtimes: Vec<Runtime>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    passes: u8,
    /// The directory for bench.md, bench.json and bench.svg
    #[arg(long, default_value = "target/bench", overrides_with = "out")]
    out: PathBuf,
    /// The directory that keeps the large image between runs
    #[arg(long, default_value = "target/bench/image")]
    cache: PathBuf,
}

/// What one node measures.
#[derive(Serialize, Deserialize)]
pub enum Job {
    Floor,
    Pass { runtime: Runtime, rows: Vec<Row> },
    Pull { runtime: Runtime, is_synced: bool, image: PathBuf },
    LargePull { row: Row, column: Column, cache: PathBuf },
    FirstInstruction { runtime: Runtime },
    ColdStart { runtime: Runtime, row: Row },
    Idle { runtime: Runtime },
    Growth,
}

pub async fn measure(node: &Node, job: Job) -> Result<Samples> {
    match job {
        Job::Floor => floor::measure(node).await,
        Job::Pass { runtime, rows } => pass::measure(node, runtime, &rows).await,
        Job::Pull { runtime, is_synced, image } => pull::measure(node, runtime, is_synced, &image).await,
        Job::LargePull { row, column, cache } => large_pulls::measure(node, row, column, &cache).await,
        Job::FirstInstruction { runtime } => first_instruction::measure(node, runtime).await,
        Job::ColdStart { runtime, row } => cold_start::measure(node, runtime, row).await,
        Job::Idle { runtime } => idle::measure(node, runtime).await,
        Job::Growth => growth::measure(node).await,
    }
}

struct Step {
    name: String,
    job: Job,
}

/// A step that fails leaves its figures out and fails the run at its end, so that the rest is not lost.
pub async fn run(options: Options) -> Result<()> {
    let rows = or_else(&options.rows, Row::value_variants());
    let runtimes = or_else(&options.runtimes, &Runtime::available());
    fs::create_dir_all(&options.out).with_context(|| format!("making {:?}", options.out))?;
    let setting = setting(&runtimes)?;
    let steps = plan(&options, &rows, &runtimes)?;
    let start = Instant::now();
    let mut samples = Samples::default();
    let mut failed = Vec::new();
    for (index, Step { name, job }) in steps.iter().enumerate() {
        eprintln!("[{:3} s] {}/{} {name}", start.elapsed().as_secs(), index + 1, steps.len());
        match job::send_alone("bench-job", job).await {
            Ok(answer) => samples.merge(answer, &rows),
            Err(error) => {
                eprintln!("{error:#}");
                failed.push(name.as_str());
            }
        }
    }
    let lines = report::lines(&samples);
    let passes = options.passes;
    let took = start.elapsed().as_secs();
    let text = format!(
        "{}{setting}\nPasses: {passes}, in {took} s. A pull from loopback has at most {PULLS}. The other pulls, growth and the \
         rows under a kubelet have one, idle CPU over {:?}.\n",
        report::tables(&lines),
        idle::WINDOW,
    );
    let json = json!({"setting": setting, "passes": passes, "failed": failed, "rows": lines, "samples": samples});
    print!("\n{text}");
    for (kind, content) in [("md", text), ("json", format!("{json:#}\n")), ("svg", chart::draw(&lines, &setting))] {
        fs::write(options.out.join(format!("bench.{kind}")), content)?;
    }
    eprintln!("Wrote bench.md, bench.json and bench.svg in {}", options.out.display());
    anyhow::ensure!(failed.is_empty(), "these steps failed: {}", failed.join("; "));
    Ok(())
}

fn plan(options: &Options, rows: &[Row], runtimes: &[Runtime]) -> Result<Vec<Step>> {
    let wants = |some: &[Row]| some.iter().any(|row| rows.contains(row));
    let is_in_a_pass = |row: &Row| *row < Row::Pull || *row == Row::Logs;
    let image = std::path::absolute(&options.cache)?;
    if wants(&[Row::Pull, Row::PullUnsynced]) {
        pull::prepare(&image)?;
    }
    let mut steps = Vec::new();
    for pass in 0..usize::from(options.passes) {
        let step = |what: String, job| Step { name: format!("pass {}: {what}", pass + 1), job };
        let (mut passes, mut pulls) = (Vec::new(), Vec::new());
        if wants(&pass::ONE_BY_ONE) || wants(&[Row::RunHost]) {
            passes.push(step("the floor".into(), Job::Floor));
        }
        for &runtime in runtimes {
            if rows.iter().any(is_in_a_pass) {
                passes.push(step(runtime.to_string(), Job::Pass { runtime, rows: rows.to_vec() }));
            }
            let kinds = match runtime {
                Runtime::Belay => vec![(true, wants(&[Row::Pull, Row::PullUnsynced]))],
                Runtime::Crio => vec![(false, wants(&[Row::PullUnsynced]))],
                Runtime::Containerd => vec![(true, wants(&[Row::Pull])), (false, wants(&[Row::PullUnsynced]))],
            };
            for (is_synced, _) in kinds.into_iter().filter(|(_, is_wanted)| *is_wanted && pass < PULLS) {
                let what = format!("{runtime} pulls{}", if is_synced { " and syncs" } else { "" });
                pulls.push(step(what, Job::Pull { runtime, is_synced, image: image.clone() }));
            }
        }
        // None always goes first, or always after the same other.
        for mut group in [passes, pulls] {
            fastrand::Rng::with_seed(pass as u64).shuffle(&mut group);
            steps.extend(group);
        }
    }
    if wants(&[Row::PullLayer]) {
        large_pulls::prepare(&image)?;
    }
    for &row in rows.iter().filter(|row| row.is_large_pull()) {
        let passes = if row == Row::PullLayer { PULLS.min(options.passes.into()) } else { 1 };
        let has = |runtime| runtimes.contains(&runtime);
        let columns = [
            (Column::Floor, row <= Row::PullRanges),
            (Column::Belay, has(Runtime::Belay)),
            (Column::Containerd, has(Runtime::Containerd)),
            (Column::ContainerdWithRanges, has(Runtime::Containerd)),
        ];
        for (column, _) in columns.repeat(passes).into_iter().filter(|(_, is_wanted)| *is_wanted) {
            let job = Job::LargePull { row, column, cache: image.clone() };
            steps.push(Step { name: format!("{column}: {}", row.spec().title), job });
        }
    }
    for &runtime in runtimes.iter().filter(|_| wants(&[Row::FirstInstruction])) {
        steps.push(Step { name: format!("{runtime} under a kubelet"), job: Job::FirstInstruction { runtime } });
    }
    for row in [Row::ColdInit, Row::ColdPods].into_iter().filter(|row| rows.contains(row)) {
        let step =
            |&runtime| Step { name: format!("{runtime}: {}", row.spec().title), job: Job::ColdStart { runtime, row } };
        steps.extend(runtimes.iter().map(step));
    }
    for &runtime in runtimes.iter().filter(|_| wants(&[Row::IdleCpu, Row::ScrapedCpu])) {
        steps.push(Step { name: format!("{runtime} idle under a kubelet"), job: Job::Idle { runtime } });
    }
    if rows.iter().any(|row| row.is_growth()) && runtimes.contains(&Runtime::Belay) {
        steps.push(Step { name: "belay's growth".into(), job: Job::Growth });
    }
    Ok(steps)
}

/// The versions and the machine.
fn setting(runtimes: &[Runtime]) -> Result<String> {
    let names: Vec<String> = runtimes.iter().map(|runtime| runtime.with_version()).collect::<Result<_>>()?;
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism()?;
    let model = model.map_or("unknown CPU", |(_, model)| model);
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let crun = version_of(&program("crun")?)?;
    let linux = release.split(['-', '\n']).next().unwrap_or_default();
    Ok(format!("{}; crun {crun}; Linux {linux}; {cores} cores of {model}.", names.join(", ")))
}
