//! containerd's registry settings. Its inline mirrors, logins and certificates become `hosts.toml` files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, HeaderValue};
use toml::{Table, Value};

use super::Conversion;
use super::keys::Keys;
use crate::base::error::{Context, Result};
use crate::ensure;
use crate::host::fs;
use crate::image::hosts::{self, DEFAULT, Host, Verify};

/// Where containerd 2 looks if it has no inline mirrors.
const USUAL_CONFIG_PATH: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";

/// What `configs` says of one host, which may be a registry or a mirror.
#[derive(Default)]
struct HostConfig {
    login: Option<HeaderValue>,
    authority: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
    skips_verification: bool,
}

impl Conversion {
    pub(super) fn registries(
        &mut self,
        mut registry: Keys,
        of_transfer: Option<String>,
        hosts_dir: Option<&Path>,
    ) -> Result<()> {
        let mut inline = self.mirrors(registry.section("mirrors"))?;
        let config_path = registry.text("config_path").or(of_transfer);
        let config_path = config_path.or(inline.is_empty().then(|| USUAL_CONFIG_PATH.into()));
        let mut dirs = Vec::from_iter(config_path.iter().flat_map(std::env::split_paths));
        if !dirs.is_empty() && !std::mem::take(&mut inline).is_empty() {
            self.refuse(&registry, "mirrors", "containerd does not use them either, since config_path is set");
        }
        let configs = self.configs(&mut registry)?;
        if !inline.is_empty() || !configs.is_empty() {
            match hosts_dir {
                Some(dir) => {
                    write_all(combine(inline, &configs, &dirs)?, dir)?;
                    dirs.insert(0, std::path::absolute(dir)?);
                }
                None => {
                    self.refuse(&registry, "", "its inline mirrors, logins and certificates need --write-hosts DIR")
                }
            }
        }
        let dirs = Vec::from_iter(dirs.iter().map(|dir| dir.display().to_string()));
        self.set("registry-config-dir", Some(dirs).filter(|dirs| !dirs.is_empty()));
        self.finish(registry);
        Ok(())
    }

    fn mirrors(&mut self, mut mirrors: Keys) -> Result<BTreeMap<String, Vec<Host>>> {
        let mut all = BTreeMap::new();
        for (name, mut mirror) in mirrors.sections() {
            let name = if name == "*" { DEFAULT.into() } else { name };
            let mut tables = String::new();
            for endpoint in mirror.take::<Vec<String>>("endpoint").unwrap_or_default() {
                // Here a path is the whole root of the API.
                let has_path =
                    endpoint.rsplit("://").next().is_some_and(|rest| rest.trim_end_matches('/').contains('/'));
                tables += &format!("[host.{}]\noverride_path = {has_path}\n", Value::from(endpoint));
            }
            all.insert(
                name.clone(),
                hosts::parse(tables.as_bytes(), Path::new("/"), &name).context(mirror.name_of("endpoint"))?,
            );
            self.finish(mirror);
        }
        Ok(all)
    }

    /// By host. `auths` is the older place for a login, under a URL.
    fn configs(&mut self, registry: &mut Keys) -> Result<BTreeMap<String, HostConfig>> {
        let mut all = BTreeMap::<_, HostConfig>::new();
        for (url, auth) in registry.section("auths").sections() {
            let host = url.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
            all.entry(host.to_owned()).or_default().login = self.login(auth)?;
        }
        for (host, mut keys) in registry.section("configs").sections() {
            let (config, mut tls) = (all.entry(host).or_default(), keys.section("tls"));
            config.login = self.login(keys.section("auth"))?.or(config.login.take());
            config.authority = tls.text("ca_file").map(Into::into);
            config.identity = tls.text("cert_file").map(Into::into).zip(tls.text("key_file").map(Into::into));
            config.skips_verification = tls.take("insecure_skip_verify").unwrap_or(false);
            self.finish(tls);
            self.finish(keys);
        }
        Ok(all)
    }

    fn login(&mut self, mut auth: Keys) -> Result<Option<HeaderValue>> {
        let (user, password, encoded) = (auth.text("username"), auth.text("password"), auth.text("auth"));
        let encoded = user.map(|user| STANDARD.encode(format!("{user}:{}", password.unwrap_or_default()))).or(encoded);
        let header = encoded
            .map(|encoded| format!("Basic {}", encoded.trim()).try_into())
            .transpose()
            .context(auth.name_of("auth"))?;
        self.finish(auth);
        Ok(header)
    }
}

/// The hosts of each registry that the files in `dirs` do not describe in full.
fn combine(
    inline: BTreeMap<String, Vec<Host>>,
    configs: &BTreeMap<String, HostConfig>,
    dirs: &[PathBuf],
) -> Result<BTreeMap<String, Vec<Host>>> {
    // A login for Docker Hub is under the name of its server.
    let as_registry = |host: &String| if host == "registry-1.docker.io" { "docker.io".into() } else { host.clone() };
    let on_disk = hosts::configured(dirs)?.into_iter().map(|(registry, _)| registry);
    let registries = BTreeSet::from_iter(on_disk.chain(inline.keys().cloned()).chain(configs.keys().map(as_registry)));
    let (mut all, mut changed) = (BTreeMap::new(), BTreeSet::from_iter(inline.keys().cloned()));
    for registry in registries {
        let mut its_hosts = inline.get(&registry).cloned().map_or_else(|| hosts::load(dirs, &registry), Ok)?;
        if let Some([mirrors @ .., _]) =
            inline.get(DEFAULT).filter(|_| !inline.contains_key(&registry)).map(Vec::as_slice)
        {
            its_hosts.splice(..0, mirrors.iter().cloned());
        }
        for host in &mut its_hosts {
            let Some((_, config)) = configs.iter().find(|(name, _)| hosts::is_registry_itself(&host.url, name)) else {
                continue;
            };
            host.headers.extend(config.login.clone().map(|login| (AUTHORIZATION, login)));
            host.tls.authorities.extend(config.authority.clone());
            host.tls.identities.extend(config.identity.clone());
            host.tls.verify = if config.skips_verification { Verify::Never } else { host.tls.verify };
            changed.insert(registry.clone());
        }
        all.insert(registry, its_hosts);
    }
    // A new default would hide the other directories' registries.
    all.retain(|registry, _| changed.contains(registry) || changed.contains(DEFAULT));
    Ok(all)
}

/// Writes nothing if a file would replace one that differs.
fn write_all(registries: BTreeMap<String, Vec<Host>>, dir: &Path) -> Result<()> {
    let mut files = Vec::new();
    for (registry, hosts) in registries {
        ensure!(
            !registry.contains('/') && !registry.starts_with('.'),
            Invalid,
            "{registry:?} is not a registry's name"
        );
        let (file, text) = (dir.join(&registry).join("hosts.toml"), to_toml(&hosts, &registry));
        let is_free =
            fs::if_exists(std::fs::read(&file)).context(file.display())?.is_none_or(|old| old == text.as_bytes());
        ensure!(is_free, AlreadyExists, "{} exists and differs; give --write-hosts a new directory", file.display());
        files.push((file, text));
    }
    for (file, text) in files {
        fs::make_dir(file.parent().unwrap_or(dir), 0o700)?;
        fs::write_durably(&file, text.as_bytes())?;
    }
    Ok(())
}

/// The last host is the registry's server.
fn to_toml(hosts: &[Host], registry: &str) -> String {
    let lines = |table: Table| String::from_iter(table.iter().map(|(key, value)| format!("{key} = {value}\n")));
    let Some((server, mirrors)) = hosts.split_last() else { return String::new() };
    let mut top = keys_of(server);
    if !hosts::is_registry_itself(&server.url, registry) || server.url.scheme() == "http" || server.url.path() != "/v2"
    {
        top.insert("server".into(), address(server).into());
    }
    let mirrors =
        mirrors.iter().map(|host| format!("\n[host.{}]\n{}", Value::from(address(host)), lines(keys_of(host))));
    lines(top) + &String::from_iter(mirrors)
}

fn address(host: &Host) -> &str {
    host.plain_url.as_ref().unwrap_or(&host.url).as_str()
}

fn keys_of(host: &Host) -> Table {
    let path = |path: &PathBuf| Value::from(path.display().to_string());
    let capabilities = [("pull", host.pulls), ("resolve", host.resolves), ("push", !host.pulls && !host.resolves)];
    let capabilities = capabilities.into_iter().filter(|(_, has)| *has).map(|(name, _)| name);
    let values_of = |name| {
        Vec::from_iter(
            host.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()),
        )
    };
    let headers = Table::from_iter(host.headers.keys().map(|name| (name.to_string(), values_of(name).into())));
    let identities = Vec::from_iter(host.tls.identities.iter().map(|(chain, key)| vec![path(chain), path(key)]));
    let skips_verification = match host.tls.verify {
        Verify::Never => Some(true),
        // With any TLS key, an http URL is tried with TLS first.
        Verify::Always => host.plain_url.as_ref().map(|_| false),
        Verify::ExceptLoopback => None,
    };
    let timeout = format!("{}ms", host.dial_timeout.unwrap_or_default().as_millis());
    let keys: [(_, Option<Value>); 8] = [
        ("capabilities", Some(Vec::from_iter(capabilities).into())),
        ("override_path", (host.url.path() != "/v2").then_some(true.into())),
        (
            "ca",
            (!host.tls.authorities.is_empty()).then(|| Vec::from_iter(host.tls.authorities.iter().map(path)).into()),
        ),
        ("client", (!identities.is_empty()).then(|| identities.into())),
        ("skip_verify", skips_verification.map(Into::into)),
        ("header", (!headers.is_empty()).then(|| headers.into())),
        ("dial_timeout", (host.dial_timeout != Some(hosts::DIAL_TIMEOUT)).then(|| timeout.into())),
        ("forward_login", host.forward_login.then_some(true.into())),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}
