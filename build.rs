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
    let admin = protox::compile(["belay/admin.proto"], ["proto"])?;

    let mut methods = Vec::new();
    for file in descriptors.file.iter().chain(&admin.file) {
        for service in &file.service {
            let (package, name) = (file.package(), service.name());
            methods.extend(service.method.iter().map(|method| format!("/{package}.{name}/{}", method.name())));
        }
    }
    std::fs::write(std::env::var("OUT_DIR")? + "/methods.rs", format!("{methods:?}"))?;

    tonic_prost_build::configure()
        .build_transport(false)
        .message_attribute(".", r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#)
        .compile_fds(admin)?;

    let mut builder = tonic_prost_build::configure().build_client(false).btree_map(".");
    for message in STORED {
        builder = builder.message_attribute(
            format!(".runtime.v1.{message}"),
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        );
    }
    Ok(builder.compile_fds(descriptors)?)
}
