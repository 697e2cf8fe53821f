//! Calls that race, and streams that are large or slow.

use std::io::{self, BufReader, Read, Write};
use std::{fs, thread};

use super::server::Server;
use crate::fixtures::*;

#[test]
fn racing_calls_on_one_sandbox_each_get_a_defined_answer() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    for round in 0..scaled(3, 12) {
        let id = server.cli(&["create"]);
        let guest = server.guest_headers(&id) + "Content-Type: application/connect+json\r\n";
        let control = |line: &str, allowed: &[u16]| {
            let (status, answer) = server.call(&line.replace('~', &format!("/sandboxes/{id}")), "");
            assert!(allowed.contains(&status), "{line}: {status} {answer}");
            answer
        };
        let exec = || {
            let (status, answer) = server.send(
                "POST /process.Process/Start",
                &guest,
                "\0\0\0\0\x1a{\"process\":{\"cmd\":\"true\"}}",
            );
            let ended = answer.contains(r#""exitCode":0"#) || answer.contains(r#""code":"unavailable""#);
            assert!([200, 502].contains(&status) && ended, "{status} {answer}");
        };
        let fork = || {
            if let Some(child) = control("POST ~/fork", &[201, 404])[0]["sandbox"]["sandboxID"].as_str() {
                assert_eq!(server.sh(child, "echo whole"), "whole");
                server.cli(&["rm", child]);
            }
        };
        let calls: [&(dyn Fn() + Sync); 6] = [
            &exec,
            &|| drop(control("POST ~/pause", &[204, 404, 409])),
            &fork,
            &|| drop(control("POST ~/connect", &[200, 201, 404])),
            &exec,
            &|| drop(control("DELETE ~", &[204])),
        ];
        thread::scope(|scope| {
            (0..calls.len()).for_each(|turn| drop(scope.spawn(calls[(turn + round) % calls.len()])))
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
    let (id, block, count) = (server.cli(&["create"]), noise(1_000_000), scaled(48, 1000));
    let headers = server.guest_headers(&id);
    let before = server.reset_peak_mib();

    let (start, end) =
        ("--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"big\"\r\n\r\n", "\r\n--b--\r\n");
    let form = format!("{headers}Content-Type: multipart/form-data; boundary=b\r\n");
    let mut upload = server.open("POST /files", &form, start.len() + count * block.len() + end.len());
    let parts =
        [start.as_bytes()].into_iter().chain(std::iter::repeat_n(&block[..], count)).chain([end.as_bytes()]);
    parts.for_each(|part| upload.write_all(part).unwrap());
    assert!(io::read_to_string(upload).unwrap().contains("/home/user/big"));

    let [mut stalled, mut download] =
        [(); 2].map(|()| BufReader::new(server.open("GET /files?path=big", &headers, 0)));
    assert!(next_line(&mut stalled).contains("200"));
    while !next_line(&mut download).is_empty() {}
    let mut back = vec![0; block.len()];
    assert!((0..count).all(|_| download.read_exact(&mut back).is_ok() && back == block));
    assert_eq!(download.read(&mut back).unwrap(), 0);
    assert_eq!(server.sh(&id, "echo quick"), "quick");
    assert!(server.peak_mib() < before + 16, "from {before} MiB to {}", server.peak_mib());
}
