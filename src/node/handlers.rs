//! Runtime handlers: the OCI runtimes that a RuntimeClass can name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::SpecSettings;
use super::oci_runtime::{OciRuntime, command_line, locate};
use crate::bail;
use crate::base::error::{Error, Kind, Result};
use crate::host::cgroup::Cgroups;
use crate::monitor::protocol::Runtime;

/// A handler as the settings give it.
#[derive(Clone, Debug, PartialEq)]
pub struct HandlerSetting {
    pub name: String,
    /// A name on PATH, or a path.
    pub path: PathBuf,
    /// They come before each verb.
    pub args: Vec<String>,
    pub spec: SpecSettings,
}

/// A handler as a sandbox's record keeps it, so that no change of the settings reaches the pod.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handler {
    pub name: String,
    pub runtime: Runtime,
    #[serde(default)]
    pub spec: SpecSettings,
}

/// By name. One that cannot be used is kept with the reason.
pub struct Handlers(BTreeMap<String, Result<Handler>>);

impl Handlers {
    /// crun and runc where they are installed, and over those the settings, of which the last for a name counts. Blocks.
    pub fn examine(settings: &[HandlerSetting], cgroups: &Cgroups, root: &Path) -> Self {
        let examine = |path: &Path| OciRuntime::examine(path, cgroups, root).map(|runtime| runtime.call);
        let plain = |name: &str, runtime| {
            (name.to_owned(), Ok(Handler { name: name.into(), runtime, spec: Default::default() }))
        };
        let mut handlers = BTreeMap::new();
        handlers.extend(examine("crun".as_ref()).ok().map(|crun| plain("crun", crun)));
        // runc works on every cgroup layout, and asking it would slow each start of the daemon.
        handlers.extend(locate("runc".as_ref()).ok().map(|runc| plain("runc", command_line(runc, cgroups, root))));
        for HandlerSetting { name, path, args, spec } in settings {
            let unusable = |error: Error| {
                let what = format!("runtime handler {name:?} was unusable when belay started: {}", path.display());
                error.within(what).with_kind(Kind::Precondition)
            };
            let runtime = examine(path).map(|runtime| Runtime { args: args.clone(), ..runtime });
            let handler = runtime.map(|runtime| Handler { name: name.clone(), runtime, spec: spec.clone() });
            handlers.insert(name.clone(), handler.map_err(unusable));
        }
        Self(handlers)
    }

    /// `None` for the empty name, which means the default runtime.
    pub fn find(&self, name: &str) -> Result<Option<Handler>> {
        match self.0.get(name) {
            Some(handler) => handler.clone().map(Some),
            None if name.is_empty() => Ok(None),
            None => {
                let known = Vec::from_iter(self.0.keys());
                bail!(
                    Invalid,
                    "runtime_handler {name:.300?} is unknown; beside the default, the known ones are {known:?}"
                )
            }
        }
    }

    pub fn usable(&self) -> impl Iterator<Item = (&str, &Runtime)> {
        self.0.values().flatten().map(|handler| (handler.name.as_str(), &handler.runtime))
    }

    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.0.values().filter_map(|runtime| runtime.as_ref().err())
    }
}
