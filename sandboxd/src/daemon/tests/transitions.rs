//! Every pair of a state and a cause, against a table.

use crate::daemon::lifecycle::{Cause, ResumeAs, State};

const THEN: i64 = 1000;
const NOW: i64 = 2000;

/// The letter is the state, and the digit its snapshot. `s` was suspended earlier and `S` now. A last letter is the
/// state that the daemon must bring the sandbox back to. `-` means that the cause cannot happen in the state.
const TABLE: &str = "
    .                 gone  starting  R     R4    P     P4    s4    s4r   s4p   lost
    Create            starting -      -     -     -     -     -     -     -     -
    Started           -     R         -     -     -     -     -     -     -     -
    StartFailed       -     gone      -     -     -     -     -     -     -     -
    Pause             -     -         P     P4    -     -     -     -     -     -
    Resume            -     -         R     R4    R     R4    R4    R4    R4    -
    Suspend           -     -         S0    S5    S0    S5    -     -     -     -
    Evacuate          -     -         S0r   S5r   S0p   S5p   -     -     -     -
    Shed              -     -         S0    S5    S0    S5    -     -     -     -
    Checkpoint        -     -         R0    R5    P0    P5    -     -     -     -
    RollBack          -     -         R0    R5    R0    R5    R5    R5    R5    -
    Amend             -     -         R     R4    P     P4    s4    s4r   s4p   lost
    Kill              -     -         gone  gone  gone  gone  gone  gone  gone  gone
    TimeoutSuspend    -     -         S0    S5    S0    S5    -     -     -     -
    TimeoutKill       -     -         gone  gone  gone  gone  -     -     -     -
    RetentionExpired  -     -         -     -     -     -     gone  gone  gone  gone
    VmExited          -     -         lost  S4    lost  S4    -     -     -     -
    Load              -     -         -     -     -     -     s4    S4r   S4p   lost
    LoadAfterCrash    -     -         lost  S4r   lost  S4p   S4    S4r   S4p   lost
    Adopt             -     -         R     R4    P     P4    -     -     -     -
    Moved             -     -         gone  gone  gone  gone  gone  gone  gone  gone
    RemovalFailed     -     -         lost  lost  lost  lost  lost  lost  lost  lost
";

/// The name of a state in the table. A new state does not compile here; give it a column.
fn name_of(state: State) -> String {
    let snapshot = state.snapshot().map(|number| number.to_string()).unwrap_or_default();
    match state {
        State::Gone => "gone".into(),
        State::Starting => "starting".into(),
        State::Lost => "lost".into(),
        State::Running { .. } => format!("R{snapshot}"),
        State::Paused { .. } => format!("P{snapshot}"),
        State::Suspended { since, resume_as, .. } => {
            let letter = if since == NOW { "S" } else { "s" };
            let back_to = match resume_as {
                None => "",
                Some(ResumeAs::Running) => "r",
                Some(ResumeAs::Paused) => "p",
            };
            format!("{letter}{snapshot}{back_to}")
        }
    }
}

const STATES: [State; 10] = [
    State::Gone,
    State::Starting,
    State::Running { checkpoint: None },
    State::Running { checkpoint: Some(4) },
    State::Paused { checkpoint: None },
    State::Paused { checkpoint: Some(4) },
    State::Suspended { snapshot: 4, since: THEN, resume_as: None },
    State::Suspended { snapshot: 4, since: THEN, resume_as: Some(ResumeAs::Running) },
    State::Suspended { snapshot: 4, since: THEN, resume_as: Some(ResumeAs::Paused) },
    State::Lost,
];

/// The cause of the table's next row. A new cause does not compile here; give it a row.
fn next_cause(cause: Cause) -> Option<Cause> {
    use Cause::*;
    Some(match cause {
        Create => Started,
        Started => StartFailed,
        StartFailed => Pause,
        Pause => Resume,
        Resume => Suspend,
        Suspend => Evacuate,
        Evacuate => Shed,
        Shed => Checkpoint,
        Checkpoint => RollBack,
        RollBack => Amend,
        Amend => Kill,
        Kill => TimeoutSuspend,
        TimeoutSuspend => TimeoutKill,
        TimeoutKill => RetentionExpired,
        RetentionExpired => VmExited,
        VmExited => Load,
        Load => LoadAfterCrash,
        LoadAfterCrash => Adopt,
        Adopt => Moved,
        Moved => RemovalFailed,
        RemovalFailed => return None,
    })
}

#[test]
fn every_pair_of_a_state_and_a_cause_leads_where_the_table_says() {
    let mut rows = TABLE.trim().lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let header = rows.next().unwrap();
    assert_eq!(header[1..], STATES.map(name_of));

    for cause in std::iter::successors(Some(Cause::Create), |&cause| next_cause(cause)) {
        let row = rows.next().unwrap();
        assert_eq!(row[0], format!("{cause:?}"));
        let found = STATES.map(|state| state.after(cause, NOW).map_or("-".into(), name_of));
        assert_eq!(row[1..], found, "{cause:?}");
    }
    assert_eq!(rows.next(), None);
}
