//! The database on a disk that has no room.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fastrand::Rng;

use super::disk::Unsynced;
use super::machine::{Machine, with_machine};
use super::operations::{Operation, RUNNING};
use super::scene::Stage;
use super::supervisor::{Crash, Space};
use super::world::World;
use crate::daemon::Kind;
use crate::daemon::ballast::{BALLAST_BYTES, BALLAST_FILE};
use crate::daemon::database::{Database, Survive, Table};
use crate::daemon::tests::database::Row;

fn set_space(machine: &Machine, space: Space) {
    machine.supervise(move |supervisor| supervisor.space = space);
}

fn has_ballast(machine: &Machine) -> bool {
    let file = fs::metadata(machine.host.data_dir().join(BALLAST_FILE));
    file.is_ok_and(|file| file.blocks() * 512 >= u64::from(BALLAST_BYTES))
}

fn open_table(machine: &Machine) -> Table<Row> {
    Table::load(&Database::open(&machine.host.data_dir()).unwrap()).unwrap()
}

#[test]
fn a_write_to_a_full_disk_takes_the_ballast_which_comes_back_when_there_is_room() {
    with_machine(|machine| {
        let table = open_table(machine);
        let put = |id: &str| table.put(Row(id.into()), Survive::HostCrash).map(|_| ());
        assert!(has_ballast(machine));

        set_space(machine, Space::Full);
        put("in the ballast's room").unwrap();
        assert!(!has_ballast(machine));

        set_space(machine, Space::Full);
        assert_eq!(put("refused").unwrap_err().kind, Kind::Capacity);
        assert!(table.get("refused").is_none());

        set_space(machine, Space::Ample);
        put("with room").unwrap();
        assert!(has_ballast(machine));
    });
}

#[test]
fn a_database_opens_on_a_full_disk_even_with_no_ballast() {
    with_machine(|machine| {
        let table = open_table(machine);
        table.put(Row("kept".into()), Survive::HostCrash).unwrap();
        let with_a_log = machine.disk();
        drop(table);
        let closed = machine.disk();

        for disk in [with_a_log, closed] {
            machine.crash_with(disk, Crash::Daemon, &mut Rng::with_seed(0));
            fs::remove_file(machine.host.data_dir().join(BALLAST_FILE)).unwrap();
            set_space(machine, Space::Full);
            assert!(open_table(machine).get("kept").is_some());
            set_space(machine, Space::Ample);
        }
    });
}

#[test]
fn opening_a_database_on_a_full_disk_leaves_room_for_other_files() {
    with_machine(|machine| {
        drop(open_table(machine));
        set_space(machine, Space::Full);
        let _table = open_table(machine);
        fs::write(machine.host.data_dir().join("address"), "127.0.0.1").unwrap();
    });
}

#[test]
fn a_daemon_starts_on_a_full_disk_and_its_changes_there_are_durable() {
    with_machine(|machine| {
        let mut rng = Rng::with_seed(0);
        let mut scene = Stage::build(machine).set(machine, Operation::StartAfterCrash, &mut rng);
        set_space(machine, Space::Full);
        for operation in [Operation::StartAfterCrash, Operation::Kill(RUNNING)] {
            operation.perform(&mut machine.host, &mut scene.ids).unwrap();
            operation.apply(&mut scene.world);
        }
        machine.crash(Crash::PowerCut(Unsynced::Dropped), &mut rng);
        machine.host.start();
        World::observe(&machine.host, &scene.ids).check(&[scene.world]).unwrap();
    });
}
