//! What a template holds beside its disk.

use std::collections::BTreeMap;

use egressd::Policy;
use guest_kernel::Setup;
use guest_kernel::wire::ENV_FILE;
use serde::{Deserialize, Serialize};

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
    /// Runs in the snapshot, which is taken once `ready` has succeeded.
    pub start: Vec<String>,
    pub ready: Vec<String>,
    /// What those two may reach.
    pub policy: Policy,
    /// Written at each boot, by their paths.
    pub files: BTreeMap<String, String>,
    /// For a sandbox that asks for no size.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Such a disk expects its runtime to write /etc/hosts.
    pub from_image: bool,
}

impl Default for Spec {
    fn default() -> Self {
        let (env, files, [entrypoint, cmd, start, ready]) = Default::default();
        let (user, workdir, cpus, memory_mib, policy, from_image) = Default::default();
        Self {
            version: VERSION,
            env,
            user,
            workdir,
            entrypoint,
            cmd,
            start,
            ready,
            policy,
            files,
            cpus,
            memory_mib,
            from_image,
        }
    }
}

impl From<&oci_disk::Config> for Spec {
    fn from(config: &oci_disk::Config) -> Self {
        let or = |given: &Option<String>, default: &str| {
            Some(given.clone().filter(|it| !it.is_empty()).unwrap_or(default.into()))
        };
        let env = config.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        Self {
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            user: or(&config.user, "root"),
            workdir: or(&config.working_dir, "/"),
            entrypoint: config.entrypoint.clone().unwrap_or_default(),
            cmd: config.cmd.clone().unwrap_or_default(),
            from_image: true,
            ..Self::default()
        }
    }
}

impl Spec {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        match serde_json::from_slice::<Self>(bytes) {
            Ok(spec) if spec.version <= VERSION => Ok(spec),
            Ok(Self { version, .. }) => Err(Error::Invalid(format!(
                "the template has the newer format {version}; upgrade to read it"
            ))),
            Err(error) => Err(Error::Invalid(format!("the template is damaged, so build it again: {error}"))),
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data always encodes")
    }

    /// `options` with the sizes that were asked for, or else the template's.
    pub(crate) fn sized(&self, options: Options, cpus: Option<u32>, memory_mib: Option<u32>) -> Options {
        let cpus = cpus.or(self.cpus).unwrap_or(options.cpus);
        let memory_mib = memory_mib.or(self.memory_mib).unwrap_or(options.memory_mib);
        options.cpus(cpus).memory_mib(memory_mib)
    }

    /// With the copy of PATH that E2B templates' login shells restore it from.
    pub(super) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        own.chain(self.env.get("PATH").map(|path| ("SANDBOXD_PATH", path.as_str())))
    }

    pub(super) fn setup(&self) -> Setup {
        let mut setup = Setup::new().defaults(self.user.clone(), self.workdir.clone());
        if self.from_image {
            setup = setup.write_file("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n");
        }
        if !self.start.is_empty() {
            // Its servers start before any sandbox has variables of its own.
            setup = setup.write_file(ENV_FILE, "");
        }
        setup = self.files.iter().fold(setup, |setup, (path, text)| setup.write_file(path, text.as_str()));
        self.variables().fold(setup, |setup, (name, value)| setup.env(name, value))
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
        let (before, after) =
            (json(stored.as_bytes()), json(&Spec::decode(stored.as_bytes()).unwrap().encode()));
        assert!(before.as_object().unwrap().iter().all(|(name, value)| after[name] == *value), "{after}");
        assert!(Spec::decode(br#"{"version": 2}"#).unwrap_err().to_string().contains("newer format 2"));
    }
}
