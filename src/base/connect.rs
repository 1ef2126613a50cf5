//! What the connections to registries and to the API server have in common.

use std::net::IpAddr;

use openssl::error::ErrorStack;
use openssl::ssl::SslRef;
use openssl::x509::verify::X509CheckFlags;

/// Makes a handshake ask for `host`, and accept only a certificate for it. Returns the name as a certificate has it.
pub fn set_server_name<'a>(ssl: &mut SslRef, host: &'a str) -> Result<&'a str, ErrorStack> {
    let name = host.trim_matches(['[', ']', '.']);
    ssl.param_mut().set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
    if let Ok(address) = name.parse::<IpAddr>() {
        ssl.param_mut().set_ip(address)?;
    } else {
        ssl.set_hostname(name)?;
        ssl.param_mut().set_host(name)?;
    }
    Ok(name)
}
