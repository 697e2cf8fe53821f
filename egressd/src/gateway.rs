//! What all of a deployment's links share.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::sync::OnceCell;

use crate::authority::failed;
use crate::policy::{Path, Query, Use, normal_name};
use crate::settings::is_local;
use crate::{Access, Authority, Error, Link, Saved, Settings, lock};

const MAX_LEAVES: usize = 1024;
const LEAF_REUSE: Duration = Duration::from_secs(24 * 3600);

/// Serves any number of sandboxes. Clones are the same gateway.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    authority: Authority,
    settings: Settings,
    extra_roots: RootCertStore,
    /// Offering HTTP/1.1 alone, and offering HTTP/2 too.
    clients: OnceCell<[Arc<ClientConfig>; 2]>,
    leaves: Mutex<HashMap<String, (SystemTime, Arc<ServerConfig>)>>,
}

impl Gateway {
    /// Checks the settings. It needs no runtime, and reads the system's trust store only at first use.
    pub fn new(authority: Authority, settings: Settings) -> Result<Self, Error> {
        if let Some(name) = settings.fixed.keys().find(|name| normal_name(name).is_none()) {
            return Err(Error::invalid("name to resolve", name, "write one whole name, such as example.com"));
        }
        let mut extra_roots = RootCertStore::empty();
        for pem in &settings.upstream_cas {
            let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
            let (added, unusable) = extra_roots.add_parsable_certificates(certificates.unwrap_or_default());
            if added == 0 || unusable > 0 {
                let advice = "give one or more certificates in PEM form".into();
                return Err(Error::Invalid { what: "upstream CA".into(), advice });
            }
        }
        let (clients, leaves) = Default::default();
        Ok(Self(Arc::new(Shared { authority, settings, extra_roots, clients, leaves })))
    }

    /// The authority that guests must trust.
    pub fn authority(&self) -> &Authority {
        &self.0.authority
    }

    /// Serves one guest on a connected frame socket, until the link is dropped. Call it within a tokio
    /// runtime that has I/O and time enabled. `saved` is the default, or what [`Link::save`] gave for a guest that
    /// is now restored. Its old connections are then reset, even those on which it only waits.
    pub fn attach(&self, id: &str, socket: OwnedFd, access: Access, saved: Saved) -> io::Result<Link> {
        Link::start(self.clone(), id, socket, access, saved)
    }

    /// The addresses that the operator's settings let the host itself dial for a tenant. It blocks.
    #[doc(hidden)]
    pub fn vet(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let (settings, denied) =
            (self.settings(), |why| io::Error::new(io::ErrorKind::PermissionDenied, why));
        let (name, mut outcome) = (normal_name(host), Err(format!("{host} has no address")));
        for address in settings.look_up(name.as_deref().unwrap_or(host))? {
            let (target, usage) = (
                SocketAddr::new(address, port),
                Use::Request { tls: true, method: "GET".into(), path: Path::new("/v2/") },
            );
            let query = Query {
                name: name.clone(),
                claimed: None,
                address: Some(address.to_canonical()),
                port,
                usage,
            };
            let refusal =
                settings.ceiling.as_ref().map(|ceiling| ceiling.decide(&query)).filter(|it| !it.is_allowed());
            let verdict = refusal.map_or_else(
                || settings.guard(target, is_local),
                |it| Err(format!("the operator's ceiling: {it}")),
            );
            match (&mut outcome, verdict) {
                (Ok(usable), Ok(())) => Vec::push(usable, target),
                (Err(_), verdict) => outcome = verdict.map(|()| vec![target]),
                (Ok(_), Err(_)) => {}
            }
        }
        outcome.map_err(denied)
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn server_config(&self, name: &str) -> Result<Arc<ServerConfig>, Error> {
        if let Some((made, config)) = lock(&self.0.leaves).get(name)
            && made.elapsed().is_ok_and(|age| age < LEAF_REUSE)
        {
            return Ok(config.clone());
        }
        let (certificate, key) = self.0.authority.issue(name)?;
        let builder = ServerConfig::builder_with_provider(provider());
        let builder = builder.with_safe_default_protocol_versions().map_err(failed)?.with_no_client_auth();
        let mut config = builder.with_single_cert(vec![certificate], key).map_err(failed)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let (config, mut leaves) = (Arc::new(config), lock(&self.0.leaves));
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(name.to_owned(), (SystemTime::now(), config.clone()));
        Ok(config)
    }

    pub(crate) async fn client_config(&self, http2: bool) -> io::Result<Arc<ClientConfig>> {
        let load = async || {
            let mut roots = self.0.extra_roots.clone();
            roots.add_parsable_certificates(
                tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?.certs,
            );
            let builder = ClientConfig::builder_with_provider(provider());
            let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
            let mut old = builder.with_root_certificates(roots).with_no_client_auth();
            // A resumed session would tell the server that two sandboxes belong together.
            old.resumption = rustls::client::Resumption::disabled();
            old.alpn_protocols = vec![b"http/1.1".into()];
            let mut both = old.clone();
            both.alpn_protocols.insert(0, b"h2".into());
            io::Result::Ok([old, both].map(Arc::new))
        };
        Ok(self.0.clients.get_or_try_init(load).await?[usize::from(http2)].clone())
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gateway").field(self.settings()).finish()
    }
}
