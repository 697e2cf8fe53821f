//! How a sandbox's processes are described, in E2B's `process.Process` service, by `sandboxd ps` and by the library.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Command;

/// About the most that a label repeats of a command's arguments and variables. One message of the agent carries
/// the labels of all processes.
const MAX_LABEL_BYTES: usize = 16 << 10;
/// The quotes and the comma around a string in JSON.
const STRING_OVERHEAD: usize = 3;

/// What a process was started with.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

/// What the agent keeps for us with each process, as JSON. Snapshots hold it, so it is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Label {
    pub config: Config,
    pub tag: Option<String>,
    pub terminal: bool,
}

impl Label {
    /// Describes `command`. Bytes that are not UTF-8 are replaced, and a very long command is cut short.
    pub(crate) fn of(command: &Command) -> Self {
        let mut room = MAX_LABEL_BYTES;
        let mut take = |bytes: &[u8]| {
            room = room.checked_sub(STRING_OVERHEAD)?;
            let kept = &bytes[..bytes.len().min(room)];
            room -= kept.len();
            Some(String::from_utf8_lossy(kept).into_owned())
        };
        let cwd = command.dir.as_deref().and_then(&mut take);
        let mut argv = command.argv.iter().map_while(|argument| take(argument));
        let cmd = argv.next().unwrap_or_default();
        let args = argv.collect();
        let envs = command.env.iter().map_while(|(name, value)| Some((take(name)?, take(value)?))).collect();
        Self { config: Config { cmd, args, envs, cwd }, tag: None, terminal: command.terminal.is_some() }
    }

    pub(crate) fn encode(&self) -> String {
        serde_json::to_string(self).expect("plain data always encodes")
    }
}

/// A process as the agent lists it.
#[derive(Serialize)]
pub(crate) struct Job {
    pub pid: u32,
    #[serde(flatten)]
    pub label: Label,
}

impl Job {
    /// Reads the agent's list. A process with a damaged label is listed with an empty label.
    pub(crate) fn decode_all(listed: Vec<(u32, String)>) -> Vec<Self> {
        let mut jobs = Vec::new();
        for (pid, label) in listed {
            jobs.push(Self { pid, label: serde_json::from_str(&label).unwrap_or_default() });
        }
        jobs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_of_a_huge_command_is_small_and_keeps_its_start() {
        let few_long = Command::new("a").args(vec!["x".repeat(100_000); 10]);
        let many_empty = Command::new("a").args(vec![""; 100_000]);
        for command in [few_long, many_empty] {
            let label = Label::of(&command);
            assert_eq!(label.config.cmd, "a");
            assert!(label.encode().len() < MAX_LABEL_BYTES + 100);
        }
    }
}
