//! What a plugin answers. A result is passed on intact, since plugins keep their own state in it.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::attachment::INTERFACE;
use crate::base::error::{Context, Result};
use crate::base::text::excerpt;
use crate::{ensure, format_err};

/// Checks the output of a successful ADD.
pub fn parse(stdout: &[u8], version: &str) -> Result<Value> {
    let unreadable = || format!("its result {:?} is unreadable", excerpt(&stdout[..stdout.len().min(200)]));
    let mut result: serde_json::Map<_, _> = serde_json::from_slice(stdout).with_context(unreadable)?;
    result.entry("cniVersion").or_insert(version.into());
    let result = result.into();
    addresses(&result).with_context(unreadable)?;
    Ok(result)
}

/// The pod's addresses, IPv4 first, as the first is the one that a single-stack cluster uses.
pub fn addresses(result: &Value) -> Result<Vec<IpAddr>> {
    Ok(prefixed_addresses(result)?.into_iter().map(|(address, _)| address).collect())
}

/// Each with the length of its prefix.
pub fn prefixed_addresses(result: &Value) -> Result<Vec<(IpAddr, u8)>> {
    #[derive(Deserialize)]
    struct Ip {
        address: String,
        interface: Option<i64>,
    }

    let mut addresses = Vec::new();
    for ip in Option::<Vec<Ip>>::deserialize(&result["ips"])?.unwrap_or_default() {
        let interface = ip.interface.and_then(|index| result["interfaces"].get(usize::try_from(index).ok()?));
        // Some plugins name no interface, and mean the pod's.
        if interface.is_none_or(|interface| interface["name"] == INTERFACE) {
            let (address, length) = ip.address.split_once('/').unwrap_or((&ip.address, ""));
            let address: IpAddr =
                address.parse().map_err(|_| format_err!(Other, "{:?} is not an address", ip.address))?;
            addresses.push((address, length.parse().unwrap_or(if address.is_ipv4() { 32 } else { 128 })));
        }
    }
    addresses.sort_by_key(|(address, _): &(IpAddr, _)| address.is_ipv6());
    Ok(addresses)
}

/// kubelet would make a pod without an address again and again, and never say why.
pub fn require_address(result: &Value) -> Result<()> {
    ensure!(!addresses(result)?.is_empty(), Other, "the plugins gave {INTERFACE} no address");
    Ok(())
}

/// The output of a failed call.
#[derive(Deserialize)]
pub struct Refusal {
    pub code: u64,
    #[serde(default)]
    pub msg: String,
    #[serde(default)]
    pub details: String,
}

impl Refusal {
    pub const INCOMPATIBLE_VERSION: u64 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_come_from_the_pods_interface_with_ipv4_first() {
        let stdout = br#"{"interfaces":[{"name":"cni0"},{"name":"eth0"}],"ips":[
            {"address":"fd00::2/64","interface":1},{"address":"10.0.0.1/24","interface":0},{"address":"10.0.0.2/24"}]}"#;
        let result = parse(stdout, "1.0.0").unwrap();
        assert_eq!(result["cniVersion"], "1.0.0");
        assert_eq!(format!("{:?}", addresses(&result).unwrap()), "[10.0.0.2, fd00::2]");
    }
}
