//! `node`: a cluster's nodes.

use serde_json::json;

use super::client::{Client, escape};
use crate::cli::Failure;
use crate::cli::output::Printer;

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Action {
    /// List them
    Ls,
    /// Move a node's sandboxes to the others, and place no more there
    Drain {
        /// Its name or its id
        node: String,
    },
    /// Place sandboxes on a drained node again
    Open {
        /// Its name or its id
        node: String,
    },
}

pub(super) fn perform(client: &Client, out: &Printer, action: Action) -> Result<(), Failure> {
    match action {
        Action::Ls => out.table(
            client.call("GET /nodes", None)?.as_array().map_or(&[], Vec::as_slice),
            &[
                ("NAME", "name"),
                ("ID", "nodeID"),
                ("DRAINING", "draining"),
                ("SANDBOXES", "sandboxes"),
                ("MIB", "usedMB"),
                ("OF", "capacityMB"),
            ],
        )?,
        Action::Drain { node } => drop(super::slowly(
            client,
            "draining",
            &format!("POST /nodes/{}/drain", escape(&node)),
            json!({}),
        )?),
        Action::Open { node } => drop(client.call(&format!("DELETE /nodes/{}/drain", escape(&node)), None)?),
    }
    Ok(())
}
