//! Rules and policies, with no I/O.

use egressd::{Policy, Rule};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::rig::{assert_contains, policy};

pub fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(cases) }
}

/// `allowed` and `denied` are lists of URLs, each with an optional `METHOD|` in front.
#[track_caller]
fn check(rules: &[&str], allowed: &str, denied: &str) {
    for (urls, expected) in [(allowed, true), (denied, false)] {
        for url in urls.split_whitespace() {
            let (method, url) = url.split_once('|').unwrap_or(("GET", url));
            let decision = policy(rules, 0).explain(url, method).unwrap();
            assert_eq!(decision.is_allowed(), expected, "{method} {url}: {decision}");
        }
    }
}

#[test]
fn names_match_whole_labels_on_the_web_ports() {
    check(&[], "", "a.test 192.0.2.1 tcp://a.test:22");
    check(
        &["A.Test."],
        "a.test http://A.TEST./x u:p@a.test",
        "xa.test x.a.test a.test.b.test a.test:444 a.test@b.test tcp://a.test:443",
    );
    check(&["*.a.test"], "x.a.test y.x.a.test", "a.test xa.test");
    check(&["https://a.test"], "a.test", "http://a.test http://a.test:443");
    check(&["tcp://a.test:22"], "tcp://a.test:22", "a.test tcp://b.test:22");
    check(&["192.0.2.0/24:5432"], "tcp://192.0.2.9:5432", "192.0.2.9 tcp://192.0.3.9:5432 tcp://a.test:5432");
}

#[test]
fn a_prefix_grants_the_narrowest_reading_of_a_path() {
    let denied = "POST|a.test/v1 a.test/v10 a.test/V1 a.test/v1/../x a.test/v1/%2e%2E/x a.test/v1/..%2fx a.test/v1%2fx \
                  a.test/v1/%252e%252e/x a.test/v1/..;/x a.test/v1/..\\x a.test/v1/%c0%ae%c0%ae/x a.test/x?/v1";
    check(
        &["get, head a.test/v1/"],
        "a.test/v1 HEAD|a.test/v1/x?y a.test/%761/a%2fb a.test/x/../v1/",
        denied,
    );
}

#[test]
fn a_prefix_denies_the_widest_reading_of_a_path() {
    let denied = "a.test/admin a.test//ADMIN/x a.test/admin;x a.test/%61dmin a.test/x/..%2fadmin a.test/admin%2fx \
                  a.test:8443/admin tcp://a.test:443";
    check(&["public", "!a.test/admin"], "a.test/ a.test/administer b.test/admin", denied);
}

#[test]
fn always_beats_deny_and_deny_beats_allow() {
    check(&["*.a.test", "!x.a.test"], "y.a.test", "x.a.test");
    check(
        &["public", "!0.0.0.0/0", "+a.test", "+192.0.2.1"],
        "a.test 192.0.2.1",
        "b.test 192.0.2.2 [2001:db8::1]",
    );
}

#[test]
fn a_decision_names_its_rule_and_warns_of_what_is_not_inspected() {
    let explain = |rules, url| policy(rules, 0).explain(url, "post").unwrap().to_string();
    assert_eq!(explain(&["a.test"], "a.test"), "allowed by the rule `a.test`");
    assert_eq!(explain(&[], "a.test:8443/x?y"), "denied: no rule allows it; add `POST a.test:8443/x`");
    assert_eq!(explain(&["public", "!*.test"], "a.test"), "denied by the deny rule `*.test`");
    assert_contains(
        explain(&["tcp://a.test:443"], "a.test"),
        "\nwarning: `tcp://a.test:443` is not inspected",
    );
    assert_contains(explain(&["10.0.0.0/8"], "10.0.0.1"), "--allow-private 10.0.0.1");
}

#[test]
fn rules_that_would_mislead_are_refused() {
    for rule in [
        "",
        "a.test b.test",
        "a*.test",
        "a.test:0",
        "a.test:65536",
        "tcp://a.test",
        "ftp://a.test",
        "a.test/*/x",
        "a.test/../x",
        "a.test/x?y",
        "10.0.0.0/33",
        "1.2.3",
        "https://192.0.2.1",
        "bücher..test",
    ] {
        assert_contains(rule.parse::<Rule>().unwrap_err().to_string(), "invalid rule");
    }
}

#[test]
fn a_file_may_be_untidy_but_not_unknown() {
    let read = Policy::from_toml(
        "\u{feff}version = 1\r\nAllow = [' GET  A.test ', 'PUBLIC']\r\ndeny = ['b.test']\r\n",
    )
    .unwrap();
    assert_eq!(read, policy(&["GET a.test", "public", "!b.test"], 0));
    assert_eq!(serde_json::from_str::<Policy>(&serde_json::to_string(&read).unwrap()).unwrap(), read);
    for (text, advice) in
        [("alow = []", "unknown key `alow`"), ("version = 2", "version = 1"), ("deny = 'a.test'", "a list")]
    {
        assert_contains(Policy::from_toml(text).unwrap_err().to_string(), advice);
    }
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn a_rule_reads_back_as_itself(text in r"(GET |a,b )?(tcp://|https://)?(\*|\*\.a|public\.?|a\.b|10\.1\.0\.0/8|::1|\[::/0\]|\PC{0,3})(:[0-9]{1,5})?(/[a/.%2eF*]{0,7})?") {
        if let Ok(rule) = text.parse::<Rule>() {
            prop_assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
        }
    }

    #[test]
    fn what_a_prefix_grants_it_also_denies(path in r"(/|a|A|\.|\.\.|%2e|%2f|%25|;|\\|é){0,9}") {
        let allows = |rules| policy(rules, 0).explain(&format!("a.test/{path}"), "GET").unwrap().is_allowed();
        prop_assert!(!(allows(&["a.test/a"]) && allows(&["a.test", "!a.test/a"])));
    }
}
