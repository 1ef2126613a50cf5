//! The steps of StartContainer and their releases: launching the container's process, killing it, and reading its exit.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, info, warn};

use super::bundle::load_process;
use super::handle::{Container, Status};
use super::record::Note;
use super::resources::ContainerResources;
use crate::base::error::{Error, Kind, Result};
use crate::base::retry::back_off;
use crate::host::cgroup::kill_members;
use crate::host::process::{Process, wait_for_end};
use crate::host::subprocess::GRACE;
use crate::host::{blocking, now};
use crate::monitor::client::Monitor;
use crate::monitor::progress::{Ending, Exit, Progress, Run};
use crate::monitor::protocol::{ContainerJob, Job, Report};
use crate::nri::Event;
use crate::{bail, ensure};

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a monitor may take to record the exit of a container that was killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a monitor that has recorded the exit may take to complete the log.
const LOG_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the teardown waits for the monitors of execs to be launched.
const EXEC_LAUNCH_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) const MONITOR_ENDED: &str = "its monitor ended without recording an exit code";

/// An exit, with the reason if it did not come from `wait`.
pub struct Exited {
    exit: Exit,
    message: Option<String>,
}

impl ContainerResources {
    /// The launch counts as begun before the returned future runs, so that its release always records an ending.
    pub(super) fn record_launch(&mut self) -> impl Future<Output = Result<()>> {
        self.was_started_here = true;
        // Without the sync, a container that had run would look after a power cut as if it never had.
        self.container.blocking(|container| Ok(container.file().set_progress(&Progress::Launched)?.sync_data()?))
    }

    /// Empties the cgroup again, since the OCI runtime may have added a process before it was killed. If the container
    /// was never seen running, this also records how the start has ended. The monitor is dead by now, so nothing else
    /// writes to the record.
    pub(super) async fn end_launch(&mut self) -> Result<()> {
        self.container.kill_leftovers().await?;
        if self.was_started_here && !matches!(self.container.progress(), Progress::Exited(_)) {
            let failure = self.failure.clone().unwrap_or_else(|| self.container.stopped_while_starting());
            let ending = if failure.kind == Kind::Aborted { Ending::StoppedWhileStarting } else { Ending::StartFailed };
            let exited =
                self.container.blocking(move |container| container.read_exit_or_kill(ending, failure.message)).await?;
            exited.publish(&self.status);
        }
        self.container.move_exit_to_record_later();
        Ok(())
    }

    pub(super) async fn start_process(&mut self) -> Result<()> {
        let run = self.launch_monitor().await?;
        self.unwatched = Some(run);
        self.status.send_modify(|status| status.launch = (run.process.0, run.started_at));
        if let Err(error) = self.container.tell_systemd_of_cpuset().await {
            warn!("a reload of systemd may undo the container's set of CPUs: {error}");
        }
        self.container.notify_plugins_within_step(Event::PostStartContainer).await
    }

    async fn launch_monitor(&mut self) -> Result<Run> {
        let Container { id, record, node, .. } = &*self.container;
        let job = Job::Container(ContainerJob {
            id: id.clone(),
            runtime: record.runtime.clone(),
            bundle: self.container.bundle(),
            record: self.container.file(),
            log: record.log_path.clone(),
            stdio: record.stdio,
            cgroup: self.container.cgroup_dir(),
            oom_counter: node.cgroups.oom_counter(&self.container.limited_cgroup()),
            longest_log_line: Some(node.defaults.longest_log_line),
            pauses_before_start: node.nri.has_subscriber(Event::StartContainer),
        });
        let monitor = Monitor::launch(&node.monitor, id, &self.container.helper_cgroup(), job, &[]).await?;
        let mut report = self.next_report(&monitor).await?;
        if let Report::Created(pid) = report {
            self.status.send_modify(|status| status.launch = (pid, 0));
            if let Some(round) = self.container.nri_round(Event::StartContainer) {
                Box::pin(round.ask()).await?;
                self.container.timeline.begin_part("the OCI runtime's start");
            }
            monitor.go_on().await?;
            report = self.next_report(&monitor).await?;
        }
        let Report::Running(run) = report else { bail!(Other, "the monitor sent a report out of turn") };
        monitor.detach();
        Ok(run)
    }

    async fn next_report(&self, monitor: &Monitor) -> Result<Report> {
        // A start that is nearly done is let finish, so that the container gets a true exit code.
        let stopped = async {
            self.container.token.cancelled().await;
            sleep(GRACE).await;
        };
        let report = tokio::select! {
            biased;
            report = monitor.report() => report,
            () = stopped => return Err(self.container.stopped_while_starting()),
            () = sleep(START_TIMEOUT) => bail!(TimedOut, "the OCI runtime did not start it within {START_TIMEOUT:?}"),
        };
        match report {
            Ok((report, _)) => Ok(report),
            Err(error) => Err(self.name_the_command(error).await),
        }
    }

    /// crun says why it cannot run a command, but not always which.
    async fn name_the_command(&self, error: Error) -> Error {
        let process = self.container.blocking(|container| load_process(&container.bundle())).await.ok();
        match process.as_ref().and_then(|process| process.args().as_ref()?.first()) {
            Some(command) if error.kind == Kind::Other => error.within(format_args!("starting {command:?}")),
            _ => error,
        }
    }

    /// Shows the container as running, and returns a future of its exit.
    pub fn watch_exit(&mut self) -> Option<impl Future<Output = Exited> + use<>> {
        let run = self.unwatched.take()?;
        if self.was_started_here {
            info!(pid = run.process.0, "started");
        }
        self.status.send_modify(|status| status.progress = Progress::Running(run));
        Some(self.container.clone().exit(run))
    }

    /// Empties the cgroup. For a container that was running, it returns once the exit is published.
    pub(super) async fn kill(&mut self) -> Result<()> {
        let Ok(run) = self.container.run() else {
            return self.container.blocking(|container| kill_members(&container.cgroup_dir())).await;
        };
        self.container.kill_running(run).await?;
        if !self.exits_in_time().await {
            self.container.helper_cgroup().kill().await?;
            let id = self.container.id.clone();
            ensure!(self.exits_in_time().await, TimedOut, "the exit of container {} is not recorded yet", id.short());
        }
        Ok(())
    }

    async fn exits_in_time(&mut self) -> bool {
        let mut status = self.status.subscribe();
        timeout(EXIT_TIMEOUT, status.wait_for(|status| matches!(status.progress, Progress::Exited(_)))).await.is_ok()
    }

    /// Kills all that belay has started for the container: monitors, the AppArmor parser, and calls to the OCI runtime,
    /// which could otherwise make more behind the teardown's back.
    pub(super) async fn kill_helpers(&mut self) -> Result<()> {
        if let Some(run) = self.unwatched.take() {
            tokio::spawn(run.monitor.ended());
        }
        // No exec is launched once the token has fired, so after this wait the helper cgroup has every monitor.
        let launches = &self.container.launches;
        launches.close();
        let launched = timeout(EXEC_LAUNCH_TIMEOUT, launches.wait()).await;
        ensure!(launched.is_ok(), TimedOut, "an exec is still being launched after {EXEC_LAUNCH_TIMEOUT:?}");
        self.container.helper_cgroup().kill().await
    }

    pub(super) async fn remove_cgroup(&mut self) -> Result<()> {
        self.container
            .blocking(|container| container.node.cgroups.remove_container_cgroup(&container.record.cgroup))
            .await
    }
}

impl Container {
    /// A failure is only logged, because the kill at the end of the grace period does not depend on it.
    pub async fn send_stop_signal(self: Arc<Self>) {
        let Ok(run) = self.run() else { return };
        if let Err(error) = self.signal(run, self.record.stop_signal).await {
            warn!("{error}");
        }
    }

    /// Waits for the monitor, which ends once the container has ended and its log is complete. The rare branches are
    /// boxed, because every running container keeps this future in memory.
    async fn exit(self: Arc<Self>, run: Run) -> Exited {
        tokio::select! {
            // The monitor is the first to ask for a descriptor.
            biased;
            () = run.monitor.ended() => {}
            () = self.log_timed_out(run) => {
                warn!("the container's last output may be lost, because a write to its log or record has not finished");
                // The teardown kills it.
                tokio::spawn(run.monitor.ended());
            }
        }
        let read = || self.blocking(|container| container.read_exit_or_kill(Ending::Unknown, MONITOR_ENDED.into()));
        Box::pin(retry("reading the exit code", read)).await
    }

    /// Resolves [`LOG_TIMEOUT`] after the monitor has recorded the exit.
    async fn log_timed_out(&self, run: Run) {
        // By its pid alone, since a look at `/proc` could block. It is the record that decides.
        wait_for_end(|| Process::open(run.process.0)).await;
        loop {
            // By then the monitor has nearly always ended, and nothing is read.
            sleep(Duration::from_millis(500)).await;
            let files = self.progress_files();
            if let Ok(Progress::Exited(_)) = Box::pin(blocking(move || files.read())).await {
                return sleep(LOG_TIMEOUT).await;
            }
        }
    }

    /// The exit that the monitor recorded. If it has ended without one, the container is killed and gets `fallback`.
    /// Blocks.
    pub(super) fn read_exit_or_kill(&self, fallback: Ending, why: String) -> Result<Exited> {
        match self.progress_files().read() {
            Ok(Progress::Exited(exit)) => Ok(Exited { exit, message: None }),
            // An error while looking is no reason to give up the true exit code.
            Err(error) if error.kind != Kind::Invalid && self.file().may_exist() => Err(error),
            _ => Ok(self.record_exit(fallback, why)),
        }
    }

    /// Neither a process that will not die nor a full disk keeps the exit from being published. Blocks.
    pub(super) fn record_exit(&self, ending: Ending, why: String) -> Exited {
        let killed = kill_members(&self.cgroup_dir());
        let finished_at = now().max(self.record.created_at);
        let started_at = self.run().map_or(finished_at, |run| run.started_at);
        let exit = Exit { started_at, finished_at: finished_at.max(started_at), ending };
        let recorded = self.progress_files().write(Progress::Exited(exit));
        if let Err(error) = recorded.and_then(|()| self.file().append(&Note::Message(why.clone()))).and(killed) {
            warn!("{error}");
        }
        Exited { exit, message: Some(why) }
    }

    /// An exit that the record could not take would not survive a reboot. No stop waits for this. The monitor must have
    /// ended.
    pub(super) fn move_exit_to_record_later(&self) {
        let files = self.progress_files();
        if files.has_fallback() {
            let attempt = move || {
                let files = files.clone();
                blocking(move || files.move_exit_to_record())
            };
            tokio::spawn(retry("writing the exit to the container's record", attempt).instrument(self.span.clone()));
        }
    }
}

impl Exited {
    pub fn publish(self, status: &watch::Sender<Status>) {
        match self.exit.ending {
            Ending::Waited { code, oom_killed } => info!(code, oom_killed, "exited"),
            Ending::StartFailed => info!("exited: it could not be started"),
            Ending::StoppedWhileStarting => info!("exited: it was stopped while it was starting"),
            Ending::Unknown => info!("exited with an unknown code"),
        }
        status.send_modify(|status| {
            status.progress = Progress::Exited(self.exit);
            status.message = self.message.unwrap_or_default();
        });
    }
}

async fn retry<T, F: Future<Output = Result<T>>>(doing: &str, attempt: impl Fn() -> F) -> T {
    let mut failures = 0;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => warn!("{doing} failed, and will be retried: {error}"),
        }
        failures += 1;
        sleep(back_off(failures)).await;
    }
}
