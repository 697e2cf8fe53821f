//! The crates' front pages, which need a guest and so are only compiled as doc tests, and the programs in `examples`.

use std::os::unix::fs::symlink;

use crate::fixtures::{BASE, in_own_process, program, text};

type Outcome = Result<(), Box<dyn std::error::Error>>;

const FRONT_PAGES: [&str; 3] = [
    include_str!("../../../vmm/src/lib.rs"),
    include_str!("../../../guest-kernel/src/lib.rs"),
    include_str!("../../../sandboxd/src/lib.rs"),
];

#[rustfmt::skip]
fn front_page_of_vmm() -> Outcome {
    use std::time::Duration;
    use vmm::{Config, Disk, Exit, Vm};

    let config = Config::new("vmlinux")
        .initrd(std::fs::read("initrd.cpio")?)
        .cmdline("tsc=reliable no_timer_check")
        .disk(Disk::copy_on_write("root.ext4", std::env::temp_dir()))
        .listen(1025);
    let vm = Vm::boot(config)?;
    // A program in the guest connects to this vsock port once it is ready.
    let _stream = vm.accept(1025, Duration::from_secs(300))?;
    vm.stop();
    assert_eq!(vm.wait(), Exit::Stopped);
    Ok(())
}

#[rustfmt::skip]
fn front_page_of_guest_kernel() -> Outcome {
    let vmlinux = guest_kernel::kernel("cache".as_ref(), &|step| eprintln!("{step}"))?;
    assert!(vmlinux.is_file());
    Ok(())
}

#[rustfmt::skip]
fn front_page_of_sandboxd() -> Outcome {
    use sandboxd::{Cache, Command, Options, Sandbox};

    let template = Cache::default().template("base")?;
    let sandbox = Sandbox::create(&template, &Options::new().memory_mib(128))?;
    sandbox.write_file("answer.py", "print(6 * 7)")?;
    let copies = sandbox.fork(2)?;
    let output = copies[1].output(Command::new("python3").arg("answer.py"))?;
    assert_eq!(output.stdout, b"42\n");
    Ok(())
}

fn without_spaces(code: &str) -> String {
    code.split_whitespace().collect()
}

#[test]
fn each_example_on_a_front_page_is_in_this_file() {
    let this_file = without_spaces(include_str!("examples.rs"));
    for page in FRONT_PAGES {
        let examples: Vec<_> = page.split("//! ```no_run").skip(1).collect();
        assert!(!examples.is_empty());
        for example in examples {
            let (example, _) = example.split_once("//! ```").unwrap();
            let lines = example.lines().map(|line| line.trim_start_matches("//!").trim());
            let shown: String = lines.filter(|line| !line.starts_with("# ")).collect();
            assert!(this_file.contains(&without_spaces(&shown)), "{example}");
        }
    }
}

#[test]
fn the_front_pages_examples_run() {
    in_own_process(&[], || {
        let dir = tempfile::tempdir().unwrap();
        let file = |name: &str| dir.path().join(name);
        symlink(BASE.kernel(), file("vmlinux")).unwrap();
        symlink(BASE.disk().unwrap(), file("root.ext4")).unwrap();
        symlink(emulator::default_cache_dir(), file("cache")).unwrap();
        std::fs::write(file("initrd.cpio"), guest_kernel::INITRD).unwrap();
        std::env::set_current_dir(&dir).unwrap();
        front_page_of_vmm().unwrap();
        front_page_of_guest_kernel().unwrap();
        front_page_of_sandboxd().unwrap();
    });
}

#[test]
fn the_outside_project_reads_a_file_back_from_a_fork() {
    super::outside::main().unwrap();
}

#[test]
fn the_search_keeps_the_best_branch_of_each_round() {
    let output = program("search").output().unwrap();
    let expected = "n * 7 scores 28\nn * 3 scores 0\nreached 42\n";
    assert_eq!(text(&output.stdout), expected, "{}", text(&output.stderr));
    assert!(output.status.success());
}
