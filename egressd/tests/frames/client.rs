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
/// Where the IP header starts in a frame, and where its payload starts.
const IP_START: usize = 14;
pub const PAYLOAD_START: usize = IP_START + 20;
const UDP_HEADER: usize = 8;
/// The header of a DNS query: ID 7, recursion desired, one question.
pub const DNS_HEADER: [u8; 12] = [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
const MSS: u16 = MTU - 40;
static NEXT_PORT: AtomicU16 = AtomicU16::new(1024);

#[derive(Clone)]
pub struct Guest {
    pub socket: Arc<UnixDatagram>,
}

impl Guest {
    pub fn new(socket: OwnedFd) -> Self {
        let socket = UnixDatagram::from(socket);
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self { socket: Arc::new(socket) }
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
        header.emit(&mut Ipv4Packet::new_unchecked(&mut frame[IP_START..]), &ChecksumCapabilities::default());
        for part in parts {
            frame.extend_from_slice(part);
        }
        if protocol == IpProtocol::Tcp && payload_len >= 20 {
            TcpPacket::new_unchecked(&mut frame[PAYLOAD_START..])
                .fill_checksum(&GUEST_ADDRESS.into(), &to.into());
        }
        self.socket.send(&frame).unwrap();
    }

    pub fn receive(&self, protocol: IpProtocol) -> Vec<u8> {
        let mut frame = vec![0; 1 << 16];
        loop {
            let length = self.socket.recv(&mut frame).unwrap();
            if carries(&frame, protocol) {
                return frame[..length].to_vec();
            }
        }
    }

    /// Sends a DNS message to the gateway, and returns the reply.
    pub fn ask_dns(&self, message: &[u8]) -> Vec<u8> {
        let length = u16::try_from(UDP_HEADER + message.len()).unwrap();
        // The source port, the destination port, the length and no checksum.
        let udp_header = [1024, 53, length, 0].map(u16::to_be_bytes);
        self.send(GATEWAY_ADDRESS, IpProtocol::Udp, &[udp_header.as_flattened(), message]);
        self.receive(IpProtocol::Udp).split_off(PAYLOAD_START + UDP_HEADER)
    }

    pub fn lookup(&self, name: &str) -> Option<Ipv4Addr> {
        let mut query = DNS_HEADER.to_vec();
        for label in name.split('.') {
            query.push(label.len().try_into().unwrap());
            query.extend(label.bytes());
        }
        // The end of the name, type A and class IN.
        query.extend([0, 0, 1, 0, 1]);
        let reply = self.ask_dns(&query);
        let answer_count = reply[7];
        (answer_count == 1).then(|| Ipv4Addr::from(*reply.last_chunk::<4>().unwrap()))
    }

    pub fn connect(&self, name: &str, port: u16) -> io::Result<Tcp> {
        let mut tcp = self.send_syn(name, port)?;
        while tcp.scale.is_none() {
            tcp.step()?;
        }
        Ok(tcp)
    }

    /// Starts a connection, and does not wait for the answer.
    pub fn send_syn(&self, name: &str, port: u16) -> io::Result<Tcp> {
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
        // The options: the maximum segment size, padding, and a window scale of 4.
        tcp.emit(SYN, &[2, 4, high, low, 1, 3, 3, 4], &[]);
        tcp.next += 1;
        Ok(tcp)
    }
}

fn carries(frame: &[u8], protocol: IpProtocol) -> bool {
    let is_ipv4 = frame[12..IP_START] == [8, 0];
    is_ipv4 && Ipv4Packet::new_unchecked(&frame[IP_START..]).next_header() == protocol
}

pub struct Tcp {
    guest: Guest,
    port: u16,
    remote: SocketAddrV4,
    /// The next sequence number to send.
    pub next: TcpSeqNumber,
    /// The next sequence number to receive.
    pub expected: TcpSeqNumber,
    /// The end of the gateway's window.
    limit: TcpSeqNumber,
    /// The gateway's window scale; `None` until it has answered the SYN.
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
        let length = self.guest.socket.recv(&mut self.frame)?;
        if length == 0 {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let tcp = match TcpPacket::new_checked(&self.frame[PAYLOAD_START..length]) {
            Ok(tcp) if carries(&self.frame, IpProtocol::Tcp) && tcp.dst_port() == self.port => tcp,
            _ => return Ok(()),
        };
        assert_eq!(self.frame[..6], MAC);
        match self.scale {
            None if tcp.rst() => return Err(ErrorKind::ConnectionRefused.into()),
            None => {
                let scale = tcp.options().windows(3).find(|option| option[..2] == [3, 3]).unwrap()[2];
                self.scale = Some(scale);
                self.expected = tcp.seq_number() + 1;
                self.limit = tcp.ack_number() + usize::from(tcp.window_len());
            }
            Some(_) if tcp.syn() || tcp.seq_number() != self.expected => {}
            Some(_) if tcp.rst() => return Err(ErrorKind::ConnectionReset.into()),
            Some(scale) => {
                self.limit = tcp.ack_number() + (usize::from(tcp.window_len()) << scale);
                if tcp.segment_len() == 0 {
                    return Ok(());
                }
                self.unread
                    .extend_from_slice(&self.frame[PAYLOAD_START + usize::from(tcp.header_len())..length]);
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
    let mut text = Vec::new();
    let mut byte = [0];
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
