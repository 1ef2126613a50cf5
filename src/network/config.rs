//! Finding and checking the node's CNI config.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::base::error::{Context, Kind, Result};
use crate::base::text;
use crate::host::fs;
use crate::host::program::find_program;
use crate::{bail, ensure, format_err};

const SIZE_LIMIT: u64 = 1 << 20;
pub(super) const SUFFIXES: [&str; 3] = ["conf", "conflist", "json"];
/// Oldest first.
const VERSIONS: [&str; 7] = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// A plugin's config. Keys that belay does not know are the plugin's own, and are kept.
pub type Plugin = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub name: String,
    pub version: String,
    pub plugins: Vec<Plugin>,
    pub bin_dirs: Vec<PathBuf>,
}

impl Network {
    /// Reads the config, and makes sure that its plugins are installed.
    pub fn load(conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<Self> {
        let load = || -> Result<Self> {
            let (path, network) = Self::read(conf_dir, bin_dirs)?;
            network.program_names().try_for_each(|name| network.program(name).map(drop)).context(path.display())?;
            Ok(network)
        };
        load().context("CNI config").map_err(|error| error.with_kind(Kind::Unavailable))
    }

    /// Reads the first config in `conf_dir`. If that one is broken it is not skipped: the next would put pods on the
    /// wrong network.
    pub fn read(conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<(PathBuf, Self)> {
        let first = files_in(conf_dir, &SUFFIXES)?.into_iter().next();
        let path =
            first.ok_or_else(|| format_err!(Other, "no .conf, .conflist or .json file in {}", conf_dir.display()))?;
        Self::read_file(&path, conf_dir, bin_dirs).map(|network| (path, network))
    }

    /// Reads the first config of this name. A broken file ends the search, since it may be the one that is wanted.
    pub fn read_named(name: &str, conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<Option<Self>> {
        let mut networks = Self::read_all(conf_dir, bin_dirs)?.into_iter();
        networks.find(|network| network.as_ref().map_or(true, |network| network.name == name)).transpose()
    }

    /// Each file's network, in order.
    pub fn read_all(conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<Vec<Result<Self>>> {
        Ok(files_in(conf_dir, &SUFFIXES)?.iter().map(|path| Self::read_file(path, conf_dir, bin_dirs)).collect())
    }

    fn read_file(path: &Path, conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<Self> {
        let beside =
            |name: &str| files_in(&conf_dir.join(name), &["conf"])?.iter().map(|path| read_object(path)).collect();
        let network = Self::from_object(read_object(path)?, beside).context(path.display())?;
        Ok(Self { bin_dirs: bin_dirs.to_vec(), ..network })
    }

    /// Reads one file's contents, without looking at the disk.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::from_object(parse_object(bytes)?, |_| Ok(Vec::new()))
    }

    /// `beside` gives the plugins in the directory that is named after the network.
    fn from_object(mut config: Plugin, beside: impl Fn(&str) -> Result<Vec<Plugin>>) -> Result<Self> {
        let name = config.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        ensure!(!name.is_empty(), Invalid, "\"name\" is missing, empty or not text");
        ensure!(is_name, Invalid, "\"name\" must be ASCII letters, digits, \"_\", \".\" and \"-\", and is {name:?}");
        let version = choose_version(&config)?;
        let only_inlined = config.get("loadOnlyInlinedPlugins") == Some(&Value::Bool(true));
        // The contents decide the shape, whatever the suffix.
        let plugins = match config.remove("plugins") {
            None if config.contains_key("type") => vec![config],
            inlined => {
                let inlined = inlined.map(serde_json::from_value::<Vec<Plugin>>).transpose().context("\"plugins\"")?;
                [inlined.unwrap_or_default(), if only_inlined { Vec::new() } else { beside(&name)? }].concat()
            }
        };
        ensure!(!plugins.is_empty(), Invalid, "it has neither a \"type\" nor any \"plugins\"");
        for (number, plugin) in (1..).zip(&plugins) {
            let kind = type_of(plugin);
            let is_file_name = !kind.is_empty() && !kind.contains(|c: char| c == '/' || c.is_control());
            ensure!(is_file_name, Invalid, "plugin {number} needs a \"type\" that is a file name, and has {kind:?}");
        }
        Ok(Self { name, version, plugins, bin_dirs: Vec::new() })
    }

    /// Each plugin, and the IPAM plugin without which it would fail both ADD and DEL.
    pub fn program_names(&self) -> impl Iterator<Item = &str> {
        self.plugins.iter().flat_map(programs_of)
    }

    pub fn has_plugin(&self, kind: &str) -> bool {
        self.plugins.iter().any(|plugin| type_of(plugin) == kind)
    }

    /// The plugin, and those that its config has it call, as Multus's does. Each comes with the name of its network.
    pub fn with_delegates<'a>(&'a self, plugin: &'a Plugin) -> Vec<(&'a str, &'a Plugin)> {
        let objects_in = |config: &'a Plugin, key: &str| {
            config.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_object)
        };
        let mut all = vec![(&*self.name, plugin)];
        for delegate in objects_in(plugin, "delegates").chain(plugin.get("delegate").and_then(Value::as_object)) {
            let name = delegate.get("name").and_then(Value::as_str).unwrap_or(&self.name);
            all.extend(objects_in(delegate, "plugins").chain([delegate]).map(|plugin| (name, plugin)));
        }
        all
    }

    pub fn masquerades(&self, plugin: &Plugin) -> bool {
        self.with_delegates(plugin).iter().any(|(_, plugin)| plugin.get("ipMasq") == Some(&Value::Bool(true)))
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        find_program(name, &self.bin_dirs).ok_or_else(|| {
            let dirs: Vec<_> = self.bin_dirs.iter().map(|dir| dir.display().to_string()).collect();
            format_err!(Unavailable, "plugin {name:?} is not installed in {}", dirs.join(" or "))
        })
    }

    /// This network's config for the plugin at `position` in an earlier version of it. Plugins of one type can be told
    /// apart only by their order, so none matches if their number has changed.
    pub fn same_plugin(&self, earlier: &Self, position: usize) -> Option<&Plugin> {
        let kind = type_of(earlier.plugins.get(position)?);
        let positions = |network: &Self| -> Vec<usize> {
            (0..network.plugins.len()).filter(|&position| type_of(&network.plugins[position]) == kind).collect()
        };
        let before = positions(earlier);
        let now = positions(self);
        let rank = before.iter().position(|&other| other == position).filter(|_| before.len() == now.len())?;
        self.plugins.get(now[rank])
    }

    pub fn speaks_at_least(&self, version: &str) -> bool {
        let rank = |version: &str| VERSIONS.iter().position(|known| *known == version);
        rank(&self.version) >= rank(version)
    }
}

pub fn type_of(plugin: &Plugin) -> &str {
    plugin.get("type").and_then(Value::as_str).unwrap_or_default()
}

pub fn programs_of(plugin: &Plugin) -> impl Iterator<Item = &str> {
    // Others may have the IPAM type built in, as Azure's do, or run it in their agent, as Antrea does.
    const RUN_THEIR_IPAM: [&str; 8] = ["bridge", "dummy", "host-device", "ipvlan", "macvlan", "ptp", "tap", "vlan"];
    let kind = type_of(plugin);
    let ipam = plugin.get("ipam").and_then(|ipam| ipam["type"].as_str());
    let is_program = |ipam: &&str| !ipam.is_empty() && RUN_THEIR_IPAM.contains(&kind);
    [kind].into_iter().chain(ipam.filter(is_program))
}

fn choose_version(config: &Plugin) -> Result<String> {
    let listed = config.get("cniVersions").and_then(Value::as_array).into_iter().flatten();
    let is_set = |version: &&Value| !version.is_null() && *version != "";
    let offered: Vec<_> = config.get("cniVersion").into_iter().chain(listed).filter(is_set).collect();
    // To plugins and libcni, a config without a version has the first.
    let Some(first) = offered.first() else { return Ok(VERSIONS[0].into()) };
    match VERSIONS.iter().rfind(|known| offered.iter().any(|offered| offered == known)) {
        Some(version) => Ok((*version).to_owned()),
        None => bail!(Invalid, "\"cniVersion\" is {first}; belay supports {}", VERSIONS.join(", ")),
    }
}

pub(super) fn files_in(dir: &Path, suffixes: &[&str]) -> Result<Vec<PathBuf>> {
    if dir.is_file() {
        return Ok(Vec::new());
    }
    let is_config =
        |path: &PathBuf| suffixes.iter().any(|suffix| path.extension() == Some(suffix.as_ref())) && !path.is_dir();
    // Hidden files are editors' locks, macOS's resource forks and installers' drafts.
    Ok(fs::names_in(dir)?
        .iter()
        .filter(|name| !name.starts_with('.'))
        .map(|name| dir.join(name))
        .filter(is_config)
        .collect())
}

fn read_object(path: &Path) -> Result<Plugin> {
    parse_object(&fs::read_limited(path, SIZE_LIMIT)?).context(path.display())
}

fn parse_object(bytes: &[u8]) -> Result<Plugin> {
    let text = text::decode(bytes)?;
    ensure!(!text.trim().is_empty(), Invalid, "the file is empty");
    serde_json::from_str(&text).map_err(|error| {
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let found = line.get(error.column().saturating_sub(1)..).and_then(|rest| rest.chars().next());
        let found = found.map(|found| format!(", at '{}'", found.escape_default())).unwrap_or_default();
        format_err!(Invalid, "{error}{found}; JSON has no comments, and {}", text::PASTED_TEXT_HINT)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_supported_version_is_chosen() {
        let config = br#"{"name":"n","type":"t","cniVersion":"0.4.0","cniVersions":["9.9.9","1.0.0","0.3.1"]}"#;
        assert_eq!(Network::parse(config).unwrap().version, "1.0.0");
    }

    #[test]
    fn only_a_plugin_that_is_known_to_run_its_ipam_needs_it_installed() {
        let config = br#"{"name":"n","cniVersion":"1.0.0","plugins":[
            {"type":"azure-vnet","ipam":{"type":"azure-cns"}},{"type":"ptp","ipam":{"type":"dhcp"}},
            {"type":"antrea","ipam":{"type":"host-local"}}]}"#;
        assert_eq!(
            Vec::from_iter(Network::parse(config).unwrap().program_names()),
            ["azure-vnet", "ptp", "dhcp", "antrea"]
        );
    }

    #[test]
    fn a_plugin_is_matched_by_its_type_and_its_rank_among_those_of_that_type() {
        let chain = |plugins: &[&str]| {
            let plugins = plugins.iter().map(|id| serde_json::json!({"type": id[..1], "id": id}));
            let config = serde_json::json!({"name": "n", "cniVersion": "1.0.0", "plugins": Vec::from_iter(plugins)});
            Network::parse(config.to_string().as_bytes()).unwrap()
        };
        let earlier = chain(&["a1", "b1", "b2"]);
        let matches = |now: &[&str]| [0, 1, 2].map(|at| Some(chain(now).same_plugin(&earlier, at)?["id"].clone()));
        assert_eq!(matches(&["c1", "b1", "a1", "b2"]), ["a1", "b1", "b2"].map(|id| Some(id.into())));
        assert_eq!(matches(&["c1", "b2"]), [None, None, None]);
    }

    #[test]
    fn a_broken_config_is_refused_with_its_cause() {
        for (config, cause) in [
            ("{\n\"name\":\"n\",}", "line 2 column 12"),
            (r#"{"name":"../n","type":"t","cniVersion":"1.0.0"}"#, "\"name\""),
            (r#"{"name":"n","type":"t","cniVersion":"9.0.0"}"#, "is \"9.0.0\""),
            (r#"{"name":"n","cniVersion":"1.0.0","plugins":[]}"#, "neither"),
            (r#"{"name":"n","cniVersion":"1.0.0","plugins":[{"type":"t"},{"type":"../sh"}]}"#, "plugin 2"),
        ] {
            let message = Network::parse(config.as_bytes()).unwrap_err().message;
            assert!(message.contains(cause), "{config}: {message}");
        }
    }
}
