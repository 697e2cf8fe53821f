//! The history's limits, and what it does with a damaged file. No VM is needed.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use super::queue::{Class, Pending, Queue};
use super::runs::masked_start;
use super::store::{DAMAGED_FILE, EndedQuery, HISTORY_FILE, Selection, Store};
use crate::schema::history::{Cause, Details, Ended, Run, START, StateChange};
use crate::schema::sandboxes::State;

const ROOMY: u64 = 1 << 30;

fn command(tenant: &str, sandbox: &str, text: impl ToString) -> Pending {
    Pending::new(tenant, sandbox, Details::Command(Run { text: Some(text.to_string()), ..Run::default() }))
}

fn end(tenant: &str, sandbox: &str, started: i64) -> Pending {
    let change = StateChange {
        state: State::Ended,
        cause: Cause::Timeout,
        detail: None,
        point: None,
        fork_of: None,
        name: Some(format!("Name-{sandbox}")),
        template: "base".into(),
        cpu_count: 1,
        memory_mib: 128,
        started_at: String::new(),
        end_at: String::new(),
    };
    let entry = Pending::new(tenant, sandbox, Details::State(change.clone()));
    let metadata = BTreeMap::new();
    let ended =
        Ended { id: sandbox.into(), tenant: tenant.into(), started, ended: 0, disk_mib: 1, metadata, change };
    Pending { ended: Some(Box::new(ended)), ..entry }
}

fn messages(store: &Store, tenant: &str, sandbox: Option<&str>) -> Vec<String> {
    let selection = Selection {
        tenant: Some(tenant.into()),
        sandbox: sandbox.map(String::from),
        limit: 100_000,
        ..Selection::default()
    };
    store.entries(&selection).unwrap().entries.into_iter().map(|entry| entry.message).collect()
}

#[test]
fn a_noisy_sandbox_pushes_out_only_its_own_entries_of_the_same_class() {
    let dir = tempfile::tempdir().unwrap();
    let mut store = Store::open(dir.path(), ROOMY).unwrap();
    store.append(&[command("team", "quiet", "once"), end("team", "noisy", 0)]).unwrap();
    for batch in 0..3 {
        let commands = (0..1000).map(|number| command("team", "noisy", batch * 1000 + number));
        store.append(&commands.collect::<Vec<_>>()).unwrap();
    }
    let noisy = messages(&store, "team", Some("noisy"));
    assert_eq!(noisy[..2], ["ended, as its timeout passed", "command started: 1000"]);
    assert_eq!(noisy.len(), 2001);
    assert_eq!(messages(&store, "team", Some("quiet")), ["command started: once"]);
}

#[test]
fn a_noisy_tenant_pushes_out_only_its_own_entries_and_the_file_stays_near_its_limit() {
    const LIMIT: u64 = 1 << 20;
    let dir = tempfile::tempdir().unwrap();
    let mut store = Store::open(dir.path(), LIMIT).unwrap();
    store.append(&[end("quiet", "first", 0), end("noisy", "second", 0)]).unwrap();
    for batch in 0..40 {
        let commands =
            (0..500).map(|number| command("noisy", &format!("{number:020}"), format!("{batch:<200}")));
        store.append(&commands.collect::<Vec<_>>()).unwrap();
    }
    assert!(store.end_of("first").unwrap().is_some());
    assert!(store.end_of("second").unwrap().is_none());
    assert!(messages(&store, "noisy", None).last().unwrap().starts_with("command started: 39"));
    drop(store);
    let file = fs::metadata(dir.path().join(HISTORY_FILE)).unwrap();
    assert!((LIMIT / 2..LIMIT * 3 / 2).contains(&file.len()), "{}", file.len());
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
}

#[test]
fn an_expired_entry_leaves_no_trace_in_the_files() {
    let dir = tempfile::tempdir().unwrap();
    let mut store = Store::open(dir.path(), ROOMY).unwrap();
    let old =
        [command("team", "a", "confidential"), end("team", "a", 0)].map(|entry| Pending { time: 5, ..entry });
    store.append(&old).unwrap();
    store.append(&[command("team", "b", "recent")]).unwrap();
    store.expire(6).unwrap();
    assert_eq!(messages(&store, "team", None), ["command started: recent"]);
    assert!(store.end_of("a").unwrap().is_none());
    for file in fs::read_dir(dir.path()).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains("confidential"));
    }
}

#[test]
fn a_cursor_gives_each_entry_once_even_across_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let mut cursor = START.to_owned();
    let mut seen = Vec::new();
    for round in 0..3 {
        let mut store = Store::open(dir.path(), ROOMY).unwrap();
        for number in 0..5 {
            store
                .append(&[command("team", "a", round * 5 + number), command("other", "b", "hidden")])
                .unwrap();
        }
        loop {
            let after = Some(cursor);
            let selection =
                Selection { tenant: Some("team".into()), after, limit: 2, ..Selection::default() };
            let page = store.entries(&selection).unwrap();
            seen.extend(page.entries.into_iter().map(|entry| entry.message));
            cursor = page.cursor;
            if !page.more {
                break;
            }
        }
    }
    assert_eq!(seen, Vec::from_iter((0..15).map(|number| format!("command started: {number}"))));
}

#[test]
fn ended_sandboxes_are_found_by_tenant_name_and_place() {
    let dir = tempfile::tempdir().unwrap();
    let mut store = Store::open(dir.path(), ROOMY).unwrap();
    store
        .append(&[end("team", "cc", 3), end("team", "aa", 1), end("other", "bb", 2), end("team", "ab", 1)])
        .unwrap();
    let ids =
        |query| Vec::from_iter(store.ended(&query, |_| true).unwrap().into_iter().map(|ended| ended.id));
    let all = || EndedQuery { tenant: None, called: None, after: None, is_ascending: true, limit: 10 };
    assert_eq!(ids(all()), ["aa", "ab", "bb", "cc"]);
    assert_eq!(
        ids(EndedQuery { tenant: Some("team".into()), is_ascending: false, ..all() }),
        ["cc", "ab", "aa"]
    );
    assert_eq!(ids(EndedQuery { after: Some((1, "aa".into())), limit: 2, ..all() }), ["ab", "bb"]);
    assert_eq!(ids(EndedQuery { called: Some("A".into()), ..all() }), ["aa", "ab"]);
    assert_eq!(ids(EndedQuery { called: Some("name-CC".into()), ..all() }), ["cc"]);
}

#[test]
fn a_damaged_file_is_set_aside_and_a_newer_one_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(HISTORY_FILE);
    fs::write(&path, "no database, but long enough to be read as one".repeat(100)).unwrap();
    Store::open(dir.path(), ROOMY).unwrap().append(&[command("team", "a", "new")]).unwrap();
    assert!(dir.path().join(DAMAGED_FILE).exists());

    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 2).unwrap();
    let refusal = Store::open(dir.path(), ROOMY).err().unwrap();
    assert!(refusal.message.contains("newer format 2"), "{refusal}");
}

#[test]
fn a_full_queue_drops_only_that_tenants_entries_and_says_how_many() {
    let mut queue = Queue::default();
    queue.enrol("a", "noisy");
    for _ in 0..Class::Run.max_waiting() + 7 {
        queue.push(command("noisy", "a", ""));
    }
    queue.push(command("quiet", "b", ""));
    queue.push(end("noisy", "a", 0));
    let batch = queue.take();
    let last: Vec<_> = batch[Class::Run.max_waiting()..].iter().map(|entry| &entry.details).collect();
    assert!(matches!(last[..], [Details::Command(_), Details::Omitted { count: 7 }, Details::State(_)]));
}

#[test]
fn decisions_beyond_a_sandboxs_rate_are_counted_in_the_next_one() {
    let mut queue = Queue::default();
    queue.enrol("a", "team");
    let now = Instant::now();
    assert_eq!((0..1500).filter_map(|_| queue.admit_decision("a", now)).count(), 1000);
    assert_eq!(queue.admit_decision("a", now + super::RETRY_DELAY).unwrap().omitted, 500);
    assert!(queue.admit_decision("a-build", now).is_none());
}

#[test]
fn text_is_cut_short_and_no_part_of_a_secret_is_left() {
    let secrets = ["abcd", "cdef", ""].map(String::from);
    assert_eq!(masked_start("é abcdef abcd.", &secrets), "é [secret] [secret].");
    let padding = "x".repeat(254);
    assert_eq!(masked_start(&format!("{padding}abcd"), &secrets), format!("{padding}[secret]…"));
    assert_eq!(masked_start(&"é".repeat(200), &[]), "é".repeat(128) + "…");
}
