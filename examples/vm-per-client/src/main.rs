//! Boots a microVM for each client of a Unix socket, and joins the client to the guest. Any Linux guest will do, if
//! a program in it connects to the host's vsock port 1025.

use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use vmm::{Config, Disk, Vm};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PORT: u32 = 1025;
const MAX_LIFETIME: Duration = Duration::from_secs(600);

async fn join(vm: &Vm, mut client: UnixStream) -> Result<()> {
    let mut guest = vm.accept_async(PORT).await?;
    tokio::io::copy_bidirectional(&mut client, &mut guest).await?;
    Ok(())
}

async fn serve(config: Config, client: UnixStream) -> Result<()> {
    let vm = spawn_blocking(|| Vm::boot(config)).await??;
    let outcome = timeout(MAX_LIFETIME, join(&vm, client)).await;
    // KVM takes some milliseconds to take a VM apart.
    spawn_blocking(|| drop(vm)).await?;
    outcome?
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, socket, kernel, initrd, disk, cmdline] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: vm-per-client SOCKET KERNEL INITRD DISK CMDLINE".into());
    };
    let initrd = std::fs::read(initrd)?;
    let listener = UnixListener::bind(socket)?;
    println!("listening");
    loop {
        let (client, _) = listener.accept().await?;
        let disk = Disk::copy_on_write(disk, std::env::temp_dir());
        let config = Config::new(kernel).initrd(initrd.clone()).cmdline(cmdline).disk(disk).listen(PORT);
        tokio::spawn(async {
            if let Err(error) = serve(config, client).await {
                eprintln!("{error}");
            }
        });
    }
}
