//! The daemon's records: JSON in SQLite, with a copy in memory that all reads use.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rusqlite::{Connection, ErrorCode, Params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ballast::Ballast;
use super::refusal::{Kind, Result};
use crate::error::Doing;
use crate::files::{sync_dir_and_ancestors, write_private};
use crate::{lock, random};

pub(super) const DATABASE_FILE: &str = "sandboxd.db";
/// SQLite's write-ahead log.
const LOG_FILE: &str = "sandboxd.db-wal";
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
    sqlite: Mutex<Sqlite>,
    key: LessSafeKey,
}

impl Database {
    /// An existing database opens even on a full disk.
    pub(super) fn open(dir: &Path) -> Result<Arc<Self>> {
        let ballast = Ballast::open(dir);
        let key = open_key(dir)?;
        let sqlite = Sqlite::open(dir, ballast)?;
        Ok(Arc::new(Self { sqlite: Mutex::new(sqlite), key }))
    }

    /// What SQLite finds wrong with the structure of its file. Empty if the file is sound.
    pub(super) fn integrity_faults(&self) -> Result<Vec<String>> {
        let sqlite = lock(&self.sqlite);
        let mut faults = Vec::new();
        let checked = sqlite.connection.pragma_query(None, "integrity_check", |row| {
            faults.push(row.get::<_, String>(0)?);
            Ok(())
        });
        faults.retain(|line| line != "ok");
        match checked {
            // Some damage ends the check itself.
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt) => {
                faults.push(error.to_string());
            }
            other => other?,
        }
        Ok(faults)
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

/// Reads the key of the encrypted records. A folder that has no database yet gets a new key.
fn open_key(dir: &Path) -> Result<LessSafeKey> {
    let path = dir.join(KEY_FILE);
    let has_database = dir.join(DATABASE_FILE).try_exists().on("read", dir)?;
    if !has_database {
        if !path.try_exists().on("read", dir)? {
            write_private(&path, &random::bytes::<32>())?;
        }
        // The key must be on the disk before the database is, even if a start that failed wrote the key.
        sync_dir_and_ancestors(dir)?;
    }
    let bytes = fs::read(&path).on("read", &path)?;
    let Ok(key) = UnboundKey::new(&CHACHA20_POLY1305, &bytes) else {
        return Err(Kind::Internal.because(format!("{} is not 32 bytes long", path.display())));
    };
    Ok(LessSafeKey::new(key))
}

/// The connection, and what it needs to get over a failed write.
struct Sqlite {
    connection: Connection,
    ballast: Ballast,
    /// Whether the log on the disk may differ from what the connection reads. A commit that failed may be whole
    /// there, and come back after a crash. And Linux does not write again the pages that a failed sync dropped, which
    /// leaves a hole that hides all later commits.
    is_log_in_doubt: bool,
}

impl Sqlite {
    fn open(dir: &Path, mut ballast: Ballast) -> Result<Self> {
        let mut connected = connect(dir);
        if is_out_of_room(&connected) {
            ballast.release();
            connected = connect(dir);
        }
        let connection = connected?;

        // The last daemon may have died between a commit and its sync, and this daemon will act on that commit.
        let log_path = dir.join(LOG_FILE);
        let log = File::open(&log_path).on("open", &log_path)?;
        log.sync_all().on("sync", &log_path)?;
        // SQLite syncs the log's directory entry too, but ignores a failure.
        sync_dir_and_ancestors(dir)?;
        let is_log_in_doubt = log.metadata().on("measure", &log_path)?.len() > 0;
        ballast.restore();
        Ok(Self { connection, ballast, is_log_in_doubt })
    }

    /// Commits one statement. On a full disk, the ballast makes room for it.
    fn write(&mut self, sql: &str, values: impl Params + Copy, survive: Survive) -> Result<()> {
        let mut written = self.write_once(sql, values, survive);
        if is_out_of_room(&written) {
            self.ballast.release();
            written = self.write_once(sql, values, survive);
        }
        match written {
            Ok(()) => self.ballast.restore(),
            // If this fails too, the next write tries again.
            Err(_) => _ = self.settle(),
        }
        written
    }

    fn write_once(&mut self, sql: &str, values: impl Params, survive: Survive) -> Result<()> {
        self.settle()?;
        set_durability(&self.connection, survive)?;
        let mut statement = self.connection.prepare_cached(sql)?;
        statement.execute(values).inspect_err(|_| self.is_log_in_doubt = true)?;
        Ok(())
    }

    /// Replaces a log that is in doubt.
    fn settle(&mut self) -> Result<()> {
        if !self.is_log_in_doubt {
            return Ok(());
        }
        set_durability(&self.connection, Survive::HostCrash)?;
        self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)")?;
        // The first commit after a checkpoint gives the log a new header, which voids all that the log held.
        self.connection.pragma_update(None, "user_version", VERSION)?;
        self.is_log_in_doubt = false;
        Ok(())
    }
}

fn connect(dir: &Path) -> Result<Connection> {
    let path = dir.join(DATABASE_FILE);
    // When SQLite cannot create a file, it tries to read the file, and reports only that second failure.
    for file in [&path, &dir.join(LOG_FILE)] {
        if !file.exists() {
            File::options().append(true).create(true).mode(0o644).open(file).on("create", file)?;
        }
    }
    let connection = Connection::open(&path)?;
    // Exclusive, so that the write-ahead log needs no shared memory, which not every file system has.
    connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON")?;
    // This commits only after it has returned its row, so `execute_batch` would miss a failure.
    connection.query_one("PRAGMA journal_mode = WAL", [], |_| Ok(()))?;
    match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => connection.execute_batch(
            "BEGIN;
             CREATE TABLE records (kind TEXT, id TEXT, body BLOB NOT NULL, PRIMARY KEY (kind, id));
             PRAGMA user_version = 1;
             COMMIT",
        )?,
        // When SQLite fails to open a file for writing, it silently opens the file for reading. This statement then
        // fails. It changes no page, so it needs no room.
        VERSION => connection.execute_batch("DELETE FROM records WHERE FALSE")?,
        newer => {
            let why = format!("{} has the newer format {newer}; upgrade to read it", path.display());
            return Err(Kind::Internal.because(why));
        }
    }
    Ok(connection)
}

fn is_out_of_room<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|refusal| refusal.kind == Kind::Capacity)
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
        let (table, unreadable) = Self::load_readable(database)?;
        if let Some(id) = unreadable.first() {
            let why = format!("cannot read the {} {id} in the database; is master.key its own?", T::KIND);
            return Err(Kind::Internal.because(why));
        }
        Ok(table)
    }

    /// Leaves out the rows that cannot be decoded, and returns their ids beside the table.
    pub(super) fn load_readable(database: &Arc<Database>) -> Result<(Self, Vec<String>)> {
        let sqlite = lock(&database.sqlite);
        let mut query = sqlite.connection.prepare("SELECT id, body FROM records WHERE kind = ?")?;
        let mut found = query.query([T::KIND])?;
        let mut rows = BTreeMap::new();
        let mut unreadable = Vec::new();
        while let Some(row) = found.next()? {
            let id: String = row.get("id")?;
            let body = row.get("body").ok();
            match body.and_then(|body| database.decode(&id, body)) {
                Some(record) => _ = rows.insert(id, Arc::new(record)),
                None => unreadable.push(id),
            }
        }
        let table = Self { database: Arc::clone(database), rows: Mutex::new(rows) };
        Ok((table, unreadable))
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
        let mut sqlite = lock(&self.database.sqlite);
        sqlite.write(
            "INSERT OR REPLACE INTO records VALUES (?, ?, ?)",
            (T::KIND, record.id(), &body),
            survive,
        )?;
        let record = Arc::new(record);
        lock(&self.rows).insert(record.id().to_owned(), Arc::clone(&record));
        Ok(record)
    }

    pub(super) fn remove(&self, id: &str, survive: Survive) -> Result<()> {
        let mut sqlite = lock(&self.database.sqlite);
        sqlite.write("DELETE FROM records WHERE kind = ? AND id = ?", [T::KIND, id], survive)?;
        lock(&self.rows).remove(id);
        Ok(())
    }

    /// Makes sure that no write which has failed comes back after a crash. Until this succeeds, the files that such a
    /// write names must stay. It costs nothing unless the disk is failing.
    pub(super) fn settle(&self) -> Result<()> {
        lock(&self.database.sqlite).settle()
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
        lock(&self.sqlite).connection.execute_batch(sql).unwrap();
    }
}
