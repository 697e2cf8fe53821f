//! `port-forward`.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use guest_kernel::wire::{self, Reply, Request};

use super::client::{Client, escape};
use crate::cli::output::line;
use crate::cli::{Failure, say};
use crate::error::Doing;
use crate::text;

/// Prints the local address, and runs until it is interrupted.
pub(super) fn forward(client: &Client, id: &str, ports: &str) -> Result<(), Failure> {
    let (local, port) = ports.split_once(':').unwrap_or((ports, ports));
    let (Ok(local), Ok(port)) = (local.trim().parse::<u16>(), port.trim().parse()) else {
        return Err("write the ports as 8000, or as 9000:8000 for local port 9000".into());
    };
    client.call(&format!("GET /sandboxes/{}", escape(id)), None)?;
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, local)).doing(&format!("listen on port {local}"))?;
    line(listener.local_addr()?)?;
    thread::scope(|scope| {
        listener.incoming().try_for_each(|caller| {
            let caller = caller?;
            scope.spawn(move || {
                join(client, id, port, &caller).unwrap_or_else(|error| say(&text::explain(&*error)))
            });
            Ok(())
        })
    })
}

fn join(client: &Client, id: &str, port: u16, caller: &TcpStream) -> Result<(), Failure> {
    let agent = client.agent(id)?;
    wire::send(&agent, &Request::Dial { port })?;
    if !matches!(wire::receive(&agent)?, Reply::Done) {
        return Err(format!("nothing listens on port {port} in the sandbox").into());
    }
    caller.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut { caller }, &mut &agent), agent.shutdown(Shutdown::Write)));
        let _ = (io::copy(&mut &agent, &mut { caller }), caller.shutdown(Shutdown::Write));
    });
    Ok(())
}
