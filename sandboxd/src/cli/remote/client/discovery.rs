//! Finds the daemon's URL and the API key: in the environment, or else in this machine's data directory.

use hyper::Uri;

use crate::cli::Failure;
use crate::cli::serve::{DEFAULT_ADDRESS, URL_FILE};
use crate::daemon::KEY_FILE;
use crate::files::default_data_dir;

pub(super) fn url() -> Result<Uri, Failure> {
    let given = variable("SANDBOXD_URL").or_else(|| data_file(URL_FILE));
    let address = given.unwrap_or_else(|| DEFAULT_ADDRESS.into());
    let url = if address.contains("://") { address } else { format!("http://{address}") };
    Ok(url.parse().map_err(|error| format!("SANDBOXD_URL is not a URL: {error}"))?)
}

pub(super) fn key(url: &Uri) -> Result<String, Failure> {
    if let Some(key) = variable("SANDBOXD_API_KEY") {
        return Ok(key);
    }
    // This machine's key must not be sent to a daemon elsewhere.
    if is_local(url)
        && let Some(key) = data_file(KEY_FILE)
    {
        return Ok(key);
    }
    Err("there is no API key: start `sandboxd serve`, or set SANDBOXD_API_KEY or SANDBOXD_DATA_DIR".into())
}

fn is_local(url: &Uri) -> bool {
    matches!(url.host(), Some("127.0.0.1" | "localhost" | "[::1]")) || variable("SANDBOXD_URL").is_none()
}

/// Whether the daemon is on this machine, and so has this machine's files.
pub(in crate::cli::remote) fn is_daemon_local() -> bool {
    url().is_ok_and(|url| is_local(&url))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_owned();
    if value.is_empty() { None } else { Some(value) }
}

fn data_file(name: &str) -> Option<String> {
    let text = std::fs::read_to_string(default_data_dir().join(name)).ok()?;
    Some(text.trim().to_owned())
}
