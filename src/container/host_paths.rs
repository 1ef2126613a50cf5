//! Looking up the node's paths that a container's config names, by themselves or through CDI devices.
//!
//! Such a path may be on a dead NFS or FUSE mount, where a system call never returns. So each is first looked up on a
//! thread that the create can leave behind, and that changes nothing of the container's. The later steps touch only
//! paths that have just answered.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::oneshot;

use super::resources::ContainerResources;
use super::spec::profile::Profile;
use crate::base::error::{Context, Result};
use crate::base::{failpoint, lock};
use crate::host::fs;
use crate::{cdi, ensure};

type Turn = tokio::sync::Mutex<()>;

/// One look-up of a path runs at a time, so kubelet's retries on a dead mount do not each leave a thread behind.
static TURNS: Mutex<BTreeMap<PathBuf, Weak<Turn>>> = Mutex::new(BTreeMap::new());

impl ContainerResources {
    pub(super) fn wants_cdi_devices(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| !cdi::requested(&plan.config).is_empty())
    }

    pub(super) async fn look_up_cdi_devices(&mut self) -> Result<()> {
        self.cdi = Some(Box::new(self.read_cdi_specs(cdi::requested(&self.plan()?.config)).await?));
        Ok(())
    }

    /// The specs are read afresh, since they come and go with their devices.
    pub(super) async fn read_cdi_specs(&self, names: Vec<String>) -> Result<cdi::Edits> {
        if names.is_empty() {
            return Ok(cdi::Edits::default());
        }
        let dirs = self.container.node.cdi_spec_dirs.clone();
        let first = dirs.first().cloned().unwrap_or_default();
        self.until_stopped(on_own_thread(first, move |_| cdi::Registry::read(&dirs).edits_for(&names))).await
    }

    pub(super) async fn look_up_host_paths(&mut self) -> Result<()> {
        let plan = self.plan()?;
        for (position, mount) in plan.config.mounts.iter().enumerate() {
            let mut source = PathBuf::new();
            if !plan.image_volumes.contains_key(&position) {
                let path = &mount.host_path;
                let look_up = async {
                    ensure!(path.starts_with('/'), Invalid, "host_path {path:?} is not absolute");
                    self.look_up(path, mount_source).await
                };
                source = look_up.await.map_err(|error| match self.container.token.is_cancelled() {
                    true => self.container.stopped_during_create(),
                    false => error.within(format_args!("mount {:?}", mount.container_path)),
                })?;
            }
            self.mount_sources.push(source);
        }
        let security = plan.security();
        let seccomp_file = match Profile::of_seccomp(security) {
            Ok(Profile::Local(path)) => Some(path),
            _ => None,
        };
        for path in plan.config.devices.iter().map(|device| &*device.host_path).chain(seccomp_file) {
            // What is wrong with these is reported when they are read.
            self.look_up(path, |path| Ok(path.exists())).await?;
        }
        let Some(edits) = &self.cdi else { return Ok(()) };
        self.look_up_paths_of(edits).await
    }

    pub(super) async fn look_up_paths_of(&self, edits: &cdi::Edits) -> Result<()> {
        for path in edits.host_paths() {
            let exists = self.look_up(path, |path| Ok(path.exists())).await?;
            ensure!(exists, Precondition, "CDI: a device's spec names {path:?}, which is not on the node");
        }
        Ok(())
    }

    pub(super) async fn look_up<T: Send + 'static>(&self, path: &str, work: fn(&Path) -> Result<T>) -> Result<T> {
        self.container.timeline.begin_part(format!("the look-up of the host path {path:.300?}"));
        self.until_stopped(failpoint::around(
            "container.host-path",
            &self.container.id,
            on_own_thread(path.into(), work),
        ))
        .await
    }

    /// For work that can be left behind.
    pub(super) async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let container = &self.container;
        // Work that has seen the stop first ends with an error of its own.
        let done = container.token.run_until_cancelled(work).await.filter(|_| !container.token.is_cancelled());
        done.unwrap_or_else(|| Err(container.stopped_during_create()))
    }
}

fn mount_source(path: &Path) -> Result<PathBuf> {
    if !path.exists() {
        // As hostPath volumes without a type have always had it.
        fs::make_dir(path, 0o755)?;
    }
    path.canonicalize().context(path.display())
}

/// Not on a blocking thread of tokio's, which a dead mount would take from all pods for good.
pub(super) async fn on_own_thread<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> Result<T> + Send + 'static,
) -> Result<T> {
    let turn = turn_of(&path).lock_owned().await;
    let (sender, result) = oneshot::channel();
    let run = move || {
        let _turn = turn;
        let _ = sender.send(work(&path));
    };
    std::thread::Builder::new().name("host-path".into()).spawn(run).context("starting a thread")?;
    result.await?
}

fn turn_of(path: &Path) -> Arc<Turn> {
    let mut turns = lock(&TURNS);
    turns.retain(|_, turn| turn.strong_count() > 0);
    turns.get(path).and_then(Weak::upgrade).unwrap_or_else(|| {
        let turn = Arc::default();
        turns.insert(path.to_owned(), Arc::downgrade(&turn));
        turn
    })
}
