//! What a template holds beside its disk.

use std::collections::BTreeMap;

use egressd::Policy;
use guest_kernel::Setup;
use guest_kernel::wire::ENV_FILE;
use serde::{Deserialize, Serialize};

use crate::sandbox::Startup;
use crate::{Error, Options};

const VERSION: u32 = 1;

/// Stored as JSON. A field that is added needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub version: u32,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// As in Docker, `run` puts its own arguments, or else `cmd`, after `entrypoint`.
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// What runs a Dockerfile's commands that are not lists; empty for `/bin/sh -c`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// The command that starts the template's servers. It is still running in the template's snapshot.
    pub start: Vec<String>,
    /// The command that is repeated until it succeeds, before the snapshot is taken.
    pub ready: Vec<String>,
    /// What the start and ready commands may reach.
    pub policy: Policy,
    /// Files that are written at each boot: their contents, by their paths.
    pub files: BTreeMap<String, String>,
    /// The vCPUs of a sandbox that asks for no number.
    pub cpus: Option<u32>,
    /// The memory of a sandbox that asks for no size.
    pub memory_mib: Option<u32>,
    /// Whether the disk comes from a container image, which expects its runtime to write /etc/hosts.
    pub from_image: bool,
    #[serde(skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
}

/// The bounds that a build has asked for on its sandboxes' sizes. Only the daemon applies them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Limits {
    pub max_cpus: Option<u32>,
    pub max_memory_mib: Option<u32>,
    /// The least disk space of a sandbox that asks for none.
    pub min_disk_mib: Option<u32>,
}

impl Limits {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn check(&self, cpus: u32, memory_mib: u32) -> Result<(), Error> {
        for (asked, most, unit) in
            [(cpus, self.max_cpus, "vCPUs"), (memory_mib, self.max_memory_mib, "MiB of memory")]
        {
            if let Some(most) = most.filter(|&most| asked > most) {
                return Err(Error::Invalid(format!(
                    "the template allows at most {most} {unit}, not {asked}"
                )));
            }
        }
        Ok(())
    }
}

impl From<Startup> for Spec {
    fn from(Startup { env, user, workdir, start, ready }: Startup) -> Self {
        Self { env, user, workdir, start, ready, ..Self::default() }
    }
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            version: VERSION,
            env: BTreeMap::new(),
            user: None,
            workdir: None,
            entrypoint: Vec::new(),
            cmd: Vec::new(),
            shell: Vec::new(),
            start: Vec::new(),
            ready: Vec::new(),
            policy: Policy::default(),
            files: BTreeMap::new(),
            cpus: None,
            memory_mib: None,
            from_image: false,
            limits: Limits::default(),
        }
    }
}

impl From<&oci_disk::Config> for Spec {
    fn from(config: &oci_disk::Config) -> Self {
        let env = config.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        Self {
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            user: Some(non_empty_or(config.user.as_deref(), "root")),
            workdir: Some(non_empty_or(config.working_dir.as_deref(), "/")),
            entrypoint: config.entrypoint.clone().unwrap_or_default(),
            cmd: config.cmd.clone().unwrap_or_default(),
            shell: config.shell.clone().unwrap_or_default(),
            from_image: true,
            ..Self::default()
        }
    }
}

fn non_empty_or(given: Option<&str>, default: &str) -> String {
    given.filter(|text| !text.is_empty()).unwrap_or(default).to_owned()
}

impl Spec {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let spec: Self = serde_json::from_slice(bytes).map_err(|error| {
            Error::Invalid(format!("the template is damaged, so build it again: {error}"))
        })?;
        if spec.version > VERSION {
            let message = format!("the template has the newer format {}; upgrade to read it", spec.version);
            return Err(Error::Invalid(message));
        }
        Ok(spec)
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data always encodes")
    }

    /// `options` with the sizes that were asked for, or else the template's, or else its own.
    pub(crate) fn sized(&self, options: Options, cpus: Option<u32>, memory_mib: Option<u32>) -> Options {
        let cpus = cpus.or(self.cpus).unwrap_or(options.cpus);
        let memory_mib = memory_mib.or(self.memory_mib).unwrap_or(options.memory_mib);
        options.cpus(cpus).memory_mib(memory_mib)
    }

    /// The template's variables, and a copy of PATH from which the login shells of E2B templates restore PATH.
    pub(super) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        own.chain(self.env.get("PATH").map(|path| ("SANDBOXD_PATH", path.as_str())))
    }

    pub(super) fn startup(&self) -> Startup {
        let Self { env, user, workdir, start, ready, .. } = self.clone();
        Startup { env, user, workdir, start, ready }
    }

    /// What the agent of a newly booted guest is told.
    pub(super) fn setup(&self) -> Setup {
        let mut setup = Setup::new().defaults(self.user.clone(), self.workdir.clone());
        if self.from_image {
            setup = setup.write_file("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n");
        }
        if !self.start.is_empty() {
            // The servers start before a sandbox has variables of its own, and read those from this file later.
            setup = setup.write_file(ENV_FILE, "");
        }
        for (path, contents) in &self.files {
            setup = setup.write_file(path, contents.as_str());
        }
        for (name, value) in self.variables() {
            setup = setup.env(name, value);
        }
        setup
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_keeps_its_meaning_and_a_newer_one_is_refused() {
        let stored = r#"{"version":1,"env":{"A":"b"},"user":"u","workdir":"/w","entrypoint":["e"],"cmd":["c"],
            "start":["s"],"ready":["r"],"policy":{"allow":["example.com"],"deny":[],"always":[]},"files":{"/f":"t"},
            "cpus":2,"memory_mib":256,"from_image":true}"#;
        let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
        let before = json(stored.as_bytes());
        let after = json(&Spec::decode(stored.as_bytes()).unwrap().encode());
        for (name, value) in before.as_object().unwrap() {
            assert_eq!(after[name], *value, "{name}");
        }
        assert!(Spec::decode(br#"{"version": 2}"#).unwrap_err().to_string().contains("newer format 2"));
    }
}
