//! `sandboxd mcp`: a Model Context Protocol server on stdio, and a client of the daemon.

mod own_daemon;
mod results;
mod session;
mod tools;

use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

use self::session::Session;
use super::create;
use crate::cli::Failure;
use crate::text;

#[derive(clap::Args)]
#[command(mut_arg("template", |template| template.default_value("code-interpreter-v1")))]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    main_sandbox: create::Arguments,
}

/// A tool's arguments, and the sandbox that it acts on.
#[derive(Deserialize, JsonSchema)]
struct On<T> {
    /// A sandbox's id, as fork returns it. The default is the main sandbox, which starts when first needed.
    sandbox: Option<String>,
    #[serde(flatten)]
    arguments: T,
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Deserialize, JsonSchema)]
struct RunCommand {
    /// The command for bash to run, in a new shell each time.
    command: String,
    /// The directory to run in.
    cwd: Option<String>,
    /// The command is killed after this many seconds: 300 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct RunCode {
    code: String,
    /// python (the default), javascript or bash.
    language: Option<String>,
    /// The code is interrupted after this many seconds: 300 by default.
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
    /// A relative path starts from the user's home. Missing directories are made.
    path: String,
    content: String,
    /// Whether the content is base64, for a file that is not text.
    base64: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Fork {
    /// How many copies to make, from 1 to 100: 1 by default.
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
    /// Runs `tool` on a thread that may block. A failure becomes the tool's result, so that the model can read it.
    async fn call<T: Send + 'static>(
        &self,
        Parameters(On { sandbox, arguments }): Parameters<On<T>>,
        tool: fn(&Session, &str, T) -> tools::Outcome,
    ) -> CallToolResult {
        let session = Arc::clone(&self.0);
        let task = tokio::task::spawn_blocking(move || {
            let id = session.running_sandbox(sandbox.as_deref())?;
            tool(&session, &id, arguments)
        });
        let error: Failure = match task.await {
            Ok(Ok(result)) => return result,
            Ok(Err(error)) => error,
            Err(panic) => panic.into(),
        };
        CallToolResult::error(vec![ContentBlock::text(text::explain(&*error))])
    }

    #[tool(description = "Run a shell command in a Linux sandbox, and return its exit code and output")]
    async fn run_command(&self, on: Parameters<On<RunCommand>>) -> CallToolResult {
        self.call(on, tools::run_command).await
    }

    #[tool(
        description = "Run Python, JavaScript or Bash as a notebook's cell. Variables last between calls, and \
                          charts come back as images. Python has numpy, pandas and matplotlib"
    )]
    async fn run_code(&self, on: Parameters<On<RunCode>>) -> CallToolResult {
        self.call(on, tools::run_code).await
    }

    #[tool(
        description = "Read a file: text, an image, or other bytes as base64",
        annotations(read_only_hint = true)
    )]
    async fn read_file(&self, on: Parameters<On<ReadFile>>) -> CallToolResult {
        self.call(on, tools::read_file).await
    }

    #[tool(description = "Create or replace a file")]
    async fn write_file(&self, on: Parameters<On<WriteFile>>) -> CallToolResult {
        self.call(on, tools::write_file).await
    }

    #[tool(description = "Save a sandbox's files, processes and variables, and return an id for rollback")]
    async fn snapshot(&self, on: Parameters<On<Nothing>>) -> CallToolResult {
        self.call(on, tools::snapshot).await
    }

    #[tool(description = "Make running copies of a sandbox to try things in, and return their ids")]
    async fn fork(&self, on: Parameters<On<Fork>>) -> CallToolResult {
        self.call(on, tools::fork).await
    }

    #[tool(description = "Put a sandbox back to a snapshot. All that happened since is lost")]
    async fn rollback(&self, on: Parameters<On<Rollback>>) -> CallToolResult {
        self.call(on, tools::roll_back).await
    }

    #[tool(
        description = "End a sandbox. If it is the main sandbox, the next call starts a fresh main sandbox"
    )]
    async fn kill(&self, on: Parameters<On<Nothing>>) -> CallToolResult {
        self.call(on, tools::kill).await
    }
}

#[tool_handler(
    name = "sandboxd",
    instructions = "Each sandbox is a Linux virtual machine of its own, with passwordless sudo and only the network \
                    that its operator allows. Take a snapshot before a risky step, and fork to try several."
)]
impl ServerHandler for Tools {}

pub(in crate::cli) fn serve(arguments: &Arguments) -> Result<u8, Failure> {
    let session = Arc::new(Session::new(arguments.main_sandbox.request()?)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve_until_signal(Tools(Arc::clone(&session))));
    // Dropping the runtime would wait for the thread that reads stdin.
    runtime.shutdown_background();
    session.close();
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
