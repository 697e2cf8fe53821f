//! What the caller decides about pulls: whose logins they use, and which addresses they may reach.

use std::io;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Credentials, Mirror};

/// Names the mirror for the pulls of this user.
pub const MIRROR_VARIABLE: &str = "SANDBOXD_REGISTRY_MIRROR";

/// Connects to a host and a port, if they may be reached.
pub(super) type Dial = dyn Fn(&str, u16) -> io::Result<TcpStream> + Send + Sync;

/// How registries are reached. The default has no credentials.
#[derive(Clone, Default)]
pub struct Access {
    pub(super) credentials: Option<Credentials>,
    pub(super) docker_config: Option<PathBuf>,
    pub(super) dial: Option<Arc<Dial>>,
    pub(super) mirror: Option<Mirror>,
    pub(super) dial_mirror: Option<Arc<Dial>>,
    /// The bytes that must stay free on the host's disk.
    pub(crate) reserve: u64,
}

impl Access {
    /// With the logins in Docker's config file, and the proxy and the mirror that the environment names.
    pub fn of_this_user() -> Self {
        let mirror = std::env::var(MIRROR_VARIABLE).ok().map(|text| Mirror::from(text.as_str()));
        Self { docker_config: Some(Credentials::docker_config()), mirror, ..Self::default() }
    }

    /// Uses the logins in this config file of Docker's, unless [`Self::credentials`] gives one.
    #[must_use]
    pub fn logins_from(self, docker_config: Option<PathBuf>) -> Self {
        Self { docker_config, ..self }
    }

    /// Pulls Docker Hub's images from `mirror`, unless [`Self::credentials`] gives a login, which is for Docker Hub.
    #[must_use]
    pub fn mirror(self, mirror: Mirror) -> Self {
        Self { mirror: Some(mirror), ..self }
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

    /// Has `dial` make the connection for every request and every redirect, and uses no proxy.
    ///
    /// A request that fails with `PermissionDenied` is not tried again.
    #[must_use]
    pub fn dialling(self, dial: impl Fn(&str, u16) -> io::Result<TcpStream> + Send + Sync + 'static) -> Self {
        Self { dial: Some(Arc::new(dial)), ..self }
    }

    /// Takes the place of [`Self::dialling`] in the pulls that [`Self::mirror`] has redirected, but not in one that
    /// names the mirror itself.
    #[must_use]
    pub fn dialling_for_mirror(
        self,
        dial: impl Fn(&str, u16) -> io::Result<TcpStream> + Send + Sync + 'static,
    ) -> Self {
        Self { dial_mirror: Some(Arc::new(dial)), ..self }
    }
}
