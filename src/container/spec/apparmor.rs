//! AppArmor: belay's default profile, and those that the host has loaded.

use std::path::PathBuf;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::profile::Profile;
use crate::base::api::LinuxContainerSecurityContext;
use crate::base::error::{Context, Result};
use crate::host::cgroup::HelperCgroup;
use crate::host::program::{Program, find_on_path, find_program};
use crate::host::subprocess::Subprocess;
use crate::{bail, ensure, format_err};

const DEFAULT_NAME: &str = "belay-default";
const DEFAULT_PROFILE: &str = include_str!("belay-default.apparmor");
const LOADED_PROFILES: &str = "/sys/kernel/security/apparmor/profiles";

/// In a nested node the kernel may have it while belay cannot reach it.
pub fn is_enabled() -> bool {
    std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"))
        && std::path::Path::new(LOADED_PROFILES).exists()
}

pub fn parser() -> Option<PathBuf> {
    find_on_path("apparmor_parser").or_else(|| find_program("apparmor_parser", ["/sbin", "/usr/sbin"]))
}

/// The name of the profile to run under.
pub fn choose(security: &LinuxContainerSecurityContext) -> Result<Option<String>> {
    let name = wanted(security).context("apparmor")?;
    ensure!(
        name.map_or(Ok(true), is_loaded)?,
        Precondition,
        "apparmor: profile {:?} is not loaded",
        name.unwrap_or_default()
    );
    Ok(name.map(String::from))
}

fn wanted(security: &LinuxContainerSecurityContext) -> Result<Option<&str>> {
    Ok(match Profile::read(security.apparmor.as_ref(), &security.apparmor_profile)? {
        Profile::Unconfined => None,
        Profile::Unspecified => (!security.privileged && is_enabled() && parser().is_some()).then_some(DEFAULT_NAME),
        _ if !is_enabled() => bail!(Precondition, "a profile was asked for, and AppArmor is not enabled on this host"),
        Profile::Default => (!security.privileged).then_some(DEFAULT_NAME),
        Profile::Local(name) => Some(name),
    })
}

fn is_loaded(name: &str) -> Result<bool> {
    let loaded = std::fs::read_to_string(LOADED_PROFILES).context(LOADED_PROFILES)?;
    Ok(loaded.lines().any(|line| line.rsplit_once(" (").is_some_and(|(loaded, _mode)| loaded == name)))
}

/// A request that is invalid gets its error from [`choose`].
pub fn wants_default(security: &LinuxContainerSecurityContext) -> bool {
    wanted(security) == Ok(Some(DEFAULT_NAME))
}

/// Each daemon loads its own text once, so an upgrade takes effect, and again if someone has unloaded it.
pub async fn load_default(helper_cgroup: &HelperCgroup, cancel: &CancellationToken) -> Result<()> {
    static HAS_LOADED: tokio::sync::Mutex<bool> = tokio::sync::Mutex::const_new(false);

    let Some(mut has_loaded) = cancel.run_until_cancelled(HAS_LOADED.lock()).await else {
        bail!(Aborted, "cancelled while the default AppArmor profile was being loaded")
    };
    if !(*has_loaded && is_loaded(DEFAULT_NAME)?) {
        let parser =
            parser().ok_or_else(|| format_err!(Precondition, "apparmor: the default profile needs apparmor_parser"))?;
        let call = Subprocess::new(
            Program::new(parser, ["--replace", "--skip-cache"]),
            helper_cgroup,
            Duration::from_secs(120),
        );
        let output = Subprocess { input: DEFAULT_PROFILE.into(), cancel: Some(cancel), ..call }.run().await;
        helper_cgroup.kill().await?;
        output?.success().context("loading the default AppArmor profile")?;
        *has_loaded = true;
    }
    Ok(())
}
