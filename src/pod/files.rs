//! What a pod's containers share besides namespaces: `/dev/shm`, and three files of `/etc`. All of this blocks.

use super::Sandbox;
use crate::base::api::DnsConfig;
use crate::base::error::{Context, Result};
use crate::host::namespace::Namespace;
use crate::host::{self, fs, mount};

const SHM: &str = "shm";
const RESOLV_CONF: &str = "resolv.conf";

impl Sandbox {
    pub(super) fn write_files(&self) -> Result<()> {
        let (dir, config, root) = (self.dir(), &self.record.config, self.isolation.root());
        let hosts_own = |path| {
            Ok::<_, crate::base::error::Error>(fs::if_exists(std::fs::read(path)).context(path)?.unwrap_or_default())
        };
        let hostname = if config.hostname.is_empty() { host::hostname()? } else { config.hostname.clone() };
        let resolv_conf = config
            .dns_config
            .as_ref()
            .map_or_else(|| hosts_own("/etc/resolv.conf"), |dns| Ok(resolv_conf(dns).into()))?;
        fs::write_for(&dir.join("hostname"), hostname + "\n", 0o644, root)?;
        // kubelet mounts its own over this one.
        fs::write_for(&dir.join("hosts"), hosts_own("/etc/hosts")?, 0o644, root)?;
        fs::write_for(&dir.join(RESOLV_CONF), resolv_conf, 0o644, root)?;
        if self.isolation.has_own(Namespace::Ipc) {
            let (user, group) = root.unwrap_or_default();
            mount::tmpfs(&dir.join(SHM), &format!("mode=1777,size=64m,uid={user},gid={group}"))?;
        }
        Ok(())
    }

    /// The other files go with the pod's folder.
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
        if words.is_empty() { String::new() } else { format!("{keyword} {}\n", words.join(" ")) }
    };
    let servers: String = dns.servers.chunks(1).map(|server| line("nameserver", server)).collect();
    line("search", &dns.searches) + &servers + &line("options", &dns.options)
}
