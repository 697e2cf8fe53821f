//! The checks of the host that start no VM.

use std::path::Path;

use emulator::Kvm;

use super::host::read_setting;
use super::report::{Finding, Verdict};
use super::workers;
use crate::cli::accel;
use crate::template::builtin::{BASE, packages};
use crate::{Cache, text};

pub(super) fn all() -> Vec<Finding> {
    let cache = Cache::default();
    let kvm = check_kvm();
    let kernel = guest_kernel::kernel_path(&cache.kernel_cache());
    let template = BASE.path(&cache);
    let emulates = kvm.verdict == Verdict::Warning;
    let has_to_build = !kernel.exists() || !template.exists();
    vec![
        kvm,
        check_thread_jail(),
        workers::check(),
        check_write_tracking(),
        check_huge_pages(&read_setting("/sys/kernel/mm/transparent_hugepage/enabled")),
        check_grace_periods(&KvmSettings::of_this_host()),
        check_kernel(&kernel),
        check_template(&template),
        check_cache(cache.dir(), has_to_build),
        check_packages(&packages::missing(&cache, &[&BASE], emulates)),
    ]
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

fn check_write_tracking() -> Finding {
    if vmm::worker::can_track_writes() {
        return Finding::good("Snapshots", "take time by what has changed");
    }
    let remedy = "use Linux 6.7 or later, and allow userfaultfd in any container";
    Finding::warning("Snapshots", format!("take time by all that a guest has written; {remedy}"))
}

/// `enabled` lists the kernel's choices, with the one in force in brackets.
fn check_huge_pages(enabled: &str) -> Finding {
    if enabled.contains("[always]") || enabled.contains("[madvise]") {
        return Finding::good("Memory", "guests get huge pages");
    }
    let remedy = "write madvise to /sys/kernel/mm/transparent_hugepage/enabled";
    Finding::warning("Memory", format!("without huge pages, boots and snapshots are slower; {remedy}"))
}

/// What decides whether making a VM waits for an RCU grace period.
struct KvmSettings {
    release: String,
    nx_huge_pages: String,
    mounts: String,
    itlb_multihit: String,
}

impl KvmSettings {
    fn of_this_host() -> Self {
        Self {
            release: read_setting("/proc/sys/kernel/osrelease"),
            nx_huge_pages: read_setting("/sys/module/kvm/parameters/nx_huge_pages"),
            mounts: read_setting("/proc/self/mounts"),
            itlb_multihit: read_setting("/sys/devices/system/cpu/vulnerabilities/itlb_multihit"),
        }
    }
}

/// Before Linux 6.12, KVM moves a kernel thread into the cgroup of each new VM, under a lock of the whole host.
fn check_grace_periods(host: &KvmSettings) -> Finding {
    let version: Vec<u32> = host.release.split('.').take(2).map_while(|part| part.parse().ok()).collect();
    let moves_a_thread = version < vec![6, 12] && !matches!(host.nx_huge_pages.trim(), "never" | "");
    if !moves_a_thread || host.mounts.contains("favordynmods") {
        return Finding::good("Creates", "do not wait for KVM's move into a cgroup");
    }
    let mut remedy = String::from("run `mount -o remount,favordynmods /sys/fs/cgroup`");
    if host.itlb_multihit.trim() == "Not affected" {
        remedy += ", or boot with kvm.nx_huge_pages=never, which is safe on this CPU";
    }
    Finding::warning(
        "Creates",
        format!("each wait some milliseconds for KVM, and hold up the others; {remedy}"),
    )
}

fn check_kernel(path: &Path) -> Finding {
    if path.exists() {
        return Finding::good("Kernel", path.display().to_string());
    }
    Finding::good("Kernel", format!("will be built on first use, from {}", guest_kernel::source_name()))
}

fn check_template(path: &Path) -> Finding {
    if path.exists() {
        return Finding::good("Template", path.display().to_string());
    }
    Finding::good("Template", format!("{} will be built on first use", path.display()))
}

fn check_cache(dir: &Path, has_to_build: bool) -> Finding {
    if let Err(error) = std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir)) {
        let detail = format!("cannot write in {}: {error}; set SANDBOXD_CACHE_DIR", dir.display());
        return Finding::problem("Cache", detail);
    }
    if has_to_build && let Some(warning) = packages::lack_of_room(dir) {
        return Finding::warning("Cache", warning);
    }
    Finding::good("Cache", dir.display().to_string())
}

fn check_packages(missing: &[&str]) -> Finding {
    if missing.is_empty() {
        return Finding::good("Packages", "none is missing");
    }
    Finding::problem("Packages", guest_kernel::install_commands(missing))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn debian_12() -> KvmSettings {
        KvmSettings {
            release: "6.1.0-40-amd64\n".into(),
            nx_huge_pages: "N\n".into(),
            mounts: "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n".into(),
            itlb_multihit: "Not affected\n".into(),
        }
    }

    #[test]
    fn an_old_kernel_gets_the_remedies_that_are_safe_on_its_cpu() {
        let both = check_grace_periods(&debian_12()).detail;
        assert!(both.contains("favordynmods") && both.contains("kvm.nx_huge_pages=never"), "{both}");
        let affected =
            KvmSettings { itlb_multihit: "KVM: Mitigation: Split huge pages\n".into(), ..debian_12() };
        let one = check_grace_periods(&affected).detail;
        assert!(one.contains("favordynmods") && !one.contains("nx_huge_pages"), "{one}");
    }

    #[test]
    fn a_new_kernel_or_either_remedy_needs_no_warning() {
        for host in [
            KvmSettings { release: "6.12.122+deb12-amd64\n".into(), ..debian_12() },
            KvmSettings { nx_huge_pages: "never\n".into(), ..debian_12() },
            KvmSettings {
                mounts: "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n".into(),
                ..debian_12()
            },
        ] {
            assert!(check_grace_periods(&host).verdict == Verdict::Good);
        }
    }

    #[test]
    fn huge_pages_that_are_off_or_absent_are_a_warning() {
        assert!(check_huge_pages("always [madvise] never\n").verdict == Verdict::Good);
        for enabled in ["always madvise [never]\n", ""] {
            assert!(check_huge_pages(enabled).verdict == Verdict::Warning);
        }
    }
}
