//! The options that several commands share.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use egressd::AuditRecord;

use super::{Failure, say, session};
use crate::template::Spec;
use crate::{Command, Error, Isolation, Options, lock, text};

const MAX_REPORTED_HOSTS: usize = 20;

/// The values of `--isolation`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Strength {
    /// Each VM runs on jailed threads of the sandboxd process
    Thread,
    /// Each VM runs in a jailed process of its own
    Process,
}

impl Strength {
    /// By default, a secret never shares an address space with a device model.
    pub(super) fn default_for(access: &egressd::Access) -> Self {
        if access.secrets.is_empty() { Self::Thread } else { Self::Process }
    }

    pub(super) fn isolation(self) -> Result<Isolation, Error> {
        match self {
            Self::Thread => Ok(Isolation::thread()),
            // This path still works after an upgrade has replaced the program's file.
            Self::Process => Isolation::process("/proc/self/exe"),
        }
    }
}

#[derive(clap::Args)]
pub(super) struct SizeFlags {
    /// Virtual CPUs, from 1 to 32 [default: the template's, or 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Memory in MiB, from 64 to 262144, or with a unit as in 2g [default: the template's, or 512]
    #[arg(short, long, value_name = "MIB", value_parser = mebibytes)]
    pub memory: Option<u32>,
}

impl SizeFlags {
    /// Checked options with these sizes. The template's spec fills in a size that was not given.
    pub(super) fn options(&self, spec: &Spec) -> Result<Options, Error> {
        let options = spec.sized(Options::new(), self.cpus, self.memory);
        options.check()?;
        Ok(options)
    }
}

/// A bare number is in MiB. As in Docker, each unit is 1,024 of the last.
pub(super) fn mebibytes(text: &str) -> Result<u32, String> {
    let advice = "it must be a number of MiB, or a size such as 512m or 2g";
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit) {
        _ if unit.is_empty() => return number.parse().map_err(|_| advice.into()),
        "k" => 1.0 / 1024.0,
        "m" => 1.0,
        "g" => 1024.0,
        "t" => 1024.0 * 1024.0,
        _ => return Err(advice.into()),
    };
    let mib = number.trim().parse::<f64>().map_err(|_| advice)? * scale;
    mib.ceil().to_string().parse().map_err(|_| advice.into())
}

/// The lines of a file as Docker's `--env-file` takes it: each is what `-e` would be given, with no quoting.
fn read_env_file(path: &Path) -> Result<Vec<OsString>, Failure> {
    let mut variables = Vec::new();
    let text = egressd::flags::read_text(path)?;
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, rest) = line.split_at(line.find('=').unwrap_or(line.len()));
        let name = name.trim();
        if name.is_empty() || name.contains(char::is_whitespace) {
            // The line may hold a secret, so it is not quoted.
            return Err(format!("{}: line {number} is neither NAME=VALUE nor NAME", path.display()).into());
        }
        variables.push(format!("{name}{rest}").into());
    }
    Ok(variables)
}

fn seconds(text: &str) -> Result<Duration, String> {
    let advice = "it must be a number of seconds";
    let number = text.trim().trim_end_matches(['s', 'S']).parse().map_err(|_| advice)?;
    Duration::try_from_secs_f64(number).map_err(|_| advice.into())
}

/// One environment variable for the guest.
pub(super) struct Variable {
    pub name: OsString,
    pub value: OsString,
}

/// How commands run.
#[derive(clap::Args)]
pub(super) struct CommandFlags {
    /// Kill the command after this many seconds, and exit with 124; 0 means never
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Set an environment variable in the sandbox; a name alone copies the value from your environment
    #[arg(short, long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Set the variables in this file, one NAME=VALUE a line; -e overrides them
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Run commands as USER or USER:GROUP, by name or number [default: user]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Run commands in this directory [default: the user's home]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<OsString>,
}

impl CommandFlags {
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.timeout.filter(|timeout| !timeout.is_zero())
    }

    /// Refuses a variable with a secret's name, since `-e NAME` would hand the secret's value to the guest.
    pub(super) fn variables(&self, secret_names: &[&str]) -> Result<Vec<Variable>, Failure> {
        let mut variables = Vec::new();
        let mut in_files = Vec::new();
        for path in &self.env_file {
            in_files.extend(read_env_file(path)?);
        }
        for typed in in_files.iter().chain(&self.env) {
            let mut parts = typed.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default();
            if name.is_empty() {
                return Err("-e takes NAME=VALUE or NAME".into());
            }
            if secret_names.iter().any(|secret| name == *secret) {
                return Err(format!(
                    "{} is a secret, so -e may not set it, nor may --env-file",
                    name.display()
                )
                .into());
            }
            let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name));
            if let Some(value) = value {
                variables.push(Variable { name: name.to_owned(), value });
            }
        }
        Ok(variables)
    }

    /// Sets everything on `command` but the timeout, which the caller enforces.
    pub(super) fn apply(
        &self,
        mut command: Command,
        tty: bool,
        secret_names: &[&str],
    ) -> Result<Command, Failure> {
        for variable in self.variables(secret_names)? {
            command = command.env(variable.name, variable.value);
        }
        if let Some(user) = &self.user {
            command = command.user(user);
        }
        if let Some(workdir) = &self.workdir {
            command = command.current_dir(workdir);
        }
        if tty {
            command = command.terminal(session::window_size());
        }
        Ok(command)
    }
}

/// How one command meets this process.
#[derive(clap::Args, Clone, Copy, Default)]
pub(super) struct StreamFlags {
    /// Run the command on a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// With --detach, keep the command's input open for `attach`; otherwise input is always passed on
    #[arg(short, long)]
    pub interactive: bool,
    /// Leave the command running in the daemon, and print an id at once
    #[arg(short, long)]
    pub detach: bool,
}

/// Prints the first denial for each host. A program in the guest can say only that a name was not found, so
/// this says which rule is missing.
pub(super) fn denial_reporter() -> impl Fn(&AuditRecord) + Send + Sync {
    let reported_hosts = Mutex::new(BTreeSet::new());
    move |record| {
        let mut reported = lock(&reported_hosts);
        if record.allowed || reported.len() == MAX_REPORTED_HOSTS {
            return;
        }
        let is_new = reported.insert(record.host.clone());
        if is_new {
            say(&text::last_lines(&format!("{}: {}", record.host, record.reason), 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_in_mebibytes_unless_it_has_a_unit() {
        for (typed, mib) in [("512", 512), ("2g", 2048), (" 1.5 GiB", 1536), ("256MB", 256), ("1025k", 2)] {
            assert_eq!(mebibytes(typed), Ok(mib), "{typed}");
        }
        for bad in ["", "g", "-1g", "1.5", "2x", "5b", "9999t"] {
            assert!(mebibytes(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_file_of_variables_is_read_as_any_editor_saves_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}A=1\r\n\r\n  # note\r\nexport B =x = \"y\" \nC ").unwrap();
        assert_eq!(read_env_file(file.path()).unwrap(), ["A=1", "B=x = \"y\"", "C"]);
        std::fs::write(&file, "# old\rA=1\r").unwrap();
        assert_eq!(read_env_file(file.path()).unwrap(), ["A=1"]);
        std::fs::write(&file, "A=1\nmy secret\n").unwrap();
        assert!(
            read_env_file(file.path())
                .unwrap_err()
                .to_string()
                .ends_with("line 2 is neither NAME=VALUE nor NAME")
        );
    }

    #[test]
    fn a_timeout_is_any_sane_number_of_seconds() {
        assert_eq!(seconds(" 1.5s "), Ok(Duration::from_millis(1500)));
        for bad in ["", "-1", "nan", "1e99", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
