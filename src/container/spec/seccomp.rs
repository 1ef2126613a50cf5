//! Seccomp: which profile a container gets, and belay's default one.

use std::collections::BTreeSet;

use nix::libc;
use oci_spec::runtime::LinuxSeccompAction::{ScmpActAllow, ScmpActErrno};
use oci_spec::runtime::LinuxSeccompOperator::{ScmpCmpEq, ScmpCmpGt, ScmpCmpLt, ScmpCmpMaskedEq};
use oci_spec::runtime::{
    Arch, Capabilities, Capability, LinuxSeccomp, LinuxSeccompArg, LinuxSeccompArgBuilder, LinuxSeccompBuilder,
    LinuxSeccompOperator, LinuxSyscall, LinuxSyscallBuilder,
};

use super::profile::Profile;
use super::{seccomp_file, syscalls};
use crate::base::api::LinuxContainerSecurityContext;
use crate::base::error::{Context, Kind, Result};

/// The highest family that `socket` may ask for, which is AF_MCTP.
const LAST_SOCKET_FAMILY: i32 = 45;
/// The kernel's crypto interface, and vsock, which leads to the hypervisor.
const DENIED_SOCKET_FAMILIES: [i32; 2] = [libc::AF_ALG, libc::AF_VSOCK];
const NEW_NAMESPACES: [i32; 7] = [
    libc::CLONE_NEWNS,
    libc::CLONE_NEWUTS,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWCGROUP,
];
/// Linux itself, 32-bit Linux, each with the old version number, and the query.
const HARMLESS_PERSONALITIES: [u64; 5] = [0, 0x8, 0x2_0000, 0x2_0008, 0xffff_ffff];
/// The bits from ADDR_NO_RANDOMIZE to ADDR_LIMIT_3GB.
const PERSONALITY_FLAGS: std::ops::RangeInclusive<u32> = 18..=27;

/// `if_unset` names the profile for a request that names none.
pub fn choose(
    security: &LinuxContainerSecurityContext,
    if_unset: &str,
    granted: &Capabilities,
) -> Result<Option<LinuxSeccomp>> {
    let asked = Profile::of_seccomp(security).context("seccomp")?;
    match if asked == Profile::Unspecified { Profile::read(None, if_unset)? } else { asked } {
        // Kubernetes defines a privileged container as unconfined.
        _ if security.privileged => Ok(None),
        Profile::Unspecified | Profile::Unconfined => Ok(None),
        Profile::Default => default_profile(granted).map(Some),
        Profile::Local(path) => seccomp_file::load(path.as_ref(), granted)
            .map(Some)
            .map_err(|error| error.within("seccomp").with_kind(Kind::Invalid)),
    }
}

/// A forbidden call gets EPERM. One that no rule names, or whose name is too new for the node's libseccomp, gets
/// ENOSYS, on which libc falls back to an older call.
fn default_profile(granted: &Capabilities) -> Result<LinuxSeccomp> {
    let gated = |is_granted: bool| {
        let groups = syscalls::GATED.iter().filter(move |(capability, _)| granted.contains(capability) == is_granted);
        groups.flat_map(|(_, names)| names.split_whitespace())
    };
    let mut allowed: BTreeSet<_> = syscalls::ALLOWED.iter().flat_map(|names| names.split_whitespace()).collect();
    allowed.extend(gated(true));
    let denied: BTreeSet<_> = syscalls::DENIED.split_whitespace().chain(gated(false)).collect();
    let mut rules = vec![allow(allowed.iter().copied()).build()?, deny(denied.difference(&allowed).copied()).build()?];
    rules.extend(socket_rules()?);
    rules.extend(personality_rules()?);
    rules.extend(clone_rules(granted.contains(&Capability::SysAdmin))?);
    let architectures = match std::env::consts::ARCH {
        "x86_64" => vec![Arch::ScmpArchX86_64, Arch::ScmpArchX86, Arch::ScmpArchX32],
        "aarch64" => vec![Arch::ScmpArchAarch64, Arch::ScmpArchArm],
        _ => Vec::new(),
    };
    Ok(LinuxSeccompBuilder::default()
        .default_action(ScmpActErrno)
        .default_errno_ret(libc::ENOSYS as u32)
        .architectures(architectures)
        .syscalls(rules)
        .build()?)
}

/// The families are listed because the filter compares 64 bits and the kernel reads 32, so "not equal" would let a
/// denied one through.
fn socket_rules() -> Result<Vec<LinuxSyscall>> {
    let mut rules = vec![
        allow(["socket"]).args(first_argument(ScmpCmpLt, libc::AF_ALG as u64)?).build()?,
        deny(["socket"]).args(first_argument(ScmpCmpGt, LAST_SOCKET_FAMILY as u64)?).build()?,
    ];
    for family in libc::AF_ALG..=LAST_SOCKET_FAMILY {
        let rule = if DENIED_SOCKET_FAMILIES.contains(&family) { deny(["socket"]) } else { allow(["socket"]) };
        rules.push(rule.args(first_argument(ScmpCmpEq, family as u64)?).build()?);
    }
    Ok(rules)
}

fn personality_rules() -> Result<Vec<LinuxSyscall>> {
    let mut rules = Vec::new();
    for personality in HARMLESS_PERSONALITIES {
        rules.push(allow(["personality"]).args(first_argument(ScmpCmpEq, personality)?).build()?);
    }
    for flag in PERSONALITY_FLAGS.map(|bit| 1 << bit) {
        // The top bit tells the query, which has all bits set, from a request for this flag.
        rules.push(deny(["personality"]).args(first_argument_masked(flag | 1 << 31, flag)?).build()?);
    }
    Ok(rules)
}

fn clone_rules(may_make_namespaces: bool) -> Result<Vec<LinuxSyscall>> {
    if may_make_namespaces {
        return Ok(vec![allow(["clone", "clone3"]).build()?]);
    }
    // A filter cannot see clone3's flags, so it is left unnamed, and libc falls back to clone.
    let flags = NEW_NAMESPACES.map(|flag| flag as u64);
    let mut rules = vec![allow(["clone"]).args(first_argument_masked(flags.iter().sum(), 0)?).build()?];
    for flag in flags {
        rules.push(deny(["clone"]).args(first_argument_masked(flag, flag)?).build()?);
    }
    Ok(rules)
}

fn allow<'a>(names: impl IntoIterator<Item = &'a str>) -> LinuxSyscallBuilder {
    LinuxSyscallBuilder::default().names(names.into_iter().map(String::from).collect::<Vec<_>>()).action(ScmpActAllow)
}

fn deny<'a>(names: impl IntoIterator<Item = &'a str>) -> LinuxSyscallBuilder {
    allow(names).action(ScmpActErrno).errno_ret(libc::EPERM as u32)
}

fn first_argument(comparison: LinuxSeccompOperator, value: u64) -> Result<Vec<LinuxSeccompArg>> {
    Ok(vec![LinuxSeccompArgBuilder::default().index(0usize).op(comparison).value(value).build()?])
}

fn first_argument_masked(mask: u64, result: u64) -> Result<Vec<LinuxSeccompArg>> {
    Ok(vec![LinuxSeccompArgBuilder::default().index(0usize).op(ScmpCmpMaskedEq).value(mask).value_two(result).build()?])
}
