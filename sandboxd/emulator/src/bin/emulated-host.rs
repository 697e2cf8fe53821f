//! Runs a command on a working KVM host: this machine if it is one, or else the emulated host.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use emulator::{Host, Kvm};

const USAGE: &str = "\
usage: emulated-host [OPTION]... -- COMMAND [ARGUMENT]...

Runs COMMAND here if this machine has a usable KVM, and on the emulated host otherwise.

  --memory MIB          the emulated host's memory (default 2048)
  --swap MIB            the emulated host's swap space (default none)
  --kernel PACKAGE      emulate, with the kernel of this meta package, such as linux-image-amd64
  --counted             emulate, with a clock that counts instructions
  --emulated            emulate even if KVM is usable
  --forward PORT:INNER  pass connections to 127.0.0.1:PORT on to the emulated host's port INNER
  --reach PORT          pass the emulated host's connections to its 127.0.0.1:PORT on to this machine's";

const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    if let Some(code) = emulator::serve_if_inside() {
        return code;
    }
    match run(std::env::args_os().skip(1)) {
        Ok(code) => ExitCode::from(code),
        Err(error) => {
            let causes = std::iter::successors(Some(&*error), |&error| error.source());
            eprintln!("emulated-host: {}", causes.map(ToString::to_string).collect::<Vec<_>>().join(": "));
            ExitCode::from(OWN_FAILURE)
        }
    }
}

fn run(mut args: impl Iterator<Item = OsString>) -> Result<u8, Box<dyn Error>> {
    let mut host = Host::new(emulator::default_cache_dir())
        .terminal(io::stdin().is_terminal() && io::stdout().is_terminal())
        .on_progress(|line| eprintln!("emulated-host: {line}"));
    let mut emulate = false;
    let program = loop {
        let Some(arg) = args.next() else { break None };
        let mut value = || args.next().unwrap_or_default().to_string_lossy().into_owned();
        match &*arg.to_string_lossy() {
            "--" => break args.next(),
            "--emulated" => emulate = true,
            "--counted" => {
                host = host.counted(true);
                emulate = true;
            }
            "--memory" => {
                host = host.memory_mib(value().parse().map_err(|_| "--memory takes a number of MiB")?);
            }
            "--swap" => host = host.swap_mib(value().parse().map_err(|_| "--swap takes a number of MiB")?),
            "--kernel" => {
                host = host.kernel_package(value());
                emulate = true;
            }
            "--forward" => {
                let (outer, inner) =
                    parse_ports(&value()).ok_or("--forward takes two ports, as in 8080:80")?;
                host = host.forward(outer, inner);
            }
            "--reach" => host = host.reach(value().parse().map_err(|_| "--reach takes a port")?),
            "-h" | "--help" => {
                println!("{USAGE}");
                return Ok(0);
            }
            option if option.starts_with('-') => {
                return Err(format!("unknown option {option}\n{USAGE}").into());
            }
            _ => break Some(arg),
        }
    };
    let program = program.ok_or(format!("no command given\n{USAGE}"))?;

    if emulate || emulator::probe_kvm() != Kvm::Usable {
        return Ok(host.run(program, args)?);
    }
    let error = Command::new(&program).args(args).exec();
    eprintln!("cannot run {}: {error}", program.display());
    Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn parse_ports(text: &str) -> Option<(u16, u16)> {
    let (outer, inner) = text.split_once(':')?;
    Some((outer.parse().ok()?, inner.parse().ok()?))
}
