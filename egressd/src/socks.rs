//! A sandbox's own SOCKS5 proxy. A tenant chooses the proxy, so the operator's ceiling and guard apply to its address.

use std::sync::Arc;
use std::{fmt, io};

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::sync::Semaphore;
use tokio_rustls::TlsConnector;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

use crate::flow::dial::{Dialler, Duplex, Failure};
use crate::policy::{Query, Use, split_port, typed_name};
use crate::{Error, Gateway, tls};

/// RFC 1929's limit on a user's name, and on a password.
const MAX_LOGIN_BYTES: usize = 255;
const MAX_AUTHORITY_BYTES: usize = 8192;

/// A SOCKS5 proxy. No error, log or guest is shown its login.
pub struct Socks5 {
    /// The connection to the proxy itself.
    query: Query,
    login: Option<Login>,
    tls: Option<Tls>,
}

struct Login {
    user: String,
    password: String,
}

struct Tls {
    server_name: ServerName<'static>,
    /// `None` to trust what the gateway trusts.
    config: Option<ClientConfig>,
}

fn invalid(advice: &str) -> Error {
    Error::Invalid { what: "egress proxy".into(), advice: advice.into() }
}

impl Socks5 {
    /// `address` is `HOST:PORT`.
    pub fn new(address: &str) -> Result<Self, Error> {
        let malformed = || invalid("write its address as HOST:PORT, such as proxy.example.com:1080");
        let Some((host, Some(port))) = split_port(address.trim()) else { return Err(malformed()) };
        let address = host.parse().ok();
        let name = match address {
            Some(_) => None,
            None => Some(typed_name(host).ok_or_else(malformed)?),
        };
        let query = Query { name, claimed: None, address, port, usage: Use::Stream };
        Ok(Self { query, login: None, tls: None })
    }

    /// Logs in to the proxy.
    pub fn login(self, user: &str, password: &str) -> Result<Self, Error> {
        let fits = |text: &str| (1..=MAX_LOGIN_BYTES).contains(&text.len());
        if !fits(user) || !fits(password) {
            return Err(invalid("give it both a user's name and a password, each of 1 to 255 bytes"));
        }
        Ok(Self { login: Some(Login { user: user.into(), password: password.into() }), ..self })
    }

    /// Speaks TLS to the proxy. `authorities`, in PEM, replace the system's.
    pub fn tls(self, server_name: Option<&str>, authorities: Option<&str>) -> Result<Self, Error> {
        let server_name = server_name.map_or_else(|| self.query.host(), |name| name.trim().to_owned());
        let server_name =
            server_name.try_into().map_err(|_| invalid("its server name must be a host's name"))?;
        let config = authorities.map(trusting_only).transpose()?;
        Ok(Self { tls: Some(Tls { server_name, config }), ..self })
    }

    /// Fails if `gateway` would not dial the proxy. Nothing is sent to the proxy.
    pub async fn vet(&self, gateway: &Gateway) -> io::Result<()> {
        let permits = gateway.settings().resolver.new_permits();
        let check = |query: &Query| gateway.settings().check_ceiling(query);
        let dialler = Dialler { gateway, permits: &permits, query: &self.query, check: Some(&check) };
        self.check_server_name(gateway)?;
        if dialler.check_unresolved_name()? {
            return Ok(());
        }
        match dialler.allowed_targets().await {
            // What a name means in the operator's network is not for a tenant to learn.
            Err(Failure::Denied(_)) if self.query.name.is_some() => {
                Err(io::Error::other("it is private, the daemon's own, or beyond the operator's ceiling"))
            }
            outcome => Ok(outcome.map(|_| ())?),
        }
    }

    /// A front end may route by the name in a TLS handshake, so that name must be within the ceiling too.
    fn check_server_name(&self, gateway: &Gateway) -> Result<(), Failure> {
        let Some(Tls { server_name: ServerName::DnsName(name), .. }) = &self.tls else { return Ok(()) };
        let query = Query { name: typed_name(name.as_ref()), ..self.query.clone() };
        gateway.settings().check_ceiling(&query).map_err(Failure::Denied)
    }

    /// Returns a stream that leads to `target`.
    pub(crate) async fn open(
        &self,
        gateway: &Gateway,
        permits: &Arc<Semaphore>,
        target: TargetAddr<'_>,
    ) -> io::Result<Box<dyn Duplex>> {
        let stream = self.connect(gateway, permits).await?;
        let tunnel = match &self.login {
            Some(Login { user, password }) => {
                Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await
            }
            None => Socks5Stream::connect_with_socket(stream, target).await,
        };
        Ok(tunnel.map_err(io::Error::other)?.into_inner())
    }

    async fn connect(&self, gateway: &Gateway, permits: &Arc<Semaphore>) -> io::Result<Box<dyn Duplex>> {
        let check = |query: &Query| gateway.settings().check_ceiling(query);
        let dialler = Dialler { gateway, permits, query: &self.query, check: Some(&check) };
        self.check_server_name(gateway).map_err(without_address)?;
        dialler.check_unresolved_name().map_err(without_address)?;
        let (stream, _) = dialler.open().await.map_err(without_address)?;
        let Some(Tls { server_name, config }) = &self.tls else { return Ok(Box::new(stream)) };
        let mut config = match config {
            Some(config) => config.clone(),
            None => ClientConfig::clone(&*gateway.upstream_tls().config(false).await?),
        };
        config.alpn_protocols.clear();
        Ok(Box::new(TlsConnector::from(Arc::new(config)).connect(server_name.clone(), stream).await?))
    }
}

/// A guest may be shown the error, and is not to learn where the proxy is.
fn without_address(failure: Failure) -> io::Error {
    io::Error::other(match failure {
        Failure::Denied(_) => "the operator does not allow its address",
        Failure::Unreachable(_) => "it cannot be reached",
    })
}

fn trusting_only(pem: &str) -> Result<ClientConfig, Error> {
    let roots = tls::parse_roots(pem.as_bytes()).filter(|_| pem.len() <= MAX_AUTHORITY_BYTES);
    let roots = roots.ok_or_else(|| invalid("give its authorities in PEM form, in at most 8192 bytes"))?;
    tls::client_config(roots).map_err(|error| invalid(&error.to_string()))
}

impl fmt::Debug for Socks5 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socks5").field("host", &self.query.host()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Authority, Policy, Settings};

    async fn vet(settings: Settings, address: &str) -> Result<(), String> {
        vet_proxy(settings, Socks5::new(address).unwrap()).await
    }

    async fn vet_proxy(settings: Settings, proxy: Socks5) -> Result<(), String> {
        let settings = settings.resolve("inner.test", [10, 0, 0, 1]).resolve("outer.test", [11, 0, 0, 8]);
        let gateway = Gateway::new(Authority::generate().unwrap(), settings).unwrap();
        proxy.vet(&gateway).await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_proxy_is_neither_private_nor_beyond_the_ceiling() {
        for address in ["127.0.0.1:1080", "[::1]:1080", "169.254.169.254:80", "Inner.Test:1080"] {
            assert!(vet(Settings::new(), address).await.unwrap_err().contains("private"), "{address}");
        }
        let allowing = |rule: &str| Settings::new().ceiling(Policy::default().allow(rule.parse().unwrap()));
        // The gateway cannot read what passes through a proxy, so a rule for HTTP is not enough.
        assert!(vet(allowing("outer.test:1080"), "outer.test:1080").await.unwrap_err().contains("ceiling"));
        let ceiling = || allowing("tcp://outer.test:1080");
        assert_eq!(vet(ceiling(), " outer.test:1080 ").await, Ok(()));
        for address in ["outer.test:1081", "11.0.0.9:1080"] {
            assert!(vet(ceiling(), address).await.unwrap_err().contains("ceiling"), "{address}");
        }
        let named = |name| Socks5::new("outer.test:1080").unwrap().tls(name, None).unwrap();
        assert_eq!(vet_proxy(ceiling(), named(None)).await, Ok(()));
        assert!(vet_proxy(ceiling(), named(Some("other.test"))).await.unwrap_err().contains("ceiling"));
        assert!(!vet(Settings::new(), "inner.test:1080").await.unwrap_err().contains("10.0.0.1"));
    }

    #[test]
    fn malformed_settings_are_refused() {
        for address in ["", "proxy.test", "socks5://proxy.test:1080", "a b:1", "proxy.test:0"] {
            assert!(Socks5::new(address).is_err(), "{address}");
        }
        let proxy = || Socks5::new("proxy.test:1080").unwrap();
        assert!(proxy().login("", "password").is_err());
        assert!(proxy().login("user", &"p".repeat(256)).is_err());
        assert!(proxy().tls(Some("a b"), None).is_err());
        assert!(proxy().tls(None, Some("not PEM")).is_err());
    }
}
