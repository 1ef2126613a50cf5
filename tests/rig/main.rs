//! The rig that every other test trusts: the census sees each kind of leak, and a node leaves nothing behind.

mod limits;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use belay_lab::census::{Census, Kind};
use belay_lab::prelude::*;

#[test]
fn the_census_sees_each_kind_of_leak() {
    on_node(async |node| {
        let root = node.dir.join("root");
        std::fs::create_dir_all(root.join("pods"))?;
        let take = async || Census::take(&node.cni, Some(std::process::id()), &[&root]).await;
        let baseline = take().await?;
        take().await?.keep(|kind, _| kind != Kind::Process).matches(&baseline)?;

        let plugins = &node.cni.bin_dir;
        let config = node.cni.render(&Network::default());
        let mut bridge = config["plugins"][0].clone();
        (bridge["name"], bridge["cniVersion"]) = ("lab".into(), "1.0.0".into());
        sh(format!(
            "cd {root:?}; touch pods/net; unshare --net=pods/net true
             unshare --ipc sleep 3600 >/dev/null 2>&1 &
             export CNI_COMMAND=ADD CNI_CONTAINERID=leak CNI_NETNS=$PWD/pods/net CNI_IFNAME=eth0 CNI_PATH={plugins:?}
             {plugins:?}/gated-bridge <<<'{bridge}'"
        ))
        .await?;
        belay_lab::cgroup::create("/lab/leak")?;
        let _descriptor = std::fs::File::open(&root)?;

        let census = take().await?;
        let leaked = census.beyond(&baseline);
        use Kind::*;
        for kind in [Lease, Link, NatRule, Namespace, Mount, Cgroup, Process, File, Descriptor, PendingDel] {
            assert!(leaked.count(kind) > 0, "no {kind:?} in\n{leaked}");
        }
        assert!(census.matches(&baseline).is_err() && baseline.matches(&census).is_err());
        Ok(())
    })
}

#[test]
#[should_panic = "the test failed on its node"]
fn a_failure_on_the_node_fails_the_test() {
    // The inner run expects the same panic, so it has to fail in another way.
    on_node(async |_| std::process::exit(3))
}

#[tokio::test]
async fn a_node_is_gone_after_its_script_is_killed() -> Result<()> {
    let script = "mkdir -p \"$(dirname \"$(find /sys/fs/cgroup -name cgroup.procs | head -1)\")/made\"; echo $BELAY_NODE; sleep 3600";
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/hack/in-node"));
    let mut node = command.args(["sh", "-ec", script]).stdout(Stdio::piped()).spawn()?;
    let scratch = PathBuf::from(BufReader::new(node.stdout.take().unwrap()).lines().next().context("no output")??);
    let name = scratch.file_name().context("no scratch directory")?;
    let left = || -> Vec<PathBuf> {
        let cgroups = belay_lab::cgroup::all().into_iter().filter(|dir| dir.ends_with(name));
        cgroups.chain([scratch.clone()]).filter(|path| Path::exists(path)).collect()
    };
    assert!(!left().is_empty());
    node.kill()?;
    node.wait()?;
    eventually(async || left().is_empty().then_some(()).with_context(|| format!("{:?} remain", left()))).await
}
