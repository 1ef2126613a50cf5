//! Ids of sandboxes and containers, and the index that finds them by prefix.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;

use ring::digest::{Context, SHA256};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::{ensure, format_err};

/// 64 hex digits: 48 at random, 8 of the [`DaemonId`], and 8 of a check value, which tells a leftover of belay's from
/// another runtime's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(Arc<str>);

const RANDOM_DIGITS: usize = 48;
const CHECKED_DIGITS: usize = 56;

/// Tells one daemon's ids from those of another that shares its cgroups or its leases.
#[derive(Clone, Copy, Debug, Default)]
pub struct DaemonId([u8; 4]);

impl DaemonId {
    /// From the root's path and not its contents, so that a daemon whose root was wiped still knows its leftovers. The
    /// machine id differs for a daemon in a container, which may use the same path for another directory.
    pub fn new(machine_id: &[u8], root: &std::path::Path) -> Self {
        let hash = ring::digest::digest(&SHA256, &[machine_id, root.as_os_str().as_encoded_bytes()].concat());
        Self(std::array::from_fn(|position| hash.as_ref()[position]))
    }
}

impl fmt::Display for DaemonId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Id {
    pub fn random(daemon_id: DaemonId) -> Result<Self> {
        Ok(Self::with_check_value(&format!("{}{daemon_id}", hex::encode(random::<{ RANDOM_DIGITS / 2 }>()?))))
    }

    pub fn is_made_by(&self, daemon_id: DaemonId) -> bool {
        self[RANDOM_DIGITS..CHECKED_DIGITS] == daemon_id.to_string()
    }

    /// `None` unless `text` is an id that belay made.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.get(..CHECKED_DIGITS).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        digits.map(Self::with_check_value).filter(|id| **id == *text)
    }

    fn with_check_value(digits: &str) -> Self {
        let mut hash = Context::new(&SHA256);
        hash.update(b"belay");
        hash.update(digits.as_bytes());
        Self(format!("{digits}{}", hex::encode(&hash.finish().as_ref()[..4])).into())
    }

    /// As crictl abbreviates it.
    pub fn short(&self) -> &str {
        &self[..13]
    }
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| format_err!(Other, "the kernel gave no random bytes"))?;
    Ok(bytes)
}

impl TryFrom<String> for Id {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text).ok_or_else(|| format_err!(Invalid, "{text:?} is not an id of belay's"))
    }
}

impl std::ops::Deref for Id {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl std::borrow::Borrow<str> for Id {
    fn borrow(&self) -> &str {
        self
    }
}

impl AsRef<std::path::Path> for Id {
    fn as_ref(&self) -> &std::path::Path {
        (*self.0).as_ref()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

pub type Index<T> = BTreeMap<Id, Arc<T>>;

pub fn with_prefix<'a, T>(index: &'a Index<T>, prefix: &'a str) -> impl Iterator<Item = &'a Arc<T>> {
    let from_prefix = index.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from_prefix.take_while(move |(id, _)| id.starts_with(prefix)).map(|(_, item)| item)
}

/// Finds the one `noun` whose id starts with `prefix`.
pub fn find<T>(index: &Index<T>, noun: &str, prefix: &str) -> Result<Arc<T>> {
    ensure!(!prefix.is_empty(), Invalid, "the {noun} id is empty");
    let mut matches = with_prefix(index, prefix);
    let found = matches.next().ok_or_else(|| format_err!(NotFound, "{noun} {prefix:?} not found"))?;
    ensure!(matches.next().is_none(), Invalid, "more than one {noun} id starts with {prefix:?}");
    Ok(found.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::Kind;

    #[test]
    fn only_ids_with_our_check_value_parse() {
        let id = Id::random(DaemonId::default()).unwrap();
        assert_eq!(id.len(), 64);
        assert_eq!(Id::parse(&id), Some(id.clone()));
        for foreign in [&"a".repeat(64), &id[..63], &format!("{id}0"), ""] {
            assert_eq!(Id::parse(foreign), None, "{foreign}");
        }
    }

    #[test]
    fn the_check_value_never_changes() {
        assert_eq!(&Id::with_check_value(&"0".repeat(56))[56..], "8e58bbaf");
    }

    #[test]
    fn a_daemons_id_never_changes() {
        let id = Id::random(DaemonId::new(b"machine", "/var/lib/belay".as_ref())).unwrap();
        assert_eq!(&id[48..56], "f9ecc87e");
        assert!(!id.is_made_by(DaemonId::new(b"machine", "/var/lib/other".as_ref())));
    }

    #[test]
    fn a_prefix_must_be_unique() {
        let entry = |digits: &str| (Id::with_check_value(&format!("{digits:0<56}")), Arc::new(digits.to_owned()));
        let index = Index::from([entry("ab1"), entry("ab2"), entry("ac")]);
        assert_eq!(*find(&index, "pod", "ab2").unwrap(), "ab2");
        assert_eq!(find(&index, "pod", "ab").unwrap_err().kind, Kind::Invalid);
        assert_eq!(find(&index, "pod", "").unwrap_err().kind, Kind::Invalid);
        assert_eq!(find(&index, "pod", "ad").unwrap_err().kind, Kind::NotFound);
    }
}
