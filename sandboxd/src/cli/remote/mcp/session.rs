//! What the tools do. A model reaches only the sandboxes and snapshots that it made, and they end with it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use guest_kernel::files::FileOp;
use guest_kernel::wire;
use rmcp::model::CallToolResult;
use rustix::process::Pid;
use serde_json::{Value, json};

use super::own_daemon::{self, OwnDaemon};
use super::results::{self, Clipped, said};
use super::{Fork, Nothing, ReadFile, Rollback, RunCode, RunCommand, WriteFile};
use crate::api::INTERPRETER_PORT;
use crate::cli::Failure;
use crate::cli::remote::client::{Client, escape};
use crate::cli::remote::copy::Remote;
use crate::{Command, Event, lock};

const DEFAULT_TIMEOUT: u32 = 300;
/// For sandboxes that we could not remove, as after a kill -9. Each use renews it.
const LIFETIME_SECONDS: u32 = 24 * 3600;
const MAX_FILE: u64 = 4 << 20;

type Outcome = Result<CallToolResult, Failure>;

#[derive(Default)]
struct Daemon {
    /// `None` until our own daemon serves.
    client: Option<Arc<Client>>,
    own: Option<OwnDaemon>,
}

pub(super) struct Session {
    create: Value,
    daemon: Mutex<Daemon>,
    own_daemon: Option<Pid>,
    main: Mutex<Option<String>>,
    /// By id, as the daemon described them.
    sandboxes: Mutex<BTreeMap<String, Value>>,
    snapshots: Mutex<Vec<String>>,
}

impl Session {
    /// `create` is the request for the main sandbox.
    pub(super) fn new(mut create: Value) -> Result<Self, Failure> {
        create["timeout"] = create["timeout"].as_u64().map(|it| it.min(LIFETIME_SECONDS.into())).into();
        let daemon = match Client::new().and_then(|client| client.call("GET /health", None).map(|_| client)) {
            Ok(client) => Daemon { client: Some(client.into()), own: None },
            Err(error) if std::env::var_os("SANDBOXD_URL").is_some_and(|url| !url.is_empty()) => {
                return Err(error);
            }
            Err(_) => Daemon {
                client: None,
                own: Some(OwnDaemon::start(create["templateID"].as_str().unwrap_or_default())?),
            },
        };
        let own_daemon = daemon.own.as_ref().map(OwnDaemon::id);
        let (main, sandboxes, snapshots) = Default::default();
        Ok(Self { create, daemon: daemon.into(), own_daemon, main, sandboxes, snapshots })
    }

    fn client(&self) -> Result<Arc<Client>, Failure> {
        let Daemon { client, own } = &mut *lock(&self.daemon);
        if let (None, Some(own)) = (&client, own) {
            *client = Some(own.client()?.into());
        }
        client.clone().ok_or("this server is closing".into())
    }

    fn post(&self, id: &str, route: &str, body: Value) -> Result<Value, Failure> {
        self.client()?.call(&format!("POST /sandboxes/{}/{route}", escape(id)), Some(body))
    }

    fn adopt(&self, sandbox: &Value) -> String {
        let id = sandbox["sandboxID"].as_str().unwrap_or_default().to_owned();
        lock(&self.sandboxes).insert(id.clone(), sandbox.clone());
        id
    }

    /// The id of the sandbox that a call means, which then runs.
    pub(super) fn sandbox(&self, named: Option<String>) -> Result<String, Failure> {
        let id = match (named.filter(|id| !id.trim().is_empty()), &mut *lock(&self.main)) {
            (Some(id), _) => id.trim().to_ascii_lowercase(),
            (None, Some(id)) => id.clone(),
            (None, main) => {
                let created = self.client()?.call("POST /v2/sandboxes", Some(self.create.clone()))?;
                return Ok(main.insert(self.adopt(&created)).clone());
            }
        };
        let known = Vec::from_iter(lock(&self.sandboxes).keys().cloned());
        if !known.contains(&id) {
            return Err(format!("there is no sandbox {id:?}, but there are {known:?}").into());
        }
        let connected = self.post(&id, "connect", json!({ "timeout": self.create["timeout"] }));
        connected.map(|_| id.clone()).inspect_err(|error| {
            if error.to_string().contains("was not found") {
                self.forget(&id);
            }
        })
    }

    fn forget(&self, id: &str) {
        lock(&self.sandboxes).remove(id);
        lock(&self.main).take_if(|main| main == id);
    }

    fn about(&self, id: &str, field: &str) -> Option<String> {
        Some(lock(&self.sandboxes).get(id)?[field].as_str()?.to_owned())
    }

    pub(super) fn run_command(&self, id: &str, asked: RunCommand) -> Outcome {
        let (client, limit) = (self.client()?, patience(asked.timeout_seconds));
        let shell = r#"[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0""#;
        let mut command = Command::new("/bin/sh").args(["-c", shell, &asked.command]);
        command = self.about(id, "user").into_iter().fold(command, Command::user);
        command = asked.cwd.or(self.about(id, "workdir")).into_iter().fold(command, Command::current_dir);
        let (agent, start) = (client.agent(id)?, Instant::now());
        let (clock, mut process) = (agent.try_clone()?, command.spawn(agent)?);
        drop(process.input()?);
        let [mut stdout, mut stderr] = <[Clipped; 2]>::default();
        let status = loop {
            let left = limit.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
            match left
                .map(|left| clock.set_read_timeout(Some(left)).map(|()| process.next_event()))
                .transpose()?
            {
                Some(Ok(Event::Stdout(bytes))) => stdout.add(&bytes),
                Some(Ok(Event::Stderr(bytes))) => stderr.add(&bytes),
                Some(Ok(Event::Exit(status))) => break Some(status),
                Some(Ok(_)) => {}
                Some(Err(error)) if !matches!(error, guest_kernel::Error::Connection(_)) => {
                    return Err(error.into());
                }
                _ => break None,
            }
        };
        if status.is_none() {
            let _ = guest_kernel::signal(&client.agent(id)?, process.pid(), signal_hook::consts::SIGKILL);
        }
        Ok(results::of_command(status.ok_or(limit), stdout, stderr))
    }

    pub(super) fn run_code(&self, id: &str, asked: RunCode) -> Outcome {
        let headers = [
            ("e2b-sandbox-id", id.to_owned()),
            ("e2b-sandbox-port", INTERPRETER_PORT.to_string()),
            ("x-access-token", self.about(id, "envdAccessToken").unwrap_or_default()),
        ];
        let (body, limit) =
            (json!({ "code": asked.code, "language": asked.language }), patience(asked.timeout_seconds));
        let mut cell = results::Cell::default();
        match self.client()?.stream("POST /execute", &headers, body, limit, |event| cell.add(&event)) {
            Err(error) if error.to_string().contains("port is not open") => {
                Err("this sandbox's template has no code interpreter; use run_command".into())
            }
            finished => Ok(cell.result(if finished? { Ok(()) } else { Err(limit) })),
        }
    }

    pub(super) fn read_file(&self, id: &str, ReadFile { path, offset }: ReadFile) -> Outcome {
        let (client, offset) = (self.client()?, offset.unwrap_or(0));
        let remote = Remote { client: &client, id, user: self.about(id, "user") };
        let ((agent, _), mut bytes) = (remote.ask(&path, FileOp::Read { offset })?, Vec::new());
        while let (wire::Kind::Stdout, chunk) = wire::read_frame(&agent)?
            && !chunk.is_empty()
            && bytes.len() as u64 <= MAX_FILE
        {
            bytes.extend(chunk);
        }
        Ok(results::of_file(&bytes, offset, bytes.len() as u64 <= MAX_FILE))
    }

    pub(super) fn write_file(&self, id: &str, asked: WriteFile) -> Outcome {
        let bytes = match asked.base64 {
            Some(true) => BASE64_STANDARD.decode(asked.content.replace(char::is_whitespace, ""))?,
            _ => asked.content.into_bytes(),
        };
        let client = self.client()?;
        Remote { client: &client, id, user: self.about(id, "user") }.write(&asked.path, None, &bytes[..])?;
        Ok(said(format!("wrote {} bytes", bytes.len())))
    }

    pub(super) fn snapshot(&self, id: &str, _: Nothing) -> Outcome {
        let snapshot =
            self.post(id, "snapshots", json!({}))?["snapshotID"].as_str().unwrap_or_default().to_owned();
        lock(&self.snapshots).push(snapshot.clone());
        Ok(said(snapshot))
    }

    pub(super) fn fork(&self, id: &str, Fork { count }: Fork) -> Outcome {
        let forks = self.post(id, "fork", json!({ "count": count, "timeout": self.create["timeout"] }))?;
        let lines =
            forks.as_array().into_iter().flatten().map(|fork| match fork["error"]["message"].as_str() {
                Some(why) => format!("failed: {why}"),
                None => self.adopt(&fork["sandbox"]),
            });
        Ok(said(lines.collect::<Vec<_>>().join("\n")))
    }

    pub(super) fn roll_back(&self, id: &str, Rollback { snapshot }: Rollback) -> Outcome {
        let (snapshot, known) = (snapshot.trim().to_ascii_lowercase(), lock(&self.snapshots).clone());
        if !known.contains(&snapshot) {
            return Err(format!("there is no snapshot {snapshot:?}, but there are {known:?}").into());
        }
        self.post(id, "rollback", json!({ "snapshotID": snapshot })).map(|_| said("rolled back"))
    }

    pub(super) fn kill(&self, id: &str, _: Nothing) -> Outcome {
        self.client()?.call(&format!("DELETE /sandboxes/{id}"), None)?;
        self.forget(id);
        Ok(said("ended"))
    }

    pub(super) fn close(&self) {
        // First, as a call may be waiting for it under the lock.
        self.own_daemon.into_iter().for_each(own_daemon::kill);
        let daemon = std::mem::take(&mut *lock(&self.daemon));
        if let (Some(client), None) = (&daemon.client, &daemon.own) {
            let sandboxes =
                Vec::from_iter(lock(&self.sandboxes).keys().map(|id| format!("DELETE /sandboxes/{id}")));
            let snapshots =
                Vec::from_iter(lock(&self.snapshots).iter().map(|id| format!("DELETE /templates/{id}")));
            sandboxes.iter().chain(&snapshots).for_each(|line| drop(client.call(line, None)));
        }
    }
}

fn patience(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TIMEOUT).into())
}
