//! The rig behind belay's tests, demo, race suite and benchmarks.

/// CRI v1 types and clients.
#[allow(clippy::all)]
pub mod api {
    tonic::include_proto!("runtime.v1");
}
