//! `sandboxd doctor`: what this host can do, and how to mend what it cannot.

use std::collections::BTreeSet;
use std::io::{self, Write};

use emulator::Kvm;

use super::flags::Strength;
use super::{Failure, accel};
use crate::template::builtin;
use crate::{Cache, Protection};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Verdict {
    Good,
    /// Sandboxes run all the same.
    Warning,
    Problem,
}

/// Exits with 1 if sandboxes cannot run until something is mended.
pub(super) fn examine() -> Result<u8, Failure> {
    let (cache, kvm) = (Cache::default(), emulator::probe_kvm());
    let mut missing = BTreeSet::new();
    let mut findings = vec![match accel::obstacle(kvm.clone()) {
        None => (Verdict::Good, "KVM", "usable".into()),
        Some(why) if kvm == Kvm::NoPermission => (Verdict::Problem, "KVM", why),
        Some(why) => {
            missing.extend(emulator::missing_packages());
            let advice = "turn on virtualisation in the firmware, or nested virtualisation for this VM";
            (Verdict::Warning, "KVM", format!("{why}, so sandboxes run on a slow emulated host; {advice}"))
        }
    }];
    findings.push(match jailer::missing_protections() {
        Ok(lacking) if lacking.is_empty() => (Verdict::Good, "Jail", "every protection is available".into()),
        Ok(lacking) => {
            let names: Vec<_> = lacking.iter().map(ToString::to_string).collect();
            (Verdict::Warning, "Jail", format!("works without {}; see docs/isolation.md", names.join(", ")))
        }
        Err(error) => (Verdict::Problem, "Jail", crate::text::explain(&error)),
    });
    findings.push(process_jail());
    for (what, path, packages) in [
        ("Kernel", guest_kernel::kernel_path(&cache.kernel_cache()), guest_kernel::missing_packages()),
        ("Template", builtin::BASE.path(&cache), builtin::BASE.missing_packages()),
    ] {
        findings.push(if path.exists() {
            (Verdict::Good, what, path.display().to_string())
        } else {
            missing.extend(packages);
            (Verdict::Good, what, format!("{} will be built on first use", path.display()))
        });
    }
    findings.push(
        match std::fs::create_dir_all(cache.dir()).and_then(|()| tempfile::tempfile_in(cache.dir())) {
            Ok(_) => (Verdict::Good, "Cache", cache.dir().display().to_string()),
            Err(error) => {
                let path = cache.dir().display();
                (
                    Verdict::Problem,
                    "Cache",
                    format!("cannot write in {path}: {error}; set SANDBOXD_CACHE_DIR"),
                )
            }
        },
    );
    findings.push(match Vec::from_iter(missing).join(" ") {
        names if names.is_empty() => (Verdict::Good, "Packages", "none is missing".into()),
        names => (Verdict::Problem, "Packages", format!("sudo apt-get install {names}")),
    });

    for (verdict, what, finding) in &findings {
        let mark = ["ok", "warning", "problem"][*verdict as usize];
        writeln!(io::stdout(), "{mark:8} {what:9} {finding}")?;
    }
    Ok(findings.iter().any(|(verdict, ..)| *verdict == Verdict::Problem).into())
}

fn process_jail() -> (Verdict, &'static str, String) {
    let tried = Strength::Process.isolation().and_then(|isolation| isolation.missing_protections());
    let remedy = |protection: &Protection| match protection {
        Protection::Namespaces => Some("without namespaces, allow unprivileged user namespaces"),
        Protection::Cgroup => {
            Some("without cgroup limits, start it with `systemd-run --user --scope -p Delegate=yes`")
        }
        _ => None,
    };
    match tried.map(|lacking| lacking.iter().filter_map(remedy).collect::<Vec<_>>().join("; ")) {
        Ok(remedies) if remedies.is_empty() => {
            (Verdict::Good, "Workers", "every protection is available".into())
        }
        Ok(remedies) => (Verdict::Warning, "Workers", format!("rather than run {remedies}")),
        Err(error) => {
            (Verdict::Warning, "Workers", format!("use --isolation thread: {}", crate::text::explain(&error)))
        }
    }
}
