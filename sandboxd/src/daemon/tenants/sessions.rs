//! The console's sessions, and the tickets that open them. Each stands for an API key, and ends with that key.
//!
//! They are stored and shared as keys are, so a session outlasts a restart and works on every node of a cluster.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::keys::{Key, Keys};
use crate::daemon::clock::now;
use crate::daemon::database::{Database, Record};
use crate::daemon::deployment::Deployment;
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::daemon::shared_table::SharedTable;
use crate::{lock, random};

const VERSION: u32 = 1;
const SESSION_PREFIX: &str = "sbxs_";
const TICKET_PREFIX: &str = "sbxt_";
const SESSION_MS: i64 = 12 * 60 * 60 * 1000;
const TICKET_MS: i64 = 2 * 60 * 1000;
/// A key has at most this many sessions, and as many tickets. One more ends the oldest.
const MAX_PER_KEY: usize = 32;

/// A session or a ticket. Its token is `PREFIX KEY_ID _ SECRET`.
#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    /// The hash of the token. The token itself is not kept.
    hash: String,
    expires: i64,
    /// The `Origin` header of the sign-in. `None` for a ticket, and if the client was no browser.
    origin: Option<String>,
}

/// All that stands for one key. It is one record, so that a ticket becomes a session in one step.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::daemon) struct KeySessions {
    version: u32,
    key_id: String,
    /// The operator's key keeps its id when its text changes.
    key_hash: String,
    sessions: Vec<Entry>,
    tickets: Vec<Entry>,
}

impl Record for KeySessions {
    const KIND: &'static str = "sessions";

    fn id(&self) -> &str {
        &self.key_id
    }
}

/// A new session or ticket.
pub(crate) struct Issued {
    /// What its holder sends. It cannot be read again.
    pub token: String,
    pub expires: i64,
}

impl Issued {
    fn new(prefix: &str, key: &Key, lifetime_ms: i64) -> Self {
        Self { token: format!("{prefix}{}_{}", key.id, random::token()), expires: now() + lifetime_ms }
    }

    fn add_to(&self, entries: &mut Vec<Entry>, origin: Option<&str>) {
        entries.push(Entry {
            hash: hash(&self.token),
            expires: self.expires,
            origin: origin.map(String::from),
        });
        entries.drain(..entries.len().saturating_sub(MAX_PER_KEY));
    }
}

/// What a valid token stands for.
pub(crate) struct Session {
    pub key: Arc<Key>,
    pub expires: i64,
    pub origin: Option<String>,
}

fn hash(token: &str) -> String {
    blake3::hash(token.as_bytes()).to_hex().to_string()
}

/// Whether `text` has the form of a session's token or of a ticket, valid or not.
pub(crate) fn is_console_token(text: &str) -> bool {
    let Some(rest) = text.strip_prefix(SESSION_PREFIX).or_else(|| text.strip_prefix(TICKET_PREFIX)) else {
        return false;
    };
    rest.split_once('_').is_some_and(|(_key_id, secret)| secret.len() == 2 * random::ID_LENGTH)
}

fn unusable_ticket() -> Refusal {
    Kind::Unauthenticated.because("the ticket has been used or has expired; run `sandboxd console` again")
}

/// Every call but `find` blocks.
pub(crate) struct Sessions {
    pub(in crate::daemon) table: SharedTable<KeySessions>,
    /// Without a cluster, the table does not keep two changes of one record apart.
    writing: Mutex<()>,
}

impl Sessions {
    pub(super) fn load(database: &Arc<Database>, deployment: &Deployment) -> Result<Self> {
        Ok(Self { table: SharedTable::load(database, deployment)?, writing: Mutex::default() })
    }

    pub(crate) fn find(&self, keys: &Keys, token: &str) -> Result<Session> {
        let found = self.look_up(keys, token, SESSION_PREFIX, |record| &record.sessions);
        found.ok_or_else(|| Kind::Unauthenticated.because("the console's session has ended; sign in again"))
    }

    /// The key that an unused ticket stands for. It does not block.
    pub(crate) fn key_of_ticket(&self, keys: &Keys, ticket: &str) -> Result<Arc<Key>> {
        let found = self.look_up(keys, ticket, TICKET_PREFIX, |record| &record.tickets);
        Ok(found.ok_or_else(unusable_ticket)?.key)
    }

    fn look_up(
        &self,
        keys: &Keys,
        token: &str,
        prefix: &str,
        entries: fn(&KeySessions) -> &Vec<Entry>,
    ) -> Option<Session> {
        let (key_id, _secret) = token.strip_prefix(prefix)?.split_once('_')?;
        let record = self.table.local.get(key_id).filter(|record| record.version == VERSION)?;
        let hash = hash(token);
        let entry = entries(&record).iter().find(|entry| entry.hash == hash && entry.expires > now())?;
        let key = keys.table.local.get(&record.key_hash).filter(|key| key.id == key_id)?;
        Some(Session { key, expires: entry.expires, origin: entry.origin.clone() })
    }

    pub(crate) fn open(&self, key: &Key, origin: Option<&str>) -> Result<Issued> {
        let session = Issued::new(SESSION_PREFIX, key, SESSION_MS);
        self.change(key, |record| {
            session.add_to(&mut record.sessions, origin);
            Ok(())
        })?;
        Ok(session)
    }

    pub(crate) fn issue_ticket(&self, key: &Key) -> Result<Issued> {
        let ticket = Issued::new(TICKET_PREFIX, key, TICKET_MS);
        self.change(key, |record| {
            ticket.add_to(&mut record.tickets, None);
            Ok(())
        })?;
        Ok(ticket)
    }

    /// Of several calls with the same ticket, on any nodes, one succeeds.
    pub(crate) fn redeem(&self, key: &Key, ticket: &str, origin: Option<&str>) -> Result<Issued> {
        let session = Issued::new(SESSION_PREFIX, key, SESSION_MS);
        let hash = hash(ticket);
        self.change(key, |record| {
            let index = record.tickets.iter().position(|entry| entry.hash == hash);
            record.tickets.remove(index.ok_or_else(unusable_ticket)?);
            session.add_to(&mut record.sessions, origin);
            Ok(())
        })?;
        Ok(session)
    }

    pub(crate) fn end(&self, key: &Key, token: &str) -> Result<()> {
        let hash = hash(token);
        self.change(key, |record| {
            record.sessions.retain(|entry| entry.hash != hash);
            Ok(())
        })
    }

    /// Removes the record of a key that has been revoked. Its sessions ended with the key.
    pub(crate) fn forget(&self, key_id: &str) -> Result<()> {
        let _writing = lock(&self.writing);
        if self.table.local.get(key_id).is_none() {
            return Ok(());
        }
        self.table.remove(key_id)
    }

    /// Changes the key's record, and drops what has expired from it.
    fn change(&self, key: &Key, change: impl Fn(&mut KeySessions) -> Result<()>) -> Result<()> {
        let key_hash = Record::id(key);
        let empty = || KeySessions {
            version: VERSION,
            key_id: key.id.clone(),
            key_hash: key_hash.into(),
            sessions: Vec::new(),
            tickets: Vec::new(),
        };
        let _writing = lock(&self.writing);
        self.table.put(&key.id, |old| {
            let usable = old.filter(|old| old.version == VERSION && old.key_hash == key_hash);
            let mut record = usable.unwrap_or_else(empty);
            record.sessions.retain(|entry| entry.expires > now());
            record.tickets.retain(|entry| entry.expires > now());
            change(&mut record)?;
            Ok(record)
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::daemon::tenants::Tenants;

    fn load(dir: &TempDir) -> Arc<Tenants> {
        Tenants::load(&Database::open(dir.path()).unwrap(), &Deployment::Standalone).unwrap()
    }

    fn is_valid(tenants: &Tenants, session: &Issued) -> bool {
        tenants.sessions.find(&tenants.keys, &session.token).is_ok()
    }

    #[test]
    fn a_session_outlasts_a_restart_and_ends_at_its_sign_out_or_with_its_key() {
        let dir = tempfile::tempdir().unwrap();
        let tenants = load(&dir);
        let key = tenants.keys.create("a", false, None).unwrap().record;
        let [first, second] = [(); 2].map(|()| tenants.sessions.open(&key, None).unwrap());
        tenants.sessions.end(&key, &first.token).unwrap();
        drop(tenants);

        let tenants = load(&dir);
        assert_eq!([&first, &second].map(|session| is_valid(&tenants, session)), [false, true]);
        tenants.keys.revoke(&key.id).unwrap();
        assert!(!is_valid(&tenants, &second));
    }

    #[test]
    fn the_sessions_of_the_operators_old_key_do_not_pass_to_the_new_key() {
        let dir = tempfile::tempdir().unwrap();
        let tenants = load(&dir);
        let [old, new] = ["the old key", "the new key"].map(|text| {
            tenants.keys.set_environment_key(text).unwrap();
            tenants.sessions.open(&tenants.keys.authenticate(text).unwrap(), None).unwrap()
        });
        assert_eq!([&old, &new].map(|session| is_valid(&tenants, session)), [false, true]);
    }

    #[test]
    fn a_ticket_is_no_session_and_opens_only_one() {
        let dir = tempfile::tempdir().unwrap();
        let tenants = load(&dir);
        let key = tenants.keys.create("a", false, None).unwrap().record;
        let ticket = tenants.sessions.issue_ticket(&key).unwrap();
        assert!(!is_valid(&tenants, &ticket));
        let redeem = || tenants.sessions.redeem(&key, &ticket.token, None).ok();
        let opened: Vec<_> = std::thread::scope(|scope| {
            let racers = [(); 4].map(|()| scope.spawn(redeem));
            racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(opened.len(), 1);
        assert!(is_valid(&tenants, &opened[0]));
        assert!(tenants.sessions.key_of_ticket(&tenants.keys, &opened[0].token).is_err());
    }

    #[test]
    fn what_has_expired_is_refused_and_a_key_keeps_only_its_newest_sessions() {
        let dir = tempfile::tempdir().unwrap();
        let tenants = load(&dir);
        let key = tenants.keys.create("a", false, None).unwrap().record;
        let old_session = Issued::new(SESSION_PREFIX, &key, -1);
        let old_ticket = Issued::new(TICKET_PREFIX, &key, -1);
        let add = |record: &mut KeySessions| {
            old_session.add_to(&mut record.sessions, None);
            old_ticket.add_to(&mut record.tickets, None);
            Ok(())
        };
        tenants.sessions.change(&key, add).unwrap();
        assert!(!is_valid(&tenants, &old_session));
        assert!(tenants.sessions.redeem(&key, &old_ticket.token, None).is_err());

        let all = [(); MAX_PER_KEY + 1].map(|()| tenants.sessions.open(&key, None).unwrap());
        assert!(!is_valid(&tenants, &all[0]));
        assert!(
            all[1..].iter().all(|session| is_valid(&tenants, session) && is_console_token(&session.token))
        );
    }
}
