//! The output of `nsrecord why`: a [`Diagnosis`] as text, JSON or CSV. `sentences` has its words.

mod sentences;

use super::losses::{self, SummaryJson, known_name};
use super::times::rfc3339;
use super::{Style, Zone, csv, json};
use crate::model::{TimeSpan, UnixNs};
use crate::query::why::{Diagnosis, Finding, Harm};
use crate::util::{text, units};
use serde::Serialize;
use std::io::{self, Write};
use std::time::Duration;

/// Text has no more findings than this, so that it fits a screen.
const MAX_SHOWN_FINDINGS: usize = 8;
/// With more workloads than this, text does not go through each one's state.
const MAX_DESCRIBED_SUBJECTS: usize = 3;
const DEFAULT_WIDTH: usize = 120;

/// A diagnosis, with what is needed to show it.
pub struct Why<'a> {
    pub diagnosis: &'a Diagnosis,
    /// Whether the user has asked about certain workloads, and not about all.
    pub is_about_some: bool,
    pub has_host_filter: bool,
    /// The paths of `-i`, for the commands that show more.
    pub input_paths: &'a [String],
    pub zone: &'a Zone,
}

/// Returns `word` as a shell needs it to be one word.
fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "/_-.:,=@+".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', "'\\''")),
    }
}

impl Why<'_> {
    /// Returns the pattern for times, which has the date unless all is on one day.
    fn time_pattern(&self) -> &'static str {
        let span = self.diagnosis.summary.span().unwrap_or_default();
        let date_of = |time: UnixNs| self.zone.format(time, "%F");
        if date_of(span.from) == date_of(span.to) { "%T" } else { "%F %T" }
    }

    /// Returns the command that shows more about a finding.
    fn command(&self, finding: &Finding) -> String {
        let mut workload = &*finding.workload.name;
        let (command, options) = match &finding.harm {
            Harm::OomKill { .. } | Harm::Memory => ("stats", "--timeline"),
            Harm::Neighbour { .. } => ("report --waits", "-s state,blocker"),
            Harm::Disk { .. } if !self.diagnosis.has_waits => ("stats", "--timeline"),
            Harm::Disk { .. } | Harm::Lock { .. } | Harm::Io { .. } => ("report --waits", "-g"),
            Harm::CpuShortage { is_behind_itself: false, .. } => {
                workload = "*";
                ("report", "-s workload")
            }
            Harm::Throttled { .. } | Harm::CpuSpike { .. } | Harm::CpuShortage { .. } => {
                ("report", "-g")
            }
        };
        let mut words = vec![format!("nsrecord {command}")];
        words.extend(self.input_paths.iter().map(|path| format!("-i {}", shell_word(path))));
        if self.has_host_filter || self.diagnosis.summary.has_several_hosts() {
            words.extend(
                known_name(&finding.workload.host)
                    .map(|host| format!("--host {}", shell_word(host))),
            );
        }
        words.push(format!("--workload {}", shell_word(workload)));
        let lead = if matches!(finding.harm, Harm::OomKill { .. }) { 60 } else { 0 };
        let ends = [
            finding.span.from - Duration::from_secs(lead),
            finding.span.to + Duration::from_nanos(999_999_999),
        ];
        let [from, to] = ends.map(|time| self.zone.format(time, "%FT%T"));
        words.push(format!("--time {from},{to} {options}"));
        words.join(" ")
    }

    /// Returns the time of a finding, as short as is clear.
    pub fn span_label(&self, span: TimeSpan<UnixNs>) -> String {
        let [from, to] =
            [span.from, span.to].map(|time| self.zone.format(time, self.time_pattern()));
        if from == to { from } else { format!("{from} to {to}") }
    }

    /// Writes it for people to read.
    pub fn write_text(&self, out: &mut dyn Write, style: Style) -> io::Result<()> {
        let Diagnosis { findings, subjects, summary, .. } = self.diagnosis;
        losses::write_preamble(out, summary, self.zone, style)?;
        let width = style.width.unwrap_or(DEFAULT_WIDTH);
        let is_detailed = self.is_about_some && subjects.len() <= MAX_DESCRIBED_SUBJECTS;
        let mut opening: Vec<String> = match is_detailed {
            true => subjects.iter().map(sentences::cpu_use).collect(),
            false => vec![format!("{} ran.", units::counted(subjects.len() as u64, "workload"))],
        };
        opening.extend(sentences::host_load(self.diagnosis));
        write_paragraph(out, "", &opening.join(" "), width)?;

        let labels: Vec<String> =
            findings.iter().take(MAX_SHOWN_FINDINGS).map(|it| self.span_label(it.span)).collect();
        let label_width = labels.iter().map(String::len).max().unwrap_or(0) + 2;
        for (finding, label) in findings.iter().zip(labels) {
            let mut sentence = sentences::finding(finding);
            if subjects.len() > 1 {
                sentence = format!("{}: {sentence}", sentences::name(&finding.workload, summary));
            }
            writeln!(out)?;
            write_paragraph(out, &format!("{label:label_width$}"), &sentence, width)?;
            let command = text::printable(&self.command(finding)).into_owned();
            writeln!(out, "{:label_width$}{}", "", style.bold(&command))?;
        }

        let mut closing = Vec::new();
        if findings.is_empty() {
            closing.push(
                String::from("Nothing was found to have hurt ")
                    + if subjects.len() == 1 { "it." } else { "them." }
                    + " For slower code, see `nsrecord diff` and `nsrecord report`.",
            );
        } else if findings.len() > MAX_SHOWN_FINDINGS {
            let rest =
                units::counted((findings.len() - MAX_SHOWN_FINDINGS) as u64, "lesser finding");
            closing.push(format!("{rest} not shown; name a workload, or use --format json."));
        }
        for subject in subjects.iter().filter(|_| is_detailed) {
            closing.extend(sentences::ruled_out(subject, self.diagnosis, subjects.len() > 1));
        }
        closing.extend(sentences::unknowns(self.diagnosis));
        if !closing.is_empty() {
            writeln!(out)?;
        }
        closing.iter().try_for_each(|line| write_paragraph(out, "", line, width))
    }

    /// Returns the fields of each finding.
    pub fn findings_json(&self) -> Vec<FindingJson<'_>> {
        let findings = self.diagnosis.findings.iter();
        findings.map(|finding| FindingJson::new(finding, self.command(finding))).collect()
    }

    /// Writes it as one line of JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let document = WhyJson {
            findings: self.findings_json(),
            has_counters: self.diagnosis.has_counters,
            has_waits: self.diagnosis.has_waits,
            summary: SummaryJson::new(&self.diagnosis.summary),
        };
        json::write_line(out, &document)
    }

    /// Writes a line of titles, and one line of CSV for each finding.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let titles =
            ["kind", "workload", "blocker", "from", "to", "text", "host", "function", "command"];
        csv::write_line(out, titles)?;
        for it in self.findings_json() {
            let function = it.functions.first().map_or("", |function| function.sym);
            let (blocker, host) = (it.blocker.unwrap_or_default(), it.host.unwrap_or_default());
            let cells = [
                it.kind,
                it.workload,
                blocker,
                &it.from,
                &it.to,
                &it.text,
                host,
                function,
                &it.command,
            ];
            csv::write_line(out, cells)?;
        }
        Ok(())
    }
}

/// Writes `sentence` after `label`, in lines of at most `width` that are indented past the label.
fn write_paragraph(
    out: &mut dyn Write,
    label: &str,
    sentence: &str,
    width: usize,
) -> io::Result<()> {
    let indent = " ".repeat(label.len());
    let options = textwrap::Options::new(width.max(label.len() + 20))
        .initial_indent(label)
        .subsequent_indent(&indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    writeln!(out, "{}", textwrap::fill(&text::printable(sentence), options))
}

/// The document of `why --format json`.
#[derive(Serialize)]
struct WhyJson<'a> {
    findings: Vec<FindingJson<'a>>,
    /// Whether the recording has what most kinds of finding need.
    has_counters: bool,
    has_waits: bool,
    #[serde(flatten)]
    summary: SummaryJson<'a>,
}

/// One finding, with its sentence and the command that shows more.
#[derive(Serialize)]
pub struct FindingJson<'a> {
    kind: &'static str,
    workload: &'a str,
    blocker: Option<&'a str>,
    from: String,
    to: String,
    text: String,
    host: Option<&'a str>,
    functions: Vec<FunctionJson<'a>>,
    command: String,
}

#[derive(Serialize)]
struct FunctionJson<'a> {
    sym: &'a str,
    percent: f64,
}

impl<'a> FindingJson<'a> {
    fn new(finding: &'a Finding, command: String) -> Self {
        let functions = finding.functions.iter();
        Self {
            kind: finding.harm.kind(),
            workload: &finding.workload.name,
            blocker: match &finding.harm {
                Harm::Neighbour { blocker, .. } => Some(blocker),
                _ => None,
            },
            from: rfc3339(finding.span.from),
            to: rfc3339(finding.span.to),
            text: sentences::finding(finding),
            host: known_name(&finding.workload.host),
            functions: functions
                .map(|it| FunctionJson {
                    sym: &it.name,
                    percent: (1000.0 * it.share).round() / 10.0,
                })
                .collect(),
            command,
        }
    }
}
