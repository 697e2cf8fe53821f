//! `secret`: the secrets that the daemon stores for a tenant.

use std::io::{self, IsTerminal, Read, Stdin};

use rustix::termios::{self, LocalModes, OptionalActions};

use super::client::{Client, WithJson, escape};
use crate::cli::output::{Printer, printable};
use crate::cli::{Failure, say};
use crate::schema::secrets::{NewSecret, Secret, SecretUpdate};

const MAX_INPUT: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Action {
    /// Store or replace a secret; the value comes from the environment variable NAME, or else from stdin
    Set {
        /// The secret's name
        name: String,
    },
    /// List secrets, without their values
    Ls,
    /// Remove a secret
    Rm {
        /// The secret's name
        name: String,
    },
}

pub(super) fn perform(client: &Client, out: &Printer, action: Action) -> Result<(), Failure> {
    match action {
        Action::Set { name } => set(client, out, name),
        Action::Ls => list(client, out),
        Action::Rm { name } => client.delete(&secret_path(&name)),
    }
}

fn secret_path(name: &str) -> String {
    format!("/secrets/{}", escape(name))
}

fn set(client: &Client, out: &Printer, name: String) -> Result<(), Failure> {
    // Someone may have typed NAME=VALUE, so the message does not quote the name.
    if name.contains('=') {
        return Err("give only the name here, and the value on stdin or in a variable of that name".into());
    }
    let value = match std::env::var(&name) {
        Ok(value) => value,
        Err(_) => read_value(&name)?,
    };
    let content = SecretUpdate { value, ..SecretUpdate::default() };
    let path = secret_path(&name);
    let exists = client.get::<Secret>(&path).is_ok();
    let stored: WithJson<Secret> = if exists {
        client.post(&path, &content)?
    } else {
        client.post("/secrets", &NewSecret { name, content, ..NewSecret::default() })?
    };
    Ok(out.either(&stored, printable(&stored.id))?)
}

fn read_value(name: &str) -> io::Result<String> {
    let stdin = io::stdin();
    let text = if stdin.is_terminal() {
        say(&format!("type the value of {name}, which will not be shown"));
        read_line_without_echo(&stdin)?
    } else {
        io::read_to_string(stdin.take(MAX_INPUT))?
    };
    // An editor may have put a byte order mark at the start of a file.
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}

fn read_line_without_echo(stdin: &Stdin) -> io::Result<String> {
    let original = termios::tcgetattr(stdin)?;
    let mut silent = original.clone();
    silent.local_modes -= LocalModes::ECHO;
    termios::tcsetattr(stdin, OptionalActions::Now, &silent)?;
    let mut line = String::new();
    let outcome = stdin.read_line(&mut line);
    // The echo comes back even if the read failed.
    termios::tcsetattr(stdin, OptionalActions::Now, &original)?;
    outcome?;
    Ok(line)
}

fn list(client: &Client, out: &Printer) -> Result<(), Failure> {
    let secrets = client.list::<Secret>("/secrets")?;
    out.table(&secrets, ["NAME", "VERSION", "UPDATED"], |secret| {
        [secret.name.clone(), secret.current_version.to_string(), secret.updated_at.clone()]
    })?;
    Ok(())
}
