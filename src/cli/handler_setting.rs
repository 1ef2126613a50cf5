//! The two forms of `runtime-handler`: the flag's `NAME=PROGRAM`, and the config file's table.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::{Table, Value};

use super::config::program;
use crate::base::error::{Context, Result};
use crate::node::HandlerSetting;
use crate::{ensure, format_err};

pub const KEY: &str = "runtime-handler";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HandlerTable {
    path: String,
    #[serde(default)]
    args: Vec<String>,
}

/// `NAME=PROGRAM`, or with arguments `NAME=["PROGRAM", "ARGUMENT"]`.
pub fn parse(text: &str) -> Result<HandlerSetting, String> {
    let (name, command) = text.split_once('=').ok_or("it must be NAME=PROGRAM, such as gvisor=/usr/bin/runsc")?;
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if name.is_empty() || !name.chars().all(is_allowed) {
        return Err("as in a RuntimeClass, the name must be of lower-case letters, digits and hyphens".into());
    }
    let words: Vec<String> = match command.starts_with('[') {
        true => serde_json::from_str(command).map_err(|error| format!("the command is no list of strings: {error}"))?,
        false => vec![command.into()],
    };
    let (path, args) = words.split_first().ok_or("the command is empty")?;
    Ok(HandlerSetting { name: name.into(), path: program(path)?, args: args.into() })
}

/// From the file's table to values of the flag.
pub fn from_table(table: Value) -> Result<Vec<String>> {
    let form = format!("each handler is a table [{KEY}.NAME] with a path, and perhaps args");
    let entries = BTreeMap::<String, HandlerTable>::deserialize(table);
    let entries = entries.map_err(|error| format_err!(Invalid, "{}; {form}", error.message().trim()))?;
    let as_flag = |(name, HandlerTable { path, args }): (String, HandlerTable)| {
        let is_absolute = path.starts_with('/') || !path.contains('/');
        ensure!(is_absolute, Invalid, "the path of {name:?} must be absolute or a name on PATH, and is {path:?}");
        Ok(format!("{name}={}", serde_json::to_string(&[vec![path], args].concat())?))
    };
    entries.into_iter().map(as_flag).collect::<Result<_>>().context(KEY)
}

pub fn to_table(handlers: &[HandlerSetting]) -> Value {
    let entry = |HandlerSetting { name, path, args }: &HandlerSetting| {
        let fields = [("path".into(), path.to_string_lossy().as_ref().into()), ("args".into(), args.clone().into())];
        (name.clone(), Value::Table(Table::from_iter(fields)))
    };
    Value::Table(handlers.iter().map(entry).collect())
}
