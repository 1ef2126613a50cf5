//! What the systemd driver asks of systemd itself.
//!
//! The calls go through zbus directly. cgroups-rs has a client too, but it waits without a limit, and cannot start a
//! slice that has no process.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};
use zbus::zvariant::{DynamicType, OwnedObjectPath, OwnedValue, Value};
use zbus::{Connection, Message};

use super::members::{members, subtree};
use super::{Cgroups, ContainerCgroup, Driver};
use crate::base::error::{Context, Result};
use crate::{ensure, format_err};

const SYSTEMD: Option<&str> = Some("org.freedesktop.systemd1");
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter, because the rest of the pod's teardown waits meanwhile, and a stop that fails is retried.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// The system bus allows root 256, for all of the node's programs together.
static CONNECTIONS: Semaphore = Semaphore::const_new(16);

struct Bus {
    connection: Connection,
    _permit: SemaphorePermit<'static>,
}

impl Cgroups {
    /// Also learns what this systemd can do.
    pub async fn check_system_bus(&self) -> Result<()> {
        if self.driver != Driver::Systemd {
            return Ok(());
        }
        let ask = async { Ok(scope_property(&connect().await?, "init.scope", "OOMPolicy").await.is_ok()) };
        self.scopes_have_oom_policy.store(within(STOP_TIMEOUT, ask).await?, Ordering::Relaxed);
        Ok(())
    }

    /// They have since systemd 253, and in later releases of 252.
    pub fn scopes_have_oom_policy(&self) -> bool {
        self.scopes_have_oom_policy.load(Ordering::Relaxed)
    }

    /// Does nothing if the scope is gone.
    pub async fn set_scope_properties(
        &self,
        cgroup: &ContainerCgroup,
        properties: HashMap<&str, Value<'_>>,
    ) -> Result<()> {
        let scope = unit_name(&cgroup.path).unwrap_or_default();
        let set = async |bus: &Bus| {
            // On cgroup v1 systemd would rewrite its device rules, and deny every device meanwhile. An OCI runtime that
            // has given it such rules also tells it of the limits.
            if !self.is_unified() && scope_property(bus, scope, "DevicePolicy").await? != "auto" {
                return Ok(());
            }
            let until_reboot = true;
            call(bus, "SetUnitProperties", &(scope, until_reboot, Vec::from_iter(properties))).await.map(drop)
        };
        within(STOP_TIMEOUT, async { Ok(unless_unknown(set(&connect().await?).await)?) }).await
    }

    pub(super) fn systemd_mount(&self) -> &Path {
        self.v2().or(self.v1("name=systemd")).unwrap_or(self.primary())
    }

    /// Blocks.
    pub(super) fn start_slice(&self, path: &Path) -> Result<()> {
        let slice = unit_name(path).unwrap_or("-.slice");
        block_on(START_TIMEOUT, async {
            Ok(call(&connect().await?, "StartUnit", &(slice, "replace")).await.map(drop)?)
        })?;
        await_job(START_TIMEOUT, || self.systemd_mount().join(path).exists())
    }

    /// Stopping a slice stops all that is in it, so one that another program has begun to use is left. Blocks.
    pub(super) fn stop_slice_if_empty(&self, path: &Path) -> Result<()> {
        let dir = self.systemd_mount().join(path);
        match unit_name(path) {
            Some(slice) if subtree(&dir)?.len() <= 1 && members(&dir)?.is_empty() => {
                stop_unit(slice)?;
                // systemd removes the directory only if it knew the slice as active.
                let _ = std::fs::remove_dir(&dir);
                await_job(STOP_TIMEOUT, || !dir.exists())
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn unit_name(cgroup: &Path) -> Option<&str> {
    cgroup.file_name()?.to_str()
}

/// Also makes systemd forget a unit that has failed, as a scope does after an OOM kill. Blocks.
pub(super) fn stop_unit(name: &str) -> Result<()> {
    let stop = async {
        let bus = connect().await?;
        unless_unknown(call(&bus, "StopUnit", &(name, "replace")).await)?;
        Ok(unless_unknown(call(&bus, "ResetFailedUnit", &(name,)).await)?)
    };
    block_on(STOP_TIMEOUT, stop).with_context(|| format!("stopping {name}"))
}

fn unless_unknown<T>(called: zbus::Result<T>) -> zbus::Result<()> {
    match called {
        Err(zbus::Error::MethodError(error, ..)) if error == "org.freedesktop.systemd1.NoSuchUnit" => Ok(()),
        other => other.map(drop),
    }
}

async fn connect() -> Result<Bus> {
    let _permit = CONNECTIONS.acquire().await?;
    let connection = Connection::system().await;
    let connection =
        connection.context("the systemd cgroup driver cannot reach the system bus; install and start dbus")?;
    Ok(Bus { connection, _permit })
}

async fn call(bus: &Bus, method: &str, arguments: &(impl serde::Serialize + DynamicType)) -> zbus::Result<Message> {
    let manager = Some("org.freedesktop.systemd1.Manager");
    bus.connection.call_method(SYSTEMD, "/org/freedesktop/systemd1", manager, method, arguments).await
}

async fn scope_property(bus: &Bus, scope: &str, name: &str) -> zbus::Result<String> {
    let unit: OwnedObjectPath = call(bus, "GetUnit", &(scope,)).await?.body().deserialize()?;
    let (properties, arguments) = (Some("org.freedesktop.DBus.Properties"), ("org.freedesktop.systemd1.Scope", name));
    let reply = bus.connection.call_method(SYSTEMD, unit, properties, "Get", &arguments).await?;
    Ok(reply.body().deserialize::<OwnedValue>()?.try_into()?)
}

async fn within<T>(timeout: Duration, exchange: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(format_err!(TimedOut, "no answer from systemd within {timeout:?}"));
    tokio::time::timeout(timeout, exchange).await.unwrap_or_else(late)
}

fn block_on(timeout: Duration, exchange: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Handle::current().block_on(within(timeout, exchange))
}

/// systemd answers when it has queued a job, not when it has done it.
fn await_job(timeout: Duration, is_done: impl Fn() -> bool) -> Result<()> {
    let deadline = Instant::now() + timeout;
    while !is_done() {
        ensure!(Instant::now() < deadline, TimedOut, "systemd did not finish the job within {timeout:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
