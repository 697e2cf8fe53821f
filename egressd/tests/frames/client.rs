//! A guest without a VM: DNS and one blocking TCP connection at a time, on a link that loses nothing.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use egressd::{GATEWAY_ADDRESS, GUEST_ADDRESS, MTU};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket, TcpSeqNumber};

pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const RST: u8 = 4;
pub const ACK: u8 = 16;
pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 7];
const MSS: u16 = MTU - 40;
static NEXT_PORT: AtomicU16 = AtomicU16::new(1024);

#[derive(Clone)]
pub struct Guest(pub Arc<UnixDatagram>);

impl Guest {
    pub fn new(socket: OwnedFd) -> Self {
        let socket = UnixDatagram::from(socket);
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self(Arc::new(socket))
    }

    pub fn send(&self, to: Ipv4Addr, protocol: IpProtocol, parts: &[&[u8]]) {
        let payload_len = parts.iter().map(|part| part.len()).sum();
        let mut frame = [&[0xff; 6][..], &MAC, &[8, 0], &[0; 20]].concat();
        let header = Ipv4Repr {
            src_addr: GUEST_ADDRESS,
            dst_addr: to,
            next_header: protocol,
            payload_len,
            hop_limit: 64,
        };
        header.emit(&mut Ipv4Packet::new_unchecked(&mut frame[14..]), &ChecksumCapabilities::default());
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        if protocol == IpProtocol::Tcp && payload_len >= 20 {
            TcpPacket::new_unchecked(&mut frame[34..]).fill_checksum(&GUEST_ADDRESS.into(), &to.into());
        }
        self.0.send(&frame).unwrap();
    }

    pub fn receive(&self, protocol: IpProtocol) -> Vec<u8> {
        let mut frame = vec![0; 1 << 16];
        loop {
            let length = self.0.recv(&mut frame).unwrap();
            if frame[12..14] == [8, 0] && frame[23] == u8::from(protocol) {
                return frame[..length].to_vec();
            }
        }
    }

    pub fn lookup(&self, name: &str) -> Option<Ipv4Addr> {
        let mut query = vec![0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in name.split('.') {
            query.extend([label.len().try_into().unwrap()].into_iter().chain(label.bytes()));
        }
        query.extend([0, 0, 1, 0, 1]);
        let length = u16::try_from(query.len() + 8).unwrap().to_be_bytes();
        self.send(GATEWAY_ADDRESS, IpProtocol::Udp, &[&[4, 0, 0, 53], &length, &[0, 0], &query]);
        let frame = self.receive(IpProtocol::Udp);
        (frame[42 + 7] == 1).then(|| Ipv4Addr::from(*frame.last_chunk::<4>().unwrap()))
    }

    pub fn connect(&self, name: &str, port: u16) -> io::Result<Tcp> {
        let address = name.parse().ok().or_else(|| self.lookup(name)).ok_or(ErrorKind::NotFound)?;
        let mut tcp = Tcp {
            guest: self.clone(),
            port: NEXT_PORT.fetch_add(1, Ordering::Relaxed),
            remote: SocketAddrV4::new(address, port),
            next: TcpSeqNumber(-5000),
            expected: TcpSeqNumber(0),
            limit: TcpSeqNumber(0),
            scale: None,
            frame: vec![0; 1 << 16],
            unread: Vec::new(),
            read: 0,
            ended: false,
        };
        let [high, low] = MSS.to_be_bytes();
        tcp.emit(SYN, &[2, 4, high, low, 1, 3, 3, 4], &[]);
        tcp.next += 1;
        while tcp.scale.is_none() {
            tcp.step()?;
        }
        Ok(tcp)
    }
}

pub struct Tcp {
    guest: Guest,
    port: u16,
    remote: SocketAddrV4,
    pub next: TcpSeqNumber,
    pub expected: TcpSeqNumber,
    limit: TcpSeqNumber,
    scale: Option<u8>,
    frame: Vec<u8>,
    unread: Vec<u8>,
    read: usize,
    ended: bool,
}

impl Tcp {
    /// The same connection in a guest that has been restored on another link.
    pub fn moved_to(self, guest: &Guest) -> Self {
        Self { guest: guest.clone(), ..self }
    }

    pub fn emit(&self, flags: u8, options: &[u8], data: &[u8]) {
        let ports = [self.port, self.remote.port()].map(u16::to_be_bytes);
        let numbers = [self.next.0, self.expected.0].map(i32::to_be_bytes);
        let rest = [u8::try_from((20 + options.len()) << 2).unwrap(), flags, 0xff, 0xff, 0, 0, 0, 0];
        let parts = [ports.as_flattened(), numbers.as_flattened(), &rest, options, data];
        self.guest.send(*self.remote.ip(), IpProtocol::Tcp, &parts);
    }

    pub fn shutdown(&mut self) {
        self.emit(FIN | ACK, &[], &[]);
        self.next += 1;
    }

    /// Takes one frame, as Linux would.
    fn step(&mut self) -> io::Result<()> {
        let length = self.guest.0.recv(&mut self.frame)?;
        if length == 0 {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let Some(tcp) = TcpPacket::new_checked(&self.frame[34..length])
            .ok()
            .filter(|tcp| self.frame[23] == 6 && tcp.dst_port() == self.port)
        else {
            return Ok(());
        };
        assert_eq!(self.frame[..6], MAC);
        match self.scale {
            None if tcp.rst() => return Err(ErrorKind::ConnectionRefused.into()),
            None => {
                let scale = tcp.options().windows(3).find(|option| option[..2] == [3, 3]).unwrap()[2];
                (self.scale, self.expected) = (Some(scale), tcp.seq_number() + 1);
                self.limit = tcp.ack_number() + usize::from(tcp.window_len());
            }
            Some(_) if tcp.syn() || tcp.seq_number() != self.expected => {}
            Some(_) if tcp.rst() => return Err(ErrorKind::ConnectionReset.into()),
            Some(scale) => {
                self.limit = tcp.ack_number() + (usize::from(tcp.window_len()) << scale);
                if tcp.segment_len() == 0 {
                    return Ok(());
                }
                self.unread.extend_from_slice(&self.frame[34 + usize::from(tcp.header_len())..length]);
                self.expected += tcp.segment_len();
                self.ended |= tcp.fin();
            }
        }
        self.emit(ACK, &[], &[]);
        Ok(())
    }
}

impl Read for Tcp {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.read == self.unread.len() && !self.ended {
            self.unread.clear();
            self.read = 0;
            self.step()?;
        }
        let count = (&self.unread[self.read..]).read(buffer)?;
        self.read += count;
        Ok(count)
    }
}

impl Write for Tcp {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        while self.limit <= self.next {
            self.step()?;
        }
        let count = data.len().min(MSS.into()).min(self.limit - self.next);
        self.emit(ACK, &[], &data[..count]);
        self.next += count;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub type Tls<S> = StreamOwned<ClientConnection, S>;

/// An address as `name` sends no server name.
pub fn tls<S: Read + Write>(stream: S, name: &str, authority: &str) -> Tls<S> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    #[allow(deprecated, reason = "ring is the only provider")]
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    StreamOwned::new(
        ClientConnection::new(config.into(), name.to_owned().try_into().unwrap()).unwrap(),
        stream,
    )
}

pub fn read_until(stream: &mut impl Read, end: &str) -> io::Result<String> {
    let (mut text, mut byte) = (Vec::new(), [0]);
    while !text.ends_with(end.as_bytes()) {
        stream.read_exact(&mut byte)?;
        text.extend(byte);
    }
    Ok(String::from_utf8(text).unwrap())
}

pub fn content_length(head: &str) -> usize {
    let head = head.to_ascii_lowercase();
    head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0)
}
