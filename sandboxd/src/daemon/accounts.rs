//! Tenants, their quotas, and the API keys that stand for them.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::refusal::{Kind, Result};
use super::store::Record;
use super::{Daemon, check_name, now};
use crate::files::write_private;
use crate::random;

/// Where the first start leaves its key for the local CLI.
pub(crate) const KEY_FILE: &str = "api-key";
pub(super) const FIRST_TENANT: &str = "default";
const FROM_ENVIRONMENT: &str = "environment";
const LEAST_KEY_LENGTH: usize = 8;
const MAX_KEYS: usize = 10_000;

/// The most that a tenant may have at once.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Quotas {
    /// In any state.
    pub sandboxes: u64,
    /// Of the sandboxes that are in memory.
    pub cpus: u64,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u64,
    pub snapshots: u64,
    pub secrets: u64,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { sandboxes: 10_000, cpus: 20_000, memory_mib: 16 << 20, snapshots: 10_000, secrets: 1000 }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tenant {
    pub name: String,
    pub quotas: Quotas,
}

impl Record for Tenant {
    const KIND: &'static str = "tenant";

    fn id(&self) -> &str {
        &self.name
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Key {
    /// Of the key itself, which is not kept.
    hash: String,
    pub id: String,
    pub tenant: String,
    /// May manage keys and the host, but sees only its own tenant's sandboxes.
    pub admin: bool,
    pub created: i64,
}

impl Record for Key {
    const KIND: &'static str = "key";

    #[expect(clippy::misnamed_getters, reason = "a key is looked up by its hash")]
    fn id(&self) -> &str {
        &self.hash
    }
}

fn hash(key: &str) -> String {
    blake3::hash(key.trim().as_bytes()).to_hex().to_string()
}

/// In the form that older E2B SDKs insist on.
fn new_key() -> String {
    format!("e2b_{}", &blake3::Hash::from(random::bytes()).to_hex()[..40])
}

impl Daemon {
    pub(crate) fn authenticate(&self, key: &str) -> Result<Arc<Key>> {
        let advice = "the API key is missing or wrong; send one as X-API-Key";
        self.keys.get(&hash(key)).ok_or_else(|| Kind::Unauthenticated.because(advice))
    }

    pub(super) fn quotas(&self, tenant: &str) -> Quotas {
        self.tenants.get(tenant).map(|tenant| tenant.quotas).unwrap_or_default()
    }

    /// The operator's key replaces the one from the last start's environment. With none, one is made if no
    /// administrator is left.
    pub(super) fn ensure_a_key(&self, given: Option<&str>) -> Result<()> {
        if let Some(key) = given {
            let short = || format!("SANDBOXD_API_KEY must have at least {LEAST_KEY_LENGTH} characters");
            Kind::Invalid.unless(key.trim().len() >= LEAST_KEY_LENGTH, short)?;
            // A key that is already someone's, as the CLI's may be, stays theirs.
            if self.authenticate(key).is_err() {
                self.revoke_keys(FROM_ENVIRONMENT)?;
                self.store_key(key, FROM_ENVIRONMENT.into(), FIRST_TENANT, true)?;
            }
        } else if self.keys.filter(|key| key.admin).is_empty() {
            let (key, path) = (new_key(), self.dir.join(KEY_FILE));
            write_private(&path, format!("{key}\n").as_bytes())?;
            self.store_key(&key, random::id(), FIRST_TENANT, true)?;
            tracing::info!(file = %path.display(), "made the first API key");
        }
        Ok(())
    }

    /// Returns the key itself, for the only time. `quotas` replace the tenant's.
    pub(crate) fn create_key(
        &self,
        tenant: &str,
        admin: bool,
        quotas: Option<Quotas>,
    ) -> Result<(String, Arc<Key>)> {
        let tenant = check_name("a tenant", tenant)?.to_ascii_lowercase();
        Kind::Quota.unless(self.keys.filter(|_| true).len() < MAX_KEYS, || {
            format!("there are {MAX_KEYS} keys already")
        })?;
        if let Some(quotas) = quotas {
            self.keep(&tenant, |_| Ok(Tenant { name: tenant.clone(), quotas }))?;
        }
        let key = new_key();
        self.store_key(&key, random::id(), &tenant, admin).map(|record| (key, record))
    }

    fn store_key(&self, key: &str, id: String, tenant: &str, admin: bool) -> Result<Arc<Key>> {
        let key = Key { hash: hash(key), id, tenant: tenant.into(), admin, created: now() };
        self.keep(&key.hash, |_| Ok(key.clone()))
    }

    /// Returns whether there was one.
    pub(crate) fn revoke_keys(&self, id: &str) -> Result<bool> {
        let found = self.keys.filter(|key| key.id == id);
        found.iter().try_for_each(|key| self.discard::<Key>(&key.hash))?;
        Ok(!found.is_empty())
    }
}
