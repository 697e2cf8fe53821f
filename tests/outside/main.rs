//! The whole source of a project outside this repository, which `scripts/test-embedder.sh` builds from the git URL.
//! The guest tests run it too.

use sandboxd::{AsyncSandbox, Cache, Error, Options};

/// Panics unless a fork has its parent's file.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> Result<(), Error> {
    let template = Cache::default().template("base")?;
    let sandbox = AsyncSandbox::create(&template, &Options::new().memory_mib(128)).await?;
    sandbox.write_file("note", "from the parent").await?;
    let copies = sandbox.fork(1).await?;
    let note = copies[0].read_file("note").await?;
    assert_eq!(note, b"from the parent");
    println!("{}", note.escape_ascii());
    Ok(())
}
