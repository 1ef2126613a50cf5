//! Static pods, for which the directory of manifests stands in for the API server.
//!
//! Only kubelet can tell whether an edit makes another pod. So just two facts count: the manifest is gone, or it no
//! longer names the image being pulled. The directory is read only during a static pod's call.

use std::collections::BTreeSet;
use std::future::pending;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::kubelet::KubeletSettings;
use super::pod::PodRef;
use crate::base::error::Result;
use crate::base::text;
use crate::host::{blocking, fs};
use crate::lifecycle::Cause;
use crate::pod::sandbox::Action;

const POLL: Duration = Duration::from_millis(250);
/// An editor may remove a file and write it again.
const SETTLE: Duration = Duration::from_millis(500);
/// kubelet lists the directory every 20 s, so by then it has seen a change that inotify did not report.
const RELIST: Duration = Duration::from_secs(25);
const FILE_LIMIT: u64 = 1 << 20;
const PODS_KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub struct Manifests {
    path: PathBuf,
    node_name: String,
    /// The lock is held while the directory is read, so a dead mount takes one thread.
    seen: Arc<Mutex<Seen>>,
}

struct Seen {
    pods: LruCache<PodRef, StaticPod>,
    /// The latest read of the directory, with its time. Calls share it, or their work would grow with their square.
    files: Option<(Instant, Files)>,
}

/// A fact that held when the directory was read.
struct Fact {
    cause: Cause,
    read_at: Instant,
    must_last: Duration,
}

/// What the calls of one pod have found.
struct StaticPod {
    pod: PodRef,
    /// Whether the directory is where kubelet got the pod from.
    is_from_directory: bool,
    /// Whether a manifest has had just the pod's name less the node's. kubelet may have another name for the node.
    has_exact_name: bool,
    files: BTreeSet<PathBuf>,
    images: BTreeSet<String>,
    /// One entry for each abort.
    aborts: Vec<Option<Action>>,
}

struct Manifest {
    namespace: String,
    name: String,
    images: Vec<String>,
}

/// A file that cannot be read, or is not a whole pod, has no manifest.
type Files = Vec<(PathBuf, Option<Manifest>)>;

impl Manifests {
    pub fn new(path: PathBuf, node_name: String) -> Self {
        Self { path, node_name, seen: Arc::new(Mutex::new(Seen { pods: LruCache::sparse(PODS_KEPT), files: None })) }
    }

    /// Resolves once one of the two facts has lasted long enough, but not before `delay`.
    pub(super) async fn wait_for_withdrawal(&self, pod: &PodRef, action: Option<Action>, delay: Duration) -> Cause {
        // A hook that is given up cannot be run again, so only the API server's word is good enough.
        if matches!(action, Some(Action::PostStart(_))) {
            return pending().await;
        }
        let began = Instant::now();
        let (mut since, mut not_before) = (None, began);
        loop {
            match self.look(pod, &action, not_before).await {
                Ok(Some(Fact { cause, read_at, must_last })) => {
                    if read_at - *since.get_or_insert(read_at) >= must_last && began.elapsed() >= delay {
                        if let Some(known) = self.seen.lock().await.pods.get_mut(pod) {
                            known.aborts.push(action);
                        }
                        return cause;
                    }
                }
                Ok(None) | Err(_) => since = None,
            }
            not_before = Instant::now();
            sleep(POLL).await;
        }
    }

    async fn look(&self, pod: &PodRef, action: &Option<Action>, not_before: Instant) -> Result<Option<Fact>> {
        let (path, node_name, pod, action) = (self.path.clone(), self.node_name.clone(), pod.clone(), action.clone());
        let mut seen = self.seen.clone().lock_owned().await;
        blocking(move || {
            let Seen { pods, files } = &mut *seen;
            let (read_at, files) = match files {
                Some(latest) if latest.0 >= not_before => &*latest,
                _ => files.insert((Instant::now(), read_files(&path)?)),
            };
            let is_new = !pods.contains(&pod);
            let pod = pods.get_or_insert_mut(pod.clone(), || StaticPod::new(pod));
            let cause = pod.compare(files, &node_name, &action);
            // The manifest may have gone just before the pod's first call.
            if is_new && !pod.is_from_directory {
                pod.is_from_directory = is_kubelets(&path);
            }
            if cause.is_none() {
                pod.aborts.retain(|aborted| *aborted != action);
            }
            Ok(cause.zip(pod.must_last(&action)).map(|(cause, must_last)| Fact { cause, read_at: *read_at, must_last }))
        })
        .await
    }
}

impl StaticPod {
    fn new(pod: PodRef) -> Self {
        let (files, images, aborts) = Default::default();
        Self { pod, is_from_directory: false, has_exact_name: false, files, images, aborts }
    }

    /// Notes the pod's manifests among `files`, and compares them with those of earlier looks.
    fn compare(&mut self, files: &Files, node_name: &str, action: &Option<Action>) -> Option<Cause> {
        let mut own: Vec<_> = (files.iter())
            .filter_map(|(path, manifest)| Some((path, manifest.as_ref()?)))
            .filter_map(|(path, manifest)| Some((path, manifest, manifest.node_name_in(&self.pod)?)))
            .collect();
        self.has_exact_name |= own.iter().any(|(.., node)| *node == node_name);
        own.retain(|(.., node)| *node == node_name || !self.has_exact_name);
        for (path, manifest, _) in &own {
            self.is_from_directory = true;
            self.files.insert(path.to_path_buf());
            self.images.extend(manifest.images.iter().cloned());
        }

        let may_be_own = |path| self.files.is_empty() || self.files.contains(path);
        if files.iter().any(|(path, manifest)| manifest.is_none() && may_be_own(path)) {
            return None;
        }
        if own.is_empty() {
            return self.is_from_directory.then_some(Cause::ManifestRemoved);
        }
        let Some(Action::Pull(image)) = action else { return None };
        let image = without_default_tag(image);
        let is_named = own.iter().any(|(_, manifest, _)| manifest.images.iter().any(|named| named == image));
        (self.images.contains(image) && !is_named).then_some(Cause::ManifestChanged)
    }

    /// A call that kubelet repeats shows that it has not seen the change yet, and one more shows that it never will.
    fn must_last(&self, action: &Option<Action>) -> Option<Duration> {
        let aborts = self.aborts.iter().filter(|aborted| *aborted == action).count();
        // The abort of a start ends its container.
        let is_start = matches!(action, Some(Action::Start(_)));
        // A pod whose manifest was never seen may be from elsewhere, if the settings that were found are not kubelet's.
        let waits: &[_] = if self.files.is_empty() { &[SETTLE] } else { &[SETTLE, RELIST] };
        waits.get(aborts + usize::from(is_start)).copied()
    }
}

impl Manifest {
    fn read(path: &Path) -> Option<Self> {
        let text = text::decode(&fs::read_limited(path, FILE_LIMIT).ok()?).ok()?;
        // kubelet reads only the first document.
        let pod: Value = serde_saphyr::from_multiple(&text).ok()?.into_iter().next()?;
        let list = |key| pod["spec"][key].as_array().into_iter().flatten();
        if pod["kind"] != "Pod" || !list("containers").next()?["image"].is_string() {
            return None;
        }
        let of_containers = list("initContainers").chain(list("containers")).map(|container| &container["image"]);
        let images = of_containers.chain(list("volumes").map(|volume| &volume["image"]["reference"]));
        let namespace = pod["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty());
        Some(Self {
            namespace: namespace.unwrap_or("default").into(),
            name: pod["metadata"]["name"].as_str()?.into(),
            images: images.filter_map(Value::as_str).map(|image| without_default_tag(image).into()).collect(),
        })
    }

    /// A static pod's name is its manifest's, a hyphen and the node's. `None` if the pod cannot be this manifest's.
    fn node_name_in<'a>(&self, pod: &'a PodRef) -> Option<&'a str> {
        pod.name.strip_prefix(&self.name)?.strip_prefix('-').filter(|_| pod.namespace == self.namespace)
    }
}

/// Like kubelet, this takes one file, or every file of a directory whose name does not start with a dot.
fn read_files(path: &Path) -> Result<Files> {
    let files = match path.is_file() {
        true => vec![path.to_owned()],
        false => fs::names_in(path)?.iter().filter(|name| !name.starts_with('.')).map(|name| path.join(name)).collect(),
    };
    Ok(files.into_iter().filter(|file| !file.is_dir()).map(|file| (file.clone(), Manifest::read(&file))).collect())
}

fn is_kubelets(path: &Path) -> bool {
    matches!(KubeletSettings::find(), Ok(Some(kubelet)) if kubelet.static_pod_path.as_deref() == Some(path))
}

/// kubelet adds this tag before it pulls.
fn without_default_tag(image: &str) -> &str {
    image.strip_suffix(":latest").unwrap_or(image)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::pod::Source;

    fn pod(name: &str) -> StaticPod {
        StaticPod::new(PodRef::example(name, Source::File(String::new())))
    }

    fn files(names: &[&str]) -> Files {
        let manifest = |name: &str| Manifest { namespace: "default".into(), name: name.into(), images: Vec::new() };
        names.iter().map(|name| (name.into(), Some(manifest(name)))).collect()
    }

    #[test]
    fn a_manifest_is_found_by_its_name_whatever_the_node_is_called() {
        for (node_name, with_etcd_left) in [("prod-a", Some(Cause::ManifestRemoved)), ("a", None), ("other", None)] {
            let mut pod = pod("etcd-events-prod-a");
            assert_eq!(pod.compare(&files(&["etcd", "etcd-events"]), node_name, &None), None);
            assert_eq!(pod.compare(&files(&["etcd-events"]), node_name, &None), None);
            assert_eq!(pod.compare(&files(&["etcd"]), node_name, &None), with_etcd_left, "{node_name}");
            assert_eq!(pod.compare(&files(&["web"]), node_name, &None), Some(Cause::ManifestRemoved));
        }
    }

    #[test]
    fn a_call_that_kubelet_keeps_repeating_is_left_alone() {
        let waits = |manifests: &[&str], action: Option<Action>| {
            let mut pod = pod("web-node");
            pod.compare(&files(manifests), "node", &action);
            [(); 3].map(|()| pod.must_last(&action).inspect(|_| pod.aborts.push(action.clone())))
        };
        let start = || Some(Action::Start("main".into()));
        assert_eq!(waits(&["web"], None), [Some(SETTLE), Some(RELIST), None]);
        assert_eq!(waits(&["web"], start()), [Some(RELIST), None, None]);
        assert_eq!(waits(&[], None), [Some(SETTLE), None, None]);
        assert_eq!(waits(&[], start()), [None; 3]);
    }
}
