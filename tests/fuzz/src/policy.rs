//! Policy files, rules and the URLs that they are asked about. The input is a file, or a URL and then rules.

use egressd::{Cidr, HostPattern, Policy, Rule};

/// A policy means the same once it has been stored, and a policy that denies all that it allows allows nothing.
pub fn run(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let url = text.lines().next().unwrap_or_default();
    let _ = url.parse::<Cidr>();
    let _ = url.parse::<HostPattern>();

    let mut allowing = Policy::from_toml(&text).unwrap_or_default();
    let mut denying = Policy::default();
    for line in text.lines() {
        if let Ok(rule) = line.parse::<Rule>() {
            allowing = allowing.allow(rule.clone());
            denying = denying.allow(rule.clone()).deny(rule);
        }
    }
    let stored = serde_json::to_string(&allowing).unwrap();
    assert_eq!(serde_json::from_str::<Policy>(&stored).unwrap(), allowing);

    for method in ["GET", "post"] {
        if let Ok(decision) = allowing.explain(url, method) {
            let _ = decision.to_string();
        }
        if let Ok(decision) = denying.explain(url, method) {
            assert!(!decision.is_allowed());
        }
    }
}
