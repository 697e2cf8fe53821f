//! Describes the sandboxes that have ended.

use crate::api::Api;
use crate::api::sandboxes::ENVD_VERSION;
use crate::daemon::{Key, Kind, Refusal, describe_cause};
use crate::schema::history::Ended;
use crate::schema::sandboxes::{Connection, Lifecycle, Sandbox, State};
use crate::schema::timestamp;

/// The history keeps no token, mount, port or network rule, so those are empty.
pub(in crate::api) fn describe_ended(api: &Api, ended: Ended) -> Sandbox {
    let end_message = describe_cause(&ended.change);
    let change = ended.change;
    Sandbox {
        connection: Connection {
            id: ended.id,
            alias: change.template.clone(),
            template: change.template,
            client: "sandboxd".into(),
            envd_version: ENVD_VERSION.into(),
            cpu_count: change.cpu_count,
            memory_mib: change.memory_mib,
            ..Connection::default()
        },
        tenant: Some(ended.tenant),
        name: change.name,
        state: State::Ended,
        status: State::Ended,
        failure: change.detail,
        started_at: change.started_at,
        end_at: change.end_at,
        ended_at: Some(timestamp(ended.ended)),
        end_cause: Some(change.cause),
        end_message: Some(end_message),
        disk_mib: ended.disk_mib,
        metadata: ended.metadata,
        lifecycle: Lifecycle { on_timeout: "kill".into(), auto_resume: false },
        node: api.cluster().map(|cluster| cluster.node_name.clone()),
        ..Sandbox::default()
    }
}

/// If a sandbox was not found as it has ended, adds when and why to the refusal.
pub(in crate::api) async fn explain_end(api: &Api, caller: &Key, id: &str, mut refusal: Refusal) -> Refusal {
    if refusal.kind == Kind::NotFound
        && api.daemon.sandboxes.get(id).is_none()
        && let Some(journal) = &api.daemon.journal
        && let Ok(Some(ended)) = journal.end_of(&caller.tenant, id).await
    {
        let cause = describe_cause(&ended.change);
        refusal.message += &format!("; it ended at {}, as {cause}", timestamp(ended.ended));
    }
    refusal
}
