//! The `sandboxd` crate as an embedder uses it.

mod asynchronous;
mod blocking;
mod examples;
#[path = "../../outside/main.rs"]
mod outside;

/// Listens on port 7000, says so, and answers one client with its own bytes in upper case, once they have ended.
const SHOUTING_SERVER: &str = "
import _socket, os
server = _socket.socket()
server.bind(('127.0.0.1', 7000))
server.listen()
os.write(1, b'listening')
with open(server._accept()[0], 'r+b', buffering=0) as client:
    client.write(client.readall().upper())
";
