//! Names of images that kubelet's garbage collection must leave alone.

use std::str::FromStr;

use super::reference::Reference;
use crate::base::error::{Error, Result};
use crate::ensure;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pin {
    /// In its full form.
    Name(String),
    Prefix(String),
}

impl Pin {
    pub fn has(&self, full_name: &str) -> bool {
        match self {
            Self::Name(name) => full_name == name,
            Self::Prefix(prefix) => full_name.starts_with(prefix),
        }
    }
}

impl FromStr for Pin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let Some(start) = text.strip_suffix('*') else {
            return Ok(Self::Name(text.parse::<Reference>()?.to_string()));
        };
        ensure!(start.is_empty() || start.ends_with(['/', ':']), Invalid, "a * stands alone, or after a / or a :");
        // A whole name is made of it, so that a short prefix is completed as a short name is.
        let rest = if start.ends_with(':') { "x" } else { "x/x:x" };
        let full = format!("{start}{rest}").parse::<Reference>()?.to_string();
        Ok(Self::Prefix(full.strip_suffix(rest).filter(|_| !start.is_empty()).unwrap_or_default().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_and_prefixes_are_completed() {
        let name = "docker.io/library/nginx:1.27";
        let has = |pin: &str| pin.parse::<Pin>().unwrap().has(name);
        assert!(["nginx:1.27", name, "nginx:*", "library/*", "docker.io/*", "*"].into_iter().all(has));
        assert!(!["nginx", "nginx:1", "ngin:*", "nginx/*", "quay.io/*"].into_iter().any(has));
        assert!(["nginx*", "*/nginx", "Nginx:*", ""].iter().all(|pin| pin.parse::<Pin>().is_err()));
    }
}
