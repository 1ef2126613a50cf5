//! A pod as kubelet describes it in a sandbox's config.

use crate::base::api::{PodSandboxConfig, PodSandboxMetadata};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodRef {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) source: Source,
}

/// Where kubelet got the pod from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    ApiServer,
    /// A static pod's manifest, and when kubelet first read it. One that is put back has the same UID, but another time.
    File(String),
    Url,
}

impl PodRef {
    /// `None` for a pod that is not kubelet's, such as one made with crictl.
    pub fn of(config: &PodSandboxConfig) -> Option<Self> {
        let PodSandboxMetadata { namespace, name, uid, .. } = config.metadata.as_ref()?;
        let source = match &**config.annotations.get("kubernetes.io/config.source")? {
            "api" => Source::ApiServer,
            "file" => Source::File(config.annotations.get("kubernetes.io/config.seen")?.clone()),
            "http" => Source::Url,
            _ => return None,
        };
        (is_name(namespace) && is_name(name) && !uid.is_empty()).then(|| Self {
            namespace: namespace.clone(),
            name: name.clone(),
            uid: uid.clone(),
            source,
        })
    }

    #[cfg(test)]
    pub(super) fn example(name: &str, source: Source) -> Self {
        Self { namespace: "default".into(), name: name.into(), uid: name.into(), source }
    }
}

/// Whether Kubernetes could have an object of this name. Such a name needs no escaping in a URL.
pub(super) fn is_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.starts_with(is_plain) && name.chars().all(|c| is_plain(c) || c == '-' || c == '.')
}
