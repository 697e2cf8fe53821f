//! The operator's proxy, through which connections go by `CONNECT`.

use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::Error;
use crate::head::read_until;

const HTTP_PORT: u16 = 80;
/// Stands for any server, to learn which proxy a matcher has.
const ANY_HOST: &str = "any.invalid:443";

/// An HTTP proxy, written `http://[USER:PASSWORD@]HOST:PORT`. No error, log or guest is shown its login.
///
/// The gateway resolves each name and checks the address, and then asks the proxy for that address.
#[derive(Clone)]
pub struct Proxy {
    matcher: Arc<Matcher>,
    pub(crate) resolves_names: bool,
}

impl Proxy {
    /// The proxy in `HTTPS_PROXY`, `HTTP_PROXY` for port 80, or `ALL_PROXY`, but not for the hosts in `NO_PROXY`. The
    /// names may be in lower case. If none is set, connections are direct.
    pub fn from_env() -> Result<Self, Error> {
        Self::new(Matcher::from_env())
    }

    /// Gives the proxy names in place of addresses, for a host that cannot resolve them.
    ///
    /// The gateway then never learns the address behind a name. So only the proxy can keep a guest from a private
    /// address, and a denied range covers no name.
    #[must_use]
    pub fn resolving_names(self) -> Self {
        Self { resolves_names: true, ..self }
    }

    fn new(matcher: Matcher) -> Result<Self, Error> {
        let proxy = Self { matcher: Arc::new(matcher), resolves_names: false };
        let mut tunnels =
            [ANY_HOST, "any.invalid:80"].into_iter().filter_map(|target| proxy.tunnel_to(target));
        if tunnels.any(|tunnel| tunnel.0.uri().scheme_str() != Some("http")) {
            return Err(invalid());
        }
        Ok(proxy)
    }

    /// `None` if `target`, which is `HOST:PORT`, is to be reached directly.
    pub(crate) fn tunnel_to(&self, target: &str) -> Option<Tunnel> {
        let scheme = if target.ends_with(":80") { "http" } else { "https" };
        let url: Uri = format!("{scheme}://{target}").parse().ok()?;
        self.matcher.intercept(&url).map(Tunnel)
    }
}

/// It does not quote the URL, which may hold a password.
fn invalid() -> Error {
    let advice =
        "write http://[USER:PASSWORD@]HOST:PORT; proxies that take https:// or SOCKS are not supported";
    Error::Invalid { what: "upstream proxy".into(), advice: advice.into() }
}

impl FromStr for Proxy {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        let proxy = Self::new(Matcher::builder().all(url.trim()).build())?;
        proxy.tunnel_to(ANY_HOST).ok_or_else(invalid)?;
        Ok(proxy)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("resolves_names", &self.resolves_names).finish_non_exhaustive()
    }
}

/// The proxy for one connection.
#[derive(Clone)]
pub(crate) struct Tunnel(Intercept);

impl Tunnel {
    pub(crate) fn host(&self) -> &str {
        self.0.uri().host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub(crate) fn port(&self) -> u16 {
        self.0.uri().port_u16().unwrap_or(HTTP_PORT)
    }

    /// Makes a connection to the proxy lead to `target`. The guest may see the error, so that quotes only a status.
    pub(crate) async fn open(&self, proxy: &mut TcpStream, target: &str) -> io::Result<()> {
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
        if let Some(login) = self.0.basic_auth() {
            request.extend([b"Proxy-Authorization: ", login.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        proxy.write_all(&request).await?;
        let head = read_until(proxy, b"\r\n\r\n").await?;
        let head = String::from_utf8_lossy(&head);
        let status =
            head.strip_prefix("HTTP/1.").and_then(|rest| rest.split_whitespace().nth(1)?.parse().ok());
        Err(io::Error::other(match status {
            Some(200..300_u16) => return Ok(()),
            Some(status @ (401 | 407)) => format!("it answered {status}, and wants another login"),
            Some(status) => format!("it answered {status}"),
            None => "it does not speak HTTP".into(),
        }))
    }
}
