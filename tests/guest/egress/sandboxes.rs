//! The gateway behind `sandboxd run`'s flags, and through a sandbox's changes of state.

use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};

use egressd::{Secret, Settings};
use sandboxd::{Cache, Sandbox};

use super::mock::{AUTHORITY, Mock};
use crate::cli::{expect, sandboxd_run};
use crate::fixtures::*;

const VALUE: &str = "the-real-value-41d2";

pub fn api() -> Mock {
    Mock::start((Ipv4Addr::LOCALHOST, 0).into(), &["api.test"], false, |_| None)
}

#[test]
fn run_takes_rules_and_secrets_and_says_which_rule_is_missing() {
    let dir = tempfile::tempdir().unwrap();
    let api = api();
    fs::write(dir.path().join("ca.pem"), AUTHORITY.pem()).unwrap();
    fs::write(dir.path().join("policy"), "\u{feff}deny = ['DELETE API.test']\r\n").unwrap();
    let flags = "--memory 128 --policy policy --secret TOKEN@api.test --secret-in-query TOKEN --audit-log audit \
                 --allow-private 127.0.0.0/8 --resolve api.test=127.0.0.1 --upstream-ca ca.pem --allow";
    let script = r#"curl -s -o /dev/null -w '%{http_code} ' -H "X-Key: $TOKEN" https://$1/a?key=$TOKEN \
        --next -s -o /dev/null -w '%{http_code} ' -X DELETE https://$1/b --next -s https://other.test/"#;
    let host = format!("api.test:{}", api.port);
    let mut run = sandboxd_run(&flags.split_whitespace().collect::<Vec<_>>());
    run.args([&format!("bücher.test,{host}"), "sh", "-c", script, "sh", &host])
        .env("TOKEN", VALUE)
        .current_dir(&dir);
    expect(run.output().unwrap(), 6, "200 403 ", "other.test: denied: no rule allows it");
    assert!(matches!(&api.heads()[..], [only] if only.matches(VALUE).count() == 2), "{:?}", api.heads());
    let audit = fs::read_to_string(dir.path().join("audit")).unwrap();
    assert!(audit.contains(r#""secrets":["TOKEN"]"#) && !audit.contains(VALUE), "{audit}");

    let leak =
        sandboxd_run(&["--secret", "TOKEN@api.test", "-e", "TOKEN", "true"]).env("TOKEN", VALUE).output();
    expect(leak.unwrap(), 125, "", "TOKEN is a secret");
}

#[test]
fn policy_check_explains_a_decision() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&policy, "allow = ['GET *.example.com/v1', 'tcp://db.example.com:5432']").unwrap();
    for (url, code, expected) in [
        ("https://api.example.com/v1/x", 0, "*.example.com/v1"),
        ("https://api.example.com/v2", 1, "no rule allows"),
        ("tcp://db.example.com:5432", 0, "not inspected"),
    ] {
        let output =
            program("sandboxd").args(["policy", "check"]).arg(policy.path()).arg(url).output().unwrap();
        let printed = text(&[output.stdout, output.stderr].concat());
        assert!(output.status.code() == Some(code) && printed.contains(expected), "{url}: {printed}");
    }
}

#[test]
fn the_network_works_after_suspend_and_fork_and_old_connections_end_at_once() {
    let dir = tempfile::tempdir().unwrap();
    let api = api();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings =
        Settings::new().allow_private("127.0.0.1".parse().unwrap()).upstream_ca_pem(AUTHORITY.pem());
    let gateway = Cache::default().gateway(settings.resolve("api.test", Ipv4Addr::LOCALHOST)).unwrap();
    let port = api.port;
    let silent_port = silent.local_addr().unwrap().port();
    // Each call makes a new placeholder, as in a new process.
    let options = || {
        let access = super::allow(&[format!("api.test:{port}"), format!("tcp://api.test:{silent_port}")]);
        let secret = Secret::new("TOKEN", VALUE, ["api.test".parse().unwrap()]).unwrap();
        small().gateway(gateway.clone()).access(access.secret(secret))
    };
    let first = sandbox(&options());
    // The guest keeps the address and the placeholder that it first saw, and a connection that it only reads.
    sh(
        &first,
        &format!(
            r#"getent hosts api.test >>/etc/hosts; echo $TOKEN >/token; mkfifo /ended
        bash -c 'exec 3<>/dev/tcp/api.test/{silent_port}; echo >&3; cat <&3 2>/why; cat /why >/ended' >/dev/null &"#
        ),
    );
    let (mut held, _) = silent.accept().unwrap();
    held.read_exact(&mut [0]).unwrap();
    first.pause().unwrap();
    let resumed = Sandbox::restore(&first.snapshot(dir.path().join("s")).unwrap(), &options()).unwrap();
    assert!(sh(&resumed, "cat /ended").contains("reset by peer"));

    let fetch = format!(
        r#"curl -sS -o /dev/null -w '%{{http_code}}' -H "X-Key: $(cat /token)" https://api.test:{port}/ || :"#
    );
    let child = resumed.fork(1).unwrap().remove(0);
    assert_eq!([&resumed, &child].map(|sandbox| sh(sandbox, &fetch)), ["200", "200"]);
    assert_eq!(api.heads().iter().filter(|head| head.contains(VALUE)).count(), 2);
    child.set_access(Default::default()).unwrap();
    assert_eq!(sh(&child, &fetch), "000");
}
