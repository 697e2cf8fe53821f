//! E2B's `process.Process` service: commands and terminals.

use std::collections::BTreeMap;

use axum::response::Response;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use guest_kernel::wire::{Reply, Request};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Guest;
use super::channel::{Channel, Frame, out_of_turn};
use super::connect::Call;
use crate::daemon::{Kind, Result, unsupported};
use crate::{Command, Status, WindowSize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

/// What the agent keeps with each process for us.
#[derive(Default, Serialize, Deserialize)]
struct Label {
    config: Config,
    tag: Option<String>,
    terminal: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for WindowSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

/// The message of each call that is about a process already running.
#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    process: Selector,
    input: Input,
    signal: Value,
    pty: Option<Pty>,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

#[derive(Deserialize)]
struct Streamed {
    start: Option<About>,
    data: Option<About>,
}

pub(super) async fn answer(method: &str, mut call: Call) -> Result<Response> {
    let started = match method {
        "Start" => start(&mut call).await,
        "Connect" => attach(&mut call).await,
        _ => {
            let outcome = unary(method, &mut call).await;
            return call.finish(outcome);
        }
    };
    match started {
        Ok((channel, Reply::Started { pid }, terminal)) => {
            let messages = [json!({ "start": { "pid": pid } }), json!({ "keepalive": {} })]
                .map(|event| json!({ "event": event }));
            Ok(call.stream(channel, messages, move |frame| event(frame, terminal)))
        }
        other => call.finish(other.and(Err(out_of_turn()))),
    }
}

async fn start(call: &mut Call) -> Result<(Channel, Reply, bool)> {
    let Start { process: config, pty, tag, stdin } = call.message().await?;
    let mut command = Command::new(&config.cmd).args(&config.args);
    command = config.envs.iter().fold(command, |command, (name, value)| command.env(name, value));
    command = call.guest.user.iter().fold(command, Command::user);
    let dir = config.cwd.as_ref().filter(|dir| !dir.is_empty()).or(call.guest.record.workdir.as_ref());
    command = dir.into_iter().fold(command, Command::current_dir);
    command = pty.map(WindowSize::from).into_iter().fold(command, Command::terminal);
    let (terminal, mut channel) = (pty.is_some(), call.guest.channel().await?);
    let label = json!(Label { config, tag, terminal }).to_string();
    let request =
        Request::Start { command, label, stdin: terminal || stdin.unwrap_or(true), timeout: call.timeout };
    channel.ask(&request).await.map(|reply| (channel, reply, terminal))
}

async fn attach(call: &mut Call) -> Result<(Channel, Reply, bool)> {
    let About { process, .. } = call.message().await?;
    let (mut channel, pid, label) = select(&call.guest, &process).await?;
    channel.ask(&Request::Attach { pid }).await.map(|reply| (channel, reply, label.terminal))
}

fn event(frame: Frame, terminal: bool) -> Result<(Value, bool)> {
    let data = |stream: &str, bytes| {
        Ok((json!({ "event": { "data": { stream: BASE64_STANDARD.encode(bytes) } } }), false))
    };
    let (code, status) = match frame {
        Frame::Stdout(bytes) => return data(if terminal { "pty" } else { "stdout" }, bytes),
        Frame::Stderr(bytes) => return data("stderr", bytes),
        Frame::Reply(Reply::Exited(Status::Exited(code))) => (i32::from(code), format!("exit status {code}")),
        Frame::Reply(Reply::Exited(Status::Signalled(signal))) => (-1, format!("signal: {signal}")),
        Frame::Reply(Reply::Exited(_)) => (-1, "signal: killed, as the sandbox ran out of memory".into()),
        Frame::Reply(_) => return Err(out_of_turn()),
    };
    let mut end = json!({ "exitCode": code, "exited": code >= 0, "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    Ok((json!({ "event": { "end": end } }), true))
}

async fn jobs(channel: &mut Channel) -> Result<impl Iterator<Item = (u32, Label)> + use<>> {
    let Reply::Jobs(jobs) = channel.ask(&Request::Jobs).await? else { return Err(out_of_turn()) };
    Ok(jobs.into_iter().map(|(pid, label)| (pid, serde_json::from_str(&label).unwrap_or_default())))
}

async fn select(guest: &Guest, wanted: &Selector) -> Result<(Channel, u32, Label)> {
    let mut channel = guest.channel().await?;
    let found = jobs(&mut channel)
        .await?
        .find(|(pid, label)| wanted.pid == Some(*pid) || wanted.tag.is_some() && wanted.tag == label.tag);
    let name = || {
        wanted
            .pid
            .map_or_else(|| format!("{:?}", wanted.tag.as_deref().unwrap_or_default()), |pid| pid.to_string())
    };
    let (pid, label) =
        found.ok_or_else(|| Kind::NotFound.because(format!("no process {} is running", name())))?;
    Ok((channel, pid, label))
}

async fn feed(channel: &mut Channel, pid: u32, input: Input) -> Result<()> {
    let encoded = input.stdin.unwrap_or_default().replace('-', "+").replace('_', "/");
    let bytes = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('='));
    match bytes.map_err(|error| Kind::Invalid.because(format!("the input is not base64: {error}")))? {
        bytes if bytes.is_empty() => Ok(()),
        bytes => channel.ask(&Request::Input { pid, bytes }).await.map(drop),
    }
}

async fn unary(method: &str, call: &mut Call) -> Result<Value> {
    match method {
        "List" => {
            let all = jobs(&mut call.guest.channel().await?).await?;
            let processes = all
                .map(|(pid, Label { config, tag, .. })| json!({ "pid": pid, "config": config, "tag": tag }));
            return Ok(json!({ "processes": processes.collect::<Vec<_>>() }));
        }
        "StreamInput" => {
            let mut target = None;
            while let Some(Streamed { start, data }) = call.next_message().await? {
                if let Some(about) = start {
                    target = Some(select(&call.guest, &about.process).await?);
                }
                if let Some(about) = data {
                    let (channel, pid, _) =
                        target.as_mut().ok_or_else(|| Kind::Invalid.because("data came before start"))?;
                    feed(channel, *pid, about.input).await?;
                }
            }
        }
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            let about: About = call.message().await?;
            let (mut channel, pid, _) = select(&call.guest, &about.process).await?;
            let request = match (method, about.signal.as_str(), about.signal.as_i64(), about.pty) {
                ("SendInput", ..) => return feed(&mut channel, pid, about.input).await.map(|()| json!({})),
                ("CloseStdin", ..) => Request::Input { pid, bytes: Vec::new() },
                ("Update", .., Some(pty)) => Request::Resize { pid, size: pty.into() },
                ("Update", ..) => return Ok(json!({})),
                (_, Some("SIGNAL_SIGKILL"), ..) | (_, _, Some(9), _) => Request::Signal { pid, signal: 9 },
                (_, Some("SIGNAL_SIGTERM"), ..) | (_, _, Some(15), _) => Request::Signal { pid, signal: 15 },
                _ => return Err(Kind::Invalid.because("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
            };
            channel.ask(&request).await?;
        }
        _ => return Err(unsupported(&format!("process.Process/{method}"))),
    }
    Ok(json!({}))
}
