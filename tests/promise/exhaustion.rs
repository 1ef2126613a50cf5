//! The node runs out of something. New work is refused with the cause, running pods keep their state, Stop and Remove
//! free what they can, and all recovers by itself. Each limit binds only this node, never the machine.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use belay_lab::cgroup::{self, PidsLimit};
use belay_lab::prelude::*;

/// A pod that was running before the shortage.
struct Steady {
    image: String,
    sandbox: api::PodSandboxStatus,
    container: api::ContainerStatus,
}

impl Steady {
    async fn start(belay: &Daemon, name: &str, image: &str) -> Result<Self> {
        let sandbox = belay.run(&pod(name)).await?;
        let container = belay.launch(&sandbox, &pod(name), &container("app", image)).await?;
        let sandbox = belay.status(&sandbox).await?;
        let container = belay.container_status(&container).await?;
        Ok(Self { image: image.into(), sandbox, container })
    }

    async fn is_unchanged(&self, belay: &Daemon) -> Result<()> {
        assert_eq!(belay.status(&self.sandbox.id).await?, self.sandbox);
        assert_eq!(belay.container_status(&self.container.id).await?, self.container);
        Ok(())
    }

    /// With the shortage over, the old container answers, a new one starts, and nothing has leaked.
    async fn recovers(&self, belay: &Daemon) -> Result<()> {
        self.is_unchanged(belay).await?;
        assert_eq!(belay.exec_sync(&self.container.id, &["echo", "alive"], 0).await?.stdout, b"alive\n");
        Self::start(belay, "later", &self.image).await?;
        belay.sweep_clean().await
    }
}

fn fill_blocks(disk: &Path) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(disk.join("filler/blocks"))?;
    until_full(|| file.write_all(&[0; 4096]))
}

fn fill_inodes(disk: &Path) -> Result<()> {
    let first = fs::read_dir(disk.join("filler"))?.count();
    let mut names = (first..).map(|number| disk.join(format!("filler/{number}")));
    until_full(|| File::create(names.next().unwrap()).map(drop))
}

fn until_full(mut take: impl FnMut() -> std::io::Result<()>) -> Result<()> {
    let error =
        std::iter::repeat_with(&mut take).take(100_000).find_map(Result::err).context("the disk never fills")?;
    ensure!(error.kind() == ErrorKind::StorageFull, error);
    Ok(())
}

async fn on_full_disks(node: &Node, fill: fn(&Path) -> Result<()>) -> Result<()> {
    let launcher = node.launcher();
    let disks = [launcher.root.clone(), launcher.state.clone(), PathBuf::from("/var/log/pods")];
    for disk in &disks {
        sh(format!("mount -t tmpfs -o X-mount.mkdir,size=24m,nr_inodes=2000 tmpfs {disk:?}; mkdir {disk:?}/filler"))
            .await?;
    }
    let mut belay = launcher.start().await?;
    let image = belay.pull_busybox(node).await?;
    let (steady, doomed) =
        (Steady::start(&belay, "steady", &image).await?, Steady::start(&belay, "doomed", &image).await?);
    let job = container("job", &image).shell("until test -e /signals/end; do sleep 0.05; done; seq 10000; exit 7");
    let job = belay.launch(&steady.sandbox.id, &pod("steady"), &job.mount(&node.dir, "/signals")).await?;
    let fill_all = || disks.iter().try_for_each(|disk| fill(disk));
    fill_all()?;

    belay.run(&pod("new")).await.failed(&["shop/new", "No space left on device"])?;
    let another = container("another", &image);
    belay.create_container(&steady.sandbox.id, &pod("steady"), &another).await.failed(&["No space left on device"])?;
    assert_eq!((belay.list().await?.len(), belay.list_containers().await?.len(), node.cni.leases().len()), (2, 3, 2));

    fs::write(node.dir.join("end"), "")?;
    assert_eq!(belay.exited(&job).await?.exit_code, 7);
    belay.stop_container(&job, 0).await?;

    fill_all()?;
    let listed = (belay.list().await?, belay.list_containers().await?);
    belay.crash().await?;
    assert_eq!((belay.list().await?, belay.list_containers().await?), listed);
    assert_eq!(belay.container_status(&job).await?.exit_code, 7);
    steady.is_unchanged(&belay).await?;

    belay.stop(&doomed.sandbox.id).await?;
    fill_all()?;
    belay.remove(&doomed.sandbox.id).await?;
    assert_eq!(node.cni.leases().len(), 1);

    for disk in &disks {
        fs::remove_dir_all(disk.join("filler"))?;
    }
    belay.remove(&belay.run(&pod("new")).await?).await?;
    belay.crash().await?;
    steady.recovers(&belay).await
}

#[test]
fn with_no_free_block_pods_stay_listed_exits_are_seen_and_removal_works() {
    on_node(async |node| on_full_disks(node, fill_blocks).await)
}

#[test]
fn with_no_free_inode_pods_stay_listed_exits_are_seen_and_removal_works() {
    on_node(async |node| on_full_disks(node, fill_inodes).await)
}

/// Sets the daemon's soft limit on descriptors.
async fn allow_descriptors(belay: &Daemon, count: usize) -> Result<()> {
    sh(format!("prlimit --pid {} --nofile={count}:", belay.pid())).await.map(drop)
}

const NO_DESCRIPTORS: &str = "Too many open files";
const PLENTY: usize = 1024;

#[test]
fn work_that_runs_out_of_descriptors_at_any_step_names_the_cause_and_leaks_nothing() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/24").gated())?;
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let steady = Steady::start(&belay, "steady", &image).await?;
        let empty = belay.baseline.clone();
        belay.mark_baseline().await?;

        // One more descriptor each time lets the work get a step further.
        let open = fs::read_dir(format!("/proc/{}/fd", belay.pid()))?.count();
        let config = pod("new").shared_pid();
        let app = container("app", &image);
        for limit in open - 1.. {
            allow_descriptors(&belay, limit).await?;
            let outcome = async { belay.launch(&belay.run(&config).await?, &config, &app).await }.await;
            steady.is_unchanged(&belay).await?;
            allow_descriptors(&belay, PLENTY).await?;
            for sandbox in belay.list().await?.iter().filter(|sandbox| sandbox.id != steady.sandbox.id) {
                belay.remove(&sandbox.id).await?;
            }
            belay.clean().await.with_context(|| format!("with a limit of {limit}"))?;
            match outcome {
                Ok(_) => {
                    ensure!(limit > open, "the limit never bit");
                    break;
                }
                Err(error) => {
                    ensure!(format!("{error:#}").contains(NO_DESCRIPTORS), "at a limit of {limit}: {error:#}")
                }
            }
        }
        belay.baseline = empty;
        steady.recovers(&belay).await
    })
}

#[test]
fn without_descriptors_a_removal_and_a_new_client_are_served_later() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let (steady, doomed) =
            (Steady::start(&belay, "steady", &image).await?, Steady::start(&belay, "doomed", &image).await?);
        allow_descriptors(&belay, 3).await?;
        let newcomer = Cri::new(&belay.socket).version();
        belay.remove(&doomed.sandbox.id).await.failed(&[NO_DESCRIPTORS])?;
        steady.is_unchanged(&belay).await?;
        assert!(!belay.is_ready(&doomed.sandbox.id).await? && !newcomer.is_finished());

        allow_descriptors(&belay, PLENTY).await?;
        newcomer.await?;
        eventually(async || belay.status(&doomed.sandbox.id).await.refused(Code::NotFound, &[])).await?;
        steady.recovers(&belay).await
    })
}

#[test]
fn after_a_restart_with_fewer_descriptors_than_containers_need_stops_get_through() {
    on_node(async |node| {
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let config = pod("crowd").shared_pid();
        let sandbox = belay.run(&config).await?;
        let mut containers = Vec::new();
        for index in 0..70 {
            containers.push(belay.launch(&sandbox, &config, &container(&index.to_string(), &image)).await?);
        }
        belay.command.splice(..0, ["prlimit", "--nofile=128"].map(Into::into));
        belay.crash().await?;
        let limit = sh(format!("prlimit --pid {} --nofile --noheadings -o SOFT", belay.pid())).await?;
        assert_eq!(limit.trim(), "128");

        // Most of these are past the share of watches that hold a descriptor.
        for id in containers.iter().step_by(10) {
            belay.stop_container(id, 600).await?;
            assert_eq!(belay.container_status(id).await?.exit_code, 0);
        }
        belay.stop(&sandbox).await?;
        ensure!(!belay.log().contains(NO_DESCRIPTORS));
        belay.sweep_clean().await
    })
}

#[test]
fn a_pull_outlasts_a_time_in_which_no_thread_can_be_started() {
    on_node(async |node| {
        let belay = node.belay().await?;
        let registry = Registry::start(node).await?;
        registry.stand_in_for(node, "lab.test")?;
        let layers = (0..4).map(|seed| Layer::default().file("data", belay_lab::image::noise(seed, 1 << 20)));
        registry.push("data", &Image::of(layers).build());
        let limit = PidsLimit::on(belay.pid())?;
        limit.set("0")?;
        let pull = belay.pull("lab.test/data:latest");
        eventually(async || limit.was_hit().then_some(()).context("no thread was refused")).await?;
        limit.set("max")?;
        // The release build aborts at a panic.
        let pulled = pull.await;
        ensure!(!belay.log().contains("panicked") && pulled.is_ok(), "{pulled:?}");
        Ok(())
    })
}

#[test]
fn when_fork_fails_new_work_is_refused_and_a_removal_finishes_later() {
    on_node(async |node| {
        cgroup::create("/starved")?;
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let (steady, doomed) =
            (Steady::start(&belay, "steady", &image).await?, Steady::start(&belay, "doomed", &image).await?);
        let limit = PidsLimit::on(belay.pid())?;
        limit.set("0")?;

        let cause = ["Resource temporarily unavailable"];
        belay.run(&pod("new")).await.failed(&cause)?;
        belay.exec_sync(&steady.container.id, &["true"], 0).await.failed(&cause)?;
        belay.remove(&doomed.sandbox.id).await.failed(&cause)?;
        match belay.container_status(&doomed.container.id).await {
            Ok(_) => assert_ne!(belay.exited(&doomed.container.id).await?.exit_code, 0, "killing needs no fork"),
            gone => drop(gone.refused(Code::NotFound, &[])?),
        }
        steady.is_unchanged(&belay).await?;

        limit.set("max")?;
        eventually(async || (belay.list().await?.len() == 1).then_some(()).context("the undo is unfinished")).await?;
        steady.recovers(&belay).await
    })
}

/// The real limit is the whole machine's, so strace plays the kernel's part.
#[test]
fn nothing_depends_on_an_inotify_instance() {
    on_node(async |node| {
        let calls = "?inotify_init,inotify_init1";
        let strace =
            format!("strace -DD -f --seccomp-bpf -o /dev/null -e trace={calls} -e inject={calls}:error=EMFILE");
        let control = sh(format!(
            ": >/run/f; read -r said < <(exec {strace} tail -f /run/f 2>&1 >/dev/null); kill $!; echo $said"
        ))
        .await?;
        assert!(control.contains("inotify cannot be used"), "{control}");

        fs::remove_file(node.cni.conf_file())?;
        let mut belay = node.launcher().through(&strace.split(' ').collect::<Vec<_>>()).start().await?;
        let image = belay.pull_busybox(node).await?;
        node.cni.install(&Network::default())?;
        let is_ready =
            async || Ok::<_, tonic::Status>(belay.conditions().await?.iter().all(|condition| condition.status));
        eventually(async || is_ready().await?.then_some(()).context("the config goes unnoticed")).await?;
        let sandbox = belay.run(&pod("web")).await?;
        let job = belay.launch(&sandbox, &pod("web"), &container("job", &image).shell("exit 7")).await?;
        assert_eq!(belay.exited(&job).await?.exit_code, 7);
        belay.sweep_clean().await
    })
}

#[test]
fn an_empty_address_pool_refuses_new_pods_until_one_goes() {
    on_node(async |node| {
        node.cni.install(&Network::bridge("lab", "10.88.0.0/29").gated())?;
        let mut belay = node.belay().await?;
        let image = belay.pull_busybox(node).await?;
        let steady = Steady::start(&belay, "steady", &image).await?;
        let runs = (0..8).map(|index| belay.run(&pod(&format!("web-{index}"))));
        let (started, refused): (Vec<_>, Vec<_>) =
            futures_util::future::join_all(runs).await.into_iter().partition(Result::is_ok);
        for refusal in refused {
            refusal.failed(&["CNI ADD", "no IP addresses available"])?;
        }
        assert_eq!((started.len(), belay.list().await?.len(), node.cni.leases().len()), (4, 5, 5));
        belay.stop(&started[0].clone()?).await?;
        steady.recovers(&belay).await
    })
}
