//! Which images this machine runs, in the names that Go gave to architectures.

use std::fmt::{self, Display};

use serde::Deserialize;

use super::manifest::nullable;
use crate::base::text::excerpt;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Platform {
    #[serde(deserialize_with = "nullable")]
    pub os: String,
    #[serde(deserialize_with = "nullable")]
    pub architecture: String,
    #[serde(deserialize_with = "nullable")]
    pub variant: String,
}

impl Platform {
    pub fn native() -> Self {
        Self { os: "linux".into(), architecture: go_name(std::env::consts::ARCH).into(), variant: String::new() }
    }

    /// Lower is better, and `None` does not run here.
    pub fn rank(&self) -> Option<usize> {
        let native = Self::native();
        let matches = self.os == native.os && go_name(&self.architecture) == native.architecture;
        variants().iter().position(|variant| *variant == self.variant).filter(|_| matches)
    }
}

fn go_name(architecture: &str) -> &str {
    match architecture {
        "x86_64" | "x86-64" => "amd64",
        "x86" | "i386" => "386",
        "aarch64" => "arm64",
        "loongarch64" => "loong64",
        "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
        "powerpc64" => "ppc64",
        same => same,
    }
}

/// The baseline comes first, so that unlike nodes of one cluster run the same image.
#[cfg(target_arch = "x86_64")]
fn variants() -> &'static [&'static str] {
    use std::arch::is_x86_feature_detected as has;
    let levels = [
        has!("sse4.2") && has!("ssse3") && has!("popcnt") && has!("cmpxchg16b"),
        has!("avx2") && has!("bmi2") && has!("fma") && has!("movbe"),
        has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
    ];
    &["", "v1", "v2", "v3", "v4"][..2 + levels.iter().take_while(|&&reached| reached).count()]
}

#[cfg(not(target_arch = "x86_64"))]
fn variants() -> &'static [&'static str] {
    match std::env::consts::ARCH {
        "aarch64" => &["", "v8", "8", "v8.0"],
        "arm" => &["v7", "", "v6", "v5"],
        "powerpc64" => &["", "power8"],
        "riscv64" => &["", "rva20u64"],
        _ => &[""],
    }
}

impl Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}/{}/{}", self.os, self.architecture, self.variant);
        f.write_str(&excerpt(text.trim_end_matches('/').as_bytes()))
    }
}
