//! The secret that all nodes share, and the keys that are derived from it.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::{Error, Result};

const MIN_LENGTH: usize = 32;
/// What precedes the seed in an Ed25519 key's PKCS #8 form (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Encrypts the ledger, and authenticates nodes to one another.
#[derive(Clone)]
pub struct SharedKey {
    sealing_key: LessSafeKey,
    /// The Ed25519 seed of the cluster's certificate authority.
    authority_seed: [u8; 32],
}

/// One node's TLS settings, for the connections that it accepts and for those that it makes.
pub(crate) struct TlsConfigs {
    pub server: ServerConfig,
    pub client: ClientConfig,
}

impl SharedKey {
    /// Derives the keys from `text`, which must have at least 32 characters and should be random.
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.len() < MIN_LENGTH {
            return Err(Error::Invalid(format!("it must have at least {MIN_LENGTH} random characters")));
        }
        let derive = |purpose| blake3::derive_key(purpose, text.as_bytes());
        let sealing_key = UnboundKey::new(&CHACHA20_POLY1305, &derive("sandboxd 1 ledger"))
            .expect("BLAKE3 derives the 32 bytes that ChaCha20 takes");
        Ok(Self { sealing_key: LessSafeKey::new(sealing_key), authority_seed: derive("sandboxd 1 mesh") })
    }

    /// Encrypts `bytes`. [`open`](Self::open) decrypts the result only if given the same `name`.
    pub(crate) fn seal(&self, name: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let nonce = crate::random::<NONCE_LEN>();
        self.sealing_key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes)
            .ok()?;
        Some([&nonce[..], &bytes].concat())
    }

    pub(crate) fn open(&self, name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, ciphertext) = sealed.split_first_chunk()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut bytes = ciphertext.to_vec();
        let plaintext = self.sealing_key.open_in_place(nonce, Aad::from(name), &mut bytes).ok()?;
        Some(plaintext.to_vec())
    }

    /// Mutual TLS for the node called `host`. Both ends trust only the authority that is derived from this key.
    pub(crate) fn tls(&self, host: String) -> Result<TlsConfigs, Box<dyn std::error::Error>> {
        let pkcs8 = [PKCS8_PREFIX, &self.authority_seed].concat();
        let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8.into(), &PKCS_ED25519)?;
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "sandboxd cluster");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&authority_key)?.der().clone())?;
        let roots = Arc::new(roots);

        let node_key = KeyPair::generate()?;
        let issuer = Issuer::new(authority, authority_key);
        let certificate = CertificateParams::new([host])?.signed_by(&node_key, &issuer)?;
        let chain = vec![certificate.der().clone()];
        let private_key = PrivateKeyDer::Pkcs8(node_key.serialize_der().into());

        let provider = crate::install_crypto_provider();
        let versions = [&rustls::version::TLS13];
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), Arc::clone(&provider));
        let server = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(chain.clone(), private_key.clone_key())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, private_key)?;
        Ok(TlsConfigs { server, client })
    }
}
