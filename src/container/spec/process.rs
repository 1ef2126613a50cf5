//! The command, environment and working directory, from the request over the image.

use std::path::{Path, PathBuf};

use tracing::warn;

use crate::base::api::{ContainerConfig, KeyValue};
use crate::base::error::Result;
use crate::container::plan::Plan;
use crate::{ensure, image};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn arguments(config: &ContainerConfig, image: &image::Config) -> Result<Vec<String>> {
    // An entrypoint of one empty word is how a Dockerfile clears the one it inherits.
    let entrypoint = if image.entrypoint == [""] { &[] } else { &image.entrypoint[..] };
    let arguments = match (&config.command[..], &config.args[..]) {
        ([], []) => [entrypoint, &image.cmd].concat(),
        ([], args) => [entrypoint, args].concat(),
        (command, args) => [command, args].concat(),
    };
    ensure!(!arguments.is_empty(), Invalid, "neither the request nor the image gives a command");
    ensure!(!arguments.iter().any(|word| word.contains('\0')), Invalid, "the command has a NUL character");
    Ok(arguments)
}

pub fn environment(plan: &Plan) -> Result<Vec<String>> {
    let hostname = match &*plan.pod.config.hostname {
        "" => crate::host::hostname()?,
        named => named.to_owned(),
    };
    let mut variables = vec![("PATH", DEFAULT_PATH), ("HOSTNAME", &hostname)];
    variables.extend(plan.config.tty.then_some(("TERM", "xterm")));
    variables.extend(plan.image.config.env.iter().filter_map(|variable| variable.split_once('=')));
    let requested: Vec<_> = plan.config.envs.iter().map(|variable| (&*variable.key, text_of(variable))).collect();
    variables.extend(requested.iter().map(|(name, value)| (*name, value.as_str())));
    let mut seen = std::collections::HashSet::new();
    let mut environment = Vec::new();
    for (name, value) in variables.into_iter().rev().filter(|(name, _)| seen.insert(*name)) {
        ensure!(!name.is_empty() && !name.contains(['=', '\0']), Invalid, "envs: {name:?} is not a variable's name");
        ensure!(!value.contains('\0'), Invalid, "envs: the value of {name:?} has a NUL character");
        environment.push(format!("{name}={value}"));
    }
    environment.reverse();
    Ok(environment)
}

/// An OCI spec is JSON, which carries only UTF-8. As on containerd, each other byte becomes one U+FFFD.
fn text_of(variable: &KeyValue) -> String {
    let mut text = String::new();
    for chunk in variable.value.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    if text.as_bytes() != variable.value {
        // The value may be a secret, so it is not shown.
        warn!("the value of variable {} is not UTF-8, so it arrives with replacement characters", variable.key);
    }
    text
}

pub fn working_dir(config: &ContainerConfig, image: &image::Config) -> Result<PathBuf> {
    let dir = if config.working_dir.is_empty() { &image.working_dir } else { &config.working_dir };
    ensure!(!dir.contains('\0'), Invalid, "working_dir has a NUL character");
    Ok(Path::new("/").join(dir))
}
