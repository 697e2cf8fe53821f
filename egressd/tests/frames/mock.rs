//! A web server that speaks HTTP/1.1 and HTTP/2, with or without TLS, and remembers what it was asked.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, LazyLock, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Runtime;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Signs every mock's certificate.
pub static AUTHORITY: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "mock authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
});

pub type Site = fn(&Request<Bytes>) -> Option<Response<Bytes>>;

#[derive(Clone)]
pub struct Mock {
    pub port: u16,
    heads: Arc<Mutex<Vec<String>>>,
    site: Site,
}

impl Mock {
    /// What `site` does not answer is echoed: the body if there is one, or else the head.
    pub fn start(address: SocketAddr, names: &[&str], http2: bool, site: Site) -> Self {
        let key = KeyPair::generate().unwrap();
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let chain = vec![CertificateParams::new(names).unwrap().signed_by(&key, &AUTHORITY).unwrap().into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        #[allow(deprecated, reason = "ring is the only provider")]
        let mut config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"http/1.1".into()];
        if http2 {
            config.alpn_protocols.insert(0, b"h2".into());
        }
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind(address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let mock = Self { port: listener.local_addr().unwrap().port(), heads: Arc::default(), site };
        let server = mock.clone();
        RUNTIME.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let server = server.clone();
                let acceptor = acceptor.clone();
                tokio::spawn(async move {
                    let mut first_byte = [0];
                    let is_tls = stream.peek(&mut first_byte).await.is_ok() && first_byte == [0x16];
                    if !is_tls {
                        server.serve(stream, false).await;
                    } else if let Ok(stream) = acceptor.accept(stream).await {
                        let (_, session) = stream.get_ref();
                        let http2 = session.alpn_protocol() == Some(b"h2");
                        server.serve(stream, http2).await;
                    }
                });
            }
        });
        mock
    }

    /// The head of each request so far, with Basic credentials decoded.
    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, http2: bool) {
        let service = hyper::service::service_fn(move |request| self.clone().answer(request));
        let stream = TokioIo::new(stream);
        if http2 {
            _ = http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await;
        } else {
            _ = http1::Builder::new().serve_connection(stream, service).with_upgrades().await;
        }
    }

    async fn answer(self, mut request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let mut head = format!("{} {} {:?}", request.method(), request.uri(), request.version());
        for (name, value) in request.headers() {
            let value = String::from_utf8_lossy(value.as_bytes());
            head += &format!(" | {name}: {value}");
            if let Some(Ok(plain)) = value.strip_prefix("Basic ").map(|encoded| STANDARD.decode(encoded)) {
                head += &format!(" ({})", String::from_utf8_lossy(&plain));
            }
        }
        self.heads.lock().unwrap().push(head.clone());
        if let Some(key) = request.headers().get("sec-websocket-key") {
            let salted = [key.as_bytes(), b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat();
            let proof =
                STANDARD.encode(ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &salted));
            tokio::spawn(echo_messages(hyper::upgrade::on(&mut request)));
            let response = Response::builder()
                .status(101)
                .header("connection", "upgrade")
                .header("upgrade", "websocket");
            return Ok(response.header("sec-websocket-accept", proof).body(Full::default()).unwrap());
        }
        let (parts, body) = request.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let request = Request::from_parts(parts, body);
        let response = (self.site)(&request).unwrap_or_else(|| {
            let body = if request.body().is_empty() { head.clone().into() } else { request.into_body() };
            Response::builder().header("x-echo", head).body(body).unwrap()
        });
        Ok(response.map(Full::new))
    }
}

/// Sends back WebSocket messages of up to 125 bytes.
async fn echo_messages(upgrade: hyper::upgrade::OnUpgrade) -> std::io::Result<()> {
    let mut stream = TokioIo::new(upgrade.await.map_err(std::io::Error::other)?);
    // The opcode, the length and four bytes of mask.
    let mut head = [0; 6];
    loop {
        stream.read_exact(&mut head).await?;
        let mut data = vec![0; usize::from(head[1] & 0x7f)];
        stream.read_exact(&mut data).await?;
        for (byte, mask) in data.iter_mut().zip(head[2..].iter().cycle()) {
            *byte ^= mask;
        }
        stream.write_all(&[&[head[0], head[1] & 0x7f], &data[..]].concat()).await?;
        stream.flush().await?;
    }
}
