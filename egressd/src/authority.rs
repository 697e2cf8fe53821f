//! The certificate authority that guests trust.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, SerialNumber,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::{Duration, OffsetDateTime};

use crate::{Error, hex, random};

const FIRST_LINE: &str = "egressd authority 1\n";
const KEY_START: &str = "-----BEGIN PRIVATE KEY-----";

/// A deployment's certificate authority. Saved guests go on trusting it, so it must last.
#[derive(Clone)]
pub struct Authority {
    issuer: Arc<Issuer<'static, KeyPair>>,
    certificate: String,
}

impl Authority {
    #[doc(hidden)]
    pub const FILE: &str = "authority.pem";

    /// A new authority that lives only in memory.
    pub fn generate() -> Result<Self, Error> {
        let key = KeyPair::generate().map_err(certificate_error)?;
        let certificate = authority_params(&key).self_signed(&key).map_err(certificate_error)?.pem();
        Ok(Self { issuer: Arc::new(Issuer::new(authority_params(&key), key)), certificate })
    }

    /// Reads `authority.pem` in `dir`, and creates the file if it is absent. Processes that race get
    /// the same authority.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let dir = dir.as_ref();
        let path = dir.join(Self::FILE);
        let file_error = |source| Error::File { path: path.clone(), source };
        if !path.try_exists().map_err(file_error)? {
            let new = Self::generate()?;
            let text = [FIRST_LINE, &new.certificate, &new.issuer.key().serialize_pem()].concat();
            publish(dir, &text).map_err(file_error)?;
        }
        let bytes = fs::read(&path).map_err(file_error)?;
        str::from_utf8(&bytes).ok().and_then(Self::parse).ok_or_else(|| {
            let advice = "it is damaged or from a later release; restore it, or delete it if no saved sandbox \
                          needs to trust the gateway";
            Error::invalid("authority", &path.to_string_lossy(), advice)
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix(FIRST_LINE)?;
        let (certificate, key) = text.split_at(text.find(KEY_START)?);
        let key = KeyPair::from_pem(key).ok()?;
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?;
        // The certificate must be for this key.
        memchr::memmem::find(&der, key.public_key_raw())?;
        Some(Self {
            issuer: Arc::new(Issuer::new(authority_params(&key), key)),
            certificate: certificate.to_owned(),
        })
    }

    /// The certificate to add to a guest's trust store.
    pub fn certificate_pem(&self) -> &str {
        &self.certificate
    }

    /// A new leaf certificate for `name`, and its key.
    #[doc(hidden)]
    pub fn issue(&self, name: &str) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Error> {
        let key = KeyPair::generate().map_err(certificate_error)?;
        let now = OffsetDateTime::now_utc();
        let mut params = CertificateParams::new([name.to_owned()]).map_err(certificate_error)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "egressd");
        params.serial_number = Some(SerialNumber::from_slice(&random::<16>()?));
        // A guest's clock may be far off, and some clients refuse more than 398 days in all.
        params.not_before = now - Duration::days(180);
        params.not_after = now + Duration::days(180);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&key, &self.issuer).map_err(certificate_error)?;
        Ok((certificate.der().clone(), PrivateKeyDer::Pkcs8(key.serialize_der().into())))
    }
}

/// Part of the stored format: leaves name their issuer by what this derives from the key.
fn authority_params(key: &KeyPair) -> CertificateParams {
    let digest = ring::digest::digest(&ring::digest::SHA256, key.public_key_raw());
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, format!("egressd {}", hex(&digest.as_ref()[..8])));
    params.key_identifier_method = rcgen::KeyIdMethod::PreSpecified(digest.as_ref()[..20].to_vec());
    params.not_before = rcgen::date_time_ymd(2000, 1, 1);
    params.not_after = rcgen::date_time_ymd(2100, 1, 1);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn publish(dir: &Path, text: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let temporary =
        dir.join(format!(".{}.{}", Authority::FILE, hex(&random::<8>().map_err(io::Error::other)?)));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
    let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    // Unlike a rename, a hard link never replaces the file of a process that won the race.
    let linked = written.and_then(|()| fs::hard_link(&temporary, dir.join(Authority::FILE)));
    fs::remove_file(&temporary)?;
    match linked {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(dir)?.sync_all(),
    }
}

pub fn certificate_error(error: impl fmt::Display) -> Error {
    Error::Certificate(error.to_string())
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}
