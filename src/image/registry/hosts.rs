//! Where a registry's content is fetched from: `HOST/hosts.toml`, in containerd's layout. Read afresh for each pull.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use toml::Spanned;

use crate::base::error::{Context, Result};
use crate::base::text::{self, printable};
use crate::host::fs;
use crate::image::reference::DOCKER_HUB;
use crate::{bail, ensure, error};

pub const LARGEST_FILE: u64 = 1 << 20;
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
const HOST_KEYS: [&str; 7] = ["capabilities", "ca", "client", "skip_verify", "header", "override_path", "dial_timeout"];

#[derive(Clone, Debug)]
pub struct Host {
    /// The root of the API, such as `https://host/v2`.
    pub url: Url,
    pub is_mirror: bool,
    /// Whether it is trusted to say what a tag means.
    pub resolves: bool,
    pub pulls: bool,
    /// Nothing says which scheme this loopback registry speaks.
    pub may_be_plain: bool,
    pub tls: Tls,
    pub headers: HeaderMap,
    pub dial_timeout: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Tls {
    pub authorities: Vec<PathBuf>,
    /// A certificate chain and its key.
    pub identities: Vec<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
}

/// The file's top level, which describes the registry itself, or one of its `[host."URL"]` tables.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    server: String,
    host: BTreeMap<Spanned<String>, Section>,
    capabilities: Vec<String>,
    ca: Option<Strings>,
    client: Option<Clients>,
    skip_verify: bool,
    header: BTreeMap<String, Strings>,
    override_path: bool,
    dial_timeout: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a file name, or a list of file names or of [certificate, key] pairs")]
enum Clients {
    One(String),
    Many(Vec<Strings>),
}

impl Strings {
    fn all(&self) -> &[String] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

/// The hosts to try for a registry, in order.
pub fn load(config_dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let portable = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = portable.as_deref().into_iter().chain([registry, "_default"]);
    let Some(dir) = names.map(|name| config_dir.join(name)).find(|dir| dir.is_dir()) else {
        return Ok(vec![Section::default().origin(config_dir, registry)?]);
    };
    let names = fs::names_in(&dir)?;
    if names.iter().any(|name| name == "hosts.toml") {
        let file = dir.join("hosts.toml");
        return parse(&fs::read_limited(&file, LARGEST_FILE)?, &dir, registry).context(file.display());
    }
    // Docker's layout: NAME.crt is an authority, and NAME.cert with NAME.key a client's identity.
    let with = |suffix| names.iter().filter(move |name| name.ends_with(suffix)).map(|name| dir.join(name));
    let identities = with(".cert").map(|chain| (chain.clone(), chain.with_extension("key"))).collect();
    let tls = Tls { authorities: with(".crt").collect(), identities, skip_verify: false };
    Ok(vec![Host { tls, ..Section::default().origin(&dir, registry)? }])
}

pub fn parse(bytes: &[u8], dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let text = text::decode(bytes)?;
    // The parser's own report quotes the line, which may hold a password.
    let explain = |problem: toml::de::Error| {
        let before = text.bytes().take(problem.span().map_or(0, |span| span.start));
        let line = before.filter(|&byte| byte == b'\n').count() + 1;
        let message = match problem.message().split_once(", expected") {
            Some((found, expected)) if found.starts_with("invalid type") => format!("expected{expected}"),
            _ => problem.message().to_owned(),
        };
        error!(Invalid, "line {line}: {}{}", printable(&message), text::hidden_cause(&text, line))
    };
    let top: Section = toml::from_str(&text).map_err(explain)?;
    warn_of_unknown_keys(&toml::from_str(&text).map_err(explain)?, dir);

    let mut mirrors: Vec<_> = top.host.iter().collect();
    mirrors.sort_by_key(|(address, _)| address.span().start);
    let mirrors = mirrors.into_iter().map(|(address, section)| {
        ensure!(section.server.is_empty(), Invalid, "server must come before the first [host] table");
        section.describe(address.get_ref(), dir)
    });
    mirrors.chain([top.origin(dir, registry)]).collect()
}

/// Other runtimes pass over such keys, so files that are in use have them.
fn warn_of_unknown_keys(top: &toml::Table, dir: &Path) {
    let mirrors = top.get("host").and_then(toml::Value::as_table).into_iter().flat_map(toml::Table::values);
    let inner = mirrors.filter_map(toml::Value::as_table).flat_map(toml::Table::keys);
    for key in top.keys().filter(|key| *key != "server" && *key != "host").chain(inner) {
        if !HOST_KEYS.contains(&key.as_str()) {
            tracing::warn!("{}/hosts.toml: ignoring the unknown key {}", dir.display(), printable(key));
        }
    }
}

pub fn usual_server(registry: &str) -> &str {
    if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry }
}

impl Section {
    fn origin(&self, dir: &Path, registry: &str) -> Result<Host> {
        let host = self.describe(if self.server.is_empty() { usual_server(registry) } else { &self.server }, dir)?;
        Ok(Host { is_mirror: false, may_be_plain: self.server.is_empty() && is_loopback(&host.url), ..host })
    }

    fn describe(&self, address: &str, dir: &Path) -> Result<Host> {
        for capability in &self.capabilities {
            let known = matches!(&*capability.to_lowercase(), "pull" | "resolve" | "push" | "referrers");
            ensure!(known, Invalid, "unknown capability \"{}\"; use pull and resolve", printable(capability));
        }
        let can = |what| self.capabilities.is_empty() || self.capabilities.iter().any(|c| c.eq_ignore_ascii_case(what));
        Ok(Host {
            url: api_root(address, self.override_path)?,
            is_mirror: true,
            resolves: can("resolve"),
            pulls: can("pull"),
            may_be_plain: false,
            tls: self.tls(dir)?,
            headers: self.headers()?,
            dial_timeout: self.dial_timeout.as_deref().map_or(Ok(DIAL_TIMEOUT), duration)?,
        })
    }

    fn tls(&self, dir: &Path) -> Result<Tls> {
        let identity = |files: &[String]| match files {
            [chain, key] if !key.is_empty() => Ok((dir.join(chain), dir.join(key))),
            [both] | [both, _] => Ok((dir.join(both), dir.join(both))),
            _ => bail!(Invalid, "a client is one file, or a [certificate, key] pair"),
        };
        let identities = match &self.client {
            None => Vec::new(),
            Some(Clients::One(file)) => vec![identity(std::slice::from_ref(file))?],
            Some(Clients::Many(list)) => list.iter().map(|files| identity(files.all())).collect::<Result<_>>()?,
        };
        let authorities = self.ca.iter().flat_map(Strings::all).map(|file| dir.join(file)).collect();
        Ok(Tls { authorities, identities, skip_verify: self.skip_verify })
    }

    fn headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, values) in &self.header {
            let invalid = || error!(Invalid, "the header {} has an invalid name or value", printable(name));
            for value in values.all() {
                let mut value = HeaderValue::try_from(value).map_err(|_| invalid())?;
                value.set_sensitive(true);
                headers.try_append(HeaderName::try_from(name).map_err(|_| invalid())?, value).map_err(|_| invalid())?;
            }
        }
        Ok(headers)
    }
}

fn api_root(address: &str, override_path: bool) -> Result<Url> {
    ensure!(!address.contains('@'), Invalid, "a host's URL cannot hold a login; use an authorization header");
    let full = if address.contains("://") { address.to_owned() } else { format!("https://{address}") };
    let url = Url::parse(&full).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or_else(|| error!(Invalid, "\"{}\" is not an http or https URL", printable(address)))?;
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(&if override_path || path.ends_with("/v2") { path } else { path + "/v2" });
    Ok(url)
}

/// Go's notation: `500ms`, `1.5s`, `1m30s`.
fn duration(text: &str) -> Result<Duration> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let units = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let parse = || {
        let (mut rest, mut seconds) = (text, 0.0);
        while !rest.is_empty() {
            let (number, after) = rest.split_at(rest.find(|c| !is_number(c))?);
            let (unit, after) = after.split_at(after.find(is_number).unwrap_or(after.len()));
            seconds += number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1;
            rest = after;
        }
        Duration::try_from_secs_f64(seconds).ok()
    };
    let time = parse().ok_or_else(|| error!(Invalid, "dial_timeout \"{}\" is not a time like 5s", printable(text)))?;
    Ok(if time.is_zero() { DIAL_TIMEOUT } else { time })
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// `HOST` or `HOST:PORT`: all of a URL that is safe to show, since a redirect's query is often a signature.
pub fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}
