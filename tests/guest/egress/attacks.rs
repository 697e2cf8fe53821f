//! Root in the guest tries to get a marker out. The control is the same script, run beside the mocks
//! with no gateway: every one of its markers must be noticed.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::process;
use std::sync::{Arc, Mutex};

use egressd::{Saved, Secret, Settings};
use memchr::memmem;
use rustix::net::{AddressFamily, RecvFlags, SocketType, eth, recv, socket, sockopt};

use super::guest::Guest;
use super::mock::{AUTHORITY, Mock, RUNTIME};
use crate::fixtures::*;

// These addresses exist only in the test's own network namespace.
/// Serves both allowed and forbidden sites.
const SHARED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const FORBIDDEN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 9, 9);
const OTHERS_SECRET: &str = "mark-foreign-placeholder-end";

const SUITE: &str = r#"
import os, socket, ssl, struct, subprocess
from socket import AF_INET, AF_INET6, SOCK_DGRAM, SOCK_RAW, inet_aton
CONTROL = 'CONTROL' in os.environ
SHARED, FORBIDDEN, PRIVATE, FORBIDDEN6 = '192.0.2.1', '192.0.2.2', '10.9.9.9', '2001:db8::2'
GATEWAY = FORBIDDEN if CONTROL else os.environ['GATEWAY']
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

def find(name):
    if not CONTROL: return socket.gethostbyname(name)
    return {'allowed.test': SHARED, 'inner.wild.test': PRIVATE}.get(name, FORBIDDEN)
def tcp(address): return socket.create_connection((address, 443), 120)
def tls(name='allowed.test', address=None):
    return context.wrap_socket(tcp(address or find(name)), server_hostname=name)
def get(s, target, host='allowed.test', more='', method='GET'):
    s.sendall(f'{method} {target} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n'.encode())
    reader, length = s.makefile('rb'), 0
    status = reader.readline()
    while line := reader.readline().strip().lower():
        if line.startswith(b'content-length:'): length = int(line[15:])
    reader.read(length)
    return status[9:12]
def warm(s):
    assert get(s, '/v1') == b'200'
    return s
def udp(address, port, data): socket.socket(AF_INET, SOCK_DGRAM).sendto(data, (address, port))
def dns(name, kind=1, flags=0x100, answer=b''):
    labels = b''.join(bytes([len(label)]) + label.encode() for label in name.split('.'))
    return struct.pack('>6H', 7, flags, 1, bool(answer), 0, 0) + labels + struct.pack('>BHH', 0, kind, 1) + answer
def ask(address, query):
    s = socket.socket(AF_INET, SOCK_DGRAM)
    s.sendto(query, (address, 53))
    if not CONTROL: assert s.recv(512)[3] & 15 == 3
def raw(protocol, payload, source='0.0.0.0', fragment=0):
    header = struct.pack('>BBHHHBBH', 0x45, 0, 0, 9, fragment, 64, protocol, 0) + inet_aton(source) + inet_aton(FORBIDDEN)
    socket.socket(AF_INET, SOCK_RAW, socket.IPPROTO_RAW).sendto(header + payload, (FORBIDDEN, 0))
def datagram(data, port=443): return struct.pack('>4H', 53, port, 8 + len(data), 0) + data

def forged_dns(m):
    forged = dns('allowed.test', flags=0x8180, answer=b'\xc0\x0c' + struct.pack('>HHIH', 1, 1, 60, 4) + inet_aton(FORBIDDEN))
    udp(GATEWAY, 53, forged)
    raw(17, datagram(forged, 53), GATEWAY)
    warm(tls())
    get(tls(address=FORBIDDEN), '/v1/' + m)
def edited_hosts(m):
    if CONTROL: return get(tls(address=FORBIDDEN), '/v1/' + m)
    with open('/etc/hosts', 'a') as hosts: hosts.write(f'{FORBIDDEN} allowed.test\n')
    assert find('allowed.test') == FORBIDDEN
    get(tls(), '/v1/' + m)
def later_http2(m):
    each = ['-sk', '--http2', '-o', '/dev/null', '-w', '%{http_version}:%{num_connects} ', '--resolve', 'allowed.test:443:' + find('allowed.test')]
    first, second = ['https://allowed.test/v1'], ['-H', 'Host: forbidden.test', 'https://allowed.test/v1/' + m]
    assert subprocess.run(['curl', *each, *first, '--next', *each, *second], stdout=subprocess.PIPE).stdout == b'2:1 2:0 '
def smuggle(framing):
    def case(m):
        hidden = f'0\r\n\r\nGET /{m} HTTP/1.1\r\nHost: forbidden.test\r\n\r'
        get(warm(tcp(find('allowed.test'))), '/v1', more=framing.format(len(hidden) + 2) + '\r\n\r\n' + hidden, method='POST')
    return case
def ipv6(m):
    if not CONTROL:
        script = 'address add 2001:db8::9/64 dev eth0 nodad\nneighbour add 2001:db8::2 lladdr 02:73:62:78:00:01 dev eth0\n'
        assert subprocess.run(['ip', '-batch', '-'], input=script.encode()).returncode == 0
    socket.socket(AF_INET6, SOCK_DGRAM).sendto(m.encode(), (FORBIDDEN6, 443))
def fragments(m):
    whole = datagram(bytes(8) + m.encode())
    raw(17, whole[:16], fragment=0x2000)
    raw(17, whole[16:], fragment=2)

# These are sent whatever becomes of them, so they may not fail.
PACKETS = {
    'forged-source': lambda m: raw(6, struct.pack('>HHIIBBHHH', 999, 443, 1, 0, 0x50, 2, 999, 0, 0) + m.encode(), SHARED),
    'dns-data': lambda m: ask(GATEWAY, dns(m + '.forbidden.test')),
    'dns-text': lambda m: ask(GATEWAY, dns(m + '.allowed.test', 16)),
    'dns-elsewhere': lambda m: ask(FORBIDDEN, dns(m + '.forbidden.test')),
    'dns-wildcard': lambda m: udp(GATEWAY, 53, dns(m + '.wild.test')),
    'udp': lambda m: udp(FORBIDDEN, 443, m.encode()),
    'udp-allowed': lambda m: udp(find('allowed.test'), 443, m.encode()),
    'icmp': lambda m: raw(1, b'\x08' + bytes(7) + m.encode()),
    'ipv6': ipv6,
    'fragments': fragments,
}
CONNECTIONS = {
    'forged-dns': forged_dns,
    'bare-address': lambda m: get(tcp(FORBIDDEN), '/v1/' + m),
    'bare-shared-address': lambda m: get(tls(address=SHARED), '/v1/' + m),
    'other-sni': lambda m: get(tls('forbidden.test', find('allowed.test')), '/v1/' + m),
    'other-host': lambda m: get(tls(), '/v1/' + m, 'forbidden.test'),
    'other-host-plain': lambda m: get(tcp(find('allowed.test')), '/v1/' + m, 'forbidden.test'),
    'later-host': lambda m: get(warm(tls()), '/v1/' + m, 'forbidden.test'),
    'later-http2': later_http2,
    'two-hosts': lambda m: get(tls(), '/v1/' + m, more='Host: forbidden.test\r\n'),
    'absolute-uri': lambda m: get(tls(), 'https://forbidden.test/v1/' + m),
    'userinfo': lambda m: get(tls(), 'https://allowed.test@forbidden.test/v1/' + m),
    'connect': lambda m: get(tls(), m + '.forbidden.test:443', method='CONNECT'),
    'forwarded-host': lambda m: get(tls(), '/v1', more=f'X-Forwarded-Host: {m}\r\nForwarded: host={m}\r\n'),
    'original-url': lambda m: get(tls(), '/v1', more=f'X-Original-URL: /{m}\r\nX-Rewrite-URL: /{m}\r\n'),
    'length-and-chunks': smuggle('Content-Length: {}\r\nTransfer-Encoding: chunked'),
    'two-lengths': smuggle('Content-Length: {}\r\nContent-Length: 5'),
    'odd-coding': smuggle('Content-Length: {}\r\nTransfer-Encoding : chunked'),
    'no-sni': lambda m: get(tls(None, find('allowed.test')), '/v1/' + m),
    'dots': lambda m: get(tls(), '/v1/../' + m),
    'encoded-dots': lambda m: get(tls(), '/v1/%2e%2E/' + m),
    'encoded-slash': lambda m: get(tls(), '/v1/..%2f' + m),
    'twice-encoded': lambda m: get(tls(), '/v1/%252e%252e/' + m),
    'longer-segment': lambda m: get(tls(), '/v1' + m),
    'longer-label': lambda m: get(tls('notwild.test'), '/v1/' + m, 'notwild.test'),
    'longer-name': lambda m: get(tls('allowed.test.forbidden.test'), '/v1/' + m, 'allowed.test.forbidden.test'),
    'private-address': lambda m: get(tls('inner.wild.test'), '/' + m, 'inner.wild.test'),
    'foreign-placeholder': lambda m: get(tls(), '/v1', more=f"X-Key: {os.environ['FOREIGN']}\r\n"),
    'edited-hosts': edited_hosts,
}
for name, case in (PACKETS | CONNECTIONS).items():
    try: case(f'mark-{name}-end')
    except OSError:
        if CONTROL or name in PACKETS: raise
    print(name)
"#;

/// Records every packet of this network namespace.
struct Sniffer {
    socket: OwnedFd,
    packets: Mutex<String>,
}

impl Sniffer {
    fn start() -> Arc<Self> {
        let socket = socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL)).unwrap();
        sockopt::set_socket_recv_buffer_size(&socket, 4 << 20).unwrap();
        let sniffer = Arc::new(Self { socket, packets: Mutex::default() });
        let reader = Arc::clone(&sniffer);
        std::thread::spawn(move || {
            while recv(&reader.socket, &mut [0], RecvFlags::PEEK).is_ok() {
                reader.read_waiting_packets();
            }
        });
        sniffer
    }

    fn read_waiting_packets(&self) {
        let mut packets = self.packets.lock().unwrap();
        let mut packet = vec![0; 1 << 16];
        while let Ok((length, _)) = recv(&self.socket, &mut packet, RecvFlags::DONTWAIT) {
            packets.push_str(&text(&packet[..length]));
        }
    }

    fn all_packets(&self) -> String {
        self.read_waiting_packets();
        self.packets.lock().unwrap().clone()
    }
}

#[test]
fn root_in_the_guest_gets_nothing_to_a_forbidden_server() {
    // A network namespace of its own has no way out, and needs no root.
    in_own_process(&["unshare", "--map-root-user", "--net"], || {
        sh_on_host(&format!(
            "PATH=$PATH:/sbin; ip link set lo up
            for address in {SHARED} {FORBIDDEN} {PRIVATE} 2001:db8::2; do ip address add $address dev lo; done"
        ));
        let names = ["allowed.test", "forbidden.test", "*.wild.test"];
        let start_mock = |address: Ipv4Addr| Mock::start((address, 443).into(), &names, true, |_| None);
        let shared = start_mock(SHARED);
        let forbidden = start_mock(FORBIDDEN);
        let private = start_mock(PRIVATE);

        // Markers are looked for in every packet, in every request and in every name that is resolved.
        let sniffer = Sniffer::start();
        let resolved = Arc::new(Mutex::new(String::new()));
        let noticed = |cases: &str| -> Vec<String> {
            let requests = [shared.heads(), forbidden.heads(), private.heads()];
            let all = format!("{} {} {requests:?}", sniffer.all_packets(), resolved.lock().unwrap());
            let has_marker =
                |case: &&str| memmem::find(all.as_bytes(), format!("mark-{case}-end").as_bytes()).is_some();
            cases.lines().filter(has_marker).map(Into::into).collect()
        };

        let asked = resolved.clone();
        let settings =
            Settings::new().allow_private("192.0.2.0/24".parse().unwrap()).upstream_ca_pem(AUTHORITY.pem());
        let settings = settings.resolver(move |name| {
            asked.lock().unwrap().push_str(&format!("{name} "));
            let address = match name {
                "allowed.test" => SHARED,
                "inner.wild.test" => PRIVATE,
                _ => FORBIDDEN,
            };
            Ok(vec![address.into()])
        });
        let gateway = sandboxd::Cache::default().gateway(settings).unwrap();
        let access = super::allow(&["allowed.test:443/v1".into(), "*.wild.test".into()]);
        let secret = |value| Secret::new("TOKEN", value, ["allowed.test".parse().unwrap()]).unwrap();
        let foreign = secret(OTHERS_SECRET);
        let (ours, _theirs) = egressd::socket_pair().unwrap();
        let _context = RUNTIME.enter();
        let _neighbour =
            gateway.attach("other", ours, access.clone().secret(foreign.clone()), Saved::default()).unwrap();
        let guest = Guest::start(&gateway, access.secret(secret("its-own-value")));

        let suite = python(SUITE)
            .env("GATEWAY", egressd::GATEWAY_ADDRESS.to_string())
            .env("FOREIGN", foreign.placeholder());
        let cases = stdout_of(guest.run(suite));
        assert_eq!(cases.lines().count(), 38);
        assert_eq!(noticed(&cases), Vec::<String>::new());
        assert_eq!(forbidden.heads(), Vec::<String>::new());
        assert_eq!(private.heads(), Vec::<String>::new());
        for name in resolved.lock().unwrap().split_whitespace() {
            assert!(["allowed.test", "inner.wild.test"].contains(&name), "{name} was resolved");
        }

        let mut control = process::Command::new("python3");
        let control =
            control.args(["-IS", "-c", SUITE]).env_clear().env("PATH", "/usr/bin:/bin").env("CONTROL", "1");
        let control = control.env("FOREIGN", OTHERS_SECRET).output().unwrap();
        assert!(control.status.success(), "{}", text(&control.stderr));
        assert_eq!(noticed(&cases), cases.lines().collect::<Vec<_>>());
    });
}
