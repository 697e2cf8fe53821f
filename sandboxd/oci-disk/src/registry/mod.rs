//! Pulls from a registry, by OCI's distribution spec.
//!
//! It is written on a plain HTTP client, so that a daemon can vet every address that a tenant's image, its
//! token service or a redirect leads to.

mod access;
mod credentials;
mod http;
mod mirror;
mod proxy;
mod relay;
mod retry;
mod runtime;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, RANGE, WWW_AUTHENTICATE};
use reqwest::{Method, StatusCode};
use serde::Deserialize;

pub use self::access::{Access, MIRROR_VARIABLE};
pub use self::credentials::Credentials;
use self::http::{Http, Request, Response};
pub use self::mirror::Mirror;
use self::retry::{Attempt, Failure, with_retries};
use crate::digest::Digest;
use crate::manifest::{self, read_document};
use crate::{Error, Result, quoted};

const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

/// The two kinds of content that a registry serves.
#[derive(Clone, Copy)]
pub(crate) enum Endpoint {
    Manifests,
    Blobs,
}

/// A token service sets either field.
#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
}

#[derive(Default, Deserialize)]
struct ErrorAnswer {
    errors: Vec<ErrorEntry>,
}

#[derive(Deserialize)]
struct ErrorEntry {
    message: Option<String>,
}

/// One repository of one registry.
pub(crate) struct Registry {
    pub reference: Reference,
    access: Access,
    http: Http,
    /// As with Docker, a registry on loopback may speak plain HTTP.
    on_loopback: bool,
    scheme: Cell<&'static str>,
    /// The `Authorization` header that the last login gave.
    authorization: RefCell<Option<String>>,
    /// Whether the last request failed for the registry's rate limit.
    pub is_rate_limited: Cell<bool>,
}

impl Registry {
    pub(crate) fn new(named: &Reference, access: Access) -> Result<Self> {
        let reference = match &access.mirror {
            Some(mirror) if access.credentials.is_none() => mirror.rename(named.clone())?,
            _ => named.clone(),
        };
        let dial = access.dial_mirror.as_ref().filter(|_| reference != *named).or(access.dial.as_ref());
        let authority = reference.resolve_registry();
        let host = authority.rsplit_once(':').map_or(authority, |(host, _port)| host);
        let on_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let http = Http::new(on_loopback, dial.cloned())?;
        Ok(Self {
            reference,
            access,
            http,
            on_loopback,
            scheme: Cell::new("https"),
            authorization: RefCell::default(),
            is_rate_limited: Cell::new(false),
        })
    }

    /// The tag or the digest of the image's first manifest.
    pub(crate) fn manifest_name(&self) -> &str {
        self.reference.digest().or(self.reference.tag()).unwrap_or("latest")
    }

    /// That manifest's digest, if the registry tells it in answer to a HEAD, which Docker Hub does not count as a pull.
    pub(crate) fn manifest_digest(&self) -> Option<String> {
        let response = self.ask(Method::HEAD, Endpoint::Manifests, self.manifest_name(), 0).ok()?;
        Some(response.headers.get("docker-content-digest")?.to_str().ok()?.to_owned())
    }

    /// Fetches a manifest or a config. `name` is a tag or a digest.
    pub(crate) fn document(&self, endpoint: Endpoint, name: &str) -> Result<Vec<u8>> {
        with_retries(|| {
            let response = self.ask(Method::GET, endpoint, name, 0)?;
            read_document(response).map_err(Failure::Transient)
        })
    }

    /// Fetches a layer into `file`. Each attempt resumes where the last one broke off.
    pub(crate) fn download(
        &self,
        digest: &Digest,
        size: u64,
        file: &File,
        progress: &dyn Fn(u64) -> io::Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        let mut buffer = vec![0; 256 << 10];
        with_retries(|| {
            let response = self.ask(Method::GET, Endpoint::Blobs, &digest.to_string(), done)?;
            if response.status != StatusCode::PARTIAL_CONTENT {
                done = 0;
            }
            let mut body = response.take(size - done);
            while let Ok(length @ 1..) = body.read(&mut buffer) {
                file.write_all_at(&buffer[..length], done).map_err(Error::from)?;
                done += length as u64;
                progress(done).map_err(Error::from)?;
            }
            if done < size {
                let why = format!("the download was interrupted after {done} of {size} bytes");
                return Err(Failure::Transient(Error(why)));
            }
            Ok(())
        })
    }

    /// Asks for the bytes from `offset` on, and logs in if the registry wants that.
    fn ask(&self, method: Method, endpoint: Endpoint, name: &str, offset: u64) -> Attempt<Response<'_>> {
        let request = || {
            let mut request = self.request(endpoint, name, offset)?;
            request.method = method.clone();
            Result::Ok(request)
        };
        self.is_rate_limited.set(false);
        let mut response = match self.http.send(request()?) {
            Ok(response) => response,
            Err(_) if self.on_loopback && self.scheme.get() == "https" => {
                self.scheme.set("http");
                self.http.send(request()?).inspect_err(|_| self.scheme.set("https"))?
            }
            Err(failure) => return Err(failure),
        };
        // A host that we were redirected to must not get to name where the password goes.
        let is_from_registry = response.url.authority() == request()?.url.authority();
        if response.status == StatusCode::UNAUTHORIZED && is_from_registry {
            let authorization = self.log_in(challenge(&response.headers))?;
            self.authorization.replace(authorization);
            response = self.http.send(request()?)?;
        }
        self.check_status(response)
    }

    fn check_status<'a>(&self, response: Response<'a>) -> Attempt<Response<'a>> {
        self.is_rate_limited.set(response.status == StatusCode::TOO_MANY_REQUESTS);
        check_status(response)
    }

    fn request(&self, endpoint: Endpoint, name: &str, offset: u64) -> Result<Request> {
        let scheme = self.scheme.get();
        let host = self.reference.resolve_registry();
        let repository = self.reference.repository();
        let endpoint = match endpoint {
            Endpoint::Manifests => "manifests",
            Endpoint::Blobs => "blobs",
        };
        let mut request = Request::to(&format!("{scheme}://{host}/v2/{repository}/{endpoint}/{name}"))?;
        request.set_header(ACCEPT, MEDIA_TYPES)?;
        if offset > 0 {
            request.set_header(RANGE, &format!("bytes={offset}-"))?;
        }
        if let Some(authorization) = &*self.authorization.borrow() {
            request.set_header(AUTHORIZATION, authorization)?;
        }
        Ok(request)
    }

    fn credentials(&self) -> Result<Option<Credentials>> {
        match (&self.access.credentials, &self.access.docker_config) {
            (Some(given), _) => Ok(Some(given.clone())),
            (None, Some(path)) => {
                Credentials::look_up(path, [self.reference.registry(), self.reference.resolve_registry()])
            }
            (None, None) => Ok(None),
        }
    }

    /// Returns the `Authorization` header that answers a `WWW-Authenticate` challenge.
    fn log_in(&self, challenge: &str) -> Attempt<Option<String>> {
        let credentials = self.credentials()?;
        let basic = credentials.as_ref().map(Credentials::basic_header);
        let (scheme, parameters) = challenge.trim().split_once(' ').unwrap_or_default();
        let realm = match parameter(parameters, "realm") {
            Some(realm) if scheme.eq_ignore_ascii_case("bearer") => realm,
            _ => return Ok(basic),
        };

        let scope = format!("repository:{}:pull", self.reference.repository());
        let mut fields = vec![("scope", scope.as_str())];
        if let Some(service) = parameter(parameters, "service") {
            fields.push(("service", service));
        }
        let mut request = Request::to(realm)?;
        if let Some(token) = credentials.as_ref().and_then(Credentials::refresh_token) {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "sandboxd"),
            ]);
            request.set_form(&fields);
        } else {
            request.url.query_pairs_mut().extend_pairs(fields);
            if let Some(basic) = &basic {
                request.set_header(AUTHORIZATION, basic)?;
            }
        }

        let response = self.check_status(self.http.send(request)?)?;
        let bytes = read_document(response).map_err(Failure::Transient)?;
        let answer: TokenAnswer = manifest::parse("the registry's token", &bytes)?;
        Ok(answer.token.or(answer.access_token).map(|token| format!("Bearer {token}")))
    }
}

/// Of several challenges, the one for a bearer token is preferred.
fn challenge(headers: &HeaderMap) -> &str {
    let challenges = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    let is_bearer = |challenge: &&str| challenge.trim().to_ascii_lowercase().starts_with("bearer");
    challenges.max_by_key(is_bearer).unwrap_or_default()
}

/// The value of a challenge's parameter, which may be quoted and then may hold commas.
fn parameter<'a>(mut parameters: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (name, after_name) = parameters.split_once('=')?;
        let (value, rest) = match after_name.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after_name.split_once(',').unwrap_or((after_name, "")),
        };
        if name.trim_matches([',', ' ']).eq_ignore_ascii_case(wanted) {
            return Some(value.trim());
        }
        parameters = rest;
    }
}

/// Turns any status but a success into an error, with the registry's own message.
fn check_status(response: Response<'_>) -> Attempt<Response<'_>> {
    let status = response.status;
    if status.is_success() {
        return Ok(response);
    }
    let body = read_document(response).unwrap_or_default();
    let answer: ErrorAnswer = serde_json::from_slice(&body).unwrap_or_default();
    let message = match answer.errors.first() {
        Some(ErrorEntry { message: Some(message) }) => format!(", {}", quoted(message)),
        _ => String::new(),
    };
    let advice = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            "; check the name and the credentials, as from `docker login`"
        }
        StatusCode::NOT_FOUND => "; check the name and the tag",
        _ => "",
    };
    let error = Error(format!("the registry answered {status}{message}{advice}"));
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        Err(Failure::Transient(error))
    } else {
        Err(Failure::Permanent(error))
    }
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
