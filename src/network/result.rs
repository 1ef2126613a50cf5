//! What a plugin answers. A result is passed on intact but for its version's form, since plugins keep their own state
//! in it.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Map, Value, json};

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

    let result = &convert(result, "1.0.0");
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

/// The result in the form of another version. A plugin refuses a `prevResult` that is not in its config's.
pub fn convert(result: &Value, version: &str) -> Value {
    let mut result = result.as_object().cloned().unwrap_or_default();
    let wants_families = matches!(version, "0.1.0" | "0.2.0");
    let has_families = FAMILIES.iter().any(|(key, _)| result.contains_key(*key));
    match (has_families, wants_families) {
        (true, false) => families_to_lists(&mut result),
        (false, true) => lists_to_families(&mut result),
        _ => {}
    }
    let ips = result.get_mut("ips").and_then(Value::as_array_mut).into_iter().flatten();
    for ip in ips.filter_map(Value::as_object_mut) {
        // Only 0.3 and 0.4 name an address's family.
        if version.starts_with("0.") {
            let family = if ip.get("address").is_some_and(is_ipv6) { "6" } else { "4" };
            ip.insert("version".into(), family.into());
        } else {
            ip.remove("version");
        }
    }
    result.insert("cniVersion".into(), version.into());
    result.into()
}

/// Before 0.3.0 a result has one address of each family, with its routes, under these keys.
const FAMILIES: [(&str, bool); 2] = [("ip4", false), ("ip6", true)];

fn is_ipv6(address: &Value) -> bool {
    address.as_str().is_some_and(|address| address.contains(':'))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn families_to_lists(result: &mut Map<String, Value>) {
    let families = Vec::from_iter(FAMILIES.iter().filter_map(|(key, _)| result.remove(*key)).filter(Value::is_object));
    let ips =
        families.iter().map(|family| without_nulls(json!({"address": family["ip"], "gateway": family["gateway"]})));
    result.insert("ips".into(), ips.collect());
    result.insert("routes".into(), families.iter().flat_map(|family| items(&family["routes"])).cloned().collect());
}

fn lists_to_families(result: &mut Map<String, Value>) {
    let [ips, routes, _] = ["ips", "routes", "interfaces"].map(|key| result.remove(key).unwrap_or_default());
    for (key, is_v6) in FAMILIES {
        if let Some(ip) = items(&ips).find(|ip| is_ipv6(&ip["address"]) == is_v6) {
            let routes = Vec::from_iter(items(&routes).filter(|route| is_ipv6(&route["dst"]) == is_v6));
            result.insert(
                key.into(),
                without_nulls(json!({"ip": ip["address"], "gateway": ip["gateway"], "routes": routes})),
            );
        }
    }
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|object| object.retain(|_, value| !value.is_null()));
    object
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

    #[test]
    fn a_result_goes_through_every_form_and_back() {
        let (four, six) = (json!({"dst": "0.0.0.0/0"}), json!({"dst": "::/0"}));
        let ips = json!([{"address": "10.0.0.2/24", "gateway": "10.0.0.1"}, {"address": "fd00::2/64"}]);
        let new = json!({"cniVersion": "1.0.0", "ips": ips, "routes": [four, six], "own": 1});
        let middle = convert(&new, "0.4.0");
        assert_eq!((&middle["ips"][0]["version"], &middle["ips"][1]["version"]), (&json!("4"), &json!("6")));
        let old = convert(&middle, "0.2.0");
        assert_eq!(old["ip4"], json!({"ip": "10.0.0.2/24", "gateway": "10.0.0.1", "routes": [four]}));
        assert_eq!((convert(&old, "1.0.0"), convert(&middle, "1.0.0")), (new.clone(), new));
    }
}
