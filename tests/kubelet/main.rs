//! belay under an unmodified kubelet and a real API server.
//!
//! A cluster takes seconds to start, so each test takes one through many scenarios.

/// Awaits a scenario, and puts its name on its failure.
macro_rules! scenario {
    ($name:ident($($argument:expr),*)) => {
        belay_lab::prelude::Context::context($name($($argument),*).await, stringify!($name))
    };
}

/// Runs scenarios side by side, each to its end, and reports all that failed.
macro_rules! side_by_side {
    ($stage:expr; $($name:ident),+ $(,)?) => {{
        let stage = $stage;
        let scenarios = [$(futures_util::FutureExt::boxed_local(async { scenario!($name(stage)) })),+];
        let outcomes = futures_util::future::join_all(scenarios).await;
        let failures: Vec<_> = outcomes.iter().filter_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?))).collect();
        if failures.is_empty() { Ok(()) } else { Err(anyhow::Error::msg(failures.join("\n\n"))) }
    }};
}

mod classes;
mod crio_socket;
mod dashboards;
mod deferred;
mod deletion;
mod doubt;
mod events;
mod gates;
mod hooks;
mod limits;
mod load;
mod pinning;
mod prefetch;
mod proof;
mod relay;
mod resize;
mod restarts;
mod slow;
mod stage;
mod static_pods;
mod streaming;
mod two_nodes;
mod wanted;
mod workloads;
