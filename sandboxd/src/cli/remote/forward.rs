//! `port-forward`.

use std::net::{Ipv4Addr, TcpListener};

use super::client::{Client, sandbox_path};
use crate::cli::{Failure, output, ports};
use crate::error::Doing;
use crate::schema::sandboxes::Sandbox;

/// Prints the local address, and runs until the process is interrupted.
pub(super) fn forward(client: &Client, id: &str, ports: &str) -> Result<(), Failure> {
    let (local, remote) = ports.split_once(':').unwrap_or((ports, ports));
    let local_port = parse_port(local)?;
    let guest_port = parse_port(remote)?;
    // A wrong id should fail now, and not at the first connection.
    client.get::<Sandbox>(&sandbox_path(id))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port))
        .doing(&format!("listen on port {local_port}"))?;
    output::line(listener.local_addr()?)?;
    Ok(ports::forward(&listener, guest_port, &|| client.agent(id))?)
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().map_err(|_| "write the ports as 8000, or as 9000:8000 for local port 9000")
}
