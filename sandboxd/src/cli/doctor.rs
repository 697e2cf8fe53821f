//! `sandboxd doctor`: what this host can do, and how to fix what it cannot.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use emulator::Kvm;

use super::flags::Strength;
use super::{Failure, accel, output};
use crate::template::builtin::BASE;
use crate::{Cache, Protection, text};

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Good,
    /// Sandboxes can still run.
    Warning,
    /// No sandbox can run until this is fixed.
    Problem,
}

/// One line of the report.
struct Finding {
    verdict: Verdict,
    subject: &'static str,
    detail: String,
}

impl Finding {
    fn good(subject: &'static str, detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Good, subject, detail: detail.into() }
    }

    fn warning(subject: &'static str, detail: String) -> Self {
        Self { verdict: Verdict::Warning, subject, detail }
    }

    fn problem(subject: &'static str, detail: String) -> Self {
        Self { verdict: Verdict::Problem, subject, detail }
    }

    fn print(&self) -> io::Result<()> {
        let verdict = match self.verdict {
            Verdict::Good => "ok",
            Verdict::Warning => "warning",
            Verdict::Problem => "problem",
        };
        output::line(format_args!("{verdict:8} {:9} {}", self.subject, self.detail))
    }
}

/// Prints the report. The exit code is 1 if the report has a problem.
pub(super) fn examine() -> Result<u8, Failure> {
    let cache = Cache::default();
    let kvm = check_kvm();
    let kernel = guest_kernel::kernel_path(&cache.kernel_cache());
    let template = BASE.path(&cache);

    // A package counts as missing only if this host still has a use for it.
    let mut missing_packages = BTreeSet::new();
    let needs_emulation = kvm.verdict == Verdict::Warning;
    if needs_emulation {
        missing_packages.extend(emulator::missing_packages());
    }
    if !kernel.exists() {
        missing_packages.extend(guest_kernel::missing_packages());
    }
    if !template.exists() {
        missing_packages.extend(BASE.missing_packages());
    }

    let findings = [
        kvm,
        check_thread_jail(),
        check_process_jail(),
        check_write_tracking(),
        check_built("Kernel", &kernel),
        check_built("Template", &template),
        check_cache(cache.dir()),
        check_packages(&Vec::from_iter(missing_packages).join(" ")),
    ];
    for finding in &findings {
        finding.print()?;
    }
    let has_problem = findings.iter().any(|finding| finding.verdict == Verdict::Problem);
    Ok(u8::from(has_problem))
}

fn check_kvm() -> Finding {
    let kvm = emulator::probe_kvm();
    match accel::obstacle(kvm.clone()) {
        None => Finding::good("KVM", "usable"),
        Some(why) if kvm == Kvm::NoPermission => Finding::problem("KVM", why),
        Some(why) => {
            let advice = "turn on virtualisation in the firmware, or nested virtualisation for this VM";
            Finding::warning("KVM", format!("{why}, so sandboxes run on a slow emulated host; {advice}"))
        }
    }
}

fn check_thread_jail() -> Finding {
    match jailer::missing_protections() {
        Ok(missing) if missing.is_empty() => Finding::good("Jail", "every protection is available"),
        Ok(missing) => {
            let names: Vec<_> = missing.iter().map(ToString::to_string).collect();
            Finding::warning("Jail", format!("works without {}; see docs/isolation.md", names.join(", ")))
        }
        Err(error) => Finding::problem("Jail", text::explain(&error)),
    }
}

fn check_process_jail() -> Finding {
    let missing = match Strength::Process.isolation().and_then(|isolation| isolation.missing_protections()) {
        Ok(missing) => missing,
        Err(error) => {
            return Finding::warning("Workers", format!("use --isolation thread: {}", text::explain(&error)));
        }
    };
    let remedies: Vec<_> = missing.iter().filter_map(remedy).collect();
    if remedies.is_empty() {
        return Finding::good("Workers", "every protection is available");
    }
    Finding::warning("Workers", format!("rather than run {}", remedies.join("; ")))
}

/// `None` for a protection that the check of the thread jail reports.
fn remedy(protection: &Protection) -> Option<&'static str> {
    match protection {
        Protection::Namespaces => Some("without namespaces, allow unprivileged user namespaces"),
        Protection::Cgroup => {
            Some("without cgroup limits, start it with `systemd-run --user --scope -p Delegate=yes`")
        }
        _ => None,
    }
}

fn check_write_tracking() -> Finding {
    if vmm::worker::can_track_writes() {
        return Finding::good("Snapshots", "take time by what has changed");
    }
    let remedy = "use Linux 6.7 or later, and allow userfaultfd in any container";
    Finding::warning("Snapshots", format!("take time by all that a guest has written; {remedy}"))
}

fn check_built(subject: &'static str, path: &Path) -> Finding {
    if path.exists() {
        return Finding::good(subject, path.display().to_string());
    }
    Finding::good(subject, format!("{} will be built on first use", path.display()))
}

fn check_cache(dir: &Path) -> Finding {
    if let Err(error) = std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir)) {
        let detail = format!("cannot write in {}: {error}; set SANDBOXD_CACHE_DIR", dir.display());
        return Finding::problem("Cache", detail);
    }
    Finding::good("Cache", dir.display().to_string())
}

fn check_packages(missing: &str) -> Finding {
    if missing.is_empty() {
        return Finding::good("Packages", "none is missing");
    }
    Finding::problem("Packages", format!("sudo apt-get install {missing}"))
}
