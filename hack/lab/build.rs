//! Generates a CRI client and NRI's types from the project's `proto/`, and a device plugin's types from our own.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../../proto");
    println!("cargo:rerun-if-changed=proto");
    let device_plugin = protox::compile(["device_plugin.proto"], ["proto"])?;
    tonic_prost_build::configure().compile_fds(device_plugin)?;
    let descriptors = protox::compile(["cri/services.proto", "nri/api.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().build_server(false).btree_map(".").compile_fds(descriptors)?)
}
