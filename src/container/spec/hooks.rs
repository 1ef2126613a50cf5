//! The OCI hooks that a container's CDI devices and NRI plugins add.

use std::path::Path;

use oci_spec::runtime::{Hook as OciHook, Hooks};

use crate::base::error::Result;
use crate::cdi::{Hook, HookName};
use crate::host::mount::Detached;
use crate::monitor::HOOK;

/// These hooks run in the teardown, which no stop can cut short.
const LONGEST_POSTSTOP_SECONDS: i64 = 10;

/// Also mounts, in `bundle`, the programs that they refer to. Blocks.
pub fn prepare(all: &[Hook], monitor: &Path, bundle: &Path) -> Result<Option<Hooks>> {
    let mut hooks = None::<Hooks>;
    for (position, hook) in all.iter().enumerate() {
        let hooks = hooks.get_or_insert_default();
        let list = match hook.hook_name {
            // The OCI has deprecated this one, and CDI has not.
            #[allow(deprecated)]
            HookName::Prestart => hooks.prestart_mut(),
            HookName::CreateRuntime => hooks.create_runtime_mut(),
            HookName::CreateContainer => hooks.create_container_mut(),
            HookName::StartContainer => hooks.start_container_mut(),
            HookName::Poststart => hooks.poststart_mut(),
            HookName::Poststop => hooks.poststop_mut(),
        };
        list.get_or_insert_default().push(convert(hook, position, monitor, bundle)?);
    }
    Ok(hooks)
}

fn convert(hook: &Hook, position: usize, monitor: &Path, bundle: &Path) -> Result<OciHook> {
    let mut timeout = hook.timeout.filter(|&seconds| seconds > 0);
    if hook.hook_name == HookName::Poststop {
        timeout = Some(timeout.unwrap_or(i64::MAX).min(LONGEST_POSTSTOP_SECONDS));
    }
    let mut converted = OciHook::default();
    converted.set_env(hook.env.clone()).set_timeout(timeout);
    if hook.hook_name == HookName::StartContainer {
        // It runs in the container's root, where there is no monitor.
        converted.set_path(hook.path.clone().into()).set_args(hook.args.clone());
    } else {
        // The OCI runtime's errors give this path, so it has the hook's name. The root of a user namespace can reach it.
        let name = hook.path.rsplit('/').next().unwrap_or_default();
        let path = bundle.join(format!("hook-{position}-{name:.50}"));
        if !path.exists() {
            Detached::copy_of(monitor, false)?.read_only()?.attach(&path)?;
        }
        let words = ["belay-monitor", HOOK, &hook.path].map(String::from);
        converted.set_path(path).set_args(Some([&words, hook.args.as_deref().unwrap_or_default()].concat()));
    }
    Ok(converted)
}
