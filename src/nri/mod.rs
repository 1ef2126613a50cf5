//! The runtime's side of the Node Resource Interface.
//!
//! A step of a sandbox or a container starts a [`Round`], which takes one event through the plugins. Each plugin has a
//! queue and a `session` of its own, so it hears one event at a time, and no lock is held across a call.

mod adjustments;
pub mod api;
mod connection;
pub mod frames;
mod handshake;
mod owners;
mod plugin;
mod policy;
mod resources;
mod round;
mod session;
mod socket;
mod updates;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tracing::warn;

pub use self::adjustments::{Adjustments, Changes, unmarked};
pub use self::api::Event;
use self::api::PluginInstance;
use self::owners::Field;
use self::plugin::Plugin;
pub use self::policy::Restricted;
pub use self::round::Round;
pub use self::updates::Update;
use crate::base::error::{Error, Result};
use crate::base::id::Id;
use crate::base::lock;
use crate::lifecycle::Timeline;

const DROPPED_KEPT: usize = 16;

/// See `cli::config` for each.
pub struct Settings {
    pub socket: Option<PathBuf>,
    pub registration_timeout: Duration,
    pub request_timeout: Duration,
    pub required_plugins: Vec<String>,
    pub tolerate_missing_annotation: Option<String>,
    pub reject: Vec<Restricted>,
}

/// A sandbox or a container.
pub trait Subject: Send + Sync + 'static {
    fn id(&self) -> &Id;
    fn timeline(&self) -> &Timeline;
    /// Fires when it begins to end.
    fn token(&self) -> &CancellationToken;
    /// What a step fails with once the token has fired.
    fn aborted(&self) -> Error;
    /// Blocks.
    fn describe(&self) -> Description;
}

pub enum Description {
    Pod(Box<api::PodSandbox>),
    Container(Box<api::Container>),
}

/// What the modules above this one are to do.
pub enum Output {
    /// Resize a container, and send the outcome.
    Update(Box<Update>, oneshot::Sender<Result<()>>),
    /// Tell operators that a plugin was dropped.
    Dropped(String),
}

pub struct Nri {
    settings: Settings,
    registry: Mutex<Registry>,
    outputs: mpsc::UnboundedSender<Output>,
    /// Counts the plugins' answers and requests.
    messages: AtomicU64,
}

/// One lock covers the plugins and what exists, so nothing falls between a plugin's Synchronize and its first event.
#[derive(Default)]
struct Registry {
    /// By index.
    plugins: Vec<Arc<Plugin>>,
    /// From the end of the first event's round until the end of the removal's.
    subjects: BTreeMap<Id, Registered>,
    /// Those that have not come back, newest first, each with a sentence.
    dropped: VecDeque<(PluginInstance, String)>,
    socket_error: Option<String>,
}

struct Registered {
    subject: Arc<dyn Subject>,
    /// Of the latest update of each limit.
    serials: BTreeMap<(Field, String), u64>,
}

/// The plugin hears events until this is dropped.
struct Member<'a>(&'a Nri, Arc<Plugin>);

impl Nri {
    pub fn new(settings: Settings) -> (Arc<Self>, mpsc::UnboundedReceiver<Output>) {
        let (outputs, receiver) = mpsc::unbounded_channel();
        (Arc::new(Self { settings, registry: Mutex::default(), outputs, messages: AtomicU64::new(0) }), receiver)
    }

    /// Takes up a sandbox or a container that an earlier daemon left.
    pub fn recover(&self, subject: Arc<dyn Subject>) {
        lock(&self.registry).insert(subject);
    }

    pub fn connected(&self) -> Vec<PluginInstance> {
        lock(&self.registry).plugins.iter().map(|plugin| plugin.instance.clone()).collect()
    }

    pub fn has_subscriber(&self, event: Event) -> bool {
        lock(&self.registry).plugins.iter().any(|plugin| plugin.wants(event))
    }

    /// A sentence about each thing that keeps a plugin from its work.
    pub fn problems(&self) -> Vec<String> {
        let registry = lock(&self.registry);
        let is_missing = |name: &&String| !registry.plugins.iter().any(|plugin| plugin.instance.is_called(name));
        let missing = self.settings.required_plugins.iter().filter(is_missing);
        let missing = missing.map(|name| format!("the required plugin {name} is not connected"));
        let dropped = registry.dropped.iter().map(|(_, sentence)| sentence.clone());
        registry.socket_error.clone().into_iter().chain(missing).chain(dropped).collect()
    }

    /// Also returns what exists at this instant.
    fn join(&self, plugin: &Arc<Plugin>) -> (Member<'_>, Vec<Arc<dyn Subject>>) {
        let mut registry = lock(&self.registry);
        registry.plugins.push(plugin.clone());
        registry.plugins.sort_by_key(|plugin| plugin.instance.index.clone());
        registry.dropped.retain(|(dropped, _)| *dropped != plugin.instance);
        (Member(self, plugin.clone()), registry.subjects.values().map(|one| one.subject.clone()).collect())
    }

    fn report_dropped(&self, plugin: &PluginInstance, why: &Error) {
        let sentence = format!("the NRI plugin {plugin} was dropped: {why}");
        warn!("{sentence}");
        let dropped = &mut lock(&self.registry).dropped;
        dropped.retain(|(earlier, _)| earlier != plugin);
        dropped.truncate(DROPPED_KEPT - 1);
        dropped.push_front((plugin.clone(), sentence.clone()));
        let _ = self.outputs.send(Output::Dropped(sentence));
    }
}

impl Registry {
    fn insert(&mut self, subject: Arc<dyn Subject>) {
        self.subjects.insert(subject.id().clone(), Registered { subject, serials: BTreeMap::new() });
    }

    /// A plugin that registers during a round is visited too. Once none is left, the event takes effect here.
    fn next_plugin(
        &mut self,
        event: Event,
        subject: &Arc<dyn Subject>,
        visited: &[Arc<Plugin>],
    ) -> Option<Arc<Plugin>> {
        let next = self.plugins.iter().find(|plugin| !visited.iter().any(|other| Arc::ptr_eq(other, plugin))).cloned();
        match (event, &next) {
            (Event::RunPodSandbox | Event::CreateContainer, None) => self.insert(subject.clone()),
            (Event::RemovePodSandbox | Event::RemoveContainer, None) => drop(self.subjects.remove(subject.id())),
            _ => {}
        }
        next
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        lock(&self.0.registry).plugins.retain(|plugin| !Arc::ptr_eq(plugin, &self.1));
    }
}
