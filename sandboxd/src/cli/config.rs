//! Reads a config file as the command-line options that it stands for.

use toml::Value;

const VERSION: i64 = 1;

pub(super) fn as_options(text: &str) -> Result<Vec<String>, String> {
    let table: toml::Table = toml::from_str(text).map_err(|error| error.to_string())?;
    let mut options = Vec::new();
    for (key, value) in table {
        let name = key.trim().to_ascii_lowercase().replace('_', "-");
        if name == "version" {
            if value != Value::Integer(VERSION) {
                return Err(format!("only version {VERSION} is known; upgrade to read it"));
            }
            continue;
        }
        if name == "config" {
            return Err("one config file cannot name another".into());
        }
        // A list repeats its option.
        let items = match value {
            Value::Array(items) => items,
            single => vec![single],
        };
        for item in items {
            match item {
                Value::String(text) => options.push(format!("--{name}={}", text.trim())),
                Value::Integer(number) => options.push(format!("--{name}={number}")),
                Value::Boolean(true) => options.push(format!("--{name}")),
                Value::Boolean(false) => {}
                _ => {
                    return Err(format!(
                        "{key} must be a string, a whole number, a list of those, true or false"
                    ));
                }
            }
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::as_options;

    #[test]
    fn keys_as_people_type_them_become_options() {
        let text = "version = 1\r\nDefault_Memory = 256\r\nresolve = [' a=192.0.2.1', 'b=192.0.2.2']\r\n";
        assert_eq!(
            as_options(text).unwrap(),
            ["--default-memory=256", "--resolve=a=192.0.2.1", "--resolve=b=192.0.2.2"]
        );
        assert_eq!(as_options("proxy_resolves = true\nother = false").unwrap(), ["--proxy-resolves"]);
        assert!(as_options("version = 2").unwrap_err().contains("upgrade"));
        assert!(as_options("[listen]").unwrap_err().contains("listen must be"));
    }
}
