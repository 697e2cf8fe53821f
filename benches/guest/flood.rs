//! One tenant's `exec_round_trip`, first on a quiet daemon and then while another tenant floods the API.
//!
//! The flooding tenant has the default quotas, and so no rate limit.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use benchmarks::{Suite, milliseconds, quantile};
use serde_json::{Value, json};

use crate::daemon::{Client, Daemon, guest_headers, parse, path_of};

const NAME: &str = "exec_round_trip_flooded";
const COMMANDS: usize = 300;
/// Between commands, as an agent does not send them back to back.
const THINK_TIME: Duration = Duration::from_millis(5);
/// The connections that each repeat one kind of call, with no pause.
const CONNECTIONS_PER_KIND: usize = 4;

/// Makes a call of one kind, with any others that undo it. The second argument is the flooder's own sandbox.
type Kind = fn(&mut Client, &Value, usize);

const KINDS: [Kind; 17] = [
    |client, _, _| _ = client.send("GET /v2/sandboxes", "", ""),
    |client, own, _| _ = client.send(&format!("GET {}", path_of(own)), "", ""),
    |client, own, _| _ = client.send(&format!("GET {}/metrics", path_of(own)), "", ""),
    |client, own, _| {
        _ = client.send(&format!("POST {}/timeout", path_of(own)), "", r#"{"timeout": 1000000}"#)
    },
    |client, own, _| _ = client.send(&format!("PUT {}/network", path_of(own)), "", "{}"),
    |client, own, _| _ = client.send(&format!("POST {}/checkpoint", path_of(own)), "", ""),
    |client, own, _| client.run_true(own),
    |client, own, _| _ = client.send("GET /files?path=/etc/passwd", &guest_headers(own), ""),
    create_suspend_resume_and_kill,
    fork_and_kill,
    take_and_remove_snapshot,
    set_and_remove_secret,
    request_build,
    |client, _, _| _ = client.send(&format!("GET /files?path=/&signature=v1_{}", "A".repeat(43)), "", ""),
    |client, _, _| _ = client.send("GET /v2/sandboxes", "X-API-Key: wrong\r\n", ""),
    |client, _, _| _ = client.send("GET /health", "", ""),
    |client, _, _| _ = client.send("GET /openapi.json", "", ""),
];

fn create_suspend_resume_and_kill(client: &mut Client, _: &Value, _: usize) {
    let path = path_of(&client.create("base"));
    client.call(&format!("POST {path}/pause"), "", "");
    client.call(&format!("POST {path}/connect"), "", "");
    client.call(&format!("DELETE {path}"), "", "");
}

fn fork_and_kill(client: &mut Client, own: &Value, _: usize) {
    let forked = parse(&client.call(&format!("POST {}/fork", path_of(own)), "", ""));
    client.call(&format!("DELETE {}", path_of(&forked[0]["sandbox"])), "", "");
}

fn take_and_remove_snapshot(client: &mut Client, own: &Value, _: usize) {
    let snapshot = parse(&client.call(&format!("POST {}/snapshots", path_of(own)), "", ""));
    client.call(&format!("DELETE /templates/{}", snapshot["snapshotID"].as_str().unwrap()), "", "");
}

fn set_and_remove_secret(client: &mut Client, _: &Value, connection: usize) {
    let name = format!("secret{connection}");
    client.call("POST /secrets", "", &json!({ "name": name, "value": "a-long-enough-value" }).to_string());
    client.call(&format!("DELETE /secrets/{name}"), "", "");
}

/// Builds a template of one step, and polls until the build has ended.
fn request_build(client: &mut Client, _: &Value, connection: usize) {
    let name = format!("built{connection}");
    let build = parse(&client.call("POST /v3/templates", "", &json!({ "name": name }).to_string()));
    let path = format!("/templates/{name}/builds/{}", build["buildID"].as_str().unwrap());
    let steps =
        json!({ "fromTemplate": "base", "force": true, "steps": [{ "type": "RUN", "args": ["true"] }] });
    client.call(&format!("POST /v2{path}"), "", &steps.to_string());
    while client.call(&format!("GET {path}/status"), "", "").contains(r#""status":"building""#) {
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Times at least [`COMMANDS`] commands, and goes on until `is_enough`.
fn time_commands(client: &mut Client, sandbox: &Value, is_enough: impl Fn() -> bool) -> Vec<f64> {
    let mut times = Vec::new();
    while times.len() < COMMANDS || !is_enough() {
        std::thread::sleep(THINK_TIME);
        let start = Instant::now();
        client.run_true(sandbox);
        times.push(milliseconds(start.elapsed()));
    }
    times
}

pub fn measure(suite: &Suite) {
    if !suite.wants(NAME) {
        return;
    }
    let daemon = Daemon::start();
    let mut client = daemon.client();
    let key = parse(&client.call("POST /keys", "", r#"{"tenant": "flooder"}"#));
    let flooder = || daemon.client_with(key["key"].as_str().unwrap());
    let sandbox = client.create("base");
    let flooders_sandboxes = [(); CONNECTIONS_PER_KIND].map(|()| flooder().create("base"));
    client.run_true(&sandbox);
    let quiet = time_commands(&mut client, &sandbox, || true);

    let is_done = AtomicBool::new(false);
    let rounds = KINDS.map(|_| AtomicU32::new(0));
    let flooded = std::thread::scope(|scope| {
        for (kind, rounds) in KINDS.into_iter().zip(&rounds) {
            for (connection, own) in flooders_sandboxes.iter().enumerate() {
                let mut client = flooder();
                let is_done = &is_done;
                scope.spawn(move || {
                    while !is_done.load(Ordering::Relaxed) {
                        kind(&mut client, own, connection);
                        rounds.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
        }
        let has_had_every_kind = || rounds.iter().all(|rounds| rounds.load(Ordering::Relaxed) > 0);
        let times = time_commands(&mut client, &sandbox, has_had_every_kind);
        is_done.store(true, Ordering::Relaxed);
        times
    });

    for (name, times) in [("exec_round_trip_quiet", &quiet), (NAME, &flooded)] {
        suite.report(&format!("{name}_p50"), quantile(times, 0.5), "ms");
        suite.report(&format!("{name}_p99"), quantile(times, 0.99), "ms");
    }
    suite.report(&format!("{NAME}_p99_ratio"), quantile(&flooded, 0.99) / quantile(&quiet, 0.99), "times");
    let rounds: u32 = rounds.into_iter().map(AtomicU32::into_inner).sum();
    suite.report(&format!("{NAME}_flood_rounds"), rounds.into(), "count");
}
