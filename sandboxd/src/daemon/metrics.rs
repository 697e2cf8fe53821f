//! The daemon's metrics, for Prometheus. What is counted as it happens is here; `scrape` adds what is read on demand.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::refusal::Kind;
use crate::schema::history::{Details, Outcome, Run};

/// In seconds: from a restore on a fast host, to a boot on an emulated host.
const CHANGE_BUCKETS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
/// In seconds: from `true`, to a long build.
const COMMAND_BUCKETS: [f64; 13] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0];

/// The causes that alerts look for. Prometheus sees no increase in a series that begins at 1, so these begin at 0.
const CAUSES_FROM_START: [Kind; 6] =
    [Kind::Unauthenticated, Kind::Quota, Kind::Busy, Kind::Capacity, Kind::Outage, Kind::Internal];

/// One label's name and value.
pub(super) type Label<Value> = [(&'static str, Value); 1];

/// The histograms are of seconds. They count only successes.
pub(crate) struct Metrics {
    pub(super) create: Histogram,
    pub(super) snapshot: Histogram,
    pub(super) fork: Histogram,
    pub(super) resume: Histogram,
    responses: Family<Label<u16>, Counter>,
    refusals: Family<Label<&'static str>, Counter>,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let metrics = Self {
            create: Histogram::new(CHANGE_BUCKETS),
            snapshot: Histogram::new(CHANGE_BUCKETS),
            fork: Histogram::new(CHANGE_BUCKETS),
            resume: Histogram::new(CHANGE_BUCKETS),
            responses: Family::default(),
            refusals: Family::default(),
        };
        for kind in CAUSES_FROM_START {
            metrics.refusals_for(kind);
        }
        metrics
    }

    /// `refusal` is why the daemon itself refused the request, if it did.
    pub(crate) fn count_response(&self, status: u16, refusal: Option<Kind>) {
        self.responses.get_or_create(&[("code", status)]).inc();
        if let Some(kind) = refusal {
            self.refusals_for(kind).inc();
        }
    }

    fn refusals_for(&self, kind: Kind) -> Counter {
        self.refusals.get_or_create_owned(&[("cause", cause_label(kind))])
    }

    /// The registry gives a counter's name its `_total`, and each help text its full stop.
    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("http_responses", "HTTP responses, by status", self.responses.clone());
        registry.register("refusals", "Requests that the daemon refused, by cause", self.refusals.clone());
        let mut add = |name: &str, help: &str, histogram: &Histogram| {
            registry.register(format!("{name}_duration_seconds"), help, histogram.clone());
        };
        add("create", "The time to create a sandbox", &self.create);
        add("snapshot", "The time to take a snapshot", &self.snapshot);
        add("fork", "The time to make all the copies of a fork", &self.fork);
        add("resume", "The time to resume a paused or suspended sandbox", &self.resume);
    }
}

/// The times of the commands whose end the history has seen.
pub(super) struct CommandTimes(Histogram);

impl CommandTimes {
    pub(super) fn new() -> Self {
        Self(Histogram::new(COMMAND_BUCKETS))
    }

    pub(super) fn observe(&self, entry: &Details) {
        if let Details::Command(Run { duration_ms: Some(millis), outcome: Some(outcome), .. }) = entry
            && !matches!(outcome, Outcome::Disconnected | Outcome::Error)
        {
            self.0.observe(Duration::from_millis(*millis).as_secs_f64());
        }
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register(
            "command_duration_seconds",
            "The time from a command's start to its end",
            self.0.clone(),
        );
    }
}

fn cause_label(kind: Kind) -> &'static str {
    match kind {
        Kind::Invalid => "invalid",
        Kind::Unauthenticated => "unauthenticated",
        Kind::Forbidden => "forbidden",
        Kind::NotFound => "not_found",
        Kind::Conflict | Kind::LostRace => "conflict",
        Kind::Quota => "quota",
        Kind::Busy => "busy",
        Kind::Capacity => "capacity",
        Kind::Outage => "outage",
        Kind::Unsupported => "unsupported",
        Kind::Unreachable => "unreachable",
        Kind::Deadline => "deadline",
        Kind::GuestDiskFull => "guest_disk_full",
        Kind::Internal => "internal",
    }
}
