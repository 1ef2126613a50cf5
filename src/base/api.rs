//! The types generated from `proto/cri`.
#![allow(clippy::all)]

tonic::include_proto!("runtime.v1");
