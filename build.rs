//! Generates the gRPC types from `proto/`, with protox in place of protoc, and has the monitor linked statically.

use std::error::Error;
use std::path::Path;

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

/// The other messages that `crictl inspect` shows.
const SHOWN: &[&str] = &[
    "CDIDevice",
    "Capability",
    "ContainerConfig",
    "Device",
    "KeyValue",
    "LinuxContainerConfig",
    "LinuxContainerSecurityContext",
];

/// For each shared library that a Rust program or a crate of ours names, the archives that take its place. The monitor
/// calls nothing of the others.
const STATIC_LIBRARIES: [(&str, &str); 5] = [
    ("c", "libc.a libgcc.a libgcc_eh.a"),
    ("m", "libm.a"),
    ("gcc_s", "libgcc_eh.a"),
    ("ssl", "libc.a"),
    ("crypto", "libc.a"),
];

fn main() -> Result<(), Box<dyn Error>> {
    link_monitor_statically()?;
    generate_nri()?;
    generate_grpc()
}

/// A static monitor starts sooner, holds less memory, and can run where there is no libc, as in a gVisor pod's root
/// container. Cargo's `crt-static` would apply to the daemon too, which needs the host's resolver and OpenSSL. So the
/// monitor alone is linked against linker scripts that have the shared libraries' names.
fn link_monitor_statically() -> Result<(), Box<dyn Error>> {
    let scripts = Path::new(&std::env::var("OUT_DIR")?).join("static");
    std::fs::create_dir_all(&scripts)?;
    for (library, archives) in STATIC_LIBRARIES {
        std::fs::write(scripts.join(format!("lib{library}.so")), format!("GROUP({archives})"))?;
    }
    println!("cargo:rustc-link-arg-bin=belay-monitor=-static-pie");
    println!("cargo:rustc-link-arg-bin=belay-monitor=-L{}", scripts.display());
    Ok(())
}

/// As JSON, NRI's messages have the OCI spec's keys.
fn generate_nri() -> Result<(), Box<dyn Error>> {
    let derive = r#"#[derive(serde::Serialize, serde::Deserialize)] #[serde(default, rename_all = "camelCase")]"#;
    let builder = tonic_prost_build::configure()
        .btree_map(".")
        .message_attribute(".", derive)
        .field_attribute("LinuxMemory.kernel_tcp", r#"#[serde(rename = "kernelTCP")]"#)
        .field_attribute("LinuxMemory.disable_oom_killer", r#"#[serde(rename = "disableOOMKiller")]"#);
    Ok(builder.compile_fds(protox::compile(["nri/api.proto"], ["proto"])?)?)
}

fn generate_grpc() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let descriptors = protox::compile(["cri/services.proto"], ["proto"])?;
    let admin = protox::compile(["belay/admin.proto"], ["proto"])?;

    let mut methods = Vec::new();
    for file in descriptors.file.iter().chain(&admin.file) {
        for service in &file.service {
            let package = file.package();
            let name = service.name();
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
    for message in SHOWN {
        builder = builder.message_attribute(format!(".runtime.v1.{message}"), "#[derive(serde::Serialize)]");
    }
    builder = builder
        .field_attribute(".runtime.v1.KeyValue.value", r#"#[serde(serialize_with = "crate::base::text::serialize")]"#);
    Ok(builder.compile_fds(descriptors)?)
}
