//! The `hosts.toml` files, which are otherwise read only by a pull from their registry.

use super::finding::{Finding, failed, ok};
use crate::cli::config::Config;
use crate::image::check_registry_config;

pub fn hosts(config: &Config) -> Finding {
    let all = check_registry_config(&config.registry_config_dir).unwrap_or_else(|error| vec![Err(error)]);
    let errors = Vec::from_iter(all.iter().filter_map(|outcome| Some(outcome.clone().err()?.message)));
    let dirs = Vec::from_iter(config.registry_config_dir.iter().map(|dir| dir.display().to_string())).join(", ");
    match &errors[..] {
        [] => ok(format!("{} configured in {dirs}", all.len())),
        _ => failed(errors.join("; "), "mend that file; until then every pull from its registry fails"),
    }
}
