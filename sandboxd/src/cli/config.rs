//! Reads a config file as the command-line options that it stands for.

use toml::Value;

const VERSION: i64 = 1;

pub(super) fn as_options(text: &str) -> Result<Vec<String>, String> {
    let mut options = Vec::new();
    for (key, value) in toml::from_str::<toml::Table>(text).map_err(|error| error.to_string())? {
        let name = key.trim().to_ascii_lowercase().replace('_', "-");
        match (name.as_str(), &value) {
            ("version", Value::Integer(VERSION)) => continue,
            ("version", _) => return Err(format!("only version {VERSION} is known; upgrade to read it")),
            ("config", _) => return Err("one config file cannot name another".into()),
            _ => {}
        }
        for item in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            options.push(match item {
                Value::String(text) => format!("--{name}={}", text.trim()),
                Value::Integer(number) => format!("--{name}={number}"),
                _ => return Err(format!("{key} must be a string, a whole number or a list of those")),
            });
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
        assert!(as_options("version = 2").unwrap_err().contains("upgrade"));
        assert!(as_options("[listen]").unwrap_err().contains("listen must be"));
    }
}
