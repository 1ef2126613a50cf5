//! The proxy variables, with the meaning that they have to Go.

use std::net::IpAddr;

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ipnet::IpNet;

use super::hosts::is_loopback;

pub struct Proxies {
    matcher: Matcher,
    /// The entries of `NO_PROXY`. The matcher's own reading of it knows neither ports nor `*.`.
    exempt: Vec<String>,
}

impl Proxies {
    pub fn from_env() -> Self {
        let variable = |name: &str| {
            let values = [name.to_owned(), name.to_lowercase()].map(|name| std::env::var(name).unwrap_or_default());
            values.into_iter().find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self {
            matcher: Matcher::builder().http(variable("HTTP_PROXY")).https(variable("HTTPS_PROXY")).build(),
            exempt: variable("NO_PROXY").split(',').map(|entry| entry.trim().to_lowercase()).collect(),
        }
    }

    pub fn choose(&self, uri: &Uri) -> Option<Intercept> {
        let host = uri.host().unwrap_or_default();
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let is_exempt = is_loopback(host) || self.exempt.iter().any(|entry| covers(entry, host, port));
        self.matcher.intercept(uri).filter(|_| !is_exempt)
    }
}

fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address_in = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let address = address_in(host);
    if let Ok(range) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| range.contains(&address));
    }
    let (name, its_port) = entry.rsplit_once(':').filter(|_| address_in(entry).is_none()).unwrap_or((entry, ""));
    let is_host = match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        _ if address.is_some() => address == address_in(name),
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    };
    entry == "*" || is_host && (its_port.is_empty() || its_port.parse() == Ok(port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_has_gos_forms() {
        for (entry, covered, not_covered) in [
            ("*.corp.test", ("a.corp.test", 443), ("corp.test", 443)),
            (".corp.test", ("a.b.corp.test", 80), ("corp.test", 80)),
            ("corp.test", ("corp.test", 443), ("notcorp.test", 443)),
            ("corp.test:5000", ("a.corp.test", 5000), ("corp.test", 443)),
            ("10.0.0.1:5000", ("10.0.0.1", 5000), ("10.0.0.1", 443)),
            ("10.0.0.0/8", ("10.1.2.3", 443), ("11.0.0.1", 443)),
            ("[fd00::1]:5000", ("[fd00::1]", 5000), ("[fd00::1]", 443)),
            ("fd00::1", ("[fd00::1]", 443), ("[fd00::2]", 443)),
        ] {
            assert!(covers(entry, covered.0, covered.1) && !covers(entry, not_covered.0, not_covered.1), "{entry}");
        }
        assert!(covers("*", "10.0.0.1", 1) && !covers("", "host.", 1));
    }
}
