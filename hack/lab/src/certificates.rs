//! Certificates, made with the `openssl` command as people make theirs.

use std::path::Path;

use anyhow::Result;

use crate::process::{quote, sh};

/// Each function writes `NAME.crt` and `NAME.key`, and passes its options on to `openssl`:
///
/// - `self_signed NAME [OPTION...]`
/// - `issue NAME ISSUER KEY EXTENSIONS [OPTION...]`, which writes version 1 when there are no extensions. The subject is
///   `$SUBJECT`, or else `/CN=NAME`. `"$EC"` is the usual key.
const FUNCTIONS: &str = r#"
EC='ec -pkeyopt ec_paramgen_curve:P-256'
self_signed() { name=$1; shift; openssl req -x509 -newkey $EC -nodes -days 30 -subj /CN=$name -keyout $name.key -out $name.crt "$@"; }
issue() {
    name=$1 issuer=$2 key=$3 extensions=$4; shift 4
    openssl req -new -newkey $key -nodes -subj "${SUBJECT:-/CN=$name}" -keyout $name.key -out $name.csr
    printf "$extensions" >$name.ext
    openssl x509 -req -in $name.csr -CA $issuer.crt -CAkey $issuer.key -days 30 -out $name.crt ${extensions:+-extfile $name.ext} "$@"
}
test -e ca.crt || self_signed ca
"#;

/// Runs a shell script in `dir`, with the functions above and an authority named `ca`.
pub async fn make(dir: &Path, script: &str) -> Result<()> {
    std::fs::create_dir_all(dir)?;
    sh(format!("cd {}\n{FUNCTIONS}\n{script}", quote(&dir.to_string_lossy()))).await.map(drop)
}
