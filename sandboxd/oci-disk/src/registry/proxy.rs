//! The proxy that the environment names.
//!
//! reqwest's own rules would ignore `HTTP_PROXY` for a registry, and wildcards in `NO_PROXY`.

use reqwest::Url;

/// The first variable that holds a proxy's URL is used for every request.
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];
const EXCEPTION_VARIABLES: [&str; 2] = ["NO_PROXY", "no_proxy"];

/// The proxy for requests to `host`, which is in lower case. `variable` reads the environment.
pub(super) fn for_host(host: &str, variable: impl Fn(&str) -> Option<String>) -> Option<Url> {
    let exceptions = EXCEPTION_VARIABLES.into_iter().find_map(&variable).unwrap_or_default();
    if exceptions.to_ascii_lowercase().split(',').any(|pattern| matches(pattern.trim(), host)) {
        return None;
    }
    for value in PROXY_VARIABLES.into_iter().filter_map(&variable) {
        let with_scheme = if value.contains("://") { value } else { format!("http://{value}") };
        let Ok(url) = Url::parse(&with_scheme) else { continue };
        match url.scheme() {
            "http" | "https" => return Some(url),
            // SOCKS is not built in, so the request goes direct.
            scheme if scheme.starts_with("socks") => return None,
            _ => {}
        }
    }
    None
}

/// A pattern is a host, a suffix (`.example.com`, `*.example.com`), a prefix (`10.`, `10.*`), or `*`.
fn matches(pattern: &str, host: &str) -> bool {
    if pattern.starts_with(['*', '.']) {
        host.ends_with(pattern.trim_start_matches('*'))
    } else if pattern.ends_with(['*', '.']) {
        host.starts_with(pattern.trim_end_matches('*'))
    } else {
        host == pattern
    }
}

#[cfg(test)]
mod tests {
    fn proxy(host: &str, environment: &[(&str, &str)]) -> Option<String> {
        let variable = |wanted: &str| {
            let (_, value) = environment.iter().find(|(name, _)| *name == wanted)?;
            Some(value.to_string())
        };
        super::for_host(host, variable).map(String::from)
    }

    #[test]
    fn the_first_variable_with_a_url_names_the_proxy() {
        let environment = [("ALL_PROXY", ""), ("https_proxy", "first:3128"), ("HTTP_PROXY", "http://second")];
        assert_eq!(proxy("example.com", &environment).unwrap(), "http://first:3128/");
        assert_eq!(proxy("example.com", &environment[2..]).unwrap(), "http://second/");
        assert_eq!(proxy("example.com", &[("ALL_PROXY", "socks5://first")]), None);
        assert_eq!(proxy("example.com", &[]), None);
    }

    #[test]
    fn no_proxy_excepts_hosts_suffixes_and_prefixes() {
        let environment =
            [("HTTPS_PROXY", "proxy"), ("no_proxy", "A.example, .b.example ,*.c.example,192.0.*")];
        for host in ["a.example", "x.b.example", "x.c.example", "192.0.2.1"] {
            assert_eq!(proxy(host, &environment), None, "{host}");
        }
        for host in ["x.a.example", "b.example", "198.51.100.1"] {
            assert!(proxy(host, &environment).is_some(), "{host}");
        }
        assert_eq!(proxy("a.example", &[("HTTPS_PROXY", "proxy"), ("NO_PROXY", "*")]), None);
    }
}
