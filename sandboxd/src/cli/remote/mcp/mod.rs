//! `sandboxd mcp`: the [MCP server](crate::mcp) on stdio.

mod own_daemon;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use rmcp::ServiceExt;
use rmcp::model::ProtocolVersion;
use tokio::signal::unix::{SignalKind, signal};

use self::own_daemon::OwnDaemon;
use super::client::Client;
use super::create;
use crate::cli::Failure;
use crate::lock;
use crate::mcp::{Session, Tools, Transport, Urls};
use crate::schema::host::Health;
use crate::schema::sandboxes::Create;

/// Ends the sandboxes that a killed server leaves behind. Each use of a sandbox renews its timeout.
const MAX_TIMEOUT_SECONDS: u32 = 24 * 3600;
/// How long the server's exit waits for the removal of its sandboxes and snapshots.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);
const START_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(mut_arg("template", |template| template.default_value("code-interpreter-v1")))]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    main_sandbox: create::Arguments,
}

struct Daemon {
    client: Client,
    /// The private daemon; `None` if a daemon was already running.
    own: Mutex<Option<OwnDaemon>>,
}

impl Daemon {
    /// Starts a private daemon only if no daemon answers and SANDBOXD_URL names none.
    fn find_or_start(create: &Create) -> Result<Self, Failure> {
        match connect_to_running_daemon() {
            Ok(client) => Ok(Self { client, own: Mutex::new(None) }),
            Err(error) if std::env::var_os("SANDBOXD_URL").is_some_and(|url| !url.is_empty()) => Err(error),
            Err(_) => {
                let own = OwnDaemon::start(create)?;
                Ok(Self { client: own.client()?, own: Mutex::new(Some(own)) })
            }
        }
    }

    fn is_serving(&self) -> Result<bool, Failure> {
        lock(&self.own).as_mut().map_or(Ok(true), OwnDaemon::is_serving)
    }
}

impl Transport for Daemon {
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Body>, Failure>> {
        Box::pin(async move {
            while !self.is_serving()? {
                tokio::time::sleep(START_CHECK_INTERVAL).await;
            }
            self.client.pass_on(request).await
        })
    }
}

fn connect_to_running_daemon() -> Result<Client, Failure> {
    let client = Client::new()?;
    client.get::<Health>("/health")?;
    Ok(client)
}

pub(in crate::cli) fn serve(arguments: &Arguments) -> Result<u8, Failure> {
    let mut create = arguments.main_sandbox.request()?;
    create.timeout = create.timeout.map(|seconds| seconds.min(MAX_TIMEOUT_SECONDS));
    let daemon = Arc::new(Daemon::find_or_start(&create)?);
    let session = Arc::new(Session::new(daemon.clone(), create, Urls::forwarded()));
    let tools = Tools { session: Arc::clone(&session), newest_version: ProtocolVersion::LATEST };

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve_until_signal(tools));
    let own_daemon = lock(&daemon.own).take();
    // A private daemon's sandboxes and snapshots go with its directory.
    if own_daemon.is_none() {
        let _ = runtime.block_on(async { tokio::time::timeout(CLOSE_TIMEOUT, session.close()).await });
    }
    // Dropping the runtime would wait for the thread that reads stdin.
    runtime.shutdown_background();
    outcome?;
    Ok(0)
}

async fn serve_until_signal(tools: Tools) -> Result<(), Failure> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        outcome = serve_stdio(tools) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

/// Serves until the client closes stdin.
async fn serve_stdio(tools: Tools) -> Result<(), Failure> {
    let service = tools.serve(rmcp::transport::stdio()).await?;
    service.waiting().await?;
    Ok(())
}
