//! The TLS configurations for both sides of an inspected connection, each made at first use.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use crate::authority::certificate_error;
use crate::{Authority, Error, lock};

const MAX_LEAVES: usize = 1024;
/// How long a leaf certificate is used before a new one is issued.
const LEAF_REUSE: Duration = Duration::from_secs(24 * 3600);

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// TLS with guests, to which the gateway is the server.
pub struct GuestTls {
    pub authority: Authority,
    leaves: Mutex<HashMap<String, Leaf>>,
}

struct Leaf {
    issued: SystemTime,
    config: Arc<ServerConfig>,
}

impl GuestTls {
    pub fn new(authority: Authority) -> Self {
        Self { authority, leaves: Mutex::default() }
    }

    /// A configuration that presents a certificate for `name`.
    pub fn config(&self, name: &str) -> Result<Arc<ServerConfig>, Error> {
        if let Some(leaf) = lock(&self.leaves).get(name)
            && leaf.issued.elapsed().is_ok_and(|age| age < LEAF_REUSE)
        {
            return Ok(leaf.config.clone());
        }
        let (certificate, key) = self.authority.issue(name)?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(certificate_error)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .map_err(certificate_error)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let config = Arc::new(config);

        let mut leaves = lock(&self.leaves);
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(name.to_owned(), Leaf { issued: SystemTime::now(), config: config.clone() });
        Ok(config)
    }
}

/// TLS with upstream servers, to which the gateway is the client.
pub struct UpstreamTls {
    extra_roots: RootCertStore,
    configs: OnceCell<ClientConfigs>,
}

struct ClientConfigs {
    http1_only: Arc<ClientConfig>,
    with_http2: Arc<ClientConfig>,
}

impl UpstreamTls {
    /// Trusts the certificates in `pem_files`, besides the system's.
    pub fn new(pem_files: &[Vec<u8>]) -> Result<Self, Error> {
        let mut extra_roots = RootCertStore::empty();
        for pem in pem_files {
            let Some(roots) = parse_roots(pem) else {
                let advice = "give one or more certificates in PEM form".into();
                return Err(Error::Invalid { what: "upstream CA".into(), advice });
            };
            extra_roots.extend(roots.roots);
        }
        Ok(Self { extra_roots, configs: OnceCell::new() })
    }

    pub async fn config(&self, offer_http2: bool) -> io::Result<Arc<ClientConfig>> {
        let configs = self.configs.get_or_try_init(|| self.load()).await?;
        Ok(if offer_http2 { configs.with_http2.clone() } else { configs.http1_only.clone() })
    }

    async fn load(&self) -> io::Result<ClientConfigs> {
        let system_roots = spawn_blocking(rustls_native_certs::load_native_certs).await?;
        let mut roots = self.extra_roots.clone();
        roots.add_parsable_certificates(system_roots.certs);
        let mut http1_only = client_config(roots).map_err(io::Error::other)?;
        http1_only.alpn_protocols = vec![b"http/1.1".into()];
        let mut with_http2 = http1_only.clone();
        with_http2.alpn_protocols.insert(0, b"h2".into());
        Ok(ClientConfigs { http1_only: Arc::new(http1_only), with_http2: Arc::new(with_http2) })
    }
}

/// `None` unless `pem` has a certificate, and each can be used.
pub fn parse_roots(pem: &[u8]) -> Option<RootCertStore> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok()?;
    let mut roots = RootCertStore::empty();
    let (added, unusable) = roots.add_parsable_certificates(certificates);
    (added > 0 && unusable == 0).then_some(roots)
}

pub fn client_config(roots: RootCertStore) -> Result<ClientConfig, rustls::Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    // A resumed session would tell the server that two sandboxes belong together.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}
