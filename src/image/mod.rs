//! Images: registries, layers and the store.
