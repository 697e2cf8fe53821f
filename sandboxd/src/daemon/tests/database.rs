//! What the database says of its own damage.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::daemon::database::{DATABASE_FILE, Database, Record, Survive, Table};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row(pub String);

impl Record for Row {
    const KIND: &'static str = "row";

    fn id(&self) -> &str {
        &self.0
    }
}

#[test]
fn rows_that_cannot_be_decoded_are_named_and_the_rest_load() {
    let dir = tempfile::tempdir().unwrap();
    let database = Database::open(dir.path()).unwrap();
    Table::load(&database).unwrap().put(Row("sound".into()), Survive::DaemonCrash).unwrap();
    database.execute("INSERT INTO records VALUES ('row', 'garbled', x'00'), ('row', 'no blob', 7)");

    let (table, unreadable) = Table::<Row>::load_readable(&database).unwrap();
    assert_eq!(unreadable, ["garbled", "no blob"]);
    assert!(table.get("sound").is_some());
    assert!(Table::<Row>::load(&database).err().unwrap().message.contains("the row garbled"));
}

#[test]
fn a_damaged_page_is_an_integrity_fault() {
    let dir = tempfile::tempdir().unwrap();
    let database = Database::open(dir.path()).unwrap();
    Table::load(&database).unwrap().put(Row("sound".into()), Survive::DaemonCrash).unwrap();
    assert_eq!(database.integrity_faults().unwrap(), [""; 0]);
    drop(database);

    // The third page is the index of the records.
    let file = File::options().write(true).open(dir.path().join(DATABASE_FILE)).unwrap();
    file.write_all_at(&[0xff; 4096], 2 * 4096).unwrap();
    assert!(!Database::open(dir.path()).unwrap().integrity_faults().unwrap().is_empty());
}
