//! One call of one plugin.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::attachment::{Attachment, INTERFACE};
use super::config::{Network, Plugin, type_of};
use super::result::{self, Refusal};
use crate::base::error::{Context, Error, Result};
use crate::base::id::Id;
use crate::base::text::excerpt;
use crate::format_err;
use crate::host::cgroup::HelperCgroup;
use crate::host::program::Program;
use crate::host::subprocess::{Failure, Subprocess, SubprocessStatus};

/// Longer than kubelet's own deadline, so this ends only a create whose caller has none.
const ADD_TIMEOUT: Duration = Duration::from_secs(600);
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

/// Calls plugins for one sandbox.
pub struct PluginRunner<'a> {
    pub id: &'a Id,
    pub attachment: &'a Attachment,
    /// Absent once the namespace is gone.
    pub netns: Option<&'a Path>,
    pub helper_cgroup: &'a HelperCgroup,
    pub status: &'a SubprocessStatus,
}

impl PluginRunner<'_> {
    /// A failure that was not `started` has acquired nothing.
    pub async fn add(
        &self,
        plugin: &Plugin,
        previous: Option<&Value>,
        cancel: &CancellationToken,
    ) -> Result<Value, Failure> {
        let call = Subprocess { cancel: Some(cancel), ..self.prepare("ADD", plugin, previous, ADD_TIMEOUT)? };
        let stdout = run(call).await?;
        result::parse(&stdout, &self.attachment.network.version).map_err(|error| Failure { error, started: true })
    }

    pub async fn del(
        &self,
        plugin: &Plugin,
        added: Option<&Value>,
        timeout: Duration,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let added = added.filter(|_| self.attachment.network.speaks_at_least("0.4.0"));
        Ok(run(Subprocess { cancel: Some(cancel), ..self.prepare("DEL", plugin, added, timeout)? }).await.map(drop)?)
    }

    fn prepare(
        &self,
        verb: &str,
        plugin: &Plugin,
        previous: Option<&Value>,
        timeout: Duration,
    ) -> Result<Subprocess<'_>, Failure> {
        let mut call = prepare(&self.attachment.network, verb, plugin, previous, self.helper_cgroup, timeout)
            .map_err(|error| Failure { error, started: false })?;
        call.program.env.extend([
            ("CNI_CONTAINERID", self.id.to_string().into()),
            ("CNI_NETNS", self.netns.map(OsString::from).unwrap_or_default()),
            ("CNI_IFNAME", INTERFACE.into()),
            ("CNI_ARGS", self.attachment.args.clone().into()),
        ]);
        Ok(Subprocess { status: Some(self.status), ..call })
    }
}

/// Asks the plugins whether they could take an ADD. Before 1.1.0 there is no way to ask.
pub async fn status(network: &Network, helper_cgroup: &HelperCgroup) -> Result<()> {
    for plugin in network.plugins.iter().filter(|_| network.speaks_at_least("1.1.0")) {
        let answer = run(prepare(network, "STATUS", plugin, None, helper_cgroup, STATUS_TIMEOUT)?).await;
        if answer.is_ok() {
            helper_cgroup.remove_without_killing().await?
        } else {
            helper_cgroup.kill().await?
        }
        answer.with_context(|| format!("CNI STATUS ({})", type_of(plugin)))?;
    }
    Ok(())
}

fn prepare<'a>(
    network: &Network,
    verb: &str,
    plugin: &Plugin,
    previous: Option<&Value>,
    helper_cgroup: &'a HelperCgroup,
    timeout: Duration,
) -> Result<Subprocess<'a>> {
    let mut config = plugin.clone();
    config.insert("name".into(), network.name.clone().into());
    config.insert("cniVersion".into(), network.version.clone().into());
    config.extend(previous.map(|result| ("prevResult".into(), result::convert(result, &network.version))));
    let mut program = Program::new::<&str>(network.program(type_of(plugin))?, []);
    program.env = vec![("CNI_COMMAND", verb.into()), ("CNI_PATH", std::env::join_paths(&network.bin_dirs)?)];
    Ok(Subprocess { input: serde_json::to_vec(&config)?, ..Subprocess::new(program, helper_cgroup, timeout) })
}

async fn run(call: Subprocess<'_>) -> Result<Vec<u8>, Failure> {
    let output = call.run().await?;
    match serde_json::from_slice::<Refusal>(&output.stdout) {
        Ok(Refusal { code, msg, details }) if output.code != 0 => {
            let said = if details.is_empty() { msg } else { format!("{msg}; {details}") };
            // A plugin checks the version before anything else, and would refuse a DEL for ever in the same way.
            let started = code != Refusal::INCOMPATIBLE_VERSION;
            Err(Failure { error: format_err!(Other, "{} (CNI error {code})", excerpt(said.as_bytes())), started })
        }
        _ => output.success().map_err(|error: Error| Failure { error, started: true }),
    }
}
