//! A crash or an I/O error at each step of each operation loses nothing that was acknowledged.
//!
//! The whole daemon runs on its real database and files, under a seccomp filter that hands each call on a file to a
//! supervisor. Each such call is a step. At one step, the supervisor makes calls fail, or keeps the disk as a crash
//! would leave it. The host is then compared with a model, before and after a restart.

mod calls;
mod disk;
mod full_disk;
mod machine;
mod operations;
mod point;
mod scene;
mod seccomp;
mod supervisor;
mod world;

use fastrand::Rng;
use rustix::io::Errno;

use self::calls::Action;
use self::machine::with_machine;
use self::operations::{Operation, RUNNING, SUSPENDED, UNSTORED};
use self::point::{Point, Sequel, steps_of};
use self::scene::Stage;
use self::supervisor::{Crash, Fault};
use self::world::NEW;

const SEED: u64 = 15;
/// A short run takes at most this many points of each operation, by chance.
const POINTS_PER_OPERATION: usize = 33;
const MIN_POINTS: usize = 1000;

#[test]
fn no_crash_or_io_error_at_any_step_loses_what_was_acknowledged() {
    let is_full_run = std::env::var_os("SANDBOXD_TEST_FULL").is_some();
    with_machine(|machine| {
        let mut rng = Rng::with_seed(SEED);
        let stage = Stage::build(machine);
        let mut struck = 0;
        let mut failed = 0;
        for &operation in operations::ALL {
            let steps = steps_of(operation, machine, &stage, &mut rng);
            let mut points = Point::all_of(operation, &steps, &mut rng);
            let total = points.len();
            if !is_full_run {
                rng.shuffle(&mut points);
                points.truncate(POINTS_PER_OPERATION);
            }
            let crashes = points.iter().filter(|point| matches!(point.fault, Fault::Crash(_))).count();
            println!("{operation:?}: {crashes} crashes and {} errors, of {total}", points.len() - crashes);
            for point in points {
                let outcome = point.run(machine, &stage);
                struck += usize::from(outcome.has_struck);
                if let Err(loss) = outcome.verdict {
                    println!("{loss}");
                    failed += 1;
                }
            }
        }
        println!("{struck} points struck");
        assert_eq!(failed, 0, "the points above failed");
        assert!(struck >= MIN_POINTS, "only {struck} points struck");
    });
}

/// Few random points meet this case: the commit is whole in the log, and the caller hears that it failed.
#[test]
fn a_failed_commit_that_a_crash_brings_back_still_has_its_files() {
    let operations = [
        Operation::Checkpoint(RUNNING),
        Operation::RollBack(RUNNING),
        Operation::Snapshot { sandbox: RUNNING, name: NEW },
        Operation::Kill(SUSPENDED),
    ];
    with_machine(|machine| {
        let mut rng = Rng::with_seed(SEED);
        let stage = Stage::build(machine);
        for operation in operations {
            let steps = steps_of(operation, machine, &stage, &mut rng);
            // The last sync is the commit's.
            let step = steps.iter().rposition(|step| step.action == Action::Sync).unwrap();
            for fault in [Fault::LastingError(Errno::NOSPC), Fault::LastingError(Errno::IO)] {
                for sequel in Sequel::all(step / 2) {
                    let point =
                        Point { operation, step, fault, sequel, later_crash: Crash::Daemon, seed: SEED };
                    point.run(machine, &stage).verdict.unwrap();
                }
            }
        }
    });
}

#[test]
fn a_sync_that_is_left_out_is_caught() {
    let planted = [
        ("sandboxd.db-wal", Operation::SetEgress(RUNNING)),
        ("manifest", Operation::Checkpoint(RUNNING)),
        ("sandboxes", Operation::Suspend(UNSTORED)),
    ];
    with_machine(|machine| {
        let mut rng = Rng::with_seed(SEED);
        let stage = Stage::build(machine);
        for (name, operation) in planted {
            let steps = steps_of(operation, machine, &stage, &mut rng);
            let mut points = Point::all_of(operation, &steps, &mut rng);
            // The crashes that follow the acknowledgement.
            points.retain(|point| point.step == steps.len());
            for ignored_sync in [None, Some(name)] {
                machine.supervise(move |supervisor| supervisor.ignored_sync = ignored_sync);
                let is_caught = points.iter().any(|point| point.run(machine, &stage).verdict.is_err());
                assert_eq!(is_caught, ignored_sync.is_some(), "{operation:?}, ignoring {ignored_sync:?}");
            }
            machine.supervise(|supervisor| supervisor.ignored_sync = None);
        }
    });
}
