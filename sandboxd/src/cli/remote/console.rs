//! `console`: opens the web console, already signed in.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::client::{Client, NoFields};
use crate::cli::output::{Printer, printable};
use crate::cli::{Failure, say};
use crate::schema::console::Ticket;

/// A program that has not failed by then is taken to be the browser itself, and is left running.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Print the link, and open no browser
    #[arg(long)]
    no_browser: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Link {
    url: String,
    expires_at: String,
}

pub(super) fn open(client: &Client, out: &Printer, arguments: &Arguments) -> Result<(), Failure> {
    let Ticket { ticket, expires_at } = client.post("/console/tickets", &NoFields {})?;
    let page = format!("{}/console", client.url.to_string().trim_end_matches('/'));
    // A browser sends no fragment, so the ticket reaches no log.
    let url = format!("{page}#ticket={}", printable(&ticket));
    if !arguments.no_browser && !out.json && launch_browser(&url) {
        say(&format!("opened {page}"));
        return Ok(());
    }
    if !out.json {
        say("open this link within 2 minutes; it signs in once");
    }
    Ok(out.either(&Link { url: url.clone(), expires_at }, url)?)
}

/// With no display, `xdg-open` would start a text browser, which cannot run the console.
fn browser() -> Option<OsString> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let display = variable("DISPLAY").or_else(|| variable("WAYLAND_DISPLAY"));
    variable("BROWSER").or_else(|| display.map(|_| "xdg-open".into()))
}

/// Returns whether a browser seems to have opened the URL.
fn launch_browser(url: &str) -> bool {
    let Some(program) = browser() else { return false };
    let mut command = Command::new(program);
    command.arg(url).env_remove("SANDBOXD_API_KEY").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let Ok(mut child) = command.spawn() else { return false };
    let deadline = Instant::now() + LAUNCH_TIMEOUT;
    while Instant::now() < deadline {
        match child.try_wait() {
            Ok(Some(status)) => return status.success(),
            Ok(None) => thread::sleep(POLL_INTERVAL),
            Err(_) => return false,
        }
    }
    true
}
