//! A user's name and password for a registry, as `docker login` stores them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;

use crate::{About, Result, manifest, refuse};

/// A user's name and password for a registry.
#[derive(Clone, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Credentials {
    #[serde(alias = "Username")]
    pub username: String,
    #[serde(alias = "Secret")]
    pub password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    identitytoken: Option<String>,
    #[serde(flatten)]
    plain: Option<Credentials>,
}

/// The user name by which Docker's helpers say that the password is an OAuth refresh token.
const TOKEN_USER: &str = "<token>";

impl Credentials {
    pub(super) fn refresh_token(&self) -> Option<&str> {
        (self.username == TOKEN_USER).then_some(&self.password)
    }

    pub(super) fn basic_header(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }

    /// `$DOCKER_CONFIG/config.json`, else `~/.docker/config.json`.
    pub(super) fn docker_config() -> PathBuf {
        let dir = match std::env::var_os("DOCKER_CONFIG") {
            Some(dir) if !dir.is_empty() => PathBuf::from(dir),
            _ => std::env::home_dir().unwrap_or_default().join(".docker"),
        };
        dir.join("config.json")
    }

    /// Finds a registry's login in the Docker config file at `path`. `hosts` are the registry's names.
    pub(super) fn look_up(path: &Path, hosts: [&str; 2]) -> Result<Option<Self>> {
        let Ok(bytes) = std::fs::read(path) else { return Ok(None) };
        let config: DockerConfig = manifest::parse(&path.display().to_string(), &bytes)?;
        let is_wanted = |server: &str| hosts.iter().any(|host| host.eq_ignore_ascii_case(host_of(server)));
        if let Some((server, helper)) = config.cred_helpers.iter().find(|(server, _)| is_wanted(server)) {
            return ask_helper(helper, server);
        }
        let Some((server, login)) = config.auths.into_iter().find(|(server, _)| is_wanted(server)) else {
            // A store may know hosts that the file does not list. If it cannot run, the pull is anonymous.
            let Some(helper) = config.creds_store else { return Ok(None) };
            return Ok(ask_helper(&helper, hosts[0]).unwrap_or(None));
        };
        if let Some(token) = login.identitytoken.filter(|token| !token.is_empty()) {
            return Ok(Some(Self { username: TOKEN_USER.into(), password: token }));
        }
        if let Some(auth) = login.auth.filter(|auth| !auth.is_empty()) {
            return Self::decode(&auth).map(Some).about(path.display());
        }
        match config.creds_store {
            Some(helper) if login.plain.is_none() => ask_helper(&helper, &server),
            _ => Ok(login.plain),
        }
    }

    /// `auth` is `USER:PASSWORD` in base64.
    fn decode(auth: &str) -> Result<Self> {
        let Ok(pair) = BASE64_STANDARD.decode(auth.trim()) else { return refuse("an auth is not base64") };
        let pair = String::from_utf8_lossy(&pair);
        let (username, password) = pair.trim_end_matches(['\r', '\n']).split_once(':').unwrap_or_default();
        Ok(Self { username: username.into(), password: password.into() })
    }
}

/// Docker's config file names a server by its host, or by a whole URL.
fn host_of(server: &str) -> &str {
    let without_scheme = server.rsplit("://").next().unwrap_or_default();
    without_scheme.split('/').next().unwrap_or_default().trim()
}

/// The helper's exit status is ignored, as it also fails when it has nothing stored.
fn ask_helper(helper: &str, server: &str) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{helper}");
    let output = run_helper(&program, server)
        .about(format!("cannot run {program}, which Docker's config file names"))?;
    Ok(serde_json::from_slice(&output.stdout).ok())
}

fn run_helper(program: &str, server: &str) -> io::Result<Output> {
    let mut child = Command::new(program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        let _ = stdin.write_all(server.as_bytes());
    }
    child.wait_with_output()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_by_its_host_in_each_form_and_for_no_other_host() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "\u{feff}{\"auths\": {\r\n\"https://A.example.com/v1/\": {\"auth\": \"dTpwOnE=\"},
            \"b.example.com:5000\": {\"username\": \"v\", \"password\": \"w\"}, \"c.example.com\": {},
            \"d.example.com\": {\"auth\": \"dTo=\", \"identitytoken\": \"r\"}},
            \"credsStore\": \"absent\"}";
        std::fs::write(&file, text).unwrap();
        let found = |host| -> Result<Option<String>> {
            let credentials = Credentials::look_up(file.path(), [host; 2])?;
            Ok(credentials.map(|credentials| credentials.password))
        };
        assert_eq!(found("a.example.com").unwrap().unwrap(), "p:q");
        assert_eq!(found("b.example.com:5000").unwrap().unwrap(), "w");
        assert_eq!(found("d.example.com").unwrap().unwrap(), "r");
        assert_eq!(found("b.example.com").unwrap(), None);
        assert!(found("c.example.com").unwrap_err().to_string().contains("docker-credential-absent"));
    }
}
