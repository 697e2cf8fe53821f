//! The list of tools, as a client sees it.

use std::borrow::Cow;
use std::sync::Arc;

use rmcp::handler::server::common::schema_for_output;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ProtocolVersion};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;

use super::call::{Call, Outcome};
use super::{Session, cells, commands, files, sandboxes};

type Context = RequestContext<RoleServer>;

/// A tool's arguments, and the sandbox that it acts on.
#[derive(Deserialize, JsonSchema)]
struct On<T> {
    /// A sandbox's id, as fork returns it. The default is the main sandbox, which starts when first needed.
    sandbox: Option<String>,
    #[serde(flatten)]
    arguments: T,
}

#[derive(Clone)]
pub(crate) struct Tools {
    pub session: Arc<Session>,
    /// The newest version of the protocol to offer.
    pub newest_version: ProtocolVersion,
}

#[tool_router]
impl Tools {
    async fn call<T: Send + 'static, F: Future<Output = Outcome> + Send + 'static>(
        &self,
        Parameters(On { sandbox, arguments }): Parameters<On<T>>,
        context: Context,
        tool: fn(Call, T) -> F,
    ) -> CallToolResult {
        Call::run(Arc::clone(&self.session), sandbox, context, move |call| tool(call, arguments)).await
    }

    #[tool(
        title = "Run a command",
        description = "Run a shell command in a Linux sandbox, and return its exit code and output",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = false, open_world_hint = true),
        output_schema = schema_for_output::<commands::CommandResult>()
    )]
    async fn run_command(
        &self,
        on: Parameters<On<commands::RunCommand>>,
        context: Context,
    ) -> CallToolResult {
        self.call(on, context, commands::run_command).await
    }

    #[tool(
        title = "Run code",
        description = "Run Python, JavaScript or Bash as a notebook's cell. Variables last between calls, and \
                       charts come back as images. Python has numpy, pandas and matplotlib",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = false, open_world_hint = true),
        output_schema = schema_for_output::<cells::CellResult>()
    )]
    async fn run_code(&self, on: Parameters<On<cells::RunCode>>, context: Context) -> CallToolResult {
        self.call(on, context, cells::run_code).await
    }

    #[tool(
        title = "Start a server",
        description = "Start a command in the background, wait until it listens on a port, and return a URL \
                       for that port which works outside the sandbox",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = false, open_world_hint = true),
        output_schema = schema_for_output::<commands::ServerResult>()
    )]
    async fn start_server(
        &self,
        on: Parameters<On<commands::StartServer>>,
        context: Context,
    ) -> CallToolResult {
        self.call(on, context, commands::start_server).await
    }

    #[tool(
        title = "Read a file",
        description = "Read a file: text, an image, or other bytes as base64",
        annotations(read_only_hint = true, destructive_hint = false, idempotent_hint = true, open_world_hint = false),
        output_schema = schema_for_output::<files::ReadResult>()
    )]
    async fn read_file(&self, on: Parameters<On<files::ReadFile>>, context: Context) -> CallToolResult {
        self.call(on, context, files::read_file).await
    }

    #[tool(
        title = "Write a file",
        description = "Create or replace a file",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = true, open_world_hint = false),
        output_schema = schema_for_output::<files::WriteResult>()
    )]
    async fn write_file(&self, on: Parameters<On<files::WriteFile>>, context: Context) -> CallToolResult {
        self.call(on, context, files::write_file).await
    }

    #[tool(
        title = "Edit a file",
        description = "Replace text that occurs exactly once in a file, or else every occurrence",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = false, open_world_hint = false),
        output_schema = schema_for_output::<files::EditResult>()
    )]
    async fn edit_file(&self, on: Parameters<On<files::EditFile>>, context: Context) -> CallToolResult {
        self.call(on, context, files::edit_file).await
    }

    #[tool(
        title = "List a directory",
        description = "List a directory's files, with their types and sizes",
        annotations(read_only_hint = true, destructive_hint = false, idempotent_hint = true, open_world_hint = false),
        output_schema = schema_for_output::<files::ListResult>()
    )]
    async fn list_directory(
        &self,
        on: Parameters<On<files::ListDirectory>>,
        context: Context,
    ) -> CallToolResult {
        self.call(on, context, files::list_directory).await
    }

    #[tool(
        title = "Take a snapshot",
        description = "Save a sandbox's files, processes and variables, and return an id for rollback",
        annotations(read_only_hint = false, destructive_hint = false, idempotent_hint = false, open_world_hint = false),
        output_schema = schema_for_output::<sandboxes::SnapshotResult>()
    )]
    async fn snapshot(&self, on: Parameters<On<sandboxes::Nothing>>, context: Context) -> CallToolResult {
        self.call(on, context, sandboxes::snapshot).await
    }

    #[tool(
        title = "Fork a sandbox",
        description = "Make running copies of a sandbox to try things in, and return their ids",
        annotations(read_only_hint = false, destructive_hint = false, idempotent_hint = false, open_world_hint = false),
        output_schema = schema_for_output::<sandboxes::ForkResult>()
    )]
    async fn fork(&self, on: Parameters<On<sandboxes::Fork>>, context: Context) -> CallToolResult {
        self.call(on, context, sandboxes::fork).await
    }

    #[tool(
        title = "Roll a sandbox back",
        description = "Put a sandbox back to a snapshot. All that happened since is lost",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = true, open_world_hint = false),
        output_schema = schema_for_output::<sandboxes::SandboxResult>()
    )]
    async fn rollback(&self, on: Parameters<On<sandboxes::Rollback>>, context: Context) -> CallToolResult {
        self.call(on, context, sandboxes::roll_back).await
    }

    #[tool(
        title = "End a sandbox",
        description = "End a sandbox. If it is the main sandbox, the next call starts a fresh main sandbox",
        annotations(read_only_hint = false, destructive_hint = true, idempotent_hint = false, open_world_hint = false),
        output_schema = schema_for_output::<sandboxes::SandboxResult>()
    )]
    async fn kill(&self, on: Parameters<On<sandboxes::Nothing>>, context: Context) -> CallToolResult {
        self.call(on, context, sandboxes::kill).await
    }
}

#[tool_handler(
    name = "sandboxd",
    instructions = "Each sandbox is a Linux virtual machine of its own, with passwordless sudo and only the network \
                    that its operator allows. Take a snapshot before a risky step, and fork to try several."
)]
impl ServerHandler for Tools {
    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        Cow::Borrowed(ProtocolVersion::known_up_to(&self.newest_version))
    }
}
