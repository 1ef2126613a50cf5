//! Generates the gRPC types from `proto/`. protox stands in for protoc.

/// The messages that records embed. Their field names are part of the stored format.
const STORED: &[&str] = &[
    "ContainerMetadata",
    "DNSConfig",
    "HugepageLimit",
    "IDMapping",
    "ImageSpec",
    "Int64Value",
    "LinuxContainerResources",
    "LinuxContainerUser",
    "LinuxPodSandboxConfig",
    "LinuxSandboxSecurityContext",
    "Mount",
    "NamespaceOption",
    "PodSandboxConfig",
    "PodSandboxMetadata",
    "PortMapping",
    "SELinuxOption",
    "SecurityProfile",
    "UserNamespace",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let descriptors = protox::compile(["cri/services.proto"], ["proto"])?;
    let mut builder = tonic_prost_build::configure().build_client(false).btree_map(".");
    for message in STORED {
        builder = builder.message_attribute(
            format!(".runtime.v1.{message}"),
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        );
    }
    Ok(builder.compile_fds(descriptors)?)
}
