//! A greedy search. Each round forks the best sandbox into one branch for each move, scores the branches side by side,
//! and keeps the best. A move may change anything in its sandbox, as nothing needs to be undone.
//!
//! Here the state is a number in a file, and the goal is 42. An agent's moves would be patches, and its score the
//! number of tests that fail.

use std::time::Duration;

use sandboxd::{AsyncSandbox, Cache, Command, Options};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MOVES: [&str; 3] = ["n + 1", "n * 3", "n * 7"];
/// Prints the distance from the goal.
const SCORE: &str = "read n <state; echo $((n > 42 ? n - 42 : 42 - n))";
const MAX_ROUNDS: usize = 10;
const BRANCH_TIMEOUT: Duration = Duration::from_secs(300);

struct Branch {
    sandbox: AsyncSandbox,
    last_move: &'static str,
    /// Lower is better.
    score: u64,
}

async fn shell(sandbox: &AsyncSandbox, script: &str) -> Result<String> {
    let output = sandbox.output(Command::new("sh").args(["-ec", script])).await?;
    if !output.status.success() {
        return Err(format!("{script:?} exited with {}", output.status.code()).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

async fn try_move(sandbox: AsyncSandbox, last_move: &'static str) -> Result<Branch> {
    shell(&sandbox, &format!("read n <state; echo $(({last_move})) >state")).await?;
    let score = shell(&sandbox, SCORE).await?.trim().parse()?;
    Ok(Branch { sandbox, last_move, score })
}

/// Every other branch is dropped, which ends its VM.
async fn best_branch(parent: &AsyncSandbox) -> Result<Branch> {
    let mut branches = JoinSet::new();
    for (sandbox, next_move) in parent.fork(MOVES.len()).await?.into_iter().zip(MOVES) {
        branches.spawn(async move { timeout(BRANCH_TIMEOUT, try_move(sandbox, next_move)).await? });
    }
    let mut scored = Vec::new();
    for outcome in branches.join_all().await {
        match outcome {
            Ok(branch) => scored.push(branch),
            Err(error) => eprintln!("a branch failed: {error}"),
        }
    }
    Ok(scored.into_iter().min_by_key(|branch| branch.score).ok_or("every branch failed")?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let cache = Cache::default().on_progress(|line| eprintln!("{line}"));
    let template = spawn_blocking(move || cache.template("base")).await??;
    let mut best = AsyncSandbox::create(&template, &Options::new().memory_mib(128)).await?;
    best.write_file("state", "2\n").await?;
    for _ in 0..MAX_ROUNDS {
        let Branch { sandbox, last_move, score } = best_branch(&best).await?;
        println!("{last_move} scores {score}");
        best = sandbox;
        if score == 0 {
            break;
        }
    }
    println!("reached {}", best.read_file("state").await?.trim_ascii().escape_ascii());
    best.close().await;
    Ok(())
}
