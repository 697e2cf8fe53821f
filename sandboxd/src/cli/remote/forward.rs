//! `port-forward`.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use guest_kernel::wire::{self, Reply, Request};

use super::client::{Client, sandbox_path};
use crate::cli::{Failure, output, say};
use crate::error::Doing;
use crate::schema::sandboxes::Sandbox;
use crate::text;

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
    thread::scope(|scope| {
        for caller in listener.incoming() {
            let caller = caller?;
            scope.spawn(move || {
                if let Err(error) = relay(client, id, guest_port, &caller) {
                    say(&text::explain(&*error));
                }
            });
        }
        Ok(())
    })
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().map_err(|_| "write the ports as 8000, or as 9000:8000 for local port 9000")
}

/// Copies between `caller` and the sandbox's port, until both directions have ended.
fn relay(client: &Client, id: &str, port: u16, caller: &TcpStream) -> Result<(), Failure> {
    let agent = client.agent(id)?;
    wire::send(&agent, &Request::Dial { port })?;
    if !matches!(wire::receive(&agent)?, Reply::Done) {
        return Err(format!("nothing listens on port {port} in the sandbox").into());
    }
    caller.set_nodelay(true)?;
    // Either side may hang up at any time, which is not worth a message.
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = io::copy(&mut &*caller, &mut &agent);
            let _ = agent.shutdown(Shutdown::Write);
        });
        let _ = io::copy(&mut &agent, &mut &*caller);
        let _ = caller.shutdown(Shutdown::Write);
    });
    Ok(())
}
