//! Runs a shell for as long as its WebSocket is open.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, SinkExt, StreamExt};
use guest_kernel::wire::{Reply, Request};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio::time::{Instant, interval, sleep_until, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use super::keys;
use super::messages::{FromClient, ToClient};
use super::screen::{Screen, Size};
use super::share::Share;
use crate::api::Api;
use crate::api::credential::holder_of;
use crate::api::guest::{Channel, Frame, describe_status, unexpected_reply};
use crate::daemon::{Kind, Refusal, Result, SandboxRecord};
use crate::schema::process::Label;
use crate::{Command, Status};

/// At most 30 updates of the screen a second.
const UPDATE_INTERVAL: Duration = Duration::from_millis(34);
/// How often an idle terminal checks its credential, and shows a proxy that it is alive.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
/// For each step of the end: the signal to the shell, and the client's answer to our goodbye.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_UNREAD_INPUT_BYTES: usize = 1 << 20;
/// So few bytes of output cannot keep a thread busy for long.
const BYTES_PER_STEP: usize = 16;
/// So many bytes of output are shown before the client is listened to again.
const BYTES_PER_TURN: usize = 256;
/// By this tag, `sandboxd ps` tells the shell from other commands.
const TAG: &str = "console";

type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// What a client has asked for.
pub(super) struct Opening {
    pub api: Arc<Api>,
    pub record: Arc<SandboxRecord>,
    /// The key or the session's token. The terminal ends when this is no longer valid.
    pub credential: String,
    pub size: Size,
    pub user: Option<String>,
}

pub(super) async fn serve(opening: Opening, mut socket: Socket) {
    let last = match run(&opening, &mut socket).await {
        Ok(status) => ToClient::Exit { message: describe_status(status) },
        Err(refusal) => ToClient::Error { message: refusal.message },
    };
    let goodbye = async {
        send(&mut socket, text_of(&last)).await.ok()?;
        socket.close(None).await.ok()?;
        // To close with unread bytes would reset the connection, and the client might lose the last message.
        while let Some(Ok(_)) = socket.next().await {}
        Some(())
    };
    let _ = timeout(CLOSE_TIMEOUT, goodbye).await;
}

async fn run(opening: &Opening, socket: &mut Socket) -> Result<Status> {
    let Opening { api, record, .. } = opening;
    let share = api.terminals.take(&record.tenant)?;
    let mut output = Channel::open(api, record).await?;
    // Opened now, so that it leads to the same VM as the shell's process ID, even after a rollback.
    let mut signals = Channel::open(api, record).await?;
    let input = Channel::open(api, record).await?;
    let Reply::Started { pid } = output.request(&start_request(opening)).await? else {
        return Err(unexpected_reply());
    };

    let (requests, queue) = mpsc::channel(1);
    let mut terminal = Terminal {
        opening,
        socket,
        share,
        pid,
        screen: Screen::new(opening.size),
        unshown: Vec::new(),
        shown: 0,
        unsent_input: String::new(),
        unsent_size: None,
        has_changed: true,
        next_update: Instant::now(),
    };
    // The screen's parser is fed by the guest. Should it panic, the shell must still be ended.
    let relay = AssertUnwindSafe(terminal.relay(&mut output, &requests)).catch_unwind();
    let outcome = tokio::select! {
        outcome = relay => outcome.unwrap_or_else(|_| Err(Kind::Internal.because("the terminal's screen failed"))),
        never = pass_on(queue, input) => match never {},
    };
    if outcome.is_err() {
        drop(output);
        let hang_up = Request::Signal { pid, signal: libc::SIGHUP };
        // This fails if the VM has gone.
        let _ = timeout(CLOSE_TIMEOUT, signals.request(&hang_up)).await;
    }
    outcome
}

fn start_request(Opening { record, user, size, .. }: &Opening) -> Request {
    let mut command = Command::new("sh").args(["-c", r#"exec "$SHELL" -l"#]).terminal((*size).into());
    if let Some(user) = user.as_ref().or(record.user.as_ref()) {
        command = command.user(user);
    }
    if let Some(dir) = &record.workdir {
        command = command.current_dir(dir);
    }
    let label = Label { tag: Some(TAG.into()), ..Label::of(&command) }.encode();
    Request::Start { command, label, stdin: true, timeout: None }
}

/// Sends input and sizes to the agent, which answers each once the shell has taken it.
async fn pass_on(mut queue: mpsc::Receiver<Request>, mut channel: Channel) -> Infallible {
    while let Some(request) = queue.recv().await {
        // If the shell or the VM has ended, the shell's output says so.
        let _ = channel.request(&request).await;
    }
    std::future::pending().await
}

fn text_of(message: &ToClient) -> Message {
    Message::text(serde_json::to_string(message).expect("plain data always encodes"))
}

async fn send(socket: &mut Socket, message: Message) -> Result<()> {
    match timeout(SEND_TIMEOUT, socket.send(message)).await {
        Ok(Ok(())) => Ok(()),
        _ => Err(client_has_gone()),
    }
}

fn client_has_gone() -> Refusal {
    Kind::Unreachable.because("the terminal's client has gone")
}

struct Terminal<'a> {
    opening: &'a Opening,
    socket: &'a mut Socket,
    share: Share,
    pid: u32,
    screen: Screen,
    /// The shell's latest output, of which the first `shown` bytes are on the screen.
    unshown: Vec<u8>,
    shown: usize,
    unsent_input: String,
    unsent_size: Option<Size>,
    /// Whether the screen may differ from the client's.
    has_changed: bool,
    next_update: Instant,
}

impl Terminal<'_> {
    /// Returns how the shell ended, or why the terminal ends before the shell does.
    async fn relay(&mut self, output: &mut Channel, requests: &mpsc::Sender<Request>) -> Result<Status> {
        let mut checks = interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let has_unshown = self.shown < self.unshown.len();
            let has_unsent = !self.unsent_input.is_empty() || self.unsent_size.is_some();
            tokio::select! {
                message = self.socket.next() => match message {
                    Some(Ok(message)) => self.take_message(message).await?,
                    Some(Err(error)) => return Err(Kind::Invalid.because(format!("cannot read a message: {error}"))),
                    None => return Err(client_has_gone()),
                },
                frame = output.next_frame(), if !has_unshown => match frame? {
                    Frame::Stdout(bytes) | Frame::Stderr(bytes) => {
                        self.unshown = bytes;
                        self.shown = 0;
                    }
                    Frame::Reply(Reply::Exited(status)) => {
                        self.send_update().await?;
                        return Ok(status);
                    }
                    Frame::Reply(_) => return Err(unexpected_reply()),
                },
                () = std::future::ready(()), if has_unshown => self.show_some().await?,
                Ok(room) = requests.reserve(), if has_unsent => room.send(self.next_request()),
                () = sleep_until(self.next_update), if self.has_changed => self.send_update().await?,
                _ = checks.tick() => {
                    self.check_credential()?;
                    send(self.socket, Message::Ping(Default::default())).await?;
                }
            }
        }
    }

    fn check_credential(&self) -> Result<()> {
        holder_of(&self.opening.api, &self.opening.credential)?;
        Ok(())
    }

    async fn take_message(&mut self, message: Message) -> Result<()> {
        let json = match message {
            Message::Text(json) => json,
            Message::Close(_) => return Err(client_has_gone()),
            Message::Binary(_) => return Err(Kind::Invalid.because("a terminal's messages are JSON text")),
            Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => return Ok(()),
        };
        self.check_credential()?;
        let message = self.share.work(|| serde_json::from_str(&json)).await;
        let message =
            message.map_err(|error| Kind::Invalid.because(format!("cannot read a message: {error}")))?;
        self.has_changed = true;
        let typed = match message {
            FromClient::Key(press) => keys::encode(&press, self.screen.has_application_cursor()),
            FromClient::Text { text } => text,
            FromClient::Paste { text } => keys::encode_paste(&text, self.screen.has_bracketed_paste()),
            FromClient::Resize { cols, rows } => {
                let size = Size::clamped(cols, rows);
                self.share.work(|| self.screen.resize(size)).await;
                self.unsent_size = Some(size);
                return Ok(());
            }
            FromClient::Scroll { lines } => {
                self.share.work(|| self.screen.scroll_back(lines)).await;
                return Ok(());
            }
        };
        if !typed.is_empty() {
            self.screen.scroll_to_bottom();
        }
        self.queue_input(&typed)
    }

    fn queue_input(&mut self, text: &str) -> Result<()> {
        if self.unsent_input.len() + text.len() > MAX_UNREAD_INPUT_BYTES {
            return Err(Kind::Busy.because("the shell has left 1 MiB of its input unread"));
        }
        self.unsent_input += text;
        Ok(())
    }

    fn next_request(&mut self) -> Request {
        match self.unsent_size.take() {
            Some(size) => Request::Resize { pid: self.pid, size: size.into() },
            None => {
                Request::Input { pid: self.pid, bytes: std::mem::take(&mut self.unsent_input).into_bytes() }
            }
        }
    }

    async fn show_some(&mut self) -> Result<()> {
        let end = self.unshown.len().min(self.shown + BYTES_PER_TURN);
        let mut answers = String::new();
        for bytes in self.unshown[self.shown..end].chunks(BYTES_PER_STEP) {
            answers += &self.share.work(|| self.screen.write(bytes)).await;
        }
        self.shown = end;
        self.has_changed = true;
        self.queue_input(&answers)
    }

    async fn send_update(&mut self) -> Result<()> {
        let update = self.share.work(|| Some(text_of(&ToClient::Screen(self.screen.update()?)))).await;
        if let Some(update) = update {
            send(self.socket, update).await?;
            self.next_update = Instant::now() + UPDATE_INTERVAL;
        }
        self.has_changed = false;
        Ok(())
    }
}
