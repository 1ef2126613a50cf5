//! The cluster of hack/cluster, through what an operator does to a node.

mod life;
mod moving;
