//! The cluster's certificate authority, and kubeconfigs in the form that kubelet's own has.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{ADDRESS, SERVER_SERVICE};
use crate::certificates;
use crate::process::quote;

pub struct Pki {
    dir: PathBuf,
}

pub struct Credential {
    /// The certificate and its key in one file, as kubelet keeps them.
    pub pem: PathBuf,
    authority: PathBuf,
}

impl Pki {
    pub(super) async fn create(dir: &Path) -> Result<Self> {
        certificates::make(dir, "").await.map(|()| Self { dir: dir.into() })
    }

    pub fn authority(&self) -> PathBuf {
        self.dir.join("ca.crt")
    }

    /// `subject` is such as `/O=GROUP/CN=USER`.
    pub async fn issue(&self, subject: &str) -> Result<Credential> {
        self.sign(subject, 30, "extendedKeyUsage=clientAuth").await
    }

    pub async fn issue_for_node(&self, name: &str) -> Result<Credential> {
        self.issue(&node_subject(name)).await
    }

    /// Its life ended when the second of its making began.
    pub async fn issue_expired_for_node(&self, name: &str) -> Result<Credential> {
        self.sign(&node_subject(name), 0, "extendedKeyUsage=clientAuth").await
    }

    pub(super) async fn issue_for_server(&self) -> Result<Credential> {
        self.sign("/CN=kube-apiserver", 30, &format!("subjectAltName=IP:{ADDRESS},IP:{SERVER_SERVICE},IP:127.0.0.1"))
            .await
    }

    async fn sign(&self, subject: &str, days: u32, extension: &str) -> Result<Credential> {
        let serial = fastrand::u32(1..);
        let subject = quote(subject);
        let script = format!(
            r#"SUBJECT={subject} issue {serial} ca "$EC" {extension} -set_serial {serial} -days {days}
            cat {serial}.crt {serial}.key >{serial}.pem"#
        );
        certificates::make(&self.dir, &script).await?;
        Ok(Credential { pem: self.dir.join(format!("{serial}.pem")), authority: self.authority() })
    }
}

fn node_subject(name: &str) -> String {
    format!("/O=system:nodes/CN=system:node:{name}")
}

impl Credential {
    /// `server` is `HOST:PORT`. The file appears whole.
    pub fn write_kubeconfig(&self, path: &Path, server: &str) -> Result<()> {
        let cluster = json!({"server": format!("https://{server}"), "certificate-authority": self.authority});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"client-certificate": self.pem, "client-key": self.pem}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        let staged = path.with_extension("staged");
        fs::write(&staged, format!("{config:#}"))?;
        Ok(fs::rename(staged, path)?)
    }

    /// Puts `next` where this credential's kubeconfigs look, as kubelet does when it rotates its certificate.
    pub fn rotate_to(&self, next: &Self) -> Result<()> {
        let staged = self.pem.with_extension("staged");
        std::os::unix::fs::symlink(&next.pem, &staged)?;
        Ok(fs::rename(staged, &self.pem)?)
    }
}
