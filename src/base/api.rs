//! The types generated from `proto/cri`, and short ways into their optional parts.

pub use self::generated::*;

#[allow(clippy::all)]
mod generated {
    tonic::include_proto!("runtime.v1");
}

impl PodSandboxConfig {
    pub fn cgroup_parent(&self) -> &str {
        self.linux.as_ref().map_or("", |linux| &linux.cgroup_parent)
    }

    pub fn security(&self) -> Option<&LinuxSandboxSecurityContext> {
        self.linux.as_ref()?.security_context.as_ref()
    }

    pub fn is_privileged(&self) -> bool {
        self.security().is_some_and(|security| security.privileged)
    }

    pub fn namespace_options(&self) -> Option<&NamespaceOption> {
        self.security()?.namespace_options.as_ref()
    }
}

impl ContainerConfig {
    pub fn security(&self) -> Option<&LinuxContainerSecurityContext> {
        self.linux.as_ref()?.security_context.as_ref()
    }

    pub fn resources(&self) -> Option<&LinuxContainerResources> {
        self.linux.as_ref()?.resources.as_ref()
    }
}
