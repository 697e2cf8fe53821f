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
use crate::policy::split_port;

const HTTP_PORT: u16 = 80;

/// An HTTP proxy, written `http://[USER:PASSWORD@]HOST:PORT`. No error, log or guest is shown its login.
///
/// The gateway resolves each name and checks the address, and then asks the proxy for that address.
#[derive(Clone)]
pub struct Proxy {
    matcher: Arc<Matcher>,
    pub(crate) resolves_names: bool,
}

impl Proxy {
    /// The proxy in the first of `HTTPS_PROXY`, `ALL_PROXY` and `HTTP_PROXY` that is set, but not for the hosts in
    /// `NO_PROXY`. The names may be in lower case. It fails if none is set.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let read = |name: &str| {
            [name.to_owned(), name.to_lowercase()]
                .iter()
                .filter_map(|name| variable(name))
                .find(|value| !value.trim().is_empty())
        };
        let url = ["HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"].into_iter().find_map(read);
        Self::new(
            &url.ok_or_else(|| invalid("none is in the environment; set HTTPS_PROXY"))?,
            &read("NO_PROXY").unwrap_or_default(),
        )
    }

    /// Gives the proxy names in place of addresses, for a host that cannot resolve them.
    ///
    /// The gateway then never learns the address behind a name. So only the proxy can keep a guest from a private
    /// address, and a denied range covers no name.
    #[must_use]
    pub fn resolving_names(self) -> Self {
        Self { resolves_names: true, ..self }
    }

    fn new(url: &str, exceptions: &str) -> Result<Self, Error> {
        let url = url.trim().trim_end_matches('/');
        let authority = url.split_once("://").map_or(url, |(_, rest)| rest);
        // Otherwise a part of the password would pass for the host, and show in errors.
        let is_whole = !authority.contains(['/', '?', '#'])
            && authority.rsplit('@').next().and_then(split_port).is_some();
        let found = Matcher::builder().all(url).build().intercept(&Uri::from_static("https://any.invalid"));
        if !is_whole || found.is_none_or(|proxy| proxy.uri().scheme_str() != Some("http")) {
            return Err(invalid(
                "write http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded; TLS and SOCKS are not supported",
            ));
        }
        Ok(Self {
            matcher: Arc::new(Matcher::builder().all(url).no(exceptions).build()),
            resolves_names: false,
        })
    }

    /// `None` if `target`, which is `HOST:PORT`, is to be reached directly.
    pub(crate) fn tunnel_to(&self, target: &str) -> Option<Tunnel> {
        self.matcher.intercept(&format!("https://{target}").parse().ok()?).map(Tunnel)
    }
}

/// It does not quote the URL, which may hold a password.
fn invalid(advice: &str) -> Error {
    Error::Invalid { what: "upstream proxy".into(), advice: advice.into() }
}

impl FromStr for Proxy {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        Self::new(url, "")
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

#[cfg(test)]
mod tests {
    use super::*;

    fn from(variables: &[(&str, &str)]) -> Result<Proxy, Error> {
        Proxy::from_variables(|name| {
            variables.iter().find(|(own, _)| *own == name).map(|(_, value)| (*value).into())
        })
    }

    #[test]
    fn the_environment_gives_one_proxy_for_every_port_or_else_an_error() {
        let proxy =
            from(&[("HTTPS_PROXY", ""), ("https_proxy", "proxy.test:3128\r"), ("no_proxy", "own.test")])
                .unwrap();
        let port = |target| proxy.tunnel_to(target).map(|tunnel| tunnel.port());
        assert_eq!(
            ["a.test:80", "[2001:db8::1]:22", "x.own.test:443"].map(port),
            [Some(3128), Some(3128), None]
        );
        assert!(from(&[]).is_err());
        assert!(from(&[("HTTPS_PROXY", "http://me:a b@proxy.test")]).is_err());
    }
}
