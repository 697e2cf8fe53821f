//! Calls that race, and streams that are large or slow.

use std::io::{self, BufReader, Read, Write};
use std::{fs, thread};

use rustix::process::{Signal, kill_process};

use super::server::{Answer, Server, TextAnswer, string};
use crate::fixtures::*;
use crate::workers::pid_of;

#[test]
fn racing_calls_on_one_sandbox_each_get_a_defined_answer() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    for round in 0..scaled(2, 12) {
        let id = server.cli(&["create"]);
        let guest = server.guest_headers(&id) + "Content-Type: application/connect+json\r\n";
        // `~` in a request line stands for the sandbox's path.
        let control = |line: &str, allowed: &[u16]| {
            let Answer { status, body } = server.call(&line.replace('~', &format!("/sandboxes/{id}")), "");
            assert!(allowed.contains(&status), "{line}: {status} {body}");
            body
        };
        let exec = || {
            let TextAnswer { status, body } = server.send(
                "POST /process.Process/Start",
                &guest,
                "\0\0\0\0\x1a{\"process\":{\"cmd\":\"true\"}}",
            );
            let ended = body.contains(r#""exitCode":0"#) || body.contains(r#""code":"unavailable""#);
            let is_refused = status == 502 && body.contains(r#""code":502"#);
            assert!((status == 200 && ended) || is_refused, "{status} {body}");
        };
        let fork = || {
            if let Some(child) = control("POST ~/fork", &[201, 404])[0]["sandbox"]["sandboxID"].as_str() {
                assert_eq!(server.sh(child, "echo whole"), "whole");
                server.cli(&["rm", child]);
            }
        };
        let suspend = || {
            control("POST ~/pause", &[204, 404, 409]);
        };
        let resume = || {
            control("POST ~/connect", &[200, 201, 404]);
        };
        let kill = || {
            control("DELETE ~", &[204]);
        };
        let calls: [&(dyn Fn() + Sync); 6] = [&exec, &suspend, &fork, &resume, &exec, &kill];
        thread::scope(|scope| {
            for turn in 0..calls.len() {
                scope.spawn(calls[(turn + round) % calls.len()]);
            }
        });
        control("GET ~", &[404]);
    }
    assert_eq!(server.cli(&["ls", "--json"]), "[]");
    assert_eq!(fs::read_dir(dir.path().join("data/sandboxes")).map_or(0, Iterator::count), 0);
}

#[test]
fn a_large_file_goes_in_and_out_in_flat_memory_and_a_stalled_reader_holds_up_nobody() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.cli(&["create"]);
    let block = random_bytes(1_000_000);
    let count = scaled(32, 1000);
    let headers = server.guest_headers(&id);
    let before = server.reset_peak_mib();

    let start = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"big\"\r\n\r\n";
    let end = "\r\n--b--\r\n";
    let form = format!("{headers}Content-Type: multipart/form-data; boundary=b\r\n");
    let mut upload = server.open("POST /files", &form, start.len() + count * block.len() + end.len());
    upload.write_all(start.as_bytes()).unwrap();
    for _ in 0..count {
        upload.write_all(&block).unwrap();
    }
    upload.write_all(end.as_bytes()).unwrap();
    assert!(io::read_to_string(upload).unwrap().contains("/home/user/big"));

    let start_download = || BufReader::new(server.open("GET /files?path=big", &headers, 0));
    let mut stalled = start_download();
    let mut download = start_download();
    assert!(next_line(&mut stalled).contains("200"));
    while !next_line(&mut download).is_empty() {}
    let mut back = vec![0; block.len()];
    for number in 0..count {
        download.read_exact(&mut back).unwrap();
        assert!(back == block, "block {number} differs");
    }
    assert_eq!(download.read(&mut back).unwrap(), 0);
    assert_eq!(server.sh(&id, "echo quick"), "quick");
    assert!(server.peak_mib() < before + 16, "from {before} MiB to {}", server.peak_mib());
}

#[test]
fn calls_beyond_a_sandboxs_queue_get_429_and_another_tenant_is_served() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let other_key = server.cli(&["key", "create", "--tenant", "other"]);
    let id = server.cli(&["create"]);
    // While the worker is stopped, the first pause holds up the sandbox's queue.
    let worker = pid_of(&server.workers()[0]);
    kill_process(worker, Signal::STOP).unwrap();
    let key = format!("X-API-Key: {}\r\n", server.key);
    let pause = |_| server.open(&format!("POST /sandboxes/{id}/pause-in-memory"), &key, 0);
    let calls = Vec::from_iter((0..300).map(pause));
    eventually(|| string(&server.expect(200, "GET /metrics", "")).contains("429\""));
    assert_eq!(server.call_as(&other_key, "POST /sandboxes", "").status, 201);
    kill_process(worker, Signal::CONT).unwrap();

    let answers = Vec::from_iter(calls.into_iter().map(|call| io::read_to_string(call).unwrap()));
    let count = |part: &str| answers.iter().filter(|answer| answer.contains(part)).count();
    assert_eq!(count(" 204 No Content"), 1);
    assert_eq!(count(" 409 Conflict") + count(" 429 Too Many"), 299);
    assert_eq!(count("retry-after: 1"), count(" 429 Too Many"));
}
