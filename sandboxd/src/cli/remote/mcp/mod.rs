//! `sandboxd mcp`: a Model Context Protocol server on stdio, and a client of the daemon.

mod own_daemon;
mod results;
mod session;

use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

use self::session::Session;
use super::sandboxes::Create;
use crate::cli::Failure;
use crate::text;

#[derive(clap::Args)]
#[command(mut_arg("template", |template| template.default_value("code-interpreter-v1")))]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    sandboxes: Create,
}

/// A tool's arguments, and the sandbox that it acts on.
#[derive(Deserialize, JsonSchema)]
struct On<T> {
    /// A sandbox's id, as from fork. Without it, the main sandbox, which starts when first needed.
    sandbox: Option<String>,
    #[serde(flatten)]
    asked: T,
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
struct RunCommand {
    /// Read by bash, in a new shell each time.
    command: String,
    /// The folder to run in.
    cwd: Option<String>,
    /// It is killed after this long: 300 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct RunCode {
    code: String,
    /// python (the default), javascript or bash.
    language: Option<String>,
    /// It is interrupted after this long: 300 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    /// A relative path starts from the user's home.
    path: String,
    /// The first byte to read, for a file that is too long for one answer.
    offset: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
struct WriteFile {
    /// A relative path starts from the user's home. Missing folders are made.
    path: String,
    content: String,
    /// Whether the content is base64, for a file that is not text.
    base64: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Fork {
    /// From 1, the default, to 100.
    count: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Rollback {
    /// An id that snapshot returned.
    snapshot: String,
}

struct Tools(Arc<Session>);

#[tool_router]
impl Tools {
    /// A failure is the tool's result, so that the model can read it.
    async fn act<T: Send + 'static>(
        &self,
        Parameters(On { sandbox, asked }): Parameters<On<T>>,
        action: fn(&Session, &str, T) -> Result<CallToolResult, Failure>,
    ) -> CallToolResult {
        let session = Arc::clone(&self.0);
        let outcome =
            tokio::task::spawn_blocking(move || action(&session, &session.sandbox(sandbox)?, asked)).await;
        let outcome = outcome.unwrap_or_else(|error| Err(error.into()));
        outcome
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(text::explain(&*error))]))
    }

    #[tool(description = "Run a shell command in a Linux sandbox, and return its exit code and output")]
    async fn run_command(&self, on: Parameters<On<RunCommand>>) -> CallToolResult {
        self.act(on, Session::run_command).await
    }

    #[tool(
        description = "Run Python, JavaScript or Bash as a notebook's cell. Variables last between calls, and \
                          charts come back as images. Python has numpy, pandas and matplotlib"
    )]
    async fn run_code(&self, on: Parameters<On<RunCode>>) -> CallToolResult {
        self.act(on, Session::run_code).await
    }

    #[tool(
        description = "Read a file: text, an image, or other bytes as base64",
        annotations(read_only_hint = true)
    )]
    async fn read_file(&self, on: Parameters<On<ReadFile>>) -> CallToolResult {
        self.act(on, Session::read_file).await
    }

    #[tool(description = "Create or replace a file")]
    async fn write_file(&self, on: Parameters<On<WriteFile>>) -> CallToolResult {
        self.act(on, Session::write_file).await
    }

    #[tool(description = "Save a sandbox's files, processes and variables, and return an id for rollback")]
    async fn snapshot(&self, on: Parameters<On<Nothing>>) -> CallToolResult {
        self.act(on, Session::snapshot).await
    }

    #[tool(description = "Make running copies of a sandbox to try things in, and return their ids")]
    async fn fork(&self, on: Parameters<On<Fork>>) -> CallToolResult {
        self.act(on, Session::fork).await
    }

    #[tool(description = "Put a sandbox back to a snapshot. All that happened since is lost")]
    async fn rollback(&self, on: Parameters<On<Rollback>>) -> CallToolResult {
        self.act(on, Session::roll_back).await
    }

    #[tool(description = "End a sandbox. After the main one, the next call starts a fresh one")]
    async fn kill(&self, on: Parameters<On<Nothing>>) -> CallToolResult {
        self.act(on, Session::kill).await
    }
}

#[tool_handler(
    name = "sandboxd",
    instructions = "Each sandbox is a Linux virtual machine of its own, with passwordless sudo and only the network \
                    that its operator allows. Take a snapshot before a risky step, and fork to try several."
)]
impl ServerHandler for Tools {}

pub(in crate::cli) fn serve(arguments: &Arguments) -> Result<u8, Failure> {
    let session = Arc::new(Session::new(arguments.sandboxes.body()?)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let serving =
            async { Ok(Tools(Arc::clone(&session)).serve(rmcp::transport::stdio()).await?.waiting().await?) };
        tokio::select! {
            ended = serving => ended.map(|_| 0),
            _ = terminate.recv() => Ok(0),
            _ = interrupt.recv() => Ok(0),
        }
    });
    // It would wait for stdin.
    runtime.shutdown_background();
    session.close();
    served
}
