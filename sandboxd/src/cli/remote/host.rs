//! `node` and `gc`: the commands for whoever operates the daemon.

use super::client::{Client, NoFields, WithJson, escape};
use crate::cli::output::Printer;
use crate::cli::{Failure, Progress};
use crate::schema::host::{Collected, Node};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum NodeAction {
    /// List the cluster's nodes
    Ls,
    /// Move a node's sandboxes to other nodes, and place no new sandboxes on the node
    Drain {
        /// The node's name or id
        node: String,
    },
    /// Place sandboxes on a drained node again
    Open {
        /// The node's name or id
        node: String,
    },
}

pub(super) fn node(client: &Client, out: &Printer, action: NodeAction) -> Result<(), Failure> {
    match action {
        NodeAction::Ls => list_nodes(client, out),
        NodeAction::Drain { node } => {
            let _progress = Progress::spinning("draining");
            client.act(&format!("/nodes/{}/drain", escape(&node)), &NoFields {})
        }
        NodeAction::Open { node } => client.delete(&format!("/nodes/{}/drain", escape(&node))),
    }
}

fn list_nodes(client: &Client, out: &Printer) -> Result<(), Failure> {
    let nodes: Vec<WithJson<Node>> = client.get("/nodes")?;
    out.table(&nodes, ["NAME", "ID", "DRAINING", "SANDBOXES", "MIB", "OF"], |node| {
        [
            node.name.clone(),
            node.id.clone(),
            node.draining.to_string(),
            node.sandboxes.to_string(),
            node.used_mib.to_string(),
            node.capacity_mib.to_string(),
        ]
    })?;
    Ok(())
}

pub(super) fn collect_garbage(client: &Client, out: &Printer) -> Result<(), Failure> {
    let progress = Progress::spinning("collecting");
    let collected: WithJson<Collected> = client.post("/gc", &NoFields {})?;
    drop(progress);
    let summary = format!(
        "forgot {} lost sandboxes, and removed {} folders and {} stored layers",
        collected.lost_sandboxes, collected.stray_folders, collected.stray_layers
    );
    Ok(out.either(&collected, summary)?)
}
