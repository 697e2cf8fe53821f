//! `sandboxd doctor --deep`, on a sound host and with each step broken on purpose.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixtures::*;
use crate::workers::{grandchildren, kill};

const STEPS: [&str; 8] = ["boot", "snapshot", "restore", "fork", "suspend", "resume", "gateway", "jail"];

/// A copy of the program, and a cache, that any account may use. Its `base` is busybox alone, which is quick to copy.
static SHARED: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = TempDir::new().unwrap().keep();
    sh_on_host(&format!(
        "cd {dir:?}; cp {program:?} .
        kernel=cache/kernel/{key:?}; mkdir -p $kernel cache/templates guest/bin guest/etc; cp {kernel:?} $kernel
        cp /bin/busybox guest/bin; for name in cat sh sleep wget; do ln -s busybox guest/bin/$name; done
        echo root:x:0:0::/:/bin/sh >guest/etc/passwd
        /sbin/mke2fs -q -t ext4 -b 4096 -d guest cache/templates/base-imported.ext4 32M >/dev/null
        chmod -R a+rX .; chmod 777 cache",
        program = program("sandboxd").get_program(),
        key = BASE.kernel().parent().unwrap().file_name().unwrap(),
        kernel = BASE.kernel(),
    ));
    dir
});

#[derive(Clone, Copy, Debug, PartialEq)]
enum Account {
    Root,
    Other,
}

impl Account {
    /// Runs the words that are added to it as this account.
    fn command(self) -> Command {
        let mut command = Command::new("env");
        let is_root = rustix::process::geteuid().is_root();
        if self == Self::Root && !is_root {
            command.args(["unshare", "--map-root-user"]);
        }
        if self == Self::Other && is_root {
            let kvm_group = fs::metadata("/dev/kvm").unwrap().gid();
            command.args(["setpriv", "--reuid=65534", "--regid=65534", &format!("--groups={kvm_group}")]);
        }
        command
    }
}

/// One run of `doctor --deep`, with a `TMPDIR` of its own.
struct Doctor {
    command: Command,
    tmp: TempDir,
}

impl Doctor {
    fn new(account: Account, wrapper: &[&str]) -> Self {
        let tmp = TempDir::new().unwrap();
        fs::set_permissions(&tmp, Permissions::from_mode(0o777)).unwrap();
        let mut command = account.command();
        command.args(wrapper).arg(SHARED.join("sandboxd")).args(["doctor", "--deep", "--accel", "kvm"]);
        command.env("SANDBOXD_CACHE_DIR", SHARED.join("cache")).env("TMPDIR", tmp.path());
        command.env_remove("LD_LIBRARY_PATH").current_dir("/").stdin(Stdio::null());
        Self { command, tmp }
    }

    #[track_caller]
    fn report(&mut self, code: i32) -> String {
        let output = self.command.output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{}{}", text(&output.stdout), text(&output.stderr));
        text(&output.stdout)
    }

    /// Calls `sabotage` just before `step`, and returns the report.
    ///
    /// stdout is a pipe that holds one write. While the end of one step's line is unread there, the program waits to
    /// print the next step's name.
    fn report_after(self, step: &str, sabotage: impl FnOnce(&Paused)) -> String {
        let Self { mut command, tmp } = self;
        let previous = STEPS[STEPS.iter().position(|name| *name == step).unwrap() - 1];
        let (reader, writer) = pipe_with(PipeFlags::DIRECT | PipeFlags::CLOEXEC).unwrap();
        fcntl_setpipe_size(&writer, 4096).unwrap();
        let mut child = command.stdout(writer).spawn().unwrap();
        // The command holds a copy of the pipe's writing end.
        drop(command);

        let mut reader = File::from(reader);
        let mut report = String::new();
        let mut buffer = [0; 4096];
        let mut sabotage = Some(sabotage);
        while let count @ 1.. = reader.read(&mut buffer).unwrap() {
            let written = text(&buffer[..count]);
            report += &written;
            if written.trim() == previous {
                poll(&mut [PollFd::new(&reader, PollFlags::IN)], None).unwrap();
                let snapshots = paths_in(&tmp).pop().unwrap_or_else(|| panic!("it ended early: {report}"));
                let process = Path::new("/proc").join(child.id().to_string());
                sabotage.take().unwrap()(&Paused { process, snapshots });
            }
        }
        assert_eq!(child.wait().unwrap().code(), Some(1), "{report}");
        report
    }
}

/// A `doctor --deep` between two steps.
struct Paused {
    process: PathBuf,
    snapshots: PathBuf,
}

impl Paused {
    fn replace_file(&self, name: &str, content: &[u8]) {
        let path = self.snapshots.join(name);
        fs::remove_file(&path).unwrap();
        fs::write(path, content).unwrap();
    }

    fn put_a_file_in_place_of_its_directory(&self) {
        fs::remove_dir_all(&self.snapshots).unwrap();
        fs::write(&self.snapshots, "").unwrap();
    }

    /// The sandboxes of the last step may be ending meanwhile. The oldest VM is the one that goes on.
    fn kill_vm(&self) {
        let worker = grandchildren(&self.process).remove(0);
        kill(&worker);
        eventually(|| !worker.exists());
    }
}

/// Checks that the steps before `step` passed, that `step` failed for `cause`, and that no other ran.
#[track_caller]
fn assert_fails_at(report: &str, step: &str, cause: &str) {
    let lines: Vec<_> = report.lines().filter(|line| line.contains(" clock: ")).collect();
    let (last, earlier) = lines.split_last().unwrap_or_else(|| panic!("{report}"));
    assert!(earlier.iter().all(|line| line.ends_with(": ok")), "{report}");
    assert!(last.starts_with(step) && last.contains("problem: ") && last.contains(cause), "{report}");
}

#[test]
fn every_step_passes_as_root_and_the_json_has_its_time_and_clock() {
    let mut doctor = Account::Root.command();
    doctor.arg(program("sandboxd").get_program()).args(["doctor", "--deep", "--json"]);
    let output = doctor.env_remove("LD_LIBRARY_PATH").output().unwrap();
    assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert_eq!(report["host"]["kernel"], kernel.trim());
    assert_eq!(report["host"]["root"], true);
    let steps = report["steps"].as_array().unwrap();
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step["name"].as_str().unwrap())), STEPS);
    let clock = if std::env::var_os("SANDBOXD_EMULATED").is_some() { "emulated" } else { "wall" };
    for step in steps {
        assert!(step["verdict"] == "ok" && step["clock"] == clock && step["ms"].is_f64(), "{step}");
    }
}

#[test]
fn every_step_passes_without_root_and_leaves_no_file() {
    let mut doctor = Doctor::new(Account::Other, &[]);
    let report = doctor.report(0);
    assert!(report.contains("\nCPU ") && report.contains(", not as root\n"), "{report}");
    assert_eq!(report.matches(" clock: ok\n").count(), STEPS.len(), "{report}");
    assert!(paths_in(&doctor.tmp).is_empty());
}

#[test]
fn a_cache_that_cannot_be_filled_is_named_and_no_step_runs() {
    let mut doctor = Doctor::new(Account::Other, &[]);
    doctor.command.env("SANDBOXD_CACHE_DIR", "/dev/null/cache");
    let report = doctor.report(1);
    let last_line = report.lines().last().unwrap();
    assert!(last_line.starts_with("problem  Sandbox") && last_line.contains("was not tried"), "{report}");
    assert!(report.contains("cannot write in /dev/null/cache"), "{report}");
}

#[test]
fn a_user_who_may_not_open_kvm_is_told_so_before_an_image_is_pulled() {
    let cache = TempDir::new().unwrap();
    fs::set_permissions(&cache, Permissions::from_mode(0o777)).unwrap();
    // The account that has no capability in this namespace cannot open a file of mode 0.
    let script = r#"touch "$1/kvm"; chmod 0 "$1/kvm"; mount --bind "$1/kvm" /dev/kvm
        exec setpriv --bounding-set=-all --inh-caps=-all "$0" prepare base"#;
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-ec", script])
        .arg(SHARED.join("sandboxd"))
        .arg(cache.path());
    command.env("SANDBOXD_CACHE_DIR", cache.path()).env("SANDBOXD_BASE_IMAGE", "oci:/absent");
    let said = text(&command.env_remove("SANDBOXD_ACCEL").output().unwrap().stderr);
    assert!(said.contains("usermod -aG kvm"), "{said}");
}

#[test]
fn each_step_that_is_broken_names_the_cause() {
    for account in [Account::Root, Account::Other] {
        for step in scaled(&["boot", "restore"][..], &STEPS[..]) {
            let (report, cause) = break_step(step, account);
            assert_fails_at(&report, step, cause);
        }
    }
}

/// Returns the report, and the cause that it must name.
fn break_step(step: &str, account: Account) -> (String, &'static str) {
    let mut doctor = Doctor::new(account, &[]);
    match step {
        "boot" => {
            doctor.command.env("TMPDIR", "/nowhere");
            (doctor.report(1), "cannot write in /nowhere")
        }
        "snapshot" | "suspend" => {
            (doctor.report_after(step, Paused::put_a_file_in_place_of_its_directory), "Not a directory")
        }
        "restore" => {
            let damage = |paused: &Paused| paused.replace_file("snapshot/manifest", &[7; 64]);
            (doctor.report_after(step, damage), "manifest is corrupt")
        }
        "resume" => {
            let damage = |paused: &Paused| paused.replace_file("suspended/memory-0", &[]);
            (doctor.report_after(step, damage), "memory-0 is truncated")
        }
        "fork" | "jail" => (doctor.report_after(step, Paused::kill_vm), "its worker has died"),
        // A new network namespace has its loopback down.
        "gateway" => {
            let report = Doctor::new(account, &["unshare", "--map-current-user", "--net"]).report(1);
            let can_listen = !report.contains("cannot listen on 127.0.0.1");
            (report, if can_listen { "Network is unreachable" } else { "Cannot assign requested address" })
        }
        _ => panic!("no way to break {step}"),
    }
}

/// A `doctor --deep` in a user namespace of its own, which allows no namespace of this kind.
fn without_namespaces(kind: &str) -> Doctor {
    let script = format!(r#"echo 0 >/proc/sys/user/max_{kind}_namespaces; exec "$@""#);
    Doctor::new(Account::Other, &["unshare", "--map-root-user", "sh", "-ec", &script, "sh"])
}

#[test]
fn a_limit_on_namespaces_is_named() {
    for kind in scaled(&["net"][..], &["net", "pid", "ipc", "uts", "cgroup"][..]) {
        let report = without_namespaces(kind).report(1);
        let sysctl = format!("user.max_{kind}_namespaces");
        assert_fails_at(&report, "boot", &sysctl);
        assert!(report.lines().any(|line| line.contains(" Workers ") && line.contains(&sysctl)), "{report}");
    }
}

#[test]
#[ignore = "for --full: the other limits on namespaces are its short form"]
fn with_no_mount_namespace_a_sandbox_runs_and_the_limit_is_named() {
    let report = without_namespaces("mnt").report(0);
    assert!(
        report.contains("user.max_mnt_namespaces") && report.contains("ran without namespaces"),
        "{report}"
    );
}

/// A cgroup of the test's own, as systemd delegates one.
struct Delegated {
    dir: PathBuf,
}

impl Delegated {
    fn new(controllers: &str) -> Self {
        assert!(rustix::process::geteuid().is_root(), "only root can delegate a cgroup");
        let dir = PathBuf::from(format!("/sys/fs/cgroup/delegating-{}", std::process::id()));
        sh_on_host(&format!(
            "mkdir -p {dir:?}/own; cd {dir:?}; echo {controllers} >cgroup.subtree_control; chown -R 65534 own"
        ));
        Self { dir }
    }

    /// Root moves the process into the cgroup, and then makes it the other account's.
    fn doctor(&self) -> Doctor {
        let script = format!(r#"echo $$ >{:?}/own/cgroup.procs; exec "$@""#, self.dir);
        let as_other = Account::Other.command();
        let mut wrapper = vec!["sh", "-ec", &script, "sh"];
        wrapper.extend(as_other.get_args().map(|word| word.to_str().unwrap()));
        Doctor::new(Account::Root, &wrapper)
    }
}

impl Drop for Delegated {
    fn drop(&mut self) {
        // A zygote ends a moment after its parent.
        let events = self.dir.join("cgroup.events");
        eventually(|| fs::read_to_string(&events).unwrap().contains("populated 0"));
        sh_on_host(&format!("find {:?} -depth -type d -exec rmdir {{}} +", self.dir));
    }
}

#[test]
#[ignore = "for --full: it needs root; the jailer's test of a cgroup's files is its short form"]
fn the_controllers_that_are_delegated_apply_and_the_others_are_named() {
    for (controllers, missing) in [("+memory +pids", "a CPU limit"), ("+pids", "a CPU limit, a memory limit")]
    {
        let cgroup = Delegated::new(controllers);
        let report = cgroup.doctor().report(0);
        assert!(report.ends_with(&format!("{missing}\n")) && report.contains("add `cpu` to"), "{report}");
    }

    let cgroup = Delegated::new("+memory +pids");
    let report = cgroup.doctor().report_after("jail", |_| {
        sh_on_host(&format!("cd {:?}/own/sandboxd-*; echo max >memory.max", cgroup.dir));
    });
    assert_fails_at(&report, "jail", "no limit in memory.max");
}
