//! The two forms of `runtime-handler`: the flag's `NAME=PROGRAM`, and the config file's table.

use serde::Deserialize;
use toml::{Table, Value};

use super::config::program;
use crate::base::error::{Context, Result};
use crate::node::{HandlerSetting, SpecSettings};
use crate::{bail, ensure, format_err};

pub const KEY: &str = "runtime-handler";
const FORM: &str = "each handler is a table [runtime-handler.NAME] with a path, and perhaps args";

/// `NAME=PROGRAM`, or with arguments `NAME=["PROGRAM", "ARGUMENT"]`, or with the keys of the file's table as a JSON object.
pub fn parse(text: &str) -> Result<HandlerSetting, String> {
    let (name, command) = text.split_once('=').ok_or("it must be NAME=PROGRAM, such as gvisor=/usr/bin/runsc")?;
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if name.is_empty() || !name.chars().all(is_allowed) {
        return Err("as in a RuntimeClass, the name must be of lower-case letters, digits and hyphens".into());
    }
    let (words, spec) = match command.chars().next() {
        Some('{') => {
            let table =
                serde_json::from_str(command).map_err(|error| format!("the settings are no object: {error}"))?;
            read_table(table).map_err(|error| error.message)?
        }
        Some('[') => {
            let words =
                serde_json::from_str(command).map_err(|error| format!("the command is no list of strings: {error}"))?;
            (words, SpecSettings::default())
        }
        _ => (vec![command.into()], SpecSettings::default()),
    };
    let (path, args) = words.split_first().ok_or("the command is empty")?;
    Ok(HandlerSetting { name: name.into(), path: program(path)?, args: args.into(), spec })
}

/// Returns the program with its arguments, and the rest.
fn read_table(mut table: Table) -> Result<(Vec<String>, SpecSettings)> {
    let invalid = |error: toml::de::Error| format_err!(Invalid, "{}; {FORM}", error.message().trim());
    let (path, args) = (table.remove("path"), table.remove("args"));
    let spec = SpecSettings::deserialize(table).map_err(invalid)?;
    let path = String::deserialize(path.ok_or_else(|| format_err!(Invalid, "missing field `path`; {FORM}"))?);
    let args = args.map(Vec::deserialize).transpose().map_err(invalid)?.unwrap_or_default();
    Ok(([vec![path.map_err(invalid)?], args].concat(), spec))
}

/// From the file's table to values of the flag.
pub fn from_table(handlers: Value) -> Result<Vec<String>> {
    let as_flag = |(name, table): (String, Value)| {
        let Value::Table(table) = table else { bail!(Invalid, "{FORM}") };
        let path = &read_table(table.clone())?.0[0];
        let is_absolute = path.starts_with('/') || !path.contains('/');
        ensure!(is_absolute, Invalid, "the path of {name:?} must be absolute or a name on PATH, and is {path:?}");
        Ok(format!("{name}={}", serde_json::to_string(&table)?))
    };
    let Value::Table(handlers) = handlers else { bail!(Invalid, "{FORM}") };
    handlers.into_iter().map(as_flag).collect::<Result<_>>().context(KEY)
}

pub fn to_table(handlers: &[HandlerSetting]) -> Value {
    let entry = |HandlerSetting { name, path, args, spec }: &HandlerSetting| {
        let mut table = Table::try_from(spec).unwrap_or_default();
        table.extend([("path".into(), path.to_string_lossy().as_ref().into()), ("args".into(), args.clone().into())]);
        (name.clone(), Value::Table(table))
    };
    Value::Table(handlers.iter().map(entry).collect())
}
