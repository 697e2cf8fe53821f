//! Tenants, with their quotas, API keys and secrets, and their shares of the daemon's calls and threads.

mod calls;
mod keys;
mod quotas;
mod secrets;
mod sessions;
mod threads;
mod turns;

use std::sync::Arc;

pub(crate) use self::keys::{KEY_FILE, Key};
pub(crate) use self::quotas::Quotas;
pub(super) use self::quotas::Tenant;
pub(crate) use self::secrets::{NewSecret, StoredSecret};
pub(super) use self::sessions::KeySessions;
use self::sessions::Sessions;
pub(crate) use self::sessions::{Issued, Session, is_console_token};
pub(crate) use self::threads::{ANONYMOUS, Lane, MAX_BLOCKING_THREADS, Threads};
use self::{calls::Calls, keys::Keys, quotas::QuotaTable, secrets::Secrets, turns::Turns};
use super::database::Database;
use super::deployment::Deployment;
use super::refusal::Result;

/// The tenant of the operator's own key.
pub(super) const OPERATOR_TENANT: &str = "default";

pub(crate) struct Tenants {
    pub(super) quotas: Arc<QuotaTable>,
    pub keys: Keys,
    pub secrets: Secrets,
    pub sessions: Sessions,
    pub calls: Calls,
    pub turns: Turns,
    pub threads: Arc<Threads>,
}

impl Tenants {
    pub(super) fn load(database: &Arc<Database>, deployment: &Deployment) -> Result<Arc<Self>> {
        let quotas = Arc::new(QuotaTable::load(database, deployment)?);
        let keys = Keys::load(database, deployment, Arc::clone(&quotas))?;
        let secrets = Secrets::load(database, deployment, Arc::clone(&quotas))?;
        let sessions = Sessions::load(database, deployment)?;
        let calls = Calls::new(Arc::clone(&quotas));
        let turns = Turns::new();
        Ok(Arc::new(Self { quotas, keys, secrets, sessions, calls, turns, threads: Arc::default() }))
    }
}
