//! Generates a CRI client from the project's `proto/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../../proto/cri");
    let descriptors = protox::compile(["cri/services.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure().build_server(false).btree_map(".").compile_fds(descriptors)?)
}
