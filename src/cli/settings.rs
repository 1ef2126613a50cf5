//! From the config file and the flags to the settings in force, and back to a file.
//!
//! A key replaces the default of its flag, so one parser reads both and they cannot drift apart. The flag wins.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use toml::{Spanned, Value};

use super::config::{Config, without_scheme};
use super::handler_setting;
use crate::base::error::{Context, Result};
use crate::base::text;
use crate::host::fs;
use crate::{bail, ensure, format_err};

const DEFAULT_FILE: &str = "/etc/belay/config.toml";
const FILE_LIMIT: u64 = 1 << 20;

/// A key with its values, as they would stand on the command line.
pub type Given = (String, Vec<OsString>);

pub struct Settings {
    pub config: Config,
    matches: ArgMatches,
}

fn definition() -> Command {
    let mut definition = Config::augment_args(Command::new("belay").no_binary_name(true).disable_help_flag(true));
    definition.build();
    definition
}

fn key_of(setting: &Arg) -> &str {
    setting.get_long().unwrap_or_default()
}

fn takes_several(setting: &Arg) -> bool {
    matches!(setting.get_action(), ArgAction::Append)
}

fn parse(given: &BTreeMap<String, Vec<OsString>>) -> Result<ArgMatches> {
    let with_given = |setting: Arg| match given.get(key_of(&setting)) {
        Some(values) => setting.default_values(values),
        None => setting,
    };
    definition().mut_args(with_given).try_get_matches_from([""; 0]).map_err(|error| {
        // What follows the first paragraph is advice about the command line.
        let text = error.to_string();
        let words = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().lines().map(str::trim);
        format_err!(Invalid, "{}", words.collect::<Vec<_>>().join(" ").replace("for '--", "for '"))
    })
}

impl Settings {
    pub fn resolve(file: Option<&Path>, flags: Vec<Given>) -> Result<Self> {
        Self::of(load_or_default(file)?.into_iter().chain(flags))
    }

    /// Of two values for one key, the later wins. Each handler counts as a key of its own.
    fn of(given: impl IntoIterator<Item = Given>) -> Result<Self> {
        let mut merged = BTreeMap::<_, Vec<_>>::new();
        for (key, values) in given {
            let earlier = merged.remove(&key).filter(|_| key == handler_setting::KEY).unwrap_or_default();
            merged.insert(key, [earlier, values].concat());
        }
        let matches = parse(&merged)?;
        Ok(Self { config: Config::from_arg_matches(&matches)?, matches })
    }

    /// A file that reads back as these settings.
    pub fn to_toml(&self) -> String {
        let mut file = "# belay's settings. Each key is also a flag of `belay serve`, and the flag wins.\n".to_owned();
        for setting in definition().get_arguments() {
            let key = key_of(setting);
            let help = setting.get_help().map(ToString::to_string).unwrap_or_default();
            file += &match self.value_of(setting) {
                // An empty table would keep a section from being added to the file.
                Some(Value::Table(table)) if table.is_empty() => {
                    format!("\n# {help}.\n# {key}.NAME = {{ path = \"\", args = [] }}\n")
                }
                Some(value) => format!("\n# {help}.\n{key} = {value}\n"),
                None => format!("\n# {help}.\n# {key} = \"\"\n"),
            };
        }
        file
    }

    fn value_of(&self, setting: &Arg) -> Option<Value> {
        let id = setting.get_id().as_str();
        if key_of(setting) == handler_setting::KEY {
            return Some(handler_setting::to_table(&self.config.runtime_handler));
        }
        if let Ok(Some(time)) = self.matches.try_get_one::<Duration>(id) {
            return Some(i64::try_from(time.as_secs()).map_or("forever".into(), Value::Integer));
        }
        let is_count = setting.get_value_names().is_some_and(|names| names == ["COUNT"]);
        let text = |text: &OsStr| match text.to_string_lossy().parse() {
            Ok(switch_or_count) if is_count || is_of_type::<bool>(setting) => switch_or_count,
            _ => Value::from(text.to_string_lossy().into_owned()),
        };
        let mut values: Vec<_> = match self.matches.try_get_many::<PathBuf>(id) {
            Ok(paths) => paths?.map(|path| text(path.as_os_str())).collect(),
            Err(_) => self.matches.get_raw(id)?.map(text).collect(),
        };
        // A setting whose default is one value is nearly always one value.
        let is_usually_one = values.len() == 1 && setting.get_default_values().len() == 1;
        if takes_several(setting) && !is_usually_one { Some(Value::Array(values)) } else { values.pop() }
    }
}

fn load_or_default(file: Option<&Path>) -> Result<Vec<Given>> {
    // A broken link is a file that was meant to be there.
    let file = file.or(Some(Path::new(DEFAULT_FILE)).filter(|file| file.symlink_metadata().is_ok()));
    file.map_or(Ok(Vec::new()), load)
}

/// Reads what a daemon's `to_toml` wrote.
fn of_daemon(toml: &str) -> Result<Vec<Given>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from).into();
    let texts = |value: Value| match value {
        Value::Array(all) => all.iter().map(text).collect(),
        Value::Table(_) => handler_setting::from_table(value).into_iter().flatten().map(OsString::from).collect(),
        one => vec![text(&one)],
    };
    let keys: toml::Table = toml::from_str(toml).context("the daemon's settings")?;
    Ok(keys.into_iter().map(|(key, value)| (key, texts(value))).collect())
}

fn load(path: &Path) -> Result<Vec<Given>> {
    let text = text::decode(&fs::read_limited(path, FILE_LIMIT)?).context(path.display())?;
    let place = |offset: usize| format!("{}, line {}", path.display(), text::line_at(&text, offset));
    let keys: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let found = text.get(span.start..).and_then(|rest| rest.lines().next()).unwrap_or_default();
        let advice = format!("each key stands once, as key = \"value\", and {}", text::PASTED_TEXT_HINT);
        format_err!(
            Invalid,
            "{}: {} at \"{}\"; {advice}",
            place(span.start),
            error.message().trim(),
            found.escape_default()
        )
    })?;
    let read = |(key, value): (Spanned<String>, Value)| {
        let values = read_key(key.get_ref(), value).with_context(|| place(key.span().start))?;
        Ok((key.into_inner(), values))
    };
    keys.into_iter().map(read).collect()
}

pub fn read_key(key: &str, value: Value) -> Result<Vec<OsString>> {
    let definition = definition();
    let Some(setting) = definition.get_arguments().find(|setting| key_of(setting) == key) else {
        ensure!(
            !value.is_table(),
            Invalid,
            "[{key}] is a section, and this file has only top-level keys and [runtime-handler.NAME]"
        );
        let likeness = |known: &&str| (strsim::jaro_winkler(&key.to_lowercase().replace('_', "-"), known) * 1e6) as u32;
        let nearest = definition.get_arguments().map(key_of).max_by_key(likeness).unwrap_or_default();
        bail!(Invalid, "unknown key {key:?}; the nearest known one is {nearest:?}, and `belay config` lists them all")
    };
    let values = match key {
        handler_setting::KEY => handler_setting::from_table(value)?.into_iter().map(OsString::from).collect(),
        _ => texts_of(setting, value)?,
    };
    let parsed = parse(&BTreeMap::from([(key.to_owned(), values.clone())]));
    // A daemon's working directory is not where its config is, and nothing expands `~` or `$HOME` here.
    if is_of_type::<PathBuf>(setting) && !parsed.as_ref().is_ok_and(|parsed| keeps_paths_as_written(parsed, setting)) {
        bail!(Invalid, "{key} must be an absolute path, and is {:?}", values.join(OsStr::new(":")));
    }
    parsed.map(|_| values)
}

fn texts_of(setting: &Arg, value: Value) -> Result<Vec<OsString>> {
    let key = key_of(setting);
    let may_be_unset = setting.get_default_values().is_empty();
    let values = match value {
        Value::Array(values) if takes_several(setting) && (may_be_unset || !values.is_empty()) => values,
        Value::String(text) if text.is_empty() && may_be_unset => Vec::new(),
        value => vec![value],
    };
    let example = if is_of_type::<PathBuf>(setting) { r#"["/a", "/b"]"# } else { r#"["a", "b"]"# };
    let as_text = |value: Value| match value {
        Value::String(text) if takes_several(setting) && text.contains([',', ';']) => {
            bail!(Invalid, "{key} takes a list: {example}")
        }
        Value::String(text) => Ok(text.into()),
        Value::Integer(number) => Ok(number.to_string().into()),
        Value::Float(number) => Ok(number.to_string().into()),
        Value::Boolean(switch) if is_of_type::<bool>(setting) => Ok(switch.to_string().into()),
        other => bail!(Invalid, "{key} cannot be {other}"),
    };
    values.into_iter().map(as_text).collect()
}

fn is_of_type<T: 'static>(setting: &Arg) -> bool {
    setting.get_value_parser().type_id() == TypeId::of::<T>()
}

/// A flag's parser changes only a relative path, and leaves a word such as `auto` or a program's name alone.
fn keeps_paths_as_written(parsed: &ArgMatches, setting: &Arg) -> bool {
    let id = setting.get_id().as_str();
    let written = parsed.get_raw(id).into_iter().flatten().map(|text| without_scheme(text.as_ref()));
    written.eq(parsed.get_many::<PathBuf>(id).into_iter().flatten())
}

/// `--config`, and those flags of [`Config`] that were typed.
#[derive(Default)]
pub struct Flags {
    file: Option<PathBuf>,
    typed: Vec<Given>,
}

impl Flags {
    pub fn resolve(&self) -> Result<Settings> {
        Settings::resolve(self.file.as_deref(), self.typed.clone())
    }

    /// `given` stands in for the config file.
    pub fn resolve_instead(&self, given: Vec<Given>) -> Result<Settings> {
        Settings::of([given, self.typed.clone()].concat())
    }

    /// A running daemon's settings, changed only by the flags that were typed and the file that was named.
    pub fn resolve_over(&self, daemon_toml: &str) -> Result<Settings> {
        let named = self.file.as_deref().map(load).transpose()?.unwrap_or_default();
        Settings::of([of_daemon(daemon_toml)?, named, self.typed.clone()].concat())
    }

    /// The keys that the config file sets to another value than a running daemon has.
    pub fn not_in_force(&self, daemon_toml: &str) -> Result<Vec<String>> {
        let in_force = of_daemon(daemon_toml)?;
        let with_file = Settings::of([in_force.clone(), load_or_default(self.file.as_deref())?].concat())?;
        let in_force = Settings::of(in_force)?;
        let differs = |setting: &&Arg| in_force.value_of(setting) != with_file.value_of(setting);
        Ok(definition().get_arguments().filter(differs).map(|setting| key_of(setting).into()).collect())
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let typed = |setting: &Arg| {
            let id = setting.get_id().as_str();
            let values = matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?;
            Some((key_of(setting).to_owned(), values.map(OsString::from).collect()))
        };
        let typed = definition().get_arguments().filter_map(typed).collect();
        Ok(Self { file: matches.get_one::<PathBuf>("config").cloned(), typed })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let help = format!("A TOML file whose keys are these flags' names [default: {DEFAULT_FILE}, if it exists]");
        let file = Arg::new("config").long("config").value_name("FILE").value_parser(value_parser!(PathBuf)).help(help);
        Config::augment_args(command.arg(file))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
