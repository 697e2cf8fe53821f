//! `volume`: the folders that the daemon keeps for a tenant.

use super::client::{Client, WithJson, escape};
use crate::cli::Failure;
use crate::cli::output::{self, Printer, printable};
use crate::schema::UnknownFields;
use crate::schema::volumes::{NewVolume, Volume};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Action {
    /// Make an empty volume, and print its name
    Create {
        /// The volume's name
        name: String,
    },
    /// List volumes
    Ls {
        /// Print only the names
        #[arg(short, long)]
        quiet: bool,
    },
    /// Remove volumes that no sandbox has mounted, with all their files
    Rm {
        /// The volumes' names
        #[arg(required = true)]
        names: Vec<String>,
    },
}

pub(super) fn perform(client: &Client, out: &Printer, action: Action) -> Result<(), Failure> {
    match action {
        Action::Create { name } => {
            let volume: WithJson<Volume> =
                client.post("/volumes", &NewVolume { name, unknown: UnknownFields::default() })?;
            Ok(out.either(&volume, printable(&volume.name))?)
        }
        Action::Ls { quiet } => list(client, out, quiet),
        Action::Rm { names } => {
            // Every name is tried, even after a failure.
            let outcomes: Vec<_> =
                names.iter().map(|name| client.delete(&format!("/volumes/{}", escape(name)))).collect();
            outcomes.into_iter().collect()
        }
    }
}

fn list(client: &Client, out: &Printer, quiet: bool) -> Result<(), Failure> {
    let volumes: Vec<WithJson<Volume>> = client.get("/volumes")?;
    if quiet && !out.json {
        return Ok(volumes.iter().try_for_each(|volume| output::line(printable(&volume.name)))?);
    }
    out.table(&volumes, ["NAME", "ID", "CREATED"], |volume| {
        [volume.name.clone(), volume.id.clone(), volume.created_at.clone()]
    })?;
    Ok(())
}
