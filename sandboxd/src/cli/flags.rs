//! The options that several commands share.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::time::Duration;

use egressd::AuditRecord;

use super::{Failure, say, session};
use crate::template::Spec;
use crate::{Command, Error, Isolation, Options, lock, text};

const MAX_DENIALS_TOLD: usize = 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Strength {
    /// On jailed threads of this process
    Thread,
    /// In a jailed process of its own
    Process,
}

impl Strength {
    /// A secret never shares an address space with a device model, unless that is asked for.
    pub(super) fn fit_for(access: &egressd::Access) -> Self {
        if access.secrets.is_empty() { Self::Thread } else { Self::Process }
    }

    pub(super) fn isolation(self) -> Result<Isolation, Error> {
        // This path outlives an upgrade of the program's file.
        if self == Self::Process { Isolation::process("/proc/self/exe") } else { Ok(Isolation::thread()) }
    }
}

#[derive(clap::Args)]
pub(super) struct SizeFlags {
    /// Virtual CPUs, from 1 to 32 [default: the template's, or 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Memory, from 64 to 262144 [default: the template's, or 512]
    #[arg(long, value_name = "MIB")]
    pub memory: Option<u32>,
}

impl SizeFlags {
    pub(super) fn of(&self, spec: &Spec) -> Result<Options, Error> {
        let options = spec.sized(Options::new(), self.cpus, self.memory);
        options.check().map(|()| options)
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches(['s', 'S']).parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("it must be a number of seconds".into())
}

/// How commands run.
#[derive(clap::Args)]
pub(super) struct CommandFlags {
    /// End it after this many seconds, a command with exit code 124; 0 means never
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Set a variable; a name alone passes on our own value
    #[arg(short, long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Run as USER or USER:GROUP, by name or number [default: user]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Run in this folder [default: the user's home]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<OsString>,
}

impl CommandFlags {
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.timeout.filter(|limit| !limit.is_zero())
    }

    /// None may have a secret's name, which would hand its value to the guest.
    pub(super) fn variables(&self, secrets: &[&str]) -> Result<Vec<(OsString, OsString)>, Failure> {
        let mut variables = Vec::new();
        for variable in &self.env {
            let mut parts = variable.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().filter(|name| !name.is_empty()).ok_or("-e takes NAME=VALUE or NAME")?;
            if secrets.iter().any(|secret| name == *secret) {
                return Err(format!("{} is a secret, so -e may not set it", name.display()).into());
            }
            let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name));
            variables.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(variables)
    }

    pub(super) fn apply(
        &self,
        mut command: Command,
        tty: bool,
        secrets: &[&str],
    ) -> Result<Command, Failure> {
        command = self
            .variables(secrets)?
            .into_iter()
            .fold(command, |command, (name, value)| command.env(name, value));
        command = self.user.iter().fold(command, Command::user);
        command = self.workdir.iter().fold(command, Command::current_dir);
        Ok(if tty { command.terminal(session::window_size()) } else { command })
    }
}

/// Most programs can say only that a name was not found, so we say which rule is missing.
pub(super) fn denial_reporter() -> impl Fn(&AuditRecord) + Send + Sync {
    let told = Mutex::new(BTreeSet::new());
    move |record| {
        let mut told = lock(&told);
        if !record.allowed && told.len() < MAX_DENIALS_TOLD && told.insert(record.host.clone()) {
            say(&text::last_lines(&format!("{}: {}", record.host, record.reason), 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_out_is_any_sane_number_of_seconds() {
        assert_eq!(seconds(" 1.5s "), Ok(Duration::from_millis(1500)));
        for bad in ["", "-1", "nan", "1e99", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
