//! Joins a connection from the host to a TCP port of the guest.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::thread;

use guest_protocol::wire::{self, Reply};

pub fn dial(host: &File, port: u16) -> io::Result<()> {
    let addresses = [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
    dial_any(host, &addresses)
}

pub fn dial_any(host: &File, addresses: &[SocketAddr]) -> io::Result<()> {
    let server = TcpStream::connect(addresses)?;
    server.set_nodelay(true)?;
    wire::send(host, &Reply::Done)?;
    thread::scope(|scope| {
        let to_server = thread::Builder::new().spawn_scoped(scope, || copy_to_server(host, &server));
        let broken = to_server.is_err() || copy_to_host(&server, host).is_err();
        let how = if broken { rustix::net::Shutdown::Both } else { rustix::net::Shutdown::Write };
        let _ = rustix::net::shutdown(host, how);
    });
    Ok(())
}

fn copy_to_server(mut host: &File, mut server: &TcpStream) -> io::Result<()> {
    let broken = io::copy(&mut host, &mut server).is_err();
    server.shutdown(if broken { Shutdown::Both } else { Shutdown::Write })
}

fn copy_to_host(mut server: &TcpStream, mut host: &File) -> io::Result<u64> {
    io::copy(&mut server, &mut host)
}
