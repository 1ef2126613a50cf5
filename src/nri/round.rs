//! One event's way through the plugins, by rising index.

use std::sync::Arc;

use futures_util::future::{OptionFuture, join_all};
use prost::Message;
use tokio::time::timeout;

use super::adjustments::Adjustments;
use super::api::*;
use super::owners::Owners;
use super::plugin::{Plugin, Reply};
use super::updates::Update;
use super::{Description, Nri, Subject};
use crate::base::error::{Context, Error, Result};
use crate::base::lock;
use crate::host::blocking;
use crate::lifecycle::Timeline;
use crate::{bail, ensure, format_err};

pub struct Round {
    nri: Arc<Nri>,
    event: Event,
    subject: Arc<dyn Subject>,
    visited: Vec<Arc<Plugin>>,
    /// Those of them that were not dropped before they had answered.
    answered: Vec<PluginInstance>,
}

impl Nri {
    /// `None` if no plugin is connected. The event has then happened, for every plugin that registers later.
    pub fn round(self: &Arc<Self>, event: Event, subject: &Arc<impl Subject>) -> Option<Round> {
        let subject: Arc<dyn Subject> = subject.clone();
        lock(&self.registry).next_plugin(event, &subject, &[])?;
        Some(Round { nri: self.clone(), event, subject, visited: Vec::new(), answered: Vec::new() })
    }

    /// The round of a CreateContainer, or an error if the container needs a plugin that is not connected.
    pub fn create_round(
        self: &Arc<Self>,
        container: &Arc<impl Subject>,
        name: &str,
        pod_annotations: &std::collections::BTreeMap<String, String>,
    ) -> Option<Result<Round>> {
        let check = |required: Vec<String>| ensure_among(&required, &self.connected());
        match self.settings.required_for(pod_annotations, name).and_then(check) {
            Ok(()) => self.round(Event::CreateContainer, container).map(Ok),
            Err(error) => Some(Err(error)),
        }
    }
}

fn ensure_among(required: &[String], plugins: &[PluginInstance]) -> Result<()> {
    let missing = required.iter().find(|name| !plugins.iter().any(|plugin| plugin.is_called(name)));
    missing.map_or(Ok(()), |name| bail!(Unavailable, "the required NRI plugin {name:.100?} is not connected"))
}

impl Round {
    /// For an event that no plugin can refuse. Each is waited for no longer than its timeout, however long its queue is,
    /// and still hears the event later.
    pub async fn notify(mut self, timeline: &Timeline) -> Result<()> {
        let about = Arc::new(self.describe().await?);
        while let Some(plugin) = self.next() {
            self.show(&plugin, timeline);
            let answer = plugin.send(self.event, &about, None, false);
            let done = async { OptionFuture::from(answer.await?.ok()?.updating).await };
            let _ = timeout(self.nri.settings.request_timeout, done).await;
        }
        Ok(())
    }

    /// For RunPodSandbox and StartContainer, which fail at the first error.
    pub async fn ask(mut self) -> Result<()> {
        let about = Arc::new(self.describe().await?);
        while let Some(plugin) = self.next() {
            self.ask_one(&plugin, &about, None).await?;
        }
        Ok(())
    }

    pub async fn update_pod(
        mut self,
        overhead: Option<LinuxResources>,
        resources: Option<LinuxResources>,
    ) -> Result<()> {
        let about = Arc::new(self.describe().await?);
        let request = UpdatePodSandboxRequest { pod: about.pod.clone(), overhead, resources }.encode_to_vec();
        while let Some(plugin) = self.next() {
            self.ask_one(&plugin, &about, Some(request.clone())).await?;
        }
        Ok(())
    }

    /// Applies the updates of other containers, and returns those of this one, which go over `asked`.
    pub async fn update_container(mut self, asked: LinuxResources) -> Result<Vec<Update>> {
        let mut about = EventRequest { resources: Some(asked), ..self.describe().await? };
        let (mut owners, mut own, mut others) = (Owners::default(), Vec::new(), Vec::new());
        while let Some(plugin) = self.next() {
            let Reply { updates, .. } = self.ask_one(&plugin, &Arc::new(about.clone()), None).await?;
            for update in claim_all(updates, &mut owners).map_err(|error| refused(&plugin, error))? {
                if update.container == **self.subject.id() {
                    update.ensure_supported().map_err(|error| refused(&plugin, error))?;
                    about.resources.get_or_insert_default().overlay(update.resources.clone());
                    own.push(update);
                } else {
                    others.push(update);
                }
            }
        }
        self.apply(others).await;
        Ok(own)
    }

    /// Collects and validates the adjustments of `container`, and applies the updates of others.
    pub async fn create_container(mut self, container: Container) -> Result<Adjustments> {
        let pod = self.describe().await?.pod;
        let about = |container: &Container| {
            Arc::new(EventRequest { pod: pod.clone(), container: Some(container.clone()), resources: None })
        };
        let mut adjustments = Adjustments::new(container);
        let (original, mut updates) = (about(&adjustments.container), Vec::new());
        while let Some(plugin) = self.next() {
            let reply = self.ask_one(&plugin, &about(&adjustments.container), None).await?;
            let add = || {
                let is_own = |update: &Update| update.container == **self.subject.id();
                ensure!(!reply.updates.iter().any(is_own), Invalid, "it updates the container that is being created");
                adjustments.add(&plugin.to_string(), reply.adjustment)?;
                claim_all(reply.updates, &mut adjustments.owners)
            };
            updates.extend(add().map_err(|error| refused(&plugin, error))?);
        }
        ensure_among(&self.required(&original)?, &self.answered)?;
        self.nri.settings.ensure_allowed(&adjustments)?;
        self.validate(&original, &adjustments, &updates).await?;
        self.apply(updates).await;
        Ok(adjustments)
    }

    /// A validator that cannot answer has rejected.
    async fn validate(
        &mut self,
        about: &Arc<EventRequest>,
        adjustments: &Adjustments,
        updates: &[Update],
    ) -> Result<()> {
        self.event = Event::ValidateContainerAdjustment;
        let request = || ValidationRequest {
            pod: about.pod.clone(),
            container: about.container.clone(),
            adjustment: Some(adjustments.merged.clone()),
            updates: updates.iter().map(Update::to_message).collect(),
            owners: Some(adjustments.owners.to_message()),
            plugins: self.answered.clone(),
        };
        let validators = Vec::from_iter(self.visited.iter().filter(|plugin| plugin.wants(self.event)));
        let answers = join_all(validators.iter().map(|plugin| {
            self.show(plugin, self.subject.timeline());
            plugin.send(self.event, about, Some(request().encode_to_vec()), true)
        }));
        for (plugin, answer) in validators.iter().zip(self.until_stopped(answers).await?) {
            answer.ok_or_else(|| {
                format_err!(Unavailable, "the NRI plugin {plugin} was dropped before it had validated")
            })??;
        }
        Ok(())
    }

    /// A plugin that is dropped is gone on without, unless it is required.
    async fn ask_one(&mut self, plugin: &Plugin, about: &Arc<EventRequest>, payload: Option<Vec<u8>>) -> Result<Reply> {
        self.show(plugin, self.subject.timeline());
        let Some(reply) = self.until_stopped(async { plugin.send(self.event, about, payload, true).await }).await?
        else {
            let is_required = self.required(about)?.iter().any(|name| plugin.instance.is_called(name));
            ensure!(!is_required, Unavailable, "the required NRI plugin {plugin} did not answer {}", self.event);
            return Ok(Reply::default());
        };
        self.answered.push(plugin.instance.clone());
        reply
    }

    /// An abort does not wait for the answer. The stop that follows queues behind it.
    async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.subject.token().run_until_cancelled(work).await.ok_or_else(|| self.subject.aborted())
    }

    /// The wait is bounded, because the other container may itself be waiting for an update of this one.
    async fn apply(&self, updates: Vec<Update>) {
        let _ = self.until_stopped(timeout(self.nri.settings.request_timeout, self.nri.apply_or_log(updates))).await;
    }

    fn required(&self, about: &EventRequest) -> Result<Vec<String>> {
        let container = about.container.as_ref().map_or("", |container| &container.name);
        about.pod.as_ref().map_or(Ok(Vec::new()), |pod| self.nri.settings.required_for(&pod.annotations, container))
    }

    fn next(&mut self) -> Option<Arc<Plugin>> {
        let plugin = lock(&self.nri.registry).next_plugin(self.event, &self.subject, &self.visited)?;
        self.visited.push(plugin.clone());
        Some(plugin)
    }

    fn show(&self, plugin: &Plugin, timeline: &Timeline) {
        if plugin.wants(self.event) {
            timeline.begin_part(format!("NRI {} ({plugin})", self.event));
        }
    }

    async fn describe(&self) -> Result<EventRequest> {
        let (nri, subject) = (self.nri.clone(), self.subject.clone());
        let describe = move || {
            let mut about = EventRequest::default();
            let mut next = Some(subject);
            while let Some(subject) = next.take() {
                match subject.describe() {
                    Description::Pod(pod) => about.pod = Some(*pod),
                    Description::Container(container) => {
                        let id = container.pod_sandbox_id.clone();
                        next = lock(&nri.registry).subjects.get(&*id).map(|pod| pod.subject.clone());
                        // All that is known of a pod whose record is lost.
                        about.pod = Some(PodSandbox { id, ..Default::default() });
                        about.container = Some(*container);
                    }
                }
            }
            Ok(about)
        };
        blocking(describe).await.context("describing it to NRI plugins")
    }
}

fn claim_all(updates: Vec<Update>, owners: &mut Owners) -> Result<Vec<Update>> {
    updates.into_iter().filter_map(|update| update.claim(owners).transpose()).collect()
}

fn refused(plugin: &Plugin, error: Error) -> Error {
    format_err!(Precondition, "the answer of the NRI plugin {plugin} was refused: {error}")
}
