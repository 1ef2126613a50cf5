//! CNI, run by our own code because belay must control how a plugin ends.

pub mod attachment;
pub mod config;
pub mod leases;
pub mod plugin;
pub mod result;
pub mod same_name;
pub mod template;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Semaphore;
use tracing::{info, warn};

pub use self::attachment::INTERFACE;
use self::config::{Network, Plugin, programs_of};
use crate::base::error::Result;
use crate::base::lock;
use crate::host::blocking;
use crate::host::cgroup::HelperCgroup;
use crate::host::program::find_program;

const RETRY_SLOTS: usize = 4;

/// The node's CNI settings, and the latest word on whether they are usable.
pub struct Cni {
    pub conf_dir: PathBuf,
    pub conf_template: Option<PathBuf>,
    pub bin_dirs: Vec<PathBuf>,
    pub del_timeout: Duration,
    /// How long a DEL that fails holds its pod before it is deferred. `None` is for ever.
    pub del_hold: Option<Duration>,
    /// By the types of the plugins whose DEL is pending.
    retry_slots: Mutex<HashMap<Vec<String>, Arc<Semaphore>>>,
    latest: Mutex<Option<Result<Network>>>,
    plugin_health: Mutex<Result<()>>,
}

impl Cni {
    pub fn new(
        conf_dir: PathBuf,
        conf_template: Option<PathBuf>,
        bin_dirs: Vec<PathBuf>,
        del_timeout: Duration,
        del_hold: Option<Duration>,
    ) -> Arc<Self> {
        Arc::new(Self {
            conf_dir,
            conf_template,
            bin_dirs,
            del_timeout,
            del_hold,
            retry_slots: Mutex::default(),
            latest: Mutex::new(None),
            plugin_health: Mutex::new(Ok(())),
        })
    }

    /// Limits the retries of deferred DELs. Each set of plugins has its own, so that a broken one holds up no other.
    pub fn retry_slots(&self, plugins: Vec<String>) -> Arc<Semaphore> {
        lock(&self.retry_slots).entry(plugins).or_insert_with(|| Arc::new(Semaphore::new(RETRY_SLOTS))).clone()
    }

    /// Whether a program is neither where the `saved` config had it nor in today's directories. Blocks.
    pub fn is_uninstalled(&self, saved: &Network, program: &str) -> bool {
        saved.program(program).is_err() && find_program(program, &self.bin_dirs).is_none()
    }

    /// Whether a program that a plugin of `saved` needs is uninstalled, and is neither in the network that new pods join
    /// nor in one of the saved name. A broken first file proves nothing. Blocks.
    pub fn is_gone(&self, saved: &Network, plugin: &Plugin) -> bool {
        programs_of(plugin).filter(|program| self.is_uninstalled(saved, program)).any(|program| {
            let Ok(all) = Network::read_all(&self.conf_dir, &self.bin_dirs) else { return false };
            let names_it = |network: &Network| network.program_names().any(|name| name == program);
            all.first().is_none_or(|first| first.as_ref().is_ok_and(|first| !names_it(first)))
                && !all.iter().flatten().any(|network| network.name == saved.name && names_it(network))
        })
    }

    /// Reads the config from the disk. That is cheaper than a plugin call, and unlike a watch it cannot miss a swapped
    /// symlink or run out of inotify instances.
    pub async fn load(self: &Arc<Self>) -> Result<Network> {
        let cni = self.clone();
        let loaded = blocking(move || Network::load(&cni.conf_dir, &cni.bin_dirs)).await;
        if lock(&self.latest).replace(loaded.clone()).as_ref() != Some(&loaded) {
            match &loaded {
                Ok(network) => info!(network = network.name, "the CNI config is usable"),
                Err(error) => warn!("the network is not ready: {error}"),
            }
        }
        loaded
    }

    /// Writes the config, if there is a template for it.
    pub async fn set_pod_cidr(self: &Arc<Self>, pod_cidr: String) -> Result<()> {
        let Some(template) = self.conf_template.clone().filter(|_| !pod_cidr.is_empty()) else { return Ok(()) };
        let conf_dir = self.conf_dir.clone();
        blocking(move || template::install(&template, &pod_cidr, &conf_dir)).await?;
        // Whether it is usable is for Status to say.
        let _ = self.load().await;
        Ok(())
    }

    /// What the config says, even if its plugins have been uninstalled. Blocks.
    pub fn configured(&self) -> Result<Network> {
        Ok(Network::read(&self.conf_dir, &self.bin_dirs)?.1)
    }

    /// What the config says today of the network of this name, whether or not new pods join it.
    pub async fn named(self: &Arc<Self>, name: &str) -> Result<Option<Network>> {
        let cni = self.clone();
        let name = name.to_owned();
        blocking(move || Network::read_named(&name, &cni.conf_dir, &cni.bin_dirs)).await
    }

    /// What `load` last returned. Does no I/O.
    pub fn latest(&self) -> Result<Network> {
        lock(&self.latest).clone().unwrap_or_else(|| Err(crate::format_err!(Unavailable, "not read yet")))
    }

    /// The plugins' latest answer to STATUS. Does no I/O.
    pub fn plugin_health(&self) -> Result<()> {
        lock(&self.plugin_health).clone()
    }

    /// The network's name, or why it is not ready. Does no I/O.
    pub fn health(&self) -> Result<String> {
        let network = self.latest()?;
        self.plugin_health().map(|()| network.name)
    }

    /// Keeps `health` current, for ever. The two loops are apart so that a hung STATUS cannot hide a new config.
    pub async fn follow(self: Arc<Self>, helper_cgroup: HelperCgroup) {
        let (latest, mut changed) = tokio::sync::watch::channel(None);
        let follow_config = async {
            loop {
                let network = self.load().await.ok();
                latest.send_if_modified(|known| {
                    *known != network && {
                        *known = network;
                        true
                    }
                });
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let ask_plugins = async {
            // A STATUS that an earlier daemon left hanging.
            let _ = helper_cgroup.kill().await;
            loop {
                let network = changed.borrow_and_update().clone();
                let health = match network {
                    Some(network) => plugin::status(&network, &helper_cgroup).await,
                    None => Ok(()),
                };
                if std::mem::replace(&mut *lock(&self.plugin_health), health.clone()) != health
                    && let Err(error) = health
                {
                    warn!("the network is not ready: {error}");
                }
                let _ = tokio::time::timeout(Duration::from_secs(5), changed.changed()).await;
            }
        };
        tokio::join!(follow_config, ask_plugins);
    }
}
