//! Points at which a test can hold, fail or kill the daemon. Release builds contain none.
//!
//! When `BELAY_FAILPOINTS` names a Unix socket, each point connects to it, sends `NAME SUBJECT\n` and waits for one
//! line: `fail` makes the point return an error, and anything else (or no listener) lets it pass.

use crate::base::error::Result;

/// Runs one effect between the points `NAME:before` and `NAME:after`.
pub async fn around<T>(name: impl AsRef<str>, subject: &str, effect: impl Future<Output = Result<T>>) -> Result<T> {
    reach(name.as_ref(), "before", subject).await?;
    let value = effect.await?;
    reach(name.as_ref(), "after", subject).await?;
    Ok(value)
}

#[cfg(not(debug_assertions))]
async fn reach(_name: &str, _side: &str, _subject: &str) -> Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
async fn reach(name: &str, side: &str, subject: &str) -> Result<()> {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    let Some(socket) = std::env::var_os("BELAY_FAILPOINTS") else { return Ok(()) };
    let mut verdict = String::new();
    if let Ok(mut test) = tokio::net::UnixStream::connect(socket).await
        && test.write_all(format!("{name}:{side} {subject}\n").as_bytes()).await.is_ok()
    {
        let _ = BufReader::new(test).read_line(&mut verdict).await;
    }
    crate::ensure!(verdict.trim() != "fail", Other, "fault injected at {name}:{side}");
    Ok(())
}
