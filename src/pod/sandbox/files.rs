//! What a pod's containers share besides namespaces: `/dev/shm`, and three files of `/etc`. All of this blocks.

use std::path::Path;

use super::handle::Sandbox;
use crate::base::api::DnsConfig;
use crate::base::error::{Context, Result};
use crate::host::namespace::Namespace;
use crate::host::selinux::Labels;
use crate::host::{self, fs, mount};

const SHM: &str = "shm";
const ETC: &str = "etc";
const RESOLV_CONF: &str = "resolv.conf";
const ROOM_TO_GROW: usize = 1 << 20;

impl Sandbox {
    pub(super) fn write_files(&self) -> Result<()> {
        let dir = self.dir();
        let config = &self.record.config;
        let root = self.isolation.root();
        let hosts_own = |path| {
            Ok::<_, crate::base::error::Error>(fs::if_exists(std::fs::read(path)).context(path)?.unwrap_or_default())
        };
        let hostname = if config.hostname.is_empty() { host::hostname()? } else { config.hostname.clone() };
        let resolv_conf = config
            .dns_config
            .as_ref()
            .map_or_else(|| hosts_own("/etc/resolv.conf"), |dns| Ok(resolv_conf(dns).into()))?;
        // kubelet mounts its own `hosts` over this one.
        let files =
            [("hostname", (hostname + "\n").into()), ("hosts", hosts_own("/etc/hosts")?), (RESOLV_CONF, resolv_conf)];
        // Containers may write to these. On a filesystem of their own they cannot fill the one that all pods need.
        let size = ROOM_TO_GROW + files.iter().map(|(_, contents)| contents.len()).sum::<usize>();
        let label = Labels::mount_option(self.record.labels.as_deref());
        mount::tmpfs(&dir.join(ETC), &format!("mode=711,size={size}{label}"))?;
        for (name, contents) in files {
            let file = Path::new(ETC).join(name);
            fs::write_for(&dir.join(&file), contents, 0o644, root)?;
            // Containers mount this path, because in a pod that an earlier release made the file itself is there.
            std::os::unix::fs::symlink(file, dir.join(name)).with_context(|| format!("linking {name}"))?;
        }
        if self.isolation.has_own(Namespace::Ipc) {
            let (user, group) = root.unwrap_or_default();
            mount::tmpfs(&dir.join(SHM), &format!("mode=1777,size=64m,uid={user},gid={group}{label}"))?;
        }
        Ok(())
    }

    /// The other files go with the pod's directory.
    pub(super) fn remove_files(&self) -> Result<()> {
        fs::remove_file(&self.dir().join(RESOLV_CONF))?;
        mount::unmount(&self.dir().join(SHM))
    }

    /// False once a teardown has got this far, even if the record could not be told.
    pub(super) fn has_files(&self) -> bool {
        self.dir().join(RESOLV_CONF).try_exists().unwrap_or(true)
    }
}

fn resolv_conf(dns: &DnsConfig) -> String {
    let line = |keyword: &str, words: &[String]| {
        let words: Vec<_> = words.iter().flat_map(|entry| entry.split_whitespace()).collect();
        if words.is_empty() { String::new() } else { format!("{keyword} {}\n", words.join(" ")) }
    };
    let servers: String = dns.servers.chunks(1).map(|server| line("nameserver", server)).collect();
    line("search", &dns.searches) + &servers + &line("options", &dns.options)
}
