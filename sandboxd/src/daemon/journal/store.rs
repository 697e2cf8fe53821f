//! The history's file: a SQLite database of its own, so that neither its size nor its loss affects the daemon's records.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, Transaction, named_params, params};

use super::queue::{Class, Pending};
use super::wording;
use crate::daemon::refusal::{Kind, Result};
use crate::error::Doing;
use crate::random;
use crate::schema::history::{Details, Ended, Entry, Page, START};
use crate::schema::precise_timestamp;

pub(super) const HISTORY_FILE: &str = "history.db";
const LOG_FILE: &str = "history.db-wal";
/// Where a file that SQLite cannot read is put.
pub(super) const DAMAGED_FILE: &str = "history.db.damaged";
const VERSION: u32 = 1;
/// About what an entry takes beside its JSON and its names, in its row and in the indexes.
const ROW_OVERHEAD: usize = 128;
/// With less free space nothing is written, so that the history never takes the room that the records need.
const MIN_FREE_BYTES: u64 = 16 << 20;
/// A tenant over its share loses this many entries at a time.
const EVICTION_STEP: u32 = 32;

/// `ordinal` counts the entries of one sandbox and class. A row of `ended` lasts as long as the entry of that end.
const SCHEMA: &str = "
    CREATE TABLE identity (id TEXT NOT NULL);
    CREATE TABLE entries (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT, time INTEGER NOT NULL, tenant TEXT NOT NULL,
        sandbox TEXT NOT NULL, class INTEGER NOT NULL, ordinal INTEGER NOT NULL, kind TEXT NOT NULL,
        bytes INTEGER NOT NULL, details TEXT NOT NULL
    );
    CREATE INDEX entries_by_sandbox ON entries (sandbox, class, ordinal);
    CREATE INDEX entries_by_tenant ON entries (tenant);
    CREATE TABLE ended (
        sequence INTEGER PRIMARY KEY, started INTEGER NOT NULL, sandbox TEXT NOT NULL, tenant TEXT NOT NULL,
        name TEXT, summary TEXT NOT NULL
    );
    CREATE INDEX ended_by_start ON ended (started, sandbox, tenant, name);
    CREATE TABLE usage (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
        UPDATE usage SET bytes = bytes - old.bytes WHERE tenant = old.tenant;
        DELETE FROM ended WHERE sequence = old.sequence;
    END;";

/// Which entries to read.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    /// `None` stands for all tenants.
    pub tenant: Option<String>,
    pub sandbox: Option<String>,
    /// `None` stands for all kinds.
    pub kinds: Option<Vec<&'static str>>,
    /// Without a cursor, the newest entries are read.
    pub after: Option<String>,
    /// The earliest time, in milliseconds since 1970.
    pub since: i64,
    /// The latest time; `None` for no limit.
    pub until: Option<i64>,
    pub limit: usize,
}

/// Which ended sandboxes to read, in the order of their creation.
pub(crate) struct EndedQuery {
    /// `None` stands for all tenants.
    pub tenant: Option<String>,
    /// A whole name, or the start of an id.
    pub called: Option<String>,
    /// The time of creation and the id of the sandbox to go on from.
    pub after: Option<(i64, String)>,
    pub is_ascending: bool,
    pub limit: usize,
}

pub(super) struct Store {
    connection: Connection,
    dir: PathBuf,
    /// Names this file in cursors, as each node of a cluster numbers its own entries.
    id: String,
    max_bytes: u64,
}

/// Opening.
impl Store {
    pub(super) fn open(dir: &Path, max_bytes: u64) -> Result<Self> {
        let path = dir.join(HISTORY_FILE);
        create_private(&path)?;
        let mut connected = connect(&path);
        if let Err(error) = &connected
            && matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
        {
            tracing::warn!(%error, "the history is damaged, and starts afresh; {DAMAGED_FILE} has the old file");
            fs::rename(&path, dir.join(DAMAGED_FILE)).on("rename", &path)?;
            let _ = fs::remove_file(dir.join(LOG_FILE));
            create_private(&path)?;
            connected = connect(&path);
        }
        let (mut connection, version) = connected?;
        if version > VERSION {
            let why = format!("{} has the newer format {version}; upgrade to read it", path.display());
            return Err(Kind::Internal.because(why));
        }
        if version == 0 {
            check_room(dir)?;
            let transaction = connection.transaction()?;
            transaction.execute_batch(SCHEMA)?;
            transaction.execute("INSERT INTO identity VALUES (?)", [random::id()])?;
            transaction.pragma_update(None, "user_version", VERSION)?;
            transaction.commit()?;
        }
        let id = connection.query_one("SELECT id FROM identity", [], |row| row.get(0))?;
        Ok(Self { connection, dir: dir.into(), id, max_bytes })
    }
}

/// SQLite gives its log the mode of this file.
fn create_private(path: &Path) -> Result<()> {
    File::options().append(true).create(true).mode(0o600).open(path).on("create", path)?;
    Ok(())
}

/// Also returns the file's version, which is 0 for a new file.
fn connect(path: &Path) -> rusqlite::Result<(Connection, u32)> {
    let connection = Connection::open(path)?;
    // Exclusive, so that the write-ahead log needs no shared memory. Commands' text is wiped when it is deleted.
    connection.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL;
         PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 4194304",
    )?;
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version == 0 {
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    connection.query_one("PRAGMA journal_mode = WAL", [], |_| Ok(()))?;
    Ok((connection, version))
}

fn check_room(dir: &Path) -> Result<()> {
    let disk = rustix::fs::statvfs(dir).map_err(std::io::Error::from).on("measure", dir)?;
    if disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES {
        return Err(Kind::Capacity.because("the data directory's disk has less than 16 MiB free"));
    }
    Ok(())
}

/// Writing.
impl Store {
    /// Writes all of `batch` or none, and removes what is then over the limits.
    pub(super) fn append(&mut self, batch: &[Pending]) -> Result<()> {
        check_room(&self.dir)?;
        let transaction = self.connection.transaction()?;
        let mut ordinals: BTreeMap<(&str, Class), i64> = BTreeMap::new();
        let mut added_bytes: BTreeMap<&str, usize> = BTreeMap::new();
        for entry in batch {
            let series = (entry.sandbox.as_str(), entry.class);
            let last = match ordinals.get(&series) {
                Some(last) => *last,
                None => last_ordinal(&transaction, entry)?,
            };
            ordinals.insert(series, last + 1);
            *added_bytes.entry(&entry.tenant).or_default() += insert(&transaction, entry, last + 1)?;
        }
        for (tenant, bytes) in added_bytes {
            let count = "INSERT INTO usage VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = bytes + ?2";
            transaction.prepare_cached(count)?.execute(params![tenant, bytes])?;
        }
        for ((sandbox, class), last) in ordinals {
            let excess = last - i64::from(class.max_stored());
            if excess > 0 {
                let trim = "DELETE FROM entries WHERE sandbox = ? AND class = ? AND ordinal <= ?";
                transaction.prepare_cached(trim)?.execute(params![sandbox, class as u8, excess])?;
            }
        }
        evict(&transaction, self.max_bytes)?;
        Ok(transaction.commit()?)
    }

    /// Removes the entries from before `time`, and gives their space back to the file system.
    pub(super) fn expire(&mut self, time: i64) -> Result<()> {
        check_room(&self.dir)?;
        let transaction = self.connection.transaction()?;
        transaction.execute("DELETE FROM entries WHERE time < ?", [time])?;
        // The operator may have lowered the limit since the last start.
        evict(&transaction, self.max_bytes)?;
        transaction.execute("DELETE FROM usage WHERE bytes = 0", [])?;
        transaction.commit()?;
        self.connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
        // Until then the deleted entries are still in the files.
        self.connection.query_one("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?;
        Ok(())
    }
}

fn last_ordinal(transaction: &Transaction<'_>, entry: &Pending) -> rusqlite::Result<i64> {
    transaction
        .prepare_cached("SELECT ifnull(max(ordinal), 0) FROM entries WHERE sandbox = ? AND class = ?")?
        .query_one(params![entry.sandbox, entry.class as u8], |row| row.get(0))
}

/// Returns how many bytes the entry counts for.
fn insert(transaction: &Transaction<'_>, entry: &Pending, ordinal: i64) -> rusqlite::Result<usize> {
    let Pending { time, tenant, sandbox, class, details, ended } = entry;
    let kind = details.kind();
    let details = serde_json::to_string(details).expect("plain data always encodes");
    let summary =
        ended.as_ref().map(|ended| serde_json::to_string(ended).expect("plain data always encodes"));
    let overhead = ROW_OVERHEAD + 2 * (tenant.len() + sandbox.len());
    let bytes = details.len() + overhead + summary.as_ref().map_or(0, |summary| summary.len() + overhead);
    let sequence = transaction
        .prepare_cached("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?
        .insert(params![time, tenant, sandbox, *class as u8, ordinal, kind, bytes, details])?;
    if let Some(ended) = ended {
        let row = params![sequence, ended.started, sandbox, tenant, ended.change.name, summary];
        transaction.prepare_cached("INSERT INTO ended VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
    }
    Ok(bytes)
}

/// While the history is too large, the tenant that has the most loses its oldest entries. So a tenant loses nothing
/// while it has less than an equal share.
fn evict(transaction: &Transaction<'_>, max_bytes: u64) -> rusqlite::Result<()> {
    let mut total = transaction.prepare_cached("SELECT ifnull(sum(bytes), 0) FROM usage")?;
    while total.query_one([], |row| row.get::<_, u64>(0))? > max_bytes {
        let remove = "DELETE FROM entries WHERE sequence IN (
            SELECT sequence FROM entries WHERE tenant = (SELECT tenant FROM usage ORDER BY bytes DESC LIMIT 1)
            ORDER BY sequence LIMIT ?)";
        if transaction.prepare_cached(remove)?.execute([EVICTION_STEP])? == 0 {
            break;
        }
    }
    Ok(())
}

/// Reading.
impl Store {
    pub(super) fn entries(&self, selection: &Selection) -> Result<Page<Entry>> {
        let after = selection.after.as_deref().map(|cursor| self.sequence_in(cursor)).transpose()?;
        let source = match (&selection.sandbox, &selection.tenant) {
            (Some(_), _) => "INDEXED BY entries_by_sandbox WHERE sandbox = :sandbox AND tenant = :tenant",
            (None, Some(_)) => "WHERE :sandbox IS NULL AND tenant = :tenant",
            (None, None) => "WHERE :sandbox IS NULL AND :tenant IS NULL",
        };
        let order = if after.is_some() { "ASC" } else { "DESC" };
        let mut statement = self.connection.prepare_cached(&format!(
            "SELECT sequence, time, tenant, sandbox, details FROM entries {source} AND sequence > :after
             AND time BETWEEN :since AND :until AND (:kinds IS NULL OR instr(:kinds, kind))
             ORDER BY sequence {order} LIMIT :limit"
        ))?;
        let mut rows = statement.query(named_params! {
            ":sandbox": selection.sandbox,
            ":tenant": selection.tenant,
            ":after": after.unwrap_or(0),
            ":since": selection.since,
            ":until": selection.until.unwrap_or(i64::MAX),
            ":kinds": selection.kinds.as_ref().map(|kinds| kinds.join(",")),
            // One more row tells whether another page follows.
            ":limit": selection.limit + usize::from(after.is_some()),
        })?;
        let mut entries = Vec::new();
        let mut last_read = after.unwrap_or(0);
        for _ in 0..selection.limit {
            let Some(row) = rows.next()? else { break };
            last_read = row.get("sequence")?;
            entries.extend(read_entry(row)?);
        }
        let more = rows.next()?.is_some();
        if after.is_none() {
            entries.reverse();
        }
        // A follower need not look again at the entries that it has not selected.
        let sequence = if more { last_read } else { self.last_sequence()? };
        Ok(Page { entries, cursor: format!("{}-{sequence}", self.id), more })
    }

    fn last_sequence(&self) -> rusqlite::Result<i64> {
        let mut statement =
            self.connection.prepare_cached("SELECT ifnull(max(seq), 0) FROM sqlite_sequence")?;
        statement.query_one([], |row| row.get(0))
    }

    /// A cursor has a part for each node, as `ID-SEQUENCE.ID-SEQUENCE`. If none is ours, all our entries are new.
    fn sequence_in(&self, cursor: &str) -> Result<i64> {
        if cursor == START {
            return Ok(0);
        }
        let invalid =
            || Kind::Invalid.because(format!("after must be {START}, or an earlier answer's cursor"));
        let mut own = 0;
        for part in cursor.split('.') {
            let (id, sequence) = part.split_once('-').ok_or_else(invalid)?;
            let sequence = sequence.parse().map_err(|_| invalid())?;
            if id == self.id {
                own = sequence;
            }
        }
        Ok(own)
    }

    pub(super) fn tenant_of(&self, id: &str) -> Result<Option<String>> {
        let mut statement =
            self.connection.prepare_cached("SELECT tenant FROM entries WHERE sandbox = ? LIMIT 1")?;
        Ok(statement.query_row([id], |row| row.get(0)).optional()?)
    }

    pub(super) fn end_of(&self, id: &str) -> Result<Option<Ended>> {
        let mut statement = self.connection.prepare_cached(
            "SELECT summary FROM entries CROSS JOIN ended USING (sequence)
             WHERE entries.sandbox = ? AND class = ? ORDER BY ordinal DESC LIMIT 1",
        )?;
        let summary: Option<String> =
            statement.query_row(params![id, Class::State as u8], |row| row.get(0)).optional()?;
        Ok(summary.and_then(|json| serde_json::from_str(&json).ok()))
    }

    pub(super) fn ended(&self, query: &EndedQuery, is_wanted: impl Fn(&Ended) -> bool) -> Result<Vec<Ended>> {
        let (comparison, order, first) =
            if query.is_ascending { (">", "ASC", i64::MIN) } else { ("<", "DESC", i64::MAX) };
        let (started, id) = query.after.clone().unwrap_or((first, String::new()));
        let mut statement = self.connection.prepare_cached(&format!(
            "SELECT summary FROM ended WHERE (started, sandbox) {comparison} (:started, :id)
             AND (:tenant IS NULL OR tenant = :tenant)
             AND (:called IS NULL OR name = :called COLLATE NOCASE OR instr(sandbox, lower(:called)) = 1)
             ORDER BY started {order}, sandbox {order}"
        ))?;
        let mut rows = statement.query(named_params! {
            ":started": started,
            ":id": id,
            ":tenant": query.tenant,
            ":called": query.called,
        })?;
        let mut found = Vec::new();
        while found.len() < query.limit
            && let Some(row) = rows.next()?
        {
            let summary: String = row.get(0)?;
            found.extend(serde_json::from_str(&summary).ok().filter(&is_wanted));
        }
        Ok(found)
    }
}

/// `None` for an entry of a kind that only a newer release knows.
fn read_entry(row: &Row<'_>) -> rusqlite::Result<Option<Entry>> {
    let json: String = row.get("details")?;
    let Ok(details) = serde_json::from_str::<Details>(&json) else { return Ok(None) };
    Ok(Some(Entry {
        time: precise_timestamp(row.get("time")?),
        sandbox: row.get("sandbox")?,
        tenant: row.get("tenant")?,
        level: wording::level(&details),
        message: wording::message(&details),
        details,
    }))
}
