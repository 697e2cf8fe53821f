//! `run`, for a sandbox that needs the daemon.

use std::ffi::OsString;

use super::client::{Client, sandbox_path};
use super::{create, exec};
use crate::cli::Failure;
use crate::cli::flags::{CommandFlags, StreamFlags};
use crate::cli::output::{self, printable};
use crate::schema::host::Health;
use crate::schema::sandboxes::{Create, MainProcess, Sandbox};
use crate::text;

pub(in crate::cli) struct Run<'a> {
    pub create: Create,
    pub image: Option<&'a str>,
    pub pull: bool,
    /// Makes the command, from what the sandbox's template would run.
    pub argv: &'a dyn Fn(&Sandbox) -> Result<Vec<OsString>, Failure>,
    pub flags: &'a CommandFlags,
    pub streams: StreamFlags,
    /// Whether the sandbox outlives its command.
    pub is_kept: bool,
}

/// Returns the exit code.
pub(in crate::cli) fn run(run: Run<'_>) -> Result<u8, Failure> {
    let client = connect().map_err(|error| {
        let why = text::explain(&*error);
        format!(
            "-d, --name and volumes need the daemon; start one with `sandboxd serve --accel auto &` ({why})"
        )
    })?;
    let request = create::with_image(run.create.clone(), run.image, run.pull)?;
    let id = create::send(&client, &request)?.id.clone();
    let path = sandbox_path(&id);
    let argv = client.get(&path).and_then(|sandbox| (run.argv)(&sandbox));
    let has_command = argv.is_ok();
    let outcome = argv.and_then(|argv| {
        if !run.streams.detach {
            return exec::exec(Client::new()?, id.clone(), run.flags, run.streams, &argv);
        }
        let pid = exec::start_detached(&client, &id, run.flags, run.streams, &argv)?;
        if !run.is_kept {
            client.put(&format!("{path}/main-process"), &MainProcess { pid })?;
        }
        output::line(printable(&id))?;
        Ok(0)
    });
    // Of a detached command that did not start, nobody has learnt the sandbox's id.
    let is_removed = if run.streams.detach { outcome.is_err() } else { !run.is_kept || !has_command };
    if is_removed {
        let removed = client.delete(&path);
        return outcome.and_then(|code| removed.map(|()| code));
    }
    outcome
}

fn connect() -> Result<Client, Failure> {
    let client = Client::new()?;
    client.get::<Health>("/health")?;
    Ok(client)
}
