//! A sandbox for tokio: the blocking one, kept off the runtime's own threads.

mod frames;
mod process;
mod threads;

use std::path::Path;
use std::sync::Arc;

use egressd::Access;
use guest_kernel::wire::{self, Request};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, oneshot};

pub(crate) use self::frames::FrameReader;
use self::process::Started;
pub use self::process::{AsyncInput, AsyncProcess};
use self::threads::{in_background, into_async, unblock};
use crate::sandbox::labels::Label;
use crate::sandbox::{Canceller, Connect, Failure, copy, files, jobs, ports};
use crate::{
    AgentError, Applied, Cache, ChangeOptions, Command, CopyOptions, Error, FilePatch, Job, Options, Output,
    Protection, Sandbox, Snapshot, Template, WindowSize,
};

/// A [`Sandbox`] for any tokio runtime that has I/O enabled. Tasks can share it through an `Arc`.
///
/// Dropping it ends the VM on another thread, and never blocks. [`close`](Self::close) waits for that end.
///
/// # Cancelling
///
/// Any call can be cancelled by dropping its future, as a timeout does, and the sandbox stays usable.
///
/// | A cancelled call | What becomes of it |
/// |---|---|
/// | `output`, `spawn`, `spawn_job` | The command is killed, with its descendants |
/// | `create`, `restore`, `reboot`, `fork` | It runs to its end, and the new sandboxes are then dropped |
/// | `pause`, `resume`, `snapshot`, `snapshot_disk`, `set_access` | It has no effect, or it runs to its end. These and `fork` run one at a time, in order |
/// | `signal`, `resize`, `apply` | It has no effect, or it runs to its end |
/// | Any other | It stops. Each file is as it was, or whole. A tree or a job's input may be partly written |
#[derive(Debug)]
pub struct AsyncSandbox {
    /// `None` only while this is closed or dropped.
    sandbox: Option<Arc<Sandbox>>,
    /// A change of state holds this until its work has ended, so that no later change overtakes a cancelled one.
    turn: Arc<Mutex<()>>,
}

impl From<Sandbox> for AsyncSandbox {
    fn from(sandbox: Sandbox) -> Self {
        Self { sandbox: Some(Arc::new(sandbox)), turn: Arc::default() }
    }
}

/// Starting and ending.
impl AsyncSandbox {
    /// Makes a sandbox from a template, as [`Sandbox::create`] does.
    pub async fn create(template: &Template, options: &Options) -> Result<Self, Error> {
        let template = template.clone();
        let options = options.clone();
        unblock(move || Sandbox::create(&template, &options).map(Self::from)).await
    }

    /// Makes a sandbox that continues from a snapshot, as [`Sandbox::restore`] does.
    pub async fn restore(snapshot: &Snapshot, options: &Options) -> Result<Self, Error> {
        let snapshot = snapshot.clone();
        let options = options.clone();
        unblock(move || Sandbox::restore(&snapshot, &options).map(Self::from)).await
    }

    /// Boots a sandbox from a snapshot's disk, as [`Sandbox::reboot`] does.
    pub async fn reboot(snapshot: &Snapshot, cache: &Cache, options: &Options) -> Result<Self, Error> {
        let snapshot = snapshot.clone();
        let cache = cache.clone();
        let options = options.clone();
        unblock(move || Sandbox::reboot(&snapshot, &cache, &options).map(Self::from)).await
    }

    /// Ends the VM, and returns once its memory is released.
    pub async fn close(mut self) {
        let ended = self.end_in_background();
        // Nothing is sent: the sender is dropped at the end.
        let _ = ended.await;
    }

    fn end_in_background(&mut self) -> oneshot::Receiver<()> {
        let (ending, ended) = oneshot::channel();
        if let Some(sandbox) = self.sandbox.take() {
            in_background("end-sandbox", move || {
                // A cancelled call may still hold the sandbox, and this makes that call fail.
                sandbox.end();
                drop(sandbox);
                drop(ending);
            });
        }
        ended
    }

    /// The hostname that the guest was given when the sandbox started.
    pub fn hostname(&self) -> &str {
        self.sandbox().hostname()
    }

    /// The parts of the jail that this host lacks.
    pub fn missing_protections(&self) -> Vec<Protection> {
        self.sandbox().missing_protections()
    }
}

impl Drop for AsyncSandbox {
    fn drop(&mut self) {
        drop(self.end_in_background());
    }
}

/// Commands.
impl AsyncSandbox {
    /// Starts a command.
    pub async fn spawn(&self, command: Command) -> Result<AsyncProcess, Error> {
        Ok(Started::open(self.sandbox(), Request::Run(command)).await?.into_process())
    }

    /// Runs a command with no input, and collects up to 256 MiB of its output. A command that writes more is killed.
    pub async fn output(&self, command: Command) -> Result<Output, Error> {
        Started::open(self.sandbox(), Request::Run(command)).await?.into_output().await
    }

    /// Sends a signal to a command's process group. SIGKILL ends all the command's descendants.
    pub async fn signal(&self, pid: u32, signal: i32) -> Result<(), Error> {
        self.run(move |sandbox| sandbox.signal(pid, signal)).await
    }

    /// Changes the size of a command's terminal.
    pub async fn resize(&self, pid: u32, size: WindowSize) -> Result<(), Error> {
        self.run(move |sandbox| sandbox.resize(pid, size)).await
    }

    /// Starts a command that can be reached again later, as [`Sandbox::spawn_job`] does.
    pub async fn spawn_job(&self, command: Command) -> Result<AsyncProcess, Error> {
        let label = Label::of(&command).encode();
        match Started::open(self.sandbox(), Request::RunJob { command, label, timeout: None }).await {
            Err(Error::Agent(AgentError::Failed(why))) if why.starts_with(wire::UNREADABLE_REQUEST) => {
                Err(jobs::too_old_for_jobs())
            }
            started => Ok(started?.into_process()),
        }
    }

    /// Lists the jobs that are running.
    pub async fn jobs(&self) -> Result<Vec<Job>, Error> {
        self.exchange(|_, connect| jobs::describe_all(connect)).await
    }

    /// Listens to a job from now on. Its input goes through [`write_input`](Self::write_input).
    pub async fn attach(&self, pid: u32) -> Result<AsyncProcess, Error> {
        Ok(Started::open(self.sandbox(), Request::Attach { pid }).await?.into_process())
    }

    /// Writes to a job's standard input, and waits until the job has room for all of it.
    pub async fn write_input(&self, pid: u32, bytes: impl Into<Vec<u8>>) -> Result<(), Error> {
        let bytes = bytes.into();
        self.exchange(move |_, connect| jobs::write_input(connect, pid, &bytes)).await
    }

    /// Ends a job's standard input. On a terminal, write Ctrl-D instead.
    pub async fn close_input(&self, pid: u32) -> Result<(), Error> {
        self.exchange(move |_, connect| jobs::send_input(&connect()?, pid, &[])).await
    }
}

/// Files, mounts and ports.
impl AsyncSandbox {
    /// Reads a file of up to 256 MiB, as [`Sandbox::read_file`] does.
    pub async fn read_file(&self, path: impl AsRef<Path>) -> Result<Vec<u8>, Error> {
        let path = path.as_ref().to_owned();
        self.exchange(move |_, connect| files::read(connect, &path)).await
    }

    /// Makes or replaces a file, as [`Sandbox::write_file`] does.
    pub async fn write_file(
        &self,
        path: impl AsRef<Path>,
        contents: impl Into<Vec<u8>>,
    ) -> Result<(), Error> {
        let path = path.as_ref().to_owned();
        let contents = contents.into();
        self.exchange(move |_, connect| files::write(connect, &path, &contents)).await
    }

    /// Copies a file or a tree of the host's into the sandbox, as [`Sandbox::copy_in`] does.
    /// The source cannot be a FIFO or a device.
    pub async fn copy_in(
        &self,
        source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
        options: &CopyOptions,
    ) -> Result<(), Error> {
        let source = source.as_ref().to_owned();
        let destination = destination.as_ref().to_owned();
        let options = options.clone();
        self.exchange(move |_, connect| {
            refuse_stream(&source)?;
            options.copy_in(connect, &source, &destination)
        })
        .await
    }

    /// Copies a file or a tree out of the sandbox, as [`Sandbox::copy_out`] does.
    /// The destination cannot be a FIFO or a device.
    pub async fn copy_out(
        &self,
        source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
        options: &CopyOptions,
    ) -> Result<(), Error> {
        let source = source.as_ref().to_owned();
        let destination = destination.as_ref().to_owned();
        let options = options.clone();
        self.exchange(move |_, connect| {
            refuse_stream(&destination)?;
            options.copy_out(connect, &source, &destination)
        })
        .await
    }

    /// What the sandbox has changed in its copy-on-write mount at `path`, as [`Sandbox::diff`] gives it.
    pub async fn diff(&self, path: &str, options: &ChangeOptions) -> Result<Vec<FilePatch>, Error> {
        let path = path.to_owned();
        let options = options.clone();
        self.exchange(move |sandbox, connect| options.diff(connect, &sandbox.copy_on_write_mount(&path)?))
            .await
    }

    /// Writes the changes in the copy-on-write mount at `path` to the host's folder, as [`Sandbox::apply`] does.
    pub async fn apply(&self, path: &str, options: &ChangeOptions) -> Result<Applied, Error> {
        let path = path.to_owned();
        let options = options.clone();
        self.run(move |sandbox| sandbox.apply(&path, &options)).await
    }

    /// Connects to a TCP port on the guest's loopback, as [`Sandbox::connect`] does.
    pub async fn connect(&self, port: u16) -> Result<UnixStream, Error> {
        into_async(self.exchange(move |_, connect| ports::dial(connect, port)).await?)
    }
}

/// Changes of state.
impl AsyncSandbox {
    /// Stops the vCPUs, and keeps the memory. Calls that need the guest wait until the sandbox is resumed.
    pub async fn pause(&self) -> Result<(), Error> {
        self.run_in_turn(Sandbox::pause).await
    }

    /// Lets a paused sandbox continue.
    pub async fn resume(&self) -> Result<(), Error> {
        self.run_in_turn(Sandbox::resume).await
    }

    /// Stores the sandbox, with its processes, in the new directory `dir`, as [`Sandbox::snapshot`] does.
    pub async fn snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        let dir = dir.as_ref().to_owned();
        self.run_in_turn(move |sandbox| sandbox.snapshot(dir)).await
    }

    /// Stores the sandbox's disk alone in the new directory `dir`, as [`Sandbox::snapshot_disk`] does.
    pub async fn snapshot_disk(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        let dir = dir.as_ref().to_owned();
        self.run_in_turn(move |sandbox| sandbox.snapshot_disk(dir)).await
    }

    /// Makes up to 100 copies while the sandbox continues. Each has the sandbox's processes and a new hostname.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>, Error> {
        self.run_in_turn(move |sandbox| Ok(sandbox.fork(count)?.into_iter().map(Self::from).collect())).await
    }

    /// Replaces what the sandbox may reach, and ends the connections that `access` does not allow.
    pub async fn set_access(&self, access: Access) -> Result<(), Error> {
        self.run_in_turn(move |sandbox| sandbox.set_access(access)).await
    }
}

/// A thread that waits for a FIFO could not be cancelled.
fn refuse_stream(path: &Path) -> Result<(), Failure> {
    if copy::is_stream(path) {
        let advice = "stream it through a command's input or output";
        return Err(format!("{} is neither a file nor a directory; {advice}", path.display()).into());
    }
    Ok(())
}

/// Cuts an exchange's connections when dropped, unless the exchange has ended.
struct CancelOnDrop(Option<Arc<Canceller>>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(canceller) = &self.0 {
            canceller.cancel();
        }
    }
}

impl AsyncSandbox {
    fn sandbox(&self) -> &Arc<Sandbox> {
        self.sandbox.as_ref().expect("only the end takes the sandbox")
    }

    /// `work` runs to its end even if the call is cancelled.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sandbox) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let sandbox = Arc::clone(self.sandbox());
        unblock(move || work(&sandbox)).await
    }

    /// Like [`run`](Self::run), after the changes of state that came earlier. `work` must not need a guest that is
    /// paused, or no resume could follow.
    async fn run_in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sandbox) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = Arc::clone(&self.turn).lock_owned().await;
        self.run(move |sandbox| {
            let _turn = turn;
            work(sandbox)
        })
        .await
    }

    /// `work` loses its connections if the call is cancelled.
    async fn exchange<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sandbox, Connect<'_>) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Error> {
        let canceller = Arc::new(Canceller::default());
        let mut guard = CancelOnDrop(Some(Arc::clone(&canceller)));
        let outcome = self
            .run(move |sandbox| sandbox.exchange_until(&canceller, |connect| work(sandbox, connect)))
            .await;
        // The outcome may be one of the connections.
        guard.0 = None;
        outcome
    }
}
