//! Runs benchmarks under criterion, and writes their medians to the JSON file in `SANDBOXD_BENCH_JSON`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use serde::{Deserialize, Serialize};

/// One run of a benchmark: its time, and the figures that come with it.
pub struct Sample {
    start: Instant,
    /// The end of the last phase so far.
    last: Instant,
    figures: Vec<Figure>,
    moved_mib: Option<u32>,
}

struct Figure {
    name: &'static str,
    value: f64,
    unit: &'static str,
}

/// One entry of the JSON file, which maps names to these.
#[derive(Serialize, Deserialize)]
struct Reported {
    clock: String,
    unit: String,
    value: f64,
}

impl Sample {
    /// Starts the clock.
    pub fn start() -> Self {
        let now = Instant::now();
        Self { start: now, last: now, figures: Vec::new(), moved_mib: None }
    }

    /// Ends a phase, which is reported as `BENCHMARK_NAME`. The benchmark's time ends with its last phase.
    pub fn phase(&mut self, name: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.note(name, milliseconds(self.last - began), "ms");
    }

    /// Stops the clock of a benchmark that has no phases.
    #[must_use]
    pub fn stop(mut self) -> Self {
        self.last = Instant::now();
        self
    }

    /// Has the benchmark reported as a rate, in place of a time.
    #[must_use]
    pub fn moved(self, mib: u32) -> Self {
        Self { moved_mib: Some(mib), ..self }
    }

    /// Adds KVM's counts of exits and of page faults for the VMs that are alive, if debugfs is readable.
    pub fn count_exits(&mut self) {
        for (name, file) in [("exits", "exits"), ("page_faults", "pf_taken")] {
            let text = std::fs::read_to_string(format!("/sys/kernel/debug/kvm/{file}")).unwrap_or_default();
            if let Ok(count) = text.trim().parse() {
                self.note(name, count, "count");
            }
        }
    }

    /// Adds a figure, which is reported as `BENCHMARK_NAME`.
    pub fn note(&mut self, name: &'static str, value: f64, unit: &'static str) {
        self.figures.push(Figure { name, value, unit });
    }

    fn time(&self) -> Duration {
        self.last - self.start
    }
}

/// Converts a time to the unit that times are reported in.
pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// With `SANDBOXD_BENCH_SPANS` set, prints when a run began and ended, so that a profile can be cut to that.
pub fn print_span(name: &str, start: Instant, end: Instant) {
    if std::env::var_os("SANDBOXD_BENCH_SPANS").is_some() {
        println!("span {name} {start:?} {end:?}");
    }
}

/// The value below which this share of `values` lies, interpolated between the two nearest.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is an index of a short list")]
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = (values.len() - 1) as f64 * share;
    let below = sorted[place.floor() as usize];
    let above = sorted[place.ceil() as usize];
    below + (above - below) * place.fract()
}

/// The benchmarks of one program.
pub struct Suite {
    criterion: Criterion,
    clock: &'static str,
    samples: usize,
}

impl Suite {
    /// `own_clock` names the clock outside the emulated host.
    pub fn new(own_clock: &'static str) -> Self {
        let is_counted = std::env::var_os("SANDBOXD_CLOCK").is_some();
        let is_emulated = std::env::var_os("SANDBOXD_EMULATED").is_some();
        let clock = if is_counted {
            "counted"
        } else if is_emulated {
            "emulated wall"
        } else {
            own_clock
        };
        let samples = if is_counted || is_emulated { 10 } else { 100 };
        // Each sample is one run, as a run is long beside any clock's resolution.
        let instant = Duration::from_nanos(1);
        let criterion = Criterion::default().warm_up_time(instant).measurement_time(instant).nresamples(1001);
        Self { criterion: criterion.configure_from_args(), clock, samples }
    }

    /// Measures the runs of what `prepare` returns. A benchmark that is filtered out is not prepared.
    pub fn measure<R: FnMut() -> Sample>(&mut self, name: &str, mut prepare: impl FnMut() -> R) {
        let mut run = None;
        let mut samples = Vec::new();
        let mut group = self.criterion.benchmark_group(self.clock);
        group.sampling_mode(SamplingMode::Flat).sample_size(self.samples).bench_function(name, |bencher| {
            let run = run.get_or_insert_with(&mut prepare);
            bencher.iter_custom(|count| {
                let first = samples.len();
                samples.extend((0..count).map(|_| run()));
                samples[first..].iter().map(Sample::time).sum()
            });
        });
        group.finish();
        // The first sample is criterion's warm-up.
        self.report_medians(name, samples.get(1..).unwrap_or_default());
    }

    fn report_medians(&self, name: &str, samples: &[Sample]) {
        let mut series: BTreeMap<_, Vec<f64>> = BTreeMap::new();
        let mut add = |name: String, value, unit| series.entry((name, unit)).or_default().push(value);
        for sample in samples {
            match sample.moved_mib {
                Some(mib) => add(name.to_owned(), f64::from(mib) / sample.time().as_secs_f64(), "MiB/s"),
                None => add(name.to_owned(), milliseconds(sample.time()), "ms"),
            }
            print_span(name, sample.start, sample.last);
            for figure in &sample.figures {
                add(format!("{name}_{}", figure.name), figure.value, figure.unit);
            }
        }
        for ((name, unit), values) in series {
            self.report(&name, quantile(&values, 0.5), unit);
        }
    }

    /// Whether the command line's filter, taken as plain text, selects a figure that criterion does not measure.
    pub fn wants(&self, name: &str) -> bool {
        let arguments: Vec<_> = std::env::args().skip(1).collect();
        let mut filters = arguments.iter().filter(|argument| !argument.starts_with('-')).peekable();
        let unfiltered = filters.peek().is_none();
        unfiltered || filters.flat_map(|filter| filter.split('|')).any(|filter| name.contains(filter))
    }

    /// Prints a figure and adds it to the JSON file.
    pub fn report(&self, name: &str, value: f64, unit: &str) {
        println!("{name:48} {value:10.2} {unit} ({})", self.clock);
        let Some(path) = std::env::var_os("SANDBOXD_BENCH_JSON") else { return };
        let earlier = std::fs::read(&path).unwrap_or_default();
        let mut all: BTreeMap<String, Reported> = serde_json::from_slice(&earlier).unwrap_or_default();
        let rounded = (value * 1e3).round() / 1e3;
        all.insert(name.into(), Reported { clock: self.clock.into(), unit: unit.into(), value: rounded });
        let text = serde_json::to_string_pretty(&all).expect("figures have a JSON form");
        std::fs::write(path, text + "\n").expect("the JSON file is writable");
    }
}
