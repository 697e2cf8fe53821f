//! The tools that act on a sandbox as a whole. Once begun, each runs to its end even if it is cancelled.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::call::{Call, Outcome};
use super::results::success;
use crate::schema::lifecycle::{self, Forked};
use crate::schema::snapshots::{NewSnapshot, Snapshot};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Nothing {}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Fork {
    /// How many copies to make, from 1 to 100: 1 by default.
    count: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Rollback {
    /// An id that snapshot returned.
    snapshot: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct SnapshotResult {
    /// The snapshot's id.
    snapshot: String,
}

#[derive(Default, Serialize, JsonSchema)]
pub(super) struct ForkResult {
    /// The ids of the copies.
    sandboxes: Vec<String>,
    /// The cause for each copy that could not be made.
    failures: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct SandboxResult {
    /// The id of the sandbox that the tool acted on.
    sandbox: String,
}

pub(super) async fn snapshot(Call { session, sandbox, .. }: Call, _: Nothing) -> Outcome {
    let path = format!("/sandboxes/{}/snapshots", sandbox.id);
    let snapshot: Snapshot = session.daemon.post(&path, &NewSnapshot::default()).await?;
    session.add_snapshot(snapshot.id.clone());
    success(snapshot.id.clone(), &SnapshotResult { snapshot: snapshot.id })
}

pub(super) async fn fork(Call { session, sandbox, .. }: Call, Fork { count }: Fork) -> Outcome {
    let request = lifecycle::Fork { count, timeout: session.timeout(), ..Default::default() };
    let copies: Vec<Forked> =
        session.daemon.post(&format!("/sandboxes/{}/fork", sandbox.id), &request).await?;
    let mut lines = Vec::new();
    let mut forked = ForkResult::default();
    for copy in copies {
        match copy {
            Forked::Sandbox(copy) => {
                lines.push(copy.id.clone());
                forked.sandboxes.push(copy.id.clone());
                session.add_sandbox(copy);
            }
            Forked::Error(problem) => {
                lines.push(format!("failed: {}", problem.message));
                forked.failures.push(problem.message);
            }
        }
    }
    success(lines.join("\n"), &forked)
}

pub(super) async fn roll_back(
    Call { session, sandbox, .. }: Call,
    Rollback { snapshot }: Rollback,
) -> Outcome {
    let snapshot = snapshot.trim().to_ascii_lowercase();
    session.check_snapshot(&snapshot)?;
    session
        .daemon
        .act(&format!("/sandboxes/{}/rollback", sandbox.id), &lifecycle::Rollback { snapshot })
        .await?;
    success("rolled back", &SandboxResult { sandbox: sandbox.id })
}

pub(super) async fn kill(Call { session, sandbox, .. }: Call, _: Nothing) -> Outcome {
    session.daemon.delete(&format!("/sandboxes/{}", sandbox.id)).await?;
    session.forget_sandbox(&sandbox.id).await;
    success("ended", &SandboxResult { sandbox: sandbox.id })
}
