//! The daemon's records: JSON in SQLite, with a copy in memory that all reads use.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::refusal::{Kind, Result};
use crate::error::Doing;
use crate::files::write_private;
use crate::{lock, random};

pub(super) const DATABASE_FILE: &str = "sandboxd.db";
const VERSION: u32 = 1;

/// A field that is added to a record needs a default.
pub(crate) trait Record: Clone + Serialize + DeserializeOwned {
    const KIND: &'static str;
    /// Whether it is encrypted.
    const SEALED: bool = false;

    fn id(&self) -> &str;
}

/// What a write must survive.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Survive {
    HostCrash,
    DaemonCrash,
}

pub(crate) struct Store {
    /// Its lock also puts the changes to the copies in order.
    connection: Mutex<Connection>,
    key: LessSafeKey,
}

impl Store {
    pub(crate) fn open(dir: &Path) -> Result<Arc<Self>> {
        let (database, key_file) = (dir.join(DATABASE_FILE), dir.join("master.key"));
        if !database.exists() && !key_file.exists() {
            write_private(&key_file, &random::bytes::<32>())?;
        }
        let key = UnboundKey::new(&CHACHA20_POLY1305, &fs::read(&key_file).on("read", &key_file)?);
        let key =
            key.map_err(|_| Kind::Internal.because(format!("{} is not 32 bytes long", key_file.display())))?;
        let connection = Connection::open(&database)?;
        // Exclusive, so that the log needs no shared memory, which not every file system has.
        connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON",
        )?;
        match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => connection.execute_batch(
                "BEGIN;
                 CREATE TABLE records (kind TEXT, id TEXT, body BLOB NOT NULL, PRIMARY KEY (kind, id));
                 PRAGMA user_version = 1;
                 COMMIT",
            )?,
            VERSION => {}
            newer => {
                let why = format!("{} has the newer format {newer}; upgrade to read it", database.display());
                return Err(Kind::Internal.because(why));
            }
        }
        Ok(Arc::new(Self { connection: Mutex::new(connection), key: LessSafeKey::new(key) }))
    }

    fn encode<T: Record>(&self, record: &T) -> Option<Vec<u8>> {
        let mut body = serde_json::to_vec(record).ok()?;
        if T::SEALED {
            let (nonce, place) =
                (random::bytes::<NONCE_LEN>(), Aad::from(format!("{}/{}", T::KIND, record.id())));
            self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), place, &mut body).ok()?;
            body.extend(nonce);
        }
        Some(body)
    }

    fn decode<T: Record>(&self, id: &str, mut body: Vec<u8>) -> Option<T> {
        if !T::SEALED {
            return serde_json::from_slice(&body).ok();
        }
        let (sealed, nonce) = body.split_last_chunk_mut::<NONCE_LEN>()?;
        let place = Aad::from(format!("{}/{id}", T::KIND));
        serde_json::from_slice(
            self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), place, sealed).ok()?,
        )
        .ok()
    }
}

/// All the records of one kind.
pub(crate) struct Table<T> {
    store: Arc<Store>,
    rows: Mutex<BTreeMap<String, Arc<T>>>,
}

impl<T: Record> Table<T> {
    pub(crate) fn load(store: &Arc<Store>) -> Result<Self> {
        let (connection, mut rows) = (lock(&store.connection), BTreeMap::new());
        let mut query = connection.prepare("SELECT id, body FROM records WHERE kind = ?")?;
        for row in query.query_map([T::KIND], |row| Ok((row.get::<_, String>(0)?, row.get(1)?)))? {
            let (id, body) = row?;
            let unreadable =
                || format!("cannot read the {} {id} in the database; is master.key its own?", T::KIND);
            let record = store.decode(&id, body).ok_or_else(|| Kind::Internal.because(unreadable()))?;
            rows.insert(id, Arc::new(record));
        }
        Ok(Self { store: Arc::clone(store), rows: Mutex::new(rows) })
    }

    pub(crate) fn get(&self, id: &str) -> Option<Arc<T>> {
        lock(&self.rows).get(id).cloned()
    }

    pub(crate) fn filter(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        lock(&self.rows).values().filter(|record| wanted(record)).cloned().collect()
    }

    pub(crate) fn each(&self, visit: impl FnMut(&Arc<T>)) {
        lock(&self.rows).values().for_each(visit);
    }

    pub(crate) fn put(&self, record: T, survive: Survive) -> Result<Arc<T>> {
        self.write(&lock(&self.store.connection), record, survive)
    }

    pub(crate) fn update(&self, id: &str, survive: Survive, change: impl FnOnce(&mut T)) -> Result<Arc<T>> {
        let connection = lock(&self.store.connection);
        let gone = || Kind::NotFound.because(format!("the {} {id} was not found", T::KIND));
        let mut record = T::clone(&*self.get(id).ok_or_else(gone)?);
        change(&mut record);
        self.write(&connection, record, survive)
    }

    pub(crate) fn remove(&self, id: &str, survive: Survive) -> Result<()> {
        let connection = lock(&self.store.connection);
        set_durability(&connection, survive)?;
        connection.prepare_cached("DELETE FROM records WHERE kind = ? AND id = ?")?.execute([T::KIND, id])?;
        lock(&self.rows).remove(id);
        Ok(())
    }

    fn write(&self, connection: &Connection, record: T, survive: Survive) -> Result<Arc<T>> {
        let body =
            self.store.encode(&record).ok_or_else(|| Kind::Internal.because("cannot encode a record"))?;
        set_durability(connection, survive)?;
        connection.prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?.execute((
            T::KIND,
            record.id(),
            body,
        ))?;
        let record = Arc::new(record);
        lock(&self.rows).insert(record.id().to_owned(), Arc::clone(&record));
        Ok(record)
    }
}

fn set_durability(connection: &Connection, survive: Survive) -> rusqlite::Result<()> {
    connection.pragma_update(
        None,
        "synchronous",
        if survive == Survive::HostCrash { "FULL" } else { "NORMAL" },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::accounts::Tenant;
    use crate::daemon::{Key, SandboxRecord, SnapshotRecord, State, StoredSecret};

    fn only<T: Record>(store: &Arc<Store>, wanted: fn(&T) -> bool) {
        assert_eq!(Table::<T>::load(store).unwrap().filter(wanted).len(), 1, "{}", T::KIND);
    }

    #[test]
    fn a_database_of_format_1_opens_whole_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        for file in
            fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/database-v1")).unwrap()
        {
            file.and_then(|file| fs::copy(file.path(), dir.path().join(file.file_name()))).unwrap();
        }
        let store = Store::open(dir.path()).unwrap();
        only(&store, |tenant: &Tenant| tenant.name == "team" && tenant.quotas.sandboxes == 5);
        only(&store, |key: &Key| key.tenant == "team" && !key.admin);
        only(&store, |secret: &StoredSecret| secret.value == "not-a-real-secret");
        only(&store, |snapshot: &SnapshotRecord| snapshot.is_called("first"));
        only(&store, |it: &SandboxRecord| {
            it.state == State::Suspended && it.egress.policy.is_some() && it.egress.secrets.len() == 1
        });
        lock(&store.connection).pragma_update(None, "user_version", 2).unwrap();
        drop(store);
        assert!(Store::open(dir.path()).err().unwrap().message.contains("newer format 2"));
    }
}
