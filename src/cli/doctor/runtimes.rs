//! The OCI runtimes, and what containers get from the host through them. A runtime's version does not say whether it
//! works with this host's cgroups, so each runs a container.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::finding::{Finding, failed, ok, warning};
use crate::base::error::{Context, Result};
use crate::base::id::Id;
use crate::cdi::Registry;
use crate::cli::config::Config;
use crate::host::cgroup::{Cgroups, ContainerCgroup, Driver};
use crate::host::program::Program;
use crate::host::selinux::{Selinux, is_enforcing};
use crate::host::subprocess::Subprocess;
use crate::host::{fs, mount};
use crate::monitor::protocol::Runtime;
use crate::node::{Handlers, OciRuntime};

const TIMEOUT: Duration = Duration::from_secs(60);

pub async fn oci_runtime(config: &Config) -> Finding {
    let Ok(cgroups) = Cgroups::detect(config.cgroup_driver) else { return not_checked() };
    let runtime = match OciRuntime::choose(config.oci_runtime.as_deref(), &cgroups, Path::new("")) {
        Ok(runtime) => runtime,
        Err(error) => {
            return failed(error, "install crun or runc (Debian: apt install crun runc), or correct oci-runtime");
        }
    };
    match try_container(&runtime.call, &cgroups).await {
        Ok(()) => ok(format!("{}: {}", runtime.call.path.display(), runtime.version)),
        Err(error) => failed(error, "set oci-runtime to another, such as runc, or install a newer build of this one"),
    }
}

/// Only a handler that the settings name can fail the check.
pub async fn handlers(config: &Config) -> Finding {
    let Ok(cgroups) = Cgroups::detect(config.cgroup_driver) else { return not_checked() };
    let handlers = Handlers::examine(&config.runtime_handler, &cgroups, Path::new(""));
    let mut errors = Vec::from_iter(handlers.errors().map(ToString::to_string));
    for (name, runtime) in handlers.usable() {
        if config.runtime_handler.iter().any(|setting| setting.name == name) {
            errors.extend(try_container(runtime, &cgroups).await.err().map(|error| format!("{name}: {error}")));
        }
    }
    match &errors[..] {
        [] => ok(Vec::from_iter(handlers.usable().map(|(name, _)| name)).join(", ")),
        _ => failed(errors.join("; "), "install the program, or correct runtime-handler; then restart belay"),
    }
}

pub fn cdi(config: &Config) -> Finding {
    let registry = Registry::read(&config.cdi_spec_dir);
    let errors = Vec::from_iter(registry.errors().map(|error| error.message));
    match &errors[..] {
        [] => ok(format!("{} devices", registry.device_count())),
        _ => warning(errors.join("; "), "mend or remove that spec; only its own devices are missing meanwhile"),
    }
}

pub fn selinux(config: &Config) -> Finding {
    match Selinux::detect(config.selinux) {
        Selinux::Off => ok("pods get no labels"),
        Selinux::On(_) if is_enforcing() => ok("pods get labels, and the host enforces them"),
        Selinux::On(_) => ok("pods get labels, but the host is permissive"),
        Selinux::Unusable(error) => {
            warning(error, "install a policy for containers (container-selinux), or set selinux to off")
        }
    }
}

fn not_checked() -> Finding {
    warning("not checked, since the choice depends on the cgroups", "mend those first")
}

/// Runs `belay-monitor --version` in a container with a cgroup of its own. Without root or a monitor it does nothing,
/// and other checks say so.
async fn try_container(runtime: &Runtime, cgroups: &Cgroups) -> Result<()> {
    let Some(monitor) = crate::monitor::client::locate().ok().filter(|_| nix::unistd::geteuid().is_root()) else {
        return Ok(());
    };
    let id = Id::random(Default::default())?;
    let bundle = Path::new("/run").join(format!(".belay-doctor-{}", id.short()));
    let leaf = ContainerCgroup::without_pod(if runtime.systemd { Driver::Systemd } else { Driver::Cgroupfs }, &id);
    let spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"args": ["/program", "--version"], "cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": {}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/program", "type": "bind", "source": monitor, "options": ["bind", "ro"]},
        ],
        "linux": {
            "cgroupsPath": leaf.oci_path(&id),
            "namespaces": [{"type": "mount"}, {"type": "pid"}],
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
        },
    });
    fs::make_dir(&bundle.join("rootfs"), 0o755)?;
    fs::write_for(&bundle.join("config.json"), spec.to_string(), 0o600, None)?;
    let runtime = Runtime { root: bundle.join("state"), ..runtime.clone() };
    let run = ["run".into(), "--bundle".into(), bundle.clone().into(), OsString::from(&*id)];
    let helper_cgroup = cgroups.helper_cgroup(&id);
    let ran = Subprocess::new(
        Program::new(&runtime.path, [runtime.global_args(), run.into()].concat()),
        &helper_cgroup,
        TIMEOUT,
    );
    let ran = async { ran.run().await?.success() }.await;
    helper_cgroup.kill().await?;
    cgroups.remove_container_cgroup(&leaf)?;
    mount::remove_dir(&runtime.root).and_then(|()| fs::remove_tree(&bundle))?;
    let what =
        || format!("{} cannot run a container on this host (cgroup {})", runtime.path.display(), cgroups.layout());
    ran.map(drop).with_context(what)
}
