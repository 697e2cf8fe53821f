//! The API keys, each of which stands for a tenant.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::OPERATOR_TENANT;
use super::quotas::{QuotaTable, Quotas};
use crate::daemon::clock::now;
use crate::daemon::database::{Database, Record};
use crate::daemon::deployment::Deployment;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::shared_table::SharedTable;
use crate::files::write_private;
use crate::random;
use crate::text::check_name;

/// Where the first start leaves its key for the local CLI.
pub(crate) const KEY_FILE: &str = "api-key";
/// The id of the key that came from `SANDBOXD_API_KEY`.
const ENVIRONMENT_KEY_ID: &str = "environment";
const MIN_KEY_LENGTH: usize = 8;
const MAX_KEYS: usize = 10_000;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Key {
    /// The hash of the key's text. The text itself is not kept.
    hash: String,
    pub id: String,
    pub tenant: String,
    /// An administrator may manage keys and the host. It sees other tenants' sandboxes only when it asks to.
    pub admin: bool,
    pub created: i64,
    /// Set only in the copy of a key that a call across all tenants gets.
    #[serde(skip)]
    pub sees_all_tenants: bool,
}

impl Key {
    /// Whether a list for this key includes what belongs to `tenant`.
    pub(crate) fn sees(&self, tenant: &str) -> bool {
        self.sees_all_tenants || self.tenant == tenant
    }

    /// The one tenant that this key sees; `None` if it sees all.
    pub(crate) fn only_tenant(&self) -> Option<String> {
        (!self.sees_all_tenants).then(|| self.tenant.clone())
    }
}

impl Record for Key {
    const KIND: &'static str = "key";

    #[expect(clippy::misnamed_getters, reason = "a key is looked up by its hash")]
    fn id(&self) -> &str {
        &self.hash
    }
}

pub(crate) struct NewKey {
    /// What the key's holder sends. It cannot be read again.
    pub text: String,
    pub record: Arc<Key>,
}

fn hash(text: &str) -> String {
    blake3::hash(text.trim().as_bytes()).to_hex().to_string()
}

/// In the form that older E2B SDKs insist on.
fn random_text() -> String {
    format!("e2b_{}", &blake3::Hash::from(random::bytes()).to_hex()[..40])
}

pub(crate) struct Keys {
    pub(in crate::daemon) table: SharedTable<Key>,
    quotas: Arc<QuotaTable>,
}

impl Keys {
    pub(super) fn load(
        database: &Arc<Database>,
        deployment: &Deployment,
        quotas: Arc<QuotaTable>,
    ) -> Result<Self> {
        Ok(Self { table: SharedTable::load(database, deployment)?, quotas })
    }

    pub(crate) fn authenticate(&self, text: &str) -> Result<Arc<Key>> {
        let advice = "the API key is missing or wrong; send one as X-API-Key";
        self.table
            .local
            .get(&hash(text))
            .ok_or_else(|| Kind::Unauthenticated.because(advice).in_e2b_words("Invalid API key"))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Key>> {
        self.table.local.all()
    }

    /// The operator's key replaces the key that an earlier start took from the environment.
    pub(in crate::daemon) fn set_environment_key(&self, text: &str) -> Result<()> {
        if text.trim().len() < MIN_KEY_LENGTH {
            let why = format!("SANDBOXD_API_KEY must have at least {MIN_KEY_LENGTH} characters");
            return Err(Kind::Invalid.because(why));
        }
        // A key that is already someone's, as the CLI's may be, stays theirs.
        if self.authenticate(text).is_err() {
            self.revoke(ENVIRONMENT_KEY_ID)?;
            self.store(text, ENVIRONMENT_KEY_ID.into(), OPERATOR_TENANT, true)?;
        }
        Ok(())
    }

    /// If no administrator has a key, makes one and leaves it in the data directory `dir`.
    pub(in crate::daemon) fn ensure_an_administrator(&self, dir: &Path) -> Result<()> {
        if self.all().iter().any(|key| key.admin) {
            return Ok(());
        }
        let text = random_text();
        let path = dir.join(KEY_FILE);
        write_private(&path, format!("{text}\n").as_bytes())?;
        self.store(&text, random::id(), OPERATOR_TENANT, true)?;
        tracing::info!(file = %path.display(), "made the first API key");
        Ok(())
    }

    /// `quotas`, if given, replace the tenant's.
    pub(crate) fn create(&self, tenant: &str, admin: bool, quotas: Option<Quotas>) -> Result<NewKey> {
        let tenant = check_name("a tenant", tenant)?.to_ascii_lowercase();
        if self.all().len() >= MAX_KEYS {
            return Err(Kind::Quota.because(format!("there are {MAX_KEYS} keys already")));
        }
        if let Some(quotas) = quotas {
            self.quotas.set(&tenant, quotas)?;
        }
        let text = random_text();
        let record = self.store(&text, random::id(), &tenant, admin)?;
        Ok(NewKey { text, record })
    }

    fn store(&self, text: &str, id: String, tenant: &str, admin: bool) -> Result<Arc<Key>> {
        let tenant = tenant.into();
        let key = Key { hash: hash(text), id, tenant, admin, created: now(), sees_all_tenants: false };
        self.table.put(&key.hash, |_| Ok(key.clone()))
    }

    /// Returns whether there was a key with this id.
    pub(crate) fn revoke(&self, id: &str) -> Result<bool> {
        let found = self.table.local.filter(|key| key.id == id);
        for key in &found {
            self.table.remove(&key.hash)?;
        }
        Ok(!found.is_empty())
    }
}
