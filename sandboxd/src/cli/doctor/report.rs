//! The report: printed line by line as it grows, or as JSON at its end.

use std::io::{self, Write};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::host::Host;
use crate::cli::Failure;
use crate::cli::output::{self, Printer};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    #[serde(rename = "ok")]
    Good,
    /// Sandboxes can still run.
    Warning,
    /// No sandbox can run until this is fixed.
    Problem,
}

/// The result of one check of the host.
#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    pub verdict: Verdict,
    subject: String,
    pub detail: String,
}

impl Finding {
    pub(super) fn good(subject: &str, detail: impl Into<String>) -> Self {
        Self { verdict: Verdict::Good, subject: subject.into(), detail: detail.into() }
    }

    pub(super) fn warning(subject: &str, detail: String) -> Self {
        Self { verdict: Verdict::Warning, subject: subject.into(), detail }
    }

    pub(super) fn problem(subject: &str, detail: String) -> Self {
        Self { verdict: Verdict::Problem, subject: subject.into(), detail }
    }
}

/// One step of `--deep`.
#[derive(Serialize, Deserialize)]
struct Step {
    name: String,
    verdict: Verdict,
    ms: f64,
    clock: String,
    /// Why the step failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    version: String,
    host: Host,
    findings: Vec<Finding>,
    /// Where the steps ran, if not on `host`.
    #[serde(skip_serializing_if = "Option::is_none")]
    emulated_host: Option<Host>,
    steps: Vec<Step>,
}

pub(super) struct Reporter {
    report: Report,
    is_json: bool,
    /// The first failure to print.
    printed: io::Result<()>,
}

impl Reporter {
    pub(super) fn new(out: &Printer) -> Self {
        let report = Report {
            version: env!("CARGO_PKG_VERSION").into(),
            host: Host::current(),
            findings: Vec::new(),
            emulated_host: None,
            steps: Vec::new(),
        };
        Self { report, is_json: out.json, printed: Ok(()) }
    }

    /// Continues the report that [`encode`](Self::encode) gave outside.
    pub(super) fn on_emulated_host(out: &Printer, encoded: &str) -> serde_json::Result<Self> {
        let mut reporter =
            Self { report: serde_json::from_str(encoded)?, is_json: out.json, printed: Ok(()) };
        let host = Host::current();
        reporter.print(&format!("The steps run on the emulated host:\n{host}\n"));
        reporter.report.emulated_host = Some(host);
        Ok(reporter)
    }

    pub(super) fn encode(&self) -> serde_json::Result<String> {
        serde_json::to_string(&self.report)
    }

    pub(super) fn print_host(&mut self) {
        self.print(&format!("sandboxd {}\n{}\n", self.report.version, self.report.host));
    }

    pub(super) fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            let verdict = match finding.verdict {
                Verdict::Good => "ok",
                Verdict::Warning => "warning",
                Verdict::Problem => "problem",
            };
            let detail = finding.detail.replace('\n', &format!("\n{:19}", ""));
            self.print(&format!("{verdict:8} {:9} {detail}\n", finding.subject));
            self.report.findings.push(finding);
        }
    }

    /// Runs and times one step. Returns `None` if the step failed.
    pub(super) fn step<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T, Failure>) -> Option<T> {
        // The name comes first, so that it shows which step hangs.
        self.print(&format!("{name:9}"));
        let start = Instant::now();
        let outcome = work();
        let ms = (start.elapsed().as_secs_f64() * 1e4).round() / 10.0;

        let clock = clock();
        let detail = outcome.as_ref().err().map(|error| text::explain(&**error));
        let ending = detail.as_ref().map_or("ok".into(), |why| format!("problem: {why}"));
        self.print(&format!("{ms:9.1} ms, {clock} clock: {ending}\n"));
        let verdict = if outcome.is_ok() { Verdict::Good } else { Verdict::Problem };
        self.report.steps.push(Step { name: name.into(), verdict, ms, clock: clock.into(), detail });
        outcome.ok()
    }

    /// Returns the exit code.
    pub(super) fn finish(self) -> Result<u8, Failure> {
        self.printed?;
        if self.is_json {
            output::json_line(&self.report)?;
        }
        let of_findings = self.report.findings.iter().map(|finding| finding.verdict);
        let of_steps = self.report.steps.iter().map(|step| step.verdict);
        Ok(u8::from(of_findings.chain(of_steps).any(|verdict| verdict == Verdict::Problem)))
    }

    fn print(&mut self, text: &str) {
        if self.is_json || self.printed.is_err() {
            return;
        }
        let mut stdout = io::stdout().lock();
        self.printed = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    }
}

/// Only the wall clock's times say what hardware does.
fn clock() -> &'static str {
    if !crate::is_emulated() {
        return "wall";
    }
    if std::env::var("SANDBOXD_CLOCK").is_ok_and(|clock| clock == "counted") { "counted" } else { "emulated" }
}
