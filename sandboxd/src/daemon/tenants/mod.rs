//! Tenants, with their quotas, API keys and secrets.

mod keys;
mod quotas;
mod secrets;

use std::sync::Arc;

pub(crate) use self::keys::{KEY_FILE, Key};
pub(crate) use self::quotas::Quotas;
pub(super) use self::quotas::Tenant;
pub(crate) use self::secrets::StoredSecret;
use self::{keys::Keys, quotas::QuotaTable, secrets::Secrets};
use super::database::Database;
use super::deployment::Deployment;
use super::refusal::Result;

/// The tenant of the operator's own key.
pub(super) const OPERATOR_TENANT: &str = "default";

pub(crate) struct Tenants {
    pub(super) quotas: Arc<QuotaTable>,
    pub keys: Keys,
    pub secrets: Secrets,
}

impl Tenants {
    pub(super) fn load(database: &Arc<Database>, deployment: &Deployment) -> Result<Arc<Self>> {
        let quotas = Arc::new(QuotaTable::load(database, deployment)?);
        let keys = Keys::load(database, deployment, Arc::clone(&quotas))?;
        let secrets = Secrets::load(database, deployment, Arc::clone(&quotas))?;
        Ok(Arc::new(Self { quotas, keys, secrets }))
    }
}
