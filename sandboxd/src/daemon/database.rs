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
const KEY_FILE: &str = "master.key";
const VERSION: u32 = 1;

/// A new field of a record needs a default, so that stored records stay readable.
pub(crate) trait Record: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: &'static str;
    const IS_ENCRYPTED: bool = false;

    fn id(&self) -> &str;
}

/// What a write must survive.
#[derive(Clone, Copy)]
pub(super) enum Survive {
    /// The write waits for the disk.
    HostCrash,
    DaemonCrash,
}

pub(super) struct Database {
    /// Its lock also puts the changes to the copies in memory in order.
    connection: Mutex<Connection>,
    key: LessSafeKey,
}

impl Database {
    pub(super) fn open(dir: &Path) -> Result<Arc<Self>> {
        let path = dir.join(DATABASE_FILE);
        let key_path = dir.join(KEY_FILE);
        if !path.exists() && !key_path.exists() {
            write_private(&key_path, &random::bytes::<32>())?;
        }
        let key_bytes = fs::read(&key_path).on("read", &key_path)?;
        let Ok(key) = UnboundKey::new(&CHACHA20_POLY1305, &key_bytes) else {
            return Err(Kind::Internal.because(format!("{} is not 32 bytes long", key_path.display())));
        };

        let connection = Connection::open(&path)?;
        // Exclusive, so that the write-ahead log needs no shared memory, which not every file system has.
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
                let why = format!("{} has the newer format {newer}; upgrade to read it", path.display());
                return Err(Kind::Internal.because(why));
            }
        }
        Ok(Arc::new(Self { connection: Mutex::new(connection), key: LessSafeKey::new(key) }))
    }

    fn encode<T: Record>(&self, record: &T) -> Option<Vec<u8>> {
        let mut body = serde_json::to_vec(record).ok()?;
        if T::IS_ENCRYPTED {
            let nonce = random::bytes::<NONCE_LEN>();
            let row = row_name::<T>(record.id());
            self.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), row, &mut body).ok()?;
            body.extend(nonce);
        }
        Some(body)
    }

    fn decode<T: Record>(&self, id: &str, mut body: Vec<u8>) -> Option<T> {
        if !T::IS_ENCRYPTED {
            return serde_json::from_slice(&body).ok();
        }
        let (encrypted, nonce) = body.split_last_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let json = self.key.open_in_place(nonce, row_name::<T>(id), encrypted).ok()?;
        serde_json::from_slice(json).ok()
    }
}

/// Authenticated with a record, so that the record cannot be moved to another row.
fn row_name<T: Record>(id: &str) -> Aad<String> {
    Aad::from(format!("{}/{id}", T::KIND))
}

fn set_durability(connection: &Connection, survive: Survive) -> rusqlite::Result<()> {
    let level = match survive {
        Survive::HostCrash => "FULL",
        Survive::DaemonCrash => "NORMAL",
    };
    connection.pragma_update(None, "synchronous", level)
}

/// All the records of one kind.
pub(super) struct Table<T> {
    database: Arc<Database>,
    rows: Mutex<BTreeMap<String, Arc<T>>>,
}

impl<T: Record> Table<T> {
    pub(super) fn load(database: &Arc<Database>) -> Result<Self> {
        let connection = lock(&database.connection);
        let mut query = connection.prepare("SELECT id, body FROM records WHERE kind = ?")?;
        let mut found = query.query([T::KIND])?;
        let mut rows = BTreeMap::new();
        while let Some(row) = found.next()? {
            let id: String = row.get("id")?;
            let Some(record) = database.decode(&id, row.get("body")?) else {
                let why = format!("cannot read the {} {id} in the database; is master.key its own?", T::KIND);
                return Err(Kind::Internal.because(why));
            };
            rows.insert(id, Arc::new(record));
        }
        Ok(Self { database: Arc::clone(database), rows: Mutex::new(rows) })
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<T>> {
        lock(&self.rows).get(id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<T>> {
        self.filter(|_| true)
    }

    pub(super) fn filter(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        lock(&self.rows).values().filter(|record| is_wanted(record)).cloned().collect()
    }

    pub(super) fn put(&self, record: T, survive: Survive) -> Result<Arc<T>> {
        let Some(body) = self.database.encode(&record) else {
            return Err(Kind::Internal.because("cannot encode a record"));
        };
        let connection = lock(&self.database.connection);
        set_durability(&connection, survive)?;
        let mut insert = connection.prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?;
        insert.execute((T::KIND, record.id(), body))?;
        let record = Arc::new(record);
        lock(&self.rows).insert(record.id().to_owned(), Arc::clone(&record));
        Ok(record)
    }

    pub(super) fn remove(&self, id: &str, survive: Survive) -> Result<()> {
        let connection = lock(&self.database.connection);
        set_durability(&connection, survive)?;
        connection.prepare_cached("DELETE FROM records WHERE kind = ? AND id = ?")?.execute([T::KIND, id])?;
        lock(&self.rows).remove(id);
        Ok(())
    }
}

#[cfg(test)]
impl<T> Table<T> {
    pub(super) fn database(&self) -> &Database {
        &self.database
    }
}

#[cfg(test)]
impl Database {
    /// Runs SQL by which a test damages the database, or mends it.
    pub(super) fn execute(&self, sql: &str) {
        lock(&self.connection).execute_batch(sql).unwrap();
    }
}
