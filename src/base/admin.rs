//! The types generated from `proto/belay`.
#![allow(clippy::all)]

tonic::include_proto!("belay.admin.v1");
