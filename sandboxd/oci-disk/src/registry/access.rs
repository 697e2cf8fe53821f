//! What the caller decides about pulls: whose logins they use, and which addresses they may reach.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use super::Credentials;

/// Gives the addresses that may be dialled for a host and a port.
pub(super) type Vet = dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync;

/// How registries are reached. The default has no credentials.
#[derive(Clone, Default)]
pub struct Access {
    pub(super) credentials: Option<Credentials>,
    pub(super) docker_config: Option<PathBuf>,
    pub(super) vet: Option<Arc<Vet>>,
    /// The bytes that must stay free on the host's disk.
    pub(crate) reserve: u64,
}

impl Access {
    /// With the logins in Docker's config file, and the proxy that the environment names.
    pub fn of_this_user() -> Self {
        Self { docker_config: Some(Credentials::docker_config()), ..Self::default() }
    }

    /// Logs in with `credentials`, if the registry asks for a login.
    #[must_use]
    pub fn credentials(self, credentials: Option<Credentials>) -> Self {
        Self { credentials, ..self }
    }

    /// Gives up when the host's disk has fewer than `reserve` bytes free.
    #[must_use]
    pub fn keeping_free(self, reserve: u64) -> Self {
        Self { reserve, ..self }
    }

    /// Dials only the addresses that `vet` gives for a host and a port, and uses no proxy.
    ///
    /// `vet` is asked before every request, also for a redirect and for a host that is an IP address. It may give
    /// another port, but no other address for such a host.
    #[must_use]
    pub fn vetted(
        self,
        vet: impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { vet: Some(Arc::new(vet)), ..self }
    }
}
