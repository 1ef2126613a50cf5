//! The few settings of kubelet's that decide whether a deleted pod's start can be ended. All of this blocks.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::base::error::{Context, Result};
use crate::base::text;
use crate::host::fs;

/// Where kubeadm and most other installers put the KubeletConfiguration.
const USUAL_FILE: &str = "/var/lib/kubelet/config.yaml";
const FILE_LIMIT: u64 = 1 << 20;

pub struct KubeletSettings {
    pub serializes_pulls: bool,
    pub static_pod_path: Option<PathBuf>,
}

impl KubeletSettings {
    /// Those of the kubelet that is running, or else those of the usual file. `None` if there is neither.
    pub fn find() -> Result<Option<Self>> {
        match arguments_of_running_kubelet()? {
            Some(arguments) => Self::of(&arguments).map(Some),
            None if Path::new(USUAL_FILE).exists() => Self::of(&[format!("--config={USUAL_FILE}")]).map(Some),
            None => Ok(None),
        }
    }

    /// A flag wins over the drop-in files, and those over the main file.
    fn of(arguments: &[String]) -> Result<Self> {
        let mut files = Vec::from_iter(flag(arguments, "--config").map(PathBuf::from));
        if let Some(directory) = flag(arguments, "--config-dir").map(Path::new) {
            let names = fs::names_in(directory)?;
            files.extend(names.iter().filter(|name| name.ends_with(".conf")).map(|name| directory.join(name)));
        }
        let configs = files.iter().map(|file| read(file)).collect::<Result<Vec<_>>>()?;
        let key = |name: &str| configs.iter().rev().find_map(|config| config.get(name));
        let by_flag = arguments.iter().rev().find_map(|argument| argument.strip_prefix("--serialize-image-pulls"));
        let serializes = by_flag.map(|value| value != "=false").or_else(|| key("serializeImagePulls")?.as_bool());
        let static_pod_path = flag(arguments, "--pod-manifest-path").or_else(|| key("staticPodPath")?.as_str());
        Ok(Self {
            serializes_pulls: serializes
                .unwrap_or_else(|| key("maxParallelImagePulls").and_then(Value::as_i64).is_none_or(|most| most < 2)),
            static_pod_path: static_pod_path.filter(|path| !path.is_empty()).map(PathBuf::from),
        })
    }
}

fn read(file: &Path) -> Result<Value> {
    let text = text::decode(&fs::read_limited(file, FILE_LIMIT)?).context(file.display())?;
    let first_line = |error: serde_saphyr::Error| error.to_string().lines().next().unwrap_or_default().to_owned();
    serde_saphyr::from_str(&text)
        .map_err(|error| crate::format_err!(Invalid, "{}: {}", file.display(), first_line(error)))
}

/// The value of the last `--name=value` or `--name value`.
fn flag<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(position, argument)| match argument.strip_prefix(name)? {
        "" => arguments.get(position + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

fn arguments_of_running_kubelet() -> Result<Option<Vec<String>>> {
    // A container may run a kubelet of its own, whose paths mean nothing here.
    let ours = std::fs::read_link("/proc/self/ns/pid")?;
    let is_kubelet = |process: &PathBuf| {
        std::fs::read(process.join("comm")).is_ok_and(|name| name == b"kubelet\n")
            && std::fs::read_link(process.join("ns/pid")).is_ok_and(|theirs| theirs == ours)
    };
    let process = fs::names_in("/proc".as_ref())?.into_iter().map(|pid| Path::new("/proc").join(pid)).find(is_kubelet);
    let command_line = process.and_then(|process| std::fs::read(process.join("cmdline")).ok());
    Ok(command_line.map(|bytes| String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()))
}
