//! Where a registry's content is fetched from: `HOST/hosts.toml`, in containerd's layout. Read afresh for each pull.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::header::{HOST, HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use url::Url;

use crate::base::error::{Context, Result};
use crate::base::text::{self, printable};
use crate::host::fs;
use crate::image::reference::DOCKER_HUB;
use crate::{bail, ensure, format_err};

/// The directory for the registries that have none of their own.
pub const DEFAULT: &str = "_default";
pub const LARGEST_FILE: u64 = 1 << 20;
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
const HOST_KEYS: [&str; 8] =
    ["capabilities", "ca", "client", "skip_verify", "header", "override_path", "dial_timeout", "forward_login"];

#[derive(Clone, Debug)]
pub struct Host {
    /// The root of the API, such as `https://host/v2`.
    pub url: Url,
    /// The root to use if nothing speaks TLS at `url`.
    pub plain_url: Option<Url>,
    /// Whether it gets the login that is meant for the registry.
    pub forward_login: bool,
    /// Whether it is trusted to say what a tag means.
    pub resolves: bool,
    pub pulls: bool,
    pub tls: Tls,
    pub headers: HeaderMap,
    pub dial_timeout: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub authorities: Vec<PathBuf>,
    /// Each is a certificate chain and its key.
    pub identities: Vec<(PathBuf, PathBuf)>,
    pub verify: Verify,
}

/// When a server's certificate is checked.
#[derive(Clone, Copy, Debug)]
pub enum Verify {
    Always,
    ExceptLoopback,
    Never,
}

impl Host {
    pub fn allows_plain(&self) -> bool {
        self.url.scheme() == "http" || self.plain_url.is_some()
    }

    /// A connection can offer only one client certificate, so a host that has several is tried once with each.
    pub fn with_each_identity(self) -> Vec<Self> {
        if self.tls.identities.len() < 2 {
            return vec![self];
        }
        let with = |identity: &(PathBuf, PathBuf)| {
            let mut host = self.clone();
            host.tls.identities = vec![identity.clone()];
            host
        };
        self.tls.identities.iter().map(with).collect()
    }
}

/// The file's top level, which describes the registry itself, or one of its `[host."URL"]` tables.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a table")]
struct Section {
    server: String,
    host: BTreeMap<Spanned<String>, Section>,
    capabilities: Vec<String>,
    ca: Option<Strings>,
    client: Option<Clients>,
    skip_verify: Option<bool>,
    header: BTreeMap<String, Strings>,
    override_path: bool,
    dial_timeout: String,
    forward_login: bool,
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
pub fn load(config_dirs: &[PathBuf], registry: &str) -> Result<Vec<Host>> {
    let portable = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = Vec::from_iter(portable.as_deref().into_iter().chain([registry, DEFAULT]));
    let mut dirs = config_dirs.iter().flat_map(|config_dir| names.iter().map(|name| config_dir.join(name)));
    match dirs.find(|dir| dir.is_dir()) {
        Some(dir) => load_from(&dir, registry),
        None => Ok(vec![Section::default().origin(Path::new("/"), registry)?]),
    }
}

/// Each registry that has a directory, with that directory.
pub fn configured(config_dirs: &[PathBuf]) -> Result<Vec<(String, PathBuf)>> {
    let registry_of = |name: &str| match name.strip_suffix('_').and_then(|name| name.rsplit_once('_')) {
        Some((host, port)) => format!("{host}:{port}"),
        None => name.to_owned(),
    };
    let mut all = Vec::new();
    for dir in config_dirs {
        all.extend(fs::names_in(dir)?.iter().map(|name| (registry_of(name), dir.join(name))));
    }
    // Kubernetes keeps a mounted ConfigMap's versions under names that start with a dot.
    all.retain(|(registry, dir)| dir.is_dir() && !registry.starts_with('.'));
    Ok(all)
}

pub fn load_from(dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let names = fs::names_in(dir)?;
    if names.iter().any(|name| name == "hosts.toml") {
        let file = dir.join("hosts.toml");
        let bytes = fs::read_limited(&file, LARGEST_FILE)?;
        if !bytes.is_empty() {
            return parse(&bytes, dir, registry).context(file.display());
        }
    }
    // Docker's layout: NAME.crt is an authority, and NAME.cert a client's certificate, with its key in NAME.key or itself.
    let with = |suffix| {
        let files = names.iter().filter(move |name| name.ends_with(suffix)).map(|name| dir.join(name));
        files.filter(|file| !file.is_dir())
    };
    let identity = |chain: PathBuf| {
        let key = Some(chain.with_extension("key")).filter(|key| key.exists());
        (chain.clone(), key.unwrap_or(chain))
    };
    let mut host = Section::default().origin(dir, registry)?;
    host.tls.authorities = with(".crt").collect();
    host.tls.identities = with(".cert").map(identity).collect();
    Ok(vec![host])
}

pub fn parse(bytes: &[u8], dir: &Path, registry: &str) -> Result<Vec<Host>> {
    let text = text::decode(bytes)?;
    // The parser's own report quotes the line, which may hold a password.
    let explain = |problem: toml::de::Error| {
        let line = text::line_at(&text, problem.span().map_or(0, |span| span.start));
        let message = match problem.message().split_once(", expected") {
            Some((found, expected)) if found.starts_with("invalid type") => format!("expected{expected}"),
            _ => problem.message().to_owned(),
        };
        format_err!(Invalid, "line {line}: {}", printable(&message))
    };
    let mut document = DeTable::parse(&text)
        .map_err(|problem| format_err!(Invalid, "{}; {}", explain(problem), text::PASTED_TEXT_HINT))?;
    normalize_keys(document.get_mut(), true, dir);
    let top = Section::deserialize(toml::de::Deserializer::from(document)).map_err(explain)?;

    let origin = top.origin(dir, registry)?;
    let mut mirrors: Vec<_> = top.host.iter().collect();
    mirrors.sort_by_key(|(address, _)| address.span().start);
    let mut hosts = Vec::new();
    for (address, section) in mirrors {
        let mut host = section.describe(address.get_ref(), dir)?;
        // Such a table is no mirror: it holds the settings of the server.
        host.forward_login |= authority(&host.url) == authority(&origin.url);
        hosts.push(host);
    }
    hosts.push(origin);
    // containerd asks about a tag only where it may also pull.
    if hosts.iter().any(|host| host.resolves && host.pulls) {
        hosts.iter_mut().for_each(|host| host.resolves &= host.pulls);
    }
    Ok(hosts)
}

/// containerd reads a key in any case and passes over one that it does not know, so files that are in use have both.
fn normalize_keys(table: &mut DeTable, is_top: bool, dir: &Path) {
    let file = dir.join("hosts.toml");
    for (mut key, mut value) in std::mem::take(table) {
        key.get_mut().to_mut().make_ascii_lowercase();
        match (&**key.get_ref(), value.get_mut()) {
            ("host", DeValue::Table(hosts)) if is_top => {
                for (_, host) in hosts.iter_mut() {
                    if let DeValue::Table(host) = host.get_mut() {
                        normalize_keys(host, false, dir);
                    }
                }
            }
            ("server" | "host", _) if is_top => {}
            (name, _) if HOST_KEYS.contains(&name) => {}
            (name, _) => {
                let hint = if name == "server" { ", which counts only before the first [host] table" } else { "" };
                tracing::warn!("{}: ignoring the unknown key {}{hint}", file.display(), printable(name));
                continue;
            }
        }
        table.insert(key, value);
    }
}

fn usual_server(registry: &str) -> &str {
    if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry }
}

/// Whether a URL has the host that an image's name has, with or without the default port.
pub fn is_registry_itself(url: &Url, registry: &str) -> bool {
    let is_at = |name| Url::parse(&format!("{}://{name}", url.scheme())).is_ok_and(|own| own.origin() == url.origin());
    is_at(registry) || is_at(usual_server(registry))
}

impl Section {
    fn origin(&self, dir: &Path, registry: &str) -> Result<Host> {
        if !self.server.is_empty() {
            return Ok(Host { forward_login: true, ..self.describe(&self.server, dir)? });
        }
        // Without `server`, containerd gives the registry its usual path and every capability, whatever the file says.
        let server = usual_server(registry);
        let url = api_root(server, false)?;
        let mut host = Host { url, forward_login: true, resolves: true, pulls: true, ..self.describe(server, dir)? };
        if is_loopback(host.url.host_str().unwrap_or_default()) {
            host.plain_url = Some(api_root(&format!("http://{server}"), false)?);
            if self.skip_verify.is_none() {
                host.tls.verify = Verify::ExceptLoopback;
            }
        }
        Ok(host)
    }

    fn describe(&self, address: &str, dir: &Path) -> Result<Host> {
        for capability in &self.capabilities {
            let known = matches!(&*capability.to_lowercase(), "pull" | "resolve" | "push" | "referrers");
            ensure!(known, Invalid, "unknown capability \"{}\"; use pull and resolve", printable(capability));
        }
        let can = |what| self.capabilities.is_empty() || self.capabilities.iter().any(|c| c.eq_ignore_ascii_case(what));
        let mut url = api_root(address, self.override_path)?;
        let mut plain_url = None;
        // An http URL with a TLS key asks for TLS if the host has it. Port 80 is known not to.
        let has_tls_key = self.ca.is_some() || self.client.is_some() || self.skip_verify.is_some();
        if url.scheme() == "http" && has_tls_key {
            let secure =
                api_root(&format!("https{}", &address[address.find("://").unwrap_or(0)..]), self.override_path)?;
            if secure.port() != Some(80) {
                plain_url = Some(std::mem::replace(&mut url, secure));
            }
        }
        Ok(Host {
            url,
            plain_url,
            forward_login: self.forward_login,
            resolves: can("resolve"),
            pulls: can("pull"),
            tls: self.tls(dir)?,
            headers: self.headers()?,
            dial_timeout: dial_timeout(&self.dial_timeout)?,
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
        let verify = if self.skip_verify == Some(true) { Verify::Never } else { Verify::Always };
        Ok(Tls { authorities, identities, verify })
    }

    fn headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, values) in &self.header {
            let invalid = || format_err!(Invalid, "the header {} has an invalid name or value", printable(name));
            for value in values.all() {
                let mut value = HeaderValue::try_from(value).map_err(|_| invalid())?;
                value.set_sensitive(true);
                headers.try_append(HeaderName::try_from(name).map_err(|_| invalid())?, value).map_err(|_| invalid())?;
            }
        }
        // Go takes this one from the URL alone.
        headers.remove(HOST);
        Ok(headers)
    }
}

fn api_root(address: &str, override_path: bool) -> Result<Url> {
    let full = if address.contains("://") { address.to_owned() } else { format!("https://{address}") };
    let url = Url::parse(&full).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let without_login = address.rsplit('@').next().unwrap_or(address);
    let url =
        url.ok_or_else(|| format_err!(Invalid, "\"{}\" is not an http or https URL", printable(without_login)))?;
    if !url.username().is_empty() || url.password().is_some() {
        tracing::warn!("ignoring the login in the URL of {}; use an authorization header", authority(&url));
    }
    let path: String = url.path().split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect();
    let suffix = if override_path || path.ends_with("/v2") { "" } else { "/v2" };
    Ok(Url::parse(&format!("{}://{}{path}{suffix}", url.scheme(), authority(&url)))?)
}

/// Go's notation: `500ms`, `1.5s`, `1m30s`. Zero is no limit.
fn dial_timeout(text: &str) -> Result<Option<Duration>> {
    match text {
        "" => return Ok(Some(DIAL_TIMEOUT)),
        "0" => return Ok(None),
        _ => {}
    }
    // Go also takes `.5s`, and the Greek letter in place of the micro sign.
    let spelt = format!("0{}", text.trim_start_matches('+').replace('\u{3bc}', "u"));
    let time = spelt.parse::<jiff::SignedDuration>().ok().and_then(|time| Duration::try_from(time).ok());
    let time =
        time.ok_or_else(|| format_err!(Invalid, "dial_timeout \"{}\" is not a time like 5s", printable(text)))?;
    Ok(Some(time).filter(|time| !time.is_zero()))
}

/// Takes the host of a URL.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// `HOST` or `HOST:PORT`: all of a URL that is safe to show, since a redirect's query is often a signature.
pub fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
}
