//! Image names, read as Docker reads them.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;
use std::str::FromStr;

use super::digest::{Digest, is_hex};
use crate::base::error::{Context, Error, Result};
use crate::base::text::excerpt;
use crate::ensure;

pub const DOCKER_HUB: &str = "docker.io";
const LONGEST_REPOSITORY: usize = 255;
const LONGEST_HOST: usize = 253;
const LONGEST_TAG: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    pub fn pinned_to(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.contains("://"), Invalid, "leave out the scheme");
        ensure!(!(text.len() == 64 && is_hex(text)), Invalid, "an image id does not say where the image is");
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (name, tag) = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        ensure!(
            is_tag(tag),
            Invalid,
            "a tag is 1 to {LONGEST_TAG} letters, digits, _ . or -, not starting with . or -"
        );

        let names_host = |part: &str| part == "localhost" || part.contains(|c| matches!(c, '.' | ':' | 'A'..='Z'));
        let (registry, repository) = match name.split_once('/') {
            Some(("index.docker.io", repository)) => (DOCKER_HUB, repository),
            Some((host, repository)) if names_host(host) => (host, repository),
            _ => (DOCKER_HUB, name),
        };
        ensure!(is_registry(registry), Invalid, "the registry is not a host name or address with an optional port");
        ensure!(!repository.contains(|c: char| c.is_ascii_uppercase()), Invalid, "the repository must be lower case");
        ensure!(
            repository.split('/').all(is_component),
            Invalid,
            "each part of a repository is letters and digits, joined by . _ __ or dashes"
        );
        let library = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        let repository = format!("{library}{repository}");
        ensure!(repository.len() <= LONGEST_REPOSITORY, Invalid, "the repository is over {LONGEST_REPOSITORY} bytes");

        // Beside a digest, a tag is only a comment.
        let version = match digest {
            Some(digest) => Version::Digest(digest.parse()?),
            None => Version::Tag(tag.to_owned()),
        };
        Ok(Self { registry: registry.to_owned(), repository, version })
    }
}

fn is_tag(tag: &str) -> bool {
    (1..=LONGEST_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_component(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_joint = |joint: &str| matches!(joint, "." | "_" | "__") || joint.chars().all(|c| c == '-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_joint)
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = registry.rsplit_once(':').filter(|_| !registry.ends_with(']')).unwrap_or((registry, "443"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let valid_host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.len() <= LONGEST_HOST && host.split('.').all(is_label),
    };
    valid_host && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).with_context(|| format!("invalid image name \"{}\"", excerpt(text.as_bytes())))
    }
}

impl Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joint = if matches!(self.version, Version::Tag(_)) { ':' } else { '@' };
        write!(f, "{}/{}{joint}{}", self.registry, self.repository, self.version)
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}
