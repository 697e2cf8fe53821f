//! Pulls from a registry, by OCI's distribution spec.
//!
//! It is written on a plain HTTP client, so that a daemon can vet every address that a tenant's image, its
//! token service or a redirect leads to.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oci_spec::distribution::Reference;
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Body};

use crate::digest::Digest;
use crate::manifest::{self, read_document};
use crate::{Credentials, Error, Result, refuse};

const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(60);
const LONGEST_CALL: Duration = Duration::from_secs(3600);

type Vet = dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync;

/// How registries are reached. The default has no credentials.
#[derive(Clone, Default)]
pub struct Access {
    credentials: Option<Credentials>,
    docker_config: Option<PathBuf>,
    vet: Option<Arc<Vet>>,
    pub(crate) reserve: u64,
}

impl Access {
    /// With the logins in Docker's config file, and the proxy that the environment names.
    pub fn of_this_user() -> Self {
        Self { docker_config: Some(Credentials::docker_config()), ..Self::default() }
    }

    /// Logs in with these, if the registry asks.
    #[must_use]
    pub fn credentials(self, credentials: Option<Credentials>) -> Self {
        Self { credentials, ..self }
    }

    /// Gives up when the disk that is written to has fewer bytes free.
    #[must_use]
    pub fn keeping_free(self, reserve: u64) -> Self {
        Self { reserve, ..self }
    }

    /// Dials only the addresses that `vet` gives for a host and a port, and uses no proxy.
    #[must_use]
    pub fn vetted(
        self,
        vet: impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { vet: Some(Arc::new(vet)), ..self }
    }
}

struct Vetted(Arc<Vet>);

impl std::fmt::Debug for Vetted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Vetted")
    }
}

impl Resolver for Vetted {
    fn resolve(
        &self,
        uri: &Uri,
        _: &ureq::config::Config,
        _: NextTimeout,
    ) -> std::result::Result<ResolvedSocketAddrs, ureq::Error> {
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("http") { 80 } else { 443 });
        let mut addresses = self.empty();
        let found = self.0(uri.host().unwrap_or_default().trim_matches(['[', ']']), port)?;
        found.into_iter().take(8).for_each(|address| addresses.push(address));
        Ok(addresses)
    }
}

/// Whether another attempt might do better.
enum Failure {
    Passing(Error),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        let why = Error(format!("cannot reach the registry: {error}"));
        match error {
            ureq::Error::Io(error) if is_lasting(&error) => Self::Lasting(why),
            ureq::Error::Io(_) | ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed => {
                Self::Passing(why)
            }
            _ => Self::Lasting(why),
        }
    }
}

/// A refusal by the vet, or by TLS.
fn is_lasting(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidData)
}

type Attempt<T> = std::result::Result<T, Failure>;

fn with_retries<T>(mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
    let mut number = 0;
    loop {
        number += 1;
        match attempt() {
            Ok(done) => return Ok(done),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Passing(error)) if number == ATTEMPTS => {
                return refuse(format!("{error} (tried {ATTEMPTS} times)"));
            }
            Err(Failure::Passing(_)) => std::thread::sleep(FIRST_PAUSE * (1 << (number - 1))),
        }
    }
}

pub(crate) struct Registry {
    pub reference: Reference,
    access: Access,
    agent: Agent,
    /// As with Docker, a registry on loopback may speak plain HTTP.
    on_loopback: bool,
    scheme: Cell<&'static str>,
    authorization: RefCell<Option<String>>,
}

impl Registry {
    pub(crate) fn new(reference: Reference, access: Access) -> Result<Self> {
        let host = reference.resolve_registry();
        let host = host.rsplit_once(':').map_or(host, |(host, _)| host);
        let on_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = RootCerts::from(roots.iter().map(|der| Certificate::from_der(der).to_owned()));
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider);
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(!on_loopback)
            .http_status_as_error(false)
            .user_agent("sandboxd")
            .timeout_connect(Some(SILENCE))
            .timeout_per_read(Some(SILENCE))
            .timeout_per_call(Some(LONGEST_CALL));
        // It looks at the host alone, which on loopback says nothing.
        if !on_loopback {
            config = config.redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost);
        }
        if on_loopback || access.vet.is_some() {
            config = config.proxy(None);
        }
        let agent = match access.vet.clone() {
            Some(vet) => Agent::with_parts(config.build(), DefaultConnector::new(), Vetted(vet)),
            None => config.build().new_agent(),
        };
        Ok(Self {
            reference,
            access,
            agent,
            on_loopback,
            scheme: Cell::new("https"),
            authorization: RefCell::default(),
        })
    }

    /// `kind` is `manifests` or `blobs`.
    pub(crate) fn document(&self, kind: &str, name: &str) -> Result<Vec<u8>> {
        with_retries(|| {
            read_document(self.get(kind, name, 0)?.into_body().into_reader()).map_err(Failure::Passing)
        })
    }

    /// Each attempt goes on where the last one broke off.
    pub(crate) fn download(
        &self,
        digest: &Digest,
        size: u64,
        file: &File,
        progress: &dyn Fn(u64) -> io::Result<()>,
    ) -> Result<()> {
        let (mut done, mut buffer) = (0, vec![0; 256 << 10]);
        with_retries(|| {
            let response = self.get("blobs", &digest.to_string(), done)?;
            if response.status() != 206 {
                done = 0;
            }
            let mut body = response.into_body().into_reader().take(size - done);
            while let Ok(length @ 1..) = body.read(&mut buffer) {
                file.write_all_at(&buffer[..length], done).map_err(Error::from)?;
                done += length as u64;
                progress(done).map_err(Error::from)?;
            }
            let cut = || Error(format!("the download was interrupted after {done} of {size} bytes"));
            if done == size { Ok(()) } else { Err(Failure::Passing(cut())) }
        })
    }

    fn get(&self, kind: &str, name: &str, from: u64) -> Attempt<Response<Body>> {
        let (host, repository) = (self.reference.resolve_registry(), self.reference.repository());
        let send = || {
            let url = format!("{}://{host}/v2/{repository}/{kind}/{name}", self.scheme.get());
            let mut request = self.agent.get(url).header("accept", ACCEPT);
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            // A redirect to another host does not carry it on.
            self.authorization
                .borrow()
                .iter()
                .fold(request, |it, value| it.header("authorization", value))
                .call()
        };
        let mut response = match send() {
            Err(_) if self.on_loopback && self.scheme.replace("http") == "https" => {
                send().inspect_err(|_| self.scheme.set("https"))?
            }
            response => response?,
        };
        // Another host that we were sent to must not get to name where the password goes.
        let is_own = ureq::ResponseExt::get_uri(&response).authority().is_some_and(|asked| asked == host);
        if response.status() == 401 && is_own {
            let challenges =
                response.headers().get_all("www-authenticate").iter().flat_map(|value| value.to_str());
            let challenge = challenges.max_by_key(|it| it.trim().to_ascii_lowercase().starts_with("bearer"));
            self.authorization.replace(self.log_in(challenge.unwrap_or_default())?);
            response = send()?;
        }
        successful(response)
    }

    fn log_in(&self, challenge: &str) -> Attempt<Option<String>> {
        let hosts = [self.reference.registry(), self.reference.resolve_registry()];
        let credentials = match (&self.access.credentials, &self.access.docker_config) {
            (None, Some(path)) => Credentials::look_up(path, hosts)?,
            (given, _) => given.clone(),
        };
        let basic = credentials.as_ref().map(Credentials::header);
        let (scheme, parameters) = challenge.trim().split_once(' ').unwrap_or_default();
        let Some(realm) = parameter(parameters, "realm").filter(|_| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(basic);
        };
        let scope = format!("repository:{}:pull", self.reference.repository());
        let asked = [("scope", &*scope)]
            .into_iter()
            .chain(parameter(parameters, "service").map(|it| ("service", it)));
        let response = match credentials.as_ref().and_then(Credentials::refresh_token) {
            Some(token) => {
                let grant =
                    [("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "sandboxd")];
                self.agent.post(realm).send_form(asked.chain(grant))?
            }
            None => {
                let request = self.agent.get(realm).query_pairs(asked);
                basic.iter().fold(request, |it, value| it.header("authorization", value)).call()?
            }
        };
        let bytes =
            read_document(successful(response)?.into_body().into_reader()).map_err(Failure::Passing)?;
        let answer: Value = manifest::parse("the registry's token", &bytes)?;
        Ok(answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }
}

/// A challenge's value, which may be quoted and then may hold commas.
fn parameter<'a>(mut rest: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (name, after) = rest.split_once('=')?;
        let value;
        (value, rest) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        if name.trim_matches([',', ' ']).eq_ignore_ascii_case(wanted) {
            return Some(value.trim());
        }
    }
}

fn successful(response: Response<Body>) -> Attempt<Response<Body>> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = read_document(response.into_body().into_reader()).unwrap_or_default();
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let words = body["errors"][0]["message"]
        .as_str()
        .map(|words| format!(", {}", crate::quoted(words)))
        .unwrap_or_default();
    let advice = match status.as_u16() {
        401 | 403 => "; check the name and the credentials, as from `docker login`",
        404 => "; check the name and the tag",
        _ => "",
    };
    let error = Error(format!("the registry answered {status}{words}{advice}"));
    Err(if status.is_server_error() || status == 429 {
        Failure::Passing(error)
    } else {
        Failure::Lasting(error)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_challenge_is_read_past_commas_in_quotes() {
        let text = r#"scope="a:pull,realm=x", Realm="https://example.com/t?a=b",service=registry"#;
        assert_eq!(super::parameter(text, "realm"), Some("https://example.com/t?a=b"));
        assert_eq!(super::parameter(text, "service"), Some("registry"));
        assert_eq!(super::parameter(text, "error"), None);
    }
}
