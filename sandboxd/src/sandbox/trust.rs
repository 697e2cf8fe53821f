//! Makes the programs of a guest that has just booted trust the gateway, beside the real authorities.

use std::sync::LazyLock;

use guest_kernel::Setup;
use pem::{EncodeConfig, LineEnding, Pem};

use super::Sandbox;
use super::start::SETUP_TIMEOUT;
use crate::{Command, Error};

/// Debian's and Alpine's bundle of authorities. Every guest gets one here.
pub(super) const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Red Hat's, SUSE's, and OpenSSL's own.
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];

/// A certificate in this directory stays in the bundle when `update-ca-certificates` runs.
pub(super) const OWN_CERTIFICATE: &str = "/usr/local/share/ca-certificates/sandboxd.crt";
/// The directories that do the same for Red Hat and SUSE, and the one from which Debian makes Java's store.
const OTHER_CERTIFICATE_DIRS: [&str; 3] =
    ["/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors", "/etc/ssl/certs"];

/// For the programs that bring their own list of authorities.
pub(super) const VARIABLES: [(&str, &str); 9] = [
    ("DENO_CERT", OWN_CERTIFICATE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("HEX_CACERTS_PATH", BUNDLE),
    ("HTTPLIB2_CA_CERTS", BUNDLE),
    ("NIX_SSL_CERT_FILE", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", OWN_CERTIFICATE),
    ("PIP_CERT", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("SSL_CERT_FILE", BUNDLE),
];

/// Below /etc, where Chromium, Chrome and Chrome for Testing look for policies.
const BROWSER_DIRS: [&str; 3] = ["chromium", "opt/chrome", "opt/chrome_for_testing"];
const ADD_TO_JAVA: &str = include_str!("add-to-java.sh");

const PEM_START: &str = "-----BEGIN CERTIFICATE-----";

/// The authorities that this host trusts, in PEM.
pub(crate) static HOST_BUNDLE: LazyLock<String> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs;
    let blocks: Vec<_> = certificates.iter().map(|der| Pem::new("CERTIFICATE", der.as_ref())).collect();
    pem::encode_many_config(&blocks, EncodeConfig::new().set_line_ending(LineEnding::LF))
});

impl Sandbox {
    /// For OpenSSL, and for all that reads [`VARIABLES`].
    pub(super) fn add_to_bundles(&self, certificate: &str) -> Result<(), Error> {
        let earlier = self.read_text(OWN_CERTIFICATE)?.unwrap_or_default();
        let bundle = self.read_text(BUNDLE)?.unwrap_or_default();
        // A build of the first release may have left a bundle that holds only a gateway's certificate.
        if !bundle.replace(earlier.trim(), "").contains(PEM_START) {
            self.apply_setup(Setup::new().write_file(BUNDLE, self.real_authorities()?))?;
        }
        // One at a time, as one may be a symlink to another.
        for path in [BUNDLE].into_iter().chain(OTHER_BUNDLES) {
            if self.read_text(path)?.is_some_and(|bundle| !bundle.contains(certificate)) {
                self.apply_setup(Setup::new().append_to_file(path, format!("\n{certificate}")))?;
            }
        }
        self.apply_setup(Setup::new().write_file(OWN_CERTIFICATE, certificate))
    }

    /// The image's own bundle, or else the host's.
    fn real_authorities(&self) -> Result<String, Error> {
        for path in OTHER_BUNDLES {
            if let Some(bundle) = self.read_text(path)?.filter(|bundle| bundle.contains(PEM_START)) {
                return Ok(bundle);
            }
        }
        Ok(HOST_BUNDLE.clone())
    }

    /// For the programs that a distribution has, or will have once they are installed.
    pub(super) fn add_to_other_stores(&self, certificate: &str) -> Result<(), Error> {
        let mut setup = Setup::new();
        for dir in OTHER_CERTIFICATE_DIRS {
            if self.has_file(dir)? {
                setup = setup.write_file(format!("{dir}/sandboxd.pem"), certificate);
            }
        }
        let encoded: String = certificate.lines().filter(|line| !line.starts_with('-')).collect();
        let policy = format!(r#"{{"CACertificates": ["{encoded}"]}}"#);
        for dir in BROWSER_DIRS {
            setup = setup.write_file(format!("/etc/{dir}/policies/managed/sandboxd.json"), policy.as_str());
        }
        self.apply_setup(setup)?;

        let alias = format!("sandboxd-{:.16}", crate::text::hash(certificate));
        let add_to_java = Command::new("/bin/sh").args(["-c", ADD_TO_JAVA, "sh", OWN_CERTIFICATE, &alias]);
        // An image with no shell, or with a broken Java, is still of use.
        let _ = self.call(Some(SETUP_TIMEOUT), |agent| add_to_java.user("0").current_dir("/").output(agent));
        Ok(())
    }
}
