//! Tenants' secrets. A value comes in through the API, and goes out only to the gateway.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::quotas::QuotaTable;
use crate::daemon::clock::now;
use crate::daemon::database::{Database, Record};
use crate::daemon::deployment::Deployment;
use crate::daemon::labels::{Labels, check_labels};
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::daemon::shared_table::SharedTable;
use crate::{lock, random, text};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredSecret {
    pub id: String,
    pub tenant: String,
    pub name: String,
    pub(in crate::daemon) value: String,
    pub version: u64,
    pub metadata: Labels,
    pub created: i64,
    pub updated: i64,
    /// If there is one, only this stands for the secret in a rule, and the name does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub random_reference: Option<String>,
}

impl StoredSecret {
    /// What a rule writes to mean this secret.
    pub(crate) fn reference(&self) -> &str {
        self.random_reference.as_ref().unwrap_or(&self.name)
    }
}

#[derive(Default)]
pub(crate) struct NewSecret {
    pub name: String,
    pub value: String,
    pub metadata: Labels,
    pub has_random_reference: bool,
}

impl Record for StoredSecret {
    const KIND: &'static str = "secret";
    const IS_ENCRYPTED: bool = true;

    fn id(&self) -> &str {
        &self.id
    }
}

/// The gateway decides what a header can carry.
fn check_value(value: &str) -> Result<()> {
    egressd::Secret::new("value", value, ["example.com".parse()?])?;
    Ok(())
}

fn no_secret(wanted: &str) -> Refusal {
    Kind::NotFound.because(format!("the secret {wanted:?} was not found"))
}

/// A change here reaches running sandboxes only when their access is refreshed. `Daemon`'s calls do both.
pub(crate) struct Secrets {
    pub(in crate::daemon) table: SharedTable<StoredSecret>,
    deployment: Deployment,
    quotas: Arc<QuotaTable>,
    /// Held from the check of a name or of the quota until the record is written.
    writing: Mutex<()>,
}

impl Secrets {
    pub(super) fn load(
        database: &Arc<Database>,
        deployment: &Deployment,
        quotas: Arc<QuotaTable>,
    ) -> Result<Self> {
        let table = SharedTable::load(database, deployment)?;
        Ok(Self { table, deployment: deployment.clone(), quotas, writing: Mutex::default() })
    }

    pub(crate) fn of_tenant(&self, tenant: &str) -> Vec<Arc<StoredSecret>> {
        self.table.local.filter(|secret| secret.tenant == tenant)
    }

    /// Finds a secret by its id, or by its name in any letter case.
    pub(crate) fn find(&self, tenant: &str, wanted: &str) -> Result<Arc<StoredSecret>> {
        let is_wanted =
            |secret: &StoredSecret| secret.id == wanted || secret.name.eq_ignore_ascii_case(wanted.trim());
        let mut found = self.table.local.filter(|secret| secret.tenant == tenant && is_wanted(secret));
        found.pop().ok_or_else(|| no_secret(wanted))
    }

    /// The value of the secret that a rule means by `reference`.
    pub(in crate::daemon) fn value_of(&self, tenant: &str, reference: &str) -> Result<String> {
        if let Ok(secret) = self.find(tenant, reference) {
            if secret.random_reference.is_some() {
                let why =
                    format!("the secret {} resolves only through its randomized placeholder", secret.name);
                return Err(Kind::Invalid.because(why));
            }
            return Ok(secret.value.clone());
        }
        let is_meant = |secret: &StoredSecret| secret.tenant == tenant && secret.reference() == reference;
        match self.table.local.filter(is_meant).pop() {
            Some(secret) => Ok(secret.value.clone()),
            None => Err(Kind::Invalid.because(no_secret(reference).message)),
        }
    }

    pub(in crate::daemon) fn create(&self, tenant: &str, new: NewSecret) -> Result<Arc<StoredSecret>> {
        let NewSecret { name, value, metadata, has_random_reference } = new;
        let name = text::check_name("a secret", &name)?.to_ascii_lowercase();
        check_value(&value)?;
        check_labels("metadata", &metadata)?;
        let already_exists = || Kind::Conflict.because(format!("the secret {name} already exists"));

        let _writing = lock(&self.writing);
        if self.find(tenant, &name).is_ok() {
            return Err(already_exists());
        }
        let quota = self.quotas.of(tenant).secrets;
        if self.of_tenant(tenant).len() as u64 >= quota {
            return Err(Kind::Quota.because(format!("the quota of {quota} secrets is used up")));
        }
        let created = now();
        let secret = StoredSecret {
            id: self.new_id(tenant, &name),
            tenant: tenant.into(),
            name: name.clone(),
            value,
            version: 1,
            metadata,
            created,
            updated: created,
            random_reference: has_random_reference.then(|| format!("v2.{}", random::token())),
        };
        self.table.put(&secret.id, |old| match old {
            Some(_) => Err(already_exists()),
            None => Ok(secret.clone()),
        })
    }

    fn new_id(&self, tenant: &str, name: &str) -> String {
        let unique = match self.deployment {
            Deployment::Standalone | Deployment::Backup => random::id(),
            // Two nodes that are given the same name at once then write the same entry, and one is refused.
            Deployment::Cluster { .. } => text::hash(format!("{tenant}/{name}"))[..random::ID_LENGTH].into(),
        };
        format!("sec_{unique}")
    }

    /// Without `metadata`, the secret keeps the metadata that it has.
    pub(in crate::daemon) fn update(
        &self,
        tenant: &str,
        wanted: &str,
        value: &str,
        metadata: Option<&Labels>,
    ) -> Result<Arc<StoredSecret>> {
        let _writing = lock(&self.writing);
        let found = self.find(tenant, wanted)?;
        check_value(value)?;
        if let Some(metadata) = metadata {
            check_labels("metadata", metadata)?;
        }
        self.table.put(&found.id, |old| {
            let mut secret = old.ok_or_else(|| no_secret(wanted))?;
            secret.value = value.into();
            secret.version += 1;
            secret.updated = now();
            if let Some(metadata) = metadata {
                secret.metadata = metadata.clone();
            }
            Ok(secret)
        })
    }

    pub(in crate::daemon) fn remove(&self, tenant: &str, wanted: &str) -> Result<()> {
        let _writing = lock(&self.writing);
        let found = self.find(tenant, wanted)?;
        self.table.remove(&found.id)
    }
}
