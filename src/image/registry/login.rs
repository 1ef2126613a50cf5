//! A caller's credentials, and the challenges that they answer. Nothing here is `Debug`, so none of it can be logged.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE};

use super::hosts::{Host, authority};
use crate::base::api::AuthConfig;
use crate::base::error::Result;
use crate::error;
use crate::image::reference::DOCKER_HUB;

#[derive(Clone)]
pub enum Secret {
    /// As an Authorization header.
    Password(HeaderValue),
    /// An OAuth 2 refresh token, to be exchanged at the token service.
    IdentityToken(String),
    /// As an Authorization header.
    RegistryToken(HeaderValue),
}

pub struct Login {
    secret: Secret,
    server: String,
}

impl Login {
    /// kubelet names no server: it has chosen the login by the image's registry.
    pub fn new(auth: AuthConfig, registry: &str) -> Result<Option<Self>> {
        let password = |pair: &[u8]| header("Basic", &BASE64_STANDARD.encode(pair)).map(Secret::Password);
        let secret = if !auth.registry_token.is_empty() {
            Secret::RegistryToken(header("Bearer", &auth.registry_token)?)
        } else if !auth.identity_token.is_empty() {
            Secret::IdentityToken(auth.identity_token)
        } else if !auth.username.is_empty() || !auth.password.is_empty() {
            password(format!("{}:{}", auth.username, auth.password).as_bytes())?
        } else if !auth.auth.is_empty() {
            let pair = BASE64_STANDARD_NO_PAD.decode(auth.auth.trim().trim_end_matches('=')).ok();
            let pair = pair.filter(|pair| pair.contains(&b':'));
            password(&pair.ok_or_else(|| error!(Invalid, "the login's auth field is not base64 of USER:PASSWORD"))?)?
        } else {
            return Ok(None);
        };
        let server = if auth.server_address.is_empty() { registry } else { &auth.server_address };
        Ok(Some(Self { secret, server: canonical(server) }))
    }

    /// A mirror gets the login only if it is the very host that the login is for.
    pub fn for_host(&self, host: &Host, registry: &str) -> Option<Secret> {
        let stands_for_it = !host.is_mirror && self.server == canonical(registry);
        (stands_for_it || self.server == canonical(&authority(&host.url))).then(|| self.secret.clone())
    }
}

/// From `https://index.docker.io/v1/` and the like to a bare host.
fn canonical(server: &str) -> String {
    let rest = server.split_once("://").map_or(server, |(_, rest)| rest);
    match rest.split('/').next().unwrap_or(rest).to_lowercase().trim_end_matches(":443") {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        host => host.to_owned(),
    }
}

pub fn header(scheme: &str, token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {token}"))
        .map_err(|_| error!(Invalid, "the token has characters that cannot be sent in a header"))?;
    value.set_sensitive(true);
    Ok(value)
}

pub enum Challenge {
    Basic,
    Bearer { realm: Option<Url>, service: Option<String>, scope: Option<String> },
}

impl Challenge {
    /// The best one on offer. Several may share a header, and quoted values may hold commas (RFC 9110, 11.6.1).
    pub fn find(headers: &HeaderMap) -> Option<Self> {
        let mut offers: Vec<(String, Vec<(String, String)>)> = Vec::new();
        let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        for item in values.flat_map(unquoted_items) {
            let (words, value) = item.split_once('=').map_or((&*item, None), |(words, value)| (words, Some(value)));
            let mut words: Vec<_> = words.split_whitespace().map(str::to_lowercase).collect();
            let parameter = value.and_then(|value| Some((words.pop()?, value.trim().to_owned())));
            offers.extend(words.pop().map(|scheme| (scheme, Vec::new())));
            if let Some((_, parameters)) = offers.last_mut() {
                parameters.extend(parameter);
            }
        }
        let offer = |wanted: &str| offers.iter().find(|(scheme, _)| scheme == wanted);
        let Some((_, parameters)) = offer("bearer") else { return offer("basic").map(|_| Self::Basic) };
        let get = |wanted: &str| parameters.iter().find(|(key, _)| key == wanted).map(|(_, value)| value.clone());
        let realm = get("realm").and_then(|realm| realm.parse().ok());
        Some(Self::Bearer { realm, service: get("service"), scope: get("scope") })
    }
}

/// Splits at the commas that are outside quotes, and takes the quotes off.
fn unquoted_items(text: &str) -> Vec<String> {
    let (mut items, mut item, mut quoted) = (Vec::new(), String::new(), false);
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(chars.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(c),
        }
    }
    items.push(item);
    items
}
