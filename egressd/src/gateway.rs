//! What all of a deployment's links share.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use crate::policy::normal_name;
use crate::tls::{GuestTls, UpstreamTls};
use crate::{Access, Authority, Error, Link, Saved, Settings, runtime};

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
    /// The link runs on the current tokio runtime, which must have I/O and time enabled. A current-thread runtime
    /// stands still during any blocking call, such as one that waits for the guest. So its links run on one thread
    /// that this crate starts for the whole process.
    ///
    /// `saved` is the default for a new guest, or what [`Link::save`] gave for a guest that is now restored. A
    /// restored guest's old connections are reset, even those on which it only waits.
    pub fn attach(&self, id: &str, socket: OwnedFd, access: Access, saved: Saved) -> io::Result<Link> {
        let runtime = runtime::for_links()?;
        let _context = runtime.enter();
        self.attach_here(id, socket, access, saved)
    }

    /// Like [`attach`](Self::attach), on the current runtime of any kind, so that a fuzzer's runs repeat.
    #[doc(hidden)]
    pub fn attach_here(&self, id: &str, socket: OwnedFd, access: Access, saved: Saved) -> io::Result<Link> {
        Link::start(self.clone(), id, socket, access, saved)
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
