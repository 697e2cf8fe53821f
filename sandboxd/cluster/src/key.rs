//! The one secret that all nodes hold, and what is derived from it.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::{Error, Result};

const LEAST_LENGTH: usize = 32;
/// What precedes the seed in an Ed25519 key's PKCS #8 form (RFC 8410).
const PKCS8_HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Seals the ledger, and lets nodes know one another.
#[derive(Clone)]
pub struct SharedKey {
    sealing: LessSafeKey,
    signing: [u8; 32],
}

impl SharedKey {
    /// From at least 32 characters, which should be random.
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let derive = |purpose| blake3::derive_key(purpose, text.as_bytes());
        let sealing = UnboundKey::new(&CHACHA20_POLY1305, &derive("sandboxd 1 ledger")).ok();
        let short = || Error::Invalid(format!("it must have at least {LEAST_LENGTH} random characters"));
        let sealing = sealing.filter(|_| text.len() >= LEAST_LENGTH).ok_or_else(short)?;
        Ok(Self { sealing: LessSafeKey::new(sealing), signing: derive("sandboxd 1 mesh") })
    }

    /// The result opens only under the same `name`.
    pub(crate) fn seal(&self, name: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let nonce = crate::random::<NONCE_LEN>();
        self.sealing
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes)
            .ok()?;
        Some([&nonce[..], &bytes].concat())
    }

    pub(crate) fn open(&self, name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk()?;
        let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*nonce), rest.to_vec());
        self.sealing.open_in_place(nonce, Aad::from(name), &mut bytes).ok().map(|plain| plain.to_vec())
    }

    /// Both ends of TLS for the node called `host`. Each trusts only an authority that is derived from this key.
    pub(crate) fn tls(
        &self,
        host: String,
    ) -> Result<(ServerConfig, ClientConfig), Box<dyn std::error::Error>> {
        let key = [PKCS8_HEAD, &self.signing].concat();
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&key.into(), &PKCS_ED25519)?;
        let (mut authority, mut roots) = (CertificateParams::default(), RootCertStore::empty());
        authority.distinguished_name.push(DnType::CommonName, "sandboxd cluster");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        roots.add(authority.self_signed(&key)?.der().clone())?;
        let (own, roots) = (KeyPair::generate()?, Arc::new(roots));
        let chain = vec![
            CertificateParams::new([host])?.signed_by(&own, &Issuer::new(authority, key))?.der().clone(),
        ];
        let secret = || PrivateKeyDer::Pkcs8(own.serialize_der().into());

        let (provider, versions) = (crate::cryptography(), [&rustls::version::TLS13]);
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), Arc::clone(&provider));
        let server = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain.clone(), secret())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, secret())?;
        Ok((server, client))
    }
}
