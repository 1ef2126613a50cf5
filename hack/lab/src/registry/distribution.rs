//! Debian's docker-registry, filled through its own upload API.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

use super::{PASSWORD, USER, split_tag};
use crate::certificates;
use crate::image::Artifact;
use crate::node::Node;
use crate::process::{quote, sh};
use crate::wait::eventually;

/// `USER` and the bcrypt hash of `PASSWORD`.
const HTPASSWD: &str = "ada:$2y$04$gdKVSECVYcbxW.s8olXrxeYhCXiezjN5yFQiGxDd/fa7spTnPzTg2";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Security {
    Plain,
    /// With a certificate from the authority `ca.crt`.
    Tls,
    /// With a certificate that is its own authority, as `openssl req -x509` makes it.
    SelfSigned,
    /// TLS, and the login from `registry::login`.
    Login,
    /// TLS, and the client certificate `client.cert` with `client.key`.
    ClientCertificate,
}

/// It ends when this is dropped.
pub struct Distribution {
    /// `127.0.0.1:PORT`
    pub address: String,
    pub url: String,
    /// Holds the certificates.
    pub dir: PathBuf,
    _process: Child,
}

impl Distribution {
    /// Also writes a `hosts.toml` that lets a runtime reach and trust it.
    pub async fn start(node: &Node, security: Security) -> Result<Self> {
        let free = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
        let address = free.to_string();
        let name = format!("registry-{}", free.port());
        let dir = node.dir.join(&name);
        fs::create_dir_all(&dir)?;
        let mut config = json!({
            "version": 0.1,
            "log": {"level": "warn"},
            "storage": {"filesystem": {"rootdirectory": dir.join("data")}},
            "http": {"addr": address, "secret": "lab"},
        });
        let url = format!("{}://{address}", if security == Security::Plain { "http" } else { "https" });
        let mut hosts = format!("server = \"{url}\"\n");
        if security != Security::Plain {
            certificates::make(&dir, CERTIFICATES).await?;
            let own = dir.join(if security == Security::SelfSigned { "ca" } else { "server" });
            config["http"]["tls"] = json!({"certificate": own.with_extension("crt"), "key": own.with_extension("key")});
            hosts += &format!("ca = {}\n", json!(dir.join("ca.crt")));
        }
        if security == Security::Login {
            fs::write(dir.join("htpasswd"), HTPASSWD)?;
            config["auth"] = json!({"htpasswd": {"realm": "lab", "path": dir.join("htpasswd")}});
        }
        if security == Security::ClientCertificate {
            config["http"]["tls"]["clientcas"] = json!([dir.join("ca.crt")]);
            hosts += &format!("client = {}\n", json!([[dir.join("client.cert"), dir.join("client.key")]]));
        }
        fs::write(dir.join("config.yml"), config.to_string())?;
        node.configure_registry(&address, hosts)?;

        let log = File::create(node.log_path(&name))?;
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(dir.join("config.yml")).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let process = command.spawn().context("starting docker-registry")?;
        eventually(async || Ok(TcpStream::connect(&address).await?)).await?;
        Ok(Self { address, url, dir, _process: process })
    }

    /// Takes `REPOSITORY[:TAG]`, and returns the full name.
    pub async fn push(&self, name: &str, artifact: &Artifact) -> Result<String> {
        let (repository, tag) = split_tag(name);
        self.upload(repository, tag, artifact).await?;
        Ok(format!("{}/{repository}:{tag}", self.address))
    }

    async fn upload(&self, repository: &str, version: &str, artifact: &Artifact) -> Result<()> {
        for child in &artifact.children {
            Box::pin(self.upload(repository, &child.manifest.digest, child)).await?;
        }
        let file = self.dir.join("upload");
        for blob in artifact.blobs() {
            fs::write(&file, &blob.bytes)?;
            self.push_blob(repository, &file, &blob.digest).await?;
        }
        fs::write(&file, &artifact.manifest.bytes)?;
        let url = format!("{}/v2/{repository}/manifests/{version}", self.url);
        self.put(&url, &artifact.manifest.media_type, &file).await
    }

    pub async fn push_blob(&self, repository: &str, file: &Path, digest: &str) -> Result<()> {
        let uploads = format!("{}/v2/{repository}/blobs/uploads/", self.url);
        let location = self.curl(&format!("-X POST -w '%header{{location}}' {uploads}")).await?;
        self.put(&format!("{location}&digest={digest}"), "application/octet-stream", file).await
    }

    async fn put(&self, url: &str, kind: &str, file: &Path) -> Result<()> {
        self.curl(&format!("-T {file:?} -H 'Content-Type: {kind}' {}", quote(url))).await.map(drop)
    }

    async fn curl(&self, arguments: &str) -> Result<String> {
        let (dir, login) = (quote(&self.dir.to_string_lossy()), quote(&format!("{USER}:{PASSWORD}")));
        let tls =
            if self.url.starts_with("https") { "--cacert ca.crt --cert client.cert --key client.key" } else { "" };
        sh(format!("cd {dir}; curl -sS --fail-with-body --noproxy '*' -u {login} {tls} {arguments}")).await
    }
}

const CERTIFICATES: &str = r#"
SAN=subjectAltName=IP:127.0.0.1
self_signed ca -addext $SAN
issue server ca "$EC" $SAN
issue client ca "$EC" basicConstraints=CA:FALSE
mv client.crt client.cert
"#;
