//! A service that runs the line that each client sends in a microVM of its own.
//!
//! usage: embed KERNEL DISK ADDRESS

use std::time::Duration;

use guest_kernel::{CMDLINE, Command, INITRD, READY_PORT};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use vmm::{Config, Disk, Vm};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TIMEOUT: Duration = Duration::from_secs(300);

fn run(kernel: &str, disk: &str, script: &str) -> Result<Vec<u8>> {
    let disk = Disk::copy_on_write(disk, std::env::temp_dir());
    let vm = Vm::boot(Config::new(kernel).initrd(INITRD).cmdline(CMDLINE).disk(disk).listen(READY_PORT))?;
    let agent = vm.accept(READY_PORT, TIMEOUT)?;
    agent.set_read_timeout(Some(TIMEOUT))?;
    let output = Command::new("sh").args(["-c", script]).output(agent)?;
    Ok([output.stdout, output.stderr].concat())
}

async fn serve(mut client: TcpStream, kernel: String, disk: String) -> Result<()> {
    let mut script = String::new();
    BufReader::new(&mut client).take(64 << 10).read_line(&mut script).await?;
    let answer = tokio::task::spawn_blocking(move || run(&kernel, &disk, script.trim())).await?;
    Ok(client.write_all(&answer.unwrap_or_else(|error| format!("{error}\n").into())).await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, kernel, disk, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: embed KERNEL DISK ADDRESS".into());
    };
    let listener = TcpListener::bind(address).await?;
    println!("{}", listener.local_addr()?);
    loop {
        let (client, _) = listener.accept().await?;
        tokio::spawn(serve(client, kernel.clone(), disk.clone()));
    }
}
