//! `ls`, and `ps` with no sandbox.

use super::client::Client;
use super::names::{ALL_SANDBOXES, EVEN_ENDED};
use crate::cli::Failure;
use crate::cli::output::{self, Printer, printable};
use crate::schema::sandboxes::Sandbox;
use crate::schema::snapshots::Snapshot;

#[derive(clap::Args)]
pub(in crate::cli) struct ListFlags {
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
    /// Also list the sandboxes that have ended, with their causes
    #[arg(short, long)]
    all: bool,
    /// List only the sandboxes with this label=K[=V], name=PART, id=PREFIX, status=STATE or template=T
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = Filter::parse)]
    filter: Vec<Filter>,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Label,
    Name,
    Id,
    Status,
    Template,
}

#[derive(Clone)]
struct Filter {
    field: Field,
    value: String,
}

impl Filter {
    fn parse(typed: &str) -> Result<Self, String> {
        let advice = "write label=, name=, id=, status= or template=, and a value";
        let (key, value) = typed.split_once('=').ok_or(advice)?;
        let field = match key.trim().to_ascii_lowercase().as_str() {
            "label" => return Ok(Self { field: Field::Label, value: value.into() }),
            "name" => Field::Name,
            "id" => Field::Id,
            "status" | "state" => Field::Status,
            "template" | "ancestor" => Field::Template,
            _ => return Err(advice.into()),
        };
        let value = value.trim().to_ascii_lowercase();
        let statuses = ["running", "paused", "suspended", "lost", "ended"];
        if field == Field::Status && !statuses.contains(&value.as_str()) {
            return Err("a status is running, paused, suspended, lost or ended".into());
        }
        Ok(Self { field, value })
    }

    fn matches(&self, sandbox: &Sandbox) -> bool {
        let value = &self.value;
        match self.field {
            Field::Label => match value.split_once('=') {
                Some((key, wanted)) => sandbox.metadata.get(key.trim()).is_some_and(|own| own == wanted),
                None => sandbox.metadata.contains_key(value.trim()),
            },
            Field::Name => {
                sandbox.name.as_ref().is_some_and(|name| name.to_ascii_lowercase().contains(value))
            }
            Field::Id => sandbox.connection.id.starts_with(value),
            Field::Status => sandbox.status.as_str() == value,
            Field::Template => sandbox.connection.template.eq_ignore_ascii_case(value),
        }
    }
}

impl ListFlags {
    pub(super) fn is_given(&self) -> bool {
        self.quiet || self.all || !self.filter.is_empty()
    }

    fn includes_ended(&self) -> bool {
        self.all || self.filter.iter().any(|filter| filter.field == Field::Status && filter.value == "ended")
    }

    /// As in Docker, every label must match, and of the filters on another field, any one.
    fn selects(&self, sandbox: &Sandbox) -> bool {
        self.filter.iter().all(|filter| match filter.field {
            Field::Label => filter.matches(sandbox),
            field => self.filter.iter().any(|other| other.field == field && other.matches(sandbox)),
        })
    }
}

fn print_ids<'a>(out: &Printer, ids: impl Iterator<Item = &'a String>) -> Result<(), Failure> {
    if out.json {
        return Ok(output::json_line(&ids.collect::<Vec<_>>())?);
    }
    for id in ids {
        output::line(printable(id))?;
    }
    Ok(())
}

pub(super) fn sandboxes(client: &Client, out: &Printer, flags: &ListFlags) -> Result<(), Failure> {
    let mut sandboxes =
        client.list::<Sandbox>(if flags.includes_ended() { EVEN_ENDED } else { ALL_SANDBOXES })?;
    sandboxes.retain(|sandbox| flags.selects(sandbox));
    if flags.quiet {
        return print_ids(out, sandboxes.iter().map(|sandbox| &sandbox.connection.id));
    }
    let mut columns = COLUMNS.to_vec();
    if client.scope.all_tenants {
        columns.insert(1, TENANT_COLUMN);
    }
    if flags.includes_ended() {
        columns.extend(END_COLUMNS);
    }
    let mut rows = vec![columns.iter().map(|(heading, _)| heading.to_string()).collect::<Vec<_>>()];
    for sandbox in &sandboxes {
        rows.push(columns.iter().map(|(_, cell)| printable(&cell(sandbox))).collect());
    }
    Ok(out.either(&sandboxes, output::align(&rows))?)
}

/// A heading, and what is below it.
type Column = (&'static str, fn(&Sandbox) -> String);

const COLUMNS: [Column; 8] = [
    ("ID", |sandbox| sandbox.connection.id.clone()),
    ("STATE", |sandbox| sandbox.status.to_string()),
    ("TEMPLATE", |sandbox| sandbox.connection.template.clone()),
    ("CPUS", |sandbox| sandbox.connection.cpu_count.to_string()),
    ("MIB", |sandbox| sandbox.connection.memory_mib.to_string()),
    ("STARTED", |sandbox| sandbox.started_at.clone()),
    ("NAME", |sandbox| sandbox.name.clone().unwrap_or_default()),
    ("PORTS", published_ports),
];
const TENANT_COLUMN: Column = ("TENANT", |sandbox| sandbox.tenant.clone().unwrap_or_default());
const END_COLUMNS: [Column; 2] = [
    ("ENDED", |sandbox| sandbox.ended_at.clone().unwrap_or_default()),
    ("CAUSE", |sandbox| sandbox.end_message.clone().unwrap_or_default()),
];

fn published_ports(sandbox: &Sandbox) -> String {
    let ports: Vec<_> =
        sandbox.ports.iter().map(|port| format!("{}->{}", port.address(), port.port)).collect();
    ports.join(",")
}

pub(super) fn snapshots(client: &Client, out: &Printer, flags: &ListFlags) -> Result<(), Failure> {
    let snapshots = client.list::<Snapshot>("/snapshots")?;
    if flags.quiet {
        return print_ids(out, snapshots.iter().map(|snapshot| &snapshot.id));
    }
    out.table(&snapshots, ["ID", "SANDBOX", "CREATED", "NAME"], |snapshot| {
        [snapshot.id.clone(), snapshot.sandbox.clone(), snapshot.created_at.clone(), snapshot.names.join(",")]
    })?;
    Ok(())
}
