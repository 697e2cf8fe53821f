//! A Model Context Protocol server, whose tools use sandboxes. `sandboxd mcp` serves it on stdio, and the daemon over
//! HTTP. Either way it is a client of the daemon's API, and can do only what its API key can.

mod agent;
mod call;
mod cells;
mod commands;
mod daemon;
mod files;
mod replace;
mod results;
mod sandboxes;
mod session;
mod tools;
mod urls;

pub(crate) use self::commands::IN_BEST_SHELL;
pub(crate) use self::daemon::Transport;
pub(crate) use self::session::Session;
pub(crate) use self::tools::Tools;
pub(crate) use self::urls::Urls;

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;
