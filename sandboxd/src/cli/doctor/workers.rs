//! Tries the process jail, and says why this host lacks each part that it lacks.

use std::path::Path;

use super::host::read_setting;
use super::report::Finding;
use crate::cli::flags::Strength;
use crate::{Protection, text};

const APPARMOR_PROFILE: &str = include_str!("../../../../deploy/package/sandboxd.apparmor");
/// The program that the packaged profile names.
const PACKAGED_PROGRAM: &str = "/usr/bin/sandboxd";
const APPARMOR_SYSCTL: &str = "kernel.apparmor_restrict_unprivileged_userns";
/// Each of these keeps the zygote from emptying its root when it is 0.
const ENABLING_SYSCTLS: [&str; 3] =
    ["kernel.unprivileged_userns_clone", "user.max_user_namespaces", "user.max_mnt_namespaces"];

pub(super) fn check() -> Finding {
    let missing = match Strength::Process.isolation().and_then(|isolation| isolation.missing_protections()) {
        Ok(missing) => missing,
        Err(error) => {
            return Finding::warning("Workers", format!("use --isolation thread: {}", text::explain(&error)));
        }
    };
    let remedies: Vec<_> = missing.into_iter().filter_map(remedy).collect();
    if remedies.is_empty() {
        return Finding::good("Workers", "every protection is available");
    }
    Finding::warning("Workers", remedies.join("\n"))
}

/// `None` for a protection that the check of the thread jail reports.
fn remedy(protection: Protection) -> Option<String> {
    let delegate = |controller| {
        format!("add `{controller}` to `Delegate=`, which for a user's programs is in user@.service")
    };
    let how = match protection {
        Protection::Namespaces => {
            let read_sysctl = |name: &str| read_setting(&format!("/proc/sys/{}", name.replace('.', "/")));
            let program = std::env::current_exe().unwrap_or_else(|_| PACKAGED_PROGRAM.into());
            allow_namespaces(read_sysctl, &program)
        }
        Protection::Cgroup => "start it with `systemd-run --user --scope -p Delegate=yes`".into(),
        Protection::CpuLimit => delegate("cpu"),
        Protection::MemoryLimit => delegate("memory"),
        Protection::TaskLimit => delegate("pids"),
        _ => return None,
    };
    Some(format!("rather than run without {protection}, {how}"))
}

fn allow_namespaces(read_sysctl: impl Fn(&str) -> String, program: &Path) -> String {
    if let Some(name) = ENABLING_SYSCTLS.into_iter().find(|name| read_sysctl(name).trim() == "0") {
        return format!("raise the sysctl {name}, which is 0");
    }
    if read_sysctl(APPARMOR_SYSCTL).trim() == "1" {
        // The package's profile is left to the package.
        let name = if program == Path::new(PACKAGED_PROGRAM) { "sandboxd" } else { "sandboxd-local" };
        let profile = APPARMOR_PROFILE
            .replace("profile sandboxd", &format!("profile {name}"))
            .replace(PACKAGED_PROGRAM, &program.to_string_lossy());
        return format!(
            "have AppArmor allow them: save this as /etc/apparmor.d/{name}, and run \
             `sudo apparmor_parser --replace /etc/apparmor.d/{name}`\n{}",
            profile.trim_end()
        );
    }
    "allow unprivileged user namespaces, and mounts in them; a container's profile may forbid either".into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(sysctl: &str, value: &str) -> String {
        let read_sysctl = |name: &str| if name == sysctl { format!("{value}\n") } else { String::new() };
        allow_namespaces(read_sysctl, "/opt/my tools/sandboxd".as_ref())
    }

    #[test]
    fn the_setting_that_forbids_namespaces_is_named() {
        for sysctl in ENABLING_SYSCTLS {
            assert!(advice(sysctl, "0").contains(sysctl));
            assert!(advice(sysctl, "1").contains("container"));
        }
    }

    #[test]
    fn under_apparmors_restriction_the_profile_is_printed_for_this_program() {
        let restricted = advice(APPARMOR_SYSCTL, "1");
        assert!(restricted.contains("\"/opt/my tools/sandboxd\" flags=(unconfined) {\n  userns,\n}"));
        assert!(restricted.contains("profile sandboxd-local ") && restricted.contains(".d/sandboxd-local,"));
        assert!(!advice(APPARMOR_SYSCTL, "0").contains("AppArmor"));
    }
}
