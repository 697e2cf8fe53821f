//! E2B's `process.Process` service: commands and terminals.

use axum::response::Response;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use guest_kernel::wire::{Reply, Request};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::channel::{Channel, Frame, unexpected_reply};
use super::connect::{Call, StreamItem};
use super::{Guest, wording};
use crate::daemon::{Kind, Result, unsupported};
use crate::schema::process::{Config, Job, Label};
use crate::{Command, Status, WindowSize};

/// The request of `Start`.
#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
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
    fn from(pty: Pty) -> Self {
        Self { rows: pty.size.rows, columns: pty.size.cols }
    }
}

/// The request of any method that acts on a running process. Each method reads only its own fields.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "struct About")]
struct ProcessRequest {
    process: Selector,
    input: Input,
    signal: Option<Signal>,
    pty: Option<Pty>,
}

/// Chooses a process by its pid or by its tag.
#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    /// In base64.
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

/// Protobuf's JSON writes an enum as its name or as its number.
#[derive(Deserialize)]
#[serde(untagged)]
enum Signal {
    Name(String),
    Number(i64),
    Other(IgnoredAny),
}

/// A message of `StreamInput`'s stream: `start` chooses the process, and `data` carries input.
#[derive(Deserialize)]
#[serde(expecting = "struct Streamed")]
struct InputMessage {
    start: Option<ProcessRequest>,
    data: Option<ProcessRequest>,
}

/// The answer of any unary method.
#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Empty {},
    List { processes: Vec<ProcessInfo> },
}

#[derive(Serialize)]
struct ProcessInfo {
    pid: u32,
    config: Config,
    tag: Option<String>,
}

/// A message of the stream that `Start` and `Connect` answer with.
#[derive(Serialize)]
struct EventMessage {
    event: Event,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Start { pid: u32 },
    Data(Output),
    End(End),
    Keepalive {},
}

/// A process's output, in base64.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Output {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct End {
    /// -1 if a signal ended the process.
    exit_code: i32,
    exited: bool,
    status: String,
    /// The same as `status`, if the process failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl From<Status> for End {
    fn from(status: Status) -> Self {
        let exit_code = match status {
            Status::Exited(code) => i32::from(code),
            _ => -1,
        };
        let status = match status {
            Status::Exited(code) => format!("exit status {code}"),
            Status::Signalled(signal) => format!("signal: {}", wording::signal_name(signal)),
            _ => "signal: killed, as the sandbox ran out of memory".into(),
        };
        let error = if exit_code == 0 { None } else { Some(status.clone()) };
        Self { exit_code, exited: exit_code >= 0, status, error }
    }
}

/// How a process has ended, such as `exit status 1`.
pub(in crate::api) fn describe_status(status: Status) -> String {
    End::from(status).status
}

/// A running process, and a connection to its guest's agent.
struct Process {
    channel: Channel,
    pid: u32,
    has_terminal: bool,
}

pub(super) async fn answer(method: &str, mut call: Call) -> Result<Response> {
    let attached = match method {
        "Start" => start(&mut call).await,
        "Connect" => attach(&mut call).await,
        _ => {
            let outcome = unary(method, &mut call).await;
            return call.respond(outcome);
        }
    };
    let Process { channel, pid, has_terminal } = match attached {
        Ok(process) => process,
        Err(refusal) => return call.fail(refusal),
    };
    let first = EventMessage { event: Event::Start { pid } };
    let keepalive = EventMessage { event: Event::Keepalive {} };
    Ok(call.respond_with_stream(channel.into_frames(), &first, &keepalive, move |frame| {
        translate(frame, has_terminal)
    }))
}

async fn start(call: &mut Call) -> Result<Process> {
    let request: Start = call.message().await?;
    let command = command(&call.guest, &request);
    let has_terminal = request.pty.is_some();
    let stdin = has_terminal || request.stdin.unwrap_or(true);
    let dir = request.process.cwd.clone();
    let label = Label { config: request.process, tag: request.tag, terminal: has_terminal }.encode();

    let mut channel = call.guest.channel().await?;
    let request = Request::Start { command, label, stdin, timeout: call.timeout };
    let reword = |refusal| wording::for_start(call.guest.user.as_deref(), dir.as_deref(), refusal);
    match channel.request(&request).await.map_err(reword)? {
        Reply::Started { pid } => Ok(Process { channel, pid, has_terminal }),
        _ => Err(unexpected_reply()),
    }
}

fn command(guest: &Guest, request: &Start) -> Command {
    let config = &request.process;
    let mut command = Command::new(&config.cmd).args(&config.args);
    for (name, value) in &config.envs {
        command = command.env(name, value);
    }
    if let Some(user) = &guest.user {
        command = command.user(user);
    }
    let requested_dir = config.cwd.as_ref().filter(|dir| !dir.is_empty());
    if let Some(dir) = requested_dir.or(guest.record.workdir.as_ref()) {
        command = command.current_dir(dir);
    }
    if let Some(pty) = request.pty {
        command = command.terminal(pty.into());
    }
    command
}

async fn attach(call: &mut Call) -> Result<Process> {
    let request: ProcessRequest = call.message().await?;
    let mut process = find_process(&call.guest, &request.process).await?;
    match process.channel.request(&Request::Attach { pid: process.pid }).await? {
        Reply::Started { pid } => Ok(Process { pid, ..process }),
        _ => Err(unexpected_reply()),
    }
}

fn translate(frame: Frame, has_terminal: bool) -> Result<StreamItem<EventMessage>> {
    let output = match frame {
        Frame::Stdout(bytes) if has_terminal => Output::Pty(BASE64_STANDARD.encode(bytes)),
        Frame::Stdout(bytes) => Output::Stdout(BASE64_STANDARD.encode(bytes)),
        Frame::Stderr(bytes) => Output::Stderr(BASE64_STANDARD.encode(bytes)),
        Frame::Reply(Reply::Exited(status)) => {
            return Ok(StreamItem::Last(EventMessage { event: Event::End(status.into()) }));
        }
        Frame::Reply(_) => return Err(unexpected_reply()),
    };
    Ok(StreamItem::More(EventMessage { event: Event::Data(output) }))
}

async fn unary(method: &str, call: &mut Call) -> Result<Answer> {
    match method {
        "List" => return list(&call.guest).await,
        "StreamInput" => stream_input(call).await?,
        "SendInput" => send_input(call).await?,
        "CloseStdin" => close_stdin(call).await?,
        "SendSignal" => send_signal(call).await?,
        "Update" => resize_terminal(call).await?,
        _ => return Err(unsupported(&format!("process.Process/{method}"))),
    }
    Ok(Answer::Empty {})
}

async fn list(guest: &Guest) -> Result<Answer> {
    let mut channel = guest.channel().await?;
    let mut processes = Vec::new();
    for Job { pid, label } in jobs(&mut channel).await? {
        processes.push(ProcessInfo { pid, config: label.config, tag: label.tag });
    }
    Ok(Answer::List { processes })
}

async fn stream_input(call: &mut Call) -> Result<()> {
    let mut process = None;
    while let Some(InputMessage { start, data }) = call.next_message().await? {
        if let Some(start) = start {
            process = Some(find_process(&call.guest, &start.process).await?);
        }
        if let Some(data) = data {
            let Some(process) = &mut process else {
                return Err(Kind::Invalid.because("data came before start"));
            };
            write_input(process, data.input).await?;
        }
    }
    Ok(())
}

async fn send_input(call: &mut Call) -> Result<()> {
    let request: ProcessRequest = call.message().await?;
    let mut process = find_process(&call.guest, &request.process).await?;
    write_input(&mut process, request.input).await
}

async fn write_input(process: &mut Process, input: Input) -> Result<()> {
    // Protobuf's JSON allows both alphabets of base64, with or without padding.
    let encoded = input.stdin.unwrap_or_default().replace('-', "+").replace('_', "/");
    let bytes = BASE64_STANDARD_NO_PAD
        .decode(encoded.trim_end_matches('='))
        .map_err(|error| Kind::Invalid.because(format!("the input is not base64: {error}")))?;
    // The agent would take empty input as the end of the input.
    if !bytes.is_empty() {
        process.channel.request(&Request::Input { pid: process.pid, bytes }).await?;
    }
    Ok(())
}

async fn close_stdin(call: &mut Call) -> Result<()> {
    let request: ProcessRequest = call.message().await?;
    let mut process = find_process(&call.guest, &request.process).await?;
    process.channel.request(&Request::Input { pid: process.pid, bytes: Vec::new() }).await?;
    Ok(())
}

async fn send_signal(call: &mut Call) -> Result<()> {
    let request: ProcessRequest = call.message().await?;
    let mut process = find_process(&call.guest, &request.process).await?;
    let signal = match request.signal {
        Some(Signal::Name(name)) if name == "SIGNAL_SIGKILL" => 9,
        Some(Signal::Name(name)) if name == "SIGNAL_SIGTERM" => 15,
        Some(Signal::Number(9)) => 9,
        Some(Signal::Number(15)) => 15,
        _ => return Err(Kind::Invalid.because("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
    };
    process.channel.request(&Request::Signal { pid: process.pid, signal }).await?;
    Ok(())
}

async fn resize_terminal(call: &mut Call) -> Result<()> {
    let request: ProcessRequest = call.message().await?;
    let mut process = find_process(&call.guest, &request.process).await?;
    if let Some(pty) = request.pty {
        process.channel.request(&Request::Resize { pid: process.pid, size: pty.into() }).await?;
    }
    Ok(())
}

async fn jobs(channel: &mut Channel) -> Result<Vec<Job>> {
    match channel.request(&Request::Jobs).await? {
        Reply::Jobs(listed) => Ok(Job::decode_all(listed)),
        _ => Err(unexpected_reply()),
    }
}

async fn find_process(guest: &Guest, selector: &Selector) -> Result<Process> {
    let mut channel = guest.channel().await?;
    for Job { pid, label } in jobs(&mut channel).await? {
        let has_tag = selector.tag.is_some() && selector.tag == label.tag;
        if selector.pid == Some(pid) || has_tag {
            return Ok(Process { channel, pid, has_terminal: label.terminal });
        }
    }
    let name = match selector.pid {
        Some(pid) => format!("pid {pid}"),
        None => format!("tag {}", selector.tag.as_deref().unwrap_or_default()),
    };
    Err(Kind::NotFound.because(format!("process with {name} not found")))
}
