//! `exec` and `shell`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use signal_hook::consts::SIGKILL;

use super::client::{Client, sandbox_path};
use crate::cli::Failure;
use crate::cli::flags::CommandFlags;
use crate::cli::session::{self, Guest};
use crate::schema::sandboxes::{Sandbox, State};
use crate::{Command, Error, text};

/// A sandbox in a daemon.
struct RemoteGuest {
    client: Client,
    id: String,
}

impl Guest for RemoteGuest {
    fn agent(&self) -> Result<UnixStream, Error> {
        self.client.agent(&self.id).map_err(|error| Error::Vm(text::explain(&*error)))
    }

    fn explain(&self, error: Error) -> Error {
        match error {
            Error::Agent(guest_kernel::Error::Disconnected) => {
                Error::Vm("the sandbox was suspended, or has ended".into())
            }
            other => other,
        }
    }

    fn abandon(&self, pid: u32) {
        let _ = session::signal(self, pid, SIGKILL);
    }
}

/// Returns the command's exit code.
pub(super) fn exec(
    client: Client,
    id: String,
    flags: &CommandFlags,
    tty: bool,
    argv: &[OsString],
) -> Result<u8, Failure> {
    let sandbox: Sandbox = client.get(&sandbox_path(&id))?;
    if sandbox.state != State::Running && !sandbox.lifecycle.auto_resume {
        return Err(format!("the sandbox is {}; `sandboxd resume` lets it go on", sandbox.status).into());
    }
    // The flags override the sandbox's defaults.
    let mut command = Command::default().args(argv);
    if let Some(user) = &sandbox.connection.user {
        command = command.user(user);
    }
    if let Some(workdir) = &sandbox.connection.workdir {
        command = command.current_dir(workdir);
    }
    let secret_names: Vec<_> = sandbox.network.secrets.iter().map(|secret| secret.name.as_str()).collect();
    let command = flags.apply(command, tty, &secret_names)?;
    session::run_to_end(Arc::new(RemoteGuest { client, id }), command, tty, flags.timeout())
}

/// Runs the user's login shell, on a terminal if stdin is a terminal.
pub(super) fn shell(client: Client, id: String, flags: &CommandFlags) -> Result<u8, Failure> {
    let argv = ["sh", "-c", r#"exec "$SHELL" -l"#].map(OsString::from);
    exec(client, id, flags, std::io::stdin().is_terminal(), &argv)
}
