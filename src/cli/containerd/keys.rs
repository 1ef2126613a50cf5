//! A containerd config as one tree of keys. Each key is taken out as it is read, so what is left was not carried.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::base::error::{Context, Result};
use crate::base::text;
use crate::host::fs;
use crate::{ensure, format_err};

pub const FILE_LIMIT: u64 = 1 << 20;
const LATEST_VERSION: i64 = 4;
/// Version 3 has split the CRI plugin in three, and kept its keys. Here they are all under `cri`.
const CRI_PLUGINS: [&str; 4] =
    ["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime"];

#[derive(Default)]
pub struct Keys {
    /// With the dot that joins it to a key.
    prefix: String,
    table: Table,
}

impl Keys {
    /// Merges the imports key by key, as containerd 2 does.
    pub fn load(file: &Path) -> Result<Self> {
        let (mut pending, mut seen, mut merged) = (VecDeque::from([file.to_owned()]), BTreeSet::new(), Table::new());
        while let Some(file) = pending.pop_front() {
            if seen.insert(file.canonicalize().context(file.display())?) {
                let (table, imports) = read(&file)?;
                merge(&mut merged, table);
                pending.extend(imports);
            }
        }
        Ok(Self { prefix: String::new(), table: merged })
    }

    /// `None` if it is absent. One of the wrong type is left, and so reported.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Option<T> {
        // Go matches a key in any case.
        let key = self.table.keys().find(|found| found.eq_ignore_ascii_case(key))?.clone();
        self.table[&key].clone().try_into().ok().inspect(|_| drop(self.table.remove(&key)))
    }

    /// containerd takes empty text for a key that is not set.
    pub fn text(&mut self, key: &str) -> Option<String> {
        self.take(key).filter(|text: &String| !text.is_empty())
    }

    pub fn section(&mut self, key: &str) -> Self {
        let quote = if key.contains('.') { "\"" } else { "" };
        Self { prefix: format!("{}{quote}{key}{quote}.", self.prefix), table: self.take(key).unwrap_or_default() }
    }

    pub fn sections(&mut self) -> Vec<(String, Self)> {
        let names =
            Vec::from_iter(self.table.iter().filter(|(_, value)| value.is_table()).map(|(name, _)| name.clone()));
        names.into_iter().map(|name| (name.clone(), self.section(&name))).collect()
    }

    /// For keys that change nothing for a pod.
    pub fn ignore(&mut self, keys: &str) {
        keys.split_whitespace().for_each(|key| drop(self.take::<Value>(key)));
    }

    /// For a key whose value needs no setting of belay's.
    pub fn ignore_if(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        self.table.retain(|found, its| !(found.eq_ignore_ascii_case(key) && *its == value));
    }

    pub fn name_of(&self, key: &str) -> String {
        format!("{}{key}", self.prefix).trim_end_matches('.').into()
    }

    /// The names of the keys that are set and were not taken. Values are left out, since they may be passwords.
    pub fn rest(mut self) -> Vec<String> {
        let mut names = Vec::from_iter(self.sections().into_iter().flat_map(|(_, section)| section.rest()));
        let zeros = [false.into(), 0.into(), "".into(), Value::Array(Vec::new())];
        names.extend(self.table.iter().filter(|(_, value)| !zeros.contains(value)).map(|(key, _)| self.name_of(key)));
        names
    }
}

/// Returns the file's keys, and the files that it imports.
fn read(file: &Path) -> Result<(Table, Vec<PathBuf>)> {
    let text = text::decode(&fs::read_limited(file, FILE_LIMIT)?).context(file.display())?;
    let table = toml::from_str(&text).map_err(|error: toml::de::Error| {
        let line = text::line_at(&text, error.span().unwrap_or_default().start);
        format_err!(Invalid, "{}, line {line}: {}; {}", file.display(), error.message().trim(), text::PASTED_TEXT_HINT)
    })?;
    let mut keys = Keys { prefix: String::new(), table };
    let version = keys.take("version").unwrap_or(1);
    ensure!(
        version <= LATEST_VERSION,
        Invalid,
        "{} has version {version}; belay reads up to {LATEST_VERSION}",
        file.display()
    );
    let mut imports = Vec::new();
    for import in keys.take::<Vec<String>>("imports").unwrap_or_default() {
        let dir = file.parent().unwrap_or(file);
        if import.contains('*') {
            let pattern = Path::new(&glob::Pattern::escape(&dir.to_string_lossy())).join(&import);
            imports.extend(glob::glob(&pattern.to_string_lossy()).context(&import)?.collect::<Result<Vec<_>, _>>()?);
        } else {
            imports.push(dir.join(import));
        }
    }
    let mut plugins = keys.section("plugins");
    let mut cri = Table::new();
    CRI_PLUGINS.iter().for_each(|name| merge(&mut cri, plugins.take(name).unwrap_or_default()));
    keys.table.extend([("cri".into(), cri.into()), ("plugins".into(), plugins.table.into())]);
    Ok((keys.table, imports))
}

fn merge(into: &mut Table, later: Table) {
    for (key, value) in later {
        match (into.get_mut(&key), value) {
            (Some(Value::Table(earlier)), Value::Table(later)) => merge(earlier, later),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}
