//! The origin that the gateway's benchmarks fetch from, and nginx as another TLS proxy in front of it.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::frame_client::content_length;

pub const NAME: &str = "origin.test";
/// The first byte of a TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

/// Answers a request for `/N` with N bytes, over TLS or not.
pub struct Origin {
    pub port: u16,
    pub certificate: String,
    key: String,
}

impl Origin {
    pub fn start() -> Self {
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        #[allow(deprecated, reason = "ring is the only provider")]
        let config = ServerConfig::builder().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let stream = stream.unwrap();
                let config = Arc::clone(&config);
                thread::spawn(move || serve_connection(stream, config));
            }
        });
        Self { port, certificate: made.cert.pem(), key: made.signing_key.serialize_pem() }
    }
}

fn serve_connection(stream: TcpStream, config: Arc<ServerConfig>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first)?;
    if first == [TLS_HANDSHAKE] {
        serve(StreamOwned::new(ServerConnection::new(config).unwrap(), stream))
    } else {
        serve(stream)
    }
}

fn serve(stream: impl Read + Write) -> io::Result<()> {
    let mut stream = BufReader::with_capacity(1 << 16, stream);
    loop {
        let request = read_message(&mut stream)?;
        // The head begins with `POST /SIZE `.
        let size = request.head.split(['/', ' ']).nth(2).unwrap().parse().unwrap();
        write_message(stream.get_mut(), "HTTP/1.1 200 OK", size)?;
    }
}

/// An HTTP request or response whose body has been read and discarded.
pub struct Message {
    pub head: String,
    pub body_size: usize,
}

pub fn read_message(stream: &mut impl BufRead) -> io::Result<Message> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let size = io::copy(&mut stream.take(content_length(&head) as u64), &mut io::sink())?;
    Ok(Message { head, body_size: size.try_into().unwrap() })
}

pub fn write_message(stream: &mut impl Write, head: &str, size: usize) -> io::Result<()> {
    // Varied bytes, as the search for a secret would skip through equal ones.
    static BLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
        (0..1_u32 << 16).map(|n| n.wrapping_mul(n).wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect()
    });
    stream.write_all(format!("{head}\r\nContent-Length: {size}\r\n\r\n").as_bytes())?;
    for sent in (0..size).step_by(BLOCK.len()) {
        stream.write_all(&BLOCK[..BLOCK.len().min(size - sent)])?;
    }
    stream.flush()
}

/// One process that terminates TLS, sets a header, and streams to the origin over verified, kept-alive TLS.
pub struct Nginx {
    pub process: Child,
    pub port: u16,
    _dir: tempfile::TempDir,
}

impl Nginx {
    pub fn start(origin: &Origin) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path .;"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid pid; events {{}}
            http {{
                access_log off; keepalive_requests 1000000; client_max_body_size 0; {folders}
                upstream origin {{ server 127.0.0.1:{}; keepalive 8; keepalive_requests 1000000; }}
                server {{
                    listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3; ssl_certificate cert; ssl_certificate_key key;
                    location / {{
                        proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection '';
                        proxy_set_header Authorization value; proxy_buffering off; proxy_request_buffering off;
                        proxy_buffer_size 64k; proxy_buffers 4 64k; client_body_buffer_size 64k;
                        proxy_ssl_protocols TLSv1.3; proxy_ssl_name {NAME}; proxy_ssl_verify on;
                        proxy_ssl_trusted_certificate cert;
                    }}
                }}
            }}",
            origin.port
        );
        for (name, text) in [("nginx.conf", &config), ("cert", &origin.certificate), ("key", &origin.key)] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let mut command = Command::new("/usr/sbin/nginx");
        let process = command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(dir.path()).spawn();
        let mut nginx = Self { process: process.expect("./dev bench installs nginx"), port, _dir: dir };
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert_eq!(nginx.process.try_wait().unwrap(), None);
            thread::sleep(Duration::from_millis(10));
        }
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        if self.process.kill().is_ok() {
            let _ = self.process.wait();
        }
    }
}
