//! Policy files, rules and the URLs that they are asked about. The input is a file, or a URL and then rules.

use egressd::{Cidr, HostPattern, Policy, Rule};

/// A rule means the same once it has been stored, and denying what is allowed allows nothing.
pub fn run(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let url = text.lines().next().unwrap_or_default();
    let _ = (url.parse::<Cidr>(), url.parse::<HostPattern>());
    let rules = Vec::from_iter(text.lines().filter_map(|line| line.parse::<Rule>().ok()));
    let allowing = rules.iter().cloned().fold(Policy::from_toml(&text).unwrap_or_default(), Policy::allow);
    let stored: Policy = serde_json::from_str(&serde_json::to_string(&allowing).unwrap()).unwrap();
    assert_eq!(stored, allowing);
    let denying =
        rules.iter().fold(Policy::default(), |policy, rule| policy.allow(rule.clone()).deny(rule.clone()));
    for method in ["GET", "post"] {
        let _ = allowing.explain(url, method).map(|decision| decision.to_string());
        assert!(!denying.explain(url, method).is_ok_and(|decision| decision.is_allowed()));
    }
}
