//! A user's name and password for a registry, as `docker login` stores them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;

use crate::{About, Result, manifest};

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

/// The user by which Docker's helpers say that the password is an OAuth refresh token.
const TOKEN_USER: &str = "<token>";

impl Credentials {
    pub(crate) fn refresh_token(&self) -> Option<&str> {
        (self.username == TOKEN_USER).then_some(&self.password)
    }

    pub(crate) fn header(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }

    /// `$DOCKER_CONFIG/config.json`, else `~/.docker/config.json`.
    pub(crate) fn docker_config() -> PathBuf {
        let home = || std::env::home_dir().unwrap_or_default().join(".docker");
        std::env::var_os("DOCKER_CONFIG")
            .filter(|dir| !dir.is_empty())
            .map_or_else(home, PathBuf::from)
            .join("config.json")
    }

    /// `hosts` are the names of one registry.
    pub(crate) fn look_up(path: &Path, hosts: [&str; 2]) -> Result<Option<Self>> {
        let Ok(bytes) = std::fs::read(path) else { return Ok(None) };
        let mut config: DockerConfig = manifest::parse(&path.display().to_string(), &bytes)?;
        // A key may be a whole URL.
        let fits = |key: &String| {
            let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
            hosts.iter().any(|wanted| wanted.eq_ignore_ascii_case(host.trim()))
        };
        if let Some((server, helper)) = config.cred_helpers.iter().find(|(key, _)| fits(key)) {
            return ask(helper, server);
        }
        let Some((server, login)) = config.auths.into_iter().find(|(key, _)| fits(key)) else {
            // A store may know hosts that the file does not list. One that is missing leaves the pull anonymous.
            return Ok(config.creds_store.and_then(|helper| ask(&helper, hosts[0]).ok().flatten()));
        };
        if let Some(password) = login.identitytoken.filter(|token| !token.is_empty()) {
            return Ok(Some(Self { username: TOKEN_USER.into(), password }));
        }
        let Some(auth) = login.auth.filter(|auth| !auth.is_empty()) else {
            let helper = config.creds_store.take().filter(|_| login.plain.is_none());
            return helper.map_or(Ok(login.plain), |helper| ask(&helper, &server));
        };
        let pair =
            BASE64_STANDARD.decode(auth.trim()).map_err(|_| "an auth is not base64").about(path.display())?;
        let pair = String::from_utf8_lossy(&pair);
        let (username, password) = pair.trim_end_matches(['\r', '\n']).split_once(':').unwrap_or_default();
        Ok(Some(Self { username: username.into(), password: password.into() }))
    }
}

/// A helper fails when it has nothing stored.
fn ask(helper: &str, server: &str) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{helper}");
    let run = || {
        let mut child =
            Command::new(&program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
        child.wait_with_output()
    };
    let output = run().about(format!("cannot run {program}, which Docker's config file names"))?;
    Ok(serde_json::from_slice(&output.stdout).ok())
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
        let found = |host| Credentials::look_up(file.path(), [host; 2]).map(|it| it.map(|it| it.password));
        assert_eq!(found("a.example.com").unwrap().unwrap(), "p:q");
        assert_eq!(found("b.example.com:5000").unwrap().unwrap(), "w");
        assert_eq!(found("d.example.com").unwrap().unwrap(), "r");
        assert_eq!(found("b.example.com").unwrap(), None);
        assert!(found("c.example.com").unwrap_err().to_string().contains("docker-credential-absent"));
    }
}
