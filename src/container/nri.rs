//! What NRI plugins are told of a container, and the step in which they adjust it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::handle::Container;
use super::record::ByPlugins;
use super::resize::Limits;
use super::resources::ContainerResources;
use super::rootfs::{ROOTFS, Rootfs};
use super::spec::Draft;
use crate::base::error::{Context, Error, Result};
use crate::base::id::Id;
use crate::lifecycle::Timeline;
use crate::monitor::progress::Progress;
use crate::nri::api::{self, ContainerState, convert};
use crate::nri::{Description, Event, Round, Subject};
use crate::{cdi, format_err};

impl ContainerResources {
    /// `None` if no plugin is connected, and the container needs none.
    pub(super) fn let_plugins_adjust(&mut self) -> Option<impl Future<Output = Result<()>>> {
        let (container, draft, plan) = (&self.container, self.draft.take(), self.plan.clone()?);
        let round = container.node.nri.create_round(
            container,
            &container.record.metadata.name,
            &plan.pod.config.annotations,
        )?;
        Some(async move { self.adjust(round?, *draft.ok_or_else(|| format_err!(Other, "there is no spec"))?).await })
    }

    async fn adjust(&mut self, round: Round, mut draft: Draft) -> Result<()> {
        let plan = self.plan()?;
        let spec = serde_json::to_value(&draft.spec)?;
        let adjustments =
            round.create_container(self.container.describe_with(&serde_json::to_value(&plan.config)?, &spec)).await?;
        if adjustments.is_empty() {
            return Ok(());
        }
        let changes = adjustments.changes();
        let doing = format!("applying the changes of the NRI plugins {:?}", changes.keys());
        self.container.timeline.begin_part("the changes of the NRI plugins");

        let requested = cdi::requested(&plan.config);
        let added = adjustments.merged.cdi_devices.iter().map(|device| device.name.clone());
        let cdi =
            self.read_cdi_specs(added.filter(|name| !requested.contains(name)).collect()).await.context(&doing)?;
        self.look_up_paths_of(&cdi).await.context(&doing)?;
        for mount in adjustments.merged.mounts.iter().filter(|mount| mount.source.starts_with('/')) {
            // One that is missing is reported by the OCI runtime.
            self.look_up(&mount.source, |path| Ok(path.exists())).await?;
        }
        let mut limits = Limits::of(&self.container.status());
        limits.overlay(adjustments.resources().cloned().unwrap_or_default());
        limits.by_plugins.changes = changes;
        let oci = limits.to_oci(&self.container.node.cgroups).context(&doing)?;
        let save = self.container.blocking(move |container| {
            draft.adjust(&adjustments, &cdi, oci, &plan, &Rootfs(container.bundle().join(ROOTFS)))?;
            container.save_draft(&plan, draft)
        });
        save.await.context(doing)?;
        self.record_limits(limits).await
    }
}

impl Container {
    pub(super) fn nri_round(self: &Arc<Self>, event: Event) -> Option<Round> {
        self.node.nri.round(event, self)
    }

    pub(super) fn notify_plugins<'a>(
        self: &'a Arc<Self>,
        event: Event,
    ) -> Option<impl Future<Output = Result<()>> + 'a> {
        Some(self.nri_round(event)?.notify(&self.timeline))
    }

    /// For a step that has other work too.
    pub(super) async fn notify_plugins_within_step(self: &Arc<Self>, event: Event) -> Result<()> {
        let Some(notify) = self.notify_plugins(event) else { return Ok(()) };
        Box::pin(notify).await
    }

    /// `config` and `spec` are null once the bundle has gone.
    fn describe_with(&self, config: &Value, spec: &Value) -> api::Container {
        fn part<T: serde::de::DeserializeOwned + Default>(value: &Value) -> T {
            convert(value).unwrap_or_default()
        }

        let (record, status, process) = (&self.record, self.status(), &spec["process"]);
        let (mut pid, mut started_at) = status.launch;
        let mut ended = api::Container::default();
        let state = match status.progress {
            Progress::Running(run) => {
                (pid, started_at) = (run.process.0, run.started_at);
                ContainerState::Running
            }
            Progress::Exited(exit) => {
                let (exit_code, reason) = exit.ending.code_and_reason();
                (pid, started_at) = (0, exit.started_at);
                ended =
                    api::Container { finished_at: exit.finished_at, exit_code, status_reason: reason.into(), ..ended };
                ContainerState::Stopped
            }
            _ if self.token.is_cancelled() && !status.may_have_processes => ContainerState::Stopped,
            _ if started_at != 0 => ContainerState::Running,
            _ => ContainerState::Created,
        };
        let mut annotations = record.annotations.clone();
        annotations.extend(part::<BTreeMap<_, _>>(&spec["annotations"]));
        annotations.insert("io.kubernetes.cri.image-ref".into(), record.image_ref.clone());

        let mut linux: api::LinuxContainer = part(&spec["linux"]);
        // The spec does not follow the resize of a running container.
        let Limits { cri, by_plugins: ByPlugins { other_limits, .. } } = Limits::of(&status);
        let devices = linux.resources.take().unwrap_or_default().devices;
        linux.resources.insert(api::LinuxResources { devices, ..(&cri).into() }).overlay(other_limits);
        linux.cgroups_path = record.cgroup.oci_path(&self.id).display().to_string();
        linux.oom_score_adj = process["oomScoreAdj"].as_i64();
        let seccomp = &config["linux"]["security_context"]["seccomp"];
        linux.seccomp_profile = seccomp["profile_type"].as_i64().map(|kind| api::SecurityProfile {
            profile_type: kind as i32,
            localhost_ref: part(&seccomp["localhost_ref"]),
        });
        api::Container {
            id: self.id.to_string(),
            pod_sandbox_id: record.sandbox.to_string(),
            name: record.metadata.name.clone(),
            state: state.into(),
            labels: record.labels.clone(),
            annotations,
            args: part(&process["args"]),
            env: part(&process["env"]),
            mounts: part(&spec["mounts"]),
            hooks: part(&spec["hooks"]),
            linux: Some(linux),
            pid: pid as u32,
            rlimits: part(&process["rlimits"]),
            created_at: record.created_at,
            started_at,
            status_message: status.message,
            cdi_devices: part(&config["cdi_devices"]),
            user: part(&process["user"]),
            image: Some(api::Image {
                name: record.image_name.clone(),
                digest: record.image_ref.split_once('@').map_or("", |(_, digest)| digest).into(),
                config_digest: record.image_id.clone(),
            }),
            ..ended
        }
    }
}

impl Subject for Container {
    fn id(&self) -> &Id {
        &self.id
    }

    fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    fn token(&self) -> &CancellationToken {
        &self.token
    }

    fn aborted(&self) -> Error {
        match self.progress() {
            Progress::Creating => self.stopped_during_create(),
            Progress::Created | Progress::Launched => self.stopped_while_starting(),
            Progress::Running(_) | Progress::Exited(_) => {
                format_err!(Precondition, "container {} has stopped", self.id.short())
            }
        }
    }

    fn describe(&self) -> Description {
        let (config, spec) = self.config_and_spec();
        Description::Container(Box::new(self.describe_with(&config.unwrap_or_default(), &spec.unwrap_or_default())))
    }
}
