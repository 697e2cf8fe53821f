//! What the first release stored in its database.

use std::fs;
use std::sync::Arc;

use serde_json::json;

use crate::daemon::database::{Database, Record, Table};
use crate::daemon::lifecycle::ResumeAs;
use crate::daemon::tenants::Tenant;
use crate::daemon::{Key, SandboxRecord, SnapshotRecord, State, StoredSecret};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/database-v1");

fn assert_has_one<T: Record>(database: &Arc<Database>, is_wanted: fn(&T) -> bool) {
    assert_eq!(Table::<T>::load(database).unwrap().filter(is_wanted).len(), 1, "{}", T::KIND);
}

#[test]
fn a_database_of_format_1_opens_whole_and_a_newer_one_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    for file in fs::read_dir(FIXTURE).unwrap() {
        let file = file.unwrap();
        fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    let database = Database::open(dir.path()).unwrap();
    assert_has_one(&database, |tenant: &Tenant| tenant.name == "team" && tenant.quotas.sandboxes == 5);
    assert_has_one(&database, |key: &Key| key.tenant == "team" && !key.admin);
    assert_has_one(&database, |secret: &StoredSecret| secret.value == "not-a-real-secret");
    assert_has_one(&database, |snapshot: &SnapshotRecord| snapshot.is_called("first"));
    assert_has_one(&database, |sandbox: &SandboxRecord| {
        let is_suspended = matches!(sandbox.state, State::Suspended { .. });
        is_suspended && sandbox.egress.policy.is_some() && sandbox.egress.secrets.len() == 1
    });

    database.execute("PRAGMA user_version = 2");
    drop(database);
    assert!(Database::open(dir.path()).err().unwrap().message.contains("newer format 2"));
}

#[test]
fn a_state_is_stored_in_the_fields_of_format_1() {
    let suspended = State::Suspended { snapshot: 3, since: 9, resume_as: Some(ResumeAs::Paused) };
    let cases = [
        (
            State::Running { checkpoint: None },
            json!({"state": "running", "suspended": 0, "stored": null, "resume_as": null}),
        ),
        (
            State::Paused { checkpoint: Some(2) },
            json!({"state": "paused", "suspended": 0, "stored": 2, "resume_as": null}),
        ),
        (suspended, json!({"state": "suspended", "suspended": 9, "stored": 3, "resume_as": "paused"})),
        (State::Lost, json!({"state": "lost", "suspended": 0, "stored": null, "resume_as": null})),
    ];
    for (state, stored) in cases {
        assert_eq!(serde_json::to_value(state).unwrap(), stored);
        assert_eq!(serde_json::from_value::<State>(stored).unwrap(), state);
    }
}
