//! Whom to trust, and who we are, on a connection to a registry.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::hosts::{LARGEST_FILE, Tls};
use crate::base::error::{Context, Result};
use crate::base::text;
use crate::host::fs;
use crate::{ensure, error};

/// Blocks. A host without a CA bundle is no error: its registries may be plain or private.
pub fn config(settings: &Tls, with_system_roots: bool) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider is far larger")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut trust = Trust {
        roots: RootCertStore::empty(),
        configured: Vec::new(),
        skip_verify: settings.skip_verify,
        algorithms: provider.signature_verification_algorithms,
    };
    for file in &settings.authorities {
        for certificate in certificates(file)? {
            trust.roots.add(certificate.clone()).context(file.display())?;
            trust.configured.push(certificate);
        }
    }
    if with_system_roots && !settings.skip_verify {
        trust.roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    let identities = settings.identities.iter().map(|(chain, key)| identity(chain, key, &provider));
    let identities = Identities(identities.collect::<Result<_>>()?);
    Ok(ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trust))
        .with_client_cert_resolver(Arc::new(identities)))
}

fn read_pem(file: &Path) -> Result<String> {
    text::decode(&fs::read_limited(file, LARGEST_FILE)?).context(file.display())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()).collect();
    let found = found.context(file.display())?;
    ensure!(!found.is_empty(), Invalid, "{} holds no PEM certificate", file.display());
    Ok(found)
}

fn identity(chain: &Path, key_file: &Path, provider: &CryptoProvider) -> Result<Arc<CertifiedKey>> {
    let key = PrivateKeyDer::from_pem_slice(read_pem(key_file)?.as_bytes())
        .map_err(|_| error!(Invalid, "{} holds no PEM private key", key_file.display()))?;
    CertifiedKey::from_der(certificates(chain)?, key, provider).map(Arc::new).context(chain.display())
}

#[derive(Debug)]
struct Identities(Vec<Arc<CertifiedKey>>);

impl ResolvesClientCert for Identities {
    fn resolve(&self, issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        // A certificate holds its issuer's name in the very encoding in which the server asks for it.
        let names = |certificate: &CertificateDer, issuer: &[u8]| {
            !issuer.is_empty() && certificate.windows(issuer.len()).any(|window| window == issuer)
        };
        let usable = || self.0.iter().filter(|identity| identity.key.choose_scheme(schemes).is_some());
        let asked_for = usable().find(|one| one.cert.iter().any(|cert| issuers.iter().any(|name| names(cert, name))));
        asked_for.or_else(|| usable().next()).cloned()
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}

#[derive(Debug)]
struct Trust {
    roots: RootCertStore,
    configured: Vec<CertificateDer<'static>>,
    skip_verify: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.skip_verify {
            let parsed = ParsedCertificate::try_from(leaf)?;
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            ) {
                // `openssl req -x509` marks its certificate as an authority, which webpki refuses in a server's own
                // (after checking the dates). Many private registries have one, and name that very one as their `ca`.
                Err(rustls::Error::InvalidCertificate(
                    CertificateError::Other(_) | CertificateError::UnknownIssuer,
                )) if self.configured.contains(leaf) => {}
                verdict => verdict?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Whether a failed connection got far enough to show that the peer speaks TLS.
pub fn peer_speaks_tls(error: &(dyn std::error::Error + 'static)) -> bool {
    if let Some(tls) = error.downcast_ref::<rustls::Error>() {
        return !matches!(tls, rustls::Error::InvalidMessage(_));
    }
    // `io::Error::source` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().is_some_and(|inner| peer_speaks_tls(inner)),
        None => error.source().is_some_and(peer_speaks_tls),
    }
}
