//! HTTPS for a domain and every name below it, with certificates from an authority of the daemon's own.

use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use egressd::Authority;
use rustls::pki_types::DnsName;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::ApiState;
use super::extract::Json;
use crate::daemon::{Kind, Result};
use crate::schema::host::TlsAuthority;

/// In the data directory. The authority is not the gateway's, which vouches for any name.
const AUTHORITY_DIR: &str = "tls";

#[derive(Debug)]
pub(crate) struct AutoTls {
    domain: String,
    authority: Authority,
}

impl AutoTls {
    pub(crate) fn open(data_dir: &Path, typed_domain: &str) -> std::result::Result<Self, String> {
        let domain = typed_domain.trim().trim_start_matches("*.").trim_end_matches('.').to_ascii_lowercase();
        if DnsName::try_from(domain.as_str()).is_err() {
            return Err(format!("--auto-tls takes a domain, such as localhost, and not {typed_domain:?}"));
        }
        let authority =
            Authority::open(data_dir.join(AUTHORITY_DIR)).map_err(|error| crate::text::explain(&error))?;
        Ok(Self { domain, authority })
    }

    fn covers(&self, name: &str) -> bool {
        name.strip_suffix(&self.domain).is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }
}

/// Each handshake gets a certificate for its exact name, since clients refuse a wildcard such as `*.localhost`.
impl ResolvesServerCert for AutoTls {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().filter(|name| self.covers(name))?;
        let (certificate, key) = self.authority.issue(name).ok()?;
        CertifiedKey::from_der(vec![certificate], key, &egressd::flags::cryptography()).ok().map(Arc::new)
    }
}

pub(super) async fn describe(State(api): ApiState) -> Result<Json<TlsAuthority>> {
    let tls =
        api.auto_tls.as_ref().ok_or_else(|| Kind::NotFound.because("the daemon runs without --auto-tls"))?;
    Ok(Json(TlsAuthority { domain: tls.domain.clone(), certificate: tls.authority.certificate_pem().into() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_domain_and_the_names_below_it_get_a_certificate() {
        let dir = tempfile::tempdir().unwrap();
        let tls = AutoTls::open(dir.path(), " *.Boxes.Test. ").unwrap();
        let names = ["boxes.test", "80-id.boxes.test", "sandboxes.test", "boxes.test.example.com"];
        assert_eq!(names.map(|name| tls.covers(name)), [true, true, false, false]);
        assert!(AutoTls::open(dir.path(), "https://boxes.test").is_err());
    }
}
