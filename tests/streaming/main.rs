//! Exec, attach and port-forward over every protocol, and the list calls that stream.

mod attach;
mod client;
mod cuts;
mod exec;
mod fixture;
mod forward;
mod lists;
mod refusals;
