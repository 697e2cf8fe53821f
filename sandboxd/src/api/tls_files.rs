//! The certificate of `--tls-cert`, which is read again when its files change.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::lock;

/// A handshake reads the files again if they were last read this long ago.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct TlsFiles {
    certificate: PathBuf,
    key: PathBuf,
    loaded: Mutex<Loaded>,
}

#[derive(Debug)]
struct Loaded {
    /// The last pair that could be used.
    pair: Arc<CertifiedKey>,
    checked: Instant,
    /// Why the files could not be used at the last check. Each cause is logged once.
    failure: Option<String>,
}

impl TlsFiles {
    pub(super) fn open(certificate: &Path, key: &Path) -> Result<Self, String> {
        let loaded =
            Loaded { pair: Arc::new(read_pair(certificate, key)?), checked: Instant::now(), failure: None };
        Ok(Self { certificate: certificate.into(), key: key.into(), loaded: Mutex::new(loaded) })
    }

    /// A renewal replaces one file before the other, so files that do not fit together leave the last pair in use.
    fn reload(&self) {
        let outcome = read_pair(&self.certificate, &self.key);
        let mut loaded = lock(&self.loaded);
        match outcome {
            Ok(pair) => {
                if pair.cert != loaded.pair.cert {
                    tracing::info!(file = %self.certificate.display(), "serving a new TLS certificate");
                }
                loaded.pair = Arc::new(pair);
                loaded.failure = None;
            }
            Err(error) => {
                if loaded.failure.as_ref() != Some(&error) {
                    tracing::warn!(error, "the last TLS certificate stays in use");
                }
                loaded.failure = Some(error);
            }
        }
    }

    /// True for one caller in each interval.
    fn take_turn_to_check(&self) -> bool {
        let mut loaded = lock(&self.loaded);
        let is_due = loaded.checked.elapsed() >= CHECK_INTERVAL;
        if is_due {
            loaded.checked = Instant::now();
        }
        is_due
    }
}

impl ResolvesServerCert for TlsFiles {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if self.take_turn_to_check() {
            self.reload();
        }
        Some(Arc::clone(&lock(&self.loaded).pair))
    }
}

fn read_pair(certificate: &Path, key: &Path) -> Result<CertifiedKey, String> {
    let chain_pem = fs::read(certificate).map_err(|error| unusable(certificate, error))?;
    let chain: Result<_, _> = CertificateDer::pem_slice_iter(&chain_pem).collect();
    let chain = chain.map_err(|error| unusable(certificate, error))?;
    let private_key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, error))?;
    CertifiedKey::from_der(chain, private_key, &egressd::flags::cryptography())
        .map_err(|error| unusable(certificate, error))
}

fn unusable(path: &Path, error: impl Display) -> String {
    format!("cannot use {} for TLS: {error}", path.display())
}
