//! The client against a scripted server on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use super::*;
use crate::schema::host::Health;

fn client(url: &str) -> Client {
    Client::at(url.parse().unwrap(), "k3y".into()).unwrap()
}

/// Reads a request's line and headers.
fn read_head(stream: &TcpStream) -> String {
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert!(reader.read_line(&mut head).unwrap() > 0);
    }
    head
}

/// `head` is the status, and any headers on the lines after it.
fn answer(head: &str, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

struct Server<T> {
    address: SocketAddr,
    thread: JoinHandle<T>,
}

fn serve<T: Send + 'static>(script: impl FnOnce(TcpListener) -> T + Send + 'static) -> Server<T> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    Server { address: listener.local_addr().unwrap(), thread: thread::spawn(move || script(listener)) }
}

/// Gives one answer on each connection. The thread returns the requests' heads.
fn answering(answers: Vec<String>) -> Server<Vec<String>> {
    serve(move |listener| {
        let mut heads = Vec::new();
        for answer in answers {
            let (mut stream, _) = listener.accept().unwrap();
            heads.push(read_head(&stream));
            stream.write_all(answer.as_bytes()).unwrap();
        }
        heads
    })
}

#[test]
fn a_list_follows_its_pages_and_keeps_fields_that_the_cli_does_not_know() {
    let server = answering(vec![
        answer("200 OK\r\nx-next-token: a/b", r#"[{"version": "1", "status": "ok", "new": 7}]"#),
        answer("200 OK", r#"[{"version": "2", "status": "ok"}]"#),
    ]);
    let items = client(&format!("http://{}/api/", server.address)).list::<Health>("/things?a=b").unwrap();
    assert_eq!(items[1].version, "2");
    assert_eq!(
        serde_json::to_string(&items).unwrap(),
        r#"[{"new":7,"status":"ok","version":"1"},{"status":"ok","version":"2"}]"#
    );
    let heads = server.thread.join().unwrap();
    assert!(heads[1].starts_with("GET /api/things?a=b&order=asc&limit=1000&nextToken=a%2Fb "), "{heads:?}");
    assert!(heads[1].contains("x-api-key: k3y\r\n"), "{heads:?}");
}

#[test]
fn a_failure_gives_the_daemons_message_or_else_the_status_and_no_redirect_is_followed() {
    let server = answering(vec![
        answer("404 Not Found", r#"{"code": 404, "message": "it was not found\u001b"}"#),
        answer("403 Forbidden", r#"{"message": "a proxy says no"}"#),
        answer("307 Temporary Redirect\r\nlocation: /elsewhere", ""),
        answer("200 OK", "<html>"),
        String::new(),
    ]);
    let client = client(&format!("http://{}", server.address));
    let failure = || client.get::<Value>("/a").unwrap_err().to_string();
    assert_eq!(failure(), r"it was not found\u{1b}");
    assert_eq!(failure(), "a proxy says no");
    assert_eq!(failure(), "the daemon answered 307 Temporary Redirect");
    assert!(failure().starts_with("cannot understand the answer"));
    assert_eq!(failure(), "connection closed before message completed");
}

#[test]
fn an_id_cannot_lead_to_another_route() {
    let server = answering(vec![answer("204 No Content", "")]);
    let client = client(&format!("http://{}", server.address));
    for id in [".", " .. "] {
        assert!(client.delete(&sandbox_path(id)).unwrap_err().to_string().contains("cannot be"));
    }
    client.delete(&sandbox_path("../keys?")).unwrap();
    assert!(server.thread.join().unwrap()[0].starts_with("DELETE /sandboxes/%2E%2E%2Fkeys%3F "));
}

#[test]
fn a_daemon_that_is_down_is_told_apart_from_a_failed_handshake() {
    // A socket that is bound but does not listen refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("https://{}/", socket.local_addr().unwrap());
    let error = client(&url).delete("/a").unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot reach {url}: Connection refused")), "{error}");

    let server = serve(|listener| {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(answer("400 Bad Request", "").as_bytes()).unwrap();
        stream
    });
    let error = client(&format!("https://{}", server.address)).delete("/a").unwrap_err().to_string();
    assert!(error.starts_with("cannot trust") && error.contains("corrupt message"), "{error}");
}

#[test]
fn an_agent_connection_carries_bytes_both_ways() {
    let server = serve(|listener| {
        let (mut stream, _) = listener.accept().unwrap();
        let head = read_head(&stream);
        assert!(head.contains("upgrade: sandboxd-agent\r\n"), "{head}");
        stream.write_all(b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\n\r\nearly ").unwrap();
        let mut received = Vec::new();
        stream.read_to_end(&mut received).unwrap();
        stream.write_all(&received).unwrap();
    });
    let client = client(&format!("http://{}", server.address));
    let mut agent = client.agent("id").unwrap();
    agent.write_all(b"echo").unwrap();
    agent.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(agent).unwrap(), "early echo");
}
