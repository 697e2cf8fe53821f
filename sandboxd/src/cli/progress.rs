//! Shows long work on stderr: a spinner on a terminal, and a line per step elsewhere.

use std::io::IsTerminal;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::{Cache, lock};

#[derive(Default)]
struct Shown {
    line: String,
    spinner: Option<ProgressBar>,
}

/// Shows nothing until there is a step, and clears its spinner when dropped.
pub(super) struct Progress(Arc<Mutex<Shown>>);

impl Progress {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// For work that is usually quick, so nothing is shown unless stderr is a terminal.
    pub(super) fn spinning(doing: &str) -> Self {
        let progress = Self::new();
        if std::io::stderr().is_terminal() {
            progress.reporter()(doing);
        }
        progress
    }

    /// The default cache, which reports its builds and pulls here.
    pub(super) fn cache(&self) -> Cache {
        Cache::default().on_progress(self.reporter())
    }

    /// A callback that shows each step. A step that repeats the last is not shown again.
    pub(super) fn reporter(&self) -> impl Fn(&str) + Send + Sync + use<> {
        let shown = Arc::clone(&self.0);
        move |line| {
            let mut shown = lock(&shown);
            if shown.line == line {
                return;
            }
            shown.line = line.to_owned();
            if std::io::stderr().is_terminal() {
                shown.spinner.get_or_insert_with(spinner).set_message(line.to_owned());
            } else {
                super::say(line);
            }
        }
    }
}

fn spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})")
        .unwrap_or_else(|_| ProgressStyle::default_spinner());
    let spinner = ProgressBar::new_spinner().with_style(style);
    spinner.enable_steady_tick(Duration::from_millis(200));
    spinner
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(spinner) = lock(&self.0).spinner.take() {
            spinner.finish_and_clear();
        }
    }
}
