//! `belay serve`: start-up, recovery, serving and shutdown.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::config::{Config, driver_name};
use super::settings::Settings;
use super::{doctor, instance, logging, metrics};
use crate::base::error::{Context, Result};
use crate::base::failpoint;
use crate::base::id::DaemonId;
use crate::host::cgroup::Cgroups;
use crate::host::layout::Layout;
use crate::host::selinux::Selinux;
use crate::host::{self, blocking, fs, socket};
use crate::network::Cni;
use crate::node::{Handlers, Node, OciRuntime};
use crate::nri::Nri;
use crate::pod::Pods;
use crate::{cri, ensure, image, kube, monitor, stream};

/// For teardowns under way at shutdown. What is left then is finished at the next start.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const LAST_ANSWERS: Duration = Duration::from_secs(1);
const THREAD_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub fn ensure_root() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), Denied, "only root may run the daemon; run this again with sudo");
    Ok(())
}

pub fn serve(settings: Settings) -> Result<()> {
    let as_toml = settings.to_toml();
    let config = settings.config;
    host::allocator::restart_with_tunables()?;
    logging::start(config.log_format, config.log_filter.clone())?;
    let Config { root, state, .. } = &config;
    let _locks = [
        instance::lock(&root.join("lock"), root)?,
        instance::lock(&config.socket.with_added_extension("lock"), &config.socket)?,
        instance::lock(&state.join("lock"), state)?,
    ];
    socket::clear_socket(&config.socket)?;
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));

    let runtime = host::threads::start_runtime("pods", THREAD_IDLE_TIMEOUT)?;
    let served = runtime.block_on(run(config, as_toml));
    // Whatever a blocking thread is in the middle of, a crash could have interrupted as well.
    runtime.shutdown_background();
    served
}

async fn run(config: Config, as_toml: String) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let streams = stream::Server::bind(config.stream_address).await?;
    let scrapes = OptionFuture::from(config.metrics_address.map(metrics::bind)).await.transpose()?;
    let del_hold = Some(config.cni_del_hold).filter(|hold| *hold != Duration::MAX);
    let cni = Cni::new(
        config.cni_conf_dir.clone(),
        config.cni_conf_template.clone(),
        config.cni_bin_dir.clone(),
        config.cni_del_timeout,
        del_hold,
    );
    let (nri, nri_outputs) = Nri::new(config.nri());
    let pods = Pods::new(prepare_node(&config, cni.clone(), nri.clone())?);
    // Not fatal: running pods need no bus, and each later call connects afresh.
    if let Err(error) = pods.node.cgroups.check_system_bus().await {
        warn!("{error}");
    }
    let recovering = Arc::clone(&pods);
    failpoint::around("recovery.load", "-", blocking(move || recovering.recover())).await?;
    // So that the very first Status is true.
    let _ = cni.load().await;
    // Under a name of its own, since a belay with another root shares the cgroup above.
    tokio::spawn(cni.follow(pods.node.cgroups.helper_cgroup(&format!("cni-status-{}", pods.node.daemon_id))));

    if let Some(listener) = scrapes {
        tokio::spawn(metrics::serve(listener, pods.clone()));
    }

    let node_name = config.likely_node_name()?;
    let manifests = config.static_pod_path().map(|path| kube::Manifests::new(path.into(), node_name));
    let has_kubelet = pods.sandboxes("").iter().any(|sandbox| kube::PodRef::of(&sandbox.record.config).is_some());
    let (crio_socket, its_clients) =
        cri::CrioSocket::start(config.cadvisor_socket().map(Into::into), pods.clone(), has_kubelet).await;
    let pod_images = config.api_access().filter(|_| config.prefetch_images).map(kube::PodImages::new);
    let service = cri::Service {
        crio_socket: crio_socket.clone(),
        pods: pods.clone(),
        streams: streams.clone(),
        deletions: Arc::new(kube::Deletions::new(config.api_access(), manifests)),
        events: kube::Events::start(config.api_access()),
        prefetches: Arc::new(cri::Prefetches::new(pod_images)),
    };
    tokio::spawn(service.clone().act_for_nri_plugins(nri_outputs));
    let nri_server = tokio::spawn(nri.serve(pods.exiting.clone()));
    doctor::kubelet::log_at_start(&config);
    let listener = tokio::net::UnixListener::from_std(socket::listen(&config.socket)?)?;
    let mut server = tokio::spawn(service.serve(listener, its_clients, as_toml));
    let (socket, Node { runtime, cgroups, .. }) = (config.socket.display(), &*pods.node);
    let sandboxes = pods.sandboxes("").len();
    let driver = driver_name(cgroups.driver);
    info!(%socket, runtime = runtime.version, cgroups = cgroups.layout(), driver, sandboxes, "serving");
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        served = &mut server => return served?,
    }
    info!("shutting down; running pods are left running");
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    tokio::join!(pods.shut_down(SHUTDOWN_TIMEOUT), streams.shut_down());
    let _ = tokio::time::timeout(LAST_ANSWERS, server).await;
    let _ = nri_server.await;
    crio_socket.close().await;
    fs::remove_file(&config.socket)
}

fn prepare_node(config: &Config, cni: Arc<Cni>, nri: Arc<Nri>) -> Result<Node> {
    Layout { root: config.root.clone(), state: config.state.clone() }.prepare()?;
    // runc refuses a root filesystem whose path has a symlink, as /var/run is.
    let resolve = |dir: &Path| dir.canonicalize().context(dir.display());
    let layout = Layout { root: resolve(&config.root)?, state: resolve(&config.state)? };
    ensure!(layout.root != layout.state, Invalid, "--root and --state must be different directories");
    host::mount::make_shared_dir(host::namespace::NETWORK_PINS.as_ref())?;
    let cgroups = Cgroups::detect(config.cgroup_driver)?;
    cgroups.prepare()?;
    let settings = image::Settings {
        root: layout.root.clone(),
        registry_config_dirs: config.registry_config_dir.clone(),
        stall_timeout: config.pull_stall_timeout,
        connections: config.pull_connections.into(),
        retention: config.retention(),
        pins: config.pinned_image.clone(),
    };
    let handlers = Handlers::examine(&config.runtime_handler, &cgroups, &layout.oci_root());
    let selinux = Selinux::detect(config.selinux);
    handlers.errors().chain(selinux.error()).for_each(|error| warn!("{error}"));
    let images = image::Store::open(settings)?;
    selinux.label_images(images.dir())?;
    Ok(Node {
        runtime: OciRuntime::choose(config.oci_runtime.as_deref(), &cgroups, &layout.oci_root())?,
        handlers,
        spec: config.spec_settings(),
        defaults: config.pod_defaults(),
        cdi_spec_dirs: config.cdi_spec_dir.clone(),
        selinux,
        monitor: monitor::client::locate()?,
        images,
        boot_id: host::boot_id()?,
        daemon_id: DaemonId::new(&host::machine_id(), &layout.root),
        cni,
        nri,
        cgroups,
        parent_claims: Default::default(),
        layout,
    })
}
