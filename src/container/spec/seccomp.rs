//! Seccomp: belay's default profile, and profiles from the host's files.

use std::path::Path;

use nix::libc;
use oci_spec::runtime::LinuxSeccompAction::{ScmpActAllow, ScmpActErrno};
use oci_spec::runtime::LinuxSeccompOperator::{ScmpCmpEq, ScmpCmpLt, ScmpCmpMaskedEq};
use oci_spec::runtime::{
    Arch, Capabilities, Capability, LinuxSeccomp, LinuxSeccompArgBuilder, LinuxSeccompBuilder, LinuxSeccompOperator,
    LinuxSyscall, LinuxSyscallBuilder,
};
use serde_json::Value;

use super::{Profile, syscalls};
use crate::base::api::LinuxContainerSecurityContext;
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::text;
use crate::ensure;
use crate::host::fs;

/// AF_MCTP.
const LAST_SOCKET_FAMILY: i32 = 45;
const FILE_LIMIT: u64 = 4 << 20;
const NEW_NAMESPACES: libc::c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWCGROUP;
/// Linux itself, 32-bit Linux, each with the old version number, and the query.
const HARMLESS_PERSONALITIES: [u64; 5] = [0, 0x8, 0x2_0000, 0x2_0008, 0xffff_ffff];

pub fn choose(
    security: &LinuxContainerSecurityContext,
    granted: Option<&Capabilities>,
) -> Result<Option<LinuxSeccomp>> {
    match Profile::read(security.seccomp.as_ref(), &security.seccomp_profile_path).context("seccomp")? {
        // Kubernetes defines a privileged container as unconfined.
        _ if security.privileged => Ok(None),
        Profile::Unspecified | Profile::Unconfined => Ok(None),
        Profile::Default => {
            default_profile(|capability| granted.is_some_and(|granted| granted.contains(&capability))).map(Some)
        }
        Profile::Local(path) => {
            load(path.as_ref()).map(Some).map_err(|error| error.within("seccomp").with_kind(Kind::Invalid))
        }
    }
}

fn load(path: &Path) -> Result<LinuxSeccomp> {
    ensure!(path.is_absolute(), Invalid, "the profile's path {path:?} is not absolute");
    let bytes = fs::read_limited(path, FILE_LIMIT)?;
    let parse = || {
        let profile: Value = serde_json::from_str(&text::decode(&bytes)?)?;
        // Docker's conditions are no part of OCI. Ignoring them would allow what the author meant to deny.
        let has = |rule: &Value, key| rule[key].as_object().is_some_and(|condition| !condition.is_empty());
        let is_conditional = profile["syscalls"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|rule| has(rule, "includes") || has(rule, "excludes"));
        ensure!(
            !is_conditional,
            Invalid,
            "rules with \"includes\" or \"excludes\" are Docker's own; resolve them first"
        );
        Ok::<_, Error>(serde_json::from_value(profile)?)
    };
    parse().context(path.display())
}

fn default_profile(has: impl Fn(Capability) -> bool) -> Result<LinuxSeccomp> {
    let gated = syscalls::GATED.iter().filter(|(capability, _)| has(*capability)).map(|(_, names)| names);
    let names: std::collections::BTreeSet<_> =
        syscalls::ALLOWED.iter().chain(gated).flat_map(|names| names.split_whitespace()).collect();
    let mut rules = vec![allow(names).build()?];
    // All but the kernel's crypto interface, and vsock, which leads to the hypervisor. They are listed because the
    // filter compares 64 bits and the kernel reads 32, so "not equal" would let either through.
    rules.push(allow_if("socket", ScmpCmpLt, libc::AF_ALG as u64)?);
    for family in (libc::AF_ALG + 1..=LAST_SOCKET_FAMILY).filter(|family| *family != libc::AF_VSOCK) {
        rules.push(allow_if("socket", ScmpCmpEq, family as u64)?);
    }
    for personality in HARMLESS_PERSONALITIES {
        rules.push(allow_if("personality", ScmpCmpEq, personality)?);
    }
    if !has(Capability::SysAdmin) {
        rules.push(allow_if("clone", ScmpCmpMaskedEq, NEW_NAMESPACES as u64)?);
        // A filter cannot see clone3's flags. ENOSYS makes libc fall back to clone.
        rules.push(allow(["clone3"]).action(ScmpActErrno).errno_ret(libc::ENOSYS as u32).build()?);
    }
    let architectures = match std::env::consts::ARCH {
        "x86_64" => vec![Arch::ScmpArchX86_64, Arch::ScmpArchX86, Arch::ScmpArchX32],
        "aarch64" => vec![Arch::ScmpArchAarch64, Arch::ScmpArchArm],
        _ => Vec::new(),
    };
    Ok(LinuxSeccompBuilder::default()
        .default_action(ScmpActErrno)
        .architectures(architectures)
        .syscalls(rules)
        .build()?)
}

fn allow<'a>(names: impl IntoIterator<Item = &'a str>) -> LinuxSyscallBuilder {
    LinuxSyscallBuilder::default().names(names.into_iter().map(String::from).collect::<Vec<_>>()).action(ScmpActAllow)
}

/// Allows a call by its first argument. For a masked comparison `value` is the mask, and the result must be zero.
fn allow_if(name: &str, comparison: LinuxSeccompOperator, value: u64) -> Result<LinuxSyscall> {
    Ok(allow([name])
        .args(vec![LinuxSeccompArgBuilder::default().index(0usize).op(comparison).value(value).build()?])
        .build()?)
}
