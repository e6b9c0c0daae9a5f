//! How many samples of each language have their managed frames, why others lack them, and what
//! would help.

use crate::model::{Language, MissingCause, MissingFrames};
use crate::reader::{EventSummary, ManagedStatus};
use crate::util::units;
use serde::Serialize;
use std::cmp::Reverse;

/// The percentage of a language's samples without their frames from which a report says so.
const MIN_HINTED_PERCENT: u64 = 10;
/// A language with less than this percentage of an event's samples gets no hint.
const MIN_LANGUAGE_PERCENT: u64 = 2;

/// The samples of one event in one language's runtime.
#[derive(Serialize)]
pub struct LanguageCoverage {
    #[serde(skip)]
    name: &'static str,
    language: &'static str,
    named: u64,
    /// The commonest cause comes first.
    missing: Vec<MissingCount>,
}

#[derive(Serialize)]
struct MissingCount {
    #[serde(skip)]
    missing: MissingFrames,
    reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    runtime: Option<String>,
    samples: u64,
}

/// Returns the name of a runtime that is not supported, if its version is known.
fn runtime_name(missing: MissingFrames) -> Option<String> {
    let (major, minor) = (missing.version.major, missing.version.minor);
    (major > 0).then(|| match missing.language {
        Language::Python => format!("Python {major}.{minor}"),
        Language::Java => format!("Java {major}"),
        Language::JavaScript => format!("V8 {major}.{minor}"),
    })
}

/// Returns why frames are missing, with what would help if anything does.
fn explain(missing: MissingFrames) -> String {
    let remedy = match (missing.cause, missing.language) {
        (MissingCause::UNSUPPORTED, Language::Python) => "use CPython 3.10 to 3.14, with the GIL",
        (MissingCause::UNSUPPORTED, Language::Java) => "use HotSpot 17, 21 or 25",
        (MissingCause::UNSUPPORTED, Language::JavaScript) => "use Node 20, 22 or 24",
        (MissingCause::DENIED, _) => "add CAP_SYS_PTRACE",
        (MissingCause::LATE, _) => "let the recorder use real-time priority 1",
        (MissingCause::NO_TRIGGER, _) => "sample cpu-clock, and see the recorder's log",
        (MissingCause::TOO_MANY, _) => "sample less often",
        _ => return missing.cause.describe().into(),
    };
    let runtime = runtime_name(missing).map_or(String::new(), |name| format!("{name}; "));
    format!("{} ({runtime}{remedy})", missing.cause.describe())
}

impl LanguageCoverage {
    /// Returns the coverage of each language that has samples of `event`.
    pub fn of(event: &EventSummary) -> Vec<Self> {
        let coverage_of = |language: Language| {
            let named = event.managed.get(&ManagedStatus::Named(language)).copied().unwrap_or(0);
            let mut counts = Vec::new();
            for (&status, &samples) in &event.managed {
                if let ManagedStatus::Missing(missing) = status
                    && missing.language == language
                {
                    let (reason, runtime) = (missing.cause.label(), runtime_name(missing));
                    counts.push(MissingCount { missing, reason, runtime, samples });
                }
            }
            counts.sort_by_key(|count| Reverse(count.samples));
            Self { name: language.name(), language: language.label(), named, missing: counts }
        };
        Language::ALL.into_iter().map(coverage_of).filter(|it| it.samples() > 0).collect()
    }

    fn samples(&self) -> u64 {
        self.named + self.missing.iter().map(|count| count.samples).sum::<u64>()
    }

    /// Returns its lines in `info`.
    pub fn lines(&self) -> Vec<String> {
        let share = |samples: u64| format!("{:.1}%", units::percent(samples, self.samples()));
        let samples = units::counted(self.samples(), "sample");
        let first =
            format!("{}: {} of {samples} have their functions", self.name, share(self.named));
        let others = self.missing.iter().map(|count| {
            format!(
                "{}: {} lack them because {}",
                self.name,
                share(count.samples),
                explain(count.missing)
            )
        });
        std::iter::once(first).chain(others).collect()
    }
}

/// Returns a sentence for each language of which many samples lack their managed frames.
pub fn runtime_hints(event: &EventSummary) -> Vec<String> {
    let hint_for = |coverage: LanguageCoverage| {
        let samples = coverage.samples();
        let percent = (samples - coverage.named).saturating_mul(100) / samples;
        let cause = coverage.missing.first()?.missing;
        let matters =
            samples.saturating_mul(100) >= event.samples.saturating_mul(MIN_LANGUAGE_PERCENT);
        // Most short waits have ended by the time they are found, which no option mends.
        let is_expected = event.is_waits && cause.cause == MissingCause::LATE;
        (percent >= MIN_HINTED_PERCENT && matters && !is_expected).then(|| {
            format!(
                "{percent}% of the {} samples lack their functions, because {}",
                coverage.name,
                explain(cause)
            )
        })
    };
    LanguageCoverage::of(event).into_iter().filter_map(hint_for).collect()
}
