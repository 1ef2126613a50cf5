//! The deletion watch.
