//! A CNI config from a Go template and the node's pod CIDR, for nodes whose network has no agent to write one.

use std::collections::HashMap;
use std::path::Path;

use ipnet::IpNet;

use super::config::{Network, SUFFIXES, files_in};
use crate::base::error::{Context, Result};
use crate::base::text;
use crate::format_err;
use crate::host::fs;

const FILE: &str = "10-belay-net.conflist";
const SIZE_LIMIT: u64 = 1 << 20;

/// Does nothing if another program has written a config. `pod_cidr` may be several, with commas. Blocks.
pub fn install(template: &Path, pod_cidr: &str, conf_dir: &Path) -> Result<()> {
    let file = conf_dir.join(FILE);
    if files_in(conf_dir, &SUFFIXES)?.iter().any(|other| *other != file) {
        return Ok(());
    }
    let config = render(template, pod_cidr)?;
    if std::fs::read(&file).is_ok_and(|written| written == config.as_bytes()) {
        return Ok(());
    }
    fs::make_dir(conf_dir, 0o755)?;
    fs::write_durably(&file, config.as_bytes())
}

/// The fields have containerd's names. Blocks.
pub fn render(template: &Path, pod_cidr: &str) -> Result<String> {
    let parse = |range: &str| range.trim().parse().map_err(|_| format_err!(Invalid, "{range:?} is not a pod CIDR"));
    let ranges: Vec<IpNet> = pod_cidr.split(',').map(parse).collect::<Result<_>>()?;
    let has_family = |is_v4| ranges.iter().any(|range| range.addr().is_ipv4() == is_v4);
    let routes = [(true, "0.0.0.0/0"), (false, "::/0")].into_iter().filter(|(is_v4, _)| has_family(*is_v4));
    let fields = HashMap::from([
        ("PodCIDR".to_owned(), ranges[0].to_string().into()),
        ("PodCIDRRanges".to_owned(), Vec::from_iter(ranges.iter().map(ToString::to_string)).into()),
        ("Routes".to_owned(), Vec::from_iter(routes.map(|(_, route)| route)).into()),
    ]);
    let bytes = fs::read_limited(template, SIZE_LIMIT)?;
    let render = || {
        let config = gtmpl::template(&text::decode(&bytes)?, gtmpl::Value::Object(fields));
        let config = config.map_err(|error| format_err!(Invalid, "{error}"))?;
        Network::parse(config.as_bytes()).context("once filled in").map(|_| config)
    };
    render().context(template.display())
}
