//! TLS with a registry. This is OpenSSL, set up to take what Go takes too, because private registries have certificates
//! of every age and recipe.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslRef, SslVerifyMode, SslVersion,
};
use openssl::x509::verify::X509VerifyFlags;
use openssl::x509::{X509, X509StoreContextRef};

use super::hosts::{LARGEST_FILE, Tls};
use crate::base::connect::set_server_name;
use crate::base::error::{Context, Error, Result};
use crate::base::{lock, text};
use crate::host::fs;
use crate::{ensure, format_err};

/// RSA keys of 1024 bits pass and SHA-1 signatures do not, as in Go.
const SECURITY_LEVEL: u32 = 1;
/// `SSL_OP_LEGACY_SERVER_CONNECT`: a server need not offer secure renegotiation, since we never renegotiate.
const LEGACY_SERVER_CONNECT: SslOptions = SslOptions::from_bits_retain(4);
/// `X509_V_ERR_*`
const INVALID_PURPOSE: i32 = 26;
const HOSTNAME_MISMATCH: i32 = 62;
const IP_ADDRESS_MISMATCH: i32 = 64;

/// What the connections to one host have in common.
pub struct Config {
    context: SslContext,
    /// Those that `ca` names.
    authorities: Vec<X509>,
}

impl Config {
    /// Blocks. A node without a CA bundle is no error: its registries may all be private.
    pub fn load(settings: &Tls, with_system_authorities: bool) -> Result<Self> {
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
        context.set_security_level(SECURITY_LEVEL);
        // A body that is cut short fails its digest, so a server may close without a TLS alert.
        context.set_options(SslOptions::IGNORE_UNEXPECTED_EOF | SslOptions::NO_RENEGOTIATION | LEGACY_SERVER_CONNECT);
        context
            .set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE | SslMode::RELEASE_BUFFERS);
        // `ca` may name an intermediate authority, or the server's own certificate.
        context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;

        let mut authorities = Vec::new();
        for file in &settings.authorities {
            authorities.extend(certificates(file)?);
        }
        let system = if with_system_authorities { system_authorities() } else { Vec::new() };
        for authority in authorities.iter().cloned().chain(system) {
            context.cert_store_mut().add_cert(authority)?;
        }
        if let Some(identity) = settings.identities.first() {
            set_identity(&mut context, identity)?;
        }
        Ok(Self { context: context.build(), authorities })
    }

    /// For one connection. `host` is as a URL has it.
    pub fn session(&self, host: &str, verifies: bool) -> Result<Ssl> {
        let mut ssl = Ssl::new(&self.context)?;
        let name = set_server_name(&mut ssl, host)?.to_owned();
        if verifies {
            let authorities = self.authorities.clone();
            let verify =
                move |passed: bool, check: &mut X509StoreContextRef| passed || go_accepts(check, &name, &authorities);
            ssl.set_verify_callback(SslVerifyMode::PEER, verify);
        }
        Ok(ssl)
    }
}

/// Whether Go lets pass the one fault that OpenSSL has just found. OpenSSL then goes on to its other checks.
fn go_accepts(check: &X509StoreContextRef, name: &str, authorities: &[X509]) -> bool {
    let Some(leaf) = check.current_cert().filter(|_| check.error_depth() == 0) else { return false };
    match check.error().as_raw() {
        // A self-signed certificate, named as `ca`, whose key usage is that of an authority alone.
        INVALID_PURPOSE => authorities.iter().any(|authority| **authority == *leaf),
        // OpenSSL has no wildcard directly under a top-level domain, such as `*.internal`, nor for a label with `_`.
        HOSTNAME_MISMATCH => name.split_once('.').is_some_and(|(_, domain)| {
            let wildcard = format!("*.{domain}");
            let mut names = leaf.subject_alt_names().into_iter().flatten();
            names.any(|one| one.dnsname().is_some_and(|one| one.eq_ignore_ascii_case(&wildcard)))
        }),
        _ => false,
    }
}

/// Read afresh, but decoded only when they have changed: OpenSSL 3 is slow to decode a certificate.
fn system_authorities() -> Vec<X509> {
    static LAST: Mutex<(BTreeSet<String>, Vec<X509>)> = Mutex::new((BTreeSet::new(), Vec::new()));
    let texts = system_authority_files().into_iter().filter_map(|file| std::fs::read(file).ok());
    let current: BTreeSet<_> = texts.flat_map(|text| pem_blocks(&String::from_utf8_lossy(&text))).collect();
    let (encoded, decoded) = &mut *lock(&LAST);
    if *encoded != current {
        *decoded = current.iter().filter_map(|block| X509::from_pem(block.as_bytes()).ok()).collect();
        *encoded = current;
    }
    decoded.clone()
}

/// OpenSSL's own lookup would decode the bundle for each pull, and see only the files that are named by their hash.
fn system_authority_files() -> Vec<PathBuf> {
    let (bundle, dirs) = match (env::var_os("SSL_CERT_FILE"), env::var_os("SSL_CERT_DIR").unwrap_or_default()) {
        (None, dirs) if dirs.is_empty() => {
            let found = openssl_probe::probe();
            (found.cert_file, found.cert_dir)
        }
        (bundle, dirs) => (bundle.map(PathBuf::from), env::split_paths(&dirs).collect()),
    };
    let entries = dirs.iter().flat_map(std::fs::read_dir).flatten().flatten();
    bundle.into_iter().chain(entries.map(|entry| entry.path()).filter(|path| path.is_file())).collect()
}

fn pem_blocks(text: &str) -> Vec<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    text.split(BEGIN).skip(1).map(|block| format!("{BEGIN}{block}")).collect()
}

fn read_pem(file: &Path) -> Result<String> {
    text::decode(&fs::read_limited(file, LARGEST_FILE)?).context(file.display())
}

/// Like Go, this passes over a damaged certificate in a bundle.
fn certificates(file: &Path) -> Result<Vec<X509>> {
    let decode = |block: &String| X509::from_pem(block.as_bytes()).ok();
    let found: Vec<_> = pem_blocks(&read_pem(file)?).iter().filter_map(decode).collect();
    ensure!(!found.is_empty(), Invalid, "{} holds no PEM certificate", file.display());
    Ok(found)
}

fn set_identity(context: &mut SslContextBuilder, (chain_file, key_file): &(PathBuf, PathBuf)) -> Result<()> {
    let refused = |why: ErrorStack| format_err!(Invalid, "{}: {}", chain_file.display(), reason(&why));
    // Without a passphrase, OpenSSL would ask for one on the terminal.
    let key = PKey::private_key_from_pem_passphrase(read_pem(key_file)?.as_bytes(), b"")
        .map_err(|_| format_err!(Invalid, "{} holds no unencrypted PEM private key", key_file.display()))?;
    let mut chain = certificates(chain_file)?;
    context.set_certificate(&chain.remove(0)).map_err(refused)?;
    chain.into_iter().try_for_each(|issuer| context.add_extra_chain_cert(issuer)).map_err(refused)?;
    context.set_private_key(&key).and_then(|()| context.check_private_key()).map_err(refused)
}

/// OpenSSL's own text also has an error code and a line of its source.
fn reason(stack: &ErrorStack) -> &'static str {
    stack.errors().first().and_then(|error| error.reason()).unwrap_or("unknown error")
}

/// Why a peer that speaks TLS was refused or has refused us. `None` if the connection broke or carries something else.
pub fn refusal(error: &(dyn std::error::Error + 'static)) -> Option<Error> {
    const NOT_TLS: [&str; 3] = ["wrong version number", "packet length too long", "unexpected eof while reading"];
    if let Some(tls) = error.downcast_ref::<openssl::ssl::Error>() {
        let reason = tls.ssl_error().map(reason).filter(|reason| !NOT_TLS.contains(reason))?;
        return Some(format_err!(Unavailable, "TLS failed: {reason}"));
    }
    // `io::Error::source` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(io) => refusal(io.get_ref()?),
        None => refusal(error.source()?),
    }
}

/// The same for a handshake, which knows what was wrong with a certificate.
pub fn handshake_refusal(error: &openssl::ssl::Error, ssl: &SslRef, host: &str) -> Option<Error> {
    if error.ssl_error().map(reason) != Some("certificate verify failed") {
        return refusal(error);
    }
    Some(match ssl.verify_result().as_raw() {
        HOSTNAME_MISMATCH | IP_ADDRESS_MISMATCH => {
            format_err!(Unavailable, "its certificate is not valid for name {host}")
        }
        _ => format_err!(Unavailable, "its certificate is not trusted: {}", ssl.verify_result().error_string()),
    })
}
