//! What all of a deployment's links share.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use crate::policy::{Path, Query, Use, normal_name};
use crate::route::is_local;
use crate::tls::{GuestTls, UpstreamTls};
use crate::{Access, Authority, Error, Link, Saved, Settings};

/// Serves any number of sandboxes. Clones are the same gateway.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    settings: Settings,
    guest_tls: GuestTls,
    upstream_tls: UpstreamTls,
}

impl Gateway {
    /// Checks the settings. It needs no runtime, and reads the system's trust store and resolver
    /// configuration only at first use.
    pub fn new(authority: Authority, settings: Settings) -> Result<Self, Error> {
        if let Some(name) = settings.resolver.fixed.keys().find(|name| normal_name(name).is_none()) {
            return Err(Error::invalid("name to resolve", name, "write one whole name, such as example.com"));
        }
        let guest_tls = GuestTls::new(authority);
        let upstream_tls = UpstreamTls::new(&settings.upstream_cas)?;
        Ok(Self(Arc::new(Shared { settings, guest_tls, upstream_tls })))
    }

    /// The authority that guests must trust.
    pub fn authority(&self) -> &Authority {
        &self.0.guest_tls.authority
    }

    /// Serves one guest on a connected frame socket, until the link is dropped.
    ///
    /// The link runs on the current tokio runtime, which must have I/O and time enabled.
    ///
    /// `saved` is the default for a new guest, or what [`Link::save`] gave for a guest that is now restored. A
    /// restored guest's old connections are reset, even those on which it only waits.
    pub fn attach(&self, id: &str, socket: OwnedFd, access: Access, saved: Saved) -> io::Result<Link> {
        Link::start(self.clone(), id, socket, access, saved)
    }

    /// The addresses of `host` that the operator's settings let the host itself dial, to pull a tenant's image.
    /// It blocks, and any thread may call it.
    #[doc(hidden)]
    pub fn vet(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let name = normal_name(host);
        let addresses = self.settings().resolver.look_up_blocking(name.as_deref().unwrap_or(host))?;
        let mut allowed = Vec::new();
        let mut refusal = format!("{host} has no address");
        for address in addresses {
            let target = SocketAddr::new(address, port);
            match self.check_pull(name.clone(), target) {
                Ok(()) => allowed.push(target),
                Err(reason) => refusal = reason,
            }
        }
        if allowed.is_empty() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal));
        }
        Ok(allowed)
    }

    /// Checks an image pull by the first request that a registry gets.
    fn check_pull(&self, name: Option<String>, target: SocketAddr) -> Result<(), String> {
        if let Some(ceiling) = &self.settings().ceiling {
            let decision = ceiling.decide(&Query {
                name,
                claimed: None,
                address: Some(target.ip().to_canonical()),
                port: target.port(),
                usage: Use::Request { tls: true, method: "GET".into(), path: Path::new("/v2/") },
            });
            if !decision.is_allowed() {
                return Err(format!("the operator's ceiling: {decision}"));
            }
        }
        self.settings().guard(target, is_local)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn guest_tls(&self) -> &GuestTls {
        &self.0.guest_tls
    }

    pub(crate) fn upstream_tls(&self) -> &UpstreamTls {
        &self.0.upstream_tls
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gateway").field(self.settings()).finish()
    }
}
