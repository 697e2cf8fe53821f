//! Sets reqwest up for the daemon, and words its failures.

use std::error::Error;
use std::io;

use hyper::Uri;

use crate::cli::Failure;
use crate::text;

pub(super) fn uses_tls(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

pub(super) fn http_client(url: &Uri) -> Result<reqwest::Client, Failure> {
    let mut roots = rustls::RootCertStore::empty();
    // Loading the system's certificates takes longer than a call to a local daemon.
    if uses_tls(url) {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    let tls = rustls::ClientConfig::builder_with_provider(egressd::flags::cryptography())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let client = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        // Only HTTP/1 can upgrade a connection.
        .http1_only()
        // The API key goes to the daemon alone.
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        // The daemon closes idle connections, and a POST that meets such a close cannot be repeated.
        .pool_max_idle_per_host(0)
        // A command may leave its input unread, or stay silent, for any length of time.
        .tcp_user_timeout(None)
        .tcp_keepalive(None)
        .tcp_keepalive_interval(None)
        .tcp_keepalive_retries(None)
        .build()?;
    Ok(client)
}

/// Why a request to the daemon at `url` got no answer.
pub(super) fn unsent(url: &Uri, error: reqwest::Error) -> Failure {
    if !error.is_connect() {
        return broken(error);
    }
    let cause = causes(&error).last().unwrap_or(&error);
    if is_from_tls(cause) {
        return format!("cannot trust {url}: {cause}; SSL_CERT_FILE names other authorities").into();
    }
    format!("cannot reach {url}: {cause}; is `sandboxd serve` running?").into()
}

/// Why an open connection failed. The errors around hyper's say only that a request failed.
pub(super) fn broken(error: reqwest::Error) -> Failure {
    let cause = causes(&error).find(|cause| cause.is::<hyper::Error>()).unwrap_or(&error);
    text::explain(cause).into()
}

/// `error` and its sources, outermost first.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The TLS connector wraps a handshake's `io::Error` in another, which the TCP connector does not.
fn is_from_tls(cause: &(dyn Error + 'static)) -> bool {
    let wrapped = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    wrapped.is_some_and(|inner| inner.is::<io::Error>())
}
