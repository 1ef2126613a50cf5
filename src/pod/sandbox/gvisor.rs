//! The step that starts and kills a gVisor pod's kernel, which gVisor calls the sentry.
//!
//! runsc starts it with the pod's root container. That runs `belay-monitor pause`, and has the sandbox's own cgroup.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};
use tracing::warn;

use super::handle::Sandbox;
use super::resources::SandboxResources;
use super::stored::RecordHeader;
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::format_err;
use crate::host::cgroup::{ContainerCgroup, members};
use crate::host::namespace::Namespace;
use crate::host::process::Identity;
use crate::host::program::Program;
use crate::host::subprocess::Subprocess;
use crate::host::{fs, link, mount};
use crate::monitor::kernel::Kernel;
use crate::monitor::protocol::{PID_FILE, Runtime};
use crate::network::attachment::INTERFACE;
use crate::network::result;

const TIMEOUT: Duration = Duration::from_secs(120);
const NOBODY: u32 = 65534;

impl SandboxResources {
    pub(super) async fn start_sentry(&mut self) -> Result<()> {
        let parent = self.parent.clone();
        self.sandbox.blocking(move |sandbox| sandbox.write_root_bundle(&sandbox.own_cgroup(parent))).await?;
        let bundle = self.sandbox.root_bundle();
        let pid_file = bundle.join(PID_FILE);
        self.call_runsc("create", &["--bundle".as_ref(), bundle.as_ref(), "--pid-file".as_ref(), pid_file.as_ref()])
            .await?;
        self.call_runsc("start", &[]).await?;
        let progress = self.progress;
        let record = self.sandbox.blocking(move |sandbox| {
            let pid = std::fs::read_to_string(&pid_file).context(pid_file.display())?.trim().parse()?;
            let sentry = Identity::of(pid)?.ok_or_else(|| format_err!(Other, "gVisor ended at once"))?;
            let progress = RecordHeader { init: Some(sentry), ..progress };
            sandbox.write_progress(progress)?;
            Ok(progress)
        });
        self.progress = record.await?;
        Ok(())
    }

    /// runsc is not asked, since nothing of the pod outlives these processes and files.
    pub(super) async fn kill_sentry(&mut self) -> Result<()> {
        let sandbox = &self.sandbox;
        // runsc moves between the two cgroups, and is never in the helper cgroup again once it has been killed in the
        // other.
        for _ in 0..2 {
            sandbox.helper_cgroup().kill().await?;
            let parent = self.parent.clone();
            sandbox
                .blocking(move |sandbox| sandbox.node.cgroups.remove_container_cgroup(&sandbox.own_cgroup(parent)))
                .await?;
        }
        let added = self.network.state().result();
        let remove = sandbox.blocking(move |sandbox| {
            // The DEL is still worth calling without them, and a pod's sysctls can rule an address out for good.
            if let Err(error) = sandbox.restore_addresses(added) {
                warn!("the pod's addresses were not put back for the CNI DEL: {error}");
            }
            // Newer versions put their socket here when its path in the state directory would be too long.
            fs::remove_file(format!("/var/run/runsc-{}.sock", sandbox.id).as_ref())?;
            mount::remove_dir(&sandbox.runtime().root)?;
            fs::remove_tree(&sandbox.root_bundle())
        });
        remove.await
    }

    async fn call_runsc(&self, verb: &str, options: &[&OsStr]) -> Result<()> {
        self.sandbox.timeline.begin_part(format!("runsc {verb}"));
        let sandbox = &self.sandbox;
        let runtime = sandbox.runtime();
        let words = [&[verb.as_ref()], options, &[OsStr::new(&*sandbox.id)]].concat();
        let args = runtime.global_args().into_iter().chain(words.into_iter().map(OsString::from));
        let helper_cgroup = sandbox.helper_cgroup();
        let call = Subprocess::new(Program::new(&runtime.path, args), &helper_cgroup, TIMEOUT);
        let call = async { Subprocess { cancel: Some(&sandbox.token), ..call }.run().await?.success() };
        failpoint::around(format!("sandbox.runsc-{verb}"), &sandbox.id, call).await.map(drop)
    }
}

impl Sandbox {
    pub fn has_sentry(&self) -> bool {
        match self.record.kernel() {
            Kernel::Host => false,
            Kernel::Gvisor => true,
        }
    }

    /// How the pod's containers are run.
    pub fn runtime(&self) -> Runtime {
        let mut runtime = self.record.handler.as_ref().map_or(&self.node.runtime.call, |own| &own.runtime).clone();
        match runtime.kernel {
            Kernel::Host => {}
            Kernel::Gvisor => {
                // runsc reads every file in its root on each call.
                runtime.root = self.dir().join("runsc");
                runtime.args.extend((!self.has_network()).then(|| "--network=host".into()));
            }
        }
        runtime
    }

    /// How many of the host's processes do the containers' work. Blocks.
    pub fn count_processes(&self) -> Result<usize> {
        match self.record.kernel() {
            Kernel::Host => self.containers().iter().map(|container| Ok(container.processes()?.len())).sum(),
            Kernel::Gvisor => Ok(members(&self.node.cgroups.members_dir(&self.own_cgroup(self.parent())))?.len()),
        }
    }

    /// gVisor takes the addresses off the interface, which is where a plugin's DEL looks to find its NAT rules. Blocks.
    fn restore_addresses(&self, added: Option<Value>) -> Result<()> {
        let Some(added) = added.filter(|_| Namespace::Net.is_pinned_in(&self.dir())) else { return Ok(()) };
        let restore = |(ip, length)| link::add_address(INTERFACE, ip, length).context(ip);
        self.in_network(|| result::prefixed_addresses(&added)?.into_iter().try_for_each(restore))
    }

    fn root_bundle(&self) -> PathBuf {
        self.dir().join("root-container")
    }

    /// Blocks.
    fn write_root_bundle(&self, cgroup: &ContainerCgroup) -> Result<()> {
        fs::make_dir_for(&self.root_bundle().join("rootfs"), 0o755, None)?;
        fs::write_for(&self.root_bundle().join("config.json"), self.root_spec(cgroup).to_string(), 0o600, None)
    }

    fn root_spec(&self, cgroup: &ContainerCgroup) -> Value {
        let pause = "/belay-monitor";
        let network =
            self.has_network().then(|| json!({"type": "network", "path": Namespace::Net.pin_in(&self.dir())}));
        let hostname = match &*self.record.config.hostname {
            "" => crate::host::hostname().unwrap_or_default(),
            named => named.into(),
        };
        let mut annotations = self.spec_settings().pod_annotations_of(&self.record.config.annotations);
        annotations.insert("io.kubernetes.cri.container-type".into(), "sandbox".into());
        annotations.insert("io.kubernetes.cri.sandbox-id".into(), self.id.to_string());
        json!({
            "ociVersion": "1.0.2",
            "hostname": hostname,
            "root": {"path": "rootfs", "readonly": true},
            "mounts": [{"destination": pause, "type": "bind", "source": self.node.monitor, "options": ["bind", "ro"]}],
            "process": {
                "args": [pause, crate::monitor::PAUSE],
                "cwd": "/",
                "user": {"uid": NOBODY, "gid": NOBODY},
                "capabilities": {},
                "noNewPrivileges": true,
            },
            "annotations": annotations,
            "linux": {
                "cgroupsPath": Path::new("/").join(&cgroup.path),
                "namespaces": Value::from_iter(network),
            },
        })
    }
}
